//! Defines the errors that a step of a volume's life cycle can return.

use std::path::PathBuf;

use super::call;
use crate::host::{
    HostError,
    disk::DiskError,
    mount::{health::Fault, unmount::UnmountError},
    process::holders::InUse,
};

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Call(#[from] call::CallError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Unmount(#[from] UnmountError),
    #[error("{in_use}. {refusal}")]
    RefusedInUse {
        in_use: InUse,
        refusal: Box<call::CallError>,
    },
    #[error("the driver's mount reported Success, but nothing is mounted on {}. If it fills the folder or makes a \
             symlink, set verifyMount: false on its FlexDriver. Its output: {output}", folder.display())]
    NothingMounted { folder: PathBuf, output: String },
    #[error("the driver's mount reported Success, but the mount on {} is broken: {cause}", folder.display())]
    BrokenMount {
        folder: PathBuf,
        cause: std::io::Error,
    },
    #[error(
        "the driver does not support mount, and has no device for Flexor to mount in its place: implement mount, \
             or attach and waitforattach"
    )]
    NothingToBind,
    #[error(
        "the driver named no device, which volumeMode: Block needs: use volumeMode: Filesystem"
    )]
    NoBlockDevice,
    #[error(
        "mountOptions cannot be applied, since this driver mounts the volume itself: remove them from the \
             PersistentVolume, and use the driver's own options"
    )]
    MountOptionsRefused,
    #[error("{device} is blank, and a read-only volume is never formatted: mount it writable once")]
    BlankAndReadOnly { device: String },
    #[error(
        "{device} holds {found}, not {wanted}, so it is neither formatted nor mounted: {remedy}"
    )]
    WrongContent {
        device: String,
        found: String,
        wanted: String,
        remedy: &'static str,
    },
    #[error("{0:?} is not a filesystem type: set fsType to one such as ext4, xfs or btrfs")]
    InvalidFsType(String),
    #[error(
        "the driver has mounted the device read-only for another pod on this node: wait for that pod to end"
    )]
    DeviceReadOnly,
    #[error(
        "the volume's mount on this node has died under the pods that use it: delete those, and it is made anew"
    )]
    DeviceDead,
    #[error("the volume's mount on this node {0}")]
    DeviceNotAnswering(Fault),
    #[error(
        "the kernel has stopped the volume's filesystem, and something on this node still has it mounted or \
         open: end that use, and it is checked and mounted again"
    )]
    StillShutDown,
    #[error(
        "a process that the driver's mount started still runs, and may be writing to the device: have the driver's \
         unmount end it, or wait for it to end"
    )]
    DaemonRuns,
}

impl StepError {
    /// Whether something on the node holds the volume. The driver is then not at fault.
    pub fn is_in_use(&self) -> bool {
        matches!(
            self,
            Self::Unmount(UnmountError::InUse(_)) | Self::RefusedInUse { .. }
        )
    }

    pub fn is_about_unstored_data(&self) -> bool {
        matches!(self, Self::Call(error) if matches!(error.fault, call::Fault::Unstored(_)))
    }

    /// Whether the driver reported success but mounted nothing. The driver then considers the
    /// volume mounted, and may hold resources that only its `unmount` frees.
    pub fn is_false_success(&self) -> bool {
        matches!(
            self,
            Self::NothingMounted { .. }
                | Self::Call(call::CallError {
                    fault: call::Fault::NeverMounted { .. },
                    ..
                })
        )
    }
}
