//! Gives a pod's `fsGroup` access to a writable volume, by the kubelet's rules.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::Path,
};

use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags};

use crate::host::{During, HostError};

const FILE_BITS: u32 = 0o660;
const FOLDER_BITS: u32 = 0o2770;
/// Bounds the stack and the open descriptors. No path within `PATH_MAX` is deeper.
const MAX_DEPTH: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FsGroup {
    pub gid: u32,
    /// The pod's `fsGroupChangePolicy` is `OnRootMismatch`.
    pub only_on_root_mismatch: bool,
}

/// Changes the group of everything under `root`. The root is changed last, so that an interrupted
/// walk is repeated.
///
/// Returns how many entries could not be changed. Like the kubelet, this function continues after
/// such failures, because many network filesystems refuse `chown` but still work.
pub fn apply(root: &Path, group: FsGroup) -> Result<usize, HostError> {
    let entry = fs::open(
        root,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .during("open", root)?;
    let stat = fs::fstat(&entry).during("inspect", root)?;
    if group.only_on_root_mismatch
        && stat.st_gid == group.gid
        && stat.st_mode & FOLDER_BITS == FOLDER_BITS
    {
        return Ok(0);
    }
    let mut failures = 0;
    failures +=
        usize::from(change(entry.as_fd(), Gid::from_raw(group.gid), 0, &mut failures).is_err());
    Ok(failures)
}

/// Changes an entry and everything beneath it. Uses only file descriptors, because a running pod
/// may replace any name with a symlink to the node's files.
fn change(
    entry: BorrowedFd,
    gid: Gid,
    depth: usize,
    failures: &mut usize,
) -> rustix::io::Result<()> {
    let stat = fs::fstat(entry)?;
    let kind = FileType::from_raw_mode(stat.st_mode);
    if kind == FileType::Directory && depth < MAX_DEPTH {
        let folder = fs::openat(
            entry,
            c".",
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let names: Vec<Box<CStr>> = Dir::new(folder)?
            .map(|e| Ok(e?.file_name().into()))
            .collect::<rustix::io::Result<_>>()?;
        for name in names
            .iter()
            .filter(|name| !matches!(name.to_bytes(), b"." | b".."))
        {
            let changed = fs::openat(
                entry,
                &**name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .and_then(|child| change(child.as_fd(), gid, depth + 1, failures));
            *failures += usize::from(changed.is_err());
        }
    }
    let owned = fs::chownat(entry, c"", None, Some(gid), AtFlags::EMPTY_PATH);
    if kind != FileType::Symlink {
        let bits = if kind == FileType::Directory {
            FOLDER_BITS
        } else {
            FILE_BITS
        };
        fs::chmod(
            format!("/proc/self/fd/{}", entry.as_raw_fd()),
            Mode::from_raw_mode(stat.st_mode | bits),
        )?;
    }
    owned
}
