//! Making an attached volume's device ready for its first pod on the node.

use std::path::{Path, PathBuf};

use super::{
    VolumeError, Volumes,
    record::{Device, DeviceProgress, FlexVolume, Kind, Mounter, Publication, Reattachment},
    request::Publish,
};
use crate::{
    api::Problem,
    flex::{
        FlexError,
        device::DeviceMount,
        driver::Caller,
        filesystem::{Access, Filesystem},
        options::VolumeSpec,
    },
    host::{disk::DiskError, files, health, mountinfo, process},
};

#[derive(Clone, Copy)]
pub(super) struct DeviceRequest<'a> {
    pub caller: &'a Caller,
    pub request: &'a Publish,
    pub assume_blank: bool,
}

impl Volumes {
    pub(super) async fn prepare_device(
        &self,
        wanted: DeviceRequest<'_>,
        publication: &Publication,
        volume: &FlexVolume,
    ) -> Result<Device, VolumeError> {
        let DeviceRequest { caller, request, .. } = wanted;
        let folder = self.device_folder(publication, volume);
        let earlier: Option<Device> = self.records.get(&folder);
        self.records.claim(&folder);
        self.clear_stuck_device(&folder);
        let is_shared = self.users_of(&folder).iter().any(|user| user.target != publication.target);
        // With no other user, a mount that has died, or that a reader made, can simply be made anew.
        let is_dead = match health::fault(&folder).await {
            Some(fault) if !fault.is_dead() => return Err(FlexError::DeviceNotAnswering(fault).into()),
            Some(_) if is_shared => return Err(FlexError::DeviceDead.into()),
            fault => fault.is_some(),
        };
        let is_unfit = !is_shared
            && (is_dead
                || (!volume.spec.read_only && earlier.as_ref().is_some_and(|old| old.spec.read_only)));
        let mut device = match earlier {
            Some(other) if other.volume_id != request.volume_id && is_shared => {
                return Err(VolumeError::NameTaken(other.volume_id));
            }
            Some(ready) if ready.volume_id == request.volume_id && !is_unfit && is_ready(&ready)? => ready,
            earlier => {
                let is_formatting = earlier
                    .is_some_and(|old| old.volume_id == request.volume_id && old.progress.is_formatting);
                let mut device = Device {
                    volume_id: request.volume_id.clone(),
                    folder,
                    driver: volume.driver.clone(),
                    spec: volume.spec.clone(),
                    is_block: volume.is_block,
                    is_inline: volume.is_inline,
                    progress: DeviceProgress { is_formatting, ..DeviceProgress::default() },
                };
                self.make_device(wanted, &mut device, is_shared).await?;
                device
            }
        };
        if !request.filesystem_options().is_empty() && device.progress.mounted_by != Some(Mounter::Flexor) {
            return Err(FlexError::MountOptionsRefused.into());
        }
        // The first pod only read, and this one writes.
        if device.spec.read_only
            && !volume.spec.read_only
            && mountinfo::at(&device.folder)?.is_some_and(|mount| mount.is_read_only())
        {
            if device.progress.mounted_by != Some(Mounter::Flexor) {
                return Err(FlexError::DeviceReadOnly.into());
            }
            caller.disks().remount_writable(&device.folder).await?;
            device.spec.read_only = false;
            self.records.save(device.clone()).await?;
            let path = device.progress.path.as_deref().unwrap_or_default();
            self.report_if_not_grown(request, &device, caller.fill_device(path, &device.folder).await.err());
        }
        Ok(device)
    }

    async fn make_device(
        &self,
        wanted: DeviceRequest<'_>,
        device: &mut Device,
        is_shared: bool,
    ) -> Result<(), VolumeError> {
        let DeviceRequest { caller, request, .. } = wanted;
        let (node, spec, folder) = (&self.around.node, device.spec.clone(), device.folder.clone());
        let attached = {
            let _turn = self.locks.take(&device.attachment_key()).await;
            self.records.save(device.clone()).await?;
            if !device.is_inline {
                self.note_attached(&device.volume_id, &device.driver.name, &spec).await;
            }
            files::create_folders(&folder, 0o750)?;
            match device.is_inline {
                true => caller.attach(&spec, node).await?,
                false => self.attached_device(caller, request, &spec).await?,
            }
        };
        device.progress.path = Some(attached.clone());
        self.records.save(device.clone()).await?;
        let path = caller.wait_for_attach(&spec, &attached).await?;
        device.progress.path = Some(path.clone());
        if device.is_block {
            caller.wait_for_block(&path).await?;
            self.note_named_disk(device, &path).await?;
        } else {
            // A mount that has died, or that an attempt which failed has left, cannot be trusted.
            if !is_shared && holds_a_mount(&folder)? {
                self.note_mounted_disks(&device.volume_id, &folder).await?;
                caller.unmount_device(&folder).await?;
                self.renew_device_folder(&folder).await?;
                // Otherwise the new mount would join the old filesystem, with no check.
                self.refuse_if_held(&device.volume_id).await?;
            }
            device.progress.mounted_by = match holds_a_mount(&folder)?
                || caller.mount_device(&spec, &folder, &path).await? == DeviceMount::Done
            {
                true => holds_a_mount(&folder)?.then_some(Mounter::Driver),
                false => {
                    self.format_and_mount(wanted, device, &path).await.map(|()| Some(Mounter::Flexor))?
                }
            };
            self.note_mounted_disks(&device.volume_id, &folder).await?;
        }
        device.progress.boot_id = Some(process::boot_id());
        Ok(self.records.save(device.clone()).await?)
    }

    async fn attached_device(
        &self,
        caller: &Caller,
        request: &Publish,
        spec: &VolumeSpec,
    ) -> Result<String, VolumeError> {
        let (volume_id, boot_id) = (request.volume_id.clone(), process::boot_id());
        let since =
            self.records.get(volume_id.as_ref()).filter(|since: &Reattachment| since.boot_id == boot_id);
        let known = since.map_or_else(|| request.attachment.device.clone(), |since| since.device);
        let device = caller.confirm_attached(spec, &self.around.node, known.clone()).await?;
        if device != known {
            self.records.save(Reattachment { volume_id, device: device.clone(), boot_id }).await?;
        }
        Ok(device)
    }

    async fn format_and_mount(
        &self,
        wanted: DeviceRequest<'_>,
        device: &mut Device,
        path: &str,
    ) -> Result<(), VolumeError> {
        let DeviceRequest { caller, request, assume_blank } = wanted;
        // Two volumes may name one device, and must not both find it blank.
        let resolved = files::resolve(path.as_ref()).await.unwrap_or(path.into());
        let _turn = self.locks.take(&format!("\0{resolved:?}")).await;
        // If a format of Flexor's own was cut short, data with no signature is what it left.
        let plan =
            caller.plan_filesystem(&device.spec, path, assume_blank || device.progress.is_formatting).await?;
        self.note_named_disk(device, path).await?;
        if plan.needs_format {
            device.progress.is_formatting = true;
            self.records.save(device.clone()).await?;
            caller.disks().format(path, &plan.fs_type).await?;
        }
        // Before the mount: from then on the device holds data, however it may look.
        if std::mem::take(&mut device.progress.is_formatting) {
            self.records.save(device.clone()).await?;
        }
        let access = match (device.spec.read_only, request.is_volume_read_only()) {
            (false, _) => Access::Writable,
            (true, false) => Access::ReadOnlyForNow,
            (true, true) => Access::ReadOnly,
        };
        let options = &request.filesystem_options();
        let filesystem =
            Filesystem { device: path, folder: &device.folder, fs_type: &plan.fs_type, options, access };
        let not_grown =
            caller.mount_filesystem(&filesystem, |point| self.around.layout.is_volume_folder(point)).await?;
        self.report_if_not_grown(request, device, not_grown);
        Ok(())
    }

    /// The pod still starts, since its data is there.
    fn report_if_not_grown(&self, request: &Publish, device: &Device, error: Option<DiskError>) {
        if let Some(error) = error {
            let message = format!(
                "The filesystem of the volume {:?} is smaller than its device, and could not be grown: {error}",
                device.spec.name
            );
            self.around
                .events
                .warning(request.context.pod.reference(), Problem::new("VolumeResizeFailed", message));
        }
    }

    pub(super) fn device_folder(&self, publication: &Publication, volume: &FlexVolume) -> PathBuf {
        self.around.layout.device_folder(
            &volume.driver.name,
            &publication.name,
            volume.is_inline.then_some(&publication.pod.uid),
        )
    }

    pub(super) fn users_of(&self, device_folder: &Path) -> Vec<Publication> {
        self.records.find(|user: &Publication| matches!(&user.kind, Kind::Flex(volume) if self.device_folder(user, volume) == device_folder))
    }
}

/// Some drivers mount beneath the folder.
fn holds_a_mount(folder: &Path) -> Result<bool, VolumeError> {
    Ok(!mountinfo::under(folder)?.is_empty())
}

fn is_ready(device: &Device) -> Result<bool, VolumeError> {
    Ok(device.is_of_this_boot() && (device.progress.mounted_by.is_none() || holds_a_mount(&device.folder)?))
}
