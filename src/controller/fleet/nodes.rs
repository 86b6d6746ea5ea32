//! This file writes each node's desired state: the grants in its FlexNode, its ready labels, and
//! the removal of its startup taint.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{FlexNode, FlexNodeSpec, Grant};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{ResourceExt, api::PostParams};
use serde_json::{Value, json};

use crate::{
    cluster::{ApiError, call},
    controller::{
        cache::{Cache, Snapshot},
        objects::Node,
        writes::only,
    },
};

const READY_LABEL_PREFIX: &str = "ready.flexor.dev/";

/// The desired state of one node, combined from all the drivers.
#[derive(Default)]
pub struct NodePlan {
    pub grants: Vec<Grant>,
    /// The FlexDrivers that have some revision serving on this node.
    pub serving: BTreeSet<String>,
    /// A driver with `blocksStartup` is not ready yet.
    pub is_blocked: bool,
}

/// Returns the node's FlexNode, unless it belongs to an earlier node with the same name.
pub fn flex_node_of<'a>(node: &Node, snapshot: &'a Snapshot) -> Option<&'a FlexNode> {
    let is_own = |found: &&FlexNode| {
        found
            .owner_references()
            .iter()
            .all(|owner| Some(&owner.uid) == node.metadata.uid.as_ref())
    };
    snapshot
        .flex_nodes
        .get(node.metadata.name.as_deref()?)
        .filter(is_own)
}

pub async fn write_grants(
    cache: &Cache,
    node: &Node,
    plan: &NodePlan,
    snapshot: &Snapshot,
) -> Result<(), ApiError> {
    let name = node.name_any();
    match (flex_node_of(node, snapshot), snapshot.flex_nodes.get(&name)) {
        (Some(found), _) if found.spec.drivers == plan.grants => Ok(()),
        (Some(_), _) => {
            cache
                .flex_nodes
                .merge(&name, json!({"spec": {"drivers": plan.grants}}))
                .await
        }
        (None, Some(former)) => call(cache.flex_nodes.api.delete(&name, &only(former)))
            .await
            .map(drop),
        (None, None) => {
            let mut new = FlexNode::new(
                &name,
                FlexNodeSpec {
                    drivers: plan.grants.clone(),
                },
            );
            let uid = node.uid().unwrap_or_default();
            new.metadata.owner_references = Some(vec![OwnerReference {
                api_version: "v1".into(),
                kind: "Node".into(),
                name,
                uid,
                ..Default::default()
            }]);
            cache
                .flex_nodes
                .write(cache.flex_nodes.api.create(&PostParams::default(), &new))
                .await
                .map(drop)
        }
    }
}

pub async fn write_node(
    cache: &Cache,
    node: &Node,
    plan: &NodePlan,
    taint: &str,
    snapshot: &Snapshot,
) -> Result<(), ApiError> {
    let name = node.name_any();
    let carried = node
        .labels()
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(READY_LABEL_PREFIX)?, value.as_str())));
    let carried: BTreeMap<&str, &str> = carried.collect();
    let stale = carried
        .keys()
        .filter(|driver| !plan.serving.contains(**driver))
        .map(|driver| (*driver, Value::Null));
    let missing = plan
        .serving
        .iter()
        .filter(|driver| carried.get(driver.as_str()) != Some(&"true"))
        .map(|driver| (driver.as_str(), "true".into()));
    let labels: BTreeMap<String, Value> = stale
        .chain(missing)
        .map(|(driver, value)| (format!("{READY_LABEL_PREFIX}{driver}"), value))
        .collect();

    let is_serving = || {
        snapshot.is_reachable(&name)
            && (flex_node_of(node, snapshot).and_then(FlexNode::ready))
                .is_some_and(|own| own.holds("Ready"))
    };
    if node.has_taint(taint) && is_serving() && !plan.is_blocked {
        // A merge patch replaces the whole list of taints, so the write must fail if anyone else
        // has changed the list.
        let others: Vec<_> = node
            .spec
            .taints
            .iter()
            .filter(|own| own.key != taint)
            .collect();
        let metadata = json!({"labels": labels, "resourceVersion": node.resource_version()});
        cache
            .nodes
            .merge(
                &name,
                json!({"metadata": metadata, "spec": {"taints": others}}),
            )
            .await
    } else if !labels.is_empty() {
        cache
            .nodes
            .merge(&name, json!({"metadata": {"labels": labels}}))
            .await
    } else {
        Ok(())
    }
}
