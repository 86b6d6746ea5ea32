//! Implements the CSI Node service for all of Flexor's CSI drivers.

use std::{collections::BTreeMap, sync::Arc};

use flexor_api::AttachmentMetadata;
use tonic::{Request, Status};

use super::{
    RpcResult,
    pending::Pending,
    proto::csi::{
        node_service_capability as capability,
        node_service_capability::rpc::Type as Capability,
        volume_capability::{AccessType, access_mode::Mode},
        *,
    },
    status::to_status,
};
use crate::{
    cluster::pod::PodId,
    host::mount::Usage,
    protocol::options::{self, MountContext, Secrets},
    volumes::{
        VolumeError, Volumes,
        request::{Plugin, Publish},
    },
};

pub struct Node {
    pub plugin: Plugin,
    pub volumes: Arc<Volumes>,
    pub name: String,
}

fn required(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() {
        Err(Status::invalid_argument(format!("{field} is required")))
    } else {
        Ok(())
    }
}

fn access(capability: Option<VolumeCapability>) -> Result<(AccessType, Mode), Status> {
    let parts = capability
        .and_then(|capability| Some((capability.access_type?, capability.access_mode?.mode())))
        .filter(|(_, mode)| *mode != Mode::Unknown);
    parts.ok_or_else(|| {
        Status::invalid_argument("volume_capability is required, with an access type and mode")
    })
}

impl Node {
    fn only_for_flex(&self) -> Result<(), Status> {
        if self.plugin != Plugin::Live {
            Ok(())
        } else {
            Err(Status::unimplemented(
                "live volumes are only published and unpublished",
            ))
        }
    }

    fn check_stages(&self) -> Result<(), Status> {
        match self.plugin {
            Plugin::Flex => Ok(()),
            Plugin::Mount | Plugin::Live => {
                Err(Status::unimplemented("this driver stages no volume"))
            }
        }
    }

    fn check_staging_path(&self, path: &str) -> Result<(), Status> {
        required("staging_target_path", path)?;
        self.volumes
            .layout()
            .check_staging_path(path)
            .map_err(|error| to_status(VolumeError::from(error)))
    }
}

#[tonic::async_trait]
impl node_server::Node for Node {
    /// Only validates the request. The device is mounted at the first publish, because only a
    /// publish request says whether the pod writes and what the PersistentVolume is called.
    async fn node_stage_volume(
        &self,
        request: Request<NodeStageVolumeRequest>,
    ) -> RpcResult<NodeStageVolumeResponse> {
        let request = request.into_inner();
        self.check_stages()?;
        required("volume_id", &request.volume_id)?;
        self.check_staging_path(&request.staging_target_path)?;
        let (access, _) = access(request.volume_capability)?;
        options::parse_attributes(request.volume_context)
            .map_err(|error| to_status(VolumeError::from(error)))?;
        self.volumes
            .stage(
                &request.volume_id,
                matches!(access, AccessType::Block(_)),
                !request.secrets.is_empty(),
            )
            .map_err(to_status)?;
        Ok(NodeStageVolumeResponse {}.into())
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> RpcResult<NodeUnstageVolumeResponse> {
        let request = request.into_inner();
        self.check_stages()?;
        required("volume_id", &request.volume_id)?;
        self.check_staging_path(&request.staging_target_path)?;
        self.volumes
            .unstage(request.volume_id)
            .await
            .map_err(to_status)?;
        Ok(NodeUnstageVolumeResponse {}.into())
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> RpcResult<NodePublishVolumeResponse> {
        let request = request.into_inner();
        let is_staged = !request.staging_target_path.is_empty();
        let mut request = decode_publish(request, self.plugin)?;
        request.drop_secrets_if_too_large();
        let _pending = Pending::admit(&request)?;
        if self.plugin == Plugin::Flex && !request.is_inline && !is_staged {
            return Err(Status::failed_precondition(
                "staging_target_path is required for a persistent volume",
            ));
        }
        self.volumes
            .publish(self.plugin, request)
            .await
            .map_err(to_status)?;
        Ok(NodePublishVolumeResponse {}.into())
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> RpcResult<NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        required("volume_id", &request.volume_id)?;
        required("target_path", &request.target_path)?;
        self.volumes
            .unpublish(self.plugin, request.volume_id, &request.target_path)
            .await
            .map_err(to_status)?;
        Ok(NodeUnpublishVolumeResponse {}.into())
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> RpcResult<NodeGetVolumeStatsResponse> {
        let request = request.into_inner();
        self.only_for_flex()?;
        required("volume_id", &request.volume_id)?;
        required("volume_path", &request.volume_path)?;
        let measured = self
            .volumes
            .usage(&request.volume_id, &request.volume_path)
            .await
            .map_err(to_status)?;
        let usage = measured.into_iter().flat_map(|(bytes, inodes)| {
            [
                encode_usage(bytes, volume_usage::Unit::Bytes),
                encode_usage(inodes, volume_usage::Unit::Inodes),
            ]
        });
        Ok(NodeGetVolumeStatsResponse {
            usage: usage.collect(),
        }
        .into())
    }

    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> RpcResult<NodeExpandVolumeResponse> {
        let request = request.into_inner();
        self.only_for_flex()?;
        required("volume_id", &request.volume_id)?;
        required("volume_path", &request.volume_path)?;
        let capacity_bytes = request
            .capacity_range
            .map_or(0, |range| range.required_bytes);
        if capacity_bytes < 0 {
            return Err(Status::invalid_argument(
                "required_bytes must not be negative",
            ));
        }
        self.volumes
            .expand(request.volume_id, request.volume_path, capacity_bytes)
            .await
            .map_err(to_status)?;
        Ok(NodeExpandVolumeResponse { capacity_bytes }.into())
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> RpcResult<NodeGetCapabilitiesResponse> {
        let offered: &[Capability] = match self.plugin {
            Plugin::Flex => &[
                Capability::StageUnstageVolume,
                Capability::GetVolumeStats,
                Capability::ExpandVolume,
                Capability::VolumeMountGroup,
            ],
            Plugin::Mount => &[
                Capability::GetVolumeStats,
                Capability::ExpandVolume,
                Capability::VolumeMountGroup,
            ],
            Plugin::Live => &[Capability::VolumeMountGroup],
        };
        let encode = |kind: &Capability| NodeServiceCapability {
            r#type: Some(capability::Type::Rpc(capability::Rpc {
                r#type: (*kind).into(),
            })),
        };
        Ok(NodeGetCapabilitiesResponse {
            capabilities: offered.iter().map(encode).collect(),
        }
        .into())
    }

    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> RpcResult<NodeGetInfoResponse> {
        Ok(NodeGetInfoResponse {
            node_id: self.name.clone(),
        }
        .into())
    }
}

fn decode_publish(request: NodePublishVolumeRequest, plugin: Plugin) -> Result<Publish, Status> {
    required("volume_id", &request.volume_id)?;
    required("target_path", &request.target_path)?;
    let (access, mode) = access(request.volume_capability)?;
    let (is_block, mount) = match access {
        AccessType::Block(_) => (true, Default::default()),
        AccessType::Mount(mount) => (false, mount),
    };
    let group = Some(&mount.volume_mount_group)
        .filter(|group| !group.is_empty())
        .map(|group| group.parse());
    let mut attributes: BTreeMap<String, String> = request.volume_context;
    // Remove only the keys that the kubelet overwrites. Any other key with this prefix came from
    // the volume's author, and is rejected later.
    let mut from_kubelet = |key: &str| {
        attributes
            .remove(&format!("csi.storage.k8s.io/{key}"))
            .unwrap_or_default()
    };
    let context = MountContext {
        pod: PodId {
            namespace: from_kubelet("pod.namespace"),
            name: from_kubelet("pod.name"),
            uid: from_kubelet("pod.uid"),
        },
        service_account: from_kubelet("serviceAccount.name"),
        fs_group: group.transpose().map_err(|_| {
            Status::invalid_argument("volume_mount_group must be a numeric group ID")
        })?,
        secrets: Secrets(request.secrets),
    };
    // If the kind is unclear, treat the volume as inline, because policy restricts inline volumes.
    let is_unattached = plugin == Plugin::Mount;
    let is_inline = from_kubelet("ephemeral")
        .parse()
        .unwrap_or(!is_unattached && request.staging_target_path.is_empty());
    Ok(Publish {
        tested_revision: None,
        for_copier: None,
        volume_id: request.volume_id,
        target: request.target_path,
        is_inline,
        is_unattached,
        last_node: None,
        attributes,
        is_block,
        fs_type: mount.fs_type,
        mount_options: mount.mount_flags,
        read_only: request.readonly,
        access_mode_is_read_only: matches!(
            mode,
            Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly
        ),
        attachment: AttachmentMetadata::from_map(&request.publish_context),
        context,
        is_too_large: false,
    })
}

fn encode_usage(usage: Usage, unit: volume_usage::Unit) -> VolumeUsage {
    let [available, total, used] = [usage.available, usage.total, usage.used]
        .map(|count| count.try_into().unwrap_or(i64::MAX));
    VolumeUsage {
        available,
        total,
        used,
        unit: unit.into(),
    }
}
