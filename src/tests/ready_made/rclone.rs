//! `flexor/rclone`, against rclone's own S3 server.

use std::{
    fs,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
};

use flexor_api::{FLEX_CSI_DRIVER, SEEN_ANNOTATION};
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    ON_EACH_NODE, install_as, persistent,
    s3::{RCLONE, S3Server, SECRET_KEY},
    serve_with_tls, use_no_name_server,
};
use crate::tests::{
    cluster::{Cluster, merged},
    driver::Driver,
    pod::private_cluster,
    waiting::{assert_has, becomes},
};

/// The driver finds rclone through a script, which leaves the process ID of the newest daemon in the cluster's folder.
/// Without `RCLONE_CONFIG`, the probe would make a folder in the home of the machine's root.
pub fn start(cluster: &Cluster) -> (Driver, S3Server) {
    let pid = cluster.folder().join("pid");
    let script = format!(
        "#!/bin/sh\n[ $1 != mount ] || echo $$ >'{}'\nRCLONE_CONFIG=/dev/null exec '{RCLONE}' \"$@\"",
        pid.display()
    );
    let file = json!({"name": "rclone", "source": {"script": script}});
    let driver = install_as(cluster, "rclone", "bucket", ON_EACH_NODE, &[file]);
    // With an address of its own, the server finds its port free after each outage.
    let address = Ipv4Addr::new(
        127,
        fastrand::u8(1..),
        fastrand::u8(..),
        fastrand::u8(1..255),
    );
    (driver, S3Server::new(&address.to_string()))
}

/// A static volume that uses the administrator's Secret of the same name.
pub fn bucket(
    cluster: &Cluster,
    name: &str,
    driver: &Driver,
    options: Value,
    flag: Option<&str>,
) -> Value {
    let more = json!({"csi": {"nodePublishSecretRef": {"name": name, "namespace": "storage"}}, "mountOptions": Vec::from_iter(flag)});
    persistent(cluster, name, driver, options, more)
}

pub fn daemon(cluster: &Cluster) -> String {
    let pid = cluster.nodes[0].run("cat ../pid");
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    assert_has(&command, cluster.folder().to_str().unwrap());
    pid
}

#[test]
fn writes_outlast_a_killed_daemon_an_outage_and_a_change_of_keys() {
    let cluster = private_cluster();
    let ((driver, mut server), node) = (start(&cluster), &cluster.nodes[0]);
    cluster.api.secret("storage/login", server.config(""));
    let options = json!({"remote": "store:/my-bucket/a \"b\" é/"});
    let volume = bucket(
        &cluster,
        "login",
        &driver,
        options,
        Some("--vfs-write-back 1s"),
    );
    let pod = cluster.run("user", &[volume]);
    let stored = |server: &S3Server, name| server.read(&format!("a \"b\" é/{name}"));
    let daemon = || daemon(&cluster);

    pod.exec("ls data/");
    server.stop();
    pod.exec("echo cached >data/first");
    node.run(&format!("kill -KILL {}", daemon()));
    server.start(SECRET_KEY);
    pod.event("VolumeHealed");
    becomes(|| stored(&server, "first"), "cached\n");
    pod.shows("data/first", "cached");

    let (before, new_key) = (daemon(), r#"new/"key\+"#);
    server.start(new_key);
    cluster.api.secret(
        "storage/login",
        server.config(&format!("secret_access_key = {new_key}")),
    );
    becomes(|| pod.try_exec("echo rotated >data/second").is_ok(), true);
    becomes(|| stored(&server, "second"), "rotated\n");
    assert_eq!(daemon(), before);
    cluster.api.secret(
        "storage/login",
        server.config("endpoint = http://127.0.0.1:1"),
    );
    assert_has(
        &pod.event("RefreshFailed"),
        "only the keys of an S3 remote can change",
    );
    // A healing must not take the refused settings either.
    node.run(&format!("kill -KILL {}", daemon()));
    becomes(|| pod.count_events("VolumeHealed"), 2);
    pod.shows("data/second", "rotated");

    pod.exec("ls data/");
    server.stop();
    pod.exec("echo last >data/third");
    pod.terminate();
    becomes(
        || json!(node.volumes.list()[0].call)["text"].take(),
        "unmount",
    );
    server.start(new_key);
    pod.delete();
    assert_eq!(stored(&server, "third"), "last\n");
}

#[test]
fn a_secret_cannot_name_a_program_a_file_or_the_nodes_identity() {
    let cluster = private_cluster();
    let (driver, server) = start(&cluster);
    use_no_name_server(&cluster);
    let faults = [
        ("other:/absent", "", "has the type \"local\""),
        (
            "store:my-bucket",
            "env_auth = true",
            "may not have 'env_auth'",
        ),
        (
            "store:my-bucket",
            "shared_credentials_file=/root/.aws/credentials",
            "may not have 'shared_credentials_file'",
        ),
        (
            "store:my-bucket",
            "global.metadata_mapper = id",
            "may not have 'global.metadata_mapper'",
        ),
        (
            "store:my-bucket",
            "env_auth: true",
            "has no key = value in line 12",
        ),
        (
            "store:my-bucket",
            "region = a\renv_auth = true",
            "has no key = value in line 12",
        ),
        (
            "web:",
            "[web]\ntype = webdav\nbearer_token_command = id",
            "may not have 'bearer_token_command'",
        ),
        ("absent:my-bucket", "", "has no section [absent]"),
        ("/absent", "", "write name:path"),
        (":local:/absent", "", "write name:path"),
        ("store,env_auth=true:my-bucket", "", "write name:path"),
        ("store:my-bucket/../other", "", "has '..' in it"),
        ("store:../other", "", "has '..' in it"),
        ("store:absent", "", "no such bucket"),
        ("store:my-bucket/{{ .Name }}", "", "are expanded"),
        (
            "store:my-bucket",
            "endpoint = http://s3.shop.svc.cluster.local",
            "write its cluster IP",
        ),
        (
            "store:my-bucket",
            "secret_access_key = wrong-key",
            "refuses the login",
        ),
        (
            "store:my-bucket",
            "endpoint = http://127.0.0.1:1",
            "cannot be reached",
        ),
    ];
    // The pods take turns, because a refused pod keeps running rclone until it is deleted.
    let assert_refused = |volume, cause| cluster.assert_all_refused("shop", &[(volume, cause)]);
    let by_remote = faults.map(|(remote, more, cause)| (json!({"remote": remote}), more, cause));
    let pinned = json!({"remote": "store:my-bucket", "endpoint": "http://127.0.0.1:1"});
    let by_endpoint = [
        (pinned.clone(), "", "names another server"),
        (
            merged(pinned.clone(), json!({"remote": "blob:a"})),
            "[blob]\ntype = azureblob\nsas_url = http://127.0.0.1\nendpoint = :1",
            "names another server",
        ),
        (pinned, "endpoint = http://127.0.0.1:1", "cannot be reached"),
    ];
    for (number, (options, more, cause)) in by_remote.into_iter().chain(by_endpoint).enumerate() {
        let name = format!("v{number}");
        cluster
            .api
            .secret(&format!("storage/{name}"), server.config(more));
        assert_refused(bucket(&cluster, &name, &driver, options, None), cause);
    }
    cluster.api.secret("storage/flag", server.config(""));
    let options = json!({"remote": "store:my-bucket"});
    assert_refused(
        bucket(&cluster, "flag", &driver, options, Some("daemon")),
        "mountOptions has 'daemon'",
    );
    assert_refused(driver.inline("data", json!({})), "closed to inline volumes");
}

#[test]
fn a_tenants_secret_needs_a_server_that_the_administrator_has_named() {
    let cluster = private_cluster();
    let (driver, server) = start(&cluster);
    cluster.api.secret("login", server.config(""));
    let volume = |name, options: Value, flags: &[String]| {
        let more = json!({"csi": {"nodePublishSecretRef": {"name": "login", "namespace": "shop"}}, "mountOptions": flags});
        persistent(
            &cluster,
            name,
            &driver,
            merged(json!({"remote": "store:my-bucket/media"}), options),
            more,
        )
    };
    let url = format!("http://{}", server.address);
    cluster.assert_all_refused(
        "shop",
        &[
            (
                volume("open", json!({}), &[]),
                "an administrator must name the server",
            ),
            (
                volume("other", json!({}), &["endpoint=http://127.0.0.1:1".into()]),
                "names another server",
            ),
        ],
    );
    for (name, options, flags) in [
        ("new", json!({"endpoint": url}), vec![]),
        ("old", json!({}), vec![format!("endpoint={url}")]),
    ] {
        let pod = cluster.run(name, &[volume(name, options, &flags)]);
        assert_eq!(pod.exec("cat data/file"), "static");
        pod.delete();
    }
    cluster
        .api
        .secret("login", server.config("chunk_size = 5G"));
    cluster.assert_all_refused(
        "shop",
        &[(
            volume("greedy", json!({"endpoint": url}), &[]),
            "may be up to 128M",
        )],
    );
}

#[test]
fn a_secret_from_windows_with_harmless_settings_and_a_ca_works() {
    let cluster = private_cluster();
    let (driver, mut server) = start(&cluster);
    let login = ["s3", "--auth-key", &format!("my-key-id,{SECRET_KEY}")];
    let authority = serve_with_tls(&cluster, &mut server, &login);
    let config = format!(
        "\u{feff}[store]\r\ntype = s3\r\nprovider = Other\r\nendpoint = https://{}\r\naccess_key_id = my-key-id\r\n\
         secret_access_key = {SECRET_KEY}\r\nchunk_size = 64M\r\nupload_concurrency = 16\r\n",
        server.address
    );
    let volume = bucket(
        &cluster,
        "login",
        &driver,
        json!({"remote": "store:my-bucket/media"}),
        None,
    );
    cluster
        .api
        .secret("storage/login", json!({"rclone.conf": config}));
    let pod = cluster.launch("user", &[volume]);
    pod.event("put its CA in the Secret as ca.crt");
    cluster
        .api
        .secret("storage/login", json!({"ca.crt": authority}));
    let pod = pod.running();
    pod.exec("echo new >data/new");
    pod.event("it keeps no empty folder");
    pod.delete();
    assert_eq!(server.read("media/new"), "new\n");
}

/// rclone's own server keeps no versions, so this one has a bucket with one object in two versions.
#[test]
fn delete_leaves_the_old_versions_of_a_bucket() {
    let cluster = private_cluster();
    let (_driver, server) = start(&cluster);
    let (runtime, deleted) = (
        cluster.nodes[0].process.runtime(),
        Arc::new(Mutex::new(vec![])),
    );
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let config = server.config(&format!(
        "endpoint = http://{}",
        listener.local_addr().unwrap()
    ));
    let log = deleted.clone();
    let answer = async move |request: axum::extract::Request| {
        let (query, log) = (
            request.uri().query().unwrap_or_default(),
            &mut *log.lock().unwrap(),
        );
        let object =
            "<Key>pvc-1/file</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>";
        let body = match request.method().as_str() {
            "HEAD" => return (StatusCode::NOT_FOUND, String::new()),
            "DELETE" => {
                log.push(request.uri().to_string());
                String::new()
            }
            _ if query.contains("versioning") => {
                "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>".into()
            }
            _ if query.contains("versions") => format!(
                "<ListVersionsResult><Version>{object}<VersionId>old</VersionId></Version></ListVersionsResult>"
            ),
            _ if log.is_empty() => {
                format!("<ListBucketResult><Contents>{object}</Contents></ListBucketResult>")
            }
            _ => "<ListBucketResult/>".into(),
        };
        (StatusCode::OK, body)
    };
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    cluster.api.secret("storage/login", config);
    let annotations = json!({
        "pv.kubernetes.io/provisioned-by": FLEX_CSI_DRIVER,
        "volume.kubernetes.io/provisioner-deletion-secret-namespace": "storage",
        "volume.kubernetes.io/provisioner-deletion-secret-name": "login",
    });
    let attributes = json!({"flexor.dev/driver": "example/bucket", "remote": "store:my-bucket", "folder": "pvc-1"});
    let spec = json!({
        "csi": {"driver": FLEX_CSI_DRIVER, "volumeHandle": "pvc-1", "volumeAttributes": attributes},
        "claimRef": {"namespace": "shop", "name": "data", "uid": "1"},
        "persistentVolumeReclaimPolicy": "Delete",
    });
    let (api, path) = (&cluster.api, "persistentvolumes/pvc-1");
    let volume = api.apply(path, json!({"metadata": {"annotations": annotations}, "spec": spec, "status": {"phase": "Released"}}));
    let mark = format!("{}/1", volume["metadata"]["uid"].as_str().unwrap());
    api.apply(
        path,
        json!({"metadata": {"annotations": {SEEN_ANNOTATION: mark}}}),
    );
    becomes(|| api.get(path), Value::Null);
    assert_eq!(
        *deleted.lock().unwrap(),
        ["/my-bucket/pvc-1/file?x-id=DeleteObject"]
    );
}
