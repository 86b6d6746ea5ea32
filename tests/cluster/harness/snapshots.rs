//! Stands in for Kubernetes' snapshot-controller and its CRDs, for one test's namespace. If `FLEXOR_TEST_REAL_SNAPSHOTS` is
//! set, the real ones have to be installed and running, and this only waits for them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
};

use super::{claims::CLAIM, *};

const SNAPSHOT: &str = "VolumeSnapshot";
const CONTENT: &str = "VolumeSnapshotContent";
const FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";

/// Deletes the namespace's snapshots when it is dropped.
pub struct Snapshots<'a> {
    case: &'a Case,
    is_stopped: Arc<AtomicBool>,
    controller: Option<JoinHandle<()>>,
}

fn install_crds() {
    for (kind, scope) in [
        (SNAPSHOT, "Namespaced"),
        (CONTENT, "Cluster"),
        ("VolumeSnapshotClass", "Cluster"),
    ] {
        let path = api::path(kind, "default", "");
        let plural = path.rsplit('/').next().unwrap();
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        let crd = json!({
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.snapshot.storage.k8s.io"), "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
            "spec": {"group": "snapshot.storage.k8s.io", "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
        });
        // Another test may have been first.
        let _ = api::create("", crd);
        becomes(
            || api::send(http::Method::GET, &path, &Value::Null).is_ok(),
            true,
        );
    }
}

fn follow(namespace: &str, snapshot: &Value) -> Result<Value, String> {
    let (name, uid) = (
        text(&snapshot["metadata"]["name"]),
        text(&snapshot["metadata"]["uid"]),
    );
    let (content_name, spec) = (format!("snapcontent-{uid}"), &snapshot["spec"]);
    let content = api::get(CONTENT, "", &content_name);
    let set_finalizers = |all: Value| {
        api::patch(
            SNAPSHOT,
            namespace,
            &name,
            json!({"metadata": {"finalizers": all}}),
        )
    };
    match (
        snapshot["metadata"]["deletionTimestamp"].is_string(),
        content.is_object(),
    ) {
        (true, false) => set_finalizers(Value::Null),
        (true, true) => {
            let annotations =
                json!({"snapshot.storage.kubernetes.io/volumesnapshot-being-deleted": "yes"});
            let marked = api::patch(
                CONTENT,
                "",
                &content_name,
                json!({"metadata": {"annotations": annotations}}),
            );
            marked.inspect(|_| api::delete(CONTENT, "", &content_name))
        }
        (false, false) => {
            set_finalizers(json!([FINALIZER]))?;
            let claim = api::get(
                CLAIM,
                namespace,
                &text(&spec["source"]["persistentVolumeClaimName"]),
            );
            let volume = api::get(
                "PersistentVolume",
                "",
                claim["spec"]["volumeName"].as_str().ok_or("unbound")?,
            );
            let class = api::get(
                "VolumeSnapshotClass",
                "",
                &text(&spec["volumeSnapshotClassName"]),
            );
            let spec = json!({
                "driver": class["driver"].as_str().ok_or("no class")?,
                "deletionPolicy": class["deletionPolicy"],
                "volumeSnapshotClassName": spec["volumeSnapshotClassName"],
                "volumeSnapshotRef": {"kind": SNAPSHOT, "namespace": namespace, "name": name, "uid": uid},
                "source": {"volumeHandle": volume["spec"]["csi"]["volumeHandle"]},
            });
            api::create(
                "",
                json!({"kind": CONTENT, "metadata": {"name": content_name}, "spec": spec}),
            )
        }
        (false, true) => {
            let status = json!({"boundVolumeSnapshotContentName": content_name, "readyToUse": content["status"]["readyToUse"] == true});
            api::patch(
                SNAPSHOT,
                namespace,
                &format!("{name}/status"),
                json!({"status": status}),
            )
        }
    }
}

impl Case {
    pub fn snapshots(&self) -> Snapshots<'_> {
        let is_stopped = Arc::<AtomicBool>::default();
        let (namespace, stop) = (self.name.clone(), is_stopped.clone());
        let serve = move || {
            while !stop.load(Relaxed) {
                let is_busy = |own: &&Value| {
                    own["status"]["readyToUse"] != true
                        || own["metadata"]["deletionTimestamp"].is_string()
                };
                // What fails is tried in the next round.
                (api::list(SNAPSHOT, &namespace, "").iter().filter(is_busy))
                    .for_each(|own| drop(follow(&namespace, own)));
                std::thread::sleep(Duration::from_millis(200));
            }
        };
        let controller = std::env::var_os("FLEXOR_TEST_REAL_SNAPSHOTS")
            .is_none()
            .then(|| {
                install_crds();
                std::thread::spawn(serve)
            });
        Snapshots {
            case: self,
            is_stopped,
            controller,
        }
    }
}

impl Snapshots<'_> {
    /// Creates a VolumeSnapshotClass, and returns its name.
    pub fn class(&self, name: &str, parameters: Value) -> String {
        let name = format!("{}-{name}", self.case.name);
        let class = json!({"driver": "mount.flexor.dev", "deletionPolicy": "Delete", "parameters": parameters});
        self.case.create("VolumeSnapshotClass", &name, class);
        name
    }

    /// Takes a snapshot, and waits until it is ready.
    #[track_caller]
    pub fn take(&self, name: &str, claim: &str, class: &str) {
        let spec = json!({"volumeSnapshotClassName": class, "source": {"persistentVolumeClaimName": claim}});
        self.case.create(SNAPSHOT, name, json!({"spec": spec}));
        let is_ready = || self.case.get(SNAPSHOT, name)["status"]["readyToUse"] == true;
        until_or_explain(
            is_ready,
            |is_ready| *is_ready,
            || self.case.events(name).join("\n"),
        );
    }
}

impl Drop for Snapshots<'_> {
    fn drop(&mut self) {
        api::delete(SNAPSHOT, &self.case.name, "");
        becomes(|| api::list(SNAPSHOT, &self.case.name, "").len(), 0);
        self.is_stopped.store(true, Relaxed);
        self.controller.take().map(JoinHandle::join);
    }
}

/// The part of a claim's spec that restores a snapshot.
pub fn restore_of(name: &str) -> Value {
    json!({"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT, "name": name}})
}
