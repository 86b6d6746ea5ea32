//! Tests drivers that fail to unmount or detach a device.

use crate::harness::{drivers::*, *};

const IN_MEMORY: &str =
    r#"attach|waitforattach) ok ;; mountdevice) try mount -t tmpfs own "$2"; ok ;;"#;

#[test]
fn a_failed_detach_passes_on_a_bare_success_from_isattached_only_if_that_can_mean_no() {
    let case = Case::new("silence");
    let start = |name: &str, branches: &str| {
        let script = script(&format!("{IN_MEMORY} {branches}"), DISK);
        let driver = case
            .declare(name, &script, json!({"timeoutSeconds": 10}))
            .ready();
        let pod = case.run(name, NODE1, &[driver.inline("data", json!({}))]);
        api::delete("Pod", &case.name, name);
        (driver, pod)
    };
    let (_slow, timed_out) = start(
        "slow",
        r#"isattached) ok ;; detach) mkdir "$home/begun" && sleep 999; fail "not attached" ;;"#,
    );
    let (_late, reported_attached) = start(
        "late",
        r#"isattached) mkdir "$home/asked" && ok '"attached":true'; ok ;; detach) fail "not done" ;;"#,
    );
    [timed_out, reported_attached]
        .into_iter()
        .for_each(Pod::delete);
    let (stub, held) = start(
        "stub",
        r#"isattached) ok ;; detach) [ -e "$home/free" ] || fail busy; ok ;;"#,
    );
    until(|| stub.calls_of("detach").len(), |calls| *calls >= 3);
    assert_ne!(NODE1.records(&held.uid), Vec::<String>::new());
    std::fs::write(stub.home("free"), "").unwrap();
    held.delete();
}

#[test]
fn an_inline_device_that_stays_holds_no_pod_and_goes_when_its_driver_is_mended() {
    let case = Case::new("lingering");
    let repaired_script = script(&format!("{IN_MEMORY} detach) ok ;;"), DISK);
    let mounted = case.install(
        "mounted",
        &format!("{IN_MEMORY} unmountdevice) fail 'no device' ;;"),
        DISK,
    );
    let branches = r#"detach) fail "no such call" ;; isattached) unsupported ;;
        mount) mkdir "$home/tried" && fail "not yet"; unsupported ;;"#;
    let attached = case.install("attached", &format!("{IN_MEMORY} {branches}"), DISK);
    let pods = [("mounted", &mounted), ("attached", &attached)]
        .map(|(name, driver)| {
            case.launch(name, NODE1, &[driver.inline("data", json!({}))], json!({}))
        })
        .map(|pod| pod.running());
    assert_eq!(
        attached.calls_of("attach").len(),
        2,
        "a mount is tried again though it was never undone"
    );
    pods[0].exec("echo unflushed >/data/file");

    pods.iter().for_each(|pod| case.delete("Pod", &pod.name));
    assert_has(&pods[0].event("FailedUnmount"), "no device");
    for (driver, cause) in [(&mounted, "no device"), (&attached, "no such call")] {
        assert_has(
            &until(
                || driver.events(),
                |events| events.contains("FailedUnmountDevice"),
            ),
            cause,
        );
    }
    let folder = &mounted.calls_of("unmountdevice")[0][2];
    assert_eq!(NODE1.run(&format!("cat {folder}/file")), "unflushed");
    assert_eq!(mounted.calls_of("detach").len(), 0);

    [&mounted, &attached]
        .iter()
        .for_each(|driver| driver.edit(json!({"source": {"script": repaired_script}})));
    pods.into_iter().for_each(Pod::delete);
    assert_eq!(mounted.calls_of("detach").len(), 1);
}

#[test]
fn a_persistent_volume_is_not_detached_under_an_inline_volume_of_its_name() {
    let case = Case::new("namesake");
    let driver = case.install(
        "disk",
        &format!("{IN_MEMORY} detach) ok ;; isattached) unsupported ;;"),
        DISK,
    );
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
    let persistent = case.run("persistent", NODE1, &[claimed("data", &claim)]);
    let inline = case.run("inline", NODE1, &[driver.inline(&claim, json!({}))]);
    let neighbour = Case::additional("neighbour");
    crate::ready_made::assert_all_refused(
        &neighbour,
        vec![(
            driver.inline(&claim, json!({})),
            "give the volume another name",
        )],
    );
    persistent.delete();
    until(
        || driver.events(),
        |events| events.contains(&format!("the pod {}/inline", case.name)),
    );
    assert_eq!(driver.calls_of("detach").len(), 0);
    inline.delete();
    becomes(|| attachments_of(&claim), 0);
    assert_eq!(driver.calls_of("detach").len(), 1);
}

fn attachments_of(volume: &str) -> usize {
    let all = api::list("VolumeAttachment", "", "");
    all.iter()
        .filter(|own| own["spec"]["source"]["persistentVolumeName"] == volume)
        .count()
}

#[test]
fn a_stuck_device_is_listed_and_an_administrator_can_release_it() {
    let case = Case::new("release");
    let branches = r#"unmountdevice) case $2 in *-mounted) fail "cannot unmount" ;; esac ;;
        detach) case $2 in *-attached) fail "cannot detach" ;; esac; ok ;; isattached) unsupported ;;"#;
    let driver = case.install("disk", &format!("{IN_MEMORY} {branches}"), DISK);
    let claims = ["mounted", "attached"].map(|name| case.claim(name, &driver, "8Mi", json!({})));
    let inline = format!("{}-inline-attached", case.name);
    let volumes = [
        claimed("a", &claims[0]),
        claimed("b", &claims[1]),
        driver.inline(&inline, json!({})),
    ];
    let pod = case.run("user", NODE1, &volumes);
    assert_has(
        &NODE1.flexor(&format!("release {inline}")).unwrap_err(),
        "is Ready",
    );
    case.delete("Pod", &pod.name);

    let listed = until(
        || NODE1.volumes_of(&driver.name),
        |entries| entries.len() == 3,
    );
    for entry in listed {
        let name = text(&entry["volume"]);
        assert_eq!(
            (&entry["state"], &entry["pod"]["namespace"]),
            (&json!("Unmounting"), &json!(case.name))
        );
        let cause = if name.ends_with("mounted") {
            "cannot unmount"
        } else {
            "cannot detach"
        };
        assert_has(&text(&entry["lastError"]["text"]), cause);
        let variables = format!("NODE={} VOLUME={name}", NODE1.name);
        assert_has(
            &(case.shell()).run_block("docs/how-to/find-a-broken-volume.md", 0, &variables),
            "Released",
        );
    }
    becomes(
        || claims.each_ref().map(|claim| attachments_of(claim)),
        [0; 2],
    );
    assert_eq!(
        (NODE1.traces(&case.name), NODE1.volumes_of(&driver.name)),
        (vec![], vec![])
    );
    assert!(
        driver
            .calls_of("detach")
            .iter()
            .any(|call| call[2] == claims[0])
    );
    until(
        || driver.events(),
        |events| events.contains("VolumeReleased"),
    );
}
