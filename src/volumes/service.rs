//! Provides the entry points for work on volumes. A request that changes a volume takes the
//! volume's lock, and runs as a job that outlives the request.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use flexor_api::{DRIVER_ATTRIBUTE, FlexAnswerSpec, FlexQuerySpec, FlexTask, NodeVolumes, Problem};
use tokio::{runtime::Handle, sync::watch};
use tracing::Instrument;

use super::{
    backend::Backends,
    context::Context,
    error::{Shared, VolumeError},
    flex::{self, FlexBackend},
    jobs::Jobs,
    live::{LiveBackend, LiveSettings},
    recovery::{
        kubelet_volume_data::belongs_to_another_driver,
        orphans::clean_up_orphans,
        rebuild::{find_or_rebuild, rebuild_all},
        release,
        selection::Selection,
    },
    report::{answers, folders, listing, native, stuck, summary},
    request::{Plugin, Publish},
    table::entry::{Entry, Type},
};
use crate::{
    cluster::pod::PodId,
    drivers::installer::{VolumeTest, VolumeTester},
    host::{HostError, files, mount::Usage, process::memory},
    protocol::reports::ShimResult,
    state::{
        layout::{Layout, Target},
        volume::Publication,
    },
    support::{describe, sha256_hex},
    telemetry::operation::logged,
};

const TRIM_DELAY: Duration = Duration::from_secs(2);

pub struct Volumes {
    cx: Arc<Context>,
    backends: Arc<Backends>,
    flex_jobs: Jobs<()>,
    live_jobs: Jobs<()>,
    measurements: Jobs<Option<(Usage, Usage)>>,
}

impl Volumes {
    /// Takes over the volumes that are on the node. It needs no API server.
    ///
    /// Work on flex volumes starts processes and reads the mount table. That work runs on
    /// `flex_worker`, so that it does not delay updates to live volumes.
    pub fn start(
        cx: Context,
        live: LiveSettings,
        flex_worker: Handle,
    ) -> Result<Arc<Self>, HostError> {
        files::create_folders(&cx.layout.locks(), 0o700)?;
        if let Err(error) = flex::remove_left_secrets(&cx.layout) {
            tracing::warn!(%error, "cannot remove the Secret of an earlier call");
        }
        if let Err(error) = flex::end_left_pauses(&cx.layout) {
            tracing::error!(%error, "a pod may stay paused");
        }
        let cx = Arc::new(cx);
        let live = LiveBackend::new(cx.clone(), live);
        let backends = Arc::new(Backends {
            flex: Box::new(FlexBackend(cx.clone())),
            live: Box::new(live.clone()),
        });
        rebuild_all(&cx, &backends);
        live.resume_all();
        listing::export_metrics(&cx);
        cx.budget.export_metrics();
        flex_worker.spawn(clean_up_orphans(cx.clone(), backends.clone()));
        flex_worker.spawn(flex::resume_refreshing(cx.clone()));
        flex_worker.spawn(flex::expire_made_markers(cx.layout.made_markers()));
        flex_worker.spawn(flex::watch_health(cx.clone()));
        flex_worker.spawn(flex::keep_measuring(cx.clone()));
        flex_worker.spawn(flex::keep_reserved(cx.clone()));
        let volumes = Arc::new(Self {
            cx,
            backends,
            flex_jobs: Jobs::new(flex_worker.clone()),
            live_jobs: Jobs::new(Handle::current()),
            measurements: Jobs::new(flex_worker),
        });
        tokio::spawn(volumes.clone().trim_after_changes());
        Ok(volumes)
    }

    /// Returns free heap memory to the system after jobs end. A burst of mounts needs more memory
    /// than the volumes do afterwards.
    async fn trim_after_changes(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TRIM_DELAY).await;
            memory::trim_heap();
            tokio::select! {
                () = self.flex_jobs.result_delivered() => {}
                () = self.live_jobs.result_delivered() => {}
            }
        }
    }

    fn jobs_of(&self, plugin: Plugin) -> &Jobs<()> {
        if plugin == Plugin::Live {
            &self.live_jobs
        } else {
            &self.flex_jobs
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.cx.layout
    }

    /// Returns the paths of the record files that a newer Flexor wrote.
    pub fn newer_records(&self) -> &BTreeSet<PathBuf> {
        self.cx.table.newer_records()
    }

    pub fn list(&self) -> Vec<Entry> {
        listing::list(&self.cx)
    }

    pub async fn answer(&self, query: &FlexQuerySpec) -> FlexAnswerSpec {
        match query.folders.is_empty() {
            true => answers::answer(&self.cx, query),
            false => folders::answer(&self.cx, &query.folders).await,
        }
    }

    /// Keeps this node's CSIStorageCapacities in Flexor's namespace current, for ever.
    pub fn report_capacity(&self, namespace: String) -> impl Future<Output = ()> + use<> {
        flex::report_capacity(self.cx.clone(), namespace)
    }

    /// Keeps this node's FlexUses equal to what it has mounted, for ever.
    pub fn keep_uses_recorded(&self) -> impl Future<Output = ()> + use<> {
        flex::keep_uses_recorded(self.cx.clone())
    }

    /// Returns the counts for the node's status, which `worker` keeps current.
    pub fn start_summarizing(&self, worker: &Handle) -> watch::Receiver<Option<NodeVolumes>> {
        let (sender, receiver) = watch::channel(None);
        worker.spawn(summary::keep_summarizing(self.cx.clone(), sender));
        receiver
    }

    pub async fn publish(self: &Arc<Self>, plugin: Plugin, request: Publish) -> Shared<()> {
        let target = self.cx.layout.target(&request.target)?;
        let kind = if plugin == Plugin::Live {
            Type::Live
        } else {
            Type::Flex
        };
        let pod = PodId {
            uid: target.pod_uid.clone(),
            ..request.context.pod.clone()
        };
        let mut attempt = Entry::new(pod, &target.name, kind, &target.path);
        attempt.driver = request.attributes.get(DRIVER_ATTRIBUTE).cloned();
        attempt.lock_key.clone_from(&request.volume_id);
        let (volumes, span) = (self.clone(), attempt.span());
        let job = format!("publish {}", sha256_hex(format!("{request:?}")));
        let publish = async move {
            let driver = attempt.driver.as_ref().and_then(|name| name.parse().ok());
            volumes.cx.table.with_mount(&target.path, |row| {
                row.attempt = Some(Box::new(attempt.clone()))
            });
            let outcome = logged(
                "publish",
                volumes.lock_and_publish(plugin, &request, &target),
            )
            .await;
            attempt.failed_revision = driver
                .filter(|_| outcome.as_ref().is_err_and(VolumeError::is_from_driver))
                .and_then(|driver| volumes.cx.catalogue.serving_revision(&driver));
            volumes
                .cx
                .table
                .end_attempt(attempt, outcome.as_ref().err().map(|error| describe(error)));
            outcome
        };
        self.jobs_of(plugin)
            .run(job, publish)
            .instrument(span)
            .await
    }

    async fn lock_and_publish(
        &self,
        plugin: Plugin,
        request: &Publish,
        target: &Target,
    ) -> Result<(), VolumeError> {
        request.check(plugin, target)?;
        if !request.is_inline {
            flex::wait_for_handover(&self.cx, &request.volume_id).await;
        }
        let _lock = self.cx.locks.take(&request.volume_id).await;
        let earlier = find_or_rebuild(&self.cx, &self.backends, &request.volume_id, target, plugin);
        self.cx.table.mark_wanted::<Publication>(&target.path);
        if earlier.as_ref().is_some_and(|other| {
            other.volume_id != request.volume_id || Plugin::of(&other.kind) != plugin
        }) {
            return Err(VolumeError::Incompatible);
        }
        self.backends
            .get(plugin)
            .publish(request, target, earlier)
            .await
    }

    pub async fn unpublish(
        self: &Arc<Self>,
        plugin: Plugin,
        volume_id: String,
        target: &str,
    ) -> Shared<()> {
        let target = self.cx.layout.target(target)?;
        let span = match self.cx.table.get(&target.path) {
            Some(publication) => listing::recorded(publication).span(),
            None => tracing::info_span!("volume", pod_uid = target.pod_uid, volume = target.name),
        };
        let (volumes, job) = (self.clone(), format!("unpublish {volume_id} {target:?}"));
        let unpublish = async move {
            volumes
                .lock_and_unpublish(plugin, &volume_id, &target)
                .await
        };
        self.jobs_of(plugin)
            .run(job, logged("unpublish", unpublish))
            .instrument(span)
            .await
    }

    async fn lock_and_unpublish(
        &self,
        plugin: Plugin,
        volume_id: &str,
        target: &Target,
    ) -> Result<(), VolumeError> {
        let (cx, backends) = (&*self.cx, &*self.backends);
        let _lock = cx.locks.take(volume_id).await;
        match find_or_rebuild(cx, backends, volume_id, target, plugin) {
            // Another volume uses this target, so there is nothing to unpublish.
            Some(other) if other.volume_id != volume_id => Ok(()),
            Some(publication) => stuck::remove_and_report(cx, backends, publication).await,
            // The mount belongs to another CSI driver, so it must not be removed here.
            None if belongs_to_another_driver(cx, target, plugin) => Ok(()),
            None => backends
                .get(plugin)
                .clear_target(&target.path)
                .await
                .map(|()| cx.table.forget(&target.path)),
        }
    }

    pub fn stage(
        &self,
        volume_id: &str,
        is_block: bool,
        has_secret: bool,
    ) -> Result<(), VolumeError> {
        (self.cx.table).with_volume(volume_id, |row| row.was_staged_without_secret = !has_secret);
        flex::check_same_mode(&self.cx, volume_id, is_block)
    }

    pub async fn unstage(&self, volume_id: String) -> Shared<()> {
        let (cx, job) = (self.cx.clone(), format!("unstage {volume_id}"));
        let unstage = async move {
            let _lock = cx.locks.take(&volume_id).await;
            (cx.table).with_volume(&volume_id, |row| row.was_staged_without_secret = false);
            // The device then stays until its detach, which waits for the copy.
            let copiers = cx.table.keys(|own: &Publication| {
                own.volume_id == volume_id && flex::is_for_copier(&cx, own)
            });
            match copiers.is_empty() {
                true => flex::release_devices_of(&cx, &volume_id).await,
                false => Ok(()),
            }
        };
        self.flex_jobs.run(job, unstage).await
    }

    /// Returns the usage in bytes and in inodes, or `None` if the volume has no figure of its own.
    pub async fn usage(&self, volume_id: &str, path: &str) -> Shared<Option<(Usage, Usage)>> {
        let (publication, volume) = flex::find_published(&self.cx, volume_id, path)?;
        // This runs as a job, so that a dead mount blocks only one thread, however often the
        // kubelet asks.
        let (job, cx) = (
            publication.target.to_string_lossy().into_owned(),
            self.cx.clone(),
        );
        let measure = async move { flex::for_kubelet(&cx, publication, volume).await };
        self.measurements.run(job, measure).await
    }

    pub async fn expand(&self, volume_id: String, path: String, new_bytes: i64) -> Shared<()> {
        let (cx, job) = (self.cx.clone(), format!("expand {volume_id} {new_bytes}"));
        let expand = async move {
            let _lock = cx.locks.take(&volume_id).await;
            flex::expand(&cx, &volume_id, &path, new_bytes).await
        };
        self.flex_jobs.run(job, expand).await
    }

    /// Makes one try of a task.
    pub async fn run_task(
        &self,
        task: &FlexTask,
        control: &flex::TaskControl,
    ) -> Result<flex::Done, VolumeError> {
        let (spec, volume) = (&task.spec, &task.spec.volume);
        let span = tracing::info_span!(
            "volume",
            namespace = volume.namespace,
            volume = volume.name,
            driver = volume.driver,
            node = spec.attached_node()
        );
        logged(spec.action.name(), flex::run_task(&self.cx, task, control))
            .instrument(span)
            .await
    }

    /// Forgets a task that the controller no longer asks for.
    pub fn forget_task(&self, name: &str) {
        stuck::forget_task(&self.cx, name);
    }

    /// Removes a stuck volume from the node even if its driver refuses.
    pub async fn release(&self, selection: &Selection) -> Shared<Entry> {
        let entry = selection.pick(self.list()).map_err(VolumeError::from)?;
        let (cx, backends, chosen) = (self.cx.clone(), self.backends.clone(), entry.clone());
        let release = async move { release::release(&cx, &backends, &chosen).await };
        self.flex_jobs
            .run(format!("release {:?}", entry.target), release)
            .instrument(entry.span())
            .await
            .map(|()| entry)
    }

    /// Completes when an administrator next releases a volume. A failed detach may succeed after
    /// that.
    pub fn next_release(&self) -> impl Future<Output = ()> {
        self.cx.released.notified()
    }

    /// A supervisor has reported that the daemon of `folder` has ended.
    pub fn check_after_daemon_ended(&self, folder: PathBuf) {
        flex::check_if_in_use(&self.cx, &folder);
        tokio::spawn(native::report_if_broken(self.cx.clone(), folder));
    }

    pub fn record_shim_call(&self, verdict: ShimResult) {
        native::record_shim_call(&self.cx, verdict);
    }
}

#[async_trait]
impl VolumeTester for Volumes {
    async fn test(&self, test: VolumeTest) -> Result<(), Problem> {
        let job = format!("test {} {:?}", test.pinned.revision, test.volume);
        loop {
            let (cx, own) = (self.cx.clone(), test.clone());
            let run = async move { flex::test_volume(&cx, own).await };
            match self.flex_jobs.run(job.clone(), run).await {
                Ok(()) => return Ok(()),
                // The driver's own timeout ends the test.
                Err(error) if matches!(*error, VolumeError::StillRunning) => {}
                Err(error) => {
                    let hint =
                        match test.pinned.capabilities.provision && test.volume.size.is_none() {
                            true => ". To have provision make the volume, give it a size",
                            false => "",
                        };
                    let message = format!(
                        "rollout.testVolume fails, so the revision does not serve: {}{hint}",
                        describe(&*error)
                    );
                    return Err(Problem::new("TestVolumeFailed", message));
                }
            }
        }
    }
}
