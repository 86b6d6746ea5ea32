//! Live volumes on a real tmpfs, fed by the mock API server.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::{Value, json};

use super::{
    cluster::Cluster,
    kubelet::live,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes},
};

/// A pod whose live volume `config` is mounted, with these sources.
pub fn pod_with(cluster: &Cluster, sources: Value) -> Pod {
    let source = json!({"sources": sources});
    cluster.run("user", &live("config", "projected", source, json!({})))
}

pub fn set_map(cluster: &Cluster, data: Value) {
    cluster
        .api
        .apply("configmaps/shop/app", json!({"data": data}));
}

pub fn set_secret(cluster: &Cluster, key: &str, value: &str) {
    cluster.api.secret("db", json!({key: value}));
}

/// Creates the ConfigMap `app` and the Secret `db`, and returns a live volume `config` that shows both.
pub fn app_and_db(cluster: &Cluster, attributes: Value) -> [Value; 2] {
    set_map(cluster, json!({"color": "red"}));
    set_secret(cluster, "password", "first");
    let sources = json!([{"configMap": {"name": "app"}}, {"secret": {"name": "db"}}]);
    live(
        "config",
        "projected",
        json!({"sources": sources}),
        attributes,
    )
}

#[test]
fn a_missing_source_keeps_its_files_freezes_nothing_and_is_one_event() {
    let cluster = private_cluster();
    let pod = cluster.run("user", &app_and_db(&cluster, json!({})));
    cluster.delete("secrets/shop/db");
    assert_has(
        &pod.event("SourceMissing"),
        "the Secret \"db\" was not found",
    );
    for color in ["green", "blue", "grey"] {
        set_map(&cluster, json!({"color": color}));
        becomes(
            || [pod.read("config/color"), pod.read("config/password")],
            [color, "first"],
        );
    }
    set_secret(&cluster, "password", "back");
    becomes(|| pod.read("config/password"), "back");
    assert_eq!(pod.count_events("Source"), 1);
}

#[test]
fn optional_sources_and_keys_come_and_go() {
    let cluster = private_cluster();
    let items = json!([{"key": "a", "path": "dir/a"}, {"key": "b", "path": "b"}]);
    let pod = pod_with(
        &cluster,
        json!([{"configMap": {"name": "app", "optional": true, "items": items}}]),
    );
    let listing =
        || cluster.nodes[0].run(&format!("cd {}; echo *", pod.target("config").display()));
    assert_eq!(listing(), "*");
    set_map(&cluster, json!({"a": "1", "b": "2"}));
    becomes(listing, "b dir");
    set_map(&cluster, json!({"a": null}));
    becomes(listing, "b");
    cluster.delete("configmaps/shop/app");
    becomes(listing, "*");
    assert_eq!(pod.count_events("Source"), 0);
}

#[test]
fn a_later_source_can_change_a_mode_alone() {
    let cluster = private_cluster();
    set_map(&cluster, json!({"key": "same"}));
    let later = json!({"secret": {"name": "db", "optional": true, "items": [{"key": "key", "path": "key", "mode": 0o400}]}});
    let pod = pod_with(&cluster, json!([{"configMap": {"name": "app"}}, later]));
    let mode = || pod.target("config").join("key").metadata().unwrap().mode() & 0o777;
    assert_eq!(mode(), 0o644);
    set_secret(&cluster, "key", "same");
    becomes(mode, 0o400);
}

#[test]
fn a_full_tmpfs_keeps_the_last_generation_until_there_is_room() {
    let cluster = private_cluster();
    let pod = cluster.run("user", &app_and_db(&cluster, json!({})));
    let resize = |size| {
        cluster.nodes[0].run(&format!(
            "mount -o remount,size={size} {}",
            pod.target("config").display()
        ))
    };
    resize("16k");
    set_map(
        &cluster,
        json!({"color": "green", "large": "x".repeat(100_000)}),
    );
    assert_has(&pod.event("WriteFailed"), "No space left");
    assert_eq!(
        ["color", "large", "password"].map(|file| pod.read(&format!("config/{file}"))),
        ["red", "", "first"]
    );
    resize("1m");
    becomes(|| pod.read("config/color"), "green");
    assert_eq!(pod.count_events("WriteFailed"), 1);
}

#[test]
fn an_unpublished_volume_leaves_no_mount_record_or_row() {
    let cluster = private_cluster();
    let pod = cluster.run("user", &app_and_db(&cluster, json!({})));
    let node = &cluster.nodes[0];
    assert_eq!(node.volumes.list().len(), 1);
    pod.end();
    assert!(node.volumes.list().is_empty() && !pod.target("config").exists());
    assert_eq!(
        fs::read_dir(node.root.join("state/volumes"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn an_edit_to_metadata_writes_nothing() {
    let cluster = private_cluster();
    let items = json!([{"path": "all", "fieldRef": {"fieldPath": "metadata.labels"}}]);
    let labels = live("labels", "downwardAPI", json!({"items": items}), json!({}));
    let pod = cluster.run("user", &[app_and_db(&cluster, json!({})), labels].concat());
    let generation = pod.exec("readlink config/..data");
    for path in ["configmaps/shop/app", "secrets/shop/db", "pods/shop/user"] {
        cluster
            .api
            .apply(path, json!({"metadata": {"labels": {"edited": "yes"}}}));
    }
    pod.shows("labels/all", "edited=\"yes\"");
    assert_eq!(pod.exec("readlink config/..data"), generation);
}

#[test]
fn a_problem_that_comes_back_is_one_event_with_a_count() {
    let cluster = private_cluster();
    let pod = cluster.run("user", &app_and_db(&cluster, json!({})));
    for round in 1..=3 {
        cluster.delete("secrets/shop/db");
        becomes(|| pod.count_events("SourceMissing"), round);
        set_secret(&cluster, "password", &round.to_string());
        pod.shows("config/password", &round.to_string());
    }
    assert_eq!(pod.events("SourceMissing").len(), 1);
}
