//! This file keeps a volume off a second node while a lost node may still write to it. It does no I/O.
//!
//! Kubernetes deletes the VolumeAttachment of a node that has not been Ready for six minutes. If the
//! driver attaches, a finalizer keeps it. Otherwise only the Node's `volumesInUse` shows the mount. But that
//! list also has volumes that a node only waits for, and the node writes it itself. So it counts only for
//! the writer that the controller has recorded on the PersistentVolume.
//!
//! To delete a Node does not stop its machine, and takes its taints and its `volumesInUse` away. So while the Node
//! exists, the controller copies what shows that it has stopped onto its VolumeAttachments. Without that mark, a
//! deleted Node keeps its volumes until `kubectl flexor release` sets it.

use flexor_api::{OUT_OF_SERVICE, Problem, STOPPED_ANNOTATION, WRITER_NODE_ANNOTATION};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{Resource, ResourceExt};

use super::{
    holders::Holder,
    step::{AttachStep, Planner},
};
use crate::controller::{
    cache::{Snapshot, Term},
    objects::Volume,
    tasks::remedy_for,
};

const DRAINED: &str = "drained";

fn fences_itself(driver: &str, snapshot: &Snapshot) -> bool {
    snapshot
        .driver(driver)
        .is_some_and(|own| own.spec.self_fencing)
}

/// Whether the holder's Node is deleted, and its machine may still write to a volume that another node can reach.
pub fn is_held(
    holder: &Holder,
    driver: &str,
    volume: Option<&Volume>,
    snapshot: &Snapshot,
) -> bool {
    !snapshot.nodes.contains_key(holder.node)
        && holder.may_write
        && !holder.has_stopped
        && volume.is_none_or(|volume| volume.home_node().is_none())
        && !fences_itself(driver, snapshot)
}

/// Keeps the attachment's mark current, for as long as its Node exists.
pub fn mark_stopped<'a>(
    attachment: &'a VolumeAttachment,
    volume: &Volume,
    snapshot: &Snapshot,
) -> Option<AttachStep<'a>> {
    let node = snapshot.nodes.get(&attachment.spec.node_name)?;
    let recorded = attachment.annotations().get(STOPPED_ANNOTATION);
    // A detach may be failing because some process on the node still has the disk.
    let is_unmounted = || {
        attachment.metadata.deletion_timestamp.is_some()
            && (attachment.status.as_ref()).is_none_or(|status| status.detach_error.is_none())
            && !is_in_use_on(&attachment.spec.node_name, volume, snapshot)
    };
    // A node that is switched off after its drain gets an error for each detach.
    let is_drained =
        || is_unmounted() || !node.is_ready() && recorded.is_some_and(|reason| reason == DRAINED);
    // A drain begins with a taint. Other nodes are left out, to save a write for each detach.
    let wanted = match node.has_taint(OUT_OF_SERVICE) {
        true => Some("out-of-service"),
        false => (!node.spec.taints.is_empty() && is_drained()).then_some(DRAINED),
    };
    (recorded.map(String::as_str) != wanted).then_some(AttachStep::MarkStopped(attachment, wanted))
}

fn is_in_use_on(node: &str, volume: &Volume, snapshot: &Snapshot) -> bool {
    (snapshot.nodes.keys_with(Term::Handle(volume.handle()))).any(|user| user == node)
}

fn recorded_writer(volume: &Volume) -> Option<&str> {
    let node = volume.annotations().get(WRITER_NODE_ANNOTATION);
    node.map(String::as_str)
}

/// Returns the recorded writer, if it may still have the volume mounted.
fn active_writer<'a>(
    volume: &'a Volume,
    holders: &[Holder],
    snapshot: &Snapshot,
) -> Option<&'a str> {
    let name = recorded_writer(volume)?;
    let is_active = match snapshot.nodes.get(name) {
        Some(node) => is_in_use_on(name, volume, snapshot) && !node.has_taint(OUT_OF_SERVICE),
        None => {
            !fences_itself(volume.driver().unwrap_or_default(), snapshot)
                && !holders
                    .iter()
                    .any(|holder| holder.node == name && holder.has_stopped)
        }
    };
    is_active.then_some(name)
}

/// Whether the holder has to be recorded as the volume's writer. No second node can reach a node-local volume.
fn needs_record(holder: &Holder, volume: &Volume) -> bool {
    !holder.has_finalizer && !holder.is_read_only && !holder.shares && volume.home_node().is_none()
}

/// Whether the holder may not mount the volume yet, because [`record_writer`] has still to record it.
pub fn awaits_record(holder: &Holder, volume: &Volume) -> bool {
    needs_record(holder, volume) && recorded_writer(volume) != Some(holder.node)
}

/// Records the volume's writer, and removes the record when that node has unmounted the volume.
pub fn record_writer<'a>(
    volume: &'a Volume,
    holders: &[Holder<'a>],
    snapshot: &Snapshot,
) -> Option<AttachStep<'a>> {
    let writer =
        (holders.iter()).find(|holder| needs_record(holder, volume) && !holder.has_stopped);
    let wanted = active_writer(volume, holders, snapshot).or(writer.map(|holder| holder.node));
    (wanted != recorded_writer(volume)).then_some(AttachStep::Annotate(
        volume,
        WRITER_NODE_ANNOTATION,
        wanted,
    ))
}

/// Returns the message for the pod's event if the volume may not go to `node` yet.
pub fn refuse_if_on_lost_node(
    node: &str,
    handle: &str,
    holders: &[Holder],
    snapshot: &Snapshot,
) -> Result<(), String> {
    let lost = (snapshot.volumes.with(Term::Handle(handle)))
        .filter_map(|volume| active_writer(volume, holders, snapshot))
        .find(|writer| *writer != node && holders.iter().all(|holder| holder.node != *writer));
    lost.map_or(Ok(()), |name| {
        let running = match snapshot.nodes.contains_key(name) {
            true => ". If it is running, delete its pods that use the volume",
            false => "",
        };
        Err(format!(
            "the volume may still be mounted on {name}. {}{running}",
            remedy_for(name, snapshot)
        ))
    })
}

/// Tells the volume and its claim if a deleted Node keeps it.
pub fn report_if_held(planner: &mut Planner, volume: &Volume, holders: &[Holder]) {
    let (snapshot, driver) = (planner.snapshot, volume.driver().unwrap_or_default());
    let attached = (holders.iter())
        .find(|holder| holder.has_finalizer && is_held(holder, driver, Some(volume), snapshot));
    let writer = || {
        active_writer(volume, holders, snapshot).filter(|node| !snapshot.nodes.contains_key(node))
    };
    let Some(node) = attached.map(|holder| holder.node).or_else(writer) else {
        return;
    };
    let message = format!(
        "No other node gets the volume, since {node} may still write to it. {}",
        remedy_for(node, snapshot)
    );
    let problem = Problem::new("VolumeHeld", message);
    if planner.is_event_due(volume.name(), &problem) {
        let claim = volume.spec.claim_ref.as_deref().cloned();
        for about in claim.into_iter().chain([volume.object_ref(&())]) {
            planner.send_warning(about, problem.clone());
        }
    }
}
