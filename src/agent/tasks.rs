//! Runs this node's FlexTasks, and reports in their statuses.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use flexor_api::{
    Action, Ending, FlexTask, FlexTaskStatus, NODE_LABEL, Problem, TaskPhase, node_label,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    cluster::{
        call,
        informer::{self, Change},
        pod_store::PodStore,
    },
    support::{Backoff, describe},
    volumes::{TaskControl, Volumes},
};

/// Progress is written at most this often, so a quick task writes only its result.
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

/// A task as the watch last showed it. The channel closes when the task is deleted.
type Seen = watch::Receiver<FlexTask>;
type Status = watch::Sender<Option<FlexTaskStatus>>;

/// A task that has no result runs again after the agent's restart.
pub async fn run(client: Client, node: String, volumes: Arc<Volumes>, pods: PodStore) {
    let api = Api::<FlexTask>::all(client);
    let own = informer::all().labels(&format!("{NODE_LABEL}={}", node_label(&node)));
    let mut started = BTreeMap::<Option<String>, watch::Sender<FlexTask>>::new();
    informer::run(api.clone(), own, move |change| {
        let tasks = match change {
            Change::Listed(tasks) => {
                started.retain(|uid, _| tasks.iter().any(|task| task.metadata.uid == *uid));
                tasks
            }
            Change::Applied(task) => vec![task],
            Change::Deleted(task) => return drop(started.remove(&task.metadata.uid)),
            Change::Failed(error) => return tracing::warn!(%error, "cannot read this node's tasks"),
            Change::Resumed => return,
        };
        for task in tasks {
            if let Some(sender) = started.get(&task.metadata.uid) {
                sender.send_replace(task);
            } else if task.spec.node == node && task.is_issued() && task.result().is_none() {
                let (uid, (sender, seen)) = (task.uid(), watch::channel(task));
                started.insert(uid, sender);
                tokio::spawn(serve(api.clone(), seen, volumes.clone(), pods.clone()));
            }
        }
    })
    .await;
}

async fn serve(api: Api<FlexTask>, seen: Seen, volumes: Arc<Volumes>, pods: PodStore) {
    let (task, status) = (seen.borrow().clone(), Status::new(None));
    let publishing = publish(&api, seen.clone(), status.subscribe());
    match task.spec.action {
        Action::ReportUse => tokio::select! {
            () = report_use(&task, pods, &status) => {}
            () = publishing => {}
        },
        // A command that is running is not interrupted when its task is deleted.
        _ => drop(tokio::join!(
            work(&task, &volumes, seen, &status),
            publishing
        )),
    }
    volumes.forget_task(&task.name_any());
}

async fn report_use(task: &FlexTask, mut pods: PodStore, status: &Status) {
    let volume = &task.spec.volume;
    let namespace = volume.namespace.as_deref().unwrap_or_default();
    loop {
        status.send_replace(Some(FlexTaskStatus {
            claim_use: pods.claim_use(&format!("{namespace}/{}", volume.claim)),
            ..FlexTaskStatus::default()
        }));
        pods.changed().await;
    }
}

async fn work(task: &FlexTask, volumes: &Volumes, mut seen: Seen, status: &Status) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
    while seen.has_changed().is_ok() {
        let released = volumes.next_release();
        let result = try_once(task, volumes, &seen, status).await;
        let has_ended = result.phase != TaskPhase::Running;
        status.send_replace(Some(result));
        if has_ended {
            return;
        }
        tokio::select! {
            _ = seen.wait_for(|_| false) => {}
            () = backoff.wait() => {}
            () = released => {}
        }
    }
}

async fn try_once(
    task: &FlexTask,
    volumes: &Volumes,
    seen: &Seen,
    status: &Status,
) -> FlexTaskStatus {
    let control = TaskControl {
        seen: seen.clone(),
        progress: watch::Sender::default(),
        status: status.clone(),
    };
    let mut running = pin!(volumes.run_task(task, &control));
    let outcome = loop {
        match tokio::time::timeout(PROGRESS_PERIOD, &mut running).await {
            Ok(outcome) => break outcome,
            Err(_) => status.send_modify(|status| {
                let status = status.get_or_insert_default();
                (status.progress, status.transfer) = control.progress.borrow().clone();
            }),
        }
    };
    let (mut result, spec) = (FlexTaskStatus::default(), &task.spec);
    match outcome {
        Ok(done) => {
            (result.phase, result.outputs, result.cut) =
                (TaskPhase::Succeeded, done.outputs, done.cut);
            result.moving = done.moving.map(Box::new);
        }
        Err(error) => {
            result.error = Some(Problem::new("", describe(&error)).message);
            if spec.action.ending() == Ending::FirstResult {
                result.phase = TaskPhase::Failed;
                result.timed_out = error.is_timeout();
                result.was_made = volumes.layout().made_marker(&spec.volume.handle).exists();
            }
        }
    }
    result
}

/// Keeps the task's status current until the task is deleted. A restore of etcd may undo a write.
async fn publish(
    api: &Api<FlexTask>,
    mut seen: Seen,
    mut status: watch::Receiver<Option<FlexTaskStatus>>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
    while seen.has_changed().is_ok() {
        let (task, wanted) = (
            seen.borrow_and_update().clone(),
            status.borrow_and_update().clone(),
        );
        // The controller may have acted on a result, so one that has been written never changes.
        if wanted.is_some() && wanted != task.status && task.result().is_none() {
            // A later task may have the same name.
            let steps = json!([
                {"op": "test", "path": "/metadata/uid", "value": task.metadata.uid},
                {"op": "add", "path": "/status", "value": wanted},
            ]);
            let write = async {
                let patch = Patch::<()>::Json(
                    serde_json::from_value(steps).map_err(kube::Error::SerdeError)?,
                );
                api.patch_status(&task.name_any(), &PatchParams::default(), &patch)
                    .await
            };
            if let Err(error) = call(write).await {
                if error.code() != Some(404) {
                    tracing::warn!(%error, task = task.name_any(), "cannot write a task's status");
                }
                backoff.wait().await;
                continue;
            }
            backoff.reset();
        }
        tokio::select! {
            _ = seen.changed() => {}
            Ok(()) = status.changed() => {}
        }
    }
}
