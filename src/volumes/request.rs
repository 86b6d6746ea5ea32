//! Defines the kubelet's publish request in Flexor's own types, and validates it.

use std::collections::BTreeMap;

use flexor_api::{Access, AttachmentMetadata, FLEX_CSI_DRIVER, LIVE_CSI_DRIVER, MOUNT_CSI_DRIVER};

use crate::{
    protocol::options::MountContext,
    state::{
        layout::Target,
        volume::{CommandInputs, Kind, Pinned},
    },
};

pub const MAX_ARGUMENT_BYTES: usize = 128 << 10;

/// One of the CSI drivers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plugin {
    Flex,
    /// Flex volumes with no attach step.
    Mount,
    Live,
}

impl Plugin {
    pub const ALL: [Self; 3] = [Self::Flex, Self::Mount, Self::Live];

    pub fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Flex(volume) if volume.unattached.is_some() => Self::Mount,
            Kind::Flex(_) => Self::Flex,
            Kind::Live(_) => Self::Live,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Flex => FLEX_CSI_DRIVER,
            Self::Mount => MOUNT_CSI_DRIVER,
            Self::Live => LIVE_CSI_DRIVER,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Publish {
    pub volume_id: String,
    pub target: String,
    pub is_inline: bool,
    /// The request is for [`Plugin::Mount`], so the agent fills in `attachment` and `last_node` itself.
    pub is_unattached: bool,
    pub last_node: Option<String>,
    /// The attributes that the volume's author wrote, without those that the kubelet adds.
    pub attributes: BTreeMap<String, String>,
    pub is_block: bool,
    pub fs_type: String,
    pub mount_options: Vec<String>,
    /// The pod allows no writes.
    pub read_only: bool,
    /// The PersistentVolume's first access mode is read-only. CSI does not pass on the other modes.
    pub access_mode_is_read_only: bool,
    pub attachment: AttachmentMetadata,
    pub context: MountContext,
    /// The request is too large to pass to a driver, and its secrets have been dropped.
    pub is_too_large: bool,
    /// Set for a FlexDriver's `rollout.testVolume`, which an administrator wrote, and which this revision mounts.
    pub tested_revision: Option<Pinned>,
    pub for_copier: Option<ForCopier>,
}

/// The copier's volume has no VolumeAttachment, and may have no PersistentVolume. The controller has checked it.
#[derive(Clone, Debug)]
pub struct ForCopier {
    /// Where the request's secrets are from.
    pub secret: Option<flexor_api::SecretName>,
    /// The ID of the move that the copy belongs to.
    pub moving: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("a live volume must be read-only: set readOnly: true beside its csi.driver")]
    NotReadOnly,
    #[error(
        "{LIVE_CSI_DRIVER} serves inline volumes only: declare the volume in the pod, not in a PersistentVolume"
    )]
    NotInline,
    #[error(
        "a live volume takes no nodePublishSecretRef: remove it, and name the Secret in the sourceVolume"
    )]
    SecretRef,
    #[error(
        "an inline volume cannot be a block device: remove fsType: block, or use a PersistentVolume with volumeMode: Block"
    )]
    InlineBlock,
    #[error("the request's pod, or its kind of volume, does not match its target path")]
    Mismatch,
    #[error(
        "the kubelet did not say which pod this is for: the CSIDriver needs podInfoOnMount: true, as in Flexor's manifests"
    )]
    NoPod,
    #[error(
        "the volume's options and its Secret exceed 128 KiB, which is the limit for every driver: name a \
         smaller Secret"
    )]
    TooLarge,
    #[error(
        "the volume is attached read-only to this node, for pods that only read it, and this pod writes: wait for \
         the readers on all nodes to end, or set readOnly: true beside its claimName"
    )]
    AttachedForReaders,
    #[error(
        "the volume is being attached to this node again, for a pod that writes: see kubectl get volumeattachments"
    )]
    NotAttached,
    #[error(
        "{MOUNT_CSI_DRIVER} serves PersistentVolumes only: an inline volume names {FLEX_CSI_DRIVER}"
    )]
    NotPersistent,
    #[error(
        "nothing would keep this volume to one node: create its PersistentVolume again with csi.driver: {FLEX_CSI_DRIVER}. \
         {MOUNT_CSI_DRIVER} needs a nodeAffinity for one kubernetes.io/hostname, or else a ReadWriteMany claim and a \
         driver that does not attach"
    )]
    NeedsAttachment,
}

impl Publish {
    pub fn check(&self, plugin: Plugin, target: &Target) -> Result<(), RequestError> {
        let pod = &self.context.pod;
        Err(match plugin {
            _ if self.is_inline && self.is_block => RequestError::InlineBlock,
            // Older kubelets name no pod for a block volume.
            _ if pod.uid.is_empty() && !self.is_block => RequestError::NoPod,
            _ if self.is_block != target.is_block
                || !(pod.uid.is_empty() || pod.uid == target.pod_uid) =>
            {
                RequestError::Mismatch
            }
            Plugin::Mount if self.is_inline => RequestError::NotPersistent,
            Plugin::Live if !self.is_inline => RequestError::NotInline,
            Plugin::Live if !self.read_only => RequestError::NotReadOnly,
            Plugin::Live if self.is_too_large || !self.context.secrets.0.is_empty() => {
                RequestError::SecretRef
            }
            _ => return Ok(()),
        })
    }

    /// Checks that the controller allows this pod to use the volume now. Only the controller knows
    /// about the other nodes.
    pub fn check_attachment(&self) -> Result<(), RequestError> {
        match self.attachment.access {
            Some(Access::Detaching | Access::Detached) => Err(RequestError::NotAttached),
            Some(Access::ReadersOnly) if !self.read_only => Err(RequestError::AttachedForReaders),
            _ => Ok(()),
        }
    }

    /// Many volumes may carry the same large Secret, so the Secret must be dropped before the
    /// request waits anywhere. The request itself continues, because its volume may be mounted
    /// already.
    pub fn drop_secrets_if_too_large(&mut self) {
        self.is_too_large =
            !self.context.secrets.0.is_empty() && self.argument_size() > MAX_ARGUMENT_BYTES;
        if self.is_too_large {
            self.context.secrets = Default::default();
        }
    }

    /// Returns the minimum size of the attributes and the secrets in a driver's JSON argument.
    fn argument_size(&self) -> usize {
        let attributes = self
            .attributes
            .iter()
            .map(|(key, value)| key.len() + value.len() + r#""":"","#.len());
        let secrets = self.context.secrets.0.iter();
        let secrets = secrets.map(|(key, value)| {
            key.len() + value.len() * 4 / 3 + r#""kubernetes.io/secret/":"","#.len()
        });
        attributes.chain(secrets).sum()
    }

    pub fn forbids_writes(&self) -> bool {
        self.read_only || self.is_volume_read_only()
    }

    /// Whether no pod on this node may write, whatever it asks for.
    pub fn is_volume_read_only(&self) -> bool {
        self.attachment.read_only
            || (self.access_mode_is_read_only && self.attachment.access.is_none())
            || self.options().any(|option| option == "ro")
    }

    /// Returns the mount options other than `ro` and `rw`. Flexor applies those two whether it or
    /// the driver mounts the volume.
    pub fn filesystem_options(&self) -> Vec<String> {
        self.options()
            .filter(|option| !matches!(*option, "ro" | "rw" | ""))
            .map(str::to_owned)
            .collect()
    }

    pub fn command_inputs(&self, target: &Target, refresh_seconds: Option<u32>) -> CommandInputs {
        CommandInputs {
            volume: match self.is_inline {
                true => CommandInputs::of_inline(&target.pod_uid, &target.name).volume,
                false => target.name.clone(),
            },
            claim: self.attachment.claim.clone(),
            mount_options: self.mount_options.join(","),
            bytes: self.attachment.bytes,
            refresh_seconds,
            secret_namespace: None,
        }
    }

    fn options(&self) -> impl Iterator<Item = &str> {
        self.mount_options
            .iter()
            .flat_map(|options| options.split(','))
            .map(str::trim)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_access_mode_applies_only_if_the_attachment_has_no_access_field() {
        let request = |context: &[(&str, &str)]| {
            let context = context
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect();
            Publish {
                access_mode_is_read_only: true,
                attachment: AttachmentMetadata::from_map(&context),
                ..Default::default()
            }
        };
        assert!(request(&[("device", ""), ("readOnly", "false")]).forbids_writes());
        assert!(
            !request(&[("device", ""), ("readOnly", "false"), ("access", "Write")])
                .forbids_writes()
        );
        assert!(matches!(
            request(&[("access", "Detaching")]).check_attachment(),
            Err(RequestError::NotAttached)
        ));
    }
}
