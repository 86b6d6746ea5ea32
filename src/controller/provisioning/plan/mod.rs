//! This module decides the provisioner's next steps. It does no I/O.

mod attempts;
mod claims;
mod deletions;
mod planner;

use std::time::Instant;

use k8s_openapi::api::storage::v1::StorageClass;

pub use self::planner::{Backlog, CLONING_FINALIZER, PROVISIONING_FAILED, Planner, Step};
use super::{attempt::Attempt, board::Board, retries::Retries};
use crate::controller::{context::Snapshot, store::Objects};

/// `classes` is called only if a claim waits, and returns `None` while they cannot be read.
pub fn plan<'a, 'r>(
    snapshot: &'a Snapshot,
    attempts: &'a [Attempt],
    classes: impl FnOnce() -> Option<Objects<StorageClass>>,
    retries: &'r mut Retries,
    now: Instant,
) -> Planner<'a, 'r> {
    let mut planner = Planner {
        snapshot,
        attempts,
        now,
        retries,
        board: Board::new(snapshot),
        steps: vec![],
        backlog: Backlog::default(),
        due: None,
    };
    // This is also the order in which they get the nodes' free slots.
    attempts::plan(&mut planner);
    claims::plan(&mut planner, classes);
    deletions::plan(&mut planner);
    planner.retries.forget_unused();
    planner
}
