//! Maps errors to gRPC codes. After Aborted, DeadlineExceeded, Unavailable or ResourceExhausted,
//! the kubelet assumes that the volume may be mounted and unpublishes it; after any other code it
//! does not.

use std::borrow::Borrow;

use tonic::{Code, Status};

use crate::{
    drivers::catalogue::CatalogueError,
    host::disk::DiskError,
    protocol::{StepError, call::Fault},
    support::describe,
    volumes::{ProjectionError, VolumeError, request::RequestError},
};

pub fn to_status(error: impl Borrow<VolumeError>) -> Status {
    let (code, message) = (code(error.borrow()), describe(error.borrow()));
    tracing::warn!(?code, "{message}");
    Status::new(code, message)
}

fn code(error: &VolumeError) -> Code {
    match error {
        // The specification has this code for a capability that the volume does not support.
        VolumeError::Request(
            RequestError::InlineBlock
            | RequestError::AttachedForReaders
            | RequestError::NotAttached
            | RequestError::NeedsAttachment,
        ) => Code::FailedPrecondition,
        VolumeError::Path(_) | VolumeError::Request(_) | VolumeError::Options(_) => {
            Code::InvalidArgument
        }
        VolumeError::Catalogue(error) => catalogue_code(error),
        VolumeError::Flex(error) => flex_code(error),
        VolumeError::Projection(error) => projection_code(error),
        VolumeError::Host(_) | VolumeError::Copy(_) => Code::Internal,
        VolumeError::Incompatible => Code::AlreadyExists,
        VolumeError::NotFound(_) => Code::NotFound,
        VolumeError::StillPublished(_)
        | VolumeError::NameTaken(_)
        | VolumeError::DiskShared(_)
        | VolumeError::InlineNameConflict(_)
        | VolumeError::PersistentNameConflict
        | VolumeError::NoCommand(_)
        | VolumeError::Withdrawn
        | VolumeError::NotMounted
        | VolumeError::NoFigure
        | VolumeError::Move(_)
        | VolumeError::GrantedSecret { .. }
        | VolumeError::TestSize(_)
        | VolumeError::Selection(_) => Code::FailedPrecondition,
        VolumeError::SecretOverBudget(_) => Code::ResourceExhausted,
        VolumeError::StillRunning => Code::Aborted,
        VolumeError::Origin(_)
        | VolumeError::Unstored(_)
        | VolumeError::Unconfirmed(_)
        | VolumeError::Unannounced(_)
        | VolumeError::FailedWithoutCleanup(_)
        | VolumeError::NotUndone { .. } => Code::Unavailable,
    }
}

fn catalogue_code(error: &CatalogueError) -> Code {
    use CatalogueError::*;
    match error {
        NotSynced | Namespace(_) => Code::Unavailable,
        Unknown { .. } | Misnamed { .. } => Code::NotFound,
        NotGranted { .. } | Leaving { .. } | NotReady { .. } => Code::FailedPrecondition,
        Closed { .. } | NamespaceClosed { .. } | OptionClosed { .. } => Code::PermissionDenied,
    }
}

fn flex_code(error: &StepError) -> Code {
    use StepError::*;
    match error {
        Call(error) if matches!(error.fault, Fault::TimedOut { .. }) => Code::DeadlineExceeded,
        Call(error) if matches!(error.fault, Fault::Overlapped) => Code::Aborted,
        Call(error) if matches!(error.fault, Fault::TooMany) => Code::ResourceExhausted,
        Call(error) if matches!(error.fault, Fault::BadOptions(_)) => Code::InvalidArgument,
        // After any other code, the kubelet would start no pod with the volume until it has grown.
        Disk(DiskError::NotGrown { .. }) => Code::FailedPrecondition,
        Call(_)
        | Host(_)
        | Disk(_)
        | NothingMounted { .. }
        | BrokenMount { .. }
        | NothingToBind => Code::Internal,
        InvalidFsType(_) => Code::InvalidArgument,
        NoBlockDevice
        | MountOptionsRefused
        | BlankAndReadOnly { .. }
        | WrongContent { .. }
        | DeviceReadOnly
        | DeviceDead
        | DeviceNotAnswering(_)
        | StillShutDown
        | DaemonRuns
        | Unmount(_)
        | RefusedInUse { .. } => Code::FailedPrecondition,
    }
}

fn projection_code(error: &ProjectionError) -> Code {
    use ProjectionError::*;
    match error {
        Attribute(_) | Plan(_) | Payload(_) | Template(_) => Code::InvalidArgument,
        Source(error) if error.is_absence() => Code::NotFound,
        Source(_) | Pod(_) => Code::FailedPrecondition,
        Memory(_) => Code::ResourceExhausted,
        Write(_) => Code::Internal,
    }
}
