//! Tests the ready-made drivers `flexor/local` and `flexor/loop` with the real scheduler and kubelets.

use crate::{
    disks::{grow, mebibytes, run_raw},
    harness::{claims::*, drivers::claimed, *},
    ready_made::{assert_passes_check, example, with_driver},
};

#[test]
fn local_gives_each_claim_a_folder() {
    let case = with_driver(Case::new("local"), "local");
    example(&case, "local", &[])("touch /data/file");
    let top = format!("/srv/node/{}", case.name);
    assert_passes_check("local", &format!("-o path={top}/check --grow 1Gi:2Gi"));
    let parent = format!("{top}/a b");
    let more = json!({"parameters": {"path": parent}, "mountOptions": ["noexec"]});
    let class = case.class("own", "flexor/local", merged(at_once_on(NODE1), more));
    case.request("data", &class, "1Mi", json!({}));
    case.bound("data");
    let as_user = json!({"spec": {"securityContext": {"runAsUser": 1000}}});
    let pod = case
        .launch("user", NODE1, &[claimed("data", "data")], as_user)
        .running();
    assert_has(
        &pod.exec("mkdir /data/inner; grep ' /data ' /proc/mounts"),
        "noexec",
    );
    assert_eq!(NODE1.run(&format!("stat -c %a '{parent}'")), "700");
    grow(&case, &pod, "data", "2Mi");
    pod.exec("head -c 1048576 /dev/zero >/data/file");
    let viewer = case.viewer();
    until(
        || viewer("claims").expect(0),
        |table| table.contains("2Mi 1.0Mi (50%)"),
    );
    pod.delete();
    case.delete_claim("data");
    assert!(NODE1.list(&parent).is_empty());
}

#[test]
fn loop_runs_its_static_example_and_passes_the_check() {
    let case = with_driver(Case::new("loop"), "loop");
    example(&case, "loop", &[])("touch /data/file");
    assert_passes_check(
        "loop",
        "--static -o size=320Mi --fs-type xfs --grow 320Mi:400Mi",
    );
    assert_passes_check("loop", "--fs-type xfs --grow 320Mi:400Mi");
}

#[test]
fn loop_provisions_limits_grows_clones_and_deletes() {
    let case = with_driver(Case::new("images"), "loop");
    example(&case, "loop-class", &[])("touch /data/file");
    let xfs =
        json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}, "mountOptions": ["noatime"]});
    let class = case.class("xfs", "flexor/loop", xfs);
    case.request("source", &class, "320Mi", json!({}));
    let first = case
        .schedule("first", NODE1, &[claimed("data", "source")], json!({}))
        .running();
    let mount = first.exec("echo precious >/data/file; ! fallocate -l 330M /data/large && rm -f /data/large && grep ' /data ' /proc/mounts");
    assert_has(&mount, "xfs rw,noatime");
    grow(&case, &first, "source", "400Mi");

    case.request("copy", &class, "640Mi", clone_of("source"));
    let second = case
        .schedule("second", NODE2, &[claimed("data", "copy")], json!({}))
        .running();
    assert_eq!(
        second.exec("cat /data/file; echo changed >/data/file"),
        "precious"
    );
    assert!(mebibytes(&second, "/data") > 500);
    first.shows("/data/file", "precious");

    let at_once = case.class("now", "flexor/loop", at_once_on(NODE1));
    case.request("raw", &at_once, "8Mi", json!({"volumeMode": "Block"}));
    case.bound("raw");
    let raw = run_raw(&case, "raw", "raw", false);
    assert_eq!(raw.exec("blockdev --getsize64 /dev/disk"), "8388608");

    let volumes = case.volumes();
    let files = || {
        Vec::from_iter(
            NODES
                .map(|node| node.run("find /var/lib/flexor-loop/ || :"))
                .join("\n")
                .lines()
                .filter(|file| volumes.iter().any(|own| file.contains(own)))
                .map(str::to_owned),
        )
    };
    assert_eq!(
        files().iter().filter(|file| file.ends_with(".img")).count(),
        4
    );
    api::delete("Pod", &case.name, "");
    api::delete(CLAIM, &case.name, "");
    volumes.iter().for_each(|volume| wait_until_deleted(volume));
    assert_eq!(files(), Vec::<String>::new());
}
