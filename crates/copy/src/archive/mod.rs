//! A volume as one file that GNU tar and zstd can read, for storage that lacks owners, links or xattrs.
//!
//! It is a pax archive. Its first header has the digest of the volume, so a restore is verified like any copy.

mod pack;
mod pax;
mod transfer;
mod unpack;

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
};

use rustix::fs::{self, OFlags};

pub use self::{
    pack::pack,
    transfer::{read_whole, send, write_whole},
    unpack::unpack,
};
use crate::{
    destination::Destination,
    error::{CopyError, During, Result},
    volume::Volume,
};

pub const NAME: &str = "snapshot.tar.zst";
/// The name of a raw device's content in the archive.
const DEVICE_NAME: &[u8] = b"disk.img";
const BUFFER: usize = 1 << 20;

fn open(volume: &Volume) -> Result<File> {
    volume
        .open_file(NAME.as_bytes(), OFlags::RDONLY)
        .during("open", NAME.as_bytes())
}

/// Stores the archive that comes from [`pack`], and reads it again. A rename would upload it twice to S3, so it has its
/// name from the start. zstd tells a part from the whole.
pub fn store(mut archive: impl Read, destination: &Destination) -> Result<()> {
    let (name, limit) = (NAME.as_bytes(), destination.limit());
    let mut file = BufWriter::with_capacity(BUFFER, destination.make_file(name)?);
    let (mut buffer, mut length) = (vec![0; BUFFER], 0);
    loop {
        let count = archive.read(&mut buffer).map_err(read_error)?;
        length += count as u64;
        match count {
            0 => break,
            _ if length > limit => return Err(CopyError::TooLarge(limit)),
            _ => file.write_all(&buffer[..count]).during("write", name)?,
        }
    }
    file.flush()
        .and_then(|()| file.get_ref().sync_all())
        .during("write", name)?;
    drop(file);
    fs::syncfs(&destination.volume.top).during("sync", name)?;
    let mut stored = open(&destination.volume)?;
    let check = |file: &mut File| {
        io::copy(&mut zstd::Decoder::new(&mut *file)?, &mut io::sink())?;
        file.stream_position()
    };
    match check(&mut stored).map_err(damaged)? == length && length > 0 {
        true => Ok(()),
        false => Err(CopyError::WrongContent),
    }
}

fn damaged(cause: impl ToString) -> CopyError {
    CopyError::Archive(cause.to_string())
}

/// A connection that breaks says nothing about the archive.
fn read_error(error: io::Error) -> CopyError {
    error.downcast().unwrap_or_else(damaged)
}
