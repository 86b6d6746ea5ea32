//! Prepares an attached volume's device for its first pod on the node.

use std::path::Path;

use flexor_api::{LAST_NODE_OPTION, Problem};

use super::disks::{
    attachment_key_of, record_attached, record_mounted_disks, record_named_disk, refuse_if_held,
};
use crate::{
    host::{
        disk::DiskError,
        files,
        mount::{self, health, mountinfo},
        process,
    },
    protocol::{
        StepError,
        driver::Driver,
        steps::{self, Access, DeviceMount, Filesystem},
    },
    state::volume::{
        Device, DeviceProgress, FlexVolume, Mounter, Publication, Reattachment, VolumeSpec,
    },
    telemetry::operation::logged,
    volumes::{
        VolumeError,
        context::Context,
        flex::{
            mount::folders::{device_folder, recreate_device_folder, users_of},
            space::reserved,
        },
        request::Publish,
    },
};

#[derive(Clone, Copy)]
pub struct DeviceRequest<'a> {
    pub driver: &'a dyn Driver,
    pub request: &'a Publish,
    pub assume_blank: bool,
}

/// Also looks beneath the folder, because some drivers mount there.
fn holds_a_mount(folder: &Path) -> Result<bool, VolumeError> {
    Ok(mount::exists_under(folder)?)
}

fn is_ready(device: &Device) -> Result<bool, VolumeError> {
    Ok(device.is_of_this_boot()
        && (device.progress.mounted_by.is_none() || holds_a_mount(&device.folder)?))
}

pub async fn prepare_device(
    cx: &Context,
    wanted: DeviceRequest<'_>,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Device, VolumeError> {
    let DeviceRequest {
        driver, request, ..
    } = wanted;
    let folder = device_folder(cx, publication, volume);
    let earlier: Option<Device> = cx.table.get(&folder);
    cx.table.mark_wanted::<Device>(&folder);
    cx.table.clear_problems(&folder);
    let is_shared = users_of(cx, &folder)
        .iter()
        .any(|user| user.target != publication.target);
    // If no other pod uses the device, a mount that is dead, or that was made read-only for an
    // earlier pod, can simply be replaced.
    let is_dead = match health::fault(&folder).await {
        Some(fault) if !fault.is_dead() => return Err(StepError::DeviceNotAnswering(fault).into()),
        Some(_) if is_shared => return Err(StepError::DeviceDead.into()),
        fault => fault.is_some(),
    };
    let needs_remount = !is_shared
        && (is_dead
            || (!volume.spec.read_only && earlier.as_ref().is_some_and(|old| old.spec.read_only)));
    let mut device = match earlier {
        Some(other) if other.volume_id != request.volume_id && is_shared => {
            return Err(VolumeError::NameTaken(other.volume_id));
        }
        Some(ready)
            if ready.volume_id == request.volume_id && !needs_remount && is_ready(&ready)? =>
        {
            ready
        }
        earlier => {
            let is_formatting = earlier.is_some_and(|old| {
                old.volume_id == request.volume_id && old.progress.is_formatting
            });
            let mut device = Device {
                volume_id: request.volume_id.clone(),
                folder,
                driver: volume.driver.clone(),
                spec: volume.spec.clone(),
                is_block: volume.is_block,
                is_self_attached: volume.is_self_attached(),
                progress: DeviceProgress {
                    is_formatting,
                    ..DeviceProgress::default()
                },
            };
            make_device(cx, wanted, &mut device, is_shared).await?;
            device
        }
    };
    if !request.filesystem_options().is_empty()
        && !driver.settings().takes_mount_options()
        && device.progress.mounted_by != Some(Mounter::Flexor)
    {
        return Err(StepError::MountOptionsRefused.into());
    }
    // The first pod only read, and this one writes.
    if device.spec.read_only
        && !volume.spec.read_only
        && mountinfo::at(&device.folder)?.is_some_and(|mount| mount.is_read_only())
    {
        if device.progress.mounted_by != Some(Mounter::Flexor) {
            return Err(StepError::DeviceReadOnly.into());
        }
        driver.disks().remount_writable(&device.folder).await?;
        device.spec.read_only = false;
        cx.table.save(device.clone()).await?;
        let path = device.progress.path.as_deref().unwrap_or_default();
        report_if_not_grown(
            cx,
            request,
            &device,
            steps::grow_to_device_size(driver, path, &device.folder)
                .await
                .err(),
        );
    }
    Ok(device)
}

async fn make_device(
    cx: &Context,
    wanted: DeviceRequest<'_>,
    device: &mut Device,
    is_shared: bool,
) -> Result<(), VolumeError> {
    let DeviceRequest {
        driver, request, ..
    } = wanted;
    let (node, spec, folder) = (&cx.node, device.spec.clone(), device.folder.clone());
    let mut to_attach = spec.clone();
    // A PersistentVolume is attached for all of the node's pods.
    if !request.is_inline {
        to_attach.read_only = request.is_volume_read_only();
    }
    let last_node = request.last_node.clone();
    (to_attach.options).extend(last_node.map(|node| (LAST_NODE_OPTION.to_owned(), node)));
    let attached = {
        let _lock = cx.locks.take(&attachment_key_of(device)).await;
        cx.table.save(device.clone()).await?;
        if !device.is_self_attached {
            record_attached(cx, &device.volume_id, &device.driver.name, &spec).await;
        }
        files::create_folders(&folder, 0o750)?;
        match device.is_self_attached {
            true => logged("attach", steps::attach(driver, &to_attach, node)).await?,
            false => attached_device(cx, driver, request, &spec).await?,
        }
    };
    device.progress.path = Some(attached.clone());
    cx.table.save(device.clone()).await?;
    // Commands may attach the volume again here.
    let awaited = match device.driver.inputs {
        Some(_) => &to_attach,
        None => &spec,
    };
    let path = steps::wait_for_attach(driver, awaited, &attached).await?;
    device.progress.path = Some(path.clone());
    if device.is_block {
        steps::wait_for_block(driver, &path).await?;
        record_named_disk(cx, device, &path).await?;
    } else {
        // A mount that is dead, or that a failed attempt left behind, cannot be trusted.
        if !is_shared && holds_a_mount(&folder)? {
            record_mounted_disks(cx, &device.volume_id, &folder).await?;
            steps::unmount_device(driver, &folder).await?;
            recreate_device_folder(cx, &folder).await?;
            // If the disk were still held, the new mount would reuse the old filesystem without a
            // filesystem check.
            refuse_if_held(cx, &device.volume_id).await?;
        }
        device.progress.mounted_by = match holds_a_mount(&folder)?
            || steps::mount_device(driver, &spec, &folder, &path).await? == DeviceMount::Done
        {
            true => holds_a_mount(&folder)?.then_some(Mounter::Driver),
            false => match format_and_mount(cx, wanted, device, &path).await {
                Ok(()) => Some(Mounter::Flexor),
                Err(error) => return Err(reserved::explain(device, error).await),
            },
        };
        record_mounted_disks(cx, &device.volume_id, &folder).await?;
    }
    device.progress.boot_id = Some(process::boot_id());
    Ok(cx.table.save(device.clone()).await?)
}

async fn attached_device(
    cx: &Context,
    driver: &dyn Driver,
    request: &Publish,
    spec: &VolumeSpec,
) -> Result<String, VolumeError> {
    let (volume_id, boot_id) = (request.volume_id.clone(), process::boot_id());
    let since = cx
        .table
        .get(volume_id.as_ref())
        .filter(|since: &Reattachment| since.boot_id == boot_id);
    let known = since.map_or_else(|| request.attachment.device.clone(), |since| since.device);
    let device = steps::confirm_attached(driver, spec, &cx.node, known.clone()).await?;
    if device != known {
        cx.table
            .save(Reattachment {
                volume_id,
                device: device.clone(),
                boot_id,
            })
            .await?;
    }
    Ok(device)
}

async fn format_and_mount(
    cx: &Context,
    wanted: DeviceRequest<'_>,
    device: &mut Device,
    path: &str,
) -> Result<(), VolumeError> {
    let DeviceRequest {
        driver,
        request,
        assume_blank,
    } = wanted;
    // Two volumes may name one device, and must not both find it blank.
    let resolved = files::resolve(path.as_ref()).await.unwrap_or(path.into());
    let _lock = cx.locks.take(&format!("\0{resolved:?}")).await;
    if device.progress.is_formatting {
        driver.disks().undo_unfinished_format(path).await?;
    }
    // If Flexor's own format was interrupted, any data without a signature is left over from that
    // format.
    let plan = steps::plan_filesystem(
        driver,
        &device.spec,
        path,
        assume_blank || device.progress.is_formatting,
    )
    .await?;
    record_named_disk(cx, device, path).await?;
    if plan.needs_format {
        device.progress.is_formatting = true;
        cx.table.save(device.clone()).await?;
        driver.disks().format(path, &plan.fs_type).await?;
    }
    // Clear the flag before the mount. After the mount the device holds data, even if it looks
    // blank.
    if std::mem::take(&mut device.progress.is_formatting) {
        cx.table.save(device.clone()).await?;
    }
    let access = match (device.spec.read_only, request.is_volume_read_only()) {
        (false, _) => Access::Writable,
        (true, false) => Access::ReadOnlyForNow,
        (true, true) => Access::ReadOnly,
    };
    // The volume's own options come last, so that they win.
    let discard = reserved::discard_option(device, &plan.fs_type).await;
    let options = &Vec::from_iter(discard.into_iter().chain(request.filesystem_options()));
    let filesystem = Filesystem {
        device: path,
        folder: &device.folder,
        fs_type: &plan.fs_type,
        options,
        access,
    };
    let not_grown = steps::mount_filesystem(driver, &filesystem, |point| {
        cx.layout.is_volume_folder(point)
    })
    .await?;
    report_if_not_grown(cx, request, device, not_grown);
    Ok(())
}

/// Sends a warning if the filesystem could not be grown. The pod still starts, because its data is
/// available.
fn report_if_not_grown(cx: &Context, request: &Publish, device: &Device, error: Option<DiskError>) {
    if let Some(error) = error {
        let message = format!(
            "The filesystem of the volume {:?} is smaller than its device, and could not be grown: {error}",
            device.spec.name
        );
        cx.events.warning(
            request.context.pod.reference(),
            Problem::new("VolumeResizeFailed", message),
        );
    }
}
