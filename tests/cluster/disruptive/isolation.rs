//! Tests that a faulty tenant, node or object affects only itself.

use super::*;
use crate::{
    harness::greedy::{self, MemoryLimit},
    live::app_and_db,
    monitoring::leader_metrics,
};

#[test]
fn a_greedy_namespace_stops_neither_another_nor_an_agent_with_128_mib() {
    let (case, greedy) = (Case::exclusive("modest"), Case::additional("greedy"));
    let _limit = MemoryLimit::set();
    let driver = greedy::driver(&case);
    let volumes = [
        &app_and_db(&case, json!({}))[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let mut container = case.container(&volumes);
    let mounts = container["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "config", "mountPath": "/etc/color", "subPath": "color"}));
    let early = case
        .launch(
            "early",
            NODE1,
            &volumes,
            json!({"spec": {"containers": [container]}}),
        )
        .running();
    let own_early = greedy.run("early", NODE1, &[driver.inline("data", json!({}))]);
    let process = NODE1.agent_pid();

    greedy::while_greedy(&greedy, &driver, 100, || {
        for color in ["green", "blue", "white"] {
            case.edit("ConfigMap", "app", json!({"color": color}));
            early.shows("/config/color", color);
        }
        let late = case.run("late", NODE1, &volumes);
        late.shows("/config/color", "white");
        assert!(!early.events().concat().contains("LiveMemoryFull"));
        // Hung mounts do not block unmounts, even in the same namespace.
        [late, own_early].into_iter().for_each(Pod::delete);
    });
    assert_eq!(NODE1.agent_pid(), process);
    early.delete();
}

/// Returns each state that an object has had since the given version.
fn history(kind: &str, since: &Value) -> Vec<Value> {
    let (name, version) = (
        text(&since["metadata"]["name"]),
        text(&since["metadata"]["resourceVersion"]),
    );
    let query = format!(
        "?watch=1&timeoutSeconds=1&resourceVersion={version}&fieldSelector=metadata.name={name}"
    );
    let events = api::send(
        http::Method::GET,
        &api::path(kind, "", &query),
        &Value::Null,
    )
    .unwrap();
    let later = events
        .lines()
        .map(|event| serde_json::from_str::<Value>(event).unwrap()["object"].take());
    later.chain([since.clone()]).collect()
}

#[test]
fn a_node_that_is_lost_in_an_update_holds_its_slot_and_stops_being_ready_but_a_restart_changes_nothing()
 {
    let case = Case::exclusive("lost");
    let driver = case.install("share", "", BIND);
    let label = format!("ready.flexor.dev/{}", driver.resource);
    let is_labelled = |node: &Value| node["metadata"]["labels"][&label] == "true";
    let ready = || api::condition(&case.get("FlexNode", "node1"), "Ready");
    becomes(|| ready()["status"].take(), "True");

    // The annotation gives each object the newest resource version of its kind, from which a watch
    // can start.
    let touch = json!({"metadata": {"annotations": {"test": case.name}}});
    let [node, flex_node] =
        ["Node", "FlexNode"].map(|kind| case.patch(kind, "node1", touch.clone()));
    NODE1.replace_agent();
    assert!(history("Node", &node).iter().all(is_labelled));
    for state in history("FlexNode", &flex_node) {
        assert_eq!(api::condition(&state, "Ready")["status"], "True", "{state}");
    }

    let failing_script = script(
        r#"init) touch "$home/tried-on-$(hostname)"; [ "$(hostname)" = node2 ] || fail no ;;"#,
        BIND,
    );
    driver.edit(json!({"source": {"script": failing_script}, "rollout": {"maxUnavailable": 1}}));
    driver.reports("InitFailed");
    NODE1.break_agent();
    assert_has(&driver.message("NodeLost"), "node1");
    becomes(
        || {
            (
                ready()["reason"].take(),
                is_labelled(&case.get("Node", "node1")),
            )
        },
        (json!("AgentUnreachable"), false),
    );
    becomes(
        || metric(&leader_metrics(), r#"flexor_nodes{state="unreachable"}"#),
        Some(1.0),
    );
    assert!(!driver.home("tried-on-node2").exists());

    let taints = |taints| case.patch("Node", "node1", json!({"spec": {"taints": taints}}));
    taints(json!([{"key": "node.kubernetes.io/out-of-service", "effect": "NoSchedule"}]));
    becomes(|| NODE2.read(&driver.file_on(NODE2)), Some(failing_script));
    taints(json!([]));
    NODE1.replace_agent();
    becomes(
        || {
            (
                ready()["status"].take(),
                is_labelled(&case.get("Node", "node1")),
            )
        },
        (json!("True"), true),
    );
}
