//! Reads and writes the records of volumes. Each kind of record has a folder, with a file for each
//! record.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    format::{self, DecodeError},
    layout::Layout,
    volume::{Device, DiskUse, Publication, Reattachment},
};
use crate::{
    host::{During, HostError, files, off_thread},
    support::sha256_hex,
};

pub trait Record: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const FOLDER: &str;

    /// A mount's path, or a volume ID. Its hash is the name of the record's file.
    fn key(&self) -> &Path;
}

impl Record for Publication {
    const FOLDER: &str = "volumes";

    fn key(&self) -> &Path {
        &self.target
    }
}

impl Record for Device {
    const FOLDER: &str = "devices";

    fn key(&self) -> &Path {
        &self.folder
    }
}

impl Record for Reattachment {
    const FOLDER: &str = "reattached";

    fn key(&self) -> &Path {
        self.volume_id.as_ref()
    }
}

impl Record for DiskUse {
    const FOLDER: &str = "disks";

    fn key(&self) -> &Path {
        self.volume_id.as_ref()
    }
}

pub struct RecordFiles {
    state: PathBuf,
    /// Files that a newer Flexor wrote. They are never changed.
    newer: BTreeSet<PathBuf>,
}

impl RecordFiles {
    pub fn new(layout: &Layout) -> Self {
        Self {
            state: layout.state.clone(),
            newer: BTreeSet::new(),
        }
    }

    /// Reads every record of one kind, and removes the files that are corrupt.
    pub fn load<R: Record>(&mut self) -> Result<Vec<R>, HostError> {
        let mut records = vec![];
        for file in files::list(&self.state.join(R::FOLDER))? {
            match std::fs::read(&file).map(|bytes| format::decode::<R>(&bytes)) {
                Ok(Ok(record)) if file == self.file::<R>(record.key()) => records.push(record),
                Ok(Err(error @ DecodeError::Newer(_))) => {
                    tracing::warn!(?file, %error, "a record is left as it is");
                    self.newer.insert(file);
                }
                Err(error) => {
                    tracing::warn!(?file, %error, "a record cannot be read, so its volume is rebuilt from the node")
                }
                // The file is corrupt, or is a temporary file from a write that never finished.
                Ok(decoded) => {
                    let error = decoded.err().map(|error| error.to_string());
                    tracing::warn!(?file, error, "a record is discarded");
                    files::remove_file(&file)
                        .unwrap_or_else(|error| tracing::warn!(%error, "it stays on disk"));
                }
            }
        }
        Ok(records)
    }

    fn file<R: Record>(&self, key: &Path) -> PathBuf {
        let hash = sha256_hex(key.as_os_str().as_encoded_bytes());
        self.state
            .join(R::FOLDER)
            .join(format!("{}.json", &hash[..32]))
    }

    pub fn newer(&self) -> &BTreeSet<PathBuf> {
        &self.newer
    }

    pub fn is_newer<R: Record>(&self, key: &Path) -> bool {
        self.newer.contains(&self.file::<R>(key))
    }

    /// Returns when the record is on disk.
    pub async fn write<R: Record>(&self, record: &R) -> Result<(), HostError> {
        if self.is_newer::<R>(record.key()) {
            return Ok(());
        }
        let file = self.file::<R>(record.key());
        let content = format::encode(record)
            .map_err(io::Error::other)
            .during("encode", &file)?;
        off_thread(move || files::replace(&file, &content, 0o600)).await
    }

    pub async fn remove<R: Record>(&self, key: &Path) -> Result<(), HostError> {
        if self.is_newer::<R>(key) {
            return Ok(());
        }
        let file = self.file::<R>(key);
        off_thread(move || files::remove_entry(&file)).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-v1");

    fn fixtures<R: Record>() -> Vec<Vec<u8>> {
        files::list(&Path::new(FIXTURE).join(R::FOLDER))
            .unwrap()
            .iter()
            .map(|file| std::fs::read(file).unwrap())
            .collect()
    }

    fn assert_round_trips<R: Record>(records: &mut RecordFiles) {
        let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let loaded: Vec<Value> = records
            .load::<R>()
            .unwrap()
            .iter()
            .map(|record| json(&format::encode(record).unwrap()))
            .collect();
        assert!(
            fixtures::<R>()
                .iter()
                .all(|fixture| loaded.contains(&json(fixture))),
            "{loaded:#?}"
        );
    }

    /// Never change the fixture: nodes have such files.
    #[test]
    fn version_1_round_trips_without_loss() {
        let copy = tempfile::tempdir().unwrap();
        assert!(
            std::process::Command::new("cp")
                .args(["-rT", FIXTURE])
                .arg(copy.path())
                .status()
                .unwrap()
                .success()
        );
        let mut records = RecordFiles::new(&Layout::without_kubelet(copy.path()));
        assert_round_trips::<Publication>(&mut records);
        assert_round_trips::<Device>(&mut records);
        assert_round_trips::<Reattachment>(&mut records);
        assert_round_trips::<DiskUse>(&mut records);
    }
}
