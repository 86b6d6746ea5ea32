//! The limit on calls that run at once, so that calls which hang cannot take all of a node's processes.
//!
//! Each driver has a lane for each namespace, and there another for the calls that take volumes down. So hung
//! mounts hold up neither another namespace nor any unmount.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{api::DriverName, support::lock};

pub const MOST_CALLS: usize = 32;
/// Calls that wait or run in a lane. Each holds a connection from the kubelet.
const MOST_QUEUED: usize = 256;
/// The kubelet gives a mount two minutes, and the call itself needs some of them.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The driver, the namespace, and whether the call takes a volume down.
type Lane = (DriverName, String, bool);

static LANES: Mutex<BTreeMap<Lane, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Waits for a place in the call's lane. Returns `None` if none comes free.
pub async fn take(driver: &DriverName, namespace: &str, call: &str) -> Option<OwnedSemaphorePermit> {
    let is_teardown = matches!(call, "unmount" | "unmountdevice" | "detach");
    let lane = {
        let mut lanes = lock(&LANES);
        lanes.retain(|_, lane| lane.strong_count() > 0);
        let known = lanes.entry((driver.clone(), namespace.to_owned(), is_teardown)).or_default();
        let lane = known.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(MOST_CALLS)));
        *known = Arc::downgrade(&lane);
        lane
    };
    if Arc::strong_count(&lane) > MOST_QUEUED {
        return None;
    }
    tokio::time::timeout(LONGEST_WAIT, lane.acquire_owned()).await.ok()?.ok()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn hung_mounts_hold_up_only_the_mounts_of_their_own_driver_and_namespace() {
        let [busy, other] = ["limit/busy", "limit/other"].map(|name| name.parse().unwrap());
        let at_once = |driver, namespace, call| take(driver, namespace, call).now_or_never().flatten();
        let mut hung: Vec<_> = std::iter::from_fn(|| at_once(&busy, "greedy", "mount")).collect();
        assert_eq!(hung.len(), MOST_CALLS);
        for (driver, namespace, call) in
            [(&busy, "greedy", "unmount"), (&busy, "modest", "mount"), (&other, "greedy", "mount")]
        {
            assert!(at_once(driver, namespace, call).is_some(), "{driver} {namespace} {call}");
        }
        assert!(take(&busy, "greedy", "mount").await.is_none());
        let (waited, _) = tokio::join!(take(&busy, "greedy", "mount"), async { hung.pop().is_some() });
        assert!(waited.is_some());
    }
}
