//! The record of one move. It is a ConfigMap in Flexor's namespace, which lasts until the spare copy is deleted.
//!
//! `docs/reference/moves.md` has the format, which later releases must be able to read.

use std::collections::BTreeMap;

use flexor_api::{
    Action, CopySpec, FlexTaskSpec, MoveSpec, NOT_FOR_BACKUP_LABEL, REPLACEMENT_LABEL, sha256_hex,
};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Time};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    controller::{
        cache::{Stored, Term},
        keys::{Job, Key},
        objects::{Volume, reference},
        tasks::provisioning_task,
    },
    protocol::options::add_outputs,
};

const LABEL: &str = "flexor.dev/move";
pub const KEY: &str = "move";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Inspecting,
    /// The source is sound, so a copy that an earlier move has left on the new node may go.
    Clearing,
    Preparing,
    /// The old node makes sure that the new volume is not its own.
    Comparing,
    Copying,
    /// The old node is asked to give the volume up.
    Leaving,
    /// It has, and the new node is told.
    Opening,
    /// The new node has the volume, and the PersistentVolume has yet to say so.
    Opened,
    /// The old copy is spare.
    Moved,
    /// The old node is asked to keep the volume.
    Staying,
    /// It has, and the PersistentVolume has yet to say so.
    Stayed,
    /// The new copy is spare.
    Returned,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Move {
    pub id: String,
    pub stage: Stage,
    pub from: String,
    pub to: String,
    /// The PersistentVolume as it was at the start.
    pub volume: Volume,
    /// Its options without the outputs of the old node, which must not decide what another node does as root.
    pub options: BTreeMap<String, String>,
    pub fingerprints: Vec<String>,
    /// What `provision` has written on the new node.
    pub outputs: BTreeMap<String, String>,
    /// The new node may have storage that is the source's own, so no `delete` may run there.
    pub is_doubtful: bool,
    /// The new node has storage of its own.
    pub is_made: bool,
    /// The PersistentVolume is to name the new node, before the handover.
    pub is_switched: bool,
    /// An eviction has failed to come once, so a cordon alone does not switch again.
    pub has_waited: bool,
    /// The last value of `flexor.dev/evicting`.
    pub eviction: Option<String>,
    /// A pod has had the volume on the old node.
    pub was_in_use: bool,
    /// The handover waits until a pod on the new node has the claim.
    pub needs_pod: bool,
    /// The new node has verified its copy.
    pub is_copied: bool,
    /// Why the move goes back, unless it was cancelled or is to begin again.
    pub failure: Option<String>,
    pub ended: Option<Time>,
}

impl Stored for ConfigMap {
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        Move::read(self).inspect(|own| own.terms(add));
    }

    fn keys(&self) -> Vec<Key> {
        let replacing = (self.labels().contains_key(REPLACEMENT_LABEL))
            .then(|| Job::Replace.key(&self.name_any()));
        let moving = Move::read(self).map(|own| Job::Move.key(own.volume.name()));
        replacing.into_iter().chain(moving).collect()
    }
}

impl Move {
    pub fn read(record: &ConfigMap) -> Option<Self> {
        serde_json::from_str(
            record
                .labels()
                .get(LABEL)
                .and(record.data.as_ref())?
                .get(KEY)?,
        )
        .ok()
    }

    /// Two leaders would choose the same name. A later move has another, since each move replaces the PersistentVolume.
    pub fn to_record(&self) -> ConfigMap {
        let hash = sha256_hex(json!([self.volume.uid(), self.to]).to_string());
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(format!("move-{}", &hash[..32])),
                labels: Some(
                    [LABEL, NOT_FOR_BACKUP_LABEL]
                        .map(|key| (key.into(), "true".into()))
                        .into(),
                ),
                ..ObjectMeta::default()
            },
            data: Some([(KEY.to_owned(), json!(self).to_string())].into()),
            ..ConfigMap::default()
        }
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.stage, Stage::Moved | Stage::Returned)
    }

    /// Whether the PersistentVolume may name a node that does not have the volume.
    pub fn is_unsettled(&self) -> bool {
        self.is_active()
            && (self.is_switched
                || !matches!(
                    self.stage,
                    Stage::Inspecting
                        | Stage::Clearing
                        | Stage::Preparing
                        | Stage::Comparing
                        | Stage::Copying
                ))
    }

    pub fn at(&self, stage: Stage) -> Self {
        Self {
            stage,
            ..self.clone()
        }
    }

    /// The volume and the eviction are terms of each move. An active one also has the volume as its source, and both its nodes.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let name = self.volume.name();
        add(Term::Volume(name));
        if self.is_active() {
            [
                Term::Source(name),
                Term::Node(&self.from),
                Term::Node(&self.to),
            ]
            .into_iter()
            .for_each(&mut *add);
        }
        self.eviction.iter().for_each(|own| add(Term::Owner(own)));
    }

    /// The volume with the options that it has on this node.
    pub fn volume_on(&self, node: &str) -> Volume {
        match node == self.to {
            true => self.volume_with(&self.outputs),
            false => self.volume.clone(),
        }
    }

    fn volume_with(&self, outputs: &BTreeMap<String, String>) -> Volume {
        let (mut volume, mut options) = (self.volume.clone(), self.options.clone());
        add_outputs(&mut options, outputs);
        let added = Vec::from_iter(
            options
                .keys()
                .filter(|key| !self.options.contains_key(*key)),
        );
        volume.annotations_mut().insert(
            flexor_api::OUTPUTS_ANNOTATION.to_owned(),
            json!(added).to_string(),
        );
        volume.spec.csi.get_or_insert_default().volume_attributes = Some(options);
        volume
    }

    /// `None` means that the volume's options are not valid.
    pub fn task(&self, node: &str, action: Action) -> Option<FlexTaskSpec> {
        let (volume, other) = match node == self.to {
            // The new node answers such a step with its outputs.
            true if action == Action::Move => (self.volume_with(&BTreeMap::new()), &self.from),
            true => (self.volume_on(node), &self.from),
            false => (self.volume_on(node), &self.to),
        };
        let copy = CopySpec {
            source: reference(&self.volume).ok()?,
            source_secret: volume.mount_secret(),
            is_block: volume.is_block(),
            assumes_blank: volume.assumes_blank(),
            // It never pauses a pod, and must not wait for one to end.
            max_pause_seconds: 1,
            ..CopySpec::default()
        };
        let mut task = provisioning_task(node, action, &volume)?;
        if !matches!(action, Action::Move | Action::Delete) {
            (task.volume, task.secret) = (reference(&volume).ok()?, volume.mount_secret());
        }
        Some(FlexTaskSpec {
            other_node: Some(other.clone()),
            copy: (action == Action::Move || action.is_copy()).then(|| copy.into()),
            moving: Some(
                MoveSpec {
                    id: self.id.clone(),
                    ..MoveSpec::default()
                }
                .into(),
            ),
            ..task
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change the text: existing clusters have records in this format.
    #[test]
    fn a_record_of_the_first_format_is_read() {
        let text = r#"{"id":"1","stage":"Moved","from":"a","to":"b","volume":{"metadata":{"name":"pvc-1"}},"outputs":{"disk":"/mnt"},"ended":"2027-01-01T00:00:00Z"}"#;
        let record = json!({"metadata": {"labels": {LABEL: "true"}}, "data": {KEY: text}});
        let own = Move::read(&serde_json::from_value(record).unwrap()).unwrap();
        assert_eq!(
            (own.stage, own.volume.name(), &*own.outputs["disk"]),
            (Stage::Moved, "pvc-1", "/mnt")
        );
        assert_eq!(Move::read(&own.to_record()), Some(own));
    }
}
