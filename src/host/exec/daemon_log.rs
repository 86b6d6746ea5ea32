//! The file in which a supervisor keeps a daemon's last output and how the daemon ended.

use std::{
    fmt,
    fs::{File, TryLockError},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::host::{During, HostError, files, process::Process};

/// How much of the end of a daemon's output is kept.
pub const KEPT_BYTES: usize = 8 * 1024;
const FILE: &str = "daemon.json";

#[derive(Default, Serialize, Deserialize)]
pub struct DaemonLog {
    /// The output has been redacted.
    pub output: String,
    pub end: Option<DaemonEnd>,
    /// The PID and the start time of the process whose descendants the mount's processes are.
    pub supervisor: Option<(i32, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DaemonEnd {
    Exited(i32),
    Signalled(i32),
    OutOfMemory,
}

impl DaemonEnd {
    /// SIGTERM is how an `unmount` command asks a daemon to finish. A shell adds 128 to its number.
    pub fn is_clean(self) -> bool {
        [
            Self::Exited(0),
            Self::Signalled(libc::SIGTERM),
            Self::Exited(128 + libc::SIGTERM),
        ]
        .contains(&self)
    }
}

/// The text completes a sentence whose subject is the daemon.
impl fmt::Display for DaemonEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with the code {code}"),
            Self::Signalled(signal) => write!(f, "was killed by signal {signal}"),
            Self::OutOfMemory => f.write_str("was killed by the kernel for lack of memory"),
        }
    }
}

impl DaemonLog {
    /// Returns `None` if the mount started no daemon.
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(folder.join(FILE)).ok()?).ok()
    }
}

/// Whether any process that the mount started still runs.
pub fn has_daemon(folder: &Path) -> bool {
    File::open(folder)
        .is_ok_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Holds the log's folder open and locked. A later mount may get a new folder with the same path,
/// and this daemon's log must not go there.
pub struct LogWriter(File);

impl LogWriter {
    pub fn open(folder: &Path) -> Result<Self, HostError> {
        files::create_folders(folder, 0o700)?;
        let writer = Self(File::open(folder).during("open", folder)?);
        writer.0.lock_shared().during("lock", folder)?;
        writer.write(String::new(), None).map(|()| writer)
    }

    pub fn write(&self, output: String, end: Option<DaemonEnd>) -> Result<(), HostError> {
        let own = Process::find(std::process::id().cast_signed());
        let log = &DaemonLog {
            output,
            end,
            supervisor: own.map(|own| (own.pid, own.started)),
        };
        let file = PathBuf::from(format!("/proc/self/fd/{}/{FILE}", self.0.as_raw_fd()));
        files::replace(
            &file,
            &serde_json::to_vec(log).during("encode", &file)?,
            0o600,
        )
    }
}
