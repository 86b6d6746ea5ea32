//! An attempt is the record that a node may have made storage for a claim or a snapshot. It is a ConfigMap in Flexor's
//! namespace, so it outlives the leader, the claim and the node, and no tenant can change it.
//!
//! It is created before `provision` runs, and deleted only after a PersistentVolume has taken its place or
//! `delete` has succeeded. `docs/reference/provisioning.md` has the format, which later releases must be able to read.

use flexor_api::{
    Action, FAILURE_KEY, NOT_FOR_BACKUP_LABEL, SEEN_ANNOTATION, SecretName, was_seen_with,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{SNAPSHOT_KIND, volume::Volume};
use crate::{
    cluster::informer::Watchable,
    controller::{
        cache::{Stored, Term},
        keys::{Job, Key},
    },
};

pub const ATTEMPT_LABEL: &str = "flexor.dev/provisioning";
pub const MADE_KEY: &str = "made";
/// A new record has this in place of its mark, which needs the record's UID. A record of 0.2.0 has neither.
const NOT_MARKED: &str = "not-yet";
const NAME_PREFIX: &str = "provisioning-";

#[derive(Clone, Debug, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = ConfigMap)]
#[serde(from = "ConfigMap")]
pub struct Attempt {
    pub metadata: ObjectMeta,
    /// The PersistentVolume to create, without the outputs of `provision`.
    pub manifest: Value,
    /// The same, decoded.
    pub volume: Volume,
    pub node: String,
    /// The name of the volume to copy.
    pub source: Option<String>,
    pub reading: Reading,
    /// The handle of a temporary snapshot that is whole. Its record stays until its storage is deleted.
    pub made: Option<String>,
    /// Once this is set, only `delete` may follow.
    pub failure: Option<String>,
}

/// How an attempt's source is read. A record of 0.2.0 has none of this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reading {
    pub node: Option<String>,
    pub max_pause_seconds: Option<u32>,
    /// The handle of the source, if that is a snapshot.
    pub snapshot: Option<String>,
    /// The snapshotter's Secret for that.
    pub secret: Option<SecretName>,
    /// The new volume gets an archive.
    pub packs: bool,
}

impl Attempt {
    pub fn reader(&self) -> &str {
        self.reading.node.as_ref().unwrap_or(&self.node)
    }

    /// Its `claimRef` then names the VolumeSnapshot.
    pub fn is_for_snapshot(&self) -> bool {
        (self.volume.spec.claim_ref.as_ref())
            .is_some_and(|own| own.kind.as_deref() == Some(SNAPSHOT_KIND))
    }

    /// A snapshot that is kept in another class has a second record, for the temporary one.
    pub fn temporary_name_for(snapshot_uid: &str) -> String {
        format!("{NAME_PREFIX}{snapshot_uid}-temporary")
    }

    pub fn is_temporary(&self) -> bool {
        self.name_any() == Self::temporary_name_for(self.claim_uid())
    }

    /// The name is fixed, so a claim can never have two attempts at once.
    pub fn name_for(claim_uid: &str) -> String {
        format!("{NAME_PREFIX}{claim_uid}")
    }

    pub fn new_record(
        name: String,
        manifest: &Value,
        node: &str,
        source: Option<(&str, &Reading)>,
    ) -> ConfigMap {
        let data = [
            Some(("persistentVolume", manifest.to_string())),
            Some(("node", node.to_owned())),
            source.map(|(name, _)| ("source", name.to_owned())),
            source.map(|(_, reading)| ("reading", serde_json::json!(reading).to_string())),
        ];
        let labels =
            [ATTEMPT_LABEL, NOT_FOR_BACKUP_LABEL].map(|key| (key.to_owned(), "true".to_owned()));
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name),
                labels: Some(labels.into()),
                annotations: Some([(SEEN_ANNOTATION.to_owned(), NOT_MARKED.to_owned())].into()),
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
    pub fn is_readable(&self) -> bool {
        !self.node.is_empty() && !self.volume.name().is_empty()
    }

    pub fn namespace_of_claim(&self) -> Option<&str> {
        self.volume.spec.claim_ref.as_ref()?.namespace.as_deref()
    }

    /// Whether the controller has marked this very record as its own. A copy from a backup is not marked.
    pub fn is_marked(&self) -> bool {
        was_seen_with(&self.metadata, self.claim_uid())
    }

    /// No command runs before the mark, so such a record stands for no storage.
    pub fn was_never_marked(&self) -> bool {
        (self.annotations().get(SEEN_ANNOTATION)).is_some_and(|own| own == NOT_MARKED)
    }

    /// The volume that a node may be reading.
    pub fn copied(&self) -> Option<&str> {
        self.source
            .as_deref()
            .filter(|_| self.failure.is_none() && self.made.is_none())
    }

    pub fn action(&self) -> Action {
        Action::making(self.source.is_some())
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn claim_uid(&self) -> &str {
        self.volume.claim_uid().unwrap_or_default()
    }
}

impl From<ConfigMap> for Attempt {
    fn from(record: ConfigMap) -> Self {
        let mut data = record.data.unwrap_or_default();
        let text = data.remove("persistentVolume").unwrap_or_default();
        Self {
            metadata: record.metadata,
            manifest: serde_json::from_str(&text).unwrap_or_default(),
            volume: serde_json::from_str(&text).unwrap_or_default(),
            node: data.remove("node").unwrap_or_default(),
            source: data.remove("source"),
            reading: serde_json::from_str(&data.remove("reading").unwrap_or_default())
                .unwrap_or_default(),
            made: data.remove(MADE_KEY),
            failure: data.remove(FAILURE_KEY),
        }
    }
}

impl Watchable for Attempt {}

impl Stored for Attempt {
    fn trim(&mut self) -> bool {
        true
    }

    /// The node is a term of the attempts that hold a slot there.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let driver = self.volume.driver().unwrap_or_default();
        let terms = [
            Some(Term::Volume(self.volume.name())),
            Some(Term::Driver(driver)),
            Some(Term::DriverOn(driver, &self.node)),
            self.namespace_of_claim().map(Term::Namespace),
            self.copied().map(Term::Source),
            (self.is_marked() && self.failure.is_none() && self.made.is_none())
                .then_some(Term::Node(&self.node)),
        ];
        terms.into_iter().flatten().for_each(add);
    }

    fn keys(&self) -> Vec<Key> {
        if self.is_for_snapshot() {
            return vec![Job::Snapshot.key(self.claim_uid())];
        }
        Vec::from_iter(
            (self.name_any().strip_prefix(NAME_PREFIX)).map(|uid| Job::Provision.key(uid)),
        )
    }

    fn lane(&self) -> &str {
        self.namespace_of_claim().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change the fixture: existing clusters have records in this format.
    #[test]
    fn a_released_record_is_read_whole() {
        let record = include_str!("../../../tests/fixtures/provisioning-attempt.json");
        let attempt: Attempt = serde_json::from_str(record).unwrap();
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
