//! The figures that the scheduler gets, and what the controller does with them.

use std::collections::BTreeMap;

use flexor_api::{NODE_ANNOTATION, UNLIMITED, free_bytes};

use super::*;

const CSI_DRIVER: &str = "csidrivers/flex.flexor.dev";
/// Each node has the mebibytes in its file `size-NODE`, and each volume takes one.
const CAPACITY: &str = r#"cd @HOME@; size=$(cat "size-$NODE")
    echo "free=$(((size - $(ls store 2>/dev/null | grep -c "@$NODE" || :)) << 20))" >"$FLEXOR_OUTPUT""#;

pub fn install_csi_driver(cluster: &Cluster) {
    cluster
        .api
        .apply(CSI_DRIVER, json!({"spec": {"storageCapacity": false}}));
}

/// The class's figures by node. The one for all nodes has an empty name.
pub fn figures(cluster: &Cluster, class: &str) -> BTreeMap<String, i64> {
    let all = cluster.api.list("csistoragecapacities").into_iter();
    let entry = |own: Value| {
        let node = own["metadata"]["annotations"][NODE_ANNOTATION]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        (node, free_bytes(&serde_json::from_value(own).unwrap()))
    };
    all.filter(|own| own["storageClassName"] == class)
        .map(entry)
        .collect()
}

#[track_caller]
fn wait_for_figures<const N: usize>(cluster: &Cluster, class: &str, expected: [(&str, i64); N]) {
    let expected = BTreeMap::from(expected.map(|(node, bytes)| (node.to_owned(), bytes)));
    becomes(|| figures(cluster, class), expected);
}

fn measured(cluster: &Cluster) -> Storage<'_> {
    let storage = Storage::with(
        cluster,
        "store",
        json!({"capacity": CAPACITY}),
        json!({}),
        json!({}),
    );
    for (node, size) in [("node1", "2"), ("node2", "100")] {
        fs::write(storage.driver.home(&format!("size-{node}")), size).unwrap();
    }
    install_csi_driver(cluster);
    wait_for_figures(cluster, "store", [("node1", 2 << 20), ("node2", 100 << 20)]);
    storage
}

#[test]
fn the_scheduler_is_told_to_count_only_when_each_class_has_a_figure() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.settle();
    cluster.api.refuse("csistoragecapacities");
    install_csi_driver(&cluster);
    storage.settle();
    assert_eq!(
        cluster.api.get(CSI_DRIVER)["spec"]["storageCapacity"],
        false
    );
    cluster.api.refuse(None);
    cluster.restart_controller();
    becomes(
        || cluster.api.get(CSI_DRIVER)["spec"]["storageCapacity"].take(),
        true,
    );
    assert_eq!(
        figures(&cluster, "store"),
        [(String::new(), UNLIMITED)].into()
    );

    // One node gets the verb, and on the other it fails.
    let capacity = r#"[ "$NODE" = node1 ]; echo free=1Gi >"$FLEXOR_OUTPUT""#;
    storage
        .driver
        .edit(json!({"commands": {"capacity": capacity}}));
    wait_for_figures(
        &cluster,
        "store",
        [("node1", 1 << 30), ("node2", UNLIMITED)],
    );
    storage.class(
        "own",
        json!({"parameters": {"path": "/${pvc.metadata.namespace}"}}),
    );
    wait_for_figures(&cluster, "own", [("", UNLIMITED)]);
    cluster.api.delete("nodes/node2");
    wait_for_figures(&cluster, "store", [("node1", 1 << 30)]);
    cluster.api.delete("storageclasses/store");
    wait_for_figures(&cluster, "store", []);
}

#[test]
fn a_class_whose_driver_cannot_measure_never_gets_a_figure_for_each_node() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.settle();
    install_csi_driver(&cluster);
    for class in ["a", "b", "c", "d"] {
        storage.class(class, json!({}));
        wait_for_figures(&cluster, class, [("", UNLIMITED)]);
    }
    storage.settle();
    assert_eq!(cluster.api.history("csistoragecapacities").len(), 5);
}

#[test]
fn a_figure_follows_each_volume_and_no_other_is_written() {
    let cluster = Cluster::start();
    let storage = measured(&cluster);
    let of_node2 = || {
        Vec::from_iter(
            cluster
                .api
                .list("csistoragecapacities")
                .into_iter()
                .filter(|own| own.to_string().contains("node2")),
        )
    };
    let before = of_node2();
    let claim = storage.bound("data");
    wait_for_figures(
        &cluster,
        "store",
        [("node1", 1 << 20), ("node2", 100 << 20)],
    );
    cluster.restart_controller();
    claim.release();
    wait_for_figures(
        &cluster,
        "store",
        [("node1", 2 << 20), ("node2", 100 << 20)],
    );
    assert_eq!(of_node2(), before);
}

#[test]
fn a_claim_goes_where_there_is_room_and_one_that_fits_nowhere_says_so() {
    let cluster = Cluster::start();
    let storage = measured(&cluster);
    let sized = |class: &str, size: &str| json!({"metadata": {"annotations": {SELECTED_NODE: null}}, "spec": {"storageClassName": class, "resources": {"requests": {"storage": size}}}});
    // Kubernetes names the provisioner only when the scheduler has chosen.
    let unplaced = merged(
        sized("store", "1Gi"),
        json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": ""}}}),
    );
    let event = storage.claim("large", "", unplaced).event("NoRoom");
    assert_has(
        &event,
        "room for 1.0Gi in the class store: request less, or add storage. The most is 100.0Mi, on node2",
    );

    storage.class("now", json!({"volumeBindingMode": "Immediate"}));
    wait_for_figures(&cluster, "now", [("node1", 2 << 20), ("node2", 100 << 20)]);
    storage.settle();
    for number in 0..8 {
        let volume = storage
            .claim(&format!("c{number}"), "", sized("now", "3Mi"))
            .wait_for_volume();
        assert_eq!(
            volume["metadata"]["annotations"]["flexor.dev/home-node"],
            "node2"
        );
    }
}
