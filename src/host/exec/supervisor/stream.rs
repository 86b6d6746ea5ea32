//! Reads one of a call's pipes, and keeps the start and the end of what it carries.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read},
};

/// How much of the start, and of the end, of each stream is kept.
pub const KEPT_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub struct Stream {
    pub pipe: Option<File>,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    is_cut: bool,
    is_taken: bool,
}

impl Stream {
    pub fn of(pipe: Option<File>) -> Self {
        Self {
            pipe,
            ..Self::default()
        }
    }

    /// Reads once into the buffer, and returns what was read.
    pub fn read<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let Some(pipe) = &mut self.pipe else {
            return Ok(&[]);
        };
        let count = pipe.read(buffer)?;
        if count == 0 {
            self.pipe = None;
        } else if !self.is_taken {
            let (head, tail) = buffer[..count].split_at(count.min(KEPT_BYTES - self.head.len()));
            self.head.extend(head);
            self.is_cut |= push_within(&mut self.tail, tail, KEPT_BYTES);
        }
        Ok(&buffer[..count])
    }

    pub fn holds(&self, text: &[u8]) -> bool {
        let (front, back) = self.tail.as_slices();
        [&self.head, front, back]
            .concat()
            .windows(text.len())
            .any(|window| window == text)
    }

    pub fn take_text(&mut self) -> String {
        self.is_taken = true;
        let mut bytes = std::mem::take(&mut self.head);
        if self.is_cut {
            bytes.extend(b"\n...\n");
        }
        bytes.extend(std::mem::take(&mut self.tail));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Appends the bytes, and drops the oldest ones that are past the limit. Returns whether it dropped
/// any.
pub fn push_within(kept: &mut VecDeque<u8>, bytes: &[u8], limit: usize) -> bool {
    let excess = (kept.len() + bytes.len()).saturating_sub(limit);
    kept.drain(..excess.min(kept.len()));
    kept.extend(&bytes[bytes.len().saturating_sub(limit)..]);
    excess > 0
}
