//! Live volumes on a real tmpfs, fed by the mock API server.

use std::{fs, os::unix::fs::MetadataExt};

use base64::{Engine, prelude::BASE64_STANDARD};
use flexor_api::LIVE_CSI_DRIVER;
use serde_json::{Value, json};

use super::{
    cluster::Cluster,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes},
};
use crate::volumes::request::Plugin;

/// A pod whose live volume `config` is mounted, with these sources.
pub fn pod_with(cluster: &Cluster, sources: Value) -> Pod {
    let attributes = json!({"sourceVolume": "source"});
    let live = json!({"name": "config", "csi": {"driver": LIVE_CSI_DRIVER, "volumeAttributes": attributes}});
    let pod = Pod::create(
        cluster,
        json!([live, {"name": "source", "projected": {"sources": sources}}]),
    );
    pod.publish(
        &cluster.nodes[0],
        Plugin::Live,
        "config",
        attributes,
        Default::default(),
    )
    .unwrap();
    pod
}

pub fn set_map(cluster: &Cluster, data: Value) {
    cluster
        .api
        .apply("configmaps/shop/app", json!({"data": data}));
}

fn set_secret(cluster: &Cluster, key: &str, value: &str) {
    cluster.api.apply(
        "secrets/shop/db",
        json!({"data": {key: BASE64_STANDARD.encode(value)}}),
    );
}

fn app_and_db(cluster: &Cluster) -> Pod {
    set_map(cluster, json!({"color": "red"}));
    set_secret(cluster, "password", "first");
    pod_with(
        cluster,
        json!([{"configMap": {"name": "app"}}, {"secret": {"name": "db"}}]),
    )
}

#[test]
fn a_missing_source_keeps_its_files_freezes_nothing_and_is_one_event() {
    let cluster = private_cluster();
    let pod = app_and_db(&cluster);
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
    let pod = app_and_db(&cluster);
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
    let (pod, node) = (app_and_db(&cluster), &cluster.nodes[0]);
    assert_eq!(node.volumes.list().len(), 1);
    pod.unpublish(node, Plugin::Live, "config").unwrap();
    assert!(node.volumes.list().is_empty() && !pod.target("config").exists());
    assert_eq!(
        fs::read_dir(node.root.join("state/volumes"))
            .unwrap()
            .count(),
        0
    );
}
