//! Drivers across the nodes: revisions, rollouts, status, labels and removal.

mod liveness;
mod nodes;
mod plan;
mod revisions;
mod rollout;
mod status;
mod tags;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::{Client, Resource, ResourceExt};
use serde_json::json;

use self::{
    liveness::Liveness,
    plan::{ReadySince, Site},
    status::Summary,
};
use super::{
    Pass, Reconciler, Settings, storage,
    world::{Snapshot, World},
};
use crate::{
    api::{FlexDriver, FlexDriverStatus, Problem, REMOVAL_FINALIZER, owner_of, revision_object_name},
    cluster::events::Events,
};

/// Every agent watches the FlexDrivers, so counts that merely move are written no more often than this.
const STATUS_PERIOD: Duration = Duration::from_secs(1);
/// One more period for so many nodes, which keeps the events that agents receive linear in their number.
const NODES_PER_PERIOD: u32 = 100;

pub struct Fleet<'a> {
    world: &'a World,
    settings: &'a Settings,
    events: Events,
    revisions: revisions::Revisions,
    memories: BTreeMap<String, Memory>,
    liveness: Liveness,
}

#[derive(Default)]
struct Memory {
    ready_since: ReadySince,
    status_written: Option<Instant>,
}

impl<'a> Fleet<'a> {
    pub fn new(client: Client, settings: &'a Settings, world: &'a World, events: Events) -> Self {
        let revisions = revisions::Revisions::new(client, &settings.namespace);
        Self { world, settings, events, revisions, memories: BTreeMap::new(), liveness: Liveness::default() }
    }

    /// `None` when the FlexDriver is on its way out, and needs no status.
    async fn plan(
        &mut self,
        driver: &FlexDriver,
        attached: &[storage::Attached],
        sites: &mut [Site<'_>],
        now: &Snapshot,
        pass: &mut Pass,
    ) -> Option<FlexDriverStatus> {
        let (name, earlier) = (driver.name_any(), driver.status.clone().unwrap_or_default());
        let (newest, stable) = (earlier.revision.as_deref(), earlier.stable_revision.as_deref());
        let blocked = |blocker| {
            Summary { driver, newest, stable, blocker: Some(blocker), nodes: &[] }.status(Timestamp::now())
        };
        let owner = owner_of(now.drivers.values().map(|other| &**other), &driver.spec.driver)?.name_any();
        let is_held = driver.finalizers().iter().any(|own| own == REMOVAL_FINALIZER);
        if driver.metadata.deletion_timestamp.is_some() {
            // Another FlexDriver of that name takes the driver over, volumes and all.
            let wait = if owner == name { plan::withdraw(driver, attached, sites) } else { None };
            if wait.is_none() && is_held {
                pass.note(
                    "a finalizer",
                    self.world.drivers.set_finalizer(driver, REMOVAL_FINALIZER, false, json!({})).await,
                );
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
        if !is_held {
            pass.note(
                "a finalizer",
                self.world.drivers.set_finalizer(driver, REMOVAL_FINALIZER, true, json!({})).await,
            );
        }
        let resolved = match driver.spec.decode_problem() {
            Some(problem) => Err(problem),
            None => self.revisions.newest(driver, now, pass).await,
        };
        // A revision that nodes cannot fetch is no use to a new one.
        let is_stored = |id: &&str| {
            resolved.as_deref() == Ok(*id) || now.revisions.contains_key(&revision_object_name(&name, id))
        };
        let revisions = plan::Revisions {
            newest: resolved.as_deref().ok().or(newest.filter(is_stored)),
            stable: stable.filter(is_stored),
            blocker: resolved.clone().err(),
        };
        Some(plan::spread(
            driver,
            revisions,
            attached,
            sites,
            &mut self.memories.entry(name.clone()).or_default().ready_since,
            pass,
        ))
    }

    async fn report(&mut self, driver: &FlexDriver, status: FlexDriverStatus, pass: &mut Pass) {
        let earlier = driver.status.clone().unwrap_or_default();
        if status == earlier {
            return;
        }
        let verdict = |status: &FlexDriverStatus| {
            status.conditions.first().map(|ready| (ready.status.clone(), ready.reason.clone()))
        };
        let gist = |status: &FlexDriverStatus| {
            (
                status.observed_generation,
                status.revision.clone(),
                status.stable_revision.clone(),
                verdict(status),
            )
        };
        let memory = self.memories.entry(driver.name_any()).or_default();
        let due = memory
            .status_written
            .map(|written| written + STATUS_PERIOD * (1 + status.desired_nodes / NODES_PER_PERIOD));
        if let Some(due) = due.filter(|due| *due > Instant::now() && gist(&status) == gist(&earlier)) {
            return pass.again_at(due);
        }
        memory.status_written = Some(Instant::now());
        if pass
            .note(
                "a FlexDriver's status",
                self.world.drivers.replace_status(&driver.name_any(), &status).await,
            )
            .is_none()
        {
            return;
        }
        if let Some(ready) = status.conditions.first().filter(|_| verdict(&status) != verdict(&earlier)) {
            let what = Problem::new(&ready.reason, &ready.message);
            match status.conditions.iter().any(|condition| condition.holds("Degraded")) {
                true => self.events.warning(driver.object_ref(&()), what),
                false => self.events.normal(driver.object_ref(&()), what),
            }
        }
    }
}

impl Reconciler for Fleet<'_> {
    async fn reconcile(&mut self, now: &Snapshot, pass: &mut Pass) {
        let attached = storage::attached_by_driver(now);
        let nodes = now.nodes.iter().filter(|(_, node)| node.can_run_agent());
        let mut sites: Vec<Site> = nodes
            .map(|(name, node)| {
                let (flex_node, is_reachable) =
                    (nodes::flex_node_of(node, now), now.reachable.contains(name));
                let is_lost = self.liveness.is_lost(name, is_reachable, flex_node, pass);
                Site { name, node, flex_node, is_reachable, is_lost, plan: Default::default() }
            })
            .collect();
        self.liveness.keep_only(|name| now.nodes.contains_key(name));
        let growth_failures = storage::growth_failures(now);
        let mut statuses = vec![];
        for driver in now.drivers.values() {
            let attached = attached.get(&driver.spec.driver).map_or(&[][..], Vec::as_slice);
            if let Some(mut status) = self.plan(driver, attached, &mut sites, now, pass).await {
                status.warnings.extend(growth_failures.get(&driver.spec.driver).cloned());
                statuses.push((driver, status));
            }
        }
        let (world, taint) = (self.world, &self.settings.startup_taint);
        pass.write_all(
            "a FlexNode",
            sites.iter().map(|site| nodes::write_grants(world, site.node, &site.plan, now)),
        )
        .await;
        let correction = |site: &Site| {
            let flex_node = site.flex_node?;
            let status = self.liveness.correction(site.name, site.is_lost, flex_node)?;
            // It fails if the agent has written meanwhile.
            let patch = json!({"metadata": {"resourceVersion": flex_node.resource_version()}, "status": {"conditions": status.conditions, "readyDrivers": status.ready_drivers}});
            Some((site.name.to_owned(), patch))
        };
        let corrections: Vec<_> = sites.iter().filter_map(correction).collect();
        let writes = corrections
            .into_iter()
            .map(async |(name, patch)| world.flex_nodes.merge_status(&name, patch).await);
        pass.write_all("a FlexNode's status", writes).await;
        // Before the status, so that whoever waits for Ready finds the labels.
        pass.write_all(
            "a Node",
            sites.iter().map(|site| nodes::write_node(world, site.node, &site.plan, taint, now)),
        )
        .await;
        for (driver, status) in statuses {
            self.report(driver, status, pass).await;
        }
        self.memories.retain(|name, _| now.drivers.contains_key(name));
        self.revisions.prune(now, pass).await;
    }
}
