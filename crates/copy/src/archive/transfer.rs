//! Carries an archive to another node in pieces, so that a connection that breaks does not look like its end.

use std::io::{self, Read, Write};

use super::{BUFFER, NAME};
use crate::{
    error::{CopyError, During, Result},
    volume::Volume,
};

/// Passes on the archive that a volume holds.
pub fn send(volume: &Volume, mut output: impl Write) -> Result<()> {
    let (mut file, mut buffer) = (super::open(volume)?, vec![0; BUFFER]);
    while let count @ 1.. = file.read(&mut buffer).during("read", NAME.as_bytes())? {
        output
            .write_all(&buffer[..count])
            .map_err(CopyError::Connection)?;
    }
    Ok(())
}

/// Each piece has its length first, and the last is empty.
struct Pieces<S> {
    stream: S,
    /// `None` after the last piece.
    left: Option<usize>,
}

impl<S: Write> Write for Pieces<S> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let piece = &data[..data.len().min(BUFFER)];
        if !piece.is_empty() {
            self.stream
                .write_all(&[&(piece.len() as u32).to_le_bytes(), piece].concat())?;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<S: Read> Pieces<S> {
    fn read_piece(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            let mut length = [0; 4];
            self.stream.read_exact(&mut length)?;
            self.left = Some(u32::from_le_bytes(length) as usize).filter(|own| *own > 0);
        }
        let count = self.left.unwrap_or(0).min(buffer.len());
        self.stream.read_exact(&mut buffer[..count])?;
        self.left = self.left.map(|left| left - count);
        Ok(count)
    }
}

impl<S: Read> Read for Pieces<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.read_piece(buffer)).map_err(|error| io::Error::other(CopyError::Connection(error)))
    }
}

pub fn write_whole(
    stream: impl Write + Send,
    produce: impl FnOnce(&mut (dyn Write + Send)) -> Result<()>,
) -> Result<()> {
    let mut pieces = Pieces { stream, left: None };
    produce(&mut pieces)?;
    (pieces
        .stream
        .write_all(&[0; 4])
        .and_then(|()| pieces.flush()))
    .map_err(CopyError::Connection)
}

pub fn read_whole(stream: impl Read + Send) -> impl Read + Send {
    Pieces {
        stream,
        left: Some(0),
    }
}
