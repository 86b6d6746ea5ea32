//! Writes files atomically, and removes them without ever crossing into a mount.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    During, HostError,
    foreign_tree::Folder,
    if_present,
    mount::{self, mountinfo},
    off_thread_within,
    process::memory,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the canonical form of a path that a driver named. The lookup has a timeout, because the
/// path may be on a stalled filesystem.
pub async fn resolve(path: &Path) -> Result<PathBuf, HostError> {
    off_thread_within(LOOKUP_TIMEOUT, path, |path| {
        path.canonicalize().during("resolve", path)
    })
    .await
}

pub fn create_folders(path: &Path, mode: u32) -> Result<(), HostError> {
    // Return early for a mount point. Checking that it exists would query its filesystem, which may
    // have stalled.
    if mount::state(path).is_ok_and(mount::State::is_mount) {
        return Ok(());
    }
    let create = || DirBuilder::new().recursive(true).mode(mode).create(path);
    // Retry, because another volume's clean-up may remove a parent folder while it is briefly
    // empty.
    create()
        .or_else(|_| create())
        .or_else(|_| create())
        .during("create the folder", path)
}

/// Mounts a tmpfs for root alone on the folder, unless one is there. It may take a quarter of the
/// node's memory.
pub fn ensure_private_tmpfs(folder: &Path) -> Result<(), HostError> {
    if mount::state(folder)?.is_mount() {
        return Ok(());
    }
    create_folders(folder, 0o700)?;
    // The agent and several shims may all find it missing after a reboot.
    let parent = File::open(folder.parent().unwrap_or(folder)).during("open", folder)?;
    parent.lock().during("lock", folder)?;
    match mount::state(folder)?.is_mount() {
        true => Ok(()),
        false => mount::tmpfs(folder, memory::total() / 4, 0o700, None),
    }
}

/// Returns the entries of a folder, or none if the folder is missing.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>, HostError> {
    let entries = if_present(fs::read_dir(folder)).during("list", folder)?;
    entries
        .into_iter()
        .flatten()
        .map(|entry| entry.map(|entry| entry.path()).during("list", folder))
        .collect()
}

/// Returns where the symlinks in a folder lead.
pub fn link_targets(folder: &Path) -> Vec<PathBuf> {
    let entries = list(folder).unwrap_or_default();
    entries
        .iter()
        .filter_map(|entry| entry.read_link().ok())
        .collect()
}

/// The last component of a path, as text.
pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Writes a new file and flushes it to disk. On failure nothing is left.
pub fn write_new(path: &Path, mut content: impl Read, mode: u32) -> Result<(), HostError> {
    remove_file(path)?;
    let mut write = || -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        io::copy(&mut content, &mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(path)))
        .during("write", path)
}

/// Replaces a file atomically and durably, by way of a dot-file beside it.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> Result<(), HostError> {
    replace_from(path, content, mode)
}

pub fn replace_from(path: &Path, content: impl Read, mode: u32) -> Result<(), HostError> {
    let folder = path.parent().unwrap_or(path);
    let staged = folder.join(format!(".{}.new", name_of(path)));
    create_folders(folder, 0o750)?;
    write_new(&staged, content, mode)?;
    fs::rename(&staged, path)
        .inspect_err(|_| drop(fs::remove_file(&staged)))
        .during("replace", path)?;
    File::open(folder)
        .and_then(|folder| folder.sync_all())
        .during("flush", folder)
}

/// Moves a file or folder. Fails if anything is mounted at or beneath it.
pub fn move_to(path: &Path, destination: &Path) -> Result<(), HostError> {
    refuse_if_mounted(path, "move")?;
    create_folders(destination.parent().unwrap_or(destination), 0o700)?;
    fs::rename(path, destination).during("move", path)
}

fn refuse_if_mounted(path: &Path, action: &'static str) -> Result<(), HostError> {
    if !mount::exists_under(path)? {
        return Ok(());
    }
    let Some(mount) = mountinfo::under(path)?.into_iter().next() else {
        return Ok(());
    };
    Err(io::Error::other(format!(
        "{} is still mounted: unmount it",
        mount.point.display()
    )))
    .during(action, path)
}

/// Removes a folder that was a mount point. Its contents, apart from empty folders, are moved into
/// `keep`. Returns whether anything was moved.
///
/// When a mount point is removed, the kernel detaches the copies of its mount in every other
/// namespace. A rename would leave them mounted. The call blocks while their filesystem writes out
/// its last data.
pub fn remove_mount_point(folder: &Path, keep: &Path) -> Result<bool, HostError> {
    match remove_entry(folder) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
        outcome => return outcome.map(|()| false),
    }
    refuse_if_mounted(folder, "remove")?;
    remove_empty_children(folder)?;
    let entries = list(folder)?;
    for entry in &entries {
        create_folders(keep, 0o700)?;
        fs::rename(entry, keep.join(entry.file_name().unwrap_or_default()))
            .during("move", entry)?;
    }
    remove_entry(folder).map(|()| !entries.is_empty())
}

/// Like [`remove_mount_point`], but creates the folder again. A folder that holds files is not
/// removed.
pub fn renew_mount_point(folder: &Path) -> Result<(), HostError> {
    refuse_if_mounted(folder, "remove")?;
    remove_empty_children(folder)?;
    renew_folder(folder)
}

/// Removes an empty folder and makes it again, with the same owner and mode.
pub fn renew_folder(folder: &Path) -> Result<(), HostError> {
    let Ok(old) = fs::symlink_metadata(folder).and_then(|old| fs::remove_dir(folder).map(|()| old))
    else {
        return Ok(());
    };
    create_folders(folder, 0o700)?;
    std::os::unix::fs::chown(folder, Some(old.uid()), Some(old.gid()))
        .and_then(|()| fs::set_permissions(folder, old.permissions()))
        .during("restore", folder)
}

/// Removes empty subfolders. Some drivers mount on a subfolder of the folder that they are given.
fn remove_empty_children(folder: &Path) -> Result<(), HostError> {
    list(folder).map(|entries| entries.iter().for_each(|entry| drop(fs::remove_dir(entry))))
}

/// Removes a file or a symlink, if it is there.
pub fn remove_file(path: &Path) -> Result<(), HostError> {
    if_present(fs::remove_file(path))
        .map(drop)
        .during("remove", path)
}

/// Removes an empty folder, a file or a symlink, if it is there. The kernel refuses for a mount
/// point.
pub fn remove_entry(path: &Path) -> Result<(), HostError> {
    match if_present(fs::remove_dir(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => remove_file(path),
        outcome => outcome.map(drop).during("remove", path),
    }
}

/// Lazily unmounts everything at or beneath the path, and removes the mount point.
pub fn detach_and_remove(path: &Path) -> Result<(), HostError> {
    mount::unmount_all(path, mount::Unmount::Detach).and_then(|()| remove_entry(path))
}

/// Removes the path's ancestors below `root` for as long as they are empty.
pub fn remove_empty_parents(path: &Path, root: &Path) {
    for parent in path
        .ancestors()
        .skip(1)
        .take_while(|parent| *parent != root && parent.starts_with(root))
    {
        if if_present(fs::remove_dir(parent)).is_err() {
            break;
        }
    }
}

/// Removes a tree that Flexor made. Fails at any mount point, and does not follow symlinks.
pub fn remove_tree(path: &Path) -> Result<(), HostError> {
    let Some(metadata) = if_present(fs::symlink_metadata(path)).during("inspect", path)? else {
        return Ok(());
    };
    if metadata.is_dir() {
        if mount::state(path)?.is_mount() {
            return Err(io::Error::other("it is a mount point")).during("remove", path);
        }
        list(path)?
            .iter()
            .try_for_each(|entry| remove_tree(entry))?;
    }
    remove_entry(path)
}

/// Removes a tree whose content a pod or an image chose, and that nothing uses any more. Fails if
/// anything is mounted in it, and does not follow symlinks.
pub fn remove_foreign_tree(top: &Path) -> Result<(), HostError> {
    if remove_entry(top).is_ok() {
        return Ok(());
    }
    refuse_if_mounted(top, "remove")?;
    let parent = Folder::open(top.parent().unwrap_or(top))?;
    (parent.remove(top.file_name().unwrap_or_default())).during("remove", top)
}

/// Whether there is more at the path than an empty folder: a mount, a file, a symlink or entries.
pub fn is_occupied(path: &Path) -> Result<bool, HostError> {
    if mount::exists_under(path)? {
        return Ok(true);
    }
    match if_present(fs::symlink_metadata(path)).during("inspect", path)? {
        Some(metadata) if metadata.is_dir() => Ok(!list(path)?.is_empty()),
        other => Ok(other.is_some()),
    }
}

/// A value that changes whenever a file's content, mode or inode changes. Reading it costs one
/// `stat`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint(Option<(u64, u64, i64, i64)>);

impl Fingerprint {
    pub fn of(path: &Path) -> Self {
        Self(
            fs::metadata(path)
                .ok()
                .map(|stat| (stat.ino(), stat.size(), stat.ctime(), stat.ctime_nsec())),
        )
    }
}
