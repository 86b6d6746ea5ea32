//! Defines a row of the volume table, which holds everything that the agent knows about one volume.

use std::{sync::Weak, time::Instant};

use flexor_api::{FlexTask, Problem};
use tokio::sync::watch;

use super::{
    call_log::CallLog,
    entry::{Entry, State},
};
use crate::{
    cluster::pod::PodId,
    state::{
        record_files::Record,
        volume::{Device, DiskUse, Phase, Publication, Reattachment},
    },
    support::{Task, redact::Redactor},
    volumes::{budget::Charge, feed::Followed},
};

/// A row belongs to a pod's volume, keyed by its CSI target, or to an attached device, keyed by its
/// folder. State that must last beyond a volume's mounts, until its `detach`, is in a row that is
/// keyed by the volume ID.
#[derive(Default)]
pub struct Row {
    // These four are records. Change them only with `Table::save`, which writes them to disk first.
    publication: Option<Box<Publication>>,
    device: Option<Box<Device>>,
    disk_use: Option<Box<DiskUse>>,
    reattachment: Option<Box<Reattachment>>,

    // The other fields are only in memory. After a restart, the agent detects a lasting fault
    // again.
    /// The record is from before this process, and the kubelet has not asked about it since.
    pub is_inherited: bool,
    /// A mount that is under way, or that has failed. It may have no record.
    pub attempt: Option<Box<Entry>>,
    /// The revision whose driver failed the last mount.
    pub failed_revision: Option<String>,
    pub calls: CallLog,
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
    /// A device that cannot leave the node, although its pods have gone.
    pub stuck_device: Option<Box<Entry>>,
    /// The detach task that the controller asked for, if it keeps failing.
    pub stuck_detach: Option<Box<FlexTask>>,
    /// The names of the detach tasks that an administrator has released. They succeed without a
    /// call to the driver.
    pub released_detaches: Vec<String>,
    /// How many times the release of an inline volume's device has failed, and when it last failed.
    pub release_failures: Option<(u32, Instant)>,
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

impl Row {
    pub fn is_stale(&self) -> bool {
        self.staleness.secret.is_some() || self.staleness.refresh.is_some()
    }

    /// The parts of the row that the node's status depends on.
    pub fn state(&self) -> (Option<Phase>, Option<State>, [bool; 6]) {
        let flags = [
            self.is_unhealthy,
            self.is_stale(),
            self.last_error.is_some(),
            self.failed_revision.is_some(),
            self.unmount_error.is_some(),
            self.stuck_device.is_some(),
        ];
        (
            self.publication.as_ref().map(|own| own.phase),
            self.attempt.as_ref().map(|own| own.state),
            flags,
        )
    }

    /// An empty row is removed from the table.
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                publication: None, device: None, disk_use: None, reattachment: None, attempt: None, updater: None,
                redactor: None, is_unhealthy: false, last_error: None, unmount_error: None, stuck_device: None,
                stuck_detach: None, release_failures: None, secret_files: None,
                staleness: Staleness { secret: None, refresh: None },
                is_inherited: _, last_warning: _, failed_revision: _, calls: _, followed: _,
                secret_hash: _, released_detaches,
            } if released_detaches.is_empty()
        )
    }
}

/// A kind of record that has a field in [`Row`].
pub trait RowRecord: Record {
    fn field(row: &mut Row) -> &mut Option<Box<Self>>;
}

impl RowRecord for Publication {
    fn field(row: &mut Row) -> &mut Option<Box<Self>> {
        &mut row.publication
    }
}

impl RowRecord for Device {
    fn field(row: &mut Row) -> &mut Option<Box<Self>> {
        &mut row.device
    }
}

impl RowRecord for DiskUse {
    fn field(row: &mut Row) -> &mut Option<Box<Self>> {
        &mut row.disk_use
    }
}

impl RowRecord for Reattachment {
    fn field(row: &mut Row) -> &mut Option<Box<Self>> {
        &mut row.reattachment
    }
}
