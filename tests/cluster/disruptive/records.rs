//! Tests records that are lost, corrupt or from a newer version, and orphaned volumes.

use super::*;
use crate::{csi, disks::wait_until_released, live::app_and_db};

#[test]
fn every_kind_of_volume_is_removed_without_its_record() {
    let case = Case::exclusive("lost");
    let (share, disk) = (
        case.install("share", "", BIND),
        case.install("disk", "", DISK),
    );
    let config = app_and_db(&case, json!({}));
    let harms = [
        ("missing", "rm $file"),
        ("corrupt", "truncate -s 99 $file"),
        ("unreadable", "rm $file; mkdir $file"),
        ("newer", r#"sed -i 's/"version": 1/"version": 2/' $file"#),
    ];
    let pods = harms.map(|(name, _)| {
        let inline_disk = disk.inline(name, json!({"size": "8M"}));
        let others = [
            share.inline("share", json!({})),
            inline_disk,
            claimed("pv", &case.claim(name, &disk, "8Mi", json!({}))),
        ];
        case.launch(name, NODE2, &[&config[..], &others].concat(), json!({}))
    });
    let pods = pods.map(Pod::running);
    let records = |pod: &Pod| {
        [
            NODE2.records(&pod.uid),
            NODE2.records(&format!("mounts/{}-{}", case.name, pod.name)),
        ]
        .concat()
    };
    let newer = records(&pods[3]);
    while_agent_is_stopped(NODE2, || {
        for (pod, (_, harm)) in pods.iter().zip(harms) {
            assert_eq!(records(pod).len(), 6);
            records(pod)
                .iter()
                .for_each(|file| drop(NODE2.run(&format!("file={file}; {harm}"))));
        }
    });
    let contents = || {
        newer
            .iter()
            .map(|file| NODE2.read(file))
            .collect::<Vec<_>>()
    };
    let untouched = contents();
    let warning = || api::condition(&case.get("FlexNode", "node2"), "RecordsReadable");
    assert_has(
        &text(&until(warning, |warning| !warning.is_null())["message"]),
        "6 records",
    );

    case.edit("ConfigMap", "app", json!({"color": "green"}));
    pods.iter()
        .for_each(|pod| pod.shows("/config/color", "green"));
    pods[0].exec("echo precious >/share/marker");
    api::delete("Pod", &case.name, "");
    pods.iter().for_each(|pod| {
        becomes(
            || (pod.get(), NODE2.mounts(&pod.uid)),
            (Value::Null, vec![]),
        )
    });
    becomes(|| disk.calls_of("detach").len(), 8);
    assert_eq!(
        (contents(), share.read("data/marker").as_str()),
        (untouched, "precious")
    );
    NODE2.run(&format!("rm {}", newer.join(" ")));
    for pod in pods {
        [pod.name.clone(), format!("{}-{}", case.name, pod.name)]
            .iter()
            .for_each(|volume| wait_until_released(&disk, volume));
        pod.delete();
    }
    NODE2.crash_agent();
    becomes(warning, Value::Null);
    assert_eq!(NODE2.list("/var/lib/flexor/volumes"), Vec::<String>::new());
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
