//! Adds to the description of a volume what only its own node needs.

use std::{
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
};

use flexor_api::VolumeReport;
pub use flexor_api::{Aged, VolumeState as State, VolumeType as Type};
use serde::{Deserialize, Serialize};

use crate::cluster::pod::PodId;

/// One volume of one pod, or a device that is stuck on the node after its pods have gone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub report: VolumeReport,
    pub target: PathBuf,
    /// The revision whose driver failed the last mount.
    pub failed_revision: Option<String>,
    /// The first revision that failed to mount the volume.
    pub first_failed_revision: Option<String>,
    /// The key of the lock file that the volume's driver calls hold.
    pub lock_key: String,
}

impl Deref for Entry {
    type Target = VolumeReport;

    fn deref(&self) -> &VolumeReport {
        &self.report
    }
}

impl DerefMut for Entry {
    fn deref_mut(&mut self) -> &mut VolumeReport {
        &mut self.report
    }
}

impl Entry {
    /// Returns the tracing span for work on this volume.
    pub fn span(&self) -> tracing::Span {
        let VolumeReport {
            namespace,
            pod,
            volume,
            driver,
            ..
        } = &self.report;
        // The pod's author wrote the driver's name, and it has not been validated yet.
        let driver = driver
            .as_deref()
            .map(|name| crate::support::abbreviate(name, 128));
        tracing::info_span!("volume", namespace, pod, volume, driver)
    }

    pub fn new(pod: PodId, volume: &str, kind: Type, target: &Path) -> Self {
        let mut entry = Self {
            target: target.to_owned(),
            ..Self::default()
        };
        (entry.volume, entry.kind) = (volume.to_owned(), kind);
        entry.set_pod(pod);
        entry
    }

    pub fn with_driver(mut self, driver: impl ToString, lock_key: String) -> Self {
        (self.driver, self.lock_key) = (Some(driver.to_string()), lock_key);
        self
    }

    pub fn pod_id(&self) -> PodId {
        PodId {
            namespace: self.namespace.clone(),
            name: self.pod.clone(),
            uid: self.pod_uid.clone(),
        }
    }

    pub fn set_pod(&mut self, pod: PodId) {
        (self.namespace, self.pod, self.pod_uid) = (pod.namespace, pod.name, pod.uid);
    }
}
