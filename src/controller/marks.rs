//! This file records that the controller has seen an object together with its claim. Only such an object leads to a `delete`.

use flexor_api::{PROVISIONED_FOR_ANNOTATION, SEEN_ANNOTATION, seen_mark};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::{Value, json};

use super::{
    objects::{Attempt, Volume, claim::Claim},
    writes::Context,
};
use crate::cluster::{ApiError, call};

/// A restored object can reach the cache before the news that its old claim has gone.
async fn confirm(cx: &Context, claim: Option<&Claim>) -> Result<(), ApiError> {
    let Some(claim) = claim else { return Ok(()) };
    let api = cx.cache.claims_in(claim.metadata.namespace.as_deref());
    let live = call(api.get_metadata_opt(&claim.name_any())).await?;
    (live.and_then(|live| live.uid()) == claim.uid())
        .then_some(())
        .ok_or(ApiError::Outdated)
}

fn mark(object: &ObjectMeta, claim_uid: &str) -> Value {
    json!({"metadata": {"annotations": {SEEN_ANNOTATION: seen_mark(object, claim_uid)}}})
}

/// A claim that is given is first confirmed to exist.
pub async fn mark_attempt(
    cx: &Context,
    attempt: &Attempt,
    claim: Option<&Claim>,
) -> Result<(), ApiError> {
    confirm(cx, claim).await?;
    let patch = mark(&attempt.metadata, attempt.claim_uid());
    cx.cache.attempts.merge(&attempt.name_any(), patch).await
}

/// This also records the first claim of a volume of 0.2.0, while that is still known.
pub async fn mark_volume(
    cx: &Context,
    volume: &Volume,
    claim: Option<&Claim>,
) -> Result<(), ApiError> {
    confirm(cx, claim).await?;
    let mut patch = mark(&volume.metadata, volume.claim_uid().unwrap_or_default());
    record_first_claim(volume, &mut patch);
    cx.cache.volumes.merge(volume.name(), patch).await
}

pub fn record_first_claim(volume: &Volume, object: &mut Value) {
    if let Some((namespace, name)) = volume.first_claim() {
        object["metadata"]["annotations"][PROVISIONED_FOR_ANNOTATION] =
            format!("{namespace}/{name}").into();
    }
}
