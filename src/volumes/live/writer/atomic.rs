//! Writes each payload as a new generation, in the [kubelet's layout](generations).
//!
//! Unlike the kubelet, this keeps an old generation for a moment, because a reader may be in the
//! middle of resolving a path into it.

use std::{
    collections::{BTreeSet, VecDeque},
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use rustix::fs::{Mode, mkdirat};

use super::{FOLDER_MODE, create_file};
use crate::{
    host::{
        During, HostError, blocking, files,
        generations::{self, DATA, NEXT_DATA},
        if_present,
        process::namespaces::KeptFolder,
    },
    support::fail_point,
    volumes::live::payload::{self, Payload},
};

/// How long an old generation stays: the usual time, and the minimum when edits come quickly.
const GRACE: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(250)];
/// The grace period is longer with a subPath. The kubelet resolves the subPath first, and starts
/// several processes before the bind mount is made.
const SUB_PATH_GRACE: [Duration; 2] = [Duration::from_secs(5); 2];
const MAX_RETIRED: usize = 64;

pub struct Generations {
    current: Option<String>,
    retired: VecDeque<Retired>,
    /// Generations whose grace period has ended, but which are bind-mounted into a container. They
    /// stay because a container cannot start from a deleted file.
    bound: Vec<Retired>,
    size_cap: u64,
    has_sub_path: bool,
}

struct Retired {
    name: String,
    since: Instant,
    size: u64,
    memory: u64,
}

impl Generations {
    pub fn new(size_cap: u64, has_sub_path: bool) -> Self {
        Self {
            current: None,
            retired: VecDeque::new(),
            bound: vec![],
            size_cap,
            has_sub_path,
        }
    }

    /// Returns the current generation's folder. All other generations are retired, whether they are
    /// complete or not.
    pub fn adopt(&mut self, root: &Path) -> Result<Option<PathBuf>, HostError> {
        let link = if_present(fs::read_link(root.join(DATA))).during("read", root.join(DATA))?;
        self.current = link
            .map(|link| files::name_of(&link))
            .filter(|name| root.join(name).is_dir());
        for name in files::list(root)?.iter().map(|entry| files::name_of(entry)) {
            if name.starts_with("..") && name != DATA && Some(&name) != self.current.as_ref() {
                match name.as_str() {
                    NEXT_DATA => files::remove_file(&root.join(name))?,
                    _ => self.retired.push_back(Retired {
                        name,
                        since: Instant::now(),
                        size: 0,
                        memory: 0,
                    }),
                }
            }
        }
        Ok(self.current.as_ref().map(|name| root.join(name)))
    }

    /// `is_linked` says that the visible links are known to match `written`.
    pub fn write(
        &mut self,
        root: &KeptFolder,
        written: &mut Payload,
        payload: Payload,
        is_linked: bool,
    ) -> Result<(), HostError> {
        if self.current.is_none() || *written != payload {
            let name = format!(
                "..{}.{}",
                Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"),
                fastrand::u32(..)
            );
            write_generation(root, name.as_ref(), &payload)
                .and_then(|()| generations::switch_to(root, name.as_ref()))
                .inspect_err(|_| discard(&root.path(), &name))?;
            if let Some(name) = self.current.replace(name) {
                let (size, memory) = (payload::size(written), payload::memory(written));
                self.retired.push_back(Retired {
                    name,
                    since: Instant::now(),
                    size,
                    memory,
                });
            }
            fail_point("swapped");
        }
        let keeps_links = is_linked && written.keys().eq(payload.keys());
        *written = payload;
        if keeps_links {
            Ok(())
        } else {
            let names = written.keys().map(|path| path.top().as_ref()).collect();
            generations::add_links(&root.path(), &names)?;
            generations::remove_other_links(&root.path(), &names)
        }
    }

    pub fn old_memory(&self) -> u64 {
        self.retired
            .iter()
            .chain(&self.bound)
            .map(|old| old.memory)
            .sum()
    }

    pub fn has_sub_path(&self) -> bool {
        self.has_sub_path
    }

    /// Whether containers have bind-mounted more old generations than the one that a subPath
    /// normally keeps.
    pub fn has_many_bound(&self) -> bool {
        self.bound.len() > 1
    }

    pub fn has_too_many_retired(&self) -> bool {
        self.retired.len() >= MAX_RETIRED
            || self.retired.iter().map(|old| old.size).sum::<u64>() >= self.size_cap
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        let [usual, least] = if self.has_sub_path {
            SUB_PATH_GRACE
        } else {
            GRACE
        };
        Some(
            self.retired.front()?.since
                + if self.has_too_many_retired() {
                    least
                } else {
                    usual
                },
        )
    }

    pub fn sweep(&mut self, root: &Path) {
        while self.next_sweep().is_some_and(|due| due <= Instant::now()) {
            self.bound.extend(self.retired.pop_front());
        }
        let in_use = if self.has_sub_path {
            blocking(|| generations::bound(root)).unwrap_or_default()
        } else {
            BTreeSet::new()
        };
        self.bound
            .extract_if(.., |old| !in_use.contains(OsStr::new(&old.name)))
            .for_each(|old| discard(root, &old.name));
    }
}

/// Writes a new generation. Only this and the switch delay an edit on its way to readers, so both use
/// the folder's descriptor and make few system calls.
fn write_generation(
    root: &KeptFolder,
    generation: &Path,
    payload: &Payload,
) -> Result<(), HostError> {
    // `folders` returns parents before their children.
    let inner = payload::folders(payload).map(|folder| generation.join(folder));
    for folder in [generation.to_owned()].into_iter().chain(inner) {
        mkdirat(root, &folder, Mode::from_raw_mode(FOLDER_MODE))
            .during("create the folder", &folder)?;
    }
    payload
        .iter()
        .try_for_each(|(path, file)| create_file(root, &generation.join(path), file))
}

fn discard(root: &Path, generation: &str) {
    if let Err(error) = files::remove_tree(&root.join(generation)) {
        tracing::warn!(%error, "an old generation stays until its volume goes");
    }
}
