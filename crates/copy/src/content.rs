//! Reads a large file on all threads, and passes on the blocks that the destination lacks. Zeros become holes.

use std::{cell::RefCell, fs::File, io, ops::Range, os::unix::fs::FileExt};

use rayon::prelude::*;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::{
    change::{Change, Sink},
    error::{During, Result},
    model::Block,
    pass::Pass,
};

/// One read takes this much. It fits a processor's cache, so the hash finds the data there.
const SPAN: u64 = 256 << 10;
const SPANS_AT_ONCE: usize = 1024;
const PAGE: usize = 4096;

thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(vec![]) });

/// What lies past the end of the file counts as zeros, since the file may have shrunk.
pub fn with_data<T>(
    file: &File,
    range: Range<u64>,
    path: &[u8],
    work: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<T> {
    BUFFER.with_borrow_mut(|buffer| {
        let (length, mut filled) = ((range.end - range.start) as usize, 0);
        buffer.resize(length.max(buffer.len()), 0);
        while filled < length {
            match file.read_at(&mut buffer[filled..length], range.start + filled as u64) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                count => filled += count.during("read", path)?,
            }
        }
        buffer[filled..length].fill(0);
        work(&buffer[..length])
    })
}

fn is_zero(data: &[u8]) -> bool {
    data.chunks(PAGE)
        .all(|page| *page == [0; PAGE][..page.len()])
}

/// Returns the next range that is not a hole.
fn next_data(file: &File, offset: u64, size: u64) -> io::Result<Option<Range<u64>>> {
    let found = seek(file, SeekFrom::Data(offset))
        .and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?));
    match found {
        Ok(range) => Ok(Some(range.start..range.end.max(range.start + 1).min(size))
            .filter(|own| !own.is_empty())),
        Err(Errno::NXIO) => Ok(None),
        // A device does not know its holes.
        Err(Errno::INVAL) => Ok(Some(offset..size)),
        Err(error) => Err(error.into()),
    }
}

/// One large file of one pass.
pub struct Content<'a> {
    pub pass: &'a Pass<'a>,
    pub sink: &'a dyn Sink,
    pub path: &'a [u8],
    pub file: &'a File,
    pub size: u64,
    /// What the destination has.
    pub old: &'a [Block],
}

impl Content<'_> {
    pub fn compare(&self) -> Result<Vec<Block>> {
        let block = self.pass.terms.block_size();
        let (mut blocks, mut spans, mut offset) = (vec![], vec![], 0);
        let mut read = |spans: &mut Vec<Range<u64>>| {
            let found: Result<Vec<_>> = spans
                .par_drain(..)
                .map(|span| self.compare_span(span))
                .collect();
            found.map(|found| blocks.extend(found.into_iter().flatten()))
        };
        while offset < self.size
            && let Some(data) = next_data(self.file, offset, self.size).during("read", self.path)?
        {
            offset = data.start / block * block;
            let end = data.end.next_multiple_of(block).min(self.size);
            while offset < end {
                let next = end.min(offset + SPAN.max(block));
                spans.push(offset..next);
                offset = next;
                if spans.len() == SPANS_AT_ONCE {
                    read(&mut spans)?;
                }
            }
        }
        read(&mut spans)?;
        let has_become_zero = |(number, _): &&Block| {
            *number < self.size.div_ceil(block)
                && blocks.binary_search_by_key(number, |own| own.0).is_err()
        };
        for (number, _) in self.old.iter().filter(has_become_zero) {
            let (offset, length) = (number * block, block.min(self.size - number * block));
            self.sink
                .apply(self.path, Change::Zero { offset, length }, &[])?;
        }
        blocks.shrink_to_fit();
        Ok(blocks)
    }

    fn compare_span(&self, span: Range<u64>) -> Result<Vec<Block>> {
        let (terms, start) = (&self.pass.terms, span.start);
        let block = terms.block_size() as usize;
        with_data(self.file, span, self.path, |data| {
            // Each run has its range, and whether it is zeros that replace data.
            let (mut blocks, mut runs) = (vec![], Vec::<(Range<usize>, bool)>::new());
            for (index, content) in data
                .chunks(block)
                .enumerate()
                .filter(|(_, own)| !is_zero(own))
            {
                let (number, hash) = (
                    start / block as u64 + index as u64,
                    terms.hash_block(content),
                );
                blocks.push((number, hash));
                let old = self.old.binary_search_by_key(&number, |own| own.0).ok();
                if old.is_some_and(|at| self.old[at].1 == hash) {
                    continue;
                }
                for (at, page) in (index * block..).step_by(PAGE).zip(content.chunks(PAGE)) {
                    let is_hole = is_zero(page);
                    match runs.last_mut() {
                        _ if is_hole && old.is_none() => {}
                        Some((run, kind)) if run.end == at && *kind == is_hole => {
                            run.end += page.len()
                        }
                        _ => runs.push((at..at + page.len(), is_hole)),
                    }
                }
            }
            self.pass.count(data.len() as u64, blocks.len() as u64)?;
            for (run, is_hole) in runs {
                let (offset, length) = (start + run.start as u64, run.len() as u64);
                match is_hole {
                    true => self
                        .sink
                        .apply(self.path, Change::Zero { offset, length }, &[]),
                    false => self
                        .sink
                        .apply(self.path, Change::Write { offset }, &data[run]),
                }?;
            }
            Ok(blocks)
        })
    }
}
