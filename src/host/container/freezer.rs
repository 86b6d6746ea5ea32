//! Freezes and thaws the cgroups of pods, on cgroup v1 and v2.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::pod_of;
use crate::host::{During, HostError, if_present};

/// Pods are this deep at most, also where the node is itself a container.
const MAX_DEPTH: usize = 6;

/// A pod's cgroup. It exists before the pod's volumes are mounted, so it also holds a container that starts later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodCgroup {
    folder: PathBuf,
    is_v2: bool,
}

/// Returns the cgroups of these pods, each with its pod's UID. `top` is where the hierarchies are mounted.
pub fn cgroups_of(top: &Path, pods: &[String]) -> Vec<(String, PodCgroup)> {
    let is_v2 = top.join("cgroup.controllers").exists();
    let (mut found, mut level) = (
        vec![],
        vec![if is_v2 {
            top.into()
        } else {
            top.join("freezer")
        }],
    );
    for _ in 0..MAX_DEPTH {
        let entries = std::mem::take(&mut level)
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        for entry in entries.filter(|own| own.file_type().is_ok_and(|own| own.is_dir())) {
            let folder = entry.path();
            // A pod may name the cgroups beneath its own as it likes.
            match pod_of(&entry.file_name().to_string_lossy()) {
                Some(uid) if pods.contains(&uid) => found.push((uid, PodCgroup { folder, is_v2 })),
                Some(_) => {}
                None => level.push(folder),
            }
        }
    }
    found
}

impl PodCgroup {
    /// A cgroup that has gone has no process that could write.
    pub fn set_frozen(&self, is_frozen: bool) -> Result<(), HostError> {
        let (file, values) = match self.is_v2 {
            true => ("cgroup.freeze", ["0", "1"]),
            false => ("freezer.state", ["THAWED", "FROZEN"]),
        };
        let path = self.folder.join(file);
        if_present(fs::write(&path, values[usize::from(is_frozen)]))
            .during("write", &path)
            .map(drop)
    }

    /// A process stops only when it has left the kernel, as after an `fsync`.
    pub fn has_stopped(&self) -> bool {
        let (file, line) = match self.is_v2 {
            true => ("cgroup.events", "frozen 1"),
            false => ("freezer.state", "FROZEN"),
        };
        if_present(fs::read_to_string(self.folder.join(file)))
            .is_ok_and(|text| text.is_none_or(|text| text.lines().any(|own| own == line)))
    }
}
