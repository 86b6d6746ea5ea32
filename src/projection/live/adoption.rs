//! Taking over a volume that an earlier process mounted.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use super::{LiveVolume, SMALL_PAYLOAD, SMALL_POD};
use crate::{
    api::Problem,
    host::mount,
    projection::{Projector, attributes::Attributes},
    support::{Backoff, Task},
};

/// Memory, descriptors and room for the pod's spec may all come free later, and nothing announces that.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

impl Projector {
    /// Keeps a volume current that is mounted already. Until the API server answers, its files stay as they are.
    /// With no `attributes`, those in the pod's spec are used.
    pub fn adopt(
        self: &Arc<Self>,
        pod_uid: String,
        name: String,
        target: PathBuf,
        attributes: BTreeMap<String, String>,
    ) -> Task {
        let projector = self.clone();
        self.troubles.set_ailing(&target, true);
        Task::spawn(async move {
            let pod = projector.pods.wait_for(&pod_uid).await;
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
                LiveVolume::new(projector.clone(), pod.clone(), &name, &target, attributes, true)
            };
            let (mut is_reported, mut backoff) = (false, Backoff::new(Duration::from_secs(1), LONGEST_RETRY));
            let volume = loop {
                let error = match projector.work(&id.namespace, is_heavy, open).await {
                    Ok(volume) => break volume,
                    Err(error) => error,
                };
                if !std::mem::replace(&mut is_reported, true) {
                    let message = format!("The volume {name:?} keeps its files, but is not updated: {error}");
                    projector.troubles.report(&target, &id, Problem::new(error.reason(), message));
                }
                backoff.wait().await;
            };
            drop(attributes);
            volume.follow().await;
        })
    }
}
