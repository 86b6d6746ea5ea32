//! This file reads PersistentVolumeClaims, and drops the parts of them that the controller does not need.

use std::collections::BTreeSet;

use flexor_api::FLEX_CSI_DRIVER;
pub use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaimSpec, PersistentVolumeClaimStatus},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{ResourceExt, api::ObjectMeta};

use super::volume::bytes;
use crate::controller::{
    cache::{Stored, Term, has_finalizer, pack},
    keys::{Job, Key},
};

/// The scheduler sets this annotation, and chooses again when it is removed.
pub const SELECTED_NODE_ANNOTATION: &str = "volume.kubernetes.io/selected-node";
/// This finalizer keeps a claim while it is being copied.
pub const CLONING_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";
const PROVISIONER_ANNOTATIONS: [&str; 2] = [
    "volume.kubernetes.io/storage-provisioner",
    "volume.beta.kubernetes.io/storage-provisioner",
];
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";
/// An annotation can name a Secret, and no name is longer than this.
const MAX_NAME_LENGTH: usize = 253;
const MAX_OTHER_ANNOTATIONS: usize = 64;

/// The requested size, as its author wrote it.
pub fn request(claim: &Claim) -> Option<&str> {
    let requests = claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?;
    Some(&requests.get("storage")?.0)
}

/// Returns the requested size and the current capacity, in bytes.
pub fn sizes(claim: &Claim) -> Option<(i64, i64)> {
    let capacity = claim.status.as_ref()?.capacity.as_ref()?.get("storage")?;
    Some((bytes(request(claim)?)?, bytes(&capacity.0)?))
}

pub fn volume_name(claim: &Claim) -> Option<&str> {
    let name = claim.spec.as_ref()?.volume_name.as_deref();
    name.filter(|name| !name.is_empty())
}

pub fn class_name(claim: &Claim) -> Option<&str> {
    let name = claim.annotations().get(CLASS_ANNOTATION);
    Some(name.or(claim.spec.as_ref()?.storage_class_name.as_ref())?)
}

pub fn selected_node(claim: &Claim) -> Option<&str> {
    let name = claim.annotations().get(SELECTED_NODE_ANNOTATION);
    name.map(String::as_str).filter(|name| !name.is_empty())
}

pub fn is_unbound(claim: &Claim) -> bool {
    volume_name(claim).is_none() && claim.metadata.deletion_timestamp.is_none()
}

/// Whether Kubernetes asks Flexor to make the claim's volume.
pub fn waits_for_volume(claim: &Claim) -> bool {
    let mut provisioners = PROVISIONER_ANNOTATIONS.iter();
    is_unbound(claim)
        && (provisioners.find_map(|key| claim.annotations().get(*key)))
            .is_some_and(|name| name == FLEX_CSI_DRIVER)
}

/// What a claim's `dataSourceRef`, or its older `dataSource`, names.
pub enum DataSource<'a> {
    Claim(&'a str),
    Snapshot(&'a str),
    Unsupported(&'static str),
    /// A volume populator fills a claim of its own, and then hands that volume over.
    Populator,
}

pub fn data_source(claim: &Claim) -> Option<DataSource<'_>> {
    let spec = claim.spec.as_ref()?;
    let (group, kind, name, namespace) = match (&spec.data_source_ref, &spec.data_source) {
        (Some(own), _) => (&own.api_group, &own.kind, &own.name, own.namespace.as_ref()),
        (None, Some(own)) => (&own.api_group, &own.kind, &own.name, None),
        (None, None) => return None,
    };
    let is_foreign = namespace
        .is_some_and(|own| !own.is_empty() && Some(own) != claim.metadata.namespace.as_ref());
    Some(match (group.as_deref().unwrap_or_default(), &**kind) {
        ("", "PersistentVolumeClaim") | ("snapshot.storage.k8s.io", "VolumeSnapshot")
            if is_foreign =>
        {
            DataSource::Unsupported("a data source in another namespace")
        }
        ("", "PersistentVolumeClaim") => DataSource::Claim(name),
        ("snapshot.storage.k8s.io", "VolumeSnapshot") => DataSource::Snapshot(name),
        _ => DataSource::Populator,
    })
}

/// Why the claim cannot grow, in the controller or on its node.
pub fn resize_error(claim: &Claim) -> Option<&str> {
    let mut conditions = claim.status.as_ref()?.conditions.iter().flatten();
    let error = conditions.find(|condition| condition.type_.ends_with("ResizeError"))?;
    Some(error.message.as_deref().unwrap_or_default())
}

/// An overlong name is replaced and not dropped, since the claim would mean something else without it.
fn limit(name: &mut String) {
    if name.len() > MAX_NAME_LENGTH {
        *name = "(too long)".to_owned();
    }
}

/// The API server limits these fields only by the size of the whole object.
fn trim_spec(spec: &mut PersistentVolumeClaimSpec) {
    if let Some(modes) = &mut spec.access_modes {
        *modes = Vec::from_iter(BTreeSet::from_iter(std::mem::take(modes)));
    }
    let selector = (spec.selector.take()).filter(|own| *own != LabelSelector::default());
    spec.selector = selector.map(|_| LabelSelector::default());
    if let Some(resources) = &mut spec.resources {
        resources.limits = None;
        let requests = resources.requests.get_or_insert_default();
        requests.retain(|key, _| key == "storage");
        requests.values_mut().for_each(|size| limit(&mut size.0));
    }
    let old = (spec.data_source.iter_mut()).flat_map(|own| [&mut own.kind, &mut own.name]);
    let new = (spec.data_source_ref.iter_mut()).flat_map(|own| [&mut own.kind, &mut own.name]);
    old.chain(new).chain(&mut spec.volume_name).for_each(limit);
}

/// A claim keeps its spec only while it waits for its volume or grows. Its author decides its size, so even
/// then it loses whatever may be large.
impl Stored for Claim {
    fn trim(&mut self) -> bool {
        let is_protected = has_finalizer(self, CLONING_FINALIZER);
        self.metadata = ObjectMeta {
            labels: None,
            owner_references: None,
            generate_name: None,
            creation_timestamp: None,
            finalizers: is_protected.then(|| vec![CLONING_FINALIZER.to_owned()]),
            ..std::mem::take(&mut self.metadata)
        };
        self.spec.iter_mut().for_each(trim_spec);
        if waits_for_volume(self) {
            let mut others = 0;
            self.annotations_mut().retain(|key, value| {
                let is_own = [SELECTED_NODE_ANNOTATION, CLASS_ANNOTATION].contains(&&**key)
                    || PROVISIONER_ANNOTATIONS.contains(&&**key);
                others += usize::from(!is_own);
                limit(value);
                is_own || others <= MAX_OTHER_ANNOTATIONS
            });
            return true;
        }
        self.metadata.annotations = None;
        if is_unbound(self) {
            return true;
        }
        if sizes(self).is_none_or(|(requested, given)| requested <= given) {
            let spec = self.spec.take().unwrap_or_default();
            self.spec = Some(PersistentVolumeClaimSpec {
                access_modes: spec.access_modes,
                volume_name: spec.volume_name,
                ..Default::default()
            });
            self.status = (self.status.take()).map(|status| PersistentVolumeClaimStatus {
                phase: status.phase,
                ..Default::default()
            });
        }
        true
    }

    fn key(&self) -> String {
        format!(
            "{}/{}",
            self.namespace().unwrap_or_default(),
            self.name_any()
        )
    }

    /// The namespace is a term of the claims that name a volume and are not bound to it.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        let is_bound =
            (self.status.as_ref()).is_some_and(|own| own.phase.as_deref() == Some("Bound"));
        match volume_name(self) {
            Some(volume) => add(Term::Volume(volume)),
            None => add(Term::ClaimUid(
                self.metadata.uid.as_deref().unwrap_or_default(),
            )),
        }
        if volume_name(self).is_some() && !is_bound {
            add(Term::Namespace(namespace));
        }
        if let Some(DataSource::Claim(name)) = data_source(self).filter(|_| waits_for_volume(self))
        {
            add(Term::Source(&format!("{namespace}/{name}")));
        }
        if resize_error(self).is_some() {
            add(Term::CannotGrow);
        }
    }

    fn keys(&self) -> Vec<Key> {
        let keys = [
            is_unbound(self).then(|| Job::Provision.key(&self.uid().unwrap_or_default())),
            sizes(self).map(|_| Job::Resize.key(&self.key())),
            has_finalizer(self, CLONING_FINALIZER).then(|| Job::Unprotect.key(&self.key())),
        ];
        keys.into_iter().flatten().collect()
    }

    fn pack(&self) -> Option<Vec<u8>> {
        pack(self).filter(|_| !waits_for_volume(self))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_huge_claim_is_kept_small_and_does_not_fall_back_to_another_class() {
        let long = "x".repeat(10_000);
        let source = json!({"kind": long, "name": long});
        let annotations = json!({PROVISIONER_ANNOTATIONS[0]: FLEX_CSI_DRIVER, CLASS_ANNOTATION: long, "note": long});
        let mut claim: Claim = from_value(json!({
            "metadata": {"annotations": annotations, "finalizers": [long, CLONING_FINALIZER]},
            "spec": {
                "storageClassName": "premium",
                "accessModes": vec!["ReadWriteOnce"; 1000],
                "resources": {"requests": {"storage": "1Gi", &long: "1"}, "limits": {&long: "1"}},
                "selector": {"matchLabels": {"a": long}},
                "dataSource": source,
                "dataSourceRef": source,
            },
        }))
        .unwrap();
        claim.trim();
        assert!(json!(claim).to_string().len() < 1000);
        assert_eq!(
            (class_name(&claim), request(&claim)),
            (Some("(too long)"), Some("1Gi"))
        );
        assert_eq!(claim.finalizers(), [CLONING_FINALIZER]);
    }
}
