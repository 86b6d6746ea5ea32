//! An agent whose reads are refused or get no answer. The cluster tests cover dead connections and lost routes.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use http::{Request, StatusCode};
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    cluster::condition,
    kubelet::live,
    live_volumes::set_map,
    mock_api::MockApi,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};

/// Each change of the fault ends the watches that are open.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// Every request gets this HTTP status code, and open watches end with the same code.
    Status(u16),
    /// No request is answered.
    Slow,
}

fn error_status(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": format!("refused with {code}")})
}

async fn forward(
    api: MockApi,
    mut fault: watch::Receiver<Fault>,
    request: Request<kube::client::Body>,
) -> Response {
    let current = *fault.borrow_and_update();
    match current {
        Fault::Status(code) => {
            let status = StatusCode::from_u16(code).unwrap();
            return (status, error_status(code).to_string()).into_response();
        }
        Fault::Slow => drop(fault.changed().await),
        Fault::None => {}
    }
    let (head, body) = api.client().send(request).await.unwrap().into_parts();
    let open = Some((Body::new(body).into_data_stream(), fault));
    let stream = futures::stream::unfold(open, async |open| {
        let (mut chunks, mut fault) = open?;
        tokio::select! {
            biased;
            _ = fault.changed() => {
                let Fault::Status(code) = *fault.borrow() else { return None };
                Some((Ok(format!("{}\n", json!({"type": "ERROR", "object": error_status(code)})).into()), None))
            }
            chunk = chunks.next() => Some((chunk?, Some((chunks, fault)))),
        }
    });
    (head.status, Body::from_stream(stream)).into_response()
}

/// Stands between an agent and the mock API server.
#[derive(Clone)]
struct Proxy {
    /// Each open request holds one of its receivers.
    fault: watch::Sender<Fault>,
    /// How many requests for ConfigMaps have met the fault.
    hits: Arc<AtomicUsize>,
}

impl Proxy {
    fn client(&self, api: &MockApi) -> Client {
        let (api, Self { fault, hits }) = (api.clone(), self.clone());
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let is_hit =
                *fault.borrow() != Fault::None && request.uri().path().contains("/configmaps");
            hits.fetch_add(is_hit.into(), Relaxed);
            let response = forward(api.clone(), fault.subscribe(), request);
            async { Ok::<_, std::convert::Infallible>(response.await) }
        });
        Client::new(service, "default")
    }
}

/// `meanwhile` runs while the fault lasts.
fn assert_files_stay_and_catch_up(fault: Fault, meanwhile: impl FnOnce(&Pod)) {
    let mut cluster = private_cluster();
    let proxy = Proxy {
        fault: watch::Sender::new(Fault::None),
        hits: Arc::default(),
    };
    cluster.restart_agent_with_reader(0, |api| proxy.client(api));
    cluster.register_drivers(0);
    let driver = cluster.install("share", "");
    set_map(&cluster, json!({"color": "red"}));
    // The source is optional, so its files would be removed if the agent took an error for a deletion.
    let source = json!({"name": "app", "optional": true});
    let mut volumes = live("config", "configMap", source, json!({})).to_vec();
    volumes.push(driver.inline("data", json!({})));
    let [pod, leaver] = ["user", "leaver"].map(|name| cluster.run(name, &volumes));
    // One watch is for the pods, and the other for the ConfigMap.
    becomes(|| proxy.fault.receiver_count(), 2);

    proxy.fault.send_replace(fault);
    leaver.delete();
    set_map(&cluster, json!({"color": "green"}));
    // A second request shows that the agent has dealt with the first one's error.
    let enough = if fault == Fault::Slow { 1 } else { 2 };
    until(|| proxy.hits.load(Relaxed), |hits| *hits >= enough);
    meanwhile(&pod);
    assert_eq!(pod.exec("cat config/color"), "red");

    proxy.fault.send_replace(Fault::None);
    pod.shows("config/color", "green");
    becomes(|| proxy.fault.receiver_count(), 2);
    // The watch of an object ends with its last volume.
    pod.delete();
    becomes(|| proxy.fault.receiver_count(), 1);
}

#[test]
fn a_refusal_keeps_the_files_and_is_reported() {
    assert_files_stay_and_catch_up(Fault::Status(403), |pod| {
        assert_has(&pod.event("SourceUnreadable"), "refused with 403");
        becomes(
            || condition(&pod.api.get("flexnodes/node1"), "Ready")["reason"].take(),
            "PodsUnreadable",
        );
    });
}

#[test]
fn errors_and_delays_keep_the_files() {
    for fault in [
        Fault::Status(410),
        Fault::Status(429),
        Fault::Status(500),
        Fault::Slow,
    ] {
        assert_files_stay_and_catch_up(fault, |_| {});
    }
}
