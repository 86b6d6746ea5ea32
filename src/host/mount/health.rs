//! Tells a dead filesystem from a slow one. A slow one may still write out its data, so only a dead
//! one may be unmounted when its driver refuses.

use std::{fmt, io, path::Path, time::Duration};

use rustix::io::Errno;

use super::{
    State,
    mountinfo::{self, Mount},
};
use crate::host::{HostError, disk::block_device::BlockDevice, mount, off_thread_within};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// These filesystems stop permanently after an error that they cannot repair while mounted.
const DISK_FILESYSTEMS: [&str; 5] = ["ext2", "ext3", "ext4", "xfs", "btrfs"];
/// These filesystems answer a `stat` from memory, so a probe would prove nothing.
const NEVER_PROBED: [&str; 7] = [
    "ext2", "ext3", "ext4", "btrfs", "tmpfs", "devtmpfs", "overlay",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The filesystem does not respond.
    Stalled,
    /// The filesystem returns an error that may be temporary, as when a server cannot be reached.
    Failing(Errno),
    /// The FUSE daemon has exited, or the server no longer has the share.
    Disconnected(Errno),
    /// The kernel has stopped the filesystem after an error on its disk.
    ShutDown,
}

impl Fault {
    /// Whether writes can no longer reach the storage.
    pub fn is_dead(self) -> bool {
        matches!(self, Self::Disconnected(_) | Self::ShutDown)
    }

    fn of_error(errno: Errno, mount: &Mount) -> Self {
        match errno {
            Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE | Errno::NOENT => {
                Self::Disconnected(errno)
            }
            _ if is_on_disk(mount) => Self::ShutDown,
            _ => Self::Failing(errno),
        }
    }
}

/// The text completes a sentence whose subject is the volume.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Stalled => f.write_str("does not answer: its daemon or its server has stalled"),
            Self::Failing(errno) => {
                write!(
                    f,
                    "gives errors, since its daemon or its server has a fault: {}",
                    io::Error::from(errno)
                )
            }
            Self::Disconnected(errno) => {
                write!(
                    f,
                    "is broken, since its daemon or its server has gone: {}",
                    io::Error::from(errno)
                )
            }
            Self::ShutDown => f.write_str(
                "is broken, since the kernel has stopped its filesystem: see dmesg on the node",
            ),
        }
    }
}

pub fn is_on_disk(mount: &Mount) -> bool {
    DISK_FILESYSTEMS.contains(&&*mount.fs_type)
}

pub fn needs_probe(mount: &Mount) -> bool {
    !NEVER_PROBED.contains(&&*mount.fs_type)
}

/// Whether the kernel has stopped this mount's filesystem. This reads only the mount table and sysfs.
pub fn is_shut_down(mount: &Mount, table: &[Mount]) -> bool {
    let has = |option| mount.has_fs_option(option);
    // Older kernels, and btrfs, only make the filesystem read-only, while its first mount still
    // says `rw`. Later mounts prove nothing, because the kubelet clears `ro` on a subPath's bind
    // mount.
    let was_writable = || {
        table
            .iter()
            .find(|other| other.device == mount.device)
            .is_some_and(|first| first.has_option("rw"))
    };
    is_on_disk(mount)
        && (["abort", "emergency_ro", "shutdown"].into_iter().any(has)
            || has("ro") && was_writable()
            // Older kernels stop ext4 on an unplugged disk with no sign in the mount table.
            || BlockDevice::is_unplugged(mount))
}

/// Queries each filesystem, and so can hang. If there are several faults, a temporary one is
/// returned rather than a permanent one.
pub fn probe(mounts: &[Mount]) -> Result<Option<Fault>, HostError> {
    let mut faults = vec![];
    for mount in mounts {
        if let State::Broken(errno) = mount::probe(&mount.point)? {
            faults.push(Fault::of_error(errno, mount));
        }
    }
    Ok(faults.into_iter().min_by_key(|fault| fault.is_dead()))
}

/// Returns the fault of the disk filesystems at or beneath the folder. These answer from memory, so
/// this cannot hang.
pub fn disk_fault(folder: &Path) -> Result<Option<Fault>, HostError> {
    let mounts = mountinfo::under(folder)?;
    // A probe reaches the topmost mount, which may be of another kind.
    let topmost = mounts.iter().rfind(|mount| mount.point == folder);
    let gives_errors =
        topmost.is_some_and(is_on_disk) && matches!(mount::probe(folder), Ok(State::Broken(_)));
    let mut is_stopped = gives_errors;
    for mount in mounts.iter().filter(|mount| is_on_disk(mount)) {
        is_stopped |= is_shut_down(mount, &[mountinfo::oldest(mount)?]);
    }
    Ok(is_stopped.then_some(Fault::ShutDown))
}

/// Returns the fault of the filesystems at or beneath the folder. Waits up to ten seconds for them
/// to respond.
pub async fn fault(folder: &Path) -> Option<Fault> {
    let look = |folder: &Path| Ok(probe(&mountinfo::under(folder)?)?.or(disk_fault(folder)?));
    off_thread_within(PROBE_TIMEOUT, folder, look)
        .await
        .unwrap_or_else(|error| (error.kind() == io::ErrorKind::TimedOut).then_some(Fault::Stalled))
}

pub async fn is_dead(folder: &Path) -> bool {
    fault(folder).await.is_some_and(Fault::is_dead)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(options: &str, fs_type: &str, fs_options: &str) -> Mount {
        let [options, fs_type, fs_options] = [options, fs_type, fs_options].map(str::to_owned);
        Mount {
            device: "0:7".into(),
            options,
            fs_type,
            fs_options,
            ..Mount::default()
        }
    }

    #[test]
    fn a_stopped_filesystem_is_detected_on_old_and_new_kernels() {
        for (options, fs_type, fs_options, expected) in [
            ("rw", "ext4", "rw,errors=remount-ro", false),
            ("rw", "ext4", "rw,abort,emergency_ro", true),
            ("ro", "ext4", "rw,shutdown", true),
            ("rw,noatime", "ext4", "ro", true),
            ("rw", "btrfs", "ro,subvol=/", true),
            ("ro", "ext4", "ro", false),
            ("rw", "squashfs", "ro", false),
        ] {
            let table = [mount(options, fs_type, fs_options)];
            assert_eq!(is_shut_down(&table[0], &table), expected, "{table:?}");
        }
        let [reader, device] = [mount("ro", "ext4", "ro"), mount("rw", "ext4", "ro")];
        assert!(is_shut_down(&reader, &[device.clone(), reader.clone()]));
        let sub_path = device;
        assert!(!is_shut_down(&sub_path, &[reader, sub_path.clone()]));
    }

    #[test]
    fn a_filesystem_whose_disk_has_gone_is_stopped() {
        let table = [Mount {
            device: "4095:1048575".into(),
            ..mount("rw", "ext4", "rw")
        }];
        assert!(is_shut_down(&table[0], &table));
    }

    #[test]
    fn a_server_that_may_come_back_is_not_dead() {
        for (fs_type, errno, expected) in [
            ("nfs4", Errno::IO, false),
            ("nfs4", Errno::TIMEDOUT, false),
            ("cifs", Errno::HOSTDOWN, false),
            ("fuse.s3fs", Errno::IO, false),
            ("fuse.s3fs", Errno::NOTCONN, true),
            ("nfs4", Errno::STALE, true),
            ("xfs", Errno::IO, true),
        ] {
            assert_eq!(
                Fault::of_error(errno, &mount("rw", fs_type, "rw")).is_dead(),
                expected,
                "{fs_type} {errno}"
            );
        }
        assert!(!Fault::Stalled.is_dead());
    }
}
