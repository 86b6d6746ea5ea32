//! The rules that decide which pods may use a driver.

use serde_json::json;

use super::{cluster::BIND, pod::private_cluster};

#[test]
fn a_refused_volume_gets_an_event_that_says_what_to_do() {
    let cluster = private_cluster();
    let declare = |name, more| {
        cluster
            .declare(name, &cluster.script("", BIND), more)
            .ready()
    };
    cluster.api.apply("namespaces/shop", json!({}));
    let closed = declare("closed", json!({"inlineVolumes": null}));
    let elsewhere = declare(
        "elsewhere",
        json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node2"}}}),
    );
    let by_namespace = declare(
        "picky",
        json!({"inlineVolumes": {"namespaceSelector": {"matchLabels": {"team": "shop"}}}}),
    );
    let by_option = declare(
        "narrow",
        json!({"inlineVolumes": {"allowedOptions": ["server"]}}),
    );
    let refusals = [
        (
            closed.inline("v", json!({})),
            "set inlineVolumes on the FlexDriver",
        ),
        (elsewhere.inline("v", json!({})), "check nodeSelector"),
        (
            by_namespace.inline("v", json!({})),
            "widen inlineVolumes.namespaceSelector",
        ),
        (
            by_option.inline("v", json!({"program": "/bin/sh"})),
            "may not set the option \"program\"",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": "no/such"})),
            "unknown driver no/such: create a FlexDriver",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": "../x"})),
            "write vendor/name",
        ),
        (
            by_option.inline("v", json!({"flexor.dev/driver": null})),
            "has no flexor.dev/driver",
        ),
        (
            by_namespace.inline("v", json!({"Kubernetes.IO/pod.namespace": "kube-system"})),
            "is reserved",
        ),
        (
            by_namespace.inline("v", json!({"csi.storage.K8S.io/x": ""})),
            "is reserved",
        ),
    ];
    cluster.assert_all_refused("shop", &refusals);
    assert!(
        [&closed, &elsewhere, &by_namespace, &by_option]
            .iter()
            .all(|driver| driver.calls_of("mount").is_empty())
    );

    cluster.api.apply(
        "namespaces/shop",
        json!({"metadata": {"labels": {"team": "shop"}}}),
    );
    cluster.run(
        "admitted",
        &[
            by_namespace.inline("a", json!({})),
            by_option.inline("b", json!({"server": "x"})),
        ],
    );
}

#[test]
fn kubelet_plugin_none_closes_the_native_way() {
    let cluster = private_cluster();
    let driver = cluster.install("share", "");
    driver.edit(json!({"kubeletPlugin": "None"}));
    driver.reports("Probed");
    assert_eq!(
        cluster
            .nodes
            .each_ref()
            .map(|node| node.list("plugins").len()),
        [0; 2]
    );
    cluster
        .run("inline", &[driver.inline("data", json!({}))])
        .delete();
}
