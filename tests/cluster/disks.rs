//! Tests attached volumes, with real filesystems on loop devices.

use crate::harness::{drivers::*, *};

/// Requests a larger size for the claim, and makes the kubelet sync the pod until the claim has
/// that size.
pub fn grow(case: &Case, pod: &Pod, claim: &str, size: &str) {
    grow_until(case, pod, claim, size, |status| {
        status["capacity"]["storage"] == size && status["conditions"].is_null()
    });
}

pub fn grow_until(
    case: &Case,
    pod: &Pod,
    claim: &str,
    size: &str,
    is_expected: impl Fn(&Value) -> bool,
) {
    case.patch(
        "PersistentVolumeClaim",
        claim,
        json!({"spec": {"resources": {"requests": {"storage": size}}}}),
    );
    let volume = case.bound(claim);
    becomes(
        || case.get("PersistentVolume", &volume)["spec"]["capacity"]["storage"].take(),
        size,
    );
    let synced = || {
        case.patch(
            "Pod",
            &pod.name,
            json!({"metadata": {"annotations": {"sync": fastrand::u32(..).to_string()}}}),
        );
        case.get("PersistentVolumeClaim", claim)["status"].take()
    };
    until(synced, is_expected);
}

/// Waits until the volume is attached nowhere, and nothing of it is left on the nodes.
#[track_caller]
pub fn wait_until_released(driver: &Driver, volume: &str) {
    becomes(|| driver.read(&format!("{volume}.img.node")), "");
    becomes(
        || NODES.map(|node| node.traces(volume)).concat(),
        Vec::<String>::new(),
    );
    becomes(
        || {
            NODE1.run(&format!(
                "losetup --associated {}",
                driver.home(&format!("{volume}.img")).display()
            ))
        },
        "",
    );
    assert!(!driver.home("attached-twice").exists());
}

/// Returns the size in MiB of the filesystem at a path in the pod.
pub fn mebibytes(pod: &Pod, path: &str) -> u32 {
    pod.exec(&format!("df -mP {path} | awk 'END {{ print $2 }}'"))
        .parse()
        .unwrap()
}

/// Runs a pod that uses the claim as the raw block device `/dev/disk`.
pub fn run_raw<'a>(case: &'a Case, name: &str, claim: &str, read_only: bool) -> Pod<'a> {
    let container = merged(
        case.container(&[]),
        json!({"volumeDevices": [{"name": "disk", "devicePath": "/dev/disk"}]}),
    );
    let volume = merged(
        claimed("disk", claim),
        json!({"persistentVolumeClaim": {"readOnly": read_only}}),
    );
    case.launch(
        name,
        NODE1,
        &[volume],
        json!({"spec": {"containers": [container]}}),
    )
    .running()
}

fn may_grow_ext4() -> bool {
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    u64::from_str_radix(
        &NODE2.run("awk '/^CapEff/ { print $2 }' /proc/self/status"),
        16,
    )
    .unwrap()
        & CAP_SYS_RESOURCE
        != 0
}

fn formats_grows_and_moves(fs_type: &str) {
    let case = Case::new(fs_type);
    let driver = case.install("disk", "", DISK);
    let claim = case.claim(
        "pv",
        &driver,
        "320Mi",
        json!({"csi": {"fsType": fs_type}, "mountOptions": ["noatime"]}),
    );
    let first = case.run("first", NODE1, &[claimed("data", &claim)]);
    let mount = first.exec("echo moved >/data/file; grep ' /data ' /proc/mounts");
    [fs_type, "noatime"]
        .iter()
        .for_each(|part| assert_has(&mount, part));

    let second = case.launch("second", NODE2, &[claimed("data", &claim)], json!({}));
    second.event("Multi-Attach");
    first.delete();
    let second = second.running();
    second.shows("/data/file", "moved");

    let grown = if fs_type != "ext4" || may_grow_ext4() {
        second
    } else {
        print_uncaptured(
            "NOT TESTED: ext4's online growth needs CAP_SYS_RESOURCE. It is grown at its next mount.",
        );
        grow_until(&case, &second, &claim, "640Mi", |status| {
            status.to_string().contains("resize2fs: Permission denied")
        });
        second.delete();
        wait_until_released(&driver, &claim);
        case.run("third", NODE2, &[claimed("data", &claim)])
    };
    grow(&case, &grown, &claim, "640Mi");
    assert!(mebibytes(&grown, "/data") > 500);
    grown.shows("/data/file", "moved");
    grown.delete();
    wait_until_released(&driver, &claim);
}

#[test]
fn ext4_is_formatted_grows_and_moves() {
    formats_grows_and_moves("ext4");
}

#[test]
fn xfs_is_formatted_grows_and_moves() {
    formats_grows_and_moves("xfs");
}

#[test]
fn btrfs_is_formatted_grows_and_moves() {
    formats_grows_and_moves("btrfs");
}

#[test]
fn a_filesystem_that_cannot_grow_shows_on_its_claim_and_its_flexdriver() {
    let case = Case::new("no-growth");
    let driver = case.install("disk", "expandfs) fail 'no room for inodes' ;;", DISK);
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
    let pod = case.run("user", NODE1, &[claimed("data", &claim)]);
    grow_until(&case, &pod, &claim, "16Mi", |_| {
        case.events(&claim).concat().contains("no room for inodes")
    });
    until(
        || driver.events(),
        |events| events.contains("no room for inodes"),
    );
    pod.delete();
}

#[test]
fn only_a_blank_writable_device_is_formatted() {
    let case = Case::new("blank");
    let driver = case.install("disk", "", DISK);
    let disks = [
        (
            "other",
            "mkfs.ext2 -q $image",
            false,
            "a filesystem of type ext2, not ext4",
        ),
        (
            "table",
            "echo 'label: gpt' | sfdisk -q $image",
            false,
            "a gpt partition table",
        ),
        (
            "raw",
            "echo precious | dd of=$image conv=notrunc status=none",
            false,
            "data of no known kind",
        ),
        ("blank", ":", true, "a read-only volume is never formatted"),
        (
            "damaged",
            "mkfs.ext4 -q $image; debugfs -w -R 'clri <2>' $image; debugfs -w -R 'ssv state 2' $image",
            false,
            "run fsck on it by hand",
        ),
    ];
    let sum = |name: &str| {
        NODE1.run(&format!(
            "cksum <{}",
            driver.home(&format!("{name}.img")).display()
        ))
    };
    let pods = disks.map(|(name, prepare, read_only, refusal)| {
        NODE1.run(&format!(
            "image={}; truncate -s 8M $image; {prepare}",
            driver.home(&format!("{name}.img")).display()
        ));
        let volume = merged(
            driver.inline(name, json!({})),
            json!({"csi": {"fsType": "ext4", "readOnly": read_only}}),
        );
        (
            sum(name),
            case.launch(name, NODE1, &[volume], json!({})),
            refusal,
        )
    });
    pods.iter()
        .for_each(|(_, pod, refusal)| drop(pod.event(refusal)));
    api::delete("Pod", &case.name, "");
    for (before, pod, _) in pods {
        let name = pod.name.clone();
        pod.delete();
        becomes(|| driver.read(&format!("{name}.img.node")), "");
        assert!(
            name == "damaged" || sum(&name) == before,
            "{name} was written to"
        );
    }
}

#[test]
fn two_inline_volumes_of_one_name_have_their_own_device_folders() {
    let case = Case::new("namesakes");
    let branches =
        r#"attach|waitforattach|detach) ok ;; mountdevice) try mount -t tmpfs own "$2"; ok ;;"#;
    let driver = case.install("disk", branches, DISK);
    let pods = ["a", "b"].map(|name| case.run(name, NODE1, &[driver.inline("data", json!({}))]));
    pods.iter()
        .for_each(|pod| drop(pod.exec(&format!("touch /data/{}", pod.name))));
    for (detaches, pod) in pods.into_iter().enumerate() {
        assert_eq!(pod.exec("ls /data"), pod.name);
        pod.delete();
        assert_eq!(driver.calls_of("detach").len(), detaches);
    }
}

/// Branches for a driver that mounts its device beneath the device folder.
pub const MOUNTS_IN_SUBFOLDER: &str = r#"attach|waitforattach|detach) ok ;; isattached) unsupported ;;
    mountdevice) mkdir -p "$2/disk"; try mount -t tmpfs own "$2/disk"; echo "$2/disk" >"$home/device"; ok ;;
    unmountdevice) try umount "$2/disk"; rmdir "$2/disk"; ok ;;
    mount) try mount --bind "$(cat "$home/device")" "$2"; ok ;;"#;

#[test]
fn a_mount_beneath_the_device_folder_is_made_again_when_gone_and_undone_before_the_detach() {
    let case = Case::new("beneath");
    let driver = case.install("disk", MOUNTS_IN_SUBFOLDER, DISK);
    let volumes = [claimed(
        "data",
        &case.claim("pv", &driver, "8Mi", json!({})),
    )];
    let first = case.run("first", NODE1, &volumes);
    NODE1.run(&format!("umount {}", driver.read("device")));
    let second = case.run("second", NODE1, &volumes);
    assert_eq!(second.exec("stat -fc %T /data"), "tmpfs");
    [first, second].into_iter().for_each(Pod::delete);
    let calls = until(|| driver.sequence(), |calls| calls.contains(" detach"));
    assert_has(&calls, "unmount unmountdevice detach");
}

#[test]
fn pods_on_one_node_share_a_device_and_each_has_its_own_access() {
    let case = Case::new("sharing");
    let driver = case.install("disk", "", DISK);
    let claim = case.claim("pv", &driver, "16Mi", json!({}));
    NODE1.run(&format!(
        "mkfs.ext4 -q {} 16M",
        driver.home(&format!("{claim}.img")).display()
    ));
    let reader = case.run("reader", NODE2, &[claimed_read_only("data", &claim)]);
    let writer = case.run("writer", NODE2, &[claimed("data", &claim)]);
    writer.exec("echo shared >/data/file");
    writer.delete();
    reader.shows("/data/file", "shared");
    assert_has(
        &reader.try_exec("touch /data/new").unwrap_err(),
        "Read-only",
    );
    assert_eq!(driver.calls_of("mountdevice").len(), 1);
    reader.delete();
    wait_until_released(&driver, &claim);
}

#[test]
fn a_block_volume_is_the_device_itself() {
    let case = Case::new("block");
    let file_as_device = r#"waitforattach) ok "\"device\":\"$home/$(option "$3" kubernetes.io/pvOrVolumeName).img\"" ;;"#;
    for (name, branches) in [("device", ""), ("file", file_as_device)] {
        let driver = case.install(name, branches, DISK);
        let claim = case.claim(name, &driver, "8Mi", json!({"volumeMode": "Block"}));
        let run =
            |role: &str, read_only| run_raw(&case, &format!("{name}-{role}"), &claim, read_only);
        let writer = run("writer", false);
        writer.exec("echo raw | dd of=/dev/disk conv=fsync");
        grow(&case, &writer, &claim, "16Mi");
        assert_eq!(writer.exec("wc -c </dev/disk"), (16 << 20).to_string());
        let reader = run("reader", true);
        assert_eq!(reader.exec("head -c 3 /dev/disk"), "raw");
        assert!(
            reader
                .try_exec("echo spoilt | dd of=/dev/disk conv=fsync")
                .is_err()
        );
        api::delete("Pod", &case.name, "");
        [writer, reader].into_iter().for_each(Pod::delete);
        wait_until_released(&driver, &claim);
        assert!(driver.calls_of("mountdevice").is_empty());
    }
}

#[test]
fn a_persistent_volume_that_cannot_work_says_why() {
    let case = Case::new("pv-faults");
    let (plain, refusing) = (
        case.install("share", "", BIND),
        case.install("refusing", "attach) fail 'quota exceeded' ;; isattached) unsupported ;; expandvolume) fail 'too big' ;;", DISK),
    );
    let self_mounting = case.install(
        "own",
        r#"mountdevice) try mount -t tmpfs own "$2"; ok ;;"#,
        DISK,
    );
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
            json!({"csi": {"volumeAttributes": {"flexor.dev/driver": plain.resource}}}),
            &format!("set flexor.dev/driver to {}", plain.name),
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
            case.launch(
                name,
                NODE1,
                &[claimed("data", &case.claim(name, driver, "8Mi", more))],
                json!({}),
            ),
            cause,
        )
    });
    pods.iter().for_each(|(pod, cause)| drop(pod.event(cause)));
    let claim = format!("{}-refused", case.name);
    case.patch(
        "PersistentVolumeClaim",
        &claim,
        json!({"spec": {"resources": {"requests": {"storage": "1Ti"}}}}),
    );
    assert_has(&case.event(&claim, "VolumeResizeFailed"), "too big");
    assert_has(
        &case.get("PersistentVolumeClaim", &claim)["status"]["conditions"].to_string(),
        "too big",
    );
    until(
        || refusing.get()["status"]["warnings"].to_string(),
        |warnings| warnings.contains(&claim) && warnings.contains("too big"),
    );
    api::delete("Pod", &case.name, "");
    pods.into_iter().for_each(|(pod, _)| pod.delete());
    let attachments = || {
        api::list("VolumeAttachment", "", "")
            .iter()
            .filter(|own| own["spec"].to_string().contains(&case.name))
            .count()
    };
    becomes(attachments, 0);
}

#[test]
fn a_share_is_read_only_when_its_persistent_volume_says_so() {
    let case = Case::new("pv-share");
    let driver = case.install("share", r#"init) ok '"capabilities":{"attach":false,"requiresFSResize":false}' ;; expandvolume) ok ;;"#, BIND);
    let ways = [
        json!({"csi": {"readOnly": true}}),
        json!({"accessModes": ["ReadOnlyMany"]}),
        json!({"mountOptions": ["ro"]}),
        json!({}),
    ];
    let claims: Vec<String> = ways
        .into_iter()
        .enumerate()
        .map(|(n, way)| case.claim(&format!("v{n}"), &driver, "1Gi", way))
        .collect();
    let pod = case.run(
        "user",
        NODE2,
        &claims
            .iter()
            .enumerate()
            .map(|(n, claim)| claimed(&format!("v{n}"), claim))
            .collect::<Vec<_>>(),
    );
    assert_eq!(
        pod.exec("for volume in /v?; do touch $volume/file 2>/dev/null && echo $volume; done"),
        "/v3"
    );
    grow(&case, &pod, &claims[3], "2Gi");
    assert!(
        ["attach", "expandfs"]
            .iter()
            .all(|call| driver.calls_of(call).is_empty())
    );
    pod.delete();
}

#[test]
fn a_device_that_was_attached_again_is_known_by_its_new_name() {
    let case = Case::new("renamed");
    let branches = r#"attach) echo >>"$home/attaches"; ok "\"device\":\"/dev/disk$(wc -l <"$home/attaches")\"" ;;
                      isattached) if [ "$(wc -l <"$home/attaches")" = 1 ]; then ok '"attached":false'; else ok '"attached":true'; fi ;;
                      mountdevice) [ -e "$home/failed-once" ] || { touch "$home/failed-once"; fail busy; }; try mount -t tmpfs own "$2"; ok ;;
                      detach) ok ;;"#;
    let driver = case.install("disk", branches, DISK);
    case.run(
        "user",
        NODE1,
        &[claimed(
            "data",
            &case.claim("pv", &driver, "8Mi", json!({})),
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
    let case = Case::new("remade");
    let branches = r#"attach|waitforattach|detach) ok ;; isattached) unsupported ;;
                      mountdevice) try bindfs -o "$(option "$4" kubernetes.io/readwrite)" "$home/data" "$2"; ok ;;"#;
    let driver = case.install("disk", branches, DISK);
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
    let reader = case.run("reader", NODE1, &[claimed_read_only("data", &claim)]);
    let writer = case.launch("writer", NODE1, &[claimed("data", &claim)], json!({}));
    writer.event("wait for that pod to end");
    reader.delete();
    let writer = writer.running();
    writer.exec("echo kept >/data/file");

    NODE1.run(&format!("pkill -KILL -f '^bindfs.*{claim}'"));
    let next = case.launch("next", NODE1, &[claimed("data", &claim)], json!({}));
    next.event("has died under");
    writer.delete();
    next.running().shows("/data/file", "kept");
}
