//! Reports the volumes and devices that cannot be removed from the node.

use std::path::Path;

use flexor_api::{FlexTask, Problem};
use kube::ResourceExt;

use crate::{
    cluster::pod::PodId,
    state::volume::{Device, Publication},
    support::describe,
    volumes::{
        backend::{Backends, Removal},
        context::Context,
        error::VolumeError,
        table::{
            entry::{Entry, State, Type},
            row::{DeviceRow, VolumeRow},
        },
    },
};

/// Sends the pod an event about a failed teardown. The kubelet only logs the failure, so a pod that
/// stays Terminating would not show the reason.
pub fn report_stuck(cx: &Context, pod: &PodId, volume: &str, target: &Path, error: &str) {
    cx.table.set_unhealthy(target, true);
    let previous_error = cx
        .table
        .with_mount(target, |row| row.unmount_error.replace(error.to_owned()));
    if previous_error.as_deref() != Some(error) && !pod.name.is_empty() {
        let message =
            format!("The volume {volume:?} cannot be removed yet, and is tried again: {error}");
        cx.table
            .warn(target, pod, Problem::new("FailedUnmount", message));
    }
    cx.table.record_error(target, error);
}

pub fn report_stuck_device(cx: &Context, device: &Device, error: &VolumeError) {
    let uid = cx.layout.inline_pod_of(&device.folder).unwrap_or_default();
    let pod = PodId {
        namespace: device.spec.namespace.clone().unwrap_or_default(),
        uid,
        ..PodId::default()
    };
    let mut entry = Entry::new(pod, &device.spec.name, Type::Flex, &device.folder)
        .with_driver(&device.driver.name, device.volume_id.clone());
    entry.revision = (device.driver.pinned.as_ref()).map(|pinned| pinned.revision.clone());
    list_stuck_device(cx, entry, &describe(error));
}

pub fn report_stuck_detach(cx: &Context, task: &FlexTask, key: &Path, error: &VolumeError) {
    let volume = &task.spec.volume;
    let pod = PodId {
        namespace: volume.namespace.clone().unwrap_or_default(),
        ..PodId::default()
    };
    let entry = Entry::new(pod, &volume.name, Type::Flex, key)
        .with_driver(&volume.driver, volume.handle.clone());
    cx.table
        .with_device(key, |row| row.stuck_detach = Some(Box::new(task.clone())));
    list_stuck_device(cx, entry, &describe(error));
}

/// Adds a stuck device to the table. Its last pod has gone by now, so the event is sent to the
/// FlexDriver.
pub fn list_stuck_device(cx: &Context, mut entry: Entry, error: &str) {
    let node = &cx.node;
    (entry.state, entry.unhealthy) = (State::Unmounting, true);
    let message = format!(
        "The volume {:?} cannot leave {node} yet, and is tried again: {error}",
        entry.volume
    );
    warn_on_driver(cx, &entry, Problem::new("FailedUnmountDevice", message));
    cx.table.mark_stuck(entry, error);
}

pub fn warn_on_driver(cx: &Context, entry: &Entry, problem: Problem) {
    let driver = entry.driver.as_ref().and_then(|name| name.parse().ok());
    if let Some(reference) = driver.and_then(|driver| cx.catalogue.reference(&driver)) {
        cx.events.warning(reference, problem);
    }
}

/// Removes a publication, and tells its pod if that fails. The caller holds the volume's lock.
pub async fn remove_and_report(
    cx: &Context,
    backends: &Backends,
    publication: Publication,
) -> Result<(), VolumeError> {
    let Publication {
        pod, name, target, ..
    } = publication.clone();
    let outcome = backends.remove(publication, Removal::Normal).await;
    match &outcome {
        Err(error) => report_stuck(cx, &pod, &name, &target, &describe(error)),
        Ok(()) => cx.table.forget(&target),
    }
    outcome
}

/// Whether an administrator has released this detach, so that it succeeds without a call to the
/// driver.
pub fn is_released(cx: &Context, task: &FlexTask) -> bool {
    cx.table.with_volume(&task.spec.volume.handle, |row| {
        row.released_detaches.contains(&task.name_any())
    })
}

/// Forgets a task that the controller no longer asks for.
pub fn forget_task(cx: &Context, id: &str) {
    cx.table.with_rows(|_, row: &mut VolumeRow| {
        row.released_detaches.retain(|released| released != id);
        None::<()>
    });
    let failed = cx.table.with_rows(|key, row: &mut DeviceRow| {
        row.stuck_detach
            .as_ref()
            .filter(|detach| detach.name_any() == id)
            .map(|_| key.to_owned())
    });
    failed.iter().for_each(|key| cx.table.clear_problems(key));
}
