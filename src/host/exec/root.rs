//! Gives a call a mount namespace whose `/` is an unpacked image.
//!
//! Every mount that the namespace takes from the host is a peer or a slave of the host's. The host's
//! unmounts therefore reach it, and a daemon in it keeps no other volume's filesystem alive.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use nix::sched::{CloneFlags, unshare};
use rustix::{
    fs::{CWD, FileType},
    mount::{MountFlags, MountPropagationFlags as Propagation, MoveMountFlags, OpenTreeFlags},
};
use serde::{Deserialize, Serialize};

use crate::host::{During, HostError, files, if_present, mount};

/// Where a call finds the host's root.
pub const HOST: &str = "/host";
/// A call sees these paths of the host in their usual places, if the host has them.
const FROM_HOST: [&str; 8] = [
    "/dev",
    "/sys",
    "/proc",
    "/run/udev",
    "/run/lvm",
    "/run/lock",
    "/etc/resolv.conf",
    "/etc/hosts",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    /// The unpacked image.
    pub image: PathBuf,
    /// The folder that the driver's calls share as `/run`.
    pub run: PathBuf,
    /// The host's folders that a call sees at their own paths. What it mounts in them reaches the host.
    pub folders: BTreeSet<PathBuf>,
}

impl Root {
    /// Keeps the image from being removed for as long as the result is open.
    pub fn hold(&self) -> Result<File, HostError> {
        let image = File::open(&self.image).during("open", &self.image)?;
        image
            .lock_shared()
            .map(|()| image)
            .during("lock", &self.image)
    }

    /// Runs the work on a thread that is inside the root. A process that it starts is inside too.
    pub fn run_inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, HostError> {
        on_own_thread(|| self.enter().map(|()| work()))
    }

    /// Runs the work on a thread that sees only the image's files, so that the image's absolute
    /// symlinks lead to the right place.
    pub fn inspect<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, HostError> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS).during("enter", &self.image)?;
            rustix::process::chroot(&self.image).during("enter", &self.image)?;
            Ok(work())
        })
    }

    fn enter(&self) -> Result<(), HostError> {
        files::create_folders(&self.run, 0o755)?;
        // LVM's locks work only if the host's tools and the image's use the same folders.
        for folder in ["/run/lvm", "/run/lock"] {
            let _ = files::create_folders(folder.as_ref(), 0o755);
        }
        let folders = self.outermost_folders();
        folders.iter().try_for_each(|folder| make_shared(folder))?;
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)
            .during("create", "a mount namespace")?;
        // These are copied while the namespace's mounts are still peers of the host's.
        let peers = copy_mounts(folders.into_iter().map(|folder| (folder, folder)))?;
        rustix::mount::mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)
            .during("set the propagation of", "/")?;
        let from_host = FROM_HOST.map(|path| (Path::new(path), Path::new(path)));
        let slaves = copy_mounts(
            [(&*self.run, Path::new("/run"))]
                .into_iter()
                .chain(from_host),
        )?;

        let old_root = self.image.join(HOST.trim_start_matches('/'));
        files::create_folders(&old_root, 0o755)?;
        mount::bind(&self.image, &self.image)?;
        rustix::process::pivot_root(&self.image, &old_root)
            .during("change the root to", &self.image)?;
        rustix::process::chdir("/").during("enter", &self.image)?;
        files::create_folders("/tmp".as_ref(), 0o755)?;
        mount_tmpfs("/tmp".as_ref(), c"mode=1777")?;
        let mut read_only = vec![PathBuf::from("/")];
        for (copy, path) in slaves.into_iter().chain(peers) {
            read_only.extend(make_parents(path)?);
            attach(&copy, path).during("mount, in the driver's root,", path)?;
        }
        read_only
            .iter()
            .try_for_each(|point| mount::set_read_only(point, true))
    }

    /// Leaves out each folder that lies in another. A mount on it would propagate to the host.
    fn outermost_folders(&self) -> Vec<&Path> {
        let mut folders: Vec<&Path> = self.folders.iter().map(PathBuf::as_path).collect();
        folders.retain(|folder| folder.is_dir());
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        folders
    }
}

fn on_own_thread<T: Send>(
    work: impl FnOnce() -> Result<T, HostError> + Send,
) -> Result<T, HostError> {
    std::thread::scope(|scope| scope.spawn(work).join())
        .map_err(|_| io::Error::other("it panicked"))
        .during("wait for", "a thread")?
}

/// Makes the mount that holds the folder shared. systemd does that for all mounts, but not every host
/// has systemd.
fn make_shared(folder: &Path) -> Result<(), HostError> {
    let folder = folder.canonicalize().during("resolve", folder)?;
    // The call fails for a path that is not a mount point.
    (folder.ancestors())
        .find(|path| rustix::mount::mount_change(*path, Propagation::SHARED).is_ok())
        .map(drop)
        .ok_or(io::ErrorKind::InvalidInput)
        .during("share the mount of", &folder)
}

/// Makes a detached copy of each source that exists, and returns it with its path in the root.
fn copy_mounts<'a>(
    pairs: impl Iterator<Item = (&'a Path, &'a Path)>,
) -> Result<Vec<(OwnedFd, &'a Path)>, HostError> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let mut copies = vec![];
    for (source, path) in pairs {
        let copy = if_present(rustix::mount::open_tree(CWD, source, flags)).during(
            "copy, with a call that needs Linux 5.2, the mount of",
            source,
        )?;
        copies.extend(copy.map(|copy| (copy, path)));
    }
    Ok(copies)
}

fn mount_tmpfs(point: &Path, options: &std::ffi::CStr) -> Result<(), HostError> {
    rustix::mount::mount(
        "tmpfs",
        point,
        "tmpfs",
        MountFlags::NODEV | MountFlags::NOSUID,
        options,
    )
    .during("mount a tmpfs on", point)
}

/// Creates the parents of a mount point. The first empty one in the image or in `/run` gets a tmpfs,
/// so that neither collects a folder for each pod. Returns the path of that tmpfs.
fn make_parents(path: &Path) -> Result<Option<PathBuf>, HostError> {
    let device = |path: &Path| {
        path.metadata()
            .map(|folder| folder.dev())
            .during("inspect", path)
    };
    let mut parents: Vec<&Path> = path.ancestors().skip(1).collect();
    let (image, mut tmpfs) = (device("/".as_ref())?, None);
    while let Some(parent) = parents.pop() {
        fs::create_dir_all(parent).during("create the folder", parent)?;
        let is_lasting = device(parent)? == image || parent.parent() == Some("/run".as_ref());
        if is_lasting
            && fs::read_dir(parent)
                .during("list", parent)?
                .next()
                .is_none()
        {
            mount_tmpfs(parent, c"mode=755")?;
            tmpfs = Some(parent.to_owned());
        }
    }
    Ok(tmpfs)
}

fn attach(copy: &OwnedFd, path: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(rustix::fs::fstat(copy)?.st_mode) == FileType::Directory {
        fs::create_dir_all(path)?;
    } else if path.symlink_metadata().is_err() {
        File::options().append(true).create(true).open(path)?;
    }
    Ok(rustix::mount::move_mount(
        copy,
        "",
        CWD,
        path,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?)
}
