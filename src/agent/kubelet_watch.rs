//! Detects that the kubelet has restarted with different paths.

use std::time::Duration;

use tokio::{sync::watch, task::block_in_place, time::timeout};

use crate::{csi::Registered, host::kubelet::Kubelet};

const CHECK_PERIOD: Duration = Duration::from_secs(5);

/// Returns once the kubelet has changed, so that `found` is out of date. A restarted kubelet
/// normally registers the CSI drivers again. If its root has moved, it never sees their sockets, so
/// this function also polls the kubelet's process.
pub async fn wait_until_outdated(
    found: Kubelet,
    discover: impl Fn() -> Kubelet,
    mut registration: watch::Receiver<Registered>,
) {
    let mut last_seen = found.process.clone();
    loop {
        let may_have_changed = match timeout(CHECK_PERIOD, registration.changed()).await {
            Ok(Ok(())) => true,
            Ok(Err(_)) => std::future::pending().await,
            // Discovery inspects every process, which is too expensive to repeat while the agent is
            // idle.
            Err(_) => match &last_seen {
                Some(process) => !block_in_place(|| process.is_still_running()),
                None => registration.borrow().is_err(),
            },
        };
        if may_have_changed {
            let now = block_in_place(&discover);
            if found.is_outdated_by(&now) {
                return tracing::info!("the kubelet has changed, so the agent starts again");
            }
            last_seen = now.process.or(last_seen);
        }
    }
}
