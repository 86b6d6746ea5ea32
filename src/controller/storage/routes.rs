//! This file collects the requests for each node's FlexNode, and says what a node can do. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{Capabilities, ClaimUse, OUT_OF_SERVICE, Operation, OperationResult};
use serde::Serialize;

use crate::controller::{context::Snapshot, objects::Volume};

/// The requests for each node, by node name.
#[derive(Default)]
pub struct Routes(pub BTreeMap<String, Requests>);

#[derive(Default, Serialize)]
pub struct Requests {
    pub operations: Vec<Operation>,
    pub claims: Vec<String>,
}

impl Routes {
    /// Asks a node how its pods use a volume's claim. Returns `None` until the node has a pod that
    /// uses the claim.
    pub fn request_claim_use(
        &mut self,
        node: &str,
        volume: &Volume,
        snapshot: &Snapshot,
    ) -> Option<ClaimUse> {
        let claim = volume.claim()?;
        self.0
            .entry(node.to_owned())
            .or_default()
            .claims
            .push(claim.clone());
        let uses = &snapshot.flex_nodes.get(node)?.status.as_ref()?.claims;
        uses.iter().find(|own| own.claim == claim).cloned()
    }

    /// Assigns an operation to a node. Returns the result that the node has reported so far.
    pub fn send<'a>(
        &mut self,
        node: &str,
        operation: Operation,
        snapshot: &'a Snapshot,
    ) -> Option<&'a OperationResult> {
        let result = snapshot
            .flex_nodes
            .get(node)
            .and_then(|found| found.result_of(&operation.id));
        self.0
            .entry(node.to_owned())
            .or_default()
            .operations
            .push(operation);
        result
    }
}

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
/// machine of a deleted Node may still write: `lost_nodes.rs` has the rule for that.
pub fn is_gone(node: &str, snapshot: &Snapshot) -> bool {
    (snapshot.nodes.get(node)).is_none_or(|node| node.has_taint(OUT_OF_SERVICE))
}

/// Whether the node can reach the volume's storage. Two nodes can have the same hostname label, so a
/// node-local volume has only its home node for as long as that is in its topology.
pub fn is_inside(node: &str, volume: &Volume, snapshot: &Snapshot) -> bool {
    let is_usable_on = |name: &str| {
        (snapshot.nodes.get(name)).is_some_and(|own| volume.is_usable_on(&own.metadata))
    };
    is_usable_on(node)
        && volume
            .home_node()
            .is_none_or(|home| home == node || !is_usable_on(home))
}
