//! Has the driver mount a dead volume again on its own folder. The pod keeps the dead mount meanwhile.

use std::{path::Path, sync::Arc, time::Duration};

use super::{dead_files, error::HealError};
use crate::{
    host::{
        HostError,
        mount::{self, Unmount, mount_tree, mountinfo},
        off_thread, off_thread_within,
        process::daemon_processes::{self, Leftovers},
    },
    protocol::{
        driver::Driver,
        options::{MountContext, Secrets},
        steps,
    },
    state::{
        mount_files::MountFiles,
        volume::{Device, FlexVolume, Mounter, Publication},
    },
    volumes::{
        VolumeError,
        context::Context,
        flex::{
            calls::{charge_secret_files, open_pod_driver, remember_secrets, wait_for_calls},
            mount::{
                folders::{device_folder, pod_folder},
                origin, refresh,
            },
        },
        request::MAX_ARGUMENT_BYTES,
    },
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// If the API server is slower than this, a command gets the secrets that its last mount had.
const SECRET_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether the topmost mount at the path is FUSE with no daemon. One that stalls gives an error.
pub async fn is_disconnected(point: &Path) -> Result<bool, HostError> {
    let look =
        |point: &Path| Ok(mount_tree::open_point(point).is_ok_and(mount_tree::is_disconnected));
    off_thread_within(PROBE_TIMEOUT, point, look).await
}

/// An earlier try may have removed the dead mount, and failed to make the new one.
pub async fn needs_mount(folder: &Path) -> Result<bool, HostError> {
    Ok(!mount::state(folder)?.is_mount() || is_disconnected(folder).await?)
}

/// Whether the folder has the kind of filesystem that the target has. A driver may mount in layers, and a lower
/// one must never reach the pod.
pub fn has_same_kind(folder: &Path, target: &Path) -> Result<bool, HostError> {
    let kind = |point| mountinfo::at(point).map(|found| found.map(|mount| mount.fs_type));
    Ok(mount::state(folder)?.is_mount() && kind(folder)? == kind(target)?)
}

/// Returns whether the driver has mounted the volume. The caller holds the volume's lock. A death that it has not noticed
/// yet is left for its next try, since a new mount would erase the cause.
pub async fn remount(
    cx: &Arc<Context>,
    publication: &Publication,
    volume: &FlexVolume,
    is_noticed: bool,
) -> Result<bool, HealError> {
    // A mount from before the agent's restart may be about to succeed.
    wait_for_calls(cx, &publication.volume_id).await?;
    let folder = pod_folder(cx, publication, volume);
    if !is_disconnected(&publication.target).await? || !is_noticed {
        return Ok(false);
    }
    let files = MountFiles::of(&cx.layout, &folder);
    dead_files::note_device(publication, &files).await?;
    if has_same_kind(&folder, &publication.target)? && !is_disconnected(&folder).await? {
        files.abandoned_marker().set(false)?;
        return Ok(false);
    }
    // The old daemon may have left writes in its state, and only a new one that works takes those over.
    files.abandoned_marker().set(true)?;
    if !mount_tree::is_supported() {
        return Err(HealError::OldKernel);
    }
    // Such a folder is a link to the dead mount, or has it nested inside.
    if !mountinfo::under(&folder)?.is_empty() && !mount::state(&folder)?.is_mount()
        || folder.is_symlink()
    {
        return Err(HealError::NotMounted);
    }
    let outcome = mount_again(cx, publication, volume).await;
    refresh::start(cx, &publication.target, true);
    outcome?;
    if !has_same_kind(&folder, &publication.target)? {
        files.abandoned_marker().set(true)?;
        return Err(HealError::NotMounted);
    }
    Ok(true)
}

/// Starts a new daemon in place of one that has died. The caller holds the volume's lock, and starts `refresh` afterwards.
pub async fn mount_again(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<(), HealError> {
    let folder = pod_folder(cx, publication, volume);
    let files = MountFiles::of(&cx.layout, &folder);
    let device: Option<Device> = cx.table.get(&device_folder(cx, publication, volume));
    let dead_device = match &device {
        Some(device) if device.progress.mounted_by == Some(Mounter::Driver) => {
            needs_mount(&device.folder).await?.then_some(device)
        }
        _ => None,
    };
    for dead in dead_device
        .map(|device| &device.folder)
        .into_iter()
        .chain([&folder])
    {
        end_processes(cx, dead).await?;
    }
    let context = context_of(cx, publication, volume, &files).await?;
    remember_secrets(cx, publication, &context.secrets);
    let driver = open_pod_driver(cx, publication, volume).await?;
    if let Some(device) = dead_device {
        remount_device(cx, &*driver, device).await?;
    }
    clear(cx, &folder).await?;
    if volume.command_inputs().is_some() {
        charge_secret_files(cx, publication, &context.secrets)?;
    }
    // `mount` writes the secrets itself, and must not race with the task that follows them.
    refresh::stop(cx, &publication.target).await;
    let device_folder = device.as_ref().map(|device| &*device.folder);
    let outcome = steps::mount(&*driver, &volume.spec, &context, &folder, device_folder).await;
    if let Err(error) = outcome {
        // Whatever a failed mount has left must never reach the pod.
        clear(cx, &folder).await?;
        return Err(error.into());
    }
    Ok(files.abandoned_marker().set(false)?)
}

/// A FlexVolume driver may start its daemon in `mountdevice`, for all of the volume's pods on the node.
async fn remount_device(
    cx: &Context,
    driver: &dyn Driver,
    device: &Device,
) -> Result<(), HealError> {
    clear(cx, &device.folder).await?;
    let path = device.progress.path.as_deref().unwrap_or_default();
    let outcome = steps::mount_device(driver, &device.spec, &device.folder, path).await;
    if outcome.is_err() {
        clear(cx, &device.folder).await?;
    }
    Ok(outcome.map(drop)?)
}

/// Two daemons must never share one state.
async fn end_processes(cx: &Context, folder: &Path) -> Result<(), HealError> {
    let log_folder = MountFiles::of(&cx.layout, folder).in_memory;
    match off_thread(move || Ok(daemon_processes::end_leftovers(&log_folder))).await? {
        Leftovers::None => Ok(()),
        Leftovers::Daemon => Err(HealError::DaemonRuns),
        Leftovers::Unkillable => Err(HealError::ProcessLeft),
    }
}

/// Removes the folder's mounts, and the dead ones in its state. It never calls `unmount`, which may delete data.
async fn clear(cx: &Context, folder: &Path) -> Result<(), HostError> {
    let state = MountFiles::of(&cx.layout, folder).state();
    let detach = move |folder: &Path| {
        if mount::state(folder)?.is_mount() {
            // A nested mount would otherwise go from the pod too, and uncover its folder there.
            mount::make_private(folder)?;
        }
        mount::unmount_all(folder, Unmount::Detach)?;
        for inner in mountinfo::under(&state)?
            .iter()
            .filter(|inner| inner.is_fuse())
        {
            if mount_tree::open_point(&inner.point).is_ok_and(mount_tree::is_disconnected) {
                mount::detach(&inner.point)?;
            }
        }
        Ok(())
    };
    off_thread_within(PROBE_TIMEOUT, folder, detach).await
}

/// Returns what the kubelet gave at the first mount, with the Secret as it is now.
async fn context_of(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
    files: &MountFiles,
) -> Result<MountContext, VolumeError> {
    let context = origin::mount_context(cx, publication, volume).await?;
    let (current, kept) = (
        origin::secrets(cx, publication, volume),
        // After a reboot, an `unmount` has made the folder again with no files.
        (files.read_secrets().map(Secrets))
            .filter(|kept| !kept.0.is_empty() || !volume.driver.saw_secrets),
    );
    let is_small =
        |secrets: &Secrets| secrets.0.values().map(Vec::len).sum::<usize>() <= MAX_ARGUMENT_BYTES;
    let secrets = match kept {
        Some(kept) if volume.driver.saw_secrets => {
            let current = tokio::time::timeout(SECRET_TIMEOUT, current).await;
            current
                .ok()
                .and_then(Result::ok)
                .filter(is_small)
                .unwrap_or(kept)
        }
        Some(kept) => kept,
        None if volume.driver.saw_secrets => current.await?,
        None => Secrets::default(),
    };
    Ok(MountContext { secrets, ..context })
}
