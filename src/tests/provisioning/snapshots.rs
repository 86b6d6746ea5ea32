//! Snapshots. The tests play the part of Kubernetes' snapshot-controller.

use super::{
    copies::{FILL, SHOW, folders},
    *,
};
use crate::tests::pod::private_cluster;

const ANNOTATION: &str = "snapshot.storage.kubernetes.io";

struct Snapshot<'a> {
    cluster: &'a Cluster,
    name: String,
    uid: String,
}

impl<'a> Snapshot<'a> {
    /// `content` is merged into the VolumeSnapshotContent.
    fn create(cluster: &'a Cluster, name: &str, source: Value, content: Value) -> Self {
        let status = json!({"status": {"boundVolumeSnapshotContentName": name}});
        let uid = cluster
            .api
            .apply(&format!("volumesnapshots/shop/{name}"), status)["metadata"]["uid"]
            .take();
        let spec = json!({
            "driver": "mount.flexor.dev",
            "deletionPolicy": "Delete",
            "volumeSnapshotRef": {"namespace": "shop", "name": name, "uid": uid},
            "source": source,
        });
        let own = Self {
            cluster,
            name: name.to_owned(),
            uid: uid.as_str().unwrap().to_owned(),
        };
        cluster
            .api
            .apply(&own.path(), merged(json!({"spec": spec}), content));
        own
    }

    fn of(claim: &Claim<'a>, name: &str, content: Value) -> Self {
        Self::create(
            claim.cluster,
            name,
            json!({"volumeHandle": claim.volume}),
            content,
        )
    }

    fn path(&self) -> String {
        format!("volumesnapshotcontents/{}", self.name)
    }

    #[track_caller]
    fn status_with(&self, is_right: impl Fn(&Value) -> bool) -> Value {
        let look = || {
            (
                self.cluster.api.get(&self.path())["status"].take(),
                self.cluster.api.events(|_| true),
            )
        };
        until(look, |(status, _)| is_right(status)).0
    }

    #[track_caller]
    fn ready(&self) -> Value {
        self.status_with(|own| own["readyToUse"] == true)
    }

    #[track_caller]
    fn error(&self, part: &str) {
        self.status_with(|own| {
            own["error"]["message"]
                .as_str()
                .is_some_and(|own| own.contains(part))
        });
    }

    fn give_up(&self) {
        let annotations = json!({format!("{ANNOTATION}/volumesnapshot-being-deleted"): "yes"});
        self.cluster.api.apply(
            &self.path(),
            json!({"metadata": {"annotations": annotations}}),
        );
        self.cluster.api.delete(&self.path());
    }

    #[track_caller]
    fn delete(&self) {
        self.give_up();
        becomes(|| self.cluster.api.get(&self.path()), Value::Null);
    }
}

fn restore_of(name: &str) -> Value {
    json!({"spec": {"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name}}})
}

fn in_class(cluster: &Cluster, name: &str, parameters: Value) -> Value {
    cluster.api.apply(
        &format!("volumesnapshotclasses/{name}"),
        json!({"parameters": parameters}),
    );
    json!({"spec": {"volumeSnapshotClassName": name}})
}

#[test]
fn a_snapshot_outlives_its_source_and_its_storage_goes_with_its_last_content() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    let source = storage.bound("source");
    let pod = source.run_on(0, "user");
    let expected = pod.exec(&format!("{FILL}; {SHOW}"));
    let first = Snapshot::of(
        &source,
        "first",
        json!({"spec": {"deletionPolicy": "Retain"}}),
    );
    let status = first.ready();
    assert_eq!(
        (
            &status["restoreSize"],
            status["creationTime"].as_i64() > Some(1 << 60)
        ),
        (&json!(1 << 20), true)
    );
    pod.exec("rm data/c");
    pod.end();
    source.release();
    source.wait_until_volume_is_gone();
    first.delete();
    assert_eq!(storage.folders(), [format!("snapshot-{}@node1", first.uid)]);

    let handle = json!({"snapshotHandle": status["snapshotHandle"]});
    let [second, third] = ["second", "third"].map(|name| {
        Snapshot::create(
            &cluster,
            name,
            handle.clone(),
            json!({"spec": {"driver": FLEX_CSI_DRIVER}}),
        )
    });
    assert_eq!([second.ready(), third.ready()], [status.clone(), status]);
    second.delete();
    storage.set("hold-mount-node1", true);
    let restored = storage.claim("restored", "node2", restore_of("third"));
    becomes(|| storage.driver.home("holding-node1").exists(), true);
    third.give_up();
    storage.settle();
    storage.set("hold-mount-node1", false);
    assert_eq!(restored.read_on(1, SHOW), expected);
    becomes(|| storage.folders(), [format!("{}@node2", restored.volume)]);
    storage.assert_no_copy_is_left();
}

#[test]
fn a_snapshot_in_another_class_is_an_archive_that_outlives_its_node() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    let vault = folders(&cluster, "vault", json!({}), json!({"topologyKey": null}));
    let source = storage.claim("source", "node1", json!({}));
    let expected = source.read_on(0, &format!("{FILL}; {SHOW}"));
    cluster.api.secret("backup/keys", json!({"key": "value"}));
    let annotations = json!({format!("{ANNOTATION}/deletion-secret-namespace"): "backup", format!("{ANNOTATION}/deletion-secret-name"): "keys"});
    let class = in_class(
        &cluster,
        "off-node",
        json!({"flexor.dev/storage-class": "vault"}),
    );
    vault.set("fail-mount-node1", true);
    let snapshot = Snapshot::of(
        &source,
        "nightly",
        merged(class, json!({"metadata": {"annotations": annotations}})),
    );
    snapshot.error("example/vault mount failed");
    let early = snapshot
        .status_with(|own| own["snapshotHandle"].is_string() && own["creationTime"].is_i64());
    vault.set("fail-mount-node1", false);
    let status = snapshot.ready();
    assert_eq!(
        (&status["snapshotHandle"], &status["error"]),
        (&early["snapshotHandle"], &Value::Null)
    );
    assert_has(
        &vault.driver.read("env-mount"),
        "FLEXOR_SECRET_NAMESPACE=backup",
    );
    storage.assert_no_copy_is_left();
    assert_eq!(
        (storage.folders().len(), vault.folders()),
        (1, vec![format!("snapshot-{}@node1", snapshot.uid)])
    );

    cluster.delete("nodes/node1");
    assert_eq!(
        storage
            .claim("restored", "node2", restore_of("nightly"))
            .read_on(1, SHOW),
        expected
    );
    snapshot.delete();
    assert_has(&vault.driver.calls(), "node2:delete");
}

#[test]
fn an_archive_travels_to_a_node_of_its_own_and_back() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    storage.class("second", json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": HOSTNAME, "values": ["node2"]}]}]}));
    let source = storage.claim("source", "node1", json!({}));
    let expected = source.read_on(0, &format!("{FILL}; {SHOW}"));
    let snapshot = Snapshot::of(
        &source,
        "nightly",
        in_class(
            &cluster,
            "far",
            json!({"flexor.dev/storage-class": "second"}),
        ),
    );
    snapshot.ready();
    assert!(
        storage
            .driver
            .home(&format!(
                "store/snapshot-{}@node2/snapshot.tar.zst",
                snapshot.uid
            ))
            .exists()
    );
    assert_eq!(
        storage
            .claim("restored", "node1", restore_of("nightly"))
            .read_on(0, SHOW),
        expected
    );
}

#[test]
fn a_snapshot_that_cannot_be_taken_or_restored_says_why() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    let (source, foreign) = (storage.bound("source"), storage.bound("other/source"));
    for (name, parameters, cause) in [
        (
            "a",
            json!({"flexor.dev/storageclass": "x"}),
            "unknown parameter",
        ),
        (
            "b",
            json!({"flexor.dev/storage-class": "x"}),
            "name a StorageClass whose provisioner",
        ),
        (
            "c",
            json!({"flexor.dev/max-pause-seconds": "5s"}),
            "write a whole number",
        ),
    ] {
        Snapshot::of(&source, name, in_class(&cluster, name, parameters)).error(cause);
    }
    Snapshot::of(&foreign, "foreign", json!({})).error("not bound to a volume of Flexor's");
    Snapshot::create(
        &cluster,
        "typed",
        json!({"snapshotHandle": "snapshot-1"}),
        json!({}),
    )
    .error("not one of Flexor's");
    Snapshot::of(&source, "good", json!({})).ready();
    cluster.api.apply(
        "volumesnapshots/shop/thief",
        json!({"status": {"boundVolumeSnapshotContentName": "good"}}),
    );
    let small = merged(
        restore_of("good"),
        json!({"spec": {"resources": {"requests": {"storage": "1Ki"}}}}),
    );
    for (name, spec, cause) in [
        ("x", restore_of("thief"), "not ready yet"),
        ("y", restore_of("a"), "not ready yet"),
        ("z", small, "request at least"),
    ] {
        storage.claim(name, "node1", spec).event(cause);
    }
    cluster.delete("storageclasses/store");
    Snapshot::of(&source, "late", json!({})).error("is not one that provisions");
}

#[test]
fn no_snapshot_leaks_or_is_lost_wherever_the_controller_dies() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    let source = storage.claim("source", "node1", json!({}));
    source.read_on(0, FILL);
    let class = in_class(
        &cluster,
        "archives",
        json!({"flexor.dev/storage-class": "store"}),
    );
    let names = || {
        Vec::from_iter(
            storage
                .folders()
                .into_iter()
                .filter(|own| own.starts_with("snapshot-")),
        )
    };
    for steps in (0..).step_by(3) {
        cluster.fuse().set(steps);
        let snapshot = Snapshot::of(&source, &format!("s{steps}"), class.clone());
        let is_ready = || {
            cluster.api.get(&snapshot.path())["status"]["readyToUse"] == true && names().len() == 1
        };
        becomes(|| cluster.fuse().has_blown() || is_ready(), true);
        let has_died = cluster.fuse().has_blown();
        cluster.restart_controller();
        // Every other one is deleted, however far it has come.
        if steps % 2 == 0 {
            let handle = snapshot.ready()["snapshotHandle"]
                .as_str()
                .unwrap()
                .to_owned();
            storage.assert_no_copy_is_left();
            assert_eq!(
                names(),
                [format!("{}@node1", handle.split(':').next().unwrap())]
            );
        }
        snapshot.delete();
        storage.assert_no_copy_is_left();
        assert_eq!(names(), Vec::<String>::new(), "{steps}");
        if !has_died {
            return assert!(steps > 30);
        }
    }
}
