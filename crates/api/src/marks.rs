//! The annotations and finalizers that Flexor keeps on PersistentVolumes and VolumeAttachments.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, PersistentVolumeSpec};
use kube::api::ObjectMeta;

pub const PROVISIONED_BY_ANNOTATION: &str = "pv.kubernetes.io/provisioned-by";
/// Names the claim that `provision` was told of, as `namespace/name`.
pub const PROVISIONED_FOR_ANNOTATION: &str = "flexor.dev/provisioned-for";
/// Lists, as JSON, the options that describe the storage on the volume's present node, and that no other node is to be told.
pub const OUTPUTS_ANNOTATION: &str = "flexor.dev/outputs";
/// Names the node that has the storage of a node-local volume.
pub const HOME_NODE_ANNOTATION: &str = "flexor.dev/home-node";
/// Names the node that the volume was last attached to.
pub const LAST_NODE_ANNOTATION: &str = "flexor.dev/last-node";
/// Names the node that may write to a volume whose driver does not attach.
pub const WRITER_NODE_ANNOTATION: &str = "flexor.dev/writer-node";
/// Says that the controller has seen this very object together with its claim. See [`seen_mark`].
pub const SEEN_ANNOTATION: &str = "flexor.dev/seen-with-claim";
/// On a VolumeAttachment, says why its node cannot write to the volume any more. It counts once the Node is deleted.
pub const STOPPED_ANNOTATION: &str = "flexor.dev/node-stopped";
/// A VolumeAttachment has this from before the driver's `attach` until its `detach` has succeeded.
pub const DETACH_FINALIZER: &str = "flexor.dev/detach";
/// This finalizer keeps a PersistentVolume that is deleted before its storage.
pub const VOLUME_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
/// Marks a record that would be of no use if it came back from a backup.
pub const NOT_FOR_BACKUP_LABEL: &str = "velero.io/exclude-from-backup";
pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The value of [`SEEN_ANNOTATION`]. An object that is restored from its YAML gets a new UID, so its old value no
/// longer fits.
pub fn seen_mark(object: &ObjectMeta, claim_uid: &str) -> String {
    format!("{}/{claim_uid}", object.uid.as_deref().unwrap_or_default())
}

pub fn was_seen_with(object: &ObjectMeta, claim_uid: &str) -> bool {
    let mark = (object.annotations.as_ref()).and_then(|all| all.get(SEEN_ANNOTATION));
    mark == Some(&seen_mark(object, claim_uid))
}

/// Returns the hostname to which the terms of a node affinity keep a volume, if there is exactly one.
pub fn only_hostname<'a>(
    mut terms: impl Iterator<Item = &'a [NodeSelectorRequirement]>,
) -> Option<&'a str> {
    let only = terms.next().filter(|_| terms.next().is_none())?;
    let on_hostname =
        |own: &&NodeSelectorRequirement| own.key == HOSTNAME_LABEL && own.operator == "In";
    match only.iter().find(on_hostname)?.values.as_deref()? {
        [hostname] => Some(hostname),
        _ => None,
    }
}

/// Like [`only_hostname`], for a whole PersistentVolume.
pub fn hostname_of(volume: &PersistentVolumeSpec) -> Option<&str> {
    let terms = &(volume.node_affinity.as_ref()?.required.as_ref()?).node_selector_terms;
    only_hostname((terms.iter()).map(|term| term.match_expressions.as_deref().unwrap_or_default()))
}
