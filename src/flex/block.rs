//! `volumeMode: Block`: the attached device itself, bound onto the target.
//!
//! A regular file needs a loop device to be a device, and a read-only volume needs one to be read-only, since
//! a read-only bind of a device node still lets writes through. Each loop device stands over a bind in the
//! volume's device folder, and that path is what tells it from other people's.

use std::path::{Path, PathBuf};

use super::{FlexError, driver::Caller};
use crate::host::{
    During, HostError,
    block_device::BlockDevice,
    files, loop_device,
    mount::{self, Unmount},
    off_thread_within,
};

const OVER_FILE: &str = "file";
const READ_ONLY: &str = "read-only";

impl Caller {
    pub async fn wait_for_block(&self, device: &str) -> Result<(), FlexError> {
        if device.is_empty() {
            return Err(FlexError::NoBlockDevice);
        }
        Ok(self.disks().wait_for(device).await?)
    }

    pub async fn publish_block(
        &self,
        device: &Path,
        folder: &Path,
        target: &Path,
        read_only: bool,
    ) -> Result<(), FlexError> {
        self.wait_for_block(&device.to_string_lossy()).await?;
        let mut device = device.to_owned();
        if off_thread_within(self.driver.timeout, &device, |device| Ok(device.is_file())).await? {
            device = self.loop_over(&device, &folder.join(OVER_FILE), false).await?;
        }
        if read_only {
            device = self.loop_over(&device, &folder.join(READ_ONLY), true).await?;
        }
        Ok(self.bind_file(&device, target).await?)
    }

    async fn bind_file(&self, source: &Path, target: &Path) -> Result<(), HostError> {
        let source = source.to_owned();
        off_thread_within(self.driver.timeout, target, move |target| bind_file(&source, target)).await
    }

    async fn loop_over(&self, device: &Path, alias: &Path, read_only: bool) -> Result<PathBuf, FlexError> {
        self.bind_file(device, alias).await?;
        Ok(self.disks().attach_loop(alias, read_only).await?)
    }

    pub async fn grow_block(&self, device: &str, folder: &Path) -> Result<(), FlexError> {
        self.disks().refresh_size(device).await?;
        for own in own_loops::<Vec<_>>(folder) {
            self.disks().refresh_size(&own.path().to_string_lossy()).await?;
        }
        Ok(())
    }

    /// A loop device that is in use goes only with its last user. The caller has noted [`own_loops`], and waits
    /// for them.
    pub async fn release_block(&self, folder: &Path) -> Result<(), FlexError> {
        for alias in [READ_ONLY, OVER_FILE].map(|alias| folder.join(alias)) {
            self.disks().detach_loop(&alias).await?;
            mount::unmount_all(&alias, Unmount::Detach)?;
            files::remove_file(&alias)?;
        }
        Ok(())
    }
}

/// The loop devices that Flexor made for a block volume, from the lowest to the highest.
pub fn own_loops<T: FromIterator<BlockDevice>>(folder: &Path) -> T {
    [OVER_FILE, READ_ONLY]
        .iter()
        .filter_map(|alias| loop_device::with_backing_path(&folder.join(alias)))
        .collect()
}

/// Whether a mount in a device folder is a block volume's, and no driver's filesystem.
pub fn is_alias(point: &Path, folder: &Path) -> bool {
    [OVER_FILE, READ_ONLY].iter().any(|alias| folder.join(alias) == point)
}

fn bind_file(source: &Path, target: &Path) -> Result<(), HostError> {
    if mount::state(target)?.is_mount() {
        return Ok(());
    }
    files::create_folders(target.parent().unwrap_or(target), 0o750)?;
    std::fs::File::options().append(true).create(true).open(target).during("create", target)?;
    mount::bind(source, target)
}
