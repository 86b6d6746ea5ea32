//! These tests run the attach planner against a simulated cluster of two nodes.

use std::{collections::BTreeMap, time::Instant};

use flexor_api::{
    Access, Action, DETACH_FINALIZER, FlexTaskSpec, ISSUED_ANNOTATION, LAST_NODE_ANNOTATION,
    LAST_NODE_OPTION, OUT_OF_SERVICE, STOPPED_ANNOTATION,
};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

use super::{
    holders::{is_attached, metadata_of},
    step::{AttachStep, Planner},
};
use crate::controller::{
    cache::Snapshot,
    keys::Job,
    objects::{ACCESS_ANNOTATION, VOLUME_ANNOTATION, reference},
    planner::Shared,
};

const RWO: &str = "ReadWriteOnce";
const ROX: &str = "ReadOnlyMany";
const RWX: &str = "ReadWriteMany";
/// Whether a node has a reader, and whether it has a writer.
type Users = (bool, bool);
const READER: Users = (true, false);
const WRITER: Users = (false, true);
const NODES: [&str; 2] = ["one", "two"];

/// A cluster of two nodes. Each has a new attachment of the same disk, through a separate
/// PersistentVolume.
#[derive(Default)]
struct Cluster {
    /// By `kind/name`.
    objects: BTreeMap<String, Value>,
    users: BTreeMap<&'static str, Users>,
    /// Each call that a node has made, such as `Attach one ro`.
    calls: Vec<String>,
    /// A node whose agent does not answer.
    silent: Option<&'static str>,
    /// Whether the last plan has said that a deleted Node keeps the volume.
    is_held: bool,
}

impl Cluster {
    fn new(offered: &[&str], asked: &[&str], attach: bool, users: [Users; 2]) -> Self {
        let mut cluster = Self {
            users: NODES.into_iter().zip(users).collect(),
            ..Self::default()
        };
        cluster.put(
            "drivers/d",
            json!({"spec": {"driver": "a/b", "source": {}}}),
        );
        cluster.put(
            "claims/c",
            json!({"metadata": {"namespace": "n"}, "spec": {"accessModes": asked}}),
        );
        for name in NODES {
            let csi = json!({"driver": "flex.flexor.dev", "volumeHandle": "disk", "volumeAttributes": {"flexor.dev/driver": "a/b"}});
            let volume = json!({"accessModes": offered, "csi": csi, "claimRef": {"namespace": "n", "name": "c"}});
            cluster.put(&format!("volumes/{name}"), json!({"spec": volume}));
            let attachment = json!({"attacher": "flex.flexor.dev", "nodeName": name, "source": {"persistentVolumeName": name}});
            cluster.put(&format!("attachments/{name}"), json!({"spec": attachment}));
            cluster.put(&format!("nodes/{name}"), ready(&[]));
            cluster.put(
                &format!("agents/{name}"),
                json!({"spec": {"nodeName": name}, "status": ready(&[])["status"]}),
            );
            let capabilities = flexor_api::Capabilities {
                attach,
                ..Default::default()
            };
            let report = flexor_api::DriverReport {
                driver: "a/b".into(),
                revision: Some("1".into()),
                capabilities: Some(capabilities),
                ..Default::default()
            };
            let status = flexor_api::FlexNodeStatus {
                drivers: vec![report],
                ..Default::default()
            };
            let grant = json!({"name": "d", "driver": "a/b", "revision": "1"});
            cluster.put(
                &format!("flex_nodes/{name}"),
                json!({"spec": {"drivers": [grant]}, "status": status}),
            );
        }
        cluster
    }

    fn put(&mut self, path: &str, mut object: Value) {
        let name = path.split_once('/').unwrap().1;
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"name": name, "uid": name}}),
        );
        self.objects.insert(path.to_owned(), object);
    }

    fn edit(&mut self, path: &str, patch: Value) {
        json_patch::merge(self.objects.get_mut(path).unwrap(), &patch);
    }

    fn take(&mut self, path: &str) -> Value {
        self.objects.remove(path).unwrap()
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot::of(|kind| {
            let own = self
                .objects
                .iter()
                .filter(|(path, _)| path.split('/').next() == Some(kind));
            own.map(|(_, object)| object.clone()).collect()
        })
    }

    /// Makes one plan and its writes. Returns whether anything has changed.
    fn step(&mut self) -> bool {
        let (snapshot, shared, before) = (self.snapshot(), Shared::default(), self.objects.clone());
        let mut planner = Planner::new(
            &Job::Attach.key("disk"),
            &snapshot,
            &shared,
            Default::default(),
            Instant::now(),
        );
        super::plan(&mut planner, "disk");
        self.is_held = !planner.events.is_empty();
        let annotations = |values: Value| json!({"metadata": {"annotations": values}});
        for step in planner.steps {
            let (attachment, patch) = match step {
                AttachStep::Begin(own, volume, access) => {
                    let values = json!({VOLUME_ANNOTATION: json!(volume).to_string(), ACCESS_ANNOTATION: access.unwrap().name()});
                    (
                        own,
                        json!({"metadata": {"annotations": values, "finalizers": [DETACH_FINALIZER]}}),
                    )
                }
                AttachStep::Report(own, status) => {
                    self.edit(
                        &format!("attachments/{}", own.name_any()),
                        json!({"status": null}),
                    );
                    (own, json!({"status": status}))
                }
                AttachStep::Release(own) => (own, json!({"metadata": {"finalizers": null}})),
                AttachStep::MarkStopped(own, reason) => {
                    (own, annotations(json!({STOPPED_ANNOTATION: reason})))
                }
                AttachStep::Annotate(volume, key, value) => {
                    self.edit(
                        &format!("volumes/{}", volume.name()),
                        annotations(json!({key: value})),
                    );
                    continue;
                }
            };
            self.edit(&format!("attachments/{}", attachment.name_any()), patch);
        }
        for task in planner.board.withdrawn() {
            self.take(&format!("tasks/{}", task.name_any()));
        }
        for (name, spec) in planner.board.started() {
            self.put(
                &format!("tasks/{name}"),
                json!({"metadata": {"annotations": {ISSUED_ANNOTATION: name}}, "spec": spec}),
            );
        }
        self.play_agents();
        self.objects != before
    }

    /// Every driver call succeeds.
    fn play_agents(&mut self) {
        for (_, task) in self
            .objects
            .iter_mut()
            .filter(|(path, _)| path.starts_with("tasks/"))
        {
            let FlexTaskSpec {
                node,
                action,
                volume,
                ..
            } = from_value(task["spec"].clone()).unwrap();
            if action == Action::ReportUse {
                let (has_reader, has_writer) = self.users[&*node];
                let used = (has_reader || has_writer)
                    .then(|| json!({"hasReader": has_reader, "hasWriter": has_writer}));
                task["status"] = json!({"phase": "Running", "claimUse": used});
            } else if self.silent != Some(&node) && task["status"].is_null() {
                let last =
                    (volume.options.get(LAST_NODE_OPTION)).map(|node| format!(" after {node}"));
                let mode = if volume.read_only { "ro" } else { "rw" };
                self.calls.push(format!(
                    "{action:?} {node} {mode}{}",
                    last.unwrap_or_default()
                ));
                task["status"] = json!({"phase": "Succeeded"});
            }
        }
    }

    fn settle(&mut self) {
        assert!(
            (0..20).any(|_| !self.step()),
            "the attachments do not settle"
        );
    }

    fn is_attached(&self, name: &str) -> bool {
        is_attached(self.snapshot().attachments.get(name).unwrap())
    }

    fn accesses(&mut self) -> [Option<Access>; 2] {
        self.settle();
        let snapshot = self.snapshot();
        NODES.map(|name| {
            metadata_of(
                snapshot
                    .attachments
                    .get(name)
                    .filter(|own| is_attached(own))?,
            )?
            .access
        })
    }

    fn has_moved(&mut self) -> bool {
        self.settle();
        self.objects.retain(|_, own| {
            own["metadata"]["deletionTimestamp"].is_null()
                || own["metadata"]["finalizers"].is_array()
        });
        self.settle();
        self.is_attached("two")
    }
}

#[test]
fn the_claims_access_modes_decide_access_regardless_of_their_order() {
    let [write, read, readers] = [Access::Write, Access::Read, Access::ReadersOnly].map(Some);
    let all = [RWO, ROX, RWX];
    for (offered, asked, users, expected) in [
        (&[RWO][..], &[RWO][..], [WRITER; 2], [write, None]),
        (
            &["ReadWriteOncePod"],
            &["ReadWriteOncePod"],
            [READER; 2],
            [write, None],
        ),
        (&[RWX], &[RWX], [WRITER; 2], [write, write]),
        (&[RWO, ROX], &[RWO], [WRITER, READER], [write, None]),
        (&[RWO, ROX], &[ROX], [WRITER; 2], [read, read]),
        (&all, &[ROX, RWX], [WRITER, READER], [write, write]),
        (&[RWO, ROX], &[RWO, ROX], [WRITER; 2], [write, None]),
        (&[RWO, ROX], &[RWO, ROX], [WRITER, READER], [write, None]),
        (&[RWO, ROX], &[RWO, ROX], [READER, WRITER], [readers, None]),
        (&[RWO, ROX], &[RWO, ROX], [READER; 2], [readers, readers]),
        (
            &[RWO, ROX],
            &[RWO, ROX],
            [(false, false), READER],
            [None, readers],
        ),
    ] {
        let reversed = |modes: &[&'static str]| modes.iter().rev().copied().collect::<Vec<_>>();
        for attach in [true, false] {
            for (offered, asked) in [(offered, asked), (&reversed(offered), &reversed(asked))] {
                assert_eq!(
                    Cluster::new(offered, asked, attach, users).accesses(),
                    expected,
                    "{offered:?} {asked:?} {attach}"
                );
            }
        }
    }
    // Only a shared filesystem is safe on many nodes when its claim does not request that.
    assert_eq!(
        Cluster::new(&all, &[RWO], true, [WRITER; 2]).accesses(),
        [write, None]
    );
    assert_eq!(
        Cluster::new(&all, &[RWO], false, [WRITER; 2]).accesses(),
        [write, write]
    );
}

#[test]
fn a_missing_claim_blocks_attach() {
    let mut unclaimed = Cluster::new(&[RWO, ROX], &[ROX], true, [READER; 2]);
    unclaimed.take("claims/c");
    assert_eq!(unclaimed.accesses(), [None; 2]);
}

#[test]
fn a_node_switches_from_readers_to_a_writer_after_other_nodes_detach() {
    for attach in [true, false] {
        let mut cluster = Cluster::new(&[RWO, ROX], &[RWO, ROX], attach, [READER; 2]);
        cluster.settle();
        cluster.users.insert("one", (true, true));
        assert_eq!(cluster.accesses(), [Some(Access::ReadersOnly); 2]);
        cluster.users.insert("one", WRITER);
        assert_eq!(cluster.accesses(), [None, Some(Access::ReadersOnly)]);
        cluster.take("attachments/two");
        assert_eq!(cluster.accesses(), [Some(Access::Write), None]);
        let calls = "Attach one ro, Attach two ro, Detach one ro, Attach one rw after one";
        assert_eq!(cluster.calls.join(", "), if attach { calls } else { "" });
    }
}

#[test]
fn an_attachment_of_the_first_release_is_left_as_it_is_and_blocks_only_if_it_has_a_writer() {
    for (asked, user, expected) in [
        (&[ROX][..], WRITER, Some(Access::Read)),
        (&[RWO, ROX], READER, Some(Access::ReadersOnly)),
        (&[RWO, ROX], WRITER, None),
    ] {
        let mut cluster = Cluster::new(&[RWO, ROX], asked, true, [user, READER]);
        let volume =
            json!(reference(cluster.snapshot().volumes.get("one").unwrap()).unwrap()).to_string();
        let metadata =
            json!({"finalizers": [DETACH_FINALIZER], "annotations": {VOLUME_ANNOTATION: volume}});
        let status = json!({"attached": true, "attachmentMetadata": {"device": "/dev/a", "readOnly": "false"}});
        cluster.edit(
            "attachments/one",
            json!({"metadata": metadata, "status": status}),
        );
        assert_eq!(cluster.accesses()[1], expected, "{asked:?}");
        assert_eq!(cluster.objects["attachments/one"]["status"], status);
        assert_eq!(
            cluster.objects["volumes/one"]["metadata"]["annotations"][LAST_NODE_ANNOTATION],
            "one"
        );
    }
}

fn lost() -> Value {
    json!({"status": {"volumesInUse": ready(&["disk"])["status"]["volumesInUse"]}})
}

fn ready(handles: &[&str]) -> Value {
    let handles = Vec::from_iter(
        handles
            .iter()
            .map(|own| format!("kubernetes.io/csi/flex.flexor.dev^{own}")),
    );
    json!({"status": {"volumesInUse": handles, "conditions": [{"type": "Ready", "status": "True"}]}})
}

/// Lets the node `one` mount the volume, and then deletes its attachment as Kubernetes does for a lost node.
/// `two` asks for the volume only after `one` has been in each of the states. Returns whether it gets it.
fn second_node_gets_volume(mut cluster: Cluster, states: &[Value]) -> bool {
    let second = cluster.take("attachments/two");
    cluster.put("nodes/one", ready(&["disk"]));
    cluster.settle();
    assert_eq!(cluster.take("attachments/one")["status"]["attached"], true);
    for state in states {
        cluster.put("nodes/one", state.clone());
        cluster.settle();
    }
    cluster.put("attachments/two", second);
    cluster.settle();
    cluster.is_attached("two")
}

#[test]
fn a_volume_that_is_not_attached_waits_for_a_lost_node_that_may_write_to_it() {
    let mut out_of_service = lost();
    out_of_service["spec"] = json!({"taints": [{"key": OUT_OF_SERVICE}]});
    for (modes, user, states, expected) in [
        (&[RWO][..], WRITER, vec![lost()], false),
        (&[RWO], WRITER, vec![lost(), ready(&["disk"])], false),
        (&[RWO], WRITER, vec![lost(), ready(&["other"])], true),
        (&[RWO], WRITER, vec![lost(), out_of_service], true),
        // The node has unmounted the volume, so it now only waits for it.
        (&[RWO], WRITER, vec![ready(&[]), lost()], true),
        (&[RWX], WRITER, vec![lost()], true),
        (&[RWO, ROX], WRITER, vec![lost()], false),
        (&[RWO, ROX], READER, vec![lost()], true),
    ] {
        let cluster = Cluster::new(modes, modes, false, [user; 2]);
        assert_eq!(
            second_node_gets_volume(cluster, &states),
            expected,
            "{modes:?} {states:?}"
        );
    }
}

#[test]
fn a_node_cannot_hold_back_a_volume_that_it_never_had() {
    for attaches in [false, true] {
        let mut cluster = Cluster::new(&[RWO], &[RWO], attaches, [WRITER; 2]);
        cluster.take("attachments/one");
        cluster.put("nodes/one", lost());
        cluster.settle();
        assert!(cluster.is_attached("two"));
    }
}

#[test]
fn a_writer_gets_the_volume_only_after_it_is_recorded() {
    let mut cluster = Cluster::new(&[RWO], &[RWO], false, [WRITER; 2]);
    cluster.take("attachments/two");
    cluster.step();
    assert_eq!(
        cluster.objects["volumes/one"]["metadata"]["annotations"]
            [flexor_api::WRITER_NODE_ANNOTATION],
        "one"
    );
    assert!(!cluster.is_attached("one"));
    cluster.settle();
    assert!(cluster.is_attached("one"));
}

/// Gives `one` the volume, takes it through the states, deletes the Node, and then its attachment as Kubernetes does.
/// Returns the cluster, in which `two` asks for the volume.
fn after_deleting_the_node(attaches: bool, states: &[Value], detaches_first: bool) -> Cluster {
    let mut cluster = Cluster::new(&[RWO], &[RWO], attaches, [WRITER; 2]);
    let second = cluster.take("attachments/two");
    cluster.put("nodes/one", ready(&["disk"]));
    cluster.settle();
    let delete_attachment = |cluster: &mut Cluster| match attaches {
        true => cluster.edit(
            "attachments/one",
            json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
        ),
        false => drop(cluster.take("attachments/one")),
    };
    // The node makes no more calls.
    cluster.silent = Some("one");
    if detaches_first {
        delete_attachment(&mut cluster);
    }
    for state in states {
        cluster.put("nodes/one", state.clone());
        cluster.settle();
    }
    cluster.take("nodes/one");
    cluster.settle();
    if !detaches_first {
        delete_attachment(&mut cluster);
    }
    cluster.put("attachments/two", second);
    cluster
}

#[test]
fn a_deleted_node_keeps_its_volume_unless_it_was_drained_or_out_of_service() {
    let tainted = |key: &str, mut node: Value| {
        node["spec"] = json!({"taints": [{"key": key}]});
        node
    };
    let cordoned = |handles| tainted("node.kubernetes.io/unschedulable", ready(handles));
    for attaches in [false, true] {
        for (states, detaches_first, expected) in [
            (vec![], false, false),
            (vec![lost()], true, false),
            (vec![cordoned(&["disk"])], false, false),
            (vec![cordoned(&[])], true, true),
            (
                vec![
                    cordoned(&[]),
                    tainted("node.kubernetes.io/unreachable", json!({})),
                ],
                true,
                true,
            ),
            (vec![tainted(OUT_OF_SERVICE, lost())], false, true),
            (
                vec![tainted(OUT_OF_SERVICE, lost()), ready(&["disk"])],
                false,
                false,
            ),
        ] {
            let mut cluster = after_deleting_the_node(attaches, &states, detaches_first);
            assert_eq!(cluster.has_moved(), expected, "{attaches} {states:?}");
            assert_eq!(cluster.is_held, !expected);
        }
    }
}

#[test]
fn a_release_or_storage_that_fences_frees_the_volume_of_a_deleted_node() {
    for attaches in [false, true] {
        let mut fenced = after_deleting_the_node(attaches, &[], false);
        fenced.edit("drivers/d", json!({"spec": {"selfFencing": true}}));
        assert!(fenced.has_moved());

        let mut released = after_deleting_the_node(attaches, &[], false);
        assert!(!released.has_moved());
        assert!(
            released.objects["attachments/two"]["status"]
                .to_string()
                .contains("kubectl flexor release --node one")
        );
        match attaches {
            true => released.edit(
                "attachments/one",
                json!({"metadata": {"annotations": {STOPPED_ANNOTATION: "released"}}}),
            ),
            false => ["volumes/one", "volumes/two"]
                .iter()
                .for_each(|own| released.edit(own, json!({"metadata": {"annotations": null}}))),
        }
        assert!(released.has_moved());
    }
}
