//! This file asks the API server itself whether a `detach` or a `delete` is still right, since the plan was made from a cache.

use flexor_api::{FlexTaskSpec, OUT_OF_SERVICE};
use k8s_openapi::api::{core::v1::ConfigMap, storage::v1::VolumeAttachment};

use crate::{
    cluster::{ApiError, call},
    controller::{
        objects::{
            Attempt, Content, Volume,
            claim::{self, Claim},
        },
        uses::is_shared_now,
        writes::Context,
    },
};

/// The object that a task is for, as the plan saw it.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Attachment(&'a VolumeAttachment),
    Claim(&'a Claim),
    Attempt(&'a Attempt),
    Volume(&'a Volume),
    Content(&'a Content),
    Move(&'a ConfigMap),
}

impl<'a> Subject<'a> {
    pub fn uid(self) -> &'a str {
        let metadata = match self {
            Self::Attachment(own) => &own.metadata,
            Self::Claim(own) => &own.metadata,
            Self::Attempt(own) => &own.metadata,
            Self::Volume(own) => &own.metadata,
            Self::Content(own) => &own.metadata,
            Self::Move(own) => &own.metadata,
        };
        metadata.uid.as_deref().unwrap_or_default()
    }
}

pub async fn confirm(
    cx: &Context,
    subject: Subject<'_>,
    task: &FlexTaskSpec,
) -> Result<(), ApiError> {
    if !task.action.is_destructive() {
        return Ok(());
    }
    let (cache, name) = (&cx.cache, &task.volume.name);
    let is_right = match subject {
        Subject::Attachment(attachment) => {
            cache.attachments.confirm(attachment).await?;
            match &task.other_node {
                Some(lost) => call(cache.nodes.api.get_opt(lost))
                    .await?
                    .is_none_or(|node| node.has_taint(OUT_OF_SERVICE)),
                None => true,
            }
        }
        Subject::Volume(volume) => {
            let reference = volume.spec.claim_ref.clone().unwrap_or_default();
            let (claims, claim_name) = (
                cache.claims_in(reference.namespace.as_deref()),
                reference.name.unwrap_or_default(),
            );
            let ((), claim, is_shared) = tokio::try_join!(
                cache.volumes.confirm(volume),
                call(claims.get_opt(&claim_name)),
                is_shared_now(cx, volume)
            )?;
            !is_shared
                && claim.is_none_or(|claim| match claim::volume_name(&claim) {
                    Some(named) => named != name,
                    None => claim.metadata.uid != reference.uid,
                })
        }
        Subject::Attempt(attempt) => {
            cache.attempts.confirm(attempt).await?;
            call(cache.volumes.api.get_metadata_opt(name))
                .await?
                .is_none()
        }
        Subject::Content(content) => cache.contents.confirm(content).await.map(|()| true)?,
        Subject::Move(record) => cache.config_maps.confirm(record).await.map(|()| true)?,
        Subject::Claim(_) => false,
    };
    is_right.then_some(()).ok_or(ApiError::Outdated)
}
