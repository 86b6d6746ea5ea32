//! This job is the part of the CSI snapshotter that follows a snapshot once it exists. Its key is a VolumeSnapshotContent's
//! name. `provision/snapshots.rs` makes new ones.

use flexor_api::{Action, FlexTaskSpec, Problem};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{
    cache::{Snapshot, Term, has_finalizer},
    delete::node_for_delete,
    objects::{Attempt, BEING_CREATED, BEING_DELETED, CONTENT_FINALIZER, Content, StoredSnapshot},
    planner,
    tasks::{Subject, is_gone, provisioning_task},
    writes::Context,
};
use crate::cluster::ApiError;

const DELETE_FAILED: &str = "SnapshotDeleteError";

type Planner<'a> = planner::Planner<'a, Step<'a>>;

pub enum Step<'a> {
    /// Sets the finalizer, and says whether the snapshot is being made.
    Mark {
        content: &'a Content,
        has_finalizer: bool,
        is_being_made: bool,
    },
    Status(&'a Content, Value),
    /// Writes the error into the status, from where it reaches the VolumeSnapshot.
    Error(&'a Content, Problem),
}

impl<'a> Step<'a> {
    pub fn error(
        content: &'a Content,
        reason: &'static str,
        message: impl ToString,
    ) -> Option<Self> {
        let problem = Problem::new(reason, message);
        (content.status.error.message != problem.message).then_some(Self::Error(content, problem))
    }

    /// A backup tool takes the time to mean that the pods may go on, so that comes before the upload.
    pub fn taken(
        content: &'a Content,
        stored: &StoredSnapshot,
        handle: Option<String>,
        is_ready: bool,
    ) -> Self {
        let mut status = json!({"creationTime": stored.moment, "restoreSize": stored.bytes, "readyToUse": is_ready, "error": null});
        if let Some(handle) = handle {
            status["snapshotHandle"] = handle.into();
        }
        Self::Status(content, status)
    }
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    let store = &cx.cache.contents;
    let write = async |content: &Content, status| {
        let patch =
            json!({"metadata": {"resourceVersion": content.resource_version()}, "status": status});
        store.merge_status(&content.name_any(), patch).await
    };
    match step {
        Step::Mark {
            content,
            has_finalizer,
            is_being_made,
        } => {
            let metadata = json!({"annotations": {BEING_CREATED: is_being_made.then_some("yes")}});
            store
                .set_finalizer(content, CONTENT_FINALIZER, has_finalizer, metadata)
                .await
        }
        Step::Status(content, status) => write(content, status).await,
        Step::Error(content, problem) => {
            let error = json!({"time": Time(Timestamp::now()), "message": problem.message});
            write(content, json!({"readyToUse": false, "error": error})).await?;
            cx.events.warning(content.object_ref(&()), problem);
            Ok(())
        }
    }
}

/// Whether a person has deleted the content, and no VolumeSnapshot needs it any more.
pub fn is_given_up(content: &Content, snapshot: &Snapshot) -> bool {
    let is_unbound = || {
        (content.spec.volume_snapshot_ref.uid.as_ref())
            .is_none_or(|uid| !snapshot.snapshots.any_has(Term::ClaimUid(uid)))
    };
    content.metadata.deletion_timestamp.is_some()
        && (content.annotations().contains_key(BEING_DELETED) || is_unbound())
}

pub fn loses_its_storage(content: &Content, snapshot: &Snapshot) -> bool {
    content.has_delete_policy() && is_given_up(content, snapshot)
}

pub fn plan(planner: &mut Planner, name: &str) {
    let snapshot = planner.snapshot;
    let Some(content) = snapshot.contents.get(name) else {
        return;
    };
    let records = |uid| [Attempt::name_for(uid), Attempt::temporary_name_for(uid)];
    let has_attempt = (content.requester().into_iter().flat_map(records))
        .any(|own| snapshot.attempts.contains_key(&own));
    let is_deleted = content.metadata.deletion_timestamp.is_some();
    if is_given_up(content, snapshot) {
        if has_finalizer(content, CONTENT_FINALIZER)
            && !has_attempt
            && is_storage_settled(planner, content)
        {
            planner.steps.push(Step::Mark {
                content,
                has_finalizer: false,
                is_being_made: false,
            });
        }
        return;
    }
    // The snapshot-controller protects only a content that is bound, and a backup tool deletes one that never was.
    let is_being_made = content.requester().is_some() && !content.status.ready_to_use;
    if !is_deleted
        && (!has_finalizer(content, CONTENT_FINALIZER)
            || content.annotations().contains_key(BEING_CREATED) != is_being_made)
    {
        return planner.steps.push(Step::Mark {
            content,
            has_finalizer: true,
            is_being_made,
        });
    }
    if let Some(handle) =
        (content.spec.source.snapshot_handle.as_ref()).filter(|_| !content.status.ready_to_use)
    {
        let message = "The snapshotHandle is not one of Flexor's: copy the whole of it from the status of the first content";
        planner.steps.extend(match StoredSnapshot::read(handle) {
            Some(stored) => Some(Step::taken(content, &stored, Some(handle.clone()), true)),
            None => Step::error(content, "SnapshotContentCheckandUpdateFailed", message),
        });
    }
}

/// Deletes the storage, if that is to go. Returns whether the content may go now.
fn is_storage_settled<'a>(planner: &mut Planner<'a>, content: &'a Content) -> bool {
    let snapshot = planner.snapshot;
    let Some(StoredSnapshot { volume, .. }) = content
        .handle()
        .filter(|_| content.has_delete_policy())
        .and_then(StoredSnapshot::read)
    else {
        return true;
    };
    let (uid, name, about) = (
        content.uid().unwrap_or_default(),
        volume.name(),
        content.object_ref(&()),
    );
    let warn = |planner: &mut Planner, message| {
        planner.warn(&uid, about.clone(), Problem::new(DELETE_FAILED, message))
    };
    let (may_try, subject) = (planner.may_try(&uid), Subject::Content(content));
    if let Some(task) = planner.board.follow(Action::Delete, subject) {
        let node = &task.spec.node;
        let message = match task.result().map(|result| &result.error) {
            Some(None) => return true,
            Some(Some(error)) => format!("On {node}, {error}"),
            None if !snapshot.is_reachable(node)
                || is_gone(node, snapshot)
                || planner.is_overdue(task) =>
            {
                format!("The agent on {node} gives no result for delete")
            }
            None => return false,
        };
        planner.report_failure(
            &uid,
            task,
            about.clone(),
            Problem::new(DELETE_FAILED, message),
        );
        return false;
    }
    if (snapshot.contents.with(Term::Volume(name))).any(|other| !loses_its_storage(other, snapshot))
    {
        return true;
    }
    if snapshot.attempts.any_has(Term::Source(name))
        || snapshot.attempts.any_has(Term::Volume(name))
    {
        return false;
    }
    let node = node_for_delete(planner, &volume);
    match (
        node.and_then(|node| provisioning_task(&node, Action::Delete, &volume)),
        volume.home_node(),
    ) {
        (Some(task), _) => {
            let task = FlexTaskSpec {
                secret: content.secret().or(task.secret.clone()),
                ..task
            };
            if may_try && planner.reserve(&task) {
                planner.board.start(subject, task);
            }
        }
        (None, Some(home)) if is_gone(home, snapshot) => {
            warn(
                planner,
                format!(
                    "The content is removed without a delete of {name}, since its node {home} is gone"
                ),
            );
            return true;
        }
        (None, _) => {
            let driver = volume.driver().unwrap_or_default();
            let message = format!(
                "The storage is deleted when a node that can reach it is Ready with the delete command of {driver}: see kubectl \
                 get flexnodes,flexdrivers. To give the storage up, set the deletionPolicy to Retain"
            );
            warn(planner, message);
        }
    }
    false
}
