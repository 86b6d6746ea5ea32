//! An agent that runs in this process, with a temporary folder in place of a node's disk.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde_json::json;
use tokio::runtime::{Builder, Runtime};

use super::mock_api::MockApi;
use crate::{
    agent::services::{self, Environment},
    drivers::plugin_folder::PluginFolder,
    host::exec::runner::Runner,
    state::{layout::Layout, shim::NodeSettings},
    volumes::{LiveSettings, Volumes, request::Plugin},
};

pub const NAMESPACE: &str = "flexor-system";

/// Its tasks end when it is dropped, as if the process had been killed.
pub struct Process(Option<Runtime>);

impl Process {
    pub fn new() -> Self {
        Self(Some(
            Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap(),
        ))
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.as_ref().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0
            .take()
            .unwrap()
            .shutdown_timeout(Duration::from_secs(10));
    }
}

pub struct Node {
    pub name: String,
    pub root: PathBuf,
    pub volumes: Arc<Volumes>,
    pub process: Process,
}

impl Node {
    /// Registers the node as Ready, and starts its agent on whatever is in the folder.
    pub fn start(api: &MockApi, name: &str, root: &Path) -> Self {
        Self::start_with_reader(api, name, root, MockApi::client)
    }

    /// `reader` makes the client with which the agent reads pods and their sources.
    pub fn start_with_reader(
        api: &MockApi,
        name: &str,
        root: &Path,
        reader: impl FnOnce(&MockApi) -> kube::Client,
    ) -> Self {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        api.apply(
            &format!("nodes/{name}"),
            json!({"metadata": {"labels": {"kubernetes.io/hostname": name}}, "status": {"conditions": ready["conditions"], "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}}),
        );
        let labels = json!({"app.kubernetes.io/name": "flexor-agent"});
        let agent =
            json!({"metadata": {"labels": labels}, "spec": {"nodeName": name}, "status": ready});
        api.apply(&format!("pods/{NAMESPACE}/agent-{name}"), agent);

        let layout = Layout {
            state: root.join("state"),
            run: root.join("run"),
            kubelet_root: root.join("kubelet"),
            eviction: vec![],
            cgroups: root.join("cgroups"),
        };
        // This is the harder of the two layouts that nodes have: the kubelet's root is a symlink, to a name that the
        // mount table escapes.
        if !layout.state.exists() {
            fs::create_dir_all(root.join("real root")).unwrap();
            symlink("real root", &layout.kubelet_root).unwrap();
            fs::create_dir(&layout.state).unwrap();
        }
        let runner = Runner::unisolated([("NODE".to_owned(), name.to_owned())].into());
        let process = Process::new();
        let volumes = process.runtime().block_on(async {
            let environment = Environment {
                node: name.to_owned(),
                namespace: NAMESPACE.to_owned(),
                kubelet_paths: Default::default(),
                plugin_folder: PluginFolder::new(root.join("plugins"), &layout),
                node_settings: NodeSettings {
                    state: layout.state.clone(),
                    name: name.to_owned(),
                    host_pid: 1,
                    isolation: runner.isolation(),
                    kubeconfig: None,
                },
                runner: Arc::new(runner),
                layout,
                client: api.client(),
                reader: reader(api),
                live: LiveSettings {
                    size_cap: 16 << 20,
                    reads_as_node: true,
                },
                live_memory: 64 << 20,
                plugins: Plugin::ALL.into(),
                flex_worker: tokio::runtime::Handle::current(),
            };
            let reporter = services::start(environment).unwrap();
            let volumes = reporter.volumes.clone();
            tokio::spawn(reporter.run());
            volumes
        });
        Self {
            name: name.to_owned(),
            root: root.to_owned(),
            volumes,
            process,
        }
    }

    /// Runs a shell script in the node's folder, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        try_run(&self.root, script)
            .unwrap_or_else(|error| panic!("{script} on {}: {error}", self.name))
    }

    /// The names in one of the node's folders.
    #[cfg(feature = "privileged-tests")]
    pub fn list(&self, folder: &str) -> Vec<String> {
        let names = self.run(&format!("[ ! -d '{folder}' ] || ls -A '{folder}'"));
        names.lines().map(str::to_owned).collect()
    }
}

/// Runs a shell script in the folder. Returns what it printed, or its errors.
pub fn try_run(folder: &Path, script: &str) -> Result<String, String> {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(text(&output.stderr)),
    }
}

/// The agent starts its own executable as the supervisor of each call, and commands run it as `flexor tool`. Here that
/// is the test program, so it has to act as Flexor before the test harness reads its arguments.
#[allow(
    unsafe_code,
    reason = "a function in this section runs before main, and this one takes no arguments"
)]
#[unsafe(link_section = ".init_array")]
#[used]
static ACT_AS_FLEXOR: extern "C" fn() = {
    extern "C" fn check_arguments() {
        if matches!(
            std::env::args().nth(1).as_deref(),
            Some("supervise" | "tool" | "copy" | "pause")
        ) {
            std::process::exit((crate::run() != std::process::ExitCode::SUCCESS).into());
        }
    }
    check_arguments
};
