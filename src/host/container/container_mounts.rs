//! Replaces a volume's dead mounts inside a running container.
//!
//! What to mount, where and how comes from the runtime's configuration. The container can lead a path elsewhere
//! with a symlink, so a mount is replaced only if it is dead FUSE, and its own restrictions are added.

use std::{
    fs::File,
    io::{self, BufReader},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    mount::{MountPropagationFlags as Propagation, UnmountFlags},
};

use super::{
    Container,
    bundle::{self, ConfiguredMount},
};
use crate::host::{
    mount::{
        mount_tree::{self, Tree},
        mountinfo::{self, Mount},
    },
    process::Process,
};

/// The text completes a sentence about the container.
#[derive(Debug, thiserror::Error)]
pub enum ReplaceError {
    #[error("this kernel cannot replace it safely, which needs Linux 6.5")]
    OldKernel,
    #[error("the container has a user namespace of its own")]
    UserNamespace,
    #[error("the configuration of the container was not found where containerd and CRI-O keep it")]
    UnknownRuntime,
    #[error("the mount {0:?} inside it cannot be made again: {1}")]
    Nested(PathBuf, io::Error),
    #[error("it cannot be replaced: {0}")]
    Io(#[from] io::Error),
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    Done,
    /// The runtime is still setting the container up, perhaps with the dead mount.
    Starting,
}

/// Lets the calling thread move between mount namespaces. The thread must end afterwards.
pub struct Visitor {
    /// `/proc/thread-self` of the host, which a container's own `/proc` must not stand in for.
    proc: File,
    host: File,
    host_root: (u64, u64),
}

fn identity(path: &str) -> io::Result<(u64, u64)> {
    std::fs::metadata(path).map(|stat| (stat.dev(), stat.ino()))
}

impl Visitor {
    pub fn new() -> io::Result<Self> {
        unshare(CloneFlags::CLONE_FS)?;
        Ok(Self {
            proc: File::open("/proc/thread-self")?,
            host: File::open("/proc/thread-self/ns/mnt")?,
            host_root: identity("/")?,
        })
    }

    /// Runs `work` in another mount namespace, which `enter` moves to.
    fn away<T>(
        &self,
        enter: impl FnOnce() -> nix::Result<()>,
        work: impl FnOnce() -> T,
    ) -> io::Result<T> {
        enter()?;
        let outcome = work();
        setns(&self.host, CloneFlags::CLONE_NEWNS)?;
        Ok(outcome)
    }

    fn inside<T>(&self, namespace: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.away(|| setns(namespace, CloneFlags::CLONE_NEWNS), work)?
    }

    fn open_own(&self, file: &str) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.proc, file, flags, Mode::empty())?.into())
    }

    /// `is_own` says whether a path of the host is the volume, or a subPath of it.
    pub fn replace_dead(
        &self,
        container: &Container,
        is_own: impl Fn(&Path) -> bool,
    ) -> Result<Progress, ReplaceError> {
        // A process may have made a user namespace for itself, while the rest of its container has none.
        let namespaces = container.processes.iter().filter_map(namespace_of);
        let (mut same_users, mut other_users) = (None, None);
        for (namespace, has_own_users) in namespaces {
            if !has_own_users {
                same_users = Some(namespace);
                break;
            }
            other_users.get_or_insert(namespace);
        }
        let has_own_users = same_users.is_none();
        let Some(namespace) = same_users.or(other_users) else {
            return Ok(Progress::Done);
        };
        if self.inside(&namespace, || identity("/"))? == self.host_root {
            return Ok(Progress::Starting);
        }
        let Some(configured) = bundle::mounts_of(container) else {
            let has_ended = container.processes.first().and_then(namespace_of).is_none();
            return has_ended
                .then_some(Progress::Done)
                .ok_or(ReplaceError::UnknownRuntime);
        };
        for (index, own) in configured
            .iter()
            .enumerate()
            .filter(|(_, own)| is_own(&own.source))
        {
            let Some((dead, old)) = self.inside(&namespace, || self.find_dead(&own.destination))?
            else {
                continue;
            };
            // The kernel would let root in such a container lift the restrictions of a mount that is added later.
            if has_own_users {
                return Err(ReplaceError::UserNamespace);
            }
            if !mount_tree::can_mount_beneath() {
                return Err(ReplaceError::OldKernel);
            }
            let tree = copy_of(own)?;
            // A subPath that could not be made again is still dead on the host, and has been reported there.
            if mount_tree::is_disconnected(&tree) {
                continue;
            }
            tree.restrict_top(|option| old.has_option(option))?;
            let find_nested = || {
                let later = configured[index + 1..].iter();
                Ok(Vec::from_iter(later.filter_map(|inner| {
                    Some((inner, self.path_inside(inner, own, &old)?))
                })))
            };
            let tree = self.with_nested(tree, own, self.inside(&namespace, find_nested)?)?;
            self.inside(&namespace, || {
                tree.attach_beneath(&dead)?;
                rustix::process::fchdir(&self.proc)?;
                Ok(rustix::mount::unmount(
                    format!("fd/{}", dead.as_raw_fd()),
                    UnmountFlags::DETACH,
                )?)
            })?;
        }
        Ok(Progress::Done)
    }

    /// Opens a path of the container, and returns it with the ID of its mount.
    fn resolve(&self, path: &Path) -> Option<(OwnedFd, u32)> {
        let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
        let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), how).ok()?;
        let details = self.open_own(&format!("fdinfo/{}", file.as_raw_fd()));
        let id = (details.and_then(io::read_to_string).ok()?.lines())
            .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())?;
        Some((file, id))
    }

    /// Returns where `inner` lies inside `own`. Its path may lead there through a symlink, such as `/var/run`.
    fn path_inside<'a>(
        &self,
        inner: &'a ConfiguredMount,
        own: &ConfiguredMount,
        dead: &Mount,
    ) -> Option<&'a Path> {
        let path = &inner.destination;
        path.strip_prefix(&own.destination).ok().or_else(|| {
            let mut from_the_top = Vec::from_iter(path.ancestors().skip(1)).into_iter().rev();
            let top = from_the_top
                .find(|folder| self.resolve(folder).is_some_and(|(_, id)| id == dead.id))?;
            path.strip_prefix(top).ok()
        })
    }

    /// Returns the mount at the path, if it is dead FUSE. A path that cannot be followed leads through another
    /// dead volume, whose own healing makes this mount again.
    fn find_dead(&self, path: &Path) -> io::Result<Option<(OwnedFd, Mount)>> {
        let Some((file, id)) = self.resolve(path) else {
            return Ok(None);
        };
        let table = BufReader::new(self.open_own("mountinfo")?);
        let found = mountinfo::parse(table, |mount| mount.id == id && mount.is_fuse())?.pop();
        Ok(found
            .filter(|_| mount_tree::is_disconnected(&file))
            .map(|mount| (file, mount)))
    }

    /// Adds the container's later mounts that lie inside `own`, so that what they cover is never visible.
    fn with_nested(
        &self,
        tree: Tree,
        own: &ConfiguredMount,
        inside: Vec<(&ConfiguredMount, &Path)>,
    ) -> Result<Tree, ReplaceError> {
        let failed =
            |inner: &ConfiguredMount, error| ReplaceError::Nested(inner.destination.clone(), error);
        let mut nested = vec![];
        for (inner, path) in inside {
            nested.push((
                inner,
                path,
                copy_of(inner).map_err(|error| failed(inner, error))?,
            ));
        }
        if nested.is_empty() {
            return Ok(tree);
        }
        // Before Linux 6.15, only a tree that is attached can take mounts. A namespace that no one else sees holds it.
        let assemble = || {
            rustix::mount::mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)
                .map_err(io::Error::from)?;
            tree.attach_on(mount_tree::open_point(&own.source)?)?;
            for (inner, path, copy) in &nested {
                tree.nest(path, copy)
                    .map_err(|error| failed(inner, error))?;
            }
            Ok(Tree::of_open(&tree)?)
        };
        self.away(|| unshare(CloneFlags::CLONE_NEWNS), assemble)?
    }
}

/// Returns the process's mount namespace, and whether it has another user namespace than this process.
fn namespace_of(process: &Process) -> Option<(File, bool)> {
    let namespace = File::open(format!("/proc/{}/ns/mnt", process.pid)).ok()?;
    // A process can never return to an outer user namespace, so this order is safe.
    let users = identity(&format!("/proc/{}/ns/user", process.pid)).ok()?;
    let has_own_users = users != identity("/proc/self/ns/user").ok()?;
    process.is_running().then_some((namespace, has_own_users))
}

/// Copies the host's source as the runtime did.
fn copy_of(mount: &ConfiguredMount) -> io::Result<Tree> {
    if !mount.has_option("rbind") && !mount.has_option("bind") {
        return Err(io::Error::other("it is not a bind mount"));
    }
    let source = rustix::fs::open(&mount.source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let tree = Tree::of_open(source)?;
    tree.restrict_top(|option| mount.has_option(option))?;
    if mount.has_option("rro") {
        tree.make_all_read_only()?;
    }
    if mount.has_option("rslave") {
        tree.set_propagation(Propagation::DOWNSTREAM)?;
    } else if !mount.has_option("rshared") {
        tree.set_propagation(Propagation::PRIVATE)?;
    }
    Ok(tree)
}
