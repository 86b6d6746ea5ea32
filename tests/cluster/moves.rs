//! Tests `kubectl flexor move`. `src/tests/provisioning/moves.rs` has the controller's and the agents' part.

use crate::{
    harness::{
        claims::*,
        plugin::{Outcome, with_plugin},
        traveller::Traveller,
        *,
    },
    monitoring::leader_metrics,
    ready_made::with_driver,
};

fn plugin(case: &Case, arguments: &str) -> Outcome {
    with_plugin(&format!(
        "flexor {arguments} -n {} --answer-timeout 2m",
        case.name
    ))
}

#[test]
fn a_pods_folder_and_raw_disk_move_together_when_its_budget_allows() {
    let case = with_driver(Case::new("move"), "loop");
    let folders = case.folder_driver("folders");
    let classes = [
        case.class("folders", &folders.name, json!({})),
        case.class("loop", "flexor/loop", json!({})),
    ];
    let raw = merged(
        claim_spec(&classes[1], "16Mi"),
        json!({"volumeMode": "Block"}),
    );
    let container = merged(
        case.container(&[json!({"name": "data"})]),
        json!({"volumeDevices": [{"name": "disk", "devicePath": "/dev/disk"}]}),
    );
    case.stateful_set(
        "db",
        &[("data", claim_spec(&classes[0], "16Mi")), ("disk", raw)],
        json!({"containers": [container]}),
    );
    case.create(
        "PodDisruptionBudget",
        "db",
        json!({"spec": {"maxUnavailable": 0, "selector": {}}}),
    );
    let (old, show) = (case.pod("db-0"), "md5sum /dev/disk /data/file");
    old.exec("dd if=/dev/urandom of=/dev/disk bs=1M seek=3 count=2 2>&-; head -c 2m /dev/urandom >/data/file");
    let (to, uid) = (
        NODES[usize::from(old.node == NODE1)].name,
        case.get(CLAIM, "data-db-0")["metadata"]["uid"].take(),
    );
    let command = format!("move pvc/data-db-0 pvc/disk-db-0 --to {to}");
    assert_has(
        &plugin(&case, &format!("move data-db-0 --to {to}")).stderr,
        &command[5..],
    );
    assert_has(
        &plugin(&case, &format!("{command} --dry-run")).expect(0),
        "disk-db-0 16Mi",
    );
    assert_has(&case.viewer()(&command).stderr, "To move, you need");
    assert_eq!(folders.stored().len(), 1);

    until(
        || plugin(&case, &format!("{command} --timeout 3s")),
        |own| own.code == 1 && own.stdout.contains("disruption budget"),
    );
    assert_eq!(
        plugin(&case, "claims")
            .expect(0)
            .matches(&format!("to {to}: WaitingForEviction"))
            .count(),
        2
    );
    let is_shown = |line: &str| {
        line.starts_with("flexor_move_bytes{")
            && line.contains(&case.bound("data-db-0"))
            && !line.ends_with(" 0")
    };
    until(leader_metrics, |scrape| scrape.lines().any(is_shown));
    let expected = old.exec(&format!(
        "echo last | dd of=/dev/disk conv=fsync 2>&-; echo last >>/data/file; {show}"
    ));
    case.delete("PodDisruptionBudget", "db");
    assert_has(
        &plugin(&case, &format!("{command} --timeout 4m")).expect(0),
        "evicted",
    );
    let new = case.pod("db-0");
    assert_eq!(
        (new.node.name, new.exec(show), folders.stored().len()),
        (to, expected, 1)
    );
    assert_eq!(case.get(CLAIM, "data-db-0")["metadata"]["uid"], uid);
    assert_has(&plugin(&case, &command).expect(0), &format!("is on {to}"));

    // A workload that is stopped takes its claims along too.
    case.patch("StatefulSet", "db", json!({"spec": {"replicas": 0}}));
    becomes(|| case.get("Pod", "db-0"), Value::Null);
    assert_has(
        &plugin(&case, &format!("move data-db-0 --to {}", old.node.name)).stderr,
        "pvc/disk-db-0",
    );
    ["data-db-0", "disk-db-0"]
        .iter()
        .for_each(|own| case.delete_claim(own));
    assert!(folders.stored().is_empty());
}

#[test]
fn a_pod_with_no_owner_needs_force_and_neither_a_tenant_nor_a_node_can_ask_for_a_move() {
    let case = Case::new("force");
    let folders = case.folder_driver("folders");
    case.request(
        "data",
        &case.class("folders", &folders.name, json!({})),
        "1Mi",
        json!({}),
    );
    let volumes = [drivers::claimed("data", "data")];
    let pod = case
        .launch("user", NODE1, &volumes, json!({"spec": {"nodeName": ""}}))
        .running();
    pod.exec("echo precious >/data/file");
    let to = NODES[usize::from(pod.get()["spec"]["nodeName"] == NODE1.name)];
    for who in [
        "system:serviceaccount:flexor-system:flexor-agent",
        "system:node:node2 --as-group system:nodes",
    ] {
        assert_eq!(
            with_plugin(&format!("auth can-i patch persistentvolumes --as {who}")).code,
            1
        );
    }
    case.patch(
        CLAIM,
        "data",
        json!({"metadata": {"annotations": {"flexor.dev/move-to": to.name}}}),
    );
    assert_has(
        &plugin(&case, &format!("move data --to {}", to.name)).stderr,
        "pass --force",
    );
    assert_eq!(folders.calls_of("provision").len(), 1);
    plugin(
        &case,
        &format!("move data --to node/{} --force --timeout 4m", to.name),
    )
    .expect(0);
    case.schedule("next", to, &volumes, json!({}))
        .running()
        .shows("/data/file", "precious");
}

/// Both wait for two minutes, so they run side by side.
#[test]
fn a_move_goes_back_if_the_pod_does_not_leave_or_the_new_node_does_not_take_it() {
    let case = with_driver(Case::new("go-back"), "local");
    let class = case.class("local", "flexor/local", json!({}));
    let mut both = ["staying", "picky"].map(|name| Traveller::start(&case, name, &class));
    for own in &both {
        let marks = json!({"flexor.dev/move-to": own.other_node().name});
        case.patch(
            "PersistentVolume",
            &own.volume,
            json!({"metadata": {"annotations": marks}}),
        );
        case.event(&own.claim, "WaitingForEviction");
        case.patch(
            "PersistentVolume",
            &own.volume,
            json!({"metadata": {"annotations": {"flexor.dev/evicting": own.pod}}}),
        );
        case.event(&own.claim, "Switched");
    }
    // This replaces the pod.
    case.patch(
        "StatefulSet",
        "picky",
        json!({"spec": {"template": {"spec": {"nodeSelector": {HOSTNAME: both[1].node.name}}}}}),
    );
    case.event(&both[1].claim, "The copy is whole");
    case.event(&both[1].claim, "no pod of the claim has come");
    until(|| both[0].state(), |own| own.contains("WaitingForEviction"));
    let affinity = case.get("PersistentVolume", &both[0].volume)["spec"]["nodeAffinity"].take();
    assert_has(&affinity.to_string(), both[0].node.name);
    both[0].leave();
    for own in &mut both {
        own.arrive();
        own.assert_nothing_is_left_over();
    }
}
