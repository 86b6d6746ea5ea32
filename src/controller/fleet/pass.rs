//! A pass over the fleet writes to many objects. Each has its own backoff, so one that fails holds up no other.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::StreamExt;

use crate::{
    cluster::ApiError,
    controller::writes::{CONCURRENT_WRITES, log_failure},
    support::Backoff,
    telemetry::metrics,
};

const FAILURE_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(20)];

/// The writes that have failed, by their purpose and their object's name.
pub type Failures = BTreeMap<(&'static str, String), Failure>;

pub struct Failure {
    backoff: Backoff,
    next_try: Instant,
    message: String,
}

#[derive(Default)]
pub struct Pass {
    /// When the next pass is due, even if nothing changes.
    pub due: Option<Instant>,
    pub earlier: Failures,
    pub failures: Failures,
}

impl Pass {
    pub fn requeue_at(&mut self, moment: Instant) {
        self.due = self.due.into_iter().chain([moment]).min();
    }

    /// Makes independent writes, except those that rest after a failure. Returns the error of each that is not done, by its name.
    pub async fn write_all<'n>(
        &mut self,
        purpose: &'static str,
        writes: impl IntoIterator<Item = (&'n str, impl Future<Output = Result<(), ApiError>>)>,
    ) -> BTreeMap<&'n str, String> {
        let (now, earlier) = (Instant::now(), &mut self.earlier);
        let tries = writes.into_iter().map(|(name, write)| {
            let last = (!earlier.is_empty())
                .then(|| earlier.remove(&(purpose, name.to_owned())))
                .flatten();
            async move {
                let mut backoff = match last {
                    Some(last) if last.next_try > now => return Some((name, last)),
                    Some(last) => last.backoff,
                    None => Backoff::new(FAILURE_DELAYS[0], FAILURE_DELAYS[1]),
                };
                let error = write.await.err()?;
                tracing::info_span!("write", purpose, name).in_scope(|| log_failure(&error));
                metrics::reconcile_failed("fleet");
                let next_try = Instant::now() + backoff.next_delay();
                Some((
                    name,
                    Failure {
                        backoff,
                        next_try,
                        message: error.to_string(),
                    },
                ))
            }
        });
        let outcomes = futures::stream::iter(tries).buffer_unordered(CONCURRENT_WRITES);
        let mut errors = BTreeMap::new();
        for (name, failure) in outcomes
            .filter_map(std::future::ready)
            .collect::<Vec<_>>()
            .await
        {
            self.requeue_at(failure.next_try);
            errors.insert(name, failure.message.clone());
            self.failures.insert((purpose, name.to_owned()), failure);
        }
        errors
    }

    pub async fn write(
        &mut self,
        purpose: &'static str,
        name: &str,
        write: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), String> {
        let error = self.write_all(purpose, [(name, write)]).await.pop_first();
        error.map_or(Ok(()), |(_, message)| Err(message))
    }
}
