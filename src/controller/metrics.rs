//! The state of rollouts, which only the leader knows and so exports.

use std::sync::{Arc, Mutex};

use kube::ResourceExt;

use super::mirror::Objects;
use crate::{
    api::{FlexDriver, FlexDriverStatus},
    support::{
        lock,
        metrics::{self, Labels},
    },
};

/// The FlexDrivers as last seen, or `None` unless this controller leads.
#[derive(Clone, Default)]
pub struct Exported(Arc<Mutex<Option<Objects<FlexDriver>>>>);

impl Exported {
    pub fn start() -> Self {
        let exported = Self::default();
        let own = exported.clone();
        metrics::gauge("controller_leader", "1 for the controller that leads", move || {
            vec![(vec![], lock(&own.0).is_some().into())]
        });
        exported.for_each_driver("driver_nodes", "A FlexDriver's nodes", "state", |status| {
            let FlexDriverStatus { desired_nodes, updated_nodes, ready_nodes, unreachable_nodes, .. } =
                *status;
            let names = ["desired", "updated", "ready", "unreachable"];
            names.into_iter().zip([desired_nodes, updated_nodes, ready_nodes, unreachable_nodes]).collect()
        });
        exported.for_each_driver(
            "driver_condition",
            "1 while a FlexDriver's condition holds",
            "condition",
            |status| {
                let holds = |kind| status.conditions.iter().any(|condition| condition.holds(kind));
                ["Ready", "Progressing", "Degraded"].map(|kind| (kind, holds(kind).into())).into()
            },
        );
        exported
    }

    pub fn set(&self, drivers: Option<Objects<FlexDriver>>) {
        *lock(&self.0) = drivers;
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
            for driver in lock(&own.0).iter().flat_map(Objects::values) {
                let names = [("flexdriver", driver.name_any()), ("driver", driver.spec.driver.to_string())];
                for (kind, value) in driver.status.iter().flat_map(read) {
                    series.push(([&names[..], &[(label, kind.to_owned())]].concat(), value.into()));
                }
            }
            series
        });
    }
}
