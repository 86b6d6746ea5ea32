//! This file reads PersistentVolumeClaims, and drops the parts of them that the controller does not need.

use flexor_api::FLEX_CSI_DRIVER;
pub use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaimSpec, apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{ResourceExt, api::ObjectMeta};

use super::volume::bytes;
use crate::controller::store::Stored;

/// The scheduler sets this annotation, and chooses again when it is removed.
pub const SELECTED_NODE_ANNOTATION: &str = "volume.kubernetes.io/selected-node";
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

/// Whether Kubernetes asks Flexor to make the claim's volume.
pub fn waits_for_volume(claim: &Claim) -> bool {
    let mut provisioners = PROVISIONER_ANNOTATIONS.iter();
    volume_name(claim).is_none()
        && claim.metadata.deletion_timestamp.is_none()
        && (provisioners.find_map(|key| claim.annotations().get(*key)))
            .is_some_and(|name| name == FLEX_CSI_DRIVER)
}

/// A claim keeps its spec only while it waits for its volume or grows. Its author decides its size, so even
/// then it loses whatever may be large.
impl Stored for Claim {
    fn trim(&mut self) -> bool {
        self.metadata.labels = None;
        if waits_for_volume(self) {
            let mut others = 0;
            self.annotations_mut().retain(|key, value| {
                let is_own = [SELECTED_NODE_ANNOTATION, CLASS_ANNOTATION].contains(&&**key)
                    || PROVISIONER_ANNOTATIONS.contains(&&**key);
                others += usize::from(!is_own);
                value.len() <= MAX_NAME_LENGTH && (is_own || others <= MAX_OTHER_ANNOTATIONS)
            });
            if let Some(spec) = &mut self.spec {
                let selector = spec
                    .selector
                    .take()
                    .filter(|own| *own != LabelSelector::default());
                spec.selector = selector.map(|_| LabelSelector::default());
            }
            return true;
        }
        self.metadata.annotations = None;
        if sizes(self).is_none_or(|(requested, given)| requested <= given) {
            let spec = self.spec.take().unwrap_or_default();
            let metadata = std::mem::take(&mut self.metadata);
            *self = Self {
                metadata: ObjectMeta {
                    owner_references: None,
                    generate_name: None,
                    ..metadata
                },
                spec: Some(PersistentVolumeClaimSpec {
                    access_modes: spec.access_modes,
                    volume_name: spec.volume_name,
                    ..Default::default()
                }),
                status: None,
            };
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
}
