//! Tests what an operator sees: `flexor volumes`, metrics and events.

use std::{collections::BTreeSet, fs};

use crate::{
    harness::{drivers::*, *},
    live::app_and_db,
};

pub fn leader_metrics() -> String {
    let leader =
        text(&api::get("Lease", "flexor-system", "flexor-controller")["spec"]["holderIdentity"]);
    let path = api::path(
        "Pod",
        "flexor-system",
        &format!("{leader}:9848/proxy/metrics"),
    );
    api::send(http::Method::GET, &path, &Value::Null).unwrap_or_default()
}

#[test]
fn flexor_volumes_shows_each_state_with_its_call_and_its_last_error() {
    let case = Case::new("listed");
    let slow = r#"mount) [ -e "$home/tried" ] || { touch "$home/tried"; fail "no route"; }
                         until [ -e "$home/go" ]; do sleep 0.1; done ;;"#;
    let driver = case.install("slow", slow, BIND);
    let volumes = [
        &app_and_db(&case, json!({}))[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let pod = case.launch("user", NODE2, &volumes, json!({}));
    let absent = case.launch(
        "needy",
        NODE2,
        &live("key", "secret", json!({"secretName": "absent"}), json!({})),
        json!({}),
    );
    let wrong = case.launch(
        "wrong",
        NODE2,
        &live(
            "key",
            "secret",
            json!({"secretName": "db"}),
            json!({"colour": "x"}),
        ),
        json!({}),
    );
    let error = |entry: &Value| text(&entry["lastError"]["text"]);

    let data = until(
        || pod.listed("data"),
        |data| data["call"]["ageSeconds"].as_u64() >= Some(1) && !error(data).is_empty(),
    );
    let revision = driver.reports("Probed")["revision"].take();
    assert_eq!(
        (&data["state"], &data["call"]["text"], &data["revision"]),
        (&json!("Mounting"), &json!("mount"), &revision)
    );
    assert_has(&error(&data), "no route");
    let table = NODE2
        .volumes("text")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_has(
        &table,
        &format!(
            "{} user data Flex {} {} Mounting mount (",
            case.name,
            driver.name,
            text(&revision)
        ),
    );
    until(
        || absent.listed("key"),
        |key| key["state"] == "Mounting" && error(key).contains("\"absent\" was not found"),
    );
    until(
        || wrong.listed("key"),
        |key| key["state"] == "Failed" && error(key).contains("colour"),
    );

    fs::write(driver.home("go"), "").unwrap();
    let pod = pod.running();
    assert_eq!(
        ["data", "config"].map(|name| pod.listed(name)["state"].take()),
        ["Ready"; 2]
    );
    assert_eq!(pod.listed("data")["call"], Value::Null);
    case.delete("Secret", "db");
    until(
        || pod.listed("config"),
        |config| config["state"] == "Stale" && error(config).contains("\"db\""),
    );
    assert!(
        metric(
            &NODE2.metrics(),
            r#"flexor_volumes{type="live",state="stale"}"#
        ) >= Some(1.0)
    );
    case.secret("db", json!({"password": "second"}));
    becomes(|| pod.listed("config")["state"].take(), "Ready");

    api::delete("Pod", &case.name, "");
    becomes(|| NODE2.volumes("json").contains(&case.name), false);
}

#[test]
fn the_documented_metrics_are_the_exported_ones_and_follow_the_cluster() {
    let case = Case::new("metrics");
    let folders = case.folder_driver("folders");
    case.request(
        "data",
        &case.class("now", &folders.name, claims::at_once_on(NODE1)),
        "1Mi",
        json!({}),
    );
    case.delete_claim("data");
    let driver = case.install("share", "", BIND);
    let broken = case.declare(
        "broken",
        &script("init) fail 'no licence' ;;", ""),
        json!({}),
    );
    let pod = case.run(
        "user",
        NODE1,
        &[
            &app_and_db(&case, json!({}))[..],
            &[driver.inline("data", json!({}))],
        ]
        .concat(),
    );
    let updates = || {
        metric(
            &NODE1.metrics(),
            "flexor_live_update_duration_seconds_count",
        )
        .unwrap()
    };
    let before = updates();
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    until(updates, |now| *now > before);

    let agent = NODE1.metrics();
    let published = r#"flexor_csi_request_duration_seconds_count{plugin="flex.flexor.dev",method="NodePublishVolume",code="Ok"}"#;
    assert!(metric(&agent, published) >= Some(1.0), "{agent}");
    let logs = NODE1.agent_logs();
    let mut lines = logs
        .lines()
        .filter(|line| line.contains(&driver.name) && line.contains(" publish finished"));
    let line = lines.next().unwrap();
    for part in [
        "NodePublishVolume",
        "pod=\"user\"",
        "volume=\"data\"",
        "outcome=\"success\"",
        "duration_ms=",
    ] {
        assert_has(line, part);
    }
    let call = format!(
        r#"{{driver="{}",call="mount",outcome="success"}}"#,
        driver.name
    );
    assert_eq!(
        metric(&agent, &format!("flexor_driver_calls_total{call}")),
        Some(1.0)
    );
    assert!(
        metric(
            &agent,
            &format!("flexor_driver_call_duration_seconds_sum{call}")
        ) > Some(0.0)
    );
    assert_eq!(
        metric(&agent, r#"flexor_watches{resource="pods",state="healthy"}"#),
        Some(1.0)
    );
    assert!(
        metric(
            &agent,
            r#"flexor_watches{resource="secrets",state="healthy"}"#
        ) >= Some(1.0)
    );
    assert!(metric(&agent, "flexor_live_memory_bytes") > Some(0.0));
    let quarter = NODE1
        .run("awk '/^MemTotal/ { print $2 }' /proc/meminfo")
        .parse::<f64>()
        .unwrap()
        * 256.0;
    assert_eq!(
        metric(&agent, "flexor_live_memory_limit_bytes"),
        Some(quarter)
    );
    let of = |driver: &Driver, name: &str, label: &str| {
        format!(
            r#"flexor_driver_{name}{{flexdriver="{}",driver="{}",{label}}}"#,
            driver.resource, driver.name
        )
    };
    let series = [
        of(&driver, "nodes", r#"state="ready""#),
        of(&broken, "nodes", r#"state="ready""#),
        of(&broken, "condition", r#"condition="Degraded""#),
        "flexor_controller_leader".to_owned(),
    ];
    let controller = until(leader_metrics, |scrape| {
        series.each_ref().map(|name| metric(scrape, name)) == [2.0, 0.0, 1.0, 1.0].map(Some)
    });
    until(|| broken.events(), |events| events.contains("no licence"));
    for series in [
        r#"flexor_provisioning_tasks_total{driver="@",action="provision",outcome="success"}"#,
        r#"flexor_provisioning_tasks_total{driver="@",action="delete",outcome="success"}"#,
        r#"flexor_provisioning_duration_seconds_count{driver="@"}"#,
    ] {
        becomes(
            || metric(&leader_metrics(), &series.replace('@', &folders.name)),
            Some(1.0),
        );
    }

    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let stem = |name: &str| {
            ["_total", "_bucket", "_sum", "_count"]
                .iter()
                .fold(name, |name, end| name.trim_end_matches(end))
                .to_owned()
        };
        words
            .filter(|word| word.starts_with("flexor_"))
            .map(stem)
            .collect()
    };
    let read = |file: &str| names(&fs::read_to_string(repository().join(file)).unwrap());
    // This metric exists only after a healing, so the tests of healing check it.
    let exported = names(&format!("{agent}{controller} flexor_healings"));
    assert_eq!(read("docs/reference/monitoring.md"), exported);
    assert!(read("docs/examples/alerts.yaml").is_subset(&exported));
    pod.delete();
}

#[test]
fn describe_explains_the_failures_that_the_kubelet_only_logs() {
    let case = Case::new("explained");
    let failing_script = |call: &str| {
        script(
            &format!(r#"{call}) [ -e "$home/mended" ] || fail "cannot flush" ;;"#),
            "",
        )
    };
    let share = case
        .declare(
            "share",
            &(failing_script("unmount") + BIND),
            json!({"kubeletPlugin": "Supervised"}),
        )
        .ready();
    let mounts_itself = r#"case $1 in mountdevice) mkdir -p "$2"; try mount -t tmpfs tmpfs "$2"; ok ;; esac
    "#;
    let disk = case
        .declare(
            "disk",
            &(failing_script("unmountdevice") + mounts_itself + DISK),
            json!({}),
        )
        .ready();
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    let persistent = case.launch("persistent", NODE1, &[claimed("data", &claim)], json!({}));
    let native = case.run("native", NODE2, &[share.native("data", json!({}))]);
    let listed = native.listed("data");
    assert_eq!(
        [&listed["type"], &listed["state"], &listed["pod"]["name"]],
        ["Supervised", "Ready", "native"]
    );
    let persistent = persistent.running();

    api::delete("Pod", &case.name, "");
    assert_has(&native.event("FailedUnmount"), "cannot flush");
    assert_has(
        &kubectl(&format!("describe pod -n {} native", case.name)),
        "cannot flush",
    );
    assert_eq!(native.listed("data")["state"], "Unmounting");
    assert_has(
        &until(
            || disk.events(),
            |events| events.contains("FailedUnmountDevice"),
        ),
        &claim,
    );
    [&share, &disk]
        .iter()
        .for_each(|driver| fs::write(driver.home("mended"), "").unwrap());
    [native, persistent].into_iter().for_each(Pod::delete);
    crate::disks::wait_until_released(&disk, &claim);
}
