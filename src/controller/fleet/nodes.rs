//! What is written for each node: its FlexNode's grants, its ready labels and its startup taint.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde_json::{Value, json};

use crate::{
    api::{FlexNode, FlexNodeSpec, Grant},
    cluster::{ApiError, call},
    controller::{
        objects::Node,
        world::{Snapshot, World},
    },
};

const READY_LABEL_PREFIX: &str = "ready.flexor.dev/";

/// What the drivers, taken together, want of one node.
#[derive(Default)]
pub struct NodePlan {
    pub grants: Vec<Grant>,
    /// The FlexDrivers of which some revision serves.
    pub serving: BTreeSet<String>,
    /// A driver with `blocksStartup` is not ready yet.
    pub is_blocked: bool,
}

/// The node's FlexNode, unless that was a former node's of the same name.
pub fn flex_node_of<'a>(node: &Node, now: &'a Snapshot) -> Option<&'a FlexNode> {
    let is_own = |found: &&FlexNode| {
        found.owner_references().iter().all(|owner| Some(&owner.uid) == node.metadata.uid.as_ref())
    };
    now.flex_nodes.get(node.metadata.name.as_deref()?).map(|found| &**found).filter(is_own)
}

pub async fn write_grants(
    world: &World,
    node: &Node,
    plan: &NodePlan,
    now: &Snapshot,
) -> Result<(), ApiError> {
    let name = node.name_any();
    match (flex_node_of(node, now), now.flex_nodes.get(&name)) {
        (Some(found), _) if found.spec.drivers == plan.grants => Ok(()),
        (Some(_), _) => world.flex_nodes.merge(&name, json!({"spec": {"drivers": plan.grants}})).await,
        (None, Some(former)) => {
            let only_that = DeleteParams::default()
                .preconditions(Preconditions { uid: former.uid(), resource_version: None });
            call(world.flex_nodes.api.delete(&name, &only_that)).await.map(drop)
        }
        (None, None) => {
            let mut new =
                FlexNode::new(&name, FlexNodeSpec { drivers: plan.grants.clone(), ..Default::default() });
            let uid = node.uid().unwrap_or_default();
            new.metadata.owner_references = Some(vec![OwnerReference {
                api_version: "v1".into(),
                kind: "Node".into(),
                name,
                uid,
                ..Default::default()
            }]);
            call(world.flex_nodes.api.create(&PostParams::default(), &new)).await.map(drop)
        }
    }
}

pub async fn write_node(
    world: &World,
    node: &Node,
    plan: &NodePlan,
    taint: &str,
    now: &Snapshot,
) -> Result<(), ApiError> {
    let name = node.name_any();
    let carried = node
        .labels()
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(READY_LABEL_PREFIX)?, value.as_str())));
    let carried: BTreeMap<&str, &str> = carried.collect();
    let stale =
        carried.keys().filter(|driver| !plan.serving.contains(**driver)).map(|driver| (*driver, Value::Null));
    let missing = plan
        .serving
        .iter()
        .filter(|driver| carried.get(driver.as_str()) != Some(&"true"))
        .map(|driver| (driver.as_str(), "true".into()));
    let labels: BTreeMap<String, Value> = stale
        .chain(missing)
        .map(|(driver, value)| (format!("{READY_LABEL_PREFIX}{driver}"), value))
        .collect();

    let status = flex_node_of(node, now).and_then(|found| found.status.as_ref());
    let is_serving = now.reachable.contains(&name)
        && status.is_some_and(|status| status.conditions.iter().any(|own| own.holds("Ready")));
    if node.has_taint(taint) && is_serving && !plan.is_blocked {
        // A list is replaced whole, so the write must fail if anyone else has changed it.
        let others: Vec<_> = node.spec.taints.iter().filter(|own| own.key != taint).collect();
        let metadata = json!({"labels": labels, "resourceVersion": node.resource_version()});
        world.nodes.merge(&name, json!({"metadata": metadata, "spec": {"taints": others}})).await
    } else if !labels.is_empty() {
        world.nodes.merge(&name, json!({"metadata": {"labels": labels}})).await
    } else {
        Ok(())
    }
}
