//! Drivers that nodes download from a web server, which the tests run on the loopback address.

use std::{
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    waiting::assert_has,
};
use crate::support::sha256_hex;

/// Serves until the cluster ends. Returns an entry of an `http` source, with a password in its URL.
fn serve(
    cluster: &Cluster,
    answer: impl Fn() -> Response + Clone + Send + Sync + 'static,
) -> Value {
    let runtime = cluster.nodes[0].process.runtime();
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let url = format!(
        "http://me:hunter2@{}/driver?token=hunter2",
        listener.local_addr().unwrap()
    );
    let router = axum::Router::new().fallback(move || std::future::ready(answer()));
    runtime.spawn(axum::serve(listener, router).into_future());
    json!({"url": url, "sha256": sha256_hex("")})
}

fn offer(cluster: &Cluster, content: Vec<u8>, more: Value) -> Value {
    let sum = json!({"sha256": sha256_hex(&content)});
    merged(
        merged(serve(cluster, move || content.clone().into_response()), sum),
        more,
    )
}

/// A .tar.gz with empty files at these paths, each of which claims to have this size.
fn archive(paths: &[&str], size: u64) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
    for path in paths {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(size);
        header.set_cksum();
        gzip.write_all(header.as_bytes()).unwrap();
    }
    std::io::copy(&mut std::io::repeat(0).take(1 << 20), &mut gzip).unwrap();
    gzip.finish().unwrap()
}

fn from_http(entry: Value) -> Value {
    json!({"source": {"script": null, "http": [entry]}})
}

#[test]
fn each_bad_download_has_its_reason() {
    let cluster = Cluster::start();
    let offer = |content: &[u8], more| offer(&cluster, content.to_vec(), more);
    let endless =
        || axum::body::Body::from_stream(futures::stream::pending::<std::io::Result<Vec<u8>>>());
    let faults = [
        (
            "ChecksumMismatch",
            offer(b"a", json!({"sha256": sha256_hex("b")})),
        ),
        ("ArchitectureMissing", offer(b"a", json!({"arch": "s390x"}))),
        (
            "PathMissing",
            offer(&archive(&["a"], 0), json!({"path": "b"})),
        ),
        (
            "ArchiveUnsafe",
            offer(
                &archive(&["a", "../../etc/cron.d/x"], 0),
                json!({"path": "a"}),
            ),
        ),
        ("ArchiveInvalid", offer(&archive(&["a"], 0), json!({}))),
        (
            "SourceTooLarge",
            offer(&archive(&["a"], 300 << 20), json!({"path": "a"})),
        ),
        (
            "SourceTooLarge",
            serve(&cluster, move || {
                ([(header::CONTENT_LENGTH, "999999999")], endless()).into_response()
            }),
        ),
        (
            "CredentialsRefused",
            serve(&cluster, || StatusCode::FORBIDDEN.into_response()),
        ),
        (
            "SourceUnreachable",
            offer(
                b"",
                json!({"url": "http://me:hunter2@127.0.0.1:1/driver?token=hunter2"}),
            ),
        ),
    ];
    for (index, (reason, entry)) in faults.into_iter().enumerate() {
        let driver = cluster.declare(&format!("d{index}"), "", from_http(entry));
        assert!(!driver.message(reason).contains("hunter2"));
    }
}

#[test]
fn a_server_that_asks_for_a_pause_is_not_asked_again_while_other_failures_are_retried() {
    let cluster = Cluster::start();
    let [throttled, failing] =
        [StatusCode::TOO_MANY_REQUESTS, StatusCode::NOT_FOUND].map(|status| {
            let requests = Arc::new(AtomicUsize::new(0));
            let counter = requests.clone();
            let entry = serve(&cluster, move || {
                counter.fetch_add(1, Relaxed);
                (status, [(header::RETRY_AFTER, "3600")]).into_response()
            });
            (
                cluster.declare(&format!("d{}", status.as_u16()), "", from_http(entry)),
                requests,
            )
        });
    assert_has(&throttled.0.message("SourceUnreachable"), "answered 429");
    // Each of the two nodes has then tried three times.
    super::waiting::until(|| failing.1.load(Relaxed), |requests| *requests >= 6);
    assert_eq!(throttled.1.load(Relaxed), 2);
}
