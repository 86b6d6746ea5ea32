//! This job replaces a PersistentVolume under its bound claim. Its key is the name of a [`Replacement`]'s record.
//!
//! Once the old object is deleted, only the record describes the volume. So the record goes last, and any leader can
//! go on from any step.

use flexor_api::{FAILURE_KEY, Problem, REPLACED_BY_ANNOTATION, Replacement, SEEN_ANNOTATION};
use k8s_openapi::{
    api::core::v1::{ConfigMap, PersistentVolume},
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};

use super::{
    cache::Term,
    marks::mark_volume,
    objects::Volume,
    planner::Planner,
    writes::{Context, only, only_unchanged, unless_done},
};
use crate::cluster::{ApiError, call};

/// A key of the record. Without it, an old object that is missing was deleted by someone else.
const REMOVING_KEY: &str = "removing";
/// On the claim, has the UID of the new PersistentVolume.
const TOUCH_ANNOTATION: &str = "flexor.dev/volume-replaced";
/// What the record's author has checked, such as that no pod has the volume, does not stay true.
const LATEST_START: SignedDuration = SignedDuration::from_secs(30);

pub enum Step<'a> {
    Replace {
        record: &'a ConfigMap,
        wanted: Box<Replacement>,
        is_attached: bool,
    },
    Finish(&'a ConfigMap, &'a Volume),
}

pub fn plan<'a>(planner: &mut Planner<'a, Step<'a>>, name: &str) {
    let snapshot = planner.snapshot;
    let Some((record, wanted)) = (snapshot.config_maps.get(name))
        .and_then(|record| Some((record, Replacement::read(record)?)))
        .filter(|(_, wanted)| wanted.failure.is_none())
    else {
        return;
    };
    let found = snapshot.volumes.get(&wanted.volume.name_any());
    match found.filter(|own| own.metadata.uid.as_ref() != Some(&wanted.old_uid)) {
        None => planner.steps.push(Step::Replace {
            record,
            is_attached: !wanted.is_for_move
                && snapshot
                    .attachments
                    .any_has(Term::Volume(&wanted.volume.name_any())),
            wanted: wanted.into(),
        }),
        // Kubernetes has not seen the new volume yet, so it could not bind the claim.
        Some(new) if matches!(&*new.status.phase, "" | "Pending") => {}
        Some(new) => planner.steps.push(Step::Finish(record, new)),
    }
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    let records = &cx.cache.config_maps;
    match step {
        Step::Replace {
            record,
            wanted,
            is_attached,
        } => match replace(cx, record, &wanted, is_attached).await? {
            Ok(()) => Ok(()),
            Err(refusal) => {
                let patch = json!({"metadata": {"resourceVersion": record.resource_version()}, "data": {FAILURE_KEY: refusal.to_string()}});
                records.merge(&record.name_any(), patch).await
            }
        },
        Step::Finish(record, new) => {
            touch_claim(cx, new).await?;
            // A move passes the old object's mark on, since the claim may be gone before it is seen again. A record from a
            // backup has another UID.
            let mark = |key| new.annotations().get(key).map(String::as_str);
            if mark(REPLACED_BY_ANNOTATION) == record.metadata.uid.as_deref()
                && mark(SEEN_ANNOTATION).is_some_and(|own| Some(own) == new.claim_uid())
            {
                mark_volume(cx, new, None).await?;
            }
            let (name, only) = (record.name_any(), only(record));
            unless_done(call(records.api.delete(&name, &only)).await, 404)?;
            if let Some(claim) = new.spec.claim_ref.as_deref() {
                let message = "Flexor has replaced the PersistentVolume object. No data is lost, even if a ClaimLost event says so";
                (cx.events).normal(claim.clone(), Problem::new("VolumeReplaced", message));
            }
            Ok(())
        }
    }
}

/// Why the record was given up.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the PersistentVolume has changed meanwhile: try again")]
    Changed,
    #[error("a pod has taken the volume meanwhile: stop that workload, and try again")]
    Attached,
    #[error("no controller took the request in time: see kubectl flexor doctor, and try again")]
    Late,
    #[error("the API server refuses the new PersistentVolume: {0}")]
    Refused(ApiError),
    #[error(
        "something else has created the PersistentVolume again: stop what manages it, such as Argo CD, and try again"
    )]
    Recreated,
}

/// The cache has only Flexor's own volumes, so this reads the API server, and each write is conditional on that.
async fn replace(
    cx: &Context,
    record: &ConfigMap,
    wanted: &Replacement,
    is_attached: bool,
) -> Result<Result<(), Refusal>, ApiError> {
    let (api, name) = (Api::all(cx.cache.client()), wanted.volume.name_any());
    let mut new = wanted.volume.clone();
    (new.annotations_mut()).insert(
        REPLACED_BY_ANNOTATION.to_owned(),
        record.uid().unwrap_or_default(),
    );
    let create = async |dry_run| {
        let parameters = PostParams {
            dry_run,
            ..PostParams::default()
        };
        call(api.create(&parameters, &new)).await
    };
    // A stale record must not bring back a volume that has been deleted since.
    cx.cache.config_maps.confirm(record).await?;
    match call(api.get_opt(&name)).await? {
        Some(old) if old.metadata.uid.as_ref() == Some(&wanted.old_uid) => {
            if old.annotations().get(REPLACED_BY_ANNOTATION) != record.metadata.uid.as_ref() {
                let age =
                    (record.creation_timestamp()).map(|own| Timestamp::now().duration_since(own.0));
                if old.metadata.resource_version.as_ref() != Some(&wanted.old_version) {
                    return Ok(Err(Refusal::Changed));
                } else if is_attached {
                    return Ok(Err(Refusal::Attached));
                } else if age > Some(LATEST_START) {
                    return Ok(Err(Refusal::Late));
                }
                // The API server looks for the name last, so a conflict means that all else is accepted.
                match unless_done(create(true).await, 409) {
                    Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => {
                        return Ok(Err(Refusal::Refused(error)));
                    }
                    outcome => outcome?,
                };
            }
            remove(cx, &api, &old, record).await?;
        }
        Some(other) => {
            let source = |own: &PersistentVolume| own.spec.as_ref()?.csi.clone();
            let is_own = source(&other) == source(&wanted.volume);
            return Ok(is_own.then_some(()).ok_or(Refusal::Recreated));
        }
        None if (record.data.iter()).any(|data| data.contains_key(REMOVING_KEY)) => {}
        None => return Ok(Err(Refusal::Changed)),
    }
    create(false).await.map(|_| Ok(()))
}

/// `Retain` comes first, so that no provisioner ever sees a reason to delete the storage.
async fn remove(
    cx: &Context,
    api: &Api<PersistentVolume>,
    old: &PersistentVolume,
    record: &ConfigMap,
) -> Result<(), ApiError> {
    let name = old.name_any();
    let merge = async |patch: Value| {
        call(api.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await
    };
    let retained = merge(json!({
        "metadata": {"resourceVersion": old.resource_version(), "annotations": {REPLACED_BY_ANNOTATION: record.uid()}},
        "spec": {"persistentVolumeReclaimPolicy": "Retain"},
    }))
    .await?;
    let removing = json!({"metadata": {"uid": record.uid()}, "data": {REMOVING_KEY: "true"}});
    (cx.cache.config_maps.merge(&record.name_any(), removing)).await?;
    call(api.delete(&name, &only_unchanged(&retained))).await?;
    let patch = json!({"metadata": {"uid": retained.uid(), "finalizers": null}});
    unless_done(merge(patch).await, 404).map(drop)
}

/// Kubernetes looks at a claim that it has found Lost when that changes, and otherwise only every 15 seconds.
async fn touch_claim(cx: &Context, volume: &Volume) -> Result<(), ApiError> {
    let Some(claim) = &volume.spec.claim_ref else {
        return Ok(());
    };
    let (api, name) = (
        cx.cache.claims_in(claim.namespace.as_deref()),
        claim.name.as_deref().unwrap_or_default(),
    );
    let patch =
        Patch::Merge(json!({"metadata": {"annotations": {TOUCH_ANNOTATION: volume.uid()}}}));
    unless_done(
        call(api.patch(name, &PatchParams::default(), &patch)).await,
        404,
    )
    .map(drop)
}
