//! This file makes the writes that the planner of deletions can ask for.

use flexor_api::{
    EXPIRED_ANNOTATION, PROVISIONED_FOR_ANNOTATION, Problem, SEEN_ANNOTATION, VOLUME_FINALIZER,
};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry, jiff::SignedDuration};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde_json::json;

use crate::{
    cluster::{ApiError, call},
    controller::{
        marks::mark_volume,
        objects::{Volume, claim::Claim},
        planner,
        writes::{Context, only, unless_done},
    },
};

pub type Planner<'a> = planner::Planner<'a, Step<'a>>;

pub enum Step<'a> {
    Mark(&'a Volume, Option<&'a Claim>),
    /// Marks a released volume if 0.2.0 has created this very object. Any other gets the warning, and its storage stays.
    MarkOrKeep(&'a Volume, Problem),
    /// Ends the time in which the claim can be brought back.
    Expire(&'a Volume),
    SetFinalizer(&'a Volume, bool),
    DeleteVolume(&'a Volume),
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    let volumes = &cx.cache.volumes;
    match step {
        Step::Mark(volume, claim) => mark_volume(cx, volume, claim).await,
        Step::MarkOrKeep(volume, warning) => {
            if may_be_of_0_2_0(volume)
                && let live = call(volumes.api.get_metadata(volume.name()))
                    .await?
                    .metadata
                && live.uid == volume.metadata.uid
                && was_created_by_0_2_0(&live)
            {
                return mark_volume(cx, volume, None).await;
            }
            cx.events.warning(volume.object_ref(&()), warning);
            match volume.metadata.deletion_timestamp {
                Some(_) => {
                    volumes
                        .set_finalizer(volume, VOLUME_FINALIZER, false, json!({}))
                        .await
                }
                None => Ok(()),
            }
        }
        Step::Expire(volume) => {
            let metadata = json!({"resourceVersion": volume.resource_version(), "annotations": {EXPIRED_ANNOTATION: volume.claim_uid()}});
            volumes
                .merge(volume.name(), json!({"metadata": metadata}))
                .await
        }
        Step::SetFinalizer(volume, is_wanted) => {
            volumes
                .set_finalizer(volume, VOLUME_FINALIZER, is_wanted, json!({}))
                .await
        }
        Step::DeleteVolume(volume) => unless_done(
            call(volumes.api.delete(volume.name(), &only(volume))).await,
            404,
        )
        .map(drop),
    }
}

/// Whether the volume has none of the later annotations, and still names the claim that it was made for.
fn may_be_of_0_2_0(volume: &Volume) -> bool {
    let has = |key| volume.annotations().contains_key(key);
    !has(PROVISIONED_FOR_ANNOTATION) && !has(SEEN_ANNOTATION) && volume.first_claim().is_some()
}

/// 0.2.0 wrote no mark, but the API server records who created an object, and with which fields. That controller gave
/// no name. A saved copy also has the finalizer that the API server added, and a record that was copied with it is
/// older than the new object.
fn was_created_by_0_2_0(object: &ObjectMeta) -> bool {
    let is_creation = |entry: &ManagedFieldsEntry| {
        let (fields, times) = (
            json!(entry.fields_v1),
            entry.time.as_ref().zip(object.creation_timestamp.as_ref()),
        );
        let has_finalizer =
            |name: &str| fields["f:metadata"]["f:finalizers"][format!("v:{name:?}")].is_object();
        entry.manager.as_deref() == Some("unknown")
            && fields["f:spec"]["f:csi"].is_object()
            && has_finalizer(VOLUME_FINALIZER)
            && !has_finalizer("kubernetes.io/pv-protection")
            && times.is_some_and(|(written, created)| {
                created.0.duration_since(written.0) <= SignedDuration::from_secs(2)
            })
    };
    object.managed_fields.iter().flatten().any(is_creation)
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_restored_copy_is_not_taken_for_the_original() {
        let own = format!("v:{VOLUME_FINALIZER:?}");
        for (manager, time, finalizers, expected) in [
            ("unknown", "10:00:00", json!({&own: {}}), true),
            ("unknown", "09:59:00", json!({&own: {}}), false),
            ("kubectl-create", "10:00:00", json!({&own: {}}), false),
            (
                "unknown",
                "10:00:00",
                json!({&own: {}, r#"v:"kubernetes.io/pv-protection""#: {}}),
                false,
            ),
            ("unknown", "10:00:00", json!({}), false),
        ] {
            let fields =
                json!({"f:metadata": {"f:finalizers": finalizers}, "f:spec": {"f:csi": {}}});
            let entry = json!({"manager": manager, "time": format!("2026-01-01T{time}Z"), "fieldsV1": fields});
            let object =
                json!({"creationTimestamp": "2026-01-01T10:00:01Z", "managedFields": [entry]});
            assert_eq!(
                was_created_by_0_2_0(&from_value(object).unwrap()),
                expected,
                "{entry}"
            );
        }
    }
}
