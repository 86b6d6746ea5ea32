//! Recognises a `mount` command that has become the FUSE daemon, and so will not exit.
//!
//! A mount alone does not show that. A command may mount first and then fill the volume, and the
//! pod must not start before it has finished.

use std::{
    path::Path,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use nix::unistd::{self, getsid};
use rustix::{io::Errno, process::Pid};

use crate::host::{
    mount::{self, mountinfo},
    process,
};

/// Most commands exit this soon after they have mounted. Waiting for that saves a read of the mount
/// table, which is slow on a full node.
const EXIT_TIME: Duration = Duration::from_millis(10);
const ANSWER_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A daemon that goes to the background starts a new session, and its parent exits within this time.
const DAEMONISING_TIME: Duration = Duration::from_secs(1);

pub struct Foreground<'a> {
    folder: &'a Path,
    command: Pid,
    stage: Stage,
}

enum Stage {
    NoFuseMount,
    /// A filesystem of an unknown type was on the folder at this time.
    Mounted(Instant),
    /// A thread waits for the filesystem's first answer. A daemon that goes to the background has
    /// done so before it answers.
    Asked(JoinHandle<bool>),
    /// The daemon has its own session, but was still a descendant of the command at this time.
    MayBeLeaving(Instant),
    InBackground,
}

impl<'a> Foreground<'a> {
    pub fn new(folder: &'a Path, command: Pid) -> Self {
        Self {
            folder,
            command,
            stage: Stage::NoFuseMount,
        }
    }

    /// When to call [`Self::is_serving`] again, even if the mount table does not change.
    pub fn next_look(&self) -> Option<Duration> {
        match self.stage {
            Stage::NoFuseMount | Stage::InBackground => None,
            Stage::Mounted(since) => Some(EXIT_TIME.saturating_sub(since.elapsed())),
            Stage::Asked(_) => Some(ANSWER_POLL_INTERVAL),
            Stage::MayBeLeaving(since) => Some(DAEMONISING_TIME.saturating_sub(since.elapsed())),
        }
    }

    /// Whether the command, or a process that it waits for, serves the mount on the folder.
    pub fn is_serving(&mut self) -> bool {
        self.stage = match std::mem::replace(&mut self.stage, Stage::InBackground) {
            Stage::NoFuseMount if mount::state(self.folder).is_ok_and(mount::State::is_mount) => {
                // A command that has become a daemon will not exit.
                match process::has_fuse_device(self.command.as_raw_pid()) {
                    true => Stage::Mounted(Instant::now() - EXIT_TIME),
                    false => Stage::Mounted(Instant::now()),
                }
            }
            Stage::Mounted(since) if since.elapsed() < EXIT_TIME => Stage::Mounted(since),
            Stage::Mounted(_) if !self.has_fuse_mount() => Stage::NoFuseMount,
            Stage::Mounted(_) => {
                let folder = self.folder.to_owned();
                Stage::Asked(std::thread::spawn(move || {
                    !matches!(
                        rustix::fs::statvfs(folder),
                        Err(Errno::NOTCONN | Errno::CONNABORTED)
                    )
                }))
            }
            Stage::Asked(thread) if thread.is_finished() => {
                let (has_answered, daemons) = (thread.join().unwrap_or(false), self.daemons());
                // The session is 0 if its leader is outside this PID namespace, which rustix's `getsid` cannot return.
                if !has_answered || daemons.is_empty() {
                    Stage::InBackground
                } else if daemons
                    .into_iter()
                    .all(|pid| getsid(Some(pid)) == getsid(None))
                {
                    return true;
                } else {
                    Stage::MayBeLeaving(Instant::now())
                }
            }
            Stage::MayBeLeaving(since) if since.elapsed() >= DAEMONISING_TIME => {
                return !self.daemons().is_empty();
            }
            unchanged => unchanged,
        };
        false
    }

    fn has_fuse_mount(&self) -> bool {
        mountinfo::at(self.folder).is_ok_and(|mount| mount.is_some_and(|mount| mount.is_fuse()))
    }

    /// Returns those of the command and its descendants that have the FUSE device open.
    fn daemons(&self) -> Vec<unistd::Pid> {
        let command = self.command.as_raw_pid();
        let descendants = process::descendants_of(command)
            .into_iter()
            .map(|process| process.pid);
        descendants
            .chain([command])
            .filter(|pid| process::has_fuse_device(*pid))
            .map(unistd::Pid::from_raw)
            .collect()
    }
}
