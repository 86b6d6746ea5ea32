//! Makes the `unmount` and `unmountdevice` calls, and cleans up the mounts that they leave behind.

use std::path::{Path, PathBuf};

use crate::{
    host::{
        HostError,
        disk::disk_set::{DiskSet, DiskState},
        files,
        mount::{self, State, health, unmount},
        off_thread, off_thread_within,
        process::holders::InUse,
    },
    protocol::{
        StepError,
        call::{Answer, Call, CallError, Fault},
        driver::Driver,
    },
    state::{layout::Layout, mount_files::MountFiles},
};

/// Like the kubelet, calls the driver whenever the folder exists, mounted or not.
pub async fn unmount(driver: &dyn Driver, folder: &Path) -> Result<(), StepError> {
    if mount::state(folder)? != State::Missing {
        release(driver, Call::Unmount { folder }, folder).await?;
    }
    Ok(())
}

/// Like [`unmount`], for a caller that can mount the volume again. So it fails for data that is not stored yet, even
/// if the mount is dead or gone.
pub async fn unmount_once_stored(driver: &dyn Driver, folder: &Path) -> Result<(), StepError> {
    let was_mounted = mount::exists_under(folder)?;
    match driver.call(Call::Unmount { folder }).await {
        Err(error) if matches!(error.fault, Fault::Unstored(_)) => Err(error.into()),
        outcome => clear_after(driver, outcome, folder, was_mounted).await,
    }
}

/// Makes no call when nothing is mounted at or beneath the folder.
pub async fn unmount_device(driver: &dyn Driver, folder: &Path) -> Result<(), StepError> {
    if mount::exists_under(folder)? {
        release(driver, Call::UnmountDevice { folder }, folder).await?;
    }
    Ok(())
}

/// Makes the call, and then makes sure that nothing is mounted at or beneath the folder.
pub async fn release(driver: &dyn Driver, call: Call<'_>, folder: &Path) -> Result<(), StepError> {
    let was_mounted = mount::exists_under(folder)?;
    clear_after(driver, driver.call(call).await, folder, was_mounted).await
}

async fn clear_after(
    driver: &dyn Driver,
    outcome: Result<Option<Answer>, CallError>,
    folder: &Path,
    was_mounted: bool,
) -> Result<(), StepError> {
    if !mount::exists_under(folder)? {
        return match outcome {
            // The driver may have had more work to do after unmounting, so the call must be
            // retried.
            Err(error) if was_mounted || was_not_started(&error) => Err(error.into()),
            // A driver that fills the folder instead of mounting has failed, and still has to
            // remove its files.
            Err(error) if !driver.settings().verify_mount && files::is_occupied(folder)? => {
                Err(error.into())
            }
            // Many drivers fail when there is nothing to unmount, which is the state that was asked
            // for.
            Err(error) => {
                tracing::warn!(%error, "a call failed, and nothing is mounted");
                Ok(())
            }
            Ok(_) => Ok(()),
        };
    }
    // The driver may have had data to flush, so its error is returned as long as the mount can
    // still accept writes.
    if let Err(refusal) = outcome
        && !health::is_dead(folder).await
    {
        let in_use = unmount::users_of(folder).await?;
        return Err(match in_use.holders.is_empty() {
            true => refusal.into(),
            false => StepError::RefusedInUse {
                in_use,
                refusal: Box::new(refusal),
            },
        });
    }
    Ok(unmount::safely(folder, driver.settings().timeout).await?)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cleanup {
    Normal,
    /// The daemon may still be writing to a device that is about to be detached, so it has to exit first.
    BeforeDetach,
    /// The driver has not been asked, so its state is kept.
    Forced,
}

/// Removes the state, the secrets and the log of a mount that has gone. Returns where the state is kept,
/// if it may hold data.
pub async fn remove_mount_files(
    layout: &Layout,
    folder: &Path,
    how: Cleanup,
) -> Result<Option<PathBuf>, StepError> {
    let (files, keep) = (MountFiles::of(layout, folder), layout.leftovers_of(folder));
    if !files.exist() {
        return Ok(None);
    }
    let (waiting, state) = (files.clone(), files.state());
    if how == Cleanup::Forced {
        files.keep_marker().set(true)?;
        unmount::force_unmount(&state).await?;
    } else {
        // The driver may have mounted something in its state, such as the share that it took a folder
        // from. Its daemon may be using that, or may be the one that serves it.
        let _ = off_thread_within(unmount::TIMEOUT, &state, |state| {
            mount::unmount_all(state, mount::Unmount::Gently)
        })
        .await;
        if !off_thread(move || Ok(waiting.wait_for_daemon())).await? && how == Cleanup::BeforeDetach
        {
            return Err(StepError::DaemonRuns);
        }
        if mount::exists_under(&state)? {
            unmount::safely(&state, unmount::TIMEOUT).await?;
        }
    }
    Ok(off_thread(move || Ok(files.remove(&keep)?.then_some(keep))).await?)
}

/// Detaches the copies, in other mount namespaces, of the mounts that were on a folder.
pub async fn detach_mount_copies(driver: &dyn Driver, folder: &Path) -> Result<(), HostError> {
    off_thread_within(driver.settings().timeout, folder, files::renew_mount_point).await
}

/// Returns what still holds the disks that were mounted on the folder, for calling code that keeps
/// no records. A disk that is mounted elsewhere in this mount namespace is the responsibility of
/// whoever mounted it there.
pub async fn holder_of(
    driver: &dyn Driver,
    disks: &DiskSet,
    folder: &Path,
) -> Result<Option<InUse>, HostError> {
    if disks.is_empty() {
        return Ok(None);
    }
    detach_mount_copies(driver, folder).await?;
    Ok(match disks.settle(|_| true).await? {
        DiskState::Held(in_use) => Some(in_use),
        DiskState::Free | DiskState::Shared(..) => None,
    })
}

/// Whether the call failed before the driver was started.
fn was_not_started(error: &CallError) -> bool {
    matches!(
        error.fault,
        Fault::Overlapped | Fault::TooMany | Fault::NotStarted { .. }
    )
}
