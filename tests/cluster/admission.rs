//! The policy that makes existing pods' volumes live.

use std::sync::Once;

use crate::harness::*;

/// The pod as admission leaves it. Nothing is created.
fn admitted(namespace: &str, metadata: Value, spec: Value) -> Value {
    let spec = merged(
        json!({"containers": [{"name": "main", "image": "any"}], "automountServiceAccountToken": false}),
        spec,
    );
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": merged(json!({"name": "any"}), metadata), "spec": spec});
    serde_json::from_str(
        &api::send(http::Method::POST, &api::path("Pod", namespace, "?dryRun=All"), &pod).unwrap(),
    )
    .unwrap()
}

/// The live volumes of a pod, each as `name<source`.
fn live_volumes(pod: &Value) -> String {
    let volumes = items(&pod["spec"]["volumes"])
        .into_iter()
        .filter(|volume| volume["csi"]["driver"] == "projected.flexor.dev");
    volumes
        .map(|volume| {
            format!("{}<{}", text(&volume["name"]), text(&volume["csi"]["volumeAttributes"]["sourceVolume"]))
        })
        .collect::<Vec<_>>()
        .join(" ")
}

fn map(name: &str) -> Value {
    volume(name, "configMap", json!({"name": "app"}))
}

fn opted(value: &str) -> Value {
    json!({"labels": {"flexor.dev/live": value}})
}

fn with_policy(name: &str) -> Case {
    static APPLIED: Once = Once::new();
    let case = Case::new(name);
    APPLIED.call_once(|| {
        drop(kubectl(&format!("apply -k {}/manifests/components/live-v1beta1", repository().display())))
    });
    becomes(
        || live_volumes(&admitted(&case.name, opted("true"), json!({"volumes": [map("a")]}))),
        "a<a-source",
    );
    case
}

#[test]
fn both_versions_of_the_policy_are_one() {
    let [stable, beta] = ["live", "live-v1beta1"]
        .map(|name| kubectl(&format!("kustomize {}/manifests/components/{name}", repository().display())));
    assert_eq!((beta.matches("k8s.io/v1beta1").count(), beta.replace("/v1beta1", "/v1")), (3, stable));
}

#[test]
fn only_what_should_be_live_is_rewritten() {
    let case = with_policy("rewrite");
    let rewritten =
        |metadata, spec| live_volumes(&admitted(&case.name, merged(opted("true"), metadata), spec));
    let certificate = json!({"podCertificate": {"signerName": "example.com/any", "keyType": "ED25519", "credentialBundlePath": "id"}});
    let kinds = [
        map("map"),
        volume("secret", "secret", json!({"secretName": "db"})),
        volume("pod", "downwardAPI", json!({})),
        volume(
            "both",
            "projected",
            json!({"sources": [{"secret": {"name": "db"}}, {"serviceAccountToken": {"path": "token"}}]}),
        ),
        volume("refused", "projected", json!({"sources": [{"secret": {"name": "db"}}, certificate]})),
        volume("scratch", "emptyDir", json!({})),
    ];
    let all = json!({"volumes": kinds, "automountServiceAccountToken": true});
    assert_eq!(
        rewritten(json!({}), all.clone()),
        "map<map-source secret<secret-source pod<pod-source both<both-source"
    );
    assert_eq!(
        rewritten(json!({"annotations": {"flexor.dev/live-volumes": "pod, map,absent"}}), all.clone()),
        "map<map-source pod<pod-source"
    );
    assert_eq!(rewritten(json!({}), json!({})), "");
    for windows in
        [json!({"os": {"name": "windows"}}), json!({"nodeSelector": {"kubernetes.io/os": "windows"}})]
    {
        assert_eq!(rewritten(json!({}), merged(all.clone(), windows)), "");
    }
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "x"}});
    assert_eq!(rewritten(mirror, json!({"nodeName": "node1", "volumes": [kinds[2]]})), "");
    for namespace in ["kube-system", "flexor-system"] {
        assert_eq!(live_volumes(&admitted(namespace, opted("true"), all.clone())), "");
    }

    let long = ["a", "b"].map(|end| "x".repeat(62) + end);
    let clashing = admitted(
        &case.name,
        opted("true"),
        json!({"volumes": [map(&long[0]), map(&long[1]), map("a"), map("a-source"), map("flexor-source-0a")]}),
    );
    let expected = format!(
        "{}<flexor-source-0b {}<flexor-source-1a a<flexor-source-2a a-source<a-source-source flexor-source-0a<flexor-source-0a-source",
        long[0], long[1]
    );
    assert_eq!(live_volumes(&clashing), expected);
    assert_eq!(
        admitted(&case.name, opted("true"), clashing["spec"].clone())["spec"]["volumes"],
        clashing["spec"]["volumes"]
    );

    let attributes = json!({"annotations": {"live.flexor.dev/signal": "SIGHUP", "live.flexor.dev/sourceVolume": "other", "unrelated": "x"}});
    let pod = admitted(&case.name, merged(opted("true"), attributes), json!({"volumes": [map("a")]}));
    assert_eq!(
        pod["spec"]["volumes"][1]["csi"]["volumeAttributes"],
        json!({"sourceVolume": "a-source", "signal": "SIGHUP"})
    );
    assert_eq!(live_volumes(&admitted(&case.name, json!({}), all)), "");
}

#[test]
fn a_labelled_namespaces_workloads_go_live_under_restricted_pod_security() {
    let case = with_policy("workloads");
    case.patch(
        "Namespace",
        &case.name,
        merged(
            json!({"metadata": opted("true")}),
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
        ),
    );
    case.config_map("app", json!({"color": "red"}));
    let waits = "trap exit TERM; echo $(cat /config/color); until [ $(cat /config/color) = green ]; do sleep 0.1; done; echo green; [ $0 = Job ] || { sleep 9999 & wait; }";
    let spec = |kind: &str| {
        let container = json!({"command": ["sh", "-c", waits, kind], "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}});
        json!({
            "restartPolicy": if kind == "Job" { "Never" } else { "Always" },
            "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [merged(case.container(&[map("config")]), container)],
            "volumes": [map("config")],
        })
    };
    becomes(|| live_volumes(&admitted(&case.name, json!({}), spec("Job"))), "config<config-source");
    assert_eq!(live_volumes(&admitted(&case.name, opted("false"), spec("Job"))), "");
    for kind in ["Deployment", "StatefulSet", "Job"] {
        let selector = (kind != "Job").then(|| json!({"matchLabels": {"kind": kind}}));
        case.create(kind, &kind.to_lowercase(), json!({"spec": {"selector": selector, "template": {"metadata": {"labels": {"kind": kind}}, "spec": spec(kind)}}}));
    }
    let pods = until(|| api::list("Pod", &case.name, ""), |pods| pods.len() == 3);
    assert!(pods.iter().all(|pod| live_volumes(pod) == "config<config-source"));
    let log = |pod: &Value| {
        api::send(
            http::Method::GET,
            &api::path("Pod", &case.name, &format!("{}/log", text(&pod["metadata"]["name"]))),
            &Value::Null,
        )
        .unwrap_or_default()
    };
    becomes(|| pods.iter().map(log).collect::<Vec<_>>(), ["red\n"; 3]);
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    becomes(|| pods.iter().map(log).collect::<Vec<_>>(), ["red\ngreen\n"; 3]);
    becomes(|| case.get("Job", "job")["status"]["succeeded"].take(), 1);
}
