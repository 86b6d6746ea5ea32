//! Moves under faults, and the evacuation of a node.

use super::{fail_points::COUNTDOWN, *};
use crate::{
    harness::{claims::*, plugin::with_plugin, traveller::Traveller},
    ready_made::with_driver,
};

pub const PHASES: [&str; 3] = ["Copying", "Switched", "HandingOver"];

/// Dropping this lets pods go to both nodes again.
pub struct Schedulable;

impl Schedulable {
    /// Waits until the claims of earlier tests are gone, since an evacuation would take them too.
    pub fn for_evacuation() -> Self {
        let all = || {
            api::send(
                http::Method::GET,
                "/api/v1/persistentvolumeclaims",
                &Value::Null,
            )
            .unwrap()
        };
        until(all, |list| !list.contains("\"uid\""));
        Self
    }
}

impl Drop for Schedulable {
    fn drop(&mut self) {
        for node in NODES {
            api::patch(
                "Node",
                "",
                node.name,
                json!({"spec": {"unschedulable": null, "taints": null}}),
            )
            .unwrap();
        }
    }
}

fn stride(default: usize) -> usize {
    std::env::var("FLEXOR_TEST_STRIDE").map_or(default, |own| own.parse().unwrap())
}

#[test]
fn no_kill_of_an_agent_loses_an_entry_or_leaves_a_copy() {
    let case = with_driver(Case::exclusive("move-kills"), "local");
    let mut traveller = Traveller::start(
        &case,
        "log",
        &case.class("local", "flexor/local", json!({})),
    );
    for steps in (0..).step_by(stride(7)) {
        let _countdowns = NODES.map(|node| {
            Undo::after(
                node,
                &format!("echo {steps} >{COUNTDOWN}"),
                &format!("rm -f {COUNTDOWN}"),
            )
        });
        traveller.leave();
        traveller.arrive();
        let ends = NODES.map(|node| node.run(&format!("cat {COUNTDOWN}; rm {COUNTDOWN}")));
        traveller.assert_nothing_is_left_over();
        if !ends.iter().any(|own| own.starts_with("killed")) {
            assert!(steps > 0);
            break;
        }
    }
    traveller.delete();
}

#[test]
fn a_move_outlasts_a_killed_plugin_a_partition_and_a_reboot() {
    let case = with_driver(Case::exclusive("move-faults"), "local");
    let mut traveller = Traveller::start(
        &case,
        "log",
        &case.class("local", "flexor/local", json!({})),
    );
    let faults = [
        "plugin",
        "cut off old",
        "cut off new",
        "reboot old",
        "reboot new",
    ];
    let all = faults
        .into_iter()
        .flat_map(|fault| PHASES.map(|phase| (fault, phase)));
    for (fault, phase) in all.skip(usize::from(stride(4) > 1)).step_by(stride(4)) {
        traveller.leave();
        traveller.reaches(phase);
        let node = if fault.ends_with("new") {
            traveller.node
        } else {
            traveller.other_node()
        };
        if fault == "plugin" {
            traveller.run_plugin();
        } else if fault.starts_with("reboot") {
            lab(&["reboot", node.name]);
        } else {
            let other = if node == NODE1 {
                "10.96.1.2"
            } else {
                "10.96.1.1"
            };
            let routes = |verb| {
                format!("for to in 10.96.0.1 {other}; do ip route {verb} blackhole $to; done")
            };
            let _partition = Undo::after(node, &routes("add"), &routes("delete"));
            becomes(
                || api::condition(&case.get("Node", node.name), "Ready")["status"].take(),
                "Unknown",
            );
        }
        traveller.arrive();
        traveller.assert_nothing_is_left_over();
    }
    traveller.delete();
}

#[test]
fn the_guide_retires_a_node() {
    let case = with_driver(Case::exclusive("retire"), "local");
    let (shell, snapshots) = (case.shell(), case.snapshots());
    let _cordon = Schedulable::for_evacuation();
    kubectl("cordon node2");
    let class = case.class("local", "flexor/local", json!({}));
    shell.run(&format!("sed '1,/^---/d; s/node-local/{class}/' docs/examples/database.yaml | kubectl apply -f -")).unwrap();
    let keeping = merged(
        at_once_on(NODE1),
        json!({"parameters": {"flexor.dev/keep-deleted-seconds": "3600"}}),
    );
    case.request(
        "mistake",
        &case.class("keeping", "flexor/local", keeping),
        "1Mi",
        json!({}),
    );
    let kept = case.bound("mistake");
    case.delete(CLAIM, "mistake");
    case.request("uploads", &class, "1Gi", json!({}));
    case.schedule("once", NODE1, &[claimed("data", "uploads")], json!({}))
        .running()
        .delete();
    case.pod("db-0").exec("echo precious >/data/file");
    snapshots.take("nightly", "data-db-0", &snapshots.class("plain", json!({})));
    let refused = with_plugin("flexor evacuate node1");
    assert_has(&refused.stderr, "not node2, since it is cordoned");
    assert_has(
        &refused.expect(1),
        &format!("persistentvolume/{kept} stays"),
    );
    kubectl("uncordon node1 node2");

    shell.run_console("docs/how-to/retire-a-node.md");
    let pod = case.pod("db-0");
    assert_eq!(
        (pod.node, &*pod.exec("cat /data/file")),
        (NODE2, "precious")
    );
    let selected = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "node1"}}, "spec": claim_spec("absent", "1Mi")});
    case.create(CLAIM, "coming", selected);
    assert_has(
        &with_plugin("flexor evacuate node1").expect(1),
        "being made on this node",
    );
    case.delete(CLAIM, "coming");
    case.local_path_claim("foreign", "hostPath", &format!("/srv/node/{}", case.name));
    assert_has(
        &with_plugin("flexor evacuate node1").expect(1),
        "kubectl flexor adopt",
    );
    case.patch(
        "PersistentVolume",
        &kept,
        json!({"metadata": {"annotations": {"flexor.dev/keep-deleted-seconds": "0"}}}),
    );
    wait_until_deleted(&kept);
    case.delete("StatefulSet", "db");
    ["data-db-0", "uploads"]
        .iter()
        .for_each(|own| case.delete_claim(own));
}

#[test]
fn a_drain_alone_finishes_a_move() {
    let case = with_driver(Case::exclusive("drain"), "local");
    let mut traveller = Traveller::start(
        &case,
        "log",
        &case.class("local", "flexor/local", json!({})),
    );
    let old = traveller.node;
    traveller.node = traveller.other_node();
    kubectl(&format!(
        "annotate pv {} flexor.dev/move-to={}",
        traveller.volume, traveller.node.name
    ));
    case.event(&traveller.claim, "WaitingForEviction");
    let _cordon = Schedulable;
    kubectl(&format!("drain {} --pod-selector app=log", old.name));
    case.event(&traveller.claim, "Moved");
    traveller.arrive();
    traveller.assert_nothing_is_left_over();
    traveller.delete();
}
