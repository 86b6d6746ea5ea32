//! Prometheus metrics. A shim is a process of its own, so it sends its calls to the agent.

use std::{
    io,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use serde::{Deserialize, Serialize};

const SOCKET: &str = "calls.sock";
const BUCKETS: [f64; 10] = [0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 180.0, 600.0];

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet, Serialize, Deserialize)]
pub struct CallLabels {
    pub driver: String,
    pub call: String,
    pub outcome: String,
}

struct Metrics {
    registry: Registry,
    calls: Family<CallLabels, Counter>,
    durations: Family<CallLabels, Histogram>,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let (mut registry, calls) = (Registry::with_prefix("flexor"), Family::default());
    let durations = Family::<_, _>::new_with_constructor(|| Histogram::new(BUCKETS));
    registry.register("driver_calls", "Calls of drivers", calls.clone());
    registry.register("driver_call_duration_seconds", "How long calls of drivers took", durations.clone());
    Metrics { registry, calls, durations }
});
static AGENT: OnceLock<PathBuf> = OnceLock::new();

pub fn driver_call(labels: CallLabels, took: Duration) {
    if let Some(agent) = AGENT.get() {
        // With the agent down or behind, the call goes uncounted.
        let message = serde_json::to_vec(&(labels, took)).unwrap_or_default();
        let _ = UnixDatagram::unbound()
            .and_then(|socket| socket.set_nonblocking(true).and_then(|()| socket.send_to(&message, agent)));
    } else {
        METRICS.calls.get_or_create(&labels).inc();
        METRICS.durations.get_or_create(&labels).observe(took.as_secs_f64());
    }
}

pub fn send_to_agent(state: &Path) {
    AGENT.get_or_init(|| state.join(SOCKET));
}

/// Counts what shims send, until it fails.
pub async fn receive_from_shims(state: &Path) -> io::Result<()> {
    let _ = std::fs::remove_file(state.join(SOCKET));
    let (socket, mut buffer) = (tokio::net::UnixDatagram::bind(state.join(SOCKET))?, [0; 1024]);
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Ok((labels, took)) = serde_json::from_slice(&buffer[..length]) {
            driver_call(labels, took);
        }
    }
}

pub fn exposition() -> String {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = text::encode(&mut text, &METRICS.registry);
    text
}
