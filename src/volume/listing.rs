//! The table as an operator sees it: `flexor volumes`, and the metrics that count it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Volumes,
    record::{Kind, Phase, Publication},
};
use crate::{
    cluster::pod::PodId,
    flex::shim::Pin,
    host::{call_lock::CallLock, mount},
    support::{lock, metrics},
};

/// One volume of one pod, or a device that cannot leave after its pods. `flexor volumes --output json` prints it, so its fields are a promise.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub pod: PodId,
    pub volume: String,
    #[serde(rename = "type")]
    pub kind: Type,
    pub driver: Option<String>,
    pub revision: Option<String>,
    pub state: State,
    pub target: PathBuf,
    /// The driver's call, or the disk tool, that runs now.
    pub call: Option<Aged>,
    pub last_error: Option<Aged>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Aged {
    pub text: String,
    pub age_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Type {
    Live,
    Flex,
    /// A native `flexVolume`, which the kubelet mounts through a shim.
    Supervised,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Mounting,
    /// The last try to mount it failed, and the kubelet will try again.
    Failed,
    Ready,
    Stale,
    Broken,
    Unmounting,
}

/// An entry, before what changes by the second is added.
#[derive(Clone)]
pub(super) struct Draft {
    pub entry: Entry,
    /// What its calls are locked by.
    pub lock_key: String,
}

impl Entry {
    pub(super) fn new(pod: PodId, volume: &str, kind: Type, target: &Path) -> Self {
        let (volume, target, state) = (volume.to_owned(), target.to_owned(), State::Mounting);
        Self { pod, volume, kind, driver: None, revision: None, state, target, call: None, last_error: None }
    }
}

impl Volumes {
    /// Reads no mounted filesystem, and waits for no volume's lock.
    pub fn list(&self) -> Vec<Entry> {
        let mut all: BTreeMap<PathBuf, Draft> = lock(&self.attempts).clone();
        all.retain(|_, attempt| !self.around.pods.is_surely_gone(&attempt.entry.pod.uid));
        let recorded = self.records.find(|_| true).into_iter().map(recorded);
        let pinned =
            Pin::all(&self.around.layout.state).into_iter().flatten().filter_map(|pin| self.pinned(pin));
        for mut found in recorded.chain(pinned) {
            // After a reboot the record says Ready, whatever becomes of the try to mount it again.
            if let Some(attempt) = all.get(&found.entry.target).filter(|_| found.entry.state == State::Ready)
            {
                found.entry.state = attempt.entry.state;
            }
            all.insert(found.entry.target.clone(), found);
        }
        // The kubelet removes a native device's folder without a call, once nothing is mounted on it.
        let is_there = |entry: &Entry| {
            entry.kind != Type::Supervised
                || mount::state(&entry.target).is_ok_and(|state| state != mount::State::Missing)
        };
        let devices = self.stuck.devices().into_iter().filter(|device| is_there(&device.entry));
        all.extend(devices.map(|device| (device.entry.target.clone(), device)));
        let mut entries: Vec<Entry> = all.into_values().map(|found| self.completed(found)).collect();
        entries.sort_by(|a, b| {
            (&a.pod.namespace, &a.pod.name, &a.volume).cmp(&(&b.pod.namespace, &b.pod.name, &b.volume))
        });
        entries
    }

    fn completed(&self, Draft { mut entry, lock_key }: Draft) -> Entry {
        let trouble = self.around.troubles.of(&entry.target);
        let call =
            (entry.kind != Type::Live).then(|| CallLock::holder(&self.around.layout.call_lock(&lock_key)));
        entry.call = call.flatten().map(|(text, age)| Aged { text, age_seconds: age.as_secs() });
        entry.last_error =
            trouble.last_error.map(|(text, at)| Aged { text, age_seconds: at.elapsed().as_secs() });
        entry.pod = self.around.pods.id_of(&entry.pod.uid).unwrap_or(entry.pod);
        entry.state = match (entry.state, entry.kind, entry.call.as_ref().map(|call| &*call.text)) {
            // A shim keeps no phase.
            (_, Type::Supervised, Some("mount")) => State::Mounting,
            (_, Type::Supervised, Some("unmount")) => State::Unmounting,
            (State::Ready, Type::Supervised, _) if self.stuck.has_target(&entry.target) => State::Unmounting,
            (State::Ready, Type::Live, _) if trouble.is_ailing => State::Stale,
            (State::Ready, ..) if trouble.is_ailing => State::Broken,
            (state, ..) => state,
        };
        entry
    }

    fn pinned(&self, pin: Pin) -> Option<Draft> {
        let mut found = self.native(&pin.driver, &pin.folder)?;
        (found.entry.revision, found.entry.state) = (Some(pin.revision), State::Ready);
        Some(found)
    }

    /// Notes how a try to mount ended.
    pub(super) fn attempted(&self, mut attempt: Draft, error: Option<String>) {
        let target = attempt.entry.target.clone();
        match error {
            None => _ = lock(&self.attempts).remove(&target),
            Some(error) => {
                self.around.troubles.note(&target, &error);
                attempt.entry.state = State::Failed;
                lock(&self.attempts).insert(target, attempt);
            }
        }
    }

    /// The kubelet never unpublishes a volume that failed to mount, so what is known of those goes with their pods.
    pub(super) fn forget_the_gone(&self) {
        lock(&self.attempts).retain(|_, attempt| !self.around.pods.is_surely_gone(&attempt.entry.pod.uid));
        let troubled = self.around.troubles.targets();
        let listed = if troubled.is_empty() { vec![] } else { self.list() };
        let listed: BTreeSet<PathBuf> = listed.into_iter().map(|entry| entry.target).collect();
        troubled.iter().filter(|target| !listed.contains(*target)).for_each(|target| self.forget(target));
    }

    pub(super) fn forget(&self, target: &Path) {
        lock(&self.attempts).remove(target);
        self.stuck.forget_target(target);
        self.clear_stuck_device(target);
    }

    pub(super) fn export_metrics(self: &Arc<Self>) {
        let volumes = self.clone();
        metrics::gauge("volumes", "The node's volumes", move || counts(&volumes.list()));
        let volumes = self.clone();
        metrics::gauge(
            "oldest_call_seconds",
            "The age of the oldest call that runs for a pod's volume",
            move || {
                let ages = volumes.list().into_iter().filter_map(|entry| Some(entry.call?.age_seconds));
                vec![(vec![], ages.max().unwrap_or(0))]
            },
        );
    }
}

fn recorded(publication: Publication) -> Draft {
    let mut entry = Entry::new(publication.pod, &publication.name, Type::Live, &publication.target);
    if let Kind::Flex(volume) = publication.kind {
        entry.kind = Type::Flex;
        entry.driver = Some(volume.driver.name.to_string());
        entry.revision = volume.driver.pinned.map(|pinned| pinned.revision);
    }
    entry.state = match publication.phase {
        Phase::Making => State::Mounting,
        Phase::Ready => State::Ready,
        Phase::Removing => State::Unmounting,
    };
    Draft { entry, lock_key: publication.volume_id }
}

/// Zeros too, so that an alert's series does not come and go.
fn counts(entries: &[Entry]) -> Vec<(metrics::Labels, u64)> {
    use State::*;
    let label = |name, value: &dyn std::fmt::Debug| (name, format!("{value:?}").to_lowercase());
    let mut counts = vec![];
    for kind in [Type::Live, Type::Flex, Type::Supervised] {
        for state in [Mounting, Failed, Ready, Stale, Broken, Unmounting] {
            let count = entries.iter().filter(|entry| (entry.kind, entry.state) == (kind, state)).count();
            counts.push((vec![label("type", &kind), label("state", &state)], count as u64));
        }
    }
    counts
}
