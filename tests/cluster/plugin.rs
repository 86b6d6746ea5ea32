//! Tests `kubectl flexor`, with only the rights that it is documented to need.

use crate::harness::{drivers::claimed, plugin::with_plugin, *};

#[test]
fn a_viewer_finds_a_failed_volume_and_reads_a_daemons_redacted_output() {
    let case = Case::new("viewer");
    let flexor = case.viewer();
    let mount = r#"[ -z "${OPT_fail-}" ] || { printf 'no \033[2Jshare\n'; exit 1; }
        echo "login $(cat "$FLEXOR_SECRETS/password")"; exec bindfs -f "$FLEXOR_STATE" "$FLEXOR_DIR""#;
    let driver = case
        .declare_commands("share", json!({"mount": mount}), json!({}))
        .ready();
    case.secret("login", json!({"password": "hunter2-hunter2"}));
    let login = json!({"csi": {"nodePublishSecretRef": {"name": "login", "namespace": case.name}}});
    let claim = case.claim("pv", &driver, "1Mi", login);
    let good = case.run("good", NODE1, &[claimed("data", &claim)]);
    let bad = case.launch(
        "bad",
        NODE2,
        &[driver.inline("data", json!({"fail": "yes"}))],
        json!({}),
    );
    bad.event("FailedMount");

    let name = &driver.name;
    let failed = until(
        || flexor("volumes").expect(0),
        |table| table.contains("Failed"),
    );
    assert_has(
        &failed,
        &format!("POD VOLUME TYPE DRIVER NODE STATE LAST ERROR\nbad data Flex {name} node2 Failed"),
    );
    assert_has(
        &failed,
        &format!(
            "mount failed: no [2Jshare (exit code 1)\ngood {claim} Flex {name} node1 Ready <none>"
        ),
    );
    for (filter, pod) in [
        ("--state unhealthy", "bad"),
        ("--state=READY,stale", "good"),
        ("--node node1", "good"),
    ] {
        let text = flexor(&format!(
            "volumes -A --driver {} {filter} -o json",
            driver.resource
        ))
        .expect(0);
        let found = items(&serde_json::from_str::<Value>(&text).unwrap()["items"]);
        assert_eq!(
            Vec::from_iter(found.iter().map(|own| &own["pod"])),
            [pod],
            "{filter}"
        );
    }
    assert_has(&flexor("volumes -o yaml").expect(0), "node: node1");
    assert_has(
        &flexor("volumes --node absent").stderr,
        "\"absent\" was not found",
    );

    let logs = until(
        || flexor("logs pod/good data").expect(0),
        |logs| logs.contains("output:\nlogin"),
    );
    assert!(
        logs.contains("mount: exit code 0")
            && logs.contains("login [redacted]")
            && !logs.contains("hunter2"),
        "{logs}"
    );
    assert_has(&flexor("logs bad").expect(0), "mount: exit code 1");
    assert_has(
        &flexor("logs good other").stderr,
        &format!("name one of {claim}"),
    );

    until(
        || kubectl("get flexnode node2"),
        |table| table.contains("VOLUMESHEALTHY") && table.contains(" False "),
    );
    becomes(
        || ["volumes", "unhealthyVolumes"].map(|field| driver.get()["status"][field].take()),
        [2, 1],
    );
    let in_use = flexor("doctor --uninstall -o wide").expect(1);
    for object in [
        format!("pod/{}/good", case.name),
        format!("persistentvolume/{claim}"),
        format!("flexdriver/{}", driver.resource),
    ] {
        assert_has(&in_use, &object);
    }
    for right in [
        "get secrets",
        "get configmaps",
        "create pods --subresource exec",
        "get pods --subresource proxy",
        "patch flexdrivers",
    ] {
        assert_eq!(
            with_plugin(&format!("auth can-i {right} -A --as {}", case.name)).code,
            1,
            "{right}"
        );
    }
    [good, bad].into_iter().for_each(Pod::delete);
}

#[test]
fn wait_returns_when_each_live_volume_has_the_edit_and_names_the_rest() {
    let case = Case::new("waiter");
    let flexor = case.viewer();
    case.secret("db", json!({"password": "first"}));
    let source = json!({"secretName": "db", "items": [{"key": "password", "path": "password"}]});
    let volumes = live("config", "secret", source, json!({}));
    let pods = NODES.map(|node| case.run(node.name, node, &volumes));
    let plain = case.run(
        "plain",
        NODE1,
        &[volume("config", "secret", json!({"secretName": "db"}))],
    );
    assert_has(
        &flexor("wait secret/db").stderr,
        "you need the right to get it",
    );
    case.create("Role", "db", json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["db"], "verbs": ["get"]}]}));
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "db"});
    case.create(
        "RoleBinding",
        "db",
        json!({"roleRef": role, "subjects": [{"kind": "User", "name": case.name}]}),
    );
    becomes(|| flexor("wait secret db").code, 0);

    case.edit("Secret", "db", json!({"password": "second"}));
    let done = flexor("wait secret/db --timeout 2m");
    assert_eq!(done.expect(0), "secret/db is current in all 2 live volumes");
    assert_has(
        &done.stderr,
        "the pod plain uses secret/db in the volume \"config\", which the kubelet updates",
    );
    pods.iter()
        .for_each(|pod| assert_eq!(pod.exec("cat /config/password"), "second"));

    case.patch("Secret", "db", json!({"data": {"password": null}}));
    pods.iter()
        .for_each(|pod| drop(pod.event("keeps its last good files")));
    let late = flexor("wait secret/db --timeout 0");
    assert_has(
        &late.expect(1),
        "POD VOLUME NODE CAUSE\nnode1 config node1 The volume \"config\" keeps its last good files",
    );
    assert_has(
        &late.stderr,
        "timed out waiting for secret/db in 2 of 2 live volumes",
    );
    pods.into_iter().chain([plain]).for_each(Pod::delete);
}

#[test]
fn wait_ends_only_when_the_driver_of_a_claim_in_another_namespace_has_the_secret() {
    let (case, owner) = (Case::new("login"), Case::additional("login-owner"));
    let commands = json!({
        "mount": r#"mount -t tmpfs tmpfs "$FLEXOR_DIR"; echo $FLEXOR_SECRET_NAMESPACE >"$FLEXOR_DIR/owner""#,
        "refresh": r#"[ -e @HOME@/open ] || { echo not yet; exit 1; }; cp "$FLEXOR_SECRETS/token" "$FLEXOR_DIR""#,
    });
    let driver = case.declare_commands("login", commands, json!({})).ready();
    owner.secret("api", json!({"token": "first"}));
    let reference =
        json!({"csi": {"nodePublishSecretRef": {"name": "api", "namespace": owner.name}}});
    let claim = case.claim("pv", &driver, "1Mi", reference);
    let pod = case.run("user", NODE2, &[drivers::claimed("data", &claim)]);
    assert_eq!(pod.exec("cat /data/owner"), owner.name);
    let wait = |timeout| {
        with_plugin(&format!(
            "flexor wait secret/api -n {} --timeout {timeout} --answer-timeout 2m",
            owner.name
        ))
    };
    assert_eq!(
        wait("2m").expect(0),
        "secret/api is current in its 1 volume"
    );

    owner.edit("Secret", "api", json!({"token": "second"}));
    pod.event("RefreshFailed");
    let late = wait("0").expect(1);
    assert!(
        late.contains(&format!("{}/user {claim} node2", case.name)) && late.contains("not yet"),
        "{late}"
    );
    std::fs::write(driver.home("open"), "").unwrap();
    wait("3m").expect(0);
    assert_eq!(pod.exec("cat /data/token"), "second");
    pod.delete();
}

#[test]
fn a_missing_kubeconfig_in_a_list_is_skipped_and_a_bad_one_never_means_the_pods_cluster() {
    let case = Case::new("kubeconfig");
    let folder = tempfile::tempdir().unwrap();
    let shell = case.shell().in_folder(folder.path());
    shell
        .run("KUBECONFIG=absent::$KUBECONFIG kubectl-flexor volumes")
        .unwrap();
    let in_pod = "mkdir .kube; echo 'clusters: [' >.kube/config; export HOME=$PWD KUBERNETES_SERVICE_HOST=10.96.0.1 KUBERNETES_SERVICE_PORT=443";
    let errors = shell
        .run(&format!(
            "{in_pod}; for KUBECONFIG in '' .kube/config absent; do ! kubectl-flexor volumes; done"
        ))
        .unwrap();
    assert_eq!(errors.matches(".kube/config: ").count(), 2, "{errors}");
    assert_has(&errors, r#"no file of ["absent"] exists"#);
}

#[test]
fn a_failed_rollout_is_reported_and_undone_even_after_an_edit_to_its_config_map() {
    let case = Case::new("undo");
    let flexor = case.viewer();
    let script = |text: &str| json!({"data": {"mount": format!("#!/bin/sh\n{text}\n")}});
    let good = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#;
    api::create(
        "flexor-system",
        merged(
            json!({"kind": "ConfigMap", "metadata": {"name": case.name}}),
            script(good),
        ),
    )
    .unwrap();
    let files = json!([{"name": "do-mount", "source": {"configMap": {"name": case.name}}}]);
    let driver = case.declare_commands(
        "share",
        json!({"mount": "do-mount"}),
        json!({"files": files, "rollout": {"testVolume": {}}}),
    );
    let name = &driver.resource;
    let rolled_out = || {
        assert_has(
            &flexor(&format!("rollout status flexdriver/{name} --timeout 2m")).expect(0),
            "is ready on 2/2 nodes",
        );
        text(&driver.get()["status"]["stableRevision"])
    };
    let undo = |flags: &str| with_plugin(format!("flexor rollout undo {name} {flags}").trim());
    let first = rolled_out();
    assert_has(&undo("").stderr, "no earlier revision");
    driver.edit(json!({"commands": {"unmount": "true"}}));
    let second = rolled_out();

    api::patch(
        "ConfigMap",
        "flexor-system",
        &case.name,
        script("echo broken; exit 1"),
    )
    .unwrap();
    let bad = text(&driver.reports("TestVolumeFailed")["revision"]);
    let failed = flexor(&format!("rollout status {}", driver.name));
    failed.expect(1);
    assert_has(
        &failed.stderr,
        &format!("broken (exit code 1). To go back, run kubectl flexor rollout undo {name}"),
    );
    let history = flexor(&format!("rollout history {name} --no-headers")).expect(0);
    let rows = Vec::from_iter(history.lines().map(|line| line.rsplit_once(' ').unwrap().0));
    assert_eq!(
        rows,
        [
            format!("{bad} Failed"),
            format!("{second} Stable"),
            format!("{first} Earlier")
        ]
    );
    assert_has(
        &flexor(&format!("rollout undo {name}")).stderr,
        "more rights than flexor-view",
    );

    let generation = driver.get()["metadata"]["generation"].take();
    assert_has(&undo("--dry-run").expect(0), "(dry run)");
    assert_eq!(driver.get()["metadata"]["generation"], generation);
    assert_has(&undo("").stderr, "now holds it as a script");
    assert_eq!(rolled_out(), second);
    undo(&format!("--to-revision {}", &first[..6])).expect(0);
    assert_eq!(rolled_out(), first);
    api::delete("ConfigMap", "flexor-system", &case.name);
}

#[test]
fn flags_exit_codes_and_completion_are_as_in_kubectl() {
    let case = Case::new("habits");
    let driver = case.declare_commands("share", json!({"mount": "true"}), json!({}));
    let complete = |words: &str| with_plugin(&format!("__complete flexor {words}")).expect(0);
    assert_eq!(complete("rollout h"), "history\n:4");
    assert_eq!(complete("volumes --state b"), "Broken\n:4");
    assert_eq!(complete("volumes --node "), "node1\nnode2\n:4");
    assert_has(
        &complete(&format!("rollout undo {}", case.name)),
        &driver.resource,
    );
    for (arguments, cause) in [
        ("volumes --bogus", "--bogus"),
        ("volumes --context absent", "absent"),
        ("volumes --kubeconfig /absent", "/absent"),
        ("volumes --as nobody", "ClusterRole flexor-view"),
        ("wait pod/a", "secret/NAME"),
        ("wait secret/absent", "was not found"),
        ("rollout status absent", "was not found"),
    ] {
        let outcome = with_plugin(&format!("flexor {arguments}"));
        assert_eq!(outcome.expect(1), "");
        assert_has(&outcome.stderr, cause);
    }
}

#[test]
fn an_agent_answers_only_for_its_own_node_and_reads_no_answer() {
    let _case = Case::new("answers");
    let agent = text(&NODE1.agent()["metadata"]["name"]);
    let token = kubectl(&format!(
        "create token flexor-agent -n flexor-system --bound-object-kind Pod --bound-object-name {agent}"
    ));
    let file = tempfile::NamedTempFile::new().unwrap();
    let server = kubectl("config view -o jsonpath={.clusters[0].cluster.server}");
    let as_agent = format!(
        "--kubeconfig /dev/null --server {server} --insecure-skip-tls-verify --token {token}"
    );
    let owner = json!([{"apiVersion": "flexor.dev/v1alpha1", "kind": "FlexQuery", "name": "a", "uid": "a"}]);
    for (name, node, owners, refusal) in [
        ("a.node1", "node1", &owner, ""),
        ("a.node2", "node2", &owner, "only for that node"),
        ("a.node2", "node1", &owner, "named after"),
        ("a.node1", "node1", &Value::Null, "belong to one FlexQuery"),
    ] {
        let answer = json!({"apiVersion": "flexor.dev/v1alpha1", "kind": "FlexAnswer", "metadata": {"name": name, "ownerReferences": owners}, "spec": {"node": node}});
        std::fs::write(&file, answer.to_string()).unwrap();
        let outcome = with_plugin(&format!(
            "create --dry-run=server -f {} {as_agent}",
            file.path().display()
        ));
        outcome.expect((!refusal.is_empty()).into());
        assert_has(&outcome.stderr, refusal);
    }
    assert_has(
        &with_plugin(&format!("get flexanswers {as_agent}")).stderr,
        "forbidden",
    );
}
