//! Live volumes that cannot be made from what their pod says.

use serde_json::{Value, json};

use super::{cluster::merged, kubelet::live, live_volumes::set_map, pod::private_cluster};

#[test]
fn bad_input_gets_an_event_and_leaves_nothing() {
    let cluster = private_cluster();
    set_map(
        &cluster,
        json!({"a": "1", "big": "x".repeat(1_000_000), "t.tmpl": "\n{{ file \"nothing\" }}"}),
    );
    let map = |items: Value| json!({"sources": [{"configMap": {"name": "app", "items": items}}]});
    let with = |attributes| live("v", "configMap", json!({"name": "app"}), attributes);
    let projected = |sources| live("v", "projected", sources, json!({}));
    let [source, volume] = with(json!({}));
    let certificate = json!({"podCertificate": {"signerName": "example.com/any", "keyType": "ED25519", "credentialBundlePath": "id"}});
    let faults = [
        (
            with(json!({"sourcevolume": "x"})),
            "unknown volume attribute \"sourcevolume\": the attributes are",
        ),
        (
            with(json!({"sourceVolume": null})),
            "has no sourceVolume: set it",
        ),
        (
            with(json!({"sourceVolume": "typo"})),
            "the pod has no volume of that name: add",
        ),
        (with(json!({"sourceVolume": "v"})), "of the kind csi"),
        (
            with(json!({"signal": "HUP", "signalContainer": "typo"})),
            "no container of that name",
        ),
        (
            with(json!({"render": ".tmpl"})),
            "the template \"t.tmpl\", line 2",
        ),
        (
            [source, merged(volume, json!({"csi": {"readOnly": null}}))],
            "set readOnly: true",
        ),
        (
            live("v", "emptyDir", json!({}), json!({})),
            "of the kind emptyDir",
        ),
        (
            projected(json!({"sources": [certificate]})),
            "a podCertificate source cannot be live",
        ),
        (
            projected(map(
                json!([{"key": "a", "path": "a"}, {"key": "a", "path": "a/b"}]),
            )),
            "clash",
        ),
        (
            projected(map(json!([{"key": "a", "path": "./..data"}]))),
            "reserved for ..data",
        ),
        (
            projected(map((0..17)
                .map(|n| json!({"key": "big", "path": format!("copy{n}")}))
                .collect())),
            "past the size cap",
        ),
        (
            projected(map(json!([{"key": "absent", "path": "a"}]))),
            "has no key \"absent\"",
        ),
    ];
    let launch =
        |(n, (volumes, _)): (usize, &([Value; 2], _))| cluster.launch(&format!("p{n}"), volumes);
    let pods = Vec::from_iter(faults.iter().enumerate().map(launch));
    for (pod, (_, cause)) in pods.iter().zip(faults) {
        pod.event(cause);
        assert_eq!(pod.traces(), Vec::<String>::new());
    }
}

#[test]
fn copies_of_a_pods_annotations_are_refused_before_they_are_made() {
    let cluster = private_cluster();
    let copy = |n| json!({"path": format!("copy-{n}"), "fieldRef": {"fieldPath": "metadata.annotations['large']"}});
    let items = json!({"items": Vec::from_iter((0..1000).map(copy))});
    let large = json!({"metadata": {"annotations": {"large": "x".repeat(250_000)}}});
    cluster
        .launch_with(
            0,
            "greedy",
            &live("info", "downwardAPI", items, json!({})),
            large,
        )
        .event("the downwardAPI files are past the volume's size cap");
}
