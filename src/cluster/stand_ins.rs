//! This file lists the kinds that Flexor watches. For each kind, it defines the stand-in: the value
//! that replaces an object that cannot be decoded.

use flexor_api::{
    Condition, FlexDriver, FlexNode, FlexNodeStatus, FlexQuery, FlexTask, FlexUse, Problem, Rollout,
};
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Secret},
        storage::v1::{CSIDriver, CSIStorageCapacity, VolumeAttachment},
    },
    jiff::Timestamp,
};
use kube::api::{DynamicObject, PartialObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{list_watch::Watchable, pod::Pod};

// These kinds have no stand-in, because a partly decoded object would look like an edit that
// removed the rest.
impl Watchable for Secret {}
impl Watchable for ConfigMap {}
impl Watchable for DynamicObject {}
impl Watchable for FlexQuery {}
impl Watchable for FlexUse {}
impl Watchable for CSIDriver {}
impl Watchable for CSIStorageCapacity {}
impl Watchable for PartialObjectMeta<Namespace> {}

/// Decodes the object without its status, which other components write.
fn without_status<K: DeserializeOwned>(mut object: Value, error: String) -> Option<K> {
    tracing::warn!(name = %object["metadata"]["name"], error, "an object cannot be decoded, so its status is ignored");
    object.as_object_mut()?.remove("status");
    serde_json::from_value(object).ok()
}

impl Watchable for FlexNode {
    /// The stand-in is not ready, so that an alert fires.
    fn stand_in(object: Value, error: String) -> Option<Self> {
        let cause = Problem::new("InvalidStatus", &error);
        let conditions = vec![Condition::new(
            "Ready",
            false,
            cause,
            None,
            Timestamp::UNIX_EPOCH,
        )];
        let status = Some(FlexNodeStatus {
            conditions,
            ..FlexNodeStatus::default()
        });
        Some(Self {
            status,
            ..without_status(object, error)?
        })
    }
}

impl Watchable for FlexTask {
    fn stand_in(object: Value, error: String) -> Option<Self> {
        without_status(object, error)
    }
}

impl Watchable for VolumeAttachment {
    fn stand_in(object: Value, error: String) -> Option<Self> {
        without_status(object, error)
    }
}

impl Watchable for PersistentVolumeClaim {
    fn stand_in(object: Value, error: String) -> Option<Self> {
        without_status(object, error)
    }
}

impl Watchable for Pod {
    fn stand_in(object: Value, error: String) -> Option<Self> {
        let metadata = serde_json::from_value(object["metadata"].clone()).ok()?;
        Some(Self {
            metadata,
            refusal: Some(format!("the pod cannot be decoded: {error}")),
            ..Self::default()
        })
    }
}

impl Watchable for FlexDriver {
    /// The stand-in keeps each field of the spec that can be decoded, so that the driver's volumes
    /// keep working.
    fn stand_in(object: Value, error: String) -> Option<Self> {
        let mut spec = json!({"driver": object["spec"]["driver"], "source": {}});
        let decode = |spec: &Value| {
            serde_json::from_value::<Self>(json!({"metadata": object["metadata"], "spec": spec}))
        };
        let mut bad_fields = vec![];
        for (field, value) in object["spec"].as_object()? {
            let mut with_field = spec.clone();
            with_field[field] = value.clone();
            match decode(&with_field) {
                Ok(_) => spec = with_field,
                Err(_) => bad_fields.push(field),
            }
        }
        let mut driver = decode(&spec).ok()?;
        driver.spec.decode_error = (!bad_fields.is_empty()).then_some(error);
        if bad_fields == ["rollout"] {
            driver.spec.rollout = Some(Rollout {
                paused: true,
                ..Rollout::default()
            });
            driver.spec.is_only_rollout_invalid = true;
        }
        driver.status = serde_json::from_value(object["status"].clone()).ok();
        Some(driver)
    }
}
