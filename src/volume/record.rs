//! What is kept on disk about volumes. `docs/node.md` describes the format, which releases must go on reading.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    api::{Capabilities, DriverName},
    cluster::pod::PodId,
    flex::options::VolumeSpec,
    host::{disk_set::DiskSet, process},
};

/// One volume, at one target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Publication {
    pub volume_id: String,
    pub target: PathBuf,
    pub pod: PodId,
    pub name: String,
    pub phase: Phase,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// No pod has been given it yet.
    Making,
    Ready,
    Removing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    /// Its attributes. Empty when they were lost with a record, and are to be taken from the pod.
    Live(BTreeMap<String, String>),
    Flex(Box<FlexVolume>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlexVolume {
    pub driver: DriverUse,
    pub spec: VolumeSpec,
    pub is_inline: bool,
    pub is_block: bool,
}

/// An attached volume's device, which its publications on the node share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub volume_id: String,
    pub folder: PathBuf,
    pub driver: DriverUse,
    pub spec: VolumeSpec,
    pub is_block: bool,
    /// The agent attaches an inline volume, and so detaches it too.
    pub is_inline: bool,
    #[serde(flatten)]
    pub progress: DeviceProgress,
}

impl Device {
    pub fn is_of_this_boot(&self) -> bool {
        self.progress.boot_id == Some(process::boot_id())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceProgress {
    /// Absent until the driver has attached it.
    pub path: Option<String>,
    /// It was blank, and `mkfs` may have begun.
    pub is_formatting: bool,
    pub mounted_by: Option<Mounter>,
    /// The boot in which it became ready.
    pub boot_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mounter {
    Driver,
    Flexor,
}

/// The driver that a volume was made with, and so is removed with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverUse {
    pub name: DriverName,
    /// Absent when it was lost with a record: the serving revision stands in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned: Option<Pinned>,
    /// It was given secret values, which no record holds.
    pub saw_secrets: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pinned {
    pub revision: String,
    pub capabilities: Capabilities,
    pub timeout_seconds: u32,
    pub verify_mount: bool,
}

/// A PersistentVolume that had to be attached again, and got another device than its VolumeAttachment names.
/// The old name may be another disk's by now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reattachment {
    pub volume_id: String,
    pub device: String,
    pub boot_id: String,
}

/// The disks that a volume has used on this node. It outlasts the volume's mounts, until the `detach`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiskUse {
    pub volume_id: String,
    pub boot_id: String,
    pub disks: DiskSet,
    /// Present for a PersistentVolume that is attached, even if no pod has mounted it yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attached_as: Option<AttachedVolume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachedVolume {
    pub driver: DriverName,
    pub name: String,
    /// Its claim's.
    pub namespace: Option<String>,
}
