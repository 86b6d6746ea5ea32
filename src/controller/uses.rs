//! This job follows the FlexUses, in which agents record their volumes that have no VolumeAttachment. Its key is a record's name.

use flexor_api::{FlexUse, LAST_NODE_ANNOTATION, OUT_OF_SERVICE, handle_label};
use kube::{ResourceExt, api::ListParams};
use serde_json::json;

use super::{
    cache::{Snapshot, Stored, Term},
    keys::{Job, Key},
    objects::Volume,
    planner::Planner,
    tasks::is_inside,
    writes::{Context, only, unless_done},
};
use crate::cluster::{ApiError, call};

pub enum Step<'a> {
    /// The node cannot delete its record any more.
    Forget(&'a FlexUse),
    RecordLastNode(&'a Volume, &'a str),
}

impl Stored for FlexUse {
    fn trim(&mut self) -> bool {
        (self.metadata.annotations, self.metadata.labels) = (None, None);
        true
    }

    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::Handle(&self.spec.handle));
    }

    fn keys(&self) -> Vec<Key> {
        vec![Job::Use.key(&self.name_any())]
    }

    fn lane(&self) -> &str {
        &self.spec.node
    }
}

/// A node writes its own records, so one about another node's disk counts for nothing.
fn can_have(node: &str, volume: &Volume, snapshot: &Snapshot) -> bool {
    volume.hostname().is_none() || is_inside(node, volume, snapshot)
}

/// The nodes that may have the volume mounted.
pub fn nodes_with<'a>(volume: &'a Volume, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a str> {
    let records = snapshot.uses.with(Term::Handle(volume.handle()));
    (records.map(|own| &*own.spec.node)).filter(|node| can_have(node, volume, snapshot))
}

/// Asks the API server itself whether a node has a released share. An agent writes its record and then reads the volume,
/// and the controller has read the volume before this. So one of the two always sees the other.
pub async fn is_shared_now(cx: &Context, volume: &Volume) -> Result<bool, ApiError> {
    if !volume.has_no_attach_step() || volume.hostname().is_some() {
        return Ok(false);
    }
    let (key, hash) = (flexor_api::HANDLE_LABEL, handle_label(volume.handle()));
    let own = ListParams::default().labels(&format!("{key}={hash}"));
    let records = call(cx.cache.uses.api.list(&own)).await?;
    Ok(records.iter().any(|own| own.spec.handle == volume.handle()))
}

pub fn plan<'a>(planner: &mut Planner<'a, Step<'a>>, name: &str) {
    let snapshot = planner.snapshot;
    let Some(record) = snapshot.uses.get(name) else {
        return;
    };
    let node = &*record.spec.node;
    let volumes = || snapshot.volumes.with(Term::Handle(&record.spec.handle));
    // To delete a Node does not stop its machine, so its record stays while a `delete` could follow elsewhere.
    let is_void = match snapshot.nodes.get(node) {
        Some(own) => own.has_taint(OUT_OF_SERVICE) && !own.is_ready(),
        None => !volumes().any(|own| own.is_provisioned() && own.hostname().is_none()),
    };
    if is_void {
        return planner.steps.push(Step::Forget(record));
    }
    // An agent records a node-local volume only after it has mounted it.
    let is_unrecorded = |volume: &&Volume| {
        let last = volume.annotations().get(LAST_NODE_ANNOTATION);
        volume.hostname().is_some()
            && can_have(node, volume, snapshot)
            && nodes_with(volume, snapshot).all(|own| last.is_none_or(|last| last != own))
    };
    let steps = (volumes().filter(is_unrecorded)).map(|own| Step::RecordLastNode(own, node));
    planner.steps.extend(steps);
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    match step {
        Step::Forget(record) => {
            let (api, name) = (&cx.cache.uses.api, record.name_any());
            unless_done(call(api.delete(&name, &only(record))).await, 404).map(drop)
        }
        Step::RecordLastNode(volume, node) => {
            let patch = json!({"metadata": {"annotations": {LAST_NODE_ANNOTATION: node}}});
            cx.cache.volumes.merge(volume.name(), patch).await
        }
    }
}
