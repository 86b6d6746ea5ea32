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

/// `src/tests/filesystems.rs` does the same for ext4 and btrfs.
#[test]
fn xfs_is_formatted_grows_and_moves() {
    let case = Case::new("xfs");
    let driver = case.install("disk", "", DISK);
    let claim = case.claim(
        "pv",
        &driver,
        "320Mi",
        json!({"csi": {"fsType": "xfs"}, "mountOptions": ["noatime"]}),
    );
    let first = case.run("first", NODE1, &[claimed("data", &claim)]);
    let mount = first.exec("echo moved >/data/file; grep ' /data ' /proc/mounts");
    ["xfs", "noatime"]
        .iter()
        .for_each(|part| assert_has(&mount, part));

    let second = case.launch("second", NODE2, &[claimed("data", &claim)], json!({}));
    second.event("Multi-Attach");
    first.delete();
    let second = second.running();
    second.shows("/data/file", "moved");

    grow(&case, &second, &claim, "640Mi");
    assert!(mebibytes(&second, "/data") > 500);
    second.shows("/data/file", "moved");
    second.delete();
    wait_until_released(&driver, &claim);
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
