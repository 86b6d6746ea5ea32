//! This file makes the writes that the provisioner can ask for.

use std::{collections::BTreeMap, time::Duration};

use flexor_api::{CANCELLED_ANNOTATION, FAILURE_KEY, FlexTask, Problem};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference, PersistentVolume};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};

use crate::{
    cluster::{ApiError, call},
    controller::{
        cache::{finalizers_with, has_finalizer},
        contents,
        marks::{mark_attempt, mark_volume, record_first_claim},
        objects::{
            Attempt, MADE_KEY, Volume,
            claim::{self, CLONING_FINALIZER, Claim, SELECTED_NODE_ANNOTATION},
        },
        planner,
        writes::{Context, only, only_unchanged, unless_done},
    },
    protocol::options::add_outputs,
    telemetry::metrics,
};

pub const PROVISIONING_FAILED: &str = "ProvisioningFailed";

pub type Planner<'a> = planner::Planner<'a, Step<'a>>;

pub enum Step<'a> {
    /// Protects the source, and creates the attempt's record.
    Begin {
        about: Box<ObjectReference>,
        source: Option<&'a Claim>,
        record: Box<ConfigMap>,
        message: String,
    },
    CreateVolume {
        attempt: &'a Attempt,
        outputs: &'a BTreeMap<String, String>,
        took: Duration,
        /// If this is false, the storage is not deleted when the API server refuses the volume.
        is_empty: bool,
    },
    /// Records that the attempt has failed, so that `delete` follows. With no cause, its storage is only not needed any more.
    Fail(&'a Attempt, String),
    /// Leaves the storage of an attempt whose node is gone to a PersistentVolume that no claim can bind.
    /// Unless `is_empty` is true, that volume is kept.
    Abandon {
        attempt: &'a Attempt,
        is_empty: bool,
    },
    MarkRecord(&'a Attempt, Option<&'a Claim>),
    MarkVolume(&'a Volume, Option<&'a Claim>),
    /// Deletes the attempt's record. The scheduler is first asked to choose again for the claim, if there is one.
    Finish(&'a Attempt, Option<&'a Claim>),
    /// A leader stopped between a record and its mark, and the claim has gone since.
    Discard(&'a Attempt),
    Reschedule(&'a Claim),
    /// Has the cause, so that it outlasts the task's own error.
    Cancel(&'a FlexTask, String),
    /// Records the handle of a temporary snapshot.
    KeepTemporary(&'a Attempt, String),
    Content(contents::Step<'a>),
    UnprotectSource(&'a Claim),
}

fn claim_reference(attempt: &Attempt) -> ObjectReference {
    attempt
        .volume
        .spec
        .claim_ref
        .as_deref()
        .cloned()
        .unwrap_or_default()
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    match step {
        Step::Begin {
            about,
            source,
            record,
            message,
        } => {
            if let Some(source) = source.filter(|source| !has_finalizer(*source, CLONING_FINALIZER))
            {
                protect(cx, source, true).await?;
            }
            let records = Api::<ConfigMap>::namespaced(cx.cache.client(), &cx.namespace);
            let created = call(records.create(&PostParams::default(), &record)).await;
            if let Some(error) = created.as_ref().err().filter(|own| own.code() != Some(409)) {
                let message = format!("The attempt cannot be recorded: {error}");
                cx.events
                    .warning((*about).clone(), Problem::new(PROVISIONING_FAILED, message));
            }
            mark_attempt(cx, &created?.into(), None).await?;
            cx.events
                .normal(*about, Problem::new("Provisioning", message));
            Ok(())
        }
        Step::CreateVolume {
            attempt,
            outputs,
            took,
            is_empty,
        } => create_volume(cx, attempt, outputs, took, is_empty).await,
        Step::Fail(attempt, message) => fail(cx, attempt, message).await,
        Step::Abandon { attempt, is_empty } => abandon(cx, attempt, is_empty).await,
        Step::MarkRecord(attempt, claim) => mark_attempt(cx, attempt, claim).await,
        Step::MarkVolume(volume, claim) => mark_volume(cx, volume, claim).await,
        Step::Finish(attempt, claim) => {
            if let Some(claim) =
                claim.filter(|claim| claim::selected_node(claim) == Some(&attempt.node))
            {
                reschedule(cx, claim).await?;
            }
            let records = &cx.cache.attempts.api;
            unless_done(
                call(records.delete(&attempt.name_any(), &only(attempt))).await,
                404,
            )
            .map(drop)
        }
        Step::Discard(attempt) => {
            let (records, name) = (&cx.cache.attempts.api, attempt.name_any());
            unless_done(
                call(records.delete(&name, &only_unchanged(attempt))).await,
                404,
            )
            .map(drop)
        }
        Step::Reschedule(claim) => reschedule(cx, claim).await,
        Step::Cancel(task, cause) => {
            let metadata = json!({"uid": task.uid(), "annotations": {CANCELLED_ANNOTATION: cause}});
            cx.cache
                .tasks
                .merge(&task.name_any(), json!({"metadata": metadata}))
                .await
        }
        Step::KeepTemporary(attempt, handle) => {
            let patch = json!({"metadata": {"resourceVersion": attempt.resource_version()}, "data": {MADE_KEY: handle}});
            cx.cache.attempts.merge(&attempt.name_any(), patch).await
        }
        Step::Content(step) => contents::apply(cx, step).await,
        Step::UnprotectSource(claim) => protect(cx, claim, false).await,
    }
}

/// The write fails if the claim has changed.
async fn merge_into_claim(
    cx: &Context,
    claim: &Claim,
    mut metadata: Value,
) -> Result<(), ApiError> {
    metadata["resourceVersion"] = claim.resource_version().into();
    let api = cx.cache.claims_in(claim.metadata.namespace.as_deref());
    let patch = Patch::Merge(json!({"metadata": metadata}));
    cx.cache
        .claims
        .write(api.patch(&claim.name_any(), &PatchParams::default(), &patch))
        .await
        .map(drop)
}

async fn protect(cx: &Context, source: &Claim, is_wanted: bool) -> Result<(), ApiError> {
    // The cache does not have the claim's other finalizers.
    let api = cx.cache.claims_in(source.metadata.namespace.as_deref());
    let whole = call(api.get_metadata(&source.name_any())).await?;
    let finalizers = finalizers_with(&whole, CLONING_FINALIZER, is_wanted);
    merge_into_claim(cx, source, json!({"finalizers": finalizers})).await
}

async fn reschedule(cx: &Context, claim: &Claim) -> Result<(), ApiError> {
    merge_into_claim(
        cx,
        claim,
        json!({"annotations": {SELECTED_NODE_ANNOTATION: null}}),
    )
    .await
}

/// Returns `None` if the volume exists already.
async fn create(cx: &Context, manifest: Value) -> Result<Option<Volume>, ApiError> {
    let volume: PersistentVolume =
        serde_json::from_value(manifest).map_err(kube::Error::SerdeError)?;
    let api = Api::all(cx.cache.client());
    let Some(created) = unless_done(call(api.create(&PostParams::default(), &volume)).await, 409)?
    else {
        return Ok(None);
    };
    let created: Volume =
        serde_json::from_value(json!(created)).map_err(kube::Error::SerdeError)?;
    cx.cache.volumes.record(created.clone());
    Ok(Some(created))
}

async fn create_volume(
    cx: &Context,
    attempt: &Attempt,
    outputs: &BTreeMap<String, String>,
    took: Duration,
    is_empty: bool,
) -> Result<(), ApiError> {
    let (volume, mut manifest) = (&attempt.volume, attempt.manifest.clone());
    let mut attributes = volume
        .spec
        .csi
        .as_ref()
        .and_then(|csi| csi.volume_attributes.clone())
        .unwrap_or_default();
    let left_out = add_outputs(&mut attributes, outputs);
    let added = Vec::from_iter(outputs.keys().filter(|key| !left_out.contains(key)));
    manifest["metadata"]["annotations"][flexor_api::OUTPUTS_ANNOTATION] =
        json!(added).to_string().into();
    manifest["spec"]["csi"]["volumeAttributes"] = json!(attributes);
    match create(cx, manifest).await {
        Ok(Some(_)) => {
            let mut message = format!("The volume {} was made on {}", volume.name(), attempt.node);
            if !left_out.is_empty() {
                message += &format!(
                    ". These outputs are reserved or would replace an option, and are left out: {left_out:?}"
                );
            }
            cx.events.normal(
                claim_reference(attempt),
                Problem::new("ProvisioningSucceeded", message),
            );
            metrics::provisioned(volume.driver().unwrap_or_default(), took);
            Ok(())
        }
        Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => {
            let message = format!("The API server refused the PersistentVolume: {error}");
            if is_empty {
                return fail(cx, attempt, message).await;
            }
            cx.events.warning(
                claim_reference(attempt),
                Problem::new(PROVISIONING_FAILED, message),
            );
            Err(error)
        }
        other => other.map(drop),
    }
}

async fn fail(cx: &Context, attempt: &Attempt, message: String) -> Result<(), ApiError> {
    // A delete follows, so the cache must not be the only evidence that there is no PersistentVolume.
    if call(cx.cache.volumes.api.get_metadata_opt(attempt.volume.name()))
        .await?
        .is_some()
    {
        return Ok(());
    }
    let problem = Problem::new(PROVISIONING_FAILED, message);
    let patch = json!({"metadata": {"resourceVersion": attempt.resource_version()}, "data": {FAILURE_KEY: problem.message}});
    cx.cache.attempts.merge(&attempt.name_any(), patch).await?;
    if !problem.message.is_empty() {
        cx.events.warning(claim_reference(attempt), problem);
    }
    Ok(())
}

async fn abandon(cx: &Context, attempt: &Attempt, is_empty: bool) -> Result<(), ApiError> {
    let mut manifest = attempt.manifest.clone();
    // No claim has this UID, so Kubernetes releases the volume at once.
    manifest["spec"]["claimRef"]["uid"] = format!("abandoned-{}", attempt.claim_uid()).into();
    if attempt.failure.is_some() {
        manifest["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    }
    record_first_claim(&attempt.volume, &mut manifest);
    if let Some(created) = create(cx, manifest).await? {
        if is_empty {
            mark_volume(cx, &created, None).await?;
        }
        let message = format!(
            "{} is gone, so the claim starts again. The Released volume {} stands for what that node may have made",
            attempt.node,
            attempt.volume.name()
        );
        cx.events.warning(
            claim_reference(attempt),
            Problem::new(PROVISIONING_FAILED, message),
        );
    }
    Ok(())
}
