//! This file decides whether a released volume was given up by a person, and says why it stays if it was not.

use std::time::Duration;

use flexor_api::{
    KEEP_DELETED, PROVISIONED_FOR_ANNOTATION, Problem, SEEN_ANNOTATION, has_expired, kept_until,
    seen_mark, was_seen_with,
};
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::step::{Planner, Step};
use crate::controller::{
    cache::{Snapshot, Stored},
    objects::{
        Volume,
        claim::{self, Claim},
    },
};

pub const KEPT: &str = "VolumeKept";
/// Claims and volumes come by separate watches, so a deleted claim may stay in the cache for a moment.
const WATCH_DELAY: Duration = Duration::from_secs(2);
/// A leader cannot tell a restore from an election, so each gives a kept volume at least this long.
const TIME_AFTER_RESTORE: SignedDuration = SignedDuration::from_hours(1);

/// Whether the claim keeps a volume which would otherwise be deleted.
pub fn keeps_its_volume(claim: &Claim, snapshot: &Snapshot) -> bool {
    let named = claim::volume_name(claim).and_then(|name| snapshot.volumes.get(name));
    named.is_some_and(|volume| {
        volume.status.phase == "Released"
            && volume.has_delete_policy()
            && was_seen_bound(volume)
            && !is_claim_of(claim, volume)
    })
}

pub fn was_seen_bound(volume: &Volume) -> bool {
    volume
        .claim_uid()
        .is_some_and(|uid| was_seen_with(&volume.metadata, uid))
}

/// Whether the claim is bound to the volume, or will be. A claim that has bound another volume does not count, since
/// Kubernetes releases this one then.
pub fn is_claim_of(claim: &Claim, volume: &Volume) -> bool {
    claim.metadata.uid.as_deref() == volume.claim_uid()
        && claim::volume_name(claim).is_none_or(|name| name == volume.name())
}

pub fn report_policy(planner: &mut Planner, volume: &Volume) {
    let cause = match volume.is_provisioned() {
        true => "the reclaim policy is Retain. Set that to Delete, and the storage is deleted",
        false => {
            "Flexor did not provision it. Delete the PersistentVolume, and remove the storage by hand"
        }
    };
    let problem = Problem::new(KEPT, format!("The storage stays, since {cause}"));
    let uid = volume.uid().unwrap_or_default();
    planner.inform(&uid, volume.object_ref(&()), problem);
}

/// Whether the volume still waits for a person to bring its claim back.
pub fn is_within_its_time<'a>(planner: &mut Planner<'a>, volume: &'a Volume) -> bool {
    let (uid, claim) = (
        volume.uid().unwrap_or_default(),
        volume.claim_uid().unwrap_or_default(),
    );
    if !volume.annotations().contains_key(KEEP_DELETED) || has_expired(&volume.metadata, claim) {
        return false;
    }
    let now = Timestamp::now();
    let first_seen = Time(now - (planner.now - planner.retry(&uid).since));
    let end = match kept_until(
        &volume.metadata,
        volume.status.last_phase_transition_time.as_ref(),
    ) {
        // A restore of etcd can bring back a release that a person has undone since. So its time begins again.
        Ok(Some(end)) if end < first_seen.0 => kept_until(&volume.metadata, Some(&first_seen)),
        Ok(Some(end)) => {
            let again = kept_until(&volume.metadata, Some(&first_seen));
            again.map(|again| Some(end.max(again?.min(first_seen.0 + TIME_AFTER_RESTORE))))
        }
        other => other,
    };
    let left = |end| Some((end, Duration::try_from(now.duration_until(end)).ok()?));
    let (end, left) = match end.map(|end| end.and_then(left)) {
        Ok(Some(found)) => found,
        Ok(None) => {
            planner.steps.push(Step::Expire(volume));
            return true;
        }
        Err(error) => {
            warn(planner, volume, format!("The storage stays, since {error}"));
            return true;
        }
    };
    planner.has_come(planner.now + left.max(Duration::from_millis(1)));
    let name = volume.name();
    let message = format!(
        "The storage stays until {} UTC. To bring its claim back, run kubectl flexor undelete pv/{name}. To delete it now, \
         run kubectl annotate --overwrite pv {name} {KEEP_DELETED}=0",
        end.strftime("%F %R")
    );
    planner.inform(&uid, volume.object_ref(&()), Problem::new(KEPT, message));
    true
}

/// Reports that a claim names the volume, which is not bound to it.
pub fn report_claimant(planner: &mut Planner, volume: &Volume, claims: &[&Claim]) {
    if !planner.has_waited(&volume.uid().unwrap_or_default(), WATCH_DELAY) {
        return;
    }
    // Anyone can name a volume in a claim, so only the claim in `claimRef` is offered the data.
    let Some(restored) = claims
        .iter()
        .find(|claim| Some(claim.key()) == volume.claim())
    else {
        let names = Vec::from_iter(claims.iter().take(3).map(|claim| claim.key())).join(", ");
        let message = format!(
            "The storage stays, since the claim {names} names it. Delete that claim, or put it in claimRef"
        );
        return warn(planner, volume, message);
    };
    let patch = json!({"spec": {"claimRef": {"uid": restored.metadata.uid}}});
    let message = format!(
        "The storage stays, since the claim {} names it. That claim has a new UID, as after a restore. To bind the two \
         again, run kubectl patch pv {} -p '{patch}'",
        restored.key(),
        volume.name()
    );
    let problem = Problem::new(KEPT, &message);
    planner.warn(
        &restored.uid().unwrap_or_default(),
        restored.object_ref(&()),
        problem,
    );
    warn(planner, volume, message);
}

pub fn report_never_bound<'a>(planner: &mut Planner<'a>, volume: &'a Volume) {
    let (name, mark) = (
        volume.name(),
        seen_mark(&volume.metadata, volume.claim_uid().unwrap_or_default()),
    );
    let message = format!(
        "The storage stays, since this object was never seen bound, as after a restore. To bind it again, create its \
         claim with volumeName: {name}, and put that claim's UID in claimRef. To delete the data, run kubectl annotate \
         --overwrite pv {name} {SEEN_ANNOTATION}={mark}"
    );
    let problem = Problem::new(KEPT, message);
    if planner.is_event_due(&volume.uid().unwrap_or_default(), &problem) {
        planner.steps.push(Step::MarkOrKeep(volume, problem));
    }
}

pub fn report_unknown_first_claim(planner: &mut Planner, volume: &Volume) {
    let message = format!(
        "The storage stays, since delete must be told the claim that provision was told, and that is not known. To delete \
         the data, name it: kubectl annotate --overwrite pv {} {PROVISIONED_FOR_ANNOTATION}=NAMESPACE/NAME",
        volume.name()
    );
    warn(planner, volume, message);
}

pub fn warn(planner: &mut Planner, volume: &Volume, message: impl ToString) {
    let problem = Problem::new(KEPT, message);
    planner.warn(
        &volume.uid().unwrap_or_default(),
        volume.object_ref(&()),
        problem,
    );
}
