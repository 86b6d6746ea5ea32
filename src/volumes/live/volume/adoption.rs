//! Takes over a volume that an earlier agent process mounted.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use flexor_api::Problem;

use super::{LiveVolume, SMALL_PAYLOAD, SMALL_POD};
use crate::{
    host::mount,
    support::{Backoff, Task},
    volumes::live::{attributes::Attributes, projector::Projector},
};

/// The longest delay between retries. Memory, file descriptors and room for the pod's spec may all
/// become available later, and there is no notification when they do.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

/// Keeps an already mounted volume up to date. Its files stay as they are until the API server
/// answers. If `attributes` is empty, the attributes in the pod's spec are used.
pub fn adopt(
    projector: &Arc<Projector>,
    pod_uid: String,
    name: String,
    target: PathBuf,
    attributes: BTreeMap<String, String>,
) -> Task {
    let projector = projector.clone();
    projector.cx.table.set_unhealthy(&target, true);
    Task::spawn(async move {
        let pod = projector.cx.pods.wait_for(&pod_uid).await;
        let id = pod.borrow().id();
        let is_heavy = pod.borrow().size as u64 > SMALL_POD
            || mount::usage(&target).is_ok_and(|(bytes, _)| bytes.used > SMALL_PAYLOAD);
        let open = || {
            let given = if attributes.is_empty() {
                pod.borrow().csi_attributes(&name)
            } else {
                attributes.clone()
            };
            let attributes = Attributes::parse(&given)?;
            LiveVolume::new(
                projector.clone(),
                pod.clone(),
                &name,
                &target,
                attributes,
                true,
            )
        };
        let (mut is_reported, mut backoff) =
            (false, Backoff::new(Duration::from_secs(1), MAX_RETRY_DELAY));
        let volume = loop {
            let error = match projector.work(&id.namespace, is_heavy, open).await {
                Ok(volume) => break volume,
                Err(error) => error,
            };
            if !std::mem::replace(&mut is_reported, true) {
                let message =
                    format!("The volume {name:?} keeps its files, but is not updated: {error}");
                projector
                    .cx
                    .table
                    .warn(&target, &id, Problem::new(error.reason(), message));
            }
            backoff.wait().await;
        };
        drop(attributes);
        volume.run_updates().await;
    })
}
