//! Makes the attach, detach and expand calls that the controller asks this node to make.

use flexor_api::{Action, DriverName, FlexNode, FlexNodeSpec, Operation, PersistentVolumeRef};
use kube::Api;

use super::{
    calls::{forget_secrets, open_driver},
    device::{
        disks::{attachment_key, forget_disks, record_attached},
        release::check_detachable,
    },
    mount::unpublish::release_devices_of,
};
use crate::{
    cluster::call,
    host::files,
    protocol::{call::Sizes, driver::Driver, options::OptionsError, steps},
    state::volume::{CommandInputs, DriverUse, Reattachment, VolumeSpec},
    volumes::{
        VolumeError,
        context::Context,
        report::stuck::{is_released, report_stuck_detach},
    },
};

pub fn spec_of(volume: &PersistentVolumeRef) -> VolumeSpec {
    VolumeSpec {
        name: volume.name.clone(),
        namespace: volume.namespace.clone(),
        fs_type: volume.fs_type.clone(),
        read_only: volume.read_only,
        options: volume.options.clone(),
    }
}

pub fn inputs_of(volume: &PersistentVolumeRef) -> CommandInputs {
    CommandInputs {
        volume: volume.name.clone(),
        claim: volume.claim.clone(),
        mount_options: volume.mount_options.clone(),
        bytes: volume.bytes,
        ..CommandInputs::default()
    }
}

/// Asks the API server itself whether this node still has the work. The agent's cache can be stale and not know it, as
/// after a restore of etcd.
pub async fn confirm_assigned(
    cx: &Context,
    has_work: impl Fn(&FlexNodeSpec) -> bool,
) -> Result<(), VolumeError> {
    let api = Api::<FlexNode>::all(cx.catalogue.client.clone());
    let node = call(api.get(&cx.node))
        .await
        .map_err(VolumeError::Unconfirmed)?;
    has_work(&node.spec)
        .then_some(())
        .ok_or(VolumeError::Withdrawn)
}

/// Returns the device for an attach, and an empty string for other actions.
pub async fn perform(cx: &Context, operation: &Operation) -> Result<String, VolumeError> {
    let volume = &operation.volume;
    let _lock = cx.locks.take(&volume.handle).await;
    let name: DriverName = volume.driver.parse().map_err(OptionsError::from)?;
    if operation.node == cx.node
        && let Some(outdated) = cx.table.get::<Reattachment>(volume.handle.as_ref())
    {
        cx.table.remove(&outdated).await?;
    }
    match operation.action {
        Action::Attach => return attach(cx, operation, &name).await,
        Action::Detach => detach(cx, operation, &name).await?,
        Action::Expand => {
            let folder = cx.layout.device_folder(&name, &volume.name, None);
            let (new, old) = (
                operation.new_bytes.unwrap_or(0),
                operation.old_bytes.unwrap_or(0),
            );
            let driver = serving_driver(cx, operation, &name).await?;
            steps::expand_volume(&*driver, &spec_of(volume), &folder, Sizes { old, new }).await?;
        }
    }
    Ok(String::new())
}

async fn serving_driver(
    cx: &Context,
    operation: &Operation,
    name: &DriverName,
) -> Result<Box<dyn Driver>, VolumeError> {
    let pinned = Some(cx.catalogue.pin(name).await?);
    // Before the volume's first attach, the driver has not received any secret.
    let saw_secrets = operation.volume.has_secrets && operation.action != Action::Attach;
    open_driver(
        cx,
        &DriverUse {
            name: name.clone(),
            pinned,
            saw_secrets,
            inputs: Some(inputs_of(&operation.volume)),
        },
        &spec_of(&operation.volume),
        &operation.volume.handle,
        None,
    )
    .await
}

async fn attach(
    cx: &Context,
    operation: &Operation,
    name: &DriverName,
) -> Result<String, VolumeError> {
    let (volume, driver) = (
        &operation.volume,
        serving_driver(cx, operation, name).await?,
    );
    if !driver.settings().capabilities.attach {
        return Ok(String::new());
    }
    let _lock = cx.locks.take(&attachment_key(name, &volume.name)).await;
    record_attached(cx, &volume.handle, name, &spec_of(volume)).await;
    Ok(steps::attach(&*driver, &spec_of(volume), &operation.node).await?)
}

async fn detach(cx: &Context, operation: &Operation, name: &DriverName) -> Result<(), VolumeError> {
    let (volume, layout) = (&operation.volume, &cx.layout);
    let is_own = operation.node == cx.node;
    confirm_assigned(cx, |spec| {
        spec.operations.iter().any(|own| own.id == operation.id)
    })
    .await?;
    if is_own {
        release_devices_of(cx, &volume.handle).await?;
    }
    let marker = layout.detach_marker(name, &volume.name, &operation.node);
    let call = async {
        let key = attachment_key(name, &volume.name);
        let _lock = cx.locks.take(&key).await;
        if is_own {
            check_detachable(cx, operation, &key).await?;
        }
        if is_released(cx, operation) {
            return Ok(files::remove_file(&marker)?);
        }
        let driver = serving_driver(cx, operation, name).await?;
        Ok(steps::detach(
            &*driver,
            &spec_of(volume),
            &operation.node,
            !operation.never_attached,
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
        .inspect_err(|error| report_stuck_detach(cx, operation, &listed_as, error))?;
    cx.table.clear_problems(&listed_as);
    if is_own {
        forget_disks(cx, &volume.handle).await?;
    }
    forget_secrets(cx, volume.handle.as_ref());
    Ok(())
}
