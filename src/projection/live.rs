//! One live volume: its first write, and the task that keeps it current.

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
    inputs::Inputs,
    payload::{self, Payload},
    plan::Plan,
    render::Renderer,
    signal::Pending,
    writer::Writer,
};
use crate::{
    api::Problem,
    cluster::pod::{Pod, PodId},
    host::{files, mount},
    support::{Backoff, Task, sleep_until},
};

const POD_PATIENCE: Duration = Duration::from_secs(10);
/// A first mount waits for its sources within the kubelet's two minutes, and so escapes the kubelet's backoff.
const SOURCE_PATIENCE: Duration = Duration::from_secs(105);
/// A Secret that is applied together with its pod may come this much later without an event.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// Room for the current generation, the next, and those that readers may still be in.
const TMPFS_FACTOR: u64 = 4;
/// Larger payloads are handled off the runtime's own threads.
const SMALL_PAYLOAD: u64 = 256 << 10;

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
        let mut volume = LiveVolume::new(self.clone(), pod, name, target, attributes, false)?;
        volume.first = Some(volume.first_payload().await?);
        Ok(volume)
    }

    /// Keeps a volume current that is mounted already. Until the API server answers, its files stay as they are.
    /// With no `attributes`, those in the pod's spec are used.
    pub fn adopt(
        self: &Arc<Self>,
        pod_uid: String,
        name: String,
        target: PathBuf,
        attributes: BTreeMap<String, String>,
    ) -> Task {
        let projector = self.clone();
        Task::spawn(async move {
            let pod = projector.pods.wait_for(&pod_uid).await;
            let (id, declared) = (pod.borrow().id(), pod.borrow().csi_attributes(&name));
            let attributes = Attributes::parse(if attributes.is_empty() { &declared } else { &attributes })
                .map_err(Into::into);
            match attributes.and_then(|attributes| {
                LiveVolume::new(projector.clone(), pod, &name, &target, attributes, true)
            }) {
                Ok(volume) => volume.follow().await,
                Err(error) => {
                    let message =
                        format!("The volume {name:?} keeps its files, but is no longer updated: {error}");
                    projector.events.warning(id.reference(), Problem::new(error.reason(), message));
                }
            }
        })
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
        if is_mounted {
            writer.adopt()?;
        }
        Ok(Self {
            inputs: Inputs::new(
                &projector,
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
            let (payload, mut problems, due) = self.compose(Duration::ZERO);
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
        )?;
        self.writer.prepare(&self.plan)?;
        self.writer.write(self.first.take().unwrap_or_default())?;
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

    async fn follow(mut self) {
        loop {
            let is_heavy =
                self.attributes.render.is_some() || payload::size(self.writer.written()) > SMALL_PAYLOAD;
            let due = if is_heavy { tokio::task::block_in_place(|| self.refresh()) } else { self.refresh() };
            self.wait(due).await;
        }
    }

    /// Returns the moments at which there is more to do.
    fn refresh(&mut self) -> [Option<Instant>; 3] {
        self.writer.sweep();
        let (payload, mut problems, due) = self.compose(self.attributes.spread);
        let mut retry = None;
        match payload {
            Some(payload) if self.writer.is_up_to_date(&payload) => {}
            Some(_) if self.writer.is_crowded() => retry = Some(Instant::now() + Duration::from_millis(10)),
            Some(payload) => match self.write(payload) {
                Ok(()) => self.write_backoff.reset(),
                Err(error) => {
                    problems.insert("write".to_owned(), error);
                    retry = Some(Instant::now() + self.write_backoff.next_delay());
                }
            },
            None => {}
        }
        self.is_pending_early &= !self.inputs.are_heard();
        if self.writer.is_whole() && !self.is_pending_early {
            self.signal();
        }
        self.report(problems, "keeps its last good files");
        [due, retry, self.writer.sweep()]
    }

    /// What the volume should hold, if that is known and may be written.
    fn compose(&mut self, spread: Duration) -> (Option<Payload>, Problems, Option<Instant>) {
        let pod = self.pod.borrow_and_update().clone();
        let gathered = self.inputs.gather(&pod, spread);
        let errors = gathered.errors.into_iter();
        let mut problems: Problems =
            errors.map(|(index, error)| (format!("source {index}"), error.into())).collect();
        let Some(mut payload) = gathered.payload else { return (None, problems, gathered.due) };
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
            return (None, problems, gathered.due);
        }
        (Some(payload), problems, gathered.due)
    }

    fn write(&mut self, payload: Payload) -> Result<(), ProjectionError> {
        let owed = self.pending.clone();
        let before =
            self.attributes.signal.map(|_| self.writer.written().clone()).filter(|before| *before != payload);
        if before.is_some() {
            self.pending = Pending { containers: self.plan.signalled.clone(), changed: None };
            self.is_pending_early = false;
            self.note_pending();
        }
        let outcome = match payload::size(&payload) > SMALL_PAYLOAD {
            true => tokio::task::block_in_place(|| self.writer.write(payload)),
            false => self.writer.write(payload),
        };
        if before.as_ref() == Some(self.writer.written()) {
            self.pending = owed;
            self.note_pending();
        }
        Ok(outcome?)
    }

    fn signal(&mut self) {
        if let Some(signal) = self.attributes.signal.filter(|_| !self.pending.containers.is_empty()) {
            let pod = self.pod.borrow().clone();
            tokio::task::block_in_place(|| {
                self.pending.deliver(signal, &pod, &self.name, &self.projector.events)
            });
            self.note_pending();
        }
    }

    fn note_pending(&self) {
        if let Err(error) = self.writer.set_note(&serde_json::to_vec(&self.pending).unwrap_or_default()) {
            tracing::warn!(%error, "a pending signal would not survive a crash");
        }
    }

    fn report(&mut self, problems: Problems, consequence: &str) {
        for (_, error) in problems.iter().filter(|(subject, _)| !self.reported.contains(*subject)) {
            let message = format!("The volume {:?} {consequence}: {error}", self.name);
            self.projector.events.warning(self.id.reference(), Problem::new(error.reason(), message));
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
        let is_listed = self.pod.has_changed().is_ok();
        tokio::select! {
            () = self.inputs.changed() => {}
            _ = self.pod.changed(), if is_listed => {}
            () = sleep_until(moments.into_iter().flatten().min()) => {}
        }
    }
}
