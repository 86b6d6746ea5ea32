//! This file exports metrics on rollouts and nodes. Only the leader exports them, because only the
//! leader knows their state.

use std::sync::{Arc, Mutex};

use flexor_api::{AGENT_UNREACHABLE, FlexDriver, FlexDriverStatus, FlexNode};
use kube::ResourceExt;

use super::store::Objects;
use crate::{
    support::lock,
    telemetry::metrics::{self, Labels},
};

type Seen = (Objects<FlexDriver>, Objects<FlexNode>);

/// The latest FlexDrivers and FlexNodes, or `None` if this controller is not the leader.
#[derive(Clone, Default)]
pub struct LeaderMetrics(Arc<Mutex<Option<Seen>>>);

impl LeaderMetrics {
    pub fn start() -> Self {
        let leader_metrics = Self::default();
        let own = leader_metrics.clone();
        metrics::gauge(
            "controller_leader",
            "1 for the controller that leads",
            move || vec![(vec![], lock(&own.0).is_some().into())],
        );
        let own = leader_metrics.clone();
        metrics::gauge("nodes", "The nodes on which an agent has run", move || {
            lock(&own.0)
                .iter()
                .flat_map(|(_, nodes)| count_nodes(nodes))
                .collect()
        });
        leader_metrics.for_each_driver("driver_nodes", "A FlexDriver's nodes", "state", |status| {
            let FlexDriverStatus {
                desired_nodes,
                updated_nodes,
                ready_nodes,
                unreachable_nodes,
                ..
            } = *status;
            let names = ["desired", "updated", "ready", "unreachable"];
            names
                .into_iter()
                .zip([desired_nodes, updated_nodes, ready_nodes, unreachable_nodes])
                .collect()
        });
        leader_metrics.for_each_driver(
            "driver_condition",
            "1 while a FlexDriver's condition holds",
            "condition",
            |status| {
                let holds = |kind| {
                    status
                        .conditions
                        .iter()
                        .any(|condition| condition.holds(kind))
                };
                ["Ready", "Progressing", "Degraded"]
                    .map(|kind| (kind, holds(kind).into()))
                    .into()
            },
        );
        leader_metrics
    }

    pub fn set(&self, seen: Option<Seen>) {
        *lock(&self.0) = seen;
    }

    fn for_each_driver(
        &self,
        name: &'static str,
        help: &'static str,
        label: &'static str,
        read: fn(&FlexDriverStatus) -> Vec<(&'static str, u32)>,
    ) {
        let own = self.clone();
        metrics::gauge(name, help, move || {
            let mut series: Vec<(Labels, u64)> = vec![];
            for driver in lock(&own.0)
                .iter()
                .flat_map(|(drivers, _)| drivers.values())
            {
                let names = [
                    ("flexdriver", driver.name_any()),
                    ("driver", driver.spec.driver.to_string()),
                ];
                for (kind, value) in driver.status.iter().flat_map(read) {
                    series.push((
                        [&names[..], &[(label, kind.to_owned())]].concat(),
                        value.into(),
                    ));
                }
            }
            series
        });
    }
}

fn count_nodes(nodes: &Objects<FlexNode>) -> [(Labels, u64); 3] {
    let state = |node: &FlexNode| match node.ready()? {
        ready if ready.holds("Ready") => Some("ready"),
        ready if ready.reason == AGENT_UNREACHABLE => Some("unreachable"),
        _ => Some("not_ready"),
    };
    ["ready", "not_ready", "unreachable"].map(|wanted| {
        let count = nodes
            .values()
            .filter(|node| state(node) == Some(wanted))
            .count();
        (vec![("state", wanted.to_owned())], count as u64)
    })
}
