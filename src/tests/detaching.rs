//! Drivers that fail to unmount or detach a device, and devices that must stay for now.

use std::fs;

use serde_json::json;

use super::{
    kubelet::{DISK, claimed},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};

const IN_MEMORY: &str =
    r#"attach|waitforattach) ok ;; mountdevice) try mount -t tmpfs own "$2"; ok ;;"#;

#[test]
fn a_failed_detach_passes_on_a_bare_success_from_isattached_only_if_that_can_mean_no() {
    let cluster = private_cluster();
    let start = |name: &str, branches: &str| {
        let script = cluster.script(&format!("{IN_MEMORY} {branches}"), DISK);
        let driver = cluster
            .declare(name, &script, json!({"timeoutSeconds": 10}))
            .ready();
        let pod = cluster.run(name, &[driver.inline("data", json!({}))]);
        pod.terminate();
        (driver, pod)
    };
    let (_slow, timed_out) = start(
        "slow",
        r#"isattached) ok ;; detach) mkdir "$home/begun" && sleep 999; fail "not attached" ;;"#,
    );
    let (_late, reported_attached) = start(
        "late",
        r#"isattached) mkdir "$home/asked" && ok '"attached":true'; ok ;; detach) fail "not done" ;;"#,
    );
    [timed_out, reported_attached].iter().for_each(Pod::delete);
    let (stub, held) = start(
        "stub",
        r#"isattached) ok ;; detach) [ -e "$home/free" ] || fail busy; ok ;;"#,
    );
    until(|| stub.calls_of("detach").len(), |calls| *calls >= 3);
    assert_ne!(cluster.nodes[0].records(&held.id.uid), Vec::<String>::new());
    fs::write(stub.home("free"), "").unwrap();
    held.delete();
}

#[test]
fn an_inline_device_that_stays_holds_no_pod_and_goes_when_its_driver_is_mended() {
    let cluster = private_cluster();
    let repaired_script = cluster.script(&format!("{IN_MEMORY} detach) ok ;;"), DISK);
    let mounted = cluster.install_disk(
        "mounted",
        &format!("{IN_MEMORY} unmountdevice) fail 'no device' ;;"),
    );
    let branches = r#"detach) fail "no such call" ;; isattached) unsupported ;;
        mount) mkdir "$home/tried" && fail "not yet"; unsupported ;;"#;
    let attached = cluster.install_disk("attached", &format!("{IN_MEMORY} {branches}"));
    let pods = [("mounted", &mounted), ("attached", &attached)]
        .map(|(name, driver)| cluster.launch(name, &[driver.inline("data", json!({}))]))
        .map(Pod::running);
    assert_eq!(
        attached.calls_of("attach").len(),
        2,
        "a mount is tried again though it was never undone"
    );
    pods[0].exec("echo unflushed >data/file");

    pods.iter().for_each(Pod::end);
    assert_has(&pods[0].event("FailedUnmount"), "no device");
    for (driver, cause) in [(&mounted, "no device"), (&attached, "no such call")] {
        assert_has(&driver.event("FailedUnmountDevice"), cause);
    }
    let folder = &mounted.calls_of("unmountdevice")[0][2];
    assert_eq!(
        cluster.nodes[0].run(&format!("cat {folder}/file")),
        "unflushed"
    );
    assert_eq!(mounted.calls_of("detach").len(), 0);

    [&mounted, &attached]
        .iter()
        .for_each(|driver| driver.edit(json!({"source": {"script": repaired_script}})));
    pods.iter().for_each(Pod::delete);
    assert_eq!(mounted.calls_of("detach").len(), 1);
}

#[test]
fn a_persistent_volume_is_not_detached_under_an_inline_volume_of_its_name() {
    let cluster = private_cluster();
    let driver = cluster.install_disk(
        "disk",
        &format!("{IN_MEMORY} detach) ok ;; isattached) unsupported ;;"),
    );
    let claim = cluster.claim("pv", &driver, "8Mi", json!({}));
    let persistent = cluster.run("persistent", &[claimed("data", &claim)]);
    let inline = cluster.run("inline", &[driver.inline(&claim, json!({}))]);
    cluster.assert_all_refused(
        "neighbour",
        &[(
            driver.inline(&claim, json!({})),
            "give the volume another name",
        )],
    );
    persistent.delete();
    driver.event("the pod shop/inline");
    assert_eq!(driver.calls_of("detach").len(), 0);
    inline.delete();
    becomes(|| cluster.api.list("volumeattachments").len(), 0);
    assert_eq!(driver.calls_of("detach").len(), 1);
}
