//! Tests project quotas, and the loop device of a reserved image. Both change a kernel's settings.

use super::*;
use crate::{
    disks::{grow, mebibytes},
    harness::claims::*,
    ready_made::with_driver,
};

/// Mounts a new disk of 600Mi on the machine, and returns a class of the driver that keeps its volumes there.
fn class_on_disk(case: &Case, driver: &str, mkfs: &str) -> (String, Undo, Disk) {
    let (disk, top) = (
        Disk::plug(case, "data", "600M", "virtio"),
        format!("/mnt/{}", case.name),
    );
    let mount = format!(
        "{mkfs} -q {0}; mkdir -p {top}; mount -o prjquota {0} {top}",
        disk.device()
    );
    let undo = Undo::after(VM, &mount, &format!("umount {top}"));
    let more = merged(
        at_once_on(VM),
        json!({"parameters": {"path": format!("{top}/volumes")}}),
    );
    (case.class("own", driver, more), undo, disk)
}

fn limits_and_grows_a_folder(name: &str, mkfs: &str) {
    let case = with_driver(Case::exclusive(name), "local");
    let (class, undo, _disk) = class_on_disk(&case, "flexor/local", mkfs);
    case.request("data", &class, "20Mi", json!({}));
    let volume = case.bound("data");
    let pod = case.run("user", VM, &[claimed("data", "data")]);
    let write =
        "mkdir -p /data/inner; dd if=/dev/zero of=/data/inner/file bs=1M count=30 conv=fsync";
    assert!(mebibytes(&pod, "/data") == 20 && pod.try_exec(write).is_err());
    grow(&case, &pod, "data", "300Mi");
    pod.exec(write);
    assert_eq!(mebibytes(&pod, "/data"), 300);
    let metric = format!(r#"flexor_claim_used_bytes{{volume="{volume}"}}"#);
    until(
        || crate::harness::metric(&VM.metrics(), &metric),
        |used| used.is_some_and(|used| (31e6..33e6).contains(&used)),
    );

    // The first claim's limit counts as taken, until that claim has gone.
    case.request("second", &class, "300Mi", json!({}));
    case.event("second", "has no room for 300.0Mi more");
    pod.delete();
    case.delete_claim("data");
    case.delete_claim("second");
    drop(undo);
}

#[test]
fn xfs_limits_and_grows_a_folder() {
    limits_and_grows_a_folder("xfs", "mkfs.xfs");
}

#[test]
fn ext4_limits_and_grows_a_folder() {
    limits_and_grows_a_folder("ext4", "mkfs.ext4 -O quota,project -I 256");
}

#[test]
fn fstrim_cannot_take_a_reserved_images_space_and_its_loop_device_is_left_as_it_was() {
    let case = with_driver(Case::exclusive("trim"), "loop");
    let (class, undo, _disk) = class_on_disk(&case, "flexor/loop", "mkfs.xfs");
    case.request("data", &class, "64Mi", json!({}));
    let volume = case.bound("data");
    let pod = case.run("user", VM, &[claimed("data", "data")]);
    let target = pod.target(&volume);
    let device = VM.run(&format!("basename $(findmnt -no SOURCE {target})"));
    let limit = format!("cat /sys/block/{device}/queue/discard_max_bytes");
    assert_has(
        &VM.try_run(&format!("fstrim {target}")).unwrap_err(),
        "not supported",
    );
    grow(&case, &pod, "data", "128Mi");
    assert_eq!(VM.run(&limit), "0");
    let allocated = format!(
        "du -m /mnt/{}/volumes/images/_claims/{volume}.img | cut -f 1",
        case.name
    );
    until(
        || VM.run(&allocated),
        |own| ["128", "129"].contains(&&**own),
    );
    pod.delete();
    case.delete_claim("data");
    let next_user = format!(
        "truncate -s 1M /run/next; losetup /dev/{device} /run/next; {limit}; losetup -d /dev/{device}; rm /run/next"
    );
    assert_ne!(VM.run(&next_user), "0");

    // A sparse image may be mounted before the agent has renewed the device that a reserved one has left.
    let sparse =
        json!({"parameters": {"path": format!("/mnt/{}/volumes", case.name), "sparse": "true"}});
    let class = case.class("sparse", "flexor/loop", merged(at_once_on(VM), sparse));
    case.request("thin", &class, "64Mi", json!({}));
    let volume = case.bound("thin");
    VM.run(
        "truncate -s 1M /run/last; device=$(losetup --find --show /run/last); rm /run/last
         echo 0 >/sys/block/${device#/dev/}/queue/discard_max_bytes; losetup -d $device",
    );
    let pod = case.run("next", VM, &[claimed("data", "thin")]);
    let trimmed = VM.run(&format!("fstrim -v {}", pod.target(&volume)));
    assert_has(&trimmed, "trimmed");
    pod.delete();
    case.delete_claim("thin");
    drop(undo);
}
