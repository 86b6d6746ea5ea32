//! Finds data that depends on one node, and volumes that wait for a person. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{DETACH_FINALIZER, OUT_OF_SERVICE, STOPPED_ANNOTATION, WRITER_NODE_ANNOTATION};
use k8s_openapi::{
    api::core::v1::{Node, PersistentVolume},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;

use super::{facts::Facts, report::Findings};
use crate::{
    snapshots::LocalSnapshot,
    storage::{Homes, has_delete_policy, is_released, kept_until},
};

/// A released volume is normally deleted within this time.
const SLOW_DELETION: SignedDuration = SignedDuration::from_mins(2);

type Nodes<'a> = BTreeMap<&'a str, &'a Node>;

pub fn check(facts: &Facts, found: &mut Findings) {
    let nodes = Nodes::from_iter(
        (facts.machines.iter()).filter_map(|node| Some((node.metadata.name.as_deref()?, node))),
    );
    local_volumes(facts, &nodes, found);
    local_snapshots(facts, &nodes, found);
    held_volumes(facts, &nodes, found);
    (facts.storage.volumes.iter()).for_each(|volume| released_volume(facts, volume, found));
}

fn object(volume: &PersistentVolume) -> String {
    format!("persistentvolume/{}", volume.name_any())
}

fn local_volumes(facts: &Facts, nodes: &Nodes, found: &mut Findings) {
    let (homes, mut by_node) = (Homes::of(&facts.machines), BTreeMap::<_, Vec<_>>::new());
    for volume in &facts.storage.volumes {
        if let Some(node) = homes.node_of(volume) {
            by_node.entry(node).or_default().push(volume);
        }
    }
    for (name, volumes) in &by_node {
        let name = name.as_str();
        let count = match volumes.len() {
            1 => "1 volume".to_owned(),
            count => format!("{count} volumes"),
        };
        let spec = nodes
            .get(name)
            .map(|node| node.spec.clone().unwrap_or_default());
        let is_tainted = |key| {
            spec.iter()
                .flat_map(|spec| spec.taints.iter().flatten())
                .any(|taint| taint.key == key)
        };
        for volume in volumes
            .iter()
            .filter(|_| spec.is_none() || is_tainted(OUT_OF_SERVICE))
        {
            let problem = format!("Its data is only on {name}, which is gone");
            found.error(object(volume), problem, "Bring that node back under its name, or give the volume up: delete its claim, and then the PersistentVolume");
        }
        match &spec {
            Some(spec) if spec.unschedulable == Some(true) => found.warning(
                format!("node/{name}"),
                format!("It is cordoned, and has the only copy of {count}, such as {}", volumes[0].name_any()),
                format!("Do not delete the node until kubectl flexor evacuate {name} has moved that data"),
            ),
            Some(_) => found.note(format!("node/{name}"), format!("It has the only copy of {count}")),
            None => {}
        }
    }
}

fn local_snapshots(facts: &Facts, nodes: &Nodes, found: &mut Findings) {
    for LocalSnapshot { object, node } in &facts.snapshots {
        let place = format!("Its data is only on {node}");
        match nodes.get(&**node).map(|own| own.spec.as_ref().and_then(|spec| spec.unschedulable)) {
            None => found.warning(object, format!("{place}, which is gone"), "Bring that node back under its name, or delete the snapshot"),
            Some(Some(true)) => found.warning(object, format!("{place}, which is cordoned"), "Before you delete that node, take a new snapshot, or restore this one into a claim"),
            Some(_) => found.note(object, place),
        }
    }
}

fn held_volumes(facts: &Facts, nodes: &Nodes, found: &mut Findings) {
    let attached = facts.storage.attachments.iter().filter_map(|own| {
        let is_held = own.finalizers().iter().any(|name| name == DETACH_FINALIZER)
            && !own.annotations().contains_key(STOPPED_ANNOTATION);
        Some((
            own.spec
                .source
                .persistent_volume_name
                .clone()
                .filter(|_| is_held)?,
            &own.spec.node_name,
        ))
    });
    let written = (facts.storage.volumes.iter()).filter_map(|own| {
        Some((
            own.name_any(),
            own.annotations().get(WRITER_NODE_ANNOTATION)?,
        ))
    });
    let shared = (facts.storage.uses.iter()).map(|own| (own.spec.volume.clone(), &own.spec.node));
    for (volume, node) in attached
        .chain(written)
        .chain(shared)
        .filter(|(_, node)| !nodes.contains_key(node.as_str()))
    {
        found.error(
            format!("persistentvolume/{volume}"),
            format!("The deleted Node {node} may still write to it"),
            format!("When that machine is off, run kubectl flexor release --node {node}"),
        );
    }
}

fn released_volume(facts: &Facts, volume: &PersistentVolume, found: &mut Findings) {
    let Some(status) = volume.status.as_ref().filter(|_| is_released(volume)) else {
        return;
    };
    let kept = kept_until(volume).filter(|end| *end < Timestamp::MAX);
    let since = kept.or(status
        .last_phase_transition_time
        .as_ref()
        .map(|time| time.0));
    if !has_delete_policy(volume) {
        found.note(
            object(volume),
            "It is Released, and stays because it is static or has the policy Retain",
        );
    } else if kept.is_some_and(|end| facts.now < end) {
        found.note(
            object(volume),
            "It is Released, and kept for kubectl flexor undelete",
        );
    } else if since.is_none_or(|since| facts.now.duration_since(since) > SLOW_DELETION) {
        found.warning(
            object(volume),
            "It is Released, and its storage is not deleted",
            "Its events say why: see kubectl describe pv",
        );
    }
}

#[cfg(test)]
mod tests {
    use flexor_api::{HOME_NODE_ANNOTATION, HOSTNAME_LABEL};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn data_on_a_cordoned_or_deleted_node_is_named() {
        let mut facts = Facts::default();
        for (name, is_cordoned) in [("busy", false), ("drained", true)] {
            let node = json!({"metadata": {"name": name, "labels": {HOSTNAME_LABEL: format!("{name}.example")}}, "spec": {"unschedulable": is_cordoned}});
            facts.machines.push(from_value(node).unwrap());
        }
        let term = json!({"matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "In", "values": ["drained.example"]}]});
        for volume in [
            json!({"metadata": {"name": "a", "annotations": {HOME_NODE_ANNOTATION: "busy"}}}),
            json!({"metadata": {"name": "b", "annotations": {HOME_NODE_ANNOTATION: "drained"}}}),
            json!({"metadata": {"name": "c"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}),
            json!({"metadata": {"name": "d", "annotations": {HOME_NODE_ANNOTATION: "deleted"}}}),
            json!({"metadata": {"name": "e", "annotations": {WRITER_NODE_ANNOTATION: "deleted"}}}),
            json!({"metadata": {"name": "f", "annotations": {WRITER_NODE_ANNOTATION: "busy"}}, "status": {"phase": "Released"}}),
        ] {
            facts.storage.volumes.push(from_value(volume).unwrap());
        }
        facts.snapshots = Vec::from(["busy", "drained", "deleted"].map(|node| LocalSnapshot {
            object: "snapshot".to_owned(),
            node: node.to_owned(),
        }));
        let mut found = Findings::default();
        check(&facts, &mut found);
        let line = |own: &serde_json::Value| {
            format!("{} {} {}", own["level"], own["objects"][0], own["problem"]).replace('"', "")
        };
        assert_eq!(
            Vec::from_iter(json!(found).as_array().unwrap().iter().map(line)),
            [
                "Note node/busy It has the only copy of 1 volume",
                "Error persistentvolume/d Its data is only on deleted, which is gone",
                "Warning node/drained It is cordoned, and has the only copy of 2 volumes, such as b",
                "Note snapshot Its data is only on busy",
                "Warning snapshot Its data is only on drained, which is cordoned",
                "Warning snapshot Its data is only on deleted, which is gone",
                "Error persistentvolume/e The deleted Node deleted may still write to it",
                "Note persistentvolume/f It is Released, and stays because it is static or has the policy Retain",
            ]
        );
    }
}
