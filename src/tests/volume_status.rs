//! What the nodes tell the cluster about their volumes: in the status, and in their answers to queries.

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, condition},
    live_volumes::{pod_with, set_map},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};
use crate::volumes::request::Plugin;

const TMPFS: &str = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#;

/// Returns the first node's volumes.
fn ask(cluster: &Cluster, query: Value) -> Value {
    let name = format!("query-{}", fastrand::u32(..));
    cluster
        .api
        .apply(&format!("flexqueries/{name}"), json!({"spec": query}));
    let find = || {
        let is_own = |own: &Value| {
            own["metadata"]["ownerReferences"][0]["name"] == name && own["spec"]["node"] == "node1"
        };
        cluster.api.list("flexanswers").into_iter().find(is_own)
    };
    until(find, Option::is_some).unwrap()["spec"]["volumes"].take()
}

#[test]
fn a_revision_that_fails_real_mounts_shows_on_its_node_and_its_driver_until_it_is_mended() {
    let cluster = private_cluster();
    let driver = cluster
        .declare_commands("share", json!({"mount": TMPFS}), json!({}))
        .ready();
    let _healthy = Pod::with_login(&cluster, "first-password", json!({}));
    driver.edit(json!({"commands": {"mount": "echo no route; exit 1"}}));
    let revision = driver.reports("Probed")["revision"].take();
    let pod = Pod::create_named(&cluster, "late", json!([]));
    let publish = || {
        pod.publish(
            &cluster.nodes[0],
            Plugin::Flex,
            "data",
            json!({"flexor.dev/driver": "example/share"}),
            Default::default(),
        )
    };
    publish().unwrap_err();

    let health = || condition(&cluster.api.get("flexnodes/node1"), "VolumesHealthy");
    becomes(|| health()["message"].take(), "shop/late/data is Failed");
    let status = until(
        || driver.get()["status"].take(),
        |status| status["unhealthyVolumes"] == 1,
    );
    assert_eq!(
        (&status["volumes"], &health()["status"]),
        (&json!(2), &json!("False"))
    );
    let warning = status["warnings"][0].as_str().unwrap();
    for part in [
        revision.as_str().unwrap(),
        "node1 (1 in all)",
        "no route",
        "rollout undo share",
    ] {
        assert_has(warning, part);
    }

    driver.edit(json!({"commands": {"mount": TMPFS}}));
    assert_eq!(driver.reports("Probed")["warnings"], Value::Null);
    publish().unwrap();
    becomes(|| health()["status"].take(), "True");
    becomes(|| driver.get()["status"]["unhealthyVolumes"].take(), 0);
}

#[test]
fn an_answer_has_the_calls_of_one_pod_redacted_and_only_the_namespace_that_was_asked_for() {
    let cluster = private_cluster();
    let mount = format!(r#"echo "using $(cat "$FLEXOR_SECRETS/password")"; {TMPFS}"#);
    cluster
        .declare_commands("share", json!({"mount": mount}), json!({}))
        .ready();
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    let call = ask(&cluster, json!({"podUid": pod.id.uid}))[0]["recentCalls"][0].take();
    assert_eq!(
        [&call["call"], &call["end"], &call["output"]],
        ["mount", "exit code 0", "using [redacted]"]
    );
    let listed = ask(&cluster, json!({"namespace": "shop"}))[0].take();
    assert_eq!(
        (&listed["state"], &listed["recentCalls"]),
        (&json!("Ready"), &Value::Null)
    );
    assert_eq!(ask(&cluster, json!({"namespace": "other"})), json!([]));
}

#[test]
fn a_live_volume_shows_a_version_only_once_its_files_have_it() {
    let cluster = private_cluster();
    set_map(&cluster, json!({"color": "red"}));
    let _pod = pod_with(
        &cluster,
        json!([{"configMap": {"name": "app", "items": [{"key": "color", "path": "color"}]}}]),
    );
    let shown = || ask(&cluster, json!({}))[0]["versions"]["configmap/app"].take();
    let edit = |patch| {
        cluster.api.apply("configmaps/shop/app", patch)["metadata"]["resourceVersion"].take()
    };
    becomes(
        shown,
        edit(json!({"metadata": {"labels": {"only": "metadata"}}})),
    );
    let last_good = edit(json!({"data": {"color": "blue"}}));
    becomes(shown, last_good.clone());
    edit(json!({"data": {"color": null, "colour": "green"}}));
    becomes(|| ask(&cluster, json!({}))[0]["state"].take(), "Stale");
    assert_eq!(shown(), last_good);
}
