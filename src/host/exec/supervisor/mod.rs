//! The supervisor runs one call of a driver or a disk tool for the agent.
//!
//! It is a separate process outside the agent's cgroup, so that the deadline, the volume's lock and
//! the reading end of the call's pipes all outlive the agent. It reads a [`Request`] on stdin. On
//! stdout it writes an empty line when it has started, and then an [`Outcome`].

mod call;
mod daemon;
mod foreground;
mod handle;
mod messages;
mod stream;

use std::{
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::Command,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::{
    call::{Call, POLL_INTERVAL},
    daemon::DaemonWatch,
};
pub use self::{
    handle::Supervisor,
    messages::{End, Mounting, Outcome, Request},
    stream::KEPT_BYTES,
};
use super::call_lock::CallLock;
use crate::host::process::{self, cgroup};

/// The hidden subcommand that becomes the supervisor.
pub const SUPERVISE: &str = "supervise";
/// The environment variable with the agent's cgroups, which the supervisor must leave.
pub const LEAVE_CGROUPS: &str = "FLEXOR_LEAVE_CGROUPS";

pub fn serve() -> io::Result<()> {
    if let Err(error) = leave_agent(SUPERVISE) {
        return report(&Outcome::not_started(&error));
    }
    io::stdout().write_all(b"\n")?;
    // A spare supervisor may wait for long.
    if poll(
        &mut [PollFd::new(&io::stdin(), PollFlags::IN)],
        Some(&Timespec {
            tv_sec: 1,
            tv_nsec: 0,
        }),
    ) == Ok(0)
    {
        process::memory::release_code_pages();
    }
    let request: Request = {
        let mut input = Vec::new();
        io::stdin().read_to_end(&mut input)?;
        serde_json::from_slice(&input)?
    };
    let (mut call, lock) = match prepare(&request) {
        Ok(Some(lock)) => match Call::start(&request) {
            Ok(call) => (call, lock),
            Err(error) => {
                drop(lock);
                return report(&Outcome::not_started(&error));
            }
        },
        Ok(None) => return report(&Outcome::silent(End::Overlapped)),
        Err(error) => return report(&Outcome::not_started(&error)),
    };
    let end = call.wait(&request)?;
    let survivors = matches!(end, End::TimedOut | End::NeverMounted)
        && !kill_tree(Some(Duration::from_secs(2)));
    let has_daemon = end == End::Exited(0) && call.has_children;
    // The log has to exist before the report, because the agent may remove the volume right after it.
    let daemon = (request.mount.as_ref())
        .filter(|_| has_daemon)
        .and_then(|mounting| DaemonWatch::start(mounting, &mut call).ok());
    // A process stuck in the kernel cannot be killed, and keeps the lock until it is gone.
    let lock = survivors.then_some(lock);
    // Ignore a failed report. The agent may have exited, but the daemons' output must still be
    // read.
    let _ = report(&call.outcome(end, request.is_command)?);
    if survivors {
        kill_tree(None);
    }
    drop(lock);
    if let Some(daemon) = daemon {
        daemon.run(&mut call)?;
    }
    call.discard_output()
}

/// Leaves the agent's cgroups and executes this binary again. Memory stays charged to the cgroup in
/// which it was first used, so without the exec each hung call and each daemon would count against
/// the agent's memory limit.
pub fn leave_agent(subcommand: &str) -> io::Result<()> {
    let Ok(cgroups) = std::env::var(LEAVE_CGROUPS) else {
        return Ok(());
    };
    cgroup::leave(&cgroups).map_err(io::Error::other)?;
    // Leave the agent's session too, so that a terminal's signals do not reach the call.
    rustix::process::setsid()?;
    Err(Command::new("/proc/self/exe")
        .arg0("flexor")
        .arg(subcommand)
        .env_remove(LEAVE_CGROUPS)
        .exec())
}

fn report(outcome: &Outcome) -> io::Result<()> {
    let mut line = serde_json::to_vec(outcome)?;
    line.push(b'\n');
    io::stdout().write_all(&line)
}

/// Becomes a subreaper and takes the call's lock. Returns `None` if waiting for the lock times out.
fn prepare(request: &Request) -> io::Result<Option<CallLock>> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    match &request.lock {
        Some((path, call)) => CallLock::acquire(path, call, request.timeout),
        None => Ok(Some(CallLock::default())),
    }
}

/// Returns whether every descendant died in time.
pub fn kill_tree(timeout: Option<Duration>) -> bool {
    let start = Instant::now();
    while process::kill_descendants() {
        if timeout.is_some_and(|timeout| start.elapsed() > timeout) {
            return false;
        }
        std::thread::sleep(if timeout.is_some() {
            POLL_INTERVAL
        } else {
            Duration::from_secs(1)
        });
    }
    true
}
