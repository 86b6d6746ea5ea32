//! Runs work as background jobs, which continue after the request that started them has ended.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
};
use tracing::Instrument;

use super::{VolumeError, error::Shared};
use crate::support::lock;

/// This is just under the kubelet's timeout of two minutes, so that the pod's event says more than
/// "deadline exceeded".
const REPLY_TIMEOUT: Duration = Duration::from_secs(115);
/// How long an error is kept for a retry to receive. This is longer than the kubelet's longest
/// backoff.
const UNDELIVERED_ERROR_TTL: Duration = Duration::from_secs(180);

type Outcome<T> = watch::Receiver<Option<Shared<T>>>;

/// A retry joins the same job if it is still running, or gets the job's error if no request has
/// received it yet. Otherwise a call that takes longer than the kubelet's timeout would start again
/// and again, and nobody would see its error.
pub struct Jobs<T> {
    running: Arc<Mutex<HashMap<String, Outcome<T>>>>,
    ends: Notify,
    runtime: Handle,
}

impl<T: Clone + Send + Sync + 'static> Jobs<T> {
    /// The jobs run on `runtime`.
    pub fn new(runtime: Handle) -> Self {
        Self {
            running: Arc::default(),
            ends: Notify::new(),
            runtime,
        }
    }

    pub async fn run(
        &self,
        key: String,
        work: impl Future<Output = Result<T, VolumeError>> + Send + 'static,
    ) -> Shared<T> {
        let mut outcome = lock(&self.running)
            .entry(key.clone())
            .or_insert_with(|| self.spawn(key.clone(), work))
            .clone();
        let received = tokio::time::timeout(REPLY_TIMEOUT, outcome.wait_for(Option::is_some)).await;
        let Some(received) = received.ok().and_then(|received| received.ok()?.clone()) else {
            return Err(Arc::new(VolumeError::StillRunning));
        };
        forget(&self.running, &key, &outcome);
        self.ends.notify_one();
        received
    }

    /// Waits until any job's result has been delivered, counting from the last call.
    pub async fn result_delivered(&self) {
        self.ends.notified().await;
    }

    fn spawn(
        &self,
        key: String,
        work: impl Future<Output = Result<T, VolumeError>> + Send + 'static,
    ) -> Outcome<T> {
        let ((sender, outcome), jobs, work) =
            (watch::channel(None), self.running.clone(), Box::pin(work));
        let job = async move {
            let result = work.await.map_err(Arc::new);
            // A success is not kept for a later request, because the volume may have been removed
            // by then.
            if result.is_ok() {
                forget(&jobs, &key, &sender.subscribe());
            }
            sender.send_replace(Some(result));
            if tokio::time::timeout(UNDELIVERED_ERROR_TTL, sender.closed())
                .await
                .is_err()
            {
                forget(&jobs, &key, &sender.subscribe());
            }
        };
        self.runtime.spawn(job.in_current_span());
        outcome
    }
}

fn forget<T>(jobs: &Mutex<HashMap<String, Outcome<T>>>, key: &str, outcome: &Outcome<T>) {
    let mut jobs = lock(jobs);
    if jobs
        .get(key)
        .is_some_and(|listed| listed.same_channel(outcome))
    {
        jobs.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_error_of_a_slow_job_is_returned_to_the_next_retry_only() {
        let jobs = Jobs::<u8>::new(Handle::current());
        let slow = async {
            tokio::time::sleep(REPLY_TIMEOUT * 2 + Duration::from_secs(1)).await;
            Err(VolumeError::Incompatible)
        };
        assert!(matches!(
            *jobs.run("a".into(), slow).await.unwrap_err(),
            VolumeError::StillRunning
        ));
        assert!(matches!(
            *jobs.run("a".into(), async { Ok(1) }).await.unwrap_err(),
            VolumeError::StillRunning
        ));
        assert_eq!(jobs.run("b".into(), async { Ok(2) }).await.unwrap(), 2);
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert!(matches!(
            *jobs.run("a".into(), async { Ok(3) }).await.unwrap_err(),
            VolumeError::Incompatible
        ));
        assert_eq!(jobs.run("a".into(), async { Ok(4) }).await.unwrap(), 4);
    }
}
