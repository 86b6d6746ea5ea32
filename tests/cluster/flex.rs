//! Tests inline flex volumes: the policy that allows them, and the unusual behaviour of real
//! drivers.

use crate::harness::{drivers::*, *};

#[test]
fn a_driver_serves_native_and_inline_volumes_and_they_leave_nothing() {
    let case = Case::new("both");
    let driver = case.install("share", "", BIND);
    for node in NODES {
        let pod = case.run(
            node.name,
            node,
            &[
                driver.native("native", json!({})),
                driver.inline("inline", json!({})),
            ],
        );
        assert_eq!(
            pod.exec(&format!(
                "echo {0} >/native/{0}; cat /inline/{0}",
                node.name
            )),
            node.name
        );
        let folder = format!(
            "/var/lib/flexor/pods/{}/volumes/{}/inline",
            pod.uid,
            driver.folder()
        );
        assert_eq!(node.mounts(&folder).len(), 1);
        pod.delete();
        assert_eq!(driver.read(&format!("data/{}", node.name)), node.name);
        assert_eq!(
            driver
                .calls_of("unmount")
                .iter()
                .filter(|call| call[2] == folder)
                .count(),
            1
        );
    }
}

#[test]
fn a_refused_volume_gets_an_event_that_says_what_to_do() {
    let case = Case::new("policy");
    let declare = |name, more| case.declare(name, &script("", BIND), more).ready();
    let closed = declare("closed", json!({"inlineVolumes": null}));
    let elsewhere = declare(
        "elsewhere",
        json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node2"}}}),
    );
    let by_namespace = declare(
        "picky",
        json!({"inlineVolumes": {"namespaceSelector": {"matchLabels": {"team": case.name}}}}),
    );
    let by_option = declare(
        "narrow",
        json!({"inlineVolumes": {"allowedOptions": ["server"]}}),
    );
    let refusals = [
        (
            closed.inline("v", json!({})),
            "set inlineVolumes on the FlexDriver",
        ),
        (elsewhere.inline("v", json!({})), "check nodeSelector"),
        (
            by_namespace.inline("v", json!({})),
            "widen inlineVolumes.namespaceSelector",
        ),
        (
            by_option.inline("v", json!({"program": "/bin/sh"})),
            "may not set the option \"program\"",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": "no/such"})),
            "unknown driver no/such: create a FlexDriver",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": "../x"})),
            "write vendor/name",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": null})),
            "has no flexor.dev/driver",
        ),
        (
            by_namespace.inline("v", json!({"Kubernetes.IO/pod.namespace": "kube-system"})),
            "is reserved",
        ),
        (
            by_namespace.inline("v", json!({"csi.storage.K8S.io/x": ""})),
            "is reserved",
        ),
    ];
    let pods: Vec<_> = (refusals.into_iter().enumerate())
        .map(|(n, (volume, remedy))| {
            (
                case.launch(&format!("p{n}"), NODE1, &[volume], json!({})),
                remedy,
            )
        })
        .collect();
    pods.iter()
        .for_each(|(pod, remedy)| assert_has(&pod.event(remedy), "FailedMount"));
    assert!(
        [&closed, &elsewhere, &by_namespace, &by_option]
            .iter()
            .all(|driver| driver.calls_of("mount").is_empty())
    );

    case.patch(
        "Namespace",
        &case.name,
        json!({"metadata": {"labels": {"team": case.name}}}),
    );
    case.run(
        "admitted",
        NODE1,
        &[
            by_namespace.inline("a", json!({})),
            by_option.inline("b", json!({"server": "x"})),
        ],
    );
    pods.iter()
        .for_each(|(pod, _)| api::delete("Pod", &case.name, &pod.name));
    pods.into_iter().for_each(|(pod, _)| pod.delete());
}

#[test]
fn kubelet_plugin_none_closes_the_native_way() {
    let case = Case::new("none");
    let driver = case.install("share", "", BIND);
    driver.edit(json!({"kubeletPlugin": "None"}));
    driver.reports("Probed");
    assert_eq!(
        NODES.map(|node| node.list(node.plugin_folder).contains(&driver.folder())),
        [false; 2]
    );
    case.run("inline", NODE1, &[driver.inline("data", json!({}))])
        .delete();
}

#[test]
fn drivers_that_mount_nothing_work_once_that_is_allowed() {
    let case = Case::new("habits");
    let declare = |name, branches| {
        case.declare(name, &script(branches, BIND), json!({"verifyMount": false}))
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
    let pod = case.run(
        "user",
        NODE1,
        &[
            folder.inline("folder", json!({})),
            link.inline("link", json!({})),
            leaves_files.inline("untidy", json!({})),
        ],
    );
    assert_eq!(
        pod.exec("echo kept | tee /link/marker >/untidy/marker; cat /folder/file"),
        "unpacked"
    );
    pod.delete();
    assert_eq!(link.read("data/marker"), "kept");
    let kept = case
        .event("user", "FilesLeft")
        .split(' ')
        .find(|word| word.starts_with('/'))
        .unwrap()
        .trim_end_matches(':')
        .to_owned();
    assert_eq!(
        NODE1.run(&format!("cat {kept}/marker; rm -r {kept}")),
        "kept"
    );

    let mounts_nothing = case.install("liar", "mount) ok ;;", BIND);
    case.launch(
        "lied-to",
        NODE1,
        &[mounts_nothing.inline("data", json!({}))],
        json!({}),
    )
    .event("set verifyMount: false");
    assert_eq!(
        mounts_nothing.calls_of("unmount")[0][2],
        mounts_nothing.calls_of("mount")[0][2]
    );
}

#[test]
fn read_only_is_enforced_on_nested_mounts_too() {
    let case = Case::new("readonly");
    let nested = r#"mount) mount -t tmpfs a "$2"; mkdir "$2/in"; mount -t tmpfs -o nosuid b "$2/in"; echo deep >"$2/in/file"; ok ;;
                    unmount) try umount "$2/in"; try umount "$2"; ok ;;"#;
    let driver = case.install("nested", nested, BIND);
    let pod = case.run(
        "reader",
        NODE1,
        &[merged(
            driver.inline("data", json!({})),
            json!({"csi": {"readOnly": true}}),
        )],
    );
    assert_eq!(pod.exec("cat /data/in/file"), "deep");
    for file in ["/data/new", "/data/in/new"] {
        assert_has(
            &pod.try_exec(&format!("touch {file}")).unwrap_err(),
            "Read-only file system",
        );
    }
    assert_has(&NODE1.mounts(&pod.target("data"))[1], " ro,nosuid");
    assert_has(
        &driver.calls_of("mount")[0][3],
        r#""kubernetes.io/readwrite":"ro""#,
    );
    pod.delete();
    assert_eq!(
        case.events("reader")
            .iter()
            .filter(|event| event.starts_with("FailedUnmount"))
            .count(),
        0
    );
}

#[test]
fn a_mount_that_comes_late_never_makes_a_read_only_volume_writable() {
    let case = Case::new("late");
    let driver = case
        .declare(
            "late",
            &script("mount|unmount) ok ;;", BIND),
            json!({"verifyMount": false}),
        )
        .ready();
    let read_only = merged(
        driver.inline("ro", json!({})),
        json!({"csi": {"readOnly": true}}),
    );
    let pod = case.run("user", NODE1, &[read_only, driver.inline("rw", json!({}))]);
    for call in driver.calls_of("mount") {
        NODE1.run(&format!("mount -t tmpfs late {}", call[2]));
    }
    NODE1.run(&format!("test $(stat -fc %T {}) = tmpfs", pod.target("rw")));
    assert_has(
        &NODE1
            .try_run(&format!("touch {}/new", pod.target("ro")))
            .unwrap_err(),
        "Read-only",
    );
    pod.delete();
}

#[test]
fn a_driver_finds_the_pods_other_volumes_beside_its_own() {
    let case = Case::new("beside");
    case.config_map("archive", json!({"file": "packed"}));
    let unpacks =
        r#"mount) try cp "$2/../../kubernetes.io~configmap/archive/file" "$home/data" ;;"#;
    let driver = case.install("share", unpacks, BIND);
    let archive = volume("archive", "configMap", json!({"name": "archive"}));
    let pod = case.run(
        "user",
        NODE2,
        &[
            archive,
            driver.inline("a", json!({})),
            driver.inline("b", json!({})),
        ],
    );
    pod.shows("/a/file", "packed");
    pod.delete();
}

#[test]
fn a_folder_that_a_driver_makes_beside_its_own_is_kept_and_holds_up_no_pod() {
    let case = Case::new("litter");
    let makes_folder = r#"mount) mkdir -p "$2/../../kubernetes.io~nfs/own" ;;"#;
    let driver = case.install("share", makes_folder, BIND);
    let pod = case.run("user", NODE2, &[driver.inline("data", json!({}))]);
    case.delete("Pod", "user");
    becomes(|| NODE2.records(&pod.uid), Vec::<String>::new());
    NODE2.run(&format!(
        "cd /var/lib/flexor/pods; rmdir -p {}/volumes/kubernetes.io~nfs/own",
        pod.uid
    ));
    pod.delete();
}

#[test]
fn fs_group_follows_the_capability_and_the_change_policy() {
    let case = Case::new("group");
    let (driver, opted_out) = (
        case.install("share", "", BIND),
        case.install(
            "out",
            r#"init) ok '"capabilities":{"attach":false,"fsGroup":false}' ;;"#,
            BIND,
        ),
    );
    let plant = |name: &str| {
        [&driver, &opted_out].map(|own| {
            NODE1.run(&format!(
                "cd {}; install -m 600 /dev/null {name}; chgrp 0 {name}; ln -sf /etc/hostname link",
                own.home("data").display()
            ))
        })
    };
    let run = |name, policy: &str| {
        plant(name);
        let context =
            json!({"spec": {"securityContext": {"fsGroup": 2000, "fsGroupChangePolicy": policy}}});
        let pod = case
            .launch(
                name,
                NODE1,
                &[
                    driver.inline("in", json!({})),
                    opted_out.inline("out", json!({})),
                ],
                context,
            )
            .running();
        pod.exec(&format!("stat -c '%a %g' /in /in/{name} /out/{name}"))
    };
    assert_eq!(run("first", "OnRootMismatch"), "2775 2000\n660 2000\n600 0");
    assert_eq!(run("skipped", "OnRootMismatch"), "2775 2000\n600 0\n600 0");
    assert_eq!(run("always", "Always"), "2775 2000\n660 2000\n600 0");
    assert_eq!(NODE1.run("stat -c %g /etc/hostname"), "0");
}

#[test]
fn an_unmount_that_unmounts_nothing_costs_no_data() {
    let case = Case::new("marker");
    let driver = case.install("lazy", "unmount) ok ;;", BIND);
    let pod = case.run("user", NODE2, &[driver.inline("data", json!({}))]);
    pod.exec("mkdir /data/folder; echo precious >/data/folder/marker");
    pod.delete();
    assert_eq!(driver.read("data/folder/marker"), "precious");
}

#[test]
fn a_failing_unmount_is_told_to_the_pod_and_tried_again() {
    let case = Case::new("stuck");
    let driver = case.install(
        "share",
        r#"unmount) [ -e "$home/mended" ] || fail "cannot flush" ;;"#,
        BIND,
    );
    let pod = case.run("user", NODE1, &[driver.inline("data", json!({}))]);
    api::delete("Pod", &case.name, "user");
    assert_has(&pod.event("FailedUnmount"), "cannot flush");
    until(|| driver.calls_of("unmount").len(), |tries| *tries > 1);
    std::fs::write(driver.home("mended"), "").unwrap();
    assert_eq!(pod.count_events("FailedUnmount"), 1);
    pod.delete();
}

#[test]
fn a_driver_finds_what_an_administrator_put_beside_it() {
    let case = Case::new("sibling");
    let driver = case.install(
        "share",
        r#"mount) cat "$(dirname "$0")/config" >"$home/data/$(basename "$0")" ;;"#,
        BIND,
    );
    NODE1.run(&format!(
        "echo beside >$(dirname {})/config",
        driver.file_on(NODE1)
    ));
    becomes(
        || {
            NODE1.try_run(&format!(
                "cat /var/lib/flexor/drivers/*/{}/config",
                driver.folder()
            ))
        },
        Ok("beside".to_owned()),
    );
    case.run("user", NODE1, &[driver.inline("data", json!({}))])
        .shows("/data/share", "beside");
    NODE1.run(&format!("rm $(dirname {})/config", driver.file_on(NODE1)));
}

#[test]
fn an_unmount_that_fails_after_unmounting_gets_another_try() {
    let case = Case::new("upload");
    let driver = case.install(
        "share",
        r#"unmount) if mountpoint -q "$2"; then umount "$2"; fail 'cannot upload'; fi; touch "$home/uploaded"; ok ;;"#,
        BIND,
    );
    case.run("user", NODE1, &[driver.inline("data", json!({}))])
        .delete();
    assert!(driver.home("uploaded").exists());
}
