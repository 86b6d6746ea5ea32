//! Defines the state and the services that all the volume code shares.

use std::sync::Arc;

use kube::Client;
use tokio::sync::{Notify, broadcast};

use super::{budget::Budget, flex::Turns, table::Table, watches::Watches};
use crate::{
    cluster::{events::Events, pod_store::PodStore},
    drivers::catalogue::Catalogue,
    state::layout::Layout,
    support::Locks,
};

pub struct Context {
    pub node: String,
    pub layout: Layout,
    pub table: Arc<Table>,
    /// Locks keyed by volume ID. Code that changes a volume must hold that volume's lock.
    pub locks: Locks,
    pub catalogue: Catalogue,
    pub budget: Budget,
    pub pods: PodStore,
    pub events: Events,
    /// An API client that reads with the node's identity.
    pub reader: Client,
    /// The watches of the Secrets that commands are given.
    pub secret_watches: Watches,
    /// Notified when a device leaves the node, because another device may be waiting for that.
    pub devices_changed: Notify,
    /// Notified when a volume that has a FlexUse is mounted or unmounted.
    pub uses_changed: Notify,
    /// Notified when a flex volume has been mounted.
    pub published: Notify,
    /// Has the name of a driver whose free space may have changed.
    pub storage_changed: broadcast::Sender<String>,
    /// Notified when an administrator releases a volume, because a failed detach may succeed now.
    pub released: Notify,
    /// Notified when a daemon ends under its mount, so that the volumes are checked at once.
    pub daemon_ended: Notify,
    /// Notified when the node has recorded a step of a move.
    pub custody_changed: Notify,
    pub reading_turns: Turns,
    pub receiving_turns: Turns,
}
