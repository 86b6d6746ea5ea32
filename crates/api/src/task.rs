//! Tasks make and remove the storage of claims. Unlike an operation, a task ends at its first failure,
//! because the controller decides what follows.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::PersistentVolumeRef;

/// The limit for a class's parameters, and also for the outputs of one command. All of a node's tasks
/// have to fit into one object.
pub const MAX_OPTION_BYTES: usize = 8 << 10;

/// Returns the size that counts against [`MAX_OPTION_BYTES`], which is that of the JSON.
pub fn option_bytes(options: &BTreeMap<String, String>) -> usize {
    serde_json::json!(options).to_string().len()
}

/// One command for the agent to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageTask {
    /// Identifies the task in status.
    pub id: String,
    /// Provision, Clone or Delete. CheckSecret runs no command, and only reads the Secret.
    pub action: TaskAction,
    /// The volume to make or to remove.
    pub volume: PersistentVolumeRef,
    /// For Clone, the PersistentVolume to copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The provisioner's Secret, which the agent reads itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaskAction {
    Provision,
    Clone,
    Delete,
    CheckSecret,
}

impl TaskAction {
    /// The action that makes a volume.
    pub fn making(is_copy: bool) -> Self {
        if is_copy {
            Self::Clone
        } else {
            Self::Provision
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Provision => "provision",
            Self::Clone => "clone",
            Self::Delete => "delete",
            Self::CheckSecret => "check-secret",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretName {
    /// The Secret's namespace.
    pub namespace: String,
    /// The Secret's name.
    pub name: String,
}

/// The outcome of a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskResult {
    /// The task's id.
    pub id: String,
    /// Why it failed. It is absent if the task succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The command did not end in time, so the storage system may still be doing the work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
    /// The command has succeeded for this volume before, so the storage may hold data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_made: bool,
    /// What provision or clone wrote to FLEXOR_OUTPUT.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<String, String>,
}
