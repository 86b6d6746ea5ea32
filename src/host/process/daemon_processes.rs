//! Finds the processes that a mount has left running, and ends them after their FUSE daemon has died.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::Process;
use crate::host::{
    exec::daemon_log::{self, DaemonLog},
    process,
};

/// Each signal, and how long the processes then have. Most follow their daemon at once, with no signal.
const STEPS: [(Option<Signal>, Duration); 3] = [
    (None, Duration::from_millis(300)),
    (Some(Signal::TERM), Duration::from_secs(10)),
    (Some(Signal::KILL), Duration::from_secs(10)),
];
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub enum Leftovers {
    None,
    /// A process still serves FUSE, so the errors of its filesystem are its own answers.
    Daemon,
    Unkillable,
}

fn processes(log_folder: &Path) -> Vec<Process> {
    let supervisor = DaemonLog::read(log_folder).and_then(|log| log.supervisor);
    let is_same = |(pid, started): &(i32, Duration)| {
        Process::find(*pid).is_some_and(|now| now.started == *started)
    };
    supervisor
        .filter(is_same)
        .map_or(vec![], |(pid, _)| process::descendants_of(pid))
}

/// Ends the mount's processes, unless its daemon is among them. This blocks.
pub fn end_leftovers(log_folder: &Path) -> Leftovers {
    for (signal, timeout) in STEPS {
        if let Some(signal) = signal {
            let left = processes(log_folder);
            if left.iter().any(|own| process::has_fuse_device(own.pid)) {
                return Leftovers::Daemon;
            }
            for pinned in left.iter().filter_map(|own| own.pin().ok().flatten()) {
                // A process that has gone by now needs no signal.
                let _ = pinned.signal(signal);
            }
        }
        let began = Instant::now();
        while began.elapsed() < timeout {
            if !daemon_log::has_daemon(log_folder) {
                return Leftovers::None;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Leftovers::Unkillable
}
