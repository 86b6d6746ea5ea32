//! Tests that a disk is detached from a node only after the kernel has stopped using it.

use crate::{
    disks::{run_raw, wait_until_released},
    harness::{drivers::*, *},
    ready_made::with_driver,
};

/// Returns the PID of the pod's main process, as seen on the node.
fn pid_of(pod: &Pod) -> String {
    let uid = pod.uid.replace('-', "[-_]");
    pod.node
        .run(&format!("for pid in $(pgrep -fx 'sleep 9999'); do ! grep -qs '{uid}' /proc/$pid/cgroup || echo $pid; done"))
}

#[test]
fn a_file_that_is_open_on_the_host_holds_the_pod_and_its_disk() {
    let case = Case::new("held");
    let driver = case.install("disk", "", DISK);
    let claims = ["target", "container"].map(|name| case.claim(name, &driver, "16Mi", json!({})));
    let volumes = [claimed("a", &claims[0]), claimed("b", &claims[1])];
    let first = case.run("first", NODE1, &volumes);
    first.exec("echo one >/a/file; echo two >/b/file");
    let holders = [
        OpenFile::new(NODE1, &format!("{}/file", first.target(&claims[0]))),
        OpenFile::new(NODE1, &format!("/proc/{}/root/b/file", pid_of(&first))),
    ];
    first.terminate();
    let second = case.launch("second", NODE2, &volumes, json!({}));
    holders
        .iter()
        .for_each(|holder| assert_has(&first.event(&holder.name()), "FailedUnmount"));
    NODE1
        .volumes_of(&driver.name)
        .iter()
        .for_each(|entry| assert_eq!(entry["state"], "Unmounting"));
    assert_eq!(
        (first.get().is_null(), driver.calls_of("detach").len()),
        (false, 0)
    );

    drop(holders);
    first.delete();
    let second = second.running();
    second.shows("/a/file /b/file", "one\ntwo");
    second.delete();
    claims
        .iter()
        .for_each(|claim| wait_until_released(&driver, claim));
}

#[test]
fn another_pods_copy_of_the_mount_is_dropped_unless_a_file_is_open_in_it() {
    let case = Case::new("copies");
    // On `detach`, the driver counts the namespaces in which the filesystem is still mounted.
    let count = r#"detach) cat /proc/[0-9]*/mountinfo 2>/dev/null | grep -c " $(losetup -j "$home/$2.img" -nO NAME) " >"$home/$2.mounts" ;;"#;
    let driver = case.install("disk", count, DISK);
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
    let volumes = [
        driver.inline("idle", json!({"size": "8M"})),
        claimed("data", &claim),
    ];
    let idle = case.run("idle", NODE1, &volumes);
    let busy = case.run(
        "busy",
        NODE1,
        &[driver.inline("busy", json!({"size": "8M"}))],
    );
    let monitor = case.monitor("monitor", NODE1);
    let file = format!("{}/file", busy.target("busy").replace("/var/lib", "/host"));
    let reader = monitor.exec(&format!(
        "exec 3>{file}; sleep 9999 >/dev/null 2>&1 & echo $!"
    ));

    idle.delete();
    wait_until_released(&driver, &claim);
    assert_eq!(
        ["idle", &claim].map(|name| driver.read(&format!("{name}.mounts"))),
        ["0"; 2]
    );

    busy.terminate();
    assert_has(
        &busy.event("FailedUnmount"),
        &format!("(\"sleep\") of the pod {}/monitor", case.name),
    );
    assert_eq!(driver.read("busy.img.node"), "node1");
    monitor.exec(&format!("kill {reader}"));
    busy.delete();
    assert_eq!(driver.read("busy.mounts"), "0");
}

#[test]
fn an_image_leaves_only_when_its_loop_device_has_gone() {
    let case = with_driver(Case::new("image"), "loop");
    let attributes = json!({"flexor.dev/driver": "flexor/loop", "size": "8M"});
    let disk = volume(
        "held",
        "csi",
        json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}),
    );
    let pod = case.run("user", NODE1, &[disk]);
    let _monitor = case.monitor("monitor", NODE1);
    let holder = OpenFile::new(
        NODE1,
        &pod.exec("awk '$2 == \"/held\" { print $1 }' /proc/mounts"),
    );
    pod.terminate();
    pod.event(&holder.name());
    drop(holder);
    pod.delete();
    let links = format!(
        "find /var/lib/flexor-loop/attached -ignore_readdir_race -name '{}~*'",
        case.name
    );
    assert_eq!(NODE1.run(&links), "");
}

#[test]
fn a_raw_device_that_is_open_for_writing_is_not_detached() {
    let case = Case::new("held-raw");
    let driver = case.install("disk", "", DISK);
    let claim = case.claim("pv", &driver, "8Mi", json!({"volumeMode": "Block"}));
    let pod = run_raw(&case, "user", &claim, false);
    let holder = OpenFile::new(NODE1, &driver.calls_of("waitforattach")[0][2]);
    pod.delete();
    until(|| driver.events(), |events| events.contains(&holder.name()));
    assert_has(
        &text(&NODE1.volumes_of(&driver.name)[0]["lastError"]["text"]),
        &holder.name(),
    );
    assert_eq!(driver.calls_of("detach").len(), 0);
    drop(holder);
    wait_until_released(&driver, &claim);
}

#[test]
fn a_holder_that_the_drivers_own_detach_removes_does_not_block_it() {
    let case = Case::new("stacked");
    let device = r#"$(losetup -j "$home/$name.img" -nO NAME)"#;
    // As with a LUKS mapping, the upper device exists and the lower device is held open exclusively
    // until `detach`.
    let mapping = format!(
        r#"mountdevice) name=mapped; upper=$(losetup -f --show "{device}"); echo "$upper" >"$home/upper"
             perl -MFcntl -e 'sysopen(F, $ARGV[0], O_EXCL) or die; sleep 999' "{device}" >/dev/null 2>&1 &
             echo $! >"$home/claim"; try mkfs.ext4 -q "$upper"; try mount "$upper" "$2"; ok ;;
           detach) kill "$(cat "$home/claim")"; try losetup -d "$(cat "$home/upper")" ;;"#
    );
    let own_mount = format!(
        r#"waitforattach) try mkfs.ext4 -q "$2"; mkdir "/run/{0}"; try mount "$2" "/run/{0}" ;;
           mountdevice) try mount --bind "/run/{0}" "$2"; ok ;;
           detach) try umount "/run/{0}"; rmdir "/run/{0}" ;;"#,
        case.name
    );
    let drivers = [("mapped", mapping), ("mounted", own_mount)]
        .map(|(name, branches)| (name, case.install(name, &branches, DISK)));
    let volumes = drivers
        .each_ref()
        .map(|(name, driver)| driver.inline(name, json!({"size": "8M"})));
    case.run("user", NODE1, &volumes).delete();
    for (name, driver) in &drivers {
        assert_eq!(driver.read(&format!("{name}.img.node")), "");
        assert_eq!(driver.calls_of("detach").len(), 1);
    }
}

#[test]
fn a_driver_that_mounts_a_disk_without_attaching_holds_its_pod_too() {
    let case = Case::new("own-disk");
    let branches = r#"mount) image=$home/$(option "$3" kubernetes.io/pvOrVolumeName).img
        try mkfs.ext4 -q "$image" 8M; try mount "$image" "$2"; ok ;;"#;
    let driver = case
        .declare(
            "disk",
            &script(branches, BIND),
            json!({"kubeletPlugin": "Supervised"}),
        )
        .ready();
    let pod = case.run(
        "user",
        NODE1,
        &[
            driver.inline("csi", json!({})),
            driver.native("native", json!({})),
        ],
    );
    let _monitor = case.monitor("monitor", NODE1);
    let root = format!("/proc/{}/root", pid_of(&pod));
    let holders =
        ["csi", "native"].map(|name| OpenFile::new(NODE1, &format!("{root}/{name}/file")));
    pod.terminate();
    holders
        .iter()
        .for_each(|holder| drop(pod.event(&holder.name())));
    assert!(!pod.get().is_null());
    drop(holders);
    pod.delete();
    assert!(!NODE1.run("losetup --list").contains(&case.name));
}

#[test]
fn a_slow_filesystem_is_not_unmounted_by_force_until_an_administrator_says_so() {
    let case = Case::new("slow");
    let driver = case.install(
        "fuse",
        r#"mount) try bindfs "$home/data" "$2"; ok ;; unmount) fail "not flushed" ;;"#,
        BIND,
    );
    let pod = case.run("user", NODE1, &[driver.inline("slow", json!({}))]);
    let daemon = NODE1.run(&format!("pgrep -f '^bindfs.*{}'", pod.uid));
    NODE1.run(&format!("kill -STOP {daemon}"));
    pod.terminate();
    pod.event("not flushed");
    assert_eq!(
        NODE1
            .mounts(&format!("/var/lib/flexor/pods/{}", pod.uid))
            .len(),
        1
    );

    assert_has(
        &NODE1
            .flexor(&format!("release slow --pod {}/user", case.name))
            .unwrap(),
        "Released",
    );
    pod.delete();
    NODE1.run(&format!("kill -CONT {daemon}"));
}
