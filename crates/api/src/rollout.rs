//! The settings that control how a new revision is rolled out across the nodes.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Selector;

const DEFAULT_PERCENT: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// How many nodes may change their revision at the same time, as a number or as a percentage of the selected
    /// nodes. It is rounded down, to at least one. A node whose probe fails, or that becomes unreachable, still
    /// counts, and so halts the rollout. The default is 10%.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "type(self) == int ? self >= 1 : self.matches('^([1-9][0-9]{0,5}|(100|[1-9][0-9]?)%)$')",
        "message": "write a count from 1, or a percentage from 1% to 100%; to hold a rollout, set paused: true",
    }]))]
    pub max_unavailable: Option<IntOrString>,
    /// How long a node must stay ready on the new revision before the next node gets it.
    #[serde(default)]
    pub min_ready_seconds: u32,
    /// If true, no more nodes get the new revision. A return to the stable revision is never paused.
    #[serde(default)]
    pub paused: bool,
    /// A canary. Only these nodes get the new revision, and the others keep the stable one. By default, all nodes get
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<Selector>,
    /// A volume that each node mounts and unmounts with a new revision, before that revision serves there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test_volume: Option<TestVolume>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TestVolume {
    /// The driver's options. Name storage that holds no data, and that several nodes may mount at once.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
    /// With a size, such as 16Mi, the driver's provision makes the volume on each node, and its delete removes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
    /// The name of a Secret in Flexor's namespace, which the commands get. The agents must be allowed to read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// As in a PersistentVolume.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount_options: Vec<String>,
}

impl Rollout {
    pub fn budget(&self, nodes: usize) -> usize {
        let budget = match &self.max_unavailable {
            Some(IntOrString::Int(count)) => usize::try_from(*count).ok(),
            Some(IntOrString::String(text)) => match text.strip_suffix('%') {
                Some(percent) => percent
                    .parse()
                    .ok()
                    .map(|percent: usize| nodes * percent / 100),
                None => text.parse().ok(),
            },
            None => None,
        };
        budget.unwrap_or(nodes * DEFAULT_PERCENT / 100).max(1)
    }
}
