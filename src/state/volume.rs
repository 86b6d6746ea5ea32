//! The volume records that are kept on disk. `docs/reference/node.md` describes the format, which later
//! releases must still be able to read.

use std::{collections::BTreeMap, path::PathBuf};

use flexor_api::{Capabilities, DriverName};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::pod::PodId,
    host::{disk::disk_set::DiskSet, process},
};

/// The record of one volume that is published at one target path.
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
    /// The volume has not been given to a pod yet.
    Making,
    Ready,
    Removing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    /// A live volume's attributes. They are empty if the record was lost, and must then be read
    /// from the pod.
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
    /// `None` if the record is from the first release, or was lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<RequestDetails>,
    /// Present for a volume of `mount.flexor.dev`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unattached: Option<Announcement>,
}

/// When a volume with no VolumeAttachment has a FlexUse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Announcement {
    /// Its `delete` runs on this node, which knows its own mounts.
    Never,
    /// The controller has to learn that the volume has been on this node.
    OnceMounted,
    BeforeMount,
}

impl FlexVolume {
    pub fn is_self_attached(&self) -> bool {
        self.is_inline || self.unattached.is_some()
    }

    pub fn command_inputs(&self) -> Option<&CommandInputs> {
        (self.driver.inputs.as_ref()).or_else(|| self.details.as_ref()?.inputs.as_ref())
    }
}

/// The rest of the kubelet's request, for the calls that Flexor makes later by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestDetails {
    pub service_account: String,
    pub fs_group: Option<u32>,
    /// Present if the pinned revision is a FlexVolume driver with a `refresh` command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<CommandInputs>,
}

/// What a driver is told about a volume in every call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSpec {
    /// The PersistentVolume's name, or the inline volume's.
    pub name: String,
    /// The namespace of the pod or of the claim. The kubelet passes it only to `mount`, which is
    /// too late to keep tenants' disks apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub fs_type: String,
    pub read_only: bool,
    pub options: BTreeMap<String, String>,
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
    /// The volume has no VolumeAttachment, so the agent attaches and detaches it unasked.
    #[serde(rename = "isInline")]
    pub is_self_attached: bool,
    #[serde(flatten)]
    pub progress: DeviceProgress,
}

impl Device {
    /// The name by which the driver's `detach` knows the volume.
    pub fn attachment_name(&self) -> &str {
        (self.driver.inputs.as_ref()).map_or(&self.spec.name, |inputs| &inputs.volume)
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.progress.boot_id == Some(process::boot_id())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceProgress {
    /// The device's path. `None` until the driver has attached the volume.
    pub path: Option<String>,
    /// The device was blank, and `mkfs` may have begun.
    pub is_formatting: bool,
    pub mounted_by: Option<Mounter>,
    /// The ID of the boot in which the device became ready.
    pub boot_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mounter {
    Driver,
    Flexor,
}

/// The driver that set a volume up. The same driver tears the volume down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverUse {
    pub name: DriverName,
    /// `None` if the record was lost. The serving revision is then used instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned: Option<Pinned>,
    /// Whether the driver was given secret values. The values are never stored in a record.
    pub saw_secrets: bool,
    /// Present if the pinned revision is made of commands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<CommandInputs>,
}

/// What commands are told about a volume, in addition to its [`VolumeSpec`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommandInputs {
    /// `FLEXOR_VOLUME`
    pub volume: String,
    pub claim: String,
    pub mount_options: String,
    pub bytes: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refresh_seconds: Option<u32>,
    /// The namespace of the Secret that the command gets, which says who can write that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_namespace: Option<String>,
}

impl CommandInputs {
    pub fn of_inline(pod_uid: &str, name: &str) -> Self {
        Self {
            volume: format!("pod-{pod_uid}-{name}"),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pinned {
    pub revision: String,
    pub capabilities: Capabilities,
    pub timeout_seconds: u32,
    pub verify_mount: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heal: Option<bool>,
}

/// A PersistentVolume that had to be attached again, and got a different device from the one in its
/// VolumeAttachment. The old device name may belong to another disk by now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reattachment {
    pub volume_id: String,
    pub device: String,
    pub boot_id: String,
}

/// The disks that a volume has used on this node. The record stays after the volume is unmounted,
/// until `detach`.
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
    /// The namespace of the volume's claim.
    pub namespace: Option<String>,
}
