//! A stand-in for the kubelet and for Kubernetes' attach-detach controller. It mounts a pod's CSI volumes through the
//! agent's sockets, tries again after an error, and unmounts them when the pod is deleted. It grows a claim when a
//! test asks for that. It runs no containers, and knows no native or block volumes: the cluster tests cover those, and
//! all that depends on the kubelet's own habits.

mod growth;
mod sockets;
mod traces;
mod volume;

use std::{fs, sync::Arc, time::Duration};

use flexor_api::{FLEX_CSI_DRIVER, LIVE_CSI_DRIVER};
use serde_json::{Value, json};

pub use self::traces::mounts;
use self::{traces::traces, volume::Volume};
use super::{
    cluster::{Cluster, condition, merged},
    driver::Driver,
    node::{Process, try_run},
    pod::Pod,
    waiting::{assert_has, becomes, until},
};
use crate::{
    support::{Backoff, sha256_hex},
    volumes::table::entry::State,
};

pub const DISK: &str = include_str!("../../../tests/drivers/disk.sh");

/// The stand-ins for both nodes' kubelets. They outlive a restart of an agent.
pub struct Kubelets {
    process: Process,
    /// Held while a PersistentVolume is attached or released, since several pods may share it.
    attaching: Arc<tokio::sync::Mutex<()>>,
}

impl Kubelets {
    pub fn new() -> Self {
        Self {
            process: Process::new(),
            attaching: Arc::default(),
        }
    }
}

pub fn claimed(name: &str, claim: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": claim}})
}

pub fn read_only(volume: Value) -> Value {
    let kind = if volume["csi"].is_null() {
        "persistentVolumeClaim"
    } else {
        "csi"
    };
    merged(volume, json!({kind: {"readOnly": true}}))
}

/// Returns two volumes: a source volume of this kind, and the live volume that refers to it.
pub fn live(name: &str, kind: &str, source: Value, attributes: Value) -> [Value; 2] {
    let source_name = format!("{name}-source");
    let attributes = merged(json!({"sourceVolume": source_name}), attributes);
    let csi = json!({"driver": LIVE_CSI_DRIVER, "readOnly": true, "volumeAttributes": attributes});
    [
        json!({"name": source_name, kind: source}),
        json!({"name": name, "csi": csi}),
    ]
}

impl Cluster {
    /// Creates a pod on the first node, and does not wait for it. `name` may begin with a namespace other than `shop`.
    pub fn launch(&self, name: &str, volumes: &[Value]) -> Pod {
        self.launch_with(0, name, volumes, json!({}))
    }

    /// `more` is merged into the Pod.
    pub fn launch_with(&self, node: usize, name: &str, volumes: &[Value], more: Value) -> Pod {
        let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/mnt")).unwrap();
        assert_ne!(
            namespace("thread-self"),
            namespace("self"),
            "this would mount on the machine: use private_cluster"
        );
        let name = if name.contains('/') {
            name.to_owned()
        } else {
            format!("shop/{name}")
        };
        // The finalizer takes the place of the grace period, which the mock API server does not have.
        let body = json!({"metadata": {"finalizers": ["kubelet"]}, "spec": {"volumes": volumes}});
        let pod = Pod::create_on(self, node, &name, merged(body, more));
        let attaching = &self.kubelets.attaching;
        let volumes = volumes
            .iter()
            .filter_map(|volume| Volume::of(&pod, volume, attaching));
        let runtime = self.kubelets.process.runtime();
        runtime.spawn(serve(pod.clone(), volumes.collect()));
        pod
    }

    #[track_caller]
    pub fn run(&self, name: &str, volumes: &[Value]) -> Pod {
        self.launch(name, volumes).running()
    }

    /// Gives each volume a pod, which must be refused with this cause and then leave nothing.
    #[track_caller]
    pub fn assert_all_refused(&self, namespace: &str, refusals: &[(Value, &str)]) {
        let launch = |(number, (volume, _)): (usize, &(Value, _))| {
            self.launch(
                &format!("{namespace}/refused-{number}"),
                std::slice::from_ref(volume),
            )
        };
        let pods = Vec::from_iter(refusals.iter().enumerate().map(launch));
        for (pod, (_, cause)) in pods.into_iter().zip(refusals) {
            assert_has(&pod.event(cause), "FailedMount");
            pod.delete();
        }
    }

    /// The state of a volume on the first node, as `flexor volumes` shows it.
    #[track_caller]
    pub fn state_of(&self, pod: &Pod, volume: &str) -> State {
        let mut entries = self.nodes[0].volumes.list().into_iter();
        entries
            .find(|own| own.pod_uid == pod.id.uid && own.volume == volume)
            .unwrap()
            .state
    }

    /// Installs a driver that attaches an image in its home as a loop device. `branches` come before its own.
    #[track_caller]
    pub fn install_disk(&self, name: &str, branches: &str) -> Driver {
        self.declare(name, &self.script(branches, DISK), json!({}))
            .ready()
    }

    /// Waits until a volume of such a driver is attached nowhere, and nothing of it is left on the nodes.
    #[track_caller]
    pub fn wait_until_released(&self, driver: &Driver, volume: &str) {
        becomes(|| driver.read(&format!("{volume}.img.node")), "");
        for node in &self.nodes {
            becomes(|| traces(&node.root, volume), Vec::<String>::new());
        }
        let image = driver.home(&format!("{volume}.img"));
        becomes(
            || self.nodes[0].run(&format!("losetup --associated {}", image.display())),
            "",
        );
        assert!(!driver.home("attached-twice").exists());
    }

    /// Creates a PersistentVolume and its bound claim, which both have this name. `more` is merged into the volume's spec.
    pub fn claim(&self, name: &str, driver: &Driver, size: &str, more: Value) -> String {
        let attributes = driver.inline(name, json!({"size": size.trim_end_matches('i')}))["csi"]["volumeAttributes"].take();
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": size},
            "claimRef": {"namespace": "shop", "name": name},
            "csi": {"driver": FLEX_CSI_DRIVER, "volumeHandle": format!("handle-{name}"), "volumeAttributes": attributes},
        });
        let volume = json!({"spec": merged(spec, more), "status": {"phase": "Bound"}});
        let modes =
            self.api.apply(&format!("persistentvolumes/{name}"), volume)["spec"]["accessModes"]
                .take();
        let claim = json!({
            "spec": {"accessModes": modes, "volumeName": name, "resources": {"requests": {"storage": size}}},
            "status": {"phase": "Bound", "capacity": {"storage": size}},
        });
        self.api
            .apply(&format!("persistentvolumeclaims/shop/{name}"), claim);
        name.to_owned()
    }
}

fn backoff() -> Backoff {
    Backoff::new(Duration::from_millis(100), Duration::from_secs(1))
}

/// Takes the pod's volumes through their whole life.
async fn serve(pod: Pod, volumes: Vec<Volume>) {
    let is_deleted = || !pod.get()["metadata"]["deletionTimestamp"].is_null();
    let mount = async |volume: &Volume| {
        let mut backoff = backoff();
        while !is_deleted() {
            let Err(message) = volume.mount().await else {
                return true;
            };
            let event = json!({"involvedObject": {"uid": pod.id.uid}, "reason": "FailedMount", "message": message, "count": 1});
            pod.api.apply(
                &format!("events/{}/{}", pod.id.uid, sha256_hex(&message)),
                event,
            );
            backoff.wait().await;
        }
        false
    };
    if !futures::future::join_all(volumes.iter().map(mount))
        .await
        .contains(&false)
    {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        pod.api.apply(&pod.path(), json!({"status": ready}));
    }
    while !is_deleted() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    repeat_until_done(&volumes, Volume::unmount).await;
    pod.api
        .apply(&pod.path(), json!({"metadata": {"finalizers": null}}));
    repeat_until_done(&volumes, Volume::release).await;
}

/// Like the kubelet, this tells the pod nothing of the errors.
async fn repeat_until_done(volumes: &[Volume], step: impl AsyncFn(&Volume) -> Result<(), String>) {
    let repeat = async |volume| {
        let mut backoff = backoff();
        while step(volume).await.is_err() {
            backoff.wait().await;
        }
    };
    futures::future::join_all(volumes.iter().map(repeat)).await;
}

impl Pod {
    #[track_caller]
    pub fn running(self) -> Self {
        let look = || {
            (
                condition(&self.get(), "Ready")["status"].take(),
                self.events(""),
            )
        };
        until(look, |(ready, _)| ready == "True");
        self
    }

    /// Runs a shell script in a folder where each of the pod's volumes has its name.
    pub fn try_exec(&self, script: &str) -> Result<String, String> {
        try_run(&self.container(), script)
    }

    #[track_caller]
    pub fn exec(&self, script: &str) -> String {
        self.try_exec(script).unwrap()
    }

    #[track_caller]
    pub fn shows(&self, files: &str, content: &str) {
        becomes(
            || self.try_exec(&format!("cat {files}")),
            Ok(content.to_owned()),
        );
    }

    fn container(&self) -> std::path::PathBuf {
        let folder = self.root.join("containers").join(&self.id.uid);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// Starts to delete the pod, unless it has gone.
    pub fn terminate(&self) {
        self.api.delete_if_there(&self.path());
    }

    /// Deletes the pod, and waits until it has gone. Its devices may still be on the node.
    #[track_caller]
    pub fn end(&self) {
        self.terminate();
        becomes(|| (!self.get().is_null()).then(|| self.events("")), None);
    }

    /// Deletes the pod, and checks that it leaves no mount, folder or record on its node.
    #[track_caller]
    pub fn delete(&self) {
        self.end();
        becomes(|| self.traces(), Vec::<String>::new());
        let find = format!(
            "find kubelet/ -path '*/{}/volumes/*/*/*' -prune -print || :",
            self.id.uid
        );
        assert_eq!(try_run(&self.root, &find).unwrap(), "");
    }

    pub fn traces(&self) -> Vec<String> {
        traces(&self.root, &self.id.uid)
    }
}
