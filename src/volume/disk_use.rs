//! Keeping track of a volume's disks, so that none is detached while the kernel still holds it.

use std::path::Path;

use super::{
    VolumeError, Volumes,
    record::{AttachedVolume, Device, DiskUse},
};
use crate::{
    api::DriverName,
    flex::options::VolumeSpec,
    host::{
        disk_set::{DiskSet, DiskState},
        process,
    },
};

impl Volumes {
    /// What is known of the volume's disks in this boot. Device names mean nothing after a reboot.
    pub(super) fn disk_use(&self, volume_id: &str) -> Option<DiskUse> {
        self.records.get(volume_id.as_ref()).filter(|found: &DiskUse| found.boot_id == process::boot_id())
    }

    /// The caller holds the volume's lock.
    pub(super) async fn edit_disk_use(&self, volume_id: &str, edit: impl FnOnce(&mut DiskUse)) {
        let old = self.disk_use(volume_id);
        let blank =
            || DiskUse { volume_id: volume_id.to_owned(), boot_id: process::boot_id(), ..DiskUse::default() };
        let mut new = old.clone().unwrap_or_else(blank);
        edit(&mut new);
        if old.as_ref() != Some(&new) {
            self.records.save_or_remember(new).await;
        }
    }

    /// Notes the disks that are mounted under one of the volume's folders.
    pub(super) async fn note_mounted_disks(&self, volume_id: &str, folder: &Path) -> Result<(), VolumeError> {
        let disks = DiskSet::mounted_under(folder, |point| self.around.layout.is_volume_folder(point))?;
        // Most drivers that do not attach bind a folder of the node's own disk, and need no record for that.
        let attaches = !self.records.keys(|device: &Device| device.volume_id == volume_id).is_empty();
        let disks = if attaches { disks } else { disks.without_bound() };
        if !disks.is_empty() {
            self.edit_disk_use(volume_id, |known| known.disks.add(disks)).await;
        }
        Ok(())
    }

    /// Notes the device that the driver named, before Flexor uses it. If something claims it already, that is
    /// the driver's own doing, and only its `detach` may end it.
    pub(super) async fn note_named_disk(&self, device: &Device, path: &str) -> Result<(), VolumeError> {
        let disks = DiskSet::named(path.as_ref(), device.is_block).await?;
        let own = if disks.busy().await?.is_empty() { disks } else { DiskSet::default() };
        self.edit_disk_use(&device.volume_id, |known| known.disks.add(own)).await;
        Ok(())
    }

    /// Fails while a process or another namespace holds one of the volume's disks. The volume's own mounts
    /// must have gone. It never returns [`DiskState::Held`].
    pub(super) async fn refuse_if_held(&self, volume_id: &str) -> Result<DiskState, VolumeError> {
        let disks = self.disk_use(volume_id).unwrap_or_default().disks;
        match disks.settle(|point| self.around.layout.is_volume_folder(point)).await? {
            DiskState::Held(in_use) => Err(in_use.into()),
            state => Ok(state),
        }
    }

    /// The record stays while a `detach` is still to come.
    pub(super) async fn forget_disks_unless_attached(&self, volume_id: &str) -> Result<(), VolumeError> {
        let is_attached = self.disk_use(volume_id).is_some_and(|known| known.attached_as.is_some())
            || !self.records.keys(|device: &Device| device.volume_id == volume_id).is_empty();
        if is_attached { Ok(()) } else { self.forget_disks(volume_id).await }
    }

    /// The PersistentVolume that is attached to this node under an inline volume's name.
    pub(super) fn persistent_namesake(&self, driver: &DriverName, name: &str) -> Option<AttachedVolume> {
        let is_namesake = |known: &DiskUse| {
            known.attached_as.as_ref().is_some_and(|own| own.driver == *driver && own.name == name)
        };
        self.records.find(is_namesake).pop()?.attached_as
    }

    /// The caller holds the locks of the volume and of its attachment.
    pub(super) async fn note_attached(&self, volume_id: &str, driver: &DriverName, spec: &VolumeSpec) {
        let attached = AttachedVolume {
            driver: driver.clone(),
            name: spec.name.clone(),
            namespace: spec.namespace.clone(),
        };
        self.edit_disk_use(volume_id, |known| known.attached_as = Some(attached)).await;
    }

    pub(super) async fn forget_disks(&self, volume_id: &str) -> Result<(), VolumeError> {
        match self.records.get::<DiskUse>(volume_id.as_ref()) {
            Some(known) => Ok(self.records.remove(&known).await?),
            None => Ok(()),
        }
    }
}
