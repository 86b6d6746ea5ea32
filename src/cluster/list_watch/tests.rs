//! These tests run a watch against a mock API server.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use flexor_api::FlexDriver;
use futures::StreamExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::*;
use crate::support::lock;

/// A status code, and the lines of the body. A last line of `null` keeps the stream open.
type MockResponse = (u16, Vec<Value>);

/// Runs a watch against a mock server that gives these responses. Returns a short summary of the
/// requests, and one of the events.
async fn run<K: Watchable>(
    config: Config,
    responses: Vec<MockResponse>,
    describe: fn(&K) -> String,
) -> [String; 2]
where
    K::DynamicType: Default,
{
    let (responses, requests) = (
        Arc::new(Mutex::new(VecDeque::from(responses))),
        Arc::new(Mutex::new(vec![])),
    );
    let seen = requests.clone();
    let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let query = request.uri().query().unwrap_or_default();
        lock(&seen).push(
            match query
                .split("resourceVersion=")
                .nth(1)
                .and_then(|rest| rest.split('&').next())
            {
                None if query.ends_with("limit=1") => "check".to_owned(),
                None => "list".to_owned(),
                Some("") => "stream".to_owned(),
                Some(version) => format!("watch@{version}"),
            },
        );
        let (code, lines) = lock(&responses)
            .pop_front()
            .unwrap_or((200, vec![Value::Null]));
        let frames = futures::stream::iter(lines).then(async |line| match line {
            Value::Null => std::future::pending().await,
            line => Ok::<_, Infallible>(Frame::data(bytes::Bytes::from(format!("{line}\n")))),
        });
        std::future::ready(
            http::Response::builder()
                .status(code)
                .body(StreamBody::new(Box::pin(frames))),
        )
    });
    let (watch, mut events) = (
        Watch {
            api: Api::<K>::all(Client::new(server, "")),
            config,
            list_permits: None,
        },
        vec![],
    );
    let watching = watch.run(|event| {
        events.push(match event {
            Event::ListBegan => "[".to_owned(),
            Event::Found(object) | Event::Applied(object) => describe(&object),
            Event::ListEnded(_) => "]".to_owned(),
            Event::Deleted(object) => format!("-{}", describe(&object)),
            Event::Failed(error) => {
                format!(
                    "failed({})",
                    error
                        .code()
                        .map_or(error.to_string(), |code| code.to_string())
                )
            }
            Event::Resumed => "resumed".to_owned(),
        });
    });
    timeout(Duration::from_secs(50), watching)
        .await
        .unwrap_err();
    [lock(&requests).join(" "), events.join(" ")]
}

fn secret(name: &str, version: u32) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})
}

fn list(version: u32, items: &[Value]) -> MockResponse {
    (
        200,
        vec![json!({"metadata": {"resourceVersion": version.to_string()}, "items": items})],
    )
}

fn event(kind: &str, object: Value) -> Value {
    json!({"type": kind, "object": object})
}

fn status(code: u16) -> Value {
    json!({"status": "Failure", "code": code, "message": "no", "reason": "No"})
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_only_after_a_busy_server_or_a_clean_end() {
    let first = vec![
        event("ADDED", secret("b", 2)),
        event("BOOKMARK", secret("", 3)),
    ];
    let responses = vec![
        list(1, &[secret("a", 1)]),
        (200, first),
        list(3, &[]),
        (429, vec![status(429)]),
        list(4, &[]),
        (
            200,
            vec![
                event("DELETED", secret("a", 4)),
                event("ERROR", status(410)),
            ],
        ),
        list(5, &[secret("b", 2)]),
        (503, vec![status(503)]),
        list(6, &[secret("b", 6)]),
        (429, vec![status(429)]),
        list(7, &[]),
        (200, vec![event("MODIFIED", secret("b", 7)), Value::Null]),
    ];
    assert_eq!(
        run(Config::default(), responses, Secret::name_any).await,
        [
            "list watch@1 check watch@3 check watch@3 list watch@5 list watch@6 check watch@6",
            "[ a ] b failed(429) -a [ b ] failed(503) [ b ] failed(429) b resumed"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_version_from_the_future_lists_again() {
    let responses = vec![
        list(3000, &[secret("lost", 3000)]),
        (200, vec![]),
        list(7, &[]),
        list(7, &[secret("a", 1)]),
    ];
    assert_eq!(
        run(Config::default(), responses, Secret::name_any).await,
        ["list watch@3000 check list watch@7", "[ lost ] [ a ]"]
    );
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_while_the_server_keeps_failing() {
    let responses = [list(1, &[])]
        .into_iter()
        .chain(vec![(503, vec![status(503)]); 100])
        .collect();
    let [requests, _] = run(Config::default(), responses, Secret::name_any).await;
    assert!(
        (7..13).contains(&requests.matches("list").count()),
        "{requests}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_list_comes_as_a_stream_where_the_server_can_send_one() {
    let config = || Config::default().streaming_lists();
    let lines = vec![
        event("ADDED", secret("a", 1)),
        event("BOOKMARK", secret("", 7)),
        event("ADDED", secret("b", 8)),
    ];
    assert_eq!(
        run(config(), vec![(200, lines), list(8, &[])], Secret::name_any).await,
        ["stream check watch@8", "[ a ] b"]
    );
    let responses = vec![(422, vec![status(422)]), list(1, &[secret("a", 1)])];
    assert_eq!(
        run(config(), responses, Secret::name_any).await,
        ["stream list watch@1", "[ a ]"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_object_that_cannot_be_decoded_is_never_treated_as_deleted() {
    let driver = |name: &str, plugin: &str| {
        let spec =
            json!({"driver": "a/b", "source": {}, "timeoutSeconds": 7, "kubeletPlugin": plugin});
        json!({"metadata": {"name": name, "resourceVersion": "2"}, "spec": spec})
    };
    let describe = |driver: &FlexDriver| {
        let field = driver
            .spec
            .decode_error
            .as_ref()
            .and_then(|error| error.split(':').next());
        format!(
            "{}({},{})",
            driver.name_any(),
            driver.spec.timeout_seconds,
            field.unwrap_or("whole")
        )
    };
    let responses = vec![
        list(1, &[driver("new", "Future"), driver("old", "None")]),
        (
            200,
            vec![event("MODIFIED", driver("old", "Future")), Value::Null],
        ),
    ];
    let [_, events] = run(Config::default(), responses, describe).await;
    assert_eq!(
        events,
        "[ new(7,spec.kubeletPlugin) old(7,whole) ] old(7,spec.kubeletPlugin)"
    );

    let mut broken = secret("a", 2);
    broken["data"] = json!({"password": "hunter2 is not base64"});
    let responses = vec![
        list(1, &[secret("a", 1)]),
        (200, vec![event("MODIFIED", broken)]),
        list(3, &[secret("a", 3)]),
    ];
    let [_, events] = run(Config::default(), responses, Secret::name_any).await;
    assert_eq!(
        events,
        "[ a ] failed(cannot reach the API server: its answer cannot be decoded) [ a ]"
    );
}

#[tokio::test(start_paused = true)]
async fn managed_fields_that_cannot_be_parsed_are_ignored() {
    let nested = (0..200).fold(json!({}), |inner, _| json!({"f:a": inner}));
    let items = [json!({"time": "9999-12-31T23:59:59Z"}), json!({"fieldsV1": nested})].map(|entry| json!({"metadata": {"name": "a", "resourceVersion": "1", "managedFields": [entry]}}));
    let responses = vec![list(1, &items), (200, vec![Value::Null])];
    assert_eq!(
        run(Config::default(), responses, Secret::name_any).await[1],
        "[ a a ]"
    );
}
