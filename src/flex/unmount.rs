//! The `unmount` and `unmountdevice` calls, and what Flexor does about the mounts that they leave.

use std::path::Path;

use super::{
    FlexError,
    driver::{CallError, Caller, Fault},
};
use crate::host::{
    HostError,
    disk_set::{DiskSet, DiskState},
    files, health,
    holders::InUse,
    mount::{self, State},
    mountinfo, off_thread_within, unmount,
};

impl Caller {
    /// Like the kubelet, calls the driver whenever the folder exists, mounted or not.
    pub async fn unmount(&self, folder: &Path) -> Result<(), FlexError> {
        if mount::state(folder)? != State::Missing {
            self.release_as("unmount", folder, &folder.to_string_lossy()).await?;
        }
        Ok(())
    }

    /// Makes no call when nothing is mounted at or beneath the folder.
    pub async fn unmount_device(&self, folder: &Path) -> Result<(), FlexError> {
        if !mountinfo::under(folder)?.is_empty() {
            self.release_as("unmountdevice", folder, &folder.to_string_lossy()).await?;
        }
        Ok(())
    }

    /// Makes the call, then sees to it that nothing is mounted at or beneath the folder. `given` is the
    /// driver's name for the folder, which may lead through a symlink.
    pub async fn release_as(&self, call: &str, folder: &Path, given: &str) -> Result<(), FlexError> {
        let was_mounted = !mountinfo::under(folder)?.is_empty();
        let outcome = self.call(&[call, given]).await;
        if mountinfo::under(folder)?.is_empty() {
            return match outcome {
                // It may have had more to do after unmounting, so it gets another try.
                Err(error) if was_mounted || is_unfinished(&error) => Err(error.into()),
                // A folder driver that failed has yet to clear its files away.
                Err(error) if !self.driver.verify_mount && files::is_occupied(folder)? => Err(error.into()),
                // Many drivers fail when there is nothing to unmount, which is the state that was asked for.
                Err(error) => {
                    tracing::warn!(%error, "a call failed, and nothing is mounted");
                    Ok(())
                }
                Ok(_) => Ok(()),
            };
        }
        // The driver may have had data to flush, so its refusal stands while a write can still land.
        if let Err(refusal) = outcome
            && !health::is_dead(folder).await
        {
            let in_use = unmount::users_of(folder).await?;
            return Err(match in_use.holders.is_empty() {
                true => refusal.into(),
                false => FlexError::RefusedInUse { in_use, refusal: Box::new(refusal) },
            });
        }
        Ok(unmount::safely(folder, self.driver.timeout).await?)
    }

    /// Detaches other namespaces' copies of the mounts that were on a folder.
    pub async fn drop_copies(&self, folder: &Path) -> Result<(), HostError> {
        off_thread_within(self.driver.timeout, folder, files::renew_mount_point).await
    }

    /// For a caller that keeps no records: what still holds the disks that were mounted on the folder. A disk
    /// that is mounted elsewhere in this namespace is left to whoever mounted it there.
    pub async fn holder_of(&self, disks: &DiskSet, folder: &Path) -> Result<Option<InUse>, HostError> {
        if disks.is_empty() {
            return Ok(None);
        }
        self.drop_copies(folder).await?;
        Ok(match disks.settle(|_| true).await? {
            DiskState::Held(in_use) => Some(in_use),
            DiskState::Free | DiskState::Shared(..) => None,
        })
    }
}

/// Whether the driver has not had its say.
fn is_unfinished(error: &CallError) -> bool {
    matches!(error.fault, Fault::Overlapped | Fault::TooMany | Fault::NotStarted { .. })
}
