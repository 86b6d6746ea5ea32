//! This file deletes the storage of released volumes. `delete` runs only for storage that Flexor has provisioned,
//! whose policy is `Delete`, which was seen bound to a claim that has gone, and which no node has mounted.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flexor_api::{Problem, TaskAction};
use kube::{Resource, ResourceExt};

use super::{
    kept,
    planner::{Planner, Step},
};
use crate::controller::{
    context::Snapshot,
    objects::{
        Volume,
        claim::{self, Claim},
    },
    provisioning::{
        board::{Progress, new_task},
        request::VOLUME_FINALIZER,
    },
    storage::{capabilities_on, is_gone, is_inside, remedy_for},
    store::has_finalizer,
};

const FAILED: &str = "VolumeFailedDelete";
/// A volume normally leaves its node within this time, so a shorter wait gets no event.
const USUAL_WAIT: Duration = Duration::from_secs(60);

/// The nodes that are not gone and can reach a volume's storage, and those of them that can delete it now.
/// Many volumes share a driver and a topology, which are the key.
type Topologies<'a> = BTreeMap<String, (usize, Vec<&'a str>)>;

pub fn plan(planner: &mut Planner) {
    let (snapshot, attempts) = (planner.snapshot, planner.attempts);
    let (users, mut topologies) = (LazyCell::new(|| users(snapshot)), Topologies::new());
    let claimants = LazyCell::new(|| kept::claimants(snapshot));
    let unfinished = BTreeSet::from_iter(attempts.iter().map(|attempt| attempt.volume.name()));
    let copied = BTreeSet::from_iter(attempts.iter().filter_map(|attempt| attempt.copied()));
    for volume in snapshot.volumes.values() {
        let claim = || Some(&**snapshot.claims.get(&volume.claim()?)?);
        // The phase lags behind when an administrator points `claimRef` at a new claim.
        let has_its_claim = || claim().is_some_and(|claim| kept::is_claim_of(claim, volume));
        let was_made_available = volume.claim_uid().is_none_or(str::is_empty);
        let is_released =
            volume.status.phase == "Released" && !was_made_available && !has_its_claim();
        let is_deleted = volume.metadata.deletion_timestamp.is_some();
        if is_released && !is_deleted && !(volume.is_provisioned() && volume.has_delete_policy()) {
            kept::report_policy(planner, volume);
        }
        if !volume.is_provisioned() || unfinished.contains(volume.name()) {
            continue;
        }
        if !kept::was_seen_bound(volume)
            && has_its_claim()
            && claim().and_then(claim::volume_name).is_some()
        {
            planner.steps.push(Step::MarkVolume(volume, claim()));
            continue;
        }
        match (
            volume.has_delete_policy(),
            has_finalizer(&**volume, VOLUME_FINALIZER),
        ) {
            (true, true) => {}
            // The finalizer has gone from a deleted volume after its storage, or by an administrator's hand.
            (true, false) if is_deleted => continue,
            (false, false) => continue,
            (is_wanted, _) => {
                planner.steps.push(Step::SetFinalizer(volume, is_wanted));
                continue;
            }
        }
        if is_deleted && was_made_available {
            let message = "The volume was freed for a new claim, so someone may have meant to keep its data. Set its reclaim policy to \
                           Retain: it then goes, and its storage stays";
            warn(planner, volume, message);
        }
        if !is_released || !is_given_up(planner, volume, claimants.get(volume.name())) {
            continue;
        }
        planner.backlog.released_volumes += 1;
        let is_copied = copied.contains(volume.name());
        match users
            .get(volume.name())
            .map(String::as_str)
            .or(is_copied.then_some("it is being cloned"))
        {
            None => delete(planner, volume, &mut topologies),
            Some(user) if planner.has_waited(&uid(volume), USUAL_WAIT) => {
                warn(
                    planner,
                    volume,
                    format!("The storage is not deleted yet, since {user}"),
                );
            }
            Some(_) => {}
        }
    }
}

/// Whether a person has given the released volume up. If not, an event says why it stays.
fn is_given_up<'a>(
    planner: &mut Planner<'a, '_>,
    volume: &'a Volume,
    claimants: Option<&Vec<&Claim>>,
) -> bool {
    match claimants {
        Some(claims) => kept::report_claimant(planner, volume, claims),
        // A task is stored only after these checks, or by 0.2.0, whose `delete` may be half done.
        None if planner.board.has(TaskAction::Delete, &uid(volume)) => return true,
        None if kept::was_seen_bound(volume) && volume.first_claim().is_some() => return true,
        None if kept::was_seen_bound(volume) => kept::report_unknown_first_claim(planner, volume),
        None if volume.metadata.deletion_timestamp.is_none() => {
            kept::report_never_bound(planner, volume)
        }
        None => {
            kept::warn(
                planner,
                volume,
                "This object was never seen bound, so it is removed and its storage stays",
            );
            planner.steps.push(Step::SetFinalizer(volume, false));
        }
    }
    false
}

fn uid(volume: &Volume) -> String {
    volume.uid().unwrap_or_default()
}

fn warn(planner: &mut Planner, volume: &Volume, message: impl ToString) {
    planner.warn(
        &uid(volume),
        volume.object_ref(&()),
        Problem::new(FAILED, message),
    );
}

/// Returns what uses each volume, by its handle.
fn users(snapshot: &Snapshot) -> BTreeMap<&str, String> {
    let mut users = BTreeMap::new();
    // Kubernetes deletes the VolumeAttachment of a node that it has not heard from for six minutes, but that
    // node may still have the volume mounted.
    for (name, node) in snapshot
        .nodes
        .iter()
        .filter(|(name, _)| !is_gone(name, snapshot))
    {
        let handles = node.volumes_in_use().iter();
        let cause = || format!("{name} has it mounted. {}", remedy_for(name, snapshot));
        users.extend(handles.map(|handle| (&**handle, cause())));
    }
    for attachment in snapshot.attachments.values() {
        let name = attachment.spec.source.persistent_volume_name.as_deref();
        let node = &attachment.spec.node_name;
        let cause = || format!("it is attached to {node}. {}", remedy_for(node, snapshot));
        users.extend(name.map(|name| (name, cause())));
    }
    for other in snapshot
        .volumes
        .values()
        .filter(|other| other.handle() != other.name())
    {
        users.insert(
            other.handle(),
            format!(
                "the PersistentVolume {} has the same volumeHandle",
                other.name()
            ),
        );
    }
    users
}

fn delete<'a>(planner: &mut Planner<'a, '_>, volume: &'a Volume, topologies: &mut Topologies<'a>) {
    let (snapshot, uid) = (planner.snapshot, uid(volume));
    let may_try = planner.may_try(&uid);
    match planner.board.follow(TaskAction::Delete, &uid) {
        Progress::NotStarted => start(planner, volume, may_try, topologies),
        // The volume's name is never used again, so a second delete on another node does no harm.
        Progress::Running { node, .. }
            if !snapshot.reachable.contains(node) || is_gone(node, snapshot) =>
        {
            planner.board.withdraw(TaskAction::Delete, &uid);
        }
        Progress::Running { node, task } if planner.is_overdue(task) => {
            planner.board.withdraw(TaskAction::Delete, &uid);
            let message = format!(
                "The agent on {node} gives no result for delete: see its log, or delete its pod"
            );
            let problem = Problem::new(FAILED, message);
            planner.report_failure(&uid, &task.id, node, volume.object_ref(&()), problem);
        }
        Progress::Running { .. } => {}
        Progress::Ended { node, result } => match &result.error {
            Some(error) => {
                planner.board.withdraw(TaskAction::Delete, &uid);
                let problem = Problem::new(FAILED, format!("On {node}, {error}"));
                planner.report_failure(&uid, &result.id, node, volume.object_ref(&()), problem);
            }
            None if volume.metadata.deletion_timestamp.is_some() => {
                planner.steps.push(Step::SetFinalizer(volume, false))
            }
            None => planner.steps.push(Step::DeleteVolume(volume)),
        },
    }
}

fn start<'a>(
    planner: &mut Planner<'a, '_>,
    volume: &'a Volume,
    may_try: bool,
    topologies: &mut Topologies<'a>,
) {
    let (snapshot, uid, driver) = (
        planner.snapshot,
        uid(volume),
        volume.driver().unwrap_or_default(),
    );
    let key = format!(
        "{driver} {:?} {:?}",
        volume.home_node(),
        volume.spec.node_affinity
    );
    let (inside, able) = topologies.entry(key).or_insert_with(|| {
        let mut nodes: Vec<&str> = match volume.home_node() {
            // A new node with the hostname label of a deleted one would find nothing, and report success.
            Some(home) if !snapshot.nodes.contains_key(home) => vec![],
            Some(home) if is_inside(home, volume, snapshot) => vec![home],
            _ => snapshot.nodes.keys().map(String::as_str).collect(),
        };
        nodes.retain(|node| is_inside(node, volume, snapshot) && !is_gone(node, snapshot));
        let inside = nodes.len();
        nodes.retain(|node| {
            snapshot.reachable.contains(*node)
                && capabilities_on(node, driver, snapshot).is_some_and(|found| found.delete)
        });
        (inside, nodes)
    });
    let Some(task) = new_task(TaskAction::Delete, &uid, volume) else {
        return warn(
            planner,
            volume,
            "The volume's attributes are not valid, so its storage cannot be deleted",
        );
    };
    match volume.home_node() {
        _ if !able.is_empty() => {
            // A random node spreads the work, and lets another one try after a failure.
            if may_try {
                planner
                    .board
                    .start(able[fastrand::usize(..able.len())], task);
            }
        }
        // An administrator has given up both the node and the volume.
        Some(home)
            if *inside == 0
                && is_gone(home, snapshot)
                && volume.metadata.deletion_timestamp.is_some() =>
        {
            warn(
                planner,
                volume,
                format!("The volume is removed without a delete, since its node {home} is gone"),
            );
            planner.steps.push(Step::SetFinalizer(volume, false));
        }
        Some(home) if *inside == 0 && is_gone(home, snapshot) => {
            let message = format!(
                "The storage is on {home}, which is gone. It is deleted if the node comes back. If that will never happen, \
                 run kubectl delete pv {}",
                volume.name()
            );
            warn(planner, volume, message);
        }
        home => {
            let place = home.map_or("a node in the volume's topology".to_owned(), |home| {
                format!("the node {home}")
            });
            let message = format!(
                "The storage is deleted when {place} is Ready with the delete command of {driver}: see kubectl get \
                 flexnodes,flexdrivers. To give the storage up, set the reclaim policy to Retain and delete the volume"
            );
            warn(planner, volume, message);
        }
    }
}
