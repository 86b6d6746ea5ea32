//! Prepares and mounts one live volume, and does its first write. After that, `updates` keeps the
//! volume up to date.

mod adoption;
mod updates;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::Problem;
use tokio::sync::watch;

pub use self::adoption::adopt;
use super::{
    attributes::{Attributes, Update},
    error::ProjectionError,
    inputs::{Gathered, Inputs},
    payload::{self, Payload},
    plan::Plan,
    projector::Projector,
    render::Renderer,
    signal::Pending,
    sources::PlanError,
    writer::Writer,
};
use crate::{
    cluster::pod::{Pod, PodId},
    host::{
        files,
        mount::{self, selinux},
    },
    support::{Backoff, Task, sleep_until},
    volumes::budget::{Charge, Need},
};

const POD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a first mount waits for its sources. Waiting inside the kubelet's two-minute timeout
/// avoids the kubelet's backoff.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(105);
/// A missing source causes an event only after this delay, because a Secret that is applied
/// together with its pod may arrive slightly later.
const FIRST_EVENT_DELAY: Duration = Duration::from_secs(1);
const MEMORY_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The tmpfs is this many times the size cap. It needs room for the current generation, the next
/// one, and old ones that readers may still be using.
const TMPFS_FACTOR: u64 = 4;
/// The memory of a volume without its files: its task, its records, and the kernel's mount.
const VOLUME_MEMORY: u64 = 32 << 10;
/// Payloads above this size are handled on a separate thread, so as not to block the async runtime.
const SMALL_PAYLOAD: u64 = 256 << 10;
const SMALL_POD: u64 = 64 << 10;

/// Problems, keyed by their subject. Each subject causes one event, even if its message varies.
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
    /// True if the signal was pending before a restart. It may be for a change that has not been
    /// written yet.
    is_signal_deferred: bool,
    reported: BTreeSet<String>,
    write_backoff: Backoff,
    /// The memory charged for the tmpfs, and for the files that are about to be written to it.
    charge: Charge,
    /// The arrival time of the oldest change that has not been written to the files yet.
    behind_since: Option<Instant>,
    is_stale: bool,
}

/// The result of combining the current content of all sources.
struct Composed {
    /// What the volume should hold, if that is known and may be written.
    payload: Option<Payload>,
    problems: Problems,
    due: Option<Instant>,
    received_at: Option<Instant>,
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
        let budget = projector.cx.budget.of(&current.id().namespace);
        let mut charge = budget.empty_charge();
        if is_mounted {
            writer.adopt(&|content| Ok::<_, ProjectionError>(projector.adopted.share(content)?))?;
            charge.try_set(cost(&attributes, writer.memory()), Need::Replacement)?;
        }
        Ok(Self {
            inputs: Inputs::new(
                &projector,
                &budget,
                std::mem::take(&mut plan.sources),
                is_mounted.then(|| writer.written()),
            )?,
            pending: writer
                .note()
                .and_then(|note| serde_json::from_slice(&note).ok())
                .unwrap_or_default(),
            id: current.id(),
            name: name.to_owned(),
            target: target.to_owned(),
            is_signal_deferred: is_mounted,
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
        let (report_at, deadline) = (
            Instant::now() + FIRST_EVENT_DELAY,
            Instant::now() + SOURCE_TIMEOUT,
        );
        loop {
            let Composed {
                payload,
                mut problems,
                due,
                ..
            } = self.work(|volume| volume.compose(Duration::ZERO)).await;
            let is_ending = self.pod.has_changed().is_err()
                || self.pod.borrow().metadata.deletion_timestamp.is_some();
            let refusal = problems
                .extract_if(.., |_, problem| {
                    !matches!(problem, ProjectionError::Source(_))
                })
                .next();
            match (refusal, payload) {
                (Some((_, error)), _) => return Err(error),
                (None, Some(payload)) => return Ok(payload),
                (None, None) => {}
            }
            if is_ending || Instant::now() >= deadline {
                let awaited = self.inputs.awaited().map(ProjectionError::from);
                if let Some(error) = problems.pop_first().map(|(_, error)| error).or(awaited) {
                    return Err(error);
                }
            }
            let is_quiet = Instant::now() < report_at;
            if !is_quiet {
                self.report(problems, "is waiting");
            }
            self.wait([due, Some(if is_quiet { report_at } else { deadline })])
                .await;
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
        self.projector.cx.table.set_unhealthy(&self.target, false);
        if self.plan.has_sub_path && self.attributes.update == Update::Atomic {
            let message = format!(
                "A container mounts part of the volume {:?} with subPath, which binds the files of that moment and sees \
                 no later edit: mount the whole volume, or set the attribute update: in-place",
                self.name
            );
            self.projector
                .cx
                .events
                .warning(self.id.reference(), Problem::new("SubPathNotLive", message));
        }
        Ok(self)
    }

    pub fn start(self) -> Task {
        Task::spawn(self.run_updates())
    }

    fn compose(&mut self, spread: Duration) -> Composed {
        let pod = self.pod.borrow_and_update().clone();
        // Without the pod's labels and annotations, a downwardAPI source would give empty files.
        if let Some(refusal) = pod.refusal.clone() {
            let problems = [("pod".to_owned(), PlanError::Refused(refusal).into())].into();
            return Composed {
                payload: None,
                problems,
                due: None,
                received_at: None,
            };
        }
        let Gathered {
            payload,
            errors,
            due,
            received_at,
        } = self.inputs.gather(&pod, spread);
        let mut problems: Problems = errors
            .into_iter()
            .map(|(index, error)| (index, ProjectionError::from(error)))
            .map(|(index, error)| (format!("source {index} {}", error.reason()), error))
            .collect();
        let payload = payload.and_then(|payload| self.render_and_check(payload, &mut problems));
        Composed {
            payload,
            problems,
            due,
            received_at,
        }
    }

    /// Renders the templates, and checks the complete payload.
    fn render_and_check(&self, mut payload: Payload, problems: &mut Problems) -> Option<Payload> {
        let cap = self.projector.size_cap;
        if let Some(suffix) = &self.attributes.render {
            let is_confidential = &|source| self.inputs.is_confidential(source);
            let renderer = Renderer {
                suffix,
                size_cap: cap as usize,
                last_good: self.writer.written(),
                is_confidential,
            };
            // Report only the first error, so that a hundred broken templates do not cause a
            // hundred events.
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
        let (before, after) = (
            payload::memory(self.writer.written()),
            payload::memory(payload),
        );
        // Memory borrowed from the budget's reserve for swaps must be returned. That will not
        // happen if the pod keeps old files in use.
        let need = if self.writer.may_keep_old_files() {
            Need::Growth
        } else {
            Need::of(before, after)
        };
        let on_tmpfs = (self.writer.memory() + after).max(self.writer.reserved_for(after));
        Ok(self
            .charge
            .try_set(cost(&self.attributes, on_tmpfs), need)?)
    }

    fn report(&mut self, problems: Problems, consequence: &str) {
        for (_, error) in problems
            .iter()
            .filter(|(subject, _)| !self.reported.contains(*subject))
        {
            let message = format!("The volume {:?} {consequence}: {error}", self.name);
            self.projector.cx.table.warn(
                &self.target,
                &self.id,
                Problem::new(error.reason(), message),
            );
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

    async fn wait(&mut self, wake_times: impl IntoIterator<Item = Option<Instant>>) {
        // Poll, because there is no notification when the budget has room again.
        let retry = self
            .inputs
            .lacks_memory()
            .then(|| Instant::now() + MEMORY_RETRY_DELAY);
        let pod_still_exists = self.pod.has_changed().is_ok();
        tokio::select! {
            () = self.inputs.changed() => {}
            _ = self.pod.changed(), if pod_still_exists => {}
            () = sleep_until(wake_times.into_iter().flatten().chain(retry).min()) => {}
        }
    }
}

/// Returns the memory to charge for a volume. With templates the files count twice, because their
/// output is in the agent's memory as well as on the tmpfs.
fn cost(attributes: &Attributes, on_tmpfs: u64) -> u64 {
    VOLUME_MEMORY + on_tmpfs * if attributes.render.is_some() { 2 } else { 1 }
}

/// Waits until the volume's content is known. Nothing on the node has changed when this returns.
pub async fn prepare(
    projector: &Arc<Projector>,
    id: &PodId,
    name: &str,
    target: &Path,
    attributes: Attributes,
) -> Result<LiveVolume, ProjectionError> {
    let pod = projector.cx.pods.get(id, POD_TIMEOUT).await?;
    let is_heavy = pod.borrow().size as u64 > SMALL_POD;
    let open = || LiveVolume::new(projector.clone(), pod, name, target, attributes, false);
    let mut volume = projector.work(&id.namespace, is_heavy, open).await?;
    let first = volume.first_payload().await?;
    volume.make_room_for(&first)?;
    volume.first = Some(first);
    Ok(volume)
}
