//! Finds out what the node looks like, and runs the agent on it. One agent runs on each node, in the host's namespaces.

pub mod admin_socket;
mod kubelet_watch;
mod queries;
pub mod services;
mod status;
mod tasks;

use std::{os::unix::net::UnixListener, path::PathBuf, sync::Arc};

use flexor_api::KubeletPaths;
use futures::{TryFutureExt, future::OptionFuture};

use self::services::Environment;
use crate::{
    cluster::Credentials,
    csi,
    drivers::plugin_folder::PluginFolder,
    host::{
        During, HostError,
        exec::runner::Runner,
        files,
        kubelet::{self, Hints},
    },
    state::{layout::Layout, shim::NodeSettings},
    telemetry::probes::Probes,
    volumes::{LiveSettings, request::Plugin},
};

pub struct Settings {
    pub node: String,
    pub namespace: String,
    pub state_dir: PathBuf,
    pub kubelet: Hints,
    /// Where the pod's own credentials can still be read.
    pub service_account: PathBuf,
    /// Whether pods and their content are read as the node, rather than with the ServiceAccount.
    pub reads_as_node: bool,
    pub host_pid: i32,
    /// The most bytes that one live volume may hold.
    pub live_volume_size: u64,
    /// The most memory that all live volumes and their sources may take.
    pub live_memory: u64,
    /// The socket that `flexor volumes` connects to.
    pub admin_socket: Option<UnixListener>,
    pub plugins: Vec<Plugin>,
    pub flex_worker: tokio::runtime::Handle,
}

pub enum ExitReason {
    Stopped,
    /// Everything was set up for the kubelet's previous paths, so the agent must restart.
    KubeletMoved,
}

/// Runs the agent. The tasks that it spawns end with the process, which does not affect any volume.
pub async fn run(
    settings: Settings,
    probes: Probes,
    stop: impl Future<Output = ()>,
) -> Result<ExitReason, HostError> {
    let Settings {
        node,
        namespace,
        plugins,
        ..
    } = settings;
    files::create_folders(&settings.state_dir, 0o750)?;
    let state = settings
        .state_dir
        .canonicalize()
        .during("resolve", &settings.state_dir)?;
    let memory = Layout::without_kubelet(&state).kubelet_paths();
    let discover = || kubelet::discover(settings.kubelet.clone(), &memory);
    let kubelet = discover();
    let found = kubelet.clone();
    let text = |path: &PathBuf| path.display().to_string();
    let paths = KubeletPaths {
        root_dir: text(&kubelet.root),
        plugin_dir: text(&kubelet.plugin_dir),
        kubeconfig: kubelet.kubeconfig.as_ref().map(text),
    };
    tracing::info!(
        root = paths.root_dir,
        plugins = paths.plugin_dir,
        kubeconfig = paths.kubeconfig,
        "found the kubelet"
    );

    let runner = Arc::new(Runner::for_host(kubelet.environment).await?);
    let node_settings = NodeSettings {
        name: node.clone(),
        state: state.clone(),
        host_pid: settings.host_pid,
        isolation: runner.isolation(),
        kubeconfig: kubelet.kubeconfig.clone(),
    };
    let client = Credentials::ServiceAccount(settings.service_account).client();
    let reader = match settings.reads_as_node {
        true => Credentials::Kubeconfig {
            path: kubelet.kubeconfig,
            environment: runner.environment().clone(),
        }
        .client(),
        false => client.clone(),
    };
    let layout = Layout {
        kubelet_root: kubelet.root.clone(),
        eviction: kubelet.eviction.clone(),
        ..Layout::without_kubelet(&state)
    };
    if plugins.contains(&Plugin::Flex) {
        files::ensure_private_tmpfs(&layout.run)?;
    }
    let mut plugin_folder = PluginFolder::new(kubelet.plugin_dir, &layout);
    plugin_folder.is_guessed = kubelet.is_plugin_dir_guessed;
    let reporter = services::start(Environment {
        node,
        namespace,
        layout,
        plugin_folder,
        runner,
        node_settings,
        client,
        reader,
        kubelet_paths: paths,
        live: LiveSettings {
            size_cap: settings.live_volume_size,
            reads_as_node: settings.reads_as_node,
        },
        live_memory: settings.live_memory,
        plugins: plugins.clone(),
        flex_worker: settings.flex_worker,
    })?;
    if let Some(listener) = settings.admin_socket {
        let server = admin_socket::serve(listener, reporter.volumes.clone());
        tokio::spawn(
            server.inspect_err(|error| tracing::warn!(%error, "flexor volumes will get no answer")),
        );
    }
    let registrations = reporter.registrations.clone();
    let first = registrations.first().map(|(_, state)| state.clone());
    let kubelet_moved = OptionFuture::from(
        first.map(|state| kubelet_watch::wait_until_outdated(found, discover, state)),
    );
    probes.ready_when(move || {
        status::registration(&registrations).map_err(|problem| problem.message)
    });
    let exit_reason = tokio::select! {
        () = reporter.run() => ExitReason::Stopped,
        () = stop => ExitReason::Stopped,
        Some(()) = kubelet_moved => ExitReason::KubeletMoved,
    };
    plugins
        .into_iter()
        .for_each(|plugin| csi::deregister(&kubelet.root, plugin));
    Ok(exit_reason)
}
