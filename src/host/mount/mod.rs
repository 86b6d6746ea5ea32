//! Mounts and unmounts filesystems. Paths must be canonical, and a function may block on a dead
//! filesystem unless its comment says otherwise.

pub mod health;
pub mod mount_tree;
pub mod mountinfo;
pub mod ownership;
pub mod selinux;
pub mod unmount;

use std::{
    ffi::CString,
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, DirEntry, Mode, OFlags, StatxFlags},
    io::Errno,
    mount::{MountFlags, MountPropagationFlags as Propagation, UnmountFlags},
};

use super::{During, HostError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Missing,
    NotMounted,
    Mounted,
    /// Mounted, but the filesystem answers with an error, as FUSE does once its daemon has died.
    /// Only [`probe`] finds this.
    Broken(Errno),
}

impl State {
    pub fn is_mount(self) -> bool {
        matches!(self, Self::Mounted | Self::Broken(_))
    }
}

/// Returns the path's mount state without a call to a filesystem that is mounted there. A stalled or
/// dead filesystem is reported as `Mounted`.
///
/// A `stat` cannot do that. CIFS waits for its server even when it is asked for cached attributes.
pub fn state(path: &Path) -> Result<State, HostError> {
    match open_unless_mounted(path) {
        Ok(None) => Ok(State::Mounted),
        Ok(Some(_)) => Ok(State::NotMounted),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(State::Missing),
        // The path lies inside another mount, which is dead or denies access.
        Err(_) if mountinfo::at(path)?.is_some() => Ok(State::Mounted),
        Err(error) => Err(error).during("inspect", path),
    }
}

/// Whether anything is mounted at or beneath a folder of Flexor's or the kubelet's.
///
/// Reading the mount table takes time for each mount on the node. So it is read only if the folder
/// is not a mount point and has entries, which is rare. A mount that is hidden by a later one on a
/// parent of the folder is not found, and Flexor never makes such a mount.
pub fn exists_under(folder: &Path) -> Result<bool, HostError> {
    // The descriptor refers to the folder itself, even if a filesystem is mounted on it meanwhile.
    let has_entries = |folder: OwnedFd| -> io::Result<bool> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(rustix::fs::openat(folder, ".", flags, Mode::empty())?)?;
        let is_dot = |entry: &DirEntry| [c".", c".."].contains(&entry.file_name());
        Ok(entries
            .into_iter()
            .any(|entry| !entry.is_ok_and(|entry| is_dot(&entry))))
    };
    match open_unless_mounted(folder).map(|folder| folder.map(has_entries)) {
        Ok(None) => Ok(true),
        Ok(Some(Ok(false))) => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        _ => Ok(!mountinfo::under(folder)?.is_empty()),
    }
}

/// Returns a descriptor for the path, or `None` if it is a mount point. `O_PATH` does not open the
/// file.
fn open_unless_mounted(path: &Path) -> io::Result<Option<OwnedFd>> {
    let open = |path: &Path, flags| {
        rustix::fs::open(path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    };
    let own = open(path, OFlags::NOFOLLOW)?;
    let Some(parent) = path.parent() else {
        return Ok(None);
    };
    Ok((mount_id(&own)? == mount_id(&open(parent, OFlags::empty())?)?).then_some(own))
}

/// Returns the line of `/proc` that identifies the mount on which a file lies.
pub(super) fn mount_id(file: &OwnedFd) -> io::Result<String> {
    // The caller must not take a missing /proc for a missing path.
    let details = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()))
        .map_err(io::Error::other)?;
    let line = details.lines().find(|line| line.starts_with("mnt_id:"));
    Ok(line.ok_or(io::ErrorKind::Unsupported)?.to_owned())
}

/// Like [`state`], but also asks the filesystem itself, and so can hang.
pub fn probe(path: &Path) -> Result<State, HostError> {
    let flags = AtFlags::STATX_FORCE_SYNC | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    // NFS answers from memory if it is asked for the type alone.
    let answer = rustix::fs::statx(CWD, path, flags, StatxFlags::TYPE | StatxFlags::MODE);
    Ok(match (state(path)?, answer) {
        // FUSE denies even root access to another user's mount. That is not a fault.
        (State::Mounted, Err(errno)) if errno != Errno::ACCESS => State::Broken(errno),
        (state, _) => state,
    })
}

/// Mounts a tmpfs with `nodev` and `nosuid`, and with `noswap` if the kernel supports it. `label`
/// is an SELinux option. It is left out if the node's policy does not know its type.
pub fn tmpfs(target: &Path, size: u64, mode: u32, label: Option<&str>) -> Result<(), HostError> {
    let mount = |more: &str| -> io::Result<()> {
        let options = CString::new(format!("size={size},mode={mode:o}{more}"))?;
        Ok(rustix::mount::mount(
            "tmpfs",
            target,
            "tmpfs",
            MountFlags::NODEV | MountFlags::NOSUID,
            &*options,
        )?)
    };
    let is_unknown = |outcome: &io::Result<()>| {
        outcome
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
    };
    let labels = label
        .map(|label| format!(",{label}"))
        .into_iter()
        .chain([String::new()]);
    let choices = labels.flat_map(|label| [format!("{label},noswap"), label]);
    (choices
        .map(|options| mount(&options))
        .find(|outcome| !is_unknown(outcome)))
    .unwrap_or(Err(Errno::INVAL.into()))
    .during("mount a tmpfs on", target)
}

pub fn is_tmpfs(folder: impl AsFd) -> bool {
    rustix::fs::fstatfs(folder).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord)
}

/// Binds `source`, and the mounts beneath it, onto `target`.
pub fn bind(source: &Path, target: &Path) -> Result<(), HostError> {
    rustix::mount::mount_bind_recursive(source, target).during("bind", source)
}

/// Lets mount events propagate from the source to a bind mount, but not back. Unmounting the bind
/// then leaves the source's nested mounts alone. The bind stays shared with containers.
pub fn stop_propagation_to_source(target: &Path) -> Result<(), HostError> {
    reset_propagation(target, Propagation::DOWNSTREAM)
}

/// Stops all propagation to and from the mounts at and beneath the path.
pub fn make_private(point: &Path) -> Result<(), HostError> {
    rustix::mount::mount_change(point, Propagation::PRIVATE | Propagation::REC)
        .during("set the propagation of", point)
}

fn reset_propagation(target: &Path, towards_source: Propagation) -> Result<(), HostError> {
    [towards_source, Propagation::SHARED]
        .into_iter()
        .try_for_each(|kind| rustix::mount::mount_change(target, kind | Propagation::REC))
        .during("set the propagation of", target)
}

/// Makes every mount at or beneath a bind mount read-only, and keeps its other restrictions.
/// Propagation from the source stops, because the source's later mounts would arrive writable.
pub fn make_read_only(target: &Path) -> Result<(), HostError> {
    reset_propagation(target, Propagation::PRIVATE)?;
    (mountinfo::under(target)?.iter())
        .filter(|mount| !mount.has_option("ro"))
        .try_for_each(|mount| remount_bind(&mount.point, |option| mount.has_option(option), true))
}

/// Makes one mount read-only or writable, and keeps its other restrictions. This queries the
/// filesystem, and leaves its other mounts as they are.
pub fn set_read_only(point: &Path, is_read_only: bool) -> Result<(), HostError> {
    let flags = rustix::fs::statvfs(point)
        .during("inspect", point)?
        .f_flag
        .bits();
    let has_option = |name: &str| {
        RESTRICTIONS
            .iter()
            .any(|(own, _, bit)| *own == name && flags & bit != 0)
    };
    remount_bind(point, has_option, is_read_only)
}

/// Each restriction as the mount table, `mount` and `statvfs` write it.
const RESTRICTIONS: [(&str, MountFlags, u64); 4] = [
    ("nosuid", MountFlags::NOSUID, 0x2),
    ("nodev", MountFlags::NODEV, 0x4),
    ("noexec", MountFlags::NOEXEC, 0x8),
    ("nosymfollow", MountFlags::NOSYMFOLLOW, 0x2000),
];

fn remount_bind(
    point: &Path,
    has_option: impl Fn(&str) -> bool,
    is_read_only: bool,
) -> Result<(), HostError> {
    let kept = RESTRICTIONS
        .into_iter()
        .filter(|(name, ..)| has_option(name));
    let mut flags = kept.map(|(_, flag, _)| flag).collect::<MountFlags>() | MountFlags::BIND;
    flags.set(MountFlags::RDONLY, is_read_only);
    let action = if is_read_only {
        "make read-only"
    } else {
        "make writable"
    };
    rustix::mount::mount_remount(point, flags, "").during(action, point)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unmount {
    /// Fails while the mount is in use.
    Gently,
    /// Detaches a mount that is in use. Its filesystem lives on until its last user has gone.
    Detach,
    /// Also aborts pending requests, for every user of the filesystem, and so discards their
    /// writes.
    Force,
}

/// Detaches the topmost mount at the path, and those beneath it.
pub fn detach(path: &Path) -> Result<(), HostError> {
    rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
        .during("unmount", path)
}

/// Unmounts the topmost mount at the path, unless it is in use or has mounts beneath it.
pub fn unmount_top(path: &Path) -> Result<(), HostError> {
    rustix::mount::unmount(path, UnmountFlags::NOFOLLOW).during("unmount", path)
}

/// Unmounts everything at or beneath the path, innermost first.
pub fn unmount_all(path: &Path, how: Unmount) -> Result<(), HostError> {
    let unmount =
        |point: &Path, flags| match rustix::mount::unmount(point, flags | UnmountFlags::NOFOLLOW) {
            // Propagation has already unmounted this mount, or another mount hides it until the
            // next round.
            Err(Errno::INVAL | Errno::NOENT) => Ok(()),
            outcome => outcome.during("unmount", point),
        };
    // Most folders have a single mount, which needs no look at the mount table. If this fails, the
    // loop tries again and reports why.
    if how == Unmount::Gently {
        let _ = unmount(path, UnmountFlags::empty());
    }
    if !exists_under(path)? {
        return Ok(());
    }
    for _ in 0..16 {
        let mut mounts = mountinfo::under(path)?;
        if mounts.is_empty() {
            return Ok(());
        }
        if how == Unmount::Gently {
            mounts.reverse();
        } else {
            // Keep only the outermost mounts. Detaching them also detaches nested mounts, and needs
            // no lookup through a filesystem that may be dead.
            let all = mounts.clone();
            mounts.retain(|inner| {
                !all.iter()
                    .any(|m| inner.point != m.point && inner.point.starts_with(&m.point))
            });
        }
        for mount in &mounts {
            match how {
                Unmount::Gently => unmount(&mount.point, UnmountFlags::empty()),
                Unmount::Detach => unmount(&mount.point, UnmountFlags::DETACH),
                Unmount::Force => unmount(&mount.point, UnmountFlags::FORCE)
                    .or_else(|_| unmount(&mount.point, UnmountFlags::DETACH)),
            }?;
        }
    }
    Err(Errno::BUSY).during("unmount everything beneath", path)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub total: u64,
    pub available: u64,
    pub used: u64,
}

impl Usage {
    /// A filesystem refuses writes a little before its last block.
    pub fn is_full(&self) -> bool {
        self.available < (self.total / 200).clamp(1 << 20, 64 << 20)
    }
}

/// Returns the filesystem's usage in bytes and in inodes, in that order.
pub fn usage(path: &Path) -> Result<(Usage, Usage), HostError> {
    let fs = rustix::fs::statvfs(path).during("measure", path)?;
    let of = |total: u64, available: u64, free: u64, unit: u64| Usage {
        total: total.saturating_mul(unit),
        available: available.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
    };
    Ok((
        of(fs.f_blocks, fs.f_bavail, fs.f_bfree, fs.f_frsize),
        of(fs.f_files, fs.f_ffree, fs.f_ffree, 1),
    ))
}

/// Whether programs cannot run from the path, or from its nearest ancestor that exists.
pub fn is_noexec(path: &Path) -> bool {
    let fs = path
        .ancestors()
        .find_map(|ancestor| rustix::fs::statvfs(ancestor).ok());
    fs.is_some_and(|fs| fs.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC))
}

#[cfg(test)]
#[cfg(feature = "privileged-tests")]
mod tests {
    use super::*;
    use crate::host::testing::PrivateTmpfs;

    #[test]
    fn nested_hidden_and_stacked_mounts_are_all_found_and_unmounted() {
        let top = PrivateTmpfs::new(1 << 20);
        let layouts: [&[&str]; 6] = [&[], &[""], &["", ""], &["a/b"], &["", "a"], &["a", ""]];
        for points in layouts {
            let folder = tempfile::tempdir_in(&*top).unwrap().keep();
            for point in points.iter().map(|point| folder.join(point)) {
                fs::create_dir_all(&point).unwrap();
                tmpfs(&point, 4096, 0o755, None).unwrap();
            }
            assert_eq!(exists_under(&folder).unwrap(), !points.is_empty());
            unmount_all(&folder, Unmount::Gently).unwrap();
            assert_eq!(mountinfo::under(&folder).unwrap(), [], "{points:?}");
            assert!(!exists_under(&folder).unwrap());
        }
    }

    #[test]
    fn a_symlink_to_a_mount_and_a_missing_path_have_no_mounts() {
        let top = PrivateTmpfs::new(1 << 20);
        std::os::unix::fs::symlink(&*top, top.join("link")).unwrap();
        for name in ["link", "missing", "missing/deeper"] {
            assert!(!exists_under(&top.join(name)).unwrap(), "{name}");
            unmount_all(&top.join(name), Unmount::Gently).unwrap();
        }
        assert!(exists_under(&top).unwrap());
    }
}
