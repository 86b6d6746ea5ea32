//! Holds the table of the node's volumes. The table is the only owner of their state, in memory and
//! on disk.

pub mod call_log;
pub mod entry;
pub mod row;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use flexor_api::{DriverName, Problem};
use tokio::sync::Notify;

use self::{
    entry::{Entry, State},
    row::{Row, RowRecord, Warning},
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
    rows: Mutex<BTreeMap<PathBuf, Row>>,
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
    pub fn with_row<T>(&self, key: &Path, work: impl FnOnce(&mut Row) -> T) -> T {
        let mut rows = lock(&self.rows);
        let row = rows.entry(key.to_owned()).or_default();
        let result = self.noting_changes(row, work);
        if row.is_empty() {
            rows.remove(key);
        }
        result
    }

    /// Reads or changes every row, and collects what `work` returns. `work` must not use the table.
    pub fn with_rows<T>(&self, mut work: impl FnMut(&Path, &mut Row) -> Option<T>) -> Vec<T> {
        let mut results = vec![];
        lock(&self.rows).retain(|key, row| {
            results.extend(self.noting_changes(row, |row| work(key, row)));
            !row.is_empty()
        });
        results
    }

    fn noting_changes<T>(&self, row: &mut Row, work: impl FnOnce(&mut Row) -> T) -> T {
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
        R::field(lock(&self.rows).get_mut(key)?).as_deref().cloned()
    }

    pub fn find<R: RowRecord>(&self, is_wanted: impl Fn(&R) -> bool) -> Vec<R> {
        self.with_rows(|_, row| {
            R::field(row)
                .as_deref()
                .filter(|record| is_wanted(record))
                .cloned()
        })
    }

    pub fn keys<R: RowRecord>(&self, is_wanted: impl Fn(&R) -> bool) -> BTreeSet<PathBuf> {
        BTreeSet::from_iter(self.with_rows(|key, row| {
            R::field(row)
                .as_deref()
                .is_some_and(&is_wanted)
                .then(|| key.to_owned())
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
        self.with_row(record.key(), |row| {
            (*R::field(row), row.is_inherited) = (Some(Box::new(record.clone())), true)
        });
    }

    fn put<R: RowRecord>(&self, record: R) {
        let key = record.key().to_owned();
        self.with_row(&key, |row| *R::field(row) = Some(Box::new(record)));
    }

    pub async fn remove<R: RowRecord>(&self, record: &R) -> Result<(), HostError> {
        self.files.remove::<R>(record.key()).await?;
        self.with_row(record.key(), |row| {
            (*R::field(row), row.is_inherited) = (None, false)
        });
        Ok(())
    }

    pub fn is_inherited(&self, key: &Path) -> bool {
        self.with_row(key, |row| row.is_inherited)
    }

    /// Records that the kubelet still wants this volume, so that it is not removed as an orphan.
    pub fn mark_wanted(&self, key: &Path) {
        self.with_row(key, |row| row.is_inherited = false);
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
        self.with_row(key, |row| {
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
        self.with_row(key, |row| row.last_warning = Some(Box::new(warning)));
        self.events.warning(pod.reference(), problem);
    }

    pub fn repeat_warnings(&self) {
        for (pod, problem) in self.take_due_warnings(Instant::now()) {
            self.events.warning(pod.reference(), problem);
        }
    }

    fn take_due_warnings(&self, now: Instant) -> Vec<(PodId, Problem)> {
        self.with_rows(|_, row| {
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
        self.with_row(key, |row| {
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
        self.with_row(&target, |row| {
            row.failed_revision = attempt.failed_revision.clone();
            row.attempt = error.map(|_| Box::new(attempt))
        });
    }

    /// Marks the volume or the device as no longer stuck or unhealthy.
    pub fn clear_problems(&self, key: &Path) {
        self.with_row(key, |row| {
            (row.stuck_device, row.stuck_detach) = (None, None);
            (row.is_unhealthy, row.last_error, row.last_warning) = (false, None, None);
        });
    }

    /// Clears the attempt and the errors of a pod's volume that has been removed from the node.
    pub fn forget(&self, target: &Path) {
        self.with_row(target, |row| {
            (row.attempt, row.failed_revision, row.unmount_error) = (None, None, None)
        });
        self.clear_problems(target);
    }
}

impl DriverUsers for Table {
    fn uses_of(&self, driver: &DriverName) -> Vec<(DriverUse, Option<String>)> {
        self.with_rows(|_, row| {
            if let Some(Publication {
                kind: Kind::Flex(volume),
                pod,
                ..
            }) = Publication::field(row).as_deref()
            {
                return (volume.driver.name == *driver)
                    .then(|| (volume.driver.clone(), Some(pod.uid.clone())));
            }
            let device = Device::field(row).as_ref()?;
            (device.driver.name == *driver).then(|| (device.driver.clone(), None))
        })
    }
}

#[cfg(test)]
mod tests {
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
        assert!(!first.is_inherited(target));

        let second = table(state.path());
        assert_eq!(
            (second.get(target), second.is_inherited(target)),
            (Some(publication.clone()), true)
        );
        second.warn(
            target,
            &PodId::default(),
            Problem::new("SourceMissing", "gone"),
        );
        second.remove(&publication).await.unwrap();
        second.forget(target);
        assert!(lock(&second.rows).is_empty() && lock(&table(state.path()).rows).is_empty());
    }
}
