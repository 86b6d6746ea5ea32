//! What the work of every task shares: its inputs, its progress, and whether it is still wanted.

use std::collections::BTreeMap;

use flexor_api::{Cut, FlexTask, FlexTaskStatus, MoveReport, PersistentVolumeRef, Transfer};
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use crate::{
    cluster::call,
    state::volume::{CommandInputs, VolumeSpec},
    volumes::{VolumeError, context::Context},
};

pub struct TaskControl {
    /// Closes when the task is deleted.
    pub seen: watch::Receiver<FlexTask>,
    pub progress: watch::Sender<(Option<String>, Option<Transfer>)>,
    /// Unlike the progress, a change of this is written at once.
    pub status: watch::Sender<Option<FlexTaskStatus>>,
}

/// What a task that has succeeded gives.
#[derive(Default)]
pub struct Done {
    pub outputs: BTreeMap<String, String>,
    pub cut: Option<Cut>,
    pub moving: Option<MoveReport>,
}

impl TaskControl {
    pub fn announce(&self, outputs: BTreeMap<String, String>) {
        self.status
            .send_modify(|own| own.get_or_insert_default().outputs = outputs);
    }

    /// Says why the last try has failed, while the task goes on.
    pub fn report_error(&self, error: Option<String>) {
        self.status
            .send_modify(|own| own.get_or_insert_default().error = error);
    }

    pub fn report_move(&self, report: Option<MoveReport>) {
        let report = report.map(Box::new);
        self.status.send_if_modified(|own| {
            std::mem::replace(&mut own.get_or_insert_default().moving, report.clone()) != report
        });
    }

    /// Completes when the task is cancelled or deleted.
    pub async fn cancelled(&self) {
        let _ = self.seen.clone().wait_for(FlexTask::is_cancelled).await;
    }

    pub fn report(&self, progress: impl ToString) {
        self.progress
            .send_modify(|own| own.0 = Some(progress.to_string()));
    }

    pub fn check_wanted(&self) -> Result<(), VolumeError> {
        (self.seen.has_changed().map(drop)).map_err(|_| VolumeError::Withdrawn)
    }
}

/// Asks the API server itself whether the task still exists. The agent's cache can be stale and not know it, as
/// after a restore of etcd.
pub async fn confirm(cx: &Context, task: &FlexTask) -> Result<(), VolumeError> {
    let api = Api::<FlexTask>::all(cx.catalogue.client.clone());
    let live = call(api.get_metadata_opt(&task.name_any())).await;
    (live.map_err(VolumeError::Unconfirmed)?)
        .filter(|live| live.uid() == task.uid())
        .map(drop)
        .ok_or(VolumeError::Withdrawn)
}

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
