use serde_json::{Value, from_value, json};

use super::*;

/// The node `old` has all the volumes, of 4 bytes each. `bare` has no driver.
fn facts(claims: &[&str], pods: &[(&str, &[&str])], room: [i64; 2]) -> Facts {
    let mut facts = Facts::default();
    for (name, room) in [("old", 99), ("a", room[0]), ("b", room[1]), ("bare", 99)] {
        let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name}, "annotations": {NODE_ANNOTATION: name}});
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"pods": "9"}});
        facts
            .nodes
            .push(from_value(json!({"metadata": metadata, "status": status})).unwrap());
        facts.capacities.push(from_value(json!({"metadata": metadata, "storageClassName": "c", "capacity": room.to_string()})).unwrap());
        let capabilities = flexor_api::Capabilities {
            provision: true,
            ..Default::default()
        };
        let report = json!({"name": "d", "driver": "flexor/local", "observedRevision": "1", "revision": "1", "ready": true, "capabilities": capabilities});
        let drivers = Vec::from_iter((name != "bare").then(|| from_value(report).unwrap()));
        facts.agents.push(
            from_value(json!({"metadata": metadata, "spec": {}, "status": flexor_api::FlexNodeStatus { drivers, ..Default::default() }}))
                .unwrap(),
        );
    }
    for name in claims {
        let metadata = json!({"name": name, "namespace": "shop", "uid": name});
        let claim =
            from_value(json!({"metadata": metadata, "spec": {"volumeName": name}})).unwrap();
        facts
            .claims
            .insert(("shop".to_owned(), (*name).to_owned()), claim);
        let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["old"]}]});
        let volume = json!({
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": "flex.flexor.dev", "flexor.dev/home-node": "old"}},
            "spec": {
                "claimRef": metadata, "storageClassName": "c", "capacity": {"storage": "4"},
                "csi": {"driver": "mount.flexor.dev", "volumeHandle": name, "volumeAttributes": {DRIVER_ATTRIBUTE: "flexor/local"}},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            },
        });
        facts
            .volumes
            .insert((*name).to_owned(), from_value(volume).unwrap());
    }
    for (name, claims) in pods {
        let owner = json!({"apiVersion": "v1", "kind": "Set", "name": "s", "uid": "s", "controller": *name != "bare"});
        let volumes = Vec::from_iter(
            claims
                .iter()
                .map(|own| json!({"name": own, "persistentVolumeClaim": {"claimName": own}})),
        );
        let metadata =
            json!({"name": name, "namespace": "shop", "uid": name, "ownerReferences": [owner]});
        facts.pods.push(from_value(json!({"metadata": metadata, "spec": {"nodeName": "old", "containers": [], "volumes": volumes}})).unwrap());
    }
    facts
}

fn annotate(facts: &mut Facts, volume: &str, marks: Value) {
    facts
        .volumes
        .get_mut(volume)
        .unwrap()
        .annotations_mut()
        .extend(from_value::<BTreeMap<_, _>>(marks).unwrap());
}

fn evacuation(facts: &mut Facts, force: bool) -> Vec<String> {
    let plans = for_node(facts, "old", &BTreeSet::new(), force).into_iter();
    let claims = |own: &Group| String::from_iter(BTreeSet::from_iter(own.claims()));
    plans
        .map(|own| {
            format!(
                "{} {}",
                claims(&own.group),
                own.to.unwrap_or_else(|own| own.to_string())
            )
        })
        .collect()
}

#[test]
fn claims_that_pods_tie_together_go_to_one_node_that_has_room_for_all() {
    let pods: [(&str, &[&str]); 2] = [("p", &["1", "3"]), ("q", &["2", "3"])];
    assert_eq!(
        evacuation(&mut facts(&["1", "2", "3", "4"], &pods, [11, 12]), false),
        ["123 b", "4 a"]
    );
    assert_eq!(
        evacuation(&mut facts(&["1", "2"], &[], [7, 3]), false),
        [
            "1 a",
            "2 no node is suitable: not a, since the class c has no room there; not b, since the class c has no room there; \
             not bare, since it does not have the driver flexor/local"
        ]
    );
}

#[test]
fn a_volume_does_not_go_where_its_path_is_in_another_volume() {
    let with_neighbour = |folder: &str, room| {
        let mut facts = facts(&["1"], &[], room);
        let metadata = json!({"name": "other", "annotations": {"flexor.dev/home-node": "a"}});
        let other = json!({"metadata": metadata, "spec": {"local": {"path": folder}}});
        facts
            .volumes
            .insert("other".to_owned(), from_value(other).unwrap());
        evacuation(&mut facts, false).remove(0)
    };
    assert_eq!(with_neighbour("/var/lib/flexor", [9, 0]), "1 a");
    assert_eq!(with_neighbour("/var/lib/flexor-local/other", [9, 0]), "1 a");
    for folder in ["/var/lib/flexor-local/", "/var"] {
        assert_eq!(with_neighbour(folder, [9, 9]), "1 b");
        let cause = "not a, since the volume's folder would lie in that of pv/other there";
        assert!(with_neighbour(folder, [9, 0]).contains(cause));
    }
}

#[test]
fn a_pod_with_no_owner_is_evicted_only_by_force() {
    let facts = || facts(&["1"], &[("bare", &["1"])], [9, 9]);
    assert!(evacuation(&mut facts(), false)[0].contains("--force"));
    assert_eq!(evacuation(&mut facts(), true), ["1 a"]);
}

#[test]
fn a_second_run_keeps_the_node_of_the_first_also_when_the_volume_names_it_already() {
    let mut facts = facts(&["1", "2", "3"], &[("p", &["1", "2"])], [99, 0]);
    let state =
        |phase| json!({"phase": phase, "from": "old", "to": "b", "message": ""}).to_string();
    annotate(
        &mut facts,
        "2",
        json!({"flexor.dev/home-node": "b", "flexor.dev/move-to": "b", "flexor.dev/move-state": state("Switched")}),
    );
    annotate(
        &mut facts,
        "3",
        json!({"flexor.dev/home-node": "b", "flexor.dev/move-state": state("Deleting")}),
    );
    assert_eq!(evacuation(&mut facts, false), ["12 b", "3 b"]);
}

#[test]
fn a_move_never_parts_the_claims_of_a_pod() {
    let mut facts = facts(&["1", "2"], &[("p", &["1", "2"])], [9, 9]);
    let one = |facts: &mut Facts| {
        for_claims(facts, "shop", &["1"].into(), "a", false).map_err(|own| own.to_string())
    };
    assert!(
        one(&mut facts)
            .err()
            .unwrap()
            .ends_with("kubectl flexor move -n shop pvc/1 pvc/2 --to a")
    );
    annotate(
        &mut facts,
        "2",
        json!({"pv.kubernetes.io/provisioned-by": "other"}),
    );
    assert!(
        one(&mut facts).unwrap()[0]
            .to
            .clone()
            .unwrap_err()
            .to_string()
            .contains("the claim 2 of the same pod")
    );
}
