//! An attempt is the record that a node may have made storage for a claim. It is a ConfigMap in Flexor's
//! namespace, so it outlives the leader, the claim and the node, and no tenant can change it.
//!
//! It is created before `provision` runs, and deleted only after a PersistentVolume has taken its place or
//! `delete` has succeeded. `docs/reference/provisioning.md` has the format, which later releases must be able to read.

use std::sync::Arc;

use flexor_api::{TaskAction, was_seen_with};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::Value;

use crate::controller::{context::Snapshot, objects::Volume};

const LABEL: &str = "flexor.dev/provisioning";
pub const FAILURE_KEY: &str = "failure";

pub struct Attempt {
    pub record: Arc<ConfigMap>,
    /// The PersistentVolume to create, without the outputs of `provision`.
    pub manifest: Value,
    /// The same, decoded.
    pub volume: Volume,
    pub node: String,
    /// For a clone, the PersistentVolume to copy.
    pub source: Option<String>,
    /// Once this is set, only `delete` may follow.
    pub failure: Option<String>,
}

impl Attempt {
    /// The name is fixed, so a claim can never have two attempts at once.
    pub fn name_for(claim_uid: &str) -> String {
        format!("provisioning-{claim_uid}")
    }

    pub fn new_record(
        claim_uid: &str,
        manifest: &Value,
        node: &str,
        source: Option<&str>,
    ) -> ConfigMap {
        let data = [
            Some(("persistentVolume", manifest.to_string())),
            Some(("node", node.to_owned())),
            source.map(|name| ("source", name.to_owned())),
        ];
        // A record that came back from a backup would be of no use.
        let labels =
            [LABEL, "velero.io/exclude-from-backup"].map(|key| (key.to_owned(), "true".to_owned()));
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(Self::name_for(claim_uid)),
                labels: Some(labels.into()),
                ..ObjectMeta::default()
            },
            data: Some(
                data.into_iter()
                    .flatten()
                    .map(|(key, value)| (key.to_owned(), value))
                    .collect(),
            ),
            ..ConfigMap::default()
        }
    }

    /// A record that cannot be read is left alone, and still keeps its claim from a second attempt.
    pub fn all(snapshot: &Snapshot) -> Vec<Self> {
        snapshot
            .config_maps
            .values()
            .filter_map(Self::read)
            .collect()
    }

    fn read(record: &Arc<ConfigMap>) -> Option<Self> {
        let data = (record.data.as_ref()).filter(|_| record.labels().contains_key(LABEL))?;
        let text = data.get("persistentVolume")?;
        Some(Self {
            record: record.clone(),
            manifest: serde_json::from_str(text).ok()?,
            volume: serde_json::from_str(text).ok()?,
            node: data.get("node")?.clone(),
            source: data.get("source").cloned(),
            failure: data.get(FAILURE_KEY).cloned(),
        })
    }

    /// Whether the controller has marked this very record as its own. A copy from a backup is not marked.
    pub fn is_marked(&self) -> bool {
        was_seen_with(&self.record.metadata, self.claim_uid())
    }

    /// The volume that `clone` may be reading.
    pub fn copied(&self) -> Option<&str> {
        self.source.as_deref().filter(|_| self.failure.is_none())
    }

    pub fn action(&self) -> TaskAction {
        TaskAction::making(self.source.is_some())
    }

    pub fn uid(&self) -> &str {
        self.record.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn claim_uid(&self) -> &str {
        self.volume.claim_uid().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change the fixture: existing clusters have records in this format.
    #[test]
    fn a_released_record_is_read_whole() {
        let record = include_str!("../../../tests/fixtures/provisioning-attempt.json");
        let attempt =
            Attempt::read(&serde_json::from_str::<ConfigMap>(record).unwrap().into()).unwrap();
        let volume = &attempt.volume;
        assert_eq!(
            (volume.name(), attempt.claim_uid(), &*attempt.node),
            ("pvc-1", "1", "node1")
        );
        assert_eq!(
            (volume.driver(), volume.home_node()),
            (Some("example/scratch"), Some("node1"))
        );
        assert_eq!(volume.provisioner_secret().unwrap().name, "login");
        assert_eq!(
            (attempt.source.unwrap(), attempt.failure.unwrap()),
            ("pvc-0".into(), "no room".into())
        );
    }
}
