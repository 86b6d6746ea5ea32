//! Tests that the Helm chart renders the same objects as the kustomize manifests.

use std::{collections::BTreeMap, fs};

use crate::harness::*;

type Objects = BTreeMap<String, Value>;

pub fn helm(arguments: &str) -> Result<String, String> {
    try_lab(
        &[
            &["run", "helm"],
            &arguments.split_whitespace().collect::<Vec<_>>()[..],
        ]
        .concat(),
    )
}

pub fn chart() -> String {
    format!("{}/charts/flexor", repository().display())
}

/// Parses the objects and indexes them by kind and name. Removes two differences that do not
/// matter: the order of a container's environment variables, and the blank lines that kustomize
/// adds to CEL.
fn objects(yaml: &str) -> Objects {
    let parse = |document: &str| {
        let object: Value = serde_saphyr::from_str(document).unwrap();
        let mut object: Value =
            serde_json::from_str(&object.to_string().replace(r"\n\n", r"\n")).unwrap();
        if let Some(Value::Array(variables)) =
            object.pointer_mut("/spec/template/spec/containers/0/env")
        {
            variables.sort_by_key(|variable| text(&variable["name"]));
        }
        (
            format!(
                "{}/{}",
                text(&object["kind"]),
                text(&object["metadata"]["name"])
            ),
            object,
        )
    };
    yaml.trim_start_matches("---\n")
        .split("\n---\n")
        .map(parse)
        .collect()
}

fn template(arguments: &str) -> Result<String, String> {
    helm(&format!(
        "template flexor {} --kube-version 1.34.0 -n flexor-system {arguments}",
        chart()
    ))
}

fn kustomized(components: &[&str]) -> Objects {
    kustomized_from("base", components)
}

fn kustomized_from(base: &str, components: &[&str]) -> Objects {
    let overlay = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(repository().join("manifests"), overlay.path().join("base"))
        .unwrap();
    let components: Vec<String> = components
        .iter()
        .map(|name| format!("base/components/{name}"))
        .collect();
    let kustomization = json!({"resources": [base], "components": components});
    fs::write(
        overlay.path().join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    objects(&kubectl(&format!("kustomize {}", overlay.path().display())))
}

#[test]
fn the_chart_equals_the_manifests_with_each_component() {
    let beta = "--api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy";
    let variants: [(&[&str], &str); 6] = [
        (&[], ""),
        (
            &["flex-only", "metrics"],
            "--set serve=flex,metrics.expose=true",
        ),
        (&["live-only", "live"], "--set serve=live,live.policy=true"),
        (
            &["live-v1beta1"],
            "--set live.policy=true,live.policyVersion=v1beta1",
        ),
        (&["live-v1beta1"], &format!("--set live.policy=true {beta}")),
        (
            &["service-account-identity"],
            "--set identity=service-account",
        ),
    ];
    for (components, values) in variants {
        let (mut expected, found) = (kustomized(components), objects(&template(values).unwrap()));
        expected.remove("Namespace/flexor-system").unwrap();
        assert_eq!(
            Vec::from_iter(found.keys()),
            Vec::from_iter(expected.keys()),
            "{values}"
        );
        found.iter().for_each(|(name, object)| {
            assert_eq!(object, &expected[name], "{name} with {values:?}")
        });
    }
    for component in fs::read_dir(repository().join("manifests/components")).unwrap() {
        let name = component.unwrap().file_name();
        // The test of the ready-made drivers compares that one.
        assert!(
            name == "driver-tools"
                || variants
                    .iter()
                    .any(|(own, _)| own.contains(&name.to_str().unwrap())),
            "{name:?} is not compared"
        );
    }
}

fn with_values(values: &Value, arguments: &str) -> Objects {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&file, values.to_string()).unwrap();
    objects(&template(&format!("{arguments} --values {}", file.path().display())).unwrap())
}

#[test]
fn the_charts_drivers_equal_the_ready_made_ones() {
    let expected = kustomized_from("base/drivers", &["driver-tools"]);
    let names = expected
        .keys()
        .filter_map(|name| name.strip_prefix("FlexDriver/flexor-"));
    let drivers = Value::from_iter(names.map(|name| (name, json!({"enabled": true}))));
    let image = concat!("flexor.invalid/driver-tools:", env!("CARGO_PKG_VERSION"));
    let found = with_values(
        &json!({"drivers": drivers, "driverTools": {"image": image}}),
        "--is-upgrade",
    );
    for (name, object) in expected {
        let kept = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
        assert_eq!(found[&name], merged(object, kept), "{name}");
    }
}

#[test]
fn each_extra_is_rendered_with_the_common_labels() {
    let (on, zone) = (
        json!({"enabled": true}),
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}),
    );
    let all = with_values(
        &json!({
            "commonLabels": {"team": "no", "app.kubernetes.io/name": "other"},
            "commonAnnotations": {"note": "a: b"},
            "drivers": {"git": {"enabled": true, "spec": {"inlineVolumes": {"namespaceSelector": {}}}}, "nfs": {"enabled": false}},
            "storageClasses": {"big": {"driver": "a/b", "default": true, "parameters": {"size": 20_000_000, "thin": true}, "allowVolumeExpansion": false}},
            "metrics": {"expose": true, "podMonitor": on, "prometheusRule": on, "dashboard": on},
            "agent": {"affinity": zone},
            "controller": {"topologySpreadConstraints": [{"maxSkew": 1}], "podDisruptionBudget": {"maxUnavailable": "50%"}},
        }),
        "",
    );
    for (name, object) in &all {
        assert_eq!(
            [
                &object["metadata"]["labels"]["team"],
                &object["metadata"]["annotations"]["note"]
            ],
            ["no", "a: b"],
            "{name}"
        );
    }
    for (name, field, expected) in [
        (
            "DaemonSet/flexor-agent",
            "/spec/template/metadata/labels",
            json!({"team": "no", "app.kubernetes.io/name": "flexor-agent"}),
        ),
        (
            "DaemonSet/flexor-agent",
            "/spec/template/spec/affinity",
            zone,
        ),
        (
            "Deployment/flexor-controller",
            "/spec/template/spec/topologySpreadConstraints/0/labelSelector",
            all["Deployment/flexor-controller"]["spec"]["selector"].clone(),
        ),
        (
            "PodDisruptionBudget/flexor-controller",
            "/spec/maxUnavailable",
            json!("50%"),
        ),
        (
            "FlexDriver/flexor-git",
            "/spec/inlineVolumes",
            json!({"namespaceSelector": {}}),
        ),
        (
            "StorageClass/big",
            "/parameters",
            json!({"flexor.dev/driver": "a/b", "size": "20000000", "thin": "true"}),
        ),
        ("StorageClass/big", "/allowVolumeExpansion", json!(false)),
        (
            "PodMonitor/flexor",
            "/spec/podMetricsEndpoints/0/port",
            json!("http"),
        ),
        (
            "PrometheusRule/flexor",
            "/spec/groups/0/rules/0/alert",
            json!("FlexorVolumeStale"),
        ),
        (
            "ConfigMap/flexor-dashboard",
            "/metadata/labels/grafana_dashboard",
            json!("1"),
        ),
    ] {
        assert_eq!(all[name].pointer(field), Some(&expected), "{name} {field}");
    }
    assert!(!all.contains_key("FlexDriver/flexor-nfs"));
}

#[test]
fn the_packaged_chart_has_the_files_that_its_links_lead_to() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    helm(&format!("package {} -d {folder}", chart())).unwrap();
    let render = |chart: &str| {
        helm(&format!(
            "template flexor {chart} --set drivers.local.enabled=true"
        ))
        .unwrap()
    };
    let packaged = render(&format!(
        "{folder}/flexor-{}.tgz",
        env!("CARGO_PKG_VERSION")
    ));
    assert_eq!(packaged, render(&chart()));
}

#[test]
fn values_reach_the_workloads_as_text() {
    let values = json!({
        "image": {"repository": "registry.example/flexor", "tag": 20261225},
        "imagePullSecrets": [{"name": "pull"}],
        "kubelet": {"root": "/data/k8s root: #1", "pluginDir": "/flex", "kubeconfig": "/node.conf"},
        "live": {"memory": 268_435_456, "policy": true},
        "identity": "service-account",
        "agent": {"port": 9000, "podLabels": {"team": "1"}, "podAnnotations": {"note": "a: b"}, "priorityClassName": "high",
            "tolerations": [{"key": "gpu"}], "resources": {"limits": {"memory": "1Gi"}}},
        "controller": {"startupTaint": "example.com/starting", "tolerations": [], "extraEnv": [{"name": "A", "value": "1"}]},
    });
    let all = with_values(&values, "-n 123");
    let [agent, controller] = ["DaemonSet/flexor-agent", "Deployment/flexor-controller"]
        .map(|name| &all[name]["spec"]["template"]["spec"]);
    let arguments = json!([
        "agent",
        "--kubelet-kubeconfig=/node.conf",
        "--kubelet-plugin-dir=/flex",
        "--kubelet-root=/data/k8s root: #1",
        "--live-memory=268435456"
    ]);
    assert_eq!(agent["containers"][0]["args"], arguments);
    assert_eq!(
        agent["containers"][0]["resources"]["limits"]["memory"],
        "1Gi"
    );
    let metadata = json!({"labels": {"app.kubernetes.io/name": "flexor-agent", "team": "1"}, "annotations": {"note": "a: b"}});
    assert_eq!(
        all["DaemonSet/flexor-agent"]["spec"]["template"]["metadata"],
        metadata
    );
    assert_eq!(
        (
            agent.to_string().matches("9000").count(),
            &agent["priorityClassName"]
        ),
        (4, &json!("high"))
    );
    assert_eq!(agent["tolerations"], values["agent"]["tolerations"]);
    assert_eq!(
        controller["tolerations"],
        json!([{"key": "example.com/starting", "operator": "Exists"}])
    );
    assert_eq!(
        controller["containers"][0]["args"][1],
        "--startup-taint=example.com/starting"
    );
    assert_eq!(
        controller["containers"][0]["env"][0],
        values["controller"]["extraEnv"][0]
    );
    for pod in [agent, controller] {
        assert_eq!(
            pod["containers"][0]["image"],
            "registry.example/flexor:20261225"
        );
        assert_eq!(pod["imagePullSecrets"], values["imagePullSecrets"]);
    }
    for (name, object) in &all {
        let namespace = &object["metadata"]["namespace"];
        assert!(namespace.is_null() || namespace == "123", "{name}");
        assert!(
            name.starts_with("CustomResourceDefinition")
                || !object.to_string().contains("flexor-system"),
            "{name}"
        );
    }
}

#[test]
fn the_repository_may_have_a_tag_or_a_digest_of_its_own() {
    let pinned = format!("registry.example:5000/flexor:7@sha256:{}", "0".repeat(64));
    let untagged = concat!("registry.example:5000/flexor:", env!("CARGO_PKG_VERSION"));
    for (repository, expected) in [
        ("a/flexor:7", "a/flexor:7"),
        (&pinned, &pinned),
        ("registry.example:5000/flexor", untagged),
    ] {
        let all = objects(&template(&format!("--set image.repository={repository}")).unwrap());
        assert_eq!(
            all["DaemonSet/flexor-agent"]["spec"]["template"]["spec"]["containers"][0]["image"],
            expected
        );
    }
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    for (values, cause) in [
        ("kubelet.rootDir=/data", "rootDir"),
        ("kubelet.root=data", "/kubelet/root"),
        ("identity=ServiceAccount", "service-account"),
        ("live.volumeSize=16MB", "/live/volumeSize"),
        (
            "image.repository=a/flexor:7,image.tag=8",
            "remove one of them",
        ),
        ("drivers.nsf.enabled=true", "nsf"),
        ("drivers.nfs.enabled=true,serve=live", "runs no driver"),
        ("storageClasses.a.parameters.path=/a", "driver"),
        ("metrics.podMonitor.enabled=true", "set metrics.expose"),
        ("serve=flex,live.policy=true", "set serve to all"),
    ] {
        assert_has(&template(&format!("--set {values}")).unwrap_err(), cause);
    }
}

#[test]
fn the_crate_the_image_and_the_chart_have_one_version() {
    let (version, chart) = (
        env!("CARGO_PKG_VERSION"),
        helm(&format!("show chart {}", chart())).unwrap(),
    );
    let chart: Value = serde_saphyr::from_str(&chart).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [version; 2]);
    assert_has(
        &kustomized(&[])["DaemonSet/flexor-agent"].to_string(),
        &format!("flexor:{version}\""),
    );
}

#[test]
fn the_chart_can_give_each_csi_driver_a_default_snapshot_class() {
    let values = r"--set snapshotClasses.enabled=true --set snapshotClasses.parameters.flexor\.dev/max-pause-seconds=9";
    let all = objects(&template(values).unwrap());
    for driver in flexor_api::FLEX_CSI_DRIVERS {
        let class = &all[&format!("VolumeSnapshotClass/{driver}")];
        let marks = &class["metadata"]["annotations"];
        assert_eq!(
            marks["snapshot.storage.kubernetes.io/is-default-class"],
            "true"
        );
        assert_eq!(class["driver"], driver);
        assert_eq!(
            class["parameters"],
            json!({"flexor.dev/max-pause-seconds": "9"})
        );
    }
}
