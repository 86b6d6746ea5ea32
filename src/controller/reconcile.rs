//! This file has the loop that runs a reconciler after every change, and again after a failure.

use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::sync::watch;
use tracing::Instrument;

use super::context::{Context, Snapshot};
use crate::{
    cluster::ApiError,
    support::{Backoff, sleep_until},
    telemetry::metrics,
};

/// A reconciler computes the desired state from a snapshot, and writes whatever differs from it.
pub trait Reconciler {
    /// The reconciler's name in spans and metrics.
    const NAME: &'static str;
    /// The shortest delay between two passes.
    const MIN_DELAY: Duration = Duration::from_millis(10);

    async fn reconcile(&mut self, snapshot: &Snapshot, pass: &mut Pass);
}

/// The result of one reconcile pass: whether it failed, and when the next pass is due.
#[derive(Default)]
pub struct Pass {
    pub has_failed: bool,
    pub due: Option<Instant>,
}

impl Pass {
    pub fn requeue_at(&mut self, moment: Instant) {
        self.due = self.due.into_iter().chain([moment]).min();
    }

    pub fn record_result<T>(&mut self, what: &str, outcome: Result<T, ApiError>) -> Option<T> {
        let failed = |error: &ApiError| {
            self.has_failed = true;
            // A conflict or a deleted object only means that the snapshot was out of date.
            if !matches!(error.code(), Some(404 | 409)) {
                tracing::warn!(%error, "cannot write {what}");
            }
        };
        outcome.inspect_err(failed).ok()
    }

    /// Makes independent writes, a few at a time.
    pub async fn write_all(
        &mut self,
        what: &str,
        writes: impl IntoIterator<Item = impl Future<Output = Result<(), ApiError>>>,
    ) {
        let mut outcomes = futures::stream::iter(writes).buffer_unordered(16);
        while let Some(outcome) = outcomes.next().await {
            self.record_result(what, outcome);
        }
    }
}

pub async fn run_reconciler<R: Reconciler>(
    mut reconciler: R,
    context: &Context,
    mut changes: watch::Receiver<()>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(20));
    loop {
        changes.mark_unchanged();
        let (began, mut pass) = (Instant::now(), Pass::default());
        if let Some(snapshot) = context.snapshot() {
            let span = tracing::info_span!("reconcile", reconciler = R::NAME);
            reconciler
                .reconcile(&snapshot, &mut pass)
                .instrument(span)
                .await;
            metrics::reconcile(R::NAME, pass.has_failed, began.elapsed());
        }
        match pass.has_failed {
            true => pass.requeue_at(Instant::now() + backoff.next_delay()),
            false => backoff.reset(),
        }
        // A pass looks at the whole cluster. The longer it took, the longer this delay is, so that
        // more changes are handled in one batch.
        tokio::time::sleep(
            began
                .elapsed()
                .clamp(R::MIN_DELAY, Duration::from_millis(250)),
        )
        .await;
        tokio::select! {
            Ok(()) = changes.changed() => {}
            () = sleep_until(pass.due) => {}
        }
    }
}
