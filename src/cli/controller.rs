//! Defines the flags of `flexor controller`, and starts the controller.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;

use super::{logging::Logging, termination};
use crate::{
    cluster::{Credentials, SERVICE_ACCOUNT_FOLDER},
    controller::{self, Settings},
    host::process::memory,
    telemetry::probes::Probes,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Flexor's own namespace
    #[arg(
        long,
        env = "POD_NAMESPACE",
        default_value = "flexor-system",
        value_name = "NAME"
    )]
    namespace: String,
    /// The key of the taint that is lifted from a node once its drivers are ready
    #[arg(long, default_value = "flexor.dev/not-ready", value_name = "KEY")]
    startup_taint: String,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, default_value = "[::]:9848", value_name = "ADDRESS")]
    http_address: SocketAddr,
    #[command(flatten)]
    logging: Logging,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        std::path::Path::new(SERVICE_ACCOUNT_FOLDER).exists(),
        "the controller runs only in its pod: see kubectl apply -k manifests"
    );
    arguments.logging.start();
    memory::limit_heap_growth();
    // The identity is the pod's name. A restarted container keeps that name, so it takes its own
    // Lease back at once.
    let identity = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let settings = Settings {
        namespace: arguments.namespace,
        identity,
        startup_taint: arguments.startup_taint,
    };
    // The reconcilers run on this thread, and the watches and the Lease on the worker. After a list, a large
    // cluster has seconds of planning, during which the watches must not fall behind.
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?
        .block_on(async {
            let (stop, address) = (termination()?, arguments.http_address);
            let probes = Probes::serve(address).await.with_context(|| {
                format!("cannot listen on {address}: choose another --http-address")
            })?;
            // A standby replica also reports ready. Otherwise a rolling update would wait for the
            // new pod to become leader while the old pod still holds the Lease.
            probes.ready_when(|| Ok(()));
            tokio::spawn(memory::shrink_after_start());
            controller::run(
                Credentials::ServiceAccount(SERVICE_ACCOUNT_FOLDER.into()).client(),
                settings,
                stop,
            )
            .await;
            Ok(ExitCode::SUCCESS)
        })
}
