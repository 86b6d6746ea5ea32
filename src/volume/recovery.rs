//! Removing what the kubelet will never ask about again.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::{
    Removal, VolumeError, Volumes,
    record::{Device, DiskUse, Publication, Reattachment},
    records::Record,
};
use crate::{
    host::{container, process},
    support::lock,
};

const PERIOD: Duration = Duration::from_secs(60);
/// While volumes from before this process are still undecided.
const EAGER_PERIOD: Duration = Duration::from_secs(5);

impl Volumes {
    pub(super) async fn clean_up_orphans(self: Arc<Self>) {
        let boot_id = process::boot_id();
        self.remove_outdated(|found: &Reattachment| found.boot_id != boot_id).await;
        self.remove_outdated(|found: &DiskUse| found.boot_id != boot_id).await;
        let mut pods = self.around.pods.clone();
        while !matches!(pods.health(), Some(Ok(()))) {
            pods.changed().await;
        }
        // Each removal is a task of its own, since any of them may hang.
        let running = Arc::new(Mutex::new(BTreeSet::<PathBuf>::new()));
        let mut period = EAGER_PERIOD;
        loop {
            let publications = self
                .records
                .find::<Publication>(|_| true)
                .into_iter()
                .filter(|found| self.is_abandoned(found));
            let devices =
                self.records.find::<Device>(|_| true).into_iter().filter(|found| self.is_unused(found));
            for key in publications.map(|found| found.target).chain(devices.map(|found| found.folder)) {
                if lock(&running).insert(key.clone()) {
                    let (volumes, running) = (self.clone(), running.clone());
                    tokio::spawn(async move {
                        if let Err(error) = volumes.remove_orphan(&key).await {
                            tracing::warn!(path = ?key, %error, "an abandoned volume cannot be removed yet");
                        }
                        lock(&running).remove(&key);
                    });
                }
            }
            self.forget_the_gone();
            self.around.troubles.remind();
            tokio::select! {
                () = tokio::time::sleep(period) => period = (period * 2).min(PERIOD),
                // A burst of removals needs only one more pass.
                () = self.devices_changed.notified() => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    async fn remove_outdated<R: Record + Sync>(&self, is_outdated: impl Fn(&R) -> bool) {
        for key in self.records.keys(&is_outdated) {
            // Their key is the volume's ID. A publication may have written the record again by now.
            let _turn = self.locks.take(&key.to_string_lossy()).await;
            if let Some(outdated) = self.records.get(&key).filter(&is_outdated)
                && let Err(error) = self.records.remove(&outdated).await
            {
                tracing::warn!(%error, "an outdated record stays");
            }
        }
    }

    /// While the agent runs and the kubelet has its folder, the kubelet unpublishes a volume itself.
    fn is_abandoned(&self, publication: &Publication) -> bool {
        let is_forgotten =
            || publication.target.parent().is_some_and(|folder| matches!(folder.try_exists(), Ok(false)));
        self.around.pods.is_surely_gone(&publication.pod.uid)
            && !self.records.is_newer::<Publication>(&publication.target)
            && (self.records.is_inherited(&publication.target) || is_forgotten())
    }

    /// A PersistentVolume's device is mounted again when a pod next needs it.
    fn is_unused(&self, device: &Device) -> bool {
        (device.is_inline || self.records.is_inherited(&device.folder))
            && self.failures.is_due(&device.folder, Instant::now())
            && !self.records.is_newer::<Device>(&device.folder)
            && self.users_of(&device.folder).is_empty()
    }

    /// Decides again under the volume's lock.
    async fn remove_orphan(&self, key: &Path) -> Result<(), VolumeError> {
        let Some(volume_id) = self.recorded_volume_id(key) else { return Ok(()) };
        let _turn = self.locks.take(&volume_id).await;
        // A pod that was deleted by force may still run.
        let is_idle =
            |found: &Publication| !tokio::task::block_in_place(|| container::pod_runs(&found.pod.uid));
        if let Some(publication) =
            self.records.get(key).filter(|found| self.is_abandoned(found) && is_idle(found))
        {
            tracing::info!(target = ?key, "removing a volume whose pod is gone");
            self.remove_and_report(publication).await?;
            for device in
                self.records.find::<Device>(|found| found.volume_id == volume_id && !found.is_inline)
            {
                if self.users_of(&device.folder).is_empty() {
                    self.release_persistent_device(device).await?;
                }
            }
        } else if let Some(device) = self.records.get(key).filter(|found| self.is_unused(found)) {
            match device.is_inline {
                true => self.release_inline_device(device, Removal::Normal).await?,
                false => self.release_persistent_device(device).await?,
            }
        }
        Ok(())
    }
}
