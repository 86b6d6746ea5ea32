//! The resources through which `kubectl flexor` asks the agents about their volumes.
//!
//! They pass through the API server, so no agent has to listen on its node's network. They are two kinds, so that
//! an agent can read each question and no other node's answer.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The label of a FlexAnswer that names its FlexQuery.
pub const QUERY_LABEL: &str = "flexor.dev/query";
/// Every agent receives each query, so a longer list of nodes costs more than the answers that it saves.
pub const MAX_NAMED_NODES: usize = 100;
pub const MAX_FOLDERS: usize = 1000;

/// Which volumes the agents are to describe. An absent field selects all.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexQuery",
    doc = "A question to the agents. kubectl flexor creates it, and deletes it when it has the answers."
)]
#[serde(default, rename_all = "camelCase")]
pub struct FlexQuerySpec {
    /// The nodes that are to answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_NAMED_NODES), inner(length(max = 253)))]
    pub nodes: Vec<String>,
    /// The namespace of the volumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub namespace: Option<String>,
    /// The UID of one pod. The answer then also has each volume's recent calls, and its daemon's output.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub pod_uid: Option<String>,
    /// Folders of the node to describe, in place of volumes. Only who may patch PersistentVolumes can ask for this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_FOLDERS), inner(length(max = 4096)))]
    pub folders: Vec<String>,
}

/// What one agent knows of the selected volumes.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexAnswer",
    doc = "One agent's answer to a FlexQuery. It is deleted with that query."
)]
#[serde(rename_all = "camelCase")]
pub struct FlexAnswerSpec {
    /// The agent's node.
    pub node: String,
    /// The volumes.
    #[serde(default)]
    pub volumes: Vec<VolumeReport>,
    /// How many more volumes did not fit into this object.
    #[serde(default)]
    pub omitted: u32,
    /// The folders that the query names, by path.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub folders: BTreeMap<String, FolderReport>,
}

/// What kubectl flexor adopt needs to know of a folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FolderReport {
    /// Its path with no symlink in it. It is empty if the folder does not exist.
    pub resolved: String,
    /// The mount point of its disk, as fstab writes it. It is empty for the node's root.
    pub disk: String,
    /// Whether the folder is that mount point itself.
    pub is_mount_point: bool,
    /// Why it cannot be a volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// One volume of one pod, or a device that is stuck on the node after its pods have gone.
// The type and the state are text, so that a plugin can show those of a newer agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeReport {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name. It is empty if the pod has gone.
    pub pod: String,
    /// The pod's UID.
    pub pod_uid: String,
    /// The volume's name in the pod, or the PersistentVolume's name.
    pub volume: String,
    /// Live, Flex, or Supervised for a native flexVolume.
    #[serde(rename = "type")]
    pub kind: VolumeType,
    /// The driver's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The revision that mounted it, or that failed to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Mounting, Failed, Ready, Stale, Broken or Unmounting.
    pub state: VolumeState,
    /// Whether it has a fault now.
    pub unhealthy: bool,
    /// How much of a claim was in use when it was last measured. A share's subfolder has no figure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_bytes: Option<u64>,
    /// The driver call or the disk tool that is running now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Aged>,
    /// The last error, which may have passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<Aged>,
    /// The resourceVersion that a live volume's files show, or that a flex volume's driver has taken, for each secret/NAME and configmap/NAME.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
    /// The driver's last calls, the oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub recent_calls: Vec<CallReport>,
    /// The end of what the volume's daemon has printed, redacted.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub daemon_output: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeType {
    Live,
    #[default]
    Flex,
    Supervised,
}

// Failed means that the last attempt to mount the volume failed, and that the kubelet will try again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeState {
    #[default]
    Mounting,
    Failed,
    Ready,
    Stale,
    Broken,
    Unmounting,
}

/// A text, and how old it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Aged {
    /// The text.
    pub text: String,
    /// Its age.
    pub age_seconds: u64,
}

/// A call of a driver that has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CallReport {
    /// The call's name, such as mount.
    pub call: String,
    /// How long ago it ended.
    pub age_seconds: u64,
    /// How long it ran.
    pub milliseconds: u64,
    /// How it ended, such as "exit code 1".
    pub end: String,
    /// The end of what it printed, redacted.
    pub output: String,
}
