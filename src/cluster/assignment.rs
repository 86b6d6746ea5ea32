//! This file watches the desired state of this node: its FlexNode and the FlexDrivers.

use std::collections::BTreeMap;

use flexor_api::{FlexDriver, FlexDriverStatus, FlexNode};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use super::informer::{self, Change};

#[derive(Default)]
pub struct Assignment {
    /// `None` does not mean that the node should run no drivers. The controller may not have
    /// created the FlexNode yet.
    pub node: Option<FlexNode>,
    /// How often the FlexNode was listed.
    pub node_lists: u64,
    /// The FlexDrivers by name, without their sources, and with only `stableRevision` in their status. `None` until they have been
    /// listed.
    pub drivers: Option<BTreeMap<String, FlexDriver>>,
}

impl Assignment {
    pub fn start(client: Client, node: &str) -> watch::Receiver<Self> {
        let (sender, receiver) = watch::channel(Self::default());
        let for_node = sender.clone();
        tokio::spawn(informer::run(
            Api::<FlexNode>::all(client.clone()),
            informer::named(node),
            move |change| {
                let is_list = matches!(change, Change::Listed(_));
                let node = match change {
                    Change::Listed(nodes) => nodes.into_iter().next(),
                    Change::Applied(node) => Some(node),
                    Change::Deleted(_) => None,
                    Change::Resumed => return,
                    Change::Failed(error) => {
                        return tracing::warn!(%error, "cannot read this node's FlexNode");
                    }
                };
                for_node.send_modify(|assignment| {
                    assignment.node = node;
                    assignment.node_lists += u64::from(is_list);
                });
            },
        ));
        tokio::spawn(informer::run(
            Api::<FlexDriver>::all(client),
            informer::all(),
            move |change| {
                sender.send_if_modified(|assignment| {
                    let before = assignment.drivers.as_ref().map(generations);
                    informer::apply(&mut assignment.drivers, change);
                    assignment
                        .drivers
                        .iter_mut()
                        .flat_map(BTreeMap::values_mut)
                        .for_each(|driver| {
                            (
                                driver.spec.source,
                                driver.spec.files,
                                driver.spec.commands,
                                driver.metadata.annotations,
                            ) = Default::default();
                            driver.status = driver.status.take().map(|status| FlexDriverStatus {
                                stable_revision: status.stable_revision,
                                ..Default::default()
                            });
                        });
                    assignment.drivers.as_ref().map(generations) != before
                });
            },
        ));
        receiver
    }
}

/// Returns each driver's UID and generation. The generation also increases when a deletion begins.
/// It does not increase on a status update, which is the most common change.
fn generations(drivers: &BTreeMap<String, FlexDriver>) -> Vec<(Option<String>, Option<i64>)> {
    drivers
        .values()
        .map(|driver| (driver.uid(), driver.metadata.generation))
        .collect()
}
