//! This file reads what the controller has recorded on a VolumeAttachment.

use flexor_api::{DETACH_FINALIZER, FLEX_CSI_DRIVER, PersistentVolumeRef};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use crate::controller::{
    cache::{Stored, Term, pack},
    keys::{Job, Key},
};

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

pub fn volume_name(attachment: &VolumeAttachment) -> &str {
    (attachment.spec.source.persistent_volume_name.as_deref()).unwrap_or_default()
}

impl Stored for VolumeAttachment {
    fn trim(&mut self) -> bool {
        self.spec.attacher == FLEX_CSI_DRIVER
    }

    /// All terms but the first are for a volume that needs a `detach`.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::Volume(volume_name(self)));
        if let Some(volume) = recorded_volume(self) {
            add(Term::Handle(&volume.handle));
            add(Term::Driver(&volume.driver));
            add(Term::DriverOn(&volume.driver, &self.spec.node_name));
        }
    }

    /// Until a volume is recorded here, its name stands for its handle. The key of the real handle reads this object too.
    fn keys(&self) -> Vec<Key> {
        let handle = recorded_volume(self).map(|volume| volume.handle);
        vec![Job::Attach.key(handle.as_deref().unwrap_or(volume_name(self)))]
    }

    fn lane(&self) -> &str {
        let is_attached = self.status.as_ref().is_some_and(|own| own.attached);
        if is_attached { "attached" } else { "new" }
    }

    fn pack(&self) -> Option<Vec<u8>> {
        pack(self)
    }
}
