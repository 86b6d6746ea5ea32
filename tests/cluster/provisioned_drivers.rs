//! Tests the claims of the ready-made drivers `flexor/local` and `flexor/loop`.

use crate::{
    disks::{grow, mebibytes, run_raw},
    disruptive::Undo,
    harness::{claims::*, drivers::claimed, *},
    loop_driver::share_the_store,
    ready_made::{assert_passes_check, example, with_driver},
};

#[test]
fn local_gives_each_claim_a_folder_and_deletes_nothing_else() {
    let case = with_driver(Case::new("local"), "local");
    example(&case, "local", &[])("touch /data/file");
    let top = format!("/srv/node/{}", case.name);
    assert_passes_check("local", &format!("-o path={top}/check --grow 1Gi:2Gi"));
    let (parent, outside) = (format!("{top}/a b"), format!("{top}/outside"));
    let class = |name, path: &str, options: Value| {
        let more = json!({"parameters": {"path": path}, "mountOptions": options});
        case.class(name, "flexor/local", merged(at_once_on(NODE1), more))
    };
    case.request(
        "data",
        &class("own", &parent, json!(["noexec"])),
        "1Mi",
        json!({}),
    );
    let volume = case.bound("data");
    NODE1.run(&format!("mkdir {outside}; touch {outside}/precious"));
    let pod = case
        .launch(
            "user",
            NODE1,
            &[claimed("data", "data")],
            json!({"spec": {"securityContext": {"runAsUser": 1000}}}),
        )
        .running();
    assert_has(
        &pod.exec(&format!(
            "ln -s {outside} /data/link; mkdir /data/inner; grep ' /data ' /proc/mounts"
        )),
        "noexec",
    );
    assert_eq!(NODE1.run(&format!("stat -c %a '{parent}'")), "700");
    grow(&case, &pod, "data", "2Mi");
    pod.delete();

    let inner = format!("'{parent}/{volume}/inner'");
    let bound = Undo::after(
        NODE1,
        &format!("mount --bind {outside} {inner}"),
        &format!("umount {inner}"),
    );
    case.delete(CLAIM, "data");
    until(
        || volume_events(&volume),
        |events| events.contains("something is mounted"),
    );
    drop(bound);
    wait_until_deleted(&volume);
    assert_eq!(
        (NODE1.list(&parent), NODE1.list(&outside)),
        (vec![], vec!["precious".to_owned()])
    );

    a_folder_on_its_own_disk_is_deleted_only_when_that_is_there_and_free(
        &case,
        &top,
        &class("disk", &format!("{top}/disk/volumes"), json!([])),
    );

    for (name, path, options, cause) in [
        ("relative", "srv", json!([]), "write an absolute path"),
        (
            "climbing",
            &format!("{parent}/../outside"),
            json!([]),
            "write an absolute path",
        ),
        ("options", &parent, json!(["uid=7"]), "a folder takes only"),
    ] {
        case.request(name, &class(name, path, options), "1Mi", json!({}));
        case.event(name, cause);
        case.delete(CLAIM, name);
    }
}

fn a_folder_on_its_own_disk_is_deleted_only_when_that_is_there_and_free(
    case: &Case,
    top: &str,
    class: &str,
) {
    let mount = |how: &str, point: &str| {
        Undo::after(
            NODE1,
            &format!("cd {top}; mkdir -p {point}; mount {how} {point}"),
            &format!("umount {top}/{point}"),
        )
    };
    let _store = mount("-t tmpfs tmpfs", "store");
    let disk = mount("--bind store", "disk");
    case.request("data", class, "1Mi", json!({}));
    let volume = case.bound("data");
    let says = |part: &str| {
        drop(until(
            || volume_events(&volume),
            |events| events.contains(part),
        ))
    };
    let backup = mount(&format!("--bind disk/volumes/{volume}"), "backup");
    case.delete(CLAIM, "data");
    says(&format!("unmount {top}/backup"));
    drop((disk, backup));
    says("mount that disk");
    let _disk = mount("--bind store", "disk");
    wait_until_deleted(&volume);
    assert!(NODE1.list(&format!("{top}/store/volumes")).is_empty());
}

#[test]
fn loop_provisions_limits_grows_clones_and_deletes() {
    let case = with_driver(Case::new("images"), "loop");
    share_the_store();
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

    // The scheduler prefers the other node, and has to follow the clone to its source.
    case.request("copy", &class, "640Mi", clone_of("source"));
    let term = json!({"weight": 100, "preference": {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [NODE2.name]}]}});
    let affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}});
    let second = case
        .launch(
            "second",
            NODE1,
            &[claimed("data", "copy")],
            json!({"spec": {"nodeName": "", "affinity": affinity}}),
        )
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
    case.request("huge", &at_once, "2Ti", json!({}));
    case.event("huge", "write a size from 1Mi to 1Ti");
    let named = case.class(
        "named",
        "flexor/loop",
        merged(at_once_on(NODE1), json!({"parameters": {"image": "one"}})),
    );
    case.request("named", &named, "8Mi", json!({}));
    case.event("named", "remove the parameter image");

    let volumes = case.volumes();
    let files = || {
        Vec::from_iter(
            NODE1
                .run("find /var/lib/flexor-loop/ || :")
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
