//! This file asks the API server itself whether a `delete` is still right, since the plan was made from a cache.

use flexor_api::{StorageTask, TaskAction};
use kube::{Api, ResourceExt};

use super::attempt::Attempt;
use crate::{
    cluster::{ApiError, call},
    controller::{
        context::{Context, Snapshot},
        objects::claim::{self, Claim},
    },
};

fn claims_in(namespace: Option<String>, context: &Context) -> Api<Claim> {
    Api::namespaced(
        context.claims.api.clone().into_client(),
        &namespace.unwrap_or_default(),
    )
}

/// A restored volume can reach the cache before the news that its old claim has gone.
pub async fn exists(claim: Option<&Claim>, context: &Context) -> Result<(), ApiError> {
    let Some(claim) = claim else { return Ok(()) };
    let live =
        call(claims_in(claim.namespace(), context).get_metadata_opt(&claim.name_any())).await?;
    (live.and_then(|live| live.uid()) == claim.uid())
        .then_some(())
        .ok_or(ApiError::Outdated)
}

pub async fn task(
    task: &StorageTask,
    context: &Context,
    snapshot: &Snapshot,
    attempts: &[Attempt],
) -> Result<(), ApiError> {
    if task.action != TaskAction::Delete {
        return Ok(());
    }
    let name = &task.volume.name;
    let is_needed = match snapshot.volumes.get(name) {
        Some(volume) => {
            let reference = volume.spec.claim_ref.clone().unwrap_or_default();
            let claims = claims_in(reference.namespace, context);
            let claim_name = reference.name.unwrap_or_default();
            let ((), claim) = tokio::try_join!(
                context.volumes.confirm(volume),
                call(claims.get_opt(&claim_name))
            )?;
            claim.is_some_and(|claim| match claim::volume_name(&claim) {
                Some(named) => named == name,
                None => claim.metadata.uid == reference.uid,
            })
        }
        None => {
            let attempt = attempts
                .iter()
                .find(|attempt| attempt.volume.name() == name);
            context
                .config_maps
                .confirm(&attempt.ok_or(ApiError::Outdated)?.record)
                .await?;
            call(context.volumes.api.get_metadata_opt(name))
                .await?
                .is_some()
        }
    };
    (!is_needed).then_some(()).ok_or(ApiError::Outdated)
}
