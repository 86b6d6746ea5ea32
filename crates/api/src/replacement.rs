//! The record from which the controller replaces a PersistentVolume, since most of that object can never change.
//!
//! It is a ConfigMap in Flexor's namespace. `docs/reference/provisioning.md` has the format, which later releases must be able to read.

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

use crate::{FLEX_CSI_DRIVERS, NOT_FOR_BACKUP_LABEL, SEEN_ANNOTATION};

pub const REPLACEMENT_LABEL: &str = "flexor.dev/replacement";
/// On both PersistentVolumes, has the UID of the record whose work has begun.
pub const REPLACED_BY_ANNOTATION: &str = "flexor.dev/replaced-by";
/// The key of a record that says why its work was given up.
pub const FAILURE_KEY: &str = "failure";

#[derive(Clone, Debug, PartialEq)]
pub struct Replacement {
    /// The object to create. It has the old one's name.
    pub volume: PersistentVolume,
    pub old_uid: String,
    /// The version that `volume` was made from. The work begins only from this one.
    pub old_version: String,
    /// It is part of a move, which lets pods keep the volume meanwhile.
    pub is_for_move: bool,
    pub failure: Option<String>,
}

impl Replacement {
    /// Begins with a copy of `old`, which the caller changes.
    pub fn of(old: &PersistentVolume) -> Self {
        let mut volume = PersistentVolume {
            metadata: ObjectMeta {
                name: old.metadata.name.clone(),
                labels: old.metadata.labels.clone(),
                annotations: old.metadata.annotations.clone(),
                finalizers: old.metadata.finalizers.clone(),
                owner_references: old.metadata.owner_references.clone(),
                ..ObjectMeta::default()
            },
            spec: old.spec.clone(),
            status: None,
        };
        // The first is about the old object, and kubectl apply would try to restore what the second has.
        for key in [
            SEEN_ANNOTATION,
            "kubectl.kubernetes.io/last-applied-configuration",
        ] {
            volume.annotations_mut().remove(key);
        }
        // Kubernetes adds those that the new object needs.
        (volume.finalizers_mut()).retain(|name| !name.starts_with("kubernetes.io/pv-"));
        Self {
            volume,
            old_uid: old.uid().unwrap_or_default(),
            old_version: old.resource_version().unwrap_or_default(),
            is_for_move: false,
            failure: None,
        }
    }

    /// The name is fixed, so a volume can never have two replacements at once.
    pub fn record_name(volume: &str) -> String {
        format!("replacement-{}", &crate::sha256_hex(volume)[..32])
    }

    pub fn to_record(&self) -> ConfigMap {
        let labels = [REPLACEMENT_LABEL, NOT_FOR_BACKUP_LABEL];
        let data = [
            ("persistentVolume", json!(self.volume).to_string()),
            ("oldUid", self.old_uid.clone()),
            ("oldVersion", self.old_version.clone()),
            ("forMove", self.is_for_move.to_string()),
        ];
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(Self::record_name(&self.volume.name_any())),
                labels: Some(labels.map(|key| (key.into(), "true".into())).into()),
                ..ObjectMeta::default()
            },
            data: Some(data.map(|(key, value)| (key.into(), value)).into()),
            ..ConfigMap::default()
        }
    }

    /// Returns `None` for any other ConfigMap, and for one that asks for a volume which is not Flexor's.
    pub fn read(record: &ConfigMap) -> Option<Self> {
        let data = (record.labels().get(REPLACEMENT_LABEL)).and(record.data.as_ref())?;
        let volume: PersistentVolume = serde_json::from_str(data.get("persistentVolume")?).ok()?;
        let driver = &volume.spec.as_ref()?.csi.as_ref()?.driver;
        FLEX_CSI_DRIVERS.contains(&&**driver).then_some(())?;
        Some(Self {
            volume,
            old_uid: data.get("oldUid")?.clone(),
            old_version: data.get("oldVersion")?.clone(),
            is_for_move: data.get("forMove").is_some_and(|own| own == "true"),
            failure: data.get(FAILURE_KEY).cloned(),
        })
    }
}
