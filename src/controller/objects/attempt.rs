//! An attempt is the record that a node may have made storage for a claim. It is a ConfigMap in Flexor's
//! namespace, so it outlives the leader, the claim and the node, and no tenant can change it.
//!
//! It is created before `provision` runs, and deleted only after a PersistentVolume has taken its place or
//! `delete` has succeeded. `docs/reference/provisioning.md` has the format, which later releases must be able to read.

use flexor_api::{Action, FAILURE_KEY, NOT_FOR_BACKUP_LABEL, was_seen_with};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;
use serde_json::Value;

use super::volume::Volume;
use crate::{
    cluster::informer::Watchable,
    controller::{
        cache::{Stored, Term},
        keys::{Job, Key},
    },
};

pub const ATTEMPT_LABEL: &str = "flexor.dev/provisioning";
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
    /// For a clone, the PersistentVolume to copy.
    pub source: Option<String>,
    /// Once this is set, only `delete` may follow.
    pub failure: Option<String>,
}

impl Attempt {
    /// The name is fixed, so a claim can never have two attempts at once.
    pub fn name_for(claim_uid: &str) -> String {
        format!("{NAME_PREFIX}{claim_uid}")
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
        let labels =
            [ATTEMPT_LABEL, NOT_FOR_BACKUP_LABEL].map(|key| (key.to_owned(), "true".to_owned()));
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

    /// The volume that `clone` may be reading.
    pub fn copied(&self) -> Option<&str> {
        self.source.as_deref().filter(|_| self.failure.is_none())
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
            (self.is_marked() && self.failure.is_none()).then_some(Term::Node(&self.node)),
        ];
        terms.into_iter().flatten().for_each(add);
    }

    fn keys(&self) -> Vec<Key> {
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
