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
    block_device::BlockDevice,
    daemon_log::{self, DaemonLog},
    files, if_present,
};

/// Each key takes a page of memory, however short its value is.
const MAX_SECRET_KEYS: usize = 256;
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

/// Leaves the folder with one file for each key, and nothing else.
pub fn write_secrets(folder: &Path, secrets: &BTreeMap<String, Vec<u8>>) -> Result<(), HostError> {
    let refuse = |cause: String| Err(io::Error::other(cause)).during("write the Secret to", folder);
    if secrets.len() > MAX_SECRET_KEYS {
        return refuse(format!(
            "it has more than {MAX_SECRET_KEYS} keys: name a smaller Secret"
        ));
    }
    if let Some(key) = secrets
        .keys()
        .find(|key| Path::new(key).file_name() != Some(key.as_ref()))
    {
        return refuse(format!("its key {key:?} is not a file name: rename it"));
    }
    for old in files::list(folder)?
        .iter()
        .filter(|old| !secrets.contains_key(&files::name_of(old)))
    {
        files::remove_foreign_tree(old)?;
    }
    (secrets.iter())
        .try_for_each(|(key, value)| files::write_new(&folder.join(key), &value[..], 0o600))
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
        write_secrets(&self.secrets(), secrets)
    }

    /// Returns `None` if the secrets have gone, as after a reboot.
    pub fn read_secrets(&self) -> Option<BTreeMap<String, Vec<u8>>> {
        let entries = fs::read_dir(self.secrets())
            .ok()?
            .flatten()
            .map(|entry| entry.path());
        Some(
            entries
                .filter_map(|file| Some((files::name_of(&file), fs::read(&file).ok()?)))
                .collect(),
        )
    }

    fn keep_marker(&self) -> PathBuf {
        self.in_memory.join("keep-state")
    }

    /// Says whether the state may hold data that the driver has not stored, such as a cache of writes.
    /// The marker is in memory, so that a full disk cannot lose it.
    pub fn keep_state(&self, is_kept: bool) -> Result<(), HostError> {
        match is_kept {
            true => files::replace(&self.keep_marker(), b"", 0o600),
            false => files::remove_file(&self.keep_marker()),
        }
    }

    fn daemon_marker(&self) -> PathBuf {
        self.on_disk.join("had-daemon")
    }

    /// Records on disk whether a command has left a daemon, because its log ends with the boot.
    pub fn record_daemon(&self) -> Result<(), HostError> {
        match daemon_log::has_daemon(&self.in_memory) {
            true => files::replace(&self.daemon_marker(), b"", 0o600),
            false => files::remove_file(&self.daemon_marker()),
        }
    }

    /// Gives a command's daemon time to finish after the unmount. Returns whether it has exited.
    pub fn wait_for_daemon(&self) -> bool {
        let began = Instant::now();
        while self.daemon_marker().exists() && daemon_log::has_daemon(&self.in_memory) {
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
        self.keep_marker().exists()
            || daemon_log::has_daemon(&self.in_memory)
            || self.daemon_marker().exists() && !has_ended_cleanly()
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
        assert!(files.write_secrets(&keys(MAX_SECRET_KEYS + 1)).is_err());
        for count in [MAX_SECRET_KEYS, 1] {
            files.write_secrets(&keys(count)).unwrap();
            assert_eq!(files.read_secrets(), Some(keys(count)));
        }
    }
}
