//! Tests `flexor release` on devices that their driver fails to unmount or detach.

use crate::harness::{drivers::*, *};

const IN_MEMORY: &str =
    r#"attach|waitforattach) ok ;; mountdevice) try mount -t tmpfs own "$2"; ok ;;"#;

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
