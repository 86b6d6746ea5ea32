//! This file keeps a volume off a second node while a lost node may still write to it. It does no I/O.
//!
//! Kubernetes deletes the VolumeAttachment of a node that has not been Ready for six minutes. If the
//! driver attaches, a finalizer keeps it. Otherwise only the Node's `volumesInUse` shows the mount. But that
//! list also has volumes that a node only waits for, and the node writes it itself. So it counts only for
//! the writer that the controller has recorded on the PersistentVolume.

use kube::ResourceExt;

use super::{
    attach::{AttachStep, Holder, Holders},
    routes::{OUT_OF_SERVICE, is_gone},
};
use crate::controller::{
    context::Snapshot,
    objects::{Volume, WRITER_NODE_ANNOTATION},
};

fn recorded_writer(volume: &Volume) -> Option<&str> {
    let node = volume.annotations().get(WRITER_NODE_ANNOTATION);
    node.map(String::as_str)
}

fn may_have_mounted(name: &str, handle: &str, snapshot: &Snapshot) -> bool {
    let node = snapshot.nodes.get(name);
    node.is_some_and(|node| node.volumes_in_use().iter().any(|own| own == handle))
        && !is_gone(name, snapshot)
}

/// Records each volume's writer, and removes the record when that node has unmounted the volume.
pub fn record_writers<'a>(holders: &Holders<'a>, snapshot: &'a Snapshot) -> Vec<AttachStep<'a>> {
    let step = |volume: &'a Volume| {
        let (recorded, handle) = (recorded_writer(volume), volume.handle());
        let is_writer =
            |holder: &&Holder| !holder.has_finalizer && !holder.is_read_only && !holder.shares;
        let writer = holders.get(handle).into_iter().flatten().find(is_writer);
        let wanted = recorded
            .filter(|node| may_have_mounted(node, handle, snapshot))
            .or(writer.map(|holder| holder.node));
        (wanted != recorded).then_some(AttachStep::Annotate(volume, WRITER_NODE_ANNOTATION, wanted))
    };
    // No second node can reach a node-local volume.
    let volumes = snapshot.volumes.values().map(|volume| &**volume);
    let movable = volumes.filter(|volume| volume.home_node().is_none());
    movable.filter_map(step).collect()
}

/// Returns the message for the pod's event if the volume may not go to `node` yet.
pub fn refuse_if_on_lost_node(
    node: &str,
    handle: &str,
    holders: &[Holder],
    snapshot: &Snapshot,
) -> Result<(), String> {
    // Several PersistentVolumes can have one handle.
    let writers = (snapshot.volumes.values())
        .filter(|volume| volume.handle() == handle)
        .filter_map(|volume| recorded_writer(volume));
    let mut lost = writers.filter(|writer| {
        *writer != node
            && !holders.iter().any(|holder| holder.node == *writer)
            && may_have_mounted(writer, handle, snapshot)
    });
    lost.next().map_or(Ok(()), |name| {
        Err(format!(
            "the volume may still be mounted on {name}, which was lost. If that node is shut down, give it the \
             taint {OUT_OF_SERVICE}:NoExecute. If it is back, delete its pods that use the volume"
        ))
    })
}
