//! Tests inline flex volumes, where a real kubelet matters.

use crate::harness::{drivers::*, *};

#[test]
fn a_driver_serves_native_and_inline_volumes_and_they_leave_nothing() {
    let case = Case::new("both");
    // With this selector, the agent needs its right to read the Namespace.
    let own = json!({"matchLabels": {"kubernetes.io/metadata.name": case.name}});
    let policy = json!({"inlineVolumes": {"namespaceSelector": own}});
    let driver = case.declare("share", &script("", BIND), policy).ready();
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
