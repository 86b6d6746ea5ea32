//! This file says what a node can do. It does no I/O.

use flexor_api::{Capabilities, OUT_OF_SERVICE};

use crate::controller::{cache::Snapshot, objects::Volume};

/// Returns the capabilities that the driver reports on a node, if some revision of it serves there.
pub fn capabilities_on(node: &str, driver: &str, snapshot: &Snapshot) -> Option<Capabilities> {
    snapshot
        .flex_nodes
        .get(node)?
        .reports()
        .iter()
        .find(|report| report.driver == driver && report.revision.is_some())?
        .capabilities
}

/// Whether an administrator has deleted the node or tainted it as out of service, so that it gets no more work. The
/// machine of a deleted Node may still write: `attach/lost_nodes.rs` has the rule for that.
pub fn is_gone(node: &str, snapshot: &Snapshot) -> bool {
    (snapshot.nodes.get(node)).is_none_or(|node| node.has_taint(OUT_OF_SERVICE))
}

/// Whether the node can reach the volume's storage. Two nodes can have the same hostname label, so a node-local volume
/// has only its home node, unless that has lost its label to another node.
pub fn is_inside(node: &str, volume: &Volume, snapshot: &Snapshot) -> bool {
    let is_usable_on = |name: &str| {
        (snapshot.nodes.get(name)).is_some_and(|own| volume.is_usable_on(&own.metadata))
    };
    match volume.home_node() {
        Some(home) if home == node => {
            is_usable_on(home)
                || snapshot.nodes.contains_key(home) && !snapshot.nodes.keys().any(is_usable_on)
        }
        home => is_usable_on(node) && !home.is_some_and(is_usable_on),
    }
}

/// Says which labels the volume needs, if no node can reach its storage.
pub fn missing_labels(volume: &Volume, snapshot: &Snapshot) -> Option<String> {
    let labels = volume.wanted_labels()?;
    let has_node = (snapshot.nodes.keys()).any(|node| is_inside(node, volume, snapshot));
    (!has_node).then(|| {
        format!("no node has the labels of the volume's nodeAffinity ({labels}): give them to the node that has its storage")
    })
}

/// Says how an administrator declares that the node has stopped.
pub fn remedy_for(node: &str, snapshot: &Snapshot) -> String {
    match snapshot.nodes.contains_key(node) {
        true => format!("If that node is shut down, give it the taint {OUT_OF_SERVICE}:NoExecute"),
        false => format!(
            "That Node is deleted. When its machine is off, run kubectl flexor release --node {node}"
        ),
    }
}

pub fn can_call(node: &str, driver: &str, snapshot: &Snapshot) -> bool {
    snapshot.is_reachable(node)
        && !is_gone(node, snapshot)
        && capabilities_on(node, driver, snapshot).is_some()
}
