//! Tests that the agent finds the kubelet's paths and uses its credentials, also when they change.

use super::*;

fn paths(node: Node) -> Value {
    api::get("FlexNode", "", node.name)["status"]["kubelet"].take()
}

/// Changes how a node's kubelet starts. Dropping this value undoes the change.
struct KubeletChange(Node, Option<Undo>);

impl KubeletChange {
    fn apply(node: Node, change: &str, undo: &str) -> Self {
        let undo = Undo::after(node, change, undo);
        lab(&["restart-kubelet", node.name]);
        Self(node, Some(undo))
    }
}

impl Drop for KubeletChange {
    fn drop(&mut self) {
        self.1.take();
        lab(&["restart-kubelet", self.0.name]);
    }
}

#[test]
fn a_kubelet_of_another_name_is_found_by_memory_or_else_by_known_paths() {
    let case = Case::exclusive("unnamed");
    let driver = case.install("share", "", BIND);
    let rename = r#"cd /usr/local/bin; mv kubelet kubelite; printf '#!/bin/sh\nexec /usr/local/bin/kubelite "$@"' >kubelet; chmod +x kubelet"#;
    // None of node2's paths is the default one, so its agent needs the saved paths.
    for (node, forget) in [(NODE1, "rm /var/lib/flexor/kubelet.json"), (NODE2, ":")] {
        let before = paths(node);
        let renamed = KubeletChange::apply(node, rename, "cd /usr/local/bin; mv kubelite kubelet");
        node.run(&format!("! pgrep -x kubelet || exit 1; {forget}"));
        node.crash_agent();
        case.run(
            node.name,
            node,
            &[
                driver.inline("inline", json!({})),
                driver.native("native", json!({})),
            ],
        )
        .delete();
        assert_eq!(paths(node), before);

        // The kubelet's environment becomes readable again, and the agent must restart to use it.
        let old_pid = node.agent_pid();
        drop(renamed);
        until(|| node.agent_pid(), |pid| *pid != old_pid);
        node.wait_for_agent();
    }
}

#[test]
fn a_plugin_folder_that_moves_is_followed_and_its_files_are_not_taken_for_flexors() {
    let case = Case::exclusive("moved");
    let [own, contested] = ["own", "contested"].map(|name| case.install(name, "", BIND));
    let moved = Node {
        plugin_folder: "/srv/node/moved",
        ..NODE1
    };
    let theirs = script("# theirs", BIND);
    std::fs::write(own.home("theirs"), &theirs).unwrap();
    let restarts = || NODE1.agent()["status"]["containerStatuses"][0]["restartCount"].take();
    let before = restarts();
    let config = "/var/lib/kubelet/config.yaml";
    let change = format!(
        "install -D {} {}; cp {config} /run/config.yaml; sed -i /^volumePluginDir/d {config}; echo 'volumePluginDir: {}' >>{config}",
        own.home("theirs").display(),
        contested.file_on(moved),
        moved.plugin_folder
    );
    let reconfigured =
        KubeletChange::apply(NODE1, &change, &format!("mv /run/config.yaml {config}"));
    becomes(|| paths(NODE1)["pluginDir"].take(), moved.plugin_folder);
    contested.reports("FileConflict");
    case.run("user", NODE1, &[own.native("data", json!({}))])
        .delete();
    assert_eq!(NODE1.read(&contested.file_on(moved)), Some(theirs));

    drop(reconfigured);
    becomes(|| paths(NODE1)["pluginDir"].take(), NODE1.plugin_folder);
    contested.reports("Probed");
    assert_eq!(restarts(), before);
    NODE1.run(&format!(
        "rm -r {}; rm /var/lib/flexor/installed/$(printf {0} | sha256sum | cut -c-32)/*",
        moved.plugin_folder
    ));
}

#[test]
fn a_root_that_moves_is_followed() {
    let case = Case::exclusive("rerooted");
    let driver = case.install("share", "", BIND);
    let root = "/srv/node/new-root";
    let wrap = format!(
        r#"cd /usr/local/bin; mkdir real; mv kubelet real; printf '#!/bin/sh\nexec /usr/local/bin/real/kubelet "$@" --root-dir={root}' >kubelet; chmod +x kubelet"#
    );
    let reconfigured = KubeletChange::apply(
        NODE1,
        &wrap,
        "cd /usr/local/bin; mv real/kubelet .; rmdir real",
    );
    becomes(|| paths(NODE1)["rootDir"].take(), root);
    let pod = case.run("user", NODE1, &[driver.inline("data", json!({}))]);
    assert_eq!(
        NODE1
            .mounts(&format!(
                "{root}/pods/{}/volumes/kubernetes.io~csi",
                pod.uid
            ))
            .len(),
        1
    );
    pod.delete();

    drop(reconfigured);
    becomes(|| paths(NODE1)["rootDir"].take(), NODE1.kubelet_root);
    case.run("back", NODE1, &[driver.inline("data", json!({}))])
        .delete();
    NODE1.run(&format!(
        "findmnt -rno TARGET | grep ^{root} | sort -r | xargs -r umount"
    ));
}

#[test]
fn the_agent_follows_certificate_rotation_and_an_exec_plugin() {
    let case = Case::exclusive("rotation");
    let serves = |name: &str| {
        case.secret(name, json!({"key": name}));
        case.run(
            name,
            NODE1,
            &live("db", "secret", json!({"secretName": name}), json!({})),
        )
        .shows("/db/key", name);
    };
    lab(&["credential", "node1", "certificate", "4"]);
    NODE1.run("cp /var/lib/kubelet/pki/kubelet-client-current.pem /run/short.pem");
    NODE1.crash_agent();
    lab(&["credential", "node1", "certificate"]);
    becomes(
        || {
            NODE1
                .try_run("openssl x509 -checkend 0 -in /run/short.pem")
                .is_err()
        },
        true,
    );
    serves("rotated");

    lab(&["credential", "node1", "exec", "1"]);
    let runs = || {
        NODE1
            .read("/run/exec-plugin.calls")
            .unwrap_or_default()
            .lines()
            .count()
    };
    serves("plugin");
    let first = until(runs, |runs| *runs > 0);
    let plugin_runs_after_mount = || {
        let name = format!("s{}", fastrand::u32(..));
        serves(&name);
        runs()
    };
    until(plugin_runs_after_mount, |runs| *runs > first);
    lab(&["credential", "node1", "certificate"]);
}

#[test]
fn an_exec_plugin_that_fails_or_hangs_is_reported_and_never_quoted() {
    let case = Case::exclusive("plugin");
    let plugin = "/etc/kubernetes/exec-plugin";
    lab(&["credential", "node1", "exec"]);
    let token = NODE1.run(&format!("{plugin} | jq -r .status.token"));
    for (fault, report) in [
        ("exit 3", "exit code 3"),
        ("echo '} noise'", "no ExecCredential"),
        ("sleep 987654", "was killed"),
    ] {
        let _broken = Undo::after(
            NODE1,
            &format!("cp {plugin} /run; echo \"{fault}\" >>{plugin}"),
            &format!("mv /run/exec-plugin {plugin}"),
        );
        NODE1.crash_agent();
        let ready = until(
            || api::condition(&case.get("FlexNode", "node1"), "Ready").to_string(),
            |ready| ready.contains(report),
        );
        assert!(!(ready + &NODE1.agent_logs()).contains(&token));
    }
    lab(&["credential", "node1", "certificate"]);
    becomes(
        || api::condition(&case.get("FlexNode", "node1"), "Ready")["status"].take(),
        "True",
    );
    becomes(|| NODE1.try_run("pgrep -f '^sleep 987654'").is_ok(), false);
}
