//! Defines why a volume cannot be healed.

use std::{io, path::PathBuf};

use crate::{
    host::{HostError, container::container_mounts::ReplaceError},
    protocol::StepError,
    volumes::{VolumeError, flex::OriginError},
};

#[derive(Debug, thiserror::Error)]
pub enum HealError {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(
        "its daemon still runs, and reports that it has no connection. It may hold writes and recover, so it is not \
         replaced"
    )]
    DaemonRuns,
    #[error(
        "a process of the old mount cannot be killed, and must not share its state with a new daemon"
    )]
    ProcessLeft,
    #[error(
        "its driver has not mounted the same kind of filesystem on its own folder, so only a new pod can get the volume again"
    )]
    NotMounted,
    #[error(
        "this kernel cannot prepare a mount safely, which needs Linux 5.12. Delete the pod to have the volume mounted again"
    )]
    OldKernel,
    #[error(
        "its subPath {0:?} cannot be mounted again: {1}. Put that back, with no symlink in its path, or delete the pod"
    )]
    SubPath(PathBuf, io::Error),
    #[error("the container {0:.12} has the dead mount until it restarts, since {1}")]
    Container(String, ReplaceError),
}

impl HealError {
    /// Whether the volume itself works again on the node.
    pub fn is_about_a_part(&self) -> bool {
        matches!(self, Self::SubPath(..) | Self::Container(..))
    }

    /// Whether a later try can succeed for the same pod. Each of the other errors says itself what to do.
    pub fn may_pass(&self) -> bool {
        use OriginError::{PodGone, VolumeReplaced};
        matches!(self, Self::Volume(error) if !matches!(error, VolumeError::Origin(PodGone | VolumeReplaced)))
    }

    /// Whether the next try would run the driver again. That must wait for its backoff.
    pub fn is_about_mounting(&self) -> bool {
        !self.is_about_a_part() && !matches!(self, Self::DaemonRuns)
    }
}

impl From<HostError> for HealError {
    fn from(error: HostError) -> Self {
        Self::Volume(error.into())
    }
}

impl From<StepError> for HealError {
    fn from(error: StepError) -> Self {
        Self::Volume(error.into())
    }
}
