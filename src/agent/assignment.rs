//! What the cluster asks of this node: its FlexNode, and the FlexDrivers.

use std::collections::BTreeMap;

use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::{
    api::{FlexDriver, FlexNode},
    cluster::follow::{self, Change},
};

#[derive(Default)]
pub struct Assignment {
    /// `None` says nothing about what the node should run: the controller may not have made it yet.
    pub node: Option<FlexNode>,
    /// By name, without their sources and status. `None` until they have been listed.
    pub drivers: Option<BTreeMap<String, FlexDriver>>,
}

impl Assignment {
    pub fn follow(client: Client, node: &str) -> watch::Receiver<Self> {
        let (sender, receiver) = watch::channel(Self::default());
        let for_node = sender.clone();
        tokio::spawn(follow::follow(
            Api::<FlexNode>::all(client.clone()),
            follow::named(node),
            move |change| {
                let node = match change {
                    Change::Listed(nodes) => nodes.into_iter().next(),
                    Change::Applied(node) => Some(node),
                    Change::Deleted(_) => None,
                    Change::Resumed => return,
                    Change::Failed(error) => {
                        return tracing::warn!(%error, "cannot read this node's FlexNode");
                    }
                };
                for_node.send_modify(|assignment| assignment.node = node);
            },
        ));
        tokio::spawn(follow::follow(Api::<FlexDriver>::all(client), follow::all(), move |change| {
            sender.send_if_modified(|assignment| {
                let before = assignment.drivers.as_ref().map(generations);
                follow::mirror(&mut assignment.drivers, change);
                assignment.drivers.iter_mut().flat_map(BTreeMap::values_mut).for_each(|driver| {
                    (driver.spec.source, driver.spec.files, driver.status, driver.metadata.annotations) =
                        Default::default();
                });
                assignment.drivers.as_ref().map(generations) != before
            });
        }));
        receiver
    }
}

/// A deletion that has begun raises the generation too. A change of status, the most common, does not.
fn generations(drivers: &BTreeMap<String, FlexDriver>) -> Vec<(Option<String>, Option<i64>)> {
    drivers.values().map(|driver| (driver.uid(), driver.metadata.generation)).collect()
}
