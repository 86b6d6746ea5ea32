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

#[test]
fn volumes_are_attached_while_the_pods_of_roots_cannot_be_watched() {
    let cluster = Cluster::start();
    let api = &cluster.api;
    api.refuse("flexor-root");
    cluster.restart_controller();
    let _driver = cluster
        .declare_commands("share", json!({"mount": "false"}), json!({}))
        .ready();
    let csi = json!({"driver": FLEX_CSI_DRIVER, "volumeHandle": "handle", "volumeAttributes": {"flexor.dev/driver": "example/share"}});
    api.apply(
        "persistentvolumes/pv",
        json!({"spec": {"csi": csi, "accessModes": ["ReadWriteOnce"]}}),
    );
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "node1", "source": {"persistentVolumeName": "pv"}});
    api.apply(
        "volumeattachments/va",
        json!({"spec": spec, "status": {"attached": false}}),
    );
    becomes(
        || api.get("volumeattachments/va")["status"]["attached"].take(),
        true,
    );
}
