//! This file exports metrics on rollouts, nodes and moves. Only the leader exports them, because only the
//! leader knows their state.

use std::sync::{Arc, Mutex};

use flexor_api::{AGENT_UNREACHABLE, FlexDriverStatus, FlexNode, MovePhase, MoveState, Transfer};
use kube::ResourceExt;
use prometheus_client::metrics::gauge::Gauge;

use super::{
    cache::{Cache, Objects, Snapshot},
    moving::{Move, transfer_of},
};
use crate::{
    support::lock,
    telemetry::metrics::{self, Labels},
};

/// Has the cache while this controller leads.
#[derive(Clone, Default)]
pub struct LeaderMetrics(Arc<Mutex<Option<Arc<Cache>>>>);

/// The metrics are exported until this is dropped.
pub struct Exported(LeaderMetrics);

impl Drop for Exported {
    fn drop(&mut self) {
        *lock(&self.0.0) = None;
        metrics::PROVISIONING_BACKLOG.clear();
    }
}

/// Counts one key in the provisioner's backlog until it is dropped.
pub struct Backlog(Gauge);

impl Backlog {
    pub fn count(kind: &str) -> Self {
        let labels = vec![("kind", kind.to_owned())];
        let gauge = metrics::PROVISIONING_BACKLOG.get_or_create(&labels).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl LeaderMetrics {
    pub fn start() -> Self {
        let leader_metrics = Self::default();
        let own = leader_metrics.clone();
        metrics::gauge(
            "controller_leader",
            "1 for the controller that leads",
            move || vec![(vec![], own.snapshot().is_some().into())],
        );
        let own = leader_metrics.clone();
        metrics::gauge("nodes", "The nodes on which an agent has run", move || {
            own.snapshot()
                .iter()
                .flat_map(|seen| count_nodes(&seen.flex_nodes))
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
        leader_metrics.for_each_move("move_bytes", "What a volume's move has read", |own| {
            own.bytes
        });
        leader_metrics.for_each_move(
            "move_bytes_per_second",
            "How fast a volume's move has last read",
            |own| own.bytes_per_second,
        );
        leader_metrics
    }

    fn for_each_move(&self, name: &'static str, help: &'static str, read: fn(Transfer) -> i64) {
        let own = self.clone();
        metrics::gauge(name, help, move || {
            let Some(snapshot) = own.snapshot() else {
                return vec![];
            };
            let series = |record| {
                let own = Move::read(record).filter(Move::is_active)?;
                let state = snapshot
                    .volumes
                    .get(own.volume.name())
                    .and_then(|own| MoveState::of(&own.metadata));
                let phase = state.map_or(MovePhase::Pending, |own| own.phase);
                let labels = vec![
                    ("volume", own.volume.name().to_owned()),
                    ("from", own.from),
                    ("to", own.to),
                    ("phase", format!("{phase:?}")),
                ];
                Some((
                    labels,
                    transfer_of(record, &snapshot)
                        .map_or(0, read)
                        .max(0)
                        .cast_unsigned(),
                ))
            };
            snapshot.config_maps.values().filter_map(series).collect()
        });
    }

    pub fn export(&self, cache: &Arc<Cache>) -> Exported {
        *lock(&self.0) = Some(cache.clone());
        for kind in ["claims", "cleanups", "released_volumes"] {
            drop(Backlog::count(kind));
        }
        Exported(self.clone())
    }

    fn snapshot(&self) -> Option<Snapshot> {
        let snapshot = lock(&self.0).as_ref()?.snapshot();
        (snapshot.drivers.if_current().is_some() && snapshot.flex_nodes.if_current().is_some())
            .then_some(snapshot)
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
            for driver in own.snapshot().iter().flat_map(|seen| seen.drivers.values()) {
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
