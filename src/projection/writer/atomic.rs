//! The kubelet's layout: `name -> ..data/name`, and `..data -> ..<time>`, which one rename replaces.
//!
//! Unlike the kubelet's, an old generation stays for a moment, since a reader may be half way into it.

use std::{
    collections::{BTreeSet, VecDeque},
    fs, io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;

use super::{FOLDER_MODE, create_file};
use crate::{
    host::{During, HostError, files, if_present, mountinfo},
    projection::payload::{self, Payload},
    support::fail_point,
};

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";
/// How long an old generation stays, and the least when edits come fast.
const GRACE: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(250)];
/// The kubelet resolves a subPath, and binds it only some process starts later.
const SUB_PATH_GRACE: [Duration; 2] = [Duration::from_secs(5); 2];
const MOST_RETIRED: usize = 64;

pub struct Generations {
    current: Option<String>,
    retired: VecDeque<Retired>,
    /// Past their time, but bound into a container, which cannot start from a deleted file.
    bound: Vec<String>,
    size_cap: u64,
    has_sub_path: bool,
}

struct Retired {
    name: String,
    since: Instant,
    size: u64,
}

impl Generations {
    pub fn new(size_cap: u64, has_sub_path: bool) -> Self {
        Self { current: None, retired: VecDeque::new(), bound: vec![], size_cap, has_sub_path }
    }

    /// Returns the current generation's folder. Any other, whole or not, is retired.
    pub fn adopt(&mut self, root: &Path) -> Result<Option<PathBuf>, HostError> {
        let link = if_present(fs::read_link(root.join(DATA))).during("read", root.join(DATA))?;
        self.current = link.map(|link| files::name_of(&link)).filter(|name| root.join(name).is_dir());
        for name in files::list(root)?.iter().map(|entry| files::name_of(entry)) {
            if name.starts_with("..") && name != DATA && Some(&name) != self.current.as_ref() {
                match name.as_str() {
                    NEXT_DATA => files::remove_file(&root.join(name))?,
                    _ => self.retired.push_back(Retired { name, since: Instant::now(), size: 0 }),
                }
            }
        }
        Ok(self.current.as_ref().map(|name| root.join(name)))
    }

    pub fn write(&mut self, root: &Path, written: &mut Payload, payload: Payload) -> Result<(), HostError> {
        if self.current.is_none() || *written != payload {
            let name = format!("..{}.{}", Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
            fill(&root.join(&name), &payload)
                .and_then(|()| swap(root, &name))
                .inspect_err(|_| discard(root, &name))?;
            if let Some(name) = self.current.replace(name) {
                self.retired.push_back(Retired { name, since: Instant::now(), size: payload::size(written) });
            }
            fail_point("swapped");
        }
        *written = payload;
        link(root, written)
    }

    pub fn is_crowded(&self) -> bool {
        self.retired.len() >= MOST_RETIRED
            || self.retired.iter().map(|old| old.size).sum::<u64>() >= self.size_cap
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        let [usual, least] = if self.has_sub_path { SUB_PATH_GRACE } else { GRACE };
        Some(self.retired.front()?.since + if self.is_crowded() { least } else { usual })
    }

    pub fn sweep(&mut self, root: &Path) {
        while self.next_sweep().is_some_and(|due| due <= Instant::now()) {
            self.bound.extend(self.retired.pop_front().map(|old| old.name));
        }
        let in_use = if self.has_sub_path { bound_generations(root) } else { BTreeSet::new() };
        self.bound.extract_if(.., |name| !in_use.contains(name)).for_each(|name| discard(root, &name));
    }
}

fn fill(generation: &Path, payload: &Payload) -> Result<(), HostError> {
    files::create_folders(generation, FOLDER_MODE)?;
    payload::folders(payload)
        .iter()
        .try_for_each(|folder| files::create_folders(&generation.join(folder), FOLDER_MODE))?;
    payload.iter().try_for_each(|(path, file)| create_file(&generation.join(path), file))
}

fn swap(root: &Path, generation: &str) -> Result<(), HostError> {
    let next = root.join(NEXT_DATA);
    files::remove_file(&next)?;
    symlink(generation, &next).during("create", &next)?;
    fail_point("staged");
    fs::rename(&next, root.join(DATA)).during("rename", &next)
}

/// Makes the visible links match the payload. As under the kubelet, a mount point hides a link of its name.
fn link(root: &Path, payload: &Payload) -> Result<(), HostError> {
    let wanted: BTreeSet<&str> = payload.keys().map(|path| path.top()).collect();
    for name in &wanted {
        match symlink(Path::new(DATA).join(name), root.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => outcome.during("create", root.join(name))?,
        }
    }
    for entry in files::list(root)? {
        let name = files::name_of(&entry);
        if !name.starts_with("..") && !wanted.contains(name.as_str()) && entry.is_symlink() {
            files::remove_file(&entry)?;
        }
    }
    Ok(())
}

fn discard(root: &Path, generation: &str) {
    if let Err(error) = files::remove_tree(&root.join(generation)) {
        tracing::warn!(%error, "an old generation stays until its volume goes");
    }
}

/// The generations from which something is bound elsewhere.
fn bound_generations(root: &Path) -> BTreeSet<String> {
    let device = root
        .metadata()
        .map(|stat| format!("{}:{}", rustix::fs::major(stat.dev()), rustix::fs::minor(stat.dev())));
    let mounts = mountinfo::read()
        .unwrap_or_default()
        .into_iter()
        .filter(|mount| device.as_ref().is_ok_and(|own| *own == mount.device));
    mounts.filter_map(|mount| Some(mount.root.iter().nth(1)?.to_str()?.to_owned())).collect()
}
