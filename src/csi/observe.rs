//! Gives each gRPC request a span, and counts it in the metrics.

use std::time::Instant;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use tonic::Code;
use tracing::Instrument;

use crate::{telemetry::metrics, volumes::request::Plugin};

/// The client chooses the path of a request, so only these names become labels.
const METHODS: [&str; 13] = [
    "GetInfo",
    "GetPluginCapabilities",
    "GetPluginInfo",
    "NodeExpandVolume",
    "NodeGetCapabilities",
    "NodeGetInfo",
    "NodeGetVolumeStats",
    "NodePublishVolume",
    "NodeStageVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "NotifyRegistrationStatus",
    "Probe",
];

/// Records the request when it is dropped, which also happens if the kubelet gives up on it.
struct Measurement {
    plugin: Plugin,
    method: &'static str,
    code: Code,
    began: Instant,
}

impl Drop for Measurement {
    fn drop(&mut self) {
        metrics::csi_request(
            self.plugin.name(),
            self.method,
            &format!("{:?}", self.code),
            self.began.elapsed(),
        );
    }
}

pub async fn observe(State(plugin): State<Plugin>, request: Request, next: Next) -> Response {
    let asked = request.uri().path().rsplit('/').next();
    let method = METHODS
        .into_iter()
        .find(|known| Some(*known) == asked)
        .unwrap_or("unknown");
    let mut measurement = Measurement {
        plugin,
        method,
        code: Code::Cancelled,
        began: Instant::now(),
    };
    let response = next
        .run(request)
        .instrument(tracing::info_span!("csi", method))
        .await;
    // An error has its code in the headers. A success has it in the trailers, which are still to come.
    let status = response.headers().get("grpc-status");
    measurement.code = status.map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    response
}
