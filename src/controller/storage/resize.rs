//! This file plans the next step for each claim that requests more storage than it has. It does no
//! I/O.

use std::{cell::LazyCell, collections::BTreeMap};

use flexor_api::{Action, Operation, Problem};
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    callers::Callers,
    routes::{Routes, capabilities_on, is_inside},
    volume_ref::reference,
};
use crate::{
    controller::{
        context::Snapshot,
        objects::{Volume, bytes, claim},
    },
    support::abbreviate,
};

const OWN_CONDITIONS: [&str; 3] = [
    "Resizing",
    "ControllerResizeError",
    "FileSystemResizePending",
];

pub enum ResizeStep<'a> {
    /// The named PersistentVolume has been expanded to the given size.
    Expanded(&'a str, &'a str),
    Report {
        claim: &'a PersistentVolumeClaim,
        status: Value,
        failure: Option<Problem>,
    },
}

pub fn plan<'a>(snapshot: &'a Snapshot, routes: &mut Routes) -> Vec<ResizeStep<'a>> {
    let users = LazyCell::new(|| {
        let specs = snapshot.attachments.values().map(|own| &own.spec);
        BTreeMap::from_iter(specs.filter_map(|spec| {
            Some((
                spec.source.persistent_volume_name.as_deref()?,
                &*spec.node_name,
            ))
        }))
    });
    let (user_of, mut callers) = (
        |volume: &str| users.get(volume).copied(),
        Callers::new(snapshot),
    );
    (snapshot.claims.values())
        .filter_map(|claim| step(claim, snapshot, routes, &mut callers, user_of))
        .collect()
}

/// Returns a warning for each driver with claims whose expansion keeps failing, in the controller
/// or on a node.
pub fn expansion_failures(snapshot: &Snapshot) -> BTreeMap<String, String> {
    let mut failures: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (name, claim) in &snapshot.claims {
        let mut conditions = claim
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        let Some(error) = conditions.find(|condition| condition.type_.ends_with("ResizeError"))
        else {
            continue;
        };
        let volume = claim
            .spec
            .as_ref()
            .and_then(|spec| snapshot.volumes.get(spec.volume_name.as_ref()?));
        if let Some(volume) = volume.and_then(|volume| reference(volume).ok()) {
            failures
                .entry(volume.driver)
                .or_default()
                .push((name, error.message.as_deref().unwrap_or_default()));
        }
    }
    let warning = |claims: Vec<(&String, &str)>| {
        let ((first, message), more) = (claims[0], claims.len() - 1);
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
    claim: &'a PersistentVolumeClaim,
    snapshot: &'a Snapshot,
    routes: &mut Routes,
    callers: &mut Callers<'a>,
    user_of: impl Fn(&str) -> Option<&'a str>,
) -> Option<ResizeStep<'a>> {
    let spec = claim.spec.as_ref()?;
    let (name, found) = snapshot.volumes.get_key_value(spec.volume_name.as_ref()?)?;
    let requested = claim::request(claim)?;
    let ((new_bytes, _), old_bytes) = (claim::sizes(claim)?, found.bytes()?);
    let fail = |message: &str| {
        report(
            claim,
            requested,
            "ControllerResizeInProgress",
            "ControllerResizeError",
            message,
        )
    };
    let volume = match reference(found) {
        Ok(volume) => volume,
        Err(error) => return fail(&error.to_string()),
    };
    let id = format!("expand-{}-{new_bytes}", claim.uid()?);
    let preferred = user_of(name).or(found.home_node());
    let Some(node) = callers.choose(&id, &volume.driver, preferred, |node| {
        is_inside(node, found, snapshot)
    }) else {
        let message = format!(
            "no reachable node that can use the volume has the driver {}: see kubectl get flexdrivers,flexnodes",
            volume.driver
        );
        return (old_bytes < new_bytes).then(|| fail(&message))?;
    };
    if old_bytes >= new_bytes {
        return hand_over(
            claim,
            found,
            capabilities_on(node, &volume.driver, snapshot)?.requires_fs_resize,
        );
    }
    let operation = Operation {
        id,
        action: Action::Expand,
        never_attached: false,
        volume,
        node: String::new(),
        new_bytes: Some(new_bytes),
        old_bytes: Some(old_bytes),
    };
    match routes.send(node, operation, snapshot) {
        Some(result) if result.done => Some(ResizeStep::Expanded(name, requested)),
        result => match result.and_then(|result| result.error.as_ref()) {
            Some(error) => fail(error),
            None => report(
                claim,
                requested,
                "ControllerResizeInProgress",
                "Resizing",
                "",
            ),
        },
    }
}

/// Handles a volume that has been expanded. If work remains on the node, it is handed over to the
/// kubelet.
fn hand_over<'a>(
    claim: &'a PersistentVolumeClaim,
    volume: &Volume,
    needs_node: bool,
) -> Option<ResizeStep<'a>> {
    let (capacity, status) = (
        volume.spec.capacity.storage.as_ref()?,
        claim.status.as_ref()?,
    );
    if !needs_node && volume.spec.volume_mode != "Block" {
        let status = json!({"capacity": {"storage": capacity}, "allocatedResourceStatuses": null, "conditions": other_conditions(claim)});
        return Some(ResizeStep::Report {
            claim,
            status,
            failure: None,
        });
    }
    let phase = status
        .allocated_resource_statuses
        .as_ref()
        .and_then(|phases| phases.get("storage"));
    let is_handed_over =
        phase.is_some_and(|phase| phase.starts_with("Node")) && allocated(claim) == bytes(capacity);
    let message =
        "Waiting for the node to grow the filesystem, when the pod is next synced or started";
    if is_handed_over {
        None
    } else {
        report(
            claim,
            capacity,
            "NodeResizePending",
            "FileSystemResizePending",
            message,
        )
    }
}

fn allocated(claim: &PersistentVolumeClaim) -> Option<i64> {
    bytes(
        &claim
            .status
            .as_ref()?
            .allocated_resources
            .as_ref()?
            .get("storage")?
            .0,
    )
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
    size: &str,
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
    if is_reported && allocated(claim).is_none_or(|allocated| Some(allocated) == bytes(size)) {
        return None;
    }
    let mut conditions = other_conditions(claim);
    conditions.push(json!({"type": condition, "status": "True", "message": message, "lastTransitionTime": Time(Timestamp::now())}));
    let status = json!({"allocatedResources": {"storage": size}, "allocatedResourceStatuses": {"storage": phase}, "conditions": conditions});
    Some(ResizeStep::Report {
        claim,
        status,
        failure: condition
            .ends_with("Error")
            .then(|| Problem::new("VolumeResizeFailed", message)),
    })
}
