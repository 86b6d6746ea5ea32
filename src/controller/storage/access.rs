//! What a node may do with a PersistentVolume, and whether other nodes may have it meanwhile. No I/O.
//!
//! CSI passes on only the first of a volume's access modes. Here the modes of its claim decide, in any order.

use super::is_declared_read_only;
use crate::{
    api::Access,
    controller::{objects::Volume, world::Snapshot},
};

const MANY_READERS: &str = "ReadOnlyMany";
const MANY_WRITERS: &str = "ReadWriteMany";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// One node, which may only read if the PersistentVolume says so.
    OneNode(Access),
    ManyNodes(Access),
    /// Many nodes whose pods only read, or one node that writes.
    ReadersOrWriter,
}

impl Policy {
    /// `None` if it depends on a claim that is not known. `attaches` is the driver's capability.
    pub fn of(volume: &Volume, attaches: bool, now: &Snapshot) -> Option<Self> {
        let offered = &volume.spec.access_modes;
        let asked = claimed_modes(volume, now).or((offered.len() == 1).then_some(offered))?;
        let has = |modes: &[String], mode: &str| modes.iter().any(|own| own == mode);
        let is_read_only = is_declared_read_only(volume) || asked.iter().all(|mode| mode == MANY_READERS);
        let access = if is_read_only { Access::Read } else { Access::Write };
        // A share that can take many writers is safe on many nodes, whatever its claim asked for.
        let is_share = !attaches && has(offered, MANY_WRITERS);
        Some(match has(asked, MANY_READERS) {
            _ if is_share || has(asked, MANY_WRITERS) => Self::ManyNodes(access),
            true if is_read_only => Self::ManyNodes(access),
            true => Self::ReadersOrWriter,
            false => Self::OneNode(access),
        })
    }

    /// Whether a node that has the volume, read-only or not, can have others beside it.
    pub fn shares(self, is_read_only: bool) -> bool {
        match self {
            Self::OneNode(_) => false,
            Self::ManyNodes(Access::Write) => true,
            Self::ManyNodes(_) | Self::ReadersOrWriter => is_read_only,
        }
    }
}

fn claimed_modes<'a>(volume: &Volume, now: &'a Snapshot) -> Option<&'a Vec<String>> {
    let wanted = volume.spec.claim_ref.as_ref()?;
    let claim = now.claims.get(&volume.claim()?)?;
    let is_same = wanted.uid.is_none() || wanted.uid == claim.metadata.uid;
    claim.spec.as_ref()?.access_modes.as_ref().filter(|modes| is_same && !modes.is_empty())
}
