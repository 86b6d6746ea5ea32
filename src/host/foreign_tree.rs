//! Works in a folder whose content a pod chooses, and may change meanwhile. Each step starts from an open folder and
//! follows no symlink, so no name can lead to the node's own files or to another volume.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Component, Path, PathBuf},
};

use nix::unistd::{Uid, setfsuid};
use rustix::{
    fs::{self, AtFlags, Dir, FileType, Mode, OFlags},
    io::Errno,
};

use super::{During, HostError, if_present, mount};

/// Bounds the memory for a folder with very many files.
const NAMES_PER_LISTING: usize = 100_000;

/// An open folder. Holding it needs no permission on the folder itself.
pub struct Folder(OwnedFd);

impl Folder {
    /// The path is trusted, and may lead through symlinks.
    pub fn open(path: &Path) -> Result<Self, HostError> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = fs::open(path, flags, Mode::empty());
        opened.map(Self).during("open", path)
    }

    /// A path that leads to this very folder, whatever is renamed meanwhile.
    pub fn path(&self) -> PathBuf {
        path_of(&self.0)
    }

    /// Opens a folder beneath this one. With `may_create`, missing folders are made.
    pub fn beneath(self, path: &Path, may_create: bool) -> Result<Self, HostError> {
        let step = |folder: Self, part| match part {
            Component::Normal(name) if may_create => folder.create(name, 0o755),
            Component::Normal(name) => folder.subfolder(name),
            Component::ParentDir => Err(io::Error::other(
                "it has '..' in it: write a path that stays inside",
            )),
            _ => Ok(folder),
        };
        let action = if may_create { "create" } else { "open" };
        path.components().try_fold(self, step).during(action, path)
    }

    /// Makes the subfolder, unless it is there.
    pub fn create(&self, name: &OsStr, mode: u32) -> io::Result<Self> {
        if let Some(found) = if_present(self.subfolder(name))? {
            return Ok(found);
        }
        match fs::mkdirat(&self.0, name, Mode::from_raw_mode(mode)) {
            Ok(()) | Err(Errno::EXIST) => self.subfolder(name),
            Err(errno) => Err(errno.into()),
        }
    }

    fn subfolder(&self, name: &OsStr) -> io::Result<Self> {
        match self.entry(name, OFlags::DIRECTORY) {
            Err(Errno::NOTDIR) => Err(io::Error::other(format!(
                "{name:?} is a symlink or a file: put a folder there"
            ))),
            outcome => Ok(Self(outcome?)),
        }
    }

    fn entry(&self, name: &OsStr, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(&self.0, name, flags, Mode::empty())
    }

    fn identity(&self) -> io::Result<(u64, u64)> {
        let stat = fs::fstat(&self.0)?;
        Ok((stat.st_dev, stat.st_ino))
    }

    fn some_names(&self) -> rustix::io::Result<Vec<OsString>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(fs::openat(&self.0, ".", flags, Mode::empty())?)?;
        entries
            .map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()))
            .filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == ".."))
            .take(NAMES_PER_LISTING)
            .collect()
    }

    /// Removes the subfolder if it is empty.
    pub fn remove_empty(&self, name: &OsStr) -> io::Result<()> {
        let remove = || fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR);
        if_present(Rights::default().change_top(self, name, remove)).map(drop)
    }

    pub fn rename(&self, name: &OsStr, new_name: &OsStr) -> io::Result<()> {
        let rename = || fs::renameat(&self.0, name, &self.0, new_name);
        Ok(Rights::default().change_top(self, name, rename)?)
    }

    /// Removes the entry and all that is beneath it, if it is there. Fails at a mount point.
    ///
    /// The tree may be deeper than a process may have open files, so the walk returns through `..`.
    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        let mut rights = Rights::default();
        let unlink = || fs::unlinkat(&self.0, name, AtFlags::empty());
        match rights.change_top(self, name, unlink) {
            Err(Errno::ISDIR) => {}
            outcome => return if_present(outcome).map(drop),
        }
        let (mut folder, mount) = (self.subfolder(name)?, mount::mount_id(&self.0)?);
        let list = |folder: &Folder, rights: &mut Rights| {
            // Before Linux 5.14, only root can read a descriptor's mount.
            *rights = Rights::default();
            if mount::mount_id(&folder.0)? != mount {
                return Err(io::Error::other("something is mounted in it: unmount that"));
            }
            Ok(rights.inside(folder, None, || folder.some_names())?)
        };
        let (mut level, mut above) = (Level::of(list(&folder, &mut rights)?), vec![]);
        loop {
            if let Some(name) = level.names.pop() {
                let unlink = || fs::unlinkat(&folder.0, &name, AtFlags::empty());
                match rights.inside(&folder, Some(&name), unlink) {
                    Ok(()) | Err(Errno::NOENT) => continue,
                    Err(Errno::ISDIR) => {}
                    Err(errno) => return Err(errno.into()),
                }
                let open = || folder.entry(&name, OFlags::DIRECTORY);
                let inner = Self(rights.inside(&folder, None, open)?);
                above.push((folder.identity()?, name, level));
                (level, folder) = (Level::of(list(&inner, &mut rights)?), inner);
            } else if level.has_more {
                level = Level::of(list(&folder, &mut rights)?);
            } else if let Some((identity, name, outer)) = above.pop() {
                let open = || folder.entry("..".as_ref(), OFlags::DIRECTORY);
                (folder, level) = (Self(rights.inside(&folder, None, open)?), outer);
                if folder.identity()? != identity {
                    return Err(io::Error::other("a folder in it was moved meanwhile"));
                }
                let remove = || fs::unlinkat(&folder.0, &name, AtFlags::REMOVEDIR);
                rights.inside(&folder, Some(&name), remove)?;
            } else {
                drop((rights, folder));
                return self.remove_empty(name);
            }
        }
    }
}

/// The names that are still to be removed from one folder.
struct Level {
    names: Vec<OsString>,
    has_more: bool,
}

impl Level {
    fn of(names: Vec<OsString>) -> Self {
        let has_more = names.len() == NAMES_PER_LISTING;
        Self { names, has_more }
    }
}

fn path_of(file: &OwnedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into()
}

/// Root has no special rights on a server that squashes it, nor over a file that SMB marks as read-only. So after a
/// refusal, this thread acts as the owner, who may change the mode. That ends when the value is dropped.
#[derive(Default)]
struct Rights {
    original: Option<Uid>,
}

fn is_refused<T>(outcome: &rustix::io::Result<T>) -> bool {
    matches!(outcome, Err(Errno::ACCESS | Errno::PERM))
}

impl Rights {
    /// Does the work in a folder of the tree. `name` is the entry that it changes.
    fn inside<T>(
        &mut self,
        folder: &Folder,
        name: Option<&OsStr>,
        work: impl Fn() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let mut outcome = work();
        if is_refused(&outcome) {
            self.unlock(&folder.0)?;
            outcome = work();
        }
        if let Some(name) = name.filter(|_| is_refused(&outcome)) {
            self.unlock(&folder.entry(name, OFlags::empty())?)?;
            self.unlock(&folder.0)?;
            outcome = work();
        }
        outcome
    }

    /// Changes the top of the tree. Its parent is not a part of the tree, and keeps its mode.
    fn change_top(
        &mut self,
        parent: &Folder,
        name: &OsStr,
        work: impl Fn() -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        let outcome = work();
        if !is_refused(&outcome) {
            return outcome;
        }
        self.unlock(&parent.entry(name, OFlags::empty())?)?;
        work()
    }

    fn unlock(&mut self, entry: &OwnedFd) -> rustix::io::Result<()> {
        let stat = fs::fstat(entry)?;
        let before = setfsuid(Uid::from_raw(stat.st_uid));
        self.original.get_or_insert(before);
        if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
            // If this fails, so does the work, with an error that says more.
            let _ = fs::chmod(
                path_of(entry),
                Mode::from_raw_mode(stat.st_mode) | Mode::RWXU,
            );
        }
        Ok(())
    }
}

impl Drop for Rights {
    fn drop(&mut self) {
        self.original.map(setfsuid);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_tree_that_is_deeper_than_any_path_is_removed_without_following_links() {
        let folder = tempfile::tempdir().unwrap();
        let [top, next, outside] = ["top", "next", "outside"].map(|name| folder.path().join(name));
        fs::create_dir_all(outside.join("kept")).unwrap();
        fs::create_dir(&top).unwrap();
        symlink(&outside, top.join("link")).unwrap();
        for _ in 0..3000 {
            fs::create_dir(&next).unwrap();
            fs::rename(&top, next.join("deeper")).unwrap();
            fs::rename(&next, &top).unwrap();
        }
        let parent = Folder::open(folder.path()).unwrap();
        parent.remove("top".as_ref()).unwrap();
        assert!(!top.exists() && outside.join("kept").exists());
    }

    #[test]
    fn no_path_leads_out_of_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().join("top");
        fs::create_dir_all(top.join("a")).unwrap();
        symlink(folder.path(), top.join("a/link")).unwrap();
        let create = |path: &str| Folder::open(&top).unwrap().beneath(path.as_ref(), true);
        for (path, cause) in [("a/link/new", "is a symlink"), ("a/../../new", "'..'")] {
            let error = create(path).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
        create("/a//./b/").unwrap();
        assert!(top.join("a/b").is_dir() && !folder.path().join("new").exists());
    }

    /// A thread with no right over other users' files is what root is to a server that squashes it.
    #[cfg(feature = "privileged-tests")]
    #[test]
    fn folders_of_other_owners_with_no_permissions_are_removed_without_roots_rights() {
        use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

        let folder = tempfile::tempdir().unwrap();
        let script = "mkdir -p top/db/deep top/sticky; touch top/db/f top/db/deep/g top/sticky/h outside
            ln -s ../../outside top/db/link; chown -hR 1001 top/db; chown -R 1002 top/db/deep; chown 1003 top/sticky
            chown 1004 top/sticky/h; chmod 0 top/db/deep outside; chmod 500 top/db top; chmod 1777 top/sticky";
        let mut prepare = std::process::Command::new("sh");
        prepare.args(["-ec", script]).current_dir(&folder);
        assert!(prepare.status().unwrap().success());
        let parent = Folder::open(folder.path()).unwrap();
        let remove = move || {
            let mut sets = capabilities(None).unwrap();
            (sets.effective, sets.permitted) = (CapabilitySet::SETUID, CapabilitySet::SETUID);
            set_capabilities(None, sets).unwrap();
            parent.remove("top".as_ref()).unwrap();
            setfsuid(Uid::from_raw(0))
        };
        assert!(std::thread::spawn(remove).join().unwrap().is_root());
        let outside = rustix::fs::stat(folder.path().join("outside")).unwrap();
        assert!(!folder.path().join("top").exists() && outside.st_mode & 0o777 == 0);
    }
}
