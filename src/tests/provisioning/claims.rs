//! What a claim and its class can ask for, and what is refused.

use super::*;
use crate::tests::cluster::BIND;

#[test]
fn the_volume_has_all_that_delete_needs_and_no_secret() {
    let cluster = Cluster::start();
    let provision = r#"env >@HOME@/made; cp "$FLEXOR_SECRETS/token" @HOME@; printf 'id=7\npath=/other\n' >"$FLEXOR_OUTPUT""#;
    let delete = r#"env >@HOME@/deleted; [ -e @HOME@/may-delete ] || { cat "$FLEXOR_SECRETS/token"; exit 1; }"#;
    let path = "/a b/$(touch x)";
    let class = json!({
        "mountOptions": ["noatime", "nosuid"],
        "parameters": {
            "path": path,
            "csi.storage.k8s.io/fstype": "xfs",
            "csi.storage.k8s.io/provisioner-secret-namespace": "storage",
            "csi.storage.k8s.io/provisioner-secret-name": "login",
            "csi.storage.k8s.io/node-publish-secret-namespace": "${pvc.namespace}",
            "csi.storage.k8s.io/node-publish-secret-name": "${pvc.name}-key",
        },
    });
    let storage = Storage::with(
        &cluster,
        "store",
        json!({"provision": provision, "delete": delete}),
        json!({}),
        class,
    );
    let claim = storage.claim(
        "data",
        "node2",
        json!({"metadata": {"annotations": {"path": "/etc"}, "labels": {"path": "/etc"}}}),
    );
    // With no Secret nothing is attempted, so nothing has to be cleaned up.
    claim.event("storage/login cannot be used: it was not found");
    assert_eq!(
        (claim.attempt(), claim.selected_node()),
        (Value::Null, json!("node2"))
    );
    cluster.api.apply(
        "secrets/storage/login",
        json!({"data": {"token": "aHVudGVyMg=="}}),
    );

    let volume = claim.bind();
    let read = |file| fs::read_to_string(storage.driver.home(file)).unwrap();
    assert_eq!(read("token"), "hunter2");
    let attributes = json!({"flexor.dev/driver": "example/store", "path": path, "id": "7"});
    let secret = json!({"namespace": "shop", "name": "data-key"});
    let csi = json!({"driver": "mount.flexor.dev", "volumeHandle": claim.volume, "fsType": "xfs", "volumeAttributes": attributes, "nodePublishSecretRef": secret});
    assert_eq!(volume["spec"]["csi"], csi);
    assert_eq!(
        volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"],
        json!([{"key": HOSTNAME, "operator": "In", "values": ["node2"]}])
    );
    assert_has(
        &claim.event("ProvisioningSucceeded"),
        r#"left out: ["path"]"#,
    );

    cluster.delete("storageclasses/store");
    claim.release();
    claim.event("VolumeFailedDelete: On node2, example/store delete failed: [redacted]");
    let stored = [
        "events",
        "flexnodes",
        "flextasks",
        "persistentvolumes",
        "configmaps",
    ]
    .map(|kind| cluster.api.list(kind));
    assert!(
        !["hunter2", "aHVudGVyMg"]
            .iter()
            .any(|form| json!(stored).to_string().contains(form))
    );
    storage.set("may-delete", true);
    claim.wait_until_volume_is_gone();
    let (made, deleted) = (read("made"), read("deleted"));
    for line in [
        &format!("FLEXOR_VOLUME={}", claim.volume),
        &format!("OPT_path={path}"),
        "FLEXOR_SIZE=1048576",
        "FLEXOR_NAMESPACE=shop",
        "FLEXOR_CLAIM=data",
        "FLEXOR_NODE=node2",
        "FLEXOR_FS_TYPE=xfs",
        "FLEXOR_MOUNT_OPTIONS=noatime,nosuid",
    ] {
        assert!(
            [&made, &deleted]
                .iter()
                .all(|all| all.lines().any(|own| own == line)),
            "{line} in {made}{deleted}"
        );
    }
    assert!(deleted.contains("OPT_id=7") && !made.contains("hunter2"));
    assert_eq!(cluster.nodes[1].run("ls run/calls"), "");
}

#[test]
fn each_refusal_names_its_cause_and_runs_no_command() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let _disks = Storage::with(
        &cluster,
        "disk",
        json!({"attach": "false", "clone": null}),
        json!({"topologyKey": ""}),
        json!({}),
    );
    cluster
        .declare_commands("plain", json!({"mount": "false"}), json!({}))
        .ready();
    let driver = |name: Value| json!({"parameters": {"flexor.dev/driver": name}});
    let able = "a driver that can provision. Those are: example/disk, example/store";
    let modes = |mode| json!({"accessModes": ["ReadWriteOnce", mode]});
    let source =
        |group, kind| json!({"dataSourceRef": {"apiGroup": group, "kind": kind, "name": "a"}});
    let clone = source("", "PersistentVolumeClaim");
    let cases = [
        (driver(json!("example/typo")), json!({}), able),
        (driver(Value::Null), json!({}), able),
        (driver(json!("store")), json!({}), "not its spec.driver"),
        (
            driver(json!("example/plain")),
            json!({}),
            "has no provision command",
        ),
        (
            json!({"parameters": {"csi.storage.k8s.io/node-expand-secret-name": "a"}}),
            json!({}),
            "is reserved and unknown",
        ),
        (
            json!({}),
            json!({"storageClassName": "absent"}),
            r#""absent" was not found"#,
        ),
        (
            json!({}),
            json!({"selector": {"matchLabels": {"a": "b"}}}),
            "has a selector",
        ),
        (
            json!({}),
            json!({"volumeAttributesClassName": "fast"}),
            "has a volumeAttributesClassName",
        ),
        (json!({}), modes("ReadWriteMany"), "one node's own disk"),
        (
            driver(json!("example/disk")),
            modes("ReadWriteMany"),
            "the driver attaches a disk",
        ),
        (
            json!({}),
            json!({"volumeMode": "Block"}),
            "needs a driver that attaches",
        ),
        (
            json!({}),
            source("snapshot.storage.k8s.io", "VolumeSnapshot"),
            "cannot be restored, since it was not found",
        ),
        (
            json!({}),
            merged(
                clone.clone(),
                json!({"dataSourceRef": {"namespace": "other"}}),
            ),
            "in another namespace",
        ),
        (json!({}), clone.clone(), "not found in this namespace"),
        (
            driver(json!("example/disk")),
            clone,
            "cannot be cloned, since it was not found",
        ),
    ];
    let mut cases = cases.into_iter().enumerate();
    let refuse = |(index, (class, spec, expected)): (usize, (Value, Value, &str))| {
        let name = format!("case{index}");
        storage.class(&name, class);
        let claim = storage.claim(
            &name,
            "node1",
            json!({"spec": merged(json!({"storageClassName": name}), spec)}),
        );
        assert_has(&claim.event(expected), "ProvisioningFailed");
        assert_eq!(claim.selected_node(), "node1");
    };
    storage.class("foreign", json!({"provisioner": "other.example"}));
    // A refusal of a later class shows that the controller has seen that one.
    cases.next().map(refuse).unwrap();
    // These three are not for Flexor to make, or not yet.
    let ignored = [
        storage.claim(
            "populated",
            "node1",
            json!({"spec": source("example.com", "Backup")}),
        ),
        storage.claim(
            "foreign",
            "node1",
            json!({"spec": {"storageClassName": "foreign"}}),
        ),
        storage.claim("unscheduled", "", json!({})),
    ];
    cases.for_each(refuse);
    assert_eq!(ignored.map(|claim| claim.events().len()), [0; 3]);
    assert_eq!(
        (storage.driver.calls(), cluster.api.list("configmaps")),
        (String::new(), vec![])
    );
}

#[test]
fn the_class_and_the_driver_decide_the_topology() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    cluster.api.apply(
        "nodes/node2",
        json!({"metadata": {"labels": {"zone": "b"}}}),
    );
    let made = |name: &str, class: Value, spec: Value| {
        storage.class(
            name,
            merged(json!({"volumeBindingMode": "Immediate"}), class),
        );
        // Under Immediate, the annotation is only the word of the claim's author.
        let claim = storage.claim(
            name,
            "node1",
            json!({"spec": merged(json!({"storageClassName": name}), spec)}),
        );
        claim.bind()["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"]
            [0]
        .clone()
    };
    let key = |key| json!({"parameters": {"flexor.dev/topology-key": key}});
    let in_zone = json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["a", "b"]}]}]});
    let many = json!({"accessModes": ["ReadWriteMany"]});
    assert_eq!(
        made("allowed", in_zone.clone(), json!({}))["values"],
        json!(["node2"])
    );
    assert_eq!(
        made("zonal", key("zone"), many.clone()),
        json!({"key": "zone", "operator": "In", "values": ["b"]})
    );
    assert_eq!(made("shared", key(""), many), Value::Null);
    cluster.api.apply(
        "nodes/node2",
        json!({"spec": {"taints": [{"key": "cordoned", "effect": "NoSchedule"}]}}),
    );
    storage.settle();
    for number in 0..4 {
        assert_eq!(
            made(&format!("any{number}"), json!({}), json!({}))["values"],
            json!(["node1"])
        );
    }

    storage
        .driver
        .edit(json!({"nodeSelector": {"matchLabels": {"zone": "b"}}}));
    storage.driver.reports("Probed");
    for (name, class, cause) in [
        ("outside", in_zone, "allowedTopologies leave it out"),
        ("unlabelled", key("zone"), "does not have the label zone"),
        (
            "unselected",
            json!({}),
            "provision command is not ready there",
        ),
    ] {
        storage.class(name, class);
        let claim = storage.claim(name, "node1", json!({"spec": {"storageClassName": name}}));
        claim.event(cause);
        becomes(|| claim.selected_node(), Value::Null);
        claim.select("node2");
        claim.bind();
    }
}

#[test]
fn a_flexvolume_driver_gains_provisioning_from_commands() {
    let cluster = Cluster::start();
    let script = cluster.script("", BIND);
    let driver = cluster.declare(
        "store",
        &script,
        json!({"commands": {"provision": "if", "delete": ":"}}),
    );
    assert_has(&driver.message("SyntaxError"), "provision");
    let commands = merged(commands(), json!({"mount": null})).to_string();
    fs::create_dir_all(driver.home("")).unwrap();
    let commands: Value =
        serde_json::from_str(&commands.replace("@HOME@", driver.home("").to_str().unwrap()))
            .unwrap();
    driver.edit(json!({"commands": commands, "topologyKey": HOSTNAME}));
    let storage = Storage {
        cluster: &cluster,
        driver: driver.ready(),
    };
    storage.class("store", json!({}));
    let capabilities = storage.driver.get()["status"]["capabilities"].take();
    assert_eq!(
        (&capabilities["attach"], &capabilities["provision"]),
        (&json!(false), &json!(true))
    );
    storage.settle();
    assert_eq!(storage.driver.calls(), "node2:provision node2:delete");
    assert_eq!(storage.driver.installed(), [&*script; 2]);
}

#[test]
fn one_namespaces_slow_claims_do_not_hold_up_another() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision-greedy", true);
    let greedy: Vec<_> = (0..70)
        .map(|number| storage.claim(&format!("greedy/{number}"), "node1", json!({})))
        .collect();
    becomes(|| storage.folders().len(), 16);
    storage.bound("modest");
    assert_eq!(storage.folders().len(), 17);
    storage.set("hold-provision-greedy", false);
    greedy
        .iter()
        .for_each(|claim| drop(claim.wait_for_volume()));
    assert_eq!(storage.driver.calls().split(' ').count(), 71);
}

#[test]
fn a_namespace_cannot_pile_up_attempts_by_deleting_its_claims() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    ["fail-provision-node1", "fail-delete-node1"]
        .iter()
        .for_each(|file| storage.set(file, true));
    let claims = Vec::from_iter(
        (0..32).map(|number| storage.claim(&format!("greedy/{number}"), "node1", json!({}))),
    );
    becomes(|| cluster.api.list("configmaps").len(), 32);
    claims.iter().for_each(|claim| cluster.delete(&claim.path));
    let next = storage.claim("greedy/next", "node2", json!({}));
    next.event("has 32 unfinished volumes of deleted claims");
    storage.settle();
    assert!(next.volume().is_null());
    storage.set("fail-delete-node1", false);
    next.bind();
}
