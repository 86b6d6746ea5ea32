//! Does the steps of a move, apart from its copy. Each returns what the node's disk then says, and the controller follows that.

pub mod custody;
mod twins;

use std::{collections::BTreeMap, path::PathBuf};

use flexor_api::{
    CopySpec, CustodyState::*, FlexTask, FlexTaskSpec, MoveReport, MoveSpec, MoveStep,
    PersistentVolumeRef,
};

use self::custody::Record;
use super::{
    copy::{CopyFailure, Mount, is_for_copier, record_made},
    tasks::{Done, Storage, TaskControl},
};
use crate::{
    protocol::options::add_outputs,
    state::{
        format::DecodeError,
        volume::{Device, Publication},
    },
    volumes::{VolumeError, context::Context},
};

#[derive(Debug, thiserror::Error)]
pub enum MoveFailure {
    #[error("the volume is moving to {0}: delete a pod that waits for it here")]
    Leaving(String),
    #[error("the volume is still being moved here from {0}: see the events of its claim")]
    Arriving(String),
    #[error(
        "the volume is on {node}, and not here: delete this pod. If the PersistentVolume names this node, as after a restore, \
         first run kubectl annotate pv {volume} {}={node}",
        flexor_api::MOVE_TO
    )]
    Elsewhere { node: String, volume: String },
    #[error(
        "the PersistentVolume has other options than this node's copy, as after a restore: create it again with those in {}. If you \
         have changed them on purpose, remove that file", .0.display()
    )]
    OtherOptions(PathBuf),
    #[error("this node has ended the move already")]
    Ended,
    #[error("this node has a copy of the volume that pods may have written to: keep the right one, and remove {} from the other node", .0.display())]
    HasVolume(PathBuf),
    #[error(
        "the new volume is the source's own storage, so both nodes reach it: give its class another topology key"
    )]
    SameStorage,
    #[error("{path} says whether this node may mount the volume, and {1}: upgrade the agent, or remove that file", path = .0.display())]
    Unreadable(PathBuf, DecodeError),
}

/// Whether a pod on this node has the volume or waits for it, or another copy reads it.
pub fn is_in_use(cx: &Context, volume: &PersistentVolumeRef, own_mount: Option<&Mount>) -> bool {
    let is_other = |own: &Publication| {
        own.volume_id == volume.handle && own_mount.is_none_or(|mount| !mount.is(own))
    };
    has_pod(cx, volume) || !cx.table.keys(is_other).is_empty()
}

fn has_pod(cx: &Context, volume: &PersistentVolumeRef) -> bool {
    let claim = format!(
        "{}/{}",
        volume.namespace.as_deref().unwrap_or_default(),
        volume.claim
    );
    let is_pods = |own: &Publication| own.volume_id == volume.handle && !is_for_copier(cx, own);
    cx.pods.claim_use(&claim).is_some() || !cx.table.keys(is_pods).is_empty()
}

pub async fn run(
    cx: &Context,
    task: &FlexTask,
    control: &TaskControl,
) -> Result<Done, VolumeError> {
    let (spec, handle) = (&task.spec, &*task.spec.volume.handle);
    let (moving, copy) =
        (spec.moving.as_deref().zip(spec.copy.as_deref())).ok_or(CopyFailure::NoSource)?;
    let (id, mut report, mut outputs) = (&*moving.id, MoveReport::default(), BTreeMap::new());
    let step = async |from, to| {
        let _lock = cx.locks.take(handle).await;
        // A pod that was placed here at the last moment could never start.
        let to = if to == Left && has_pod(cx, &copy.source) {
            Stayed
        } else {
            to
        };
        custody::advance(cx, handle, id, from, to).await
    };
    match moving.step.ok_or(CopyFailure::NoSource)? {
        MoveStep::Inspect => report = inspect(cx, task, id, copy, control).await?,
        MoveStep::Prepare => outputs = prepare(cx, task, moving, copy, control).await?,
        MoveStep::Leave => {
            step(&[Sealed], Left).await?;
            step(&[Held], Stayed).await?;
        }
        MoveStep::Stay => drop(step(&[Held, Sealed], Stayed).await?),
        MoveStep::Open => {
            let record = step(&[Filled], Held).await?;
            outputs = record.map(|own| own.options).unwrap_or_default();
            outputs.retain(|key, _| !spec.volume.options.contains_key(key));
        }
    }
    report.custody = custody::read(cx, handle)?.map(|own| own.custody);
    Ok(Done {
        outputs,
        moving: Some(report),
        cut: None,
    })
}

fn device_of(cx: &Context, handle: &str) -> Option<PathBuf> {
    let devices = cx.table.find::<Device>(|own| own.volume_id == handle);
    let path = devices.into_iter().find_map(|own| own.progress.path);
    path.filter(|own| !own.is_empty()).map(PathBuf::from)
}

/// The old node does this before and after the new one's `provision`.
async fn inspect(
    cx: &Context,
    task: &FlexTask,
    id: &str,
    copy: &CopySpec,
    control: &TaskControl,
) -> Result<MoveReport, VolumeError> {
    let (source, lock) = (&copy.source, cx.locks.take(&copy.source.handle).await);
    let mut report = MoveReport {
        is_in_use: has_pod(cx, source),
        ..MoveReport::default()
    };
    match custody::read(cx, &source.handle)?.map(|own| own.custody) {
        Some(own) if !own.is_the_volume() && own.state != Sealed => return Ok(report),
        Some(own) if own.id == id => {}
        _ => {
            custody::check_options(cx, &source.handle, &source.options)?;
            custody::write(cx, &source.handle, &Record::new(&task.spec, id, Held)).await?
        }
    }
    let mount = Mount::new(cx, task, source, copy.source_secret.as_ref(), copy.is_block);
    let look = async {
        let path = mount.for_reading().await?.path;
        if let Some(device) = device_of(cx, &source.handle) {
            report.fingerprints = twins::fingerprints(&device).await?;
        }
        match !copy.is_block && twins::has_probe(&path, id).await? {
            true => Err(VolumeError::from(MoveFailure::SameStorage)),
            false => Ok(()),
        }
    };
    let outcome = look.await;
    drop(lock);
    mount.release(control).await;
    outcome.map(|()| report)
}

/// Makes the new volume, and returns the outputs of `provision`.
async fn prepare(
    cx: &Context,
    task: &FlexTask,
    moving: &MoveSpec,
    copy: &CopySpec,
    control: &TaskControl,
) -> Result<BTreeMap<String, String>, VolumeError> {
    let (handle, id) = (&*task.spec.volume.handle, &*moving.id);
    let lock = cx.locks.take(handle).await;
    match custody::read(cx, handle)? {
        Some(own) if own.is(id, &[Filled, Deleted]) => return Err(MoveFailure::Ended.into()),
        Some(own) if own.custody.is_the_volume() => {
            return Err(MoveFailure::HasVolume(cx.layout.custody(handle)).into());
        }
        _ => {}
    }
    let made = Storage::open(cx, task).await?.make(control, None).await?;
    let outputs = made.ok_or(VolumeError::NoCommand("provision"))?;
    let mut record = Record::new(&task.spec, id, Arriving);
    add_outputs(&mut record.options, &outputs);
    custody::write(cx, handle, &record).await?;
    record_made(cx, handle).await?;
    drop(lock);
    // To mount a filesystem that the old node has mounted would damage it, so a disk is only read.
    let is_disk = copy.is_block || !moving.fingerprints.is_empty();
    let volume = PersistentVolumeRef {
        options: record.options,
        ..copy.source.clone()
    };
    let mount = Mount::new(cx, task, &volume, copy.source_secret.as_ref(), is_disk);
    let compare = async {
        let path = mount.for_writing(copy.assumes_blank).await?;
        if !is_disk {
            return Ok(twins::leave_probe(&path, id).await?);
        }
        let own = twins::fingerprints(&path).await?;
        match own.iter().any(|own| moving.fingerprints.contains(own)) {
            true => Err(VolumeError::from(MoveFailure::SameStorage)),
            false => Ok(()),
        }
    };
    let outcome = compare.await;
    mount.release(control).await;
    outcome.map(|()| outputs)
}

/// Whether a `delete` may run. That of a move is void unless the move has left a spare copy here.
pub fn may_delete(cx: &Context, task: &FlexTaskSpec) -> Result<bool, VolumeError> {
    let Some(moving) = &task.moving else {
        custody::check_options(cx, &task.volume.handle, &task.volume.options)?;
        return Ok(true);
    };
    // The old copy is still Sealed if its node was out of service at the handover.
    let record = custody::read(cx, &task.volume.handle)?;
    Ok(record.is_some_and(|own| own.is(&moving.id, &[Sealed, Left, Arriving, Filled])))
}

/// The record stays, since a driver's `mount` might make an empty volume where the copy was.
pub async fn note_deleted(cx: &Context, task: &FlexTaskSpec) -> Result<(), VolumeError> {
    let handle = &task.volume.handle;
    match (custody::read(cx, handle)?, &task.moving) {
        (Some(own), None) if own.custody.is_the_volume() => {
            Ok(crate::host::files::remove_file(&cx.layout.custody(handle))?)
        }
        (Some(own), _) => {
            custody::require(cx, handle, &own.custody.id, &[own.custody.state], Deleted).await
        }
        (None, _) => Ok(()),
    }
}
