//! Implements `volumeMode: Block`, in which the attached device itself is bind-mounted onto the
//! target.
//!
//! A regular file needs a loop device to act as a device. A read-only volume needs one too, because
//! a read-only bind mount of a device node still allows writes. Each loop device is backed by a
//! bind mount in the volume's device folder, and that path distinguishes Flexor's loop devices from
//! others.

use std::path::{Path, PathBuf};

use crate::{
    host::{
        During, HostError,
        disk::{block_device::BlockDevice, loop_device},
        files,
        mount::{self, Unmount},
        off_thread_within,
    },
    protocol::{StepError, driver::Driver},
};

const OVER_FILE: &str = "file";
const READ_ONLY: &str = "read-only";

pub async fn wait_for_block(driver: &dyn Driver, device: &str) -> Result<(), StepError> {
    if device.is_empty() {
        return Err(StepError::NoBlockDevice);
    }
    Ok(driver.disks().wait_for(device).await?)
}

pub async fn publish_block(
    driver: &dyn Driver,
    device: &Path,
    folder: &Path,
    target: &Path,
    read_only: bool,
) -> Result<(), StepError> {
    wait_for_block(driver, &device.to_string_lossy()).await?;
    let mut device = device.to_owned();
    if off_thread_within(driver.settings().timeout, &device, |device| {
        Ok(device.is_file())
    })
    .await?
    {
        device = loop_over(driver, &device, &folder.join(OVER_FILE), false).await?;
    }
    if read_only {
        device = loop_over(driver, &device, &folder.join(READ_ONLY), true).await?;
    }
    Ok(bind_with_timeout(driver, &device, target).await?)
}

async fn bind_with_timeout(
    driver: &dyn Driver,
    source: &Path,
    target: &Path,
) -> Result<(), HostError> {
    let source = source.to_owned();
    off_thread_within(driver.settings().timeout, target, move |target| {
        bind_file(&source, target)
    })
    .await
}

async fn loop_over(
    driver: &dyn Driver,
    device: &Path,
    alias: &Path,
    read_only: bool,
) -> Result<PathBuf, StepError> {
    bind_with_timeout(driver, device, alias).await?;
    let attach = move |alias: &Path| loop_device::attach(alias, read_only);
    Ok(off_thread_within(driver.settings().timeout, alias, attach).await?)
}

pub async fn grow_block(driver: &dyn Driver, device: &str, folder: &Path) -> Result<(), StepError> {
    driver.disks().refresh_size(device).await?;
    for own in own_loops(driver, folder).await? {
        driver
            .disks()
            .refresh_size(&own.path().to_string_lossy())
            .await?;
    }
    Ok(())
}

/// The kernel removes a loop device that is in use only when its last user closes it. The caller
/// must record [`own_loops`] first, and wait for them to disappear afterwards.
pub async fn release_block(driver: &dyn Driver, folder: &Path) -> Result<(), StepError> {
    for alias in [READ_ONLY, OVER_FILE].map(|alias| folder.join(alias)) {
        off_thread_within(driver.settings().timeout, &alias, loop_device::detach).await?;
        mount::unmount_all(&alias, Unmount::Detach)?;
        files::remove_file(&alias)?;
    }
    Ok(())
}

/// The loop devices that Flexor made for a block volume, from the lowest to the highest.
pub async fn own_loops(driver: &dyn Driver, folder: &Path) -> Result<Vec<BlockDevice>, HostError> {
    // This looks at the image, whose filesystem may not answer.
    let find = |folder: &Path| {
        let aliases = [OVER_FILE, READ_ONLY].iter();
        Ok(aliases
            .filter_map(|alias| loop_device::with_backing_path(&folder.join(alias)))
            .collect())
    };
    off_thread_within(driver.settings().timeout, folder, find).await
}

/// Whether a mount in a device folder is one of a block volume's bind mounts, and not a driver's
/// filesystem.
pub fn is_alias(point: &Path, folder: &Path) -> bool {
    [OVER_FILE, READ_ONLY]
        .iter()
        .any(|alias| folder.join(alias) == point)
}

fn bind_file(source: &Path, target: &Path) -> Result<(), HostError> {
    if mount::state(target)?.is_mount() {
        return Ok(());
    }
    files::create_folders(target.parent().unwrap_or(target), 0o750)?;
    std::fs::File::options()
        .append(true)
        .create(true)
        .open(target)
        .during("create", target)?;
    mount::bind(source, target)
}
