//! Tests the admission policy that converts the volumes of unmodified pod specs to live volumes.

use std::{collections::BTreeSet, sync::Once};

use crate::harness::*;

const EXCLUDES: &str = "backup.velero.io/backup-volumes-excludes";

/// Returns the pod as it is after admission. This is a dry run, so nothing is created.
pub fn admitted(namespace: &str, metadata: Value, spec: Value) -> Value {
    let spec = merged(
        json!({"containers": [{"name": "main", "image": "any"}], "automountServiceAccountToken": false}),
        spec,
    );
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": merged(json!({"name": "any"}), metadata), "spec": spec});
    serde_json::from_str(
        &api::send(
            http::Method::POST,
            &api::path("Pod", namespace, "?dryRun=All"),
            &pod,
        )
        .unwrap(),
    )
    .unwrap()
}

/// Returns the live volumes of a pod, each as `name<source`.
pub fn live_volumes(pod: &Value) -> String {
    let volumes = items(&pod["spec"]["volumes"])
        .into_iter()
        .filter(|volume| volume["csi"]["driver"] == "projected.flexor.dev");
    volumes
        .map(|volume| {
            format!(
                "{}<{}",
                text(&volume["name"]),
                text(&volume["csi"]["volumeAttributes"]["sourceVolume"])
            )
        })
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn map(name: &str) -> Value {
    volume(name, "configMap", json!({"name": "app"}))
}

pub fn live_label(value: &str) -> Value {
    json!({"labels": {"flexor.dev/live": value}})
}

fn with_policy(name: &str) -> Case {
    static APPLIED: Once = Once::new();
    let case = Case::new(name);
    APPLIED.call_once(|| {
        drop(kubectl(&format!(
            "apply -k {}/manifests/components/live-v1beta1",
            repository().display()
        )))
    });
    becomes(
        || {
            live_volumes(&admitted(
                &case.name,
                live_label("true"),
                json!({"volumes": [map("a")]}),
            ))
        },
        "a<a-source",
    );
    case
}

#[test]
fn both_versions_of_the_policy_are_one() {
    let [stable, beta] = ["live", "live-v1beta1"].map(|name| {
        kubectl(&format!(
            "kustomize {}/manifests/components/{name}",
            repository().display()
        ))
    });
    // kustomize sorts the objects by their API version.
    let objects = |yaml: &str| {
        yaml.split("\n---\n")
            .map(str::to_owned)
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(beta.matches("k8s.io/v1beta1").count(), 5);
    assert_eq!(objects(&beta.replace("/v1beta1", "/v1")), objects(&stable));
}

#[test]
fn only_what_should_be_live_is_rewritten() {
    let case = with_policy("rewrite");
    let rewritten = |metadata, spec| {
        live_volumes(&admitted(
            &case.name,
            merged(live_label("true"), metadata),
            spec,
        ))
    };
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
        volume(
            "refused",
            "projected",
            json!({"sources": [{"secret": {"name": "db"}}, certificate]}),
        ),
        volume("scratch", "emptyDir", json!({})),
    ];
    let all = json!({"volumes": kinds, "automountServiceAccountToken": true});
    assert_eq!(
        rewritten(json!({}), all.clone()),
        "map<map-source secret<secret-source pod<pod-source both<both-source"
    );
    assert_eq!(
        rewritten(
            json!({"annotations": {"flexor.dev/live-volumes": "pod, map,absent"}}),
            all.clone()
        ),
        "map<map-source pod<pod-source"
    );
    assert_eq!(rewritten(json!({}), json!({})), "");
    for windows in [
        json!({"os": {"name": "windows"}}),
        json!({"nodeSelector": {"kubernetes.io/os": "windows"}}),
    ] {
        assert_eq!(rewritten(json!({}), merged(all.clone(), windows)), "");
    }
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "x"}});
    assert_eq!(
        rewritten(mirror, json!({"nodeName": "node1", "volumes": [kinds[2]]})),
        ""
    );
    for namespace in ["kube-system", "flexor-system"] {
        assert_eq!(
            live_volumes(&admitted(namespace, live_label("true"), all.clone())),
            ""
        );
    }

    let long = ["a", "b"].map(|end| "x".repeat(62) + end);
    let clashing = admitted(
        &case.name,
        live_label("true"),
        json!({"volumes": [map(&long[0]), map(&long[1]), map("a"), map("a-source"), map("flexor-source-0a")]}),
    );
    let expected = format!(
        "{}<flexor-source-0b {}<flexor-source-1a a<flexor-source-2a a-source<a-source-source flexor-source-0a<flexor-source-0a-source",
        long[0], long[1]
    );
    assert_eq!(live_volumes(&clashing), expected);
    assert_eq!(
        admitted(&case.name, live_label("true"), clashing["spec"].clone())["spec"]["volumes"],
        clashing["spec"]["volumes"]
    );

    let attributes = json!({"annotations": {"live.flexor.dev/signal": "SIGHUP", "live.flexor.dev/sourceVolume": "other", "unrelated": "x"}});
    let pod = admitted(
        &case.name,
        merged(live_label("true"), attributes),
        json!({"volumes": [map("a")]}),
    );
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
            json!({"metadata": live_label("true")}),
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
    becomes(
        || live_volumes(&admitted(&case.name, json!({}), spec("Job"))),
        "config<config-source",
    );
    assert_eq!(
        live_volumes(&admitted(&case.name, live_label("false"), spec("Job"))),
        ""
    );
    for kind in ["Deployment", "StatefulSet", "Job"] {
        let selector = (kind != "Job").then(|| json!({"matchLabels": {"kind": kind}}));
        case.create(
            kind,
            &kind.to_lowercase(),
            json!({"spec": {"selector": selector, "template": {"metadata": {"labels": {"kind": kind}}, "spec": spec(kind)}}}),
        );
    }
    let pods = until(|| api::list("Pod", &case.name, ""), |pods| pods.len() == 3);
    assert!(
        pods.iter()
            .all(|pod| live_volumes(pod) == "config<config-source")
    );
    let log = |pod: &Value| {
        api::send(
            http::Method::GET,
            &api::path(
                "Pod",
                &case.name,
                &format!("{}/log", text(&pod["metadata"]["name"])),
            ),
            &Value::Null,
        )
        .unwrap_or_default()
    };
    becomes(|| pods.iter().map(log).collect::<Vec<_>>(), ["red\n"; 3]);
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    becomes(
        || pods.iter().map(log).collect::<Vec<_>>(),
        ["red\ngreen\n"; 3],
    );
    becomes(|| case.get("Job", "job")["status"]["succeeded"].take(), 1);
}

#[test]
fn every_empty_field_and_many_volumes_are_admitted() {
    let case = with_policy("empty");
    let projected = |name, sources| volume(name, "projected", json!({"sources": sources}));
    let volumes = [
        projected("none", json!([])),
        // A controller sends an empty list as null.
        projected("null", Value::Null),
        volume("absent", "projected", json!({})),
        projected("blank", json!([{}])),
        projected(
            "no-items",
            json!([{"downwardAPI": {}}, {"secret": {"name": "db", "items": []}}]),
        ),
        volume("downward", "downwardAPI", json!({"items": []})),
        volume("csi", "csi", json!({"driver": "projected.flexor.dev"})),
        json!({"name": "bare"}),
    ];
    for metadata in [
        json!({}),
        json!({"annotations": {}}),
        json!({"annotations": {"live.flexor.dev/signal": ""}}),
    ] {
        let spec = json!({"volumes": volumes, "nodeSelector": {}});
        let pod = admitted(&case.name, merged(live_label("true"), metadata), spec);
        assert_eq!(
            live_volumes(&pod),
            "csi< no-items<no-items-source downward<downward-source"
        );
    }
    assert_eq!(
        live_volumes(&admitted(
            &case.name,
            live_label("true"),
            json!({"volumes": []})
        )),
        ""
    );

    let many: Vec<Value> = (0..200)
        .map(|number| map(&format!("volume-{number}")))
        .collect();
    let annotations = json!({"annotations": {"live.flexor.dev/signal": "HUP", "live.flexor.dev/volume-1.render": ".t"}});
    let pod = admitted(
        &case.name,
        merged(live_label("true"), annotations),
        json!({"volumes": many}),
    );
    assert_eq!(live_volumes(&pod).split(' ').count(), 200);
}

#[test]
fn an_attribute_can_be_for_one_volume_and_velero_is_told_to_skip_each() {
    let case = with_policy("attributes");
    let annotations = json!({"annotations": {
        "live.flexor.dev/signal": "HUP",
        "live.flexor.dev/b.signal": "USR1",
        "live.flexor.dev/b.render": ".tmpl",
        "live.flexor.dev/b.sourceVolume": "a-source",
        "live.flexor.dev/c.signal": "",
        EXCLUDES: "cache,b",
    }});
    let volumes = json!({"volumes": [map("a"), map("b"), map("c")]});
    let pod = admitted(&case.name, merged(live_label("true"), annotations), volumes);
    let attributes =
        [3, 4, 5].map(|index| pod["spec"]["volumes"][index]["csi"]["volumeAttributes"].clone());
    let expected = [
        json!({"sourceVolume": "a-source", "signal": "HUP"}),
        json!({"sourceVolume": "b-source", "signal": "USR1", "render": ".tmpl"}),
        json!({"sourceVolume": "c-source"}),
    ];
    assert_eq!(
        (attributes, &pod["metadata"]["annotations"][EXCLUDES]),
        (expected, &json!("cache,b,a,c"))
    );
    let by_hand = json!({"volumes": live("own", "configMap", json!({"name": "app"}), json!({}))});
    becomes(
        || {
            admitted(&case.name, json!({}), by_hand.clone())["metadata"]["annotations"][EXCLUDES]
                .take()
        },
        "own",
    );
}

/// Runs kubectl on a manifest. Returns all that it printed, warnings included.
fn with_manifest(case: &Case, command: &str, manifest: &Value) -> Result<String, String> {
    let script = format!(
        r#"printf %s "$1" | "$0" kubectl -n {} {command} -f - 2>&1"#,
        case.name
    );
    try_lab(&[
        "run",
        "sh",
        "-c",
        &script,
        repository().join("lab/lab").to_str().unwrap(),
        &manifest.to_string(),
    ])
}

/// Returns a pod that is never scheduled.
fn bare_pod(name: &str, metadata: Value, volumes: &[Value]) -> Value {
    let spec = json!({"schedulerName": "none", "containers": [{"name": "main", "image": "any"}], "volumes": volumes});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": merged(json!({"name": name}), metadata), "spec": spec})
}

#[test]
fn a_bare_pod_can_be_applied_again_and_no_update_converts_one() {
    let case = with_policy("again");
    let sources = json!({"sources": [{"secret": {"name": "db"}}, {"serviceAccountToken": {"path": "token"}}]});
    let volumes = [
        map("a"),
        volume("scratch", "emptyDir", json!({})),
        volume("b", "projected", sources),
        map(&"x".repeat(63)),
    ];
    for (name, command) in [
        ("client", "apply"),
        ("server", "apply --server-side"),
        ("replaced", "replace"),
    ] {
        let metadata = merged(
            live_label("true"),
            json!({"annotations": {EXCLUDES: "scratch"}}),
        );
        let mut pod = bare_pod(name, metadata, &volumes);
        // Kubernetes itself refuses to replace a pod to which it has added a volume.
        pod["spec"]["automountServiceAccountToken"] = (command != "replace").into();
        pod["spec"]["serviceAccountName"] = "default".into();
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        with_manifest(&case, &command.replace("replace", "create"), &pod).unwrap();
        let first = case.get("Pod", name);
        pod["metadata"]["labels"]["added"] = "later".into();
        becomes(|| with_manifest(&case, command, &pod).err(), None);
        let second = case.get("Pod", name);
        assert_eq!(
            (&second["spec"], &second["metadata"]["labels"]["added"]),
            (&first["spec"], &json!("later"))
        );
        assert_eq!(
            second["metadata"]["annotations"][EXCLUDES],
            format!("scratch,a,b,{}", "x".repeat(63))
        );
        pod["spec"]["volumes"][0]["configMap"]["name"] = "other".into();
        assert_has(
            &with_manifest(&case, command, &pod).unwrap_err(),
            "Forbidden",
        );
    }
    with_manifest(&case, "apply", &bare_pod("plain", json!({}), &volumes)).unwrap();
    with_manifest(
        &case,
        "apply",
        &bare_pod("plain", live_label("true"), &volumes),
    )
    .unwrap();
    assert_eq!(live_volumes(&case.get("Pod", "plain")), "");
}

#[test]
fn a_label_or_a_name_is_read_as_it_was_meant_or_gets_a_warning() {
    let case = with_policy("spelling");
    case.patch(
        "Namespace",
        &case.name,
        json!({"metadata": live_label("True")}),
    );
    let is_live = |metadata| {
        !live_volumes(&admitted(
            &case.name,
            metadata,
            json!({"volumes": [map("a")]}),
        ))
        .is_empty()
    };
    becomes(|| is_live(json!({})), true);
    let warnings = |manifest: &Value| {
        let output = with_manifest(&case, "create --dry-run=server", manifest).unwrap();
        output
            .lines()
            .filter(|line| line.starts_with("Warning"))
            .collect::<String>()
    };
    let as_pod = |metadata| warnings(&bare_pod("any", metadata, &[map("a")]));
    until(
        || as_pod(live_label("ture")),
        |output| output.contains(r#"is "ture", which counts as "false""#),
    );
    for (value, expected) in [
        ("True", true),
        ("yes", true),
        ("False", false),
        ("no", false),
        ("0", false),
    ] {
        assert_eq!(
            (is_live(live_label(value)), as_pod(live_label(value))),
            (expected, String::new()),
            "{value}"
        );
    }
    assert!(!is_live(live_label("ture")));

    let annotated =
        |key: &str, value: &str| json!({"labels": {"a": "b"}, "annotations": {key: value}});
    assert_eq!(as_pod(annotated("flexor.dev/live-volumes", "\ta,\n")), "");
    assert_has(
        &as_pod(annotated("live.flexor.dev/tsl.signal", "HUP")),
        "live.flexor.dev/tsl.signal names no",
    );
    let template = json!({"metadata": annotated("flexor.dev/live-volumes", "a, confg"), "spec": bare_pod("", json!({}), &[map("a")])["spec"]});
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": merged(json!({"name": "any"}), live_label("true")),
        "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template},
    });
    let output = warnings(&deployment);
    ["names confg, but", "put it on the pod template"]
        .iter()
        .for_each(|part| assert_has(&output, part));
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": merged(json!({"name": "any"}), live_label("live"))});
    assert_has(&warnings(&namespace), r#"is "live""#);
}
