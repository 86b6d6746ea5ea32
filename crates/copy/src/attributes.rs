//! Reads and sets all that a file has beside its content.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags},
    io::{Errno, Result},
};
use serde::{Deserialize, Serialize};

use crate::volume::{kind_of, path_of};

/// All xattrs of one file may take this much.
pub const MAX_XATTR_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    /// With the file's type.
    pub mode: u32,
    pub owner: u32,
    pub group: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    pub accessed: (i64, u32),
    /// Sorted by name. ACLs are among them.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// A file that is open, or one that was only found.
#[derive(Clone, Copy)]
pub enum Handle<'a> {
    Open(BorrowedFd<'a>),
    Found(BorrowedFd<'a>),
}

/// The other xattrs belong to the filesystem, or to the node's security module, which labels a volume for each pod.
fn is_copied(name: &[u8]) -> bool {
    let prefixes = [
        "user.",
        "trusted.",
        "system.posix_acl_",
        "security.capability",
    ];
    prefixes.iter().any(|own| name.starts_with(own.as_bytes()))
        && !name.starts_with(b"trusted.SGI_")
}

/// The kernel allocates as much as the buffer has, so a small one comes first.
fn read_sized(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    const KERNELS_LIMIT: usize = 64 << 10;
    let read_into = |buffer: &mut [u8]| read(buffer).map(|length| buffer[..length].to_vec());
    match read_into(&mut [0; 256]) {
        Err(Errno::RANGE) => read_into(&mut vec![0; KERNELS_LIMIT]),
        other => other,
    }
}

impl Handle<'_> {
    fn xattr_names(self) -> Result<Vec<Vec<u8>>> {
        let names = match read_sized(|buffer| match self {
            Self::Open(file) => fs::flistxattr(file, buffer),
            Self::Found(file) => fs::listxattr(path_of(file), buffer),
        }) {
            Err(Errno::OPNOTSUPP) => vec![],
            other => other?,
        };
        let names = names
            .split(|byte| *byte == 0)
            .filter(|name| is_copied(name));
        Ok(names.map(<[u8]>::to_vec).collect())
    }

    fn file(&self) -> BorrowedFd<'_> {
        let (Self::Open(file) | Self::Found(file)) = self;
        file.as_fd()
    }
}

impl Attributes {
    pub fn read(handle: Handle, stat: &Stat) -> Result<Self> {
        let (mut xattrs, mut bytes) = (vec![], 0);
        for name in handle.xattr_names()? {
            match read_sized(|buffer| fs::getxattr(path_of(handle.file()), &*name, buffer)) {
                Err(Errno::NODATA) => {}
                value => xattrs.push((name, value?)),
            }
            bytes += xattrs
                .last()
                .map_or(0, |(name, value)| name.len() + value.len());
            if bytes > MAX_XATTR_BYTES {
                return Err(Errno::TOOBIG);
            }
        }
        xattrs.sort();
        Ok(Self {
            mode: stat.st_mode,
            owner: stat.st_uid,
            group: stat.st_gid,
            modified: (stat.st_mtime, stat.st_mtime_nsec as u32),
            accessed: (stat.st_atime, stat.st_atime_nsec as u32),
            xattrs,
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn xattr_bytes(&self) -> usize {
        (self.xattrs.iter())
            .map(|(name, value)| name.len() + value.len())
            .sum()
    }

    pub fn times(&self) -> Timestamps {
        let time = |(seconds, nanoseconds): (i64, u32)| Timespec {
            tv_sec: seconds,
            tv_nsec: nanoseconds.into(),
        };
        Timestamps {
            last_access: time(self.accessed),
            last_modification: time(self.modified),
        }
    }

    /// The order matters: a new owner takes setuid and capabilities away, and an ACL changes the mode.
    pub fn apply(&self, handle: Handle) -> Result<()> {
        let is_valid = self.xattrs.iter().all(|(name, _)| is_copied(name))
            && self.xattr_bytes() <= MAX_XATTR_BYTES
            && ![self.owner, self.group].contains(&u32::MAX);
        if !is_valid {
            return Err(Errno::INVAL);
        }
        let (file, mode) = (handle.file(), Mode::from_raw_mode(self.mode));
        let (owner, group) = (Uid::from_raw(self.owner), Gid::from_raw(self.group));
        fs::chownat(file, c"", Some(owner), Some(group), AtFlags::EMPTY_PATH)?;
        // A new file inherits its folder's ACL.
        for name in handle.xattr_names()? {
            fs::removexattr(path_of(file), name)?;
        }
        for (name, value) in &self.xattrs {
            fs::setxattr(path_of(file), &**name, value, XattrFlags::empty())?;
        }
        match handle {
            Handle::Open(_) => {
                fs::fchmod(file, mode).and_then(|()| fs::futimens(file, &self.times()))
            }
            Handle::Found(_) => {
                if kind_of(&fs::fstat(file)?) != FileType::Symlink {
                    fs::chmod(path_of(file), mode)?;
                }
                fs::utimensat(fs::CWD, path_of(file), &self.times(), AtFlags::empty())
            }
        }
    }
}
