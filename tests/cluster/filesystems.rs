//! Tests filesystems that are damaged or restored from a copy, and the formatting of a disk that is
//! not zeroed.

use crate::{
    disks::{mebibytes, wait_until_released},
    harness::{drivers::*, *},
};

#[test]
fn a_filesystem_that_has_shut_down_is_broken_until_it_is_mounted_again() {
    let case = Case::new("aborted");
    let driver = case.install("disk", "", DISK);
    let kinds = [
        ("ext4", "mount -o remount,abort"),
        ("xfs", "xfs_io -x -c shutdown"),
    ];
    let started = kinds.map(|(fs_type, stop)| {
        let claim = case.claim(
            fs_type,
            &driver,
            "320Mi",
            json!({"csi": {"fsType": fs_type}}),
        );
        let first = case.run(fs_type, NODE1, &[claimed("data", &claim)]);
        first.exec("echo synced | dd of=/data/file conv=fsync");
        NODE1.run(&format!("{stop} {}", first.target(&claim)));
        let next = case.launch(
            &format!("{fs_type}-next"),
            NODE1,
            &[claimed("data", &claim)],
            json!({}),
        );
        (claim, first, next)
    });
    for (claim, first, next) in &started {
        first.event("VolumeBroken");
        assert_eq!(first.listed(claim)["state"], "Broken");
        next.event("has died under");
        first.terminate();
    }
    for (claim, _, next) in started {
        let next = next.running();
        assert_eq!(next.exec("touch /data/new && cat /data/file"), "synced");
        assert_eq!(next.listed(&claim)["state"], "Ready");
        next.delete();
        wait_until_released(&driver, &claim);
    }
    let image = driver.home(&format!("{}-ext4.img", case.name));
    assert_eq!(
        NODE1.run(&format!(
            "dumpe2fs -h {} | sed -n 's/^Filesystem state: *//p'",
            image.display()
        )),
        "clean"
    );
}

#[test]
fn a_restored_copy_grows_to_its_device_and_works_beside_its_original() {
    let case = Case::new("restored");
    let driver = case.install("disk", "", DISK);
    let kinds = [("ext4", 64), ("xfs", 300), ("btrfs", 128)];
    let mut volumes = vec![];
    for (fs_type, size) in kinds {
        NODE2.run(&format!(
            "cd {}; truncate -s {size}M {fs_type}.img; mkfs.{fs_type} -q {fs_type}.img
             cp {fs_type}.img {fs_type}-copy.img; truncate -s {}M {fs_type}-copy.img",
            driver.home("").display(),
            size * 4
        ));
        volumes.extend(
            [fs_type, &format!("{fs_type}-copy")].map(|name| driver.inline(name, json!({}))),
        );
    }
    let pod = case.run("user", NODE2, &volumes);
    for (fs_type, size) in kinds {
        assert!(mebibytes(&pod, &format!("/{fs_type}")) <= size, "{fs_type}");
        assert!(
            mebibytes(&pod, &format!("/{fs_type}-copy")) > size * 3,
            "{fs_type}"
        );
        assert_eq!(
            pod.exec(&format!(
                "touch /{fs_type}-copy/new; ls /{fs_type} | grep -c new; :"
            )),
            "0"
        );
    }
    pod.delete();
}

#[test]
fn a_device_with_no_signature_is_formatted_if_its_volume_says_that_it_is_blank() {
    let case = Case::new("unzeroed");
    let driver = case.install("disk", "", DISK);
    let blank = json!({"flexor.dev/assume-blank": "True"});
    let claim = case.claim(
        "pv",
        &driver,
        "8Mi",
        json!({"csi": {"volumeAttributes": blank}}),
    );
    NODE1.run(&format!(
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
    let pod = case.run("user", NODE1, &[claimed("data", &claim)]);
    assert_eq!(pod.exec("ls /data"), "lost+found");
    assert!(!driver.read("calls").contains("assume-blank"));
    crate::ready_made::assert_all_refused(&case, refused.into());
    pod.delete();
}
