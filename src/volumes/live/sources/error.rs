//! Defines the errors for a source that cannot be read from the pod's spec, or cannot produce its
//! files.

use super::field_ref::DownwardError;
use crate::volumes::{budget::OverBudget, live::path::InvalidPath};

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(
        "sourceVolume is {0:?}, but the pod has no volume of that name: add a projected, secret, configMap or \
             downwardAPI volume named so, which no container need mount"
    )]
    NoSuchVolume(String),
    #[error(
        "sourceVolume {name:?} is a volume of the kind {kind}: name a projected, secret, configMap or downwardAPI one"
    )]
    WrongKind { name: String, kind: String },
    #[error(
        "a {0} source cannot be live: move it to a projected volume of its own, and mount that directly"
    )]
    UnsupportedSource(String),
    #[error(
        "the source has the field {0:?}, which this Flexor does not know and will not ignore: remove it, mount that \
         volume directly, or upgrade Flexor"
    )]
    UnknownField(String),
    #[error("{0}")]
    Refused(String),
    #[error("signalContainer is {0:?}, but the pod has no container of that name: correct it")]
    NoSuchContainer(String),
    #[error(
        "a serviceAccountToken source needs a token, and this node's agent reads with its own ServiceAccount, \
             which mints none, since that right would equal cluster-admin: move the source to a projected volume of \
             its own, and mount that directly"
    )]
    NoTokens,
    #[error("the source cannot be decoded: {0}")]
    Undecodable(#[from] serde_json::Error),
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error(transparent)]
    Downward(#[from] DownwardError),
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{0} was not found: create it, or mark the source optional")]
    Missing(String),
    #[error("{object} has no key {key:?}: add it, or mark the source optional")]
    KeyMissing { object: String, key: String },
    #[error("cannot read {object}: {cause}")]
    Unreadable { object: String, cause: String },
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error("the downwardAPI files are past the volume's size cap: list fewer items")]
    DownwardTooLarge,
    #[error(transparent)]
    Memory(#[from] OverBudget),
}

impl SourceError {
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::KeyMissing { .. })
    }
}
