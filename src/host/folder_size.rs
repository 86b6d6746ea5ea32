//! Adds up a folder whose content a pod chooses, in short steps. Nothing stays open between them, so no unmount has to wait.

use std::{
    ffi::{CStr, CString},
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags};

use super::{During, HostError};

/// Deeper folders are not entered. Each level takes a descriptor during a step.
const MAX_DEPTH: usize = 256;
const ENTRIES_PER_LOOK_AT_CLOCK: usize = 64;

#[derive(Default)]
pub struct Walk {
    /// Where to go on in the top folder.
    top_offset: i64,
    /// The same for each folder on the way down, with its name.
    levels: Vec<(CString, i64)>,
    pub bytes: u64,
    pub files: u64,
}

fn open(parent: impl AsFd, name: impl rustix::path::Arg, offset: i64) -> rustix::io::Result<Dir> {
    let flags =
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::NOATIME | OFlags::CLOEXEC;
    let mut folder = Dir::new(fs::openat(parent, name, flags, Mode::empty())?)?;
    folder.seek(offset)?;
    Ok(folder)
}

fn open_in(parent: &Dir, name: &CStr, offset: i64) -> Option<Dir> {
    open(parent.fd().ok()?, name, offset).ok()
}

impl Walk {
    /// Goes on for about this long, and returns whether the walk has ended. What is moved meanwhile may be missed.
    pub fn step(&mut self, top: &Path, time: Duration) -> Result<bool, HostError> {
        let (began, first) = (
            Instant::now(),
            open(CWD, top, self.top_offset).during("open", top)?,
        );
        let (device, mut folders) = (first.stat().during("measure", top)?.st_dev, vec![first]);
        for (name, offset) in &self.levels {
            match folders
                .last()
                .and_then(|parent| open_in(parent, name, *offset))
            {
                Some(folder) => folders.push(folder),
                None => break,
            }
        }
        self.levels.truncate(folders.len() - 1);
        for count in 1.. {
            let Some(folder) = folders.last_mut() else {
                break;
            };
            if count % ENTRIES_PER_LOOK_AT_CLOCK == 0 && began.elapsed() >= time {
                return Ok(false);
            }
            let Some(Ok(entry)) = folder.read() else {
                folders.pop();
                self.levels.pop();
                continue;
            };
            *self
                .levels
                .last_mut()
                .map_or(&mut self.top_offset, |own| &mut own.1) = entry.offset();
            let name = entry.file_name();
            if self.count(folder, name, device)
                && self.levels.len() < MAX_DEPTH
                && let Some(inner) = open_in(folder, name, 0)
            {
                folders.push(inner);
                self.levels.push((name.to_owned(), 0));
            }
        }
        Ok(true)
    }

    /// Returns whether the entry is a folder to enter.
    fn count(&mut self, parent: &Dir, name: &CStr, device: u64) -> bool {
        if name == c"." || name == c".." {
            return false;
        }
        let found = parent
            .fd()
            .and_then(|own| fs::statat(own, name, AtFlags::SYMLINK_NOFOLLOW));
        let Some(stat) = found.ok().filter(|own| own.st_dev == device) else {
            return false;
        };
        let is_folder = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        // Each link has its share, so no set of inodes has to be kept.
        let links = if is_folder { 1 } else { stat.st_nlink.max(1) };
        self.bytes += (i128::from(stat.st_blocks) * 512 / i128::from(links)) as u64;
        self.files += 1;
        is_folder
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink, process::Command};

    use super::*;

    #[test]
    fn a_walk_in_the_shortest_steps_agrees_with_du_on_random_trees() {
        for seed in 0..4 {
            let (top, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
            let mut folders = vec![top.path().to_owned()];
            for number in 0..600 {
                let path = folders[random.usize(..folders.len())].join(number.to_string());
                match random.u8(..10) {
                    0 => drop((fs::create_dir(&path).unwrap(), folders.push(path))),
                    1 => symlink("/usr", path).unwrap(),
                    2 => fs::File::create(path).unwrap().set_len(1 << 30).unwrap(),
                    kind => {
                        fs::write(&path, vec![1; random.usize(..20_000)]).unwrap();
                        (kind == 3)
                            .then(|| fs::hard_link(&path, path.with_extension("link")).unwrap());
                    }
                }
            }
            let (mut walk, mut steps) = (Walk::default(), 1);
            while !walk.step(top.path(), Duration::ZERO).unwrap() {
                steps += 1;
            }
            let du = Command::new("du")
                .args(["-sB1", "."])
                .current_dir(&top)
                .output()
                .unwrap()
                .stdout;
            let expected: u64 = String::from_utf8(du)
                .unwrap()
                .split('\t')
                .next()
                .unwrap()
                .parse()
                .unwrap();
            let own = std::os::unix::fs::MetadataExt::blocks(&top.path().metadata().unwrap()) * 512;
            assert_eq!(walk.bytes + own, expected, "seed {seed}");
            assert!(steps > 10 && walk.files >= 600);
        }
    }
}
