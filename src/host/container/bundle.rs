//! Reads a container's mounts from its runtime's own configuration, which no container can change.
//!
//! The container's mount table is not enough. The kernel drops a mount that is nested in a dead FUSE filesystem
//! as soon as a process looks for it.

use std::{fs, path::PathBuf};

use serde::Deserialize;

use super::Container;

/// A mount as the OCI runtime specification writes it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ConfiguredMount {
    pub source: PathBuf,
    pub destination: PathBuf,
    options: Vec<String>,
}

impl ConfiguredMount {
    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|own| own == option)
    }
}

#[derive(Deserialize)]
struct Configuration {
    mounts: Vec<ConfiguredMount>,
}

/// Returns the mounts in the order in which the runtime made them, or `None` if the runtime is unknown.
pub fn mounts_of(container: &Container) -> Option<Vec<ConfiguredMount>> {
    let (id, monitor) = (&container.id, container.processes.first()?.parent);
    // containerd's shim works in one of its pod's bundles, wherever containerd keeps those.
    let containerd = format!("/proc/{monitor}/cwd/../{id}/config.json");
    let cri_o = format!("/run/containers/storage/overlay-containers/{id}/userdata/config.json");
    // A container can end up with a parent in another container of its pod, whose folder it must not choose.
    let is_monitor = !super::is_in_a_container(monitor);
    let files = is_monitor.then_some(containerd).into_iter().chain([cri_o]);
    let text = files.into_iter().find_map(|file| fs::read(file).ok())?;
    Some(serde_json::from_slice::<Configuration>(&text).ok()?.mounts)
}
