//! Seeded random trees and edits, and the comparison of two trees.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    io,
    os::unix::{
        ffi::OsStringExt,
        fs::{MetadataExt, PermissionsExt, lchown, symlink},
    },
};

use rustix::fs::{AtFlags, CWD, FallocateFlags, FileType, Mode, Timespec, Timestamps, XattrFlags};

use super::*;

pub struct Editor {
    top: PathBuf,
    random: fastrand::Rng,
}

fn all_under(path: &Path) -> Vec<PathBuf> {
    let inner = fs::read_dir(path).ok().filter(|_| !path.is_symlink());
    let mut inner = Vec::from_iter(inner.into_iter().flatten().flatten().map(|own| own.path()));
    inner.sort();
    [path.to_owned()]
        .into_iter()
        .chain(inner.iter().flat_map(|own| all_under(own)))
        .collect()
}

/// An ACL that also gives the user 7 its rights.
fn acl(rights: u8) -> Vec<u8> {
    let entries = [
        (1, 7, u32::MAX),
        (2, rights, 7),
        (4, 5, u32::MAX),
        (16, 7, u32::MAX),
        (32, 0, u32::MAX),
    ];
    let entries = entries
        .map(|(tag, rights, id): (u8, u8, u32)| [[tag, 0, rights, 0], id.to_le_bytes()].concat());
    [vec![2, 0, 0, 0], entries.concat()].concat()
}

impl Editor {
    pub fn new(top: &Path, seed: u64) -> Self {
        Self {
            top: top.to_owned(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn bytes(&mut self) -> Vec<u8> {
        let most = self
            .random
            .choice([1, 100, 20_000, 70_000, 600_000])
            .unwrap();
        let mut bytes = vec![0; self.random.usize(..most)];
        if self.random.u8(..5) > 0 {
            self.random.fill(&mut bytes);
        }
        bytes
    }

    pub fn edit(&mut self, count: usize) {
        for _ in 0..count {
            // Many of them do not suit the file that they hit.
            let _ = self.edit_once();
        }
    }

    fn edit_once(&mut self) -> io::Result<()> {
        let all = all_under(&self.top);
        let is_kind = |kind: fn(&fs::Metadata) -> bool| {
            move |own: &&PathBuf| own.symlink_metadata().is_ok_and(|own| kind(&own))
        };
        let folder = self
            .random
            .choice(Vec::from_iter(
                all.iter().filter(is_kind(fs::Metadata::is_dir)),
            ))
            .unwrap();
        let file = self.random.choice(Vec::from_iter(
            all.iter().filter(is_kind(fs::Metadata::is_file)),
        ));
        let file = fs::File::options().write(true).open(file.unwrap_or(folder));
        let names: [&[u8]; 7] = [
            b"a",
            b"b",
            b"c d",
            b"\xff\xfe",
            b"new\nline",
            b"-=%",
            &[b'n'; 200],
        ];
        let new = folder.join(OsString::from_vec(
            self.random.choice(names).unwrap().to_vec(),
        ));
        let (any, offset) = (
            self.random.choice(&all).unwrap(),
            self.random.u64(..900_000),
        );
        let xattr = |name: &str, value: &[u8]| {
            Ok(rustix::fs::lsetxattr(
                any,
                name,
                value,
                XattrFlags::empty(),
            )?)
        };
        let is_root = cfg!(feature = "privileged-tests");
        match self.random.u8(..20) {
            0..=2 => fs::create_dir(new),
            3..=6 => io::Write::write_all(&mut fs::File::create_new(new)?, &self.bytes()),
            7 | 8 => file?.write_all_at(&self.bytes(), offset),
            9 => file?.set_len(offset),
            10 => Ok(rustix::fs::fallocate(
                file?,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                offset / 9,
                offset,
            )?),
            11 => symlink(
                self.random.choice(["/", "../..", "a", "x\ny"]).unwrap(),
                new,
            ),
            12 => fs::hard_link(any, new),
            13 if *any != self.top => fs::rename(any, new),
            14 if *any != self.top => fs::remove_file(any).or_else(|_| fs::remove_dir_all(any)),
            15 => {
                let kinds = [FileType::Fifo, FileType::Socket, FileType::CharacterDevice];
                let kind = self.random.choice(kinds).unwrap();
                Ok(rustix::fs::mknodat(
                    CWD,
                    new,
                    kind,
                    Mode::RUSR,
                    rustix::fs::makedev(1, 3),
                )?)
            }
            16 if is_root && self.random.bool() => {
                lchown(any, Some(self.random.u32(..4_000_000)), Some(9))
            }
            16 if !any.is_symlink() => fs::set_permissions(
                any,
                fs::Permissions::from_mode(self.random.u32(..0o10000) | 0o700),
            ),
            17 => match self.random.u8(..5) {
                0 => xattr("user.a=%3D", &[b'\n', 0, self.random.u8(..)]),
                1 => xattr("trusted.empty", b""),
                2 => xattr("system.posix_acl_access", &acl(self.random.u8(..8))),
                3 => xattr("system.posix_acl_default", &acl(self.random.u8(..8))),
                _ => Ok(rustix::fs::lremovexattr(any, "user.a=%3D")?),
            },
            _ => {
                let time = Timespec {
                    tv_sec: self.random.i64(-1 << 30..1 << 31),
                    tv_nsec: self.random.i64(..1 << 29).rem_euclid(1 << 29),
                };
                let times = Timestamps {
                    last_access: time,
                    last_modification: time,
                };
                Ok(rustix::fs::utimensat(
                    CWD,
                    any,
                    &times,
                    AtFlags::SYMLINK_NOFOLLOW,
                )?)
            }
        }
    }
}

/// A line for each name, with all that a copy has to keep.
pub fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let mut first_names = HashMap::new();
    let line = |path: PathBuf| {
        let (own, name) = (
            path.symlink_metadata().unwrap(),
            path.strip_prefix(top).unwrap().to_owned(),
        );
        let mut content = std::hash::DefaultHasher::new();
        std::hash::Hash::hash(
            &own.is_file().then(|| fs::read(&path).unwrap()),
            &mut content,
        );
        let mut names = [0; 1024];
        let length = rustix::fs::llistxattr(&path, &mut names).unwrap();
        let names = names[..length]
            .split(|byte| *byte == 0)
            .filter(|own| !own.is_empty());
        let xattrs = BTreeMap::from_iter(names.map(|name| {
            let mut value = [0; 1024];
            let length = rustix::fs::lgetxattr(&path, name, &mut value).unwrap();
            (
                String::from_utf8_lossy(name).into_owned(),
                value[..length].to_vec(),
            )
        }));
        let first = first_names.entry(own.ino()).or_insert(name.clone());
        let facts = (
            own.uid(),
            own.gid(),
            own.mtime(),
            own.mtime_nsec(),
            own.rdev(),
            path.read_link().ok(),
        );
        (
            name,
            format!(
                "{:o} {facts:?} {xattrs:?} {first:?} {:x}",
                own.mode(),
                std::hash::Hasher::finish(&content)
            ),
        )
    };
    all_under(top).into_iter().map(line).collect()
}

#[track_caller]
pub fn assert_equal(source: &Path, copy: &Path) {
    let (source, copy) = (describe(source), describe(copy));
    for name in source.keys().chain(copy.keys()) {
        assert_eq!(source.get(name), copy.get(name), "{name:?}");
    }
}
