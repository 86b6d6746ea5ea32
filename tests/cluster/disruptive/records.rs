//! Tests lost records and orphaned volumes. `src/tests/restarts.rs` also has records that are corrupt or newer.

use super::*;
use crate::{csi, disks::wait_until_released, live::app_and_db};

#[test]
fn lost_records_are_rebuilt_from_the_kubelets_own_files() {
    let case = Case::exclusive("lost");
    let disk = case.install("disk", "", DISK);
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    let disks = [
        disk.inline("own", json!({"size": "8M"})),
        claimed("pv", &claim),
    ];
    let pod = case.run(
        "user",
        NODE2,
        &[&app_and_db(&case, json!({}))[..], &disks].concat(),
    );
    while_agent_is_stopped(NODE2, || {
        let records = [
            NODE2.records(&pod.uid),
            NODE2.records(&format!("mounts/{claim}")),
        ]
        .concat();
        assert_eq!(records.len(), 5);
        NODE2.run(&format!("rm {}", records.join(" ")));
    });
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    pod.shows("/config/color", "green");
    pod.delete();
    for volume in ["own", &claim] {
        wait_until_released(&disk, volume);
    }
    assert_eq!(disk.calls_of("detach").len(), 2);
}

#[test]
fn an_abandoned_volume_is_cleaned_up_only_once_the_pods_are_known() {
    let case = Case::exclusive("orphan");
    let (driver, host) = (case.install("disk", "", DISK), case.run("host", NODE1, &[]));
    let kept = grpc::request(
        &host,
        "kept",
        json!({"flexor.dev/driver": driver.name, "size": "8M"}),
    );
    // This pod UID is unknown to both the API server and the kubelet.
    let gone = format!("{:08x}-0000-4000-8000-000000000000", fastrand::u32(..));
    let mut orphan = grpc::request(
        &host,
        "orphan",
        json!({"flexor.dev/driver": driver.name, "size": "8M", "csi.storage.k8s.io/pod.uid": gone}),
    );
    orphan.target_path = orphan.target_path.replace(&host.uid, &gone);
    [&kept, &orphan]
        .iter()
        .for_each(|request| grpc::publish(NODE1, csi::FLEX, request).unwrap());
    // Some drivers write such a file beside the mount folder. The agent must not treat it as a
    // volume.
    let note = format!(
        "/var/lib/flexor/pods/{}/volumes/{}/kept.json",
        host.uid,
        driver.folder()
    );
    NODE1.run(&format!("touch {note}"));
    {
        let _hidden = Undo::after(
            NODE1,
            "mv /etc/kubernetes/kubelet.conf /run/",
            "mv /run/kubelet.conf /etc/kubernetes/",
        );
        NODE1.crash_agent();
        until(
            || api::condition(&case.get("FlexNode", "node1"), "Ready"),
            |ready| text(&ready["message"]).contains("kubelet.conf"),
        );
        assert_eq!(driver.calls_of("unmount").len(), 0);
    }
    becomes(|| NODE1.traces(&gone), Vec::<String>::new());
    assert_eq!(
        (
            driver.read("orphan.img.node").as_str(),
            NODE1.mounts(&kept.target_path).len()
        ),
        ("", 1)
    );
    assert!(!NODE1.volumes("json").contains("kept.json"));
    NODE1.run(&format!("rm {note}"));
    grpc::unpublish(NODE1, csi::FLEX, &kept).unwrap();
}
