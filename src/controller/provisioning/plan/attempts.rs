//! This file takes each attempt to its end, which is a PersistentVolume or a successful `delete`.

use std::time::Duration;

use flexor_api::{OUT_OF_SERVICE, Problem, SEEN_ANNOTATION, StorageTask, TaskAction};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt};

use super::planner::{PROVISIONING_FAILED, Planner, Step};
use crate::controller::{
    context::Snapshot,
    objects::claim::Claim,
    provisioning::{
        attempt::Attempt,
        board::{Progress, new_task},
    },
    storage::{capabilities_on, is_gone},
};

/// A storage system may go on with a request after its command was killed, and `delete` would then come
/// too early. So `provision` gets this many tries to finish.
const TRIES_AFTER_TIMEOUT: usize = 3;
/// The mark of a new record reaches the cache within this time.
const MARK_DELAY: Duration = Duration::from_secs(3);
const LONGEST_PAUSE_AFTER_CLONE: Duration = Duration::from_secs(30 * 60);

pub fn plan(planner: &mut Planner) {
    let snapshot = planner.snapshot;
    for attempt in planner.attempts {
        let claim = claim_of(attempt, snapshot);
        // The count of timeouts has to last while the next try runs.
        planner.retry(attempt.uid());
        let is_own = attempt.is_marked() || claim.is_some();
        if let Some(volume) = snapshot.volumes.get(attempt.volume.name()) {
            let is_abandoned = volume.claim_uid() != Some(attempt.claim_uid());
            if !is_abandoned {
                // The result lasts as long as the record, so the command never runs again on storage that is in use.
                planner.board.follow(attempt.action(), attempt.uid());
            }
            // The claim may go before it is ever bound, and the volume is then released with no data in it.
            let needs_mark =
                is_own && !is_abandoned && !volume.annotations().contains_key(SEEN_ANNOTATION);
            planner.steps.push(match needs_mark {
                true => Step::MarkVolume(volume, claim.filter(|_| !attempt.is_marked())),
                false => Step::Finish(attempt, claim.filter(|_| is_abandoned)),
            });
        } else if !is_own {
            report_copy(planner, attempt);
        } else if !attempt.is_marked() {
            planner.board.follow(attempt.action(), attempt.uid());
            planner.board.follow(TaskAction::Delete, attempt.uid());
            planner.steps.push(Step::MarkRecord(attempt, claim));
        } else if is_gone(&attempt.node, snapshot) {
            let is_empty = attempt.failure.is_some() || !planner.history.has_past(attempt.uid());
            planner.steps.push(Step::Abandon { attempt, is_empty });
        } else if attempt.failure.is_some() {
            planner.backlog.cleanups += 1;
            clean_up(planner, attempt, claim);
        } else {
            provision(planner, attempt, claim);
        }
    }
}

fn report_copy(planner: &mut Planner, attempt: &Attempt) {
    if planner.has_waited(attempt.uid(), MARK_DELAY) {
        let message = format!(
            "No command is run for this record, since it may be from a backup. If {} has the storage {} and nobody needs \
             that, remove it by hand. Then delete this ConfigMap",
            attempt.node,
            attempt.volume.name()
        );
        let problem = Problem::new(PROVISIONING_FAILED, message);
        planner.warn(attempt.uid(), subject(attempt, None), problem);
    }
}

pub fn claim_of<'a>(attempt: &Attempt, snapshot: &'a Snapshot) -> Option<&'a Claim> {
    let claim = snapshot.claims.get(&attempt.volume.claim()?)?;
    (claim.metadata.uid.as_deref() == Some(attempt.claim_uid())).then_some(claim)
}

/// Events go to the claim, or to the record once the claim is gone.
fn subject(attempt: &Attempt, claim: Option<&Claim>) -> ObjectReference {
    claim.map_or_else(
        || attempt.record.object_ref(&()),
        |claim| claim.object_ref(&()),
    )
}

/// This goes on even if the claim has been deleted. The volume is then released at once, and its reclaim
/// policy decides.
fn provision<'a>(planner: &mut Planner<'a, '_>, attempt: &'a Attempt, claim: Option<&Claim>) {
    let (uid, node) = (attempt.uid(), &attempt.node);
    let action = attempt.action();
    let Progress::Ended { result, .. } = start_or_follow(planner, attempt, claim, action) else {
        return;
    };
    let Some(error) = &result.error else {
        let took = planner.now - planner.retry(attempt.claim_uid()).since;
        return planner.steps.push(Step::CreateVolume {
            attempt,
            outputs: &result.outputs,
            took,
            is_empty: !planner.history.has_past(uid),
        });
    };
    let now = planner.now;
    let is_new = planner.retry(uid).record_failure(&result.id, node, now);
    let failures = planner.retry(uid).failures;
    // A second try follows only a timeout. Its error may only mean that the first request is still in progress.
    let is_final = (!result.timed_out && failures == 1) || failures >= TRIES_AFTER_TIMEOUT;
    if is_final && !result.was_made {
        return planner
            .steps
            .push(Step::Fail(attempt, format!("On {node}, {error}")));
    }
    planner.board.withdraw(action, uid);
    let cause = match result.was_made {
        true => "The node has made this volume before, and it may hold data",
        false => "The volume may exist",
    };
    let message = format!("{cause}, so the command is run again. On {node}, {error}");
    let warning = Step::Warn(
        subject(attempt, claim).into(),
        Problem::new(PROVISIONING_FAILED, message),
    );
    planner.steps.extend(is_new.then_some(warning));
}

fn clean_up<'a>(planner: &mut Planner<'a, '_>, attempt: &'a Attempt, claim: Option<&'a Claim>) {
    let (uid, node) = (attempt.uid(), &attempt.node);
    let Progress::Ended { result, .. } =
        start_or_follow(planner, attempt, claim, TaskAction::Delete)
    else {
        return;
    };
    let Some(error) = &result.error else {
        let now = planner.now;
        let took = now - planner.retry(uid).since;
        let retry = planner.retry(attempt.claim_uid());
        if retry.record_failure(uid, node, now) && attempt.source.is_some() {
            // A copy that always fails must not keep the node's disk busy all the time.
            retry.next_try = retry
                .next_try
                .max(now + took.min(LONGEST_PAUSE_AFTER_CLONE));
        }
        return planner.steps.push(Step::Finish(attempt, claim));
    };
    planner.board.withdraw(TaskAction::Delete, uid);
    let message = format!(
        "The provision on {node} failed, and so does the delete that must clean up before the next try. An edit to \
         the StorageClass does not reach that delete. Make it succeed, or clean up by hand and delete the ConfigMap \
         {} in the namespace {}: {error}",
        attempt.record.name_any(),
        attempt.record.namespace().unwrap_or_default()
    );
    let problem = Problem::new(PROVISIONING_FAILED, message);
    planner.report_failure(
        &cleanup_key(attempt),
        &result.id,
        node,
        subject(attempt, claim),
        problem,
    );
}

/// The clean-up has a backoff of its own, so that its first try does not wait.
fn cleanup_key(attempt: &Attempt) -> String {
    format!("cleanup/{}", attempt.uid())
}

/// An attempt stays on its node, because its commands must never overlap.
fn start_or_follow<'a>(
    planner: &mut Planner<'a, '_>,
    attempt: &'a Attempt,
    claim: Option<&Claim>,
    action: TaskAction,
) -> Progress<'a> {
    let (snapshot, uid, node) = (planner.snapshot, attempt.uid(), &attempt.node);
    let progress = planner.board.follow(action, uid);
    let may_try = match action {
        TaskAction::Delete => planner.may_try(&cleanup_key(attempt)),
        _ => planner.may_try(uid),
    };
    let has_driver =
        capabilities_on(node, attempt.volume.driver().unwrap_or_default(), snapshot).is_some();
    let source = attempt
        .source
        .as_ref()
        .filter(|_| action == TaskAction::Clone);
    let is_bound =
        |name| (snapshot.volumes.get(name)).is_some_and(|volume| volume.status.phase == "Bound");
    let wait = match progress {
        Progress::Ended { .. } => None,
        _ if !snapshot.reachable.contains(node) => Some(format!(
            "which is not Ready or has no Ready agent. If it is gone for good, delete the Node, or taint it {OUT_OF_SERVICE}"
        )),
        Progress::Running { task, .. } => planner
            .is_overdue(task)
            .then(|| "whose agent gives no result: see its log, or delete its pod".to_owned()),
        _ if !has_driver => {
            Some("where the driver is not ready: see kubectl get flexdrivers".to_owned())
        }
        _ if source.is_some_and(|name| !is_bound(name)) => {
            planner.steps.push(Step::Fail(
                attempt,
                "The claim to copy has been deleted".to_owned(),
            ));
            None
        }
        _ => {
            if let Some(task) = new_task(action, uid, &attempt.volume).filter(|_| may_try) {
                planner.board.start(
                    node,
                    StorageTask {
                        source: source.cloned(),
                        ..task
                    },
                );
            }
            None
        }
    };
    if let Some(cause) = wait {
        let message = format!(
            "The volume's {} command waits for {node}, {cause}",
            action.name()
        );
        planner.warn(
            uid,
            subject(attempt, claim),
            Problem::new(PROVISIONING_FAILED, message),
        );
    }
    progress
}
