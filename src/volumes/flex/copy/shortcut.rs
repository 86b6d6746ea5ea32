//! Makes the storage of a copy. The driver's `clone` fills it too, where that gives the source as at one moment.

use std::time::{Duration, SystemTime};

use flexor_api::{CopySpec, FlexTask};

use super::{
    made_before,
    mounts::Mount,
    reading::cut_at,
    record_made,
    stillness::{Lookout, writers},
};
use crate::{
    host::{During, off_thread, off_thread_within},
    state::mount_files::Marker,
    volumes::{
        VolumeError,
        context::Context,
        flex::{
            moving::custody::{User, admit},
            tasks::{Done, Storage, TaskControl},
        },
    },
};

const SYNC_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn make(
    cx: &Context,
    task: &FlexTask,
    copy: &CopySpec,
    control: &TaskControl,
) -> Result<Done, VolumeError> {
    let (volume, source) = (&task.spec.volume, &copy.source);
    let lock = cx.locks.take(&volume.handle).await;
    let storage = Storage::open(cx, task).await?;
    let marker = || Marker(cx.layout.cloning_marker(&volume.handle));
    let set_marker = |is_set| {
        let marker = marker();
        off_thread(move || marker.set(is_set))
    };
    // A restore of etcd can bring this task back when the volume is in use.
    let mut cut = made_before(cx, &volume.handle);
    let mut outputs = None;
    // A `clone` that an earlier agent began may have run beside a pod, or may have declined. A second run could find
    // storage, and say that it is done.
    if copy.may_clone && cut.is_none() && !marker().is_set() {
        let lookout = Lookout::begin(cx, copy).await;
        let writer = {
            let _lock = cx.locks.take(&source.handle).await;
            admit(cx, &source.handle, &source.name, User::Other).await?;
            writers(cx, &source.handle).pop()
        };
        if copy.is_clone_atomic || writer.is_none() && lookout.check_other_nodes(cx).await.is_ok() {
            if let Some(writer) = writer {
                // A disk lacks what its pod has written and not synced, and a user expects that in the copy.
                let sync = |path: &std::path::Path| {
                    let file = std::fs::File::open(path).during("open", path)?;
                    rustix::fs::syncfs(&file)
                        .during("sync", path)
                        .and_then(|()| file.sync_all().during("sync", path))
                };
                off_thread_within(SYNC_TIMEOUT, &writer.target, sync).await?;
            }
            set_marker(true).await?;
            let moment = SystemTime::now();
            outputs = storage.make(control, Some(&source.name)).await?;
            let is_whole = copy.is_clone_atomic
                || !lookout.has_seen_writer_here() && lookout.check_other_nodes(cx).await.is_ok();
            cut = (outputs.is_some() && is_whole).then(|| cut_at(moment, Duration::ZERO));
        }
    }
    let outputs = match outputs {
        Some(outputs) => outputs,
        None => {
            set_marker(copy.may_clone && cut.is_none()).await?;
            storage
                .make(control, None)
                .await?
                .ok_or(VolumeError::NoCommand("provision"))?
        }
    };
    drop(lock);
    if cut.is_some() && made_before(cx, &volume.handle).is_none() {
        if storage.attaches && volume.read_only && !copy.is_block {
            // A disk that was mounted has a journal to replay, which no pod of this volume could do.
            let mut made = volume.clone();
            crate::protocol::options::add_outputs(&mut made.options, &outputs);
            let mount = Mount::new(cx, task, &made, task.spec.secret.as_ref(), false);
            let mounted = mount.for_writing(copy.assumes_blank).await;
            mount.release(control).await;
            mounted?;
        }
        record_made(cx, &volume.handle).await?;
    }
    Ok(Done {
        outputs,
        cut,
        moving: None,
    })
}
