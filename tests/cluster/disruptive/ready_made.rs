//! Tests the `flexor/block` driver, with loop devices behind a fake `/dev/disk` and `/sys`.

use super::*;
use crate::ready_made::{assert_passes_check, example, persistent, with_driver};

#[test]
fn block_finds_a_disk_by_each_identity() {
    let case = with_driver(Case::exclusive("found"), "block");
    let fabricate = r#"mkdir -p /dev/disk/by-id /dev/disk/by-path /srv/node/disks; cd /srv/node/disks
        disk() { truncate -s 8M $1; losetup --find --show $1; }
        ln -s $(disk ebs) /dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol0123456789abcdef0
        ln -s $(disk gce) /dev/disk/by-id/google-pd-1
        ln -s $(disk cinder) /dev/disk/by-id/virtio-0f7c1c1e-5d0b-4c57-9
        path=$(disk path); ln -s $path /dev/disk/by-path/pci-0000:05:00.0-fc-0x500a0982991b8dc5-lun-2
        ln -s $(disk multipath) /dev/dm-7; ln -s $(disk rbd) /dev/rbd3
        mount -t tmpfs fabricated /sys/bus; mkdir -p /sys/bus/rbd/devices/3
        (cd /sys/bus/rbd/devices/3; echo kube >pool; echo db >name; echo - >current_snap)
        holders=/sys/block/$(basename $path)/holders; mount -t tmpfs fabricated $holders; mkdir -p $holders/dm-7/dm; echo mpath-1 >$holders/dm-7/dm/uuid
        mkdir -p /run/udev; touch /run/udev/control; echo '#!/bin/sh
echo $* >>/run/udev/calls' >/usr/local/bin/udevadm; chmod +x /usr/local/bin/udevadm"#;
    let undo = "umount /sys/bus; umount fabricated; cd /srv/node/disks; for file in *; do losetup -d $(losetup -nO NAME -j $file); done
                rm -r /run/udev /usr/local/bin/udevadm /dev/disk /dev/dm-7 /dev/rbd3 /srv/node/disks";
    let _fabricated = Undo::after(NODE1, fabricate, undo);
    let with = |name, options| persistent(&case, name, "block", options, json!({}));
    let absent = case.launch(
        "absent",
        NODE1,
        &[with("absent", json!({"gcePD": "pd-2"}))],
        json!({}),
    );
    let late = case.launch(
        "late",
        NODE1,
        &[with("late", json!({"gcePD": "pd-late"}))],
        json!({}),
    );

    example(&case, "block", &[])("touch /data/ebs");
    NODE1.run("cd /srv/node/disks; truncate -s 8M late; ln -s $(losetup --find --show late) /dev/disk/by-id/google-pd-late");
    assert_passes_check("block", "-o gcePD=pd-1");
    let pods = [
        ("gce", json!({"gcePD": "pd-1"})),
        (
            "cinder",
            json!({"cinderVolumeID": "0f7c1c1e-5d0b-4c57-9a3e-0123456789ab"}),
        ),
        (
            "multipath",
            json!({"wwns": "500a0981891b8dc5, 0x500A0982991B8DC5", "lun": "2"}),
        ),
        ("rbd", json!({"rbdPool": "kube", "rbdImage": "db"})),
    ]
    .map(|(name, options)| case.launch(name, NODE1, &[with(name, options)], json!({})));
    for pod in pods.into_iter().chain([late]).map(Pod::running) {
        let device = NODE1.run(&format!(
            "losetup -nO MAJ:MIN -j /srv/node/disks/{}",
            pod.name
        ));
        assert_has(
            &NODE1
                .mounts(&format!("{}/volumes/kubernetes.io~csi", pod.uid))
                .concat(),
            &format!(" {} ", device.trim()),
        );
    }
    absent.event("no disk with gcePD pd-2 appeared");
    // The first call is the driver's rescan. The second is Flexor's wait for udev before it
    // inspects a disk.
    ["trigger --subsystem-match=block", "settle --timeout=30"]
        .iter()
        .for_each(|call| assert_has(&NODE1.read("/run/udev/calls").unwrap(), call));
    api::delete("Pod", &case.name, "");
    becomes(|| NODE1.mounts("flexor/block"), Vec::<String>::new());
    // This pod's driver call may be in the middle of another wait for the disk.
    absent.delete();
}
