//! A key names one thing that the controller reconciles alone, such as the attachments of one volume.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `jobs.rs` has the planner of each. Their names are stored in `FlexTask.spec.owner`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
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
    /// Makes a snapshot, by the VolumeSnapshot's UID.
    Snapshot,
    /// By the VolumeSnapshotContent's name.
    Content,
    /// By the PersistentVolume's name.
    Delete,
    /// By the node's name.
    CountLocal,
    /// By the node's name.
    Capacity,
    /// By the FlexUse's name.
    Use,
    /// By the name of the replacement's record.
    Replace,
    /// By the PersistentVolume's name.
    Move,
}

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
        Some(serde_json::from_value::<Job>(job.into()).ok()?.key(name))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.serialize(&mut *f)?;
        write!(f, "/{}", self.name)
    }
}
