//! What the kubelet asks about a PersistentVolume once it is published: its usage, its growth and its unstaging.

use std::{path::PathBuf, sync::Arc};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Resource};

use super::{
    Shared, VolumeError, Volumes,
    record::{Device, FlexVolume, Kind, Phase, Publication},
};
use crate::{
    api::{Amount, Problem},
    cluster::call,
    host::{
        HostError, disk,
        mount::{self, Usage},
        off_thread, off_thread_within,
    },
    support::describe,
};

impl Volumes {
    pub async fn unstage(self: &Arc<Self>, volume_id: String) -> Shared<()> {
        let volumes = self.clone();
        let work = format!("unstage {volume_id}");
        let unstage = async move {
            let _turn = volumes.locks.take(&volume_id).await;
            volumes.release_devices_of(&volume_id).await
        };
        self.changes.run(work, unstage).await
    }

    /// The flex volume that is published at a path, or anywhere when the path is its staging path.
    fn published(&self, volume_id: &str, path: &str) -> Result<(Publication, FlexVolume), VolumeError> {
        let (layout, missing) = (&self.around.layout, || VolumeError::NotFound(volume_id.to_owned()));
        let target = layout.target(path).ok().map(|target| target.path);
        let is_staging =
            path.contains("/plugins/kubernetes.io/csi/") && layout.check_staging_path(path).is_ok();
        let is_meant =
            |found: &Publication| target.as_ref().map_or(is_staging, |target| *target == found.target);
        let found = self.records.find(|found: &Publication| {
            found.volume_id == volume_id && found.phase == Phase::Ready && is_meant(found)
        });
        let publication = found.into_iter().next().ok_or_else(missing)?;
        let Kind::Flex(volume) = publication.kind.clone() else { return Err(missing()) };
        Ok((publication, *volume))
    }

    /// The usage of bytes, then of inodes. `None` when the driver does not have `supportsMetrics`.
    pub async fn usage(&self, volume_id: &str, path: &str) -> Shared<Option<(Usage, Usage)>> {
        let (Publication { target, .. }, volume) = self.published(volume_id, path)?;
        if !volume.driver.pinned.is_some_and(|pinned| pinned.capabilities.supports_metrics) {
            return Ok(None);
        }
        // As a job, so that a dead mount holds one thread however often it is asked about.
        let work = target.to_string_lossy().into_owned();
        self.measurements
            .run(work, async move { Ok(Some(off_thread(move || measure(target, volume.is_block)).await?)) })
            .await
    }

    pub async fn expand(self: &Arc<Self>, volume_id: String, path: String, new_bytes: i64) -> Shared<()> {
        let volumes = self.clone();
        let work = format!("expand {volume_id} {new_bytes}");
        let expand = async move {
            let _turn = volumes.locks.take(&volume_id).await;
            let (publication, volume) = volumes.published(&volume_id, &path)?;
            let outcome = volumes.expand_on_node(&publication, &volume, new_bytes).await;
            if let Err(error) = &outcome {
                volumes.report_failed_growth(&publication, &volume, &describe(error)).await;
            }
            outcome
        };
        self.changes.run(work, expand).await
    }

    async fn expand_on_node(
        &self,
        publication: &Publication,
        volume: &FlexVolume,
        new_bytes: i64,
    ) -> Result<(), VolumeError> {
        let caller = self
            .caller(&volume.driver, &volume.spec, &publication.volume_id, Some(&publication.target))
            .await?;
        let device_folder = self.device_folder(publication, volume);
        let device = self
            .records
            .get::<Device>(&device_folder)
            .and_then(|device| device.progress.path)
            .unwrap_or_default();
        if volume.is_block {
            return Ok(caller.grow_block(&device, &device_folder).await?);
        }
        if !caller.driver.capabilities.requires_fs_resize {
            return Ok(());
        }
        let folder = self.pod_folder(publication, volume);
        let old_bytes = match self.claimed_size(&publication.name).await {
            Some(bytes) => bytes,
            None => {
                off_thread_within(caller.driver.timeout, &folder, mount::usage).await?.0.total.cast_signed()
            }
        };
        Ok(caller.expand_filesystem(&volume.spec, &device, &folder, new_bytes, old_bytes).await?)
    }

    /// The kubelet tells only the pod, and marks the claim only for some errors.
    async fn report_failed_growth(&self, publication: &Publication, volume: &FlexVolume, error: &str) {
        self.around.troubles.note(&publication.target, error);
        let message = format!(
            "The volume {:?} cannot be grown on {}, and is tried again: {error}",
            publication.name, self.around.node
        );
        let claim = self.claim_of(&publication.name).await.map(|claim| claim.object_ref(&()));
        for about in claim.into_iter().chain(self.around.drivers.reference(&volume.driver.name)) {
            self.around.events.warning(about, Problem::new("VolumeResizeFailed", &message));
        }
    }

    async fn claim_of(&self, volume: &str) -> Option<PersistentVolumeClaim> {
        let reader = &self.around.reader;
        let claim =
            call(Api::<PersistentVolume>::all(reader.clone()).get(volume)).await.ok()?.spec?.claim_ref?;
        call(Api::namespaced(reader.clone(), &claim.namespace?).get(&claim.name?)).await.ok()
    }

    /// The size that the volume's claim has been given so far, which CSI does not pass on.
    async fn claimed_size(&self, volume: &str) -> Option<i64> {
        self.claim_of(volume).await?.status?.capacity?.get("storage")?.0.parse().ok().map(Amount::units)
    }
}

fn measure(target: PathBuf, is_block: bool) -> Result<(Usage, Usage), HostError> {
    match is_block {
        true => Ok((Usage { total: disk::size(&target)?, ..Usage::default() }, Usage::default())),
        false => mount::usage(&target),
    }
}
