//! This module defines the parts of built-in objects that the controller reads. The full types would
//! use many times more memory.

mod attachment;
mod attempt;
pub mod claim;
mod snapshot;
mod stored_snapshot;
mod task;
mod volume;
mod volume_ref;

use flexor_api::{FLEX_CSI_DRIVER, FlexDriver, FlexNode};
use k8s_openapi::api::{
    apps::v1::ControllerRevision,
    core::v1::{self, NodeAddress, Taint},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;

pub use self::{
    attachment::*, attempt::*, snapshot::*, stored_snapshot::*, volume::*, volume_ref::*,
};
use super::{
    cache::{Stored, Term},
    keys::{Job, Key},
};
use crate::cluster::informer::Watchable;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = v1::Node)]
#[serde(default)]
pub struct Node {
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct AgentPod {
    pub metadata: ObjectMeta,
    pub spec: AgentPodSpec,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentPodSpec {
    pub node_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    volumes_in_use: Vec<String>,
    addresses: Vec<NodeAddress>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl Status {
    /// Keeps only the Ready condition, and only if it is true.
    fn trim(&mut self) {
        self.conditions
            .retain(|condition| condition.r#type == "Ready" && condition.status == "True");
        self.conditions.shrink_to_fit();
    }
}

impl Node {
    pub fn is_ready(&self) -> bool {
        !self.status.conditions.is_empty()
    }

    /// The address at which other nodes reach it.
    pub fn address(&self) -> Option<&str> {
        Some(&self.status.addresses.first()?.address)
    }

    /// This check matches the node affinity of the agent's DaemonSet.
    pub fn can_run_agent(&self) -> bool {
        let label = |key| self.labels().get(key).map(String::as_str);
        label("kubernetes.io/os").is_none_or(|os| os == "linux")
            && label("type") != Some("virtual-kubelet")
            && label("eks.amazonaws.com/compute-type") != Some("fargate")
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }
}

impl Stored for Node {
    fn trim(&mut self) -> bool {
        self.metadata.annotations = None;
        self.status.trim();
        let addresses = std::mem::take(&mut self.status.addresses).into_iter();
        let best = (addresses.filter(|own| own.type_.ends_with("IP")))
            .min_by_key(|own| own.type_ != "InternalIP");
        self.status.addresses = Vec::from_iter(best);
        let prefix = format!("kubernetes.io/csi/{FLEX_CSI_DRIVER}^");
        let own = |name: &String| name.strip_prefix(&prefix).map(str::to_owned);
        self.status.volumes_in_use = self.status.volumes_in_use.iter().filter_map(own).collect();
        true
    }

    /// The handles of Flexor's volumes that the kubelet has mounted, or is about to mount.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        (self.status.volumes_in_use.iter()).for_each(|handle| add(Term::Handle(handle)));
    }

    /// That list changes with each pod, and must not start a pass over the fleet.
    fn differs_only_in_handles(&self, old: &Self) -> bool {
        (&self.metadata, &self.spec, &self.status.conditions)
            == (&old.metadata, &old.spec, &old.status.conditions)
    }
}

/// Only agent pods that are Ready are stored.
impl Stored for AgentPod {
    fn trim(&mut self) -> bool {
        (
            self.metadata.annotations,
            self.metadata.labels,
            self.metadata.owner_references,
        ) = Default::default();
        self.status.trim();
        !self.status.conditions.is_empty()
    }

    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::Node(&self.spec.node_name));
    }
}

/// The value of the label `app.kubernetes.io/name` on the pods that pull drivers' roots.
pub const ROOT_POD_NAME: &str = "flexor-root";

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct RootPod {
    pub metadata: ObjectMeta,
    status: RootPodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct RootPodStatus {
    phase: String,
}

impl RootPod {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = ControllerRevision)]
pub struct StoredRevision {
    metadata: ObjectMeta,
}

/// Only Flexor's own classes keep their parameters.
impl Stored for StorageClass {
    fn trim(&mut self) -> bool {
        self.metadata.annotations = None;
        self.parameters
            .take_if(|_| self.provisioner != FLEX_CSI_DRIVER);
        true
    }
}

// These types take only text from fields that the API server validates, so decoding them cannot
// fail.
impl Watchable for Node {}
impl Watchable for AgentPod {}
impl Watchable for RootPod {}
impl Watchable for StorageClass {}
impl Watchable for StoredRevision {}

impl Stored for FlexNode {
    /// The drivers that serve on the node.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let serving = self.reports().iter().filter(|own| own.revision.is_some());
        for report in serving {
            add(Term::Driver(&report.driver));
            if report.capabilities.is_some_and(|own| own.capacity) {
                add(Term::Measures(&report.driver));
            }
        }
    }

    fn keys(&self) -> Vec<Key> {
        [Job::CountLocal, Job::Capacity]
            .map(|job| job.key(&self.name_any()))
            .into()
    }
}

impl Stored for FlexDriver {}
impl Stored for RootPod {}
/// A revision keeps its annotations, because they hold the digests of its images and its root.
impl Stored for StoredRevision {
    fn trim(&mut self) -> bool {
        true
    }
}
