//! Tests how a driver's new revisions roll out across the nodes, and how a driver is removed.

use crate::harness::{drivers::*, *};

fn version(number: u32) -> Value {
    json!({"source": {"script": script(&format!("unmount) echo {number} >>\"$home/unmounted-by\" ;;"), BIND)}})
}

fn declare(case: &Case, more: Value) -> Driver<'_> {
    case.declare("share", "", merged(version(1), more)).ready()
}

/// Returns the driver's version in each node's plugin folder.
fn installed(driver: &Driver) -> [Option<u32>; 2] {
    NODES.map(|node| {
        (1..9).find(|number| {
            node.read(&driver.file_on(node)) == Some(text(&version(*number)["source"]["script"]))
        })
    })
}

fn is_labelled(driver: &Driver, node: Node) -> bool {
    api::get("Node", "", node.name)["metadata"]["labels"]
        [format!("ready.flexor.dev/{}", driver.resource)]
        == "true"
}

fn remaining_files(driver: &Driver, node: Node) -> String {
    node.run(&format!(
        "find /var/lib/flexor/drivers /var/lib/flexor/installed /var/lib/flexor/serving {} -name '*{}*' 2>/dev/null || :",
        node.plugin_folder,
        driver.folder()
    ))
}

#[test]
fn a_failed_probe_halts_the_rollout_and_the_earlier_spec_rolls_back() {
    let case = Case::new("halt");
    let driver = declare(&case, json!({}));
    let stable = driver.reports("Probed")["stableRevision"].take();
    driver.edit(json!({"source": {"script": script("init) touch \"$home/tried-on-$(hostname)\"; fail broken ;;", "")}}));
    let status = driver.reports("InitFailed");
    assert_eq!(
        (
            &status["stableRevision"],
            &status["updatedNodes"],
            &status["failures"][0]["node"]
        ),
        (&stable, &json!(0), &json!("node1"))
    );
    for kind in ["Degraded", "Stalled"] {
        assert_has(
            &text(&api::condition(&driver.get(), kind)["message"]),
            "On node1: ",
        );
    }
    case.run(
        "still-served",
        NODE1,
        &[driver.inline("a", json!({})), driver.native("b", json!({}))],
    );
    assert_eq!(
        (
            installed(&driver),
            is_labelled(&driver, NODE1),
            driver.home("tried-on-node2").exists()
        ),
        ([Some(1); 2], true, false)
    );

    driver.edit(version(1));
    assert_eq!(driver.reports("Probed")["revision"], stable);
    becomes(
        || {
            api::list(
                "ControllerRevision",
                "flexor-system",
                &format!("labelSelector=flexor.dev/flexdriver={}", driver.resource),
            )
            .len()
        },
        1,
    );
}

#[test]
fn periodic_probes_move_the_label_and_a_pod_waits_for_it() {
    let case = Case::new("probes");
    let tool = format!("/usr/local/bin/{}", case.name);
    let on_node2 = json!({"requires": [case.name], "probePeriodSeconds": 1, "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node2"}}});
    NODE2.run(&format!("cp /bin/true {tool}"));
    let driver = declare(&case, on_node2);
    NODE2.run(&format!("rm {tool}"));
    driver.reports("RequiredCommandMissing");
    assert!(!is_labelled(&driver, NODE2));

    let term = json!({"matchExpressions": [{"key": format!("ready.flexor.dev/{}", driver.resource), "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let launch = |name| {
        case.launch(
            name,
            NODE2,
            &[driver.inline("data", json!({}))],
            json!({"spec": {"nodeName": null, "affinity": affinity}}),
        )
    };
    let waiting = launch("waiting");
    waiting.event("FailedScheduling");
    NODE2.run(&format!("cp /bin/true {tool}"));
    waiting.event("Successfully assigned");
    // The kubelet fails that pod if it gets it before it gets the label, so another pod shows the mount.
    until(
        || waiting.get()["status"].take(),
        |status| !status["startTime"].is_null() || status["phase"] == "Failed",
    );
    assert_eq!(launch("user").running().count_events("FailedMount"), 0);
}

#[test]
fn deletion_waits_for_every_volume_and_then_leaves_nothing() {
    let case = Case::new("removal");
    let driver = declare(&case, json!({}));
    let (native, inline) = (
        case.run("native", NODE1, &[driver.native("v", json!({}))]),
        case.run("inline", NODE2, &[driver.inline("v", json!({}))]),
    );
    api::delete("FlexDriver", "", &driver.resource);
    until(
        || driver.message("InUse"),
        |message| {
            message.contains("node1, node2") && message.contains(&format!("{}/native", case.name))
        },
    );
    case.launch("late", NODE2, &[driver.inline("v", json!({}))], json!({}))
        .event("takes no new volumes");
    assert!(!is_labelled(&driver, NODE1));
    native.delete();
    until(
        || driver.message("InUse"),
        |message| message.contains("for node2.") && message.contains("/inline"),
    );
    inline.delete();
    becomes(|| driver.get(), Value::Null);
    assert_eq!(NODES.map(|node| remaining_files(&driver, node)), ["", ""]);
}

#[test]
fn retain_leaves_the_plain_driver_and_waits_for_no_native_volume() {
    let case = Case::new("retain");
    let driver = declare(&case, json!({"deletionPolicy": "Retain"}));
    let pod = case.run("native", NODE1, &[driver.native("v", json!({}))]);
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(installed(&driver), [Some(1); 2]);
    pod.delete();
    for node in NODES {
        node.run(&format!("rm -r {}/{}", node.plugin_folder, driver.folder()));
        assert_eq!(remaining_files(&driver, node), "");
    }
}

#[test]
fn a_flexdriver_that_cannot_be_decoded_says_so_keeps_serving_and_stops_no_other() {
    let case = Case::new("undecodable");
    let driver = declare(&case, json!({}));
    let too_large = json!({"rollout": {"maxUnavailable": 9_999_999_999_u64}});
    driver.edit(merged(version(2), too_large.clone()));
    assert_has(
        &driver.message("InvalidSpec"),
        "spec.rollout.maxUnavailable",
    );
    let new_driver = case.declare("newborn", &script("", BIND), too_large);
    new_driver.reports("InvalidSpec");

    let disk = case.install("disk", "", DISK);
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    case.run(
        "user",
        NODE1,
        &[driver.inline("a", json!({})), claimed("disk", &claim)],
    )
    .delete();
    crate::disks::wait_until_released(&disk, &claim);
    assert_eq!(
        (installed(&driver), is_labelled(&driver, NODE1)),
        ([Some(1); 2], true)
    );

    case.delete("FlexDriver", &new_driver.resource);
    driver.edit(json!({"rollout": null}));
    driver.reports("Probed");
    assert_eq!(installed(&driver), [Some(2); 2]);
}
