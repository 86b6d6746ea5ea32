//! Extracts one file from a download or from a stack of image layers. Nothing is ever unpacked to
//! disk.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
};

use tar::{Archive, EntryType};

use super::{FILE_CAP, FetchError};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const XZ: &[u8] = b"\xfd7zXZ\0";
const BZIP2: &[u8] = b"BZh";
const ZIP: &[u8] = b"PK\x03\x04";
/// The memory, in KiB, that is needed to decompress the output of `xz -9`.
const XZ_MEMORY: u32 = 70 << 10;
const MAX_LINKS: usize = 40;
/// Bounds the memory of an archive's index.
const MAX_INDEX_BYTES: usize = 64 << 20;

#[derive(Clone)]
enum Entry {
    /// A regular file, with its position among the archive's entries.
    File(usize),
    Folder,
    Link(String),
    Other,
}

pub struct Layer {
    file: File,
    entries: BTreeMap<String, Entry>,
    /// `whiteouts` are the paths that this layer deletes from lower layers, and `opaque` are the
    /// folders that it empties.
    whiteouts: BTreeSet<String>,
    opaque: BTreeSet<String>,
    /// The first entry whose name or target leaves the archive's root.
    escape: Option<String>,
}

fn decompressed(mut file: &File) -> io::Result<Box<dyn Read + '_>> {
    file.rewind()?;
    let mut reader = BufReader::new(file);
    Ok(match reader.fill_buf()? {
        start if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        start if start.starts_with(ZSTD) => Box::new(zstd::Decoder::with_buffer(reader)?),
        start if start.starts_with(XZ) => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(reader, true, XZ_MEMORY))
        }
        _ => Box::new(reader),
    })
}

fn names(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

fn leaves_root(path: &str) -> bool {
    path.starts_with('/')
        || names(path)
            .try_fold(0_usize, |depth, name| {
                if name == ".." {
                    depth.checked_sub(1)
                } else {
                    Some(depth + 1)
                }
            })
            .is_none()
}

impl Layer {
    pub fn index(file: File, cap: u64) -> Result<Self, FetchError> {
        let mut layer = Self {
            file,
            entries: BTreeMap::new(),
            whiteouts: BTreeSet::new(),
            opaque: BTreeSet::new(),
            escape: None,
        };
        let source = layer.file.try_clone().map_err(FetchError::Unpack)?;
        let mut archive =
            Archive::new(decompressed(&source).map_err(FetchError::Unpack)?.take(cap));
        let (mut index_bytes, mut is_too_large) = (0, false);
        let scanned = archive.entries().and_then(|entries| {
            for (position, entry) in entries.enumerate() {
                let entry = entry?;
                let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                let (path, target) = (
                    text(&entry.path_bytes()),
                    text(&entry.link_name_bytes().unwrap_or_default()),
                );
                // Each folder of the path may become an entry of its own.
                index_bytes += (path.len() + 64) * names(&path).count().min(path.len() / 64 + 1)
                    + target.len();
                is_too_large =
                    index_bytes > MAX_INDEX_BYTES || entry.size() > cap || path.len() > 4096;
                if is_too_large {
                    break;
                }
                layer.add(&path, entry.header().entry_type(), position, target);
            }
            Ok(())
        });
        if is_too_large || archive.into_inner().limit() == 0 {
            return Err(FetchError::TooLarge {
                what: "the expanded archive".to_owned(),
                cap,
            });
        }
        scanned.map(|()| layer).map_err(FetchError::Unpack)
    }

    fn add(&mut self, given: &str, kind: EntryType, position: usize, target: String) {
        let path = names(given).collect::<Vec<_>>().join("/");
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
        let from_root = if kind.is_symlink() && !target.starts_with('/') {
            format!("./{folder}/{target}")
        } else {
            target.clone()
        };
        if leaves_root(given) || leaves_root(&from_root) {
            self.escape.get_or_insert_with(|| given.to_owned());
        }
        for (end, _) in path.match_indices('/') {
            self.entries
                .entry(path[..end].to_owned())
                .or_insert(Entry::Folder);
        }
        match (name.strip_prefix(".wh."), kind) {
            (Some(".wh..opq"), _) => _ = self.opaque.insert(folder.to_owned()),
            (Some(hidden), _) => {
                _ = self.whiteouts.insert(
                    format!("{folder}/{hidden}")
                        .trim_start_matches('/')
                        .to_owned(),
                )
            }
            (None, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse) => {
                _ = self.entries.insert(path, Entry::File(position))
            }
            (None, EntryType::Directory) => _ = self.entries.insert(path, Entry::Folder),
            (None, EntryType::Symlink) => _ = self.entries.insert(path, Entry::Link(target)),
            // A hard link refers to the file as it is in this layer, even if later layers change or
            // delete the link's target.
            (None, EntryType::Link) => {
                let known = self
                    .entries
                    .get(&names(&target).collect::<Vec<_>>().join("/"))
                    .cloned();
                self.entries.insert(
                    path,
                    known.unwrap_or_else(|| Entry::Link(format!("/{target}"))),
                );
            }
            (None, _) => _ = self.entries.insert(path, Entry::Other),
        }
    }

    /// Returns whether this layer hides what the lower layers have at this path.
    fn hides(&self, path: &str) -> bool {
        let mut folders = [""]
            .into_iter()
            .chain(path.match_indices('/').map(|(end, _)| &path[..end]));
        let is_replaced = |folder: &str| {
            !folder.is_empty()
                && self
                    .entries
                    .get(folder)
                    .is_some_and(|entry| !matches!(entry, Entry::Folder))
        };
        self.whiteouts.contains(path)
            || folders.any(|folder| {
                self.opaque.contains(folder)
                    || self.whiteouts.contains(folder)
                    || is_replaced(folder)
            })
    }

    fn read(&self, position: usize) -> Result<Vec<u8>, FetchError> {
        let mut archive = Archive::new(decompressed(&self.file).map_err(FetchError::Unpack)?);
        let entry = archive.entries().and_then(|mut entries| {
            entries
                .nth(position)
                .unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
        });
        read_capped(entry.map_err(FetchError::Unpack)?)
    }
}

fn read_capped(source: impl Read) -> Result<Vec<u8>, FetchError> {
    let mut content = vec![];
    match source
        .take(FILE_CAP + 1)
        .read_to_end(&mut content)
        .map_err(FetchError::Unpack)? as u64
    {
        size if size > FILE_CAP => Err(FetchError::TooLarge {
            what: "the file".to_owned(),
            cap: FILE_CAP,
        }),
        _ => Ok(content),
    }
}

/// Returns the file at `path`, as a container would see it. `layers` begins with the topmost layer.
/// Returns `None` if the answer depends on layers below the given ones.
pub fn find(layers: &[Layer], path: &str) -> Result<Option<Vec<u8>>, FetchError> {
    let missing = || FetchError::PathMissing(path.to_owned());
    let (mut remaining, mut resolved): (VecDeque<String>, Vec<String>) =
        (names(path).map(str::to_owned).collect(), vec![]);
    let mut links = 0;
    while let Some(name) = remaining.pop_front() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        let here = resolved
            .iter()
            .chain([&name])
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join("/");
        let Some(layer) = layers
            .iter()
            .find(|layer| layer.entries.contains_key(&here) || layer.hides(&here))
        else {
            return Ok(None);
        };
        match layer.entries.get(&here) {
            Some(Entry::Folder) => resolved.push(name),
            Some(Entry::File(position)) if remaining.is_empty() => {
                return layer.read(*position).map(Some);
            }
            Some(Entry::Link(target)) if links < MAX_LINKS => {
                links += 1;
                if target.starts_with('/') {
                    resolved.clear();
                }
                names(target)
                    .rev()
                    .for_each(|name| remaining.push_front(name.to_owned()));
            }
            _ => return Err(missing()),
        }
    }
    Err(missing())
}

#[derive(PartialEq)]
enum Packing {
    Zip,
    Tar,
    /// One file, which may be compressed.
    None,
}

fn packing(download: &File) -> Result<Packing, FetchError> {
    let mut start = vec![];
    decompressed(download)
        .and_then(|content| content.take(512).read_to_end(&mut start))
        .map_err(FetchError::Unpack)?;
    // The oldest tar format has no magic number, but every header has a checksum.
    let is_tar = start.len() == 512
        && Archive::new(&start[..])
            .entries()
            .is_ok_and(|entries| entries.raw(true).next().is_some_and(|first| first.is_ok()));
    match start {
        _ if is_tar => Ok(Packing::Tar),
        _ if start.starts_with(ZIP) => Ok(Packing::Zip),
        _ if start.starts_with(BZIP2) => Err(FetchError::Bzip2),
        _ => Ok(Packing::None),
    }
}

fn file_of_zip(download: File, path: &str) -> Result<Vec<u8>, FetchError> {
    let unpack = |error: zip::result::ZipError| FetchError::Unpack(error.into());
    let mut archive = zip::ZipArchive::new(BufReader::new(download)).map_err(unpack)?;
    let wanted = names(path).collect::<Vec<_>>().join("/");
    let index = [format!("./{wanted}"), wanted]
        .iter()
        .find_map(|name| archive.index_for_name(name));
    let file = index
        .map(|index| archive.by_index(index))
        .transpose()
        .map_err(unpack)?;
    read_capped(
        file.filter(|file| file.is_file())
            .ok_or_else(|| FetchError::PathMissing(path.to_owned()))?,
    )
}

pub fn file_of_archive(download: File, path: &str) -> Result<Vec<u8>, FetchError> {
    if packing(&download)? == Packing::Zip {
        return file_of_zip(download, path);
    }
    let mut archive = Layer::index(download, FILE_CAP)?;
    match archive.escape.take() {
        Some(entry) => Err(FetchError::Escapes(entry)),
        None => find(&[archive], path)?.ok_or_else(|| FetchError::PathMissing(path.to_owned())),
    }
}

/// Returns the content of a download that is a single file, decompressing it if necessary.
pub fn single_file(download: File) -> Result<Vec<u8>, FetchError> {
    if packing(&download)? != Packing::None {
        return Err(FetchError::NeedsPath);
    }
    read_capped(decompressed(&download).map_err(FetchError::Unpack)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a tar archive. Each word of `entries` is `path=content`, `path->symlink` or
    /// `path=>hard link`.
    fn archive(entries: &str) -> File {
        let mut builder = tar::Builder::new(tempfile::tempfile().unwrap());
        for word in entries.split(' ') {
            let kinds = [
                ("->", EntryType::Symlink),
                ("=>", EntryType::Link),
                ("=", EntryType::Regular),
            ];
            let ((path, rest), kind) = kinds
                .into_iter()
                .find_map(|(mark, kind)| Some((word.split_once(mark)?, kind)))
                .unwrap();
            let (mut header, content) = (
                tar::Header::new_old(),
                if kind.is_file() { rest } else { "" },
            );
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header
                .set_link_name_literal(if kind.is_file() { "" } else { rest })
                .unwrap();
            header.set_entry_type(kind);
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn text(found: Result<Option<Vec<u8>>, FetchError>) -> String {
        found.map_or_else(
            |error| error.reason().to_owned(),
            |content| {
                content.map_or("deeper".into(), |content| {
                    String::from_utf8(content).unwrap()
                })
            },
        )
    }

    #[test]
    fn a_file_is_found_as_a_container_would_see_it() {
        for (layers, expected) in [
            (&["bin/d=top", "bin/d=low"][..], "top"),
            (&["bin/other=x", "./bin/d=low"], "low"),
            (&["bin/other=x"], "deeper"),
            (&["bin/.wh.d=", "bin/d=low"], "PathMissing"),
            (&[".wh.bin=", "bin/d=low"], "PathMissing"),
            (&["bin/.wh..wh..opq=", "bin/d=low"], "PathMissing"),
            (&["bin/.wh..wh..opq= bin/d=top", "bin/d=low"], "top"),
            (&["bin/other=x", "bin=file", "bin/d=low"], "PathMissing"),
            (
                &[
                    "usr/bin/d->../../../opt/real",
                    "bin->/usr/bin opt/real=linked",
                ],
                "linked",
            ),
            (&["first=hard bin/d=>first"], "hard"),
            (&["first=newer", "first=hard bin/d=>first"], "hard"),
            (&[".wh.first=", "./first=hard bin/d=>./first"], "hard"),
            (&["bin/d->d"], "PathMissing"),
            (&["bin/d/inner=x"], "PathMissing"),
        ] {
            let stack: Vec<Layer> = layers
                .iter()
                .map(|layer| Layer::index(archive(layer), FILE_CAP).unwrap())
                .collect();
            assert_eq!(text(find(&stack, "/bin/d")), expected, "{layers:?}");
        }
    }

    #[test]
    fn common_archive_and_compression_formats_are_read() {
        let folder = tempfile::tempdir().unwrap();
        let pack = |command: &str| {
            let script = format!("mkdir -p v1; echo driver >v1/d; rm -f out; {command}");
            let status = std::process::Command::new("sh")
                .args(["-ec", &script])
                .current_dir(&folder)
                .status();
            assert!(status.unwrap().success(), "{command}");
            File::open(folder.path().join("out")).unwrap()
        };
        for command in ["cp v1/d out", "gzip <v1/d >out", "xz -9 <v1/d >out"] {
            assert_eq!(
                text(single_file(pack(command)).map(Some)),
                "driver\n",
                "{command}"
            );
        }
        for command in [
            "tar cf out v1",
            "tar czf out ./v1",
            "tar cJf out v1",
            "zip -qr - v1 >out",
        ] {
            assert_eq!(
                text(file_of_archive(pack(command), "./v1/d").map(Some)),
                "driver\n",
                "{command}"
            );
            assert_eq!(
                text(file_of_archive(pack(command), "v1").map(Some)),
                "PathMissing",
                "{command}"
            );
            assert!(
                matches!(single_file(pack(command)), Err(FetchError::NeedsPath)),
                "{command}"
            );
        }
        assert!(matches!(
            single_file(pack("printf BZh9 >out")),
            Err(FetchError::Bzip2)
        ));
    }

    #[test]
    fn an_archive_that_reaches_outside_or_expands_too_far_is_refused() {
        for entries in [
            "d=x ../evil=x",
            "d=x /etc/evil=x",
            "d->/bin/sh",
            "d=x a/l->../../etc",
            "d=>../x",
        ] {
            assert_eq!(
                text(file_of_archive(archive(entries), "d").map(Some)),
                "ArchiveUnsafe",
                "{entries}"
            );
        }
        assert_eq!(
            text(file_of_archive(archive("v1/real=x v1/d->../v1/real"), "./v1/d").map(Some)),
            "x"
        );
        assert!(matches!(
            Layer::index(archive("a=1 b=2 c=3"), 2048),
            Err(FetchError::TooLarge { .. })
        ));
    }
}
