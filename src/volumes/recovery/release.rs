//! Implements `flexor release`, which removes a stuck volume from the node even if its driver
//! refuses.

use std::path::Path;

use flexor_api::Problem;
use kube::ResourceExt;

use super::selection::SelectionError;
use crate::{
    state::volume::{Device, Phase, Publication},
    telemetry::operation::logged,
    volumes::{
        backend::{Backends, Removal},
        context::Context,
        error::VolumeError,
        flex::{detach, release_device, users_of},
        report::{native::release_native, stuck::warn_on_driver},
        table::entry::{Entry, State, Type},
    },
};

/// Releases the volume by force. A disk that the kernel still holds is not released.
pub async fn release(cx: &Context, backends: &Backends, entry: &Entry) -> Result<(), VolumeError> {
    release_entry(cx, backends, entry).await?;
    let message = format!(
        "An administrator released the volume {:?} on {}, without the driver's consent",
        entry.volume, cx.node
    );
    warn_on_driver(cx, entry, Problem::new("VolumeReleased", message));
    Ok(())
}

async fn release_entry(
    cx: &Context,
    backends: &Backends,
    entry: &Entry,
) -> Result<(), VolumeError> {
    let key = &entry.target;
    if entry.kind == Type::Supervised {
        return release_native(cx, key);
    }
    let Some(volume_id) = cx.table.volume_id(key) else {
        return release_detach(cx, key).await;
    };
    // The volume may have been removed or mounted again during the wait for the lock.
    let _lock = cx.locks.take(&volume_id).await;
    if let Some(publication) = cx.table.get::<Publication>(key) {
        if publication.phase != Phase::Removing {
            return Err(SelectionError::NotStuck(State::Ready).into());
        }
        backends.remove(publication, Removal::Forced).await?;
        cx.table.forget(key);
    } else if let Some(device) = cx.table.get::<Device>(key) {
        if !users_of(cx, key).is_empty() {
            return Err(SelectionError::NotStuck(State::Ready).into());
        }
        release_device(cx, device, Removal::Forced).await?;
    }
    cx.released.notify_waiters();
    Ok(())
}

async fn release_detach(cx: &Context, key: &Path) -> Result<(), VolumeError> {
    let Some(task) = cx.table.with_device(key, |row| row.stuck_detach.clone()) else {
        return Ok(());
    };
    let volume_id = &task.spec.volume.handle;
    cx.table
        .with_volume(volume_id, |row| row.released_detaches.push(task.name_any()));
    let _lock = cx.locks.take(&task.spec.volume.handle).await;
    let outcome = logged("detach", detach(cx, &task)).await;
    if outcome.is_err() {
        cx.table.with_volume(volume_id, |row| {
            row.released_detaches.retain(|id| *id != task.name_any())
        });
    }
    cx.released.notify_waiters();
    outcome
}
