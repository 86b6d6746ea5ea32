//! Restores saved objects, and etcd. `src/tests/provisioning/restores.rs` has the races.

use super::*;
use crate::harness::claims::*;

#[test]
fn a_volume_and_its_claim_come_back_from_their_yaml() {
    let case = Case::exclusive("yaml");
    let driver = case.folder_driver("folders");
    case.request(
        "data",
        &case.class("now", &driver.name, at_once_on(NODE1)),
        "1Mi",
        json!({}),
    );
    let (volume, volumes) = (case.bound("data"), [claimed("data", "data")]);
    let writer = case.run("writer", NODE1, &volumes);
    writer.exec("echo precious >/data/file");
    writer.delete();
    let folder = tempfile::tempdir().unwrap();
    let shell = case.shell().in_folder(folder.path());
    let lose = format!(
        r#"kubectl get pv/{volume} pvc/data -o yaml >saved.yaml
        kubectl patch pv {volume} -p '{{"spec": {{"persistentVolumeReclaimPolicy": "Retain"}}}}'
        kubectl delete pvc/data pv/{volume}; kubectl create -f saved.yaml"#
    );
    shell.run(&lose).unwrap();
    case.event("data", "VolumeKept: The storage stays");
    assert_eq!(driver.stored(), [&*volume]);

    shell.run_block(
        "docs/how-to/restore-a-cluster.md",
        0,
        &format!("NAMESPACE={} CLAIM=data", case.name),
    );
    let reader = case.run("reader", NODE1, &volumes);
    reader.shows("/data/file", "precious");
    reader.delete();
    case.delete_claim("data");
    assert!(driver.stored().is_empty());
}

#[test]
fn a_restore_of_etcd_deletes_nothing_and_flexor_goes_on_unaided() {
    let case = Case::exclusive("etcd");
    let driver = case.folder_driver("folders");
    let [first, second] = NODES.map(|node| case.class(node.name, &driver.name, at_once_on(node)));
    case.request("data", &second, "1Mi", json!({}));
    let volume = case.bound("data");
    let pod = case.run("user", NODE1, &crate::live::app_and_db(&case, json!({})));
    NODE2.break_agent();
    becomes(
        || api::condition(&NODE2.agent(), "Ready")["status"].take(),
        "False",
    );
    lab(&["back-up"]);

    case.delete(CLAIM, "data");
    until(
        || volume_events(&volume),
        |events| events.contains("The storage is deleted when"),
    );
    case.config_map("churn", json!({}));
    (0..3000)
        .for_each(|count| case.edit("ConfigMap", "churn", json!({"count": count.to_string()})));
    case.edit("ConfigMap", "app", json!({"color": "lost"}));
    pod.shows("/config/color", "lost");
    let agent = NODE1.agent_pid();
    lab(&["restore"]);
    let restored = std::time::Instant::now();

    pod.shows("/config/color", "red");
    case.request("new", &first, "1Mi", json!({}));
    case.bound("new");
    print_uncaptured(&format!(
        "after a restore of etcd, a new claim was bound in {:.1?}",
        restored.elapsed()
    ));
    NODE2.replace_agent();
    // A whole life on that node shows that it has seen all its work.
    case.request("later", &second, "1Mi", json!({}));
    ["later", "new"]
        .iter()
        .for_each(|claim| case.delete_claim(claim));
    assert_eq!((driver.stored(), NODE1.agent_pid()), (vec![volume], agent));
    pod.delete();
    case.delete_claim("data");
}
