//! Tests the variants of Flexor's install, and uninstalling it.

use std::fs;

use super::*;
use crate::{admission, live::app_and_db};

pub fn wait_for_rollout() {
    wait_for_rollout_in("flexor-system");
}

pub fn wait_for_rollout_in(namespace: &str) {
    for workload in ["daemonset/flexor-agent", "deployment/flexor-controller"] {
        kubectl(&format!(
            "rollout status -n {namespace} --timeout 2m {workload}"
        ));
    }
}

/// Applies the manifests with a component and extra agent settings. Dropping this value applies the
/// default manifests again.
pub struct Variant(String);

impl Variant {
    pub fn apply(component: &str, arguments: &[&str], proxy: &str) -> Self {
        let overlay = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::os::unix::fs::symlink(repository().join("manifests"), overlay.path().join("base"))
            .unwrap();
        let patch = json!([
            {"op": "add", "path": "/spec/template/spec/containers/0/args", "value": ([&["agent"], arguments].concat())},
            {"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": {"name": "HTTP_PROXY", "value": proxy}},
            {"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": {"name": "HTTPS_PROXY", "value": proxy}},
            {"op": "add", "path": "/spec/updateStrategy/rollingUpdate/maxUnavailable", "value": 2},
        ]);
        let patches = json!([{"target": {"kind": "DaemonSet"}, "patch": patch.to_string()}]);
        let kustomization = json!({"resources": ["base"], "components": [format!("base/components/{component}")], "patches": patches});
        fs::write(
            overlay.path().join("kustomization.yaml"),
            kustomization.to_string(),
        )
        .unwrap();
        let applied = kubectl(&format!("apply -k {}", overlay.path().display()));
        wait_for_rollout();
        Self(applied)
    }
}

impl Drop for Variant {
    fn drop(&mut self) {
        kubectl("delete clusterrole,clusterrolebinding flexor-agent-reader --ignore-not-found");
        reinstall();
    }
}

pub fn reinstall() {
    kubectl(&format!("apply -k {}/manifests", repository().display()));
    wait_for_rollout();
}

fn registered() -> String {
    let names = kubectl("get csinode node1 -o jsonpath={.spec.drivers[*].name}");
    Vec::from_iter(std::collections::BTreeSet::from_iter(names.split(' '))).join(" ")
}

#[test]
fn the_service_account_identity_reads_everything_but_mints_no_token() {
    let case = Case::exclusive("account");
    let _variant = Variant::apply(
        "service-account-identity",
        &[
            "--kubelet-kubeconfig=/no/such/file",
            "--live-volume-size=1Mi",
        ],
        "",
    );
    assert_eq!(
        case.get("FlexNode", "node1")["status"]["kubelet"]["kubeconfig"],
        "/no/such/file"
    );
    let token_pod = case.launch(
        "needy",
        NODE1,
        &live(
            "v",
            "projected",
            json!({"sources": [{"serviceAccountToken": {"path": "token"}}]}),
            json!({}),
        ),
        json!({}),
    );
    let pod = case.run("user", NODE1, &app_and_db(&case, json!({})));
    case.edit("Secret", "db", json!({"password": "second"}));
    pod.shows("/config/password", "second");
    assert_has(&NODE1.mounts(&pod.target("config")).concat(), "size=4096k");
    token_pod.event("mints none, since that right would equal cluster-admin");
    pod.delete();
}

#[test]
fn a_live_only_install_runs_no_driver() {
    let case = Case::exclusive("live-only");
    let variant = Variant::apply("live-only", &[], "");
    let driver = case.declare("share", &script("", BIND), json!({}));
    until(
        || case.get("FlexNode", "node1")["spec"].to_string(),
        |spec| spec.contains(&driver.resource),
    );
    case.run("user", NODE1, &app_and_db(&case, json!({})))
        .delete();
    assert_eq!(
        (
            registered().as_str(),
            driver.calls().len(),
            variant.0.contains("/flex.flexor.dev")
        ),
        ("projected.flexor.dev", 0, false)
    );
}

#[test]
fn a_flex_only_install_behind_a_proxy_serves_no_live_volume() {
    let case = Case::exclusive("flex-only");
    let proxy = servers::WebServer::start();
    let variant = Variant::apply("flex-only", &[], &format!("http://{}", proxy.address));
    let download = merged(
        proxy.offer("driver", script("", BIND).as_bytes()),
        json!({"url": format!("http://{}:1/driver", servers::ADDRESS)}),
    );
    let driver = case
        .declare(
            "share",
            "",
            json!({"source": {"script": null, "http": [download]}}),
        )
        .ready();
    case.run("user", NODE1, &[driver.inline("data", json!({}))])
        .delete();
    // The proxy cannot tunnel TLS, so Ready proves that the agent read the node's pods without the
    // proxy.
    becomes(
        || api::condition(&case.get("FlexNode", "node1"), "Ready")["status"].take(),
        "True",
    );
    assert_eq!(
        (
            registered().as_str(),
            variant.0.contains("/projected.flexor.dev")
        ),
        ("flex.flexor.dev mount.flexor.dev", false)
    );
}

#[test]
fn flags_move_the_agents_folders() {
    let case = Case::exclusive("flags");
    // The same flags must work on both nodes, so symlinks give both nodes the same paths.
    let _links = NODES.map(|node| {
        let link = format!(
            "mkdir /srv/node/own; cd /srv/node/own; ln -s {} root; ln -s {} plugins",
            node.kubelet_root, node.plugin_folder
        );
        Undo::after(node, &link, "rm -r /srv/node/own")
    });
    let flags = [
        "--state-dir=/srv/node/own/state/",
        "--kubelet-root=/srv/node/own/root",
        "--kubelet-plugin-dir=/srv/node/own/plugins",
        "--host-pid=1",
    ];
    let _variant = Variant::apply("flex-only", &flags, "");
    let driver = case.install("share", "", BIND);
    let found = case.get("FlexNode", "node1")["status"]["kubelet"].take();
    assert_eq!(
        [&found["rootDir"], &found["pluginDir"]],
        ["/srv/node/own/root", "/srv/node/own/plugins"]
    );
    let pod = case.run(
        "user",
        NODE1,
        &[
            driver.inline("inline", json!({})),
            driver.native("native", json!({})),
        ],
    );
    assert_eq!(
        NODE1
            .mounts(&format!("/srv/node/own/state/pods/{}", pod.uid))
            .len(),
        1
    );
    pod.delete();
    case.delete("FlexDriver", &driver.resource);
}

#[test]
fn a_flag_names_the_startup_taint() {
    let case = Case::exclusive("taint");
    let _restored = Variant(String::new());
    let patch = json!({"spec": {"template": {"spec": {"containers": [
        {"name": "controller", "args": ["controller", "--startup-taint=example.com/starting"]},
    ]}}}});
    kubectl(&format!(
        "patch -n flexor-system deployment/flexor-controller -p {patch}"
    ));
    wait_for_rollout();
    // An old controller pod may still be the leader until it has ended.
    let arguments = "get pods -n flexor-system -o jsonpath={.items[*].spec.containers[0].args}";
    until(
        || kubectl(arguments),
        |all| !all.contains(r#"["controller"]"#),
    );
    let [usual, named] = ["flexor.dev/not-ready", "example.com/starting"]
        .map(|key| json!({"key": key, "effect": "NoSchedule"}));
    case.patch("Node", "node1", json!({"spec": {"taints": [usual, named]}}));
    becomes(
        || case.get("Node", "node1")["spec"]["taints"].take(),
        json!([usual]),
    );
    case.patch("Node", "node1", json!({"spec": {"taints": []}}));
}

#[test]
fn the_example_policy_demands_pinned_sources() {
    let case = Case::exclusive("pinning");
    let policy = format!(
        "-f {}/docs/examples/pinned-sources.yaml",
        repository().display()
    );
    kubectl(&format!("apply {policy}"));
    let is_admitted = |source: &Value, as_file: bool| {
        let mut spec = json!({"driver": "example/pinned", "source": {"script": "#!/bin/sh"}});
        if as_file {
            spec["files"] = json!([{"name": "tool", "source": source}])
        } else {
            spec["source"] = source.clone()
        }
        let driver = json!({"apiVersion": "flexor.dev/v1alpha1", "kind": "FlexDriver", "metadata": {"name": case.name}, "spec": spec});
        api::send(
            http::Method::POST,
            &api::path("FlexDriver", "", "?dryRun=All"),
            &driver,
        )
        .is_ok()
    };
    let sum = servers::sha256(b"");
    for (source, is_pinned) in [
        (
            json!({"image": {"reference": "a/b:1", "path": "/c"}}),
            false,
        ),
        (
            json!({"image": {"reference": format!("a/b@sha256:{sum}"), "path": "/c"}}),
            true,
        ),
        (json!({"configMap": {"name": "a"}}), false),
        (json!({"configMap": {"name": "a", "sha256": sum}}), true),
        (json!({"preinstalled": {}}), false),
    ] {
        becomes(
            || [false, true].map(|as_file| is_admitted(&source, as_file)),
            [is_pinned; 2],
        );
    }
    kubectl(&format!("delete {policy}"));
    becomes(|| is_admitted(&json!({"preinstalled": {}}), false), true);
}

/// Runs the steps of `docs/how-to/install.md`.
#[test]
fn an_uninstall_in_the_wrong_order_is_recovered_from_and_the_right_one_leaves_nothing() {
    let case = Case::exclusive("uninstall");
    let (share, disk) = (
        case.install("share", "", BIND),
        case.install("disk", "", DISK),
    );
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    let flex = [
        share.inline("share", json!({})),
        share.native("native", json!({})),
        claimed("disk", &claim),
    ];
    let pod = case.run(
        "user",
        NODE1,
        &[&app_and_db(&case, json!({}))[..], &flex].concat(),
    );
    let delete = format!(
        "delete -k {}/manifests --ignore-not-found",
        repository().display()
    );

    // A policy that is left behind must not give new pods volumes that nothing serves.
    let policy = format!(
        "-k {}/manifests/components/live-v1beta1",
        repository().display()
    );
    kubectl(&format!("delete --ignore-not-found {policy}"));
    kubectl(&format!("apply {policy}"));
    let converts = || {
        let spec = json!({"volumes": [admission::map("a")]});
        !admission::live_volumes(&admission::admitted(
            &case.name,
            admission::live_label("true"),
            spec,
        ))
        .is_empty()
    };
    becomes(converts, true);

    kubectl(&format!("{delete} --wait=false"));
    becomes(|| api::get("Namespace", "", "flexor-system"), Value::Null);
    becomes(converts, false);
    assert_eq!(
        pod.exec("echo kept | tee /share/a /native/b >/disk/c; cat /config/color"),
        "red"
    );
    reinstall();
    becomes(converts, true);
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    pod.shows("/config/color", "green");
    pod.delete();
    crate::disks::wait_until_released(&disk, &claim);
    becomes(
        || kubectl("get crd flexdrivers.flexor.dev --ignore-not-found"),
        "",
    );
    reinstall();

    let again = case.install("again", "", BIND);
    kubectl("delete flexdrivers --all");
    kubectl(&delete);
    for node in NODES {
        assert_eq!(
            node.run(
                "cd /var/lib/flexor; find . -type f ! -path './backups/*' ! -path './leftovers/*'"
            ),
            "./kubelet.json"
        );
        assert_eq!(
            (node.mounts("flexor/pods"), node.read(&again.file_on(node))),
            (vec![], None)
        );
        assert_eq!(
            node.list(&format!("{}/plugins_registry", node.kubelet_root)),
            Vec::<String>::new()
        );
        assert!(
            !case.get("Node", node.name)["metadata"]
                .to_string()
                .contains("\"ready.flexor.dev")
        );
    }
    reinstall();
}
