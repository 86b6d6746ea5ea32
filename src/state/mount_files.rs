//! The files that belong to one mount of a driver: its state, its secrets, its variables and its
//! daemon's log.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{format, layout::Layout};
use crate::host::{
    During, HostError,
    disk::block_device::BlockDevice,
    exec::{
        daemon_log::{self, DaemonLog},
        secret_files,
    },
    files, if_present,
};

const PAGE_BYTES: u64 = 4096;
/// How long a daemon may go on working after the unmount.
const DAEMON_EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// The variables that `mount` or `attach` was given. The command that undoes it gets the same.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Variables {
    pub variables: BTreeMap<String, String>,
    /// The disks that were on top of the device when `attach` gave it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<BlockDevice>,
}

impl Variables {
    pub fn load(file: &Path) -> Result<Option<Self>, HostError> {
        let bytes = if_present(fs::read(file)).during("read", file)?;
        (bytes
            .map(|bytes| format::decode(&bytes).map_err(io::Error::other))
            .transpose())
        .during("read", file)
    }

    pub fn save(&self, file: &Path) -> Result<(), HostError> {
        files::replace(file, &format::encode(self).during("encode", file)?, 0o600)
    }
}

/// A file that says something by being there.
pub struct Marker(pub PathBuf);

impl Marker {
    pub fn is_set(&self) -> bool {
        self.0.exists()
    }

    pub fn set(&self, is_set: bool) -> Result<(), HostError> {
        match is_set {
            true => files::replace(&self.0, b"", 0o600),
            false => files::remove_file(&self.0),
        }
    }
}

#[derive(Clone)]
pub struct MountFiles {
    on_disk: PathBuf,
    /// This folder is on a tmpfs. It is also the folder of the daemon's log.
    pub in_memory: PathBuf,
}

impl MountFiles {
    /// `folder` is the canonical path that the driver mounts on.
    pub fn of(layout: &Layout, folder: &Path) -> Self {
        let [on_disk, in_memory] = layout.mount_folders(folder);
        Self { on_disk, in_memory }
    }

    pub fn exist(&self) -> bool {
        self.on_disk.exists() || self.in_memory.exists()
    }

    /// `FLEXOR_STATE`
    pub fn state(&self) -> PathBuf {
        self.on_disk.join("state")
    }

    /// `FLEXOR_SECRETS`
    pub fn secrets(&self) -> PathBuf {
        self.in_memory.join("secrets")
    }

    pub fn variables(&self) -> PathBuf {
        self.on_disk.join("variables.json")
    }

    /// The folders that a call in a root has to see.
    pub fn folders(&self) -> [PathBuf; 2] {
        [self.on_disk.clone(), self.in_memory.clone()]
    }

    pub fn create_folders(&self) -> Result<(), HostError> {
        [self.state(), self.secrets()]
            .iter()
            .try_for_each(|folder| files::create_folders(folder, 0o700))
    }

    /// The memory that the files of these secrets take.
    pub fn cost_of(secrets: &BTreeMap<String, Vec<u8>>) -> u64 {
        secrets
            .values()
            .map(|value| (value.len() as u64).next_multiple_of(PAGE_BYTES) + PAGE_BYTES / 4)
            .sum()
    }

    pub fn write_secrets(&self, secrets: &BTreeMap<String, Vec<u8>>) -> Result<(), HostError> {
        secret_files::write(&self.secrets(), secrets)
    }

    /// Returns `None` if the secrets have gone, as after a reboot.
    pub fn read_secrets(&self) -> Option<BTreeMap<String, Vec<u8>>> {
        secret_files::read(&self.secrets())
    }

    /// The state may hold data that the driver has not stored, such as a cache of writes. The marker is in
    /// memory, so that a full disk cannot lose it.
    pub fn keep_marker(&self) -> Marker {
        Marker(self.in_memory.join("keep-state"))
    }

    /// A daemon has died, and no new one has taken over its state. An `unmount` that succeeds does not change that.
    pub fn abandoned_marker(&self) -> Marker {
        Marker(self.in_memory.join("abandoned"))
    }

    /// Containers may still have a dead mount, even if the node has a new one.
    pub fn healing_marker(&self) -> Marker {
        Marker(self.in_memory.join("healing"))
    }

    /// Lists the device numbers of the mounts that have died.
    pub fn dead_devices(&self) -> PathBuf {
        self.in_memory.join("dead-devices")
    }

    /// The secrets have changed since the last `refresh` that succeeded.
    pub fn refresh_marker(&self) -> Marker {
        Marker(self.in_memory.join("needs-refresh"))
    }

    fn daemon_marker(&self) -> Marker {
        Marker(self.on_disk.join("had-daemon"))
    }

    /// Records on disk whether a command has left a daemon, because its log ends with the boot.
    pub fn record_daemon(&self) -> Result<(), HostError> {
        self.daemon_marker()
            .set(daemon_log::has_daemon(&self.in_memory))
    }

    /// Gives a command's daemon time to finish after the unmount. Returns whether it has exited.
    pub fn wait_for_daemon(&self) -> bool {
        let began = Instant::now();
        while self.daemon_marker().is_set() && daemon_log::has_daemon(&self.in_memory) {
            if began.elapsed() > DAEMON_EXIT_TIMEOUT {
                return false;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        true
    }

    fn may_hold_data(&self) -> bool {
        let has_ended_cleanly = || {
            DaemonLog::read(&self.in_memory)
                .and_then(|log| log.end)
                .is_some_and(|end| end.is_clean())
        };
        self.keep_marker().is_set()
            || self.abandoned_marker().is_set()
            || daemon_log::has_daemon(&self.in_memory)
            || self.daemon_marker().is_set() && !has_ended_cleanly()
    }

    /// Removes the files after the unmount. State that may hold data is moved to `keep`. Returns whether
    /// that happened. The call can block for a long time.
    pub fn remove(&self, keep: &Path) -> Result<bool, HostError> {
        let state = self.state();
        let is_kept = files::remove_entry(&state).is_err() && self.may_hold_data();
        if is_kept {
            files::move_to(&state, keep)?;
        }
        files::remove_foreign_tree(&self.on_disk)?;
        // Removing a folder that is not empty needs a read of the mount table, and most mounts have no secrets.
        let _ = files::remove_entry(&self.secrets());
        // The supervisor may write its last log at this moment.
        files::remove_foreign_tree(&self.in_memory)
            .or_else(|_| files::remove_foreign_tree(&self.in_memory))?;
        Ok(is_kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change the fixture: existing nodes have files in this format.
    #[test]
    fn version_1_variables_load() {
        let file = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/fixtures/state-v1/mounts/variables.json"
        );
        assert_eq!(
            Variables::load(file.as_ref()).unwrap().unwrap().variables["OPT_server"],
            "a"
        );
    }

    #[test]
    fn a_key_that_is_not_a_file_name_and_too_many_keys_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let files = MountFiles {
            on_disk: root.path().join("disk"),
            in_memory: root.path().join("memory"),
        };
        files.create_folders().unwrap();
        for key in ["../escape", "a/b", "a/", "/a", "..", ".", ""] {
            let error = files
                .write_secrets(&[(key.to_owned(), vec![])].into())
                .unwrap_err();
            assert!(error.to_string().contains("is not a file name"), "{key}");
        }
        let keys = |count| {
            (0..count)
                .map(|number: usize| (format!(".{number}"), vec![1]))
                .collect()
        };
        assert!(
            files
                .write_secrets(&keys(secret_files::MAX_KEYS + 1))
                .is_err()
        );
        for count in [secret_files::MAX_KEYS, 1] {
            files.write_secrets(&keys(count)).unwrap();
            assert_eq!(files.read_secrets(), Some(keys(count)));
        }
    }
}
