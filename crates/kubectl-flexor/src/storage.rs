//! Reads the cluster's classes, volumes and attachments that are Flexor's.

use flexor_api::FLEX_CSI_DRIVER;
use k8s_openapi::api::{
    core::v1::PersistentVolume,
    storage::v1::{StorageClass, VolumeAttachment},
};

use crate::{cluster::Cluster, error::Error};

/// The objects that name `flex.flexor.dev`.
#[derive(Default)]
pub struct Storage {
    pub classes: Vec<StorageClass>,
    pub volumes: Vec<PersistentVolume>,
    /// The native `flexVolume` ones, of any driver.
    pub native_volumes: Vec<PersistentVolume>,
    pub attachments: Vec<VolumeAttachment>,
}

impl Storage {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let (classes, volumes, attachments) =
            tokio::try_join!(cluster.list(None), cluster.list(None), cluster.list(None))?;
        let mut storage = Self {
            classes,
            native_volumes: vec![],
            volumes,
            attachments,
        };
        let is_native = |own: &mut PersistentVolume| {
            own.spec
                .as_ref()
                .is_some_and(|spec| spec.flex_volume.is_some())
        };
        storage.native_volumes = storage.volumes.extract_if(.., is_native).collect();
        storage
            .classes
            .retain(|own| own.provisioner == FLEX_CSI_DRIVER);
        storage.volumes.retain(|own| {
            own.spec
                .iter()
                .flat_map(|spec| &spec.csi)
                .any(|csi| csi.driver == FLEX_CSI_DRIVER)
        });
        storage
            .attachments
            .retain(|own| own.spec.attacher == FLEX_CSI_DRIVER);
        Ok(storage)
    }
}
