//! Makes the calls that kube-controller-manager makes for a native volume, with the same fallbacks.

use std::path::Path;

use crate::{
    host::{files, off_thread},
    protocol::{
        call::{Call, CallError, Fault, Sizes},
        driver::Driver,
    },
    state::volume::VolumeSpec,
    telemetry::operation::logged,
};

/// Returns the device, which may be empty.
pub async fn attach(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    node: &str,
) -> Result<String, CallError> {
    let answer = driver.call(Call::Attach { volume, node }).await?;
    Ok(answer.map(|answer| answer.device).unwrap_or_default())
}

/// Attaches the volume again if the attachment has been lost, for example in a reboot. The old
/// device name may then belong to another disk. Returns the device.
pub async fn confirm_attached(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    node: &str,
    device: String,
) -> Result<String, CallError> {
    match driver.call(Call::IsAttached { volume, node }).await {
        Ok(Some(answer)) if answer.attached == Some(false) => {
            logged("attach", attach(driver, volume, node)).await
        }
        // A missing `attached` field means false, but a stub that answers Success to every call
        // omits it too. So try to attach, and keep the old device if that fails or returns no
        // device.
        Ok(Some(answer)) if answer.attached.is_none() => {
            Ok(logged("attach", attach(driver, volume, node))
                .await
                .ok()
                .filter(|new| !new.is_empty())
                .unwrap_or(device))
        }
        Ok(_) => Ok(device),
        // The driver was not called, so the device name may be out of date.
        Err(error) if matches!(error.fault, Fault::TooMany) => Err(error),
        // As in Kubernetes, a failed check proves nothing.
        Err(error) => {
            tracing::debug!(%error, "cannot confirm an attachment");
            Ok(device)
        }
    }
}

/// Detaches the volume. Some drivers fail when there is nothing to detach, so a failure is checked
/// with `isattached`. `was_attached` is false when no attach has succeeded.
///
/// An `isattached` reply may have no `attached` field: Go drivers omit the field when it is false,
/// and stubs never set it. A missing field counts as false only while the `marker` file exists. The
/// file exists after the driver has once replied true, or after a detach was interrupted and may
/// have worked.
pub async fn detach(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    node: &str,
    was_attached: bool,
    marker: &Path,
) -> Result<(), CallError> {
    let missing_means_detached = marker.exists();
    // A full disk must not hold up a detach.
    let warn = |error| tracing::warn!(%error, "the progress of a detach is not recorded");
    let unmark = || files::remove_file(marker).unwrap_or_else(warn);
    let path = marker.to_owned();
    off_thread(move || files::replace(&path, b"", 0o600))
        .await
        .unwrap_or_else(warn);
    if let Err(error) = driver.call(Call::Detach { volume, node }).await {
        if matches!(error.fault, Fault::TimedOut { .. } | Fault::Overlapped) {
            return Err(error);
        }
        let answer = driver.call(Call::IsAttached { volume, node }).await;
        let had_no_permit = |error: &CallError| matches!(error.fault, Fault::TooMany);
        let was_not_called = had_no_permit(&error) || answer.as_ref().is_err_and(had_no_permit);
        let reported = answer
            .ok()
            .flatten()
            .and_then(|answer| answer.attached.or(missing_means_detached.then_some(false)));
        if reported.unwrap_or(was_attached) || was_not_called {
            if !missing_means_detached && reported != Some(true) {
                unmark();
            }
            return Err(error);
        }
        tracing::warn!(%error, "a detach failed, and nothing is attached");
    }
    unmark();
    Ok(())
}

pub async fn expand_volume(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    device_folder: &Path,
    sizes: Sizes,
) -> Result<(), CallError> {
    driver
        .call(Call::ExpandVolume {
            volume,
            device_folder,
            sizes,
        })
        .await
        .map(drop)
}
