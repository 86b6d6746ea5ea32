//! Handles native `flexVolume` volumes, which the kubelet mounts through a shim. The agent does not
//! mount them: it receives the shim's reports, and publishes their state and events.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use flexor_api::DriverName;

use super::stuck::{list_stuck_device, report_stuck};
use crate::{
    cluster::pod::PodId,
    host::{
        files,
        mount::{self, health},
    },
    protocol::reports::ShimResult,
    state::shim::{self, Pin},
    volumes::{
        VolumeError,
        context::Context,
        flex::describe_fault,
        recovery::selection::SelectionError,
        table::{
            entry::{Entry, Type},
            row::DeviceRow,
        },
    },
};

pub fn record_shim_call(
    cx: &Context,
    ShimResult {
        driver,
        call,
        folder,
        error,
    }: ShimResult,
) {
    // A native volume that works has only its shim's record, and no row.
    cx.table.note_change();
    match (call.as_str(), entry_of(cx, &driver, &folder), error) {
        ("mount", Some(mut attempt), error) => {
            attempt.failed_revision = cx
                .catalogue
                .serving_revision(&driver)
                .filter(|_| error.is_some());
            // The kubelet does not call `mountdevice` for a device that it failed to unmount, so
            // the device's problems are cleared at `mount`.
            let devices = cx
                .table
                .with_rows(|_, row: &mut DeviceRow| row.stuck_entry())
                .into_iter();
            let is_wanted = |device: &Entry| {
                (device.kind, &device.driver, &device.volume)
                    == (Type::Supervised, &attempt.driver, &attempt.volume)
            };
            devices
                .filter(is_wanted)
                .for_each(|device| cx.table.clear_problems(&device.target));
            cx.table.end_attempt(attempt, error);
        }
        ("unmount", Some(_), None) => cx.table.forget(&folder),
        ("unmount", Some(entry), Some(error)) => {
            let pod = cx.pods.id_of(&entry.pod_uid).unwrap_or(entry.pod_id());
            report_stuck(cx, &pod, &entry.volume, &folder, &error);
        }
        ("unmountdevice", _, Some(error)) => {
            let entry = Entry::new(
                PodId::default(),
                &files::name_of(&folder),
                Type::Supervised,
                &folder,
            );
            let lock_key = shim::lock_key(&driver, &folder.to_string_lossy());
            list_stuck_device(cx, entry.with_driver(&driver, lock_key), &error);
        }
        ("mountdevice" | "unmountdevice", _, None) => cx.table.clear_problems(&folder),
        _ => {}
    }
}

/// Tells the pod if the folder is a native volume's, and has died with its daemon.
pub async fn report_if_broken(cx: Arc<Context>, folder: PathBuf) {
    let pin = Pin::of(&cx.layout.state, &folder);
    if let Some(entry) = pin.and_then(|pin| entry_of(&cx, &pin.driver, &folder))
        && let Some(fault) = health::fault(&folder).await.filter(|fault| fault.is_dead())
    {
        let pod = cx.pods.id_of(&entry.pod_uid).unwrap_or(entry.pod_id());
        let problem = describe_fault(
            &cx,
            &folder,
            &entry.volume,
            fault,
            std::slice::from_ref(&folder),
        )
        .await;
        cx.table.set_unhealthy(&folder, true);
        cx.table.warn(&folder, &pod, problem);
    }
}

/// Marks a native volume as released. The shim does the work at the kubelet's next call, because
/// only that call can make the kubelet wait while the disk is still in use.
pub fn release_native(cx: &Context, folder: &Path) -> Result<(), VolumeError> {
    if !mount::exists_under(folder)? {
        return Err(SelectionError::NotMounted.into());
    }
    Ok(Pin::release(&cx.layout.state, folder)?)
}

/// Returns `None` unless the folder is a pod's volume folder:
/// `pods/<UID>/volumes/<vendor>~<name>/<volume>`.
pub fn entry_of(cx: &Context, driver: &DriverName, folder: &Path) -> Option<Entry> {
    let uid = files::name_of(folder.ancestors().nth(3)?);
    let name = files::name_of(folder);
    let own = Path::new(&uid)
        .join("volumes")
        .join(driver.folder())
        .join(&name);
    let as_given = cx.layout.kubelet_root.join("pods").join(&own);
    let entry = Entry::new(
        PodId {
            uid,
            ..PodId::default()
        },
        &name,
        Type::Supervised,
        folder,
    );
    let lock_key = shim::lock_key(driver, &as_given.to_string_lossy());
    folder
        .ends_with(own)
        .then(|| entry.with_driver(driver, lock_key))
}
