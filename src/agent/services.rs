//! Starts the agent's parts and connects them. Nothing here looks at the host, so tests can run it in a temporary folder.

use std::sync::Arc;

use flexor_api::KubeletPaths;
use kube::Client;
use tokio::{
    runtime::Handle,
    sync::{broadcast, watch},
};

use super::{queries, status::Reporter, tasks};
use crate::{
    cluster::{assignment::Assignment, events::Events, pod_store::PodStore},
    csi,
    drivers::{catalogue::Catalogue, installer, plugin_folder::PluginFolder, store::Store},
    host::{HostError, exec::runner::Runner},
    protocol::reports,
    state::{layout::Layout, shim::NodeSettings},
    volumes::{self, Budget, LiveSettings, Table, Volumes, Watches, request::Plugin},
};

/// What the agent needs from its node and its cluster.
pub struct Environment {
    pub node: String,
    /// Flexor's own namespace.
    pub namespace: String,
    pub layout: Layout,
    pub kubelet_paths: KubeletPaths,
    pub plugin_folder: PluginFolder,
    pub runner: Arc<Runner>,
    pub node_settings: NodeSettings,
    /// Uses the agent's ServiceAccount.
    pub client: Client,
    /// Reads pods and their content, usually as the node.
    pub reader: Client,
    pub live: LiveSettings,
    pub live_memory: u64,
    pub plugins: Vec<Plugin>,
    pub flex_worker: Handle,
}

/// Returns the reporter of the node's status, which the caller has to run. Everything else runs in the background.
pub fn start(environment: Environment) -> Result<Reporter, HostError> {
    let Environment {
        node,
        layout,
        runner,
        client,
        plugins,
        flex_worker,
        ..
    } = environment;
    let pods = PodStore::start(environment.reader.clone(), &node);
    let events = Events::start(client.clone(), "flexor-agent", Some(&node));
    let table = Arc::new(Table::load(&layout, events.clone())?);
    let store = Store(layout.drivers());
    let offers = watch::Sender::new(None);
    let budget = Budget::new(environment.live_memory);
    let cx = volumes::Context {
        node: node.clone(),
        layout: layout.clone(),
        table: table.clone(),
        catalogue: Catalogue {
            offers: offers.subscribe(),
            store: store.clone(),
            runner: runner.clone(),
            layout: layout.clone(),
            node: node.clone(),
            client: client.clone(),
        },
        pods: pods.clone(),
        events,
        reader: environment.reader.clone(),
        secret_watches: Watches::new(environment.reader.clone(), budget.clone()),
        budget,
        locks: Default::default(),
        devices_changed: Default::default(),
        uses_changed: Default::default(),
        published: Default::default(),
        storage_changed: broadcast::Sender::new(16),
        released: Default::default(),
        daemon_ended: Default::default(),
        custody_changed: Default::default(),
        reading_turns: Default::default(),
        receiving_turns: Default::default(),
    };
    let volumes = Volumes::start(cx, environment.live, flex_worker.clone())?;
    let mut registrations = vec![];
    for plugin in Plugin::ALL {
        if plugins.contains(&plugin) {
            registrations.push((plugin, csi::serve(plugin, volumes.clone(), node.clone())));
        } else {
            csi::deregister(&layout.kubelet_root, plugin);
        }
    }

    let assignment = Assignment::start(client.clone(), &node);
    let reports = watch::Sender::new(Default::default());
    let reporter = Reporter {
        client: client.clone(),
        paths: environment.kubelet_paths,
        isolation: runner.isolation(),
        assignment: assignment.clone(),
        reports: reports.subscribe(),
        registrations,
        pods: pods.clone(),
        volumes: volumes.clone(),
        summary: volumes.start_summarizing(&flex_worker),
    };
    flex_worker.spawn(queries::run(client.clone(), node.clone(), volumes.clone()));
    if plugins.contains(&Plugin::Flex) {
        tokio::spawn(listen_to_reports(volumes.clone()));
        flex_worker.spawn(volumes.keep_uses_recorded());
        flex_worker.spawn(volumes.report_capacity(environment.namespace.clone()));
        flex_worker.spawn(tasks::run(
            client.clone(),
            node,
            volumes.clone(),
            pods.clone(),
        ));
        let cx = installer::Context {
            namespace: environment.namespace,
            plugin_folder: environment.plugin_folder,
            node_settings: environment.node_settings,
            reader: environment.reader,
            users: table,
            tester: volumes,
            client,
            store,
            runner,
            layout,
            pods,
            reports,
        };
        tokio::spawn(installer::run(cx, assignment, offers));
    }
    Ok(reporter)
}

async fn listen_to_reports(volumes: Arc<Volumes>) {
    let on_result = |result| volumes.record_shim_call(result);
    if let Err(error) = reports::receive(volumes.layout(), on_result, |folder| {
        volumes.check_after_daemon_ended(folder)
    })
    .await
    {
        tracing::warn!(%error, "shims' calls give no metrics and no events");
    }
}
