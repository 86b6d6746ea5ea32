//! A controller and two agents around one mock API server.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    driver::Driver,
    folder::Folder,
    mock_api::{Fuse, MockApi},
    node::{NAMESPACE, Node, Process},
    waiting::becomes,
};
use crate::controller;

pub const BIND: &str = include_str!("../../tests/drivers/bind.sh");

/// The fields are dropped in this order, so nothing runs any more when the folder is removed.
pub struct Cluster {
    pub api: MockApi,
    /// Runs the stand-in for the kubelets.
    #[cfg(feature = "privileged-tests")]
    pub kubelets: super::kubelet::Kubelets,
    pub nodes: [Node; 2],
    controller: Mutex<Controller>,
    folder: Folder,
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
        let (api, folder) = (MockApi::default(), Folder::new());
        let nodes =
            ["node1", "node2"].map(|name| Node::start(&api, name, &folder.path().join(name)));
        Self {
            controller: Controller::start(&api).into(),
            #[cfg(feature = "privileged-tests")]
            kubelets: super::kubelet::Kubelets::new(),
            api,
            nodes,
            folder,
        }
    }

    /// Has the nodes' folders, and the homes of the drivers.
    pub fn folder(&self) -> &Path {
        self.folder.path()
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
            .replace("@SHARED@", self.folder().to_str().unwrap())
            .replace("$(hostname)", "$NODE");
        format!("{common}case $1 in\n{branches}\nesac\n{rest}")
    }

    /// Creates a FlexDriver that is open to inline use, and does not wait for it. `more` is merged into its spec.
    pub fn declare(&self, name: &str, script: &str, more: Value) -> Driver {
        let open = json!({"namespaceSelector": {}, "allowedOptions": ["*"]});
        let spec = json!({"driver": format!("example/{name}"), "source": {"script": script}, "kubeletPlugin": "Direct", "inlineVolumes": open});
        self.api.apply(
            &format!("flexdrivers/{name}"),
            json!({"spec": merged(spec, more)}),
        );
        Driver::new(self, name)
    }

    /// Like [`Self::declare`], for a driver that is made of commands. In them, `@HOME@` stands for [`Driver::home`].
    pub fn declare_commands(&self, name: &str, commands: Value, mut more: Value) -> Driver {
        let home = Driver::new(self, name).home("");
        fs::create_dir_all(&home).unwrap();
        more["commands"] = serde_json::from_str(
            &commands
                .to_string()
                .replace("@HOME@", home.to_str().unwrap().trim_end_matches('/')),
        )
        .unwrap();
        more["source"] = Value::Null;
        self.declare(name, "", more)
    }

    #[track_caller]
    pub fn install(&self, name: &str, branches: &str) -> Driver {
        self.declare(name, &self.script(branches, BIND), json!({}))
            .ready()
    }

    #[cfg(feature = "privileged-tests")]
    pub fn restart_agent(&mut self, index: usize) {
        self.while_agent_is_down(index, |_| {});
    }

    #[cfg(feature = "privileged-tests")]
    pub fn restart_agent_with_reader(
        &mut self,
        index: usize,
        reader: impl FnOnce(&MockApi) -> kube::Client,
    ) {
        let node = &mut self.nodes[index];
        node.process = Process::new();
        *node = Node::start_with_reader(&self.api, &node.name, &node.root, reader);
    }

    #[cfg(feature = "privileged-tests")]
    pub fn while_agent_is_down(&mut self, index: usize, meanwhile: impl FnOnce(&Self)) {
        self.nodes[index].process = Process::new();
        meanwhile(self);
        let node = &mut self.nodes[index];
        *node = Node::start(&self.api, &node.name, &node.root);
    }

    /// Returns once the object has gone.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.api.delete(path);
        becomes(|| self.api.get(path), Value::Null);
    }
}
