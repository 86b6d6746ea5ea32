//! Sends reports of a shim's calls to the agent, which turns them into metrics and events. This is
//! needed because a shim is a separate process. Supervisors report on the same socket.

use std::{
    io,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use flexor_api::DriverName;
use serde::{Deserialize, Serialize};

use crate::{
    state::layout::Layout,
    telemetry::metrics::{self, CallLabels},
};

const MAX_REPORT_BYTES: usize = 16 * 1024;

/// The path of the agent's socket. It is set only in a shim.
static AGENT: OnceLock<PathBuf> = OnceLock::new();

#[derive(Serialize, Deserialize)]
enum Report {
    Call(CallLabels, Duration),
    Verdict(ShimResult),
    DaemonEnded(PathBuf),
}

/// The result that a shim returned to the kubelet for one of its folders.
#[derive(Serialize, Deserialize)]
pub struct ShimResult {
    pub driver: DriverName,
    pub call: String,
    pub folder: PathBuf,
    /// The error message, which has been redacted.
    pub error: Option<String>,
}

pub fn send_to_agent(layout: &Layout) {
    AGENT.get_or_init(|| layout.calls_socket());
}

pub fn call(labels: CallLabels, took: Duration) {
    match AGENT.get() {
        Some(_) => send(&Report::Call(labels, took)),
        None => metrics::driver_call(&labels, took),
    }
}

pub fn send_result(verdict: ShimResult) {
    send(&Report::Verdict(verdict));
}

/// Returns the message that a supervisor sends if the daemon of the mount on `folder` ends.
pub fn daemon_ended(folder: &Path) -> Vec<u8> {
    serde_json::to_vec(&Report::DaemonEnded(folder.to_owned())).unwrap_or_default()
}

/// If the agent is down or too slow, the report is lost. A shim never waits for the agent.
fn send(report: &Report) {
    if let (Some(agent), Ok(message), Ok(socket)) = (
        AGENT.get(),
        serde_json::to_vec(report),
        UnixDatagram::unbound(),
    ) {
        let _ = socket
            .set_nonblocking(true)
            .and_then(|()| socket.send_to(&message, agent));
    }
}

/// Receives reports from shims and supervisors until the socket fails.
pub async fn receive(
    layout: &Layout,
    on_result: impl Fn(ShimResult),
    on_daemon_ended: impl Fn(PathBuf),
) -> io::Result<()> {
    let _ = std::fs::remove_file(layout.calls_socket());
    let (socket, mut buffer) = (
        tokio::net::UnixDatagram::bind(layout.calls_socket())?,
        vec![0; MAX_REPORT_BYTES],
    );
    loop {
        let length = socket.recv(&mut buffer).await?;
        match serde_json::from_slice(&buffer[..length]) {
            Ok(Report::Call(labels, took)) => metrics::driver_call(&labels, took),
            Ok(Report::Verdict(verdict)) => on_result(verdict),
            Ok(Report::DaemonEnded(folder)) => on_daemon_ended(folder),
            Err(_) => tracing::debug!("a shim's report cannot be read"),
        }
    }
}
