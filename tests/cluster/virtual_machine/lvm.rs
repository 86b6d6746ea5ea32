//! Tests the ready-made driver `flexor/lvm`, on a disk that is plugged into the machine.

use super::*;
use crate::{
    disks::{grow, mebibytes},
    harness::claims::*,
    ready_made::example,
};

/// Makes a volume group with the case's name, and installs the driver. The other node has no LVM.
fn volume_group(case: &Case) -> (Undo, Disk) {
    let (disk, group) = (Disk::plug(case, "pv", "1G", "virtio"), &case.name);
    let undo = Undo::after(
        VM,
        &format!("vgcreate {group} {}", disk.device()),
        &format!("vgremove --force {group}"),
    );
    kubectl(&format!(
        "apply -k {}/manifests/drivers",
        repository().display()
    ));
    let label = || {
        api::get("Node", "", VM.name)["metadata"]["labels"]["ready.flexor.dev/flexor-lvm"].take()
    };
    becomes(label, "true");
    (undo, disk)
}

fn logical_volumes(case: &Case) -> String {
    VM.run(&format!(
        "lvs --noheadings --options lv_name {} | xargs",
        case.name
    ))
}

fn is_made_grown_cloned_and_deleted(case: &Case, parameters: Value) {
    let parameters = merged(json!({"volumeGroup": case.name}), parameters);
    let class = case.class("own", "flexor/lvm", json!({"parameters": parameters}));
    case.request("source", &class, "30M", json!({}));
    let first = case
        .schedule("first", VM, &[claimed("data", "source")], json!({}))
        .running();
    first.exec("yes precious | head -n 300000 >/data/file");
    grow(case, &first, "source", "64Mi");
    assert!(mebibytes(&first, "/data") > 50);

    case.request("copy", &class, "128Mi", clone_of("source"));
    let second = case
        .schedule("second", VM, &[claimed("data", "copy")], json!({}))
        .running();
    assert_eq!(
        second.exec("grep -c precious /data/file; rm /data/file"),
        "300000"
    );
    assert!(mebibytes(&second, "/data") > 100);
    assert_eq!(first.exec("head -n 1 /data/file"), "precious");
    [first, second].into_iter().for_each(Pod::delete);
    ["source", "copy"]
        .iter()
        .for_each(|claim| case.delete_claim(claim));

    // The next tenant gets the same extents, and none of the data.
    case.request("raw", &class, "192Mi", json!({"volumeMode": "Block"}));
    let device = json!({"volumeDevices": [{"name": "disk", "devicePath": "/dev/disk"}]});
    let spec = json!({"spec": {"containers": [merged(case.container(&[]), device)]}});
    let raw = case
        .schedule("raw", VM, &[claimed("disk", "raw")], spec)
        .running();
    assert_eq!(
        raw.exec("blockdev --getsize64 /dev/disk"),
        (192 << 20).to_string()
    );
    VM.run(&format!(
        "cmp --bytes 192M /dev/zero /dev/{}/{}",
        case.name,
        case.bound("raw")
    ));
    raw.delete();
    case.delete_claim("raw");
}

#[test]
fn thick_volumes_are_made_grown_cloned_and_wiped() {
    let case = Case::exclusive("thick");
    let _group = volume_group(&case);
    is_made_grown_cloned_and_deleted(&case, json!({}));

    let class = |name, group: &str| {
        case.class(
            name,
            "flexor/lvm",
            merged(
                at_once_on(VM),
                json!({"parameters": {"volumeGroup": group}}),
            ),
        )
    };
    for (name, group, size, cause) in [
        ("absent", "absent", "8Mi", "has no volume group absent"),
        ("flag", "--all", "8Mi", "write the name of a volume group"),
        (
            "large",
            &case.name,
            "2Gi",
            "has no room for 2048Mi more, but only for 1020Mi",
        ),
    ] {
        case.request(name, &class(name, group), size, json!({}));
        case.event(name, cause);
        case.delete(CLAIM, name);
    }
    becomes(
        || {
            api::list(
                "ConfigMap",
                "flexor-system",
                "labelSelector=flexor.dev/provisioning",
            )
            .len()
        },
        0,
    );
    assert_eq!(logical_volumes(&case), "");
}

#[test]
fn thin_volumes_are_made_grown_cloned_and_outlast_a_power_cut() {
    let case = Case::exclusive("thin");
    let _group = volume_group(&case);
    VM.run(&format!(
        "lvcreate --type thin-pool --size 512m --name pool {}",
        case.name
    ));
    is_made_grown_cloned_and_deleted(&case, json!({"thinPool": "pool"}));

    VM.run(&format!("lvchange --zero n {}/pool", case.name));
    let parameters = json!({"parameters": {"volumeGroup": case.name, "thinPool": "pool"}});
    case.request(
        "leaky",
        &case.class("now", "flexor/lvm", merged(at_once_on(VM), parameters)),
        "8Mi",
        json!({}),
    );
    case.event("leaky", "does not zero new blocks");
    VM.run(&format!("lvchange --zero y {}/pool", case.name));
    case.delete_claim("leaky");

    let run = example(
        &case,
        "lvm",
        &[
            (&format!("{}-group", case.name), &case.name),
            ("# thinPool", "thinPool"),
            ("example.com/has-lvm", "ready.flexor.dev/flexor-lvm"),
        ],
    );
    run("echo precious >/data/file; sync");
    lab(&["reboot", VM.name]);
    let read = || {
        try_lab(&[
            "kubectl",
            "exec",
            "-n",
            &case.name,
            "lvm",
            "--",
            "cat",
            "/data/file",
        ])
    };
    becomes(read, Ok("precious".to_owned()));
    case.delete("Pod", "lvm");
    case.delete_claim("lvm");
    assert_eq!(logical_volumes(&case), "pool");
}

#[test]
fn a_thin_pool_warns_its_pods_before_it_fills() {
    let case = Case::exclusive("pool");
    let (_volume_group, group) = (volume_group(&case), &case.name);
    VM.run(&format!(
        "lvcreate --type thin-pool --size 64m --name pool {group}; lvchange --errorwhenfull y {group}/pool"
    ));
    let parameters = json!({"parameters": {"volumeGroup": group, "thinPool": "pool"}});
    let class = case.class("thin", "flexor/lvm", parameters);
    becomes(
        || capacity_of(&class, VM.name)["capacity"].take(),
        "67108864",
    );
    let [first, second] = ["first", "second"].map(|name| {
        case.request(name, &class, "48Mi", json!({}));
        case.schedule(name, VM, &[claimed("data", name)], json!({}))
            .running()
    });
    let write = |pod: &Pod, size| {
        pod.try_exec(&format!(
            "dd if=/dev/zero of=/data/{size} bs=1M count={size} conv=fsync"
        ))
    };
    write(&first, 30).and(write(&second, 16)).unwrap();
    first.event("pool is nearly full");
    write(&second, 20).unwrap_err();
    first.event("pool is full, so writes fail");
    case.request("third", &class, "8Mi", json!({}));
    case.event("third", "NoRoom");
    case.delete(CLAIM, "third");
    [first, second].into_iter().for_each(Pod::delete);
    ["first", "second"]
        .iter()
        .for_each(|claim| case.delete_claim(claim));
}

#[test]
fn a_small_claim_gets_room_for_xfs_and_a_root_uses_the_nodes_modules_and_devices() {
    let case = Case::exclusive("rooted");
    let (_volume_group, group) = (volume_group(&case), &case.name);
    let request = |fs_type: &str| {
        let parameters =
            json!({"parameters": {"volumeGroup": group, "csi.storage.k8s.io/fstype": fs_type}});
        case.request(
            fs_type,
            &case.class(fs_type, "flexor/lvm", merged(at_once_on(VM), parameters)),
            "100Mi",
            json!({}),
        );
    };
    ["xfs", "ext5"].into_iter().for_each(request);
    case.event("ext5", "has no mkfs.ext5");
    case.delete(CLAIM, "ext5");
    case.bound("xfs");
    let pod = case.run("user", VM, &[claimed("data", "xfs")]);
    assert!(mebibytes(&pod, "/data") > 100);
    pod.delete();
    case.delete_claim("xfs");

    // Debian's LVM renames a list of devices that it does not use, so the installed driver must not measure from here on.
    case.delete("FlexDriver", "flexor-lvm");
    let calls = "pgrep -P $(pgrep -d, -f 'supervis[e]')";
    becomes(|| VM.try_run(calls).is_ok(), false);

    // The root is the machine's own files, without its kernel modules.
    let drivers = lab_folder().join("shared/drivers");
    lab(&[
        "run",
        "cp",
        "-rT",
        &format!("{}/manifests/drivers", repository().display()),
        &drivers.display().to_string(),
    ]);
    let check = format!(
        "mkdir -p /run/image; unshare --mount sh -ec 'mount --bind / /run/image; mount -t tmpfs tmpfs /run/image/usr/lib/modules
         /proc/{}/exe check {}/drivers.yaml --driver flexor/lvm --root /run/image -o volumeGroup={group} -o thinPool=pool --grow 32Mi:48Mi' || :",
        VM.agent_pid().unwrap(),
        drivers.display()
    );
    let list = "/etc/lvm/devices/system.devices";
    let _list = Undo::after(
        VM,
        &format!(
            "lvcreate --type thin-pool --size 256m --name pool {group}; vgchange --activate n {group}; modprobe --remove dm_thin_pool
             lvm vgimportdevices --devicesfile system.devices {group}"
        ),
        &format!("rm -f {list}"),
    );
    assert_has(&VM.run(&check), "passes.");
    VM.run(&format!("sed -i '/^IDTYPE/d' {list}"));
    assert_has(&VM.run(&check), "has no volume group");
}
