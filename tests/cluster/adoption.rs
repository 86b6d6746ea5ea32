//! Tests `kubectl flexor adopt`. `src/tests/provisioning/replacements.rs` interrupts the controller's part.

use crate::{
    harness::{
        claims::*,
        drivers::claimed,
        plugin::{Outcome, with_plugin},
        *,
    },
    ready_made::with_driver,
};

fn adopt(case: &Case, arguments: &str) -> Outcome {
    with_plugin(&format!(
        "flexor adopt {arguments} -n {} --answer-timeout 2m",
        case.name
    ))
}

fn folder(case: &Case, name: &str) -> String {
    format!("/srv/node/{}/{name}", case.name)
}

#[test]
fn the_guide_moves_a_statefulset_from_local_path() {
    let case = with_driver(Case::new("switch"), "local");
    let class = json!({"provisioner": "rancher.io/local-path", "volumeBindingMode": "WaitForFirstConsumer"});
    case.create("StorageClass", "local-path", class);
    let top = folder(&case, "pvc-1_shop_data-db-0");
    let volume = case.local_path_claim("data-db-0", "hostPath", &top);
    let uid = case.get(CLAIM, "data-db-0")["metadata"]["uid"].take();
    let shell = case.shell();
    let workload = "sed '1,/^---/d; s/node-local/local-path/' docs/examples/database.yaml | kubectl apply -f -";
    shell.run(workload).unwrap();
    becomes(
        || {
            shell
                .run("kubectl exec db-0 -- sh -c 'echo precious >/data/file'")
                .is_ok()
        },
        true,
    );

    shell.run_console("docs/how-to/move-from-local-path.md");
    assert_eq!(
        shell.run("kubectl exec db-0 -- cat /data/file").unwrap(),
        "precious\n"
    );
    assert_eq!(case.get(CLAIM, "data-db-0")["metadata"]["uid"], uid);
    shell
        .run("kubectl scale statefulset/db --replicas 2")
        .unwrap();
    assert_eq!(
        api::get("PersistentVolume", "", &case.bound("data-db-1"))["spec"]["csi"]["driver"],
        "mount.flexor.dev"
    );
    case.patch(
        CLAIM,
        "data-db-0",
        json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}),
    );
    becomes(
        || case.get(CLAIM, "data-db-0")["status"]["capacity"]["storage"].take(),
        "2Gi",
    );
    case.delete("StatefulSet", "db");
    case.delete_claim("data-db-1");
    case.patch(
        "PersistentVolume",
        &volume,
        json!({"metadata": {"annotations": {"flexor.dev/move-to": NODE2.name}}}),
    );
    // The volume's `claimRef` has no kind.
    until(
        || kubectl(&format!("describe pvc data-db-0 -n {}", case.name)),
        |text| text.contains("Moved") && text.contains("VolumeReplaced"),
    );
    let pod = case
        .schedule("moved", NODE2, &[claimed("data", "data-db-0")], json!({}))
        .running();
    pod.shows("/data/file", "precious");
    pod.delete();
    becomes(|| NODE1.list(&folder(&case, "")).len(), 0);
    case.delete(CLAIM, "data-db-0");
    wait_until_deleted(&volume);
    assert_eq!(NODE2.list(&folder(&case, "")), Vec::<String>::new());
}

#[test]
fn only_a_local_volume_gets_its_fs_group_and_a_retained_one_keeps_its_folder() {
    let case = with_driver(Case::new("owners"), "local");
    let [ignoring, _] = [("a", "hostPath"), ("b", "local")].map(|(name, kind)| {
        let top = folder(&case, &format!("-it$s {name}"));
        let volume = case.local_path_claim(name, kind, &top);
        NODE1.run(&format!("chmod 700 '{top}'"));
        volume
    });
    case.patch(
        "PersistentVolume",
        &ignoring,
        json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
    );
    let before = case.get("PersistentVolume", &ignoring);
    assert_has(
        &adopt(&case, "--all --dry-run").expect(0),
        "adopted (dry run)",
    );
    assert_eq!(case.get("PersistentVolume", &ignoring), before);
    // The command gives up at once, as if it were interrupted.
    assert_has(
        &adopt(&case, "pvc/a b --timeout 1ms").stderr,
        "run this again",
    );
    adopt(&case, "pvc/a b").expect(0);
    assert_has(&adopt(&case, "a").expect(0), "already adopted");

    let group = json!({"spec": {"securityContext": {"fsGroup": 999}}});
    let pod = case
        .launch(
            "user",
            NODE1,
            &[claimed("a", "a"), claimed("b", "b")],
            group,
        )
        .running();
    assert_eq!(pod.exec("stat -c '%a %g' /a /b"), "700 0\n2770 999");
    pod.delete();
    case.delete_claim("b");
    case.delete(CLAIM, "a");
    until(
        || volume_events(&ignoring),
        |events| events.contains("Retain"),
    );
    assert_eq!(NODE1.list(&folder(&case, "")), ["-it$s a"]);
}

#[test]
fn a_claim_in_use_and_a_folder_that_is_not_the_volumes_alone_are_refused() {
    let case = with_driver(Case::new("refusals"), "local");
    let at = |name| folder(&case, name);
    NODE1.run(&format!("mkdir -p {0}; ln -s /var/lib {0}/link", at("")));
    let refusals = [
        ("busy", at("busy"), "the pod user has it"),
        ("inner", at("outer/inner"), "lies in the folder of pv/"),
        ("linked", at("link/flexor"), "the system's own files"),
        ("missing", at("missing"), "mount its disk"),
        ("outer", at("outer"), "holds the folder of pv/"),
        ("system", "/etc".to_owned(), "the system's own files"),
    ];
    let volumes = refusals
        .each_ref()
        .map(|(name, top, _)| case.local_path_claim(name, "hostPath", top));
    NODE1.run(&format!("rmdir {}", at("missing")));
    case.run("user", NODE1, &[claimed("data", "busy")]);
    let outcome = adopt(&case, "--all");
    assert_eq!(outcome.expect(1), "");
    for ((line, (name, _, cause)), volume) in outcome.stderr.lines().zip(&refusals).zip(&volumes) {
        assert!(
            line.contains(&format!("/{name} in")) && line.contains(cause),
            "{line}"
        );
        assert!(case.get("PersistentVolume", volume)["spec"]["hostPath"].is_object());
    }
    assert_has(&outcome.stderr, "6 of 6 claims");

    let viewer = case.viewer();
    assert_has(&viewer("adopt busy").stderr, "To adopt, you need");
    let query = "{apiVersion: flexor.dev/v1alpha1, kind: FlexQuery, metadata: {name: a}, spec: {folders: [/root]}}";
    let asked = format!(
        "echo '{query}' | kubectl create --dry-run=server -f - --as {}",
        case.name
    );
    assert_has(
        &case.shell().run(&asked).unwrap_err(),
        "the right to patch PersistentVolumes",
    );
}
