//! Parses the command line and runs the subcommand. If the binary is installed as a driver's shim,
//! it runs the shim instead.

mod agent;
mod check;
mod controller;
mod crds;
mod logging;
mod release;
mod volumes;

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    copier::{
        self, COPY,
        pause::{self, PAUSE},
    },
    host::{
        container::root_copy::{self, COPY_ROOT, CopyError, HOLD_ROOT},
        exec::supervisor::{self, SUPERVISE},
        process,
    },
    tool::Tool,
};

#[derive(Parser)]
#[command(version, about, propagate_version = true)]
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
    /// List this node's volumes. Run it in an agent's pod, with kubectl exec
    Volumes(volumes::Arguments),
    /// Take a stuck volume off this node without its driver's consent. Run it in an agent's pod
    ///
    /// A filesystem that does not answer is unmounted by force, and the writes that it holds are lost. A disk
    /// that a process still uses is never released.
    Release(release::Arguments),
    /// Do a step for a driver's command, which finds this program on its PATH
    #[command(subcommand)]
    Tool(Tool),
    /// Print the CustomResourceDefinitions
    Crds(crds::Arguments),
    #[command(name = SUPERVISE, hide = true)]
    Supervise,
    #[command(name = COPY, hide = true)]
    Copy,
    #[command(name = PAUSE, hide = true)]
    Pause,
    #[command(name = HOLD_ROOT, hide = true)]
    HoldRoot,
    #[command(name = COPY_ROOT, hide = true)]
    CopyRoot { pid: i32, destination: PathBuf },
}

/// Runs the `flexor` command with this process's arguments.
pub fn run() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    if let [own, rest @ ..] = &arguments[..]
        && own.contains('/')
        && rest != [SUPERVISE]
        && let Some(config) = crate::state::shim::Config::beside(own.as_ref())
    {
        return crate::shim::run(config, rest);
    }
    let outcome = match Cli::parse().command {
        Command::Agent(arguments) => agent::run(arguments),
        Command::Controller(arguments) => controller::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Volumes(arguments) => volumes::run(&arguments),
        Command::Release(arguments) => release::run(arguments),
        Command::Tool(tool) => tool.run().map(|()| ExitCode::SUCCESS).map_err(Into::into),
        Command::Crds(arguments) => crds::run(&arguments),
        Command::Supervise => supervisor::serve()
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        Command::Copy => copier::serve()
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        Command::Pause => pause::serve()
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        Command::HoldRoot => process::wait_for_sigterm()
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        Command::CopyRoot { pid, destination } => Ok(copy_root(pid, &destination)),
    };
    outcome.unwrap_or_else(|error| {
        let message = crate::support::describe(&*error);
        match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            // The program that reads the output, such as `head`, has closed the pipe. This needs no
            // message.
            Some(io::ErrorKind::BrokenPipe) => {}
            _ if tracing::dispatcher::has_been_set() => tracing::error!("{message}"),
            _ => eprintln!("flexor: {message}"),
        }
        ExitCode::from(2)
    })
}

/// The agent reads the error from stderr, and its kind from the exit code.
fn copy_root(pid: i32, destination: &Path) -> ExitCode {
    let Err(error) = root_copy::copy_root_of(pid, destination) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{error}");
    match error {
        CopyError::TooLarge(..) => CopyError::TOO_LARGE_EXIT_CODE.into(),
        _ => ExitCode::FAILURE,
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Returns a future that completes on SIGTERM or SIGINT.
fn termination() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
