//! Does the work of this node's FlexTasks.

mod attaching;
mod control;
mod provisioning;

use std::collections::BTreeMap;

use flexor_api::{Action, DEVICE_OUTPUT, FlexTask};

pub use self::{
    attaching::detach,
    control::{Done, TaskControl},
    provisioning::{
        Storage, check_unused, expire_made_markers, open_storage_driver, remove_left_secrets,
        secrets_of,
    },
};
use crate::volumes::{
    VolumeError,
    context::Context,
    flex::{
        copy,
        moving::{
            self,
            custody::{self, User},
        },
        space::usage,
    },
};

/// Makes one try.
pub async fn run_task(
    cx: &Context,
    task: &FlexTask,
    control: &TaskControl,
) -> Result<Done, VolumeError> {
    let outcome = run(cx, task, control).await;
    let (action, volume) = (task.spec.action, &task.spec.volume);
    // This follows a failure too, which may show that the figure was out of date.
    if action.is_copy()
        || matches!(
            action,
            Action::Provision | Action::Clone | Action::Move | Action::Expand | Action::Delete
        )
    {
        let _ = cx.storage_changed.send(volume.driver.clone());
    }
    if let Some(bytes) = task.spec.new_bytes.filter(|_| outcome.is_ok()) {
        usage::note_growth(cx, &volume.handle, bytes);
    }
    outcome
}

async fn run(cx: &Context, task: &FlexTask, control: &TaskControl) -> Result<Done, VolumeError> {
    let (spec, mut outputs) = (&task.spec, BTreeMap::new());
    if spec.action == Action::Clone || spec.action.is_copy() {
        return Box::pin(copy::run(cx, task, control)).await;
    }
    if spec.action == Action::Move {
        return Box::pin(moving::run(cx, task, control)).await;
    }
    let (handle, name) = (&spec.volume.handle, &spec.volume.name);
    if spec.action == Action::Attach {
        custody::wait_for_handover(cx, handle).await;
    }
    if spec.action == Action::Delete && moving::may_delete(cx, spec)? {
        control.report("Waiting for the volume's last pod to end");
        provisioning::wait_for_unpublish(cx, &spec.volume.handle).await;
    }
    control.report("Waiting for other work on the volume");
    let _lock = cx.locks.take(&spec.volume.handle).await;
    control.check_wanted()?;
    control.report(format!("Running {}", spec.action.name()));
    match spec.action {
        Action::Attach => {
            custody::admit(cx, handle, name, User::Pod).await?;
            drop(outputs.insert(DEVICE_OUTPUT.to_owned(), attaching::attach(cx, spec).await?))
        }
        Action::Detach => detach(cx, task).await?,
        Action::Expand => {
            custody::admit(cx, handle, name, User::Other).await?;
            attaching::expand(cx, spec).await?
        }
        Action::Delete if !moving::may_delete(cx, spec)? => {}
        Action::Provision | Action::Delete => {
            outputs = provisioning::run(cx, task, control).await?
        }
        Action::CheckSecret => drop(secrets_of(cx, spec.secret.as_ref()).await?),
        // The agent answers the first from its pods.
        Action::ReportUse
        | Action::Clone
        | Action::Copy
        | Action::Send
        | Action::Receive
        | Action::Move => {}
    }
    Ok(Done {
        outputs,
        ..Done::default()
    })
}
