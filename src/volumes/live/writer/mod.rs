//! Writes a payload to a volume's tmpfs, and reads it back after a restart.

mod atomic;
mod in_place;
#[cfg(test)]
#[cfg(feature = "privileged-tests")]
mod tests;

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::fs::{Mode, OFlags, XattrFlags};

use super::{
    attributes::Update,
    path::FilePath,
    payload::{self, File, Payload},
    plan::Plan,
};
use crate::host::{During, HostError, files, mount, process::namespaces::KeptFolder};

/// This extended attribute holds the index of a file's source, so that after a restart a failing
/// source can keep exactly its own files. Containers cannot see `trusted` attributes, and the
/// attributes disappear with the tmpfs.
const SOURCE_ATTRIBUTE: &str = "trusted.flexor.source";
const NOTE_ATTRIBUTE: &str = "trusted.flexor.note";
const FOLDER_MODE: u32 = 0o755;
const KERNEL_BYTES_PER_INODE: u64 = 1024;
/// An allowance for the volume's own folders and links, which no payload counts.
const UNCOUNTED: u64 = 16 << 10;
/// How often to measure again. There is no notification when a pod closes a file.
const OPEN_FILES_RECHECK_INTERVAL: Duration = Duration::from_secs(10);

type Keep<'a, E> = &'a dyn Fn(Vec<u8>) -> Result<Bytes, E>;

pub struct Writer {
    target: PathBuf,
    style: Style,
    mount_points: BTreeSet<FilePath>,
    written: Payload,
    /// False until a write has completed, because the previous write may have been interrupted.
    is_complete: bool,
    /// The bytes of deleted files that the pod keeps open on the tmpfs, and when they were
    /// measured.
    deleted_but_open: Option<(u64, Instant)>,
}

enum Style {
    Atomic(atomic::Generations),
    InPlace,
}

impl Writer {
    pub fn new(target: &Path, update: Update, plan: &Plan, size_cap: u64) -> Self {
        let style = match update {
            Update::Atomic => Style::Atomic(atomic::Generations::new(size_cap, plan.has_sub_path)),
            Update::InPlace => Style::InPlace,
        };
        Self {
            target: target.to_owned(),
            style,
            mount_points: plan.mount_points.clone(),
            written: Payload::new(),
            is_complete: false,
            deleted_but_open: None,
        }
    }

    /// Opens the volume's root. All access uses this descriptor, so that nothing is written to the
    /// disk underneath if the tmpfs has been unmounted.
    fn root(&self) -> Result<KeptFolder, HostError> {
        let root = KeptFolder::open(&self.target)?;
        if !mount::is_tmpfs(&root) {
            return Err(io::Error::other("its tmpfs has been unmounted"))
                .during("write to", &self.target);
        }
        Ok(root)
    }

    /// Gives a new volume its group and its mount points.
    pub fn prepare(&self, plan: &Plan) -> Result<(), HostError> {
        let root = self.root()?;
        if let Some(group) = plan.group {
            // With the setgid bit, everything created below the root inherits the group, and
            // folders inherit the bit too.
            std::os::unix::fs::chown(root.path(), None, Some(group))
                .during("set the group of", &self.target)?;
            let mode = Permissions::from_mode(plan.root_mode | 0o2000);
            fs::set_permissions(root.path(), mode).during("set the mode of", &self.target)?;
        }
        self.mount_points
            .iter()
            .try_for_each(|point| files::create_folders(&root.path().join(point), FOLDER_MODE))
    }

    /// Takes over the files that an earlier process wrote. `keep` stores each file's content in
    /// memory, and may fail if there is no room.
    pub fn adopt<E: From<HostError>>(&mut self, keep: Keep<E>) -> Result<(), E> {
        let root = self.root()?;
        let folder = match &mut self.style {
            Style::Atomic(generations) => generations.adopt(&root.path())?,
            Style::InPlace => Some(root.path()),
        };
        folder.map_or(Ok(()), |folder| {
            read_back(&folder, "", &mut self.written, keep)
        })?;
        self.measure(&root);
        Ok(())
    }

    pub fn written(&self) -> &Payload {
        &self.written
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn is_up_to_date(&self, payload: &Payload) -> bool {
        self.is_complete && self.written == *payload
    }

    /// Returns the memory that the tmpfs uses, including old generations.
    pub fn memory(&self) -> u64 {
        let old = if let Style::Atomic(generations) = &self.style {
            generations.old_memory()
        } else {
            0
        };
        payload::memory(&self.written) + old + self.deleted_but_open.map_or(0, |(bytes, _)| bytes)
    }

    /// Whether the files that a write replaces are likely to stay in memory.
    pub fn may_keep_old_files(&self) -> bool {
        self.deleted_but_open.is_some()
            || matches!(&self.style, Style::Atomic(generations) if generations.has_many_bound())
    }

    /// Returns the memory to reserve for a payload that takes `payload_memory` bytes.
    ///
    /// A subPath mount keeps its generation for the container's life, and every other old
    /// generation stays for five seconds. That is too long to borrow memory from the reserve for
    /// other volumes' edits, so such a volume has its own reserve.
    pub fn reserved_for(&self, payload_memory: u64) -> u64 {
        let has_sub_path =
            matches!(&self.style, Style::Atomic(generations) if generations.has_sub_path());
        payload_memory * if has_sub_path { 3 } else { 1 }
    }

    fn measure(&mut self, root: &KeptFolder) {
        self.deleted_but_open = None;
        if let Ok((bytes, inodes)) = mount::usage(&root.path()) {
            let deleted_but_open = (bytes.used + inodes.used * KERNEL_BYTES_PER_INODE)
                .saturating_sub(self.memory() + UNCOUNTED);
            self.deleted_but_open =
                (deleted_but_open > 0).then(|| (deleted_but_open, Instant::now()));
        }
    }

    /// Replaces the record of the written payload with an equal one, so that the writer does not
    /// keep a separate copy of the same bytes.
    pub fn share(&mut self, equal: Payload) {
        self.written = equal;
    }

    /// Writes the payload. After an error, the volume holds either its previous files or the
    /// complete new payload.
    pub fn write(&mut self, payload: Payload) -> Result<(), HostError> {
        let root = self.root()?;
        let was_complete = std::mem::replace(&mut self.is_complete, false);
        let outcome = match &mut self.style {
            Style::Atomic(generations) => {
                generations.write(&root, &mut self.written, payload, was_complete)
            }
            Style::InPlace => {
                in_place::write(&root.path(), &mut self.written, payload, &self.mount_points)
            }
        };
        self.is_complete = outcome.is_ok();
        if matches!(self.style, Style::InPlace) {
            self.measure(&root);
        }
        let readable = |path: PathBuf| {
            self.target
                .join(path.strip_prefix(root.path()).unwrap_or(&path))
        };
        outcome.map_err(|error| HostError {
            path: readable(error.path),
            ..error
        })
    }

    /// Removes the old generations that are due. Returns when to call again.
    pub fn sweep(&mut self) -> Option<Instant> {
        if self.next_sweep()? <= Instant::now() {
            let root = self.root().ok()?;
            if let Style::Atomic(generations) = &mut self.style {
                generations.sweep(&root.path());
            }
            self.measure(&root);
        }
        self.next_sweep()
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        let due = if let Style::Atomic(generations) = &self.style {
            generations.next_sweep()
        } else {
            None
        };
        due.into_iter()
            .chain(
                self.deleted_but_open
                    .map(|(_, measured)| measured + OPEN_FILES_RECHECK_INTERVAL),
            )
            .min()
    }

    /// Whether a write has to wait for the next sweep.
    pub fn has_too_many_retired(&self) -> bool {
        matches!(&self.style, Style::Atomic(generations) if generations.has_too_many_retired())
    }

    /// Reads the note: a few bytes that are stored with the volume, where the pod cannot see them.
    pub fn note(&self) -> Option<Vec<u8>> {
        let mut note = vec![0; 16 * 1024];
        let length =
            rustix::fs::getxattr(self.root().ok()?.path(), NOTE_ATTRIBUTE, &mut note[..]).ok()?;
        note.truncate(length);
        Some(note)
    }

    pub fn set_note(&self, note: &[u8]) -> Result<(), HostError> {
        rustix::fs::setxattr(
            self.root()?.path(),
            NOTE_ATTRIBUTE,
            note,
            XattrFlags::empty(),
        )
        .during("put a note on", &self.target)
    }
}

fn create_file(folder: impl AsFd, path: &Path, file: &File) -> Result<(), HostError> {
    let create = || {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut handle = fs::File::from(rustix::fs::openat(
            folder,
            path,
            flags,
            Mode::from_raw_mode(0o600),
        )?);
        handle.write_all(&file.content)?;
        set_file_metadata(&handle, file, true)
    };
    create().during("write", path)
}

/// Sets a file's source index, owner and mode. By default a new file belongs to the first source
/// and to root, so those values are not set again.
fn set_file_metadata(handle: &fs::File, file: &File, is_new: bool) -> io::Result<()> {
    if !is_new || file.source != 0 {
        // Without the attribute, the file counts as a file of the first source. That matters only
        // if that source fails.
        let _ = rustix::fs::fsetxattr(
            handle,
            SOURCE_ATTRIBUTE,
            file.source.to_string().as_bytes(),
            XattrFlags::empty(),
        );
    }
    if !is_new || file.owner != 0 {
        fchown(handle, Some(file.owner), None)?;
    }
    handle.set_permissions(Permissions::from_mode(file.mode))
}

fn read_back<E: From<HostError>>(
    folder: &Path,
    prefix: &str,
    payload: &mut Payload,
    keep: Keep<E>,
) -> Result<(), E> {
    for entry in files::list(folder)? {
        let Ok(path) = FilePath::new(&format!("{prefix}{}", files::name_of(&entry))) else {
            continue;
        };
        let metadata = entry.symlink_metadata().during("inspect", &entry)?;
        if metadata.is_dir() {
            read_back(&entry, &format!("{}/", path.as_str()), payload, keep)?;
        } else if metadata.is_file() {
            let mut index = [0; 20];
            let length =
                rustix::fs::lgetxattr(&entry, SOURCE_ATTRIBUTE, &mut index[..]).unwrap_or(0);
            let source = String::from_utf8_lossy(&index[..length])
                .parse()
                .unwrap_or(0);
            let content = keep(fs::read(&entry).during("read", &entry)?)?;
            payload.insert(
                path,
                File {
                    content,
                    mode: metadata.mode() & 0o777,
                    owner: metadata.uid(),
                    source,
                    is_adopted: true,
                },
            );
        }
    }
    Ok(())
}
