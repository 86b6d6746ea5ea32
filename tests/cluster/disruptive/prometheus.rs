//! Has a real Prometheus find and scrape the agents and the controllers, with the example alerts and the dashboard.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use super::{installs::Variant, *};

const ADDRESS: &str = "127.0.0.1:9090";

/// The job that most installs of Prometheus have, which follows the `prometheus.io` annotations.
const CONFIG: &str = "
global: {scrape_interval: 2s, evaluation_interval: 1s}
rule_files: [alerts.json]
scrape_configs:
- job_name: pods
  kubernetes_sd_configs: [{role: pod, kubeconfig_file: '@KUBECONFIG@'}]
  relabel_configs:
  - {source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape], regex: 'true', action: keep}
  - {source_labels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_prometheus_io_port], separator: ':', target_label: __address__}
  - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], target_label: program}
";

struct Prometheus {
    server: Child,
    _folder: tempfile::TempDir,
}

impl Prometheus {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = lab_folder().join("admin.conf");
        let config = CONFIG.replace("@KUBECONFIG@", kubeconfig.to_str().unwrap());
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();
        // The alerts wait for minutes before they fire. `tests/alerts.yaml` runs them with those waits.
        let example = fs::read_to_string(repository().join("docs/examples/alerts.yaml")).unwrap();
        let mut alerts: Value = serde_saphyr::from_str(&example).unwrap();
        for rule in alerts["groups"][0]["rules"].as_array_mut().unwrap() {
            rule["for"] = "3s".into();
        }
        fs::write(folder.path().join("alerts.json"), alerts.to_string()).unwrap();
        let server = Command::new("prometheus")
            .args([
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                "--log.level=warn",
            ])
            .arg(format!("--web.listen-address={ADDRESS}"))
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            server,
            _folder: folder,
        }
    }

    /// Returns the value of the query's first series, or an empty string.
    fn query(&self, query: &str) -> String {
        let (query, url) = (format!("query={query}"), format!("{ADDRESS}/api/v1/query"));
        let answer = try_lab(&["run", "curl", "--silent", "--data-urlencode", &query, &url]);
        let answer: Value = serde_json::from_str(&answer.unwrap_or_default()).unwrap_or_default();
        text(&answer["data"]["result"][0]["value"][1])
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

/// Heals, provisions and edits a volume, so that each panel has something to show.
fn assert_each_panel_and_alert_has_data(case: &Case, prometheus: &Prometheus) {
    let folders = case.folder_driver("folders");
    folders.edit(json!({"commands": {"capacity": r#"printf 'free=1Gi\ntotal=2Gi\nused=1Gi' >"$FLEXOR_OUTPUT""#}}));
    let class = case.class("folders", &folders.ready().name, json!({}));
    case.request("data", &class, "1Mi", json!({}));
    let flex = [
        case.bindfs_driver().inline("fuse", json!({})),
        claimed("data", "data"),
    ];
    let volumes = [&crate::live::app_and_db(case, json!({}))[..], &flex].concat();
    let pod = case.schedule("busy", NODE1, &volumes, json!({})).running();
    NODE1.run(&case.kill_script("busy", "fuse"));
    let dashboard = fs::read_to_string(repository().join("docs/examples/dashboard.json")).unwrap();
    let panels = items(&serde_json::from_str::<Value>(&dashboard).unwrap()["panels"]);
    let queries = Vec::from_iter(
        panels
            .iter()
            .flat_map(|panel| items(&panel["targets"]))
            .map(|target| text(&target["expr"])),
    );
    assert!(queries.len() > 10);
    for query in queries
        .iter()
        .map(|query| query.replace("$__rate_interval", "5m"))
    {
        until(
            || (&query, prometheus.query(&query)),
            |(_, value)| !value.is_empty(),
        );
    }
    // An alert on a metric that does not exist would never fire.
    let example = fs::read_to_string(repository().join("docs/examples/alerts.yaml")).unwrap();
    let words = example.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for metric in words.filter(|word| word.starts_with("flexor_")) {
        until(
            || (metric, prometheus.query(metric)),
            |(_, value)| !value.is_empty(),
        );
    }
    pod.delete();
    case.delete_claim("data");
}

#[test]
fn both_programs_are_scraped_and_a_dead_agent_fires_an_alert() {
    let case = Case::exclusive("prometheus");
    let _variant = Variant::apply("metrics", &[], "");
    let prometheus = Prometheus::start();
    let driver = case.install("share", "", BIND);
    let pod = case.run("user", NODE2, &[driver.inline("data", json!({}))]);
    let firing = r#"ALERTS{alertname="FlexorNodeNotReady", alertstate="firing"}"#;
    for (query, expected) in [
        (r#"sum(up{program="flexor-agent"})"#, "2"),
        (r#"sum(up{program="flexor-controller"})"#, "2"),
        ("sum(flexor_controller_leader)", "1"),
        (r#"flexor_nodes{state="ready"}"#, "2"),
        (r#"sum(flexor_volumes{type="flex", state="ready"})"#, "1"),
        (
            r#"sum(flexor_driver_calls_total{call="mount", outcome="success"})"#,
            "1",
        ),
        (firing, ""),
    ] {
        becomes(
            || (query, prometheus.query(query)),
            (query, expected.to_owned()),
        );
    }

    assert_each_panel_and_alert_has_data(&case, &prometheus);

    NODE1.break_agent();
    becomes(|| prometheus.query(firing), "1");
    NODE1.replace_agent();
    becomes(|| prometheus.query(firing), "");
    pod.delete();
}
