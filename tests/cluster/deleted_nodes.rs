//! Tests that the volumes of a deleted Node wait for `kubectl flexor release`. The node here never had a machine: the
//! test writes what the controller would have left of it.

use flexor_api::{FlexUse, FlexUseSpec};

use crate::harness::{claims::*, drivers::*, plugin::with_plugin, *};

#[test]
fn a_deleted_node_keeps_its_volumes_until_it_is_released() {
    let case = Case::new("deleted");
    let (ghost, flexor) = (format!("{}-ghost", case.name), case.viewer());
    let (share, disk) = (
        case.install("share", "", BIND),
        case.install("disk", "detach) ok ;;", DISK),
    );
    let [written, attached] = [("written", &share), ("attached", &disk)]
        .map(|(name, driver)| case.claim(name, driver, "8Mi", json!({})));
    case.patch(
        "PersistentVolume",
        &written,
        json!({"metadata": {"annotations": {"flexor.dev/writer-node": ghost}}}),
    );
    let handle = case.get("PersistentVolume", &attached)["spec"]["csi"]["volumeHandle"].take();
    let record = json!({"name": attached, "handle": handle, "driver": disk.name, "fsType": "", "readOnly": false, "hasSecrets": false});
    let metadata = json!({"finalizers": ["flexor.dev/detach"], "annotations": {"flexor.dev/volume": record.to_string()}});
    let spec = json!({"attacher": "flex.flexor.dev", "nodeName": ghost, "source": {"persistentVolumeName": attached}});
    case.create(
        "VolumeAttachment",
        &ghost,
        json!({"metadata": metadata, "spec": spec}),
    );
    case.patch(
        "VolumeAttachment",
        &format!("{ghost}/status"),
        json!({"status": {"attached": true}}),
    );
    api::delete("VolumeAttachment", "", &ghost);

    let pod = case.launch(
        "successor",
        NODE1,
        &[claimed("a", &written), claimed("b", &attached)],
        json!({}),
    );
    let remedy = format!("kubectl flexor release --node {ghost}");
    for claim in [&written, &attached] {
        assert_has(&case.event(claim, "VolumeHeld"), &remedy);
    }
    assert_has(&flexor("doctor").expect(1), &remedy);
    assert_has(
        &flexor(&format!("release --node {ghost}")).stderr,
        "you need to patch",
    );
    assert_has(
        &with_plugin("flexor release --node node1").stderr,
        "kubectl taint node node1",
    );
    assert_eq!(
        with_plugin(&format!("flexor release --node {ghost} --dry-run")).expect(0),
        [&attached, &written]
            .map(|name| format!("persistentvolume/{name} released from {ghost} (dry run)"))
            .join("\n")
    );
    pod.event(&remedy);
    assert_eq!(disk.calls_of("detach").len(), 0);

    case.shell().run_block(
        "docs/how-to/recover-from-a-lost-node.md",
        3,
        &format!("NODE={ghost}"),
    );
    let pod = pod.running();
    assert_eq!(disk.calls_of("detach")[0][2..], [&*attached, &*ghost]);
    pod.delete();
}

#[test]
fn a_share_that_a_deleted_node_had_is_deleted_after_the_release() {
    let case = Case::new("shared");
    let (ghost, driver) = (
        format!("{}-ghost", case.name),
        case.folder_driver("folders"),
    );
    let everywhere =
        json!({"volumeBindingMode": "Immediate", "parameters": {"flexor.dev/topology-key": ""}});
    case.request(
        "data",
        &case.class("share", &driver.name, everywhere),
        "1Mi",
        json!({"accessModes": ["ReadWriteMany"]}),
    );
    let volume = case.bound("data");
    let spec = FlexUseSpec {
        node: ghost.clone(),
        volume: volume.clone(),
        handle: volume.clone(),
    };
    let name = text(&api::create("", json!(FlexUse::from(spec))).unwrap()["metadata"]["name"]);
    let by_another = crate::install::agent_of_node1()(
        "DELETE",
        &api::path("FlexUse", "", &name),
        json!({"dryRun": ["All"]}),
    );
    assert_has(&by_another.unwrap_err(), "only its own node's");
    case.delete(CLAIM, "data");
    let release = format!("flexor release --node {ghost}");
    assert_has(&case.viewer()("doctor").stdout, &release);
    assert_has(
        &with_plugin(&format!("{release} --dry-run")).expect(0),
        &volume,
    );
    assert!(driver.calls_of("delete").is_empty());
    with_plugin(&release).expect(0);
    wait_until_deleted(&volume);
    assert_eq!(driver.calls_of("delete").len(), 1);
}
