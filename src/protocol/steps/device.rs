//! Waits for an attached volume's device, mounts it once on the node, and grows its filesystem.

use std::{os::unix::fs::FileTypeExt, path::Path};

use crate::{
    host::{files, mount::mountinfo, off_thread_within},
    protocol::{
        StepError,
        call::{Call, Sizes},
        driver::Driver,
    },
    state::volume::VolumeSpec,
};

/// What `mountdevice` left for Flexor to do.
#[derive(Debug, PartialEq)]
pub enum DeviceMount {
    Done,
    /// The driver does not support the call: Flexor formats and mounts the device itself.
    Fallback,
}

/// Returns the device to use from here on.
pub async fn wait_for_attach(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    device: &str,
) -> Result<String, StepError> {
    let answer = driver.call(Call::WaitForAttach { volume, device }).await?;
    Ok(answer.map_or_else(|| device.to_owned(), |answer| answer.device))
}

/// Calls `mountdevice`. A Success is not verified, because many drivers reply Success here and do
/// the work in `mount`.
pub async fn mount_device(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    folder: &Path,
    device: &str,
) -> Result<DeviceMount, StepError> {
    files::create_folders(folder, 0o750)?;
    let answer = driver
        .call(Call::MountDevice {
            volume,
            folder,
            device,
        })
        .await?;
    Ok(if answer.is_none() && !device.is_empty() {
        DeviceMount::Fallback
    } else {
        DeviceMount::Done
    })
}

/// `mounted` is the folder that the driver's `mount` was given.
pub async fn expand_filesystem(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    device: &str,
    mounted: &Path,
    sizes: Sizes,
) -> Result<(), StepError> {
    let call = Call::ExpandFilesystem {
        volume,
        device,
        folder: mounted,
        sizes,
    };
    let named = device.to_owned();
    // Flexor grows only the volume's own disk. That excludes FUSE and network filesystems, and the
    // node's filesystem under a bind-mounted folder. The check has a timeout, because the source of
    // a FUSE mount may be any path, even one that never answers.
    let own_disk = move |mounted: &Path| {
        let Some(mount) = mountinfo::at(mounted)? else {
            return Ok(None);
        };
        let is_disk = mount
            .source
            .metadata()
            .is_ok_and(|source| source.file_type().is_block_device());
        let is_named = || mount.source.canonicalize().ok() == Path::new(&named).canonicalize().ok();
        let is_own = is_disk && !named.is_empty() && (mount.root == Path::new("/") || is_named());
        Ok(is_own.then(|| mount.source.to_string_lossy().into_owned()))
    };
    if driver.call(call).await?.is_none()
        && let Some(disk) = off_thread_within(driver.settings().timeout, mounted, own_disk).await?
    {
        driver.disks().grow(mounted).await?;
        driver
            .disks()
            .check_has_grown(&disk, sizes.old, sizes.new)
            .await?;
    }
    Ok(())
}
