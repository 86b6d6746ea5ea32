//! Makes the attach, detach and expand calls that the controller asks this node to make. The caller holds the volume's lock.

use flexor_api::{Action, DriverName, FlexTask, FlexTaskSpec};

use super::control::{confirm, inputs_of, spec_of};
use crate::{
    host::files,
    protocol::{call::Sizes, driver::Driver, options::OptionsError, steps},
    state::volume::{DriverUse, Reattachment},
    volumes::{
        VolumeError,
        context::Context,
        flex::{
            calls::open_driver,
            device::{
                disks::{attachment_key, forget_disks, record_attached},
                release::check_detachable,
            },
            mount::unpublish::release_devices_of,
        },
        report::stuck::{is_released, report_stuck_detach},
    },
};

fn driver_name(spec: &FlexTaskSpec) -> Result<DriverName, OptionsError> {
    Ok(spec.volume.driver.parse()?)
}

async fn serving_driver(cx: &Context, spec: &FlexTaskSpec) -> Result<Box<dyn Driver>, VolumeError> {
    let (volume, name) = (&spec.volume, driver_name(spec)?);
    let used = DriverUse {
        pinned: Some(cx.catalogue.pin(&name).await?),
        name,
        // Before the volume's first attach, the driver has not received any secret.
        saw_secrets: volume.has_secrets && spec.action != Action::Attach,
        inputs: Some(inputs_of(volume)),
    };
    open_driver(cx, &used, &spec_of(volume), &volume.handle, None).await
}

async fn forget_reattachment(cx: &Context, handle: &str) -> Result<(), VolumeError> {
    match cx.table.get::<Reattachment>(handle.as_ref()) {
        Some(outdated) => Ok(cx.table.remove(&outdated).await?),
        None => Ok(()),
    }
}

pub async fn expand(cx: &Context, spec: &FlexTaskSpec) -> Result<(), VolumeError> {
    let volume = &spec.volume;
    let folder = cx
        .layout
        .device_folder(&driver_name(spec)?, &volume.name, None);
    let sizes = Sizes {
        old: volume.bytes.unwrap_or(0),
        new: spec.new_bytes.unwrap_or(0),
    };
    let driver = serving_driver(cx, spec).await?;
    Ok(steps::expand_volume(&*driver, &spec_of(volume), &folder, sizes).await?)
}

/// Returns the device.
pub async fn attach(cx: &Context, spec: &FlexTaskSpec) -> Result<String, VolumeError> {
    let (volume, name) = (&spec.volume, &driver_name(spec)?);
    forget_reattachment(cx, &volume.handle).await?;
    let driver = serving_driver(cx, spec).await?;
    if !driver.settings().capabilities.attach {
        return Ok(String::new());
    }
    let _lock = cx.locks.take(&attachment_key(name, &volume.name)).await;
    record_attached(cx, &volume.handle, name, &spec_of(volume)).await;
    Ok(steps::attach(&*driver, &spec_of(volume), &spec.node).await?)
}

pub async fn detach(cx: &Context, task: &FlexTask) -> Result<(), VolumeError> {
    let (spec, layout) = (&task.spec, &cx.layout);
    let (volume, name) = (&spec.volume, &driver_name(spec)?);
    let is_own = spec.other_node.is_none();
    confirm(cx, task).await?;
    if is_own {
        forget_reattachment(cx, &volume.handle).await?;
        release_devices_of(cx, &volume.handle).await?;
    }
    let marker = layout.detach_marker(name, &volume.name, spec.attached_node());
    let call = async {
        let key = attachment_key(name, &volume.name);
        let _lock = cx.locks.take(&key).await;
        if is_own {
            check_detachable(cx, task, &key).await?;
        }
        if is_released(cx, task) {
            return Ok(files::remove_file(&marker)?);
        }
        let driver = serving_driver(cx, spec).await?;
        Ok(steps::detach(
            &*driver,
            &spec_of(volume),
            spec.attached_node(),
            !spec.never_attached,
            &marker,
        )
        .await?)
    };
    // A detach for a failed node is listed under the marker's path, because this node may be using
    // the device folder itself.
    let listed_as = if is_own {
        layout.device_folder(name, &volume.name, None)
    } else {
        marker.clone()
    };
    call.await
        .inspect_err(|error| report_stuck_detach(cx, task, &listed_as, error))?;
    cx.table.clear_problems(&listed_as);
    if is_own {
        forget_disks(cx, &volume.handle).await?;
    }
    cx.table
        .with_volume(&volume.handle, |row| row.redactor = None);
    Ok(())
}
