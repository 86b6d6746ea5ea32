//! One pass over a volume. It compares each file with the model, sends what differs, and updates the model.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use rayon::prelude::*;
use rustix::{
    fs::{self, FileType, Stat},
    io::Errno,
    time::{ClockId, Timespec, clock_gettime},
};

use crate::{
    attributes::{Attributes, Handle},
    change::{Change, Nowhere, Sink},
    content::{Content, with_data},
    error::{CopyError, During, Result},
    model::{self, Body, Digest, Entry, MAX_MILLIONS, Terms},
    volume::{READ, Volume, find, join, kind_of, list, stat_in, write_back},
};

/// More threads would only wait for the disk, and take processors from pods.
const MAX_THREADS: usize = 8;
/// Enough for the deepest path. Only the part that is used takes memory.
const STACK: usize = 256 << 20;
/// A thread takes at least this many names of a folder, since threads that fill one folder wait for each other.
const NAMES_PER_THREAD: usize = 64;
/// A long name, or the path of a hard link, counts as several files.
const ITEM_BYTES: u64 = 100;
/// A direct write sets the ctime when it begins, and no call waits for its end.
const SETTLING_SECONDS: i64 = if cfg!(test) { 0 } else { 1 };

/// Other threads may read this, and may stop the copy.
#[derive(Default)]
pub struct Progress {
    /// What all passes have read.
    pub bytes: AtomicU64,
    pub files: AtomicU64,
    pub is_stopped: AtomicBool,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn threads() -> Result<rayon::ThreadPool> {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    let builder = rayon::ThreadPoolBuilder::new().stack_size(STACK);
    Ok(builder.num_threads(count.clamp(2, MAX_THREADS)).build()?)
}

/// A device and an inode.
pub type Inode = (u64, u64);

/// The names of a file that has several. Only the first is in the model, and the others are linked at the very end.
#[derive(Default)]
pub struct Links {
    pub first: Option<(Vec<u8>, Digest)>,
    pub others: Vec<Vec<u8>>,
}

/// What a pass has found.
#[derive(Default)]
pub struct Outcome {
    pub digest: Digest,
    pub links: HashMap<Inode, Links>,
    /// The destination is the source only if this is false, and if nothing was written meanwhile.
    pub has_gaps: bool,
}

pub struct Pass<'a> {
    pub terms: Terms,
    volume: &'a Volume,
    sink: &'a dyn Sink,
    progress: &'a Progress,
    /// Whether a later pass is to skip the files that have not changed.
    keeps_stamps: bool,
    /// The files with several names that the destination has.
    linked: HashSet<Inode>,
    items: AtomicU64,
    outcome: Mutex<Outcome>,
}

fn stamp_of(stat: &Stat) -> u64 {
    model::stamp((
        stat.st_dev,
        stat.st_ino,
        stat.st_size,
        stat.st_ctime,
        stat.st_ctime_nsec,
    ))
}

/// Whether any write from `now` on will give the file another ctime. Unlike the mtime, no pod can set that.
fn is_settled(stat: &Stat, now: Timespec) -> bool {
    let seconds = stat.st_ctime.saturating_add(SETTLING_SECONDS);
    match stat.st_ctime_nsec as i64 {
        // Small inodes have only whole seconds.
        0 => seconds < now.tv_sec,
        nanoseconds => (seconds, nanoseconds) < (now.tv_sec, now.tv_nsec),
    }
}

/// What has been read of a volume that only the copier writes to.
#[derive(Default)]
pub struct Scan {
    pub top: Entry,
    pub outcome: Outcome,
}

impl Scan {
    /// Reads what has changed since this scan.
    pub fn again(
        mut self,
        volume: &Volume,
        terms: Terms,
        progress: &Progress,
        is_last: bool,
    ) -> Result<Self> {
        let pass = Pass::new(volume, &Nowhere, terms, progress).after(self.outcome, is_last);
        self.outcome = threads()?.install(|| pass.run(&mut self.top))?;
        Ok(self)
    }
}

/// Reads all of a volume that nothing writes to.
pub fn scan(volume: &Volume, terms: Terms, progress: &Progress) -> Result<(Entry, Outcome)> {
    let Scan { top, outcome } = Scan::default().again(volume, terms, progress, true)?;
    Ok((top, outcome))
}

impl<'a> Pass<'a> {
    pub fn new(
        volume: &'a Volume,
        sink: &'a dyn Sink,
        terms: Terms,
        progress: &'a Progress,
    ) -> Self {
        Self {
            terms,
            volume,
            sink,
            progress,
            keeps_stamps: false,
            linked: HashSet::new(),
            items: 0.into(),
            outcome: Mutex::default(),
        }
    }

    pub fn after(self, earlier: Outcome, is_last: bool) -> Self {
        let sent = earlier
            .links
            .into_iter()
            .filter(|(_, own)| own.first.is_some());
        Self {
            linked: sent.map(|(inode, _)| inode).collect(),
            keeps_stamps: !is_last && self.volume.has_reliable_times(),
            ..self
        }
    }

    pub fn run(self, top: &mut Entry) -> Result<Outcome> {
        let file = &self.volume.top;
        match self.terms.device_size {
            Some(size) => {
                top.digest.content = self.large_file(file, size, b"", top, self.sink)?;
                lock(&self.outcome).digest = top.digest;
            }
            None => self.folder(file.as_fd(), b"", top)?,
        }
        self.sink.flush()?;
        let mut outcome = std::mem::take(&mut *lock(&self.outcome));
        for links in outcome.links.values() {
            // The name that the destination has is gone, so the next pass sends the file under another.
            let Some((first, digest)) = &links.first else {
                outcome.has_gaps = true;
                continue;
            };
            let names =
                (links.others.iter().chain([first])).map(|path| self.terms.hash(&[], &[path]));
            (outcome.digest).add(digest.named(names.fold(0, u64::wrapping_add), &self.terms));
        }
        Ok(outcome)
    }

    /// Counts what has been read, and the files or blocks that the model has to hold.
    pub fn count(&self, bytes: u64, items: u64) -> Result<()> {
        self.progress.bytes.fetch_add(bytes, Relaxed);
        if self.items.fetch_add(items, Relaxed) > MAX_MILLIONS * 1_000_000 {
            return Err(CopyError::TooManyFiles(MAX_MILLIONS));
        }
        match self.progress.is_stopped.load(Relaxed) {
            true => Err(CopyError::Stopped),
            false => Ok(()),
        }
    }

    fn add(&self, path: &[u8], digest: Digest) {
        let named = digest.named(self.terms.hash(&[], &[path]), &self.terms);
        lock(&self.outcome).digest.add(named);
    }

    /// The fraction of a second is copied but not checked, since not all storage keeps it.
    fn hash_attributes(&self, own: &Attributes) -> u64 {
        let numbers = [
            own.mode.into(),
            own.owner.into(),
            own.group.into(),
            own.modified.0 as u64,
        ];
        let xattrs =
            Vec::from_iter((own.xattrs.iter()).flat_map(|(name, value)| [&**name, &**value]));
        self.terms.hash(&numbers, &xattrs)
    }

    fn remove(&self, path: &[u8], entry: &mut Entry) -> Result<()> {
        entry.stamp = 0;
        match std::mem::take(&mut entry.body) {
            Body::Absent => Ok(()),
            _ => self.sink.apply(path, Change::Remove, &[]),
        }
    }

    fn folder(&self, folder: BorrowedFd, path: &[u8], entry: &mut Entry) -> Result<()> {
        let mut entries = match std::mem::take(&mut entry.body) {
            Body::Folder(entries) => entries,
            _ if path.is_empty() => Box::default(),
            _ => self
                .sink
                .apply(path, Change::MakeFolder, &[])
                .map(|()| Box::default())?,
        };
        self.follow_names(folder, path, &mut entries)?;
        // A cold disk gives inodes fastest in their own order.
        entries.sort_unstable_by_key(|own| own.order);
        let has_folders = fs::fstat(folder).during("read", path)?.st_nlink != 2;
        let share = if has_folders { 1 } else { NAMES_PER_THREAD };
        (entries.par_iter_mut().with_min_len(share))
            .try_for_each(|own| self.visit(folder, path, own))?;
        entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        entry.body = Body::Folder(entries);
        // These are always sent, since each change inside the folder has given it a new time.
        let read = || Attributes::read(Handle::Found(folder), &fs::fstat(folder)?);
        let attributes = read().during("read", path)?;
        entry.digest = Digest {
            content: 0,
            attributes: self.hash_attributes(&attributes),
        };
        self.add(path, entry.digest);
        self.sink
            .apply(path, Change::SetAttributes(attributes), &[])
    }

    /// Gives the entries the names that the folder has now. Removals come first, since they make room.
    fn follow_names(
        &self,
        folder: BorrowedFd,
        path: &[u8],
        entries: &mut Vec<Entry>,
    ) -> Result<()> {
        let known = entries.len();
        entries.iter_mut().for_each(|own| own.order = 0);
        list(folder, path, |name, inode| {
            let order = (inode as u32).max(1);
            match entries[..known].binary_search_by(|own| (*own.name).cmp(name)) {
                Ok(at) => entries[at].order = order,
                Err(_) => entries.push(Entry {
                    name: name.into(),
                    order,
                    ..Entry::default()
                }),
            }
            self.count(0, 1 + name.len() as u64 / ITEM_BYTES)
        })?;
        for gone in entries.iter_mut().filter(|own| own.order == 0) {
            self.remove(&join(path, &gone.name)?, gone)?;
        }
        entries.retain(|own| own.order != 0);
        // A name that is made again during the listing can come twice.
        entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        entries.dedup_by(|one, other| one.name == other.name);
        entries.shrink_to_fit();
        Ok(())
    }

    fn visit(&self, folder: BorrowedFd, parent: &[u8], entry: &mut Entry) -> Result<()> {
        let path = &join(parent, &entry.name)?;
        let same = (entry.stamp != 0)
            .then(|| stat_in(folder, &entry.name).ok())
            .flatten();
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let (found, stat) = match same.filter(|own| stamp_of(own) == entry.stamp) {
            Some(stat) => (None, stat),
            None => match find(folder, &entry.name) {
                Err(Errno::NOENT) => {
                    lock(&self.outcome).has_gaps = true;
                    return self.remove(path, entry);
                }
                other => other
                    .map(|(found, stat)| (Some(found), stat))
                    .during("open", path)?,
            },
        };
        if let Some(inner) = found
            .as_ref()
            .filter(|_| kind_of(&stat) == FileType::Directory)
        {
            entry.stamp = 0;
            return self.folder(inner.as_fd(), path, entry);
        }
        let inode = (stat.st_nlink > 1).then_some((stat.st_dev, stat.st_ino));
        inode
            .map(|_| self.count(0, path.len() as u64 / ITEM_BYTES))
            .transpose()?;
        if inode.is_some_and(|inode| !self.is_first_name(inode, path, entry)) {
            return self.remove(path, entry);
        }
        match &found {
            None => self.count(
                0,
                if let Body::Large(own) = &entry.body {
                    own.len() as u64
                } else {
                    0
                },
            )?,
            Some(found) => {
                match kind_of(&stat) {
                    FileType::RegularFile => self.file(
                        &self.volume.reopen(found, READ).during("open", path)?,
                        &stat,
                        path,
                        entry,
                    )?,
                    _ => self.special(found.as_fd(), &stat, path, entry)?,
                }
                self.progress.files.fetch_add(1, Relaxed);
                entry.stamp = if self.keeps_stamps && is_settled(&stat, now) {
                    stamp_of(&stat)
                } else {
                    0
                };
            }
        }
        match inode {
            Some(inode) => {
                lock(&self.outcome).links.entry(inode).or_default().first =
                    Some((path.clone(), entry.digest))
            }
            None => self.add(path, entry.digest),
        }
        Ok(())
    }

    /// The name that the destination has already stays the first, so that the file is not sent again.
    fn is_first_name(&self, inode: Inode, path: &[u8], entry: &Entry) -> bool {
        let may_be_first = !matches!(entry.body, Body::Absent) || !self.linked.contains(&inode);
        let outcome = &mut *lock(&self.outcome);
        let links = outcome.links.entry(inode).or_default();
        let is_first = may_be_first && links.first.is_none();
        match is_first {
            true => links.first = Some(Default::default()),
            false => links.others.push(path.to_vec()),
        }
        is_first
    }

    /// Records the new digest of a file that is sent whole. Returns whether the destination lacks its content.
    fn is_new(&self, entry: &mut Entry, content: u64, attributes: &Attributes) -> bool {
        let is_new = !matches!(entry.body, Body::Small) || entry.digest.content != content;
        let attributes = self.hash_attributes(attributes);
        (entry.body, entry.digest) = (
            Body::Small,
            Digest {
                content,
                attributes,
            },
        );
        is_new
    }

    fn special(
        &self,
        found: BorrowedFd,
        stat: &Stat,
        path: &[u8],
        entry: &mut Entry,
    ) -> Result<()> {
        let attributes = Attributes::read(Handle::Found(found), stat).during("read", path)?;
        let target = match kind_of(stat) {
            FileType::Symlink => fs::readlinkat(found, c"", [])
                .during("read", path)?
                .into_bytes(),
            _ => vec![],
        };
        let device = stat.st_rdev;
        let content = self
            .terms
            .hash(&[kind_of(stat).as_raw_mode().into(), device], &[&target]);
        match self.is_new(entry, content, &attributes) {
            true => self
                .sink
                .apply(path, Change::PutSpecial { attributes, device }, &target),
            false => self
                .sink
                .apply(path, Change::SetAttributes(attributes), &[]),
        }
    }

    fn file(&self, file: &File, stat: &Stat, path: &[u8], entry: &mut Entry) -> Result<()> {
        if self.keeps_stamps {
            // This waits for a `write` that has set the ctime, and is still copying its data.
            let _ = fs::seek(file, fs::SeekFrom::Data(0));
            // A write through `mmap` changes the ctime only if its page was clean.
            write_back(file, 0, 0, true).during("write back", path)?;
        }
        let attributes = Attributes::read(Handle::Open(file.as_fd()), stat).during("read", path)?;
        let size = stat.st_size as u64;
        if size <= self.terms.block_size() {
            self.count(size, 0)?;
            return with_data(file, 0..size, path, |data| {
                let content = self.terms.hash(&[], &[&self.terms.hash_block(data)]);
                match self.is_new(entry, content, &attributes) {
                    true => self.sink.apply(path, Change::PutFile(attributes), data),
                    false => self
                        .sink
                        .apply(path, Change::SetAttributes(attributes), &[]),
                }
            });
        }
        let mut twin = None;
        if !matches!(entry.body, Body::Large(_)) {
            self.sink.apply(path, Change::MakeFile, &[])?;
            twin = self.sink.reflink(path, file);
        }
        self.sink.apply(path, Change::Resize(size), &[])?;
        entry.digest = Digest {
            content: match &twin {
                Some(twin) => self.large_file(twin, size, path, entry, &Nowhere)?,
                None => self.large_file(file, size, path, entry, self.sink)?,
            },
            attributes: self.hash_attributes(&attributes),
        };
        self.sink
            .apply(path, Change::SetAttributes(attributes), &[])
    }

    /// Returns the hash of the content.
    fn large_file(
        &self,
        file: &File,
        size: u64,
        path: &[u8],
        entry: &mut Entry,
        sink: &dyn Sink,
    ) -> Result<u64> {
        let old = match std::mem::take(&mut entry.body) {
            Body::Large(blocks) => *blocks,
            _ => vec![],
        };
        let blocks = Content {
            pass: self,
            sink,
            path,
            file,
            size,
            old: &old,
        }
        .compare()?;
        let hash = |sum, (number, hash): &model::Block| self.terms.hash(&[sum, *number], &[hash]);
        let content = blocks.iter().fold(self.terms.hash(&[size], &[]), hash);
        entry.body = Body::Large(blocks.into());
        Ok(content)
    }
}
