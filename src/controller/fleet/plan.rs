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
    controller::{Pass, objects::Node},
};

/// How long after it joined a node may lack the driver without making it not Ready.
const JOIN_GRACE: SignedDuration = SignedDuration::from_mins(5);

/// A node that can run the agent.
pub struct Site<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub flex_node: Option<&'a FlexNode>,
    pub is_reachable: bool,
    /// The driver and the name of each PersistentVolume that is attached to it.
    pub attached: Vec<(String, String)>,
    pub plan: NodePlan,
}

impl<'a> Site<'a> {
    fn grant(&self, resource: &str) -> Option<&'a Grant> {
        self.flex_node?.spec.drivers.iter().find(|grant| grant.name == resource)
    }

    fn report(&self, resource: &str) -> Option<&'a DriverReport> {
        self.flex_node?.report(resource)
    }

    fn attached_by(&self, driver: &FlexDriver) -> Option<&str> {
        self.attached.iter().find(|(name, _)| *name == driver.spec.driver).map(|(_, volume)| volume.as_str())
    }

    /// A node that is to lose the driver keeps it while it has yet to detach a volume.
    fn keep_for_detach(&mut self, driver: &FlexDriver, resource: &str) {
        self.plan.grants.extend(self.grant(resource).filter(|_| self.attached_by(driver).is_some()).cloned());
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
    others.into_iter().for_each(|site| site.keep_for_detach(driver, &resource));

    let seen_ready = std::mem::take(ready_since);
    let mut member = |site: &Site<'_>| {
        let granted = site.grant(&resource).map(|grant| grant.revision.as_str());
        let ready_on = site
            .report(&resource)
            .filter(|report| report.ready)
            .map(|report| report.observed_revision.as_str());
        let mut is_available = granted.is_some() && granted == ready_on;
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
            is_eligible,
            is_available,
        })
        .collect();
    let goal = revisions.newest.map(|newest| Goal {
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
        site.plan
            .serving
            .extend(report.and_then(|report| report.revision.as_ref()).map(|_| resource.clone()));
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
pub fn withdraw(driver: &FlexDriver, sites: &mut [Site]) -> Option<Problem> {
    let resource = driver.name_any();
    let mut waits: Vec<(&str, String)> = vec![];
    for site in sites {
        site.keep_for_detach(driver, &resource);
        let report = site.report(&resource).filter(|_| site.is_reachable);
        // An attachment holds it wherever it is, since another node may have to detach it.
        let cause = match (site.attached_by(driver), report) {
            (_, Some(DriverReport { observed_revision, message: Some(cause), .. }))
                if observed_revision.is_empty() =>
            {
                cause.clone()
            }
            (Some(volume), _) => format!("the PersistentVolume {volume} is attached"),
            (None, Some(_)) => "it is being removed".to_owned(),
            (None, None) => continue,
        };
        waits.push((site.name, cause));
    }
    let ((first, cause), names) = (waits.first()?, waits.iter().map(|(node, _)| *node).collect::<Vec<_>>());
    Some(Problem::new("InUse", format!("Deletion waits for {}. On {first}, {cause}", name_some(&names))))
}
