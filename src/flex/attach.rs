//! The calls that kube-controller-manager makes for a native volume, with its fallbacks.

use std::path::Path;

use super::{
    driver::{CallError, Caller, Fault},
    options::VolumeSpec,
};
use crate::host::{files, off_thread};

impl Caller {
    /// Returns the device, which may be empty.
    pub async fn attach(&self, volume: &VolumeSpec, node: &str) -> Result<String, CallError> {
        // Kubernetes discards the name, but drivers validate their options here.
        self.call(&["getvolumename", &volume.json()]).await?;
        let answer = self.call(&["attach", &volume.json(), node]).await?;
        Ok(answer.map(|answer| answer.reply.device).unwrap_or_default())
    }

    /// Attaches again if the attachment has been lost, as in a reboot, after which the old device's name may
    /// be another disk's. Returns the device.
    pub async fn confirm_attached(
        &self,
        volume: &VolumeSpec,
        node: &str,
        device: String,
    ) -> Result<String, CallError> {
        match self.call(&["isattached", &volume.json(), node]).await {
            Ok(Some(answer)) if answer.reply.attached == Some(false) => self.attach(volume, node).await,
            // Absent means false, but is also what a driver says that answers Success to every call.
            Ok(Some(answer)) if answer.reply.attached.is_none() => {
                Ok(self.attach(volume, node).await.ok().filter(|new| !new.is_empty()).unwrap_or(device))
            }
            Ok(_) => Ok(device),
            // The driver was not asked, so the name may be out of date.
            Err(error) if matches!(error.fault, Fault::TooMany) => Err(error),
            // As in Kubernetes, a failed check proves nothing.
            Err(error) => {
                tracing::debug!(%error, "cannot confirm an attachment");
                Ok(device)
            }
        }
    }

    /// Some drivers fail when there is nothing to detach. `was_attached` is false when no attach has succeeded.
    ///
    /// An `isattached` reply with no `attached` is how Go drivers say no, and also what a stub says. It is believed
    /// while the `marker` file exists: once the driver has said yes, or a detach was cut short and may have worked.
    pub async fn detach(
        &self,
        volume: &VolumeSpec,
        node: &str,
        was_attached: bool,
        marker: &Path,
    ) -> Result<(), CallError> {
        let silence_means_no = marker.exists();
        // A full disk must not hold up a detach.
        let warn = |error| tracing::warn!(%error, "the progress of a detach is not recorded");
        let unmark = || files::remove_file(marker).unwrap_or_else(warn);
        let path = marker.to_owned();
        off_thread(move || files::replace(&path, b"", 0o600)).await.unwrap_or_else(warn);
        if let Err(error) = self.call(&["detach", &volume.name, node]).await {
            if matches!(error.fault, Fault::TimedOut { .. } | Fault::Overlapped) {
                return Err(error);
            }
            let answer = self.call(&["isattached", &volume.json(), node]).await;
            let had_no_turn = |error: &CallError| matches!(error.fault, Fault::TooMany);
            let is_unasked = had_no_turn(&error) || answer.as_ref().is_err_and(had_no_turn);
            let said = answer
                .ok()
                .flatten()
                .and_then(|answer| answer.reply.attached.or(silence_means_no.then_some(false)));
            if said.unwrap_or(was_attached) || is_unasked {
                if !silence_means_no && said != Some(true) {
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
        &self,
        volume: &VolumeSpec,
        device_folder: &Path,
        new: i64,
        old: i64,
    ) -> Result<(), CallError> {
        let folder = device_folder.to_string_lossy();
        self.call(&["expandvolume", &volume.json(), &folder, &new.to_string(), &old.to_string()])
            .await
            .map(drop)
    }
}
