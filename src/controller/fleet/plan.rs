//! One driver across the nodes: who gets which revision, and how that stands. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{
    nodes::NodePlan,
    rollout::{self, Goal, Member},
    status::{Standing, Summary, name_some},
};
use crate::{
    api::{DriverReport, FlexDriver, FlexDriverStatus, FlexNode, Grant, Problem},
    controller::{
        Pass,
        objects::Node,
        storage::{Attached, OUT_OF_SERVICE},
    },
};

/// How long after it joined a node may lack the driver without making it not Ready.
const JOIN_GRACE: SignedDuration = SignedDuration::from_mins(5);

/// A node that can run the agent.
pub struct Site<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub flex_node: Option<&'a FlexNode>,
    pub is_reachable: bool,
    /// It has been unreachable for longer than an agent takes to restart.
    pub is_lost: bool,
    pub plan: NodePlan,
}

impl<'a> Site<'a> {
    fn grant(&self, resource: &str) -> Option<&'a Grant> {
        self.flex_node?.spec.drivers.iter().find(|grant| grant.name == resource)
    }

    fn report(&self, resource: &str) -> Option<&'a DriverReport> {
        self.flex_node?.report(resource)
    }

    /// Leaves it the driver, which it is to lose, for a detach that has yet to be made.
    fn keep(&mut self, driver: &FlexDriver, attached: &[Attached]) {
        let name = driver.name_any();
        // Its FlexNode may have been deleted, and the grant with it.
        let known = driver
            .status
            .as_ref()
            .and_then(|status| status.stable_revision.clone().or(status.revision.clone()));
        let known = known.filter(|_| attached.iter().any(|own| own.node == self.name));
        let revision = self.grant(&name).map(|grant| grant.revision.clone()).or(known);
        self.plan.grants.extend(revision.map(|revision| Grant {
            name,
            driver: driver.spec.driver.clone(),
            revision,
        }));
    }
}

/// By node: the revision that it was seen ready on, and since when. Kept only for `minReadySeconds`.
pub type ReadySince = BTreeMap<String, (String, Instant)>;

pub struct Revisions<'a> {
    pub newest: Option<&'a str>,
    pub stable: Option<&'a str>,
    pub blocker: Option<Problem>,
}

/// Adds the driver's part to each site's plan.
pub fn spread(
    driver: &FlexDriver,
    revisions: Revisions,
    attached: &[Attached],
    sites: &mut [Site],
    ready_since: &mut ReadySince,
    pass: &mut Pass,
) -> FlexDriverStatus {
    let (resource, rollout, now) =
        (driver.name_any(), driver.spec.rollout.clone().unwrap_or_default(), Timestamp::now());
    let is_selected = |site: &Site| {
        driver.spec.node_selector.as_ref().is_none_or(|selector| selector.matches(site.node.labels()))
    };
    let (mut selected, others): (Vec<&mut Site>, Vec<_>) =
        sites.iter_mut().partition(|site| is_selected(site));
    others
        .into_iter()
        .filter(|site| attached.iter().any(|own| own.node == site.name))
        .for_each(|site| site.keep(driver, attached));

    let seen_ready = std::mem::take(ready_since);
    let mut member = |site: &Site<'_>| {
        let granted = site.grant(&resource).map(|grant| grant.revision.as_str());
        let ready_on = site
            .report(&resource)
            .filter(|report| report.ready)
            .map(|report| report.observed_revision.as_str());
        // What a node said before it fell silent proves nothing about the revision, which may be what silenced it.
        let mut is_available = site.is_reachable && granted.is_some() && granted == ready_on;
        if let Some(revision) = ready_on
            .filter(|own| is_available && rollout.min_ready_seconds > 0 && Some(*own) != revisions.stable)
        {
            let since = seen_ready
                .get(site.name)
                .filter(|(seen, _)| seen == revision)
                .map_or_else(Instant::now, |(_, since)| *since);
            ready_since.insert(site.name.to_owned(), (revision.to_owned(), since));
            let due = since + Duration::from_secs(rollout.min_ready_seconds.into());
            is_available = due <= Instant::now();
            if !is_available {
                pass.again_at(due);
            }
        }
        let is_eligible =
            rollout.node_selector.as_ref().is_none_or(|canary| canary.matches(site.node.labels()));
        (is_eligible, is_available)
    };
    let members: Vec<Member> = (selected.iter().map(|site| (site, member(site))))
        .map(|(site, (is_eligible, is_available))| Member {
            granted: site.grant(&resource).map(|grant| grant.revision.as_str()),
            is_reachable: site.is_reachable,
            is_out_of_service: site.node.has_taint(OUT_OF_SERVICE)
                || site.flex_node.is_none_or(|node| node.status.is_none()),
            is_eligible,
            is_available,
        })
        .collect();
    // A spec that was decoded only in part may lack its selectors.
    let goal = revisions.newest.filter(|_| driver.spec.is_usable()).map(|newest| Goal {
        newest,
        stable: revisions.stable,
        budget: rollout.budget(members.len()),
        paused: rollout.paused,
    });
    let grants: Vec<Option<&str>> = match &goal {
        Some(goal) => rollout::grants(goal, &members).into_iter().map(Some).collect(),
        None => members.iter().map(|member| member.granted).collect(),
    };

    let mut standings = vec![];
    for ((site, member), revision) in selected.iter_mut().zip(&members).zip(grants) {
        let report = site.report(&resource);
        site.plan.grants.extend(revision.map(|id| Grant {
            name: resource.clone(),
            driver: driver.spec.driver.clone(),
            revision: id.to_owned(),
        }));
        site.plan.serving.extend(
            report
                .filter(|_| !site.is_lost)
                .and_then(|report| report.revision.as_ref())
                .map(|_| resource.clone()),
        );
        site.plan.is_blocked |= driver.spec.blocks_startup && !report.is_some_and(|report| report.ready);
        let joined = site
            .node
            .creation_timestamp()
            .filter(|joined| Some(joined) > driver.metadata.creation_timestamp.as_ref());
        let grace =
            joined.and_then(|joined| Duration::try_from(now.duration_until(joined.0 + JOIN_GRACE)).ok());
        grace.into_iter().for_each(|left| pass.again_at(Instant::now() + left));
        standings.push(Standing {
            node: site.name,
            is_reachable: site.is_reachable,
            // Only until some revision serves there: a bad update is a failure on any node.
            is_joining: grace.is_some() && report.is_none_or(|report| report.revision.is_none()),
            granted: revision.unwrap_or_default(),
            is_queued: revision != revisions.newest && member.is_eligible && !rollout.paused,
            halts_rollout: site.is_lost
                && revisions.stable.is_some()
                && revisions.stable != revisions.newest
                && member.holds_slot(revisions.stable),
            report,
        });
    }
    let stable = goal
        .as_ref()
        .filter(|goal| rollout::is_complete(goal, &members))
        .map(|goal| goal.newest)
        .or(revisions.stable);
    Summary { driver, newest: revisions.newest, stable, blocker: revisions.blocker, nodes: &standings }
        .status(now)
}

/// Takes a deleted driver from every site. Returns what its removal still waits for.
pub fn withdraw(driver: &FlexDriver, attached: &[Attached], sites: &mut [Site]) -> Option<Problem> {
    let mut waits: Vec<(&str, String)> = attached
        .iter()
        .map(|own| (&*own.node, format!("the PersistentVolume {} is attached", own.volume)))
        .collect();
    // Every node keeps it meanwhile, since any may have to detach for one that is gone.
    if !waits.is_empty() {
        sites.iter_mut().for_each(|site| site.keep(driver, attached));
    } else {
        let cause =
            |report: &DriverReport| report.message.clone().filter(|_| report.observed_revision.is_empty());
        // A node that has said it is in use still counts while its agent restarts.
        let holders = sites
            .iter()
            .filter(|site| {
                site.is_reachable
                    || (site.node.is_ready()
                        && site.report(&driver.name_any()).is_some_and(|own| cause(own).is_some()))
            })
            .filter_map(|site| Some((site.name, cause(site.report(&driver.name_any())?))));
        waits.extend(
            holders.map(|(node, cause)| (node, cause.unwrap_or_else(|| "it is being removed".to_owned()))),
        );
    }
    waits.sort();
    waits.dedup_by_key(|(node, _)| *node);
    let ((first, cause), names) = (waits.first()?, waits.iter().map(|(node, _)| *node).collect::<Vec<_>>());
    Some(Problem::new("InUse", format!("Deletion waits for {}. On {first}, {cause}", name_some(&names))))
}
