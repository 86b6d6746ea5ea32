//! This file defines the parts of a Pod that volumes depend on. The full type would use many times
//! more memory. It would also drop unknown projection sources and fields, which Flexor must reject
//! by name.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self, ObjectReference};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::IgnoredAny};

/// The identity of a pod, as the kubelet gives it.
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
    /// If set, the reason why the agent kept only this pod's identity. None of the pod's volumes
    /// can then be live.
    #[serde(skip)]
    pub refusal: Option<String>,
    /// The approximate memory that this pod uses, in bytes.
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
    pub secret: Option<RawJson>,
    pub config_map: Option<RawJson>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<RawJson>,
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
    pub node_publish_secret_ref: Option<v1::LocalObjectReference>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProjectedVolume {
    pub default_mode: Option<i32>,
    pub default_user: Option<u32>,
    /// When there are no sources, this field is null rather than absent.
    pub sources: Option<Vec<Projection>>,
    #[serde(flatten)]
    pub other: UnknownField,
}

/// One source of a projected volume. Its one key is the kind of source, such as `secret`.
// A map would take over 400 bytes for each source, and a pod may list many thousands.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "BTreeMap<String, RawJson>")]
pub struct Projection {
    pub sources_by_kind: Box<[(String, RawJson)]>,
}

impl From<BTreeMap<String, RawJson>> for Projection {
    fn from(fields: BTreeMap<String, RawJson>) -> Self {
        Self {
            sources_by_kind: fields.into_iter().collect(),
        }
    }
}

/// JSON that is parsed only when a live volume needs it, by the code for its kind of source.
#[derive(Clone, Debug, Deserialize)]
pub struct RawJson(Box<serde_json::value::RawValue>);

impl RawJson {
    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_str(self.0.get())
    }
}

impl PartialEq for RawJson {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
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
    /// The resources that the running container really has. They differ from the spec during a
    /// resize.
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
        self.spec
            .containers
            .iter()
            .chain(&self.spec.init_containers)
            .chain(&self.spec.ephemeral_containers)
    }

    pub fn csi_attributes(&self, volume: &str) -> BTreeMap<String, String> {
        let found = self
            .spec
            .volumes
            .iter()
            .find(|own| own.name == volume)
            .and_then(|own| own.csi.as_ref());
        found
            .map(|csi| csi.volume_attributes.clone())
            .unwrap_or_default()
    }

    pub fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let PodStatus {
            container_statuses,
            init_container_statuses,
            ephemeral_container_statuses,
            ..
        } = &self.status;
        let mut all = container_statuses
            .iter()
            .chain(init_container_statuses)
            .chain(ephemeral_container_statuses);
        all.find(|status| status.name == container)
    }
}
