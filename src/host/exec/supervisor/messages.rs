//! The request that a supervisor reads, and the outcome that it writes.

use std::{collections::BTreeMap, io, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{host::exec::root::Root, support::redact::Redactor};

#[derive(Default, Serialize, Deserialize)]
pub struct Request {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub timeout: Duration,
    /// The lock file and the call's name. The file is locked while the call runs, so that no other
    /// call on the volume overlaps it.
    pub lock: Option<(PathBuf, String)>,
    /// The call is one of a driver's `commands`. It prints no reply, so both of its streams are read
    /// as stdout, and it may stay in the foreground as a FUSE daemon.
    pub is_command: bool,
    /// The folder in which the supervisor puts a link to this program. It is on the call's `PATH`.
    pub tool_folder: Option<PathBuf>,
    pub mount: Option<Mounting>,
    pub root: Option<Root>,
}

/// What the supervisor has to know about a call that mounts, and so may start a daemon.
#[derive(Serialize, Deserialize)]
pub struct Mounting {
    pub folder: PathBuf,
    /// After a success, the processes that the call left running have the rest of the timeout to
    /// mount on the folder.
    pub is_awaited: bool,
    /// Where the daemon's output is kept.
    pub log_folder: PathBuf,
    pub redactor: Redactor,
    /// The mount's `FLEXOR_SECRETS`.
    pub secrets: PathBuf,
    /// The file in which supervisors count the kills for memory that they have reported.
    pub oom_ledger: PathBuf,
    /// The socket, and the datagram to send there, when a daemon ends. One that unmounts its folder first still
    /// leaves the pod with a dead mount.
    pub notice: (PathBuf, Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    /// The call succeeded, and the processes that it left had not made the awaited mount by the
    /// timeout.
    NeverMounted,
    /// An earlier call held the lock for the whole of the timeout.
    Overlapped,
    NotStarted {
        errno: Option<i32>,
        message: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub end: End,
    pub stdout: String,
    pub stderr: String,
    /// A process that the call left behind still has its stdout or stderr.
    pub pipes_held: bool,
}

impl Outcome {
    pub fn silent(end: End) -> Self {
        Self {
            end,
            stdout: String::new(),
            stderr: String::new(),
            pipes_held: false,
        }
    }

    pub fn not_started(error: &io::Error) -> Self {
        Self::silent(End::NotStarted {
            errno: error.raw_os_error(),
            message: error.to_string(),
        })
    }
}
