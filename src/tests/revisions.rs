//! Which copy of a driver serves a node's volumes: an old revision, or Flexor's own copy when
//! the plugin folder cannot take one.

use std::fs;

use serde_json::json;

use super::{
    cluster::{BIND, Cluster},
    driver::Driver,
    kubelet::claimed,
    pod::private_cluster,
    waiting::{assert_has, becomes},
};

fn assert_serves_through_csi(cluster: &Cluster, driver: &Driver) {
    cluster
        .run("user", &[driver.inline("data", json!({}))])
        .delete();
}

#[test]
fn a_volume_is_unmounted_by_the_revision_that_mounted_it() {
    let cluster = private_cluster();
    let version = |number| {
        cluster.script(
            &format!("unmount) echo {number} >>\"$home/unmounted-by\" ;;"),
            BIND,
        )
    };
    let driver = cluster.declare("share", &version(1), json!({})).ready();
    let pod = cluster.run("user", &[driver.inline("data", json!({}))]);
    for number in 2..=5 {
        driver.edit(json!({"source": {"script": version(number)}}));
        driver.reports("Probed");
    }
    let stored = || cluster.nodes[0].run("ls -d state/drivers/*/example~share | wc -l");
    assert_eq!(stored(), "4");
    pod.delete();
    assert_eq!(driver.read("unmounted-by"), "1");
    becomes(stored, "3");
}

#[test]
fn a_node_that_is_no_longer_selected_keeps_the_driver_until_it_has_detached() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let claim = cluster.claim("pv", &driver, "8Mi", json!({}));
    let pod = cluster.run("user", &[claimed("data", &claim)]);
    driver.edit(json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node2"}}}));
    assert_eq!(driver.reports("Probed")["nodes"], "1/1");
    let labels = cluster.api.get("nodes/node1")["metadata"]["labels"].take();
    assert_eq!(labels.get("ready.flexor.dev/disk"), None);
    pod.delete();
    cluster.wait_until_released(&driver, &claim);
    let find =
        "find state/drivers state/installed state/serving plugins -name '*example~disk*' || :";
    becomes(|| cluster.nodes[0].run(find), "");
}

#[test]
fn a_foreign_file_is_reported_and_never_touched() {
    let cluster = private_cluster();
    let theirs = "#!/bin/sh\necho '{\"status\":\"Success\"}'";
    fs::write(cluster.nodes[0].root.join("theirs"), theirs).unwrap();
    cluster.nodes[0].run("install -D theirs plugins/example~share/share");
    let driver = cluster.declare("share", &cluster.script("", BIND), json!({}));
    let file = driver.file_on(&cluster.nodes[0]);
    assert_has(&driver.message("FileConflict"), file.to_str().unwrap());
    assert_serves_through_csi(&cluster, &driver);
    cluster.delete(&driver.path());
    assert_eq!(driver.installed()[0], theirs);
}

#[test]
fn a_read_only_or_noexec_folder_is_reported_and_csi_still_works() {
    let cluster = private_cluster();
    let (node, script) = (&cluster.nodes[0], cluster.script("", BIND));
    let restrict = |folder: &str, option: &str| {
        node.run(&format!("mkdir -p {folder}; mount --bind {folder} {folder}; mount -o remount,bind,{option} {folder}"))
    };
    for (option, reason) in [("ro", "PluginFolderReadOnly"), ("noexec", "NoExec")] {
        restrict("plugins", option);
        let driver = cluster.declare(option, &script, json!({}));
        assert_has(
            &driver.message(reason),
            node.root.join("plugins").to_str().unwrap(),
        );
        assert_serves_through_csi(&cluster, &driver);
        node.run("umount -l plugins");
        driver.reports("Probed");
    }
    restrict("state/drivers", "noexec");
    assert_has(
        &cluster
            .declare("store", &script, json!({}))
            .message("NoExec"),
        "--state-dir",
    );
}
