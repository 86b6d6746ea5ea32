//! This file makes the writes that the planner of moves can ask for.

use flexor_api::{
    EVICTING, FINISH_ANNOTATION, FlexTask, HOME_NODE_ANNOTATION, HOSTNAME_LABEL,
    LAST_NODE_ANNOTATION, MOVE_STATE, MOVE_TO, MoveState, Problem, Replacement, SEEN_ANNOTATION,
    was_seen_with,
};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume};
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::json;

use super::record::{KEY, Move};
use crate::{
    cluster::{ApiError, call},
    controller::{
        objects::Volume,
        planner,
        writes::{Context, only, unless_done},
    },
};

pub type Planner<'a> = planner::Planner<'a, Step<'a>>;

pub enum Step<'a> {
    Begin(Box<Move>),
    Save(&'a ConfigMap, Box<Move>),
    Remove(&'a ConfigMap),
    /// Asks for a PersistentVolume that names this node and hostname, with the options of `like`.
    Switch {
        volume: &'a Volume,
        like: Box<Volume>,
        node: String,
        hostname: String,
    },
    LetFinish(&'a FlexTask, bool),
    Show(&'a Volume, Option<MoveState>),
    /// Removes the request from the volume, and only then saves the record, so that the move does not begin again.
    End {
        volume: &'a Volume,
        state: Option<MoveState>,
        event: Option<Problem>,
        record: Option<(&'a ConfigMap, Box<Move>)>,
    },
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    let records = &cx.cache.config_maps;
    match step {
        Step::Begin(own) => create(cx, own.to_record()).await,
        Step::Save(record, own) => save(cx, record, &own).await,
        Step::Remove(record) => unless_done(
            call(records.api.delete(&record.name_any(), &only(record))).await,
            404,
        )
        .map(drop),
        Step::Switch {
            volume,
            like,
            node,
            hostname,
        } => {
            // The cache has only a part of the object.
            let old: PersistentVolume =
                call(Api::all(cx.cache.client()).get(volume.name())).await?;
            (old.resource_version() == volume.resource_version())
                .then_some(())
                .ok_or(ApiError::Outdated)?;
            create(cx, replacement(&old, &like, &node, &hostname)?.to_record()).await
        }
        Step::LetFinish(task, may) => {
            let metadata = json!({"uid": task.uid(), "annotations": {FINISH_ANNOTATION: may.then_some("true")}});
            cx.cache
                .tasks
                .merge(&task.name_any(), json!({"metadata": metadata}))
                .await
        }
        Step::Show(volume, state) => annotate(cx, volume, json!({MOVE_STATE: text(state)})).await,
        Step::End {
            volume,
            state,
            event,
            record,
        } => {
            let has_failed = state
                .as_ref()
                .is_some_and(|own| own.phase == flexor_api::MovePhase::Failed);
            annotate(
                cx,
                volume,
                json!({MOVE_TO: null, EVICTING: null, MOVE_STATE: text(state)}),
            )
            .await?;
            match event {
                Some(event) if has_failed => cx.events.warning(super::subject(volume), event),
                Some(event) => cx.events.normal(super::subject(volume), event),
                None => {}
            }
            match record {
                Some((record, own)) => save(cx, record, &own).await,
                None => Ok(()),
            }
        }
    }
}

fn text(state: Option<MoveState>) -> Option<String> {
    state.map(|own| json!(own).to_string())
}

async fn annotate(
    cx: &Context,
    volume: &Volume,
    annotations: serde_json::Value,
) -> Result<(), ApiError> {
    let metadata =
        json!({"resourceVersion": volume.resource_version(), "annotations": annotations});
    cx.cache
        .volumes
        .merge(volume.name(), json!({"metadata": metadata}))
        .await
}

async fn create(cx: &Context, record: ConfigMap) -> Result<(), ApiError> {
    let records = &cx.cache.config_maps;
    records
        .write(records.api.create(&PostParams::default(), &record))
        .await
        .map(drop)
}

async fn save(cx: &Context, record: &ConfigMap, own: &Move) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"resourceVersion": record.resource_version()}, "data": {KEY: json!(own).to_string()}});
    cx.cache.config_maps.merge(&record.name_any(), patch).await
}

fn replacement(
    old: &PersistentVolume,
    like: &Volume,
    node: &str,
    hostname: &str,
) -> Result<Replacement, ApiError> {
    let mut wanted = Replacement {
        is_for_move: true,
        ..Replacement::of(old)
    };
    let requirement = json!({"key": HOSTNAME_LABEL, "operator": "In", "values": [hostname]});
    let affinity =
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}});
    let spec = wanted.volume.spec.get_or_insert_default();
    spec.node_affinity = serde_json::from_value(affinity).map_err(kube::Error::SerdeError)?;
    spec.csi = like.spec.csi.as_deref().cloned();
    let marks = wanted.volume.annotations_mut();
    match like.annotations().get(flexor_api::OUTPUTS_ANNOTATION) {
        Some(own) => marks.insert(flexor_api::OUTPUTS_ANNOTATION.to_owned(), own.clone()),
        None => marks.remove(flexor_api::OUTPUTS_ANNOTATION),
    };
    marks.insert(HOME_NODE_ANNOTATION.to_owned(), node.to_owned());
    marks
        .entry(LAST_NODE_ANNOTATION.to_owned())
        .and_modify(|own| node.clone_into(own));
    // The replacement puts the new object's own mark in its place.
    if let Some(claim) = like
        .claim_uid()
        .filter(|own| was_seen_with(&old.metadata, own))
    {
        marks.insert(SEEN_ANNOTATION.to_owned(), claim.to_owned());
    }
    Ok(wanted)
}
