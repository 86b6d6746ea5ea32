//! This file decides what a node may do with a PersistentVolume, and whether other nodes may use
//! the volume at the same time. It does no I/O.
//!
//! CSI passes on only the first of a volume's access modes. This code uses all the access modes of
//! the volume's claim instead, and their order does not matter.

use flexor_api::Access;

use crate::controller::{
    cache::Snapshot,
    objects::{Volume, is_declared_read_only},
};

const MANY_READERS: &str = "ReadOnlyMany";
const MANY_WRITERS: &str = "ReadWriteMany";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// One node at a time. Its access is read-only if the PersistentVolume is declared read-only.
    OneNode(Access),
    ManyNodes(Access),
    /// Many nodes whose pods only read, or one node that writes.
    ReadersOrWriter,
}

impl Policy {
    /// Returns `None` if the policy depends on a claim that is not known. `attaches` is whether the
    /// driver has the attach capability.
    pub fn of(volume: &Volume, attaches: bool, snapshot: &Snapshot) -> Option<Self> {
        let offered = &*volume.spec.access_modes;
        let asked = claimed_modes(volume, snapshot).or((offered.len() == 1).then_some(offered))?;
        let has = |modes: &[String], mode: &str| modes.iter().any(|own| own == mode);
        let is_read_only =
            is_declared_read_only(volume) || asked.iter().all(|mode| mode == MANY_READERS);
        let access = if is_read_only {
            Access::Read
        } else {
            Access::Write
        };
        // A shared filesystem that supports many writers is safe on many nodes, whatever its claim
        // requested.
        let is_share = !attaches && has(offered, MANY_WRITERS);
        Some(match has(asked, MANY_READERS) {
            _ if is_share || has(asked, MANY_WRITERS) => Self::ManyNodes(access),
            true if is_read_only => Self::ManyNodes(access),
            true => Self::ReadersOrWriter,
            false => Self::OneNode(access),
        })
    }

    /// Whether other nodes may use the volume while one node has it with the given access.
    pub fn shares(self, is_read_only: bool) -> bool {
        match self {
            Self::OneNode(_) => false,
            Self::ManyNodes(Access::Write) => true,
            Self::ManyNodes(_) | Self::ReadersOrWriter => is_read_only,
        }
    }
}

fn claimed_modes<'a>(volume: &Volume, snapshot: &'a Snapshot) -> Option<&'a [String]> {
    let wanted = volume.spec.claim_ref.as_ref()?;
    let claim = snapshot.claims.get(&volume.claim()?)?;
    let is_same = wanted.uid.is_none() || wanted.uid == claim.metadata.uid;
    claim
        .spec
        .as_ref()?
        .access_modes
        .as_deref()
        .filter(|modes| is_same && !modes.is_empty())
}
