//! A VolumeAttachment's way from the controller to a driver and back.

use std::fs;

use flexor_api::FLEX_CSI_DRIVER;
use serde_json::json;

use super::{
    cluster::Cluster,
    waiting::{assert_has, becomes, until},
};

#[test]
fn a_volume_is_attached_and_detached_on_its_node_and_a_failed_detach_keeps_the_attachment() {
    let cluster = Cluster::start();
    let branches = r#"init) ok ;; attach) ok '"device":"/dev/any"' ;; detach) [ -e "$home/may-detach" ] || fail busy; ok ;;"#;
    let driver = cluster
        .declare("disk", &cluster.script(branches, "unsupported"), json!({}))
        .ready();
    let csi = json!({"driver": FLEX_CSI_DRIVER, "volumeHandle": "handle", "volumeAttributes": {"flexor.dev/driver": "example/disk"}});
    cluster.api.apply(
        "persistentvolumes/pv",
        json!({"spec": {"csi": csi, "accessModes": ["ReadWriteOnce"]}}),
    );
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "node2", "source": {"persistentVolumeName": "pv"}});
    cluster.api.apply(
        "volumeattachments/va",
        json!({"spec": spec, "status": {"attached": false}}),
    );
    let status = || cluster.api.get("volumeattachments/va")["status"].take();
    assert_eq!(
        until(status, |status| status["attached"] == true)["attachmentMetadata"]["device"],
        "/dev/any"
    );
    assert_eq!(driver.calls(), "node2:getvolumename node2:attach");

    cluster.api.delete("volumeattachments/va");
    assert_has(
        &until(status, |status| status["detachError"].is_object()).to_string(),
        "busy",
    );
    assert_eq!(cluster.nodes[1].volumes.list()[0].volume, "pv");
    fs::write(driver.home("may-detach"), "").unwrap();
    becomes(
        || (status().is_null(), cluster.nodes[1].volumes.list().len()),
        (true, 0),
    );
}
