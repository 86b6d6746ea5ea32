//! Runs the provision, clone and delete commands that the controller gives to this node.

use std::{collections::BTreeMap, sync::Arc};

use flexor_api::{Problem, StorageTask, TaskResult};
use tokio::sync::watch;

use crate::{cluster::assignment::Assignment, support::describe, volumes::Volumes};

/// The result of each task that has ended, keyed by the task's id.
pub type Results = BTreeMap<String, TaskResult>;

/// A task that has no result in the FlexNode runs again after the agent's restart.
pub async fn run(
    mut assignment: watch::Receiver<Assignment>,
    volumes: Arc<Volumes>,
    results: watch::Sender<Results>,
) {
    // Dropping a sender withdraws the task. A command that is already running is not interrupted.
    let mut started: BTreeMap<String, watch::Sender<()>> = BTreeMap::new();
    loop {
        if let Some(node) = &assignment.borrow_and_update().node {
            let tasks = &node.spec.tasks;
            started.retain(|id, _| tasks.iter().any(|task| task.id == *id));
            for task in tasks
                .iter()
                .filter(|task| node.result_of_task(&task.id).is_none())
            {
                started.entry(task.id.clone()).or_insert_with(|| {
                    let (sender, wanted) = watch::channel(());
                    tokio::spawn(run_one(
                        task.clone(),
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

async fn run_one(
    task: StorageTask,
    volumes: Arc<Volumes>,
    results: watch::Sender<Results>,
    mut wanted: watch::Receiver<()>,
) {
    let mut result = TaskResult {
        id: task.id.clone(),
        ..TaskResult::default()
    };
    match volumes
        .run_task(&task, || wanted.has_changed().is_ok())
        .await
    {
        Ok(outputs) => result.outputs = outputs,
        Err(error) => {
            result.timed_out = error.is_timeout();
            result.was_made = volumes.layout().made_marker(&task.volume.handle).exists();
            result.error = Some(Problem::new("", describe(&error)).message);
        }
    }
    results.send_modify(|results| drop(results.insert(task.id.clone(), result)));
    while wanted.changed().await.is_ok() {}
    results.send_modify(|results| drop(results.remove(&task.id)));
}
