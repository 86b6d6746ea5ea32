//! What the controller tells an agent about a PersistentVolume.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PersistentVolumeRef {
    /// The PersistentVolume's name.
    pub name: String,
    /// Its claim's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Its claim's name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub claim: String,
    /// Its capacity in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<i64>,
    /// Its mountOptions, joined by commas.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub mount_options: String,
    /// Its volumeHandle.
    pub handle: String,
    /// The driver's name.
    pub driver: String,
    /// The driver's options.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
    /// The filesystem type, which may be empty.
    pub fs_type: String,
    /// Whether the PersistentVolume allows no writes.
    pub read_only: bool,
    /// Whether the driver's mount call is given a Secret, which its output might then repeat.
    pub has_secrets: bool,
}

/// The settings about a PersistentVolume that a node needs and CSI requests leave out. They are stored
/// in the VolumeAttachment's `attachmentMetadata`, which the kubelet passes on as the publish
/// context.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AttachmentMetadata {
    pub device: String,
    pub read_only: bool,
    /// `None` if the controller of Flexor's first release attached the volume. That controller did
    /// not read the claim's access modes.
    pub access: Option<Access>,
    /// The claim's name and the volume's capacity. The first release left them out too.
    pub claim: String,
    pub bytes: Option<i64>,
}

/// What the pods on a node may do with a PersistentVolume.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Write,
    /// The volume or its claim allows no writes, so every pod gets it read-only.
    Read,
    /// The claim allows many readers or one writer, and this node has it for readers. A writer has
    /// to wait.
    ReadersOnly,
    /// The readers have gone and a writer waits, so the volume is being detached. No pod may use
    /// it.
    Detaching,
    /// The detach has finished, and the volume is not attached again yet. No pod may use it.
    Detached,
}

impl Access {
    pub fn named(name: &str) -> Option<Self> {
        [
            Self::Write,
            Self::Read,
            Self::ReadersOnly,
            Self::Detaching,
            Self::Detached,
        ]
        .into_iter()
        .find(|access| access.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "Write",
            Self::Read => "Read",
            Self::ReadersOnly => "ReadersOnly",
            Self::Detaching => "Detaching",
            Self::Detached => "Detached",
        }
    }
}

impl AttachmentMetadata {
    pub fn to_map(&self) -> BTreeMap<String, String> {
        let access = self
            .access
            .map(|access| ("access".into(), access.name().into()));
        let others = [
            ("device".into(), self.device.clone()),
            ("readOnly".into(), self.read_only.to_string()),
        ];
        let claim = (!self.claim.is_empty()).then(|| ("claim".into(), self.claim.clone()));
        let bytes = self.bytes.map(|bytes| ("bytes".into(), bytes.to_string()));
        others
            .into_iter()
            .chain(access)
            .chain(claim)
            .chain(bytes)
            .collect()
    }

    pub fn from_map(map: &BTreeMap<String, String>) -> Self {
        Self {
            device: map.get("device").cloned().unwrap_or_default(),
            read_only: map.get("readOnly").is_some_and(|value| value == "true"),
            access: map.get("access").and_then(|name| Access::named(name)),
            claim: map.get("claim").cloned().unwrap_or_default(),
            bytes: map.get("bytes").and_then(|bytes| bytes.parse().ok()),
        }
    }
}
