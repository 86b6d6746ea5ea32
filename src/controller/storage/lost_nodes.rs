//! This file keeps a volume off a second node while a lost node may still write to it. It does no I/O.
//!
//! Kubernetes deletes the VolumeAttachment of a node that has not been Ready for six minutes. If the
//! driver attaches, a finalizer keeps it. Otherwise only the Node's `volumesInUse` shows the mount. But that
//! list also has volumes that a node only waits for, and the node writes it itself. So it counts only for
//! the writer that the controller has recorded on the PersistentVolume.

use std::collections::BTreeMap;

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

/// Whether the holder has to be recorded as the volume's writer. No second node can reach a node-local volume.
fn needs_record(holder: &Holder, volume: &Volume) -> bool {
    !holder.has_finalizer && !holder.is_read_only && !holder.shares && volume.home_node().is_none()
}

/// Whether the holder may not mount the volume yet, because [`record_writers`] has still to record it.
pub fn awaits_record(holder: &Holder, volume: &Volume) -> bool {
    needs_record(holder, volume) && recorded_writer(volume) != Some(holder.node)
}

/// Records each volume's writer, and removes the record when that node has unmounted the volume.
pub fn record_writers<'a>(holders: &Holders<'a>, snapshot: &'a Snapshot) -> Vec<AttachStep<'a>> {
    let step = |volume: &'a Volume| {
        let (recorded, handle) = (recorded_writer(volume), volume.handle());
        let writer =
            (holders.get(handle).into_iter().flatten()).find(|holder| needs_record(holder, volume));
        let wanted = recorded
            .filter(|node| may_have_mounted(node, handle, snapshot))
            .or(writer.map(|holder| holder.node));
        (wanted != recorded).then_some(AttachStep::Annotate(volume, WRITER_NODE_ANNOTATION, wanted))
    };
    let volumes = snapshot.volumes.values();
    volumes.filter_map(|volume| step(volume)).collect()
}

/// The recorded writers that may still have a volume mounted, by volume handle. Several
/// PersistentVolumes can have one handle.
pub struct Writers<'a>(BTreeMap<&'a str, Vec<&'a str>>);

impl<'a> Writers<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let mut writers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for volume in snapshot.volumes.values() {
            if let Some(node) = recorded_writer(volume)
                && may_have_mounted(node, volume.handle(), snapshot)
            {
                writers.entry(volume.handle()).or_default().push(node);
            }
        }
        Self(writers)
    }

    /// Returns the message for the pod's event if the volume may not go to `node` yet.
    pub fn refuse_if_on_lost_node(
        &self,
        node: &str,
        handle: &str,
        holders: &[Holder],
    ) -> Result<(), String> {
        let is_lost = |writer: &&&str| {
            **writer != node && holders.iter().all(|holder| holder.node != **writer)
        };
        let lost = self.0.get(handle).into_iter().flatten().find(is_lost);
        lost.map_or(Ok(()), |name| {
            Err(format!(
                "the volume may still be mounted on {name}. If that node is shut down, give it the taint \
                 {OUT_OF_SERVICE}:NoExecute. If it is running, delete its pods that use the volume"
            ))
        })
    }
}
