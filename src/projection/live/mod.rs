//! One live volume, up to its first write. `updates` keeps it current from then on.

mod adoption;
mod updates;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{
    ProjectionError, Projector,
    attributes::{Attributes, Update},
    inputs::{Gathered, Inputs},
    memory::{Charge, Need},
    payload::{self, Payload},
    plan::{Plan, PlanError},
    render::Renderer,
    signal::Pending,
    writer::Writer,
};
use crate::{
    api::Problem,
    cluster::pod::{Pod, PodId},
    host::{files, mount, selinux},
    support::{Backoff, Task, sleep_until},
};

const POD_PATIENCE: Duration = Duration::from_secs(10);
/// A first mount waits for its sources within the kubelet's two minutes, and so escapes the kubelet's backoff.
const SOURCE_PATIENCE: Duration = Duration::from_secs(105);
/// A Secret that is applied together with its pod may come this much later without an event.
const QUIET_WAIT: Duration = Duration::from_secs(1);
const MEMORY_RETRY: Duration = Duration::from_secs(10);
/// Room for the current generation, the next, and those that readers may still be in.
const TMPFS_FACTOR: u64 = 4;
/// What a volume takes apart from its files: its task, its records, and the kernel's mount.
const VOLUME_MEMORY: u64 = 32 << 10;
/// Larger payloads are handled off the runtime's own thread.
const SMALL_PAYLOAD: u64 = 256 << 10;
const SMALL_POD: u64 = 64 << 10;

/// Problems by what they concern, so that each gives one event however its text varies.
type Problems = BTreeMap<String, ProjectionError>;

pub struct LiveVolume {
    projector: Arc<Projector>,
    id: PodId,
    pod: watch::Receiver<Arc<Pod>>,
    name: String,
    target: PathBuf,
    attributes: Attributes,
    plan: Plan,
    inputs: Inputs,
    writer: Writer,
    /// The payload of the first write.
    first: Option<Payload>,
    pending: Pending,
    /// The signal was owed before a restart, perhaps for a change that has yet to be written.
    is_pending_early: bool,
    reported: BTreeSet<String>,
    write_backoff: Backoff,
    /// For the tmpfs, and for what it is about to hold.
    charge: Charge,
    /// When the oldest change that the files do not show yet arrived.
    behind_since: Option<Instant>,
    is_stale: bool,
}

/// What the sources give just now.
struct Composed {
    /// What the volume should hold, if that is known and may be written.
    payload: Option<Payload>,
    problems: Problems,
    due: Option<Instant>,
    heard: Option<Instant>,
}

impl Projector {
    /// Waits until the volume's content is known. Nothing on the node has changed when this returns.
    pub async fn prepare(
        self: &Arc<Self>,
        id: &PodId,
        name: &str,
        target: &Path,
        attributes: Attributes,
    ) -> Result<LiveVolume, ProjectionError> {
        let pod = self.pods.get(id, POD_PATIENCE).await?;
        let is_heavy = pod.borrow().size as u64 > SMALL_POD;
        let open = || LiveVolume::new(self.clone(), pod, name, target, attributes, false);
        let mut volume = self.work(&id.namespace, is_heavy, open).await?;
        let first = volume.first_payload().await?;
        volume.make_room_for(&first)?;
        volume.first = Some(first);
        Ok(volume)
    }
}

impl LiveVolume {
    fn new(
        projector: Arc<Projector>,
        pod: watch::Receiver<Arc<Pod>>,
        name: &str,
        target: &Path,
        attributes: Attributes,
        is_mounted: bool,
    ) -> Result<Self, ProjectionError> {
        let current = pod.borrow().clone();
        let mut plan = Plan::new(&current, name, &attributes)?;
        let mut writer = Writer::new(target, attributes.update, &plan, projector.size_cap);
        let budget = projector.budget.of(&current.id().namespace);
        let mut charge = budget.empty_charge();
        if is_mounted {
            writer.adopt(&|content| Ok::<_, ProjectionError>(projector.adopted.share(content)?))?;
            charge.try_set(cost(&attributes, writer.memory()), Need::Swap)?;
        }
        Ok(Self {
            inputs: Inputs::new(
                &projector,
                &budget,
                std::mem::take(&mut plan.sources),
                is_mounted.then(|| writer.written()),
            )?,
            pending: writer.note().and_then(|note| serde_json::from_slice(&note).ok()).unwrap_or_default(),
            id: current.id(),
            name: name.to_owned(),
            target: target.to_owned(),
            is_pending_early: is_mounted,
            first: None,
            reported: BTreeSet::new(),
            write_backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(10)),
            charge,
            behind_since: None,
            is_stale: is_mounted,
            projector,
            pod,
            attributes,
            plan,
            writer,
        })
    }

    async fn first_payload(&mut self) -> Result<Payload, ProjectionError> {
        let (speak, give_up) = (Instant::now() + QUIET_WAIT, Instant::now() + SOURCE_PATIENCE);
        loop {
            let Composed { payload, mut problems, due, .. } =
                self.work(|volume| volume.compose(Duration::ZERO)).await;
            let is_ending =
                self.pod.has_changed().is_err() || self.pod.borrow().metadata.deletion_timestamp.is_some();
            let refusal =
                problems.extract_if(.., |_, problem| !matches!(problem, ProjectionError::Source(_))).next();
            match (refusal, payload) {
                (Some((_, error)), _) => return Err(error),
                (None, Some(payload)) => return Ok(payload),
                (None, None) => {}
            }
            if is_ending || Instant::now() >= give_up {
                let awaited = self.inputs.awaited().map(ProjectionError::from);
                if let Some(error) = problems.pop_first().map(|(_, error)| error).or(awaited) {
                    return Err(error);
                }
            }
            let is_quiet = Instant::now() < speak;
            if !is_quiet {
                self.report(problems, "is waiting");
            }
            self.wait([due, Some(if is_quiet { speak } else { give_up })]).await;
        }
    }

    /// Mounts the tmpfs and writes the first payload. After an error the caller unmounts.
    pub fn mount(mut self) -> Result<Self, ProjectionError> {
        files::create_folders(&self.target, 0o750)?;
        mount::tmpfs(
            &self.target,
            self.projector.size_cap.saturating_mul(TMPFS_FACTOR),
            self.plan.root_mode,
            selinux::mount_option(self.plan.selinux_level.as_deref()).as_deref(),
        )?;
        self.writer.prepare(&self.plan)?;
        self.writer.write(self.first.take().unwrap_or_default())?;
        self.projector.troubles.set_ailing(&self.target, false);
        if self.plan.has_sub_path && self.attributes.update == Update::Atomic {
            let message = format!(
                "A container mounts part of the volume {:?} with subPath, which binds the files of that moment and sees \
                 no later edit: mount the whole volume, or set the attribute update: in-place",
                self.name
            );
            self.projector.events.warning(self.id.reference(), Problem::new("SubPathNotLive", message));
        }
        Ok(self)
    }

    pub fn start(self) -> Task {
        Task::spawn(self.follow())
    }

    fn compose(&mut self, spread: Duration) -> Composed {
        let pod = self.pod.borrow_and_update().clone();
        // Without the pod's labels and annotations, a downwardAPI source would give empty files.
        if let Some(refusal) = pod.refusal.clone() {
            let problems = [("pod".to_owned(), PlanError::Refused(refusal).into())].into();
            return Composed { payload: None, problems, due: None, heard: None };
        }
        let Gathered { payload, errors, due, heard } = self.inputs.gather(&pod, spread);
        let mut problems: Problems = errors
            .into_iter()
            .map(|(index, error)| (index, ProjectionError::from(error)))
            .map(|(index, error)| (format!("source {index} {}", error.reason()), error))
            .collect();
        let payload = payload.and_then(|payload| self.finish(payload, &mut problems));
        Composed { payload, problems, due, heard }
    }

    /// Renders the templates, and checks the whole.
    fn finish(&self, mut payload: Payload, problems: &mut Problems) -> Option<Payload> {
        let cap = self.projector.size_cap;
        if let Some(suffix) = &self.attributes.render {
            let is_confidential = &|source| self.inputs.is_confidential(source);
            let renderer = Renderer {
                suffix,
                size_cap: cap as usize,
                last_good: self.writer.written(),
                is_confidential,
            };
            // The first alone, so that a hundred broken templates are not a hundred events.
            problems.extend(
                renderer
                    .apply(&mut payload)
                    .into_iter()
                    .next()
                    .map(|error| (error.to_string(), error.into())),
            );
        }
        if let Err(error) = payload::check(&payload, cap) {
            problems.insert("content".to_owned(), error.into());
            return None;
        }
        Some(payload)
    }

    fn make_room_for(&mut self, payload: &Payload) -> Result<(), ProjectionError> {
        let (before, after) = (payload::memory(self.writer.written()), payload::memory(payload));
        // What is kept for swaps must come back, and will not if the pod holds on to old files.
        let need = if self.writer.may_keep_old_files() { Need::Growth } else { Need::of(before, after) };
        let on_tmpfs = (self.writer.memory() + after).max(self.writer.reserved_for(after));
        Ok(self.charge.try_set(cost(&self.attributes, on_tmpfs), need)?)
    }

    fn report(&mut self, problems: Problems, consequence: &str) {
        for (_, error) in problems.iter().filter(|(subject, _)| !self.reported.contains(*subject)) {
            let message = format!("The volume {:?} {consequence}: {error}", self.name);
            self.projector.troubles.report(&self.target, &self.id, Problem::new(error.reason(), message));
        }
        if problems.is_empty() && !self.reported.is_empty() {
            tracing::info!(
                namespace = self.id.namespace,
                pod = self.id.name,
                volume = self.name,
                "a live volume is current again"
            );
        }
        self.reported = problems.into_keys().collect();
    }

    async fn wait(&mut self, moments: impl IntoIterator<Item = Option<Instant>>) {
        // Nothing announces that the budget has room again.
        let retry = self.inputs.lack_memory().then(|| Instant::now() + MEMORY_RETRY);
        let is_listed = self.pod.has_changed().is_ok();
        tokio::select! {
            () = self.inputs.changed() => {}
            _ = self.pod.changed(), if is_listed => {}
            () = sleep_until(moments.into_iter().flatten().chain(retry).min()) => {}
        }
    }
}

/// A template's output is in the agent's memory as well as on the tmpfs.
fn cost(attributes: &Attributes, on_tmpfs: u64) -> u64 {
    VOLUME_MEMORY + on_tmpfs * if attributes.render.is_some() { 2 } else { 1 }
}
