//! This file connects to the API server over HTTP/2. kube's own connector uses HTTP/1.1, which
//! needs one TLS connection for each watch.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use http::Request;
use http_body_util::BodyExt;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder};

use crate::support::lock;

/// kube-apiserver allows 100 streams on a connection. A request beyond that limit would wait for a
/// watch to end.
const STREAMS_PER_CONNECTION: usize = 96;
/// Pings detect a connection that died without an error, which stops every watch on that
/// connection.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

type Connection = legacy::Client<HttpsConnector<HttpConnector>, Body>;

pub fn client(mut config: Config) -> Result<Client, BoxError> {
    // The API server names the manager of each field after this, and its audit log shows it.
    let name = http::HeaderValue::from_static(concat!("flexor/", env!("CARGO_PKG_VERSION")));
    config.headers.push((http::header::USER_AGENT, name));
    if config.proxy_url.is_some() {
        return Ok(Client::try_from(config)?);
    }
    let pool = Pool {
        connector: connector(&config)?,
        connections: Mutex::default(),
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(config.extra_headers_layer()?)
        .option_layer(config.auth_layer()?)
        .service(tower::service_fn({
            let pool = Arc::new(pool);
            move |request: Request<Body>| {
                let connection = pool.connection_with_room();
                async move {
                    let response = connection.request(request).await?;
                    // The stream counts towards the connection's limit until the response body is
                    // dropped.
                    Ok::<_, BoxError>(response.map(|body| {
                        body.map_frame(move |frame| {
                            let _counted = &connection;
                            frame
                        })
                    }))
                }
            }
        }));
    Ok(Client::new(service, config.default_namespace))
}

fn connector(config: &Config) -> Result<HttpsConnector<HttpConnector>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(PING_TIMEOUT));
    tcp.set_keepalive(Some(PING_INTERVAL));
    let mut tls = HttpsConnectorBuilder::new()
        .with_tls_config(config.rustls_client_config()?)
        .https_or_http();
    if let Some(name) = &config.tls_server_name {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    Ok(tls.enable_http1().enable_http2().wrap_connector(tcp))
}

struct Pool {
    connector: HttpsConnector<HttpConnector>,
    connections: Mutex<Vec<Arc<Connection>>>,
}

impl Pool {
    fn connection_with_room(&self) -> Arc<Connection> {
        let mut connections = lock(&self.connections);
        // Close the idle extra connections that a burst of requests opened.
        while connections.len() > 1
            && connections
                .last()
                .is_some_and(|last| Arc::strong_count(last) == 1)
        {
            connections.pop();
        }
        if let Some(connection) = connections
            .iter()
            .find(|c| Arc::strong_count(c) <= STREAMS_PER_CONNECTION)
        {
            return connection.clone();
        }
        let connection = legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector.clone());
        let connection = Arc::new(connection);
        connections.push(connection.clone());
        connection
    }
}
