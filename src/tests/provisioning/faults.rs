//! Whatever fails during `provision`, a PersistentVolume or a `delete` follows.

use super::*;

#[test]
fn a_failed_provision_is_cleaned_up_before_the_scheduler_chooses_again() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    ["fail-provision-node1", "fail-delete-node1"]
        .iter()
        .for_each(|file| storage.set(file, true));
    let claim = storage.claim("data", "node1", json!({}));
    claim.event("ProvisioningFailed: On node1, example/store provision failed: no room on node1 (exit code 1)");
    assert_has(
        &claim.event("delete failed: no room"),
        &format!(
            "delete the ConfigMap provisioning-{} in the namespace flexor-system",
            claim.uid
        ),
    );
    assert_eq!(claim.selected_node(), "node1");

    // The claim's author cannot move an attempt.
    claim.select("node2");
    storage.settle();
    assert_eq!(
        (claim.attempt()["data"]["node"].take(), claim.volume()),
        (json!("node1"), Value::Null)
    );
    claim.select("node1");
    storage.set("fail-delete-node1", false);
    becomes(
        || (claim.selected_node(), claim.attempt()),
        (Value::Null, Value::Null),
    );
    assert!(storage.folders().is_empty());
    claim.select("node2");
    let claim = claim.with_later_volume();
    claim.bind();
    assert_eq!(storage.folders(), [format!("{}@node2", claim.volume)]);

    storage.class("now", json!({"volumeBindingMode": "Immediate"}));
    for name in ["a", "b", "c", "d"] {
        storage
            .claim(name, "", json!({"spec": {"storageClassName": "now"}}))
            .with_later_volume()
            .bind();
    }
    assert!(
        storage.folders().len() == 5
            && storage
                .folders()
                .iter()
                .all(|folder| folder.ends_with("@node2"))
    );
}

#[test]
fn after_a_timeout_provision_runs_again_and_at_last_delete_does() {
    let cluster = Cluster::start();
    // The claim `once` times out, then fails as if its first request were in progress, and then succeeds.
    let hangs_once = r#"cd @HOME@; echo "$NODE\t$0" >>calls; mkdir -p "store/$FLEXOR_VOLUME@$NODE"
        [ $FLEXOR_CLAIM = always ] || [ ! -e tried ] || { ! mkdir in-progress; exit; }; touch tried; sleep 600"#;
    let storage = Storage::with(
        &cluster,
        "store",
        json!({"provision": hangs_once}),
        json!({}),
        json!({}),
    );
    storage.driver.edit(json!({"timeoutSeconds": 3}));
    storage.driver.reports("Probed");
    let [always, once] = [("always", "node2"), ("once", "node1")].map(|(name, node)| {
        fs::remove_file(storage.driver.home("tried")).ok();
        let claim = storage.claim(name, node, json!({}));
        becomes(|| storage.driver.home("tried").exists(), true);
        claim
    });
    assert_has(&once.event("The volume may exist"), "did not finish in");
    once.bind();
    becomes(
        || (always.selected_node(), always.attempt()),
        (Value::Null, Value::Null),
    );
    let on = |node| {
        Vec::from_iter(
            storage
                .driver
                .calls()
                .split(' ')
                .filter_map(|call| call.strip_prefix(node).map(str::to_owned)),
        )
        .join(" ")
    };
    assert!(
        on("node2:").starts_with("provision provision provision delete")
            && !on("node1:").contains("delete")
    );
    assert_eq!(storage.folders(), [format!("{}@node1", once.volume)]);
}

#[test]
fn a_claim_that_is_deleted_while_provision_runs_leaves_nothing() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    ["hold-provision", "fail-provision-node2"]
        .iter()
        .for_each(|file| storage.set(file, true));
    let [made, failed] = ["node1", "node2"].map(|node| storage.claim(node, node, json!({})));
    becomes(|| storage.folders().len(), 2);
    [&made, &failed]
        .iter()
        .for_each(|claim| cluster.delete(&claim.path));
    cluster.restart_controller();
    storage.set("hold-provision", false);
    made.wait_for_volume();
    made.edit_volume(json!({"status": {"phase": "Released"}}));
    let left = || {
        (
            storage.folders(),
            cluster.api.list("persistentvolumes"),
            cluster.api.list("configmaps"),
        )
    };
    becomes(left, (vec![], vec![], vec![]));
}

#[test]
fn a_claims_author_cannot_end_an_attempt_by_naming_its_volume() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision-greedy", true);
    let claim = storage.claim("greedy/data", "node1", json!({}));
    becomes(|| storage.folders().len(), 1);
    cluster
        .api
        .apply(&claim.path, json!({"spec": {"volumeName": claim.volume}}));
    storage.settle();
    storage.set("hold-provision-greedy", false);
    claim.wait_for_volume();
}

#[test]
fn a_name_is_not_used_again_after_its_clean_up_was_given_up() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    ["fail-provision-node1", "fail-delete-node1"]
        .iter()
        .for_each(|file| storage.set(file, true));
    let claim = storage.claim("data", "node1", json!({}));
    claim.event("delete the ConfigMap");
    claim.select("node2");
    // Claims and ConfigMaps come by separate watches, and the next attempt must not go to node1.
    storage.settle();
    cluster.delete(&format!(
        "configmaps/flexor-system/provisioning-{}",
        claim.uid
    ));
    let volumes = until(
        || cluster.api.list("persistentvolumes"),
        |all| !all.is_empty(),
    );
    assert_has(
        volumes[0]["metadata"]["name"].as_str().unwrap(),
        &format!("{}-", claim.volume),
    );
}

#[test]
fn an_attempt_waits_for_its_node_and_leaves_a_volume_if_that_is_gone() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision", true);
    let lost = storage.claim("data", "node1", json!({}));
    becomes(|| storage.folders().len(), 1);
    set_ready(&cluster, "node1", false);
    lost.event("provision command waits for node1");
    assert_eq!(lost.selected_node(), "node1");

    set_out_of_service(&cluster, "node1", true);
    assert_ne!(lost.wait_for_volume()["spec"]["claimRef"]["uid"], lost.uid);
    lost.edit_volume(json!({"status": {"phase": "Released"}}));
    lost.event("The storage is on node1, which is gone");
    storage.set("hold-provision", false);
    lost.select("node2");
    let is_bound_to_it = |volume: &Value| volume["spec"]["claimRef"]["uid"] == lost.uid;
    let second = until(
        || {
            cluster
                .api
                .list("persistentvolumes")
                .into_iter()
                .find(is_bound_to_it)
        },
        Option::is_some,
    )
    .unwrap();

    set_out_of_service(&cluster, "node1", false);
    set_ready(&cluster, "node1", true);
    lost.wait_until_volume_is_gone();
    assert_eq!(
        storage.folders(),
        [format!(
            "{}@node2",
            second["metadata"]["name"].as_str().unwrap()
        )]
    );
}

#[test]
fn a_flexnode_and_a_task_that_are_lost_during_provision_lose_no_storage() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision", true);
    let claim = storage.claim("data", "node1", json!({}));
    becomes(|| storage.folders().len(), 1);
    cluster.api.delete("flexnodes/node1");
    cluster.api.delete(&format!(
        "flextasks/provision-{}",
        claim.attempt()["metadata"]["uid"].as_str().unwrap()
    ));
    storage.set("hold-provision", false);
    claim.bind();
    assert_eq!(storage.folders(), [format!("{}@node1", claim.volume)]);
}

/// The life cycle has a failed provision, its clean-up, a second provision and a deletion.
#[test]
fn the_leader_may_die_before_or_after_any_write() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("fail-provision-node1", true);
    let life_cycle = |steps: usize| {
        let has_died = std::cell::Cell::new(false);
        let wait = |is_done: &dyn Fn() -> bool| {
            let look = || {
                if cluster.fuse().has_blown() {
                    has_died.set(true);
                    cluster.restart_controller();
                }
                (steps, is_done(), storage.driver.calls())
            };
            until(look, |(_, is_done, _)| *is_done);
        };
        fs::write(storage.driver.home("calls"), "").unwrap();
        cluster.fuse().set(steps);
        let claim = storage.claim(&steps.to_string(), "node1", json!({}));
        wait(&|| claim.selected_node().is_null() && claim.attempt().is_null());
        claim.select("node2");
        wait(&|| claim.find_volume().is_some() && claim.attempt().is_null());
        let claim = claim.with_later_volume();
        assert_eq!(storage.folders(), [format!("{}@node2", claim.volume)]);
        claim.bind();
        claim.release();
        wait(&|| claim.volume().is_null() && cluster.api.list("flextasks").is_empty());
        assert_eq!(
            storage.driver.calls(),
            "node1:provision node1:delete node2:provision node2:delete",
            "{steps}"
        );
        has_died.get()
    };
    let deaths = (0..).take_while(|steps| life_cycle(*steps)).count();
    // There are about thirty steps. The exact number depends on timing, so this only shows that the fuse works.
    assert!(deaths >= 20 && storage.folders().is_empty(), "{deaths}");
}

#[test]
fn a_slow_task_shows_its_progress() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision", true);
    let claim = storage.claim("data", "node1", json!({}));
    let statuses = || {
        Vec::from_iter(
            cluster
                .api
                .list("flextasks")
                .iter()
                .map(|task| task["status"].clone()),
        )
    };
    becomes(
        statuses,
        [json!({"phase": "Running", "progress": "Running provision"})],
    );
    storage.set("hold-provision", false);
    claim.bind();
}
