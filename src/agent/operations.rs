//! Runs the attach, detach and expand calls that the controller routes to this node.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use flexor_api::{Operation, OperationResult, Problem};
use tokio::sync::watch;

use crate::{
    cluster::assignment::Assignment,
    support::{Backoff, describe},
    volumes::Volumes,
};

/// The result of each operation, keyed by the operation's id.
pub type Results = BTreeMap<String, OperationResult>;

pub async fn run(
    mut assignment: watch::Receiver<Assignment>,
    volumes: Arc<Volumes>,
    results: watch::Sender<Results>,
) {
    // Dropping a sender stops that operation's retries. A call that is already running is not
    // interrupted.
    let mut started: BTreeMap<String, watch::Sender<()>> = BTreeMap::new();
    loop {
        if let Some(node) = &assignment.borrow_and_update().node {
            started.retain(|id, _| {
                node.spec
                    .operations
                    .iter()
                    .any(|operation| operation.id == *id)
            });
            for operation in node.spec.operations.iter().filter(|operation| {
                !node
                    .result_of(&operation.id)
                    .is_some_and(|result| result.done)
            }) {
                started.entry(operation.id.clone()).or_insert_with(|| {
                    let (sender, wanted) = watch::channel(());
                    tokio::spawn(perform(
                        operation.clone(),
                        volumes.clone(),
                        results.clone(),
                        wanted,
                    ));
                    sender
                });
            }
        }
        if assignment.changed().await.is_err() {
            return;
        }
    }
}

async fn perform(
    operation: Operation,
    volumes: Arc<Volumes>,
    results: watch::Sender<Results>,
    mut wanted: watch::Receiver<()>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
    let id = operation.id.clone();
    while wanted.has_changed().is_ok() {
        let released = volumes.next_release();
        let result = match volumes.perform(&operation).await {
            Ok(device) => OperationResult {
                id: id.clone(),
                done: true,
                device,
                error: None,
            },
            Err(error) => OperationResult {
                id: id.clone(),
                error: Some(Problem::new("", describe(&error)).message),
                ..Default::default()
            },
        };
        let is_done = result.done;
        results.send_modify(|results| drop(results.insert(id.clone(), result)));
        tokio::select! {
            _ = wanted.changed() => {}
            () = backoff.wait(), if !is_done => {}
            () = released, if !is_done => {}
        }
    }
    volumes.forget_operation(&id);
    results.send_modify(|results| drop(results.remove(&id)));
}
