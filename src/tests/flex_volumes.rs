//! Flex volumes with real mounts, and the unusual habits of real drivers.

use std::fs;

use serde_json::json;

use super::{
    cluster::{BIND, Cluster},
    kubelet::{mounts, read_only},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes},
};
use crate::{
    host::mount::mountinfo,
    protocol::options::Secrets,
    volumes::{request::Plugin, table::entry::State},
};

fn publish(cluster: &Cluster, pod: &Pod, secrets: Secrets) -> Result<(), String> {
    pod.publish(
        &cluster.nodes[0],
        Plugin::Flex,
        "data",
        json!({"flexor.dev/driver": "example/share"}),
        secrets,
    )
}

#[test]
fn a_reply_is_found_amid_noise_on_either_stream() {
    let cluster = private_cluster();
    let noisy = r#"mount) echo 'warning: {old}' >&2; mount --bind "$home/data" "$2"; head -c 30000000 /dev/zero | tr '\0' x; echo
                          echo '{"Status": "Success", "MESSAGE": "done"}' >&2; echo bye; exit 0 ;;"#;
    let (driver, pod) = (
        cluster.install("share", noisy),
        Pod::create(&cluster, json!([])),
    );
    publish(&cluster, &pod, Secrets::default()).unwrap();
    assert_eq!(driver.calls(), "node1:mount");
}

#[test]
fn a_failing_unmount_keeps_the_volume_tells_the_pod_and_hides_secrets() {
    let cluster = private_cluster();
    let refuses = r#"unmount) [ -e "$home/may-unmount" ] || fail "hunter2 is busy" ;;"#;
    let (driver, pod, node) = (
        cluster.install("share", refuses),
        Pod::create(&cluster, json!([])),
        &cluster.nodes[0],
    );
    publish(
        &cluster,
        &pod,
        Secrets([("password".to_owned(), b"hunter2".to_vec())].into()),
    )
    .unwrap();
    fs::write(pod.target("data").join("file"), "kept").unwrap();

    assert_has(
        &pod.unpublish(node, Plugin::Flex, "data").unwrap_err(),
        "[redacted] is busy",
    );
    assert_has(&pod.event("FailedUnmount"), "[redacted] is busy");
    assert_eq!(node.volumes.list()[0].state, State::Unmounting);

    fs::write(driver.home("may-unmount"), "").unwrap();
    pod.unpublish(node, Plugin::Flex, "data").unwrap();
    assert!(node.volumes.list().is_empty() && mountinfo::under(&node.root).unwrap().is_empty());
    assert_eq!(
        fs::read_to_string(driver.home("data/file")).unwrap(),
        "kept"
    );
}

#[test]
fn drivers_that_mount_nothing_work_once_that_is_allowed() {
    let cluster = private_cluster();
    let declare = |name, branches| {
        cluster
            .declare(
                name,
                &cluster.script(branches, BIND),
                json!({"verifyMount": false}),
            )
            .ready()
    };
    let folder = declare(
        "folder",
        r#"mount) echo unpacked >"$2/file"; ok ;; unmount) rm -r "$2"; ok ;;"#,
    );
    let link = declare(
        "link",
        r#"mount) rmdir "$2"; ln -s "$home/data" "$2"; ok ;; unmount) rm "$2"; ok ;;"#,
    );
    let leaves_files = declare("untidy", r#"mount|unmount) ok ;;"#);
    let pod = cluster.run(
        "user",
        &[
            folder.inline("folder", json!({})),
            link.inline("link", json!({})),
            leaves_files.inline("untidy", json!({})),
        ],
    );
    assert_eq!(
        pod.exec("echo kept | tee link/marker >untidy/marker; cat folder/file"),
        "unpacked"
    );
    pod.delete();
    assert_eq!(link.read("data/marker"), "kept");
    let kept = pod
        .event("FilesLeft")
        .split(' ')
        .find(|word| word.starts_with('/'))
        .unwrap()
        .trim_end_matches(':')
        .to_owned();
    assert_eq!(cluster.nodes[0].run(&format!("cat {kept}/marker")), "kept");

    let mounts_nothing = cluster.install("liar", "mount) ok ;;");
    cluster
        .launch("lied-to", &[mounts_nothing.inline("data", json!({}))])
        .event("set verifyMount: false");
    assert_eq!(
        mounts_nothing.calls_of("unmount")[0][2],
        mounts_nothing.calls_of("mount")[0][2]
    );
}

#[test]
fn read_only_is_enforced_on_nested_mounts_too() {
    let cluster = private_cluster();
    let nested = r#"mount) mount -t tmpfs a "$2"; mkdir "$2/in"; mount -t tmpfs -o nosuid b "$2/in"; echo deep >"$2/in/file"; ok ;;
                    unmount) try umount "$2/in"; try umount "$2"; ok ;;"#;
    let driver = cluster.install("nested", nested);
    let pod = cluster.run("reader", &[read_only(driver.inline("data", json!({})))]);
    assert_eq!(pod.exec("cat data/in/file"), "deep");
    for file in ["data/new", "data/in/new"] {
        assert_has(
            &pod.try_exec(&format!("touch {file}")).unwrap_err(),
            "Read-only file system",
        );
    }
    assert_has(&mounts(&pod.target("data"))[1], " ro,nosuid");
    assert_has(
        &driver.calls_of("mount")[0][3],
        r#""kubernetes.io/readwrite":"ro""#,
    );
    pod.delete();
    assert_eq!(pod.count_events("FailedUnmount"), 0);
}

#[test]
fn a_mount_that_comes_late_never_makes_a_read_only_volume_writable() {
    let cluster = private_cluster();
    let driver = cluster
        .declare(
            "late",
            &cluster.script("mount|unmount) ok ;;", BIND),
            json!({"verifyMount": false}),
        )
        .ready();
    let reading = read_only(driver.inline("ro", json!({})));
    let pod = cluster.run("user", &[reading, driver.inline("rw", json!({}))]);
    for call in driver.calls_of("mount") {
        cluster.nodes[0].run(&format!("mount -t tmpfs late {}", call[2]));
    }
    assert_eq!(pod.exec("stat -fc %T rw"), "tmpfs");
    assert_has(&pod.try_exec("touch ro/new").unwrap_err(), "Read-only");
    pod.delete();
}

#[test]
fn a_folder_that_a_driver_makes_beside_its_own_is_kept_and_holds_up_no_pod() {
    let cluster = private_cluster();
    let makes_folder = r#"mount) mkdir -p "$2/../../kubernetes.io~nfs/own" ;;"#;
    let driver = cluster.install("share", makes_folder);
    let pod = cluster.run("user", &[driver.inline("data", json!({}))]);
    pod.end();
    becomes(
        || cluster.nodes[0].records(&pod.id.uid),
        Vec::<String>::new(),
    );
    cluster.nodes[0].run(&format!(
        "cd state/pods; rmdir -p {}/volumes/kubernetes.io~nfs/own",
        pod.id.uid
    ));
    pod.delete();
}

#[test]
fn an_unmount_that_unmounts_nothing_costs_no_data() {
    let cluster = private_cluster();
    let driver = cluster.install("lazy", "unmount) ok ;;");
    let pod = cluster.run("user", &[driver.inline("data", json!({}))]);
    pod.exec("mkdir data/folder; echo precious >data/folder/marker");
    pod.delete();
    assert_eq!(driver.read("data/folder/marker"), "precious");
}

#[test]
fn a_driver_finds_what_an_administrator_put_beside_it() {
    let cluster = private_cluster();
    let driver = cluster.install(
        "share",
        r#"mount) cat "$(dirname "$0")/config" >"$home/data/$(basename "$0")" ;;"#,
    );
    let node = &cluster.nodes[0];
    node.run("echo beside >plugins/example~share/config");
    becomes(
        || node.run("cat state/drivers/*/example~share/config || :"),
        "beside",
    );
    cluster
        .run("user", &[driver.inline("data", json!({}))])
        .shows("data/share", "beside");
}

#[test]
fn an_unmount_that_fails_after_unmounting_gets_another_try() {
    let cluster = private_cluster();
    let driver = cluster.install(
        "share",
        r#"unmount) if mountpoint -q "$2"; then umount "$2"; fail 'cannot upload'; fi; touch "$home/uploaded"; ok ;;"#);
    cluster
        .run("user", &[driver.inline("data", json!({}))])
        .delete();
    assert!(driver.home("uploaded").exists());
}

#[test]
fn a_volume_that_cannot_be_mounted_again_is_not_listed_as_ready() {
    let cluster = private_cluster();
    let driver = cluster.install(
        "share",
        r#"mount) [ ! -e "$home/away" ] || fail "no route" ;;"#,
    );
    let (pod, node) = (Pod::create(&cluster, json!([])), &cluster.nodes[0]);
    let publish = || publish(&cluster, &pod, Secrets::default());
    publish().unwrap();
    // Simulate a reboot: the record says Ready, but nothing is mounted.
    node.run(&format!(
        "umount {} state/pods/*/volumes/example~share/data",
        pod.target("data").display()
    ));
    fs::write(driver.home("away"), "").unwrap();
    assert_has(&publish().unwrap_err(), "no route");
    assert_eq!(cluster.state_of(&pod, "data"), State::Failed);
    fs::remove_file(driver.home("away")).unwrap();
    publish().unwrap();
    assert_eq!(cluster.state_of(&pod, "data"), State::Ready);
    pod.unpublish(node, Plugin::Flex, "data").unwrap();
    pod.delete();
}
