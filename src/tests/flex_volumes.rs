//! Flex volumes with real drivers and real mounts.

use std::fs;

use serde_json::json;

use super::{
    cluster::Cluster,
    pod::{Pod, private_cluster},
    waiting::assert_has,
};
use crate::{
    host::mountinfo,
    protocol::options::Secrets,
    volumes::{entry::State, request::Plugin},
};

fn publish(cluster: &Cluster, pod: &Pod, secrets: Secrets) -> Result<(), String> {
    pod.publish(
        &cluster.nodes[0],
        Plugin::Flex,
        "data",
        json!({"flexor.dev/driver": "example/share"}),
        secrets,
    )
}

#[test]
fn a_reply_is_found_amid_noise_on_either_stream() {
    let cluster = private_cluster();
    let noisy = r#"mount) echo 'warning: {old}' >&2; mount --bind "$home/data" "$2"; head -c 30000000 /dev/zero | tr '\0' x; echo
                          echo '{"Status": "Success", "MESSAGE": "done"}' >&2; echo bye; exit 0 ;;"#;
    let (driver, pod) = (
        cluster.install("share", noisy),
        Pod::create(&cluster, json!([])),
    );
    publish(&cluster, &pod, Secrets::default()).unwrap();
    assert_eq!(driver.calls(), "node1:mount");
}

#[test]
fn a_failing_unmount_keeps_the_volume_tells_the_pod_and_hides_secrets() {
    let cluster = private_cluster();
    let refuses = r#"unmount) [ -e "$home/may-unmount" ] || fail "hunter2 is busy" ;;"#;
    let (driver, pod, node) = (
        cluster.install("share", refuses),
        Pod::create(&cluster, json!([])),
        &cluster.nodes[0],
    );
    publish(
        &cluster,
        &pod,
        Secrets([("password".to_owned(), b"hunter2".to_vec())].into()),
    )
    .unwrap();
    fs::write(pod.target("data").join("file"), "kept").unwrap();

    assert_has(
        &pod.unpublish(node, Plugin::Flex, "data").unwrap_err(),
        "[redacted] is busy",
    );
    assert_has(&pod.event("FailedUnmount"), "[redacted] is busy");
    assert_eq!(node.volumes.list()[0].state, State::Unmounting);

    fs::write(driver.home("may-unmount"), "").unwrap();
    pod.unpublish(node, Plugin::Flex, "data").unwrap();
    assert!(node.volumes.list().is_empty() && mountinfo::under(&node.root).unwrap().is_empty());
    assert_eq!(
        fs::read_to_string(driver.home("data/file")).unwrap(),
        "kept"
    );
}
