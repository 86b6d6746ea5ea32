//! Restores a volume from its archive. Whoever can write to the archive's storage may have changed it.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::atomic::Ordering::Relaxed,
};

use rustix::fs::makedev;
use tar::{EntryType, Header};

use super::{
    BUFFER, damaged,
    pax::{self, Records},
    read_error,
};
use crate::{
    attributes::Attributes,
    change::{Change, Sink},
    destination::Destination,
    error::{CopyError, Result},
    model::{Body, Digest, MAX_MILLIONS, Terms},
    pass::{Progress, threads},
};

const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_NUMBER_BYTES: u64 = 32;
const RECORD: u64 = 512;

struct Unpacker<'a> {
    destination: &'a Destination,
    progress: &'a Progress,
    /// The folders on the way to the current file. Each gets its attributes after its content.
    folders: Vec<(Vec<u8>, Attributes)>,
    buffer: Vec<u8>,
}

pub fn unpack(
    archive: impl Read + Send,
    destination: &Destination,
    progress: &Progress,
) -> Result<()> {
    let mut unpacker = Unpacker {
        destination,
        progress,
        folders: vec![],
        buffer: vec![0; BUFFER],
    };
    let (terms, digest) = threads()?.install(|| unpacker.read(archive))?;
    destination.verify(terms, digest, progress)
}

impl Unpacker<'_> {
    fn read(&mut self, archive: impl Read) -> Result<(Terms, Digest)> {
        let mut archive = tar::Archive::new(zstd::Decoder::new(archive).map_err(damaged)?);
        let (mut note, mut records) = (None, Records::new());
        for entry in archive.entries().map_err(damaged)?.raw(true) {
            let mut entry = entry.map_err(read_error)?;
            let header = entry.header().clone();
            if header.entry_type().is_pax_local_extensions() || note.is_none() {
                let mut bytes = vec![];
                (&mut entry)
                    .take(MAX_HEADER_BYTES)
                    .read_to_end(&mut bytes)
                    .map_err(read_error)?;
                records = pax::decode(&bytes)?;
                note = note.map_or_else(|| self.begin(&records), Ok).map(Some)?;
            } else {
                self.entry(
                    &header,
                    &std::mem::take(&mut records),
                    BufReader::new(entry),
                )?;
            }
        }
        self.close_folders(None)?;
        note.ok_or_else(|| damaged("it is empty"))
    }

    /// Removes what an earlier try has left.
    fn begin(&self, records: &Records) -> Result<(Terms, Digest)> {
        let note = records
            .get(pax::DIGEST.as_bytes())
            .and_then(|own| hex::decode(own).ok());
        let note = note.and_then(|own| postcard::from_bytes::<(Terms, Digest)>(&own).ok());
        let (terms, digest) = note.ok_or_else(|| damaged("Flexor has not written it"))?;
        match (terms.device_size, self.destination.volume.is_device) {
            (None, false) => self.destination.clear()?,
            (Some(size), true) => {
                let Body::Large(blocks) = self.destination.take_stock(terms, self.progress)?.body
                else {
                    return Err(damaged("it has no device"));
                };
                for offset in blocks.iter().map(|(number, _)| number * terms.block_size()) {
                    let length = terms.block_size().min(size - offset);
                    self.destination
                        .apply(b"", Change::Zero { offset, length }, &[])?;
                }
            }
            _ => return Err(damaged("it has a volume of another volumeMode")),
        }
        Ok((terms, digest))
    }

    /// Closes the folders that do not lead to this path.
    fn close_folders(&mut self, next: Option<&[u8]>) -> Result<()> {
        let leads_there = |folder: &[u8]| {
            let rest = next.and_then(|path| path.strip_prefix(folder));
            rest.is_some_and(|rest| {
                !rest.is_empty() && (folder.is_empty() || rest.starts_with(b"/"))
            })
        };
        while let Some((path, attributes)) = self.folders.pop_if(|(own, _)| !leads_there(own)) {
            self.destination
                .apply(&path, Change::SetAttributes(attributes), &[])?;
        }
        Ok(())
    }

    fn entry(&mut self, header: &Header, records: &Records, content: impl BufRead) -> Result<()> {
        let (destination, record) = (self.destination, |key: &str| records.get(key.as_bytes()));
        let path =
            (record(pax::SPARSE_NAME).or(record("path"))).and_then(|own| own.strip_prefix(b"./"));
        let path = path.ok_or_else(|| damaged("a file has no name"))?;
        let target = record("linkpath").map_or(&[][..], Vec::as_slice);
        self.progress.files.fetch_add(1, Relaxed);
        if header.entry_type() == EntryType::Link {
            return destination.apply(
                path,
                Change::Link,
                target.strip_prefix(b"./").unwrap_or(target),
            );
        }
        self.close_folders(Some(path))?;
        let attributes =
            attributes_of(header, records).ok_or_else(|| damaged("a header cannot be read"))?;
        match header.entry_type() {
            EntryType::Directory if path.is_empty() => self.folders.push((vec![], attributes)),
            EntryType::Directory => {
                destination.apply(path, Change::MakeFolder, &[])?;
                self.folders.push((path.to_vec(), attributes));
            }
            EntryType::Regular => {
                let stored = header.entry_size().map_err(damaged)?;
                let size = record(pax::SPARSE_SIZE).and_then(|own| pax::number(own));
                self.file(path, attributes, stored, size, content)?
            }
            _ => {
                let [major, minor] =
                    [header.device_major(), header.device_minor()].map(|own| own.ok().flatten());
                let device = makedev(major.unwrap_or(0), minor.unwrap_or(0));
                destination.apply(path, Change::PutSpecial { attributes, device }, target)?
            }
        }
        Ok(())
    }

    fn file(
        &mut self,
        path: &[u8],
        attributes: Attributes,
        stored: u64,
        sparse_size: Option<u64>,
        mut content: impl BufRead,
    ) -> Result<()> {
        let (destination, is_device) = (self.destination, self.destination.volume.is_device);
        let ranges = match sparse_size {
            Some(_) => read_map(&mut content)?,
            None => vec![(0, stored)],
        };
        if !is_device {
            destination.apply(path, Change::MakeFile, &[])?;
            destination.apply(path, Change::Resize(sparse_size.unwrap_or(stored)), &[])?;
        }
        for (start, length) in ranges {
            for done in (0..length).step_by(BUFFER) {
                let data = &mut self.buffer[..(length - done).min(BUFFER as u64) as usize];
                content.read_exact(data).map_err(read_error)?;
                self.progress.bytes.fetch_add(data.len() as u64, Relaxed);
                destination.apply(
                    path,
                    Change::Write {
                        offset: start.saturating_add(done),
                    },
                    data,
                )?;
            }
        }
        match is_device {
            true => Ok(()),
            false => destination.apply(path, Change::SetAttributes(attributes), &[]),
        }
    }
}

/// Returns the offset and the length of each range of a sparse file.
fn read_map(content: &mut impl BufRead) -> Result<Vec<(u64, u64)>> {
    let mut length = 0;
    let mut number = || {
        let mut line = vec![];
        length += content
            .take(MAX_NUMBER_BYTES)
            .read_until(b'\n', &mut line)
            .map_err(read_error)? as u64;
        pax::number::<u64>(line.trim_ascii_end())
            .ok_or_else(|| damaged("a sparse file's map cannot be read"))
    };
    let count = number()?;
    if count > MAX_MILLIONS * 1_000_000 {
        return Err(CopyError::TooManyFiles(MAX_MILLIONS));
    }
    let ranges = (0..count)
        .map(|_| Ok((number()?, number()?)))
        .collect::<Result<_>>()?;
    io::copy(
        &mut content.take(length.next_multiple_of(RECORD) - length),
        &mut io::sink(),
    )
    .map_err(read_error)?;
    Ok(ranges)
}

fn attributes_of(header: &Header, records: &Records) -> Option<Attributes> {
    let time = |key: &str| pax::read_time(records.get(key.as_bytes())?);
    let xattr = |(key, value): (&Vec<u8>, &Vec<u8>)| {
        Some((pax::unescape(key.strip_prefix(pax::XATTR)?), value.clone()))
    };
    Some(Attributes {
        mode: header.mode().ok()?,
        owner: header.uid().ok()?.try_into().ok()?,
        group: header.gid().ok()?.try_into().ok()?,
        modified: time("mtime")?,
        accessed: time("atime")?,
        xattrs: records.iter().filter_map(xattr).collect(),
    })
}
