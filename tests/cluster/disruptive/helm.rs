//! Installs, upgrades and uninstalls a Helm release while volumes are mounted.

use super::{installs::reinstall, *};
use crate::{
    chart::{chart, helm},
    harness::grpc::proto::NodePublishVolumeRequest,
    live::app_and_db,
};

const LIVE: &str = "projected.flexor.dev";
const ELSEWHERE: [&str; 2] = ["storage", "storage-again"];

/// A Helm release in this namespace. Dropping it restores the kustomize install.
pub struct Release(pub &'static str);

impl Release {
    fn run(&self, command: &str, flags: &str) {
        helm(&format!(
            "{command} flexor {} -n {} {flags}",
            chart(),
            self.0
        ))
        .unwrap();
        installs::wait_for_rollout_in(self.0);
    }

    fn uninstall(&self) {
        helm(&format!(
            "uninstall flexor -n {} --ignore-not-found",
            self.0
        ))
        .unwrap();
        becomes(|| api::list("Pod", self.0, "").len(), 0);
    }

    fn move_to(&mut self, namespace: &'static str, flags: &str) {
        self.uninstall();
        kubectl(&format!(
            "delete configmap -n {} flexor-driver-scripts --ignore-not-found",
            self.0
        ));
        self.0 = namespace;
        kubectl(&format!("create namespace {namespace}"));
        kubectl(&format!(
            "label namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
        ));
        self.run("install", flags);
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.uninstall();
        if self.0 != "flexor-system" {
            kubectl(&format!(
                "delete namespace --ignore-not-found --wait=false {}",
                ELSEWHERE.join(" ")
            ));
        }
        reinstall();
    }
}

#[test]
fn volumes_outlive_an_install_an_upgrade_and_an_uninstall_and_tenants_cannot_fill_the_agents_limit()
{
    let case = Case::exclusive("helm");
    let driver = case.install(
        "fuse",
        r#"mount) try bindfs "$home/data" "$2"; ok ;;"#,
        BIND,
    );
    let pod = case.run(
        "user",
        NODE1,
        &[
            &app_and_db(&case, json!({}))[..],
            &[driver.inline("fuse", json!({}))],
        ]
        .concat(),
    );
    pod.exec("echo kept >/fuse/marker");
    let assert_edit_arrives = |color: &str| {
        case.edit("ConfigMap", "app", json!({"color": color}));
        pod.shows("/config/color /fuse/marker", &format!("{color}kept"));
    };
    // The admission tests may have left their policy installed.
    kubectl(&format!(
        "delete --ignore-not-found -k {}/manifests/components/live-v1beta1",
        repository().display()
    ));
    let release = Release("flexor-system");
    release.run("install", "--take-ownership --server-side=false");
    assert_edit_arrives("green");

    release.uninstall();
    assert_eq!(pod.exec("cat /config/color /fuse/marker"), "greenkept");
    assert_eq!(
        (
            kubectl("get csidrivers -o name").as_str(),
            &driver.get()["metadata"]["deletionTimestamp"]
        ),
        ("", &Value::Null)
    );
    release.run("install", "");
    assert_edit_arrives("blue");

    release.run("upgrade", "--set agent.resources.limits.memory=128Mi,log.format=json,metrics.expose=true,live.policy=true");
    assert_edit_arrives("white");
    assert_has(&kubectl("get mutatingadmissionpolicies"), "flexor-live");
    let scrape = lab(&[
        "run",
        "curl",
        "--silent",
        "--noproxy",
        "*",
        "10.96.1.1:9847/metrics",
    ]);
    assert_eq!(
        metric(&scrape, "flexor_live_memory_limit_bytes"),
        Some(f64::from(64 << 20))
    );
    fill_live_memory(&case, || assert_edit_arrives("black"));
    for line in NODE1.agent_logs().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        assert!(
            ["timestamp", "level", "message"]
                .iter()
                .all(|field| line[field].is_string()),
            "{line}"
        );
    }
    driver.reports("Probed");
    pod.delete();
}

/// Asks for 200 MiB of files from an agent whose limit is 128 MiB.
fn fill_live_memory(case: &Case, meanwhile: impl FnOnce()) {
    case.config_map(
        "large",
        json!({"filling": "x".repeat(1_000_000), "round": "0"}),
    );
    let host = case.run(
        "greedy",
        NODE1,
        &live("large", "configMap", json!({"name": "large"}), json!({})),
    );
    let process = NODE1.agent_pid();
    let used = || metric(&NODE1.metrics(), "flexor_live_memory_bytes").unwrap();
    let before = used();
    let template = grpc::request(&host, "NAME", json!({"sourceVolume": "large-source"}));
    let request = |number: usize| {
        let [volume_id, target_path] = [&template.volume_id, &template.target_path]
            .map(|text| text.replace("NAME", &format!("v{number}")));
        NodePublishVolumeRequest {
            readonly: true,
            volume_id,
            target_path,
            ..template.clone()
        }
    };
    let is_made = |request: &NodePublishVolumeRequest| {
        grpc::publish(NODE1, LIVE, request)
            .inspect_err(|refusal| assert_has(refusal.message(), "no room in the 64 MiB"))
            .is_ok()
    };
    let made: Vec<_> = (0..200).map(request).filter(is_made).collect();
    assert!((30..50).contains(&made.len()), "{}", made.len());

    let late = case.launch(
        "late",
        NODE1,
        &live("large", "configMap", json!({"name": "large"}), json!({})),
        json!({}),
    );
    late.event("no room in the 64 MiB");
    late.delete();

    meanwhile();
    let all_show = |round: &str| {
        case.edit("ConfigMap", "large", json!({"round": round}));
        for request in &made {
            becomes(
                || {
                    NODE1
                        .read(&format!("{}/round", request.target_path))
                        .unwrap()
                },
                round,
            );
        }
    };
    all_show("1");
    case.edit(
        "ConfigMap",
        "app",
        json!({"filling": "x".repeat(1_000_000)}),
    );
    assert_has(
        &case.event("user", "LiveMemoryFull"),
        "keeps its last good files",
    );
    case.edit("ConfigMap", "app", json!({"filling": null}));
    assert_eq!(NODE1.agent_pid(), process);

    // The volumes of a full node must also fit in the memory of a restarted agent, which keeps one
    // copy of the data that they share.
    NODE1.crash_agent();
    let process = NODE1.agent_pid();
    all_show("2");
    made.iter()
        .for_each(|request| grpc::unpublish(NODE1, LIVE, request).unwrap());
    until(used, |now| *now <= before);
    assert_eq!(NODE1.agent_pid(), process);
    host.delete();
}

#[test]
fn one_install_in_any_namespace_gives_a_class_that_works_and_an_upgrade_or_a_move_keeps_its_driver()
{
    let case = Case::exclusive("helm-drivers");
    let mut release = Release("flexor-system");
    release.run("install", "--take-ownership --server-side=false");
    release.uninstall();
    kubectl(&format!("delete -k {}/crds", repository().display()));
    let values = format!("-f {}/docs/examples/values.yaml", repository().display());
    release.move_to(ELSEWHERE[0], &values);
    // The claim names no class, so it gets the default one.
    case.request("data", "", "1Mi", json!({"storageClassName": null}));
    let pod = case
        .schedule("user", NODE1, &[claimed("data", "data")], json!({}))
        .running();

    let driver = || api::get("FlexDriver", "", "flexor-local");
    let before = driver();
    release.run(
        "upgrade",
        &format!("{values} --set drivers.local.spec.timeoutSeconds=77"),
    );
    assert_eq!(
        (
            &driver()["metadata"]["uid"],
            &driver()["spec"]["timeoutSeconds"]
        ),
        (&before["metadata"]["uid"], &json!(77))
    );
    helm(&format!("rollback flexor 1 -n {}", release.0)).unwrap();
    release.move_to(ELSEWHERE[1], &format!("{values} --take-ownership"));
    assert_eq!(
        [
            &driver()["metadata"]["uid"],
            &driver()["metadata"]["deletionTimestamp"]
        ],
        [&before["metadata"]["uid"], &Value::Null]
    );
    pod.delete();
    case.delete_claim("data");
    case.delete("FlexDriver", "flexor-local");
}
