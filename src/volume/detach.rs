//! Taking a device off the node: its unmount, the proof that it is free, and then the driver's `detach`.

use std::path::Path;

use super::{
    Removal, VolumeError, Volumes,
    record::{Device, DeviceProgress, Phase, Publication},
};
use crate::{
    api::{DriverName, Operation},
    flex::block,
    host::{disk_set::DiskState, files, mount, unmount},
    support::sha256_hex,
};

/// `detach` receives only the volume's name. So to a driver, all of a node's volumes with one name are one
/// attachment, and it is detached after the last of them.
pub(super) fn attachment_key(driver: &DriverName, volume: &str) -> String {
    format!("\0{driver}\0{volume}")
}

impl Device {
    pub(super) fn attachment_key(&self) -> String {
        attachment_key(&self.driver.name, &self.spec.name)
    }
}

impl Volumes {
    /// Unmounts the device, and detaches it if it is an inline volume's. The caller holds the volume's lock,
    /// and has seen to it that no pod uses the device.
    pub(super) async fn release_device(&self, device: Device, how: Removal) -> Result<(), VolumeError> {
        self.unmount_device(&device, how).await?;
        let state = self.refuse_if_held(&device.volume_id).await?;
        let _turn = self.locks.take(&device.attachment_key()).await;
        let mut waiting = None;
        if device.is_inline {
            let namesakes = self.records.find::<Device>(|other| {
                other.folder != device.folder && other.attachment_key() == device.attachment_key()
            });
            let is_left_to = |other: &Device, busy: &[_]| {
                self.disk_use(&other.volume_id)
                    .is_some_and(|known| busy.iter().all(|own| known.disks.contains(own)))
            };
            match state {
                DiskState::Shared(busy, _) if !namesakes.iter().any(|other| is_left_to(other, &busy)) => {
                    waiting = Some(self.leave_waiting(&device).await?);
                }
                _ if namesakes.is_empty()
                    && self.persistent_namesake(&device.driver.name, &device.spec.name).is_none() =>
                {
                    self.detach_inline(&device, how).await?;
                }
                _ => {}
            }
        }
        self.remove_folder(&device.folder, None).await?;
        self.clear_stuck_device(&device.folder);
        if waiting.is_none_or(|waiting| waiting.folder != device.folder) {
            self.records.remove(&device).await?;
            self.devices_changed.notify_one();
        }
        self.forget_disks_unless_attached(&device.volume_id).await
    }

    async fn unmount_device(&self, device: &Device, how: Removal) -> Result<(), VolumeError> {
        let Device { volume_id, folder, progress, .. } = device;
        if how == Removal::Normal {
            self.wait_for_calls(volume_id).await?;
        }
        if device.is_block {
            // An earlier release published it, and noted no disks.
            if let Some(path) = progress.path.as_ref().filter(|_| self.is_unnoted(device))
                && let Err(error) = self.note_named_disk(device, path).await
            {
                tracing::warn!(%error, "a raw device is not checked before its detach");
            }
            let own_loops = block::own_loops(folder);
            self.edit_disk_use(volume_id, |known| known.disks.add(own_loops)).await;
            self.caller(&device.driver, &device.spec, volume_id, None).await?.release_block(folder).await?;
        } else {
            self.note_mounted_disks(volume_id, folder).await?;
            match how {
                Removal::Normal => {
                    self.caller(&device.driver, &device.spec, volume_id, None)
                        .await?
                        .unmount_device(folder)
                        .await?
                }
                Removal::Forced => unmount::by_force(folder).await?,
            }
        }
        self.renew_device_folder(folder).await
    }

    fn is_unnoted(&self, device: &Device) -> bool {
        device.is_of_this_boot() && self.disk_use(&device.volume_id).is_none()
    }

    /// Removing the folder detaches other namespaces' copies of its mount. It is made again, since it is the
    /// only sign of the device if the record is lost.
    pub(super) async fn renew_device_folder(&self, folder: &Path) -> Result<(), VolumeError> {
        if mount::state(folder)? != mount::State::Missing {
            self.remove_folder(folder, None).await?;
            files::create_folders(folder, 0o750)?;
        }
        Ok(())
    }

    /// Another volume on the node has the same disk mounted, so the `detach` has to wait for that one. The
    /// pod need not wait: the record moves out of its folder, and is tried again as an orphan.
    async fn leave_waiting(&self, device: &Device) -> Result<Device, VolumeError> {
        let owner = format!("shared-{}", &sha256_hex(&device.volume_id)[..32]);
        let waiting = Device {
            folder: self.around.layout.device_folder(&device.driver.name, &device.spec.name, Some(&owner)),
            progress: DeviceProgress { path: device.progress.path.clone(), ..DeviceProgress::default() },
            ..device.clone()
        };
        if waiting != *device {
            self.records.save(waiting.clone()).await?;
        }
        Ok(waiting)
    }

    async fn detach_inline(&self, device: &Device, how: Removal) -> Result<(), VolumeError> {
        let node = &self.around.node;
        let marker = self.around.layout.detach_marker(&device.driver.name, &device.spec.name, node);
        let detach = async {
            let caller = self.caller(&device.driver, &device.spec, &device.volume_id, None).await?;
            Ok(caller.detach(&device.spec, node, device.progress.path.is_some(), &marker).await?)
        };
        match detach.await {
            Err::<_, VolumeError>(error) if how == Removal::Forced => {
                tracing::warn!(%error, "a released volume may still be attached");
                Ok(files::remove_file(&marker)?)
            }
            outcome => outcome,
        }
    }

    /// Releases what the node has of a PersistentVolume. The caller holds the volume's lock.
    pub(super) async fn release_devices_of(&self, volume_id: &str) -> Result<(), VolumeError> {
        for user in self.records.find::<Publication>(|user| user.volume_id == volume_id) {
            // One that is not mounted was lost in a reboot, and the kubelet may never ask about it again.
            if mount::state(&user.target)?.is_mount() && user.phase == Phase::Ready {
                return Err(VolumeError::StillPublished(user.target));
            }
            self.remove(user, Removal::Normal).await?;
        }
        for device in self.records.find::<Device>(|device| device.volume_id == volume_id) {
            self.release_persistent_device(device).await?;
        }
        Ok(())
    }

    pub(super) async fn release_persistent_device(&self, device: Device) -> Result<(), VolumeError> {
        let outcome = self.release_device(device.clone(), Removal::Normal).await;
        outcome.inspect_err(|error| self.report_stuck_device(&device, error))
    }

    /// Fails unless a PersistentVolume's `detach` would take nothing from under this node. The caller holds
    /// the locks of the volume and of its attachment.
    pub(super) async fn check_detachable(&self, operation: &Operation, key: &str) -> Result<(), VolumeError> {
        if let DiskState::Shared(_, point) = self.refuse_if_held(&operation.volume.handle).await? {
            return Err(VolumeError::DiskShared(point));
        }
        let namesakes = self.records.find::<Device>(|other| other.is_inline && other.attachment_key() == key);
        // A released volume gets no call, so it takes nothing from its namesakes.
        let Some(namesake) = namesakes.first().filter(|_| !self.stuck.is_released(operation)) else {
            return Ok(());
        };
        Err(VolumeError::InlineNamesake(match self.users_of(&namesake.folder).first() {
            Some(user) => format!("the pod {}/{}", user.pod.namespace, user.pod.name),
            None => "a pod that has ended".to_owned(),
        }))
    }
}
