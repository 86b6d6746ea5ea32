//! Holds the table of the node's volumes. The table is the only owner of their state, in memory and
//! on disk.

pub mod call_log;
pub mod entry;
pub mod row;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use flexor_api::{DriverName, Problem};
use tokio::sync::Notify;

use self::{
    entry::{Entry, State},
    row::{DeviceRow, Kept, MountRow, Row, RowRecord, Rows, VolumeRow, Warning},
};
use crate::{
    cluster::{events::Events, pod::PodId},
    drivers::installer::DriverUsers,
    host::HostError,
    state::{
        layout::Layout,
        record_files::{Record, RecordFiles},
        volume::{Device, DiskUse, DriverUse, Kind, Publication, Reattachment},
    },
    support::{abbreviate, fail_point, lock},
};

const MESSAGE_LIMIT: usize = 1024;
/// How often a warning is repeated. The API server keeps an event for an hour, and
/// `kubectl describe` has to explain a fault for as long as the fault lasts.
const WARNING_PERIOD: Duration = Duration::from_secs(30 * 60);

pub struct Table {
    rows: Mutex<Rows>,
    files: RecordFiles,
    events: Events,
    state_changed: Notify,
}

impl Table {
    /// Reads the records from the node's disk. It needs no API server.
    pub fn load(layout: &Layout, events: Events) -> Result<Self, HostError> {
        let mut table = Self {
            rows: Mutex::default(),
            files: RecordFiles::new(layout),
            events,
            state_changed: Notify::new(),
        };
        table.load_kind::<Publication>()?;
        table.load_kind::<Device>()?;
        table.load_kind::<Reattachment>()?;
        table.load_kind::<DiskUse>()?;
        Ok(table)
    }

    fn load_kind<R: RowRecord>(&mut self) -> Result<(), HostError> {
        self.files
            .load::<R>()?
            .into_iter()
            .for_each(|record| self.inherit(record));
        Ok(())
    }

    /// Reads or changes one row. If the key has no row, `work` gets an empty one. `work` must not
    /// use the table.
    fn with_row<R: Row, T>(&self, key: &Path, work: impl FnOnce(&mut R) -> T) -> T {
        let mut rows = lock(&self.rows);
        let rows = R::all(&mut rows);
        let row = rows.entry(key.to_owned()).or_default();
        let result = self.noting_changes(row, work);
        if row.is_empty() {
            rows.remove(key);
        }
        result
    }

    pub fn with_mount<T>(&self, target: &Path, work: impl FnOnce(&mut MountRow) -> T) -> T {
        self.with_row(target, work)
    }

    pub fn with_device<T>(&self, folder: &Path, work: impl FnOnce(&mut DeviceRow) -> T) -> T {
        self.with_row(folder, work)
    }

    pub fn with_volume<T>(&self, id: &str, work: impl FnOnce(&mut VolumeRow) -> T) -> T {
        self.with_row(id.as_ref(), work)
    }

    /// Reads or changes every row of a type, and collects what `work` returns. `work` must not use the table.
    pub fn with_rows<R: Row, T>(&self, mut work: impl FnMut(&Path, &mut R) -> Option<T>) -> Vec<T> {
        let mut results = vec![];
        R::all(&mut lock(&self.rows)).retain(|key, row| {
            results.extend(self.noting_changes(row, |row| work(key, row)));
            !row.is_empty()
        });
        results
    }

    fn noting_changes<R: Row, T>(&self, row: &mut R, work: impl FnOnce(&mut R) -> T) -> T {
        let before = row.state();
        let result = work(row);
        if row.state() != before {
            self.note_change();
        }
        result
    }

    pub fn note_change(&self) {
        self.state_changed.notify_one();
    }

    /// Completes once a volume has come, gone, or changed its state. Only one task may wait for this.
    pub async fn state_changed(&self) {
        self.state_changed.notified().await;
    }

    pub fn get<R: RowRecord>(&self, key: &Path) -> Option<R> {
        let mut rows = lock(&self.rows);
        Some(
            R::field(R::Row::all(&mut rows).get_mut(key)?)
                .as_ref()?
                .record
                .clone(),
        )
    }

    pub fn find<R: RowRecord>(&self, is_wanted: impl Fn(&R) -> bool) -> Vec<R> {
        self.with_rows(|_, row| {
            Some(&R::field(row).as_ref()?.record)
                .filter(|own| is_wanted(own))
                .cloned()
        })
    }

    pub fn keys<R: RowRecord>(&self, is_wanted: impl Fn(&R) -> bool) -> BTreeSet<PathBuf> {
        BTreeSet::from_iter(self.with_rows(|key, row| {
            is_wanted(&R::field(row).as_ref()?.record).then(|| key.to_owned())
        }))
    }

    /// The volume ID of the publication or the device that has this path.
    pub fn volume_id(&self, key: &Path) -> Option<String> {
        let published = self.get(key).map(|found: Publication| found.volume_id);
        published.or_else(|| self.get(key).map(|found: Device| found.volume_id))
    }

    /// Writes the record to disk, and then puts it in its row.
    pub async fn save<R: RowRecord>(&self, record: R) -> Result<(), HostError> {
        self.files.write(&record).await?;
        self.put(record);
        fail_point("recorded");
        Ok(())
    }

    /// Like [`Self::save`], but if the write fails, the record is still kept in memory. Removals
    /// use this, because a full disk must not stop them.
    pub async fn save_or_remember<R: RowRecord>(&self, record: R) {
        if let Err(error) = self.save(record.clone()).await {
            tracing::warn!(%error, "a record is kept in memory only");
            self.put(record);
        }
    }

    /// Adds a record of something that this process did not make. Nothing is written.
    pub fn inherit<R: RowRecord>(&self, record: R) {
        let key = record.key().to_owned();
        self.with_row(&key, |row| {
            *R::field(row) = Some(Box::new(Kept {
                record,
                is_inherited: true,
            }))
        });
    }

    fn put<R: RowRecord>(&self, record: R) {
        let key = record.key().to_owned();
        self.with_row(&key, |row| match R::field(row) {
            Some(kept) => kept.record = record,
            empty => {
                *empty = Some(Box::new(Kept {
                    record,
                    is_inherited: false,
                }))
            }
        });
    }

    pub async fn remove<R: RowRecord>(&self, record: &R) -> Result<(), HostError> {
        self.files.remove::<R>(record.key()).await?;
        self.with_row(record.key(), |row| *R::field(row) = None);
        Ok(())
    }

    pub fn is_inherited<R: RowRecord>(&self, record: &R) -> bool {
        self.with_row(record.key(), |row| {
            R::field(row).as_ref().is_some_and(|own| own.is_inherited)
        })
    }

    /// Records that the kubelet still wants this volume or device, so that it is not removed as an orphan.
    pub fn mark_wanted<R: RowRecord>(&self, key: &Path) {
        self.with_row(key, |row| {
            R::field(row)
                .iter_mut()
                .for_each(|own| own.is_inherited = false)
        });
    }

    /// Whether a newer Flexor wrote this record. Such a volume is removed only when the kubelet
    /// asks.
    pub fn is_newer<R: Record>(&self, key: &Path) -> bool {
        self.files.is_newer::<R>(key)
    }

    /// Returns the paths of the record files that a newer Flexor wrote.
    pub fn newer_records(&self) -> &BTreeSet<PathBuf> {
        self.files.newer()
    }

    pub fn record_error(&self, key: &Path, error: &str) {
        self.with_mount(key, |row| {
            row.last_error = Some((abbreviate(error, MESSAGE_LIMIT), Instant::now()))
        });
    }

    /// Records the problem, and sends the pod an event. The event is repeated while the volume is
    /// unhealthy.
    pub fn warn(&self, key: &Path, pod: &PodId, problem: Problem) {
        self.record_error(key, &problem.message);
        let warning = Warning {
            pod: pod.clone(),
            problem: problem.clone(),
            sent: Instant::now(),
        };
        self.with_mount(key, |row| row.last_warning = Some(Box::new(warning)));
        self.events.warning(pod.reference(), problem);
    }

    pub fn repeat_warnings(&self) {
        for (pod, problem) in self.take_due_warnings(Instant::now()) {
            self.events.warning(pod.reference(), problem);
        }
    }

    fn take_due_warnings(&self, now: Instant) -> Vec<(PodId, Problem)> {
        self.with_rows(|_, row: &mut MountRow| {
            let has_fault = row.is_unhealthy || row.is_stale();
            let warning = row
                .last_warning
                .as_mut()
                .filter(|warning| has_fault && warning.sent + WARNING_PERIOD <= now)?;
            warning.sent = now;
            Some((warning.pod.clone(), warning.problem.clone()))
        })
    }

    pub fn set_unhealthy(&self, key: &Path, is_unhealthy: bool) {
        self.with_mount(key, |row| {
            row.is_unhealthy = is_unhealthy;
            if !is_unhealthy && !row.is_stale() {
                row.last_warning = None;
            }
        });
    }

    /// Records the result of a mount. A failed mount stays in the table, for `flexor volumes`.
    pub fn end_attempt(&self, mut attempt: Entry, error: Option<String>) {
        let target = attempt.target.clone();
        attempt.state = State::Failed;
        error
            .iter()
            .for_each(|error| self.record_error(&target, error));
        self.with_mount(&target, |row| {
            row.failed_revision = attempt.failed_revision.clone();
            let first = row
                .first_failed_revision
                .take()
                .or(attempt.failed_revision.clone());
            row.first_failed_revision = first.filter(|_| error.is_some());
            row.attempt = error.map(|_| Box::new(attempt))
        });
    }

    pub fn mark_stuck(&self, device: Entry, error: &str) {
        let stuck = (device, abbreviate(error, MESSAGE_LIMIT), Instant::now());
        self.with_device(&stuck.0.target.clone(), |row| {
            row.stuck = Some(Box::new(stuck))
        });
    }

    /// Marks the device as no longer stuck.
    pub fn clear_problems(&self, folder: &Path) {
        self.with_device(folder, |row| (row.stuck, row.stuck_detach) = (None, None));
    }

    /// Clears the attempt and the errors of a pod's volume that has been removed from the node.
    pub fn forget(&self, target: &Path) {
        self.with_mount(target, |row| {
            (row.attempt, row.failed_revision, row.unmount_error) = (None, None, None);
            (row.is_unhealthy, row.last_error, row.last_warning) = (false, None, None);
        });
    }
}

impl DriverUsers for Table {
    fn uses_of(&self, driver: &DriverName) -> Vec<(DriverUse, Option<String>)> {
        let of_pods = self.with_rows(|_, row: &mut MountRow| match row.publication()? {
            Publication {
                kind: Kind::Flex(volume),
                pod,
                ..
            } if volume.driver.name == *driver => {
                Some((volume.driver.clone(), Some(pod.uid.clone())))
            }
            _ => None,
        });
        let devices = self.find(|device: &Device| device.driver.name == *driver);
        of_pods
            .into_iter()
            .chain(devices.into_iter().map(|device| (device.driver, None)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::state::volume::Phase;

    fn table(state: &Path) -> Table {
        Table::load(&Layout::without_kubelet(state), Events::default()).unwrap()
    }

    #[test]
    fn a_warning_is_repeated_while_the_volume_is_unhealthy() {
        let state = tempfile::tempdir().unwrap();
        let (table, target) = (table(state.path()), Path::new("/target"));
        table.set_unhealthy(target, true);
        table.warn(
            target,
            &PodId::default(),
            Problem::new("SourceMissing", "gone"),
        );
        let began = Instant::now();
        let due = |minutes: u64| {
            table
                .take_due_warnings(began + Duration::from_secs(60 * minutes))
                .len()
        };
        assert_eq!([29, 30, 31, 60].map(due), [0, 1, 0, 1]);
        table.set_unhealthy(target, false);
        table.set_unhealthy(target, true);
        assert_eq!(due(120), 0);
    }

    #[tokio::test]
    async fn a_record_survives_a_restart_and_a_removed_volume_leaves_no_row() {
        let state = tempfile::tempdir().unwrap();
        let target = Path::new("/target");
        let publication = Publication {
            volume_id: "id".into(),
            target: target.into(),
            pod: PodId::default(),
            name: "config".into(),
            phase: Phase::Ready,
            kind: Kind::Live(BTreeMap::new()),
        };
        let first = table(state.path());
        first.save(publication.clone()).await.unwrap();
        assert!(!first.is_inherited(&publication));

        let second = table(state.path());
        assert_eq!(
            (second.get(target), second.is_inherited(&publication)),
            (Some(publication.clone()), true)
        );
        second.warn(
            target,
            &PodId::default(),
            Problem::new("SourceMissing", "gone"),
        );
        second.remove(&publication).await.unwrap();
        second.forget(target);
        for table in [second, table(state.path())] {
            assert!(MountRow::all(&mut lock(&table.rows)).is_empty());
        }
    }
}
