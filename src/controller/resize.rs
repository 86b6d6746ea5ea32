//! This job is the CSI resizer. It takes each claim that requests more storage than it has to that size.

use std::collections::BTreeMap;

use flexor_api::{Action, FlexTask, FlexTaskSpec, Problem};
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::{
    Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{
    cache::{Snapshot, Stored, Term},
    moving,
    objects::{Volume, bytes, claim, reference},
    planner::Planner,
    tasks::{Subject, can_call, capabilities_on, is_inside, missing_labels, task_name},
    writes::Context,
};
use crate::{cluster::ApiError, support::abbreviate};

const ERROR: &str = "ControllerResizeError";
const OWN_CONDITIONS: [&str; 3] = ["Resizing", ERROR, "FileSystemResizePending"];
/// The storage may have grown to the claim's `allocatedResources`.
const IN_PROGRESS: &str = "ControllerResizeInProgress";
/// The storage has not grown, so a lower request takes effect.
const INFEASIBLE: &str = "ControllerResizeInfeasible";

pub enum ResizeStep<'a> {
    /// The named PersistentVolume has been expanded to the given size.
    Expanded(&'a str, String),
    Report {
        claim: &'a PersistentVolumeClaim,
        status: Value,
        failure: Option<Problem>,
    },
}

pub fn plan<'a>(planner: &mut Planner<'a, ResizeStep<'a>>, key: &str) {
    let next = (planner.snapshot.claims.get(key)).and_then(|claim| step(planner, claim));
    planner.steps.extend(next);
}

pub async fn apply(cx: &Context, step: ResizeStep<'_>) -> Result<(), ApiError> {
    match step {
        ResizeStep::Expanded(volume, size) => {
            cx.cache
                .volumes
                .merge(volume, json!({"spec": {"capacity": {"storage": size}}}))
                .await
        }
        ResizeStep::Report {
            claim,
            status,
            failure,
        } => {
            let api = cx.cache.claims_in(claim.metadata.namespace.as_deref());
            // The kubelet writes this status too, so the patch is conditional on the resource version.
            let patch = Patch::Merge(
                json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status}),
            );
            cx.cache
                .claims
                .write(api.patch_status(&claim.name_any(), &PatchParams::default(), &patch))
                .await?;
            if let Some(failure) = failure {
                cx.events.warning(claim.object_ref(&()), failure);
            }
            Ok(())
        }
    }
}

/// Returns a warning for each driver with claims whose expansion keeps failing, in the controller
/// or on a node.
pub fn expansion_failures(snapshot: &Snapshot) -> BTreeMap<String, String> {
    let mut failures: BTreeMap<String, Vec<_>> = BTreeMap::new();
    let claims = snapshot.claims.if_current().into_iter();
    for claim in claims.flat_map(|claims| claims.with(Term::CannotGrow)) {
        let volume = claim::volume_name(claim).and_then(|name| snapshot.volumes.get(name));
        if let Some(volume) = volume.and_then(|volume| reference(volume).ok()) {
            failures
                .entry(volume.driver)
                .or_default()
                .push((claim.key(), claim::resize_error(claim).unwrap_or_default()));
        }
    }
    let warning = |claims: Vec<(String, &str)>| {
        let ((first, message), more) = (&claims[0], claims.len() - 1);
        let others = if more == 0 {
            String::new()
        } else {
            format!(", and {more} more")
        };
        format!(
            "Cannot grow the claim {first}{others}: {}",
            abbreviate(message, 300)
        )
    };
    failures
        .into_iter()
        .map(|(driver, claims)| (driver, warning(claims)))
        .collect()
}

fn step<'a>(
    planner: &mut Planner<'a, ResizeStep<'a>>,
    claim: &'a PersistentVolumeClaim,
) -> Option<ResizeStep<'a>> {
    let (snapshot, name) = (planner.snapshot, claim::volume_name(claim)?);
    let (found, subject) = (snapshot.volumes.get(name)?, Subject::Claim(claim));
    let (old_bytes, may_try) = (found.bytes()?, planner.may_try(&claim.uid()?));
    let unfinished = (planner.board.find(Action::Expand, subject))
        .filter(|task| task.spec.new_bytes > Some(old_bytes));
    if let Some(task) = unfinished {
        return follow(planner, claim, task);
    }
    // The request may have been lowered since, but the storage may have that size already.
    let begun = allocated(claim).filter(|_| phase_of(claim) == Some(IN_PROGRESS));
    let new_bytes = claim::sizes(claim)?.0.max(begun.unwrap_or(0));
    let phase = if begun.is_some() {
        IN_PROGRESS
    } else {
        INFEASIBLE
    };
    let fail = |message: &str| report(claim, new_bytes, phase, ERROR, message);
    let volume = match reference(found) {
        Ok(volume) => volume,
        Err(error) => return fail(&error.to_string()),
    };
    let preferred = [
        (snapshot.attachments.with(Term::Volume(name)).next()).map(|own| &*own.spec.node_name),
        found.home_node(),
    ];
    let is_allowed = |node: &str| is_inside(node, found, snapshot);
    let preferred = (preferred.into_iter().flatten())
        .find(|node| can_call(node, &volume.driver, snapshot) && is_allowed(node));
    let Some(node) =
        preferred.or_else(|| planner.find_node(&volume.driver, &found.place(), is_allowed))
    else {
        let message = missing_labels(found, snapshot).unwrap_or(format!(
            "no reachable node that can use the volume has the driver {}: see kubectl get flexdrivers,flexnodes",
            volume.driver
        ));
        return (old_bytes < new_bytes).then(|| fail(&message))?;
    };
    if old_bytes >= new_bytes {
        return hand_over(
            claim,
            found,
            capabilities_on(node, &volume.driver, snapshot)?.requires_fs_resize,
        );
    }
    if let Some(own) = moving::active(name, snapshot) {
        let message = format!(
            "The volume grows when its move to {} has ended, or is cancelled",
            own.to
        );
        return report(claim, new_bytes, phase, "Resizing", &message);
    }
    // A driver's `clone` would make a volume of the new size, for a claim that has asked for the old one.
    let is_being_cloned = (snapshot.attempts.with(Term::Source(name))).any(|own| {
        (snapshot
            .tasks
            .get(&task_name(Action::Clone, Subject::Attempt(own))))
        .is_none_or(|task| task.result().is_none())
    });
    if may_try && !is_being_cloned {
        let task = FlexTaskSpec {
            new_bytes: Some(new_bytes),
            ..FlexTaskSpec::new(node, Action::Expand, volume)
        };
        planner.board.start(subject, task);
    }
    None
}

/// A command that runs cannot be taken back, so its task is followed to the end, whatever the claim requests now.
fn follow<'a>(
    planner: &mut Planner<'a, ResizeStep<'a>>,
    claim: &'a PersistentVolumeClaim,
    task: &'a FlexTask,
) -> Option<ResizeStep<'a>> {
    let (spec, size) = (&task.spec, task.spec.new_bytes?);
    planner.board.follow(Action::Expand, Subject::Claim(claim));
    let Some(result) = task.result() else {
        let is_lost = !can_call(&spec.node, &spec.volume.driver, planner.snapshot);
        if is_lost {
            planner.board.withdraw(task);
        }
        // The last error stays while the same size is tried again.
        let is_retry =
            claim::resize_error(claim).is_some() && allocated(claim).is_none_or(|own| own == size);
        return (is_lost || !is_retry).then(|| report(claim, size, IN_PROGRESS, "Resizing", ""))?;
    };
    let Some(error) = &result.error else {
        return Some(ResizeStep::Expanded(
            &spec.volume.name,
            quantity(claim, size),
        ));
    };
    planner.board.withdraw(task);
    let now = planner.now;
    (planner.retry(&claim.uid()?)).record_failure(&task.uid()?, &spec.node, now);
    let phase = if result.timed_out {
        IN_PROGRESS
    } else {
        INFEASIBLE
    };
    report(claim, size, phase, ERROR, error)
}

/// Writes a size as the claim's author did, where that is still known.
fn quantity(claim: &PersistentVolumeClaim, size: i64) -> String {
    let mut written = [claim::request(claim), allocated_text(claim)]
        .into_iter()
        .flatten();
    (written.find(|text| bytes(text) == Some(size))).map_or(size.to_string(), str::to_owned)
}

/// Handles a volume that has been expanded. If work remains on the node, it is handed over to the
/// kubelet.
fn hand_over<'a>(
    claim: &'a PersistentVolumeClaim,
    volume: &Volume,
    needs_node: bool,
) -> Option<ResizeStep<'a>> {
    let capacity = volume.spec.capacity.storage.as_ref()?;
    if !needs_node && volume.spec.volume_mode != "Block" {
        let status = json!({"capacity": {"storage": capacity}, "allocatedResourceStatuses": null, "conditions": other_conditions(claim)});
        return Some(ResizeStep::Report {
            claim,
            status,
            failure: None,
        });
    }
    let is_handed_over = phase_of(claim).is_some_and(|phase| phase.starts_with("Node"))
        && allocated(claim) == bytes(capacity);
    let message =
        "Waiting for the node to grow the filesystem, when the pod is next synced or started";
    if is_handed_over {
        None
    } else {
        report(
            claim,
            bytes(capacity)?,
            "NodeResizePending",
            "FileSystemResizePending",
            message,
        )
    }
}

fn allocated_text(claim: &PersistentVolumeClaim) -> Option<&str> {
    let allocated = claim.status.as_ref()?.allocated_resources.as_ref()?;
    Some(&allocated.get("storage")?.0)
}

fn allocated(claim: &PersistentVolumeClaim) -> Option<i64> {
    bytes(allocated_text(claim)?)
}

fn phase_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    let phases = claim
        .status
        .as_ref()?
        .allocated_resource_statuses
        .as_ref()?;
    Some(phases.get("storage")?)
}

fn other_conditions(claim: &PersistentVolumeClaim) -> Vec<Value> {
    let all = claim
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    all.filter(|condition| !OWN_CONDITIONS.contains(&&*condition.type_))
        .map(|condition| json!(condition))
        .collect()
}

/// Returns the step that updates the claim's status, or `None` if the status is already up to date.
fn report<'a>(
    claim: &'a PersistentVolumeClaim,
    size: i64,
    phase: &str,
    condition: &str,
    message: &str,
) -> Option<ResizeStep<'a>> {
    let status = claim.status.as_ref()?;
    let is_reported =
        status.conditions.iter().flatten().any(|own| {
            own.type_ == condition && own.message.as_deref().unwrap_or_default() == message
        });
    // The allocated size may be absent. A cluster that does not support recovery from a failed
    // expansion drops that field.
    if is_reported
        && allocated(claim).is_none_or(|own| own == size && phase_of(claim) == Some(phase))
    {
        return None;
    }
    let mut conditions = other_conditions(claim);
    conditions.push(json!({"type": condition, "status": "True", "message": message, "lastTransitionTime": Time(Timestamp::now())}));
    let status = json!({"allocatedResources": {"storage": quantity(claim, size)}, "allocatedResourceStatuses": {"storage": phase}, "conditions": conditions});
    Some(ResizeStep::Report {
        claim,
        status,
        failure: condition
            .ends_with("Error")
            .then(|| Problem::new("VolumeResizeFailed", message)),
    })
}
