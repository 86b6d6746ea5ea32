//! This file defines the parts of a PersistentVolume that the controller reads.

use flexor_api::{
    Amount, EVICTING, EXPIRED_ANNOTATION, FLEX_CSI_DRIVER, FLEX_CSI_DRIVERS, HOME_NODE_ANNOTATION,
    KEEP_DELETED, LAST_NODE_ANNOTATION, MOUNT_CSI_DRIVER, MOVE_STATE, MOVE_TO,
    PROVISIONED_BY_ANNOTATION, PROVISIONED_FOR_ANNOTATION, SEEN_ANNOTATION, SecretName,
    WRITER_NODE_ANNOTATION,
};
use k8s_openapi::{
    api::core::v1::{self, CSIPersistentVolumeSource, NodeSelectorRequirement},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::informer::Watchable,
    controller::{
        cache::{Stored, Term, pack},
        keys::{Job, Key},
    },
    protocol::options::parse_attributes,
};

pub const SECRET_NAMESPACE_ANNOTATION: &str =
    "volume.kubernetes.io/provisioner-deletion-secret-namespace";
pub const SECRET_NAME_ANNOTATION: &str = "volume.kubernetes.io/provisioner-deletion-secret-name";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, kube::Resource)]
#[resource(inherit = v1::PersistentVolume)]
#[serde(default)]
pub struct Volume {
    pub metadata: ObjectMeta,
    pub spec: VolumeSpec,
    pub status: VolumeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub csi: Option<Box<CSIPersistentVolumeSource>>,
    pub claim_ref: Option<Box<v1::ObjectReference>>,
    pub access_modes: Box<[String]>,
    pub capacity: Capacity,
    pub mount_options: Vec<String>,
    pub volume_mode: String,
    pub storage_class_name: String,
    pub persistent_volume_reclaim_policy: String,
    pub node_affinity: Option<NodeAffinity>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub storage: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    pub phase: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_phase_transition_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    required: Option<Terms>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Terms {
    node_selector_terms: Box<[NodeTerm]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeTerm {
    match_expressions: Box<[NodeSelectorRequirement]>,
    match_fields: Box<[NodeSelectorRequirement]>,
}

pub fn bytes(quantity: &str) -> Option<i64> {
    quantity.parse().ok().map(Amount::units)
}

impl Volume {
    /// Returns the volume's claim as `namespace/name`.
    pub fn claim(&self) -> Option<String> {
        let claim = self.spec.claim_ref.as_ref()?;
        Some(format!(
            "{}/{}",
            claim.namespace.as_ref()?,
            claim.name.as_ref()?
        ))
    }

    pub fn claim_uid(&self) -> Option<&str> {
        self.spec.claim_ref.as_ref()?.uid.as_deref()
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn handle(&self) -> &str {
        self.spec.csi.as_ref().map_or("", |csi| &csi.volume_handle)
    }

    /// The driver's name, which may be invalid.
    pub fn driver(&self) -> Option<&str> {
        let attributes = self.spec.csi.as_ref()?.volume_attributes.as_ref()?;
        Some(attributes.get(flexor_api::DRIVER_ATTRIBUTE)?.trim())
    }

    pub fn bytes(&self) -> Option<i64> {
        bytes(self.spec.capacity.storage.as_ref()?)
    }

    /// Whether Flexor made the storage. A copy of the YAML under another name keeps the annotation, so the
    /// name has to match the handle too.
    pub fn is_provisioned(&self) -> bool {
        let provisioner = self.annotations().get(PROVISIONED_BY_ANNOTATION);
        provisioner.is_some_and(|name| name == FLEX_CSI_DRIVER) && self.handle() == self.name()
    }

    /// The namespace and the name of the claim that `provision` was told of. A volume of 0.2.0 has no annotation for
    /// that, but its name has the UID of its first claim.
    pub fn first_claim(&self) -> Option<(&str, &str)> {
        if let Some(recorded) = self.annotations().get(PROVISIONED_FOR_ANNOTATION) {
            let parts = recorded.trim().split_once('/');
            return parts.filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
        }
        let claim = self.spec.claim_ref.as_ref()?;
        let uid = claim.uid.as_deref().filter(|uid| !uid.is_empty())?;
        self.name().strip_prefix("pvc-")?.strip_prefix(uid)?;
        claim.namespace.as_deref().zip(claim.name.as_deref())
    }

    pub fn is_block(&self) -> bool {
        self.spec.volume_mode == "Block"
    }

    pub fn has_delete_policy(&self) -> bool {
        self.spec.persistent_volume_reclaim_policy == "Delete"
    }

    pub fn home_node(&self) -> Option<&str> {
        self.annotations()
            .get(HOME_NODE_ANNOTATION)
            .map(String::as_str)
    }

    pub fn has_no_attach_step(&self) -> bool {
        (self.spec.csi.as_ref()).is_some_and(|csi| csi.driver == MOUNT_CSI_DRIVER)
    }

    fn affinity(&self) -> Option<&[NodeTerm]> {
        let required = self.spec.node_affinity.as_ref()?.required.as_ref()?;
        Some(&required.node_selector_terms)
    }

    /// The value of the hostname label that the volume's affinity asks for, if it allows only one.
    pub fn hostname(&self) -> Option<&str> {
        flexor_api::only_hostname(self.affinity()?.iter().map(|term| &*term.match_expressions))
    }

    /// The first term of the volume's affinity, for people.
    pub fn wanted_labels(&self) -> Option<String> {
        let term = self.affinity()?.first()?;
        let parts = (term.match_expressions.iter().chain(&term.match_fields)).map(|own| {
            let values = own.values.as_deref().unwrap_or_default().join(", ");
            format!("{} {} {values}", own.key, own.operator)
        });
        Some(Vec::from_iter(parts).join("; "))
    }

    /// A text that is equal for volumes which the same nodes can reach.
    pub fn place(&self) -> String {
        format!("{:?} {:?}", self.home_node(), self.spec.node_affinity)
    }

    pub fn provisioner_secret(&self) -> Option<SecretName> {
        Some(SecretName {
            namespace: self.annotations().get(SECRET_NAMESPACE_ANNOTATION)?.clone(),
            name: self.annotations().get(SECRET_NAME_ANNOTATION)?.clone(),
        })
    }

    /// The Secret for the copier's mount. A node may read a publish Secret only for a pod, so if there is no other, the agent's
    /// error asks for a grant of that one.
    pub fn mount_secret(&self) -> Option<SecretName> {
        (self.provisioner_secret()).or_else(|| SecretName::of_mount(self.spec.csi.as_ref()?))
    }

    pub fn assumes_blank(&self) -> bool {
        let attributes = (self.spec.csi.as_ref()).and_then(|own| own.volume_attributes.clone());
        (attributes.and_then(|own| parse_attributes(own).ok())).is_some_and(|own| own.assume_blank)
    }

    /// Whether the volume's node affinity allows the node that has this metadata.
    pub fn is_usable_on(&self, node: &ObjectMeta) -> bool {
        let matches = |term: &NodeTerm| {
            flexor_api::node_matches(&term.match_expressions, &term.match_fields, node)
        };
        (self.affinity()).is_none_or(|terms| terms.iter().any(matches))
    }
}

// The type takes only text and times from fields that the API server validates, so decoding it cannot fail.
impl Watchable for Volume {}

impl Stored for Volume {
    fn trim(&mut self) -> bool {
        let kept = [
            LAST_NODE_ANNOTATION,
            WRITER_NODE_ANNOTATION,
            PROVISIONED_BY_ANNOTATION,
            PROVISIONED_FOR_ANNOTATION,
            SEEN_ANNOTATION,
            HOME_NODE_ANNOTATION,
            KEEP_DELETED,
            flexor_api::MAX_PAUSE,
            flexor_api::OUTPUTS_ANNOTATION,
            MOVE_TO,
            MOVE_STATE,
            EVICTING,
            flexor_api::REPLACED_BY_ANNOTATION,
            EXPIRED_ANNOTATION,
            SECRET_NAMESPACE_ANNOTATION,
            SECRET_NAME_ANNOTATION,
        ];
        (self.metadata.labels, self.metadata.creation_timestamp) = (None, None);
        (self.status.last_phase_transition_time).take_if(|_| self.status.phase != "Released");
        self.annotations_mut()
            .retain(|key, _| kept.contains(&key.as_str()));
        (self.spec.csi.as_ref()).is_some_and(|csi| FLEX_CSI_DRIVERS.contains(&&*csi.driver))
    }

    /// The driver is a term of the volumes that it will have to delete, and the node is one of a node-local volume.
    /// The namespace is one of a deleted claim's volume that is kept for a time.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let driver = (self.driver()).filter(|_| self.has_delete_policy() && self.is_provisioned());
        let terms = [
            Some(Term::Handle(self.handle())),
            self.claim_uid().map(Term::ClaimUid),
            (self.home_node().map(Term::Node)).or(self.hostname().map(Term::Hostname)),
            driver.map(Term::Driver),
            (self.spec.claim_ref.as_ref())
                .filter(|_| {
                    driver.is_some()
                        && self.status.phase == "Released"
                        && self.annotations().contains_key(KEEP_DELETED)
                })
                .and_then(|claim| claim.namespace.as_deref().map(Term::Namespace)),
            (driver.zip(self.home_node())).map(|(driver, node)| Term::DriverOn(driver, node)),
        ];
        terms.into_iter().flatten().for_each(add);
    }

    fn keys(&self) -> Vec<Key> {
        let is_moving = [MOVE_TO, MOVE_STATE]
            .iter()
            .any(|key| self.annotations().contains_key(*key));
        let keys = [Job::Attach.key(self.handle()), Job::Delete.key(self.name())];
        keys.into_iter()
            .chain(is_moving.then(|| Job::Move.key(self.name())))
            .collect()
    }

    fn lane(&self) -> &str {
        &self.status.phase
    }

    fn pack(&self) -> Option<Vec<u8>> {
        pack(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn node_affinity_matches_as_in_the_scheduler() {
        let node =
            from_value(json!({"name": "one", "labels": {"zone": "a", "rack": "5"}})).unwrap();
        let term = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        let named = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        for (terms, expected) in [
            (json!([term("zone", "In", &["a"])]), true),
            (json!([term("zone", "In", &["b"])]), false),
            (json!([term("zone", "In", &["b"]), named("one")]), true),
            (json!([named("two")]), false),
            (json!([term("row", "NotIn", &["a"])]), true),
            (json!([term("row", "Exists", &[])]), false),
            (json!([term("zone", "DoesNotExist", &[])]), false),
            (json!([term("rack", "Gt", &["4"])]), true),
            (json!([term("rack", "Lt", &["5"])]), false),
            (json!([{}]), false),
        ] {
            let affinity = json!({"required": {"nodeSelectorTerms": terms}});
            let volume: Volume = from_value(json!({"spec": {"nodeAffinity": affinity}})).unwrap();
            assert_eq!(volume.is_usable_on(&node), expected, "{terms}");
        }
        assert!(Volume::default().is_usable_on(&node));
    }
}
