//! This file reads from the VolumeAttachments which nodes have each volume. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{
    Access, Action, AttachmentMetadata, ClaimUse, FlexTaskSpec, PersistentVolumeRef,
    STOPPED_ANNOTATION,
};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use super::{access::Policy, step::Planner};
use crate::controller::{
    cache::{Snapshot, Term},
    objects::{Volume, recorded_volume, volume_name},
    tasks::Subject,
};

pub fn volume_of<'a>(attachment: &VolumeAttachment, snapshot: &'a Snapshot) -> Option<&'a Volume> {
    snapshot.volumes.get(volume_name(attachment))
}

/// An attachment belongs to the handle that is recorded on it, or else to that of its PersistentVolume. If that is
/// missing too, it belongs to the key with the PersistentVolume's name.
pub fn attachments_of<'a>(handle: &str, snapshot: &'a Snapshot) -> Vec<&'a VolumeAttachment> {
    let names = snapshot
        .volumes
        .keys_with(Term::Handle(handle))
        .chain([handle]);
    let terms = names.map(Term::Volume).chain([Term::Handle(handle)]);
    let found = terms.flat_map(|term| snapshot.attachments.with(term));
    let is_own = |own: &&VolumeAttachment| match recorded_volume(own) {
        Some(recorded) => recorded.handle == handle,
        None => volume_of(own, snapshot).map_or(volume_name(own), Volume::handle) == handle,
    };
    let by_name = BTreeMap::from_iter(found.map(|own| (&own.metadata.name, own)));
    by_name.into_values().filter(is_own).collect()
}

/// Asks the attachment's node how its pods use the volume's claim. Returns `None` until the node has such a pod.
pub fn ask_use<'a>(
    planner: &mut Planner<'a>,
    attachment: &'a VolumeAttachment,
    volume: &Volume,
) -> Option<ClaimUse> {
    let claim = volume.spec.claim_ref.as_ref()?;
    let volume = PersistentVolumeRef {
        name: volume.name_any(),
        namespace: claim.namespace.clone(),
        claim: claim.name.clone()?,
        ..Default::default()
    };
    let task = FlexTaskSpec::new(&attachment.spec.node_name, Action::ReportUse, volume);
    planner
        .board
        .ensure(Subject::Attachment(attachment), task)?
        .claim_use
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

pub fn holders<'a>(
    planner: &mut Planner<'a>,
    attachments: &[&'a VolumeAttachment],
) -> Vec<Holder<'a>> {
    let (snapshot, mut holders) = (planner.snapshot, vec![]);
    for &attachment in attachments {
        let (volume, recorded_volume, metadata) = (
            volume_of(attachment, snapshot),
            recorded_volume(attachment),
            metadata_of(attachment),
        );
        let is_read_only = match (&recorded_volume, volume, &metadata) {
            (Some(recorded_volume), ..) => recorded_volume.read_only,
            (None, Some(_), Some(metadata)) => metadata.read_only,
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
                Some((Policy::ReadersOrWriter, volume)) => {
                    ask_use(planner, attachment, volume).is_some_and(|used| !used.has_writer)
                }
                _ => false,
            };
        let is_read_only = is_read_only || is_old_reader;
        let shares = policy.map_or(is_read_only, |policy| policy.shares(is_read_only));
        holders.push(Holder {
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
