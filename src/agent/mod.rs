//! The agent: one on each node, in the host's namespaces.

mod assignment;
pub mod inquiries;
mod installer;
mod kubelet_watch;
mod operations;
mod status;

use std::{os::unix::net::UnixListener, path::PathBuf, sync::Arc};

use futures::{TryFutureExt, future::OptionFuture};
use tokio::sync::watch;

use self::{assignment::Assignment, installer::Installer};
use crate::{
    api::KubeletPaths,
    cluster::{Credentials, events::Events, pods::Pods, troubles::Troubles},
    csi,
    flex::{plugin_folder::PluginFolder, reports, shim::NodeFacts, store::Store},
    host::{
        During, HostError, files,
        kubelet::{self, Hints},
        runner::Runner,
    },
    projection::{Limits, Projector},
    support::probes::Probes,
    volume::{Surroundings, Volumes, catalogue::Drivers, layout::Layout, request::Plugin},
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
    pub live_limits: Limits,
    /// Where `flexor volumes` asks.
    pub inquiries: Option<UnixListener>,
    pub plugins: Vec<Plugin>,
    pub flex_worker: tokio::runtime::Handle,
}

pub enum Ending {
    Stopped,
    /// Everything was set up for the kubelet's former paths, so the agent must start again.
    KubeletMoved,
}

/// Its tasks end with the process, which disturbs no volume.
pub async fn run(
    settings: Settings,
    probes: Probes,
    stop: impl Future<Output = ()>,
) -> Result<Ending, HostError> {
    let Settings { node, namespace, plugins, .. } = settings;
    files::create_folders(&settings.state_dir, 0o750)?;
    let state = settings.state_dir.canonicalize().during("resolve", &settings.state_dir)?;
    let memory = state.join("kubelet.json");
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
    let facts = NodeFacts {
        state: state.clone(),
        host_pid: settings.host_pid,
        isolation: runner.isolation(),
        kubeconfig: kubelet.kubeconfig.clone(),
    };
    let client = Credentials::ServiceAccount(settings.service_account).client();
    let reader = match settings.reads_as_node {
        true => {
            Credentials::Kubeconfig { path: kubelet.kubeconfig, environment: runner.environment().clone() }
                .client()
        }
        false => client.clone(),
    };
    let pods = Pods::start(reader.clone(), &node);
    let events = Events::start(client.clone(), "flexor-agent", Some(&node));
    let store = Store(state.join("drivers"));
    let (offers, catalogue) = watch::channel(None);
    let troubles = Troubles::new(events.clone());
    let volumes = Volumes::open(Surroundings {
        node: node.clone(),
        layout: Layout { state: state.clone(), kubelet_root: kubelet.root.clone() },
        drivers: Drivers { catalogue, store: store.clone(), runner: runner.clone(), client: client.clone() },
        projector: Projector::new(
            reader.clone(),
            settings.reads_as_node,
            &node,
            pods.clone(),
            events.clone(),
            troubles.clone(),
            settings.live_limits,
        ),
        pods: pods.clone(),
        events,
        troubles,
        reader,
        flex_worker: settings.flex_worker.clone(),
    })?;
    if let Some(listener) = settings.inquiries {
        let answers = inquiries::answer(listener, volumes.clone());
        tokio::spawn(
            answers.inspect_err(|error| tracing::warn!(%error, "flexor volumes will get no answer")),
        );
    }
    Plugin::ALL
        .into_iter()
        .filter(|plugin| !plugins.contains(plugin))
        .for_each(|other| csi::deregister(&kubelet.root, other));
    let registrations: Vec<_> =
        plugins.iter().map(|plugin| (*plugin, csi::serve(*plugin, volumes.clone(), node.clone()))).collect();
    let registered = registrations.clone();
    let registration = registrations.first().map(|(_, state)| state.clone());
    let kubelet_moved =
        OptionFuture::from(registration.map(|state| kubelet_watch::outdated(found, discover, state)));
    probes.ready_when(move || status::registration(&registered).map_err(|problem| problem.message));

    let assignment = Assignment::follow(client.clone(), &node);
    let (reports, results) = (watch::Sender::new(Default::default()), watch::Sender::new(Default::default()));
    let reporter = status::Reporter {
        client: client.clone(),
        paths,
        isolation: runner.isolation(),
        assignment: assignment.clone(),
        reports: reports.subscribe(),
        results: results.subscribe(),
        registrations,
        pods: pods.clone(),
        volumes: volumes.clone(),
    };
    if plugins.contains(&Plugin::Flex) {
        let mut plugin_folder = PluginFolder::new(kubelet.plugin_dir, &state, &kubelet.root);
        plugin_folder.is_guessed = kubelet.is_plugin_dir_guessed;
        let listener = volumes.clone();
        tokio::spawn(async move {
            reports::receive(&state, |verdict| listener.hear_from_shim(verdict))
                .await
                .unwrap_or_else(|error| tracing::warn!(%error, "shims' calls give no metrics and no events"));
        });
        settings.flex_worker.spawn(operations::run(assignment.clone(), volumes.clone(), results));
        tokio::spawn(
            Installer { client, namespace, store, plugin_folder, runner, volumes, pods, facts, reports }
                .run(assignment, offers),
        );
    }
    let ending = tokio::select! {
        () = reporter.run() => Ending::Stopped,
        () = stop => Ending::Stopped,
        Some(()) = kubelet_moved => Ending::KubeletMoved,
    };
    plugins.into_iter().for_each(|plugin| csi::deregister(&kubelet.root, plugin));
    Ok(ending)
}
