//! A key names one thing that the controller reconciles alone, such as the attachments of one volume.

use std::fmt;

/// `jobs.rs` has the planner of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Job {
    /// It has one key, since a rollout is a decision about all nodes.
    #[default]
    Fleet,
    /// By the volume's handle.
    Attach,
    /// By the claim's `namespace/name`.
    Resize,
    /// By the claim's UID.
    Provision,
    /// By the `namespace/name` of a claim that was cloned.
    Unprotect,
    /// By the PersistentVolume's name.
    Delete,
    /// By the node's name.
    CountLocal,
}

/// The names of the jobs that give tasks to agents. They are stored in `FlexTask.spec.owner`.
const OWNERS: [(Job, &str); 4] = [
    (Job::Attach, "attach"),
    (Job::Resize, "resize"),
    (Job::Provision, "provision"),
    (Job::Delete, "delete"),
];

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub job: Job,
    pub name: Box<str>,
}

impl Job {
    pub fn key(self, name: &str) -> Key {
        Key {
            job: self,
            name: name.into(),
        }
    }
}

impl Key {
    pub fn of_owner(owner: &str) -> Option<Self> {
        let (job, name) = owner.split_once('/')?;
        Some(OWNERS.iter().find(|(_, own)| *own == job)?.0.key(name))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match OWNERS.iter().find(|(job, _)| *job == self.job) {
            Some((_, job)) => write!(f, "{job}/{}", self.name),
            None => write!(f, "{:?}/{}", self.job, self.name),
        }
    }
}
