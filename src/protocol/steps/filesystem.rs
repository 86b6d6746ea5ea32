//! Checks, mounts and grows a device's filesystem, for a driver that does not support
//! `mountdevice`.

use std::path::Path;

use super::unmount::detach_mount_copies;
use crate::{
    host::{
        disk::{
            self, Content, DiskError, block_device, disk_set::DiskSet, loop_device::TemporaryLoop,
        },
        files,
        mount::{mountinfo, selinux, unmount},
        off_thread_within,
    },
    protocol::{StepError, driver::Driver},
    state::volume::VolumeSpec,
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

/// Decides whether the device can be mounted, and whether it must be formatted first. With
/// `assume_blank`, data that has no signature counts as blank.
pub async fn plan_filesystem(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    device: &str,
    assume_blank: bool,
) -> Result<FilesystemPlan, StepError> {
    driver.disks().wait_for(device).await?;
    plan(
        driver.disks().content(device).await?,
        volume,
        device,
        assume_blank,
    )
}

/// Checks, mounts and grows the filesystem. If growing fails, the filesystem stays mounted and the
/// result is `Ok(Some(error))`.
pub async fn mount_filesystem(
    driver: &dyn Driver,
    filesystem: &Filesystem<'_>,
    is_volume_folder: impl Fn(&Path) -> bool,
) -> Result<Option<DiskError>, StepError> {
    let (
        disks,
        &Filesystem {
            device,
            folder,
            fs_type,
            options,
            access,
        },
    ) = (driver.disks(), filesystem);
    // Another volume on this node may name the same device. The kernel shares one filesystem
    // between both mounts, and refuses the second mount if only one of the two is writable.
    let busy = DiskSet::named(device.as_ref(), false).await?.busy().await?;
    let mut mounts = block_device::mounts_of(&busy)?
        .into_iter()
        .map(|(_, mount)| mount);
    let other = mounts.find(|mount| is_volume_folder(&mount.point));
    if fs_type == "btrfs" {
        disks
            .separate_btrfs_copy(device, access == Access::Writable)
            .await?;
    }
    if access != Access::Writable {
        return match other.is_some_and(|other| !other.has_fs_option("ro")) {
            // The pod's own mount is read-only in any case.
            true => Ok(disks
                .mount(device, folder, fs_type, options)
                .await
                .map(|()| None)?),
            false => mount_read_only(driver, filesystem, busy.is_empty())
                .await
                .map(|()| None),
        };
    }
    if let Some(other) = other.filter(|other| other.has_fs_option("ro")) {
        disks.remount_writable(&other.point).await?;
    }
    disks.check(device, fs_type).await?;
    disks.mount(device, folder, fs_type, options).await?;
    match grow_to_device_size(driver, device, folder).await {
        Err(error) if fs_type.starts_with("ext") && busy.is_empty() => {
            grow_offline(driver, filesystem, error).await
        }
        outcome => Ok(outcome.err()),
    }
}

async fn mount_read_only(
    driver: &dyn Driver,
    filesystem: &Filesystem<'_>,
    is_unused: bool,
) -> Result<(), StepError> {
    let &Filesystem {
        device,
        folder,
        fs_type,
        options,
        access,
    } = filesystem;
    // `mount` would give an image a read-only loop device, which can never be made writable.
    let mut writable = None;
    if access == Access::ReadOnlyForNow && is_unused {
        let image = files::resolve(device.as_ref()).await?;
        writable = off_thread_within(
            driver.settings().timeout,
            &image,
            TemporaryLoop::unless_present,
        )
        .await?;
    }
    let source = writable
        .as_ref()
        .map_or(device.into(), |own| own.path.to_string_lossy());
    // If a later pod writes, the container runtime has to relabel the files. An SELinux label for
    // the whole mount would prevent that.
    let is_labelled =
        access != Access::ReadOnly || options.iter().any(|option| option.contains("context="));
    let label = selinux::mount_option(None).filter(|_| !is_labelled);
    let options = [options, &["ro".to_owned()], label.as_slice()].concat();
    Ok(driver
        .disks()
        .mount(&source, folder, fs_type, &options)
        .await?)
}

/// Grows the filesystem that is mounted on the folder, if its device has room for that.
pub async fn grow_to_device_size(
    driver: &dyn Driver,
    device: &str,
    folder: &Path,
) -> Result<(), DiskError> {
    match mountinfo::at(folder)? {
        Some(mount)
            if driver
                .disks()
                .has_room_to_grow(device, &mount.fs_type)
                .await? =>
        {
            driver.disks().grow(folder).await
        }
        _ => Ok(()),
    }
}

/// Growing a mounted ext filesystem needs `CAP_SYS_RESOURCE` and a kernel that supports its
/// features. Growing it unmounted needs neither, but is slower, so it is the second choice.
async fn grow_offline(
    driver: &dyn Driver,
    filesystem: &Filesystem<'_>,
    online_error: DiskError,
) -> Result<Option<DiskError>, StepError> {
    let (
        disks,
        &Filesystem {
            device,
            folder,
            fs_type,
            options,
            ..
        },
    ) = (driver.disks(), filesystem);
    unmount::safely(folder, driver.settings().timeout).await?;
    detach_mount_copies(driver, folder).await?;
    DiskSet::named(device.as_ref(), false)
        .await?
        .settle(|_| false)
        .await?;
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

fn plan(
    content: Content,
    volume: &VolumeSpec,
    device: &str,
    assume_blank: bool,
) -> Result<FilesystemPlan, StepError> {
    let asked = volume.fs_type.trim().to_lowercase();
    // The filesystem type becomes part of a command's name.
    if !asked.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(StepError::InvalidFsType(volume.fs_type.clone()));
    }
    let wanted = if asked.is_empty() {
        DEFAULT_FS_TYPE
    } else {
        &asked
    }
    .to_owned();
    let (found, remedy) = match content {
        Content::Filesystem(found) if asked.is_empty() || found == asked => {
            return Ok(FilesystemPlan {
                fs_type: found,
                needs_format: false,
            });
        }
        Content::Filesystem(found) => (
            format!("a filesystem of type {found}"),
            "set fsType to match, or use a blank device",
        ),
        Content::Other(found) => (
            found,
            "use a blank device, or have the driver name the right partition",
        ),
        Content::Unknown if !assume_blank => (
            "data of no known kind".to_owned(),
            "if the disk is new and only not zeroed, set the volume attribute flexor.dev/assume-blank to \"true\"",
        ),
        Content::Blank | Content::Unknown if volume.read_only => {
            return Err(StepError::BlankAndReadOnly {
                device: device.to_owned(),
            });
        }
        Content::Blank | Content::Unknown => {
            return Ok(FilesystemPlan {
                fs_type: wanted,
                needs_format: true,
            });
        }
    };
    Err(StepError::WrongContent {
        device: device.to_owned(),
        found,
        wanted,
        remedy,
    })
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
            (
                Content::Other("a gpt partition table".into()),
                "",
                false,
                true,
                None,
            ),
            (Content::Unknown, "", false, false, None),
            (Content::Unknown, "", false, true, Some(("ext4", true))),
        ] {
            let volume = VolumeSpec {
                fs_type: fs_type.into(),
                read_only,
                ..Default::default()
            };
            let planned = plan(content.clone(), &volume, "/dev/a", assume_blank).ok();
            let expected = expected.map(|(fs_type, needs_format)| FilesystemPlan {
                fs_type: fs_type.into(),
                needs_format,
            });
            assert_eq!(planned, expected, "{content:?} as {fs_type:?}");
        }
    }
}
