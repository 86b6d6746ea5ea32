//! Defines the description of a volume that `flexor volumes` prints.

use std::path::{Path, PathBuf};

pub use flexor_api::Aged;
use serde::{Deserialize, Serialize};

use crate::cluster::pod::PodId;

/// One volume of one pod, or a device that is stuck on the node after its pods have gone.
/// `flexor volumes --output json` prints this, so its fields are a stable interface.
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
    /// The driver call or the disk tool that is running now.
    pub call: Option<Aged>,
    pub last_error: Option<Aged>,
    /// The volume cannot be mounted, is stale or broken, or cannot be removed.
    #[serde(skip)]
    pub has_fault: bool,
    /// The revision whose driver failed the last mount.
    #[serde(skip)]
    pub failed_revision: Option<String>,
    /// The key of the lock file that the volume's driver calls hold.
    #[serde(skip)]
    pub lock_key: String,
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
    /// The last attempt to mount the volume failed, and the kubelet will try again.
    Failed,
    Ready,
    Stale,
    Broken,
    Unmounting,
}

impl Entry {
    /// Returns the tracing span for work on this volume.
    pub fn span(&self) -> tracing::Span {
        let Self {
            pod,
            volume,
            driver,
            ..
        } = self;
        // The pod's author wrote the driver's name, and it has not been validated yet.
        let driver = driver
            .as_deref()
            .map(|name| crate::support::abbreviate(name, 128));
        tracing::info_span!(
            "volume",
            namespace = pod.namespace,
            pod = pod.name,
            volume,
            driver
        )
    }

    pub fn new(pod: PodId, volume: &str, kind: Type, target: &Path) -> Self {
        let (volume, target, state) = (volume.to_owned(), target.to_owned(), State::Mounting);
        Self {
            pod,
            volume,
            kind,
            driver: None,
            revision: None,
            state,
            target,
            call: None,
            last_error: None,
            has_fault: false,
            failed_revision: None,
            lock_key: String::new(),
        }
    }
}
