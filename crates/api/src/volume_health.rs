//! What a FlexNode says of its volumes. It holds nothing that changes while a fault stays the same.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The condition of a FlexNode that is true while none of its volumes has a fault.
pub const VOLUMES_HEALTHY: &str = "VolumesHealthy";

/// The volumes that Flexor has on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeVolumes {
    /// How many there are.
    pub total: u32,
    /// How many cannot be mounted, are stale or broken, or cannot be removed.
    pub unhealthy: u32,
    /// Up to five of those.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub first_unhealthy: Vec<UnhealthyVolume>,
    /// The counts of each driver that has volumes here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drivers: Vec<DriverVolumes>,
}

/// A volume that has a fault. kubectl flexor volumes shows its error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UnhealthyVolume {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name. It is empty if the pod has gone.
    pub pod: String,
    /// The volume's name in the pod, or the PersistentVolume's name.
    pub volume: String,
    /// Failed, Stale, Broken or Unmounting.
    pub state: String,
}

/// One driver's volumes on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DriverVolumes {
    /// The name that pods use.
    pub driver: String,
    /// How many there are.
    pub total: u32,
    /// How many have a fault.
    pub unhealthy: u32,
    /// The serving revision, while it has one of them mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mounted_revision: Option<String>,
    /// Present while the serving revision fails to mount some of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_failures: Option<MountFailures>,
}

/// The volumes that a revision fails to mount.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MountFailures {
    /// The revision.
    pub revision: String,
    /// How many volumes it fails to mount.
    pub volumes: u32,
    /// The first of them, as namespace/pod/volume.
    pub first: String,
    /// The beginning of that volume's first error.
    pub message: String,
    /// The revisions with which those volumes first failed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<String>,
}

impl NodeVolumes {
    pub fn of_driver(&self, driver: &str) -> Option<&DriverVolumes> {
        self.drivers.iter().find(|own| own.driver == driver)
    }
}
