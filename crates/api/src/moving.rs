//! What people, the plugin, the controller and the agents tell each other about a move of a node-local volume.

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{ResourceExt, api::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FLEX_CSI_DRIVER, HOME_NODE_ANNOTATION, PROVISIONED_BY_ANNOTATION};

/// On a PersistentVolume, names the node that it is to move to. Its removal cancels the move.
pub const MOVE_TO: &str = "flexor.dev/move-to";
/// On a PersistentVolume, has a [`MoveState`] as JSON. The controller writes it.
pub const MOVE_STATE: &str = "flexor.dev/move-state";
/// On a PersistentVolume, says that its pods are about to be evicted. Each new value says so again, and the volumes that have
/// the same value are handed over together.
pub const EVICTING: &str = "flexor.dev/evicting";
/// Ends a value of [`EVICTING`] if no pod will follow the evicted ones.
pub const NO_SUCCESSOR: &str = "-last";
/// Each move has a copier on both its nodes, for as long as it waits.
pub const MAX_MOVES_PER_NODE: usize = 32;

/// The node that the volume is to move to.
pub fn move_target(volume: &ObjectMeta) -> Option<&str> {
    let text = volume.annotations.as_ref()?.get(MOVE_TO)?.trim();
    Some(text.strip_prefix("node/").unwrap_or(text)).filter(|own| !own.is_empty())
}

/// Whether Flexor has made the volume on one node's own disk, and so can make it on another.
pub fn can_move(volume: &PersistentVolume) -> bool {
    let csi = volume.spec.as_ref().and_then(|own| own.csi.as_ref());
    let mark = |key| volume.annotations().get(key);
    csi.is_some_and(|own| own.volume_handle == volume.name_any())
        && mark(PROVISIONED_BY_ANNOTATION).is_some_and(|own| own == FLEX_CSI_DRIVER)
        && mark(HOME_NODE_ANNOTATION).is_some()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveState {
    pub phase: MovePhase,
    pub from: String,
    pub to: String,
    pub message: String,
}

impl MoveState {
    pub fn of(volume: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(volume.annotations.as_ref()?.get(MOVE_STATE)?).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MovePhase {
    Pending,
    Copying,
    /// The copy has caught up with its source.
    WaitingForEviction,
    /// The PersistentVolume names the new node, so its pods may be evicted.
    Switched,
    HandingOver,
    /// The move is done, and the old copy is being deleted.
    Deleting,
    /// The move is done, and the old copy is kept for a time.
    Kept,
    GoingBack,
    Failed,
}

impl MovePhase {
    pub fn is_before_end(self) -> bool {
        !matches!(self, Self::Deleting | Self::Kept | Self::Failed)
    }
}

/// A task's part in a move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MoveSpec {
    /// Names the move. The node does nothing for a move that it has ended.
    pub id: String,
    /// For the action Move, what the node does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<MoveStep>,
    /// For Prepare, checksums by which the source's own disk would be known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fingerprints: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum MoveStep {
    Inspect,
    Prepare,
    Leave,
    Stay,
    Open,
}

/// What a node has on its disk about its copy of a volume that has been part of a move. The API may be restored to an
/// earlier state, so this alone decides who may write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Custody {
    /// Held and Stayed: it is the volume. Sealed: the same, and unchanged since the last pass. Arriving and Filled: it is a new copy.
    /// Left and Deleted: the volume is elsewhere.
    pub state: CustodyState,
    /// The move that has set the state.
    pub id: String,
    /// The other node of that move.
    pub other_node: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum CustodyState {
    Held,
    Stayed,
    Sealed,
    Arriving,
    Filled,
    Left,
    Deleted,
}

impl Custody {
    /// Whether pods may have this copy.
    pub fn is_the_volume(&self) -> bool {
        matches!(self.state, CustodyState::Held | CustodyState::Stayed)
    }

    pub fn is_elsewhere(&self) -> bool {
        matches!(self.state, CustodyState::Left | CustodyState::Deleted)
    }
}

/// What an agent says of a move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MoveReport {
    /// What the node's disk says after the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custody: Option<Custody>,
    /// From Inspect, checksums by which the source's disk is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 16)))]
    pub fingerprints: Vec<String>,
    /// From Inspect and Send, whether a pod on the old node has the volume. Send reports once it has caught up.
    pub is_in_use: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_may_be_written_as_kubectl_prints_it() {
        for (text, expected) in [("a", Some("a")), (" node/a\n", Some("a")), (" ", None)] {
            let volume = ObjectMeta {
                annotations: Some([(MOVE_TO.to_owned(), text.to_owned())].into()),
                ..ObjectMeta::default()
            };
            assert_eq!(move_target(&volume), expected);
        }
    }
}
