//! The HTTP endpoints that the kubelet probes, and that Prometheus scrapes.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, OnceLock},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use tokio::net::TcpListener;

use super::metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Readiness = Box<dyn Fn() -> Result<(), String> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Probes(Arc<OnceLock<Readiness>>);

impl Probes {
    /// Starts the HTTP server. `/healthz` shows only that the async runtime is responsive. It does
    /// not depend on any volume or on the API server.
    pub async fn serve(address: SocketAddr) -> io::Result<Self> {
        let version = || vec![(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], 1)];
        metrics::gauge("build_info", "Always 1, with Flexor's version", version);
        let probes = Self::default();
        let routes = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route(
                "/metrics",
                get(async || ([(CONTENT_TYPE, OPEN_METRICS)], metrics::exposition())),
            );
        let listener = match TcpListener::bind(address).await {
            // Fall back to IPv4 on a kernel without IPv6.
            Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
            }
            bound => bound,
        }?;
        tokio::spawn(axum::serve(listener, routes.with_state(probes.clone())).into_future());
        Ok(probes)
    }

    pub fn ready_when(&self, check: impl Fn() -> Result<(), String> + Send + Sync + 'static) {
        self.0.get_or_init(|| Box::new(check));
    }
}

async fn readiness(State(probes): State<Probes>) -> (StatusCode, String) {
    match probes
        .0
        .get()
        .map_or_else(|| Err("starting".to_owned()), |check| check())
    {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"),
    }
}
