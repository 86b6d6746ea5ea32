//! The command line.

mod agent;
mod check;
mod controller;
mod crds;
mod shim;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::host::{runner::SUPERVISE, supervisor};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run on a node: install drivers, and serve the two CSI drivers
    Agent(agent::Arguments),
    /// Run in the cluster: roll drivers out, report on them, and attach and grow volumes
    Controller(controller::Arguments),
    /// Take a driver through a volume's life cycle, with no cluster, in a private mount namespace
    Check(check::Arguments),
    /// Print the CustomResourceDefinitions
    Crds(crds::Arguments),
    #[command(name = SUPERVISE, hide = true)]
    Supervise,
}

/// Runs the `flexor` command with this process's arguments.
pub fn run() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
    if let [own, rest @ ..] = &arguments[..]
        && own.contains('/')
        && rest != [SUPERVISE]
        && let Some(config) = crate::flex::shim::Config::beside(own.as_ref())
    {
        return shim::run(config, rest);
    }
    let outcome = match Cli::parse().command {
        Command::Agent(arguments) => agent::run(arguments),
        Command::Controller(arguments) => controller::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Crds(arguments) => crds::run(&arguments),
        Command::Supervise => supervisor::serve().map(|()| ExitCode::SUCCESS).map_err(Into::into),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("flexor: {}", crate::support::describe(&*error));
        ExitCode::from(2)
    })
}

#[derive(clap::Args)]
struct Logging {
    /// error, warn, info or debug
    #[arg(long, env = "FLEXOR_LOG_LEVEL", default_value_t = Level::INFO, value_name = "LEVEL")]
    log_level: Level,
}

impl Logging {
    /// Only Flexor's own lines: a library's may quote a Secret.
    fn start(&self) {
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("flexor", self.log_level))
            .init();
    }
}

/// Ends at SIGTERM or SIGINT.
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
