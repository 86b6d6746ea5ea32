//! This file plans the deletion of one volume, with no I/O. `delete` runs only for storage that Flexor has provisioned,
//! whose policy is `Delete`, which was seen bound to a claim that has gone, and which no node has mounted.

use std::time::Duration;

use flexor_api::{Action, Problem, VOLUME_FINALIZER};
use kube::{Resource, ResourceExt};

use super::{
    kept,
    step::{Planner, Step},
};
use crate::controller::{
    cache::{Snapshot, Term, has_finalizer},
    moving,
    objects::{Volume, claim},
    planner,
    tasks::{
        Subject, can_call, capabilities_on, is_gone, is_inside, missing_labels, provisioning_task,
        remedy_for,
    },
    uses,
};

const FAILED: &str = "VolumeFailedDelete";
/// A volume normally leaves its node within this time, so a shorter wait gets no event.
const USUAL_WAIT: Duration = Duration::from_secs(60);

pub fn plan(planner: &mut Planner, name: &str) {
    let snapshot = planner.snapshot;
    let Some(volume) = snapshot.volumes.get(name) else {
        return;
    };
    let claim = || snapshot.claims.get(&volume.claim()?);
    // The phase lags behind when an administrator points `claimRef` at a new claim.
    let has_its_claim = || claim().is_some_and(|claim| kept::is_claim_of(claim, volume));
    let was_made_available = volume.claim_uid().is_none_or(str::is_empty);
    let is_released = volume.status.phase == "Released" && !was_made_available && !has_its_claim();
    let is_deleted = volume.metadata.deletion_timestamp.is_some();
    if is_released && !is_deleted && !(volume.is_provisioned() && volume.has_delete_policy()) {
        kept::report_policy(planner, volume);
    }
    if !volume.is_provisioned() || snapshot.attempts.any_has(Term::Volume(name)) {
        return;
    }
    if !kept::was_seen_bound(volume)
        && has_its_claim()
        && claim().and_then(claim::volume_name).is_some()
    {
        planner.steps.push(Step::Mark(volume, claim()));
        return;
    }
    match (
        volume.has_delete_policy(),
        has_finalizer(volume, VOLUME_FINALIZER),
    ) {
        (true, true) => {}
        // The finalizer has gone from a deleted volume after its storage, or by an administrator's hand.
        (true, false) if is_deleted => return,
        (false, false) => return,
        (is_wanted, _) => {
            planner.steps.push(Step::SetFinalizer(volume, is_wanted));
            return;
        }
    }
    if is_deleted && was_made_available {
        let message = "The volume was freed for a new claim, so someone may have meant to keep its data. Set its reclaim policy to \
                           Retain: it then goes, and its storage stays";
        warn(planner, volume, message);
    }
    if !is_released || !is_given_up(planner, volume) {
        return;
    }
    planner.backlog.push("released_volumes");
    match user_of(volume, snapshot) {
        None => delete(planner, volume),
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

/// Whether a person has given the released volume up. If not, an event says why it stays.
fn is_given_up<'a>(planner: &mut Planner<'a>, volume: &'a Volume) -> bool {
    let claimants = Vec::from_iter(planner.snapshot.claims.with(Term::Volume(volume.name())));
    if !claimants.is_empty() {
        kept::report_claimant(planner, volume, &claimants);
    } else if kept::was_seen_bound(volume) && volume.first_claim().is_some() {
        return !kept::is_within_its_time(planner, volume);
    } else if kept::was_seen_bound(volume) {
        kept::report_unknown_first_claim(planner, volume);
    } else if volume.metadata.deletion_timestamp.is_none() {
        kept::report_never_bound(planner, volume);
    } else {
        let message = "This object was never seen bound, so it is removed and its storage stays";
        planner
            .steps
            .push(Step::MarkOrKeep(volume, Problem::new(kept::KEPT, message)));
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

/// Says what still uses the volume.
fn user_of(volume: &Volume, snapshot: &Snapshot) -> Option<String> {
    let name = volume.name();
    let twin = (snapshot.volumes.keys_with(Term::Handle(name))).find(|other| *other != name);
    let attached =
        (snapshot.attachments.with(Term::Volume(name)).next()).map(|own| &own.spec.node_name);
    // Kubernetes deletes the VolumeAttachment of a node that it has not heard from for six minutes, but that
    // node may still have the volume mounted.
    let mounted =
        (snapshot.nodes.keys_with(Term::Handle(name))).find(|node| !is_gone(node, snapshot));
    let mounted = mounted.or_else(|| uses::nodes_with(volume, snapshot).next());
    (twin.map(|other| format!("the PersistentVolume {other} has the same volumeHandle")))
        .or(attached
            .map(|node| format!("it is attached to {node}. {}", remedy_for(node, snapshot))))
        .or(mounted.map(|node| format!("{node} has it mounted. {}", remedy_for(node, snapshot))))
        .or((snapshot.attempts.any_has(Term::Source(name)))
            .then(|| "it is being copied".to_owned()))
        .or(moving::active(name, snapshot)
            .map(|own| format!("its move to {} has not ended", own.to)))
}

fn delete<'a>(planner: &mut Planner<'a>, volume: &'a Volume) {
    let (snapshot, uid) = (planner.snapshot, uid(volume));
    let may_try = planner.may_try(&uid);
    let Some(task) = planner
        .board
        .follow(Action::Delete, Subject::Volume(volume))
    else {
        return start(planner, volume, may_try);
    };
    let node = &task.spec.node;
    let message = match task.result().map(|result| &result.error) {
        Some(Some(error)) => format!("On {node}, {error}"),
        Some(None) if volume.metadata.deletion_timestamp.is_some() => {
            return planner.steps.push(Step::SetFinalizer(volume, false));
        }
        Some(None) => return planner.steps.push(Step::DeleteVolume(volume)),
        // The volume's name is never used again, so a second delete on another node does no harm.
        None if !snapshot.is_reachable(node) || is_gone(node, snapshot) => {
            return planner.board.withdraw(task);
        }
        None if planner.is_overdue(task) => format!(
            "The agent on {node} gives no result for delete: see its log, or delete its pod"
        ),
        None => return,
    };
    planner.report_failure(
        &uid,
        task,
        volume.object_ref(&()),
        Problem::new(FAILED, message),
    );
}

fn start<'a>(planner: &mut Planner<'a>, volume: &'a Volume, may_try: bool) {
    let (snapshot, driver) = (planner.snapshot, volume.driver().unwrap_or_default());
    let Some(mut task) = provisioning_task("", Action::Delete, volume) else {
        return warn(
            planner,
            volume,
            "The volume's attributes are not valid, so its storage cannot be deleted",
        );
    };
    let found = node_for_delete(planner, volume);
    if let Some(node) = found {
        task.node = node;
        if may_try && planner.reserve(&task) {
            planner.board.start(Subject::Volume(volume), task);
        }
        return;
    }
    let has_heir = |home| {
        let is_heir = |node| is_inside(node, volume, snapshot) && !is_gone(node, snapshot);
        snapshot.nodes.contains_key(home)
            && !is_inside(home, volume, snapshot)
            && snapshot.nodes.keys().any(is_heir)
    };
    let is_lost = |home| is_gone(home, snapshot) && !has_heir(home);
    match volume.home_node() {
        // An administrator has given up both the node and the volume.
        Some(home) if is_lost(home) && volume.metadata.deletion_timestamp.is_some() => {
            warn(
                planner,
                volume,
                format!("The volume is removed without a delete, since its node {home} is gone"),
            );
            planner.steps.push(Step::SetFinalizer(volume, false));
        }
        Some(home) if is_lost(home) => {
            let message = format!(
                "The storage is on {home}, which is gone. It is deleted if the node comes back. If that will never happen, \
                 run kubectl delete pv {}",
                volume.name()
            );
            warn(planner, volume, message);
        }
        _ if let Some(cause) = missing_labels(volume, snapshot) => {
            warn(
                planner,
                volume,
                format!("The storage is not deleted yet, since {cause}"),
            );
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

pub fn node_for_delete<'a, S>(
    planner: &mut planner::Planner<'a, S>,
    volume: &Volume,
) -> Option<String> {
    let (snapshot, driver) = (planner.snapshot, volume.driver().unwrap_or_default());
    let is_allowed = |node: &str| {
        is_inside(node, volume, snapshot)
            && capabilities_on(node, driver, snapshot).is_some_and(|found| found.delete)
    };
    let found = match volume.home_node() {
        // A new node with the hostname label of a deleted one would find nothing, and report success.
        Some(home) if !snapshot.nodes.contains_key(home) => None,
        Some(home) if is_inside(home, volume, snapshot) => {
            Some(home).filter(|home| can_call(home, driver, snapshot) && is_allowed(home))
        }
        _ => planner.find_node(driver, &format!("delete {}", volume.place()), is_allowed),
    };
    found.map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;
    use crate::controller::{keys::Job, planner::Shared, retries::Retries};

    #[test]
    fn a_delete_that_a_ready_node_never_answers_is_reported_and_withdrawn() {
        let annotations = json!({"pv.kubernetes.io/provisioned-by": "flex.flexor.dev", "flexor.dev/provisioned-for": "a/b", "flexor.dev/seen-with-claim": "1/gone"});
        let csi = json!({"driver": "flex.flexor.dev", "volumeHandle": "pvc-1", "volumeAttributes": {"flexor.dev/driver": "a/b"}});
        let volume = json!({
            "metadata": {"name": "pvc-1", "uid": "1", "annotations": annotations, "finalizers": [VOLUME_FINALIZER]},
            "spec": {"csi": csi, "claimRef": {"uid": "gone"}, "persistentVolumeReclaimPolicy": "Delete"},
            "status": {"phase": "Released"},
        });
        let mut task = provisioning_task(
            "one",
            Action::Delete,
            &serde_json::from_value(volume.clone()).unwrap(),
        )
        .unwrap();
        task.owner = "delete/pvc-1".to_owned();
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let snapshot = Snapshot::of(|kind| match kind {
            "drivers" => {
                vec![json!({"metadata": {}, "spec": {"driver": "a/b", "timeoutSeconds": 100}})]
            }
            "tasks" => vec![
                json!({"metadata": {"name": "delete-1", "uid": "2", "annotations": {"flexor.dev/issued": "2"}}, "spec": task}),
            ],
            "nodes" | "agents" => vec![
                json!({"metadata": {"name": "one"}, "spec": {"nodeName": "one"}, "status": ready}),
            ],
            "volumes" => vec![volume.clone()],
            _ => vec![],
        });
        let (shared, mut retries, began) = (Shared::default(), Retries::default(), Instant::now());
        let mut after = |seconds| {
            let now = began + Duration::from_secs(seconds);
            let mut planner = Planner::new(
                &Job::Delete.key("pvc-1"),
                &snapshot,
                &shared,
                retries.clone(),
                now,
            );
            plan(&mut planner, "pvc-1");
            retries = planner.retries;
            (planner.board.withdrawn().count(), planner.events.len())
        };
        assert_eq!([after(0), after(319), after(320)], [(0, 0), (0, 0), (1, 1)]);
    }
}
