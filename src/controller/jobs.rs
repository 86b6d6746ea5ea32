//! This file runs the queue. For each key it calls the job's planner, and then makes the writes of the plan.

use std::{rc::Rc, time::Instant};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{Mutex, mpsc::UnboundedReceiver};
use tracing::Instrument;

use super::{
    attach,
    cache::{Change, Snapshot},
    capacity, contents, delete,
    fleet::Fleet,
    keys::{Job, Key},
    local_volumes,
    metrics::Backlog,
    moving,
    planner::{Planner, Shared},
    provision,
    queue::{CONFLICT_DELAY, FAILURE_DELAYS, Outcome, Queue},
    replace, resize,
    retries::Retries,
    uses,
    writes::{Context, is_conflict, log_failure, write_all},
};
use crate::{cluster::ApiError, support::sleep_until, telemetry::metrics};

/// How many keys may wait for the API server at once.
const CONCURRENT_KEYS: usize = 32;

/// Keys run between these batches, however fast changes come.
const CHANGES_PER_TURN: usize = 256;

#[derive(Default)]
struct Memory {
    retries: Retries,
    _backlog: Vec<Backlog>,
}

struct Runner<'a> {
    cx: &'a Context,
    fleet: Mutex<Fleet<'a>>,
    shared: Shared,
}

pub async fn run<'a>(cx: &'a Context, fleet: Fleet<'a>, mut changes: UnboundedReceiver<Change>) {
    let runner = Runner {
        cx,
        fleet: fleet.into(),
        shared: Shared::default(),
    };
    let (mut queue, mut running) = (Queue::new(), FuturesUnordered::new());
    queue.note(Change {
        keys: vec![Job::Fleet.key("")],
        ..Change::default()
    });
    loop {
        let arrived = std::iter::from_fn(|| changes.try_recv().ok());
        (arrived.take(CHANGES_PER_TURN)).for_each(|change| queue.note(change));
        while running.len() < CONCURRENT_KEYS
            && let Some((key, memory)) = queue.start(Instant::now())
        {
            running.push(runner.run(key, memory.unwrap_or_default()));
        }
        tokio::select! {
            Some(change) = changes.recv() => queue.note(change),
            Some((key, outcome)) = running.next() => queue.finish(key, outcome, Instant::now()),
            () = sleep_until(queue.next_due()), if running.len() < CONCURRENT_KEYS => {}
        }
        // Most plans have nothing to write, so nothing else would let the loss of the Lease be seen.
        tokio::task::consume_budget().await;
    }
}

impl Runner<'_> {
    async fn run(&self, key: Rc<Key>, memory: Memory) -> (Rc<Key>, Outcome<Memory>) {
        let reconciler = match key.job {
            Job::Fleet | Job::CountLocal => "fleet",
            Job::Attach | Job::Resize | Job::Use => "storage",
            Job::Provision
            | Job::Capacity
            | Job::Unprotect
            | Job::Snapshot
            | Job::Content
            | Job::Delete
            | Job::Move
            | Job::Replace => "provisioning",
        };
        let (began, snapshot) = (Instant::now(), self.cx.cache.snapshot());
        let span = tracing::info_span!("reconcile", reconciler, key = &*key.name);
        let outcome = self.run_job(&key, &snapshot, memory).instrument(span).await;
        metrics::reconcile(reconciler, outcome.failure.is_some(), began.elapsed());
        (key, outcome)
    }

    async fn run_job(&self, key: &Key, snapshot: &Snapshot, memory: Memory) -> Outcome<Memory> {
        let work = (key, snapshot, memory);
        match key.job {
            Job::Attach => self.reconcile(work, attach::plan, attach::apply).await,
            Job::Resize => self.reconcile(work, resize::plan, resize::apply).await,
            Job::Provision => {
                self.reconcile(work, provision::plan, provision::apply)
                    .await
            }
            Job::Unprotect => {
                self.reconcile(work, provision::unprotect, provision::apply)
                    .await
            }
            Job::Snapshot => {
                self.reconcile(work, provision::take_snapshot, provision::apply)
                    .await
            }
            Job::Content => self.reconcile(work, contents::plan, contents::apply).await,
            Job::Delete => self.reconcile(work, delete::plan, delete::apply).await,
            Job::Capacity => self.reconcile(work, capacity::plan, capacity::apply).await,
            Job::Use => self.reconcile(work, uses::plan, uses::apply).await,
            Job::Replace => self.reconcile(work, replace::plan, replace::apply).await,
            Job::Move => self.reconcile(work, moving::plan, moving::apply).await,
            Job::CountLocal => {
                self.reconcile(work, local_volumes::plan, local_volumes::apply)
                    .await
            }
            Job::Fleet => Outcome {
                due: Box::pin(self.fleet.lock().await.reconcile(snapshot)).await,
                reads: snapshot.take_reads(),
                // It has a backoff for each object that it writes.
                failure: None,
                memory: None,
            },
        }
    }

    async fn reconcile<'a, S>(
        &'a self,
        (key, snapshot, memory): (&Key, &'a Snapshot, Memory),
        plan: fn(&mut Planner<'a, S>, &str),
        apply: impl AsyncFn(&Context, S) -> Result<(), ApiError>,
    ) -> Outcome<Memory> {
        let mut planner = Planner::new(
            key,
            snapshot,
            &self.shared,
            memory.retries.clone(),
            Instant::now(),
        );
        plan(&mut planner, &key.name);
        let reads = snapshot.take_reads();
        if reads.is_stale {
            return Outcome {
                reads,
                failure: None,
                due: None,
                memory: Some(memory),
            };
        }
        let Planner {
            steps,
            board,
            mut retries,
            events,
            backlog,
            due,
            ..
        } = planner;
        events.into_iter().for_each(|send| send(&self.cx.events));
        let mut outcome = Ok(());
        if !steps.is_empty() || board.has_writes() {
            let steps = write_all(steps.into_iter().map(|step| apply(self.cx, step)));
            // The futures of writes are large, and most plans have none.
            outcome = Box::pin(board.write(self.cx, steps))
                .await
                .inspect_err(log_failure);
        }
        retries.forget_unused();
        let memory = (!retries.is_empty() || !backlog.is_empty()).then(|| Memory {
            retries,
            _backlog: backlog.into_iter().map(Backlog::count).collect(),
        });
        Outcome {
            reads,
            failure: outcome.err().map(|error| {
                if is_conflict(&error) {
                    CONFLICT_DELAY
                } else {
                    FAILURE_DELAYS[1]
                }
            }),
            due,
            memory,
        }
    }
}
