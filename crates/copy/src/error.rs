//! The errors of a copy.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("cannot {action} {path:?}: {source}{}", remedy(source))]
    File {
        action: &'static str,
        path: String,
        source: io::Error,
    },
    #[error("the connection to the other node has failed: {0}")]
    Connection(io::Error),
    #[error("the other node has sent {0}")]
    Stream(&'static str),
    #[error("the archive is damaged: {0}")]
    Archive(String),
    #[error(
        "the data takes more than the {0} bytes that the copy may have: request a larger claim. For a snapshot, grow its source"
    )]
    TooLarge(u64),
    #[error(
        "the volume has more than {0} million files and blocks: spread its data over several volumes"
    )]
    TooManyFiles(u64),
    #[error("the source still changes, so something other than its pods writes to it: stop that")]
    NotStill,
    #[error("the copy's content does not read back as it was written: check its storage")]
    WrongContent,
    #[error(
        "the copy's owners, modes, times or xattrs do not read back as they were written: use a class whose storage keeps them"
    )]
    WrongAttributes,
    #[error("the source has grown meanwhile")]
    Grown,
    #[error(
        "the source's device has {0} bytes, which is more than the copy's: request at least as much"
    )]
    SmallDevice(u64),
    #[error("the copy was stopped")]
    Stopped,
    #[error("cannot start the copier's threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error().unwrap_or(0) {
        libc::ENOSPC | libc::EDQUOT => ". Request a larger claim, or free space on the node",
        libc::EPERM | libc::EACCES => {
            ". A copy needs root's rights, so an NFS export needs no_root_squash"
        }
        libc::EOPNOTSUPP => ". Use a class whose storage keeps links, xattrs and ACLs",
        libc::ENAMETOOLONG => ". A path may have 4,095 bytes",
        libc::EXDEV => ". Something is mounted inside the volume: unmount it",
        _ => "",
    }
}

pub type Result<T> = std::result::Result<T, CopyError>;

pub trait During<T> {
    /// Names the action and the path within the volume.
    fn during(self, action: &'static str, path: &[u8]) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: &'static str, path: &[u8]) -> Result<T> {
        self.map_err(|error| CopyError::File {
            action,
            path: format!("/{}", String::from_utf8_lossy(&path[..path.len().min(300)])),
            source: error.into(),
        })
    }
}
