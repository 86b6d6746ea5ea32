//! Does for a volume of `mount.flexor.dev` what the controller does for a VolumeAttachment. It needs no controller.

use flexor_api::{
    Access, Amount, AttachmentMetadata, FlexUseSpec, LAST_NODE_ANNOTATION, MOUNT_CSI_DRIVER,
    SecretName, Unattached,
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeSpec};
use kube::ResourceExt;

use super::{
    origin::{self, OriginError},
    resize::{check_same_mode, mounted_publications},
    uses,
};
use crate::{
    state::volume::Announcement,
    volumes::{
        VolumeError,
        context::Context,
        request::{Publish, RequestError},
    },
};

/// A PersistentVolume, as the API server has it now.
pub struct Described {
    volume: PersistentVolume,
    spec: PersistentVolumeSpec,
    claimed_modes: Vec<String>,
}

async fn read_unreleased(
    cx: &Context,
    name: &str,
    volume_id: &str,
) -> Result<PersistentVolume, OriginError> {
    let volume = origin::persistent_volume(cx, name, volume_id).await?;
    let phase = volume.status.as_ref().and_then(|own| own.phase.as_deref());
    match phase == Some("Released") {
        true => Err(OriginError::Released),
        false => Ok(volume),
    }
}

impl Described {
    pub async fn read(cx: &Context, name: &str, volume_id: &str) -> Result<Self, OriginError> {
        let mut volume = read_unreleased(cx, name, volume_id).await?;
        let spec = (volume.spec.take())
            .filter(|spec| spec.csi.iter().all(|csi| csi.driver == MOUNT_CSI_DRIVER))
            .ok_or(OriginError::VolumeReplaced)?;
        let mut claimed_modes = spec.access_modes.clone().unwrap_or_default();
        if claimed_modes.len() > 1 {
            let claim = origin::claim_of(cx, &spec).await?.spec;
            claimed_modes = claim.and_then(|own| own.access_modes).unwrap_or_default();
        }
        Ok(Self {
            volume,
            spec,
            claimed_modes,
        })
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        let value = self.volume.annotations().get(key);
        value.map(String::as_str).filter(|own| !own.is_empty())
    }

    pub fn secret_name(&self) -> Option<SecretName> {
        SecretName::of_mount(self.spec.csi.as_ref()?)
    }

    /// Gives the request what a VolumeAttachment would have passed on.
    pub fn complete(&self, request: &mut Publish) {
        let spec = &self.spec;
        let read_only = spec.csi.iter().any(|csi| csi.read_only == Some(true))
            || self.claimed_modes.iter().all(|own| own == "ReadOnlyMany");
        let size = spec.capacity.as_ref().and_then(|all| all.get("storage"));
        let claim = spec.claim_ref.as_ref().and_then(|own| own.name.clone());
        request.last_node = self.annotation(LAST_NODE_ANNOTATION).map(str::to_owned);
        request.attachment = AttachmentMetadata {
            device: String::new(),
            read_only,
            access: Some(if read_only {
                Access::Read
            } else {
                Access::Write
            }),
            claim: claim.unwrap_or_default(),
            bytes: size.and_then(|size| size.0.parse().ok()).map(Amount::units),
        };
    }

    /// Fails unless the volume is safe with no VolumeAttachment. The caller holds the volume's lock until the
    /// publication is recorded.
    pub async fn admit(
        &self,
        cx: &Context,
        request: &Publish,
        driver_attaches: bool,
    ) -> Result<Announcement, VolumeError> {
        let (name, handle) = (self.volume.name_any(), &request.volume_id);
        let kind = Unattached::of(&self.spec, &self.claimed_modes, driver_attaches);
        check_same_mode(cx, handle, request.is_block)?;
        if kind.ok_or(RequestError::NeedsAttachment)? == Unattached::NodeLocal {
            let is_new_here = request.last_node.as_ref() != Some(&cx.node);
            return Ok(match driver_attaches && is_new_here {
                true => Announcement::OnceMounted,
                false => Announcement::Never,
            });
        }
        let others = mounted_publications(cx, handle);
        if !(others.iter()).any(|(_, own)| own.unattached == Some(Announcement::BeforeMount)) {
            let record = FlexUseSpec {
                node: cx.node.clone(),
                volume: name.clone(),
                handle: handle.clone(),
            };
            (uses::create(cx, record).await).map_err(VolumeError::Unannounced)?;
            // If the claim went before the record came, the controller may have begun a `delete`.
            read_unreleased(cx, &name, handle).await?;
        }
        Ok(Announcement::BeforeMount)
    }
}
