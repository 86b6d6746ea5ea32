//! `kubectl flexor`. It talks only to the API server.
//!
//! This library exists for the package's two programs, and its interface may change in any release.

mod adopt;
mod ask;
mod claims;
mod cli;
mod cluster;
mod completion;
mod doctor;
mod error;
mod logs;
mod moves;
mod names;
mod output;
mod pods;
mod release;
mod rollout;
mod snapshots;
mod storage;
mod undelete;
mod volumes;
mod wait;

use std::{io::ErrorKind, process::ExitCode};

use clap::Parser;

use self::{
    cli::{Arguments, Command},
    cluster::Cluster,
    error::Error,
};

/// Runs the command in the program's arguments.
pub fn run() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        // kubectl exits with 1 after a wrong flag, and clap would exit with 2.
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    match block_on(dispatch(arguments)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", output::printable(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

/// Prints the completions of the program's arguments, in the form that kubectl reads.
pub fn complete() {
    let words = Vec::from_iter(
        std::env::args_os()
            .skip(1)
            .map(|word| word.to_string_lossy().into_owned()),
    );
    let _ = block_on(completion::print(&words));
}

fn block_on(work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(work)
}

async fn dispatch(
    Arguments {
        command,
        connection,
        printer,
    }: Arguments,
) -> Result<(), Error> {
    let cluster = Cluster::connect(&connection).await?;
    match command {
        Command::Volumes(flags) => volumes::run(&cluster, &printer, &flags).await,
        Command::Claims(flags) => claims::run(&cluster, &printer, &flags).await,
        Command::Adopt(flags) => adopt::run(&cluster, &printer, &flags).await,
        Command::Undelete(flags) => undelete::run(&cluster, &printer, &flags).await,
        Command::Move(flags) => moves::move_claims(&cluster, &printer, &flags).await,
        Command::Evacuate(flags) => moves::evacuate(&cluster, &printer, &flags).await,
        Command::Logs(flags) => logs::run(&cluster, &printer, &flags).await,
        Command::Wait(flags) => wait::run(&cluster, &printer, &flags).await,
        Command::Rollout(command) => rollout::run(&cluster, &printer, &command).await,
        Command::Release(flags) => release::run(&cluster, &printer, &flags).await,
        Command::Doctor(flags) => doctor::run(&cluster, &printer, &flags).await,
    }
}
