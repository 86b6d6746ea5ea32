//! Tests how live volumes are updated under running containers, and sources that need a real API server.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::harness::*;

/// Creates the ConfigMap `app` and the Secret `db`, and returns a live volume that shows both at
/// /config.
pub fn app_and_db(case: &Case, attributes: Value) -> [Value; 2] {
    case.config_map("app", json!({"color": "red"}));
    case.secret("db", json!({"password": "first"}));
    live(
        "config",
        "projected",
        json!({"sources": [{"configMap": {"name": "app"}}, {"secret": {"name": "db"}}]}),
        attributes,
    )
}

pub fn claims(token: &str) -> Value {
    serde_json::from_slice(
        &BASE64_URL_SAFE_NO_PAD
            .decode(token.split('.').nth(1).unwrap())
            .unwrap(),
    )
    .unwrap()
}

#[test]
fn edits_arrive_by_a_swap_on_a_capped_read_only_tmpfs() {
    let case = Case::new("swap");
    let volumes = app_and_db(&case, json!({}));
    for (pod, color) in NODES
        .map(|node| case.run(node.name, node, &volumes))
        .into_iter()
        .zip(["green", "blue"])
    {
        let generation = pod.exec("readlink /config/..data");
        case.edit("ConfigMap", "app", json!({"color": color, "extra": null}));
        case.edit("Secret", "db", json!({"password": color}));
        pod.shows("/config/color /config/password", &color.repeat(2));
        assert_ne!(pod.exec("readlink /config/..data"), generation);
        becomes(|| pod.exec("ls -A /config | wc -l"), "4");

        let mount = pod.node.mounts(&pod.target("config")).concat();
        ["tmpfs", "nosuid", "nodev", "size=65536k"]
            .iter()
            .for_each(|part| assert_has(&mount, part));
        assert_has(&pod.try_exec("touch /config/new").unwrap_err(), "Read-only");
        pod.delete();
    }
}

#[test]
fn a_pod_that_waits_for_a_secret_starts_without_the_kubelets_backoff() {
    let case = Case::new("waiting");
    let pod = case.launch(
        "user",
        NODE1,
        &live("db", "secret", json!({"secretName": "late"}), json!({})),
        json!({}),
    );
    let abandoned = case.launch(
        "abandoned",
        NODE1,
        &live("db", "secret", json!({"secretName": "never"}), json!({})),
        json!({}),
    );
    assert_has(
        &pod.event("SourceMissing"),
        "is waiting: the Secret \"late\" was not found: create it",
    );
    case.secret("late", json!({"password": "now"}));
    let pod = pod.running();
    pod.shows("/db/password", "now");
    assert_eq!(pod.count_events("FailedMount"), 0);
    abandoned.event("SourceMissing");
    abandoned.delete();
}

#[test]
fn readers_and_starting_containers_survive_a_storm_of_edits() {
    let case = Case::new("storm");
    case.config_map("app", json!({"a": "0", "b": "0"}));
    let volumes = live("config", "configMap", json!({"name": "app"}), json!({}));
    let read =
        r#"trap exit TERM; while :; do read a </config/a; [ -n "$a" ] || echo missing; done 2>&1"#;
    let reader = case
        .launch(
            "reader",
            NODE1,
            &volumes,
            json!({"spec": {"containers": [merged(case.container(&volumes), json!({"command": ["sh", "-c", read], "resources": {"limits": {"cpu": "300m"}}}))]}}),
        )
        .running();
    let by_sub_path = |n| {
        merged(
            case.container(&[]),
            json!({"name": format!("c{n}"), "volumeMounts": [{"name": "config", "mountPath": "/a", "subPath": "a"}]}),
        )
    };
    let starter = case.launch(
        "starter",
        NODE1,
        &volumes,
        json!({"spec": {"containers": (0..4).map(by_sub_path).collect::<Vec<_>>()}}),
    );
    let mut edits = 0;
    while edits < 200 || api::condition(&starter.get(), "Ready")["status"] != "True" {
        edits += 1;
        case.edit(
            "ConfigMap",
            "app",
            json!({"a": edits.to_string(), "b": edits.to_string()}),
        );
        assert!(edits < 20_000, "{:?}", starter.events());
    }
    reader.shows("/config/a /config/b", &edits.to_string().repeat(2));
    assert_eq!(
        (
            reader.logs("main").as_str(),
            starter.count_events("Failed"),
            starter.count_events("SubPathNotLive")
        ),
        ("", 0, 1)
    );
}

#[test]
fn the_downward_api_follows_annotations_and_a_resize() {
    let case = Case::new("resize");
    let items = json!([
        {"path": "note", "fieldRef": {"fieldPath": "metadata.annotations['note']"}},
        {"path": "cpu", "resourceFieldRef": {"containerName": "main", "resource": "limits.cpu", "divisor": "1m"}},
    ]);
    let volumes = live("pod", "downwardAPI", json!({"items": items}), json!({}));
    let container = merged(
        case.container(&volumes),
        json!({"resources": {"limits": {"cpu": "500m"}, "requests": {"cpu": "10m"}}}),
    );
    let pod = case
        .launch(
            "user",
            NODE1,
            &volumes,
            json!({"spec": {"containers": [container]}}),
        )
        .running();
    pod.shows("/pod/note /pod/cpu", "500");
    case.patch(
        "Pod",
        "user",
        json!({"metadata": {"annotations": {"note": "a\"b"}}}),
    );
    let resize =
        r#"{"spec":{"containers":[{"name":"main","resources":{"limits":{"cpu":"750m"}}}]}}"#;
    kubectl(&format!(
        "patch pod -n {} user --subresource resize -p {resize}",
        case.name
    ));
    pod.shows("/pod/note /pod/cpu", "a\"b750");
}

#[test]
fn a_token_is_valid_for_its_audience_and_bound_to_its_pod() {
    let case = Case::new("token");
    let sources = json!({"sources": [{"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}}]});
    let pod = case.run(
        "user",
        NODE2,
        &live("identity", "projected", sources, json!({})),
    );
    let token = pod.exec("cat /identity/token");
    let claims = claims(&token);
    assert_eq!(
        (
            &claims["aud"],
            claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap()
        ),
        (&json!(["vault"]), 600)
    );
    assert_eq!(
        claims["kubernetes.io"]["pod"],
        json!({"name": "user", "uid": pod.uid})
    );
    let review = json!({"spec": {"token": token, "audiences": ["vault"]}});
    assert_has(
        &api::send(
            http::Method::POST,
            "/apis/authentication.k8s.io/v1/tokenreviews",
            &review,
        )
        .unwrap(),
        r#""authenticated":true"#,
    );
}
