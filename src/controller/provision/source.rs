//! This file finds what a new volume is to be a copy of, and the node that can read that. It does no I/O.

use std::{borrow::Cow, collections::BTreeSet};

use flexor_api::{LAST_NODE_ANNOTATION, MAX_PAUSE, SecretName, pause_seconds};
use kube::ResourceExt;

use super::{request::Refusal, step::Planner};
use crate::controller::{
    attach::metadata_of,
    cache::{Snapshot, Term},
    contents::loses_its_storage,
    moving,
    objects::{
        Reading, StoredSnapshot, Volume, bytes,
        claim::{self, Claim, DataSource, data_source},
        is_declared_read_only,
    },
    tasks::{can_call, capabilities_on, is_inside},
    uses,
};

pub struct Source<'a> {
    pub volume: Cow<'a, Volume>,
    /// The claim of a clone's source, which gets a finalizer.
    pub claim: Option<&'a Claim>,
    /// Present if the volume holds a snapshot.
    pub stored: Option<StoredSnapshot>,
    pub secret: Option<SecretName>,
}

impl<'a> Source<'a> {
    pub fn of_volume(volume: &'a Volume) -> Self {
        Self {
            volume: Cow::Borrowed(volume),
            claim: None,
            stored: None,
            secret: None,
        }
    }

    pub fn of_snapshot(stored: StoredSnapshot, secret: Option<SecretName>) -> Self {
        Self {
            volume: Cow::Owned(stored.volume.clone()),
            claim: None,
            stored: Some(stored),
            secret,
        }
    }

    pub fn of_claim(claim: &Claim, snapshot: &'a Snapshot) -> Result<Option<Self>, Refusal> {
        let key = |name| format!("{}/{name}", claim.namespace().unwrap_or_default());
        let fitting = |source: Self| source.check_fits(claim).map(|()| Some(source));
        match data_source(claim) {
            Some(DataSource::Unsupported(what)) => Err(Refusal::Unsupported(what)),
            Some(DataSource::Claim(name)) => (Self::find_claim(&key(name), snapshot)
                .and_then(fitting))
            .map_err(|cause| Refusal::Source(name.to_owned(), cause)),
            Some(DataSource::Snapshot(name)) => (Self::find_snapshot(&key(name), snapshot)
                .and_then(fitting))
            .map_err(|cause| Refusal::Snapshot(name.to_owned(), cause)),
            Some(DataSource::Populator) | None => Ok(None),
        }
    }

    fn find_claim(key: &str, snapshot: &'a Snapshot) -> Result<Self, &'static str> {
        let claim = snapshot.claims.get(key).ok_or(NOT_FOUND)?;
        if claim.metadata.deletion_timestamp.is_some() {
            return Err("it is being deleted");
        }
        let unbound = "it is not bound yet";
        let volume = (snapshot
            .volumes
            .get(claim::volume_name(claim).ok_or(unbound)?))
        .ok_or("its volume is not one of Flexor's")?;
        // A claim can name any volume, so only the volume's own word counts.
        match volume.status.phase == "Bound" && volume.claim_uid() == claim.metadata.uid.as_deref()
        {
            true => Ok(Self {
                claim: Some(claim),
                ..Self::of_volume(volume)
            }),
            false => Err(unbound),
        }
    }

    fn find_snapshot(key: &str, snapshot: &'a Snapshot) -> Result<Self, &'static str> {
        let all = snapshot
            .snapshots
            .if_current()
            .zip(snapshot.contents.if_current());
        let (snapshots, contents) =
            all.ok_or("the controller cannot read snapshots: install their CRDs, or see its log")?;
        let (own, unready) = (
            snapshots.get(key).ok_or(NOT_FOUND)?,
            "it is not ready yet, or is not one of Flexor's",
        );
        let content = contents.get(&own.status.bound_volume_snapshot_content_name);
        // As with a claim, only the content's own word counts.
        let content = content.filter(|content| {
            content.spec.volume_snapshot_ref.uid == own.metadata.uid && content.status.ready_to_use
        });
        let content = content.ok_or(unready)?;
        let stored = content
            .handle()
            .and_then(StoredSnapshot::read)
            .ok_or(unready)?;
        match is_being_deleted(&stored, snapshot) {
            true => Err("it is being deleted"),
            false => Ok(Self::of_snapshot(stored, content.secret())),
        }
    }

    pub fn is_block(&self) -> bool {
        self.stored
            .as_ref()
            .map_or(self.volume.is_block(), |own| own.is_block)
    }

    fn check_fits(&self, claim: &Claim) -> Result<(), &'static str> {
        let is_block =
            (claim.spec.as_ref()).is_some_and(|own| own.volume_mode.as_deref() == Some("Block"));
        let size = self
            .stored
            .as_ref()
            .map_or(self.volume.bytes(), |own| Some(own.bytes));
        match size > claim::request(claim).and_then(bytes) {
            _ if is_block != self.is_block() => {
                Err("it has another volumeMode: give this claim the same one")
            }
            true => Err("its volume is larger than this claim's request: request at least as much"),
            false => Ok(()),
        }
    }

    /// The nodes on which a pod has the volume, each with whether it may write. A FlexUse does not say, so it may.
    fn pod_nodes<'b>(&'b self, snapshot: &'b Snapshot) -> Vec<(&'b str, bool)> {
        let attachments = snapshot.attachments.with(Term::Volume(self.volume.name()));
        let attached = attachments.map(|own| {
            (
                &*own.spec.node_name,
                metadata_of(own).is_none_or(|own| !own.read_only),
            )
        });
        let all = attached.chain(uses::nodes_with(&self.volume, snapshot).map(|node| (node, true)));
        all.map(|(node, writes)| (node, writes && !is_declared_read_only(&self.volume)))
            .collect()
    }

    /// The same, with the nodes on which a copy may have attached it. That has no VolumeAttachment, and mounts it writable.
    fn users<'b>(&'b self, snapshot: &'b Snapshot) -> Vec<(&'b str, bool)> {
        let driver = self.volume.driver().unwrap_or_default();
        let readers = snapshot
            .attempts
            .with(Term::Source(self.volume.name()))
            .map(|own| own.reader());
        let attaching = readers
            .filter(|node| capabilities_on(node, driver, snapshot).is_none_or(|own| own.attach));
        let writes = !self.has_only_readers(snapshot) && !is_declared_read_only(&self.volume);
        (self.pod_nodes(snapshot).into_iter())
            .chain(attaching.map(|node| (node, writes)))
            .collect()
    }

    /// Whether the volume is in use, and no node has it for writing.
    pub fn has_only_readers(&self, snapshot: &Snapshot) -> bool {
        let users = self.pod_nodes(snapshot);
        !users.is_empty() && users.iter().all(|(_, writes)| !writes)
    }

    /// Only the pods on the reader's own node can be paused.
    pub fn check_writers(&self, reader: &str, snapshot: &Snapshot) -> Result<(), String> {
        let users = self.users(snapshot).into_iter();
        match BTreeSet::from_iter(users.filter(|(node, writes)| *writes && *node != reader)).first()
        {
            Some((other, _)) => Err(format!(
                "a pod on {other} can write to the source, and only those on {reader} can be paused"
            )),
            None => Ok(()),
        }
    }

    /// Prefers the node on which pods have the volume, and then `near`.
    pub fn choose_reader(
        &self,
        planner: &mut Planner,
        near: Option<&str>,
    ) -> Result<String, Refusal> {
        let (snapshot, volume) = (planner.snapshot, &*self.volume);
        if let Some(own) =
            moving::active(volume.name(), snapshot).filter(moving::Move::is_unsettled)
        {
            return Err(Refusal::Waits(format!(
                "the source is about to move to {}",
                own.to
            )));
        }
        let (driver, mut users) = (volume.driver().unwrap_or_default(), self.users(snapshot));
        users.sort_by_key(|(node, writes)| (!writes, *node));
        let can_reach = |node: &str| is_inside(node, volume, snapshot);
        let is_able = |node: &str| can_reach(node) && can_call(node, driver, snapshot);
        // A static volume may have its data on the node that it was last on, with no affinity to say so.
        let last = (volume
            .annotations()
            .get(LAST_NODE_ANNOTATION)
            .map(String::as_str))
        .filter(|_| !volume.is_provisioned());
        let found = match users.first() {
            Some((node, _)) => Some(*node).filter(|own| is_able(own)),
            None => ([volume.home_node(), last, near]
                .into_iter()
                .flatten()
                .find(|own| is_able(own)))
            .or_else(|| planner.find_node(driver, &volume.place(), can_reach)),
        };
        let cause = || {
            format!(
                "no node that can reach the source is Ready with the driver {driver}: see kubectl get flexnodes"
            )
        };
        found
            .map(str::to_owned)
            .ok_or_else(|| Refusal::Waits(cause()))
    }

    /// `limits` are the pauses that the new volume's classes allow. The shortest counts.
    pub fn reading(&self, reader: String, limits: &[Option<u32>]) -> Result<Reading, Refusal> {
        let own = self
            .volume
            .annotations()
            .get(MAX_PAUSE)
            .map(|text| pause_seconds(text))
            .transpose()?;
        Ok(Reading {
            node: Some(reader),
            max_pause_seconds: limits.iter().copied().chain([own]).flatten().min(),
            snapshot: self.stored.as_ref().map(StoredSnapshot::handle),
            secret: self.secret.clone(),
            packs: false,
        })
    }

    /// Whether the driver's `clone` could make this volume on that node.
    pub fn suits_clone(&self, new: &Volume, node: &str, snapshot: &Snapshot) -> bool {
        let volume = &*self.volume;
        let kind = |own: &Volume| {
            (
                own.spec.storage_class_name.clone(),
                own.driver().map(str::to_owned),
            )
        };
        let claim = volume.claim().and_then(|key| snapshot.claims.get(&key));
        kind(volume) == kind(new)
            && volume.is_provisioned()
            && volume.bytes() <= new.bytes()
            && claim.and_then(claim::sizes).is_none()
            && self.stored.as_ref().is_none_or(|own| !own.is_archive)
            && is_inside(node, volume, snapshot)
    }
}

const NOT_FOUND: &str = "it was not found in this namespace: create it, or correct the name";

/// A `delete` may have begun, even if another content with this handle has come since.
pub fn is_being_deleted(stored: &StoredSnapshot, snapshot: &Snapshot) -> bool {
    (snapshot.contents.with(Term::Volume(stored.volume.name())))
        .any(|own| loses_its_storage(own, snapshot))
}

/// The promise is about the FlexDriver's present revision, and a node may still run an earlier one.
pub fn has_atomic_clone(node: &str, driver: &str, snapshot: &Snapshot) -> bool {
    let declared = snapshot.driver(driver).filter(|own| own.spec.atomic_clone);
    let status = declared.and_then(|own| {
        own.status
            .as_ref()
            .filter(|status| status.observed_generation == own.metadata.generation)
    });
    let mut reports = snapshot
        .flex_nodes
        .get(node)
        .into_iter()
        .flat_map(|own| own.reports());
    status.is_some_and(|status| {
        reports.any(|own| own.driver == driver && own.revision == status.revision)
    })
}
