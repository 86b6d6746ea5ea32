//! This file defines the parts of built-in objects that the controller reads. The full types would
//! use many times more memory.

use std::collections::BTreeMap;

use flexor_api::{Amount, FLEX_CSI_DRIVER, FlexDriver, FlexNode};
use k8s_openapi::api::{
    apps::v1::ControllerRevision,
    core::v1::{
        CSIPersistentVolumeSource, ConfigMap, PersistentVolumeClaim, Taint, {self},
    },
    storage::v1::VolumeAttachment,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use super::store::Stored;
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
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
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
        true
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

/// This annotation on a PersistentVolume names the node that it was last attached to.
pub const LAST_NODE_ANNOTATION: &str = "flexor.dev/last-node";

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = v1::PersistentVolume)]
#[serde(default)]
pub struct Volume {
    pub metadata: ObjectMeta,
    pub spec: VolumeSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub csi: Option<Box<CSIPersistentVolumeSource>>,
    pub claim_ref: Option<Box<v1::ObjectReference>>,
    pub access_modes: Vec<String>,
    pub capacity: BTreeMap<String, String>,
    pub mount_options: Vec<String>,
    pub volume_mode: String,
}

impl Volume {
    /// Returns the volume's claim as `namespace/name`.
    pub fn claim(&self) -> Option<String> {
        let claim = self.spec.claim_ref.as_ref()?;
        Some(format!(
            "{}/{}",
            claim.namespace.as_ref()?,
            claim.name.as_ref()?
        ))
    }
}

impl Stored for Volume {
    fn trim(&mut self) -> bool {
        self.annotations_mut()
            .retain(|key, _| key == LAST_NODE_ANNOTATION);
        self.spec
            .csi
            .as_ref()
            .is_some_and(|csi| csi.driver == FLEX_CSI_DRIVER)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = ControllerRevision)]
pub struct StoredRevision {
    metadata: ObjectMeta,
}

/// Returns the requested size and the current capacity of a claim, in bytes.
pub fn claim_sizes(claim: &PersistentVolumeClaim) -> Option<(i64, i64)> {
    let requested = claim
        .spec
        .as_ref()?
        .resources
        .as_ref()?
        .requests
        .as_ref()?
        .get("storage")?;
    Some((
        bytes(&requested.0)?,
        bytes(&claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0)?,
    ))
}

pub fn bytes(quantity: &str) -> Option<i64> {
    quantity.parse().ok().map(Amount::units)
}

/// A claim that is being expanded keeps its spec and status. Any other claim keeps only its
/// identity and access modes.
impl Stored for PersistentVolumeClaim {
    fn trim(&mut self) -> bool {
        self.metadata.annotations = None;
        if claim_sizes(self).is_none_or(|(requested, given)| requested <= given) {
            let ObjectMeta {
                namespace,
                name,
                uid,
                resource_version,
                ..
            } = std::mem::take(&mut self.metadata);
            let access_modes = self.spec.take().and_then(|spec| spec.access_modes);
            *self = Self {
                metadata: ObjectMeta {
                    namespace,
                    name,
                    uid,
                    resource_version,
                    ..Default::default()
                },
                spec: Some(v1::PersistentVolumeClaimSpec {
                    access_modes,
                    ..Default::default()
                }),
                status: None,
            };
        }
        true
    }

    fn key(&self) -> String {
        format!(
            "{}/{}",
            self.namespace().unwrap_or_default(),
            self.name_any()
        )
    }
}

impl Stored for VolumeAttachment {
    fn trim(&mut self) -> bool {
        self.spec.attacher == FLEX_CSI_DRIVER
    }
}

// These types take only text from fields that the API server validates, so decoding them cannot
// fail.
impl Watchable for Node {}
impl Watchable for AgentPod {}
impl Watchable for RootPod {}
impl Watchable for Volume {}
impl Watchable for StoredRevision {}

impl Stored for ConfigMap {}
impl Stored for FlexDriver {}
impl Stored for FlexNode {}
impl Stored for RootPod {}
/// A revision keeps its annotations, because they hold the digests of its images and its root.
impl Stored for StoredRevision {
    fn trim(&mut self) -> bool {
        true
    }
}
