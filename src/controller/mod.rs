//! The controller grants drivers to nodes and reports their status. It is also the CSI provisioner,
//! attacher, resizer and snapshotter.

mod attach;
mod cache;
mod capacity;
mod contents;
mod delete;
mod fleet;
mod jobs;
mod keys;
mod local_volumes;
mod marks;
mod metrics;
mod moving;
mod objects;
mod planner;
mod provision;
mod queries;
mod queue;
mod replace;
mod resize;
mod retries;
mod scans;
mod settings;
mod tasks;
mod uses;
mod writes;

use std::{sync::Arc, time::Duration};

use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use tokio::sync::{mpsc, oneshot, watch};

#[cfg(any(test, fuzzing))]
pub use self::provision::secret_name;
pub use self::settings::Settings;
use self::{cache::Cache, fleet::Fleet, metrics::LeaderMetrics, writes::Context};
use crate::{
    cluster::events::Events,
    support::{Backoff, Task, describe},
};

const NAME: &str = "flexor-controller";
const LEASE_SECONDS: u64 = 15;
const RENEW_SECONDS_EARLY: u64 = 8;
/// No plan keeps its thread for this long. A leader that does has hung, and lets its Lease expire.
const LONGEST_STALL: Duration = Duration::from_secs(60);

/// Takes part in leader election and reconciles while it is the leader, until `stop` completes.
pub async fn run(client: Client, settings: Settings, stop: impl Future<Output = ()>) {
    let events = Events::start(client.clone(), NAME, None);
    let (leader_metrics, mut lease) = (LeaderMetrics::start(), None);
    let contend = async {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
        loop {
            match lead_once(&client, &settings, &events, &leader_metrics, &mut lease).await {
                Ok(()) => tracing::warn!("another controller has taken the lead"),
                Err(error) => {
                    tracing::warn!(
                        error = describe(&error),
                        "not leading, since the Lease cannot be held"
                    )
                }
            }
            backoff.wait().await;
        }
    };
    tokio::select! {
        () = contend => {}
        () = stop => {}
    }
    // Release the Lease, so that the next leader does not have to wait for it to expire.
    if let Some(lease) = lease {
        let _ = tokio::time::timeout(Duration::from_secs(2), lease.release()).await;
    }
}

/// Acquires the Lease and runs the reconcilers. Returns as soon as the Lease may have been lost,
/// and drops all cached state.
async fn lead_once(
    client: &Client,
    settings: &Settings,
    events: &Events,
    leader_metrics: &LeaderMetrics,
    slot: &mut Option<Arc<LeaseManager>>,
) -> Result<(), LeaseManagerError> {
    let builder = LeaseManagerBuilder::new(client.clone(), NAME)
        .with_namespace(&settings.namespace)
        .with_identity(&settings.identity);
    let lease = slot.insert(Arc::new(
        builder
            .with_duration(LEASE_SECONDS)
            .with_grace(RENEW_SECONDS_EARLY)
            .build()
            .await?,
    ));
    while !lease.changed().await? {}
    tracing::info!("leading");
    // The renewals have a task of their own, so that a long plan on this thread cannot delay them.
    let ((sender, lost), lease) = (oneshot::channel(), lease.clone());
    let (heartbeat, beats) = watch::channel(());
    let _renewals = Task::spawn(async move {
        tokio::select! {
            outcome = lease.changed() => drop(sender.send(outcome)),
            () = stall(beats) => tracing::error!("the reconcilers hang, so the Lease is given up"),
        }
    });
    let (sender, changes) = mpsc::unbounded_channel();
    let cx = Context {
        cache: Cache::start(client, &settings.namespace, &sender).into(),
        events: events.clone(),
        namespace: settings.namespace.clone(),
    };
    let _exported = leader_metrics.export(&cx.cache);
    tokio::select! {
        biased;
        lost = lost => lost.map_or(Ok(()), |outcome| outcome.map(drop)),
        () = beat(heartbeat) => Ok(()),
        () = jobs::run(&cx, Fleet::new(&cx, &settings.startup_taint), changes) => Ok(()),
        () = queries::delete_abandoned(client) => Ok(()),
    }
}

async fn beat(heartbeat: watch::Sender<()>) {
    while heartbeat.send(()).is_ok() {
        tokio::time::sleep(LONGEST_STALL / 6).await;
    }
}

/// Completes when the heartbeat has stopped.
async fn stall(mut beats: watch::Receiver<()>) {
    while let Ok(Ok(())) = tokio::time::timeout(LONGEST_STALL, beats.changed()).await {}
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_heartbeat_that_is_no_longer_polled_is_a_stall() {
        let (heartbeat, beats) = watch::channel(());
        let mut beating = Box::pin(beat(heartbeat));
        let stalled = tokio::spawn(stall(beats));
        timeout(LONGEST_STALL * 10, &mut beating).await.unwrap_err();
        assert!(!stalled.is_finished());
        timeout(LONGEST_STALL * 2, stalled).await.unwrap().unwrap();
    }
}
