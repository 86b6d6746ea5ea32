//! This file keeps a volume off a second node while a lost node may still have it mounted.
//!
//! Kubernetes deletes the VolumeAttachment of a node that has not been Ready for six minutes. If the
//! driver attaches, a finalizer keeps it. Otherwise only the Node's `volumesInUse` shows the mount.

use k8s_openapi::api::storage::v1::VolumeAttachment;

use super::routes::{OUT_OF_SERVICE, is_gone};
use crate::controller::context::Snapshot;

/// Returns the message for the pod's event if the attachment has to wait.
pub fn refuse_if_on_lost_node(
    attachment: &VolumeAttachment,
    handle: &str,
    snapshot: &Snapshot,
) -> Result<(), String> {
    let last_error = (attachment.status.as_ref())
        .and_then(|status| status.attach_error.as_ref()?.message.as_ref());
    for (name, node) in &snapshot.nodes {
        if *name == attachment.spec.node_name
            || !node.volumes_in_use().iter().any(|own| own == handle)
            || is_gone(name, snapshot)
        {
            continue;
        }
        let message = format!(
            "the volume may still be mounted on {name}, which was lost. If that node is shut down, give it the \
             taint {OUT_OF_SERVICE}:NoExecute. If it is back, delete its pods that use the volume"
        );
        // A Ready node also lists the volumes that it only waits for, so it does not count. But a node
        // that was lost counts until it has unmounted the volume, even after it is Ready again.
        if !node.is_ready() || last_error == Some(&message) {
            return Err(message);
        }
    }
    Ok(())
}
