//! Keeps reserved images whole while they are in use, and lets sparse ones give their space back.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use crate::{
    host::{
        disk::{DiskError, image, loop_device},
        off_thread_within,
    },
    state::volume::Device,
    volumes::{VolumeError, context::Context},
};

/// Where sysfs is read-only, `fstrim` takes an image's space for up to this long.
const PERIOD: Duration = Duration::from_secs(1);
const IDLE_PERIOD: Duration = Duration::from_secs(5);
/// An image may be on a share that does not answer.
const TIMEOUT: Duration = Duration::from_secs(10);

fn image_of(device: &Device) -> Option<&Path> {
    let path = Path::new(device.progress.path.as_ref()?);
    (path.is_absolute() && !path.starts_with("/dev")).then_some(path)
}

/// A volume works without its reservation, so a failure here stops nothing.
async fn with_image(device: &Device, work: fn(&Path) -> Result<(), crate::host::HostError>) {
    if let Some(path) = image_of(device)
        && let Err(error) = off_thread_within(TIMEOUT, path, work).await
    {
        tracing::warn!(%error, "an image's space may not be reserved");
    }
}

/// Call this once the image has its loop device.
pub async fn protect(device: &Device) {
    with_image(device, |path| {
        image::forbid_discards(path).and(image::refill(path).map(drop))
    })
    .await;
}

/// Call this once the image has lost its loop device.
pub async fn unprotect(device: &Device) {
    with_image(device, |_| loop_device::renew_unused()).await;
}

/// The mount option with which a filesystem in a sparse image frees the space of deleted files.
pub async fn discard_option(device: &Device, fs_type: &str) -> Option<String> {
    let path = image_of(device).filter(|_| matches!(fs_type, "ext4" | "xfs" | "btrfs"))?;
    let is_sparse = |path: &Path| {
        Ok(path
            .metadata()
            .is_ok_and(|own| own.is_file() && !image::is_reserved(&own) && image::holes(&own) > 0))
    };
    (off_thread_within(TIMEOUT, path, is_sparse).await.ok()?).then(|| "discard".to_owned())
}

/// On a full disk, fsck and mount report damage that more space would mend.
pub async fn explain(device: &Device, error: VolumeError) -> VolumeError {
    let Some(path) = image_of(device) else {
        return error;
    };
    match off_thread_within(TIMEOUT, path, |path| Ok(image::is_starved(path))).await {
        Ok(true) => {
            tracing::warn!(%error, "a volume on a full disk cannot be mounted");
            DiskError::Full(path.display().to_string()).into()
        }
        _ => error,
    }
}

pub async fn keep_reserved(cx: Arc<Context>) {
    loop {
        let devices = cx
            .table
            .find(|own: &Device| image_of(own).is_some() && own.is_of_this_boot());
        let paths = Vec::from_iter(devices.iter().filter_map(image_of).map(PathBuf::from));
        let refill = move |_: &Path| {
            Ok(paths
                .iter()
                .filter(|path| image::refill(path).unwrap_or(true))
                .count())
        };
        let has_any = !devices.is_empty()
            && (off_thread_within(TIMEOUT, Path::new("the images"), refill).await)
                .is_ok_and(|count| count > 0);
        tokio::select! {
            () = tokio::time::sleep(if has_any { PERIOD } else { IDLE_PERIOD }) => {}
            () = cx.published.notified(), if !has_any => {}
        }
    }
}
