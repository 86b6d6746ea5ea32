//! The controller: it grants drivers to nodes, reports on them, and is the CSI attacher and resizer.

mod fleet;
mod metrics;
mod mirror;
mod objects;
mod storage;
mod world;

use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use tokio::sync::watch;

use self::{
    metrics::Exported,
    world::{Snapshot, World},
};
use crate::{
    cluster::{ApiError, events::Events},
    support::{Backoff, describe, sleep_until},
};

const NAME: &str = "flexor-controller";
const LEASE_SECONDS: u64 = 15;
const RENEW_SECONDS_EARLY: u64 = 8;

pub struct Settings {
    pub namespace: String,
    /// Tells this process from others in the Lease.
    pub identity: String,
    pub startup_taint: String,
}

/// Leads whenever it can, until `stop`.
pub async fn run(client: Client, settings: Settings, stop: impl Future<Output = ()>) {
    let events = Events::start(client.clone(), NAME, None);
    let (exported, mut lease) = (Exported::start(), None);
    let contend = async {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
        loop {
            match lead_once(&client, &settings, &events, &exported, &mut lease).await {
                Ok(()) => tracing::warn!("another controller has taken the lead"),
                Err(error) => {
                    tracing::warn!(error = describe(&error), "not leading, since the Lease cannot be held")
                }
            }
            exported.set(None);
            backoff.wait().await;
        }
    };
    tokio::select! {
        () = contend => {}
        () = stop => {}
    }
    // A successor then need not wait for the Lease to expire.
    if let Some(lease) = lease {
        let _ = tokio::time::timeout(Duration::from_secs(2), lease.release()).await;
    }
}

/// Stops at the first doubt about the Lease, and forgets all that it knew.
async fn lead_once(
    client: &Client,
    settings: &Settings,
    events: &Events,
    exported: &Exported,
    slot: &mut Option<LeaseManager>,
) -> Result<(), LeaseManagerError> {
    let builder = LeaseManagerBuilder::new(client.clone(), NAME)
        .with_namespace(&settings.namespace)
        .with_identity(&settings.identity);
    let lease =
        slot.insert(builder.with_duration(LEASE_SECONDS).with_grace(RENEW_SECONDS_EARLY).build().await?);
    while !lease.changed().await? {}
    tracing::info!("leading");
    let (world, changes) = World::follow(client, &settings.namespace);
    let fleet = fleet::Fleet::new(client.clone(), settings, &world, events.clone());
    let storage = storage::Storage::new(client.clone(), &world, events.clone());
    tokio::select! {
        lost = lease.changed() => lost.map(drop),
        () = drive(fleet, &world, changes.clone()) => Ok(()),
        () = drive(storage, &world, changes.clone()) => Ok(()),
        () = export(exported, &world, changes) => Ok(()),
    }
}

async fn export(exported: &Exported, world: &World, mut changes: watch::Receiver<()>) {
    while changes.changed().await.is_ok() {
        exported.set(world.drivers.snapshot().zip(world.flex_nodes.snapshot()));
        // A copy of every FlexNode is too dear to make at each of a large fleet's changes.
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Computes what should be from a snapshot, and writes what differs.
trait Reconciler {
    async fn reconcile(&mut self, now: &Snapshot, pass: &mut Pass);
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Pass {
    has_failed: bool,
    due: Option<Instant>,
}

impl Pass {
    fn again_at(&mut self, moment: Instant) {
        self.due = self.due.into_iter().chain([moment]).min();
    }

    fn note<T>(&mut self, what: &str, outcome: Result<T, ApiError>) -> Option<T> {
        let failed = |error: &ApiError| {
            self.has_failed = true;
            // A conflict, or an object that has gone, only means that the snapshot was behind.
            if !matches!(error.code(), Some(404 | 409)) {
                tracing::warn!(%error, "cannot write {what}");
            }
        };
        outcome.inspect_err(failed).ok()
    }

    /// Makes independent writes, a few at a time.
    async fn write_all(
        &mut self,
        what: &str,
        writes: impl IntoIterator<Item = impl Future<Output = Result<(), ApiError>>>,
    ) {
        let mut outcomes = futures::stream::iter(writes).buffer_unordered(16);
        while let Some(outcome) = outcomes.next().await {
            self.note(what, outcome);
        }
    }
}

async fn drive(mut reconciler: impl Reconciler, world: &World, mut changes: watch::Receiver<()>) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(20));
    loop {
        changes.mark_unchanged();
        let (began, mut pass) = (Instant::now(), Pass::default());
        if let Some(snapshot) = world.snapshot() {
            reconciler.reconcile(&snapshot, &mut pass).await;
        }
        match pass.has_failed {
            true => pass.again_at(Instant::now() + backoff.next_delay()),
            false => backoff.reset(),
        }
        // A pass looks at the whole cluster, so changes are batched the more the longer it takes.
        tokio::time::sleep(began.elapsed().clamp(Duration::from_millis(10), Duration::from_millis(250)))
            .await;
        tokio::select! {
            Ok(()) = changes.changed() => {}
            () = sleep_until(pass.due) => {}
        }
    }
}
