//! This file defines the writes that the attach planner can ask for.

use flexor_api::{Access, PersistentVolumeRef};
use k8s_openapi::api::storage::v1::{VolumeAttachment, VolumeAttachmentStatus};

use crate::controller::objects::Volume;

pub enum AttachStep<'a> {
    Begin(&'a VolumeAttachment, PersistentVolumeRef, Option<Access>),
    /// Sets or removes an annotation of a PersistentVolume.
    Annotate(&'a Volume, &'static str, Option<&'a str>),
    Report(&'a VolumeAttachment, VolumeAttachmentStatus),
    /// Sets or removes the reason why the attachment's node cannot write any more.
    MarkStopped(&'a VolumeAttachment, Option<&'static str>),
    Release(&'a VolumeAttachment),
    /// Says that this deleted Node keeps the volume.
    Held(&'a Volume, &'a str),
}
