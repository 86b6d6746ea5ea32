//! Work that outlives the request which began it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
};

use super::{Shared, VolumeError};
use crate::support::lock;

/// Just short of the kubelet's two minutes, so that the pod's event says more than "deadline exceeded".
const ANSWER_WITHIN: Duration = Duration::from_secs(115);
/// Longer than the kubelet's longest backoff.
const UNHEARD_ERROR_LIFE: Duration = Duration::from_secs(180);

type Outcome<T> = watch::Receiver<Option<Shared<T>>>;

/// A retry joins the same work if that still runs, or gets its error if nobody has heard it. Otherwise a call
/// that outlasts the kubelet's patience would begin again and again, and its error would never be seen.
pub struct Jobs<T> {
    running: Arc<Mutex<HashMap<String, Outcome<T>>>>,
    ends: Notify,
    runtime: Handle,
}

impl<T: Clone + Send + Sync + 'static> Jobs<T> {
    /// The jobs run on that runtime.
    pub fn new(runtime: Handle) -> Self {
        Self { running: Arc::default(), ends: Notify::new(), runtime }
    }

    pub async fn run(
        &self,
        key: String,
        work: impl Future<Output = Result<T, VolumeError>> + Send + 'static,
    ) -> Shared<T> {
        let mut outcome =
            lock(&self.running).entry(key.clone()).or_insert_with(|| self.spawn(key.clone(), work)).clone();
        let heard = tokio::time::timeout(ANSWER_WITHIN, outcome.wait_for(Option::is_some)).await;
        let Some(heard) = heard.ok().and_then(|heard| heard.ok()?.clone()) else {
            return Err(Arc::new(VolumeError::StillRunning));
        };
        forget(&self.running, &key, &outcome);
        self.ends.notify_one();
        heard
    }

    /// Returns once any job has been answered since the last call.
    pub async fn ended(&self) {
        self.ends.notified().await;
    }

    fn spawn(
        &self,
        key: String,
        work: impl Future<Output = Result<T, VolumeError>> + Send + 'static,
    ) -> Outcome<T> {
        let ((sender, outcome), jobs, work) = (watch::channel(None), self.running.clone(), Box::pin(work));
        self.runtime.spawn(async move {
            let result = work.await.map_err(Arc::new);
            // A success says nothing about later: the volume may have been removed by then.
            if result.is_ok() {
                forget(&jobs, &key, &sender.subscribe());
            }
            sender.send_replace(Some(result));
            if tokio::time::timeout(UNHEARD_ERROR_LIFE, sender.closed()).await.is_err() {
                forget(&jobs, &key, &sender.subscribe());
            }
        });
        outcome
    }
}

fn forget<T>(jobs: &Mutex<HashMap<String, Outcome<T>>>, key: &str, outcome: &Outcome<T>) {
    let mut jobs = lock(jobs);
    if jobs.get(key).is_some_and(|listed| listed.same_channel(outcome)) {
        jobs.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_failure_reaches_the_next_retry_and_only_that_one() {
        let jobs = Jobs::<u8>::new(Handle::current());
        let slow = async {
            tokio::time::sleep(ANSWER_WITHIN * 2 + Duration::from_secs(1)).await;
            Err(VolumeError::Incompatible)
        };
        assert!(matches!(*jobs.run("a".into(), slow).await.unwrap_err(), VolumeError::StillRunning));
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
