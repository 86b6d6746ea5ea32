//! This file deletes the copy that a move has made spare: the old one, or the new one if the move has gone back.

use std::time::Duration;

use flexor_api::{Action, MovePhase, MoveState, Problem, Replacement, kept_until};
use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};

use super::{
    active,
    record::{Move, Stage},
    step::{Planner, Step},
    subject,
};
use crate::controller::{
    cache::Term,
    objects::Volume,
    tasks::{Subject, can_call, is_gone},
};

const FAILED: &str = "VolumeFailedDelete";

fn node_of(own: &Move) -> &str {
    if own.stage == Stage::Moved {
        &own.from
    } else {
        &own.to
    }
}

/// Returns what to show to people.
pub fn plan<'a>(
    planner: &mut Planner<'a>,
    record: &'a ConfigMap,
    own: &Move,
    volume: Option<&Volume>,
) -> Option<MoveState> {
    let (snapshot, node, about) = (
        planner.snapshot,
        node_of(own),
        subject(volume.unwrap_or(&own.volume)),
    );
    let has_moved = own.stage == Stage::Moved;
    let state = |phase, message| {
        has_moved.then(|| MoveState {
            phase,
            from: own.from.clone(),
            to: own.to.clone(),
            message,
        })
    };
    let task = own
        .task(node, Action::Delete)
        .filter(|_| has_moved || own.is_made);
    let Some(task) = task.filter(|_| snapshot.nodes.contains_key(node)) else {
        if has_moved || own.is_made {
            let message =
                format!("A spare copy stays on the disk of {node}, since that Node is deleted");
            planner.send_warning(about, Problem::new(FAILED, message));
        }
        planner.steps.push(Step::Remove(record));
        return None;
    };
    let (may_try, running) = (
        planner.may_try(&own.id),
        planner.board.follow(Action::Delete, Subject::Move(record)),
    );
    let end = kept_until(&volume.unwrap_or(&own.volume).metadata, own.ended.as_ref())
        .unwrap_or(Some(Timestamp::MAX));
    // A move back needs the place.
    let is_in_the_way = active(own.volume.name(), snapshot)
        .is_some_and(|next| next.stage == Stage::Clearing && next.to == node);
    let left = end
        .filter(|_| has_moved && !is_in_the_way && running.is_none())
        .and_then(|end| {
            Some((
                end,
                Duration::try_from(Timestamp::now().duration_until(end)).ok()?,
            ))
        });
    if let Some((end, left)) = left {
        planner.has_come(planner.now + left.max(Duration::from_millis(1)));
        return state(
            MovePhase::Kept,
            format!(
                "The old copy stays on {node} until {} UTC",
                end.strftime("%F %R")
            ),
        );
    }
    // While the volume's own node is away, this may be the last copy.
    let name = own.volume.name();
    let is_replaced = snapshot
        .config_maps
        .contains_key(&Replacement::record_name(name));
    let holder = active(name, snapshot)
        .map(|own| own.from)
        .or_else(|| Some(volume?.home_node()?.to_owned()));
    if let Some(holder) = holder
        .filter(|own| running.is_none() && (!snapshot.is_reachable(own) || is_gone(own, snapshot)))
    {
        return state(
            MovePhase::Kept,
            format!("The old copy stays on {node} while {holder} is away"),
        );
    }
    let is_attached = (snapshot.attachments.with(Term::Volume(own.volume.name())))
        .any(|own| own.spec.node_name == node);
    match running.map(|own| (own, own.result().map(|own| &own.error))) {
        Some((_, Some(None))) => planner.steps.push(Step::Remove(record)),
        Some((running, Some(Some(error)))) => {
            let problem = Problem::new(
                FAILED,
                format!("A spare copy is not deleted yet. On {node}, {error}"),
            );
            planner.report_failure(&own.id, running, about, problem);
        }
        None if may_try
            && !is_replaced
            && !is_attached
            && can_call(node, &task.volume.driver, snapshot)
            && planner.reserve(&task) =>
        {
            planner.board.start(Subject::Move(record), task)
        }
        _ => {}
    }
    state(
        MovePhase::Deleting,
        format!("The old copy on {node} is being deleted"),
    )
}
