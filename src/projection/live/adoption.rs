//! Taking over a volume that an earlier process mounted.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use super::{LiveVolume, MEMORY_RETRY, SMALL_PAYLOAD};
use crate::{
    api::Problem,
    host::mount,
    projection::{ProjectionError, Projector, attributes::Attributes},
    support::Task,
};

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
            let attributes =
                if attributes.is_empty() { pod.borrow().csi_attributes(&name) } else { attributes };
            let is_heavy = mount::usage(&target).is_ok_and(|(bytes, _)| bytes.used > SMALL_PAYLOAD);
            let open = || {
                let attributes = Attributes::parse(&attributes)?;
                LiveVolume::new(projector.clone(), pod.clone(), &name, &target, attributes, true)
            };
            let mut is_reported = false;
            let volume = loop {
                let error = match projector.work(is_heavy, open).await {
                    Ok(volume) => break volume,
                    Err(error) => error,
                };
                if !std::mem::replace(&mut is_reported, true) {
                    let message = format!("The volume {name:?} keeps its files, but is not updated: {error}");
                    projector.troubles.report(&target, &id, Problem::new(error.reason(), message));
                }
                // A smaller budget than before may have room later.
                let ProjectionError::Memory(_) = error else { return };
                tokio::time::sleep(MEMORY_RETRY).await;
            };
            drop(attributes);
            volume.follow().await;
        })
    }
}
