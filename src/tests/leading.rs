//! What must not stop the leader.

use std::time::Duration;

use flexor_api::FLEX_CSI_DRIVER;
use serde_json::json;

use super::{
    cluster::Cluster,
    mock_api::MockApi,
    node::NAMESPACE,
    waiting::{becomes, until},
};
use crate::controller;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_lease_is_renewed_while_the_reconcilers_thread_is_busy() {
    let api = MockApi::default();
    api.apply(
        "nodes/one",
        json!({"status": {"nodeInfo": {"operatingSystem": "linux"}}}),
    );
    let settings = controller::Settings {
        namespace: NAMESPACE.to_owned(),
        identity: "test".to_owned(),
        startup_taint: "flexor.dev/not-ready".to_owned(),
    };
    let renewed = || api.list("leases")[0]["spec"]["renewTime"].take();
    let long_pass = async {
        while api.get("flexnodes/one").is_null() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let first = renewed();
        // This blocks the thread that runs the reconcilers.
        until(renewed, |time| *time != first);
    };
    let leading = controller::run(api.client(), settings, long_pass);
    tokio::time::timeout(Duration::from_secs(90), leading)
        .await
        .unwrap();
}

/// Asks for a volume of `example/share` on node1.
fn attach(api: &MockApi, name: &str) {
    let csi = json!({"driver": FLEX_CSI_DRIVER, "volumeHandle": name, "volumeAttributes": {"flexor.dev/driver": "example/share"}});
    api.apply(
        &format!("persistentvolumes/{name}"),
        json!({"spec": {"csi": csi, "accessModes": ["ReadWriteOnce"]}}),
    );
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "node1", "source": {"persistentVolumeName": name}});
    api.apply(
        &format!("volumeattachments/{name}"),
        json!({"spec": spec, "status": {"attached": false}}),
    );
}

#[track_caller]
fn wait_until_attached(api: &MockApi, name: &str) {
    becomes(
        || api.get(&format!("volumeattachments/{name}"))["status"]["attached"].take(),
        true,
    );
}

#[test]
fn volumes_are_attached_while_a_kind_that_they_do_not_need_cannot_be_watched() {
    let cluster = Cluster::start();
    let commands = json!({"attach": "echo device=/dev/null >$FLEXOR_OUTPUT"});
    let _driver = cluster
        .declare_commands("share", commands, json!({}))
        .ready();
    for kind in [
        "flexor-root",
        "controllerrevisions",
        "storageclasses",
        "persistentvolumeclaims",
    ] {
        cluster.api.refuse(kind);
        cluster.restart_controller();
        attach(&cluster.api, &kind[..4]);
        wait_until_attached(&cluster.api, &kind[..4]);
    }
}

#[test]
fn a_write_that_keeps_failing_holds_up_no_other_volume_or_node() {
    let cluster = Cluster::start();
    let api = &cluster.api;
    api.refuse("/nodes/node2");
    let driver = cluster
        .declare_commands("share", json!({"mount": "false"}), json!({}))
        .ready();
    let is_labelled = |node| {
        api.get(node)["metadata"]["labels"][format!("ready.flexor.dev/{}", driver.name)] == "true"
    };
    assert_eq!(
        ["nodes/node1", "nodes/node2"].map(is_labelled),
        [true, false]
    );
    api.refuse("volumeattachments/refused");
    attach(api, "refused");
    until(
        || api.missed(),
        |paths| paths.iter().any(|path| path.contains("refused")),
    );
    attach(api, "other");
    wait_until_attached(api, "other");
    api.refuse(None);
    wait_until_attached(api, "refused");
    becomes(|| is_labelled("nodes/node2"), true);
}

#[test]
fn the_detaches_of_a_lost_node_are_spread_over_the_others() {
    let cluster = Cluster::start();
    let (api, names) = (
        &cluster.api,
        Vec::from_iter((0..40).map(|number| format!("v{number}"))),
    );
    let commands =
        json!({"attach": "false", "detach": r#"printf '%s\tdetach\n' "$NODE" >>@HOME@/calls"#});
    let driver = cluster
        .declare_commands("share", commands, json!({}))
        .ready();
    for name in &names {
        let volume = flexor_api::PersistentVolumeRef {
            name: name.clone(),
            handle: name.clone(),
            driver: "example/share".into(),
            ..Default::default()
        };
        let metadata = json!({
            "finalizers": [flexor_api::DETACH_FINALIZER],
            "annotations": {"flexor.dev/volume": json!(volume).to_string(), flexor_api::STOPPED_ANNOTATION: "released"},
        });
        let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "lost", "source": {"persistentVolumeName": name}});
        api.apply(
            &format!("volumeattachments/{name}"),
            json!({"metadata": metadata, "spec": spec, "status": {"attached": true}}),
        );
        api.delete(&format!("volumeattachments/{name}"));
    }
    becomes(
        || api.list("volumeattachments").len() + api.list("flextasks").len(),
        0,
    );
    let counts = ["node1:", "node2:"].map(|node| driver.calls().matches(node).count());
    assert!(
        !counts.contains(&0) && counts[0] + counts[1] == names.len(),
        "{counts:?}"
    );
}
