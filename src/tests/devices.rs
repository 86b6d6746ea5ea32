//! Attached devices, and the pods on a node that share them.

use serde_json::json;

use super::{
    kubelet::{claimed, read_only},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};

/// Branches for a driver that mounts its device beneath the device folder.
pub const MOUNTS_IN_SUBFOLDER: &str = r#"attach|waitforattach|detach) ok ;; isattached) unsupported ;;
    mountdevice) mkdir -p "$2/disk"; try mount -t tmpfs own "$2/disk"; echo "$2/disk" >"$home/device"; ok ;;
    unmountdevice) try umount "$2/disk"; rmdir "$2/disk"; ok ;;
    mount) try mount --bind "$(cat "$home/device")" "$2"; ok ;;"#;

#[test]
fn two_inline_volumes_of_one_name_have_their_own_device_folders() {
    let cluster = private_cluster();
    let branches =
        r#"attach|waitforattach|detach) ok ;; mountdevice) try mount -t tmpfs own "$2"; ok ;;"#;
    let driver = cluster.install_disk("disk", branches);
    let pods = ["a", "b"].map(|name| cluster.run(name, &[driver.inline("data", json!({}))]));
    pods.iter()
        .for_each(|pod| drop(pod.exec(&format!("touch data/{}", pod.id.name))));
    for (detaches, pod) in pods.into_iter().enumerate() {
        assert_eq!(pod.exec("ls data"), pod.id.name);
        pod.delete();
        assert_eq!(driver.calls_of("detach").len(), detaches);
    }
}

#[test]
fn a_mount_beneath_the_device_folder_is_made_again_when_gone_and_undone_before_the_detach() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", MOUNTS_IN_SUBFOLDER);
    let volumes = [claimed(
        "data",
        &cluster.claim("pv", &driver, "8Mi", json!({})),
    )];
    let first = cluster.run("first", &volumes);
    cluster.nodes[0].run(&format!("umount {}", driver.read("device")));
    let second = cluster.run("second", &volumes);
    assert_eq!(second.exec("stat -fc %T data"), "tmpfs");
    [first, second].iter().for_each(Pod::delete);
    let calls = until(|| driver.sequence(), |calls| calls.contains(" detach"));
    assert_has(&calls, "unmount unmountdevice detach");
}

#[test]
fn pods_on_one_node_share_a_device_and_each_has_its_own_access() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let claim = cluster.claim("pv", &driver, "16Mi", json!({}));
    cluster.nodes[0].run(&format!(
        "mkfs.ext4 -q {} 16M",
        driver.home(&format!("{claim}.img")).display()
    ));
    let reader = cluster.run("reader", &[read_only(claimed("data", &claim))]);
    let writer = cluster.run("writer", &[claimed("data", &claim)]);
    writer.exec("echo shared >data/file");
    writer.delete();
    reader.shows("data/file", "shared");
    assert_has(&reader.try_exec("touch data/new").unwrap_err(), "Read-only");
    assert_eq!(driver.calls_of("mountdevice").len(), 1);
    reader.delete();
    cluster.wait_until_released(&driver, &claim);
}

#[test]
fn a_persistent_volume_that_cannot_work_says_why() {
    let cluster = private_cluster();
    let (plain, refusing) = (
        cluster.install("share", ""),
        cluster.install_disk("refusing", "attach) fail 'quota exceeded' ;; isattached) unsupported ;; expandvolume) fail 'too big' ;;"),
    );
    let self_mounting =
        cluster.install_disk("own", r#"mountdevice) try mount -t tmpfs own "$2"; ok ;;"#);
    let faults = [
        (
            "options",
            &plain,
            json!({"mountOptions": ["noatime"]}),
            "mountOptions cannot be applied",
        ),
        (
            "own",
            &self_mounting,
            json!({"mountOptions": ["noatime"]}),
            "mountOptions cannot be applied",
        ),
        (
            "unknown",
            &plain,
            json!({"csi": {"volumeAttributes": {"flexor.dev/driver": "no/such"}}}),
            "unknown driver no/such",
        ),
        (
            "misnamed",
            &plain,
            json!({"csi": {"volumeAttributes": {"flexor.dev/driver": plain.name}}}),
            "set flexor.dev/driver to example/share",
        ),
        (
            "reserved",
            &plain,
            json!({"csi": {"volumeAttributes": {"kubernetes.io/x": ""}}}),
            "is reserved",
        ),
        ("refused", &refusing, json!({}), "quota exceeded"),
    ];
    let pods = faults.map(|(name, driver, more, cause)| {
        (
            cluster.launch(
                name,
                &[claimed("data", &cluster.claim(name, driver, "8Mi", more))],
            ),
            cause,
        )
    });
    pods.iter().for_each(|(pod, cause)| drop(pod.event(cause)));
    let path = "persistentvolumeclaims/shop/refused";
    let claim = cluster.api.apply(
        path,
        json!({"spec": {"resources": {"requests": {"storage": "1Ti"}}}}),
    );
    let uid = claim["metadata"]["uid"].as_str().unwrap();
    assert_has(&cluster.api.event(uid, "VolumeResizeFailed"), "too big");
    assert_has(
        &cluster.api.get(path)["status"]["conditions"].to_string(),
        "too big",
    );
    until(
        || refusing.get()["status"]["warnings"].to_string(),
        |warnings| warnings.contains("shop/refused") && warnings.contains("too big"),
    );
    pods.iter().for_each(|(pod, _)| pod.delete());
    becomes(|| cluster.api.list("volumeattachments").len(), 0);
}

#[test]
fn a_device_that_was_attached_again_is_known_by_its_new_name() {
    let cluster = private_cluster();
    let branches = r#"attach) echo >>"$home/attaches"; ok "\"device\":\"/dev/disk$(wc -l <"$home/attaches")\"" ;;
                      isattached) if [ "$(wc -l <"$home/attaches")" = 1 ]; then ok '"attached":false'; else ok '"attached":true'; fi ;;
                      mountdevice) [ -e "$home/failed-once" ] || { touch "$home/failed-once"; fail busy; }; try mount -t tmpfs own "$2"; ok ;;
                      detach) ok ;;"#;
    let driver = cluster.install_disk("disk", branches);
    cluster
        .run(
            "user",
            &[claimed(
                "data",
                &cluster.claim("pv", &driver, "8Mi", json!({})),
            )],
        )
        .delete();
    assert_eq!(
        driver
            .calls_of("mountdevice")
            .iter()
            .map(|call| &call[3])
            .collect::<Vec<_>>(),
        ["/dev/disk2"; 2]
    );
}

#[test]
fn a_device_mount_that_a_reader_made_or_that_died_is_made_anew_for_the_next_pod() {
    let cluster = private_cluster();
    let branches = r#"attach|waitforattach|detach) ok ;; isattached) unsupported ;;
                      mountdevice) bindfs -f -o "$(option "$4" kubernetes.io/readwrite)" "$home/data" "$2" >/dev/null 2>&1 &
                                   echo $! >"$home/pid"; until mountpoint -q "$2"; do sleep 0.02; done; ok ;;"#;
    let driver = cluster.install_disk("disk", branches);
    let claim = cluster.claim("pv", &driver, "8Mi", json!({}));
    let reader = cluster.run("reader", &[read_only(claimed("data", &claim))]);
    let writer = cluster.launch("writer", &[claimed("data", &claim)]);
    writer.event("wait for that pod to end");
    reader.delete();
    let writer = writer.running();
    writer.exec("echo kept >data/file");

    cluster.nodes[0].run(&format!("kill -KILL {}", driver.read("pid")));
    let next = cluster.launch("next", &[claimed("data", &claim)]);
    next.event("has died under");
    writer.delete();
    next.running().shows("data/file", "kept");
}

#[test]
fn attach_runs_again_if_its_device_has_become_another_disk() {
    let cluster = private_cluster();
    let attach = r#"truncate -s 8M @HOME@/disk.img; echo "device=$(losetup --find --show --nooverlap @HOME@/disk.img)" >"$FLEXOR_OUTPUT"; echo . >>@HOME@/calls"#;
    let detach = "losetup -nO NAME -j @HOME@/disk.img | xargs -r losetup -d";
    let driver = cluster
        .declare_commands(
            "disk",
            json!({"attach": attach, "detach": detach}),
            json!({}),
        )
        .ready();
    // A volume with no Secret yet is attached, but is not mounted.
    let secret = json!({"csi": {"nodePublishSecretRef": {"name": "late", "namespace": "shop"}}});
    let volume = cluster.claim("pv", &driver, "8Mi", secret);
    let pod = cluster.launch("user", &[claimed("data", &volume)]);
    pod.event("failed to find the secret");
    cluster.nodes[0].run(&detach.replace("@HOME@/", driver.home("").to_str().unwrap()));
    cluster.api.apply("secrets/shop/late", json!({}));
    let pod = pod.running();
    assert_eq!(driver.read("calls"), ".\n.");
    pod.delete();
}
