//! Reads the mount table. This touches no mounted filesystem, so it cannot hang on a dead one.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use memchr::memmem;

use crate::host::{During, HostError};

const PATH: &str = "/proc/thread-self/mountinfo";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mount {
    pub id: u32,
    /// The filesystem's `major:minor`.
    pub device: String,
    /// The folder of that filesystem which is mounted here.
    pub root: PathBuf,
    pub point: PathBuf,
    /// This mount's own options, such as `ro,nosuid`.
    pub options: String,
    pub fs_type: String,
    pub source: PathBuf,
    /// The options that all mounts of the filesystem share.
    pub fs_options: String,
}

impl Mount {
    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|own| own == option)
    }

    pub fn has_fs_option(&self, option: &str) -> bool {
        self.fs_options.split(',').any(|own| own == option)
    }

    pub fn is_fuse(&self) -> bool {
        matches!(self.fs_type.split('.').next(), Some("fuse" | "fuseblk"))
    }

    pub fn is_read_only(&self) -> bool {
        self.has_option("ro") || self.has_fs_option("ro")
    }
}

pub fn read() -> Result<Vec<Mount>, HostError> {
    select(b"", |_| true)
}

/// Returns the mounts whose lines have the text, and that match.
pub fn select(text: &[u8], wanted: impl Fn(&Mount) -> bool) -> Result<Vec<Mount>, HostError> {
    search(open()?, text, wanted)
        .collect::<io::Result<_>>()
        .during("read", PATH)
}

fn open() -> Result<impl BufRead, HostError> {
    File::open(PATH).map(BufReader::new).during("open", PATH)
}

/// The mounts at or beneath a canonical path, outermost first. Mounts on one point are in the order in
/// which they were made.
pub fn under(path: &Path) -> Result<Vec<Mount>, HostError> {
    let mut mounts: Vec<Mount> = stream_under(path)?.collect::<Result<_, _>>()?;
    mounts.sort_by_key(|mount| mount.point.components().count());
    Ok(mounts)
}

/// Like [`under`], but yields the mounts from the oldest to the newest, and reads only as much of the
/// table as the caller takes.
pub fn stream_under(
    path: &Path,
) -> Result<impl Iterator<Item = Result<Mount, HostError>>, HostError> {
    let found = search(open()?, plain_name(path), move |mount| {
        mount.point.starts_with(path)
    });
    Ok(found.map(|mount| mount.during("read", PATH)))
}

/// The topmost mount at exactly this canonical path.
pub fn at(path: &Path) -> Result<Option<Mount>, HostError> {
    Ok(select(plain_name(path), |mount| mount.point == path)?.pop())
}

/// The oldest mount of the same filesystem. The table lists mounts from the oldest to the newest.
pub fn oldest(mount: &Mount) -> Result<Mount, HostError> {
    let is_same = |other: &Mount| other.device == mount.device;
    let first = search(open()?, mount.device.as_bytes(), is_same).next();
    first.unwrap_or(Ok(mount.clone())).during("read", PATH)
}

/// The mount on which a canonical path lies.
pub fn holder<'a>(table: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let above = table.iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.as_os_str().len())
}

/// The mounts of a canonical folder or of something in it, each with the path of its source inside that folder.
pub fn made_from<'a>(
    table: &'a [Mount],
    folder: &Path,
) -> impl Iterator<Item = (&'a Mount, &'a Path)> {
    let on_disk = holder(table, folder).and_then(|own| {
        Some((
            &own.device,
            own.root.join(folder.strip_prefix(&own.point).ok()?),
        ))
    });
    table.iter().filter_map(move |mount| {
        let (_, folder) = on_disk
            .as_ref()
            .filter(|(device, _)| **device == mount.device)?;
        Some((mount, mount.root.strip_prefix(folder).ok()?))
    })
}

/// Returns the path's last name, up to the first character that the kernel may escape. Each line of
/// the table that has the path has this text.
fn plain_name(path: &Path) -> &[u8] {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let mut parts = name.split(|byte| b" \t\n\\#".contains(byte));
    parts.next().unwrap_or_default()
}

/// The table of another process's namespace. It is empty if the process has gone.
pub fn of_process(pid: i32) -> Vec<Mount> {
    let table = File::open(format!("/proc/{pid}/mountinfo"));
    table
        .and_then(|table| parse(BufReader::new(table), |_| true))
        .unwrap_or_default()
}

pub fn parse(table: impl BufRead, wanted: impl Fn(&Mount) -> bool) -> io::Result<Vec<Mount>> {
    search(table, b"", wanted).collect()
}

/// Reads the table line by line, because it is large on a busy node and many calls read it at once.
/// Parsing a line costs more than reading it, so only the lines that have the text are parsed.
fn search(
    mut table: impl BufRead,
    text: &[u8],
    wanted: impl Fn(&Mount) -> bool,
) -> impl Iterator<Item = io::Result<Mount>> {
    let (finder, mut line) = (memmem::Finder::new(text), vec![]);
    std::iter::from_fn(move || {
        loop {
            line.clear();
            match table.read_until(b'\n', &mut line) {
                Ok(0) => return None,
                Ok(_) if finder.find(&line).is_none() => {}
                Ok(_) => {
                    let line = line.strip_suffix(b"\n").unwrap_or(&line);
                    if let Some(mount) = parse_line(line).filter(&wanted) {
                        return Some(Ok(mount));
                    }
                }
                Err(error) => return Some(Err(error)),
            }
        }
    })
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mut fields = line.split(|byte| *byte == b' ');
    let (id, _parent) = (text(fields.next()?).parse().ok()?, fields.next()?);
    let (device, root, point, options) = (
        fields.next()?,
        fields.next()?,
        fields.next()?,
        fields.next()?,
    );
    let mut fields = fields.skip_while(|field| *field != b"-").skip(1);
    Some(Mount {
        id,
        device: text(device),
        root: unescape(root),
        point: unescape(point),
        options: text(options),
        fs_type: text(fields.next()?),
        source: unescape(fields.next()?),
        fs_options: text(fields.next()?),
    })
}

/// Writes a path as the mount table and fstab do.
pub fn escape(path: &str) -> String {
    let escape = |letter| match letter {
        ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", u32::from(letter)),
        _ => letter.to_string(),
    };
    path.chars().map(escape).collect()
}

pub fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => {
                bytes.push(((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use proptest::prelude::*;

    use super::*;

    fn parse(table: &[u8]) -> Vec<Mount> {
        super::parse(table, |_| true).unwrap()
    }

    #[test]
    fn optional_fields_and_an_empty_source_are_read() {
        let mounts = parse(b"36 35 98:0 /a /mnt/my\\040disk rw,noatime shared:1 master:2 - ext4  ro,errors=continue\n");
        let [mount] = &mounts[..] else {
            panic!("{mounts:?}")
        };
        assert_eq!(
            (&*mount.point, &*mount.source),
            (Path::new("/mnt/my disk"), Path::new(""))
        );
        assert_eq!(
            (
                &*mount.fs_type,
                mount.is_read_only(),
                mount.has_option("noatime")
            ),
            ("ext4", true, true)
        );
    }

    #[test]
    fn the_real_table_has_a_root() {
        assert!(at(Path::new("/")).unwrap().is_some());
    }

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]
        #[test]
        fn any_path_survives_the_kernels_escaping(name in prop::collection::vec(1_u8.., 0..20)) {
            let mut line = b"1 2 0:3 / /".to_vec();
            for byte in &name {
                match byte {
                    b' ' | b'\t' | b'\n' | b'\\' => line.extend(format!("\\{byte:03o}").bytes()),
                    _ => line.push(*byte),
                }
            }
            line.extend(b" rw - tmpfs tmpfs rw\n");
            let mounts = parse(&line);
            prop_assert_eq!(&mounts[0].point.as_os_str().as_bytes()[1..], &name[..]);
        }

        #[test]
        fn a_search_finds_what_a_full_parse_finds(
            mounts in prop::collection::vec((1..12, "(/[ab #\\\\\n]{1,2}){0,3}"), 0..12),
            path in "(/[ab #\\\\\n]{1,2}){0,2}",
        ) {
            let escape = |path: &str| -> String {
                let escape = |c: char| if c.is_alphabetic() || c == '/' { c.to_string() } else { format!("\\{:03o}", c as u8) };
                path.chars().map(escape).collect()
            };
            let line = |(id, (minor, point)): (usize, &(i32, String))| format!("{id} 1 0:{minor} /a /{} rw - tmpfs 0:1 rw\n", escape(point.trim_start_matches('/')));
            let text: String = mounts.iter().enumerate().map(line).collect();
            let path = Path::new("/").join(path);
            let is_under = |mount: &Mount| mount.point.starts_with(&path);
            let found: io::Result<Vec<Mount>> = search(text.as_bytes(), plain_name(&path), is_under).collect();
            prop_assert_eq!(found.unwrap(), Vec::from_iter(parse(text.as_bytes()).into_iter().filter(is_under)));
        }

        #[test]
        fn garbage_gives_at_most_one_mount_per_line(table in "[ \\\\0-7a\n-]{0,80}") {
            prop_assert!(parse(table.as_bytes()).len() <= table.lines().count());
        }
    }
}
