//! Keeps the space of an image file reserved. Its sticky bit, which means nothing else on a file, says that it is.

use std::{
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

use rustix::{
    fs::{FallocateFlags, Mode, fallocate},
    io::Errno,
};

use super::loop_device;
use crate::host::{During, HostError, mount};

pub const RESERVED: Mode = Mode::SVTX;

pub fn is_reserved(file: &Metadata) -> bool {
    file.is_file() && Mode::from_raw_mode(file.mode()).contains(RESERVED)
}

/// The bytes of the file that have no place on its disk.
pub fn holes(file: &Metadata) -> u64 {
    file.len().saturating_sub(file.blocks() * 512)
}

/// Gives the file this much of its disk, and makes it at least as long. Its content stays. Some filesystems cannot, such as
/// NFS before 4.2. There its holes only count against the room for other volumes.
pub fn allocate(file: &File, bytes: u64) -> rustix::io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        outcome => outcome,
    }
}

/// Fills the holes of a reserved image. `mkfs` makes them, and so does the kernel when it zeroes a range. Returns whether
/// the path is such an image.
pub fn refill(path: &Path) -> Result<bool, HostError> {
    let Some(found) = path.metadata().ok().filter(is_reserved) else {
        return Ok(false);
    };
    if holes(&found) > 0 {
        let file = File::options()
            .write(true)
            .open(path)
            .during("open", path)?;
        allocate(&file, found.len()).during("reserve the space of", path)?;
    }
    Ok(true)
}

/// Stops `fstrim` from taking the space of a reserved image away. [`loop_device::renew_unused`] undoes it.
pub fn forbid_discards(path: &Path) -> Result<(), HostError> {
    if path.metadata().is_ok_and(|found| is_reserved(&found)) {
        let file = path.canonicalize().during("resolve", path)?;
        for device in loop_device::over(&file) {
            device.forbid_discards();
        }
    }
    Ok(())
}

/// Whether the path is an image that may need more space, on a disk that has next to none.
pub fn is_starved(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.is_file() && holes(&found) > 0)
        && mount::usage(path).is_ok_and(|(disk, _)| disk.is_full())
}
