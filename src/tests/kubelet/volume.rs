//! One try at each step that Kubernetes takes for a pod's CSI volume.

use std::{
    collections::BTreeMap, fs, io::ErrorKind, os::unix::fs::symlink, path::PathBuf, sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use flexor_api::MOUNT_CSI_DRIVER;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tonic::Code;

use super::sockets::{Channel, connect, message};
use crate::{
    csi::messages::{
        node_client::NodeClient,
        volume_capability::{AccessMode, AccessType, MountVolume, access_mode::Mode},
        *,
    },
    tests::{cluster::merged, pod::Pod},
};

pub struct Volume {
    pod: Pod,
    node: Value,
    driver: String,
    /// The PersistentVolume's name, which is also its claim's.
    claim: Option<String>,
    /// Its nodePublishSecretRef.
    secret: Value,
    request: NodePublishVolumeRequest,
    attaching: Arc<Mutex<()>>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn decode<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
    serde_json::from_value::<Option<T>>(value.clone())
        .unwrap()
        .unwrap_or_default()
}

impl Volume {
    /// Returns `None` for an entry of the pod's `volumes` that no CSI driver serves.
    pub fn of(pod: &Pod, entry: &Value, attaching: &Arc<Mutex<()>>) -> Option<Self> {
        let (id, used) = (&pod.id, &entry["persistentVolumeClaim"]);
        let claim = used["claimName"].as_str().map(str::to_owned);
        let spec = match &claim {
            Some(name) => pod.api.get(&format!("persistentvolumes/{name}"))["spec"].take(),
            None => entry.clone(),
        };
        let (csi, name) = (&spec["csi"], text(&entry["name"]));
        let driver = csi["driver"].as_str()?.to_owned();
        let target = pod.target(claim.as_ref().unwrap_or(&name));
        symlink(&target, pod.container().join(&name)).unwrap();

        let pod_info = json!({
            "csi.storage.k8s.io/pod.namespace": id.namespace,
            "csi.storage.k8s.io/pod.name": id.name,
            "csi.storage.k8s.io/pod.uid": id.uid,
            "csi.storage.k8s.io/ephemeral": claim.is_none().to_string(),
        });
        let mount = MountVolume {
            fs_type: text(&csi["fsType"]),
            mount_flags: decode(&spec["mountOptions"]),
            ..Default::default()
        };
        let mut request = NodePublishVolumeRequest {
            volume_id: format!("csi-{}-{name}", id.uid),
            target_path: target.display().to_string(),
            readonly: csi["readOnly"] == true || used["readOnly"] == true,
            volume_context: decode(&merged(csi["volumeAttributes"].clone(), pod_info)),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(mount)),
                access_mode: Some(AccessMode {
                    mode: Mode::SingleNodeWriter.into(),
                }),
            }),
            ..Default::default()
        };
        if let Some(claim) = &claim {
            let staging = format!("kubelet/plugins/kubernetes.io/csi/{driver}/{claim}/globalmount");
            if driver != MOUNT_CSI_DRIVER {
                request.staging_target_path = pod.root.join(staging).display().to_string();
            }
            request.volume_id = text(&csi["volumeHandle"]);
        }
        Some(Self {
            pod: pod.clone(),
            node: pod.get()["spec"]["nodeName"].take(),
            driver,
            claim,
            secret: csi["nodePublishSecretRef"].clone(),
            request,
            attaching: attaching.clone(),
        })
    }

    async fn connect(&self) -> Result<NodeClient<Channel>, String> {
        connect(&self.pod.root, &self.driver).await
    }

    /// The kubelet's own record. It exists as long as the volume may be mounted.
    fn record(&self) -> PathBuf {
        PathBuf::from(&self.request.target_path).with_file_name("vol_data.json")
    }

    /// Fails if the agent has left something at the target. That holds a real pod for ever.
    fn remove_target(&self) -> Result<(), String> {
        match fs::remove_dir(&self.request.target_path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.to_string()),
            _ => Ok(()),
        }
    }

    fn attached_claim(&self) -> Option<&String> {
        self.claim
            .as_ref()
            .filter(|_| self.driver != MOUNT_CSI_DRIVER)
    }

    fn attachment(&self, claim: &str) -> String {
        format!("volumeattachments/{claim}-{}", text(&self.node))
    }

    /// Attaches and stages the PersistentVolume. Returns the attachment's metadata.
    async fn stage(&self, claim: &str) -> Result<BTreeMap<String, String>, String> {
        let _lock = self.attaching.lock().await;
        let (api, path) = (&self.pod.api, self.attachment(claim));
        let found = api.get(&path);
        if found.is_null() {
            let spec = json!({"attacher": self.driver, "nodeName": self.node, "source": {"persistentVolumeName": claim}});
            api.apply(&path, json!({"spec": spec, "status": {"attached": false}}));
        }
        let status = &found["status"];
        if status["attached"] != true || !found["metadata"]["deletionTimestamp"].is_null() {
            return Err(format!(
                "not attached: {}",
                text(&status["attachError"]["message"])
            ));
        }
        let volume = api.get(&format!("persistentvolumes/{claim}"));
        let request = NodeStageVolumeRequest {
            volume_id: self.request.volume_id.clone(),
            staging_target_path: self.request.staging_target_path.clone(),
            volume_capability: self.request.volume_capability.clone(),
            volume_context: decode(&volume["spec"]["csi"]["volumeAttributes"]),
            secrets: self.secrets(&volume["spec"]["csi"]["nodeStageSecretRef"])?,
        };
        self.connect()
            .await?
            .node_stage_volume(request)
            .await
            .map_err(message)?;
        Ok(decode(&status["attachmentMetadata"]))
    }

    fn secrets(&self, reference: &Value) -> Result<BTreeMap<String, Vec<u8>>, String> {
        let Some(name) = reference["name"].as_str() else {
            return Ok(BTreeMap::new());
        };
        let namespace = reference["namespace"]
            .as_str()
            .unwrap_or(&self.pod.id.namespace);
        let secret = self.pod.api.get(&format!("secrets/{namespace}/{name}"));
        secret.as_object().ok_or("failed to find the secret")?;
        let data: BTreeMap<String, String> = decode(&secret["data"]);
        let plain = |(key, value)| (key, BASE64_STANDARD.decode(value).unwrap());
        Ok(data.into_iter().map(plain).collect())
    }

    pub async fn mount(&self) -> Result<(), String> {
        let mut request = self.request.clone();
        if let Some(claim) = self.attached_claim() {
            request.publish_context = self.stage(claim).await?;
        }
        request.secrets = self.secrets(&self.secret)?;
        let mut client = self.connect().await?;
        let mode = if self.claim.is_some() {
            "Persistent"
        } else {
            "Ephemeral"
        };
        let record = json!({"driverName": self.driver, "volumeHandle": request.volume_id, "volumeLifecycleMode": mode});
        fs::create_dir_all(self.record().parent().unwrap()).unwrap();
        fs::write(self.record(), record.to_string()).unwrap();
        let Err(status) = client.node_publish_volume(request).await else {
            return Ok(());
        };
        // After any other code the kubelet never unpublishes, so the agent must have cleaned up by itself.
        let may_be_mounted = [
            Code::Aborted,
            Code::Cancelled,
            Code::DeadlineExceeded,
            Code::ResourceExhausted,
            Code::Unavailable,
        ];
        if !may_be_mounted.contains(&status.code()) {
            fs::remove_file(self.record()).unwrap();
            self.remove_target()?;
        }
        Err(message(status))
    }

    pub async fn unmount(&self) -> Result<(), String> {
        if self.record().exists() {
            let request = NodeUnpublishVolumeRequest {
                volume_id: self.request.volume_id.clone(),
                target_path: self.request.target_path.clone(),
            };
            self.connect()
                .await?
                .node_unpublish_volume(request)
                .await
                .map_err(message)?;
            self.remove_target()?;
            fs::remove_file(self.record()).unwrap();
        }
        Ok(())
    }

    /// Unstages a PersistentVolume and asks for its detach, unless another pod on the node has it.
    pub async fn release(&self) -> Result<(), String> {
        let (Some(claim), api) = (self.attached_claim(), &self.pod.api) else {
            return Ok(());
        };
        let _lock = self.attaching.lock().await;
        let has_it = |pod: &Value| {
            let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
            pod["spec"]["nodeName"] == self.node
                && volumes.any(|own| own["persistentVolumeClaim"]["claimName"] == *claim)
        };
        if !api.list("pods").iter().any(has_it) {
            let request = NodeUnstageVolumeRequest {
                volume_id: self.request.volume_id.clone(),
                staging_target_path: self.request.staging_target_path.clone(),
            };
            self.connect()
                .await?
                .node_unstage_volume(request)
                .await
                .map_err(message)?;
            api.delete_if_there(&self.attachment(claim));
        }
        Ok(())
    }
}
