//! Defines the flags of `flexor agent`, enters the host's namespaces, and starts the agent.

use std::{
    net::SocketAddr,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use clap::ValueEnum;
use flexor_api::Amount;

use super::{logging::Logging, termination};
use crate::{
    agent::{self, ExitReason, Settings},
    cluster::SERVICE_ACCOUNT_FOLDER,
    host::{
        kubelet::Hints,
        process::{
            self, memory,
            namespaces::{self, KeptFolder},
        },
    },
    telemetry::probes::Probes,
    volumes::request::Plugin,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// This node's name
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: String,
    /// Flexor's own namespace
    #[arg(
        long,
        env = "POD_NAMESPACE",
        default_value = "flexor-system",
        value_name = "NAME"
    )]
    namespace: String,
    /// Where drivers, their mounts and the records are kept on the node. Programs must be able to run from it
    #[arg(long, default_value = "/var/lib/flexor", value_name = "PATH", value_parser = absolute)]
    state_dir: PathBuf,
    /// The kubelet's root folder [default: found on the node]
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    kubelet_root: Option<PathBuf>,
    /// The folder in which the kubelet looks for FlexVolume drivers [default: found on the node]
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    kubelet_plugin_dir: Option<PathBuf>,
    /// The kubelet's kubeconfig [default: found on the node]
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    kubelet_kubeconfig: Option<PathBuf>,
    /// Who reads pods and their content
    #[arg(long, env = "FLEXOR_IDENTITY", value_enum, default_value_t = Identity::Node)]
    identity: Identity,
    /// Which volumes to serve. With live alone, no driver is ever installed or run
    #[arg(long, env = "FLEXOR_SERVE", value_enum, default_value_t = Serve::All)]
    serve: Serve,
    /// The most that one live volume may hold
    #[arg(long, default_value = "16Mi", value_name = "QUANTITY", value_parser = size)]
    live_volume_size: u64,
    /// The most memory that all of the node's live volumes may take [default: a quarter of the node's]
    #[arg(long, value_name = "QUANTITY", value_parser = memory_size)]
    live_memory: Option<u64>,
    /// The container's memory limit, of which live volumes get at most half. The manifests pass it in
    #[arg(long, env = "FLEXOR_MEMORY_LIMIT", value_name = "QUANTITY", value_parser = memory_size)]
    memory_limit: Option<u64>,
    /// The process whose namespaces are the host's
    #[arg(long, default_value_t = 1, value_name = "PID")]
    host_pid: i32,
    /// Where /healthz, /readyz and /metrics are served, on the host's network
    #[arg(
        long,
        env = "FLEXOR_HTTP_ADDRESS",
        default_value = "127.0.0.1:9847",
        value_name = "ADDRESS"
    )]
    http_address: SocketAddr,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Identity {
    /// The node, by the kubelet's kubeconfig
    Node,
    /// The agent's own ServiceAccount, which mints no tokens
    ServiceAccount,
}

#[derive(Clone, Copy, ValueEnum)]
enum Serve {
    All,
    Flex,
    Live,
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    Some(Path::new(text).components().collect::<PathBuf>())
        .filter(|path| path.is_absolute())
        .ok_or("write an absolute path on the node")
}

fn quantity(text: &str, range: RangeInclusive<i64>) -> Option<u64> {
    Amount::parse_size(text)
        .filter(|bytes| range.contains(bytes))
        .map(i64::cast_unsigned)
}

fn size(text: &str) -> Result<u64, &'static str> {
    quantity(text, 64 << 10..=4 << 30).ok_or("write a quantity from 64Ki to 4Gi, such as 16Mi")
}

fn memory_size(text: &str) -> Result<u64, &'static str> {
    quantity(text, 1 << 20..=i64::MAX).ok_or("write a quantity of at least 1Mi, such as 512Mi")
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let credentials = KeptFolder::open(Path::new(SERVICE_ACCOUNT_FOLDER))
        .context("the agent runs only in its pod: see kubectl apply -k manifests")?;
    arguments.logging.start();
    let admin_socket = agent::admin_socket::listen()
        .inspect_err(|error| tracing::warn!(%error, "flexor volumes will get no answer"))
        .ok();
    namespaces::enter_host(arguments.host_pid)
        .context("the agent's pod must be privileged, with hostPID")?;
    memory::limit_heap_growth();
    process::raise_descriptor_limit();
    // Use two runtimes with one worker thread each. Two workers in one runtime would wake each
    // other at every event, while separate runtimes share no tasks.
    let build_runtime = || {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
    };
    let (runtime, flex_runtime) = (build_runtime()?, build_runtime()?);
    let live_memory = arguments.live_memory.unwrap_or(memory::total() / 4);
    let settings = Settings {
        node: arguments.node,
        namespace: arguments.namespace,
        state_dir: arguments.state_dir,
        kubelet: Hints {
            root: arguments.kubelet_root,
            plugin_dir: arguments.kubelet_plugin_dir,
            kubeconfig: arguments.kubelet_kubeconfig,
            eviction: None,
        },
        service_account: credentials.path(),
        reads_as_node: arguments.identity == Identity::Node,
        host_pid: arguments.host_pid,
        live_volume_size: arguments.live_volume_size,
        live_memory: arguments
            .memory_limit
            .map_or(live_memory, |limit| live_memory.min(limit / 2)),
        admin_socket,
        flex_worker: flex_runtime.handle().clone(),
        plugins: match arguments.serve {
            Serve::All => Plugin::ALL.into(),
            Serve::Flex => vec![Plugin::Flex, Plugin::Mount],
            Serve::Live => vec![Plugin::Live],
        },
    };
    runtime.spawn(memory::shrink_after_start());
    let outcome = runtime.block_on(async {
        let (stop, address) = (termination()?, arguments.http_address);
        let probes = Probes::serve(address).await.with_context(|| {
            format!("cannot listen on {address}: choose another --http-address")
        })?;
        Ok(match agent::run(settings, probes, stop).await? {
            ExitReason::Stopped => ExitCode::SUCCESS,
            ExitReason::KubeletMoved => namespaces::RESTART_EXIT_CODE.into(),
        })
    });
    // Do not wait for running tasks. Every step is safe to interrupt, and a thread may be stuck on
    // a dead mount.
    [runtime, flex_runtime]
        .into_iter()
        .for_each(|runtime| runtime.shutdown_timeout(Duration::ZERO));
    outcome
}
