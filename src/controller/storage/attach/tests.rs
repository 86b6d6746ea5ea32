//! These tests run the attach planner against a simulated cluster of two nodes.

use std::{collections::BTreeMap, sync::Arc};

use flexor_api::{
    Capabilities, ClaimUse, DETACH_FINALIZER, DriverReport, FlexNode, OperationResult,
    STOPPED_ANNOTATION,
};
use serde_json::{Value, from_value, json};

use super::*;
use crate::controller::storage::{holders::VOLUME_ANNOTATION, routes::Requests};

const RWO: &str = "ReadWriteOnce";
const ROX: &str = "ReadOnlyMany";
const RWX: &str = "ReadWriteMany";
/// Whether a node has a reader, and whether it has a writer.
type Users = (bool, bool);
const READER: Users = (true, false);
const WRITER: Users = (false, true);
const NODES: [&str; 2] = ["one", "two"];

fn object<K: serde::de::DeserializeOwned>(name: &str, mut value: Value) -> (String, Arc<K>) {
    value["metadata"] = json!({"name": name});
    (name.to_owned(), Arc::new(from_value(value).unwrap()))
}

/// A cluster of two nodes. Each has a new attachment of the same disk, through a separate
/// PersistentVolume.
struct Cluster {
    snapshot: Snapshot,
    users: BTreeMap<&'static str, Users>,
    /// Each call that a node has made, such as `Attach one ro`.
    calls: Vec<String>,
    /// A node whose agent does not answer.
    silent: Option<&'static str>,
}

impl Cluster {
    fn new(offered: &[&str], asked: &[&str], attach: bool, users: [Users; 2]) -> Self {
        let drivers = [object(
            "d",
            json!({"spec": {"driver": "a/b", "source": {}}}),
        )]
        .into();
        let mut cluster = Self {
            snapshot: Snapshot {
                drivers,
                ..Default::default()
            },
            users: [].into(),
            calls: vec![],
            silent: None,
        };
        for (name, users) in NODES.into_iter().zip(users) {
            let snapshot = &mut cluster.snapshot;
            let csi = json!({"driver": "", "volumeHandle": "disk", "volumeAttributes": {"flexor.dev/driver": "a/b"}});
            let volume = json!({"accessModes": offered, "csi": csi, "claimRef": {"namespace": "n", "name": "c"}});
            snapshot
                .volumes
                .extend([object(name, json!({"spec": volume}))]);
            snapshot
                .claims
                .extend([object("n/c", json!({"spec": {"accessModes": asked}}))]);
            let attachment =
                json!({"attacher": "", "nodeName": name, "source": {"persistentVolumeName": name}});
            snapshot
                .attachments
                .extend([object(name, json!({"spec": attachment}))]);
            snapshot.nodes.extend([object(
                name,
                json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
            )]);
            let (_, mut node) = object::<FlexNode>(
                name,
                json!({"spec": {"drivers": [{"name": "d", "driver": "a/b", "revision": "1"}]}}),
            );
            Arc::make_mut(&mut node)
                .status
                .get_or_insert_default()
                .drivers
                .push(DriverReport {
                    driver: "a/b".into(),
                    revision: Some("1".into()),
                    capabilities: Some(Capabilities {
                        attach,
                        ..Default::default()
                    }),
                    ..Default::default()
                });
            snapshot.flex_nodes.insert(name.into(), node);
            cluster.set_users(name, users);
            cluster.perform(name, Requests::default());
        }
        cluster
    }

    fn set_users(&mut self, node: &'static str, users: Users) {
        self.users.insert(node, users);
    }

    /// Applies the planned steps until nothing changes. Every driver call of the simulated agents
    /// succeeds.
    fn settle(&mut self) {
        for _ in 0..20 {
            let (mut routes, before) = (Routes::default(), self.snapshot.flex_nodes.clone());
            let (mut attachments, mut volumes) = (
                self.snapshot.attachments.clone(),
                self.snapshot.volumes.clone(),
            );
            let steps = plan(&self.snapshot, &mut routes);
            let has_steps = steps
                .iter()
                .any(|step| !matches!(step, AttachStep::Held(..)));
            for step in steps {
                let mut edit = |old: &VolumeAttachment, edit: &dyn Fn(&mut VolumeAttachment)| {
                    edit(Arc::make_mut(attachments.get_mut(&old.name_any()).unwrap()));
                };
                match step {
                    AttachStep::Begin(old, volume, access) => edit(old, &|new| {
                        new.finalizers_mut().push(DETACH_FINALIZER.into());
                        new.annotations_mut()
                            .insert(VOLUME_ANNOTATION.into(), json!(volume).to_string());
                        new.annotations_mut()
                            .insert(ACCESS_ANNOTATION.into(), access.unwrap().name().into());
                    }),
                    AttachStep::Report(old, status) => {
                        edit(old, &|new| new.status = Some(status.clone()))
                    }
                    AttachStep::Release(old) => edit(old, &|new| new.finalizers_mut().clear()),
                    AttachStep::MarkStopped(old, reason) => edit(old, &|new| {
                        new.annotations_mut().remove(STOPPED_ANNOTATION);
                        new.annotations_mut().extend(
                            reason.map(|reason| (STOPPED_ANNOTATION.into(), reason.into())),
                        );
                    }),
                    AttachStep::Held(..) => {}
                    AttachStep::Annotate(old, key, value) => {
                        let volume = Arc::make_mut(volumes.get_mut(&old.name_any()).unwrap());
                        match value {
                            Some(value) => {
                                volume.annotations_mut().insert(key.into(), value.into())
                            }
                            None => volume.annotations_mut().remove(key),
                        };
                    }
                }
            }
            (self.snapshot.attachments, self.snapshot.volumes) = (attachments, volumes);
            NODES
                .iter()
                .for_each(|node| self.perform(node, routes.0.remove(*node).unwrap_or_default()));
            if !has_steps && self.snapshot.flex_nodes == before {
                return;
            }
        }
        panic!("the attachments do not settle");
    }

    fn perform(&mut self, name: &str, Requests { operations, claims }: Requests) {
        if self.silent == Some(name) {
            return;
        }
        let node = Arc::make_mut(self.snapshot.flex_nodes.get_mut(name).unwrap());
        for Operation { action, volume, .. } in operations
            .iter()
            .filter(|own| node.result_of(&own.id).is_none())
        {
            let last = volume
                .options
                .get(LAST_NODE_OPTION)
                .map(|node| format!(" after {node}"));
            let mode = if volume.read_only { "ro" } else { "rw" };
            self.calls.push(format!(
                "{action:?} {name} {mode}{}",
                last.unwrap_or_default()
            ));
        }
        let done = |own: Operation| OperationResult {
            id: own.id,
            done: true,
            ..Default::default()
        };
        let status = node.status.get_or_insert_default();
        status.operations = operations.into_iter().map(done).collect();
        let (has_reader, has_writer) = self.users[name];
        let uses = claims.into_iter().map(|claim| ClaimUse {
            claim,
            has_reader,
            has_writer,
        });
        status.claims = uses.filter(|_| has_reader || has_writer).collect();
    }

    fn accesses(&mut self) -> [Option<Access>; 2] {
        self.settle();
        let access = |attachment: &VolumeAttachment| {
            metadata_of(attachment)
                .filter(|_| is_attached(attachment))?
                .access
        };
        NODES.map(|name| access(self.snapshot.attachments.get(name)?))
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
    unclaimed.snapshot.claims.clear();
    assert_eq!(unclaimed.accesses(), [None; 2]);
}

#[test]
fn a_node_switches_from_readers_to_a_writer_after_other_nodes_detach() {
    for attach in [true, false] {
        let mut cluster = Cluster::new(&[RWO, ROX], &[RWO, ROX], attach, [READER; 2]);
        cluster.settle();
        cluster.set_users("one", (true, true));
        assert_eq!(cluster.accesses(), [Some(Access::ReadersOnly); 2]);
        cluster.set_users("one", WRITER);
        assert_eq!(cluster.accesses(), [None, Some(Access::ReadersOnly)]);
        cluster.snapshot.attachments.remove("two");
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
        let volume = json!(reference(&cluster.snapshot.volumes["one"]).unwrap()).to_string();
        let old = Arc::make_mut(cluster.snapshot.attachments.get_mut("one").unwrap());
        old.finalizers_mut().push(DETACH_FINALIZER.into());
        old.annotations_mut()
            .insert(VOLUME_ANNOTATION.into(), volume);
        let status = json!({"attached": true, "attachmentMetadata": {"device": "/dev/a", "readOnly": "false"}});
        old.status = from_value(status.clone()).unwrap();
        assert_eq!(cluster.accesses()[1], expected, "{asked:?}");
        assert_eq!(json!(cluster.snapshot.attachments["one"].status), status);
        assert_eq!(
            cluster.snapshot.volumes["one"].annotations()[LAST_NODE_ANNOTATION],
            "one"
        );
    }
}

fn lost() -> Value {
    json!({"status": {"volumesInUse": ["disk"]}})
}

fn ready(handles: &[&str]) -> Value {
    json!({"status": {"volumesInUse": handles, "conditions": [{"type": "Ready", "status": "True"}]}})
}

/// Lets the node `one` mount the volume, and then deletes its attachment as Kubernetes does for a lost node.
/// `two` asks for the volume only after `one` has been in each of the states. Returns whether it gets it.
fn second_node_gets_volume(mut cluster: Cluster, states: &[Value]) -> bool {
    let second = cluster.snapshot.attachments.remove_entry("two");
    cluster
        .snapshot
        .nodes
        .extend([object("one", ready(&["disk"]))]);
    cluster.settle();
    assert!(is_attached(
        &cluster.snapshot.attachments.remove("one").unwrap()
    ));
    for state in states {
        cluster
            .snapshot
            .nodes
            .extend([object("one", state.clone())]);
        cluster.settle();
    }
    cluster.snapshot.attachments.extend(second);
    cluster.settle();
    is_attached(&cluster.snapshot.attachments["two"])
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
        cluster.snapshot.attachments.remove("one");
        cluster.snapshot.nodes.extend([object("one", lost())]);
        cluster.settle();
        assert!(is_attached(&cluster.snapshot.attachments["two"]));
    }
}

#[test]
fn a_writer_gets_the_volume_only_after_it_is_recorded() {
    let mut cluster = Cluster::new(&[RWO], &[RWO], false, [WRITER; 2]);
    cluster.snapshot.attachments.remove("two");
    let steps = plan(&cluster.snapshot, &mut Routes::default());
    let is_record = |step: &AttachStep| matches!(step, AttachStep::Annotate(_, _, Some("one")));
    assert!(!steps.is_empty() && steps.iter().all(is_record));
    cluster.settle();
    assert!(is_attached(&cluster.snapshot.attachments["one"]));
}

/// Gives `one` the volume, takes it through the states, deletes the Node, and then its attachment as Kubernetes does.
/// Returns the cluster, in which `two` asks for the volume.
fn after_deleting_the_node(attaches: bool, states: &[Value], detaches_first: bool) -> Cluster {
    let mut cluster = Cluster::new(&[RWO], &[RWO], attaches, [WRITER; 2]);
    let second = cluster.snapshot.attachments.remove_entry("two");
    cluster
        .snapshot
        .nodes
        .extend([object("one", ready(&["disk"]))]);
    cluster.snapshot.reachable.insert("two".into());
    cluster.settle();
    let delete_attachment = |cluster: &mut Cluster| match attaches {
        true => {
            cluster.attachment("one").metadata.deletion_timestamp = Some(Time(Timestamp::now()))
        }
        false => drop(cluster.snapshot.attachments.remove("one")),
    };
    // The node makes no more calls.
    cluster.silent = Some("one");
    if detaches_first {
        delete_attachment(&mut cluster);
    }
    for state in states {
        cluster
            .snapshot
            .nodes
            .extend([object("one", state.clone())]);
        cluster.settle();
    }
    cluster.snapshot.nodes.remove("one");
    cluster.settle();
    if !detaches_first {
        delete_attachment(&mut cluster);
    }
    cluster.snapshot.attachments.extend(second);
    cluster
}

impl Cluster {
    fn attachment(&mut self, name: &str) -> &mut VolumeAttachment {
        Arc::make_mut(self.snapshot.attachments.get_mut(name).unwrap())
    }

    fn has_moved(&mut self) -> bool {
        self.settle();
        let is_gone = |own: &VolumeAttachment| {
            own.metadata.deletion_timestamp.is_some() && own.finalizers().is_empty()
        };
        self.snapshot.attachments.retain(|_, own| !is_gone(own));
        self.settle();
        is_attached(&self.snapshot.attachments["two"])
    }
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
            let steps = plan(&cluster.snapshot, &mut Routes::default());
            assert_eq!(
                steps
                    .iter()
                    .any(|step| matches!(step, AttachStep::Held(_, "one"))),
                !expected
            );
        }
    }
}

#[test]
fn a_release_or_storage_that_fences_frees_the_volume_of_a_deleted_node() {
    for attaches in [false, true] {
        let mut fenced = after_deleting_the_node(attaches, &[], false);
        Arc::make_mut(fenced.snapshot.drivers.get_mut("d").unwrap())
            .spec
            .self_fencing = true;
        assert!(fenced.has_moved());

        let mut released = after_deleting_the_node(attaches, &[], false);
        assert!(!released.has_moved());
        assert!(
            json!(released.attachment("two").status)
                .to_string()
                .contains("kubectl flexor release --node one")
        );
        match attaches {
            true => drop(
                released
                    .attachment("one")
                    .annotations_mut()
                    .insert(STOPPED_ANNOTATION.into(), "released".into()),
            ),
            false => (released.snapshot.volumes.values_mut())
                .for_each(|own| Arc::make_mut(own).annotations_mut().clear()),
        }
        assert!(released.has_moved());
    }
}
