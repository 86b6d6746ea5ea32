//! Retries the release of a device that has no VolumeAttachment, when the driver fails to release it.
//!
//! CSI has no step for such a volume after its pod's unpublish, so an error would keep the pod
//! Terminating for as long as the driver fails. The kubelet does not make a native volume's pod
//! wait, so people use drivers whose `unmountdevice` never succeeds.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use super::release::release_device;
use crate::{
    host::mount,
    state::volume::Device,
    volumes::{
        VolumeError,
        backend::Removal,
        context::Context,
        flex::{is_for_copier, mount::folders::users_of},
        report::stuck::report_stuck_device,
    },
};

/// How many attempts the pod waits for. This is enough for a briefly busy device to become free
/// before the replacement pod needs it.
pub const ATTEMPTS_WHILE_POD_WAITS: u32 = 5;
const BACKOFF_STEP: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// Returns the delay before the next attempt. Each pod of a failing driver leaves a device behind,
/// and the retries for those devices must not crowd out other calls.
fn backoff_after(failures: u32) -> Duration {
    (BACKOFF_STEP * failures.saturating_sub(ATTEMPTS_WHILE_POD_WAITS)).min(MAX_BACKOFF)
}

pub fn is_retry_due(cx: &Context, folder: &Path) -> bool {
    let failures = cx.table.with_device(folder, |row| row.release_failures);
    failures.is_none_or(|(count, last)| last.elapsed() >= backoff_after(count))
}

fn failure_count(cx: &Context, folder: &Path) -> u32 {
    cx.table
        .with_device(folder, |row| row.release_failures)
        .map_or(0, |(count, _)| count)
}

/// May return `Ok` even if the device has to stay. The device's record then stays too, and the
/// orphan cleanup retries the release.
pub async fn release_self_attached_device(
    cx: &Context,
    mut device: Device,
    how: Removal,
) -> Result<(), VolumeError> {
    let (folder, mut tried) = (device.folder.clone(), device.clone());
    // Only a repaired driver can help now. The volume's pinned revision would never get the repair,
    // so use the revision that is being served.
    if failure_count(cx, &folder) >= ATTEMPTS_WHILE_POD_WAITS
        && let Ok(serving) = cx.catalogue.pin(&device.driver.name).await
    {
        tried.driver.pinned = Some(serving);
    }
    let Err(error) = release_device(cx, tried, how).await else {
        cx.table
            .with_device(&folder, |row| row.release_failures = None);
        return Ok(());
    };
    // Mark the device as not ready. A pod that has not started yet may need it again, and a failed
    // detach may have done half of its work.
    if !mount::exists_under(&folder)? && device.progress.boot_id.take().is_some() {
        cx.table.save(device.clone()).await?;
    }
    // A pod waits for as long as its disk is in use. Only the driver's failures count towards the
    // limit after which the pod stops waiting.
    let is_in_use = matches!(&error, VolumeError::Flex(error) if error.is_in_use());
    if !is_in_use {
        let count = failure_count(cx, &folder).saturating_add(1);
        cx.table.with_device(&folder, |row| {
            row.release_failures = Some((count, Instant::now()))
        });
    }
    let users = users_of(cx, &folder);
    // The end of a copy lets the volume go to another node.
    let is_awaited = users.iter().any(|own| is_for_copier(cx, own));
    if !users.is_empty()
        && (is_in_use
            || is_awaited
            || how == Removal::Forced
            || failure_count(cx, &folder) < ATTEMPTS_WHILE_POD_WAITS)
    {
        return Err(error);
    }
    tracing::warn!(?folder, %error, "a device stays behind its pod");
    report_stuck_device(cx, &device, &error);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_are_immediate_while_the_pod_waits_and_then_back_off() {
        assert_eq!(
            [0, 4, 5, 6, 7, 19].map(|failures| backoff_after(failures).as_secs()),
            [0, 0, 0, 30, 60, 300]
        );
    }
}
