//! The board holds the tasks that the nodes have, and collects those that they should have. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{PersistentVolumeRef, StorageTask, TaskAction, TaskResult};

use crate::controller::{context::Snapshot, objects::Volume, storage::reference};

// A node's tasks have to fit into its FlexNode. The shares keep one driver's or one namespace's slow commands
// from holding up the others, and deletions from holding up claims.
const MAX_PER_NODE: usize = 64;
const MAX_PER_DRIVER: usize = 32;
const MAX_PER_NAMESPACE: usize = 16;
const MAX_DELETIONS_PER_DRIVER: usize = 16;
/// A clone or a deletion may copy or wipe a whole disk. One namespace has this many of each.
const MAX_HEAVY_PER_NAMESPACE: usize = 4;

pub enum Progress<'a> {
    NotStarted,
    Running {
        node: &'a str,
        task: &'a StorageTask,
    },
    Ended {
        node: &'a str,
        result: &'a TaskResult,
    },
}

struct Slot {
    driver: String,
    namespace: Option<String>,
    action: TaskAction,
}

/// A task is known by its key: its action, and the UID of the object that it is for. Each try has another id.
#[derive(Default)]
pub struct Board<'a> {
    listed: BTreeMap<&'a str, (&'a str, &'a StorageTask, Option<&'a TaskResult>)>,
    taken: BTreeMap<String, Vec<Slot>>,
    wanted: BTreeMap<String, BTreeMap<String, StorageTask>>,
}

fn key(action: TaskAction, owner: &str) -> String {
    format!("{}/{owner}", action.name())
}

fn slot(task: &StorageTask) -> Slot {
    Slot {
        driver: task.volume.driver.clone(),
        namespace: task.volume.namespace.clone(),
        action: task.action,
    }
}

/// Returns a new try of the action. `None` means that the volume's attributes are invalid, or that its first claim is
/// not known.
pub fn new_task(action: TaskAction, owner: &str, volume: &Volume) -> Option<StorageTask> {
    let (namespace, claim) = volume.first_claim()?;
    Some(StorageTask {
        id: format!("{}/{:08x}", key(action, owner), fastrand::u32(..)),
        action,
        volume: PersistentVolumeRef {
            namespace: Some(namespace.to_owned()),
            claim: claim.to_owned(),
            ..reference(volume).ok()?
        },
        source: None,
        secret: volume.provisioner_secret(),
    })
}

impl<'a> Board<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut board = Self::default();
        for (name, node) in &snapshot.flex_nodes {
            for task in &node.spec.tasks {
                let key = task.id.rsplit_once('/').map_or("", |(key, _)| key);
                board
                    .listed
                    .insert(key, (name, task, node.result_of_task(&task.id)));
                board
                    .taken
                    .entry(name.clone())
                    .or_default()
                    .push(slot(task));
            }
        }
        board
    }

    /// Returns how far the task is, and keeps it on its node. A task that no one follows is withdrawn.
    pub fn follow(&mut self, action: TaskAction, owner: &str) -> Progress<'a> {
        let Some(&(node, task, result)) = self.listed.get(&*key(action, owner)) else {
            return Progress::NotStarted;
        };
        self.want(node, task.clone());
        result.map_or(Progress::Running { node, task }, |result| Progress::Ended {
            node,
            result,
        })
    }

    pub fn has(&self, action: TaskAction, owner: &str) -> bool {
        self.listed.contains_key(&*key(action, owner))
    }

    pub fn withdraw(&mut self, action: TaskAction, owner: &str) {
        if let Some((node, task, _)) = self.listed.get(&*key(action, owner)) {
            self.wanted
                .get_mut(*node)
                .and_then(|tasks| tasks.remove(&task.id));
        }
    }

    /// Takes a slot on the node for this pass. Returns false if the node has none for such a task.
    pub fn reserve(&mut self, node: &str, task: &StorageTask) -> bool {
        let (taken, new) = (self.taken.entry(node.to_owned()).or_default(), slot(task));
        let of_driver = || taken.iter().filter(|other| other.driver == new.driver);
        let of_namespace = || {
            taken
                .iter()
                .filter(|other| other.namespace == new.namespace)
        };
        let is_alike = |other: &&Slot| other.action == new.action;
        let is_deletion = new.action == TaskAction::Delete;
        let is_heavy = is_deletion || new.action == TaskAction::Clone;
        let has_room = taken.len() < MAX_PER_NODE
            && of_driver().count() < MAX_PER_DRIVER
            && of_namespace().count() < MAX_PER_NAMESPACE
            && (!is_deletion || of_driver().filter(is_alike).count() < MAX_DELETIONS_PER_DRIVER)
            && (!is_heavy || of_namespace().filter(is_alike).count() < MAX_HEAVY_PER_NAMESPACE);
        taken.extend(has_room.then_some(new));
        has_room
    }

    /// If the node has no room, the task is left for a later pass. The end of any task there causes one.
    pub fn start(&mut self, node: &str, task: StorageTask) {
        if self.reserve(node, &task) {
            self.want(node, task);
        }
    }

    fn want(&mut self, node: &str, task: StorageTask) {
        self.wanted
            .entry(node.to_owned())
            .or_default()
            .insert(task.id.clone(), task);
    }

    /// Returns the tasks that the node should have, in a stable order.
    pub fn take_wanted(&mut self, node: &str) -> Vec<StorageTask> {
        self.wanted
            .remove(node)
            .unwrap_or_default()
            .into_values()
            .collect()
    }
}
