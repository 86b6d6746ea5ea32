//! Flexor's CSIStorageCapacity objects. The controller creates one for each node and class, and that node's agent keeps
//! its figure current. So a change of the free space costs one write.

use std::collections::BTreeMap;

use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::Amount;

/// Each of Flexor's objects has this label.
pub const CAPACITY_LABEL: &str = "flexor.dev/capacity";
/// Has a [`Measurement`], as JSON. An object that stands for all nodes has none.
pub const MEASUREMENT_ANNOTATION: &str = "flexor.dev/measurement";
/// Has the warning of the driver's `capacity`.
pub const WARNING_ANNOTATION: &str = "flexor.dev/warning";
/// Names the node whose agent may write the figure.
pub const NODE_ANNOTATION: &str = "flexor.dev/node";
/// The figure of a class that has no limit. It is 1Ei.
pub const UNLIMITED: i64 = 1 << 60;

/// What the agent needs to run `capacity`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    pub driver: String,
    pub fs_type: String,
    pub options: BTreeMap<String, String>,
}

impl Measurement {
    pub fn of(object: &CSIStorageCapacity) -> Option<Self> {
        serde_json::from_str(object.annotations().get(MEASUREMENT_ANNOTATION)?).ok()
    }
}

/// The size of the largest volume that the object allows.
pub fn free_bytes(object: &CSIStorageCapacity) -> i64 {
    let figure = object.capacity.as_ref().and_then(|own| own.0.parse().ok());
    figure.map_or(0, Amount::units)
}
