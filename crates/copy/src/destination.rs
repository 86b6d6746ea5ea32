//! Applies changes to a volume that no pod has. Whatever they are, they stay inside it and within its size.

use std::{
    fs::File,
    io::Write,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::{
    fs::{self, AtFlags, FallocateFlags, FileType, Mode, OFlags},
    io::Errno,
};

use crate::{
    attributes::{Attributes, Handle, MAX_XATTR_BYTES},
    change::{Change, Sink},
    error::{CopyError, During, Result},
    model::{Digest, Entry, Terms},
    pass::{Progress, Scan, lock, scan, threads},
    volume::{Volume, find, join, kind_of, list, open_beneath, path_of, stat_in, write_back},
};

const PAGE: u64 = 4096;
/// What an inode counts for, so that empty files are not free.
const INODE_BYTES: u64 = 256;
/// Between two measurements, the copy may pass its limit by this part of it.
const OVERSHOOT: u64 = 16;
/// Writes go to the disk in pieces of this size while the copy goes on, so that the last sync has little to wait for.
const WRITE_BACK_BYTES: u64 = 8 << 20;

pub struct Destination {
    pub(crate) volume: Volume,
    limit: u64,
    /// How much may be written before the volume is measured again.
    allowance: Mutex<u64>,
    has_reflinks: AtomicBool,
    checked: Mutex<Scan>,
}

impl Destination {
    /// The files may take `limit` bytes.
    pub fn new(volume: Volume, limit: u64) -> Self {
        Self {
            volume,
            limit,
            allowance: 0.into(),
            has_reflinks: true.into(),
            checked: Mutex::default(),
        }
    }

    /// Returns the model of what an earlier try has left.
    pub(crate) fn take_stock(&self, terms: Terms, progress: &Progress) -> Result<Entry> {
        if self.volume.is_device != terms.device_size.is_some() {
            return Err(CopyError::Stream("a volume of another volumeMode"));
        }
        if self.volume.device_size()? < terms.device_size {
            return Err(CopyError::SmallDevice(terms.device_size.unwrap_or(0)));
        }
        let (top, outcome) = scan(&self.volume, terms, progress)?;
        for path in outcome.links.values().flat_map(|own| &own.others) {
            self.apply(path, Change::Remove, &[])?;
        }
        Ok(top)
    }

    /// Does now what [`Self::verify`] would do, so that it has only the later changes left.
    pub(crate) fn check(&self, terms: Terms, progress: &Progress) -> Result<()> {
        self.sync()?;
        if self.volume.has_reliable_times() {
            let earlier = std::mem::take(&mut *lock(&self.checked));
            *lock(&self.checked) = earlier.again(&self.volume, terms, progress, false)?;
        }
        Ok(())
    }

    /// Writes all to the disk, and reads it again.
    pub(crate) fn verify(&self, terms: Terms, expected: Digest, progress: &Progress) -> Result<()> {
        let top = &self.volume.top;
        let (synced, scanned) = std::thread::scope(|scope| {
            let syncing = scope.spawn(|| self.sync());
            let earlier = std::mem::take(&mut *lock(&self.checked));
            let scanned =
                (earlier.again(&self.volume, terms, progress, true)).map(|own| own.outcome.digest);
            (syncing.join().unwrap_or(Err(CopyError::Stopped)), scanned)
        });
        let found = synced.and(scanned)?;
        match found == expected {
            _ if found.content != expected.content => Err(CopyError::WrongContent),
            false if !self.volume.may_ignore_attributes() => Err(CopyError::WrongAttributes),
            _ if self.volume.is_device => Ok(()),
            _ => self.room(top.as_fd()).map(drop),
        }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub fn sync(&self) -> Result<()> {
        match self.volume.is_device {
            true => fs::fsync(&self.volume.top),
            false => fs::syncfs(&self.volume.top),
        }
        .during("sync", b"")
    }

    pub(crate) fn clear(&self) -> Result<()> {
        let clear = |name: &[u8], _| self.apply(name, Change::Remove, &[]);
        list(&self.volume.top, b"", clear)
    }

    fn room(&self, top: BorrowedFd) -> Result<u64> {
        let used = threads()?.install(|| measure(top, b""))?;
        self.limit
            .checked_sub(used)
            .ok_or(CopyError::TooLarge(self.limit))
    }

    /// `bytes` is the most that a change can add. Later passes mostly overwrite, so the true use is measured now and then.
    fn charge(&self, bytes: u64) -> Result<()> {
        let allowance = &mut *lock(&self.allowance);
        if *allowance < bytes && !self.volume.is_device {
            let top = self.volume.top.as_fd();
            // A thread of the pass that waited for another pool would take up more changes, and so this lock again.
            let room = std::thread::scope(|scope| scope.spawn(|| self.room(top)).join());
            *allowance = room.unwrap_or(Err(CopyError::Stopped))? + self.limit / OVERSHOOT;
        }
        *allowance = allowance.saturating_sub(bytes);
        Ok(())
    }

    fn parent_of<'a>(&self, path: &'a [u8]) -> Result<(OwnedFd, &'a [u8])> {
        let (folder, name) = match path.iter().rposition(|byte| *byte == b'/') {
            Some(at) => (&path[..at], &path[at + 1..]),
            None => (&[][..], path),
        };
        if matches!(name, b"" | b"." | b"..") {
            return Err(CopyError::Stream("a path with no name"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        Ok((
            open_beneath(&self.volume.top, folder, flags).during("open", folder)?,
            name,
        ))
    }

    /// Makes a file in place of whatever has its name.
    fn make<T>(
        &self,
        path: &[u8],
        make: impl Fn(BorrowedFd, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let (folder, name) = self.parent_of(path)?;
        match make(folder.as_fd(), name) {
            Err(Errno::EXIST) => {
                remove(folder.as_fd(), name, path)?;
                make(folder.as_fd(), name)
            }
            other => other,
        }
        .during("create", path)
    }

    pub(crate) fn make_file(&self, path: &[u8]) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        self.make(path, |folder, name| {
            open_beneath(folder, name, flags).map(File::from)
        })
    }

    fn set_attributes(&self, path: &[u8], attributes: &Attributes) -> Result<()> {
        let (found, _) = find(&self.volume.top, path).during("open", path)?;
        self.give(attributes, Handle::Found(found.as_fd()), path)
    }

    fn give(&self, attributes: &Attributes, handle: Handle, path: &[u8]) -> Result<()> {
        self.charge(attributes.xattr_bytes() as u64)?;
        attributes
            .apply(handle)
            .during("set the owner, mode, times or xattrs of", path)
    }

    fn link(&self, path: &[u8], first: &[u8]) -> Result<()> {
        let (folder, _) = self.parent_of(path)?;
        let times = |stat| Attributes::read(Handle::Found(folder.as_fd()), &stat);
        let before = fs::fstat(&folder).and_then(times).during("read", path)?;
        let (source, first_name) = self.parent_of(first)?;
        self.make(path, |folder, name| {
            fs::linkat(&source, first_name, folder, name, AtFlags::empty())
        })?;
        fs::utimensat(fs::CWD, path_of(&folder), &before.times(), AtFlags::empty())
            .during("set the times of", path)
    }

    fn zero(&self, file: &File, offset: u64, length: u64) -> std::io::Result<()> {
        const LARGEST_BLOCK: u64 = 4 << 20;
        match fs::fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        ) {
            Err(Errno::OPNOTSUPP) if length <= LARGEST_BLOCK => {
                file.write_all_at(&vec![0; length as usize], offset)
            }
            other => Ok(other?),
        }
    }
}

impl Sink for Destination {
    fn apply(&self, path: &[u8], change: Change, data: &[u8]) -> Result<()> {
        let open = || {
            self.volume
                .open_file(path, OFlags::WRONLY)
                .during("open", path)
        };
        self.charge(match change {
            Change::Remove | Change::Resize(_) | Change::SetAttributes(_) => 0,
            Change::Zero { length, .. } => length.min(self.limit),
            _ => data.len() as u64 + 2 * PAGE,
        })?;
        match change {
            Change::Remove => {
                let (folder, name) = self.parent_of(path)?;
                remove(folder.as_fd(), name, path)
            }
            Change::MakeFolder => {
                self.make(path, |folder, name| fs::mkdirat(folder, name, Mode::RWXU))
            }
            Change::MakeFile => self.make_file(path).map(drop),
            Change::PutFile(attributes) => {
                let mut file = self.make_file(path)?;
                match data.iter().all(|byte| *byte == 0) {
                    true => file.set_len(data.len() as u64),
                    false => file.write_all(data),
                }
                .during("write", path)?;
                self.give(&attributes, Handle::Open(file.as_fd()), path)
            }
            Change::PutSpecial { attributes, device } => {
                self.make(path, |folder, name| match attributes.kind() {
                    FileType::Symlink => fs::symlinkat(data, folder, name),
                    kind => fs::mknodat(folder, name, kind, Mode::empty(), device),
                })?;
                self.set_attributes(path, &attributes)
            }
            Change::Link => self.link(path, data),
            Change::Write { offset } => {
                let file = open()?;
                file.write_all_at(data, offset).during("write", path)?;
                let piece = (offset + data.len() as u64) / WRITE_BACK_BYTES;
                if piece > offset / WRITE_BACK_BYTES {
                    // This is only a hint. The sync at the end reports errors.
                    let _ = write_back(
                        &file,
                        (piece - 1) * WRITE_BACK_BYTES,
                        WRITE_BACK_BYTES,
                        false,
                    );
                }
                Ok(())
            }
            Change::Zero { offset, length } => {
                self.zero(&open()?, offset, length).during("write", path)
            }
            Change::Resize(size) => open()?.set_len(size).during("resize", path),
            Change::SetAttributes(attributes) => self.set_attributes(path, &attributes),
        }
    }

    fn reflink(&self, path: &[u8], source: &File) -> Option<File> {
        self.has_reflinks.load(Relaxed).then_some(())?;
        let file = self.volume.open_file(path, OFlags::RDWR).ok()?;
        if fs::ioctl_ficlone(&file, source).is_err() {
            self.has_reflinks.store(false, Relaxed);
            // It may have done a part.
            return file.set_len(0).ok().and(None);
        }
        let allowance = &mut *lock(&self.allowance);
        *allowance = allowance.saturating_sub(file.metadata().map_or(0, |own| own.len()));
        Some(file)
    }
}

fn remove(folder: BorrowedFd, name: &[u8], path: &[u8]) -> Result<()> {
    match fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {
            let inner = open_beneath(folder, name, OFlags::PATH).during("remove", path)?;
            list(&inner, path, |own, _| {
                remove(inner.as_fd(), own, &join(path, own)?)
            })?;
            fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
        }
        Err(Errno::NOENT) => Ok(()),
        other => other,
    }
    .during("remove", path)
}

/// Adds up what is in a folder. Other threads may remove files meanwhile.
fn measure(folder: BorrowedFd, path: &[u8]) -> Result<u64> {
    let mut bytes = 0;
    list(folder, path, |name, _| {
        let Ok(stat) = stat_in(folder, name) else {
            return Ok(());
        };
        // xfs sets blocks aside past the end of a file that grows.
        let own =
            (stat.st_blocks as u64 * 512).min(stat.st_size as u64 + PAGE + MAX_XATTR_BYTES as u64);
        bytes += INODE_BYTES;
        match kind_of(&stat) {
            FileType::Directory => {
                let inner = open_beneath(folder, name, OFlags::PATH).ok();
                bytes += own
                    + inner.map_or(Ok(0), |inner| measure(inner.as_fd(), &join(path, name)?))?;
            }
            _ => bytes += (u128::from(own) / u128::from(stat.st_nlink.max(1))) as u64,
        }
        Ok(())
    })?;
    Ok(bytes)
}
