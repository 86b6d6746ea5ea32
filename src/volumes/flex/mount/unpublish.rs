//! Unpublishes a flex volume from a pod, and removes a PersistentVolume's remaining mounts from the
//! node.

use std::path::Path;

use super::{
    folders::{device_folder, pod_folder, remove_folder, remove_mount_files, users_of},
    refresh, siblings, target,
};
use crate::{
    host::{
        disk::disk_set::DiskSet,
        files,
        mount::{self, unmount},
    },
    protocol::steps,
    state::volume::{Device, FlexVolume, Kind, Mounter, Phase, Publication},
    support::describe,
    volumes::{
        backend::{Removal, begin_removal},
        context::Context,
        error::VolumeError,
        flex::{
            calls::{open_pod_driver, wait_for_calls},
            device::{
                disks::{forget_disks_unless_attached, record_mounted_disks, refuse_if_held},
                release::release_persistent_device,
                self_attached::release_self_attached_device,
            },
            heal,
        },
    },
};

/// Undoes a publication in any phase. The caller holds the volume's lock.
pub async fn remove(
    cx: &Context,
    mut publication: Publication,
    how: Removal,
) -> Result<(), VolumeError> {
    let Kind::Flex(volume) = publication.kind.clone() else {
        return Err(VolumeError::Incompatible);
    };
    let was = begin_removal(cx, &mut publication).await;
    Box::pin(tear_down(cx, &publication, &volume, was, how)).await?;
    cx.table.remove(&publication).await?;
    if volume.unattached.is_some() {
        cx.uses_changed.notify_one();
    }
    Ok(())
}

/// `was` is the phase that the publication had reached.
async fn tear_down(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
    was: Phase,
    how: Removal,
) -> Result<(), VolumeError> {
    let folder = pod_folder(cx, publication, volume);
    let device: Option<Device> = cx.table.get(&device_folder(cx, publication, volume));
    if how == Removal::Forced {
        unmount::force_unmount(&publication.target).await?;
    }
    target::clear(&publication.target).await?;
    if how == Removal::Normal {
        wait_for_calls(cx, &publication.volume_id).await?;
    }
    let owner = device
        .as_ref()
        .map_or(&publication.volume_id, |device| &device.volume_id);
    record_mounted_disks(cx, owner, &folder).await?;
    if how == Removal::Forced {
        unmount::force_unmount(&folder).await?;
    // Like the kubelet, do not call `unmount` after a mount that failed and left nothing.
    } else if files::is_occupied(&folder)?
        || (was != Phase::Making && mount::state(&folder)? != mount::State::Missing)
    {
        unmount(cx, publication, volume, device.as_ref()).await?;
    }
    refresh::stop(cx, &publication.target).await;
    remove_folder(cx, &folder, Some(publication)).await?;
    remove_mount_files(cx, &folder, Some(publication), how, device.is_some()).await?;
    siblings::unlink_if_unused(&cx.layout, &publication.pod.uid)?;
    match device {
        Some(device) if device.is_self_attached && users_of(cx, &device.folder).len() == 1 => {
            release_self_attached_device(cx, device, how).await?
        }
        Some(device) if was != Phase::Making => refuse_if_files_are_open(cx, &device).await?,
        Some(_) => {}
        // The driver has no `detach` that could wait for the disk. The pod has to wait instead,
        // because its replacement would take the disk.
        None => {
            refuse_if_held(cx, &publication.volume_id).await?;
            forget_disks_unless_attached(cx, &publication.volume_id).await?;
        }
    }
    cx.table.with_mount(&publication.target, |row| {
        (row.redactor, row.secret_files) = (None, None)
    });
    let is_last = || {
        cx.table
            .keys(|own: &Publication| own.volume_id == publication.volume_id)
            .len()
            == 1
    };
    if volume.is_self_attached() && is_last()
        || volume
            .driver
            .pinned
            .as_ref()
            .is_some_and(|pinned| !pinned.capabilities.attach)
    {
        cx.table
            .with_volume(&publication.volume_id, |row| row.redactor = None);
    }
    Ok(())
}

/// Calls the driver's `unmount`. If that has data to store and its daemon has gone, a new daemon is started for it.
async fn unmount(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
    device: Option<&Device>,
) -> Result<(), VolumeError> {
    let folder = &pod_folder(cx, publication, volume);
    let open = || open_pod_driver(cx, publication, volume);
    match steps::unmount_once_stored(&*open().await?, folder).await {
        Err(error) if error.is_about_unstored_data() && heal::needs_mount(folder).await? => {}
        outcome => return Ok(outcome?),
    }
    // A device of an earlier boot may be another disk now.
    if device.is_none_or(Device::is_of_this_boot) {
        match heal::mount_again(cx, publication, volume).await {
            Ok(()) => return Ok(steps::unmount_once_stored(&*open().await?, folder).await?),
            // With no pod, this node cannot read the Secret any more, so a correction would never arrive.
            Err(_) if cx.pods.is_known_deleted(&publication.pod.uid) => {}
            Err(error) => return Err(VolumeError::Unstored(describe(&error))),
        }
    }
    // This fails again, so the state is kept among the leftovers.
    Ok(steps::unmount(&*open().await?, folder).await?)
}

/// A PersistentVolume's device is unmounted only after its last pod has gone. If a file is open on
/// the device, this keeps that pod Terminating, because the pod is where people look for the
/// reason. This applies only to Flexor's own mounts: a driver may have a daemon with open files,
/// which its `unmountdevice` stops.
async fn refuse_if_files_are_open(cx: &Context, device: &Device) -> Result<(), VolumeError> {
    let layout = &cx.layout;
    if device.progress.mounted_by != Some(Mounter::Flexor) || users_of(cx, &device.folder).len() > 1
    {
        return Ok(());
    }
    let disks = DiskSet::mounted_under(&device.folder, |point| layout.is_volume_folder(point))?;
    let is_other_volume =
        |point: &Path| layout.is_volume_folder(point) && !point.starts_with(&device.folder);
    if disks
        .mount_points()?
        .iter()
        .any(|point| is_other_volume(point))
    {
        return Ok(());
    }
    disks
        .open_files()
        .await
        .map_or(Ok(()), |in_use| Err(in_use.into()))
}

/// Releases a PersistentVolume's publications and devices on this node. The caller holds the
/// volume's lock.
pub async fn release_devices_of(cx: &Context, volume_id: &str) -> Result<(), VolumeError> {
    for user in cx.table.find::<Publication>(|user| {
        user.volume_id == volume_id && matches!(user.kind, Kind::Flex(_))
    }) {
        // A publication that is not mounted was lost in a reboot, and the kubelet may never ask
        // about it again.
        if mount::state(&user.target)?.is_mount() && user.phase == Phase::Ready {
            return Err(VolumeError::StillPublished(user.target));
        }
        remove(cx, user, Removal::Normal).await?;
    }
    for device in cx
        .table
        .find::<Device>(|device| device.volume_id == volume_id)
    {
        release_persistent_device(cx, device).await?;
    }
    Ok(())
}
