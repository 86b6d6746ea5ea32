//! This file finds the volumes that still need a driver, for a `detach` or a `delete`. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::controller::{
    context::Snapshot,
    provisioning::Attempt,
    storage::{Attached, attached_by_driver},
};

#[derive(Default)]
pub struct Dependents {
    pub attached: Vec<Attached>,
    /// How many volumes the driver will have to delete, and the name of the first.
    pub provisioned: Option<(usize, String)>,
    /// The nodes that have to keep the driver, because no other node can do their part.
    pub nodes: BTreeSet<String>,
}

pub fn by_driver(snapshot: &Snapshot) -> BTreeMap<String, Dependents> {
    let of_attached = |attached: Vec<Attached>| Dependents {
        nodes: attached.iter().map(|own| own.node.clone()).collect(),
        attached,
        provisioned: None,
    };
    let mut all: BTreeMap<_, _> = (attached_by_driver(snapshot).into_iter())
        .map(|(driver, attached)| (driver, of_attached(attached)))
        .collect();
    let attempts = Attempt::all(snapshot);
    let unfinished = (attempts.iter())
        .filter(|attempt| !snapshot.volumes.contains_key(attempt.volume.name()))
        .map(|attempt| (&attempt.volume, Some(&*attempt.node)));
    let finished = (snapshot.volumes.values())
        .filter(|volume| volume.has_delete_policy() && volume.is_provisioned())
        .map(|volume| (&**volume, volume.home_node()));
    for (volume, node) in finished.chain(unfinished) {
        let own = all
            .entry(volume.driver().unwrap_or_default().to_owned())
            .or_default();
        own.provisioned
            .get_or_insert_with(|| (0, volume.name().to_owned()))
            .0 += 1;
        own.nodes.extend(node.map(str::to_owned));
    }
    all
}
