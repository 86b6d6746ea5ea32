//! A pod whose volumes are mounted in a mount namespace of the test's own. A test either publishes each volume
//! itself, or leaves that to the stand-in for the kubelet.

use std::{fs, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::mount::{MountFlags, MountPropagationFlags};
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    mock_api::MockApi,
    node::Node,
};
use crate::{
    cluster::pod::PodId,
    host::process::namespaces,
    protocol::options::{MountContext, Secrets},
    volumes::request::{Plugin, Publish},
};

/// Starts a cluster whose mounts only this thread, and the threads that it starts, can see.
pub fn private_cluster() -> Cluster {
    namespaces::isolate_mounts().unwrap();
    // As on a node, mounts propagate. The ties to the machine's own mounts stay cut.
    let shared = MountPropagationFlags::SHARED | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", shared).unwrap();
    // The settings of a loop device belong to the machine.
    rustix::mount::mount_remount("/sys", MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    Cluster::start()
}

impl MockApi {
    /// Creates a Secret, or merges these texts into it. `name` may begin with a namespace other than `shop`.
    pub fn secret(&self, name: &str, mut data: Value) {
        for value in data.as_object_mut().unwrap().values_mut() {
            *value = value
                .as_str()
                .map(|text| BASE64_STANDARD.encode(text))
                .into();
        }
        let namespace = if name.contains('/') { "" } else { "shop/" };
        self.apply(&format!("secrets/{namespace}{name}"), json!({"data": data}));
    }
}

#[derive(Clone)]
pub struct Pod {
    pub api: MockApi,
    pub id: PodId,
    /// The folder of the pod's node.
    pub root: PathBuf,
}

impl Pod {
    /// Creates the pod `shop/user` on the first node.
    pub fn create(cluster: &Cluster, volumes: Value) -> Self {
        Self::create_named(cluster, "user", volumes)
    }

    pub fn create_named(cluster: &Cluster, name: &str, volumes: Value) -> Self {
        let body = json!({"spec": {"volumes": volumes}});
        Self::create_on(cluster, 0, &format!("shop/{name}"), body)
    }

    /// `name` is `namespace/name`.
    pub fn create_on(cluster: &Cluster, node: usize, name: &str, body: Value) -> Self {
        let node = &cluster.nodes[node];
        let body = merged(json!({"spec": {"nodeName": node.name}}), body);
        let created = cluster.api.apply(&format!("pods/{name}"), body);
        let field = |key: &str| created["metadata"][key].as_str().unwrap().to_owned();
        Self {
            api: cluster.api.clone(),
            id: PodId {
                namespace: field("namespace"),
                name: field("name"),
                uid: field("uid"),
            },
            root: node.root.clone(),
        }
    }

    pub fn path(&self) -> String {
        format!("pods/{}/{}", self.id.namespace, self.id.name)
    }

    /// Null once the pod has gone.
    pub fn get(&self) -> Value {
        self.api.get(&self.path())
    }

    /// Creates a pod with the inline volume `data` of `example/share`, and publishes that with the Secret `login`.
    pub fn with_login(cluster: &Cluster, password: &str, attributes: Value) -> Self {
        let csi = json!({"driver": "flex.flexor.dev", "nodePublishSecretRef": {"name": "login"}});
        let pod = Self::create(cluster, json!([{"name": "data", "csi": csi}]));
        pod.set_password(password);
        let attributes = merged(json!({"flexor.dev/driver": "example/share"}), attributes);
        let secrets = Secrets([("password".to_owned(), password.into())].into());
        pod.publish(&cluster.nodes[0], Plugin::Flex, "data", attributes, secrets)
            .unwrap();
        pod
    }

    pub fn set_password(&self, password: &str) {
        self.api.secret("login", json!({"password": password}));
    }

    pub fn target(&self, volume: &str) -> PathBuf {
        self.root.join(format!(
            "kubelet/pods/{}/volumes/kubernetes.io~csi/{volume}/mount",
            self.id.uid
        ))
    }

    fn volume_id(&self, volume: &str) -> String {
        format!("{}-{volume}", self.id.name)
    }

    pub fn publish(
        &self,
        node: &Node,
        plugin: Plugin,
        volume: &str,
        attributes: Value,
        secrets: Secrets,
    ) -> Result<(), String> {
        let request = Publish {
            volume_id: self.volume_id(volume),
            target: self.target(volume).display().to_string(),
            is_inline: true,
            read_only: plugin == Plugin::Live,
            attributes: serde_json::from_value(attributes).unwrap(),
            context: MountContext {
                pod: self.id.clone(),
                secrets,
                ..Default::default()
            },
            ..Default::default()
        };
        fs::create_dir_all(self.target(volume).parent().unwrap()).unwrap();
        node.process
            .runtime()
            .block_on(node.volumes.publish(plugin, request))
            .map_err(|error| error.to_string())
    }

    pub fn unpublish(&self, node: &Node, plugin: Plugin, volume: &str) -> Result<(), String> {
        let target = self.target(volume).display().to_string();
        node.process
            .runtime()
            .block_on(
                node.volumes
                    .unpublish(plugin, self.volume_id(volume), &target),
            )
            .map_err(|error| error.to_string())
    }

    /// A file of a volume, as `volume/path`. Empty if there is none.
    pub fn read(&self, path: &str) -> String {
        let (volume, file) = path.split_once('/').unwrap();
        fs::read_to_string(self.target(volume).join(file)).unwrap_or_default()
    }

    /// How many events with a reason that begins so the pod has had, repeats included.
    pub fn count_events(&self, reason: &str) -> u64 {
        self.events(reason)
            .iter()
            .map(|event| event["count"].as_u64().unwrap())
            .sum()
    }

    /// Waits for an event that has this part, and returns it as `reason: message`.
    #[track_caller]
    pub fn event(&self, part: &str) -> String {
        self.api.event(&self.id.uid, part)
    }

    pub fn events(&self, reason: &str) -> Vec<Value> {
        let mut events = self.api.list("events");
        events.retain(|event| {
            event["involvedObject"]["uid"] == self.id.uid
                && event["reason"].as_str().unwrap().starts_with(reason)
        });
        events
    }
}
