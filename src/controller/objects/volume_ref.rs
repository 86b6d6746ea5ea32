//! This file converts a PersistentVolume into the `PersistentVolumeRef` that an agent receives.

use flexor_api::{PersistentVolumeRef, SecretName};
use kube::ResourceExt;

use super::volume::Volume;
use crate::protocol::options::{self, Attributes, OptionsError};

pub fn reference(volume: &Volume) -> Result<PersistentVolumeRef, OptionsError> {
    let csi = volume.spec.csi.clone().unwrap_or_default();
    let has_secrets = SecretName::of_mount(&csi).is_some();
    let Attributes {
        driver, options, ..
    } = options::parse_attributes(csi.volume_attributes.unwrap_or_default())?;
    Ok(PersistentVolumeRef {
        name: volume.name_any(),
        namespace: volume
            .spec
            .claim_ref
            .as_ref()
            .and_then(|claim| claim.namespace.clone()),
        claim: (volume.spec.claim_ref.as_ref())
            .and_then(|claim| claim.name.clone())
            .unwrap_or_default(),
        bytes: volume.bytes(),
        mount_options: volume.spec.mount_options.join(","),
        handle: csi.volume_handle,
        driver: driver.into(),
        options,
        fs_type: csi.fs_type.unwrap_or_default(),
        read_only: is_declared_read_only(volume),
        has_secrets,
    })
}

/// Whether the PersistentVolume itself allows no writes, whatever its claim asks for.
pub fn is_declared_read_only(volume: &Volume) -> bool {
    let mut mount_options = volume
        .spec
        .mount_options
        .iter()
        .flat_map(|options| options.split(','));
    volume
        .spec
        .csi
        .as_ref()
        .is_some_and(|csi| csi.read_only == Some(true))
        || *volume.spec.access_modes == ["ReadOnlyMany"]
        || mount_options.any(|option| option.trim() == "ro")
}
