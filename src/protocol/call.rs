//! Defines the calls that a driver can receive, and their results. None of this depends on the
//! protocol.

use std::{collections::BTreeMap, path::Path};

use flexor_api::{Capabilities, DriverName};

use super::{
    concurrency::MAX_CONCURRENT_CALLS,
    options::{MountContext, Secrets},
};
use crate::state::volume::VolumeSpec;

/// One verb of a volume's life cycle, with what the driver has to know for it.
#[derive(Clone, Copy)]
pub enum Call<'a> {
    /// Asks whether the driver works on this node, and what it can do.
    Probe,
    Attach {
        volume: &'a VolumeSpec,
        node: &'a str,
    },
    IsAttached {
        volume: &'a VolumeSpec,
        node: &'a str,
    },
    Detach {
        volume: &'a VolumeSpec,
        node: &'a str,
    },
    WaitForAttach {
        volume: &'a VolumeSpec,
        device: &'a str,
    },
    MountDevice {
        volume: &'a VolumeSpec,
        folder: &'a Path,
        device: &'a str,
    },
    UnmountDevice {
        folder: &'a Path,
    },
    Mount {
        volume: &'a VolumeSpec,
        context: &'a MountContext,
        folder: &'a Path,
    },
    Unmount {
        folder: &'a Path,
    },
    /// Follows a change to the mount's secrets, or its schedule. The secrets are in the mount's files.
    Refresh {
        volume: &'a VolumeSpec,
        context: &'a MountContext,
        folder: &'a Path,
    },
    ExpandVolume {
        volume: &'a VolumeSpec,
        device_folder: &'a Path,
        sizes: Sizes,
    },
    ExpandFilesystem {
        volume: &'a VolumeSpec,
        device: &'a str,
        folder: &'a Path,
        sizes: Sizes,
    },
    /// Makes a claim's storage. With a `source`, that is a copy of the volume with this name.
    Provision {
        volume: &'a VolumeSpec,
        source: Option<&'a str>,
        secrets: &'a Secrets,
        /// The volume names a Secret for `mount`. A driver that needs one can refuse a class without it.
        mount_has_secret: bool,
    },
    Delete {
        volume: &'a VolumeSpec,
        secrets: &'a Secrets,
    },
    /// Asks how large a volume with these options could be made. `volume` has no name.
    Capacity {
        volume: &'a VolumeSpec,
    },
    /// A call from the kubelet, which a shim passes on unchanged. `folder` is the canonical
    /// path of the folder that it mounts on or unmounts.
    Verbatim {
        arguments: &'a [&'a str],
        folder: Option<&'a Path>,
    },
}

/// A volume's size before and after an expansion, in bytes.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub old: i64,
    pub new: i64,
}

impl<'a> Call<'a> {
    /// The folder that the call may mount on.
    pub fn mounts_on(self) -> Option<&'a Path> {
        match self {
            Self::Mount { folder, .. } | Self::MountDevice { folder, .. } => Some(folder),
            Self::Verbatim {
                arguments: ["mount" | "mountdevice", ..],
                folder,
            } => folder,
            _ => None,
        }
    }
}

/// The result of a successful call.
#[derive(Default)]
pub struct Answer {
    /// The attached device, or empty.
    pub device: String,
    /// The answer to [`Call::IsAttached`], if the driver gave one.
    pub attached: Option<bool>,
    /// The answer to [`Call::Probe`].
    pub capabilities: Capabilities,
    /// The probe's reply had `"capabilities": null`, which crashes the kubelet.
    pub has_null_capabilities: bool,
    /// The redacted end of the output. It is shown if the driver reported success but did not do
    /// the work.
    pub output: String,
    /// What the pod has to know of a mount or a refresh that has worked, redacted.
    pub warning: Option<String>,
    /// The options that [`Call::Provision`] adds to the volume, or the figures of [`Call::Capacity`].
    pub options: BTreeMap<String, String>,
}

/// The error of a failed call. All of its text has been redacted.
#[derive(Debug, thiserror::Error)]
#[error("{driver} {call} {fault}")]
pub struct CallError {
    pub driver: DriverName,
    pub call: String,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("failed: {0}")]
    Refused(String),
    #[error("has data that is not stored yet: {0}")]
    Unstored(String),
    #[error(
        "replied with the status {status:?}, but only \"Success\" and \"Not supported\", spelled so, pass: {message}"
    )]
    UnknownStatus { status: String, message: String },
    #[error("replied Success but ended with {end}, and must exit with 0. Its output: {output}")]
    Contradiction { end: String, output: String },
    #[error(
        "ended with {end} and printed no JSON reply, such as {{\"status\":\"Success\"}}. Its output: {output}"
    )]
    NoReply { end: String, output: String },
    #[error("gave a reply in which {0}")]
    Malformed(String),
    #[error(
        "did not finish in {seconds} s and was killed: fix the driver, or raise timeoutSeconds. Its output: {output}"
    )]
    TimedOut { seconds: u64, output: String },
    #[error(
        "reported success, but the process that it left running mounted nothing in {seconds} s and was killed: raise \
             timeoutSeconds, or set verifyMount: false if it is not meant to mount. Its output: {output}"
    )]
    NeverMounted { seconds: u64, output: String },
    #[error("was not started, since {0}")]
    BadOptions(String),
    #[error("was not started, since an earlier call for this volume still runs")]
    Overlapped,
    #[error(
        "was not started, since its options and secrets exceed the kernel's limit of 128 KiB for an argument"
    )]
    TooLarge,
    #[error(
        "was not started, since {MAX_CONCURRENT_CALLS} such calls of this driver are running for this namespace on the node: find out why they hang"
    )]
    TooMany,
    #[error(
        "ended with {end} and printed so much that only the first and last 256 KiB were read, with no reply in them: \
             make the reply short, and print it last"
    )]
    Flooded { end: String },
    #[error("could not be started: {message}")]
    NotStarted { errno: Option<i32>, message: String },
}
