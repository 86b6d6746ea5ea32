//! Opens what is in a volume. No name leads out of it, and no device or pipe in it is ever opened.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
};

use crate::error::{During, Result};

/// One system call takes a path of this many bytes. It limits the nesting too.
const MAX_PATH: usize = 4095;
/// The flags that read without a trace.
pub const READ: OFlags = OFlags::RDONLY.union(OFlags::NOATIME);

/// A folder, or a raw device, which counts as one file with an empty path.
pub struct Volume {
    pub(crate) top: File,
    pub(crate) is_device: bool,
    own_descriptors: OwnedFd,
}

impl Volume {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        let is_device = !path.metadata().during("open", b"")?.is_dir();
        let top = File::options()
            .read(true)
            .write(is_writable && is_device)
            .open(path);
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self {
            top: top.during("open", b"")?,
            is_device,
            own_descriptors: fs::open("/proc/self/fd", flags, Mode::empty()).during("open", b"")?,
        })
    }

    /// The size of a raw device.
    pub(crate) fn device_size(&self) -> Result<Option<u64>> {
        let size = self.is_device.then(|| (&self.top).seek(SeekFrom::End(0)));
        size.transpose().during("measure", b"")
    }

    /// Opens the very file that [`find`] gave, whatever its name leads to by now.
    pub(crate) fn reopen(&self, found: &OwnedFd, flags: OFlags) -> rustix::io::Result<File> {
        let (name, flags) = (found.as_raw_fd().to_string(), flags | OFlags::CLOEXEC);
        fs::openat(&self.own_descriptors, name, flags, Mode::empty()).map(File::from)
    }

    pub(crate) fn open_file(&self, path: &[u8], flags: OFlags) -> io::Result<File> {
        if self.is_device {
            return self.top.try_clone();
        }
        match find(&self.top, path)? {
            (found, stat) if kind_of(&stat) == FileType::RegularFile => {
                Ok(self.reopen(&found, flags)?)
            }
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// Whether each write to a file leaves a new ctime, also one through `mmap` to a page that has been written back.
    /// tmpfs has no write-back, and a server has a clock of its own.
    pub(crate) fn has_reliable_times(&self) -> bool {
        const EXT4_XFS_BTRFS_F2FS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010];
        self.is_on(&EXT4_XFS_BTRFS_F2FS)
    }

    /// Whether the mount's options may decide the owners and modes of all files.
    pub(crate) fn may_ignore_attributes(&self) -> bool {
        const FUSE_CIFS_SMB2: [u32; 3] = [0x6573_5546, 0xff53_4d42, 0xfe53_4d42];
        self.is_on(&FUSE_CIFS_SMB2)
    }

    fn is_on(&self, types: &[u32]) -> bool {
        !self.is_device
            && fs::fstatfs(&self.top).is_ok_and(|own| types.contains(&(own.f_type as u32)))
    }
}

pub fn kind_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn open_beneath(folder: impl AsFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let mode = match flags.contains(OFlags::CREATE) {
        true => Mode::RUSR | Mode::WUSR,
        false => Mode::empty(),
    };
    let path = if path.is_empty() { b"." } else { path };
    fs::openat2(
        folder,
        path,
        flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        mode,
        rules,
    )
}

/// Returns a handle that opens nothing. Even to open a device can do harm, and a pod may make device files.
pub fn find(folder: impl AsFd, path: &[u8]) -> rustix::io::Result<(OwnedFd, Stat)> {
    let found = open_beneath(folder, path, OFlags::PATH)?;
    fs::fstat(&found).map(|stat| (found, stat))
}

/// A path to the very file that [`find`] gave, for the calls that take no such handle. It does not follow a symlink.
pub fn path_of(found: impl AsFd) -> String {
    format!("/proc/self/fd/{}", found.as_fd().as_raw_fd())
}

pub fn stat_in(folder: impl AsFd, name: &[u8]) -> rustix::io::Result<Stat> {
    fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
}

/// Passes on each name in the folder, with its inode.
pub fn list(
    folder: impl AsFd,
    path: &[u8],
    mut take: impl FnMut(&[u8], u64) -> Result<()>,
) -> Result<()> {
    let open = || Dir::new(open_beneath(&folder, b"", READ | OFlags::DIRECTORY)?);
    let entries = match open() {
        // The folder has just been removed.
        Err(Errno::NOENT) => return Ok(()),
        other => other.during("list", path)?,
    };
    for entry in entries {
        let entry = entry.during("list", path)?;
        match entry.file_name().to_bytes() {
            b"." | b".." => {}
            name => take(name, entry.ino())?,
        }
    }
    Ok(())
}

pub fn join(folder: &[u8], name: &[u8]) -> Result<Vec<u8>> {
    let path = match folder.is_empty() {
        true => name.to_vec(),
        false => [folder, name].join(&b'/'),
    };
    match path.len() <= MAX_PATH {
        true => Ok(path),
        false => Err(Errno::NAMETOOLONG).during("copy", &path),
    }
}

/// Writes a file's changed pages to its disk. A length of 0 means all of it.
#[allow(unsafe_code, reason = "no library in use wraps this call")]
pub fn write_back(file: &File, offset: u64, length: u64, waits: bool) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let flags = libc::SYNC_FILE_RANGE_WRITE | if waits { wait } else { 0 };
    // SAFETY: the call takes only numbers, and the descriptor is open.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
