//! Finds out whether anything could write to a source while it was read, and pauses the pods that could.

use std::{path::PathBuf, time::Duration};

use flexor_api::{CopySpec, FlexUse, HANDLE_LABEL, handle_label};
use kube::{Api, api::ListParams};
use tokio::sync::{OwnedMutexGuard, watch};

use super::{CopyFailure, helper::Helper, mounts::pod_mounts};
use crate::{
    cluster::{
        call,
        informer::{self, Change},
    },
    copier::pause::{PAUSE, Pause, State},
    host::{
        HostError,
        container::freezer::{PodCgroup, cgroups_of},
        files, off_thread,
    },
    state::{layout::Layout, volume::Publication},
    support::Task,
    volumes::{VolumeError, context::Context},
};

/// The mounts through which pods on this node can write to the volume.
pub fn writers(cx: &Context, volume_id: &str) -> Vec<Publication> {
    let writable = pod_mounts(cx, volume_id)
        .into_iter()
        .filter(|(_, own)| !own.spec.read_only);
    writable.map(|(own, _)| own).collect()
}

/// Notices each writer that comes, on this node or on another.
pub struct Lookout {
    here: watch::Receiver<()>,
    /// Says whether the watch of a share's FlexUses has shown another node, or has failed.
    elsewhere: Option<(watch::Receiver<Option<bool>>, Task)>,
    selector: String,
}

impl Lookout {
    pub async fn begin(cx: &Context, copy: &CopySpec) -> Self {
        let (id, node) = (&copy.source.handle, cx.node.clone());
        let here = (cx.table).with_volume(id, |row| {
            row.writer_came.get_or_insert_default().subscribe()
        });
        let selector = format!("{HANDLE_LABEL}={}", handle_label(id));
        let mut elsewhere = None;
        if copy.is_shared {
            let (sender, mut seen) = watch::channel(None);
            let api = Api::<FlexUse>::all(cx.catalogue.client.clone());
            let task = Task::spawn(informer::run(
                api,
                informer::all().labels(&selector),
                move |change| {
                    let is_doubtful = match change {
                        Change::Listed(all) => {
                            sender.borrow().is_some() || all.iter().any(|own| own.spec.node != node)
                        }
                        Change::Applied(own) | Change::Deleted(own) => own.spec.node != node,
                        Change::Failed(_) | Change::Resumed => true,
                    };
                    sender.send_modify(|seen| *seen = Some(is_doubtful || *seen == Some(true)));
                },
            ));
            let _ = seen.wait_for(Option::is_some).await;
            elsewhere = Some((seen, task));
        }
        Self {
            here,
            elsewhere,
            selector,
        }
    }

    pub fn has_seen_writer_here(&self) -> bool {
        self.here.has_changed().unwrap_or(true)
    }

    /// The watch may lag behind, so the API server is asked too.
    pub async fn check_other_nodes(&self, cx: &Context) -> Result<(), CopyFailure> {
        let Some((seen, _)) = &self.elsewhere else {
            return Ok(());
        };
        let api = Api::<FlexUse>::all(cx.catalogue.client.clone());
        let now = call(api.list(&ListParams::default().labels(&self.selector))).await;
        let is_alone = now.is_ok_and(|all| all.iter().all(|own| own.spec.node == cx.node));
        (is_alone && *seen.borrow() == Some(false))
            .then_some(())
            .ok_or(CopyFailure::OtherNode)
    }
}

/// The pods run again when this is dropped, also if `flexor pause` has been killed.
struct Frozen {
    cgroups: Vec<PodCgroup>,
    record: PathBuf,
}

impl Drop for Frozen {
    fn drop(&mut self) {
        match self
            .cgroups
            .iter()
            .map(|own| own.set_frozen(false))
            .fold(Ok(()), Result::and)
        {
            Ok(()) => drop(files::remove_file(&self.record)),
            Err(error) => tracing::error!(%error, "a pod may stay paused"),
        }
    }
}

/// Thaws what was frozen when an agent was killed together with its `flexor pause`.
pub fn end_left_pauses(layout: &Layout) -> Result<(), HostError> {
    for record in files::list(&layout.pauses())? {
        let cgroups = serde_json::from_slice(&std::fs::read(&record).unwrap_or_default());
        drop(Frozen {
            cgroups: cgroups.unwrap_or_default(),
            record,
        });
    }
    Ok(())
}

/// The fields are dropped in this order, so no other pause of these pods begins before this one has ended.
pub struct Paused {
    process: Helper,
    seconds: u32,
    _frozen: Frozen,
    _turns: Vec<OwnedMutexGuard<()>>,
}

impl Paused {
    /// The caller holds the volume's lock, so no further pod can come.
    pub async fn begin(
        cx: &Context,
        writers: &[Publication],
        seconds: u32,
    ) -> Result<Self, VolumeError> {
        let mut pods = Vec::from_iter(writers.iter().map(|own| own.pod.uid.clone()));
        pods.sort();
        pods.dedup();
        // A pod may have two volumes that are copied at once.
        let mut turns = vec![];
        for pod in &pods {
            turns.push(cx.locks.take(&format!("\0pause {pod}")).await);
        }
        let top = cx.layout.cgroups.clone();
        let found = off_thread(move || Ok(cgroups_of(&top, &pods))).await?;
        if let Some(free) = writers
            .iter()
            .find(|own| found.iter().all(|(uid, _)| *uid != own.pod.uid))
        {
            return Err(CopyFailure::NoCgroup(free.pod.name.clone()).into());
        }
        let cgroups = Vec::from_iter(found.into_iter().map(|(_, own)| own));
        let record = cx
            .layout
            .pauses()
            .join(format!("{:016x}", fastrand::u64(..)));
        files::create_folders(&cx.layout.pauses(), 0o700)?;
        files::replace(
            &record,
            serde_json::json!(cgroups).to_string().as_bytes(),
            0o600,
        )?;
        let _frozen = Frozen {
            cgroups: cgroups.clone(),
            record,
        };
        let limit = Duration::from_secs(seconds.into());
        let process = Helper::start(cx, PAUSE, &Pause { cgroups, limit }).await?;
        let mut paused = Self {
            process,
            seconds,
            _frozen,
            _turns: turns,
        };
        match paused.process.hear().await? {
            State::Frozen => Ok(paused),
            _ => Err(CopyFailure::PauseTooShort(seconds).into()),
        }
    }

    /// Completes if the pause ends by itself.
    pub async fn broken(&mut self) -> CopyFailure {
        (self.process.hear::<State>().await)
            .map_or_else(|error| error, |_| CopyFailure::PauseTooShort(self.seconds))
    }

    /// Returns how long the pods have stood still, if they did until now.
    pub async fn end(mut self) -> Result<Duration, CopyFailure> {
        self.process.say(&()).await;
        match self.process.hear().await? {
            State::Held(time) => Ok(time),
            _ => Err(CopyFailure::PauseTooShort(self.seconds)),
        }
    }
}
