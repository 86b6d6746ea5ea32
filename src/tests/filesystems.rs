//! Real filesystems on loop devices: which devices are formatted, growth, and filesystems that are damaged or
//! restored from a copy.

use serde_json::json;

use super::{
    cluster::merged,
    kubelet::{claimed, mounts},
    pod::private_cluster,
    waiting::{assert_has, becomes},
};
use crate::volumes::table::entry::State;

/// A cluster test does the same for xfs.
fn formats_grows_and_moves(fs_type: &str) {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let spec = json!({"csi": {"fsType": fs_type}, "mountOptions": ["noatime"]});
    let claim = cluster.claim("pv", &driver, "320Mi", spec);
    let run = |node, name| {
        let pod = cluster.launch_with(node, name, &[claimed("data", &claim)], json!({}));
        pod.running()
    };
    let first = run(0, "first");
    first.exec("echo moved >data/file");
    let mount = mounts(&first.target(&claim)).concat();
    assert_has(&mount, &format!(" - {fs_type} "));
    assert_has(&mount, "noatime");
    first.delete();
    cluster.wait_until_released(&driver, &claim);
    let mut pod = run(1, "second");
    pod.shows("data/file", "moved");

    if fs_type == "ext4" {
        let error = cluster.grow(&pod, &claim, "640Mi").unwrap_err();
        assert_has(&error, "resize2fs: Permission denied");
        pod.delete();
        cluster.wait_until_released(&driver, &claim);
        pod = run(1, "third");
    }
    cluster.grow(&pod, &claim, "640Mi").unwrap();
    assert!(pod.mebibytes(&claim) > 500);
    pod.shows("data/file", "moved");
    pod.delete();
    cluster.wait_until_released(&driver, &claim);
}

/// The virtual machine's tests grow ext4 while it is mounted.
#[test]
fn without_cap_sys_resource_ext4_grows_at_its_next_mount() {
    // This reaches only the programs that this thread and its children start.
    rustix::thread::remove_capability_from_bounding_set(
        rustix::thread::CapabilitySet::SYS_RESOURCE,
    )
    .unwrap();
    formats_grows_and_moves("ext4");
}

#[test]
fn btrfs_is_formatted_grows_and_moves() {
    formats_grows_and_moves("btrfs");
}

#[test]
fn only_a_blank_writable_device_is_formatted() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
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
        cluster.nodes[0].run(&format!(
            "cksum <{}",
            driver.home(&format!("{name}.img")).display()
        ))
    };
    let pods = disks.map(|(name, prepare, read_only, refusal)| {
        cluster.nodes[0].run(&format!(
            "image={}; truncate -s 8M $image; {prepare}",
            driver.home(&format!("{name}.img")).display()
        ));
        let volume = merged(
            driver.inline(name, json!({})),
            json!({"csi": {"fsType": "ext4", "readOnly": read_only}}),
        );
        (sum(name), cluster.launch(name, &[volume]), refusal)
    });
    pods.iter()
        .for_each(|(_, pod, refusal)| drop(pod.event(refusal)));
    pods.iter().for_each(|(_, pod, _)| pod.terminate());
    for (before, pod, _) in pods {
        let name = pod.id.name.clone();
        pod.delete();
        becomes(|| driver.read(&format!("{name}.img.node")), "");
        assert!(
            name == "damaged" || sum(&name) == before,
            "{name} was written to"
        );
    }
}

#[test]
fn a_filesystem_that_has_shut_down_is_broken_until_it_is_mounted_again() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let kinds = [
        ("ext4", "mount -o remount,abort"),
        ("xfs", "xfs_io -x -c shutdown"),
    ];
    let started = kinds.map(|(fs_type, stop)| {
        let claim = cluster.claim(
            fs_type,
            &driver,
            "320Mi",
            json!({"csi": {"fsType": fs_type}}),
        );
        let first = cluster.run(fs_type, &[claimed("data", &claim)]);
        first.exec("echo synced | dd of=data/file conv=fsync");
        cluster.nodes[0].run(&format!("{stop} {}", first.target(&claim).display()));
        let next = cluster.launch(&format!("{fs_type}-next"), &[claimed("data", &claim)]);
        (claim, first, next)
    });
    for (claim, first, next) in &started {
        first.event("VolumeBroken");
        assert_eq!(cluster.state_of(first, claim), State::Broken);
        next.event("has died under");
        first.terminate();
    }
    for (claim, _, next) in started {
        let next = next.running();
        assert_eq!(next.exec("touch data/new && cat data/file"), "synced");
        assert_eq!(cluster.state_of(&next, &claim), State::Ready);
        next.delete();
        cluster.wait_until_released(&driver, &claim);
    }
    let image = driver.home("ext4.img");
    assert_eq!(
        cluster.nodes[0].run(&format!(
            "dumpe2fs -h {} | sed -n 's/^Filesystem state: *//p'",
            image.display()
        )),
        "clean"
    );
}

#[test]
fn a_restored_copy_grows_to_its_device_and_works_beside_its_original() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let kinds = [("ext4", 64), ("xfs", 300), ("btrfs", 128)];
    let mut volumes = vec![];
    for (fs_type, size) in kinds {
        cluster.nodes[0].run(&format!(
            "cd {}; truncate -s {size}M {fs_type}.img; mkfs.{fs_type} -q {fs_type}.img
             cp {fs_type}.img {fs_type}-copy.img; truncate -s {}M {fs_type}-copy.img",
            driver.home("").display(),
            size * 4
        ));
        volumes.extend(
            [fs_type, &format!("{fs_type}-copy")].map(|name| driver.inline(name, json!({}))),
        );
    }
    let pod = cluster.run("user", &volumes);
    for (fs_type, size) in kinds {
        assert!(pod.mebibytes(fs_type) <= size, "{fs_type}");
        assert!(
            pod.mebibytes(&format!("{fs_type}-copy")) > size * 3,
            "{fs_type}"
        );
        assert_eq!(
            pod.exec(&format!(
                "touch {fs_type}-copy/new; ls {fs_type} | grep -c new || :"
            )),
            "0"
        );
    }
    pod.delete();
}

#[test]
fn a_device_with_no_signature_is_formatted_if_its_volume_says_that_it_is_blank() {
    let cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let blank = json!({"flexor.dev/assume-blank": "True"});
    let claim = cluster.claim(
        "pv",
        &driver,
        "8Mi",
        json!({"csi": {"volumeAttributes": blank}}),
    );
    cluster.nodes[0].run(&format!(
        "cd {}; yes noise | head -c 8M | tee table.img >{claim}.img; echo 'label: gpt' | sfdisk -q table.img",
        driver.home("").display()
    ));
    let refused = [
        (driver.inline("table", blank), "a gpt partition table"),
        (
            driver.inline("typo", json!({"flexor.dev/assume-blank": "ture"})),
            "write \"true\" or \"false\"",
        ),
    ];
    let pod = cluster.run("user", &[claimed("data", &claim)]);
    assert_eq!(pod.exec("ls data"), "lost+found");
    assert!(!driver.read("calls").contains("assume-blank"));
    cluster.assert_all_refused("shop", &refused);
    pod.delete();
}
