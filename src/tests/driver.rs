//! A FlexDriver that a test has declared: its status, its files on the nodes, and the calls that it has recorded.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, condition, merged},
    mock_api::MockApi,
    node::Node,
    waiting::until,
};

pub struct Driver {
    api: MockApi,
    /// The FlexDriver's name. The driver's own is `example/<name>`.
    pub name: String,
    home: PathBuf,
    /// The folders of the cluster's nodes.
    roots: [PathBuf; 2],
}

impl Driver {
    pub fn new(cluster: &Cluster, name: &str) -> Self {
        Self {
            api: cluster.api.clone(),
            name: name.to_owned(),
            home: cluster.folder().join(format!("example~{name}")),
            roots: cluster.nodes.each_ref().map(|node| node.root.clone()),
        }
    }

    pub fn path(&self) -> String {
        format!("flexdrivers/{}", self.name)
    }

    pub fn get(&self) -> Value {
        self.api.get(&self.path())
    }

    pub fn edit(&self, spec: Value) {
        self.api.apply(&self.path(), json!({"spec": spec}));
    }

    /// Waits until the Ready condition gives this reason for the present spec. Returns the status.
    #[track_caller]
    pub fn reports(&self, reason: &str) -> Value {
        let is_right = |driver: &Value| {
            let ready = condition(driver, "Ready");
            ready["reason"] == reason
                && ready["observedGeneration"] == driver["metadata"]["generation"]
        };
        until(|| merged(self.get(), json!({"spec": null})), is_right)["status"].take()
    }

    #[track_caller]
    pub fn message(&self, reason: &str) -> String {
        self.reports(reason)["conditions"][0]["message"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        self.reports("Probed");
        self
    }

    fn file(&self) -> String {
        format!("plugins/example~{0}/{0}", self.name)
    }

    /// Its executable in a node's plugin folder.
    pub fn file_on(&self, node: &Node) -> PathBuf {
        node.root.join(self.file())
    }

    /// What each node has in its plugin folder, or nothing.
    pub fn installed(&self) -> [String; 2] {
        let read = |root: &PathBuf| fs::read_to_string(root.join(self.file())).unwrap_or_default();
        self.roots.each_ref().map(read)
    }

    /// A path in the folder that the driver has on every node, as `$home`.
    pub fn home(&self, path: &str) -> PathBuf {
        self.home.join(path)
    }

    /// A file in its home, without the last newline. Empty if there is none.
    pub fn read(&self, path: &str) -> String {
        let text = fs::read_to_string(self.home(path)).unwrap_or_default();
        text.trim_end().to_owned()
    }

    /// The calls so far, apart from `init`. Each has the node, the call's name and then its arguments.
    fn recorded(&self) -> Vec<Vec<String>> {
        let all = self.read("calls");
        let calls = all
            .lines()
            .map(|line| Vec::from_iter(line.split('\t').map(str::to_owned)));
        calls
            .filter(|call| call.get(1).is_some_and(|name| name != "init"))
            .collect()
    }

    /// The calls so far, each as `node:call`.
    pub fn calls(&self) -> String {
        Vec::from_iter(self.recorded().iter().map(|call| call[..2].join(":"))).join(" ")
    }
}

#[cfg(feature = "privileged-tests")]
impl Driver {
    pub fn calls_of(&self, name: &str) -> Vec<Vec<String>> {
        let mut calls = self.recorded();
        calls.retain(|call| call[1] == name);
        calls
    }

    /// The names of the calls so far.
    pub fn sequence(&self) -> String {
        Vec::from_iter(self.recorded().iter().map(|call| &*call[1])).join(" ")
    }

    /// Waits for an event that has this part, and returns it as `reason: message`.
    #[track_caller]
    pub fn event(&self, part: &str) -> String {
        let driver = self.get();
        self.api
            .event(driver["metadata"]["uid"].as_str().unwrap(), part)
    }

    /// A pod's inline volume of this driver.
    pub fn inline(&self, name: &str, options: Value) -> Value {
        let own = json!({"flexor.dev/driver": format!("example/{}", self.name)});
        let csi = json!({"driver": flexor_api::FLEX_CSI_DRIVER, "volumeAttributes": merged(own, options)});
        json!({"name": name, "csi": csi})
    }
}
