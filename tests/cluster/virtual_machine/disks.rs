//! Tests `flexor/block` with real udev, on disks that are plugged, grown and unplugged under pods.

use super::*;
use crate::{
    disks::{grow, grow_until, mebibytes},
    ready_made::with_driver,
};

fn is_found_formatted_grown_and_unplugged(fs_type: &str, bus: &str) {
    let case = with_driver(Case::exclusive(fs_type), "block");
    let absent = Disk {
        serial: format!("{}-data", case.name),
    };
    let claim = absent.claim(&case, "320Mi", fs_type);
    drop(absent);
    let volumes = [claimed("data", &claim)];
    let pod = case.launch("first", VM, &volumes, json!({}));
    until(|| VM.try_run("pgrep -f flexor-[b]lock"), Result::is_ok).unwrap();
    let disk = Disk::plug(&case, "data", "320M", bus);
    let pod = pod.running();
    let mount = pod.exec("echo precious >/data/file; sync; grep ' /data ' /proc/mounts");
    assert_has(&mount, &format!("{} /data {fs_type} ", disk.device()));

    lab(&["grow", VM.name, &disk.serial, "640M"]);
    grow(&case, &pod, &claim, "640Mi");
    assert!(mebibytes(&pod, "/data") > 500);

    // A claim must not show a size that its disk lacks, nor keep its pods from starting.
    grow_until(&case, &pod, &claim, "1280Mi", |status| {
        assert_eq!(status["capacity"]["storage"], "640Mi");
        case.events(&claim).concat().contains("has not grown")
    });
    case.run("beside", VM, &volumes).delete();
    lab(&["grow", VM.name, &disk.serial, "1280M"]);

    lab(&["unplug", VM.name, &disk.serial]);
    // The pod does nothing, so no failed write tells the kernel that the disk has gone.
    pod.event("VolumeBroken");
    assert!(
        pod.try_exec("echo lost | dd of=/data/other conv=fsync")
            .is_err()
    );
    pod.delete();
    wait_until_detached(&claim);

    let _again = Disk::plug(&case, "data", "1280M", bus);
    let pod = case.run("second", VM, &volumes);
    pod.shows("/data/file", "precious");
    grow(&case, &pod, &claim, "1280Mi");
    assert!(mebibytes(&pod, "/data") > 1000);
    pod.delete();
    wait_until_detached(&claim);
}

#[test]
fn ext4_on_a_virtio_disk_is_found_formatted_grown_and_unplugged() {
    is_found_formatted_grown_and_unplugged("ext4", "virtio");
}

#[test]
fn xfs_on_a_scsi_disk_is_found_formatted_grown_and_unplugged() {
    is_found_formatted_grown_and_unplugged("xfs", "scsi");
}

#[test]
fn a_logical_volume_is_detached_only_when_free_and_its_disk_is_never_formatted() {
    let case = with_driver(Case::exclusive("mapper"), "block");
    let disk = Disk::plug(&case, "pv", "64M", "virtio");
    let group = &case.name;
    let _group = Undo::after(
        VM,
        &format!(
            "vgcreate {group} {}; lvcreate --activate n --zero n --size 32m --name data {group}",
            disk.device()
        ),
        &format!("vgremove --force {group}"),
    );
    let whole_disk = [claimed("data", &disk.claim(&case, "64Mi", "ext4"))];
    let refused = case.launch("refused", VM, &whole_disk, json!({}));
    refused.event("LVM2_member");
    refused.delete();

    let branches = format!(
        r#"init) ok ;;
           attach) try lvchange --activate y {group}/data; ok '"device":"/dev/{group}/data"' ;;
           detach) try lvchange --activate n {group}/data; ok ;;"#
    );
    let driver = case.install("lvm", &branches, "unsupported");
    let claim = case.claim("lv", &driver, "32Mi", json!({}));
    let pod = case.run("user", VM, &[claimed("data", &claim)]);
    let holder = Undo::after(
        VM,
        &format!(
            "systemd-run --unit {group} --service-type exec --working-directory {} sleep infinity",
            pod.target(&claim)
        ),
        &format!("systemctl stop {group}"),
    );
    pod.terminate();
    assert_has(&pod.event("FailedUnmount"), "sleep");
    assert_eq!(driver.calls_of("detach").len(), 0);
    drop(holder);
    pod.delete();
    wait_until_detached(&claim);
    assert_eq!(driver.calls_of("detach").len(), 1);
    assert!(!VM.run("dmsetup ls").contains("data"));
}
