//! Removes orphans, which are volumes and devices that the kubelet will never ask about again.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    host::{container, process},
    state::volume::{Device, DiskUse, Publication, Reattachment},
    support::lock,
    volumes::{
        VolumeError,
        backend::{Backends, Removal},
        context::Context,
        flex::{is_retry_due, release_persistent_device, release_self_attached_device, users_of},
        report::{listing::forget_deleted_pods, stuck::remove_and_report},
        table::row::RowRecord,
    },
};

const PERIOD: Duration = Duration::from_secs(60);
/// The first period is short, because it is not yet known which volumes from before this process
/// are orphans. It doubles until it reaches [`PERIOD`].
const INITIAL_PERIOD: Duration = Duration::from_secs(5);

pub async fn clean_up_orphans(shared: Arc<Context>, backends: Arc<Backends>) {
    let cx = &*shared;
    let boot_id = process::boot_id();
    remove_outdated(cx, |found: &Reattachment| found.boot_id != boot_id).await;
    remove_outdated(cx, |found: &DiskUse| found.boot_id != boot_id).await;
    let mut pods = cx.pods.clone();
    while !matches!(pods.health(), Some(Ok(()))) {
        pods.changed().await;
    }
    // Each removal is a task of its own, since any of them may hang.
    let running = Arc::new(Mutex::new(BTreeSet::<PathBuf>::new()));
    let mut period = INITIAL_PERIOD;
    loop {
        let publications = cx
            .table
            .find::<Publication>(|_| true)
            .into_iter()
            .filter(|found| is_abandoned(cx, found));
        let devices = cx
            .table
            .find::<Device>(|_| true)
            .into_iter()
            .filter(|found| is_unused(cx, found));
        for key in publications
            .map(|found| found.target)
            .chain(devices.map(|found| found.folder))
        {
            if lock(&running).insert(key.clone()) {
                let (cx, backends, running) = (shared.clone(), backends.clone(), running.clone());
                tokio::spawn(async move {
                    if let Err(error) = remove_orphan(&cx, &backends, &key).await {
                        tracing::warn!(path = ?key, %error, "an abandoned volume cannot be removed yet");
                    }
                    lock(&running).remove(&key);
                });
            }
        }
        forget_deleted_pods(cx);
        cx.table.repeat_warnings();
        tokio::select! {
            () = tokio::time::sleep(period) => period = (period * 2).min(PERIOD),
            // A burst of removals needs only one more pass.
            () = cx.devices_changed.notified() => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn remove_outdated<R: RowRecord>(cx: &Context, is_outdated: impl Fn(&R) -> bool) {
    for key in cx.table.keys(&is_outdated) {
        // The key of these records is the volume ID. A publish may have rewritten the record by
        // now, so it is checked again under the lock.
        let _lock = cx.locks.take(&key.to_string_lossy()).await;
        if let Some(outdated) = cx.table.get(&key).filter(&is_outdated)
            && let Err(error) = cx.table.remove(&outdated).await
        {
            tracing::warn!(%error, "an outdated record stays");
        }
    }
}

/// The kubelet unpublishes a volume itself, as long as the agent keeps running and the kubelet's
/// folder for the volume exists. Only the other volumes can be abandoned.
fn is_abandoned(cx: &Context, publication: &Publication) -> bool {
    let is_forgotten = || {
        publication
            .target
            .parent()
            .is_some_and(|folder| matches!(folder.try_exists(), Ok(false)))
    };
    cx.pods.is_known_deleted(&publication.pod.uid)
        && !cx.table.is_newer::<Publication>(&publication.target)
        && (cx.table.is_inherited(publication) || is_forgotten())
}

/// It is safe to release a PersistentVolume's unused device, because it is mounted again when a pod
/// next needs it.
fn is_unused(cx: &Context, device: &Device) -> bool {
    (device.is_self_attached || cx.table.is_inherited(device))
        && is_retry_due(cx, &device.folder)
        && !cx.table.is_newer::<Device>(&device.folder)
        && users_of(cx, &device.folder).is_empty()
}

/// Takes the volume's lock, checks again that it is an orphan, and removes it.
async fn remove_orphan(cx: &Context, backends: &Backends, key: &Path) -> Result<(), VolumeError> {
    let Some(volume_id) = cx.table.volume_id(key) else {
        return Ok(());
    };
    let _lock = cx.locks.take(&volume_id).await;
    // A pod that was deleted by force may still run.
    let is_idle =
        |found: &Publication| !tokio::task::block_in_place(|| container::pod_runs(&found.pod.uid));
    if let Some(publication) = cx
        .table
        .get(key)
        .filter(|found| is_abandoned(cx, found) && is_idle(found))
    {
        tracing::info!(target = ?key, "removing a volume whose pod is gone");
        remove_and_report(cx, backends, publication).await?;
        for device in cx
            .table
            .find::<Device>(|found| found.volume_id == volume_id && !found.is_self_attached)
        {
            if users_of(cx, &device.folder).is_empty() {
                release_persistent_device(cx, device).await?;
            }
        }
    } else if let Some(device) = cx.table.get(key).filter(|found| is_unused(cx, found)) {
        match device.is_self_attached {
            true => release_self_attached_device(cx, device, Removal::Normal).await?,
            false => release_persistent_device(cx, device).await?,
        }
    }
    Ok(())
}
