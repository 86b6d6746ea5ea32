//! This file reads from the VolumeAttachments which nodes have each volume. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{
    Access, AttachmentMetadata, DETACH_FINALIZER, PersistentVolumeRef, STOPPED_ANNOTATION,
};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use super::{access::Policy, routes::Routes};
use crate::controller::{context::Snapshot, objects::Volume};

/// Records the volume as it was given to the driver, so that the volume can be detached even after
/// the PersistentVolume is deleted.
pub const VOLUME_ANNOTATION: &str = "flexor.dev/volume";
/// Records the access that the node was given. The first release did not write this annotation.
pub const ACCESS_ANNOTATION: &str = "flexor.dev/access";

/// Returns the volume that is recorded on the attachment, if the driver may have attached it.
pub fn recorded_volume(attachment: &VolumeAttachment) -> Option<PersistentVolumeRef> {
    let text = attachment.annotations().get(VOLUME_ANNOTATION).filter(|_| {
        attachment
            .finalizers()
            .iter()
            .any(|own| own == DETACH_FINALIZER)
    });
    serde_json::from_str(text?).ok()
}

pub fn volume_of<'a>(attachment: &VolumeAttachment, snapshot: &'a Snapshot) -> Option<&'a Volume> {
    snapshot
        .volumes
        .get(attachment.spec.source.persistent_volume_name.as_ref()?)
        .map(|volume| &**volume)
}

pub fn is_attached(attachment: &VolumeAttachment) -> bool {
    attachment
        .status
        .as_ref()
        .is_some_and(|status| status.attached)
}

/// Returns the metadata that the node was given when the attach succeeded, or `None` if the volume
/// has been detached since.
pub fn metadata_of(attachment: &VolumeAttachment) -> Option<AttachmentMetadata> {
    let metadata =
        AttachmentMetadata::from_map(attachment.status.as_ref()?.attachment_metadata.as_ref()?);
    (metadata.access != Some(Access::Detached)).then_some(metadata)
}

/// A node that has a volume, or may have it.
pub struct Holder<'a> {
    pub node: &'a str,
    pub is_read_only: bool,
    pub shares: bool,
    pub has_finalizer: bool,
    /// A pod on the node has been allowed to write.
    pub may_write: bool,
    /// The attachment has [`STOPPED_ANNOTATION`].
    pub has_stopped: bool,
}

/// The holders of each volume, by volume handle.
pub type Holders<'a> = BTreeMap<String, Vec<Holder<'a>>>;

pub fn holders<'a>(snapshot: &'a Snapshot, routes: &mut Routes) -> Holders<'a> {
    let mut holders = Holders::new();
    for attachment in snapshot.attachments.values() {
        let (volume, recorded_volume, metadata) = (
            volume_of(attachment, snapshot),
            recorded_volume(attachment),
            metadata_of(attachment),
        );
        let (handle, is_read_only) = match (
            &recorded_volume,
            volume.and_then(|volume| volume.spec.csi.as_ref()),
            &metadata,
        ) {
            (Some(recorded_volume), ..) => (&recorded_volume.handle, recorded_volume.read_only),
            (None, Some(csi), Some(metadata)) => (&csi.volume_handle, metadata.read_only),
            _ => continue,
        };
        let policy =
            volume.and_then(|volume| Policy::of(volume, recorded_volume.is_some(), snapshot));
        // The first release attached readers' volumes as writable. If those counted as writers, no
        // further reader could start after an upgrade until every one of them had ended.
        let may_write = !is_read_only && (is_attached(attachment) || metadata.is_some());
        let is_old_reader = metadata.is_some_and(|metadata| metadata.access.is_none())
            && match policy.zip(volume) {
                Some((Policy::ManyNodes(Access::Read), _)) => true,
                Some((Policy::ReadersOrWriter, volume)) => routes
                    .request_claim_use(&attachment.spec.node_name, volume, snapshot)
                    .is_some_and(|used| !used.has_writer),
                _ => false,
            };
        let is_read_only = is_read_only || is_old_reader;
        let shares = policy.map_or(is_read_only, |policy| policy.shares(is_read_only));
        holders.entry(handle.clone()).or_default().push(Holder {
            node: &attachment.spec.node_name,
            is_read_only,
            shares,
            has_finalizer: recorded_volume.is_some(),
            may_write,
            has_stopped: attachment.annotations().contains_key(STOPPED_ANNOTATION),
        });
    }
    holders
}
