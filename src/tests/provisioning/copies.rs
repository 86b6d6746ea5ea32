//! Clones that the copier makes, with real mounts. The pods have no processes, so their cgroups are plain files.

use std::path::PathBuf;

use super::{clones::clone_of, ready_made::storage, *};
use crate::tests::{
    kubelet::{claimed, mounts},
    pod::{Pod, private_cluster},
};

const MOUNT: &str = r#"cd @HOME@; env >env-mount; folder=store/$FLEXOR_VOLUME@$NODE; [ -d "$folder" ] || folder=$(echo "store/$FLEXOR_VOLUME@"*)
    while [ -e "hold-mount-$NODE" ]; do touch "holding-$NODE"; sleep 0.02; done
    [ ! -e "fail-mount-$NODE" ]; mount --bind "$folder" "$FLEXOR_DIR""#;
pub const FILL: &str =
    "mkdir data/a; seq 99999 >data/a/b; ln data/a/b data/c; chown 7:8 data/c; ln -s /etc data/d";
pub const SHOW: &str = "cd data; cksum a/b; stat -c '%n %u %h %F' c d";

/// A driver with only `provision`, `mount` and `delete`. `more` is merged into its commands.
pub fn folders<'a>(cluster: &'a Cluster, name: &str, more: Value, spec: Value) -> Storage<'a> {
    let mut commands = merged(json!({"mount": MOUNT}), more);
    // Null removes the usual command.
    commands["clone"] = commands["clone"].clone();
    Storage::with(cluster, name, commands, spec, json!({}))
}

impl Storage<'_> {
    /// Waits until no task, record or mount of a copy is left.
    #[track_caller]
    pub fn assert_no_copy_is_left(&self) {
        let api = &self.cluster.api;
        let is_record = |own: &Value| own["data"]["persistentVolume"].is_string();
        becomes(
            || {
                (
                    api.list("flextasks"),
                    Vec::from_iter(api.list("configmaps").into_iter().filter(is_record)),
                )
            },
            (vec![], vec![]),
        );
        for node in &self.cluster.nodes {
            assert_eq!(
                (
                    node.list("state/copies"),
                    mounts(&node.root.join("state"))
                        .into_iter()
                        .filter(|own| format!("{own:?}").contains("/copies/"))
                        .count()
                ),
                (vec![], 0)
            );
        }
    }
}

impl Claim<'_> {
    /// Runs a pod with the volume as `data`, and gives it a cgroup.
    pub fn run_on(&self, node: usize, name: &str) -> Pod {
        let pod = self
            .cluster
            .launch_with(node, name, &[claimed("data", &self.volume)], json!({}));
        fs::create_dir_all(freezer(&pod).parent().unwrap()).unwrap();
        fs::write(freezer(&pod), "NEVER FROZEN").unwrap();
        pod.running()
    }

    /// Binds the claim, and returns what the script prints in a pod of it.
    #[track_caller]
    pub fn read_on(&self, node: usize, script: &str) -> String {
        self.bind();
        let pod = self.run_on(node, &format!("reader-{}", self.uid));
        let printed = pod.exec(script);
        pod.end();
        printed
    }
}

pub fn freezer(pod: &Pod) -> PathBuf {
    let name = format!("kubepods-pod{}.slice", pod.id.uid.replace('-', "_"));
    pod.root
        .join("cgroups/freezer")
        .join(name)
        .join("freezer.state")
}

#[test]
fn a_clone_of_a_running_pods_volume_goes_to_any_node_and_class() {
    let cluster = private_cluster();
    let (plain, images) = (
        folders(&cluster, "store", json!({}), json!({})),
        storage(&cluster, "loop"),
    );
    images.class("loop", json!({}));
    let source = plain.bound("source");
    let pod = source.run_on(0, "user");
    pod.exec(FILL);
    let larger = json!({"resources": {"requests": {"storage": "8Mi"}}});
    for (name, storage, node) in [
        ("near", &plain, 0),
        ("far", &plain, 1),
        ("image", &images, 1),
    ] {
        let clone = storage.claim(
            name,
            &cluster.nodes[node].name,
            clone_of("source", larger.clone()),
        );
        assert_eq!(clone.read_on(node, SHOW), pod.exec(SHOW));
        assert_eq!(
            clone.volume()["metadata"]["annotations"]["flexor.dev/home-node"],
            cluster.nodes[node].name
        );
    }
    assert_eq!(fs::read_to_string(freezer(&pod)).unwrap(), "THAWED");
    // The image is not mounted now.
    assert_eq!(
        plain
            .claim("back", "node1", clone_of("image", larger))
            .read_on(0, SHOW),
        pod.exec(SHOW)
    );
    plain.assert_no_copy_is_left();
}

#[test]
fn a_drivers_clone_is_used_only_where_it_gives_one_moment() {
    let cluster = private_cluster();
    let clone = r#"cd @HOME@; echo "$NODE\t$0" >>calls; [ ! -e decline ] || exit 69; cp -aT "store/$FLEXOR_SOURCE_VOLUME@$NODE" "store/$FLEXOR_VOLUME@$NODE""#;
    let storage = folders(&cluster, "store", json!({"clone": clone}), json!({}));
    let source = storage.bound("source");
    let pod = source.run_on(0, "user");
    pod.exec(FILL);
    let calls_for = |name| {
        let before = storage.driver.calls().len();
        assert_eq!(
            storage
                .claim(name, "node1", clone_of("source", json!({})))
                .read_on(0, SHOW),
            pod.exec(SHOW)
        );
        storage.driver.calls()[before..].trim().to_owned()
    };
    assert_eq!(calls_for("a"), "node1:provision");
    storage.driver.edit(json!({"atomicClone": true}));
    storage.driver.reports("Probed");
    storage.settle();
    assert_eq!(calls_for("b"), "node1:clone");
    storage.set("decline", true);
    assert_eq!(calls_for("c"), "node1:clone node1:provision");
}

#[test]
fn a_read_only_clone_of_a_mounted_image_can_be_mounted() {
    let cluster = private_cluster();
    let (node, images) = (&cluster.nodes[0], storage(&cluster, "loop"));
    node.run(
        "truncate -s 400M disk.img; mkfs.xfs -q disk.img; mkdir loop; mount -o loop disk.img loop",
    );
    // Sparse images are reflinks, and reserved ones go through the copier.
    for sparse in ["true", "false"] {
        let source =
            images.claim_of_class(sparse, json!({"parameters": {"sparse": sparse}}), "16Mi");
        source.bind();
        let pod = source.run_on(0, sparse);
        pod.exec(FILL);
        let spec = json!({"storageClassName": sparse, "accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "16Mi"}}});
        let clone = images.claim(&format!("{sparse}-clone"), "node1", clone_of(sparse, spec));
        assert_eq!(clone.read_on(0, SHOW), pod.exec(SHOW));
        assert_eq!(
            fs::read_to_string(freezer(&pod)).unwrap() == "THAWED",
            sparse == "false"
        );
        pod.end();
    }
}

#[test]
fn with_no_pause_or_a_writer_on_another_node_the_copy_waits_and_says_so() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({}));
    storage.class(
        "never",
        json!({"parameters": {"flexor.dev/max-pause-seconds": " 0"}}),
    );
    storage.class(
        "share",
        json!({"parameters": {"flexor.dev/topology-key": ""}}),
    );
    let source = storage.claim(
        "source",
        "node1",
        json!({"spec": {"storageClassName": "never"}}),
    );
    source.bind();
    let pod = source.run_on(0, "user");
    let clone = storage.claim("clone", "node2", clone_of("source", json!({})));
    clone.event("Copying: node1: Waits for the pod user to end");
    pod.exec("echo last >data/file");
    pod.end();
    assert_eq!(clone.read_on(1, "cat data/file"), "last");
    assert_eq!(fs::read_to_string(freezer(&pod)).unwrap(), "NEVER FROZEN");

    let share = storage.claim(
        "share",
        "node1",
        json!({"spec": {"storageClassName": "share", "accessModes": ["ReadWriteMany"]}}),
    );
    share.bind();
    let [_one, other] = [0, 1].map(|node| share.run_on(node, &format!("user{node}")));
    let clone = storage.claim("second", "node2", clone_of("share", json!({})));
    clone.event("The copy waits, since a pod on node2 can write to the source");
    other.exec("echo last >data/file");
    other.end();
    assert_eq!(clone.read_on(1, "cat data/file"), "last");
}

#[test]
fn a_volume_under_the_copier_is_not_attached_elsewhere() {
    let cluster = private_cluster();
    let storage = folders(&cluster, "store", json!({}), json!({"topologyKey": null}));
    let source = storage.bound("source");
    storage.set("hold-mount-node1", true);
    let clone = storage.claim("clone", "node1", clone_of("source", json!({})));
    becomes(|| storage.driver.home("holding-node1").exists(), true);
    let pod = cluster.launch_with(1, "user", &[claimed("data", &source.volume)], json!({}));
    pod.event("the volume is being copied on node1");
    storage.set("hold-mount-node1", false);
    clone.bind();
    pod.running();
}

#[test]
fn two_copies_never_attach_their_source_to_two_nodes() {
    let cluster = private_cluster();
    let commands = json!({
        "provision": r#"cd @HOME@; truncate -s 8M "$FLEXOR_VOLUME""#,
        "attach": r#"cd @HOME@; echo "$FLEXOR_VOLUME $NODE" >>attached; while [ -e "hold-$FLEXOR_CLAIM" ]; do sleep 0.02; done
            echo "device=$PWD/$FLEXOR_VOLUME" >"$FLEXOR_OUTPUT""#,
        "clone": null,
        "mount": null,
    });
    let storage = Storage::with(
        &cluster,
        "disks",
        commands,
        json!({"topologyKey": null}),
        json!({}),
    );
    let source = storage.bound("source");
    let attached = || {
        Vec::from_iter(
            storage
                .driver
                .read("attached")
                .lines()
                .filter_map(|own| Some(own.strip_prefix(&source.volume)?.to_owned())),
        )
    };
    storage.set("hold-source", true);
    let first = storage.claim("first", "node1", clone_of("source", json!({})));
    becomes(attached, [" node1"]);
    let second = storage.claim("second", "node2", clone_of("source", json!({})));
    becomes(|| second.attempt().is_object(), true);
    storage.set("hold-source", false);
    [first, second].iter().for_each(|own| drop(own.bind()));
    assert!(attached().iter().all(|own| own == " node1"));
}
