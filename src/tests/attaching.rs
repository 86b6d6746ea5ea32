//! A VolumeAttachment's way from the controller to a driver and back.

use std::fs;

use flexor_api::FLEX_CSI_DRIVER;
use serde_json::{Value, json};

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

#[test]
fn a_stale_cache_detaches_nothing() {
    let cluster = Cluster::start();
    let (api, branches) = (&cluster.api, r#"init | attach | detach) ok ;;"#);
    let driver = cluster
        .declare("disk", &cluster.script(branches, "unsupported"), json!({}))
        .ready();
    let attach = |name: &str, node: &str| {
        let csi = json!({"driver": FLEX_CSI_DRIVER, "volumeHandle": name, "volumeAttributes": {"flexor.dev/driver": "example/disk"}});
        api.apply(
            &format!("persistentvolumes/{name}"),
            json!({"spec": {"csi": csi, "accessModes": ["ReadWriteOnce"]}}),
        );
        let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": node, "source": {"persistentVolumeName": name}});
        let path = format!("volumeattachments/{name}");
        api.apply(&path, json!({"spec": spec, "status": {"attached": false}}));
        becomes(|| api.get(&path)["status"]["attached"].take(), true);
    };
    attach("kept", "node1");
    attach("freed", "node1");
    // No node can make the call for now.
    let taint =
        json!({"spec": {"taints": [{"key": flexor_api::OUT_OF_SERVICE, "effect": "NoExecute"}]}});
    ["node1", "node2"]
        .iter()
        .for_each(|node| drop(api.apply(&format!("nodes/{node}"), taint.clone())));
    // The old controller could see the next deletion before the taints, since each kind has its own watch.
    cluster.restart_controller();
    let has_error = |name: &str| {
        api.get(&format!("volumeattachments/{name}"))["status"]["detachError"].is_object()
    };
    api.delete("volumeattachments/freed");
    becomes(|| has_error("freed"), true);
    let backup = api.back_up();
    api.delete("volumeattachments/kept");
    becomes(|| has_error("kept"), true);

    api.restore_only(backup, &["volumeattachments"]);
    api.apply("nodes/node2", json!({"spec": {"taints": []}}));
    becomes(|| api.get("volumeattachments/freed"), Value::Null);
    api.restart();
    attach("later", "node2");
    assert_eq!(driver.calls().matches("detach").count(), 1);
}

#[test]
fn a_new_leader_knows_that_a_lost_node_may_still_write_to_a_volume() {
    let cluster = Cluster::start();
    let _driver = cluster
        .declare_commands("share", json!({"mount": "false"}), json!({}))
        .ready();
    let csi = json!({"driver": FLEX_CSI_DRIVER, "volumeHandle": "handle", "volumeAttributes": {"flexor.dev/driver": "example/share"}});
    let spec = json!({"csi": csi, "accessModes": ["ReadWriteOnce"]});
    cluster
        .api
        .apply("persistentvolumes/pv", json!({"spec": spec}));
    let attach = |node: &str| {
        let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": node, "source": {"persistentVolumeName": "pv"}});
        let attachment = json!({"spec": spec, "status": {"attached": false}});
        cluster
            .api
            .apply(&format!("volumeattachments/{node}"), attachment);
    };
    let set_in_use = |volumes: Value| {
        cluster
            .api
            .apply("nodes/node1", json!({"status": {"volumesInUse": volumes}}));
    };
    let writer = || {
        cluster.api.get("persistentvolumes/pv")["metadata"]["annotations"]["flexor.dev/writer-node"]
            .take()
    };
    set_in_use(json!([format!(
        "kubernetes.io/csi/{FLEX_CSI_DRIVER}^handle"
    )]));
    // A new leader lists the Nodes, so it has seen that change.
    cluster.restart_controller();
    attach("node1");
    becomes(writer, json!("node1"));

    cluster.api.delete("volumeattachments/node1");
    cluster.restart_controller();
    attach("node2");
    let status = || cluster.api.get("volumeattachments/node2")["status"].take();
    until(status, |status| {
        status.to_string().contains("may still be mounted on node1")
    });
    set_in_use(json!([]));
    until(status, |status| status["attached"] == true);
    becomes(writer, json!("node2"));
    cluster.api.delete("volumeattachments/node2");
    becomes(writer, Value::Null);
}
