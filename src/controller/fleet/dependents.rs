//! This file finds the volumes that still need a driver, for a `detach` or a `delete`. It does no I/O.

use crate::controller::{
    cache::{Snapshot, Term},
    objects::volume_name,
};

pub struct Dependents<'a> {
    pub driver: &'a str,
    pub snapshot: &'a Snapshot,
}

impl Dependents<'_> {
    pub fn are_known(snapshot: &Snapshot) -> bool {
        snapshot.attachments.if_current().is_some()
            && snapshot.volumes.if_current().is_some()
            && snapshot.attempts.if_current().is_some()
    }

    /// Whether the node has to keep the driver, because no other node can do its part.
    pub fn need(&self, node: &str) -> bool {
        let (snapshot, term) = (self.snapshot, Term::DriverOn(self.driver, node));
        snapshot.attachments.any_has(term)
            || snapshot.volumes.any_has(term)
            || snapshot.attempts.any_has(term)
            || (snapshot.contents.if_current()).is_some_and(|all| all.any_has(term))
    }

    /// The node and the PersistentVolume of each attachment.
    pub fn attached(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = &self.snapshot.attachments;
        let attachments = all
            .keys_with(Term::Driver(self.driver))
            .filter_map(|key| all.peek(key));
        attachments.map(|own| (&*own.spec.node_name, volume_name(own)))
    }

    /// How many volumes the driver will have to delete, and the name of the first.
    pub fn provisioned(&self) -> Option<(usize, &str)> {
        let (
            Snapshot {
                volumes, attempts, ..
            },
            term,
        ) = (self.snapshot, Term::Driver(self.driver));
        let unfinished = (attempts.with(term).map(|attempt| attempt.volume.name()))
            .filter(|name| !volumes.contains_key(name));
        let snapshots = self
            .snapshot
            .contents
            .if_current()
            .into_iter()
            .flat_map(move |all| all.keys_with(term));
        let mut all = volumes.keys_with(term).chain(unfinished).chain(snapshots);
        all.next().map(|first| (1 + all.count(), first))
    }
}
