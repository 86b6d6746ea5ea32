//! This file plans one driver across the nodes: which node gets which revision, and what the
//! driver's status is. It does no I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{
    DriverReport, DriverVolumes, FlexDriver, FlexDriverStatus, FlexNode, Grant, MountFailures,
    OUT_OF_SERVICE, Problem,
};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{
    dependents::Dependents,
    nodes::NodePlan,
    pass::Pass,
    rollout::{self, Goal, Member},
    status::{NodeProgress, Summary, format_names},
};
use crate::controller::objects::Node;

/// For this long after a node joins the cluster, it may lack the driver without making the
/// FlexDriver not Ready.
const JOIN_GRACE: SignedDuration = SignedDuration::from_mins(5);

/// A node that can run the agent.
pub struct TargetNode<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub flex_node: Option<&'a FlexNode>,
    pub is_reachable: bool,
    /// The node has been unreachable for longer than an agent takes to restart.
    pub is_lost: bool,
    pub plan: NodePlan,
}

impl<'a> TargetNode<'a> {
    fn grant(&self, resource: &str) -> Option<&'a Grant> {
        self.flex_node?
            .spec
            .drivers
            .iter()
            .find(|grant| grant.name == resource)
    }

    fn report(&self, resource: &str) -> Option<&'a DriverReport> {
        self.flex_node?.report(resource)
    }

    pub fn volumes_of(&self, driver: &FlexDriver) -> Option<&'a DriverVolumes> {
        let volumes = self.flex_node?.status.as_ref()?.volumes.as_ref()?;
        volumes.of_driver(&driver.spec.driver)
    }

    /// Returns the failures of real mounts that count against a revision which has yet to show that it works. A
    /// volume's own options can be wrong too, so one that already failed with a stable revision does not count.
    fn mount_failures(
        &self,
        driver: &FlexDriver,
        unproven: Option<&str>,
    ) -> Option<&'a MountFailures> {
        let failures = self.volumes_of(driver)?.mount_failures.as_ref()?;
        let history = &driver.status.as_ref()?.history;
        let was_stable = |revision: &String| history.iter().any(|own| own.revision == *revision);
        (failures.revision == unproven? && !failures.suspects.iter().all(was_stable))
            .then_some(failures)
    }

    /// Keeps the grant of a driver that this node would otherwise lose, because a detach or a delete
    /// still needs the driver.
    fn keep_grant(&mut self, driver: &FlexDriver, dependents: &Dependents) {
        let name = driver.name_any();
        // The node's FlexNode may have been deleted, and the grant with it.
        let known = driver
            .status
            .as_ref()
            .and_then(|status| status.stable_revision.clone().or(status.revision.clone()));
        let known = known.filter(|_| dependents.need(self.name));
        let revision = self
            .grant(&name)
            .map(|grant| grant.revision.clone())
            .or(known);
        self.plan.grants.extend(revision.map(|revision| Grant {
            name,
            driver: driver.spec.driver.clone(),
            revision,
        }));
    }
}

/// For each node, the revision that it is ready on, and since when. This is kept only to apply
/// `minReadySeconds`.
pub type ReadySince = BTreeMap<String, (String, Instant)>;

pub struct Revisions<'a> {
    pub newest: Option<&'a str>,
    pub stable: Option<&'a str>,
    pub blocker: Option<Problem>,
}

/// Adds the driver to the plan of each node, and returns the driver's status.
pub fn plan_rollout(
    driver: &FlexDriver,
    revisions: Revisions,
    dependents: &Dependents,
    targets: &mut [TargetNode],
    ready_since: &mut ReadySince,
    pass: &mut Pass,
) -> FlexDriverStatus {
    let (resource, rollout, now) = (
        driver.name_any(),
        driver.spec.rollout.clone().unwrap_or_default(),
        Timestamp::now(),
    );
    let is_selected = |target: &TargetNode| {
        driver
            .spec
            .node_selector
            .as_ref()
            .is_none_or(|selector| selector.matches(target.node.labels()))
    };
    let (mut selected, others): (Vec<&mut TargetNode>, Vec<_>) =
        targets.iter_mut().partition(|target| is_selected(target));
    others
        .into_iter()
        .filter(|target| dependents.need(target.name))
        .for_each(|target| target.keep_grant(driver, dependents));

    let has_mounted = |revision: &str| {
        let mut reports = selected.iter().filter_map(|own| own.volumes_of(driver));
        reports.any(|own| own.mounted_revision.as_deref() == Some(revision))
    };
    let unproven = (revisions.newest).filter(|newest| {
        revisions.stable.is_some_and(|stable| stable != *newest) && !has_mounted(newest)
    });
    let seen_ready = std::mem::take(ready_since);
    let mut member = |target: &TargetNode<'_>| {
        let granted = target.grant(&resource).map(|grant| grant.revision.as_str());
        let ready_on = target
            .report(&resource)
            .filter(|report| report.ready)
            .map(|report| report.observed_revision.as_str());
        // The last report of an unreachable node does not show that the revision works. The
        // revision may be what made the node unreachable.
        let mut is_available = target.is_reachable
            && granted.is_some()
            && granted == ready_on
            && target.mount_failures(driver, unproven).is_none();
        if let Some(revision) = ready_on.filter(|own| {
            is_available && rollout.min_ready_seconds > 0 && Some(*own) != revisions.stable
        }) {
            let since = seen_ready
                .get(target.name)
                .filter(|(seen, _)| seen == revision)
                .map_or_else(Instant::now, |(_, since)| *since);
            ready_since.insert(target.name.to_owned(), (revision.to_owned(), since));
            let due = since + Duration::from_secs(rollout.min_ready_seconds.into());
            is_available = due <= Instant::now();
            if !is_available {
                pass.requeue_at(due);
            }
        }
        let is_eligible = rollout
            .node_selector
            .as_ref()
            .is_none_or(|canary| canary.matches(target.node.labels()));
        (is_eligible, is_available)
    };
    let members: Vec<Member> = (selected.iter().map(|target| (target, member(target))))
        .map(|(target, (is_eligible, is_available))| Member {
            granted: target.grant(&resource).map(|grant| grant.revision.as_str()),
            is_reachable: target.is_reachable,
            is_out_of_service: target.node.has_taint(OUT_OF_SERVICE)
                || target.flex_node.is_none_or(|node| node.status.is_none()),
            is_eligible,
            is_available,
        })
        .collect();
    // A spec that was decoded only in part may lack its selectors.
    let goal = revisions
        .newest
        .filter(|_| driver.spec.is_usable())
        .map(|newest| Goal {
            newest,
            stable: revisions.stable,
            budget: rollout.budget(members.len()),
            paused: rollout.paused,
        });
    let grants: Vec<Option<&str>> = match &goal {
        Some(goal) => rollout::grants(goal, &members)
            .into_iter()
            .map(Some)
            .collect(),
        None => members.iter().map(|member| member.granted).collect(),
    };

    let mut progress = vec![];
    for ((target, member), revision) in selected.iter_mut().zip(&members).zip(grants) {
        let report = target.report(&resource);
        target.plan.grants.extend(revision.map(|id| Grant {
            name: resource.clone(),
            driver: driver.spec.driver.clone(),
            revision: id.to_owned(),
        }));
        target.plan.serving.extend(
            report
                .filter(|_| !target.is_lost)
                .and_then(|report| report.revision.as_ref())
                .map(|_| resource.clone()),
        );
        target.plan.is_blocked |=
            driver.spec.blocks_startup && !report.is_some_and(|report| report.ready);
        let joined = target
            .node
            .creation_timestamp()
            .filter(|joined| Some(joined) > driver.metadata.creation_timestamp.as_ref());
        let grace = joined
            .and_then(|joined| Duration::try_from(now.duration_until(joined.0 + JOIN_GRACE)).ok());
        grace
            .into_iter()
            .for_each(|left| pass.requeue_at(Instant::now() + left));
        progress.push(NodeProgress {
            node: target.name,
            is_reachable: target.is_reachable,
            // A node counts as joining only until some revision serves there. After that, a bad
            // update is a failure, as on any other node.
            is_joining: grace.is_some() && report.is_none_or(|report| report.revision.is_none()),
            granted: revision.unwrap_or_default(),
            is_queued: revision != revisions.newest && member.is_eligible && !rollout.paused,
            halts_rollout: target.is_lost
                && revisions.stable.is_some()
                && revisions.stable != revisions.newest
                && member.holds_slot(revisions.stable),
            mount_failures: target.mount_failures(driver, unproven),
            report,
        });
    }
    let stable = goal
        .as_ref()
        .filter(|goal| rollout::is_complete(goal, &members))
        .map(|goal| goal.newest)
        .or(revisions.stable);
    Summary {
        driver,
        newest: revisions.newest,
        stable,
        blocker: revisions.blocker,
        nodes: &progress,
    }
    .status(now)
}

/// Removes a deleted driver from every node. Returns what the removal still waits for.
pub fn plan_removal(
    driver: &FlexDriver,
    dependents: &Dependents,
    targets: &mut [TargetNode],
) -> Option<Problem> {
    if let Some((count, first)) = dependents.provisioned() {
        targets
            .iter_mut()
            .for_each(|target| target.keep_grant(driver, dependents));
        let message = format!(
            "Deletion waits for the volumes that the driver has to delete ({count}, such as {first}): delete their claims or snapshots, \
             set their reclaim policy to Retain, or create another FlexDriver for {} to take them over",
            driver.spec.driver
        );
        return Some(Problem::new("InUse", message));
    }
    let mut waits: Vec<(&str, String)> = (dependents.attached())
        .map(|(node, volume)| (node, format!("the PersistentVolume {volume} is attached")))
        .collect();
    // While volumes are attached, every node keeps the driver, because any node may have to detach
    // a volume for a node that is gone.
    if !waits.is_empty() {
        targets
            .iter_mut()
            .for_each(|target| target.keep_grant(driver, dependents));
    } else {
        let cause = |report: &DriverReport| {
            report
                .message
                .clone()
                .filter(|_| report.observed_revision.is_empty())
        };
        // A node that has reported the driver as in use still counts while its agent restarts.
        let holders = targets
            .iter()
            .filter(|target| {
                target.is_reachable
                    || (target.node.is_ready()
                        && target
                            .report(&driver.name_any())
                            .is_some_and(|own| cause(own).is_some()))
            })
            .filter_map(|target| Some((target.name, cause(target.report(&driver.name_any())?))));
        waits.extend(holders.map(|(node, cause)| {
            (
                node,
                cause.unwrap_or_else(|| "it is being removed".to_owned()),
            )
        }));
    }
    waits.sort();
    waits.dedup_by_key(|(node, _)| *node);
    let ((first, cause), names) = (
        waits.first()?,
        waits.iter().map(|(node, _)| *node).collect::<Vec<_>>(),
    );
    Some(Problem::new(
        "InUse",
        format!(
            "Deletion waits for {}. On {first}, {cause}",
            format_names(&names)
        ),
    ))
}
