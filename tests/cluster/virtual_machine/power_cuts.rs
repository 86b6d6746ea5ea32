//! Kills QEMU while the node publishes, formats and installs. The guest's page cache is lost, and so
//! are the writes that it sent to a disk without a flush.

use std::fs;

use super::*;
use crate::{live::app_and_db, ready_made::with_driver};

/// A shell function that stops a step until the power is cut. After the reboot it lets the step pass.
fn hold_function() -> String {
    let folder = lab_folder().join("shared/held");
    fs::create_dir_all(&folder).unwrap();
    format!(
        "hold() {{ [ -e {0}/$1 ] || {{ touch {0}/$1; sleep 9999; }}; }}",
        folder.display()
    )
}

fn is_held(case: &Case, step: &str) -> bool {
    let marker = format!("shared/held/{}-{step}", case.name);
    lab_folder().join(marker).exists()
}

/// Prints the checksum of each record and of each file of a driver.
const CHECKSUMS: &str = "cd /var/lib/flexor; find volumes devices serving drivers -type f ! -path '*/.*' -exec cksum {} +";

/// Makes the machine take the checksums at each boot, before an agent can repair anything.
fn take_checksums_at_boot() -> Undo {
    let folder = "/etc/systemd/system/kubelet.service.d";
    let install = format!(
        "mkdir -p {folder}; cd {folder}; echo \"{CHECKSUMS} >/run/checksums\" >checksums
         printf '%s\\n' [Service] 'ExecStartPre=-sh {folder}/checksums' >checksums.conf; sync"
    );
    Undo::after(
        VM,
        &install,
        &format!("rm -r {folder}; systemctl daemon-reload"),
    )
}

/// Cuts the power, boots, and checks that each of Flexor's files is as it was.
fn cut_power_and_boot() {
    let before = VM.run(CHECKSUMS);
    assert_has(&before, " volumes/");
    lab(&["reboot", VM.name]);
    let after = VM.run("cat /run/checksums");
    before.lines().for_each(|file| assert_has(&after, file));
    VM.wait_for_agent();
}

#[test]
fn the_node_recovers_from_a_cut_in_the_middle_of_each_step() {
    let case = with_driver(Case::exclusive("steps"), "block");
    let _checksums = take_checksums_at_boot();
    let (hold, name) = (hold_function(), &case.name);
    let patient = json!({"timeoutSeconds": 600});
    let mounting = format!(
        r#"mount) {hold}; step=$(option "$3" step)
           [ "$step" != before-mount ] || hold {name}-$step
           try mount -t tmpfs held "$2"
           [ "$step" != after-mount ] || hold {name}-$step
           ok ;;
           unmount) {hold}; try umount "$2"; case $2 in */leaving) hold {name}-after-unmount ;; esac; ok ;;"#
    );
    let mounting = case
        .declare("mounting", &script(&mounting, BIND), patient.clone())
        .ready();
    let upgraded = case.declare("upgraded", &script("", BIND), patient).ready();

    let kinds = [
        ("kept", "ext4"),
        ("blank", "ext4"),
        ("whole", "ext4"),
        ("ext4", "ext4"),
        ("xfs", "xfs"),
        ("btrfs", "btrfs"),
    ];
    let disks = kinds.map(|(name, _)| Disk::plug(&case, name, "320M", "virtio"));
    let claims: Vec<String> = (disks.iter().zip(kinds))
        .map(|(disk, (_, fs_type))| disk.claim(&case, "320Mi", fs_type))
        .collect();
    let kept = [
        &app_and_db(&case, json!({}))[..],
        &[claimed("data", &claims[0])],
    ]
    .concat();
    let kept = case.run("kept", VM, &kept);
    kept.exec("echo precious | dd of=/data/file conv=fsync; sync /data");
    let leaving = case.run("leaving", VM, &[mounting.inline("leaving", json!({}))]);

    // In the middle of a format, mkfs is ended at its eighth write, and the first seven reach the disk.
    let mkfs = format!(
        r#"#!/bin/sh
{hold}
for device; do :; done
real=/usr/sbin/$(basename "$0") disk=$(cat "/sys/block/$(basename "$(readlink -f "$device")")/serial")
case $disk in
  *-kept) ;;
  *-blank) hold $disk ;;
  *-whole) $real "$@"; hold $disk; exit ;;
  *) [ -e /srv/shared/held/$disk ] || strace -o /dev/null -e inject=pwrite64:signal=KILL:when=8 $real "$@" ||
       {{ [ $? = 137 ] || exit; sync "$device"; hold $disk; }} ;;
esac
exec $real "$@""#
    );
    let _wrappers = Undo::after(
        VM,
        &format!(
            "cd /usr/local/sbin; tee mkfs.ext4 mkfs.xfs mkfs.btrfs <<'END'\n{mkfs}\nEND\nchmod +x mkfs.*; sync mkfs.* ."
        ),
        "rm /usr/local/sbin/mkfs.*",
    );
    let mut starting: Vec<Pod> = claims[1..]
        .iter()
        .map(|claim| case.launch(claim, VM, &[claimed("data", claim)], json!({})))
        .collect();
    for step in ["before-mount", "after-mount"] {
        let volume = mounting.inline("data", json!({"step": step}));
        starting.push(case.launch(step, VM, &[volume], json!({})));
    }
    leaving.terminate();
    let new_script = script(
        &format!(r#"init) {hold}; [ "$(hostname)" = node1 ] || hold {name}-in-install ;;"#),
        BIND,
    );
    upgraded.edit(json!({"source": {"script": new_script}}));
    let steps = [
        "blank",
        "whole",
        "ext4",
        "xfs",
        "btrfs",
        "before-mount",
        "after-mount",
        "after-unmount",
        "in-install",
    ];
    for step in steps {
        becomes(|| (step, is_held(&case, step)), (step, true));
    }

    assert_eq!(VM.run(&format!("head -c 4 {}", disks[4].device())), "XFSB");
    cut_power_and_boot();
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    kept.shows("/config/color /data/file", "greenprecious");
    leaving.delete();
    let starting: Vec<Pod> = starting.into_iter().map(Pod::running).collect();
    for pod in &starting {
        pod.exec("echo works | dd of=/data/file conv=fsync");
    }
    becomes(|| VM.read(&upgraded.file_on(VM)), Some(new_script));
    api::delete("Pod", &case.name, "");
    starting.into_iter().chain([kept]).for_each(Pod::delete);
    for ((claim, disk), (_, fs_type)) in claims.iter().zip(&disks).zip(kinds) {
        wait_until_detached(claim);
        let check = match fs_type {
            "xfs" => "xfs_repair -n",
            "btrfs" => "btrfs check",
            _ => "e2fsck -fn",
        };
        VM.run(&format!("{check} {}", disk.device()));
    }
}

/// Appends numbers to a file, and prints each one after it has been synced.
const WRITER: &str = "trap exit TERM; n=$(tail -n 1 /data/log); touch /data/log; sync /data
    while n=$((n + 1)); do echo $n >>/data/log; sync /data/log; echo $n >/progress/synced; sleep 0.2; done";

#[test]
fn synced_data_and_installed_drivers_survive_cuts_at_the_moment_that_a_step_ends() {
    let case = with_driver(Case::exclusive("ends"), "block");
    let _checksums = take_checksums_at_boot();
    let driver = case.install("share", "", BIND);
    let progress = lab_folder().join("shared").join(&case.name);
    fs::create_dir(&progress).unwrap();
    let synced = || {
        let text = fs::read_to_string(progress.join("synced")).unwrap_or_default();
        text.trim().parse::<usize>().ok()
    };

    for (round, fs_type) in ["ext4", "xfs"].into_iter().enumerate() {
        let disk = Disk::plug(&case, fs_type, "320M", "virtio");
        let claim = disk.claim(&case, "320Mi", fs_type);
        let volumes = [
            claimed("data", &claim),
            volume("progress", "hostPath", json!({"path": progress})),
            driver.inline("share", json!({})),
        ];
        let container = merged(
            case.container(&volumes),
            json!({"command": ["sh", "-c", WRITER]}),
        );
        let _ = fs::remove_file(progress.join("synced"));
        let pod = case.launch(
            fs_type,
            VM,
            &volumes,
            json!({"spec": {"containers": [container]}}),
        );
        until(synced, Option::is_some);

        // The cut follows the format and the publish by seconds, and the install at once, so the
        // kernel has written nothing of them by itself.
        let new_script = script(&format!("# {round}"), BIND);
        driver.edit(json!({"source": {"script": new_script}}));
        until(
            || driver.reports("Probed"),
            |status| status["stableRevision"] == status["revision"],
        );
        let before_the_cut = until(synced, Option::is_some).unwrap();
        cut_power_and_boot();

        assert_eq!(VM.read(&driver.file_on(VM)), Some(new_script));
        until(synced, |now| *now > Some(before_the_cut + 5));
        let log = pod.exec(&format!("head -n {before_the_cut} /data/log"));
        let expected: Vec<String> = (1..=before_the_cut).map(|n| n.to_string()).collect();
        assert_eq!(log, expected.join("\n"));
        pod.delete();
        wait_until_detached(&claim);
    }
}
