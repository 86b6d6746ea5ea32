//! The parts of a Pod that volumes depend on. The full type would hold many times the memory, and would drop
//! the sources and fields of a projection that it does not know, which must be refused by name.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self, ObjectReference};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::api::Selector;

/// A pod, as the kubelet names it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl PodId {
    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..Default::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
    /// Why the agent has only this pod's name, so that none of its volumes can be live.
    #[serde(skip)]
    pub refusal: Option<String>,
    /// About how much memory it takes.
    #[serde(skip)]
    pub size: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub service_account_name: String,
    pub security_context: SecurityContext,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub ephemeral_containers: Vec<Container>,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<u32>,
    pub fs_group: Option<u32>,
    pub fs_group_change_policy: Option<String>,
    pub se_linux_options: Option<Box<v1::SELinuxOptions>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: Resources,
    pub security_context: SecurityContext,
    pub volume_mounts: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: BTreeMap<String, String>,
    pub requests: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub sub_path_expr: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub csi: Option<Box<CsiVolume>>,
    pub projected: Option<Box<ProjectedVolume>>,
    pub secret: Option<Box<KeyedVolume>>,
    pub config_map: Option<Box<KeyedVolume>>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Box<DownwardVolume>>,
    pub persistent_volume_claim: Option<Box<v1::PersistentVolumeClaimVolumeSource>>,
    #[serde(flatten)]
    pub other: UnknownField,
}

/// The name of the first field that the other fields of a type do not cover.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "BTreeMap<String, IgnoredAny>")]
pub struct UnknownField(pub Option<String>);

impl From<BTreeMap<String, IgnoredAny>> for UnknownField {
    fn from(fields: BTreeMap<String, IgnoredAny>) -> Self {
        Self(fields.into_keys().next())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiVolume {
    pub driver: String,
    pub volume_attributes: BTreeMap<String, String>,
}

/// A `secret` or a `configMap`, as a volume or as a source of one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeyedVolume {
    #[serde(alias = "secretName")]
    pub name: String,
    pub items: Vec<KeyItem>,
    pub optional: bool,
    pub default_mode: Option<i32>,
    pub default_user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeyItem {
    pub key: String,
    pub path: String,
    pub mode: Option<i32>,
    pub user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

/// A `downwardAPI`, as a volume or as a source of one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DownwardVolume {
    pub items: Vec<DownwardItem>,
    pub default_mode: Option<i32>,
    pub default_user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DownwardItem {
    pub path: String,
    pub field_ref: Option<v1::ObjectFieldSelector>,
    pub resource_field_ref: Option<v1::ResourceFieldSelector>,
    pub mode: Option<i32>,
    pub user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProjectedVolume {
    pub default_mode: Option<i32>,
    pub default_user: Option<u32>,
    /// Null, not absent, when there are none.
    pub sources: Option<Vec<Projection>>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projection {
    pub secret: Option<Box<KeyedVolume>>,
    pub config_map: Option<Box<KeyedVolume>>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Box<DownwardVolume>>,
    pub service_account_token: Option<Box<TokenProjection>>,
    pub cluster_trust_bundle: Option<Box<TrustBundleProjection>>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenProjection {
    pub audience: Option<String>,
    pub expiration_seconds: Option<i64>,
    pub path: String,
    pub user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrustBundleProjection {
    pub name: Option<String>,
    pub signer_name: Option<String>,
    pub label_selector: Option<Selector>,
    pub optional: bool,
    pub path: String,
    pub user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    pub name: String,
    #[serde(rename = "containerID")]
    pub container_id: String,
    /// What the running container really has, which differs from the spec during a resize.
    pub resources: Resources,
}

impl Pod {
    pub fn id(&self) -> PodId {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        PodId {
            namespace: text(&self.metadata.namespace),
            name: text(&self.metadata.name),
            uid: text(&self.metadata.uid),
        }
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.containers.iter().chain(&self.spec.init_containers).chain(&self.spec.ephemeral_containers)
    }

    pub fn csi_attributes(&self, volume: &str) -> BTreeMap<String, String> {
        let found = self.spec.volumes.iter().find(|own| own.name == volume).and_then(|own| own.csi.as_ref());
        found.map(|csi| csi.volume_attributes.clone()).unwrap_or_default()
    }

    pub fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let PodStatus { container_statuses, init_container_statuses, ephemeral_container_statuses, .. } =
            &self.status;
        let mut all =
            container_statuses.iter().chain(init_container_statuses).chain(ephemeral_container_statuses);
        all.find(|status| status.name == container)
    }
}
