//! The FlexNode resource. The controller writes its spec, and the node's agent reports in its
//! status.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Capabilities, Condition, NodeVolumes};

/// The reason in a `Ready` condition that the controller writes when the agent cannot.
pub const AGENT_UNREACHABLE: &str = "AgentUnreachable";
/// The reason of a driver whose node lacks a program.
pub const REQUIRED_COMMAND_MISSING: &str = "RequiredCommandMissing";

/// What the controller asks of the node's agent.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexNode",
    derive = "PartialEq",
    status = "FlexNodeStatus",
    category = "flexor",
    doc = "Flexor's view of one node. Flexor writes it; it is named as and owned by the Node.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name": "Drivers", "type": "string", "jsonPath": ".status.readyDrivers"}"#,
    printcolumn = r#"{"name": "Isolation", "type": "string", "jsonPath": ".status.driverIsolation"}"#,
    printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".status.agentVersion"}"#,
    printcolumn = r#"{"name": "Volumes", "type": "integer", "jsonPath": ".status.volumes.total"}"#,
    printcolumn = r#"{"name": "Unhealthy", "type": "integer", "jsonPath": ".status.volumes.unhealthy"}"#,
    printcolumn = r#"{"name": "VolumesHealthy", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"VolumesHealthy\")].status"}"#,
    printcolumn = r#"{"name": "LocalVolumes", "type": "integer", "jsonPath": ".status.localVolumes"}"#,
    printcolumn = r#"{"name": "Kubelet root", "type": "string", "priority": 1, "jsonPath": ".status.kubelet.rootDir"}"#,
    printcolumn = r#"{"name": "Plugin folder", "type": "string", "priority": 1, "jsonPath": ".status.kubelet.pluginDir"}"#,
    printcolumn = r#"{"name": "Kubeconfig", "type": "string", "priority": 1, "jsonPath": ".status.kubelet.kubeconfig"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"VolumesHealthy\")].message"}"#
)]
pub struct FlexNodeSpec {
    /// The drivers that the node is to run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drivers: Vec<Grant>,
}

/// One driver that the node is to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The FlexDriver's name.
    pub name: String,
    /// The name that pods use.
    pub driver: String,
    /// The revision to run.
    pub revision: String,
}

/// What the node's agent reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FlexNodeStatus {
    /// The agent's version.
    pub agent_version: String,
    /// The kubelet's paths, as the agent found them or was told them.
    pub kubelet: KubeletPaths,
    /// Where drivers run, so that their daemons outlive the agent: SystemdScope, CgroupV1 or CgroupV2.
    pub driver_isolation: String,
    /// Ready drivers/granted drivers, for display.
    pub ready_drivers: String,
    /// The state of each driver that is granted, or still on the node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drivers: Vec<DriverReport>,
    /// The node's volumes. It is absent until the agent has counted them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes: Option<NodeVolumes>,
    /// How many PersistentVolumes have their data on this node alone, mounted or not. The controller counts them.
    #[serde(default)]
    pub local_volumes: u32,
    /// Ready: the CSI drivers are registered with the kubelet, the agent can read the node's pods, and the
    /// agent's own pod is Ready. VolumesHealthy: none of its volumes has a fault.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeletPaths {
    /// The kubelet's root folder.
    pub root_dir: String,
    /// The folder in which the kubelet looks for FlexVolume drivers.
    pub plugin_dir: String,
    /// The kubeconfig with which the agent reads pods and their content. It is absent if the agent found none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubeconfig: Option<String>,
}

/// The state of one driver on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DriverReport {
    /// The FlexDriver's name.
    pub name: String,
    /// The name that pods use.
    pub driver: String,
    /// The granted revision that ready, reason and message describe. Empty while the driver is being removed.
    pub observed_revision: String,
    /// The revision that serves volumes. It is an older one while the granted one fails, and absent when none passes its probe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Whether the granted revision is installed and passes its probe.
    pub ready: bool,
    /// Why it is not ready, in one word that programs can match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why it is not ready and the remedy, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// What the serving revision's init call reported, with the kubelet's defaults filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Capabilities>,
    /// The digest of the image that is the serving revision's root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_digest: Option<String>,
    /// Present while the agent needs a pod of the granted revision's root image. It is the folder on the node that
    /// has the program for that pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_pod_folder: Option<String>,
}

impl FlexNode {
    pub fn ready(&self) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.kind == "Ready")
    }

    pub fn reports(&self) -> &[DriverReport] {
        self.status.as_ref().map_or(&[], |status| &status.drivers)
    }

    pub fn report(&self, flex_driver: &str) -> Option<&DriverReport> {
        self.reports()
            .iter()
            .find(|report| report.name == flex_driver)
    }
}
