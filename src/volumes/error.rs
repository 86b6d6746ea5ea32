//! Defines the errors that an operation on a volume can return.

use std::path::PathBuf;

use super::{
    budget::OverBudget,
    flex::{CopyFailure, MoveFailure, OriginError},
    live::ProjectionError,
    recovery::selection::SelectionError,
    request::RequestError,
};
use crate::{
    cluster::ApiError,
    drivers::catalogue::CatalogueError,
    host::{HostError, disk::DiskError, mount::unmount::UnmountError, process::holders::InUse},
    protocol::{
        StepError,
        call::{CallError, Fault},
        options::OptionsError,
    },
    state::layout::PathError,
};

/// An outcome that several callers may be waiting for.
pub type Shared<T> = Result<T, std::sync::Arc<VolumeError>>;

/// The kubelet copies the error's text into the pod's events. The text holds no secret value.
#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Options(#[from] OptionsError),
    #[error(transparent)]
    Catalogue(#[from] CatalogueError),
    #[error(transparent)]
    Flex(#[from] StepError),
    #[error(transparent)]
    Projection(#[from] ProjectionError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(
        "the target is already published, for another volume or with other settings: unpublish it first"
    )]
    Incompatible,
    #[error("the volume {0:?} is not published at that path")]
    NotFound(String),
    #[error("the volume is still mounted at {}: wait for its pod to end", .0.display())]
    StillPublished(PathBuf),
    #[error("another volume on this node has the same disk mounted, at {}: wait for its pods to end", .0.display())]
    DiskShared(PathBuf),
    #[error(
        "{0} has an inline volume with this PersistentVolume's name, and the driver's detach cannot tell the two \
         apart: end that pod, and give its volume another name"
    )]
    InlineNameConflict(String),
    #[error(
        "another namespace's PersistentVolume has this volume's name on the node, and the driver's detach cannot \
         tell the two apart: give the volume another name"
    )]
    PersistentNameConflict,
    #[error("the volume's Secret cannot be given to its driver, since {0}")]
    SecretOverBudget(#[from] OverBudget),
    #[error("the driver's revision on this node has no {0} command: see kubectl get flexdrivers")]
    NoCommand(&'static str),
    #[error(transparent)]
    Origin(#[from] OriginError),
    #[error(transparent)]
    Copy(#[from] CopyFailure),
    #[error(transparent)]
    Move(#[from] MoveFailure),
    #[error("its driver's mount has gone")]
    NotMounted,
    #[error(
        "its daemon has gone with data that is not stored yet, and a new one cannot start: {0}"
    )]
    Unstored(String),
    #[error("the controller has withdrawn the task")]
    Withdrawn,
    #[error("the API server has to confirm this step first: {0}")]
    Unconfirmed(ApiError),
    #[error("the share is not mounted until this node has recorded that in a FlexUse: {0}")]
    Unannounced(ApiError),
    #[error(
        "capacity gave no figure: have it write a line such as free=1073741824 to \"$FLEXOR_OUTPUT\""
    )]
    NoFigure,
    #[error("its size is {0:?}: write one such as 16Mi")]
    TestSize(String),
    #[error("the Secret {name} cannot be used: {cause}")]
    GrantedSecret { name: String, cause: String },
    #[error(transparent)]
    Selection(#[from] SelectionError),
    #[error(
        "another volume, with the handle {0:?}, still has this PersistentVolume's name on the node: wait for its pods to end"
    )]
    NameTaken(String),
    #[error(
        "the work on this volume is not finished yet, and goes on: a call of its driver is slow or hangs"
    )]
    StillRunning,
    /// The volume stays as it was, so the kubelet must still unpublish it.
    #[error(transparent)]
    FailedWithoutCleanup(Box<VolumeError>),
    #[error("{cause}. Undoing the attempt failed too: {undo}")]
    NotUndone {
        cause: Box<VolumeError>,
        undo: Box<VolumeError>,
    },
}

impl VolumeError {
    /// Whether the driver was run, and may be the cause.
    pub fn is_from_driver(&self) -> bool {
        match self {
            Self::FailedWithoutCleanup(cause) | Self::NotUndone { cause, .. } => {
                cause.is_from_driver()
            }
            other => matches!(other, Self::Flex(_)),
        }
    }

    /// Whether a call did not end in time, so that its work may be done, or may still go on.
    pub fn is_timeout(&self) -> bool {
        match self {
            Self::Flex(StepError::Call(error)) => {
                matches!(error.fault, Fault::TimedOut { .. } | Fault::Overlapped)
            }
            other => matches!(other, Self::StillRunning),
        }
    }
}

impl From<CallError> for VolumeError {
    fn from(error: CallError) -> Self {
        Self::Flex(error.into())
    }
}

impl From<UnmountError> for VolumeError {
    fn from(error: UnmountError) -> Self {
        Self::Flex(error.into())
    }
}

impl From<InUse> for VolumeError {
    fn from(error: InUse) -> Self {
        UnmountError::from(error).into()
    }
}

impl From<DiskError> for VolumeError {
    fn from(error: DiskError) -> Self {
        Self::Flex(error.into())
    }
}

macro_rules! shareable {
    ($($cause:ty),*) => {$(
        impl From<$cause> for std::sync::Arc<VolumeError> {
            fn from(cause: $cause) -> Self {
                Self::new(cause.into())
            }
        }
    )*};
}
shareable!(PathError, RequestError);
