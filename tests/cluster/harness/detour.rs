//! A stand-in for the API server's address in a node's kubeconfig, which forwards until it is told to fail.
//! The agent follows that file; the running kubelet does not.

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
    /// Every request gets this code, and open watches end with it.
    Status(u16),
    /// No request is answered.
    Slow,
}

/// On node1. Each change of fault ends, or silences, what was open before it.
pub struct Detour {
    fault: watch::Sender<Fault>,
    original: String,
    server: JoinHandle<()>,
}

impl Detour {
    /// Reads requests, and forwards them as the node.
    pub fn http() -> Self {
        Self::start("http", async |listener, fault| {
            axum::serve(listener, axum::Router::new().fallback(forward).with_state(fault)).await.unwrap();
        })
    }

    /// Passes TLS through. A connection that is open at a change of fault stays open, and carries nothing.
    pub fn tcp() -> Self {
        Self::start("https", async |listener: TcpListener, mut fault: watch::Receiver<Fault>| {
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
        })
    }

    fn start<F: Future<Output = ()> + Send + 'static>(
        scheme: &str,
        serve: impl FnOnce(TcpListener, watch::Receiver<Fault>) -> F,
    ) -> Self {
        let listener = api::RUNTIME.block_on(TcpListener::bind((API, 0))).unwrap();
        let (original, address) = (NODE1.read(KUBECONFIG).unwrap(), listener.local_addr().unwrap());
        fs::write(
            NODE1.path(KUBECONFIG),
            original.replace(&format!("https://{API}:443"), &format!("{scheme}://{address}")),
        )
        .unwrap();
        let (fault, receiver) = watch::channel(Fault::None);
        let detour = Self { fault, original, server: api::RUNTIME.spawn(serve(listener, receiver)) };
        // Watches that are open would stay on the direct way.
        NODE1.crash_agent();
        detour
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// How many requests and watches are open.
    pub fn open_streams(&self) -> usize {
        self.fault.receiver_count()
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        fs::write(NODE1.path(KUBECONFIG), &self.original).unwrap();
        self.server.abort();
        if !std::thread::panicking() {
            NODE1.crash_agent();
        }
    }
}

fn refusal(code: u16) -> serde_json::Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": format!("refused with {code}")})
}

async fn forward(State(mut fault): State<watch::Receiver<Fault>>, request: Request) -> Response {
    let current = *fault.borrow_and_update();
    match current {
        Fault::Status(code) => {
            return (http::StatusCode::from_u16(code).unwrap(), refusal(code).to_string()).into_response();
        }
        Fault::Slow => drop(tokio::time::timeout(Duration::from_secs(600), fault.changed()).await),
        Fault::None => {}
    }
    let (mut parts, body) = request.into_parts();
    parts.headers.insert("Impersonate-User", "system:node:node1".parse().unwrap());
    parts.headers.insert("Impersonate-Group", "system:nodes".parse().unwrap());
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let (parts, body) = api::CLIENT.send(Request::from_parts(parts, body.into())).await.unwrap().into_parts();
    let stream = futures::stream::unfold(Some((Body::new(body).into_data_stream(), fault)), |open| async {
        let (mut chunks, mut fault) = open?;
        tokio::select! {
            chunk = chunks.next() => Some((chunk?, Some((chunks, fault)))),
            _ = fault.changed() => {
                let Fault::Status(code) = *fault.borrow() else { return None };
                Some((Ok(format!("{}\n", json!({"type": "ERROR", "object": refusal(code)})).into()), None))
            }
        }
    });
    (parts.status, Body::from_stream(stream)).into_response()
}
