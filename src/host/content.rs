//! The content of a driver's file. It may be larger than the agent's memory limit, so it is read as
//! a stream.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::{During, HostError};

#[derive(Clone, Debug)]
pub enum Content {
    Bytes(Vec<u8>),
    File(PathBuf),
}

impl Content {
    pub fn open(&self) -> Result<Box<dyn BufRead + '_>, HostError> {
        Ok(match self {
            Self::Bytes(bytes) => Box::new(&bytes[..]),
            Self::File(path) => Box::new(BufReader::with_capacity(
                64 << 10,
                File::open(path).during("read", path)?,
            )),
        })
    }

    /// Returns the first `length` bytes, or fewer if the content is shorter.
    pub fn start(&self, length: u64) -> Result<Vec<u8>, HostError> {
        let mut start = vec![];
        self.open()?
            .take(length)
            .read_to_end(&mut start)
            .map(|_| start)
            .during("read", self.name())
    }

    /// Returns the content's SHA-256 in hex.
    pub fn sha256(&self) -> Result<String, HostError> {
        let (mut reader, mut hash) = (self.open()?, Sha256::new());
        loop {
            let chunk = reader.fill_buf().during("read", self.name())?;
            let length = chunk.len();
            if length == 0 {
                return Ok(hex::encode(hash.finalize()));
            }
            hash.update(chunk);
            reader.consume(length);
        }
    }

    /// Whether a regular file with exactly this content and mode is at the path.
    pub fn is_at(&self, path: &Path, mode: u32) -> bool {
        let equals = || -> io::Result<bool> {
            let (mut own, mut other) = (
                self.open().map_err(io::Error::other)?,
                BufReader::new(File::open(path)?),
            );
            loop {
                let (left, right) = (own.fill_buf()?, other.fill_buf()?);
                let length = left.len().min(right.len());
                if length == 0 || left[..length] != right[..length] {
                    return Ok(left.is_empty() && right.is_empty());
                }
                own.consume(length);
                other.consume(length);
            }
        };
        has_mode(path, mode) && equals().unwrap_or(false)
    }

    fn name(&self) -> &Path {
        if let Self::File(path) = self {
            path
        } else {
            Path::new("a driver")
        }
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

pub fn has_mode(path: &Path, mode: u32) -> bool {
    path.symlink_metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o7777 == mode)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{host::files, support::sha256_hex};

    #[test]
    fn a_file_of_many_chunks_is_compared_and_hashed_whole() {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), vec![7; 200_000]);
        let path = folder.path().join("driver");
        files::replace(&path, &bytes, 0o755).unwrap();
        assert_eq!(
            Content::File(path.clone()).sha256().unwrap(),
            sha256_hex(&bytes)
        );
        let others = [
            bytes[1..].to_vec(),
            [&bytes[..], &[7]].concat(),
            [&bytes[1..], &[8]].concat(),
        ];
        assert!(
            others
                .into_iter()
                .all(|other| !Content::Bytes(other).is_at(&path, 0o755))
        );
        let same = Content::Bytes(bytes);
        assert!(same.is_at(&path, 0o755) && !same.is_at(&path, 0o644));
    }
}
