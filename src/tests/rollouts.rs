//! New revisions across the nodes, and nodes that join.

use serde_json::{Value, json};

use super::{
    cluster::{BIND, Cluster, condition},
    node::Node,
    waiting::{assert_has, becomes, until},
};

#[test]
fn canaries_pauses_and_min_ready_seconds_hold_the_other_nodes() {
    let cluster = Cluster::start();
    let [one, two] = ["# one", "# two"].map(|version| cluster.script(version, BIND));
    let driver = cluster.declare("share", &one, json!({})).ready();
    driver.edit(json!({"source": {"script": two}, "rollout": {"paused": true}}));
    driver.reports("RolloutPaused");
    assert_eq!(driver.installed(), [&*one; 2]);

    let canary = json!({"matchLabels": {"kubernetes.io/hostname": "node2"}});
    driver.edit(json!({"rollout": {"paused": false, "nodeSelector": canary}}));
    let status = driver.reports("Canary");
    assert_ne!(status["revision"], status["stableRevision"]);
    assert_eq!(status["conditions"][0]["status"], "True");
    assert_eq!(driver.installed(), [&*one, &*two]);

    driver.edit(json!({"rollout": {"nodeSelector": null, "minReadySeconds": 3600}}));
    assert_has(&driver.message("RollingOut"), "node1");
    assert_eq!(condition(&driver.get(), "Reconciling")["status"], "True");
    assert_eq!(driver.installed(), [&*one, &*two]);
    driver.edit(json!({"rollout": {"minReadySeconds": 2}}));
    until(
        || driver.reports("Probed"),
        |status| status["stableRevision"] == status["revision"],
    );
    assert_eq!(driver.installed(), [&*two; 2]);
}

#[test]
fn nodes_that_never_had_an_agent_do_not_keep_a_revision_from_becoming_stable() {
    let cluster = Cluster::start();
    let driver = cluster.install("share", "");
    (3..9).for_each(|number| drop(cluster.api.apply(&format!("nodes/node{number}"), json!({}))));
    until(
        || driver.reports("Probed"),
        |status| status["desiredNodes"] == 8,
    );
    driver.edit(json!({"source": {"script": cluster.script("# two", BIND)}, "rollout": {"maxUnavailable": 1}}));
    until(
        || driver.reports("Probed"),
        |status| status["stableRevision"] == status["revision"],
    );
}

#[test]
fn a_new_node_gets_the_stable_revision_even_if_the_rollout_cannot_be_decoded() {
    let cluster = Cluster::start();
    let driver = cluster.install("share", "");
    let stable = driver.reports("Probed")["stableRevision"].take();
    let rollout = json!({"maxUnavailable": 9_999_999_999_u64});
    driver.edit(json!({"source": {"script": cluster.script("# two", BIND)}, "rollout": rollout}));
    driver.reports("InvalidSpec");
    cluster.api.apply("nodes/node3", json!({}));
    becomes(
        || cluster.api.get("flexnodes/node3")["spec"]["drivers"][0]["revision"].clone(),
        stable,
    );
}

#[test]
fn a_value_from_a_newer_release_stops_only_its_own_flexdriver_and_removes_nothing() {
    let cluster = Cluster::start();
    let driver = cluster.install("share", "");
    driver.edit(json!({"kubeletPlugin": "Novel"}));
    assert_has(&driver.message("InvalidSpec"), "spec.kubeletPlugin");
    cluster.install("other", "");
    assert_eq!(driver.installed(), [&*cluster.script("", BIND); 2]);
    driver.edit(json!({"kubeletPlugin": Value::Null}));
    driver.reports("Probed");
}

#[test]
fn the_last_ten_stable_revisions_are_kept_for_an_undo() {
    let cluster = Cluster::start();
    let driver = cluster.install("share", "");
    let mut stable = vec![];
    for version in (0..11).chain([5]) {
        driver.edit(json!({"source": {"script": cluster.script(&format!("# {version}"), BIND)}}));
        let status = until(
            || driver.reports("Probed"),
            |status| status["stableRevision"] == status["revision"],
        );
        stable.retain(|id| *id != status["revision"]);
        stable.insert(0, status["revision"].clone());
    }
    let history = driver.get()["status"]["history"].take();
    assert_eq!(
        Vec::from_iter(
            history
                .as_array()
                .unwrap()
                .iter()
                .map(|own| own["revision"].clone())
        ),
        stable[..10]
    );
    becomes(|| cluster.api.list("controllerrevisions").len(), 10);
}

#[test]
fn a_new_node_serves_the_stable_revision_while_the_test_volume_fails() {
    let cluster = Cluster::start();
    let driver = cluster
        .declare_commands("share", json!({"mount": "false"}), json!({}))
        .ready();
    driver.edit(json!({"rollout": {"testVolume": {}}}));
    let folder = tempfile::tempdir().unwrap();
    let _node = Node::start(&cluster.api, "node3", folder.path());
    until(
        || driver.reports("Probed"),
        |status| status["readyNodes"] == 3,
    );
}

#[test]
fn an_abandoned_query_is_deleted() {
    let cluster = Cluster::start();
    for name in ["old", "new"] {
        cluster
            .api
            .apply(&format!("flexqueries/{name}"), json!({"spec": {}}));
    }
    cluster.api.apply(
        "flexqueries/old",
        json!({"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}}),
    );
    cluster.restart_controller();
    becomes(|| cluster.api.get("flexqueries/old"), Value::Null);
    assert!(cluster.api.get("flexqueries/new").is_object());
}
