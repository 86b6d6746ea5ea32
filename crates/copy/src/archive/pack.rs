//! Writes the archive of a volume that nothing writes to.

use std::{fs::File, io::Write, ops::Range, os::fd::AsFd, sync::atomic::Ordering::Relaxed};

use rustix::fs::{self, FileType};
use tar::{EntryType, Header};

use super::{
    DEVICE_NAME,
    pax::{self, Records},
};
use crate::{
    attributes::{Attributes, Handle},
    content::with_data,
    error::{CopyError, During, Result},
    model::{Body, Entry, Terms},
    pass::{Progress, scan, threads},
    volume::{READ, Volume, find, join},
};

const RECORD: usize = 512;
const CHUNK: u64 = 1 << 20;
/// The fastest level, since the upload waits for it.
const LEVEL: i32 = 1;

struct Packer<'a, W: Write> {
    volume: &'a Volume,
    terms: Terms,
    progress: &'a Progress,
    output: zstd::Encoder<'static, W>,
    written: u64,
}

/// `size` is that of the claim.
pub fn pack(
    volume: &Volume,
    output: impl Write + Send,
    size: u64,
    progress: &Progress,
) -> Result<()> {
    let terms = Terms::new(size, volume.device_size()?);
    let (top, outcome) = scan(volume, terms, progress)?;
    let mut output = zstd::Encoder::new(output, LEVEL).map_err(CopyError::Connection)?;
    output
        .include_checksum(true)
        .map_err(CopyError::Connection)?;
    let mut packer = Packer {
        volume,
        terms,
        progress,
        output,
        written: 0,
    };
    let note = hex::encode(postcard::to_stdvec(&(terms, outcome.digest)).map_err(super::damaged)?);
    packer.pax(
        EntryType::XGlobalHeader,
        &[(pax::DIGEST.into(), note.into())].into(),
    )?;
    threads()?.install(|| packer.entry(b"", top))?;
    for links in outcome.links.into_values() {
        let (first, _) = links.first.ok_or(CopyError::NotStill)?;
        for path in links.others {
            let records = [
                (b"path".into(), named(&path)),
                (b"linkpath".into(), named(&first)),
            ];
            packer.header(Header::new_ustar(), EntryType::Link, 0, records.into())?;
        }
    }
    packer.write(&[0; 2 * RECORD])?;
    (packer.output.finish().and_then(|mut output| output.flush())).map_err(CopyError::Connection)
}

fn named(path: &[u8]) -> Vec<u8> {
    [b"./", path].concat()
}

impl<W: Write> Packer<'_, W> {
    fn write(&mut self, data: &[u8]) -> Result<()> {
        self.written += data.len() as u64;
        self.output.write_all(data).map_err(CopyError::Connection)
    }

    fn pad(&mut self) -> Result<()> {
        self.write(
            &[0; RECORD][..(self.written.next_multiple_of(RECORD as u64) - self.written) as usize],
        )
    }

    fn plain_header(&mut self, mut header: Header, kind: EntryType, size: u64) -> Result<()> {
        // The real name is in the pax header.
        header.as_old_mut().name[0] = b'x';
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        self.write(header.as_bytes())
    }

    fn pax(&mut self, kind: EntryType, records: &Records) -> Result<()> {
        let bytes = pax::encode(records);
        self.plain_header(Header::new_ustar(), kind, bytes.len() as u64)?;
        self.write(&bytes)?;
        self.pad()
    }

    fn header(
        &mut self,
        header: Header,
        kind: EntryType,
        size: u64,
        records: Records,
    ) -> Result<()> {
        self.pax(EntryType::XHeader, &records)?;
        self.plain_header(header, kind, size)
    }

    fn entry(&mut self, path: &[u8], entry: Entry) -> Result<()> {
        match (&entry.body, self.terms.device_size) {
            (Body::Absent, _) => return Ok(()),
            (_, Some(size)) => {
                let attributes = Attributes {
                    mode: 0o600,
                    ..Attributes::default()
                };
                return self.file(
                    &self.volume.top,
                    DEVICE_NAME,
                    size,
                    &attributes,
                    &entry.body,
                );
            }
            _ => {}
        }
        let (found, stat) = find(&self.volume.top, path).during("open", path)?;
        let attributes =
            Attributes::read(Handle::Found(found.as_fd()), &stat).during("read", path)?;
        let (mut header, mut records) = describe(path, &attributes);
        let kind = match attributes.kind() {
            FileType::RegularFile => {
                let file = self.volume.reopen(&found, READ).during("open", path)?;
                return self.file(&file, path, stat.st_size as u64, &attributes, &entry.body);
            }
            FileType::Directory => EntryType::Directory,
            FileType::Symlink => {
                let target = fs::readlinkat(&found, c"", []).during("read", path)?;
                records.insert(b"linkpath".into(), target.into_bytes());
                EntryType::Symlink
            }
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
            // tar has no sockets. It makes a pipe of one, and a restore goes by the mode.
            _ => EntryType::Fifo,
        };
        let (major, minor) = (fs::major(stat.st_rdev), fs::minor(stat.st_rdev));
        (header
            .set_device_major(major)
            .and(header.set_device_minor(minor)))
        .during("read", path)?;
        self.header(header, kind, 0, records)?;
        match entry.body {
            Body::Folder(entries) => {
                (entries.into_iter()).try_for_each(|own| self.entry(&join(path, &own.name)?, own))
            }
            _ => Ok(()),
        }
    }

    fn file(
        &mut self,
        file: &File,
        path: &[u8],
        size: u64,
        attributes: &Attributes,
        body: &Body,
    ) -> Result<()> {
        let (block, mut ranges) = (self.terms.block_size(), Vec::<Range<u64>>::new());
        match body {
            Body::Large(blocks) => {
                for range in blocks
                    .iter()
                    .map(|(number, _)| number * block..size.min((number + 1) * block))
                {
                    match ranges.last_mut() {
                        Some(last) if last.end == range.start => last.end = range.end,
                        _ => ranges.push(range),
                    }
                }
            }
            _ => ranges.push(0..size),
        }
        let (header, mut records) = describe(path, attributes);
        let (stored, mut map) = (
            ranges.iter().map(|own| own.end - own.start).sum::<u64>(),
            vec![],
        );
        if stored < size {
            // This is GNU's sparse format 1.0. The empty last range gives the file its size.
            ranges.push(size..size);
            let lines = ranges
                .iter()
                .map(|own| format!("{}\n{}\n", own.start, own.end - own.start));
            map = format!("{}\n{}", ranges.len(), String::from_iter(lines)).into_bytes();
            map.resize(map.len().next_multiple_of(RECORD), 0);
            records.remove(&b"path"[..]);
            records.extend([
                (b"GNU.sparse.major".into(), b"1".into()),
                (b"GNU.sparse.minor".into(), b"0".into()),
                (pax::SPARSE_NAME.into(), named(path)),
                (pax::SPARSE_SIZE.into(), size.to_string().into()),
            ]);
        }
        self.header(
            header,
            EntryType::Regular,
            map.len() as u64 + stored,
            records,
        )?;
        self.write(&map)?;
        for range in ranges {
            for start in range.clone().step_by(CHUNK as usize) {
                let end = range.end.min(start + CHUNK);
                with_data(file, start..end, path, |data| self.write(data))?;
                self.progress.bytes.fetch_add(end - start, Relaxed);
            }
        }
        self.pad()
    }
}

fn describe(path: &[u8], attributes: &Attributes) -> (Header, Records) {
    let mut header = Header::new_ustar();
    header.set_mode(attributes.mode);
    header.set_uid(attributes.owner.into());
    header.set_gid(attributes.group.into());
    let mut records = Records::from([
        (b"path".into(), named(path)),
        (b"mtime".into(), pax::show_time(attributes.modified).into()),
        (b"atime".into(), pax::show_time(attributes.accessed).into()),
    ]);
    let xattrs = attributes.xattrs.iter();
    records.extend(
        xattrs.map(|(name, value)| ([pax::XATTR, &pax::escape(name)].concat(), value.clone())),
    );
    (header, records)
}
