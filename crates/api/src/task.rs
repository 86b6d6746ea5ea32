//! The FlexTask resource. Only nodes have the drivers, so the controller gives each piece of work to an agent.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::CSIPersistentVolumeSource;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CopySpec, Cut, MoveReport, MoveSpec, PersistentVolumeRef, Transfer, sha256_hex};

/// Each agent watches the tasks that have [`node_label`] of its node here.
pub const NODE_LABEL: &str = "flexor.dev/node";
/// The controller sets this to the task's own UID. A task that was restored from its YAML has another UID, and never runs.
pub const ISSUED_ANNOTATION: &str = "flexor.dev/issued";
/// The output in which Attach names the device.
pub const DEVICE_OUTPUT: &str = "device";
/// The limit for a class's parameters, and also for the outputs of one command.
pub const MAX_OPTION_BYTES: usize = 8 << 10;

/// Returns the size that counts against [`MAX_OPTION_BYTES`], which is that of the JSON.
pub fn option_bytes(options: &BTreeMap<String, String>) -> usize {
    serde_json::json!(options).to_string().len()
}

/// A node's name may be longer than a label's value.
pub fn node_label(node: &str) -> String {
    match node.len() <= 63 {
        true => node.to_owned(),
        false => sha256_hex(node)[..63].to_owned(),
    }
}

/// The work to do. It never changes.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexTask",
    derive = "PartialEq",
    status = "FlexTaskStatus",
    category = "flexor",
    doc = "One piece of work for one node. The controller creates it, and deletes it when it has the result or to cancel it.",
    printcolumn = r#"{"name": "Action", "type": "string", "jsonPath": ".spec.action"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#,
    printcolumn = r#"{"name": "Volume", "type": "string", "jsonPath": ".spec.volume.name"}"#,
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Progress", "type": "string", "jsonPath": ".status.progress"}"#,
    printcolumn = r#"{"name": "Error", "type": "string", "jsonPath": ".status.error"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "a task's spec cannot change"}]))]
#[serde(rename_all = "camelCase")]
pub struct FlexTaskSpec {
    /// The node whose agent does the work.
    pub node: String,
    /// What the agent does.
    pub action: Action,
    /// The part of the controller that waits for the result, such as attach/HANDLE.
    pub owner: String,
    /// The volume to act on.
    pub volume: PersistentVolumeRef,
    /// The second node that the work concerns. For Detach, it is the node to detach from, when that one is gone. In a move, it
    /// is the other end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_node: Option<String>,
    /// For Detach, that no attach has succeeded, so that the driver may refuse.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub never_attached: bool,
    /// For Expand, the size to grow to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_bytes: Option<i64>,
    /// For Clone, Copy, Send and Receive, what to copy into the volume. Clone makes its storage. Unless the driver has
    /// filled that too, Copy follows on one node, or Send and Receive on two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<Box<CopySpec>>,
    /// Present if the work is part of a move.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Box<MoveSpec>>,
    /// The provisioner's Secret, which the agent reads itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    Attach,
    Detach,
    Expand,
    Provision,
    Clone,
    Copy,
    Send,
    Receive,
    Move,
    Delete,
    CheckSecret,
    ReportUse,
}

/// When a task ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// At its first result, since the controller decides what follows a failure.
    FirstResult,
    /// When it succeeds. The agent repeats it until then.
    Success,
    /// The agent keeps its status current until it is deleted.
    Never,
}

/// What an action does to the storage.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Small,
    /// It may copy a whole disk.
    Heavy,
    /// It takes a disk away from a node.
    Destructive,
    HeavyAndDestructive,
}

impl Action {
    #[rustfmt::skip]
    fn row(self) -> (&'static str, Ending, Effect) {
        match self {
            Self::Attach      => ("attach",       Ending::Success,     Effect::Small),
            Self::Detach      => ("detach",       Ending::Success,     Effect::Destructive),
            Self::Expand      => ("expand",       Ending::FirstResult, Effect::Small),
            Self::Provision   => ("provision",    Ending::FirstResult, Effect::Small),
            Self::Clone       => ("clone",        Ending::FirstResult, Effect::Heavy),
            Self::Copy        => ("copy",         Ending::FirstResult, Effect::Heavy),
            Self::Send        => ("send",         Ending::FirstResult, Effect::Heavy),
            Self::Receive     => ("receive",      Ending::FirstResult, Effect::Heavy),
            Self::Move        => ("move",         Ending::FirstResult, Effect::Small),
            Self::Delete      => ("delete",       Ending::FirstResult, Effect::HeavyAndDestructive),
            Self::CheckSecret => ("check-secret", Ending::FirstResult, Effect::Small),
            Self::ReportUse   => ("report-use",   Ending::Never,       Effect::Small),
        }
    }

    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn ending(self) -> Ending {
        self.row().1
    }

    /// A namespace may have only a few of these on a node at once.
    pub fn is_heavy(self) -> bool {
        matches!(self.row().2, Effect::Heavy | Effect::HeavyAndDestructive)
    }

    /// The controller asks the API server whether such a task is still right, before it creates it.
    pub fn is_destructive(self) -> bool {
        matches!(
            self.row().2,
            Effect::Destructive | Effect::HeavyAndDestructive
        )
    }

    /// Whether the copier does the work.
    pub fn is_copy(self) -> bool {
        matches!(self, Self::Copy | Self::Send | Self::Receive)
    }

    /// The action that makes a volume.
    pub fn making(is_copy: bool) -> Self {
        if is_copy {
            Self::Clone
        } else {
            Self::Provision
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

impl SecretName {
    /// The Secret that the driver's `mount` gets. Other CSI drivers mount at the stage, so their volumes name it there.
    pub fn of_mount(volume: &CSIPersistentVolumeSource) -> Option<Self> {
        let secret =
            (volume.node_publish_secret_ref.as_ref()).or(volume.node_stage_secret_ref.as_ref())?;
        Some(Self {
            namespace: secret.namespace.clone()?,
            name: secret.name.clone()?,
        })
    }
}

/// What the agent reports. It is absent until the work has a result, or has taken five seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FlexTaskStatus {
    /// Succeeded and Failed are final. Attach and Detach stay Running while the agent tries again.
    pub phase: TaskPhase,
    /// What the agent is doing now, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<String>,
    /// Why the last try failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The command did not end in time, so the storage system may still be doing the work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
    /// Provision or Clone has succeeded for this volume before, so the storage may hold data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_made: bool,
    /// What Provision or Clone wrote to FLEXOR_OUTPUT, or the device of Attach. Send and Receive exchange their public keys here.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<String, String>,
    /// Present once the volume has the whole content of its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<Cut>,
    /// How far the copier has come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
    /// What the node says of a move.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Box<MoveReport>>,
    /// For ReportUse, how the node's pods use the volume's claim. It is absent while none does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim_use: Option<ClaimUse>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum TaskPhase {
    #[default]
    Running,
    Succeeded,
    Failed,
}

/// How the pods on a node use a claim. A VolumeAttachment does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimUse {
    /// Whether a pod has it with readOnly: true.
    pub has_reader: bool,
    /// Whether a pod has it without readOnly: true.
    pub has_writer: bool,
}

impl FlexTaskSpec {
    /// The controller's planner fills in the owner.
    pub fn new(node: &str, action: Action, volume: PersistentVolumeRef) -> Self {
        Self {
            node: node.to_owned(),
            action,
            owner: String::new(),
            volume,
            other_node: None,
            never_attached: false,
            new_bytes: None,
            copy: None,
            moving: None,
            secret: None,
        }
    }

    /// The node to attach to, or to detach from.
    pub fn attached_node(&self) -> &str {
        self.other_node.as_ref().unwrap_or(&self.node)
    }
}

impl FlexTask {
    pub fn is_issued(&self) -> bool {
        let mark = self.annotations().get(ISSUED_ANNOTATION);
        mark.is_some() && mark == self.metadata.uid.as_ref()
    }

    pub fn is_cancelled(&self) -> bool {
        self.annotations().contains_key(crate::CANCELLED_ANNOTATION)
    }

    /// The status, once it is final.
    pub fn result(&self) -> Option<&FlexTaskStatus> {
        (self.status.as_ref()).filter(|status| status.phase != TaskPhase::Running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_of_nodes_get_labels_of_their_own() {
        let [one, two] = ["1", "2"].map(|end| node_label(&format!("{}{end}", "n".repeat(252))));
        assert!(one != two && one.len() == 63);
        assert_eq!(node_label("node1"), "node1");
    }
}
