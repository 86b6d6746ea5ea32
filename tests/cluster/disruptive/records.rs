//! Tests records that are lost, corrupt or from a newer version, orphaned volumes, and a full disk.

use std::fs;

use super::*;
use crate::{
    csi,
    disks::{MOUNTS_IN_SUBFOLDER, wait_until_released},
    live::app_and_db,
};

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
fn a_mount_beneath_the_device_folder_is_undone_without_its_record() {
    let case = Case::exclusive("beneath");
    let driver = case.install("disk", MOUNTS_IN_SUBFOLDER, DISK);
    let pod = case.run("user", NODE2, &[driver.inline("data", json!({}))]);
    while_agent_is_stopped(NODE2, || {
        drop(NODE2.run(&format!("rm {}", NODE2.records(&pod.uid).join(" "))))
    });
    pod.delete();
    assert_has(&driver.sequence(), "unmount unmountdevice detach");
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

#[test]
fn a_full_disk_refuses_what_is_new_and_harms_nothing_that_is_there() {
    let case = Case::exclusive("full-disk");
    let shrink = "for folder in drivers volumes; do cd /var/lib/flexor; mkdir -p $folder; cp -a $folder /run/; mount -t tmpfs -o size=1m small $folder; cp -a /run/$folder .; done";
    let restore = "for folder in drivers volumes; do cd /var/lib/flexor; rm -rf /run/$folder $folder/filler; cp -a $folder /run/; umount -l $folder; rm -r $folder; mv /run/$folder .; done";
    let _small = Undo::after(NODE1, shrink, restore);
    let driver = case.install("share", "", BIND);
    let volumes = [
        &app_and_db(&case, json!({}))[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let [stays, leaves] = ["stays", "leaves"]
        .map(|name| case.launch(name, NODE1, &volumes, json!({})))
        .map(Pod::running);
    let fillers = ["drivers", "volumes"]
        .map(|folder| NODE1.path(&format!("/var/lib/flexor/{folder}/filler")));
    fillers
        .iter()
        .for_each(|filler| drop(fs::write(filler, vec![0; 1 << 20]).unwrap_err()));

    driver.edit(json!({"source": {"script": script("# new", BIND)}}));
    assert_has(&driver.message("InstallFailed"), "No space left");
    let late = case.launch("late", NODE1, &volumes, json!({}));
    late.event("No space left");
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    stays.shows("/config/color", "green");
    leaves.delete();
    assert_eq!(
        NODE1.read(&driver.file_on(NODE1)).unwrap(),
        script("", BIND)
    );

    fillers
        .iter()
        .for_each(|filler| fs::remove_file(filler).unwrap());
    driver.reports("Probed");
    let late = late.running();
    api::delete("Pod", &case.name, "");
    [stays, late].into_iter().for_each(Pod::delete);
}
