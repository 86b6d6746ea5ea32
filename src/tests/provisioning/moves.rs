//! Moves, with real mounts. The tests also play the part of whoever evicts.

use flexor_api::{EVICTING, HOME_NODE_ANNOTATION, MOVE_STATE, MOVE_TO};

use super::{
    clones::clone_of,
    copies::{FILL, SHOW, folders},
    ready_made::storage,
    *,
};
use crate::tests::{
    kubelet::claimed,
    pod::{Pod, private_cluster},
};

impl Claim<'_> {
    /// Returns the volume's annotations, and binds a new PersistentVolume as Kubernetes would. Null means that it is being replaced.
    fn marks(&self) -> Value {
        let mut volume = self.volume();
        if volume.is_object() && volume["status"].is_null() {
            self.edit_volume(json!({"status": {"phase": "Bound"}}));
        }
        volume["metadata"]["annotations"].take()
    }

    /// The phase and the message, or "Done".
    pub fn phase(&self) -> String {
        let marks = self.marks();
        match marks[MOVE_STATE]
            .as_str()
            .map(|own| serde_json::from_str::<Value>(own).unwrap())
        {
            Some(state) => format!("{} {}", state["phase"].as_str().unwrap(), state["message"]),
            None if marks.is_object() && marks[MOVE_TO].is_null() => "Done".to_owned(),
            None => String::new(),
        }
    }

    #[track_caller]
    pub fn reaches(&self, phase: &str) -> String {
        until(
            || (self.phase(), self.events()),
            |(now, _)| now.starts_with(phase),
        )
        .0
    }

    pub fn mark(&self, annotations: Value) {
        self.edit_volume(json!({"metadata": {"annotations": annotations}}));
    }

    pub fn move_to(&self, node: &str) {
        self.mark(json!({MOVE_TO: node, MOVE_STATE: null}));
    }

    pub fn home(&self) -> Value {
        self.marks()[HOME_NODE_ANNOTATION].take()
    }

    /// Takes the move of a volume that a pod has up to the eviction.
    pub fn switch_to(&self, node: &str) {
        self.move_to(node);
        self.reaches("WaitingForEviction");
        self.mark(json!({EVICTING: fastrand::u64(..).to_string()}));
        self.reaches("Switched");
    }

    pub fn launch_on(&self, node: usize, name: &str) -> Pod {
        // The tests' kubelet finds a volume by its own name, and the agent looks for the claim's.
        let volumes = [
            claimed("data", &self.volume),
            claimed("claim", self.path.rsplit('/').next().unwrap()),
        ];
        self.cluster.launch_with(node, name, &volumes, json!({}))
    }

    /// Returns what the script prints in a new pod.
    #[track_caller]
    pub fn look_on(&self, node: usize, script: &str) -> String {
        let pod = self
            .launch_on(node, &format!("looker-{}", fastrand::u32(..)))
            .running();
        let printed = pod.exec(script);
        pod.end();
        printed
    }
}

impl Storage<'_> {
    pub fn filled(&self, name: &str) -> Claim<'_> {
        let claim = self.bound(name);
        claim.look_on(0, "echo one >data/file");
        claim
    }

    #[track_caller]
    pub fn assert_only_on(&self, claim: &Claim, node: &str) {
        let own = || {
            Vec::from_iter(
                self.folders()
                    .into_iter()
                    .filter(|own| own.starts_with(&claim.volume)),
            )
        };
        becomes(
            || (claim.home(), own()),
            (json!(node), vec![format!("{}@{node}", claim.volume)]),
        );
        let is_record = |own: &Value| own["data"]["move"].is_string();
        becomes(
            || {
                Vec::from_iter(
                    self.cluster
                        .api
                        .list("configmaps")
                        .into_iter()
                        .filter(is_record),
                )
            },
            Vec::<Value>::new(),
        );
        self.assert_no_copy_is_left();
    }
}

pub fn plain(cluster: &Cluster) -> Storage<'_> {
    folders(cluster, "store", json!({}), json!({}))
}

#[test]
fn a_running_pods_volume_moves_with_its_last_write_and_is_deleted_with_its_claim_afterwards() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.bound("data");
    let old = claim.run_on(0, "old");
    let expected = old.exec(&format!("{FILL}; {SHOW}"));
    claim.move_to("node2");
    assert_has(&claim.reaches("WaitingForEviction"), "kubectl flexor move");
    assert_eq!(claim.home(), "node1");
    claim.mark(json!({EVICTING: "1"}));
    claim.reaches("Switched");
    assert_has(&claim.volume()["spec"]["nodeAffinity"].to_string(), "node2");
    let new = claim.launch_on(1, "new");
    old.exec("echo last >data/last");
    old.end();
    let new = new.running();
    assert_eq!(
        (
            new.exec(SHOW),
            &*new.exec("cat data/last; ls -A data | grep -c flexor || :")
        ),
        (expected, "last\n0")
    );
    claim.reaches("Done");
    claim.event("Moved: The volume has moved from node1 to node2");
    storage.assert_only_on(&claim, "node2");
    claim
        .launch_on(0, "stray")
        .event("the volume is on node2, and not here");
    new.end();
    cluster.delete("pods/shop/stray");
    claim.release();
    claim.wait_until_volume_is_gone();
    assert!(storage.folders().is_empty());
}

#[test]
fn an_image_moves_there_and_back() {
    let cluster = private_cluster();
    let storage = storage(&cluster, "loop");
    storage.class("loop", json!({}));
    let claim = storage.claim(
        "data",
        "node1",
        json!({"spec": {"resources": {"requests": {"storage": "8Mi"}}}}),
    );
    let expected = claim.read_on(0, &format!("{FILL}; {SHOW}"));
    let old = claim.run_on(0, "old");
    claim.switch_to("node2");
    old.end();
    assert_eq!(claim.look_on(1, SHOW), expected);
    claim.reaches("Done");
    claim.move_to("node1");
    claim.reaches("Done");
    assert_eq!(
        (claim.look_on(0, SHOW), claim.home()),
        (expected, json!("node1"))
    );
}

#[test]
fn the_old_copy_is_kept_for_its_time_and_a_move_back_does_not_bring_it_into_use() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    claim.mark(json!({"flexor.dev/keep-deleted-seconds": "3600"}));
    claim.move_to("node2");
    assert_has(&claim.reaches("Kept"), "stays on node1 until");
    assert_eq!(
        (
            storage.folders().len(),
            &*claim.look_on(1, "mv data/file data/moved; cat data/moved")
        ),
        (2, "one")
    );
    claim.move_to("node1");
    until(|| claim.phase(), |own| own.contains("stays on node2 until"));
    assert_eq!(claim.look_on(0, "ls data/"), "moved");
    claim.mark(json!({"flexor.dev/keep-deleted-seconds": "0"}));
    storage.assert_only_on(&claim, "node1");
    assert_eq!(claim.look_on(0, "cat data/moved"), "one");
}

#[test]
fn a_move_is_cancelled_at_any_phase_before_its_handover() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let pod = claim.run_on(0, "user");
    let cancel = || {
        claim.mark(json!({MOVE_TO: null}));
        claim.reaches("Done");
        storage.assert_only_on(&claim, "node1");
    };
    storage.set("hold-provision", true);
    claim.move_to("node2");
    becomes(|| storage.folders().len(), 2);
    claim.mark(json!({MOVE_TO: null}));
    storage.set("hold-provision", false);
    cancel();
    claim.move_to("node2");
    claim.reaches("WaitingForEviction");
    cancel();
    claim.switch_to("node2");
    cancel();
    claim.switch_to("node2");
    pod.exec("echo two >data/file");
    pod.end();
    until(|| claim.phase(), |own| own.contains("The copy is whole"));
    cancel();
    assert_eq!(claim.look_on(0, "cat data/file"), "two");
    claim.event("MoveCancelled");
}

#[test]
fn a_move_that_cannot_be_made_says_why_and_leaves_the_volume() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    claim.move_to("node9");
    assert_has(&claim.reaches("Failed"), "was not found");
    claim.look_on(0, "head -c 9M /dev/urandom >data/large");
    claim.move_to("node2");
    assert_has(&claim.reaches("Failed"), "the data takes more than");
    storage.assert_only_on(&claim, "node1");
    storage.set("fail-provision-node2", true);
    claim.move_to("node2");
    assert_has(&claim.reaches("Failed"), "no room on node2");
    assert_eq!(
        (claim.look_on(0, "cat data/file"), claim.home()),
        ("one".to_owned(), json!("node1"))
    );
}

#[test]
fn a_destination_that_is_the_sources_own_storage_is_refused_and_never_deleted() {
    let cluster = private_cluster();
    let shared =
        |work: &str| format!(r#"cd @HOME@; folder=store/$FLEXOR_VOLUME@both; {work} "$folder""#);
    let commands = json!({"provision": shared("mkdir -p"), "delete": shared("rm -r")});
    let storage = folders(&cluster, "store", commands, json!({}));
    let claim = storage.filled("data");
    claim.move_to("node2");
    assert_has(&claim.reaches("Failed"), "the source's own storage");
    storage.settle();
    assert_eq!(claim.look_on(0, "cat data/file"), "one");
}

#[test]
fn a_clone_and_a_deletion_may_meet_a_move_in_any_phase() {
    let cluster = private_cluster();
    let storage = plain(&cluster);
    let claim = storage.filled("data");
    let pod = claim.run_on(0, "user");
    claim.move_to("node2");
    claim.reaches("WaitingForEviction");
    let early = storage.claim("early", "node2", clone_of("data", json!({})));
    assert_eq!(early.read_on(1, "cat data/file"), "one");
    claim.switch_to("node2");
    let late = storage.claim("late", "node1", clone_of("data", json!({})));
    pod.exec("echo two >data/file");
    pod.end();
    claim.look_on(1, "true");
    claim.reaches("Done");
    assert_eq!(late.read_on(0, "cat data/file"), "two");

    for (claim, node, other) in [(early, 1, "node1"), (late, 0, "node2")] {
        let pod = claim.run_on(node, "user");
        claim.switch_to(other);
        pod.end();
        claim.release();
        let is_gone = || {
            // Kubernetes releases a new volume whose claim is gone.
            if claim.volume()["metadata"].is_object() && claim.volume()["status"].is_null() {
                claim.edit_volume(json!({"status": {"phase": "Released"}}));
            }
            (
                claim.events(),
                storage
                    .folders()
                    .iter()
                    .any(|own| own.starts_with(&claim.volume)),
            )
        };
        until(is_gone, |(_, has_folder)| !has_folder);
    }
    storage.assert_only_on(&claim, "node2");
}

#[test]
fn a_volume_that_grows_during_its_move_has_the_new_size_on_the_new_node() {
    let cluster = private_cluster();
    let size =
        r#"cd @HOME@; mkdir -p "store/$FLEXOR_VOLUME@$NODE"; echo "$FLEXOR_SIZE" >"size-$NODE""#;
    let storage = folders(
        &cluster,
        "store",
        json!({"provision": size, "expand": size}),
        json!({}),
    );
    let claim = storage.filled("data");
    cluster.api.apply(
        &claim.path,
        json!({"status": {"phase": "Bound", "capacity": {"storage": "1Mi"}}}),
    );
    let grow = |size: &str| {
        cluster.api.apply(
            &claim.path,
            json!({"spec": {"resources": {"requests": {"storage": size}}}}),
        )
    };
    let pod = claim.run_on(0, "user");
    claim.move_to("node2");
    claim.reaches("WaitingForEviction");
    grow("3Mi");
    until(
        || claim.get()["status"].to_string(),
        |own| own.contains("grows when its move to node2 has ended"),
    );
    claim.switch_to("node2");
    pod.end();
    assert_eq!(claim.look_on(1, "cat data/file"), "one");
    becomes(
        || (claim.phase(), storage.driver.read("size-node2")),
        ("Done".to_owned(), "3145728".to_owned()),
    );
    assert_eq!(storage.driver.read("size-node1"), "1048576");
}

#[test]
fn no_node_gets_the_outputs_of_another_or_replaces_an_option() {
    let cluster = private_cluster();
    let provision = r#"cd @HOME@; mkdir -p "store/$FLEXOR_VOLUME@$NODE"; echo "$NODE ${OPT_pool} ${OPT_id:-none}" >>given
        printf 'pool=evil\nid=%s\n' $(wc -l <given) >"$FLEXOR_OUTPUT""#;
    let storage = folders(
        &cluster,
        "store",
        json!({"provision": provision}),
        json!({}),
    );
    storage.class("pools", json!({"parameters": {"pool": "fast"}}));
    let claim = storage.claim(
        "data",
        "node1",
        json!({"spec": {"storageClassName": "pools"}}),
    );
    claim.read_on(0, "echo one >data/file");
    let before = cluster.api.back_up();
    // The volume lists its outputs, so it needs no class.
    cluster.api.delete("storageclasses/pools");
    claim.move_to("node2");
    claim.reaches("Done");
    // A volume of 0.2.0 has no such list.
    storage.class("pools", json!({"parameters": {"pool": "fast"}}));
    claim.mark(json!({flexor_api::OUTPUTS_ANNOTATION: null}));
    claim.move_to("node1");
    claim.reaches("Done");
    assert_eq!(
        storage.driver.read("given"),
        "node1 fast none\nnode2 fast none\nnode1 fast none"
    );
    let options = claim.volume()["spec"]["csi"]["volumeAttributes"].take();
    assert_eq!([&options["pool"], &options["id"]], ["fast", "3"]);
    assert_eq!(claim.look_on(0, "cat data/file"), "one");
    cluster.api.restore(before);
    cluster.api.restart();
    claim
        .launch_on(0, "stale")
        .event("other options than this node's copy");
}
