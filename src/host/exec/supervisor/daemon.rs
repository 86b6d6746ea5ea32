//! Watches the processes that a mount leaves running. It keeps the end of their output, and notes how
//! they ended.

use std::{
    io,
    os::unix::net::UnixDatagram,
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, Signal};

use super::{
    call::{Call, POLL_INTERVAL},
    messages::{End, Mounting},
};
use crate::{
    host::{
        HostError,
        exec::{
            daemon_log::{self, DaemonEnd, LogWriter},
            secret_files,
        },
        process::oom::OomKills,
    },
    support::redact::Redactor,
};

/// Redacting takes time, so the log of a daemon that prints all the time is written only this often.
const WRITE_PERIOD: Duration = Duration::from_secs(2);
/// A shell exits with this code if the program that it waited for got SIGKILL.
const SHELL_CODE_FOR_SIGKILL: i32 = 128 + libc::SIGKILL;

pub struct DaemonWatch<'a> {
    mounting: &'a Mounting,
    writer: LogWriter,
    redactor: Redactor,
    oom_kills: Option<OomKills>,
}

impl<'a> DaemonWatch<'a> {
    pub fn start(mounting: &'a Mounting, call: &mut Call) -> Result<Self, HostError> {
        // systemd may answer a kill for memory by stopping the whole scope, and the supervisor has to
        // outlast that to report it. It still exits with its last child.
        let _ = SigSet::from(Signal::SIGTERM).thread_block();
        // A daemon that writes to its pipes would die with the supervisor. This needs CAP_SYS_RESOURCE.
        let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
        call.last_failure = None;
        Ok(Self {
            mounting,
            redactor: mounting.redactor.clone(),
            writer: LogWriter::open(&mounting.log_folder)?,
            oom_kills: OomKills::of_own_cgroup(),
        })
    }

    /// Returns when the last of the processes has ended.
    pub fn run(mut self, call: &mut Call) -> io::Result<()> {
        let (mut end, mut next_write) = (None, Instant::now() + WRITE_PERIOD);
        loop {
            let has_ended = call.last_failure.is_some() || !call.has_children;
            if has_ended {
                // The last words may still be in a pipe.
                call.read_for(POLL_INTERVAL, Call::pipes_held)?;
                let failure = call
                    .last_failure
                    .take()
                    .map(|failure| self.explain(&failure));
                // The other processes often follow the first one that dies, and would hide the cause.
                if end != Some(DaemonEnd::OutOfMemory) {
                    end = failure.or(end).or(Some(DaemonEnd::Exited(0)));
                }
            }
            if has_ended || call.has_new_output && Instant::now() >= next_write {
                self.write(call, end);
                next_write = Instant::now() + WRITE_PERIOD;
            }
            if has_ended {
                self.notify();
            }
            if !call.has_children {
                return Ok(());
            }
            call.read_once(match call.has_new_output {
                true => next_write.saturating_duration_since(Instant::now()),
                false => Duration::from_secs(3600),
            })?;
        }
    }

    fn explain(&self, failure: &End) -> DaemonEnd {
        let is_for_memory = || {
            (self.oom_kills.as_ref())
                .is_some_and(|kills| kills.claim_one(&self.mounting.oom_ledger))
        };
        match *failure {
            End::Signalled(libc::SIGKILL) | End::Exited(SHELL_CODE_FOR_SIGKILL)
                if is_for_memory() =>
            {
                DaemonEnd::OutOfMemory
            }
            End::Signalled(signal) => DaemonEnd::Signalled(signal),
            End::Exited(code) => DaemonEnd::Exited(code),
            _ => DaemonEnd::Exited(0),
        }
    }

    fn write(&mut self, call: &mut Call, end: Option<DaemonEnd>) {
        // The Secret may have changed since the mount.
        self.redactor
            .learn(&secret_files::read(&self.mounting.secrets).unwrap_or_default());
        call.has_new_output = false;
        let text = String::from_utf8_lossy(call.recent_output.make_contiguous());
        let output = self.redactor.last_lines(&text, daemon_log::KEPT_BYTES);
        // This fails once the volume has been removed, and the daemon must still be served then.
        let _ = self.writer.write(output, end);
    }

    /// If the agent is down, it finds the dead mount by its own probe when it is back.
    fn notify(&self) {
        let (socket, message) = &self.mounting.notice;
        let _ = UnixDatagram::unbound().and_then(|sender| {
            sender.set_nonblocking(true)?;
            sender.send_to(message, socket)
        });
    }
}
