//! Tests which FlexDrivers the API server refuses, what the nodes install, and what the status
//! reports.

use crate::harness::{drivers::*, *};

#[test]
fn a_driver_is_probed_published_and_shown() {
    let case = Case::new("shown");
    let driver = case.declare("share", &script("", BIND), json!({}));
    kubectl(&format!(
        "wait --for=condition=Ready --timeout=2m flexdriver/{}",
        driver.resource
    ));
    let status = driver.reports("Probed");
    let row = kubectl(&format!("get flexdrivers {}", driver.resource))
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let expected = format!(
        "NAME DRIVER NODES REVISION READY REASON VOLUMES UNHEALTHY AGE {} {} 2/2 {} True",
        driver.resource,
        driver.name,
        text(&status["revision"])
    );
    assert_has(&row, &expected);
    assert_eq!(
        (&status["stableRevision"], &status["updatedNodes"]),
        (&status["revision"], &json!(2))
    );
    let capabilities = json!({"attach": false, "selinuxRelabel": true, "fsGroup": true, "requiresFSResize": true, "supportsMetrics": true});
    assert_eq!(status["capabilities"], capabilities);
    for node in NODES {
        assert_eq!(node.read(&driver.file_on(node)).unwrap(), script("", BIND));
        assert_eq!(
            case.get("Node", node.name)["metadata"]["labels"]
                [format!("ready.flexor.dev/{}", driver.resource)],
            "true"
        );
    }
    assert_has(
        &kubectl("explain flexdriver.spec.source.configMap.sha256"),
        "Other content is refused",
    );
}

#[test]
fn each_node_reports_the_kubelet_that_it_found() {
    let case = Case::new("found");
    for (node, kubeconfig, isolation) in [
        (NODE1, "/etc/kubernetes/kubelet.conf", "Cgroup"),
        (NODE2, "/var/lib/k8s/node.conf", "SystemdScope"),
    ] {
        let found = until(
            || case.get("FlexNode", node.name),
            |found| api::condition(found, "Ready")["status"] == "True",
        );
        assert_eq!(
            found["status"]["kubelet"],
            json!({"rootDir": node.kubelet_root, "pluginDir": node.plugin_folder, "kubeconfig": kubeconfig})
        );
        assert_has(&text(&found["status"]["driverIsolation"]), isolation);
        assert_eq!(
            found["metadata"]["ownerReferences"][0]["uid"],
            case.get("Node", node.name)["metadata"]["uid"]
        );
        assert_has(&kubectl("get flexnodes"), node.name);
    }
}

#[test]
fn the_api_server_refuses_a_bad_spec_and_says_what_to_write() {
    let case = Case::new("refused");
    let refusal = |name: &str, spec| {
        let spec = merged(
            json!({"driver": "example/refused", "source": {"script": "#!/bin/sh"}}),
            spec,
        );
        case.try_create("FlexDriver", name, json!({"spec": spec}))
            .unwrap_err()
    };
    for (spec, remedy) in [
        (json!({"source": null}), "set exactly one of"),
        (json!({"source": {"script": null}}), "set exactly one of"),
        (
            json!({"source": {"configMap": {"name": "a"}}}),
            "set exactly one of",
        ),
        (json!({"source": {"script": ""}}), "#!/bin/sh"),
        (
            json!({"source": {"script": null, "configMap": {"name": "a", "sha256": "sha256:00"}}}),
            "64 hex digits",
        ),
        (
            json!({"requires": ["jq, curl"]}),
            "one command in each entry",
        ),
        (
            json!({"inlineVolumes": {"allowedOptions": ["a"]}}),
            "{} selects every namespace",
        ),
        (json!({"rollout": {"maxUnavailable": "0%"}}), "paused: true"),
        (
            json!({"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}),
            "list values",
        ),
    ] {
        assert_has(&refusal(&case.name, spec), remedy);
    }
    for name in [
        "",
        "Example/a",
        "a/b/c",
        "../a",
        "a/..",
        "a~b",
        "a/.b",
        "a/b ",
        "a/b\n",
    ] {
        assert_has(
            &refusal(&case.name, json!({"driver": name})),
            "write vendor/name",
        );
    }
    for name in ["kubernetes.io/projected", "k8s.io/a", "x.k8s.io/a"] {
        assert_has(
            &refusal(&case.name, json!({"driver": name})),
            "are reserved",
        );
    }
    assert_has(
        &refusal(&"x".repeat(64), json!({})),
        "at most 63 characters",
    );
    let driver = case.install("fixed", "", BIND);
    assert_has(
        &api::patch(
            "FlexDriver",
            "",
            &driver.resource,
            json!({"spec": {"driver": "a/b"}}),
        )
        .unwrap_err(),
        "cannot be changed",
    );
}

#[test]
fn the_older_claimant_keeps_a_name_until_it_is_deleted() {
    let case = Case::new("claim");
    let older = case.install("z", "", BIND);
    let younger = case.declare(
        "a",
        &script("# younger", BIND),
        json!({"driver": older.name}),
    );
    assert_has(&younger.message("DriverNameTaken"), &older.resource);
    assert_eq!(NODE1.read(&older.file_on(NODE1)).unwrap(), script("", BIND));
    let pod = case.run("user", NODE1, &[older.native("data", json!({}))]);
    case.delete("FlexDriver", &older.resource);
    younger.reports("Probed");
    assert_eq!(
        NODE1.read(&older.file_on(NODE1)).unwrap(),
        script("# younger", BIND)
    );
    pod.delete();
}

#[test]
fn an_agent_may_read_no_tenants_data_and_write_only_its_own_nodes_objects() {
    let case = Case::new("rights");
    for account in ["flexor-agent", "flexor-controller"] {
        let rules = kubectl(&format!(
            "auth can-i --list -n {} --as system:serviceaccount:flexor-system:{account}",
            case.name
        ));
        for resource in ["pods", "secrets", "configmaps", "serviceaccounts", "*"] {
            assert!(
                !rules.lines().any(|rule| rule.starts_with(resource)),
                "{account} may use {resource}: {rules}"
            );
        }
    }
    let as_agent = agent_of_node1();
    let report = |node| {
        as_agent(
            "PATCH",
            &api::path("FlexNode", "", &format!("{node}/status")),
            json!({"status": {"agentVersion": "x"}}),
        )
    };
    let event = |node| {
        as_agent(
            "POST",
            &api::path("Event", "default", ""),
            json!({"metadata": {"name": "x"}, "source": {"host": node}}),
        )
    };
    let rewrite = |node: &str| {
        let name = format!("of-{node}");
        case.create(
            "Event",
            &name,
            json!({"involvedObject": {"namespace": case.name}, "source": {"host": node}}),
        );
        as_agent(
            "PATCH",
            &api::path("Event", &case.name, &name),
            json!({"source": {"host": "node1"}, "count": 2}),
        )
    };
    // No agent runs a task that the controller has not issued.
    let answer = |node: &str| {
        let name = format!("{}-{node}", case.name);
        let spec =
            flexor_api::FlexTaskSpec::new(node, flexor_api::Action::Attach, Default::default());
        api::create("", json!(flexor_api::FlexTask::new(&name, spec))).unwrap();
        let moved = api::patch("FlexTask", "", &name, json!({"spec": {"node": "other"}}));
        assert_has(&moved.unwrap_err(), "cannot change");
        let patch = json!({"spec": {"node": "node1"}, "status": {"phase": "Succeeded"}});
        let outcome = as_agent(
            "PATCH",
            &api::path("FlexTask", "", &format!("{name}/status")),
            patch,
        );
        api::delete("FlexTask", "", &name);
        outcome
    };
    let path = api::path("FlexUse", "", "");
    let record = |node: &str| {
        let [node, volume, handle] = [node, &case.name, &case.name].map(str::to_owned);
        json!(flexor_api::FlexUse::from(flexor_api::FlexUseSpec {
            node,
            volume,
            handle
        }))
    };
    let announce = |node| as_agent("POST", &path, record(node));
    let squatting = merged(record("node2"), json!({"spec": {"node": "node1"}}));
    assert_has(
        &as_agent("POST", &path, squatting).unwrap_err(),
        "named after its node",
    );
    [
        announce("node1"),
        report("node1"),
        event("node1"),
        rewrite("node1"),
        answer("node1"),
    ]
    .into_iter()
    .for_each(|own| drop(own.unwrap()));
    [
        announce("node2"),
        report("node2"),
        event("node2"),
        rewrite("node2"),
        answer("node2"),
    ]
    .into_iter()
    .for_each(|other| assert_has(&other.unwrap_err(), "only its own node's"));
    assert_has(
        &as_agent(
            "PATCH",
            &api::path("FlexNode", "", "node1"),
            json!({"spec": {}}),
        )
        .unwrap_err(),
        "cannot patch",
    );
}

/// Returns a function that makes a dry run of a request, with the token of that agent.
pub fn agent_of_node1() -> impl Fn(&str, &str, Value) -> Result<String, String> {
    let pod = text(&NODE1.agent()["metadata"]["name"]);
    let token = kubectl(&format!(
        "create token flexor-agent -n flexor-system --bound-object-kind Pod --bound-object-name {pod}"
    ));
    move |method: &str, path: &str, body: Value| {
        let kind = if method == "PATCH" {
            "merge-patch+json"
        } else {
            "json"
        };
        let (headers, authority) = (
            [
                format!("Authorization: Bearer {token}"),
                format!("Content-Type: application/{kind}"),
            ],
            lab_folder().join("pki/ca.crt"),
        );
        let url = format!("https://10.96.0.1{path}?dryRun=All");
        try_lab(&[
            "run",
            "curl",
            "--fail-with-body",
            "-sX",
            method,
            "-H",
            &headers[0],
            "-H",
            &headers[1],
            "--cacert",
            authority.to_str().unwrap(),
            "-d",
            &body.to_string(),
            &url,
        ])
    }
}
