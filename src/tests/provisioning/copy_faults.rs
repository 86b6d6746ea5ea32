//! Copies that fail, are cancelled, or meet a kill or a restore of etcd.

use super::{
    clones::clone_of,
    copies::{FILL, SHOW, folders, freezer},
    *,
};
use crate::tests::pod::private_cluster;

#[test]
fn a_pod_that_cannot_be_paused_in_time_goes_on_and_no_volume_is_made() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    storage.class(
        "store",
        json!({"parameters": {"flexor.dev/max-pause-seconds": "1"}}),
    );
    let source = storage.bound("source");
    let pod = source.run_on(0, "user");
    // This never reads as frozen.
    fs::remove_file(freezer(&pod)).unwrap();
    std::os::unix::fs::symlink("/dev/null", freezer(&pod)).unwrap();
    let clone = storage.claim("clone", "node2", clone_of("source", json!({})));
    clone.event("raise flexor.dev/max-pause-seconds");
    becomes(|| clone.selected_node(), Value::Null);
    fs::remove_dir_all(freezer(&pod).parent().unwrap()).unwrap();
    clone.select("node1");
    clone.event("the pod user cannot be paused");
    storage.assert_no_copy_is_left();
    assert_eq!((clone.find_volume(), storage.folders().len()), (None, 1));
}

#[test]
fn a_source_that_holds_more_than_the_clone_may_is_refused() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    storage
        .claim("source", "node1", json!({}))
        .read_on(0, "head -c 9M /dev/urandom >data/file");
    let clone = storage.claim("clone", "node2", clone_of("source", json!({})));
    clone.event("On node2, the data takes more than the 1048576 bytes");
    storage.assert_no_copy_is_left();
    assert_eq!(storage.folders().len(), 1);
}

#[test]
fn to_delete_the_claim_cancels_its_copy_and_the_source_stays_until_that_is_unmounted() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    let source = storage.bound("source");
    storage.set("hold-mount-node1", true);
    let clone = storage.claim("clone", "node2", clone_of("source", json!({})));
    becomes(|| storage.driver.home("holding-node1").exists(), true);
    cluster.delete(&clone.path);
    cluster
        .api
        .apply(&source.path, json!({"metadata": {"finalizers": null}}));
    cluster.api.delete(&source.path);
    source.edit_volume(json!({"status": {"phase": "Released"}}));
    storage.settle();
    assert_eq!(storage.folders().len(), 2);
    storage.set("hold-mount-node1", false);
    source.wait_until_volume_is_gone();
    becomes(|| storage.folders(), Vec::<String>::new());
    storage.assert_no_copy_is_left();
}

#[test]
fn a_copy_goes_on_after_a_restart_of_either_agent_and_no_pod_stays_paused() {
    let mut cluster = private_cluster();
    let driver = folders(&cluster, "store", json!({}), json!({})).driver;
    let expected = {
        let storage = Storage {
            cluster: &cluster,
            driver: Driver::new(&cluster, "store"),
        };
        storage
            .claim("source", "node1", json!({}))
            .read_on(0, &format!("{FILL}; {SHOW}"))
    };
    for restarted in 0..2 {
        let name = format!("clone{restarted}");
        let claim = |cluster| {
            Storage {
                cluster,
                driver: Driver::new(cluster, "store"),
            }
            .claim(&name, "node2", clone_of("source", json!({})))
            .volume
        };
        fs::write(driver.home("hold-mount-node1"), "").unwrap();
        let volume = claim(&cluster);
        becomes(
            || fs::remove_file(driver.home("holding-node1")).is_ok(),
            true,
        );
        let left = cluster.nodes[restarted].root.join("frozen");
        cluster.while_agent_is_down(restarted, |cluster| {
            let record = json!([{"folder": left, "is_v2": true}]);
            cluster.nodes[restarted].run(&format!(
                "mkdir -p frozen run/pauses; echo '{record}' >run/pauses/left"
            ));
            fs::remove_file(driver.home("hold-mount-node1")).unwrap();
        });
        cluster.register_drivers(restarted);
        assert_eq!(fs::read_to_string(left.join("cgroup.freeze")).unwrap(), "0");
        let storage = Storage {
            cluster: &cluster,
            driver: Driver::new(&cluster, "store"),
        };
        let clone = storage.claim(&name, "node2", json!({}));
        assert_eq!(
            (clone.read_on(1, SHOW), clone.volume),
            (expected.clone(), volume)
        );
        storage.assert_no_copy_is_left();
        let _ = fs::remove_file(driver.home("holding-node1"));
    }
}

#[test]
fn a_copy_that_a_restore_of_etcd_brings_back_leaves_its_volume_alone() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    storage
        .claim("source", "node1", json!({}))
        .read_on(0, "echo old >data/file");
    storage.set("hold-mount-node1", true);
    let clone = storage.claim("clone", "node2", clone_of("source", json!({})));
    becomes(|| storage.driver.home("holding-node1").exists(), true);
    let backup = cluster.api.back_up();
    storage.set("hold-mount-node1", false);
    clone.read_on(1, "echo new >data/file");
    storage.assert_no_copy_is_left();
    cluster.api.restore(backup);
    cluster.api.restart();
    assert_eq!(clone.read_on(1, "cat data/file"), "new");
}
