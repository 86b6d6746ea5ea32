//! Tests provisioning where the real scheduler, volume controller, kubelet or authorizer matters.
//! `src/tests/provisioning` has the controller's own decisions.

use crate::harness::{claims::*, drivers::*, *};

#[test]
fn the_scheduler_chooses_again_when_a_node_cannot_provision() {
    let case = Case::new("again");
    let driver = case.folder_driver("folders");
    std::fs::write(driver.home("fail-node1"), "").unwrap();
    case.request(
        "data",
        &case.class("late", &driver.name, json!({})),
        "1Mi",
        json!({}),
    );
    // The scheduler prefers node1 until the test takes the label away.
    let label = |value: Value| {
        api::patch(
            "Node",
            "",
            NODE1.name,
            json!({"metadata": {"labels": {&case.name: value}}}),
        )
        .unwrap()
    };
    label(json!("yes"));
    let prefer = |weight, key: &str, value| json!({"weight": weight, "preference": {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}});
    let terms = [
        prefer(100, &case.name, "yes"),
        prefer(10, HOSTNAME, NODE2.name),
    ];
    let affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}});
    let pod = case.launch(
        "user",
        NODE2,
        &[claimed("data", "data")],
        json!({"spec": {"nodeName": "", "affinity": affinity}}),
    );
    case.event("data", "provision failed: disk full");
    label(Value::Null);
    let pod = pod.running();
    pod.exec("echo kept >/data/file");
    let volume = case.bound("data");
    assert_eq!(driver.stored(), [&*volume]);

    // The volume is deleted before its claim, and still serves its pod.
    api::delete("PersistentVolume", "", &volume);
    assert_eq!(driver.read(&format!("store/{volume}@node2/file")), "kept");
    pod.delete();
    case.delete_claim("data");
    assert!(driver.stored().is_empty());
}

#[test]
fn a_generic_ephemeral_volume_goes_with_its_pod_and_a_retained_one_stays() {
    let case = Case::new("policies");
    let driver = case.folder_driver("folders");
    let ephemeral = |name, policy| {
        let class = case.class(name, &driver.name, json!({"reclaimPolicy": policy}));
        volume(
            name,
            "ephemeral",
            json!({"volumeClaimTemplate": {"spec": claim_spec(&class, "1Mi")}}),
        )
    };
    let volumes = [ephemeral("scratch", "Delete"), ephemeral("kept", "Retain")];
    let pod = case.schedule("user", NODE1, &volumes, json!({})).running();
    pod.exec("touch /scratch/file /kept/file");
    let [scratch, kept] = ["user-scratch", "user-kept"].map(|claim| case.bound(claim));
    pod.delete();
    wait_until_deleted(&scratch);
    becomes(
        || case.get("PersistentVolume", &kept)["status"]["phase"].take(),
        "Released",
    );
    case.delete("PersistentVolume", &kept);
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(driver.stored(), [kept]);
}

#[test]
fn a_flexvolume_driver_provisions_with_a_secret_that_is_granted_by_name() {
    let case = Case::new("granted");
    let mount = r#"mount) try mount --bind "$(option "$3" folder)" "$2"; ok ;;"#;
    let folder = format!(r#""/srv/shared/{}/$FLEXOR_VOLUME""#, case.name);
    let commands = json!({
        "provision": format!(r#"mkdir -p {folder}; cp "$FLEXOR_SECRETS/token" {folder}; echo folder={folder} >"$FLEXOR_OUTPUT""#),
        "delete": format!(r#"test -s "$FLEXOR_SECRETS/token"; rm -rf {folder}"#),
    });
    let driver = case
        .declare("share", &script(mount, BIND), json!({"commands": commands}))
        .ready();
    case.secret("login", json!({"token": "hunter2"}));
    let parameters = json!({
        "csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
        "csi.storage.k8s.io/provisioner-secret-name": "login",
    });
    let class = case.class(
        "share",
        &driver.name,
        json!({"volumeBindingMode": "Immediate", "parameters": parameters}),
    );
    case.request(
        "data",
        &class,
        "1Mi",
        json!({"accessModes": ["ReadWriteMany"]}),
    );
    case.event("data", "let the ServiceAccount flexor-agent get it");
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["login"], "verbs": ["get"]});
    case.create("Role", "login", json!({"rules": [rule]}));
    let subject =
        json!({"kind": "ServiceAccount", "name": "flexor-agent", "namespace": "flexor-system"});
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "login"});
    case.create(
        "RoleBinding",
        "login",
        json!({"roleRef": role, "subjects": [subject]}),
    );

    case.bound("data");
    let pods = NODES
        .map(|node| case.launch(node.name, node, &[claimed("data", "data")], json!({})))
        .map(Pod::running);
    pods.iter()
        .for_each(|pod| pod.shows("/data/token", "hunter2"));
    api::delete("StorageClass", "", &class);
    pods.into_iter().for_each(Pod::delete);
    case.delete_claim("data");
    assert!(NODE1.list(&format!("/srv/shared/{}", case.name)).is_empty());
}
