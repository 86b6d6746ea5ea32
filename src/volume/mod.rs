//! The node's table of volumes: what is mounted for whom, on disk and under one lock for each volume.

pub mod catalogue;
mod detach;
mod devices;
mod disk_use;
mod error;
mod flex;
mod health;
mod jobs;
pub mod layout;
mod lingering;
pub mod listing;
mod live;
mod native;
mod operations;
mod persistent;
mod record;
mod records;
mod recovery;
pub mod request;
mod salvage;
mod siblings;
pub mod stuck;
mod target;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use kube::Client;
use tokio::{runtime::Handle, sync::Notify};

pub use self::error::VolumeError;
use self::{
    catalogue::Drivers,
    jobs::Jobs,
    layout::{Layout, Target},
    lingering::Failures,
    listing::{Draft, Entry, Type},
    record::{Device, Kind, Phase, Publication},
    records::Records,
    request::{Plugin, Publish},
    stuck::Stuck,
};
use crate::{
    api::{DRIVER_ATTRIBUTE, DriverName},
    cluster::{events::Events, pod::PodId, pods::Pods, troubles::Troubles},
    flex::redact::Redactor,
    host::{HostError, files, memory, mount::Usage},
    projection::Projector,
    support::{Locks, Task, describe, lock, sha256_hex},
};

const TRIM_DELAY: Duration = Duration::from_secs(2);

/// An outcome that several callers may be waiting for.
pub type Shared<T> = Result<T, Arc<VolumeError>>;

/// What the table needs from the rest of the agent.
pub struct Surroundings {
    pub node: String,
    pub layout: Layout,
    pub drivers: Drivers,
    pub projector: Arc<Projector>,
    pub pods: Pods,
    pub events: Events,
    pub troubles: Troubles,
    /// Reads as the node.
    pub reader: Client,
    /// The work on flex volumes starts processes and reads the mount table. It has a worker of its own, so that
    /// no live volume's edit waits for it.
    pub flex_worker: Handle,
}

pub struct Volumes {
    around: Surroundings,
    records: Records,
    locks: Locks,
    changes: Jobs<()>,
    live_changes: Jobs<()>,
    measurements: Jobs<Option<(Usage, Usage)>>,
    /// The task of each live volume, by target.
    followers: Mutex<HashMap<PathBuf, Task>>,
    /// By target, and by volume ID for the calls that concern no one pod.
    redactors: Mutex<HashMap<String, Redactor>>,
    stuck: Stuck,
    /// By target, those that are being mounted, or failed to be. They may have no record.
    attempts: Mutex<BTreeMap<PathBuf, Draft>>,
    failures: Failures,
    /// A device has left the node, and another may have been waiting for that.
    devices_changed: Notify,
    /// An administrator has released a volume, so a detach that failed may pass now.
    pub released: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Removal {
    Normal,
    /// By an administrator's word. The driver's `unmount` and `unmountdevice` are not called, and its `detach`
    /// may fail.
    Forced,
}

impl Volumes {
    /// Rebuilds the table from the node's disk, which needs no API server.
    pub fn open(around: Surroundings) -> Result<Arc<Self>, HostError> {
        files::create_folders(&around.layout.locks(), 0o700)?;
        let worker = around.flex_worker.clone();
        let volumes = Arc::new(Self {
            records: Records::load(&around.layout)?,
            around,
            locks: Locks::default(),
            changes: Jobs::new(worker.clone()),
            live_changes: Jobs::new(Handle::current()),
            measurements: Jobs::new(worker.clone()),
            followers: Mutex::default(),
            redactors: Mutex::default(),
            stuck: Stuck::default(),
            attempts: Mutex::default(),
            failures: Failures::default(),
            devices_changed: Notify::new(),
            released: Notify::new(),
        });
        volumes.salvage_all();
        volumes.resume_live_volumes();
        volumes.export_metrics();
        worker.spawn(volumes.clone().clean_up_orphans());
        worker.spawn(volumes.clone().watch_health());
        tokio::spawn(volumes.clone().trim_after_changes());
        Ok(volumes)
    }

    /// A burst of mounts needs more memory than the volumes do afterwards.
    async fn trim_after_changes(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TRIM_DELAY).await;
            memory::trim_the_heap();
            tokio::select! {
                () = self.changes.ended() => {}
                () = self.live_changes.ended() => {}
            }
        }
    }

    fn jobs_of(&self, plugin: Plugin) -> &Jobs<()> {
        if plugin == Plugin::Live { &self.live_changes } else { &self.changes }
    }

    pub fn layout(&self) -> &Layout {
        &self.around.layout
    }

    /// The driver's revisions that volumes still need, or `None` when a record cannot tell.
    pub fn revisions_in_use(&self, driver: &DriverName) -> Option<BTreeSet<String>> {
        self.records.uses_of(driver).into_iter().map(|(used, _)| Some(used.pinned?.revision)).collect()
    }

    /// The UID of each pod that uses the driver, and `None` for each of its devices.
    pub fn users_of_driver(&self, driver: &DriverName) -> Vec<Option<String>> {
        self.records.uses_of(driver).into_iter().map(|(_, pod)| pod).collect()
    }

    /// The records that a newer Flexor wrote.
    pub fn newer_records(&self) -> &BTreeSet<PathBuf> {
        self.records.newer()
    }

    pub async fn publish(self: &Arc<Self>, plugin: Plugin, request: Publish) -> Shared<()> {
        let target = self.around.layout.target(&request.target)?;
        let volumes = self.clone();
        let work = format!("publish {}", sha256_hex(format!("{request:?}")));
        let publish = async move {
            let kind = if plugin == Plugin::Live { Type::Live } else { Type::Flex };
            let pod = PodId { uid: target.pod_uid.clone(), ..request.context.pod.clone() };
            let driver = request.attributes.get(DRIVER_ATTRIBUTE).cloned();
            let entry = Entry { driver, ..Entry::new(pod, &target.name, kind, &target.path) };
            let attempt = Draft { entry, lock_key: request.volume_id.clone() };
            lock(&volumes.attempts).insert(target.path.clone(), attempt.clone());
            let outcome = volumes.make(plugin, &request, &target).await;
            volumes.attempted(attempt, outcome.as_ref().err().map(|error| describe(error)));
            outcome
        };
        self.jobs_of(plugin).run(work, publish).await
    }

    async fn make(&self, plugin: Plugin, request: &Publish, target: &Target) -> Result<(), VolumeError> {
        request.check(plugin, target)?;
        let _turn = self.locks.take(&request.volume_id).await;
        let earlier = self.publication(&request.volume_id, target, plugin);
        self.records.claim(&target.path);
        if earlier.as_ref().is_some_and(|earlier| earlier.volume_id != request.volume_id) {
            return Err(VolumeError::Incompatible);
        }
        match plugin {
            Plugin::Live => self.publish_live(request, target, earlier).await,
            Plugin::Flex => Box::pin(self.publish_flex(request, target, earlier)).await,
        }
    }

    pub async fn unpublish(self: &Arc<Self>, plugin: Plugin, volume_id: String, target: &str) -> Shared<()> {
        let target = self.around.layout.target(target)?;
        let volumes = self.clone();
        let work = format!("unpublish {volume_id} {target:?}");
        let unpublish = async move {
            let _turn = volumes.locks.take(&volume_id).await;
            match volumes.publication(&volume_id, &target, plugin) {
                // That volume is not published here, which is the state that was asked for.
                Some(other) if other.volume_id != volume_id => Ok(()),
                Some(publication) => volumes.remove_and_report(publication).await,
                // What is mounted there is not Flexor's to remove.
                None if volumes.is_another_drivers(&target, plugin) => Ok(()),
                None => {
                    match plugin {
                        Plugin::Live => target::clear_live(&target.path).await?,
                        Plugin::Flex => target::clear_flex(&target.path).await?,
                    }
                    volumes.forget(&target.path);
                    Ok(())
                }
            }
        };
        self.jobs_of(plugin).run(work, unpublish).await
    }

    async fn remove_and_report(&self, publication: Publication) -> Result<(), VolumeError> {
        let Publication { pod, name, target, .. } = publication.clone();
        let outcome = self.remove(publication, Removal::Normal).await;
        match &outcome {
            Err(error) => self.report_stuck(&pod, &name, &target, &describe(error)),
            Ok(()) => self.forget(&target),
        }
        outcome
    }

    /// Undoes a publication in any phase. The caller holds the volume's lock.
    async fn remove(&self, mut publication: Publication, how: Removal) -> Result<(), VolumeError> {
        let was = std::mem::replace(&mut publication.phase, Phase::Removing);
        self.records.save_or_remember(publication.clone()).await;
        let follower = lock(&self.followers).remove(&publication.target);
        if let Some(follower) = follower {
            follower.stop().await;
        }
        match &publication.kind {
            Kind::Live(_) => target::clear_live(&publication.target).await?,
            Kind::Flex(volume) => Box::pin(self.remove_flex(&publication, volume, was, how)).await?,
        }
        Ok(self.records.remove(&publication).await?)
    }

    /// Passes on the outcome of making a publication, after undoing one that failed: the kubelet does not
    /// unpublish after an error, unless it is told that the outcome is uncertain.
    async fn settle(
        &self,
        mut publication: Publication,
        outcome: Result<(), VolumeError>,
    ) -> Result<(), VolumeError> {
        // Making it may have added to the record.
        publication = self.records.get(&publication.target).unwrap_or(publication);
        let ready = Publication { phase: Phase::Ready, ..publication.clone() };
        let cause = match outcome {
            Ok(()) => match self.records.save(ready).await {
                Ok(()) => return Ok(()),
                Err(error) => error.into(),
            },
            Err(cause) => cause,
        };
        // A volume that has been in use may hold data that undoing it would discard.
        if publication.phase == Phase::Ready {
            return Err(VolumeError::Kept(Box::new(cause)));
        }
        match self.remove(publication, Removal::Normal).await {
            Ok(()) => Err(cause),
            Err(undo) => Err(VolumeError::NotUndone { cause: Box::new(cause), undo: Box::new(undo) }),
        }
    }

    /// The volume ID of the publication or the device that has this path.
    fn recorded_volume_id(&self, key: &Path) -> Option<String> {
        let published = self.records.get(key).map(|found: Publication| found.volume_id);
        published.or_else(|| self.records.get(key).map(|found: Device| found.volume_id))
    }

    fn publication(&self, volume_id: &str, target: &Target, plugin: Plugin) -> Option<Publication> {
        self.records.get(&target.path).or_else(|| self.salvage(volume_id, target, plugin))
    }
}
