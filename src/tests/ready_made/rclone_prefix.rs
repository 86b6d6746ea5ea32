//! `flexor/rclone` with keys that are limited to one prefix. rclone's own server has real folders and no policies, so
//! this one keeps flat objects in memory, as S3 does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use axum::{
    body::Bytes,
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, Uri};
use serde_json::{Value, json};

use super::rclone::{bucket, start};
use crate::tests::{
    cluster::{Cluster, merged},
    kubelet::claimed,
    pod::private_cluster,
    provisioning::Storage,
};

const ALLOWED: &str = "team/";

type Objects = BTreeMap<String, Bytes>;

fn list(objects: &Objects, prefix: &str, is_shallow: bool) -> String {
    let entry = |(key, content): (&String, &Bytes)| {
        Some(
            match key
                .strip_prefix(prefix)?
                .split_once('/')
                .filter(|_| is_shallow)
            {
                Some((folder, _)) => {
                    format!("<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>")
                }
                None => format!(
                    "<Contents><Key>{key}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
                    content.len()
                ),
            },
        )
    };
    let entries = BTreeSet::from_iter(objects.iter().filter_map(entry));
    format!(
        "<ListBucketResult>{}</ListBucketResult>",
        String::from_iter(entries)
    )
}

fn answer(objects: &mut Objects, method: Method, uri: Uri, body: Bytes) -> Response {
    let url = reqwest::Url::parse(&format!("http://s3{uri}")).unwrap();
    let query = BTreeMap::from_iter(url.query_pairs());
    let key = uri.path().strip_prefix("/my-bucket/").unwrap_or_default();
    match (method, query.get("prefix")) {
        (Method::GET, Some(prefix)) if prefix.starts_with(ALLOWED) => {
            let is_shallow = query.get("delimiter").is_some_and(|own| own == "/");
            list(objects, prefix, is_shallow).into_response()
        }
        _ if !key.starts_with(ALLOWED) => StatusCode::FORBIDDEN.into_response(),
        (Method::PUT, _) => {
            objects.insert(key.to_owned(), body);
            StatusCode::OK.into_response()
        }
        (Method::DELETE, _) => {
            objects.remove(key);
            StatusCode::NO_CONTENT.into_response()
        }
        _ => (objects.get(key).cloned().ok_or(StatusCode::NOT_FOUND)).into_response(),
    }
}

/// Returns the server's objects, and the setting that names it.
fn serve(cluster: &Cluster) -> (Arc<Mutex<Objects>>, String) {
    let (runtime, objects) = (
        cluster.nodes[0].process.runtime(),
        Arc::<Mutex<Objects>>::default(),
    );
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let (setting, own) = (
        format!("endpoint = http://{}", listener.local_addr().unwrap()),
        objects.clone(),
    );
    let handler =
        async move |method, uri, body| answer(&mut own.lock().unwrap(), method, uri, body);
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
    (objects, setting)
}

fn secret(purpose: &str) -> Value {
    let key = |part| format!("csi.storage.k8s.io/{purpose}-secret-{part}");
    json!({key("name"): "login", key("namespace"): "storage"})
}

#[test]
fn keys_for_one_prefix_suffice_and_an_empty_folder_lasts_until_its_claim_goes() {
    let cluster = private_cluster();
    let ((driver, server), (objects, endpoint)) = (start(&cluster), serve(&cluster));
    cluster.api.secret(
        "storage/login",
        server.config(&format!("{endpoint}\nprovider = Minio")),
    );
    let remote = json!({"remote": "store:my-bucket/team"});
    // Like a volume of 0.2.0, this one has no marker.
    cluster
        .run(
            "static",
            &[bucket(&cluster, "login", &driver, remote.clone(), None)],
        )
        .delete();

    let storage = Storage {
        cluster: &cluster,
        driver,
    };
    let request = |name, secrets: &[&str], flags: &[&str]| {
        let parameters = secrets
            .iter()
            .fold(remote.clone(), |all, own| merged(all, secret(own)));
        storage.claim_of_class(
            name,
            json!({"parameters": parameters, "mountOptions": flags}),
            "1Mi",
        )
    };
    let both = ["provisioner", "node-stage"];
    for (claim, cause) in [
        (
            request("a", &["node-publish"], &[]),
            "set the class's csi.storage.k8s.io/provisioner-secret-name",
        ),
        (
            request("b", &["provisioner"], &[]),
            "names no Secret for mount",
        ),
        (
            request("c", &both, &["vfs-cache-mod=full"]),
            "unknown flag: --vfs-cache-mod",
        ),
        (
            request("d", &both, &["daemon"]),
            "mountOptions has 'daemon'",
        ),
    ] {
        claim.event(cause);
        cluster.delete(&claim.path);
    }

    let claim = request("data", &both, &["vfs-write-back=100ms"]);
    claim.bind();
    let volume = [claimed("data", &claim.volume)];
    let pod = cluster.run("first", &volume);
    pod.exec("mkdir -p data/empty/inner; echo new >data/file");
    pod.delete();
    let pod = cluster.run("second", &volume);
    assert_eq!(pod.exec("cd data; cat file; ls empty"), "new\ninner");
    pod.delete();
    claim.release();
    claim.wait_until_volume_is_gone();
    let left = Vec::from_iter(objects.lock().unwrap().keys().cloned());
    assert!(left.iter().all(|key| key == ALLOWED), "{left:?}");
}
