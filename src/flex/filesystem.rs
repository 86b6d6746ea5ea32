//! Flexor's own mount of a device, for a driver that does not support `mountdevice`.

use std::path::Path;

use super::{FlexError, driver::Caller, options::VolumeSpec};
use crate::host::{
    disk::{self, Content, DiskError},
    disk_set::DiskSet,
    files,
    loop_device::TemporaryLoop,
    mountinfo, off_thread_within, selinux, unmount,
};

const DEFAULT_FS_TYPE: &str = "ext4";

#[derive(Debug, PartialEq)]
pub struct FilesystemPlan {
    pub fs_type: String,
    pub needs_format: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadOnly,
    /// This pod only reads, but a later pod on the node may write.
    ReadOnlyForNow,
    Writable,
}

/// A device, and how to mount it.
pub struct Filesystem<'a> {
    pub device: &'a str,
    pub folder: &'a Path,
    pub fs_type: &'a str,
    pub options: &'a [String],
    pub access: Access,
}

impl Caller {
    /// Decides whether the device may be mounted, or formatted first. With `assume_blank`, data that has no
    /// signature counts as blank.
    pub async fn plan_filesystem(
        &self,
        volume: &VolumeSpec,
        device: &str,
        assume_blank: bool,
    ) -> Result<FilesystemPlan, FlexError> {
        self.disks().wait_for(device).await?;
        plan(self.disks().content(device).await?, volume, device, assume_blank)
    }

    /// Checks, mounts and grows the filesystem. A filesystem that could not be grown is still mounted, and the
    /// result is then the reason.
    pub async fn mount_filesystem(
        &self,
        filesystem: &Filesystem<'_>,
        is_volume_folder: impl Fn(&Path) -> bool,
    ) -> Result<Option<DiskError>, FlexError> {
        let (disks, &Filesystem { device, folder, fs_type, options, access }) = (self.disks(), filesystem);
        // Another volume on this node may name the same device. The kernel gives both one filesystem, and
        // refuses a second mount that differs from it in being writable.
        let busy = DiskSet::named(device.as_ref(), false).await?.busy().await?;
        let mut mounts = mountinfo::of_devices(&busy)?.into_iter().map(|(_, mount)| mount);
        let other = mounts.find(|mount| is_volume_folder(&mount.point));
        if fs_type == "btrfs" {
            disks.separate_btrfs_copy(device, access == Access::Writable).await?;
        }
        if access != Access::Writable {
            return match other.is_some_and(|other| !other.has_fs_option("ro")) {
                // The pod's own mount is read-only in any case.
                true => Ok(disks.mount(device, folder, fs_type, options).await.map(|()| None)?),
                false => self.mount_read_only(filesystem, busy.is_empty()).await.map(|()| None),
            };
        }
        if let Some(other) = other.filter(|other| other.has_fs_option("ro")) {
            disks.remount_writable(&other.point).await?;
        }
        disks.check(device, fs_type).await?;
        disks.mount(device, folder, fs_type, options).await?;
        match self.fill_device(device, folder).await {
            Err(error) if fs_type.starts_with("ext") && busy.is_empty() => {
                self.grow_offline(filesystem, error).await
            }
            outcome => Ok(outcome.err()),
        }
    }

    async fn mount_read_only(&self, filesystem: &Filesystem<'_>, is_unused: bool) -> Result<(), FlexError> {
        let &Filesystem { device, folder, fs_type, options, access } = filesystem;
        // `mount` would give an image a read-only loop device, which can never be made writable.
        let mut writable = None;
        if access == Access::ReadOnlyForNow && is_unused {
            let image = files::resolve(device.as_ref()).await?;
            writable = off_thread_within(self.driver.timeout, &image, TemporaryLoop::unless_present).await?;
        }
        let source = writable.as_ref().map_or(device.into(), |own| own.path.to_string_lossy());
        // A later writer would have the runtime relabel the files, which a label for the whole mount prevents.
        let is_labelled =
            access != Access::ReadOnly || options.iter().any(|option| option.contains("context="));
        let label = selinux::mount_option(None).filter(|_| !is_labelled);
        let options = [options, &["ro".to_owned()], label.as_slice()].concat();
        Ok(self.disks().mount(&source, folder, fs_type, &options).await?)
    }

    /// Grows the filesystem that is mounted on the folder, if its device has room for that.
    pub async fn fill_device(&self, device: &str, folder: &Path) -> Result<(), DiskError> {
        match mountinfo::at(folder)? {
            Some(mount) if self.disks().has_room_to_grow(device, &mount.fs_type).await? => {
                self.disks().grow(folder).await
            }
            _ => Ok(()),
        }
    }

    /// Growing a mounted ext filesystem needs `CAP_SYS_RESOURCE` and a kernel that supports its features.
    /// Growing it unmounted needs neither, but is slower, so it is the second choice.
    async fn grow_offline(
        &self,
        filesystem: &Filesystem<'_>,
        online_error: DiskError,
    ) -> Result<Option<DiskError>, FlexError> {
        let (disks, &Filesystem { device, folder, fs_type, options, .. }) = (self.disks(), filesystem);
        unmount::safely(folder, self.driver.timeout).await?;
        self.drop_copies(folder).await?;
        DiskSet::named(device.as_ref(), false).await?.settle(|_| false).await?;
        let failure = match disk::is_in_use(device).await? {
            true => Some(online_error),
            false => match disks.grow_unmounted(device).await {
                Err(error @ DiskError::Damaged { .. }) => return Err(error.into()),
                outcome => outcome.err(),
            },
        };
        disks.mount(device, folder, fs_type, options).await?;
        Ok(failure)
    }
}

fn plan(
    content: Content,
    volume: &VolumeSpec,
    device: &str,
    assume_blank: bool,
) -> Result<FilesystemPlan, FlexError> {
    let asked = volume.fs_type.trim().to_lowercase();
    // It becomes part of a command's name.
    if !asked.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(FlexError::InvalidFsType(volume.fs_type.clone()));
    }
    let wanted = if asked.is_empty() { DEFAULT_FS_TYPE } else { &asked }.to_owned();
    let (found, remedy) = match content {
        Content::Filesystem(found) if asked.is_empty() || found == asked => {
            return Ok(FilesystemPlan { fs_type: found, needs_format: false });
        }
        Content::Filesystem(found) => {
            (format!("a filesystem of type {found}"), "set fsType to match, or use a blank device")
        }
        Content::Other(found) => (found, "use a blank device, or have the driver name the right partition"),
        Content::Unknown if !assume_blank => (
            "data of no known kind".to_owned(),
            "if the disk is new and only not zeroed, set the volume attribute flexor.dev/assume-blank to \"true\"",
        ),
        Content::Blank | Content::Unknown if volume.read_only => {
            return Err(FlexError::BlankAndReadOnly { device: device.to_owned() });
        }
        Content::Blank | Content::Unknown => {
            return Ok(FilesystemPlan { fs_type: wanted, needs_format: true });
        }
    };
    Err(FlexError::WrongContent { device: device.to_owned(), found, wanted, remedy })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_writable_device_is_formatted() {
        let xfs = || Content::Filesystem("xfs".into());
        for (content, fs_type, read_only, assume_blank, expected) in [
            (Content::Blank, "", false, false, Some(("ext4", true))),
            (Content::Blank, "XFS", false, false, Some(("xfs", true))),
            (Content::Blank, "", true, false, None),
            (Content::Blank, "x/../../bin/sh", false, false, None),
            (xfs(), "", false, true, Some(("xfs", false))),
            (xfs(), "xfs", true, false, Some(("xfs", false))),
            (xfs(), "ext4", false, true, None),
            (Content::Other("a gpt partition table".into()), "", false, true, None),
            (Content::Unknown, "", false, false, None),
            (Content::Unknown, "", false, true, Some(("ext4", true))),
        ] {
            let volume = VolumeSpec { fs_type: fs_type.into(), read_only, ..Default::default() };
            let planned = plan(content.clone(), &volume, "/dev/a", assume_blank).ok();
            let expected = expected
                .map(|(fs_type, needs_format)| FilesystemPlan { fs_type: fs_type.into(), needs_format });
            assert_eq!(planned, expected, "{content:?} as {fs_type:?}");
        }
    }
}
