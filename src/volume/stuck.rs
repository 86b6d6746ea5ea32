//! Volumes that cannot leave the node: telling of them, and `flexor release`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

use super::{
    Removal, Shared, VolumeError, Volumes,
    listing::{Draft, Entry, State, Type},
    record::{Device, Phase, Publication},
};
use crate::{
    api::{Operation, Problem},
    cluster::pod::PodId,
    support::{describe, lock},
};

/// All of this is only in memory. After a restart, the next failure brings it back.
#[derive(Default)]
pub(super) struct Stuck {
    /// By target, what each pod was last told.
    targets: Mutex<BTreeMap<PathBuf, String>>,
    /// By the `target` of their entries, the devices whose pods have gone.
    devices: Mutex<BTreeMap<PathBuf, Draft>>,
    /// The controller's detaches that keep failing, by the same key.
    detaches: Mutex<BTreeMap<PathBuf, Operation>>,
    /// The ids of the detaches that pass without the driver's consent.
    released: Mutex<BTreeSet<String>>,
}

impl Stuck {
    pub(super) fn has_target(&self, target: &Path) -> bool {
        lock(&self.targets).contains_key(target)
    }

    pub(super) fn forget_target(&self, target: &Path) {
        lock(&self.targets).remove(target);
    }

    pub(super) fn devices(&self) -> Vec<Draft> {
        lock(&self.devices).values().cloned().collect()
    }

    pub(super) fn is_released(&self, operation: &Operation) -> bool {
        lock(&self.released).contains(&operation.id)
    }
}

/// Names one entry of `flexor volumes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    pub volume: String,
    /// `NAMESPACE/NAME`, a name alone, or a UID.
    pub pod: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error("this node has no such volume: see flexor volumes")]
    Unknown,
    #[error("the volume is {0:?}. Only a volume that is Unmounting and has an error can be released")]
    NotStuck(State),
    #[error("several stuck volumes have that name: add --pod with one of {0}")]
    Ambiguous(String),
    #[error("the volume is unmounted already, and waits for what its last error names")]
    NotMounted,
}

impl Selection {
    fn pick(&self, entries: Vec<Entry>) -> Result<Entry, SelectionError> {
        let names =
            |pod: &PodId| [format!("{}/{}", pod.namespace, pod.name), pod.name.clone(), pod.uid.clone()];
        let is_meant = |entry: &Entry| {
            entry.volume == self.volume && self.pod.as_ref().is_none_or(|pod| names(&entry.pod).contains(pod))
        };
        let is_stuck = |entry: &Entry| entry.state == State::Unmounting && entry.last_error.is_some();
        let (mut stuck, others): (Vec<_>, Vec<_>) = entries.into_iter().filter(is_meant).partition(is_stuck);
        // A PersistentVolume's device has no pod to name. It can leave only after its pods, so they come first.
        stuck.sort_by_key(|entry| entry.pod.uid.is_empty());
        let pods: Vec<&str> =
            stuck.iter().map(|entry| &*entry.pod.uid).filter(|uid| !uid.is_empty()).collect();
        if pods.iter().any(|uid| *uid != pods[0]) {
            return Err(SelectionError::Ambiguous(pods.join(", ")));
        }
        let missing =
            || others.first().map_or(SelectionError::Unknown, |other| SelectionError::NotStuck(other.state));
        stuck.into_iter().next().ok_or_else(missing)
    }
}

impl Volumes {
    /// The kubelet only logs a failed teardown, so a pod that stays Terminating would not say why.
    pub(super) fn report_stuck(&self, pod: &PodId, volume: &str, target: &Path, error: &str) {
        self.around.troubles.set_ailing(target, true);
        let told = lock(&self.stuck.targets).insert(target.to_owned(), error.to_owned());
        if told.as_deref() != Some(error) && !pod.name.is_empty() {
            let message = format!("The volume {volume:?} cannot be removed yet, and is tried again: {error}");
            self.around.troubles.report(target, pod, Problem::new("FailedUnmount", message));
        }
        self.around.troubles.note(target, error);
    }

    pub(super) fn report_stuck_device(&self, device: &Device, error: &VolumeError) {
        let uid = self.around.layout.inline_pod_of(&device.folder).unwrap_or_default();
        let pod =
            PodId { namespace: device.spec.namespace.clone().unwrap_or_default(), uid, ..PodId::default() };
        let entry = Entry {
            driver: Some(device.driver.name.to_string()),
            revision: device.driver.pinned.as_ref().map(|pinned| pinned.revision.clone()),
            ..Entry::new(pod, &device.spec.name, Type::Flex, &device.folder)
        };
        self.list_stuck_device(Draft { entry, lock_key: device.volume_id.clone() }, &describe(error));
    }

    pub(super) fn report_stuck_detach(&self, operation: &Operation, key: &Path, error: &VolumeError) {
        let volume = &operation.volume;
        let pod = PodId { namespace: volume.namespace.clone().unwrap_or_default(), ..PodId::default() };
        let entry =
            Entry { driver: Some(volume.driver.clone()), ..Entry::new(pod, &volume.name, Type::Flex, key) };
        lock(&self.stuck.detaches).insert(key.to_owned(), operation.clone());
        self.list_stuck_device(Draft { entry, lock_key: volume.handle.clone() }, &describe(error));
    }

    /// By now the device's last pod has gone, so the event is the driver's.
    pub(super) fn list_stuck_device(&self, mut device: Draft, error: &str) {
        let (entry, node) = (&mut device.entry, &self.around.node);
        entry.state = State::Unmounting;
        let message =
            format!("The volume {:?} cannot leave {node} yet, and is tried again: {error}", entry.volume);
        self.tell_driver(entry, Problem::new("FailedUnmountDevice", message));
        self.around.troubles.note(&entry.target, error);
        lock(&self.stuck.devices).insert(entry.target.clone(), device);
    }

    fn tell_driver(&self, entry: &Entry, problem: Problem) {
        let driver = entry.driver.as_ref().and_then(|name| name.parse().ok());
        if let Some(reference) = driver.and_then(|driver| self.around.drivers.reference(&driver)) {
            self.around.events.warning(reference, problem);
        }
    }

    pub(super) fn clear_stuck_device(&self, key: &Path) {
        lock(&self.stuck.devices).remove(key);
        lock(&self.stuck.detaches).remove(key);
        self.around.troubles.forget(key);
    }

    /// The controller no longer asks for the operation.
    pub fn forget_operation(&self, id: &str) {
        lock(&self.stuck.released).remove(id);
        let failed =
            lock(&self.stuck.detaches).iter().find(|(_, own)| own.id == id).map(|(key, _)| key.clone());
        failed.iter().for_each(|key| self.clear_stuck_device(key));
    }

    /// Takes a stuck volume off the node without its driver's consent. A disk that the kernel holds still stays.
    pub async fn release(self: &Arc<Self>, selection: &Selection) -> Shared<Entry> {
        let entry = selection.pick(self.list()).map_err(VolumeError::from)?;
        let (volumes, chosen) = (self.clone(), entry.clone());
        let release = async move {
            Box::pin(volumes.release_entry(&chosen)).await?;
            let message = format!(
                "An administrator released the volume {:?} on {}, without the driver's consent",
                chosen.volume, volumes.around.node
            );
            volumes.tell_driver(&chosen, Problem::new("VolumeReleased", message));
            Ok(())
        };
        self.changes.run(format!("release {:?}", entry.target), release).await.map(|()| entry)
    }

    async fn release_entry(&self, entry: &Entry) -> Result<(), VolumeError> {
        let key = &entry.target;
        if entry.kind == Type::Supervised {
            return self.release_native(key);
        }
        let Some(volume_id) = self.recorded_volume_id(key) else { return self.release_detach(key).await };
        // The volume may have left, or have been mounted again, while this waited for the lock.
        let _turn = self.locks.take(&volume_id).await;
        if let Some(publication) = self.records.get::<Publication>(key) {
            if publication.phase != Phase::Removing {
                return Err(SelectionError::NotStuck(State::Ready).into());
            }
            self.remove(publication, Removal::Forced).await?;
            self.forget(key);
        } else if let Some(device) = self.records.get::<Device>(key) {
            if !self.users_of(key).is_empty() {
                return Err(SelectionError::NotStuck(State::Ready).into());
            }
            self.release_device(device, Removal::Forced).await?;
        }
        self.released.notify_waiters();
        Ok(())
    }

    async fn release_detach(&self, key: &Path) -> Result<(), VolumeError> {
        let Some(operation) = lock(&self.stuck.detaches).get(key).cloned() else { return Ok(()) };
        lock(&self.stuck.released).insert(operation.id.clone());
        let outcome = self.perform(&operation).await;
        if outcome.is_err() {
            lock(&self.stuck.released).remove(&operation.id);
        }
        self.released.notify_waiters();
        outcome.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::listing::Aged;

    fn entry(pod: &str, state: State) -> Entry {
        let uid = if pod.is_empty() { String::new() } else { format!("uid-{pod}") };
        let pod = PodId { namespace: "shop".into(), name: pod.into(), uid };
        let last_error = Some(Aged { text: "busy".into(), age_seconds: 1 });
        Entry { state, last_error, ..Entry::new(pod, "data", Type::Flex, Path::new("/target")) }
    }

    #[test]
    fn only_one_stuck_volume_is_ever_picked() {
        let pick = |volume: &str, pod: Option<&str>, entries: &[Entry]| {
            let selection = Selection { volume: volume.into(), pod: pod.map(Into::into) };
            selection.pick(entries.to_vec()).map_or_else(|error| error.to_string(), |entry| entry.pod.uid)
        };
        let [device, a, b] = ["", "a", "b"].map(|pod| entry(pod, State::Unmounting));
        let all = [device, a, entry("running", State::Ready), b];
        assert_eq!(pick("data", None, &all[..3]), "uid-a");
        assert!(pick("data", None, &all).ends_with("one of uid-a, uid-b"));
        for name in ["shop/b", "b", "uid-b"] {
            assert_eq!(pick("data", Some(name), &all), "uid-b");
        }
        assert!(pick("data", Some("running"), &all).contains("is Ready"));
        assert!(pick("other", None, &all).contains("no such volume"));
        assert!(pick("data", None, &[Entry { last_error: None, ..all[1].clone() }]).contains("has an error"));
    }
}
