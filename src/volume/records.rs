//! The records, in memory and on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    layout::Layout,
    record::{Device, DiskUse, DriverUse, Kind, Publication, Reattachment},
};
use crate::{
    api::DriverName,
    host::{During, HostError, files, off_thread},
    support::{
        fail_point, lock, sha256_hex,
        versioned::{self, DecodeError},
    },
};

pub struct Records {
    state: PathBuf,
    tables: Mutex<Tables>,
    /// Files that a newer Flexor wrote, which are never changed.
    newer: BTreeSet<PathBuf>,
}

#[derive(Default)]
pub struct Tables {
    publications: BTreeMap<PathBuf, Publication>,
    devices: BTreeMap<PathBuf, Device>,
    reattachments: BTreeMap<PathBuf, Reattachment>,
    disk_uses: BTreeMap<PathBuf, DiskUse>,
    /// The keys of records from before this process, which the kubelet has not asked about since.
    inherited: BTreeSet<PathBuf>,
}

pub trait Record: Clone + Serialize + DeserializeOwned + Send + 'static {
    const FOLDER: &str;
    fn key(&self) -> &Path;
    fn table(tables: &mut Tables) -> &mut BTreeMap<PathBuf, Self>;
}

impl Record for Publication {
    const FOLDER: &str = "volumes";

    fn key(&self) -> &Path {
        &self.target
    }

    fn table(tables: &mut Tables) -> &mut BTreeMap<PathBuf, Self> {
        &mut tables.publications
    }
}

impl Record for Device {
    const FOLDER: &str = "devices";

    fn key(&self) -> &Path {
        &self.folder
    }

    fn table(tables: &mut Tables) -> &mut BTreeMap<PathBuf, Self> {
        &mut tables.devices
    }
}

impl Record for Reattachment {
    const FOLDER: &str = "reattached";

    fn key(&self) -> &Path {
        self.volume_id.as_ref()
    }

    fn table(tables: &mut Tables) -> &mut BTreeMap<PathBuf, Self> {
        &mut tables.reattachments
    }
}

impl Record for DiskUse {
    const FOLDER: &str = "disks";

    fn key(&self) -> &Path {
        self.volume_id.as_ref()
    }

    fn table(tables: &mut Tables) -> &mut BTreeMap<PathBuf, Self> {
        &mut tables.disk_uses
    }
}

impl Records {
    pub fn load(layout: &Layout) -> Result<Self, HostError> {
        let mut records =
            Self { state: layout.state.clone(), tables: Mutex::default(), newer: BTreeSet::new() };
        records.load_all::<Publication>()?;
        records.load_all::<Device>()?;
        records.load_all::<Reattachment>()?;
        records.load_all::<DiskUse>()?;
        Ok(records)
    }

    fn load_all<R: Record>(&mut self) -> Result<(), HostError> {
        for file in files::list(&self.state.join(R::FOLDER))? {
            let decoded = std::fs::read(&file).map(|bytes| versioned::decode::<R>(&bytes));
            match decoded {
                Ok(Ok(record)) if file == self.file::<R>(record.key()) => self.inherit(record),
                Ok(Err(error @ DecodeError::Newer(_))) => {
                    tracing::warn!(?file, %error, "a record is left as it is");
                    self.newer.insert(file);
                }
                Err(error) => {
                    tracing::warn!(?file, %error, "a record cannot be read, so its volume is rebuilt from the node")
                }
                // Corrupt, or the half of a write that never took effect.
                Ok(decoded) => {
                    tracing::warn!(
                        ?file,
                        error = decoded.err().map(|error| error.to_string()),
                        "a record is discarded"
                    );
                    files::remove_file(&file)
                        .unwrap_or_else(|error| tracing::warn!(%error, "it stays on disk"));
                }
            }
        }
        Ok(())
    }

    fn file<R: Record>(&self, key: &Path) -> PathBuf {
        self.state
            .join(R::FOLDER)
            .join(format!("{}.json", &sha256_hex(key.as_os_str().as_encoded_bytes())[..32]))
    }

    pub fn newer(&self) -> &BTreeSet<PathBuf> {
        &self.newer
    }

    pub fn get<R: Record>(&self, key: &Path) -> Option<R> {
        R::table(&mut lock(&self.tables)).get(key).cloned()
    }

    pub fn find<R: Record>(&self, wanted: impl Fn(&R) -> bool) -> Vec<R> {
        R::table(&mut lock(&self.tables)).values().filter(|record| wanted(record)).cloned().collect()
    }

    pub fn keys<R: Record>(&self, wanted: impl Fn(&R) -> bool) -> BTreeSet<PathBuf> {
        R::table(&mut lock(&self.tables))
            .values()
            .filter(|record| wanted(record))
            .map(|record| record.key().to_owned())
            .collect()
    }

    /// Takes in a record of something that this process did not make.
    pub fn inherit<R: Record>(&self, record: R) {
        let mut tables = lock(&self.tables);
        tables.inherited.insert(record.key().to_owned());
        R::table(&mut tables).insert(record.key().to_owned(), record);
    }

    /// What a newer Flexor made is removed only when the kubelet asks.
    pub fn is_newer<R: Record>(&self, key: &Path) -> bool {
        self.newer.contains(&self.file::<R>(key))
    }

    pub fn is_inherited(&self, key: &Path) -> bool {
        lock(&self.tables).inherited.contains(key)
    }

    /// Notes that the kubelet wants this target.
    pub fn claim(&self, key: &Path) {
        lock(&self.tables).inherited.remove(key);
    }

    pub async fn save<R: Record>(&self, record: R) -> Result<(), HostError> {
        let file = self.file::<R>(record.key());
        if !self.newer.contains(&file) {
            let content = versioned::encode(&record).map_err(io::Error::other).during("encode", &file)?;
            off_thread(move || files::replace(&file, &content, 0o600)).await?;
        }
        R::table(&mut lock(&self.tables)).insert(record.key().to_owned(), record);
        fail_point("recorded");
        Ok(())
    }

    /// For the steps of a removal, which a full disk must not stop. The record is then kept in memory only.
    pub async fn save_or_remember<R: Record>(&self, record: R) {
        if let Err(error) = self.save(record.clone()).await {
            tracing::warn!(%error, "a record is kept in memory only");
            R::table(&mut lock(&self.tables)).insert(record.key().to_owned(), record);
        }
    }

    pub async fn remove<R: Record>(&self, record: &R) -> Result<(), HostError> {
        let file = self.file::<R>(record.key());
        if !self.newer.contains(&file) {
            off_thread(move || files::remove_entry(&file)).await?;
        }
        let mut tables = lock(&self.tables);
        R::table(&mut tables).remove(record.key());
        tables.inherited.remove(record.key());
        Ok(())
    }

    /// Each use of a driver, with the pod's UID if it is one pod's.
    pub fn uses_of(&self, driver: &DriverName) -> Vec<(DriverUse, Option<String>)> {
        let tables = lock(&self.tables);
        let by_pods = tables.publications.values().filter_map(|publication| match &publication.kind {
            Kind::Flex(volume) => Some((&volume.driver, Some(&publication.pod.uid))),
            Kind::Live(_) => None,
        });
        let all = by_pods.chain(tables.devices.values().map(|device| (&device.driver, None)));
        all.filter(|(used, _)| used.name == *driver).map(|(used, pod)| (used.clone(), pod.cloned())).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::{flex::store::Store, support::mutation};

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-v1");

    fn fixtures<R: Record>() -> Vec<Vec<u8>> {
        files::list(&Path::new(FIXTURE).join(R::FOLDER))
            .unwrap()
            .iter()
            .map(|file| std::fs::read(file).unwrap())
            .collect()
    }

    fn assert_whole<R: Record>(records: &Records) {
        let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let loaded: Vec<Value> = records
            .find::<R>(|_| true)
            .iter()
            .map(|record| json(&versioned::encode(record).unwrap()))
            .collect();
        assert!(fixtures::<R>().iter().all(|fixture| loaded.contains(&json(fixture))), "{loaded:#?}");
    }

    /// Never change the fixture: nodes have such files.
    #[test]
    fn version_1_opens_whole() {
        let copy = tempfile::tempdir().unwrap();
        assert!(
            std::process::Command::new("cp")
                .args(["-rT", FIXTURE])
                .arg(copy.path())
                .status()
                .unwrap()
                .success()
        );
        let records =
            Records::load(&Layout { state: copy.path().into(), kubelet_root: PathBuf::new() }).unwrap();
        assert_whole::<Publication>(&records);
        assert_whole::<Device>(&records);
        assert_whole::<Reattachment>(&records);
        assert_whole::<DiskUse>(&records);
        let (used, _) = records.uses_of(&"example/disk".parse().unwrap()).remove(0);
        assert_eq!(
            Store(copy.path().join("drivers")).load(&used.pinned.unwrap().revision).unwrap().parts().count(),
            3
        );
    }

    #[test]
    fn the_decoder_survives_mutation() {
        fn round_trip<R: Record + PartialEq>(bytes: &[u8]) {
            if let Ok(record) = versioned::decode::<R>(bytes) {
                assert!(versioned::decode::<R>(&versioned::encode(&record).unwrap()).unwrap() == record);
            }
        }
        let samples = [fixtures::<Publication>(), fixtures::<Device>()].concat();
        mutation::survives("records", &samples.iter().map(Vec::as_slice).collect::<Vec<_>>(), |bytes| {
            round_trip::<Publication>(bytes);
            round_trip::<Device>(bytes);
        });
    }
}
