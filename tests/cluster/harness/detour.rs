//! A proxy that replaces the API server's address in a node's kubeconfig, and forwards requests
//! until a test tells it to fail. The agent reloads that file, but the running kubelet does not.

use std::{fs, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
};

use super::{NODE1, api, json};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const API: &str = "10.96.0.1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Every request gets this HTTP status code, and open watches end with the same code.
    Status(u16),
    /// No request is answered.
    Slow,
}

/// A proxy between the agent on node1 and the API server. Each change of the fault closes or
/// silences the streams that were open before the change.
pub struct ApiProxy {
    fault: watch::Sender<Fault>,
    original: String,
    server: JoinHandle<()>,
}

impl ApiProxy {
    /// Starts an HTTP proxy, which forwards each request with the node's identity.
    pub fn http() -> Self {
        Self::start("http", async |listener, fault| {
            axum::serve(
                listener,
                axum::Router::new().fallback(forward).with_state(fault),
            )
            .await
            .unwrap();
        })
    }

    /// Starts a TCP proxy, which passes TLS through. When the fault changes, open connections stay
    /// open but carry no more data.
    pub fn tcp() -> Self {
        Self::start(
            "https",
            async |listener: TcpListener, mut fault: watch::Receiver<Fault>| {
                while let Ok((mut client, _)) = listener.accept().await {
                    fault.mark_unchanged();
                    let mut fault = fault.clone();
                    tokio::spawn(async move {
                        let mut server = TcpStream::connect((API, 443)).await.unwrap();
                        tokio::select! {
                            _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                            Ok(()) = fault.changed() => while fault.changed().await.is_ok() {},
                        }
                    });
                }
            },
        )
    }

    fn start<F: Future<Output = ()> + Send + 'static>(
        scheme: &str,
        serve: impl FnOnce(TcpListener, watch::Receiver<Fault>) -> F,
    ) -> Self {
        let listener = api::RUNTIME.block_on(TcpListener::bind((API, 0))).unwrap();
        let (original, address) = (
            NODE1.read(KUBECONFIG).unwrap(),
            listener.local_addr().unwrap(),
        );
        fs::write(
            NODE1.path(KUBECONFIG),
            original.replace(
                &format!("https://{API}:443"),
                &format!("{scheme}://{address}"),
            ),
        )
        .unwrap();
        let (fault, receiver) = watch::channel(Fault::None);
        let proxy = Self {
            fault,
            original,
            server: api::RUNTIME.spawn(serve(listener, receiver)),
        };
        // Restart the agent, or its open watches would stay connected directly to the API server.
        NODE1.crash_agent();
        proxy
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// Returns the number of open requests and watches.
    pub fn open_streams(&self) -> usize {
        self.fault.receiver_count()
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        fs::write(NODE1.path(KUBECONFIG), &self.original).unwrap();
        self.server.abort();
        if !std::thread::panicking() {
            NODE1.crash_agent();
        }
    }
}

fn error_status(code: u16) -> serde_json::Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": format!("refused with {code}")})
}

async fn forward(State(mut fault): State<watch::Receiver<Fault>>, request: Request) -> Response {
    let current = *fault.borrow_and_update();
    match current {
        Fault::Status(code) => {
            return (
                http::StatusCode::from_u16(code).unwrap(),
                error_status(code).to_string(),
            )
                .into_response();
        }
        Fault::Slow => drop(tokio::time::timeout(Duration::from_secs(600), fault.changed()).await),
        Fault::None => {}
    }
    let (mut parts, body) = request.into_parts();
    parts
        .headers
        .insert("Impersonate-User", "system:node:node1".parse().unwrap());
    parts
        .headers
        .insert("Impersonate-Group", "system:nodes".parse().unwrap());
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let (parts, body) = api::CLIENT
        .send(Request::from_parts(parts, body.into()))
        .await
        .unwrap()
        .into_parts();
    let stream = futures::stream::unfold(
        Some((Body::new(body).into_data_stream(), fault)),
        |open| async {
            let (mut chunks, mut fault) = open?;
            tokio::select! {
                chunk = chunks.next() => Some((chunk?, Some((chunks, fault)))),
                _ = fault.changed() => {
                    let Fault::Status(code) = *fault.borrow() else { return None };
                    Some((Ok(format!("{}\n", json!({"type": "ERROR", "object": error_status(code)})).into()), None))
                }
            }
        },
    );
    (parts.status, Body::from_stream(stream)).into_response()
}
