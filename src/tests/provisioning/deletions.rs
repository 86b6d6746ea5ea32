//! When `delete` runs, and when it never does.

use flexor_api::KEEP_DELETED;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::*;

#[test]
fn a_static_retained_rebound_or_mounted_volume_is_not_deleted() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    let [retained, foreign, rebound, attached, mounted, aliased] =
        ["a", "b", "c", "d", "e", "f"].map(|name| storage.bound(name));
    retained.edit_volume(json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    foreign.edit_volume(
        json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": null}}}),
    );
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "node1", "source": {"persistentVolumeName": attached.volume}});
    api.apply(
        "volumeattachments/va",
        json!({"spec": spec, "status": {"attached": true}}),
    );
    let in_use = format!("kubernetes.io/csi/{FLEX_CSI_DRIVER}^{}", mounted.volume);
    api.apply("nodes/node1", json!({"status": {"volumesInUse": [in_use]}}));
    // A copy of a provisioned volume's YAML is static, and its storage is that of the original.
    api.apply(
        "persistentvolumes/copy",
        merged(
            aliased.volume(),
            json!({"status": {"phase": "Released"}, "spec": {"claimRef": {"uid": "gone"}}}),
        ),
    );
    storage.settle();
    [&retained, &foreign, &attached, &mounted, &aliased]
        .iter()
        .for_each(|claim| claim.release());
    rebound.edit_volume(json!({"status": {"phase": "Released"}}));
    becomes(
        || retained.volume()["metadata"]["finalizers"].take(),
        json!([]),
    );
    cluster.delete(&retained.volume_path());
    storage.settle();
    assert!(!storage.driver.calls().contains("node1:delete") && storage.folders().len() == 6);

    api.delete("volumeattachments/va");
    api.apply("nodes/node1", json!({"status": {"volumesInUse": null}}));
    api.apply(
        "persistentvolumes/copy",
        json!({"metadata": {"finalizers": null}}),
    );
    api.delete("persistentvolumes/copy");
    [attached, mounted, aliased]
        .iter()
        .for_each(Claim::wait_until_volume_is_gone);
    assert_eq!(storage.folders().len(), 3);
}

#[test]
fn a_volume_that_is_deleted_before_its_claim_keeps_its_storage_until_the_claim_goes() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let [claim, freed] = ["data", "freed"].map(|name| storage.bound(name));
    cluster.api.delete(&claim.volume_path());
    storage.settle();
    assert_eq!(storage.folders().len(), 2);
    claim.release();
    claim.wait_until_volume_is_gone();

    freed.edit_volume(json!({"spec": {"claimRef": null}, "status": {"phase": "Available"}}));
    cluster.api.delete(&freed.volume_path());
    freed.event("Set its reclaim policy to Retain");
    assert_eq!(storage.folders(), [format!("{}@node1", freed.volume)]);
}

#[test]
fn a_delete_waits_for_a_node_that_is_away_or_gone() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let [away, returned, given_up, replaced] = ["a", "b", "c", "e"].map(|name| storage.bound(name));
    storage.class(
        "shared",
        json!({"parameters": {"flexor.dev/topology-key": "", "shared": ""}}),
    );
    let shared = storage.claim(
        "d",
        "node1",
        json!({"spec": {"storageClassName": "shared"}}),
    );
    shared.bind();
    // A second node with the same hostname label does not have the storage.
    cluster.api.apply(
        "nodes/node2",
        json!({"metadata": {"labels": {HOSTNAME: "node1"}}}),
    );
    set_ready(&cluster, "node1", false);
    storage.settle();
    [&away, &shared].iter().for_each(|claim| claim.release());
    away.event("VolumeFailedDelete: The storage is deleted when the node node1 is Ready");
    shared.wait_until_volume_is_gone();
    set_ready(&cluster, "node1", true);
    away.wait_until_volume_is_gone();

    set_out_of_service(&cluster, "node1", true);
    storage.settle();
    for claim in [&returned, &given_up] {
        claim.release();
        claim.event(&format!("which is gone. It is deleted if the node comes back. If that will never happen, run kubectl delete pv {}", claim.volume));
    }
    cluster.delete(&given_up.volume_path());
    set_out_of_service(&cluster, "node1", false);
    returned.wait_until_volume_is_gone();
    assert!(
        storage.folders().len() == 2
            && storage
                .folders()
                .contains(&format!("{}@node1", given_up.volume))
    );

    cluster.api.delete("nodes/node1");
    storage.settle();
    replaced.release();
    replaced.event("The storage is on node1, which is gone");
}

#[test]
fn a_flexnode_counts_the_volumes_that_live_on_its_node() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let counts = || {
        ["node1", "node2"].map(|node| {
            cluster.api.get(&format!("flexnodes/{node}"))["status"]["localVolumes"].take()
        })
    };
    let [first, _second] = ["a", "b"].map(|name| storage.bound(name));
    let term =
        json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["node2"]}]});
    let spec = json!({"csi": {"driver": FLEX_CSI_DRIVER, "volumeHandle": "static"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
    cluster
        .api
        .apply("persistentvolumes/static", json!({"spec": spec}));
    becomes(counts, [2, 1]);
    first.release();
    becomes(counts, [1, 1]);
}

#[test]
fn a_driver_stays_on_its_nodes_until_its_volumes_are_deleted() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let [first, last] = ["first", "last"].map(|name| storage.bound(name));
    storage
        .driver
        .edit(json!({"nodeSelector": {"matchLabels": {HOSTNAME: "node2"}}}));
    storage.driver.reports("Probed");
    first.release();
    first.wait_until_volume_is_gone();

    cluster.api.delete(&storage.driver.path());
    // The controller may not have seen yet that the first volume has gone.
    let count = format!("(1, such as {})", last.volume);
    until(
        || storage.driver.message("InUse"),
        |message| message.contains(&count),
    );
    storage
        .claim("late", "node2", json!({}))
        .event("is being removed, and takes no new claims");
    last.release();
    becomes(
        || (storage.driver.get(), last.volume(), storage.folders()),
        (Value::Null, Value::Null, vec![]),
    );
}

#[test]
fn one_namespaces_slow_deletions_do_not_hold_up_another() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let greedy = Vec::from_iter((0..17).map(|number| storage.bound(&format!("greedy/{number}"))));
    let modest = storage.bound("modest");
    storage.set("hold-delete-greedy", true);
    greedy.iter().for_each(Claim::release);
    becomes(|| storage.folders().len(), 14);
    modest.release();
    modest.wait_until_volume_is_gone();
    assert_eq!(storage.folders().len(), 13);
    storage.set("hold-delete-greedy", false);
    greedy.iter().for_each(Claim::wait_until_volume_is_gone);
}

#[test]
fn a_volume_is_deleted_on_its_home_node_whose_hostname_label_has_changed_and_a_lost_zone_is_named()
{
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let label = |labels| {
        cluster
            .api
            .apply("nodes/node1", json!({"metadata": {"labels": labels}}))
    };
    label(json!({"zone": "a"}));
    storage.class(
        "zonal",
        json!({"parameters": {"flexor.dev/topology-key": "zone"}}),
    );
    let local = storage.bound("local");
    let zonal = storage.claim(
        "zonal",
        "node1",
        json!({"spec": {"storageClassName": "zonal"}}),
    );
    zonal.bind();
    label(json!({HOSTNAME: "node1.example", "zone": "b"}));
    storage.settle();
    [&local, &zonal].iter().for_each(|claim| claim.release());
    local.wait_until_volume_is_gone();
    zonal.event("no node has the labels of the volume's nodeAffinity (zone In a)");
    label(json!({"zone": "a"}));
    zonal.wait_until_volume_is_gone();
    assert!(storage.folders().is_empty());
}

#[test]
fn a_volume_is_kept_for_its_time_by_any_leader_and_for_ever_if_that_cannot_be_read() {
    let cluster = Cluster::start();
    let class = json!({"parameters": {KEEP_DELETED: "3600"}});
    let storage = Storage::with(&cluster, "store", json!({}), json!({}), class);
    // As after a restore of etcd, the time of the second has passed before the controller sees its release.
    let [ending, shortened, unreadable] = [0, 7200, 1].map(|seconds_ago| {
        let claim = storage.bound(&format!("c{seconds_ago}"));
        let time = Timestamp::now() - SignedDuration::from_secs(seconds_ago);
        claim.edit_volume(json!({"status": {"lastPhaseTransitionTime": time.to_string()}}));
        claim
    });
    let keep = |claim: &Claim, text| {
        claim.edit_volume(json!({"metadata": {"annotations": {KEEP_DELETED: text}}}))
    };
    keep(&unreadable, "1d");
    keep(&ending, "2");
    [&ending, &shortened, &unreadable]
        .iter()
        .for_each(|claim| claim.release());
    shortened.event(&format!("kubectl flexor undelete pv/{}", shortened.volume));
    unreadable.event("write a whole number of seconds");
    cluster.api.delete(&shortened.volume_path());
    cluster.restart_controller();
    ending.wait_until_volume_is_gone();
    assert_eq!(storage.folders().len(), 2);
    keep(&shortened, "0");
    shortened.wait_until_volume_is_gone();
    assert_eq!(storage.folders(), [format!("{}@node1", unreadable.volume)]);
}

#[test]
fn a_namespace_cannot_pile_up_kept_volumes() {
    let cluster = Cluster::start();
    let class = json!({"parameters": {KEEP_DELETED: "3600"}});
    let storage = Storage::with(&cluster, "store", json!({}), json!({}), class);
    let first = storage.bound("first");
    first.release();
    for number in 1..100 {
        let name = format!("kept-{number}");
        let copy = json!({"metadata": {"name": name, "uid": null, "resourceVersion": null}, "spec": {"csi": {"volumeHandle": name}}});
        cluster.api.apply(
            &format!("persistentvolumes/{name}"),
            merged(first.volume(), copy),
        );
    }
    // Once this volume has gone, the controller has seen the copies.
    let other = storage.bound("other/data");
    other.edit_volume(json!({"metadata": {"annotations": {KEEP_DELETED: "0"}}}));
    other.release();
    other.wait_until_volume_is_gone();
    let refused = storage.claim("data", "node1", json!({}));
    refused.event("has 100 kept volumes");
    first.edit_volume(json!({"metadata": {"annotations": {KEEP_DELETED: "0"}}}));
    refused.with_later_volume();
}
