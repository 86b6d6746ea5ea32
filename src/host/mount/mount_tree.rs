//! Prepares copies of mounts that are not attached anywhere yet, and puts one in the place of a dead mount.
//!
//! A copy has all of its restrictions before it is attached, and the folder beneath the dead mount is never
//! uncovered.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags},
    io::Errno,
    mount::{MountPropagationFlags as Propagation, MoveMountFlags, OpenTreeFlags},
};

use super::mountinfo;
use crate::host::{During, HostError, mount};

const BETWEEN_DESCRIPTORS: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);
/// Each restriction as the mount table and a container's configuration write it.
const RESTRICTIONS: [(&str, u64); 5] = [
    ("ro", libc::MOUNT_ATTR_RDONLY),
    ("nosuid", libc::MOUNT_ATTR_NOSUID),
    ("nodev", libc::MOUNT_ATTR_NODEV),
    ("noexec", libc::MOUNT_ATTR_NOEXEC),
    ("nosymfollow", libc::MOUNT_ATTR_NOSYMFOLLOW),
];

/// Whether a copy can be restricted before it is attached, which Linux can from 5.12.
pub fn is_supported() -> bool {
    let restricted = Tree::of("/proc/self/".as_ref()).and_then(|tree| tree.make_all_read_only());
    !restricted.is_err_and(|error| error.raw_os_error() == Some(libc::ENOSYS))
}

/// Whether a mount can be put beneath another, which Linux can from 6.5.
pub fn can_mount_beneath() -> bool {
    // The kernel checks the flags before it looks at the paths.
    rustix::mount::move_mount(CWD, "", CWD, "", MoveMountFlags::MOVE_MOUNT_BENEATH)
        != Err(Errno::INVAL)
}

/// Whether the file is on a FUSE filesystem that has no daemon. This hangs if the filesystem has stalled.
pub fn is_disconnected(file: impl AsFd) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    matches!(
        rustix::fs::statx(file, "", flags, StatxFlags::TYPE | StatxFlags::MODE),
        Err(Errno::NOTCONN | Errno::CONNABORTED)
    )
}

/// Opens the topmost mount at the path, without a call to its filesystem.
pub fn open_point(point: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(point, flags, Mode::empty())?)
}

/// A volume's users decide what is in it, so a path in it may hold no symlink.
fn open_inside(top: impl AsFd, path: &Path) -> Result<OwnedFd, Errno> {
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(
        top,
        Path::new(".").join(path).components().as_path(),
        flags,
        Mode::empty(),
        how,
    )
}

/// A copy of a mount and of the mounts beneath it. Dropping it unmounts it, unless it has been attached.
pub struct Tree(OwnedFd);

impl Tree {
    pub fn of(source: &Path) -> io::Result<Self> {
        Self::of_open(open_point(source)?)
    }

    /// Copies a file or a folder inside a volume.
    pub fn of_part(volume: &Path, part: &Path) -> io::Result<Self> {
        Self::of_open(open_inside(open_point(volume)?, part)?)
    }

    pub fn of_open(source: impl AsFd) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        Ok(Self(rustix::mount::open_tree(source, "", flags)?))
    }

    /// Adds the restrictions that `has_option` names to the top mount. It never lifts one.
    pub fn restrict_top(&self, has_option: impl Fn(&str) -> bool) -> io::Result<()> {
        let wanted = RESTRICTIONS
            .into_iter()
            .filter(|(name, _)| has_option(name));
        self.set(wanted.map(|(_, bit)| bit).sum(), Propagation::empty(), 0)
    }

    pub fn make_all_read_only(&self) -> io::Result<()> {
        self.set(
            libc::MOUNT_ATTR_RDONLY,
            Propagation::empty(),
            libc::AT_RECURSIVE,
        )
    }

    pub fn set_propagation(&self, kind: Propagation) -> io::Result<()> {
        self.set(0, kind, libc::AT_RECURSIVE)
    }

    fn set(&self, attr_set: u64, propagation: Propagation, flags: i32) -> io::Result<()> {
        let attributes = libc::mount_attr {
            attr_set,
            attr_clr: 0,
            propagation: propagation.bits().into(),
            userns_fd: 0,
        };
        // SAFETY: the descriptor is open, the path is a C string, and the size is that of the structure, which
        // the kernel only reads.
        #[allow(unsafe_code)]
        let outcome = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                self.0.as_raw_fd(),
                c"".as_ptr(),
                flags | libc::AT_EMPTY_PATH,
                &raw const attributes,
                size_of::<libc::mount_attr>(),
            )
        };
        Ok(nix::errno::Errno::result(outcome).map(drop)?)
    }

    pub fn attach_on(&self, point: impl AsFd) -> io::Result<()> {
        Ok(rustix::mount::move_mount(
            &self.0,
            "",
            point,
            "",
            BETWEEN_DESCRIPTORS,
        )?)
    }

    /// The tree stays hidden until `top` is unmounted.
    pub fn attach_beneath(&self, top: impl AsFd) -> io::Result<()> {
        let flags = BETWEEN_DESCRIPTORS | MoveMountFlags::MOVE_MOUNT_BENEATH;
        Ok(rustix::mount::move_mount(&self.0, "", top, "", flags)?)
    }

    /// Attaches `inner` at a path inside this tree, which must be attached itself. Like a container runtime,
    /// this creates a mount point that is missing.
    pub fn nest(&self, path: &Path, inner: &Self) -> io::Result<()> {
        let stat = rustix::fs::statx(
            &inner.0,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE,
        )?;
        let is_folder = FileType::from_raw_mode(stat.stx_mode.into()).is_dir();
        let (mut point, mut names) = (self.0.try_clone()?, path.iter().peekable());
        while let Some(name) = names.next() {
            if open_inside(&point, name.as_ref()).is_err_and(|errno| errno == Errno::NOENT) {
                match is_folder || names.peek().is_some() {
                    true => rustix::fs::mkdirat(&point, name, Mode::from(0o755))?,
                    false => {
                        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                        rustix::fs::openat(&point, name, flags, Mode::from(0o644))?;
                    }
                }
            }
            point = open_inside(&point, name.as_ref())?;
        }
        inner.attach_on(point)
    }

    /// Takes the place of the dead mount at a path that only root can change.
    ///
    /// Without `is_beneath`, the first dead mount stays hidden below until the volume is removed, and each later one
    /// is replaced on top of it.
    pub fn replace(&self, point: &Path, is_beneath: bool) -> Result<(), HostError> {
        // Containers must not get any of these steps by propagation, since each has restrictions of its own.
        mount::make_private(point)?;
        if is_beneath {
            let attached = open_point(point).and_then(|top| self.attach_beneath(top));
            attached.during("mount beneath", point)?;
            mount::detach(point)?;
        } else {
            if mountinfo::under(point)?
                .iter()
                .filter(|old| old.point == point)
                .count()
                > 1
            {
                mount::detach(point)?;
            }
            (open_point(point).and_then(|top| self.attach_on(top))).during("mount on", point)?;
        }
        rustix::mount::mount_change(point, Propagation::SHARED | Propagation::REC)
            .during("set the propagation of", point)
    }
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
#[cfg(feature = "privileged-tests")]
mod tests {
    use std::fs;

    use super::*;
    use crate::host::testing::PrivateTmpfs;

    #[test]
    fn replaced_mounts_do_not_pile_up_on_an_old_or_a_new_kernel() {
        let top = PrivateTmpfs::new(1 << 20);
        for is_beneath in [false, can_mount_beneath()] {
            let point = tempfile::tempdir_in(&*top).unwrap().keep();
            mount::tmpfs(&point, 4096, 0o755, None).unwrap();
            for round in ["a", "b", "c"] {
                fs::create_dir_all(top.join(round).join("only").join(round)).unwrap();
                let tree = Tree::of_part(&top, &Path::new(round).join("only")).unwrap();
                tree.make_all_read_only().unwrap();
                tree.replace(&point, is_beneath).unwrap();
                assert!(point.join(round).exists() && fs::write(point.join("new"), "").is_err());
                assert_eq!(
                    mountinfo::under(&point).unwrap().len(),
                    if is_beneath { 1 } else { 2 }
                );
            }
        }
    }

    #[test]
    fn a_symlink_in_a_volume_is_never_followed() {
        let top = PrivateTmpfs::new(1 << 20);
        fs::create_dir_all(top.join("volume/real")).unwrap();
        let volume = top.join("volume");
        for (name, target) in [("out", "/etc"), ("up", ".."), ("inside", "real")] {
            std::os::unix::fs::symlink(target, volume.join(name)).unwrap();
        }
        let tree = Tree::of(&volume).unwrap();
        tree.attach_on(open_point(&volume).unwrap()).unwrap();
        for path in ["out", "out/ssl", "up", "inside", "..", "real/../.."] {
            assert!(Tree::of_part(&volume, path.as_ref()).is_err(), "{path}");
            assert!(
                tree.nest(path.as_ref(), &Tree::of(&top).unwrap()).is_err(),
                "{path}"
            );
        }
        assert!(Tree::of_part(&volume, "".as_ref()).is_ok());
    }
}
