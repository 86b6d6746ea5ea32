//! This file takes each attempt to its end, which is a PersistentVolume, a snapshot or a successful `delete`.

use std::time::Duration;

use flexor_api::{
    Action, FlexTask, FlexTaskSpec, FlexTaskStatus, OUT_OF_SERVICE, Problem, SEEN_ANNOTATION,
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt};

use super::{
    filling::{self, Filling},
    snapshots,
    step::{PROVISIONING_FAILED, Planner, Step},
};
use crate::controller::{
    cache::{Snapshot, Term},
    contents::is_given_up,
    objects::{Attempt, claim::Claim},
    tasks::{Subject, capabilities_on, is_gone, provisioning_task},
};

/// A storage system may go on with a request after its command was killed, and `delete` would then come
/// too early. So `provision` gets this many tries to finish.
const TRIES_AFTER_TIMEOUT: usize = 3;
/// The mark of a new record reaches the cache within this time.
const MARK_DELAY: Duration = Duration::from_secs(3);
const LONGEST_PAUSE_AFTER_CLONE: Duration = Duration::from_secs(30 * 60);

pub fn plan<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt) {
    let snapshot = planner.snapshot;
    let claim = claim_of(attempt, snapshot);
    // The count of timeouts has to last while the next try runs.
    planner.retry(attempt.uid());
    let is_own = attempt.is_marked() || has_owner(attempt, snapshot);
    if let Some(volume) = snapshot.volumes.get(attempt.volume.name()) {
        let is_abandoned = volume.claim_uid() != Some(attempt.claim_uid());
        if !is_abandoned {
            // The result lasts as long as the record, so the command never runs again on storage that is in use.
            follow_all(planner, attempt);
        }
        // The claim may go before it is ever bound, and the volume is then released with no data in it.
        let needs_mark =
            is_own && !is_abandoned && !volume.annotations().contains_key(SEEN_ANNOTATION);
        planner.steps.push(match needs_mark {
            true => Step::MarkVolume(volume, claim.filter(|_| !attempt.is_marked())),
            false => Step::Finish(attempt, claim.filter(|_| is_abandoned)),
        });
    } else if !is_own && attempt.was_never_marked() {
        planner.steps.push(Step::Discard(attempt));
    } else if !is_own {
        report_copy(planner, attempt);
    } else if !attempt.is_marked() {
        follow_all(planner, attempt);
        planner
            .board
            .follow(Action::Delete, Subject::Attempt(attempt));
        planner.steps.push(Step::MarkRecord(attempt, claim));
    } else if is_gone(&attempt.node, snapshot) {
        let is_empty = attempt.failure.is_some() || !has_past(attempt, snapshot);
        planner.steps.push(Step::Abandon { attempt, is_empty });
    } else if attempt.failure.is_some() {
        planner.backlog.push("cleanups");
        clean_up(planner, attempt, claim);
    } else if attempt.made.is_none() {
        provision(planner, attempt);
    }
}

fn follow_all<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt) {
    let copying = filling::sides(attempt)
        .into_iter()
        .map(|(action, _)| action);
    for action in copying.chain([attempt.action()]) {
        planner.board.follow(action, Subject::Attempt(attempt));
    }
}

/// Whether `provision` may have run in a history that a restore of etcd has undone, so that its storage may hold data.
fn has_past(attempt: &Attempt, snapshot: &Snapshot) -> bool {
    snapshot.attempts.was_listed(&attempt.name_any())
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
        planner.warn(attempt.uid(), attempt.object_ref(&()), problem);
    }
}

pub fn claim_of<'a>(attempt: &Attempt, snapshot: &'a Snapshot) -> Option<&'a Claim> {
    let claim = snapshot.claims.get(&attempt.volume.claim()?)?;
    (claim.metadata.uid.as_deref() == Some(attempt.claim_uid())).then_some(claim)
}

/// Whether the claim or the VolumeSnapshot still exists.
pub fn has_owner(attempt: &Attempt, snapshot: &Snapshot) -> bool {
    match attempt.is_for_snapshot() {
        true => (snapshot.snapshots.if_current())
            .is_some_and(|all| all.any_has(Term::ClaimUid(attempt.claim_uid()))),
        false => claim_of(attempt, snapshot).is_some(),
    }
}

/// To delete the claim or the snapshot cancels its copy.
pub fn is_wanted(attempt: &Attempt, snapshot: &Snapshot) -> bool {
    match attempt.is_for_snapshot() {
        true => snapshots::content_of(attempt.claim_uid(), snapshot)
            .is_some_and(|own| !is_given_up(own, snapshot)),
        false => {
            claim_of(attempt, snapshot).is_some_and(|own| own.metadata.deletion_timestamp.is_none())
        }
    }
}

/// Events go to the owner, or to the record once that is gone.
pub fn subject(attempt: &Attempt, snapshot: &Snapshot) -> ObjectReference {
    let owner = attempt
        .volume
        .spec
        .claim_ref
        .as_deref()
        .filter(|_| has_owner(attempt, snapshot));
    owner.map_or_else(|| attempt.object_ref(&()), Clone::clone)
}

/// This goes on even if the claim has been deleted. The volume is then released at once, and its reclaim
/// policy decides.
fn provision<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt) {
    let (uid, node) = (attempt.uid(), &attempt.node);
    let action = attempt.action();
    let Some((task, result)) = start_or_follow(planner, attempt, action) else {
        return;
    };
    let Some(error) = &result.error else {
        return complete(planner, attempt, result);
    };
    let now = planner.now;
    let is_new = planner
        .retry(uid)
        .record_failure(&task.uid().unwrap_or_default(), node, now);
    let failures = planner.retry(uid).failures;
    // A second try follows only a timeout. Its error may only mean that the first request is still in progress.
    let is_final = (!result.timed_out && failures == 1) || failures >= TRIES_AFTER_TIMEOUT;
    if is_final && !result.was_made {
        return planner
            .steps
            .push(Step::Fail(attempt, format!("On {node}, {error}")));
    }
    planner.board.withdraw(task);
    let cause = match result.was_made {
        true => "The node has made this volume before, and it may hold data",
        false => "The volume may exist",
    };
    let message = format!("{cause}, so the command is run again. On {node}, {error}");
    if is_new {
        planner.send_warning(
            subject(attempt, planner.snapshot),
            Problem::new(PROVISIONING_FAILED, message),
        );
    }
}

/// The storage exists. If it is to be a copy and the driver has not filled it, the copier does.
fn complete<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt, made: &'a FlexTaskStatus) {
    let (snapshot, mut volume) = (planner.snapshot, attempt.volume.clone());
    if let Some(csi) = &mut volume.spec.csi {
        crate::protocol::options::add_outputs(
            csi.volume_attributes.get_or_insert_default(),
            &made.outputs,
        );
    }
    let mut cut = made.cut;
    if attempt.source.is_some() && cut.is_none() {
        match filling::plan(planner, attempt, &volume) {
            Filling::Done(done) => cut = Some(done),
            Filling::Failed(cause) => return fail_copy(planner, attempt, cause),
            Filling::Running if attempt.reading.packs => {
                return snapshots::publish_handle(planner, attempt, &volume);
            }
            Filling::Running => return,
        }
    }
    if let Some(paused) = cut
        .map(|own| own.paused_milliseconds)
        .filter(|own| *own > 0)
    {
        let problem = Problem::new(
            "SourcePaused",
            format!("The source's pods were paused for {paused} ms"),
        );
        if planner.is_event_due(&format!("pause/{}", attempt.uid()), &problem) {
            let about = subject(attempt, snapshot);
            planner
                .events
                .push(Box::new(|events| events.normal(about, problem)));
        }
    }
    if attempt.is_for_snapshot() {
        return snapshots::complete(planner, attempt, volume, cut.unwrap_or_default());
    }
    let took = planner.now - planner.retry(attempt.claim_uid()).since;
    planner.steps.push(Step::CreateVolume {
        attempt,
        outputs: &made.outputs,
        took,
        is_empty: !has_past(attempt, snapshot),
    });
}

/// An archive that has its handle is tried again in the same volume.
fn fail_copy<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt, cause: String) {
    let snapshot = planner.snapshot;
    let has_source = || {
        filling::copy_spec(attempt, Action::Copy, snapshot).is_ok()
            && !is_gone(attempt.reader(), snapshot)
    };
    if !(attempt.reading.packs && is_wanted(attempt, snapshot) && has_source()) {
        return planner.steps.push(Step::Fail(attempt, cause));
    }
    snapshots::report_failure(planner, attempt, &cause);
    for (action, _) in filling::sides(attempt) {
        if let Some(task) = planner.board.find(action, Subject::Attempt(attempt)) {
            let problem = Problem::new(PROVISIONING_FAILED, &cause);
            planner.report_failure(attempt.uid(), task, subject(attempt, snapshot), problem);
        }
    }
}

fn clean_up<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt, claim: Option<&'a Claim>) {
    let (uid, node) = (attempt.uid(), &attempt.node);
    let Some((task, result)) = start_or_follow(planner, attempt, Action::Delete) else {
        return;
    };
    let Some(error) = &result.error else {
        let now = planner.now;
        let took = now - planner.retry(uid).since;
        let retry = planner.retry(attempt.claim_uid());
        if retry.record_failure(uid, node, now) && attempt.source.is_some() {
            // A copy that always fails must not keep the node's disk busy, or pause the source's pods, all the time.
            let doubling = Duration::from_secs(1 << (retry.failures - 1).min(16));
            retry.next_try =
                (retry.next_try).max(now + took.max(doubling).min(LONGEST_PAUSE_AFTER_CLONE));
        }
        return planner.steps.push(Step::Finish(attempt, claim));
    };
    let message = format!(
        "The provision on {node} failed, and so does the delete that must clean up before the next try. An edit to \
         the StorageClass does not reach that delete. Make it succeed, or clean up by hand and delete the ConfigMap \
         {} in the namespace {}: {error}",
        attempt.name_any(),
        attempt.namespace().unwrap_or_default()
    );
    let problem = Problem::new(PROVISIONING_FAILED, message);
    planner.report_failure(
        &cleanup_key(attempt),
        task,
        subject(attempt, planner.snapshot),
        problem,
    );
}

/// The clean-up has a backoff of its own, so that its first try does not wait.
fn cleanup_key(attempt: &Attempt) -> String {
    format!("cleanup/{}", attempt.uid())
}

/// An attempt stays on its node, because its commands must never overlap. Returns the task once it has ended.
fn start_or_follow<'a>(
    planner: &mut Planner<'a>,
    attempt: &'a Attempt,
    action: Action,
) -> Option<(&'a FlexTask, &'a FlexTaskStatus)> {
    let (snapshot, uid, node) = (planner.snapshot, attempt.uid(), &attempt.node);
    let task = planner.board.follow(action, Subject::Attempt(attempt));
    let may_try = match action {
        Action::Delete => planner.may_try(&cleanup_key(attempt)),
        _ => planner.may_try(uid),
    };
    if let Some(result) = task.and_then(FlexTask::result) {
        return Some((task?, result));
    }
    let has_driver =
        capabilities_on(node, attempt.volume.driver().unwrap_or_default(), snapshot).is_some();
    let copy = (action == Action::Clone && task.is_none())
        .then(|| filling::copy_spec(attempt, action, snapshot));
    let wait = match task {
        _ if !snapshot.is_reachable(node) => Some(format!(
            "which is not Ready or has no Ready agent. If it is gone for good, delete the Node, or taint it {OUT_OF_SERVICE}"
        )),
        Some(task) => planner
            .is_overdue(task)
            .then(|| "whose agent gives no result: see its log, or delete its pod".to_owned()),
        _ if !has_driver => {
            Some("where the driver is not ready: see kubectl get flexdrivers".to_owned())
        }
        _ if let Some(Err(cause)) = &copy => {
            planner.steps.push(Step::Fail(attempt, cause.clone()));
            None
        }
        _ => {
            // The attempt itself holds the slot of the command that makes the volume.
            if let Some(task) = provisioning_task(node, action, &attempt.volume)
                && may_try
                && (action != Action::Delete || planner.reserve(&task))
            {
                let copy = copy.and_then(Result::ok).map(Box::new);
                planner
                    .board
                    .start(Subject::Attempt(attempt), FlexTaskSpec { copy, ..task });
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
            subject(attempt, planner.snapshot),
            Problem::new(PROVISIONING_FAILED, message),
        );
    }
    None
}
