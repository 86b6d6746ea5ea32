//! This module decides the provisioner's next steps. It does no I/O.

mod attempts;
mod claims;
mod deletions;
mod kept;
mod planner;

use std::time::Instant;

use k8s_openapi::api::storage::v1::StorageClass;

pub use self::planner::{Backlog, PROVISIONING_FAILED, Planner, Step};
use super::{attempt::Attempt, board::Board, history::History};
use crate::controller::{context::Snapshot, retries::Retries, store::Objects};

/// `classes` is called only if a claim waits, and returns `None` while they cannot be read.
pub fn plan<'a, 'r>(
    snapshot: &'a Snapshot,
    attempts: &'a [Attempt],
    classes: impl FnOnce() -> Option<Objects<StorageClass>>,
    retries: &'r mut Retries,
    history: &'r mut History,
    now: Instant,
) -> Planner<'a, 'r> {
    history.update(snapshot, attempts);
    let mut planner = Planner {
        snapshot,
        attempts,
        now,
        retries,
        history,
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

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use serde_json::{Value, from_value, json};

    use super::*;

    fn objects<K: serde::de::DeserializeOwned>(name: &str, object: Value) -> Objects<K> {
        [(name.to_owned(), Arc::new(from_value(object).unwrap()))].into()
    }

    #[test]
    fn a_delete_that_a_ready_node_never_answers_is_reported_and_withdrawn() {
        let csi = json!({"driver": "flex.flexor.dev", "volumeHandle": "pvc-1", "volumeAttributes": {"flexor.dev/driver": "a/b"}});
        let volume = json!({
            "metadata": {
                "name": "pvc-1",
                "uid": "1",
                "annotations": {"pv.kubernetes.io/provisioned-by": "flex.flexor.dev", "flexor.dev/provisioned-for": "a/b"},
                "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer"],
            },
            "spec": {"csi": csi, "claimRef": {"uid": "gone"}, "persistentVolumeReclaimPolicy": "Delete"},
            "status": {"phase": "Released"},
        });
        let volumes = objects("pvc-1", volume);
        let task =
            super::super::board::new_task(flexor_api::TaskAction::Delete, "1", &volumes["pvc-1"]);
        let snapshot = Snapshot {
            drivers: objects(
                "d",
                json!({"metadata": {}, "spec": {"driver": "a/b", "timeoutSeconds": 100}}),
            ),
            flex_nodes: objects("one", json!({"metadata": {}, "spec": {"tasks": [task]}})),
            nodes: objects("one", json!({})),
            reachable: ["one".to_owned()].into(),
            volumes,
            ..Snapshot::default()
        };
        let (mut retries, mut history, began) =
            (Retries::default(), History::default(), Instant::now());
        let mut after = |seconds| {
            let now = began + Duration::from_secs(seconds);
            let mut planner = plan(&snapshot, &[], || None, &mut retries, &mut history, now);
            (
                planner.board.take_wanted("one").len(),
                matches!(planner.steps[..], [Step::Warn(..)]),
            )
        };
        assert_eq!(
            [after(0), after(319), after(320)],
            [(1, false), (1, false), (0, true)]
        );
    }
}
