//! This file limits the provisioning commands of each node. The shares keep one driver's or one namespace's slow
//! commands from holding up the others, and deletions from holding up claims. It does no I/O.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
};

use flexor_api::{Action, FlexTaskSpec};

use crate::controller::cache::{Snapshot, Term};

const MAX_PER_NODE: usize = 64;
const MAX_PER_DRIVER: usize = 32;
/// These are only for namespaces that have no slot on the node, so that two with many claims do not starve a third.
const SPARE_PER_DRIVER: usize = 16;
const MAX_PER_NAMESPACE: usize = 16;
const MAX_DELETIONS_PER_DRIVER: usize = 16;
/// A clone or a deletion may copy or wipe a whole disk. One namespace has this many of each.
const MAX_HEAVY_PER_NAMESPACE: usize = 4;

/// The tasks that plans have found room for, and that the cache does not show yet.
#[derive(Default)]
pub struct Reservations(RefCell<Vec<Weak<FlexTaskSpec>>>);

pub enum Room {
    /// The slot is held until this is dropped.
    Reserved(Rc<FlexTaskSpec>),
    /// The plan has read the node's tasks, so the end of any wakes it.
    Full,
    /// A reservation may end with no change in the cache.
    Contended,
}

#[derive(Clone, Copy)]
struct Slot<'a> {
    driver: &'a str,
    namespace: Option<&'a str>,
    action: Action,
}

fn slot(task: &FlexTaskSpec) -> Slot<'_> {
    Slot {
        driver: &task.volume.driver,
        namespace: task.volume.namespace.as_deref(),
        action: task.action,
    }
}

fn has_room(taken: &[Slot], new: Slot) -> bool {
    let of_driver = || taken.iter().filter(|other| other.driver == new.driver);
    let of_namespace = || {
        taken
            .iter()
            .filter(|other| other.namespace == new.namespace)
    };
    let is_alike = |other: &&Slot| other.action == new.action;
    let is_deletion = new.action == Action::Delete;
    let is_first = of_namespace().next().is_none();
    taken.len() < MAX_PER_NODE
        && of_driver().count() < MAX_PER_DRIVER + SPARE_PER_DRIVER * usize::from(is_first)
        && of_namespace().count() < MAX_PER_NAMESPACE
        && (!is_deletion || of_driver().filter(is_alike).count() < MAX_DELETIONS_PER_DRIVER)
        && (!new.action.is_heavy()
            || of_namespace().filter(is_alike).count() < MAX_HEAVY_PER_NAMESPACE)
}

impl Reservations {
    pub fn reserve(&self, task: &FlexTaskSpec, snapshot: &Snapshot) -> Room {
        let (
            Snapshot {
                tasks, attempts, ..
            },
            node,
        ) = (snapshot, Term::Node(&task.node));
        // An attempt holds the slot of its `provision` or `clone`, also between tries.
        let attempts = attempts
            .keys_with(node)
            .filter_map(|key| attempts.peek(key));
        let of_attempts = attempts.map(|attempt| Slot {
            driver: attempt.volume.driver().unwrap_or_default(),
            namespace: attempt.namespace_of_claim(),
            action: attempt.action(),
        });
        let of_tasks = (tasks.keys_with(node)).filter_map(|key| Some(slot(&tasks.peek(key)?.spec)));
        let mut reservations = self.0.borrow_mut();
        reservations.retain(|own| own.strong_count() > 0);
        let reserved = Vec::from_iter(reservations.iter().filter_map(Weak::upgrade));
        let mut taken = Vec::from_iter(of_attempts.chain(of_tasks));
        if !has_room(&taken, slot(task)) {
            return Room::Full;
        }
        taken.extend(
            reserved
                .iter()
                .filter(|own| own.node == task.node)
                .map(|own| slot(own)),
        );
        if !has_room(&taken, slot(task)) {
            return Room::Contended;
        }
        let reservation = Rc::new(task.clone());
        reservations.push(Rc::downgrade(&reservation));
        Room::Reserved(reservation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_greedy_namespaces_leave_room_for_a_third_and_for_another_driver() {
        let new = |driver, namespace| Slot {
            driver,
            namespace: Some(namespace),
            action: Action::Provision,
        };
        let mut taken = vec![];
        let counts = [("a", "one"), ("a", "two"), ("a", "three"), ("b", "four")].map(
            |(driver, namespace)| {
                let before = taken.len();
                while has_room(&taken, new(driver, namespace)) {
                    taken.push(new(driver, namespace));
                }
                taken.len() - before
            },
        );
        assert_eq!(
            counts,
            [MAX_PER_NAMESPACE, MAX_PER_NAMESPACE, 1, MAX_PER_NAMESPACE]
        );
    }
}
