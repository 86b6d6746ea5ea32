//! This file makes the writes that the attach planner can ask for.

use flexor_api::{Access, DETACH_FINALIZER, PersistentVolumeRef, STOPPED_ANNOTATION};
use k8s_openapi::api::storage::v1::{VolumeAttachment, VolumeAttachmentStatus};
use kube::ResourceExt;
use serde_json::json;

use crate::{
    cluster::ApiError,
    controller::{
        objects::{ACCESS_ANNOTATION, VOLUME_ANNOTATION, Volume},
        planner,
        writes::Context,
    },
};

pub type Planner<'a> = planner::Planner<'a, AttachStep<'a>>;

pub enum AttachStep<'a> {
    Begin(&'a VolumeAttachment, PersistentVolumeRef, Option<Access>),
    /// Sets or removes an annotation of a PersistentVolume.
    Annotate(&'a Volume, &'static str, Option<&'a str>),
    Report(&'a VolumeAttachment, VolumeAttachmentStatus),
    /// Sets or removes the reason why the attachment's node cannot write any more.
    MarkStopped(&'a VolumeAttachment, Option<&'static str>),
    Release(&'a VolumeAttachment),
}

pub async fn apply(cx: &Context, step: AttachStep<'_>) -> Result<(), ApiError> {
    let attachments = &cx.cache.attachments;
    match step {
        AttachStep::Begin(attachment, volume, access) => {
            let annotations = json!({
                VOLUME_ANNOTATION: json!(volume).to_string(),
                ACCESS_ANNOTATION: access.map(Access::name),
            });
            attachments
                .set_finalizer(
                    attachment,
                    DETACH_FINALIZER,
                    true,
                    json!({"annotations": annotations}),
                )
                .await
        }
        AttachStep::Annotate(volume, key, value) => {
            let patch = json!({"metadata": {"annotations": {key: value}}});
            cx.cache.volumes.merge(&volume.name_any(), patch).await
        }
        AttachStep::Report(attachment, status) => {
            attachments
                .replace_status(&attachment.name_any(), &status)
                .await
        }
        AttachStep::MarkStopped(attachment, reason) => {
            let metadata = json!({"resourceVersion": attachment.resource_version(), "annotations": {STOPPED_ANNOTATION: reason}});
            attachments
                .merge(&attachment.name_any(), json!({"metadata": metadata}))
                .await
        }
        AttachStep::Release(attachment) => {
            attachments
                .set_finalizer(attachment, DETACH_FINALIZER, false, json!({}))
                .await
        }
    }
}
