//! Tracks a volume's disks, so that no disk is detached while the kernel still holds it.

use std::path::Path;

use flexor_api::DriverName;

use crate::{
    host::{
        disk::disk_set::{DiskSet, DiskState},
        process,
    },
    state::volume::{AttachedVolume, Device, DiskUse, VolumeSpec},
    volumes::{VolumeError, context::Context},
};

/// Returns the lock key of an attachment. A FlexVolume driver's `detach` receives only the volume's
/// name, so it sees all the volumes with one name on a node as one attachment. It is detached after the last of
/// them leaves.
pub fn attachment_key(driver: &DriverName, volume: &str) -> String {
    format!("\0{driver}\0{volume}")
}

pub fn attachment_key_of(device: &Device) -> String {
    attachment_key(&device.driver.name, device.attachment_name())
}

/// Returns the record of the volume's disks, if it is from this boot. Device names are not valid
/// after a reboot.
pub fn known_disks(cx: &Context, volume_id: &str) -> Option<DiskUse> {
    cx.table
        .get(volume_id.as_ref())
        .filter(|found: &DiskUse| found.boot_id == process::boot_id())
}

/// The caller holds the volume's lock.
pub async fn edit_disk_use(cx: &Context, volume_id: &str, edit: impl FnOnce(&mut DiskUse)) {
    let old = known_disks(cx, volume_id);
    let blank = || DiskUse {
        volume_id: volume_id.to_owned(),
        boot_id: process::boot_id(),
        ..DiskUse::default()
    };
    let mut new = old.clone().unwrap_or_else(blank);
    edit(&mut new);
    if old.as_ref() != Some(&new) {
        cx.table.save_or_remember(new).await;
    }
}

/// Records the disks that are mounted under one of the volume's folders.
pub async fn record_mounted_disks(
    cx: &Context,
    volume_id: &str,
    folder: &Path,
) -> Result<(), VolumeError> {
    let disks = DiskSet::mounted_under(folder, |point| cx.layout.is_volume_folder(point))?;
    // Most drivers that do not attach bind a folder of the node's own disk, and need no record for
    // that.
    let attaches = !cx
        .table
        .keys(|device: &Device| device.volume_id == volume_id)
        .is_empty();
    let disks = if attaches {
        disks
    } else {
        disks.without_bound()
    };
    if !disks.is_empty() {
        edit_disk_use(cx, volume_id, |known| known.disks.add(disks)).await;
    }
    Ok(())
}

/// Records the device that the driver named, before Flexor uses it. A device that is already busy
/// is left out: the driver itself made it busy, and perhaps only the driver's `detach` will free
/// it.
pub async fn record_named_disk(
    cx: &Context,
    device: &Device,
    path: &str,
) -> Result<(), VolumeError> {
    let disks = DiskSet::named(path.as_ref(), device.is_block).await?;
    let own = if disks.busy().await?.is_empty() {
        disks
    } else {
        DiskSet::default()
    };
    edit_disk_use(cx, &device.volume_id, |known| known.disks.add(own)).await;
    Ok(())
}

/// Fails while a process or another mount namespace holds one of the volume's disks. The volume's
/// own mounts must be removed first. Never returns [`DiskState::Held`].
pub async fn refuse_if_held(cx: &Context, volume_id: &str) -> Result<DiskState, VolumeError> {
    let disks = known_disks(cx, volume_id).unwrap_or_default().disks;
    match disks
        .settle(|point| cx.layout.is_volume_folder(point))
        .await?
    {
        DiskState::Held(in_use) => Err(in_use.into()),
        state => Ok(state),
    }
}

/// Removes the record of the volume's disks, unless a `detach` is still to come.
pub async fn forget_disks_unless_attached(
    cx: &Context,
    volume_id: &str,
) -> Result<(), VolumeError> {
    let is_attached = known_disks(cx, volume_id).is_some_and(|known| known.attached_as.is_some())
        || !cx
            .table
            .keys(|device: &Device| device.volume_id == volume_id)
            .is_empty();
    if is_attached {
        Ok(())
    } else {
        forget_disks(cx, volume_id).await
    }
}

/// Returns the PersistentVolume that is attached to this node with the same driver and name as an
/// inline volume.
pub fn persistent_volume_named(
    cx: &Context,
    driver: &DriverName,
    name: &str,
) -> Option<AttachedVolume> {
    let has_same_name = |known: &DiskUse| {
        known
            .attached_as
            .as_ref()
            .is_some_and(|own| own.driver == *driver && own.name == name)
    };
    cx.table.find(has_same_name).pop()?.attached_as
}

/// The caller holds the locks of the volume and of its attachment.
pub async fn record_attached(
    cx: &Context,
    volume_id: &str,
    driver: &DriverName,
    spec: &VolumeSpec,
) {
    let attached = AttachedVolume {
        driver: driver.clone(),
        name: spec.name.clone(),
        namespace: spec.namespace.clone(),
    };
    edit_disk_use(cx, volume_id, |known| known.attached_as = Some(attached)).await;
}

pub async fn forget_disks(cx: &Context, volume_id: &str) -> Result<(), VolumeError> {
    match cx.table.get::<DiskUse>(volume_id.as_ref()) {
        Some(known) => Ok(cx.table.remove(&known).await?),
        None => Ok(()),
    }
}
