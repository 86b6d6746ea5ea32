//! This file knows for which claims and attempts the leader has seen all that happened. For any other, an earlier
//! try may have made a volume that holds data, in a history that a restore of etcd has undone. A leader that forgets
//! only becomes more careful.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::attempt::Attempt;
use crate::controller::{context::Snapshot, objects::claim};

#[derive(Default)]
pub struct History {
    lists: u64,
    /// The UIDs of the attempts and the unbound claims that the last list found, and of the claims that were tried since.
    has_past: BTreeSet<String>,
}

impl History {
    pub fn update(&mut self, snapshot: &Snapshot, attempts: &[Attempt]) {
        let is_listed = std::mem::replace(&mut self.lists, snapshot.lists) != snapshot.lists;
        if is_listed || !self.has_past.is_empty() {
            let unbound =
                (snapshot.claims.values()).filter(|own| claim::volume_name(own).is_none());
            let uids = unbound
                .filter_map(|own| own.uid())
                .chain(attempts.iter().map(|own| own.uid().to_owned()));
            self.has_past = uids
                .filter(|uid| is_listed || self.has_past.contains(uid))
                .collect();
        }
    }

    pub fn has_past(&self, uid: &str) -> bool {
        self.has_past.contains(uid)
    }

    pub fn record_try(&mut self, claim_uid: &str) {
        self.has_past.insert(claim_uid.to_owned());
    }
}
