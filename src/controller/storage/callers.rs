//! This file chooses the node for a driver call that several nodes could make. It does no I/O.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use super::routes::{capabilities_on, is_gone};
use crate::controller::context::Snapshot;

/// Its indexes are built at the first use, since most passes have no such call.
pub struct Callers<'a> {
    snapshot: &'a Snapshot,
    /// The nodes that have each operation, by its ID.
    assigned: OnceCell<BTreeMap<&'a str, Vec<&'a str>>>,
    /// The nodes that can call each driver.
    able: BTreeMap<String, Vec<&'a str>>,
}

impl<'a> Callers<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self {
            snapshot,
            assigned: OnceCell::new(),
            able: BTreeMap::new(),
        }
    }

    /// An operation that is already assigned stays on its node, as long as that node can run it. New ones are
    /// spread, because the detaches of many lost nodes would not fit into one FlexNode.
    pub fn choose(
        &mut self,
        operation: &str,
        driver: &str,
        preferred: Option<&'a str>,
        is_allowed: impl Fn(&str) -> bool,
    ) -> Option<&'a str> {
        let snapshot = self.snapshot;
        let able = self.able.entry(driver.to_owned()).or_insert_with(|| {
            let nodes = snapshot.reachable.iter().map(String::as_str);
            nodes
                .filter(|node| {
                    !is_gone(node, snapshot) && capabilities_on(node, driver, snapshot).is_some()
                })
                .collect()
        });
        let assigned = self.assigned.get_or_init(|| assignments(snapshot));
        // A hash gives the same choice in each pass, also while the write of an earlier pass is on its way.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(operation);
        let (before, after) = able.split_at((hash as usize).checked_rem(able.len())?);
        (assigned.get(operation).into_iter().flatten().copied())
            .chain(preferred)
            .filter(|node| able.binary_search(node).is_ok())
            .chain(after.iter().chain(before).copied())
            .find(|node| is_allowed(node))
    }
}

fn assignments(snapshot: &Snapshot) -> BTreeMap<&str, Vec<&str>> {
    let mut assigned = BTreeMap::<_, Vec<_>>::new();
    for (name, node) in &snapshot.flex_nodes {
        for operation in &node.spec.operations {
            assigned.entry(&*operation.id).or_default().push(&**name);
        }
    }
    assigned
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flexor_api::{Capabilities, DriverReport, FlexNode};
    use serde_json::{from_value, json};

    use super::*;

    /// Twenty nodes, of which those with an even number have the driver.
    fn cluster() -> Snapshot {
        let mut snapshot = Snapshot::default();
        for number in 0..20 {
            let name = format!("node{number}");
            let mut node = FlexNode::new(&name, Default::default());
            let report = DriverReport {
                driver: "a/b".into(),
                revision: Some("1".into()),
                capabilities: Some(Capabilities::default()),
                ..Default::default()
            };
            (node.status.get_or_insert_default().drivers)
                .extend((number % 2 == 0).then_some(report));
            snapshot.flex_nodes.insert(name.clone(), Arc::new(node));
            snapshot
                .nodes
                .insert(name.clone(), Arc::new(from_value(json!({})).unwrap()));
            snapshot.reachable.insert(name);
        }
        snapshot
    }

    #[test]
    fn many_calls_are_spread_over_the_nodes_that_have_the_driver() {
        let snapshot = cluster();
        let (mut callers, mut counts) = (Callers::new(&snapshot), BTreeMap::<_, u32>::new());
        for number in 0..5000 {
            let node = callers.choose(&format!("detach-{number}"), "a/b", None, |_| true);
            *counts.entry(node.unwrap()).or_default() += 1;
        }
        assert!(
            counts.len() == 10 && counts.values().all(|count| *count < 700),
            "{counts:?}"
        );
        assert_eq!(callers.choose("any", "other/driver", None, |_| true), None);
    }

    #[test]
    fn a_call_stays_on_its_node_while_that_node_can_make_it() {
        let mut snapshot = cluster();
        let node = Arc::make_mut(snapshot.flex_nodes.get_mut("node8").unwrap());
        node.spec.operations.push(flexor_api::Operation {
            id: "call".into(),
            action: flexor_api::Action::Detach,
            never_attached: false,
            volume: Default::default(),
            node: "lost".into(),
            new_bytes: None,
            old_bytes: None,
        });
        let choose = |snapshot: &Snapshot, preferred| {
            let node = Callers::new(snapshot)
                .choose("call", "a/b", Some(preferred), |node| node > "node5");
            node.unwrap().to_owned()
        };
        assert_eq!(choose(&snapshot, "node6"), "node8");
        snapshot.reachable.remove("node8");
        assert_eq!(
            [choose(&snapshot, "node4"), choose(&snapshot, "node7")],
            ["node6"; 2]
        );
    }
}
