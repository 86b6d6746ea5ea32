//! What the controller tells agents about a copy: a clone, a snapshot, a restore or a move.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PersistentVolumeRef, SecretName};

/// A parameter of a StorageClass or a VolumeSnapshotClass. The first becomes an annotation of its PersistentVolumes.
pub const MAX_PAUSE: &str = "flexor.dev/max-pause-seconds";
pub const DEFAULT_PAUSE_SECONDS: u32 = 5;
const LONGEST_PAUSE_SECONDS: u32 = 3600;
/// The parameter of a VolumeSnapshotClass that names the class in which its snapshots are kept.
pub const SNAPSHOT_STORAGE_CLASS: &str = "flexor.dev/storage-class";
/// On a FlexTask, asks its agent to end the copy. Unlike a deletion, it gets an answer, once the volumes are unmounted.
pub const CANCELLED_ANNOTATION: &str = "flexor.dev/cancelled";
/// On the Send of a move, lets its agent copy the last changes when no pod has the volume.
pub const FINISH_ANNOTATION: &str = "flexor.dev/may-finish";

#[derive(Debug, thiserror::Error)]
#[error(
    "{MAX_PAUSE} is {0:?}: write a whole number of seconds from 0 to {LONGEST_PAUSE_SECONDS}, such as \"5\""
)]
pub struct InvalidPause(String);

pub fn pause_seconds(text: &str) -> Result<u32, InvalidPause> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .filter(|own| *own <= LONGEST_PAUSE_SECONDS);
    seconds.ok_or_else(|| InvalidPause(crate::abbreviate(text, 64)))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CopySpec {
    /// The volume to read.
    pub source: PersistentVolumeRef,
    /// The Secret for its mount, if no pod has it mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_secret: Option<SecretName>,
    /// Pods on other nodes may mount the source at any moment, and say so in FlexUses.
    pub is_shared: bool,
    /// Both volumes are raw devices, apart from an archive.
    pub is_block: bool,
    /// The new volume's class has flexor.dev/assume-blank.
    pub assumes_blank: bool,
    /// How long the source's pods may be paused.
    pub max_pause_seconds: u32,
    /// For Clone, that the driver's clone command may be tried.
    pub may_clone: bool,
    /// For Clone, that the command gives the source as at one moment.
    pub is_clone_atomic: bool,
    /// Which of the two volumes holds an archive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<ArchiveIn>,
    /// For Send and Receive, the task of the other side.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub peer: String,
    /// For Send and Receive, the IP address of the receiving node.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ArchiveIn {
    Source,
    Destination,
}

/// A copy that is whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Cut {
    /// The moment that the copy shows, in nanoseconds since 1970.
    pub moment: i64,
    /// How long the source's pods were paused.
    pub paused_milliseconds: u32,
}

/// A snapshot's handle is its volume's name, a colon, and JSON in base64. Later releases must be able to read it.
pub fn snapshot_handle(name: &str, description: &serde_json::Value) -> String {
    format!(
        "{name}:{}",
        BASE64_URL_SAFE_NO_PAD.encode(description.to_string())
    )
}

pub fn read_snapshot_handle<T: serde::de::DeserializeOwned>(handle: &str) -> Option<T> {
    // A handle that was copied from YAML may have been folded.
    let text = String::from_iter(handle.split_once(':')?.1.split_whitespace());
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
}

/// How far a copy has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Transfer {
    /// What all its passes have read.
    pub bytes: i64,
    /// The rate in the last second in which it has read anything.
    pub bytes_per_second: i64,
}
