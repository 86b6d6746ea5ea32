//! No restore, of etcd or of saved objects, leads to a `delete`.

use super::*;

const RELEASED: fn() -> Value = || json!({"status": {"phase": "Released"}});

impl Claim<'_> {
    /// Takes both objects away with no `delete`, and returns the claim and the volume as `kubectl get` saved them.
    fn lose(&self) -> [Value; 2] {
        let saved = [self.get(), self.volume()];
        self.edit_volume(json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
        self.cluster.delete(&self.volume_path());
        self.cluster.delete(&self.path);
        saved
    }
}

fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

#[test]
fn saved_objects_keep_their_data_in_either_order_and_can_be_bound_again() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    for volume_first in [true, false] {
        let claim = storage.bound(&format!("data-{volume_first}"));
        let [saved_claim, saved_volume] = claim.lose();
        let restore_volume = || claim.edit_volume(merged(saved_volume.clone(), RELEASED()));
        if volume_first {
            restore_volume();
            storage.settle();
        }
        let restored = api.apply(&claim.path, saved_claim);
        if !volume_first {
            restore_volume();
        }
        storage.settle();
        assert_eq!(storage.folders(), [format!("{}@node1", claim.volume)]);
        let patch = json!({"spec": {"claimRef": {"uid": uid(&restored)}}});
        claim.event(&format!("kubectl patch pv {} -p '{patch}'", claim.volume));

        claim.edit_volume(merged(patch, json!({"status": {"phase": "Bound"}})));
        storage.settle();
        claim.release();
        claim.wait_until_volume_is_gone();
        assert!(storage.folders().is_empty());
    }
}

/// A second cluster on the same share sees the same: objects that were never bound there.
#[test]
fn deleting_restored_objects_that_were_never_bound_keeps_the_data() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let [kept, given_up] = ["kept", "given-up"].map(|name| storage.bound(name));
    for claim in [&kept, &given_up] {
        let [saved_claim, saved_volume] = claim.lose();
        cluster.api.apply(&claim.path, saved_claim);
        claim.edit_volume(merged(saved_volume, RELEASED()));
        storage.settle();
        cluster.delete(&claim.path);
    }
    cluster.delete(&kept.volume_path());
    kept.event("its storage stays");

    let mark = format!("{}/{}", uid(&given_up.volume()), given_up.uid);
    given_up.event(&format!("flexor.dev/seen-with-claim={mark}"));
    given_up
        .edit_volume(json!({"metadata": {"annotations": {"flexor.dev/seen-with-claim": mark}}}));
    given_up.wait_until_volume_is_gone();
    assert_eq!(storage.folders(), [format!("{}@node1", kept.volume)]);
}

#[test]
fn a_volume_stays_while_any_claim_names_it() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let first = storage.bound("first");
    let second = storage.claim("second", "", json!({"spec": {"volumeName": first.volume}}));
    storage.settle();
    first.release();
    first.event("the claim shop/second names it");
    assert_eq!(storage.folders().len(), 1);
    cluster.delete(&second.path);
    first.wait_until_volume_is_gone();
}

#[test]
fn a_namespace_cannot_keep_storage_outside_its_quota() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let keepers = ["a", "b"].map(|name| {
        let large = storage.bound(&format!("greedy/{name}"));
        let keeper = storage.claim(
            &format!("greedy/keeps-{name}"),
            "",
            json!({"spec": {"volumeName": large.volume}}),
        );
        large.release();
        large.event("names it");
        keeper
    });
    let third = storage.claim("greedy/c", "node1", json!({}));
    third.event("keep a released volume by naming it");
    storage.settle();
    cluster.delete(&keepers[0].path);
    third.bind();
}

#[test]
fn a_stale_cache_deletes_nothing_and_the_watches_recover() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    let [claim, other] = ["data", "other"].map(|name| storage.bound(name));
    set_ready(&cluster, "node1", false);
    storage.settle();
    other.release();
    let backup = api.back_up();
    claim.release();
    for own in [&claim, &other] {
        own.event("The storage is deleted when");
    }

    // The controller learns only that the node is back. It may delete the volume that was released before the backup.
    api.restore_only(backup, &["persistentvolumes", "persistentvolumeclaims"]);
    set_ready(&cluster, "node1", true);
    until(|| storage.folders(), |folders| folders.len() < 2);
    api.restart();
    other.wait_until_volume_is_gone();
    assert_eq!(storage.folders(), [format!("{}@node1", claim.volume)]);
}

#[test]
fn an_agent_does_not_run_a_delete_that_only_its_cache_has() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    let claim = storage.bound("data");
    let backup = api.back_up();
    // As a command from before the agent's restart would, this makes the task wait.
    let lock = cluster.nodes[0].volumes.layout().call_lock(&claim.volume);
    let held = crate::host::exec::call_lock::CallLock::acquire(&lock, "mount", Default::default());
    claim.release();
    let is_issued = |all: &Vec<Value>| {
        all.iter().any(|task| {
            task["spec"]["action"] == "Delete" && task["metadata"]["annotations"].is_object()
        })
    };
    until(|| api.list("flextasks"), is_issued);
    storage.settle();

    api.restore(backup);
    drop(held);
    // The agent has ended the task when it tries to report.
    until(
        || api.missed(),
        |paths| {
            paths
                .iter()
                .any(|path| path.contains("/flextasks/delete-") && path.ends_with("/status"))
        },
    );
    assert_eq!(storage.folders(), [format!("{}@node1", claim.volume)]);
    api.restart();
    storage.claim("new", "node1", json!({})).with_later_volume();
}

#[test]
fn a_clean_up_that_a_restore_brings_back_misses_the_volume_of_a_later_try() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    let faults = ["fail-provision-node1", "fail-delete-node1"];
    faults.iter().for_each(|file| storage.set(file, true));
    let claim = storage.claim("data", "node1", json!({}));
    claim.event("delete the ConfigMap");
    let backup = api.back_up();
    faults.iter().for_each(|file| storage.set(file, false));
    becomes(
        || (claim.selected_node(), claim.attempt()),
        (Value::Null, Value::Null),
    );
    cluster.restart_controller();
    claim.select("node1");
    let claim = claim.with_later_volume();
    claim.bind();

    api.restore(backup);
    api.restart();
    cluster.restart_controller();
    becomes(|| claim.attempt(), Value::Null);
    assert_eq!(storage.folders(), [format!("{}@node1", claim.volume)]);
}

#[test]
fn a_provision_that_a_restore_repeats_is_not_cleaned_up_when_it_fails() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    storage.set("hold-provision", true);
    let claim = storage.claim("data", "node1", json!({}));
    becomes(|| storage.folders().len(), 1);
    let backup = api.back_up();
    storage.set("hold-provision", false);
    claim.bind();
    storage.settle();

    storage.set("fail-provision-node1", true);
    api.restore(backup);
    api.restart();
    claim.event("has made this volume before");
    storage.set("fail-provision-node1", false);
    claim.bind();
    assert!(!storage.driver.calls().contains("node1:delete"));
}

#[test]
fn a_claim_that_a_restore_makes_pending_again_gets_another_name() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    let claim = storage.claim("data", "", json!({}));
    let backup = api.back_up();
    claim.select("node1");
    claim.bind();

    api.restore(backup);
    api.restart();
    claim.select("node2");
    let first = claim.volume.clone();
    assert_has(&claim.with_later_volume().volume, &format!("{first}-"));
}

#[test]
fn a_saved_record_of_an_attempt_runs_no_command() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    storage.set("hold-provision", true);
    let claim = storage.claim("data", "node1", json!({}));
    becomes(|| storage.folders().len(), 1);
    let record = claim.attempt();
    storage.set("hold-provision", false);
    claim.bind();
    claim.lose();
    storage.settle();

    let path = format!("configmaps/flexor-system/provisioning-{}", claim.uid);
    let restored = cluster.api.apply(&path, record);
    let events = || cluster.api.events(|object| object["uid"] == uid(&restored));
    line_with(events, "from a backup");
    assert_eq!(storage.driver.calls().matches("node1").count(), 1);

    // So it looks if its leader stopped before the mark.
    let unmarked = json!({"metadata": {"annotations": {"flexor.dev/seen-with-claim": "not-yet"}}});
    cluster.api.apply(&path, unmarked);
    becomes(|| claim.attempt(), Value::Null);
    assert_eq!(storage.driver.calls().matches("node1").count(), 1);
}

#[test]
fn delete_gets_the_claim_that_provision_got() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let forget = json!({"metadata": {"annotations": {"flexor.dev/provisioned-for": null, "flexor.dev/seen-with-claim": null}}});
    let rebind = |claim: &Claim, more: Value| {
        let new = storage.claim(
            "team/new",
            "",
            json!({"spec": {"volumeName": claim.volume}}),
        );
        let reference = json!({"namespace": "team", "name": "new", "uid": new.uid});
        claim.edit_volume(merged(more, json!({"spec": {"claimRef": reference}})));
        cluster.delete(&claim.path);
        storage.settle();
        cluster.delete(&new.path);
        claim.edit_volume(RELEASED());
    };
    let assert_deleted_as = |claim: &Claim, name: &str| {
        claim.wait_until_volume_is_gone();
        let variables = storage.driver.read("env-delete") + "\n";
        assert_has(&variables, "FLEXOR_NAMESPACE=shop\n");
        assert_has(&variables, &format!("FLEXOR_CLAIM={name}\n"));
    };
    let claim = storage.bound("first");
    rebind(&claim, json!({}));
    assert_deleted_as(&claim, "first");

    // A volume of 0.2.0 has neither annotation. Its name shows whether it still has its first claim.
    let claim = storage.bound("old");
    claim.edit_volume(forget.clone());
    storage.settle();
    rebind(&claim, json!({}));
    assert_deleted_as(&claim, "old");

    let claim = storage.bound("unknown");
    rebind(&claim, forget);
    claim.event("flexor.dev/provisioned-for=NAMESPACE/NAME");
    claim.edit_volume(
        json!({"metadata": {"annotations": {"flexor.dev/provisioned-for": "shop/unknown"}}}),
    );
    assert_deleted_as(&claim, "unknown");
}

#[test]
fn a_retained_or_static_volume_says_why_it_stays() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let [retained, foreign] = ["a", "b"].map(|name| storage.bound(name));
    retained.edit_volume(json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    foreign.edit_volume(
        json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": null}}}),
    );
    [&retained, &foreign].into_iter().for_each(Claim::release);
    retained.event("VolumeKept: The storage stays, since the reclaim policy is Retain");
    foreign.event("VolumeKept: The storage stays, since Flexor did not provision it");
}

#[test]
fn a_task_that_is_restored_from_its_yaml_never_runs() {
    let cluster = Cluster::start();
    let (storage, api) = (Storage::new(&cluster), &cluster.api);
    storage.set("hold-delete", true);
    let claim = storage.bound("data");
    claim.release();
    becomes(|| storage.driver.calls(), "node1:provision node1:delete");
    let path = format!(
        "flextasks/delete-{}",
        claim.volume()["metadata"]["uid"].as_str().unwrap()
    );
    let saved = api.get(&path);
    storage.set("hold-delete", false);
    claim.wait_until_volume_is_gone();
    becomes(|| api.get(&path), Value::Null);

    // With no controller to remove the copy, only the agent can refuse it. It takes tasks in their order.
    cluster.fuse().set(0);
    api.apply(&path, saved.clone());
    let later = api.apply(
        "flextasks/later",
        merged(saved, json!({"spec": {"action": "Provision"}})),
    );
    api.apply(
        "flextasks/later",
        json!({"metadata": {"annotations": {"flexor.dev/issued": later["metadata"]["uid"]}}}),
    );
    becomes(
        || api.get("flextasks/later")["status"]["phase"].take(),
        "Succeeded",
    );
    assert_eq!(
        storage.driver.calls(),
        "node1:provision node1:delete node1:provision"
    );
    cluster.restart_controller();
    becomes(|| api.list("flextasks").len(), 0);
}
