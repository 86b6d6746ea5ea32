//! Tests nodes that lose power, or that have just joined.

use super::*;
use crate::{disks::wait_until_released, live::app_and_db};

#[test]
fn a_node_loses_power_and_returns() {
    let case = Case::exclusive("power");
    let (share, disk, to_delete) = (
        case.install("share", "", BIND),
        case.install("disk", "", DISK),
        case.install("doomed", "", BIND),
    );
    // This driver's files survive the reboot, and its `mount` fails if they already exist.
    let once = script(
        r#"mount) try mkdir "$2/unpacked"; ok ;; unmount) rm -r "$2"; ok ;;"#,
        BIND,
    );
    let folder = case
        .declare("folder", &once, json!({"verifyMount": false}))
        .ready();
    let config = [
        &app_and_db(&case, json!({}))[..],
        &[folder.inline("folder", json!({}))],
    ]
    .concat();
    let [own, moving] = ["own", "moving"].map(|name| case.claim(name, &disk, "8Mi", json!({})));
    let volumes = |claim| {
        [
            &config[..],
            &[share.inline("share", json!({})), claimed("disk", claim)],
        ]
        .concat()
    };
    let survivor = case.launch(
        "survivor",
        NODE2,
        &volumes(&own),
        json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
    );
    let (victim, survivor) = (
        case.run("victim", NODE2, &volumes(&moving)),
        survivor.running(),
    );
    [&victim, &survivor]
        .iter()
        .for_each(|pod| drop(pod.exec("echo precious | tee /share/marker >/disk/marker; sync")));

    lab(&["halt", "node2"]);
    let successor = case.launch("successor", NODE1, &volumes(&moving), json!({}));
    api::delete("Pod", &case.name, "victim?gracePeriodSeconds=0");
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    let status = until(
        || share.reports("Probed"),
        |status| status["unreachableNodes"] == 1,
    );
    assert_eq!(
        (&status["nodes"], disk.calls_of("detach").len()),
        (&json!("1/2"), 0)
    );
    // An absent node blocks neither a rollout nor a deletion.
    share.edit(json!({"source": {"script": script("# new", BIND)}}));
    until(
        || share.reports("Probed"),
        |status| status["stableRevision"] == status["revision"],
    );
    case.delete("FlexDriver", &to_delete.resource);

    let shell = case.shell();
    shell.run_block("docs/how-to/recover-from-a-lost-node.md", 0, "NODE=node2");
    let successor = successor.running();
    successor.shows("/disk/marker", "precious");
    assert_eq!(
        disk.calls_of("detach"),
        [["node1", "detach", &moving, "node2"]]
    );

    lab(&["boot", "node2"]);
    shell.run_block("docs/how-to/recover-from-a-lost-node.md", 1, "NODE=node2");
    survivor.shows(
        "/config/color /share/marker /disk/marker",
        "greenprecious\nprecious",
    );
    becomes(
        || [NODE2.traces(&victim.uid), NODE2.traces(&moving)].concat(),
        Vec::<String>::new(),
    );
    becomes(
        || [&to_delete, &share].map(|driver| NODE2.read(&driver.file_on(NODE2))),
        [None, Some(script("# new", BIND))],
    );
    api::delete("Pod", &case.name, "");
    [survivor, successor].into_iter().for_each(Pod::delete);
    [own, moving]
        .iter()
        .for_each(|claim| wait_until_released(&disk, claim));
    until(
        || share.reports("Probed"),
        |status| status["readyNodes"] == 2,
    );
}

#[test]
fn the_startup_taint_waits_for_the_drivers_that_block() {
    let case = Case::exclusive("startup");
    let gated = script(
        r#"init) [ "$(hostname)" = node2 ] || [ -e "$home/open" ] || fail closed ;;"#,
        BIND,
    );
    let (blocking, other) = (
        case.declare("blocking", &gated, json!({"blocksStartup": true})),
        case.declare("other", &gated, json!({})),
    );
    [&blocking, &other]
        .iter()
        .for_each(|driver| drop(driver.reports("InitFailed")));
    let foreign = json!({"key": "example.com/other", "effect": "PreferNoSchedule"});
    let taints = |node: Node| case.get("Node", node.name)["spec"]["taints"].take();
    for node in NODES {
        case.patch("Node", node.name, json!({"spec": {"taints": [foreign, {"key": "flexor.dev/not-ready", "effect": "NoSchedule"}]}}));
    }
    becomes(|| taints(NODE2), json!([foreign]));
    assert_eq!(items(&taints(NODE1)).len(), 2);
    std::fs::write(blocking.home("open"), "").unwrap();
    becomes(|| taints(NODE1), json!([foreign]));
    NODES
        .iter()
        .for_each(|node| drop(case.patch("Node", node.name, json!({"spec": {"taints": []}}))));
}

#[test]
fn a_node_that_joins_or_cannot_run_the_agent_does_not_flap_a_driver() {
    let case = Case::exclusive("joining");
    let driver = case.install("share", "", BIND);
    let stable = driver.reports("Probed")["revision"].take();
    driver
        .edit(json!({"source": {"script": script("# canary", BIND)}, "rollout": {"paused": true}}));
    driver.reports("RolloutPaused");
    let [windows, linux] = ["windows", "linux"].map(|os| {
        text(
            &case.create(
                "Node",
                &format!("{}-{os}", case.name),
                json!({"metadata": {"labels": {"kubernetes.io/os": os}}}),
            )["metadata"]["name"],
        )
    });
    let status = until(
        || driver.reports("RolloutPaused"),
        |status| status["desiredNodes"] == 3,
    );
    assert_eq!(
        (
            &status["unreachableNodes"],
            &status["conditions"][0]["status"]
        ),
        (&json!(1), &json!("True"))
    );
    let assigned = items(&case.get("FlexNode", &linux)["spec"]["drivers"]);
    assert!(
        assigned
            .contains(&json!({"name": driver.resource, "driver": driver.name, "revision": stable}))
    );
    assert_eq!(case.get("FlexNode", &windows), Value::Null);
    case.delete("Node", &linux);
    // Delete the node's agent pod. Otherwise the DaemonSet could not finish a rollout until the
    // slow pod garbage collector removes that pod.
    api::delete(
        "Pod",
        "flexor-system",
        &format!("?fieldSelector=spec.nodeName={linux}&gracePeriodSeconds=0"),
    );
    becomes(|| case.get("FlexNode", &linux), Value::Null);
}
