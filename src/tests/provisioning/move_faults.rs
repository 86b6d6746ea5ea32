//! Moves that meet a kill, a lost node or a restore of etcd.

use flexor_api::{EVICTING, MOVE_TO};

use super::{moves::plain, *};
use crate::tests::pod::private_cluster;

#[test]
fn any_leader_finishes_a_move() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let stride = std::env::var("FLEXOR_TEST_STRIDE").map_or(3, |own| own.parse().unwrap());
    for (round, steps) in (0..).step_by(stride).enumerate() {
        let (node, fuse) = ((round + 1) % 2, cluster.fuse());
        let name = &cluster.nodes[node].name;
        fuse.set(steps);
        claim.move_to(name);
        until(|| claim.phase(), |own| own == "Done" || fuse.has_blown());
        let has_blown = fuse.has_blown();
        cluster.restart_controller();
        claim.reaches("Done");
        storage.assert_only_on(&claim, name);
        assert_eq!(
            claim.look_on(node, "echo >>data/file; wc -l <data/file"),
            (round + 2).to_string()
        );
        if !has_blown {
            return assert!(steps > 30, "{steps}");
        }
    }
}

#[test]
fn no_restore_of_etcd_brings_the_old_copy_back_into_use_or_harms_the_new_one() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    claim.mark(json!({"flexor.dev/keep-deleted-seconds": "3600"}));
    let before = cluster.api.back_up();
    let pod = claim.run_on(0, "old");
    claim.move_to("node2");
    claim.reaches("WaitingForEviction");
    let mut backups = vec![cluster.api.back_up()];
    claim.switch_to("node2");
    backups.push(cluster.api.back_up());
    pod.end();
    until(|| claim.phase(), |own| own.contains("The copy is whole"));
    backups.push(cluster.api.back_up());
    claim.look_on(1, "echo two >data/file");
    claim.reaches("Kept");
    for backup in backups.into_iter().rev().chain([before]) {
        cluster.api.restore(backup);
        // No kubelet of the test serves it any more.
        cluster
            .api
            .apply("pods/shop/old", json!({"metadata": {"finalizers": null}}));
        cluster.api.delete_if_there("pods/shop/old");
        cluster.api.restart();
        let stray = claim.launch_on(0, "stray");
        stray.event("the volume is on node2, and not here");
        stray.end();
        if claim.phase() == "Done" {
            claim.move_to("node2");
        }
        let pod = claim.launch_on(1, "new").running();
        until(
            || (claim.phase(), claim.home(), claim.events()),
            |(phase, home, _)| phase.starts_with("Kept") && home == "node2",
        );
        assert_eq!(pod.exec("cat data/file"), "two");
        pod.end();
    }
}

#[test]
fn a_restore_to_before_the_move_lets_the_old_node_go_on_if_it_has_not_handed_over() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let (before, pod) = (cluster.api.back_up(), claim.run_on(0, "old"));
    claim.switch_to("node2");
    pod.end();
    until(|| claim.phase(), |own| own.contains("The copy is whole"));
    cluster.api.restore(before);
    cluster.api.restart();
    claim.look_on(0, "echo two >data/file");
    claim.move_to("node2");
    claim.reaches("Done");
    assert_eq!(claim.look_on(1, "cat data/file"), "two");
    storage.assert_only_on(&claim, "node2");
}

#[test]
fn a_move_goes_back_from_a_lost_node_and_its_copy_is_deleted_when_that_returns() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let pod = claim.run_on(0, "user");
    claim.switch_to("node2");
    set_out_of_service(&cluster, "node2", true);
    assert_has(&claim.reaches("Failed"), "node2 is lost");
    assert_eq!(
        (claim.home(), &*pod.exec("cat data/file")),
        (json!("node1"), "one")
    );
    set_out_of_service(&cluster, "node2", false);
    storage.assert_only_on(&claim, "node1");
}

#[test]
fn the_volumes_of_one_pod_are_handed_over_together_or_not_at_all() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claims = ["a", "b"].map(|name| storage.filled(name));
    let pods = [claims[0].run_on(0, "a"), claims[1].run_on(0, "b")];
    for claim in &claims {
        claim.move_to("node2");
        claim.reaches("WaitingForEviction");
        claim.mark(json!({EVICTING: "both-last"}));
        claim.reaches("Switched");
    }
    pods[0].end();
    until(
        || claims[0].phase(),
        |own| own.contains("Another volume of the same pod"),
    );
    claims[1].mark(json!({MOVE_TO: null}));
    claims[1].reaches("Done");
    assert_has(
        &claims[0].reaches("Failed"),
        "of the same pod has gone back",
    );
    claims
        .iter()
        .for_each(|claim| storage.assert_only_on(claim, "node1"));
}

#[test]
fn the_old_copy_is_not_deleted_while_it_may_be_the_last() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    claim.mark(json!({"flexor.dev/keep-deleted-seconds": "3600"}));
    claim.move_to("node2");
    claim.reaches("Kept");
    storage.set("fail-mount-node2", true);
    claim.move_to("node1");
    assert_has(&claim.reaches("Failed"), "on node2");
    set_out_of_service(&cluster, "node2", true);
    claim.mark(json!({"flexor.dev/keep-deleted-seconds": "0", flexor_api::MOVE_STATE: null}));
    until(|| claim.phase(), |own| own.contains("while node2 is away"));
    claim.move_to("node1");
    assert_has(&claim.reaches("Failed"), "neither node2 nor node1");
    assert_eq!(storage.folders().len(), 2);
}

#[test]
fn a_restored_volume_finds_its_data_also_when_the_old_node_is_gone() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let before = cluster.api.back_up();
    claim.move_to("node2");
    claim.reaches("Done");
    cluster.api.restore(before);
    cluster.api.restart();
    set_out_of_service(&cluster, "node1", true);
    claim.move_to("node2");
    until(
        || (claim.home(), claim.phase()),
        |(home, _)| home == "node2",
    );
    assert_eq!(claim.look_on(1, "cat data/file"), "one");
}

#[test]
fn a_restore_in_the_middle_of_the_handover_ends_on_the_new_node() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let pod = claim.run_on(0, "old");
    claim.switch_to("node2");
    let copying = cluster.api.back_up();
    pod.end();
    claim.look_on(1, "true");
    claim.reaches("Done");
    // The new node has not heard of the handover.
    cluster.nodes[1].run("sed -i s/Held/Filled/ state/moves/*");
    cluster.api.restore(copying);
    cluster
        .api
        .apply("pods/shop/old", json!({"metadata": {"finalizers": null}}));
    cluster.api.delete_if_there("pods/shop/old");
    cluster.api.restart();
    until(
        || (claim.phase(), claim.events()),
        |(phase, _)| phase == "Done",
    );
    assert_eq!(claim.look_on(1, "cat data/file"), "one");
}
