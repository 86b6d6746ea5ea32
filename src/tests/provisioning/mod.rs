//! A claim's way to its volume, and the volume's way to its deletion. The tests play the parts of the scheduler
//! and of kube-controller-manager, and the storage is real folders.

mod capacity;
mod claims;
mod clones;
#[cfg(feature = "privileged-tests")]
mod copies;
#[cfg(feature = "privileged-tests")]
mod copy_faults;
mod deletions;
mod faults;
mod growth;
#[cfg(feature = "privileged-tests")]
mod move_faults;
#[cfg(feature = "privileged-tests")]
mod moves;
#[cfg(feature = "privileged-tests")]
mod ready_made;
mod replacements;
mod restores;
#[cfg(feature = "privileged-tests")]
mod sizes;
#[cfg(feature = "privileged-tests")]
mod snapshots;

use std::fs;

use flexor_api::FLEX_CSI_DRIVER;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    driver::Driver,
    waiting::{assert_has, becomes, line_with, until},
};

const HOSTNAME: &str = "kubernetes.io/hostname";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Each command records its call. It waits while the file `hold-VERB` exists, and after its work it fails if
/// `fail-VERB-NODE` exists.
const COMMAND: &str = r#"cd @HOME@; echo "$NODE\t$0" >>calls; env >"env-$0"
    @WORK@
    while [ -e "hold-$0" ] || [ -e "hold-$0-$FLEXOR_NAMESPACE" ]; do sleep 0.02; done
    [ ! -e "fail-$0-$NODE" ] || { echo "no room on $NODE"; exit 1; }"#;

/// A driver and its class, which have the same name.
pub struct Storage<'a> {
    pub cluster: &'a Cluster,
    pub driver: Driver,
}

fn commands() -> Value {
    let command = |work| COMMAND.replace("@WORK@", work);
    json!({
        "provision": command(r#"mkdir -p "store/$FLEXOR_VOLUME@$NODE""#),
        "clone": command(r#"cp -rT "store/$FLEXOR_SOURCE_VOLUME@$NODE" "store/$FLEXOR_VOLUME@$NODE""#),
        "delete": command(r#"rm -rf "store/$FLEXOR_VOLUME@$NODE" "store/$FLEXOR_VOLUME@${OPT_shared+node1}" "store/$FLEXOR_VOLUME@${OPT_shared+node2}""#),
        "mount": "false",
    })
}

impl<'a> Storage<'a> {
    /// The volumes are node-local, and wait for their first pod.
    fn new(cluster: &'a Cluster) -> Self {
        Self::with(cluster, "store", json!({}), json!({}), json!({}))
    }

    /// The last three are merged into the commands, the FlexDriver's spec and the class.
    fn with(
        cluster: &'a Cluster,
        name: &str,
        more_commands: Value,
        spec: Value,
        class: Value,
    ) -> Self {
        let spec = merged(json!({"topologyKey": HOSTNAME}), spec);
        let driver = cluster
            .declare_commands(name, merged(commands(), more_commands), spec)
            .ready();
        let storage = Self { cluster, driver };
        storage.class(name, class);
        storage
    }

    fn class(&self, name: &str, more: Value) {
        let class = json!({
            "provisioner": FLEX_CSI_DRIVER,
            "volumeBindingMode": "WaitForFirstConsumer",
            "parameters": {"flexor.dev/driver": format!("example/{}", self.driver.name)},
        });
        self.cluster
            .api
            .apply(&format!("storageclasses/{name}"), merged(class, more));
    }

    /// Creates a claim whose pod is scheduled to the node. `name` may begin with a namespace.
    fn claim(&self, name: &str, node: &str, more: Value) -> Claim<'a> {
        let claim = json!({
            "metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": FLEX_CSI_DRIVER, SELECTED_NODE: node}},
            "spec": {
                "storageClassName": self.driver.name,
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Mi"}},
            },
        });
        let path = format!(
            "persistentvolumeclaims/{}{name}",
            if name.contains('/') { "" } else { "shop/" }
        );
        let uid = self.cluster.api.apply(&path, merged(claim, more))["metadata"]["uid"]
            .as_str()
            .unwrap()
            .to_owned();
        Claim {
            cluster: self.cluster,
            path,
            volume: format!("pvc-{uid}"),
            uid,
        }
    }

    /// Returns a claim that is bound to a new volume on node1.
    fn bound(&self, name: &str) -> Claim<'a> {
        let claim = self.claim(name, "node1", json!({}));
        claim.bind();
        claim
    }

    /// The folders that exist, each as `VOLUME@NODE`.
    fn folders(&self) -> Vec<String> {
        let entries = fs::read_dir(self.driver.home("store"))
            .into_iter()
            .flatten();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    fn set(&self, file: &str, exists: bool) {
        match exists {
            true => fs::write(self.driver.home(file), "").unwrap(),
            false => fs::remove_file(self.driver.home(file)).unwrap(),
        }
    }

    /// Takes another volume through its whole life, so that the controller has seen all earlier changes.
    fn settle(&self) {
        let other = self
            .claim(&format!("other-{}", fastrand::u32(..)), "node2", json!({}))
            .with_later_volume();
        other.bind();
        other.release();
        other.wait_until_volume_is_gone();
    }
}

pub struct Claim<'a> {
    cluster: &'a Cluster,
    pub path: String,
    uid: String,
    pub volume: String,
}

impl Claim<'_> {
    fn get(&self) -> Value {
        self.cluster.api.get(&self.path)
    }

    fn selected_node(&self) -> Value {
        self.get()["metadata"]["annotations"][SELECTED_NODE].take()
    }

    fn select(&self, node: &str) {
        self.cluster.api.apply(
            &self.path,
            json!({"metadata": {"annotations": {SELECTED_NODE: node}}}),
        );
    }

    /// Waits for a volume that may have another name, as that of a later try has.
    #[track_caller]
    fn with_later_volume(self) -> Self {
        let name = until(|| self.find_volume(), Option::is_some).unwrap();
        Self {
            volume: name,
            ..self
        }
    }

    fn find_volume(&self) -> Option<String> {
        let mut all = self.cluster.api.list("persistentvolumes").into_iter();
        let own = all.find(|volume| volume["spec"]["claimRef"]["uid"] == self.uid)?;
        own["metadata"]["name"].as_str().map(str::to_owned)
    }

    fn volume_path(&self) -> String {
        format!("persistentvolumes/{}", self.volume)
    }

    fn volume(&self) -> Value {
        self.cluster.api.get(&self.volume_path())
    }

    fn edit_volume(&self, patch: Value) {
        self.cluster.api.apply(&self.volume_path(), patch);
    }

    fn attempt(&self) -> Value {
        self.cluster.api.get(&format!(
            "configmaps/flexor-system/provisioning-{}",
            self.uid
        ))
    }

    #[track_caller]
    fn wait_for_volume(&self) -> Value {
        until(
            || (self.volume(), self.attempt(), self.events()),
            |(volume, attempt, _)| volume.is_object() && attempt.is_null(),
        )
        .0
    }

    #[track_caller]
    pub fn bind(&self) -> Value {
        let volume = self.wait_for_volume();
        self.edit_volume(json!({"status": {"phase": "Bound"}}));
        self.cluster
            .api
            .apply(&self.path, json!({"spec": {"volumeName": self.volume}}));
        volume
    }

    #[track_caller]
    pub fn release(&self) {
        self.cluster.delete(&self.path);
        self.edit_volume(json!({"status": {"phase": "Released"}}));
    }

    #[track_caller]
    pub fn wait_until_volume_is_gone(&self) {
        until(
            || (self.volume(), self.events()),
            |(volume, _)| volume.is_null(),
        );
    }

    /// The events of the claim and of its volume, each as `reason: message`.
    fn events(&self) -> Vec<String> {
        let is_own = |object: &Value| object["uid"] == self.uid || object["name"] == self.volume;
        self.cluster.api.events(is_own)
    }

    #[track_caller]
    pub fn event(&self, part: &str) -> String {
        line_with(|| self.events(), part)
    }
}

fn set_ready(cluster: &Cluster, node: &str, is_ready: bool) {
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
    cluster.api.apply(
        &format!("nodes/{node}"),
        json!({"status": {"conditions": [ready]}}),
    );
}

fn set_out_of_service(cluster: &Cluster, node: &str, is_tainted: bool) {
    let taint = is_tainted
        .then(|| json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}));
    cluster.api.apply(
        &format!("nodes/{node}"),
        json!({"spec": {"taints": Vec::from_iter(taint)}}),
    );
}
