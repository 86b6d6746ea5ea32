//! This file has what the planning of claims, attempts and deletions shares: the steps, and one pass's state.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{Problem, StorageTask, owner_of};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};

use crate::controller::{
    context::Snapshot,
    objects::{Volume, claim::Claim},
    provisioning::{attempt::Attempt, board::Board, history::History},
    retries::{Retries, Retry},
};

pub const PROVISIONING_FAILED: &str = "ProvisioningFailed";
/// An agent may wait for its turn, and then for a command from before its restart.
const RESULT_MARGIN: Duration = Duration::from_secs(120);

pub enum Step<'a> {
    /// Protects the source, and creates the attempt's record.
    Begin {
        claim: &'a Claim,
        source: Option<&'a Claim>,
        record: Box<ConfigMap>,
        message: String,
    },
    CreateVolume {
        attempt: &'a Attempt,
        outputs: &'a BTreeMap<String, String>,
        took: Duration,
        /// If this is false, the storage is not deleted when the API server refuses the volume.
        is_empty: bool,
    },
    /// Records that the attempt has failed, so that `delete` follows.
    Fail(&'a Attempt, String),
    /// Leaves the storage of an attempt whose node is gone to a PersistentVolume that no claim can bind.
    /// Unless `is_empty` is true, that volume is kept.
    Abandon {
        attempt: &'a Attempt,
        is_empty: bool,
    },
    /// Records that the controller has seen this very object together with its claim. A claim that is given is
    /// first confirmed to exist.
    MarkRecord(&'a Attempt, Option<&'a Claim>),
    MarkVolume(&'a Volume, Option<&'a Claim>),
    /// Deletes the attempt's record. The scheduler is first asked to choose again for the claim, if there is one.
    Finish(&'a Attempt, Option<&'a Claim>),
    Reschedule(&'a Claim),
    UnprotectSource(&'a Claim),
    SetFinalizer(&'a Volume, bool),
    DeleteVolume(&'a Volume),
    Warn(Box<ObjectReference>, Problem),
    Inform(Box<ObjectReference>, Problem),
}

/// How many objects wait for the provisioner.
#[derive(Default)]
pub struct Backlog {
    pub claims: usize,
    pub cleanups: usize,
    pub released_volumes: usize,
}

pub struct Planner<'a, 'r> {
    pub snapshot: &'a Snapshot,
    pub attempts: &'a [Attempt],
    pub now: Instant,
    pub retries: &'r mut Retries,
    pub history: &'r mut History,
    pub board: Board<'a>,
    pub steps: Vec<Step<'a>>,
    pub backlog: Backlog,
    /// When the next pass is due, even if nothing changes.
    pub due: Option<Instant>,
}

impl Planner<'_, '_> {
    pub fn retry(&mut self, uid: &str) -> &mut Retry {
        self.retries.of(uid, self.now)
    }

    /// Whether the moment has come. If it has not, a pass is planned for then.
    pub fn has_come(&mut self, moment: Instant) -> bool {
        if moment > self.now {
            self.due = self.due.into_iter().chain([moment]).min();
        }
        moment <= self.now
    }

    pub fn may_try(&mut self, uid: &str) -> bool {
        let next_try = self.retry(uid).next_try;
        self.has_come(next_try)
    }

    pub fn has_waited(&mut self, uid: &str, duration: Duration) -> bool {
        let since = self.retry(uid).since;
        self.has_come(since + duration)
    }

    /// Whether a healthy agent would have given the task's result by now.
    pub fn is_overdue(&mut self, task: &StorageTask) -> bool {
        let drivers = self.snapshot.drivers.values().map(|driver| &**driver);
        let timeout = owner_of(drivers, &task.volume.driver)
            .map_or(Duration::ZERO, |driver| driver.spec.timeout());
        self.has_waited(&task.id, 2 * timeout + RESULT_MARGIN)
    }

    /// Counts a failed try, and sends its event once.
    pub fn report_failure(
        &mut self,
        uid: &str,
        id: &str,
        node: &str,
        about: ObjectReference,
        problem: Problem,
    ) {
        let now = self.now;
        if self.retry(uid).record_failure(id, node, now) {
            self.steps.push(Step::Warn(about.into(), problem));
        }
        self.may_try(uid);
    }

    /// Sends an event about a problem that each pass finds again, less and less often.
    pub fn warn(&mut self, uid: &str, about: ObjectReference, problem: Problem) {
        if self.is_event_due(uid, &problem) {
            self.steps.push(Step::Warn(about.into(), problem));
        }
    }

    pub fn is_event_due(&mut self, uid: &str, problem: &Problem) -> bool {
        let now = self.now;
        let (is_due, next) = self.retry(uid).is_event_due(&problem.message, now);
        self.has_come(next);
        is_due
    }
}
