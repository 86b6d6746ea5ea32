//! A controller and two agents around one mock API server, and the FlexDrivers that tests declare in it.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    mock_api::{Fuse, MockApi},
    node::{NAMESPACE, Node, Process},
    waiting::{becomes, until},
};
use crate::controller;

pub const BIND: &str = include_str!("../../tests/drivers/bind.sh");

pub struct Cluster {
    pub api: MockApi,
    pub nodes: [Node; 2],
    controller: Mutex<Controller>,
    folder: TempDir,
}

struct Controller {
    fuse: Arc<Fuse>,
    _process: Process,
}

impl Controller {
    fn start(api: &MockApi) -> Self {
        let settings = controller::Settings {
            namespace: NAMESPACE.to_owned(),
            identity: "test".to_owned(),
            startup_taint: "flexor.dev/not-ready".to_owned(),
        };
        let (process, fuse) = (Process::new(), Arc::<Fuse>::default());
        let (runtime, api, own_fuse) = (
            process.runtime().handle().clone(),
            api.clone(),
            fuse.clone(),
        );
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        // The controller's future is not Send, so it gets a thread. It stops when its runtime drops the sender.
        runtime.spawn(async move {
            let _held = stop;
            std::future::pending::<()>().await;
        });
        process.runtime().spawn_blocking(move || {
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = stopped => {}
                    () = controller::run(api.client_with(own_fuse), settings, std::future::pending()) => {}
                }
            });
        });
        Self {
            fuse,
            _process: process,
        }
    }
}

pub struct Driver<'a> {
    cluster: &'a Cluster,
    /// The FlexDriver's name. The driver's own is `example/<name>`.
    pub name: String,
}

/// `base` with `more` merged into it. Null removes a field.
pub fn merged(mut base: Value, more: Value) -> Value {
    json_patch::merge(&mut base, &more);
    base
}

pub fn condition(object: &Value, kind: &str) -> Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == kind)
        .cloned()
        .unwrap_or_default()
}

impl Cluster {
    pub fn start() -> Self {
        let (api, folder) = (MockApi::default(), tempfile::tempdir().unwrap());
        let nodes =
            ["node1", "node2"].map(|name| Node::start(&api, name, &folder.path().join(name)));
        Self {
            controller: Controller::start(&api).into(),
            api,
            nodes,
            folder,
        }
    }

    pub fn restart_controller(&self) {
        self.fuse().set(0);
        *self.controller.lock().unwrap() = Controller::start(&self.api);
    }

    /// The fuse of the controller that runs now.
    pub fn fuse(&self) -> Arc<Fuse> {
        self.controller.lock().unwrap().fuse.clone()
    }

    /// A driver that records its calls. `branches` of a `case` on the call come first, and `rest` gets the other calls.
    pub fn script(&self, branches: &str, rest: &str) -> String {
        let common = include_str!("../../tests/drivers/common.sh")
            .replace("@SHARED@", self.folder.path().to_str().unwrap())
            .replace("$(hostname)", "$NODE");
        format!("{common}case $1 in\n{branches}\nesac\n{rest}")
    }

    /// Creates a FlexDriver that is open to inline use, and does not wait for it. `more` is merged into its spec.
    pub fn declare(&self, name: &str, script: &str, more: Value) -> Driver<'_> {
        let open = json!({"namespaceSelector": {}, "allowedOptions": ["*"]});
        let spec = json!({"driver": format!("example/{name}"), "source": {"script": script}, "inlineVolumes": open});
        self.api.apply(
            &format!("flexdrivers/{name}"),
            json!({"spec": merged(spec, more)}),
        );
        Driver {
            cluster: self,
            name: name.to_owned(),
        }
    }

    /// Like [`Self::declare`], for a driver that is made of commands. In them, `@HOME@` stands for [`Driver::home`].
    pub fn declare_commands(&self, name: &str, commands: Value, mut more: Value) -> Driver<'_> {
        let home = self.folder.path().join(format!("example~{name}"));
        fs::create_dir_all(&home).unwrap();
        more["commands"] = serde_json::from_str(
            &commands
                .to_string()
                .replace("@HOME@", home.to_str().unwrap()),
        )
        .unwrap();
        more["source"] = Value::Null;
        self.declare(name, "", more)
    }

    #[track_caller]
    pub fn install(&self, name: &str, branches: &str) -> Driver<'_> {
        self.declare(name, &self.script(branches, BIND), json!({}))
            .ready()
    }

    #[cfg(feature = "privileged-tests")]
    pub fn restart_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.process = Process::new();
        *node = Node::start(&self.api, &node.name, &node.root);
    }

    /// Returns once the object has gone.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.api.delete(path);
        becomes(|| self.api.get(path), Value::Null);
    }
}

impl Driver<'_> {
    pub fn path(&self) -> String {
        format!("flexdrivers/{}", self.name)
    }

    pub fn get(&self) -> Value {
        self.cluster.api.get(&self.path())
    }

    pub fn edit(&self, spec: Value) {
        self.cluster.api.apply(&self.path(), json!({"spec": spec}));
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

    /// Its executable in a node's plugin folder.
    pub fn file_on(&self, node: &Node) -> PathBuf {
        node.root
            .join(format!("plugins/example~{0}/{0}", self.name))
    }

    /// What each node has in its plugin folder, or nothing.
    pub fn installed(&self) -> [String; 2] {
        self.cluster
            .nodes
            .each_ref()
            .map(|node| fs::read_to_string(self.file_on(node)).unwrap_or_default())
    }

    /// A path in the folder that the driver has on every node, as `$home`.
    pub fn home(&self, path: &str) -> PathBuf {
        self.cluster
            .folder
            .path()
            .join(format!("example~{}/{path}", self.name))
    }

    /// The calls so far, apart from `init`, each as `node:call`.
    pub fn calls(&self) -> String {
        let all = fs::read_to_string(self.home("calls")).unwrap_or_default();
        let calls = all
            .lines()
            .map(|line| line.split('\t').take(2).collect::<Vec<_>>().join(":"));
        calls
            .filter(|call| !call.ends_with(":init"))
            .collect::<Vec<_>>()
            .join(" ")
    }
}
