//! A planner decides the next steps for one key, with no I/O. This file has what all planners share.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    time::{Duration, Instant},
};

use flexor_api::{Action, FlexTask, FlexTaskSpec, Problem};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;

use super::{
    cache::Snapshot,
    keys::Key,
    retries::{Retries, Retry},
    tasks::{Board, Reservations, Room},
};
use crate::cluster::events::Events;

/// An agent may wait for its turn, and then for a command from before its restart.
const RESULT_MARGIN: Duration = Duration::from_secs(120);
const PROGRESS_PERIOD: Duration = Duration::from_secs(30);
const CONTENTION_DELAY: Duration = Duration::from_millis(50);
/// A cluster may have thousands of retained volumes, and their events must not crowd out the others.
const INFORMING_PAUSE: Duration = Duration::from_millis(250);

/// What the plans of different keys share.
#[derive(Default)]
pub struct Shared {
    reservations: Reservations,
    /// See `scans.rs`.
    pub scans: RefCell<HashMap<String, Scan>>,
    /// The next free turn for a first event, and for a repeated one. Repeats must not keep others from their first.
    informing_turns: [Cell<Option<Instant>>; 2],
}

/// When a result expires, and the result.
type Scan = (Instant, Result<(), String>);
type Event = Box<dyn FnOnce(&Events)>;

pub struct Planner<'a, S> {
    pub snapshot: &'a Snapshot,
    pub now: Instant,
    pub retries: Retries,
    pub board: Board<'a>,
    /// The writes to make. They are independent of each other.
    pub steps: Vec<S>,
    pub events: Vec<Event>,
    /// The parts of the provisioner's backlog that this key counts in.
    pub backlog: Vec<&'static str>,
    /// When the next plan is due, even if nothing changes.
    pub due: Option<Instant>,
    pub shared: &'a Shared,
}

impl<'a, S> Planner<'a, S> {
    pub fn new(
        key: &Key,
        snapshot: &'a Snapshot,
        shared: &'a Shared,
        retries: Retries,
        now: Instant,
    ) -> Self {
        let board = Board::new(key.to_string(), snapshot);
        Self {
            snapshot,
            now,
            retries,
            board,
            steps: vec![],
            events: vec![],
            backlog: vec![],
            due: None,
            shared,
        }
    }

    /// Takes a slot on the task's node. If that has none, the key is planned again when it may have one.
    pub fn reserve(&mut self, task: &FlexTaskSpec) -> bool {
        match self.shared.reservations.reserve(task, self.snapshot) {
            Room::Reserved(slot) => {
                self.board.reservations.push(slot);
                true
            }
            Room::Full => false,
            Room::Contended => self.has_come(self.now + CONTENTION_DELAY),
        }
    }

    pub fn retry(&mut self, uid: &str) -> &mut Retry {
        self.retries.of(uid, self.now)
    }

    /// Whether the moment has come. If it has not, a plan is due then.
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
    pub fn is_overdue(&mut self, task: &FlexTask) -> bool {
        let driver = self.snapshot.driver(&task.spec.volume.driver);
        let timeout = driver.map_or(Duration::ZERO, |driver| driver.spec.timeout());
        self.has_waited(&task.uid().unwrap_or_default(), 2 * timeout + RESULT_MARGIN)
    }

    pub fn send_warning(&mut self, about: ObjectReference, problem: Problem) {
        self.events
            .push(Box::new(|events| events.warning(about, problem)));
    }

    /// Withdraws a task that has failed, counts the failure, and sends its event once.
    pub fn report_failure(
        &mut self,
        uid: &str,
        task: &FlexTask,
        about: ObjectReference,
        problem: Problem,
    ) {
        self.board.withdraw(task);
        // A Secret is not the fault of a node.
        let node = if task.spec.action == Action::CheckSecret {
            ""
        } else {
            &task.spec.node
        };
        let now = self.now;
        if self
            .retry(uid)
            .record_failure(&task.uid().unwrap_or_default(), node, now)
        {
            self.send_warning(about, problem);
        }
        self.may_try(uid);
    }

    /// Sends an event about a problem that each plan finds again, less and less often.
    pub fn warn(&mut self, uid: &str, about: ObjectReference, problem: Problem) {
        if self.is_event_due(uid, &problem) {
            self.send_warning(about, problem);
        }
    }

    /// Like `warn`, for a normal event that very many objects may have. It waits for its turn among them.
    pub fn inform(&mut self, uid: &str, about: ObjectReference, problem: Problem) {
        let (now, shared) = (self.now, self.shared);
        let is_repeat = self.retry(uid).has_had_event();
        if self.retry(uid).turn.is_none()
            && !self.snapshot.is_stale()
            && self.is_event_due(uid, &problem)
        {
            let free = &shared.informing_turns[usize::from(is_repeat)];
            let turn = free.get().map_or(now, |free| free.max(now));
            free.set(Some(turn + INFORMING_PAUSE));
            self.retry(uid).turn = Some(turn);
        }
        if self.retry(uid).turn.is_some_and(|turn| self.has_come(turn)) {
            self.retry(uid).turn = None;
            self.events
                .push(Box::new(|events| events.normal(about, problem)));
            // The next plan finds when the repeat is due.
            self.has_come(now + INFORMING_PAUSE);
        }
    }

    /// Sends a normal event whose text changes all the time, twice a minute at most.
    pub fn report_progress(&mut self, uid: &str, about: ObjectReference, problem: Problem) {
        let key = format!("progress/{uid}");
        if self.may_try(&key) && self.is_event_due(&key, &problem) {
            self.retry(&key).next_try = self.now + PROGRESS_PERIOD;
            self.events
                .push(Box::new(|events| events.normal(about, problem)));
        }
    }

    pub fn is_event_due(&mut self, uid: &str, problem: &Problem) -> bool {
        let now = self.now;
        let (is_due, next) = self.retry(uid).is_event_due(&problem.message, now);
        self.has_come(next);
        is_due
    }
}
