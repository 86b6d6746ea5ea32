//! A shim is a process of its own, so it tells the agent about its calls, for metrics and events.

use std::{
    io,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    api::DriverName,
    support::metrics::{self, CallLabels},
};

const SOCKET: &str = "calls.sock";
const LARGEST: usize = 16 * 1024;

/// Set only in a shim.
static AGENT: OnceLock<PathBuf> = OnceLock::new();

#[derive(Serialize, Deserialize)]
enum Report {
    Call(CallLabels, Duration),
    Verdict(Verdict),
}

/// What a shim told the kubelet about one of its folders.
#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub driver: DriverName,
    pub call: String,
    pub folder: PathBuf,
    /// Redacted.
    pub error: Option<String>,
}

pub fn send_to_agent(state: &Path) {
    AGENT.get_or_init(|| state.join(SOCKET));
}

pub fn call(labels: CallLabels, took: Duration) {
    match AGENT.get() {
        Some(_) => send(&Report::Call(labels, took)),
        None => metrics::driver_call(&labels, took),
    }
}

pub fn verdict(verdict: Verdict) {
    send(&Report::Verdict(verdict));
}

/// With the agent down or behind, the report is lost: a shim never waits for it.
fn send(report: &Report) {
    if let (Some(agent), Ok(message), Ok(socket)) =
        (AGENT.get(), serde_json::to_vec(report), UnixDatagram::unbound())
    {
        let _ = socket.set_nonblocking(true).and_then(|()| socket.send_to(&message, agent));
    }
}

/// Takes in what shims send, until it fails.
pub async fn receive(state: &Path, on_verdict: impl Fn(Verdict)) -> io::Result<()> {
    let _ = std::fs::remove_file(state.join(SOCKET));
    let (socket, mut buffer) = (tokio::net::UnixDatagram::bind(state.join(SOCKET))?, vec![0; LARGEST]);
    loop {
        let length = socket.recv(&mut buffer).await?;
        match serde_json::from_slice(&buffer[..length]) {
            Ok(Report::Call(labels, took)) => metrics::driver_call(&labels, took),
            Ok(Report::Verdict(verdict)) => on_verdict(verdict),
            Err(_) => tracing::debug!("a shim's report cannot be read"),
        }
    }
}
