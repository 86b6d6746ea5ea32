//! This job moves a node-local volume to another node. Its key is the PersistentVolume's name. It does no I/O.
//!
//! ```text
//! Inspecting ─▶ Clearing ─▶ Preparing ─▶ Comparing ─▶ Copying ─▶ Leaving ─▶ Opening ─▶ Opened ─▶ Moved
//!      └───────────┴────────────┴────────────┴───────────┴──────────┴─▶ Staying ─▶ Stayed ─▶ Returned
//! ```
//!
//! The old node's disk decides between the two ends. See `volumes/flex/moving/custody.rs`.

mod copying;
mod record;
mod spares;
mod stages;
mod step;

use std::collections::BTreeMap;

use flexor_api::{
    HOSTNAME_LABEL, MAX_MOVES_PER_NODE, MovePhase, MoveState, OUTPUTS_ANNOTATION, Problem,
    Replacement, move_target,
};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::{Resource, ResourceExt};

use self::record::Stage;
use self::step::{Planner, Step};
pub use self::{copying::transfer_of, record::Move, step::apply};
use super::{
    cache::{Snapshot, Term},
    objects::{Volume, claim},
    tasks::{Subject, can_call, capabilities_on, is_gone, provisioning_task, task_name},
};
use crate::protocol::options::is_reserved_option;

const MOVING: &str = "Moving";
const FAILED: &str = "MoveFailed";

/// The move that the volume is in.
pub fn active(volume: &str, snapshot: &Snapshot) -> Option<Move> {
    snapshot
        .config_maps
        .with(Term::Source(volume))
        .find_map(Move::read)
}

/// Events go to the claim.
fn subject(volume: &Volume) -> ObjectReference {
    let claim = volume
        .spec
        .claim_ref
        .as_deref()
        .filter(|_| volume.status.phase != "Released");
    claim.map_or_else(|| volume.object_ref(&()), Clone::clone)
}

fn is_bound(volume: &Volume, snapshot: &Snapshot) -> bool {
    let claim = volume.claim().and_then(|key| snapshot.claims.get(&key));
    volume.metadata.deletion_timestamp.is_none()
        && claim.is_some_and(|own| {
            own.metadata.uid.as_deref() == volume.claim_uid()
                && own.metadata.deletion_timestamp.is_none()
        })
}

fn is_growing(volume: &Volume, snapshot: &Snapshot) -> bool {
    let claim = volume.claim().and_then(|key| snapshot.claims.get(&key));
    claim.is_some_and(|own| {
        snapshot
            .tasks
            .contains_key(&task_name(flexor_api::Action::Expand, Subject::Claim(own)))
    })
}

pub fn plan<'a>(planner: &mut Planner<'a>, name: &str) {
    let snapshot = planner.snapshot;
    let replacement = snapshot.config_maps.get(&Replacement::record_name(name));
    // While it is replaced, the object may be missing or out of date, and any write to it would make that fail.
    let volume = snapshot.volumes.get(name).filter(|_| replacement.is_none());
    let records = snapshot.config_maps.with(Term::Volume(name));
    let (active, spare): (Vec<_>, Vec<_>) = (records
        .filter_map(|own| Some((own, Move::read(own)?))))
    .partition(|(_, own)| own.is_active());
    let target = volume.and_then(|own| move_target(&own.metadata));
    let spare_states = Vec::from_iter(
        spare
            .iter()
            .filter_map(|(record, own)| spares::plan(planner, record, own, volume)),
    );
    let state = match (active.first(), volume.zip(target)) {
        (Some((record, own)), _) => stages::plan(planner, record, own, volume, replacement),
        (None, Some((volume, target))) => begin(planner, volume, target, &spare),
        (None, None) => {
            let failure = volume
                .and_then(|own| MoveState::of(&own.metadata))
                .filter(|own| own.phase == MovePhase::Failed);
            failure.or(spare_states
                .into_iter()
                .min_by_key(|own| own.phase == MovePhase::Kept))
        }
    };
    // A step ends in another plan, which shows its result.
    let Some(volume) = volume.filter(|_| planner.steps.is_empty()) else {
        return;
    };
    if MoveState::of(&volume.metadata) != state {
        planner.steps.push(Step::Show(volume, state));
    } else if let Some(state) = state.filter(|_| target.is_some() || !active.is_empty()) {
        let problem = Problem::new(MOVING, format!("{:?}: {}", state.phase, state.message));
        if planner.is_event_due("state", &problem) {
            planner.events.push(Box::new({
                let about = subject(volume);
                |events| events.normal(about, problem)
            }));
        }
    }
}

/// The volume's options without the outputs of its node. A volume of 0.2.0 does not list those, so its class decides.
fn own_options(volume: &Volume, snapshot: &Snapshot) -> Option<BTreeMap<String, String>> {
    let mut options = volume.spec.csi.as_ref()?.volume_attributes.clone()?;
    if let Some(listed) = volume.annotations().get(OUTPUTS_ANNOTATION) {
        let listed: Vec<String> = serde_json::from_str(listed).ok()?;
        options.retain(|key, _| !listed.contains(key));
    } else {
        let parameters = snapshot
            .classes
            .get(&volume.spec.storage_class_name)?
            .parameters
            .as_ref()?;
        options.retain(|key, _| {
            is_reserved_option(key) || parameters.keys().any(|own| own.trim() == key)
        });
    }
    Some(options)
}

/// Says why the volume can never go to that node.
fn refusal(volume: &Volume, to: &str, snapshot: &Snapshot) -> Option<String> {
    let Some(node) = snapshot.nodes.get(to) else {
        return Some(format!(
            "the Node {to:?} was not found: see kubectl get nodes"
        ));
    };
    let cause = if !volume.is_provisioned()
        || provisioning_task(to, flexor_api::Action::Provision, volume).is_none()
    {
        "Flexor did not provision it, so no driver can make it on another node: clone its claim instead"
    } else if volume.home_node().is_none() {
        "it is not on one node's own disk, so its pods can use it elsewhere as it is"
    } else if own_options(volume, snapshot).is_none() {
        "only its StorageClass tells its options from the outputs of its provision: create that class again"
    } else if !is_bound(volume, snapshot) {
        "its claim has been deleted: bring that back first, with kubectl flexor undelete"
    } else if !node.labels().contains_key(HOSTNAME_LABEL) {
        "that node has no label kubernetes.io/hostname: give it one"
    } else {
        return None;
    };
    Some(cause.to_owned())
}

/// Says what the move has to wait for.
fn obstacle(
    volume: &Volume,
    [from, to]: [&str; 2],
    spare: &[(&ConfigMap, Move)],
    snapshot: &Snapshot,
) -> Option<String> {
    let driver = volume.driver().unwrap_or_default();
    let is_selected = |name: &str| {
        let selector = snapshot
            .driver(driver)
            .and_then(|own| own.spec.node_selector.as_ref());
        (snapshot.nodes.get(name))
            .is_some_and(|node| selector.is_none_or(|own| own.matches(node.labels())))
    };
    let can_make = is_selected(to)
        && capabilities_on(to, driver, snapshot).is_some_and(|own| own.provision && own.delete);
    let is_unfit = |node: &&str| match *node == to {
        true => !can_call(node, driver, snapshot) || !can_make,
        false => !can_call(node, driver, snapshot) && !is_gone(node, snapshot),
    };
    let is_busy = |node: &&str| {
        snapshot.config_maps.keys_with(Term::Node(node)).count() >= MAX_MOVES_PER_NODE
    };
    let claim = volume.claim().and_then(|key| snapshot.claims.get(&key));
    ([from, to].into_iter().find(is_unfit))
        .map(|node| format!("{node}, which is not Ready with the provision and delete commands of {driver}: see kubectl get flexnodes"))
        .or_else(|| ([from, to].into_iter().find(is_busy)).map(|node| format!("one of the {MAX_MOVES_PER_NODE} moves of {node} to end")))
        .or_else(|| (spare.iter().any(|(_, own)| own.stage == Stage::Returned && own.to == to)).then(|| format!("the delete of an earlier copy on {to}")))
        .or_else(|| is_growing(volume, snapshot).then(|| "the volume to grow".to_owned()))
        .or_else(|| {
            let is_ready = volume.status.phase == "Bound" && claim.and_then(claim::volume_name).is_some();
            (!is_ready || snapshot.attempts.any_has(Term::Volume(volume.name()))).then(|| "its claim to be Bound".to_owned())
        })
}

fn begin<'a>(
    planner: &mut Planner<'a>,
    volume: &'a Volume,
    to: &str,
    spare: &[(&ConfigMap, Move)],
) -> Option<MoveState> {
    let (snapshot, from) = (planner.snapshot, volume.home_node().unwrap_or_default());
    let state = |phase, message| MoveState {
        phase,
        from: from.to_owned(),
        to: flexor_api::abbreviate(to, 253),
        message,
    };
    if from == to {
        planner.steps.push(Step::End {
            volume,
            state: None,
            event: None,
            record: None,
        });
    } else if let Some(cause) = refusal(volume, to, snapshot) {
        let event = Problem::new(FAILED, format!("The volume is not moved, since {cause}"));
        let state = Some(state(MovePhase::Failed, event.message.clone()));
        planner.steps.push(Step::End {
            volume,
            state,
            event: Some(event),
            record: None,
        });
    } else if let Some(awaited) = obstacle(volume, [from, to], spare, snapshot) {
        return Some(state(
            MovePhase::Pending,
            format!("The move to {to} waits for {awaited}"),
        ));
    } else {
        let (id, mut volume) = (format!("{:016x}", fastrand::u64(..)), volume.clone());
        volume.annotations_mut().remove(flexor_api::MOVE_STATE);
        let own = Move {
            id,
            // After a restore of etcd, the volume may name a node that it has left, and that is gone since.
            stage: if is_gone(from, snapshot) {
                Stage::Opening
            } else {
                Stage::Inspecting
            },
            options: own_options(&volume, snapshot).unwrap_or_default(),
            from: from.to_owned(),
            to: to.to_owned(),
            volume,
            ..Move::default()
        };
        planner.steps.push(Step::Begin(own.into()));
    }
    None
}
