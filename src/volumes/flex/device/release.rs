//! Removes a device from the node. The device is unmounted and checked to be free, and then the
//! driver's `detach` is called.

use flexor_api::FlexTask;

use super::disks::{
    attachment_key_of, edit_disk_use, forget_disks_unless_attached, known_disks,
    persistent_volume_named, record_mounted_disks, record_named_disk, refuse_if_held,
};
use crate::{
    host::{disk::disk_set::DiskState, files, mount::unmount},
    protocol::steps::{self, block},
    state::volume::{Device, DeviceProgress},
    support::sha256_hex,
    telemetry::operation::logged,
    volumes::{
        VolumeError,
        backend::Removal,
        context::Context,
        flex::{
            calls::{open_driver, wait_for_calls},
            mount::folders::{recreate_device_folder, remove_folder, remove_mount_files, users_of},
            space::reserved,
        },
        report::stuck::{is_released, report_stuck_device},
    },
};

/// Unmounts the device, and detaches it if it has no VolumeAttachment. The caller holds the
/// volume's lock, and has made sure that no pod uses the device.
pub async fn release_device(cx: &Context, device: Device, how: Removal) -> Result<(), VolumeError> {
    unmount_device(cx, &device, how).await?;
    let state = refuse_if_held(cx, &device.volume_id).await?;
    let _lock = cx.locks.take(&attachment_key_of(&device)).await;
    let mut waiting = None;
    if device.is_self_attached {
        let same_name_devices = cx.table.find::<Device>(|other| {
            other.folder != device.folder && attachment_key_of(other) == attachment_key_of(&device)
        });
        let covers_disks = |other: &Device, busy: &[_]| {
            known_disks(cx, &other.volume_id)
                .is_some_and(|known| busy.iter().all(|own| known.disks.contains(own)))
        };
        match state {
            DiskState::Shared(busy, _)
                if !same_name_devices
                    .iter()
                    .any(|other| covers_disks(other, &busy)) =>
            {
                waiting = Some(defer_detach(cx, &device).await?);
            }
            _ if same_name_devices.is_empty()
                && persistent_volume_named(cx, &device.driver.name, device.attachment_name())
                    .is_none() =>
            {
                detach_self_attached(cx, &device, how).await?;
            }
            _ => {}
        }
    }
    reserved::unprotect(&device).await;
    remove_folder(cx, &device.folder, None).await?;
    cx.table.clear_problems(&device.folder);
    if waiting.is_none_or(|waiting| waiting.folder != device.folder) {
        cx.table.remove(&device).await?;
        cx.devices_changed.notify_one();
    }
    forget_disks_unless_attached(cx, &device.volume_id).await
}

async fn unmount_device(cx: &Context, device: &Device, how: Removal) -> Result<(), VolumeError> {
    let Device {
        volume_id,
        folder,
        progress,
        ..
    } = device;
    if how == Removal::Normal {
        wait_for_calls(cx, volume_id).await?;
    }
    if device.is_block {
        // An earlier version of Flexor published this volume, and did not record its disks.
        if let Some(path) = progress
            .path
            .as_ref()
            .filter(|_| has_no_disk_record(cx, device))
            && let Err(error) = record_named_disk(cx, device, path).await
        {
            tracing::warn!(%error, "a raw device is not checked before its detach");
        }
        let driver = open_driver(cx, &device.driver, &device.spec, volume_id, None).await?;
        let own_loops = block::own_loops(&*driver, folder)
            .await?
            .into_iter()
            .collect();
        edit_disk_use(cx, volume_id, |known| known.disks.add(own_loops)).await;
        steps::release_block(&*driver, folder).await?;
    } else {
        record_mounted_disks(cx, volume_id, folder).await?;
        match how {
            Removal::Normal => {
                steps::unmount_device(
                    &*open_driver(cx, &device.driver, &device.spec, volume_id, None).await?,
                    folder,
                )
                .await?
            }
            Removal::Forced => unmount::force_unmount(folder).await?,
        }
    }
    recreate_device_folder(cx, folder).await?;
    remove_mount_files(cx, folder, None, how, true).await
}

fn has_no_disk_record(cx: &Context, device: &Device) -> bool {
    device.is_of_this_boot() && known_disks(cx, &device.volume_id).is_none()
}

/// Another volume on the node has the same disk mounted, so the `detach` has to wait for that
/// volume. The pod does not need to wait: the device's record moves out of the pod's folder, and
/// the orphan cleanup retries the release.
async fn defer_detach(cx: &Context, device: &Device) -> Result<Device, VolumeError> {
    let owner = format!("shared-{}", &sha256_hex(&device.volume_id)[..32]);
    let waiting = Device {
        folder: cx
            .layout
            .device_folder(&device.driver.name, &device.spec.name, Some(&owner)),
        progress: DeviceProgress {
            path: device.progress.path.clone(),
            ..DeviceProgress::default()
        },
        ..device.clone()
    };
    if waiting != *device {
        cx.table.save(waiting.clone()).await?;
    }
    Ok(waiting)
}

async fn detach_self_attached(
    cx: &Context,
    device: &Device,
    how: Removal,
) -> Result<(), VolumeError> {
    let node = &cx.node;
    let marker = cx
        .layout
        .detach_marker(&device.driver.name, device.attachment_name(), node);
    let detach = async {
        let driver = open_driver(cx, &device.driver, &device.spec, &device.volume_id, None).await?;
        Ok(steps::detach(
            &*driver,
            &device.spec,
            node,
            device.progress.path.is_some(),
            &marker,
        )
        .await?)
    };
    match logged("detach", detach).await {
        Err::<_, VolumeError>(error) if how == Removal::Forced => {
            tracing::warn!(%error, "a released volume may still be attached");
            Ok(files::remove_file(&marker)?)
        }
        outcome => outcome,
    }
}

pub async fn release_persistent_device(cx: &Context, device: Device) -> Result<(), VolumeError> {
    let outcome = release_device(cx, device.clone(), Removal::Normal).await;
    outcome.inspect_err(|error| report_stuck_device(cx, &device, error))
}

/// Fails if a PersistentVolume's `detach` would take away a disk that this node still uses. The
/// caller holds the locks of the volume and of its attachment.
pub async fn check_detachable(cx: &Context, task: &FlexTask, key: &str) -> Result<(), VolumeError> {
    if let DiskState::Shared(_, point) = refuse_if_held(cx, &task.spec.volume.handle).await? {
        return Err(VolumeError::DiskShared(point));
    }
    let same_name_devices = cx
        .table
        .find::<Device>(|other| other.is_self_attached && attachment_key_of(other) == key);
    // The driver is not called for a released volume, so other volumes with the same name are safe.
    let Some(same_name_device) = same_name_devices.first().filter(|_| !is_released(cx, task))
    else {
        return Ok(());
    };
    Err(VolumeError::InlineNameConflict(
        match users_of(cx, &same_name_device.folder).first() {
            Some(user) => format!("the pod {}/{}", user.pod.namespace, user.pod.name),
            None => "a pod that has ended".to_owned(),
        },
    ))
}
