//! The status of a FlexDriver, and the capabilities that a driver reports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

/// Where the driver works, and why it does not elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FlexDriverStatus {
    /// The metadata.generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The newest revision: a hash of the executable and of the fields that are installed with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The last revision that was ready on every reachable selected node, or else the first that was ready on any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_revision: Option<String>,
    /// The last ten stable revisions, the newest first. kubectl flexor rollout undo can return to each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<StableRevision>,
    /// What the driver's init call reported, with the kubelet's defaults filled in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Capabilities>,
    /// readyNodes/desiredNodes, for display.
    pub nodes: String,
    /// How many nodes are selected.
    pub desired_nodes: u32,
    /// How many reachable selected nodes run the newest revision.
    pub updated_nodes: u32,
    /// How many reachable selected nodes run the revision that they were granted, and pass its probe.
    pub ready_nodes: u32,
    /// How many selected nodes are not Ready, or have no Ready agent.
    pub unreachable_nodes: u32,
    /// How many volumes of pods it has on all nodes, apart from native ones under Direct.
    #[serde(default)]
    pub volumes: u32,
    /// How many of those have a fault, or are on a node whose agent is lost.
    #[serde(default)]
    pub unhealthy_volumes: u32,
    /// Up to ten of the nodes on which the driver fails.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<NodeFailure>,
    /// What may not work as expected, though nothing has failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Ready, Progressing and Degraded. Reconciling and Stalled are there for Flux and other readers of kstatus.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// A revision that has been the stable one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StableRevision {
    /// The revision.
    pub revision: String,
    /// When it last became stable.
    pub since: Time,
}

/// Why the driver fails on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeFailure {
    /// The node's name.
    pub node: String,
    /// The cause, in one word that programs can match.
    pub reason: String,
    /// The cause and the remedy, for people.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Capabilities {
    /// Volumes are attached to the node before they are mounted.
    pub attach: bool,
    /// Volumes may be relabelled for SELinux.
    pub selinux_relabel: bool,
    /// A pod's fsGroup is applied to the volume's files.
    pub fs_group: bool,
    /// A grown volume needs its filesystem grown on the node.
    #[serde(rename = "requiresFSResize")]
    pub requires_fs_resize: bool,
    /// The volume's usage is reported.
    pub supports_metrics: bool,
    /// The driver makes the storage of claims.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provision: bool,
    /// The driver makes the storage of a claim as a copy of another's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub clone: bool,
    /// The driver removes the storage that it has made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delete: bool,
    /// The driver says how large a volume it could make.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub capacity: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            attach: true,
            selinux_relabel: true,
            fs_group: true,
            requires_fs_resize: true,
            supports_metrics: false,
            provision: false,
            clone: false,
            delete: false,
            capacity: false,
        }
    }
}
