//! Limits how many calls run at once, so that hanging calls cannot use up a node's processes.
//!
//! Each driver has two queues for each namespace: one for teardown calls, and one for all other
//! calls. Hanging mounts therefore delay neither another namespace nor any unmount.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use flexor_api::DriverName;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::support::lock;

pub const MAX_CONCURRENT_CALLS: usize = 32;
/// The limit on calls that wait or run in one queue. Each holds a connection from the kubelet.
const MAX_QUEUED: usize = 256;
/// The kubelet gives a mount two minutes, and the call itself needs part of that time.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(60);

/// The driver, the namespace, and whether the call is a teardown call.
type QueueKey = (DriverName, String, bool);

static QUEUES: Mutex<BTreeMap<QueueKey, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Waits for a permit from the call's queue. Returns `None` if the queue is full or the wait times
/// out.
pub async fn take(
    driver: &DriverName,
    namespace: &str,
    call: &str,
) -> Option<OwnedSemaphorePermit> {
    let is_teardown = matches!(call, "unmount" | "unmountdevice" | "detach" | "delete");
    let queue = {
        let mut queues = lock(&QUEUES);
        queues.retain(|_, queue| queue.strong_count() > 0);
        let known = queues
            .entry((driver.clone(), namespace.to_owned(), is_teardown))
            .or_default();
        let queue = known
            .upgrade()
            .unwrap_or_else(|| Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS)));
        *known = Arc::downgrade(&queue);
        queue
    };
    if Arc::strong_count(&queue) > MAX_QUEUED {
        return None;
    }
    tokio::time::timeout(QUEUE_TIMEOUT, queue.acquire_owned())
        .await
        .ok()?
        .ok()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn hung_mounts_block_only_mounts_of_the_same_driver_and_namespace() {
        let [busy, other] = ["limit/busy", "limit/other"].map(|name| name.parse().unwrap());
        let at_once =
            |driver, namespace, call| take(driver, namespace, call).now_or_never().flatten();
        let mut hung: Vec<_> = std::iter::from_fn(|| at_once(&busy, "greedy", "mount")).collect();
        assert_eq!(hung.len(), MAX_CONCURRENT_CALLS);
        for (driver, namespace, call) in [
            (&busy, "greedy", "unmount"),
            (&busy, "modest", "mount"),
            (&other, "greedy", "mount"),
        ] {
            assert!(
                at_once(driver, namespace, call).is_some(),
                "{driver} {namespace} {call}"
            );
        }
        assert!(take(&busy, "greedy", "mount").await.is_none());
        let (waited, _) = tokio::join!(take(&busy, "greedy", "mount"), async {
            hung.pop().is_some()
        });
        assert!(waited.is_some());
    }
}
