//! An attached volume's device, and its one mount on the node.

use std::{os::unix::fs::FileTypeExt, path::Path};

use super::{FlexError, driver::Caller, options::VolumeSpec};
use crate::host::{files, mountinfo, off_thread_within};

/// What `mountdevice` left for Flexor to do.
#[derive(Debug, PartialEq)]
pub enum DeviceMount {
    Done,
    /// The driver does not support the call: [`Caller::plan_filesystem`] comes next.
    Fallback,
}

impl Caller {
    /// Returns the device to use from here on.
    pub async fn wait_for_attach(&self, volume: &VolumeSpec, device: &str) -> Result<String, FlexError> {
        let answer = self.call(&["waitforattach", device, &volume.json()]).await?;
        Ok(answer.map_or_else(|| device.to_owned(), |answer| answer.reply.device))
    }

    /// Success is not verified: many drivers answer it here and do the work in `mount`.
    pub async fn mount_device(
        &self,
        volume: &VolumeSpec,
        folder: &Path,
        device: &str,
    ) -> Result<DeviceMount, FlexError> {
        files::create_folders(folder, 0o750)?;
        let answer = self.call(&["mountdevice", &folder.to_string_lossy(), device, &volume.json()]).await?;
        Ok(if answer.is_none() && !device.is_empty() { DeviceMount::Fallback } else { DeviceMount::Done })
    }

    /// `mounted` is the folder that the driver's `mount` was given.
    pub async fn expand_filesystem(
        &self,
        volume: &VolumeSpec,
        device: &str,
        mounted: &Path,
        new: i64,
        old: i64,
    ) -> Result<(), FlexError> {
        let arguments = [
            "expandfs",
            &volume.json(),
            device,
            &mounted.to_string_lossy(),
            &new.to_string(),
            &old.to_string(),
        ];
        let named = device.to_owned();
        // Not a FUSE or network filesystem, and not the node's own under a bound folder. The source of a FUSE
        // mount may be any path, even one that never answers.
        let is_own_disk = move |mounted: &Path| {
            let Some(mount) = mountinfo::at(mounted)? else { return Ok(false) };
            let is_disk = mount.source.metadata().is_ok_and(|source| source.file_type().is_block_device());
            let is_named = || mount.source.canonicalize().ok() == Path::new(&named).canonicalize().ok();
            Ok(is_disk && !named.is_empty() && (mount.root == Path::new("/") || is_named()))
        };
        if self.call(&arguments).await?.is_none()
            && off_thread_within(self.driver.timeout, mounted, is_own_disk).await?
        {
            self.disks().grow(mounted).await?;
        }
        Ok(())
    }
}
