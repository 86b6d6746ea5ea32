//! Implements `flexor release`, with which an administrator removes a stuck volume from the node.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use super::volumes::ask_agent;
use crate::{
    agent::admin_socket::AdminRequest,
    volumes::{recovery::selection::Selection, table::entry::Type},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The name in the VOLUME column of `flexor volumes`
    volume: String,
    /// The volume's pod, if several stuck volumes have that name
    #[arg(long, value_name = "NAMESPACE/NAME or UID")]
    pod: Option<String>,
}

pub fn run(Arguments { volume, pod }: Arguments) -> anyhow::Result<ExitCode> {
    for entry in ask_agent(
        &AdminRequest::Release(Selection { volume, pod }),
        "release VOLUME",
    )? {
        let when = if entry.kind == Type::Supervised {
            ", from the kubelet's next try on"
        } else {
            ""
        };
        writeln!(
            io::stdout(),
            "Released {:?}{when}. Its driver may have left something behind, such as an attachment: check its storage.",
            entry.volume
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
