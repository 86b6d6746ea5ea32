//! This module reconciles FlexDrivers across the nodes. It handles their revisions, rollouts,
//! status, node labels and removal.

mod dependents;
mod liveness;
mod nodes;
mod pass;
mod plan;
mod revisions;
mod rollout;
mod root_pods;
mod status;
mod tags;
mod volumes;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{FlexDriver, FlexDriverStatus, Problem, REMOVAL_FINALIZER, revision_object_name};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use self::{
    dependents::Dependents,
    liveness::Liveness,
    pass::{Failures, Pass},
    plan::{ReadySince, TargetNode},
    status::Summary,
};
use super::{
    cache::{Snapshot, has_finalizer},
    resize,
    writes::Context,
};

/// Every agent watches the FlexDrivers, so a status in which only the counts changed is written at
/// most once in this period.
const STATUS_PERIOD: Duration = Duration::from_secs(1);
/// The delay grows by one period for each group of this many nodes. That keeps the number of watch
/// events that agents receive linear in the number of agents.
const NODES_PER_PERIOD: u32 = 100;
/// Pods come and go all the time, so a change in only the number of volumes waits this many times as long.
const VOLUME_COUNT_FACTOR: u32 = 10;

pub struct Fleet<'a> {
    context: &'a Context,
    startup_taint: &'a str,
    pods: Api<Pod>,
    revisions: revisions::Revisions,
    driver_states: BTreeMap<String, DriverState>,
    liveness: Liveness,
    failures: Failures,
}

#[derive(Default)]
struct DriverState {
    ready_since: ReadySince,
    status_written: Option<Instant>,
}

impl<'a> Fleet<'a> {
    pub fn new(context: &'a Context, startup_taint: &'a str) -> Self {
        let (client, namespace) = (context.cache.client(), &context.namespace);
        Self {
            context,
            startup_taint,
            pods: Api::namespaced(client.clone(), namespace),
            revisions: revisions::Revisions::new(client, namespace),
            driver_states: BTreeMap::new(),
            liveness: Liveness::default(),
            failures: Failures::new(),
        }
    }

    async fn set_finalizer(&self, driver: &FlexDriver, is_wanted: bool, pass: &mut Pass) {
        let write = (self.context.cache.drivers).set_finalizer(
            driver,
            REMOVAL_FINALIZER,
            is_wanted,
            json!({}),
        );
        pass.write_all("finalizer", [(&*driver.name_any(), write)])
            .await;
    }

    /// Plans one FlexDriver and returns its status. Returns `None` if it is being deleted and needs
    /// no status.
    async fn plan(
        &mut self,
        driver: &FlexDriver,
        targets: &mut [TargetNode<'_>],
        snapshot: &Snapshot,
        pass: &mut Pass,
    ) -> Option<FlexDriverStatus> {
        let (name, earlier) = (driver.name_any(), driver.status.clone().unwrap_or_default());
        let (newest, stable) = (
            earlier.revision.as_deref(),
            earlier.stable_revision.as_deref(),
        );
        let blocked = |blocker| {
            Summary {
                driver,
                newest,
                stable,
                blocker: Some(blocker),
                nodes: &[],
            }
            .status(Timestamp::now())
        };
        let owner = snapshot.driver(&driver.spec.driver)?.name_any();
        let dependents = &Dependents {
            driver: &driver.spec.driver,
            snapshot,
        };
        let has_finalizer = has_finalizer(driver, REMOVAL_FINALIZER);
        if driver.metadata.deletion_timestamp.is_some() {
            // If another FlexDriver has the same `driver`, it takes over the driver and its
            // volumes, so there is nothing to wait for.
            let wait = if owner == name {
                plan::plan_removal(driver, dependents, targets)
            } else {
                None
            };
            if wait.is_none() && has_finalizer {
                self.set_finalizer(driver, false, pass).await;
            }
            return wait.map(blocked);
        }
        if owner != name {
            let message = format!(
                "The older FlexDriver {owner} has the driver name {}: delete one of the two",
                driver.spec.driver
            );
            return Some(blocked(Problem::new("DriverNameTaken", message)));
        }
        if !has_finalizer {
            self.set_finalizer(driver, true, pass).await;
        }
        let resolved = match driver.spec.decode_problem() {
            Some(problem) => Err(problem),
            None => self.revisions.newest(driver, snapshot, pass).await,
        };
        // A revision that is not stored cannot be fetched, so it is useless to a new node.
        let is_stored = |id: &&str| {
            resolved.as_deref() == Ok(*id)
                || snapshot
                    .revisions
                    .contains_key(&revision_object_name(&name, id))
        };
        let revisions = plan::Revisions {
            newest: resolved.as_deref().ok().or(newest.filter(is_stored)),
            stable: stable.filter(is_stored),
            blocker: resolved.clone().err(),
        };
        Some(plan::plan_rollout(
            driver,
            revisions,
            dependents,
            targets,
            &mut self
                .driver_states
                .entry(name.clone())
                .or_default()
                .ready_since,
            pass,
        ))
    }

    async fn report(&mut self, driver: &FlexDriver, status: FlexDriverStatus, pass: &mut Pass) {
        let earlier = driver.status.clone().unwrap_or_default();
        if status == earlier {
            return;
        }
        let ready_result = |status: &FlexDriverStatus| {
            status
                .conditions
                .first()
                .map(|ready| (ready.status.clone(), ready.reason.clone()))
        };
        let key_fields = |status: &FlexDriverStatus| {
            (
                status.observed_generation,
                status.revision.clone(),
                status.stable_revision.clone(),
                ready_result(status),
            )
        };
        let driver_state = self.driver_states.entry(driver.name_any()).or_default();
        let is_only_the_count = earlier
            == FlexDriverStatus {
                volumes: earlier.volumes,
                ..status.clone()
            };
        let periods = (1 + status.desired_nodes / NODES_PER_PERIOD)
            * if is_only_the_count {
                VOLUME_COUNT_FACTOR
            } else {
                1
            };
        let due = driver_state
            .status_written
            .map(|written| written + STATUS_PERIOD * periods);
        if let Some(due) =
            due.filter(|due| *due > Instant::now() && key_fields(&status) == key_fields(&earlier))
        {
            return pass.requeue_at(due);
        }
        driver_state.status_written = Some(Instant::now());
        let name = driver.name_any();
        let write = self.context.cache.drivers.replace_status(&name, &status);
        if pass.write("status", &name, write).await.is_err() {
            return;
        }
        if let Some(ready) = status
            .conditions
            .first()
            .filter(|_| ready_result(&status) != ready_result(&earlier))
        {
            let what = Problem::new(&ready.reason, &ready.message);
            match status
                .conditions
                .iter()
                .any(|condition| condition.holds("Degraded"))
            {
                true => self.context.events.warning(driver.object_ref(&()), what),
                false => self.context.events.normal(driver.object_ref(&()), what),
            }
        }
    }

    /// Returns when the next pass is due, even if nothing changes.
    pub async fn reconcile(&mut self, snapshot: &Snapshot) -> Option<Instant> {
        // A pass writes while it reads, so it has to know at its start that it will not be void.
        snapshot.drivers.depend_on_all();
        snapshot.nodes.depend_on_all();
        snapshot.flex_nodes.depend_on_all();
        snapshot.agents.depend_on_all();
        snapshot.revisions.depend_on_all();
        snapshot.config_maps.depend_on_all();
        if snapshot.is_stale() || !Dependents::are_known(snapshot) {
            return None;
        }
        let mut pass = Pass {
            earlier: std::mem::take(&mut self.failures),
            ..Pass::default()
        };
        self.run_pass(snapshot, &mut pass).await;
        self.failures = pass.failures;
        pass.due
    }

    async fn run_pass(&mut self, snapshot: &Snapshot, pass: &mut Pass) {
        let nodes = snapshot
            .nodes
            .iter()
            .filter(|(_, node)| node.can_run_agent());
        let mut targets: Vec<TargetNode> = nodes
            .map(|(name, node)| {
                let (flex_node, is_reachable) = (
                    nodes::flex_node_of(node, snapshot),
                    snapshot.is_reachable(name),
                );
                let is_lost = self.liveness.is_lost(name, is_reachable, flex_node, pass);
                TargetNode {
                    name,
                    node,
                    flex_node,
                    is_reachable,
                    is_lost,
                    plan: Default::default(),
                }
            })
            .collect();
        self.liveness
            .keep_only(|name| snapshot.nodes.contains_key(name));
        let expansion_failures = resize::expansion_failures(snapshot);
        let mut refused_pods = match snapshot.root_pods.if_current() {
            Some(pods) => root_pods::reconcile(&self.pods, pods, snapshot, pass).await,
            None => BTreeMap::new(),
        };
        let mut statuses = vec![];
        for driver in snapshot.drivers.values() {
            if let Some(mut status) = self.plan(driver, &mut targets, snapshot, pass).await {
                status
                    .warnings
                    .extend(expansion_failures.get(&driver.spec.driver).cloned());
                status
                    .warnings
                    .extend(refused_pods.remove(&driver.name_any()));
                let owner = snapshot.driver(&driver.spec.driver);
                if owner.is_some_and(|owner| owner.metadata.name == driver.metadata.name) {
                    volumes::add_volumes(&mut status, driver, &targets);
                }
                statuses.push((driver, status));
            }
        }
        let (cache, taint) = (&*self.context.cache, self.startup_taint);
        let grants = (targets.iter()).map(|own| {
            (
                own.name,
                nodes::write_grants(cache, own.node, &own.plan, snapshot),
            )
        });
        pass.write_all("grants", grants).await;
        let correction = |target: &TargetNode| {
            let flex_node = target.flex_node?;
            let status = liveness::correction(target.is_lost, flex_node, &self.context.namespace)?;
            // The patch fails if the agent has written to the FlexNode since the snapshot.
            let patch = json!({"metadata": {"resourceVersion": flex_node.resource_version()}, "status": {"conditions": status.conditions, "readyDrivers": status.ready_drivers}});
            Some(patch)
        };
        let corrections = (targets.iter()).filter_map(|own| {
            Some((
                own.name,
                cache.flex_nodes.merge_status(own.name, correction(own)?),
            ))
        });
        pass.write_all("liveness", corrections).await;
        // Labels are written before the status, so that a client that waits for Ready finds them.
        let labels = (targets.iter()).map(|own| {
            (
                own.name,
                nodes::write_node(cache, own.node, &own.plan, taint, snapshot),
            )
        });
        pass.write_all("labels", labels).await;
        for (driver, status) in statuses {
            self.report(driver, status, pass).await;
        }
        self.driver_states
            .retain(|name, _| snapshot.drivers.contains_key(name));
        self.revisions.prune(snapshot, pass).await;
    }
}
