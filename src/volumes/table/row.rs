//! Defines the rows of the volume table, which hold everything that the agent knows. There is a type for each kind of key.
//!
//! Change a record only with `Table::save`, which writes it to disk first. The other fields are only in memory. After a
//! restart, the agent detects a lasting fault again.

use std::{collections::BTreeMap, path::PathBuf, sync::Weak, time::Instant};

use flexor_api::{FlexTask, Problem};
use tokio::sync::watch;

use super::{call_log::CallLog, entry::Entry};
use crate::{
    cluster::pod::PodId,
    state::{
        record_files::Record,
        volume::{Device, DiskUse, Publication, Reattachment},
    },
    support::{Task, redact::Redactor},
    volumes::{budget::Charge, feed::Followed, flex::Space},
};

#[derive(Default)]
pub struct Rows {
    mounts: BTreeMap<PathBuf, MountRow>,
    devices: BTreeMap<PathBuf, DeviceRow>,
    volumes: BTreeMap<PathBuf, VolumeRow>,
}

pub trait Row: Default {
    fn all(rows: &mut Rows) -> &mut BTreeMap<PathBuf, Self>;

    /// An empty row is removed from the table.
    fn is_empty(&self) -> bool;

    /// The parts of the row that the node's status depends on.
    fn state(&self) -> impl PartialEq + use<Self> {}
}

/// A record, and where it came from.
pub struct Kept<R> {
    pub record: R,
    /// It is from before this process, and the kubelet has not asked about it since.
    pub is_inherited: bool,
}

type Slot<R> = Option<Box<Kept<R>>>;

/// A pod's volume, by its CSI target.
#[derive(Default)]
pub struct MountRow {
    publication: Slot<Publication>,
    /// A mount that is under way, or that has failed. It may have no record.
    pub attempt: Option<Box<Entry>>,
    /// The revision whose driver failed the last mount.
    pub failed_revision: Option<String>,
    /// The first revision that failed to mount the volume.
    pub first_failed_revision: Option<String>,
    pub calls: CallLog,
    /// A PersistentVolume's size and use.
    pub space: Option<Box<Space>>,
    /// The Secrets and ConfigMaps that a live volume shows, or the Secret that a flex volume's driver has.
    pub followed: Vec<Weak<Followed>>,
    /// The task that keeps a live volume current, or that refreshes a flex volume.
    pub updater: Option<Task>,
    /// Redacts the secrets that the driver was given.
    pub redactor: Option<Redactor>,
    /// The memory of the files in a command's `FLEXOR_SECRETS`.
    pub secret_files: Option<Charge>,
    /// Gives the task that heals the volume a hash of the Secret's content, so that it notices an edit.
    pub secret_hash: Option<watch::Sender<Option<u64>>>,
    /// The volume is mounted, but stale, broken or stuck.
    pub is_unhealthy: bool,
    pub staleness: Staleness,
    pub last_error: Option<(String, Instant)>,
    pub last_warning: Option<Box<Warning>>,
    /// Why the last unmount failed.
    pub unmount_error: Option<String>,
}

/// An attached device, by its folder.
#[derive(Default)]
pub struct DeviceRow {
    device: Slot<Device>,
    /// The device cannot leave the node, although its pods have gone. This has the last error too.
    pub stuck: Option<Box<(Entry, String, Instant)>>,
    /// The detach that the controller asked for, if it keeps failing.
    pub stuck_detach: Option<Box<FlexTask>>,
    /// How many times the release of a self-attached device has failed, and when it last failed.
    pub release_failures: Option<(u32, Instant)>,
}

/// What must last beyond a volume's mounts, until its `detach`, by the volume ID.
#[derive(Default)]
pub struct VolumeRow {
    disk_use: Slot<DiskUse>,
    reattachment: Slot<Reattachment>,
    /// Redacts the secrets of all its pods, in the calls that are about the whole volume.
    pub redactor: Option<Redactor>,
    /// Spares each publish a search for the volume's `nodeStageSecretRef`.
    pub was_staged_without_secret: bool,
    /// The names of the detach tasks that an administrator has released. They succeed without a call to the driver.
    pub released_detaches: Vec<String>,
    /// Tells the copies of the volume that a pod is about to write to it.
    pub writer_came: Option<watch::Sender<()>>,
}

/// Why a flex volume that works is out of date.
#[derive(Default)]
pub struct Staleness {
    pub secret: Option<Problem>,
    pub refresh: Option<Problem>,
}

/// The last event that a pod got about the volume.
pub struct Warning {
    pub pod: PodId,
    pub problem: Problem,
    pub sent: Instant,
}

impl MountRow {
    pub fn is_stale(&self) -> bool {
        self.staleness.secret.is_some() || self.staleness.refresh.is_some()
    }

    pub fn publication(&self) -> Option<&Publication> {
        self.publication.as_ref().map(|own| &own.record)
    }
}

impl DeviceRow {
    pub fn stuck_entry(&self) -> Option<Entry> {
        self.stuck.as_ref().map(|stuck| stuck.0.clone())
    }
}

impl Row for MountRow {
    fn all(rows: &mut Rows) -> &mut BTreeMap<PathBuf, Self> {
        &mut rows.mounts
    }

    fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                publication: None,
                attempt: None,
                updater: None,
                redactor: None,
                is_unhealthy: false,
                last_error: None,
                unmount_error: None,
                secret_files: None,
                staleness: Staleness {
                    secret: None,
                    refresh: None
                },
                last_warning: _,
                failed_revision: _,
                first_failed_revision: _,
                calls: _,
                space: _,
                followed: _,
                secret_hash: _,
            }
        )
    }

    fn state(&self) -> impl PartialEq + use<> {
        let flags = [
            self.is_unhealthy,
            self.is_stale(),
            self.last_error.is_some(),
            self.failed_revision.is_some(),
            self.unmount_error.is_some(),
        ];
        (
            self.publication().map(|own| own.phase),
            self.attempt.as_ref().map(|own| own.state),
            flags,
        )
    }
}

impl Row for DeviceRow {
    fn all(rows: &mut Rows) -> &mut BTreeMap<PathBuf, Self> {
        &mut rows.devices
    }

    fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                device: None,
                stuck: None,
                stuck_detach: None,
                release_failures: None
            }
        )
    }

    fn state(&self) -> impl PartialEq + use<> {
        self.stuck.is_some()
    }
}

impl Row for VolumeRow {
    fn all(rows: &mut Rows) -> &mut BTreeMap<PathBuf, Self> {
        &mut rows.volumes
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self { disk_use: None, reattachment: None, redactor: None, was_staged_without_secret: false, released_detaches, writer_came }
            if released_detaches.is_empty() && writer_came.as_ref().is_none_or(watch::Sender::is_closed))
    }
}

/// A kind of record that has a field in a row.
pub trait RowRecord: Record {
    type Row: Row;

    fn field(row: &mut Self::Row) -> &mut Slot<Self>;
}

impl RowRecord for Publication {
    type Row = MountRow;

    fn field(row: &mut MountRow) -> &mut Slot<Self> {
        &mut row.publication
    }
}

impl RowRecord for Device {
    type Row = DeviceRow;

    fn field(row: &mut DeviceRow) -> &mut Slot<Self> {
        &mut row.device
    }
}

impl RowRecord for DiskUse {
    type Row = VolumeRow;

    fn field(row: &mut VolumeRow) -> &mut Slot<Self> {
        &mut row.disk_use
    }
}

impl RowRecord for Reattachment {
    type Row = VolumeRow;

    fn field(row: &mut VolumeRow) -> &mut Slot<Self> {
        &mut row.reattachment
    }
}
