//! Tests that tables keep their indexes, and name the topics that change.

use std::{collections::BTreeMap, rc::Rc};

use kube::ResourceExt;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::{Objects, Stored, Term, Topic, table::Table};
use crate::controller::objects::{Node, Volume};

pub fn table_of<K: Stored>(objects: Vec<Value>) -> Table<K> {
    let mut table = Table::new(1);
    for object in objects {
        table.watched(from_value(object).unwrap(), false);
    }
    table.is_current = true;
    table
}

fn volume(name: u8, handle: u8, version: usize) -> Volume {
    let csi = json!({"driver": "flex.flexor.dev", "volumeHandle": handle.to_string()});
    let metadata = json!({"name": name.to_string(), "resourceVersion": version.to_string()});
    from_value(json!({"metadata": metadata, "spec": {"csi": csi}})).unwrap()
}

#[test]
fn responses_and_events_may_come_in_any_order() {
    let mut table = table_of::<Volume>(vec![]);
    let handle = |table: &Table<Volume>| {
        let view = Objects::new(table.clone(), &Rc::default());
        view.get("1").map(|volume| volume.handle().to_owned())
    };
    table.watched(volume(1, 1, 5), false);
    table.watched(volume(1, 1, 6), true);
    assert!(table.written(volume(1, 1, 5)).is_none() && handle(&table).is_none());
    assert!(table.written(volume(1, 3, 9)).is_some());
    for (object, is_deleted) in [
        (volume(1, 2, 7), false),
        (volume(1, 2, 8), true),
        (volume(1, 3, 9), false),
    ] {
        assert!(table.watched(object, is_deleted).is_none());
        assert_eq!(handle(&table).unwrap(), "3");
    }
}

#[test]
fn a_volume_that_a_node_mounts_wakes_only_those_who_ask_for_its_users() {
    let node =
        |in_use: &[&str]| json!({"metadata": {"name": "one"}, "status": {"volumesInUse": in_use}});
    let mut table = table_of::<Node>(vec![node(&[])]);
    let [of_fleet, of_volume] = [Rc::default(), Rc::default()];
    for reads in [&of_fleet, &of_volume] {
        Objects::new(table.clone(), reads).depend_on_all();
    }
    assert!(!Objects::new(table.clone(), &of_volume).any_has(Term::Handle("a")));
    let mounted = from_value(node(&["kubernetes.io/csi/flex.flexor.dev^a"])).unwrap();
    let topics = table.watched(mounted, false).unwrap().topics;
    let is_woken = [of_fleet, of_volume]
        .map(|reads| reads.borrow().topics.iter().any(|own| topics.contains(own)));
    assert_eq!(is_woken, [false, true]);
}

proptest! {
    #![proptest_config(crate::support::seeded(100))]
    #[test]
    fn a_read_whose_result_changes_is_woken(edits in prop::collection::vec((0..200_u8, prop::option::weighted(0.7, 0..4_u8)), 0..300)) {
        let (mut table, mut model) = (table_of::<Volume>(vec![]), BTreeMap::new());
        for (version, (name, handle)) in edits.into_iter().enumerate() {
            let reads = Rc::default();
            let view = Objects::new(table.clone(), &reads);
            let expected = |model: &BTreeMap<String, u8>| Vec::from_iter(model.iter().filter(|(_, own)| **own == 0).map(|(name, _)| name.clone()));
            let before = expected(&model);
            let change = table.watched(volume(name, handle.unwrap_or(0), version), handle.is_none());
            match handle {
                Some(handle) => model.insert(name.to_string(), handle),
                None => model.remove(&name.to_string()),
            };
            prop_assert_eq!(&Vec::from_iter(view.with(Term::Handle("0")).map(|own| own.name_any())), &before);
            let is_read = |topic: &Topic| reads.borrow().topics.contains(topic);
            prop_assert_eq!(change.is_some_and(|own| own.topics.iter().any(is_read)), expected(&model) != before);
        }
    }
}
