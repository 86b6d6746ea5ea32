//! The supervisor runs one call of a driver or a disk tool for the agent.
//!
//! It is a separate process outside the agent's cgroup, so that the deadline, the volume's lock and
//! the reading end of the call's pipes all outlive the agent. It reads a [`Request`] on stdin. On
//! stdout it writes an empty line when it has started, and then an [`Outcome`].

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    fs::File,
    io::{
        Read, Write, {self},
    },
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, WaitOptions},
};
use serde::{Deserialize, Serialize};

use super::{call_lock::CallLock, cgroup, mountinfo, process};

/// How much of the start, and of the end, of each stream is kept.
pub const KEPT_BYTES: usize = 256 * 1024;
/// The hidden subcommand that becomes the supervisor.
pub const SUPERVISE: &str = "supervise";
/// The environment variable with the agent's cgroups, which the supervisor must leave.
pub const LEAVE_CGROUPS: &str = "FLEXOR_LEAVE_CGROUPS";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub timeout: Duration,
    /// The lock file and the call's name. The file is locked while the call runs, so that no other
    /// call on the volume overlaps it.
    pub lock: Option<(PathBuf, String)>,
    /// After a success, the processes that the call left running have the rest of the timeout to
    /// mount here.
    pub awaited_mount: Option<PathBuf>,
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

pub fn serve() -> io::Result<()> {
    if let Ok(cgroups) = std::env::var(LEAVE_CGROUPS) {
        let Err(error) = reexec_outside_cgroups(&cgroups);
        return report(&Outcome::not_started(&error));
    }
    io::stdout().write_all(b"\n")?;
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let request: Request = serde_json::from_slice(&input)?;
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
    let deadline = Instant::now() + request.timeout;
    let end = match (call.wait(deadline)?, &request.awaited_mount) {
        (End::Exited(0), Some(folder)) => call.wait_for_mount(folder, deadline)?,
        (end, _) => end,
    };
    let survivors = matches!(end, End::TimedOut | End::NeverMounted)
        && !kill_tree(Some(Duration::from_secs(2)));
    // A process stuck in the kernel cannot be killed, and keeps the lock until it is gone.
    let lock = survivors.then_some(lock);
    // Ignore a failed report. The agent may have exited, but the daemons' output must still be
    // read.
    let _ = report(&call.outcome(end)?);
    if survivors {
        kill_tree(None);
    }
    drop(lock);
    call.discard_output()
}

/// Leaves the agent's cgroups and executes this binary again. Memory stays charged to the cgroup in
/// which it was first used, so without the exec each hung call and each daemon would count against
/// the agent's memory limit.
fn reexec_outside_cgroups(cgroups: &str) -> io::Result<Infallible> {
    cgroup::leave(cgroups).map_err(io::Error::other)?;
    // Leave the agent's session too, so that a terminal's signals do not reach the call.
    rustix::process::setsid()?;
    Err(Command::new("/proc/self/exe")
        .arg0("flexor")
        .arg(SUPERVISE)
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

struct Call {
    pid: Pid,
    end: Option<End>,
    /// Readable when a child has ended: the call's own process, or an orphan that it left.
    child_exits: SignalFd,
    has_children: bool,
    streams: [Stream; 2],
}

impl Call {
    fn start(request: &Request) -> io::Result<Self> {
        let mut command = Command::new(&request.program);
        command
            .args(&request.arguments)
            .env_clear()
            .envs(&request.environment)
            .process_group(0);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let start = Instant::now();
        let mut child = loop {
            match command.spawn() {
                // If the agent forked while it was writing this executable, that child holds the
                // file open until its own exec. So retry.
                Err(e)
                    if e.kind() == io::ErrorKind::ExecutableFileBusy
                        && start.elapsed().as_secs() < 2 =>
                {
                    std::thread::sleep(POLL_INTERVAL);
                }
                outcome => break outcome?,
            }
        };
        let pipes = [
            child.stdout.take().map(OwnedFd::from),
            child.stderr.take().map(OwnedFd::from),
        ];
        // Block SIGCHLD only after the spawn, because the call would inherit the signal mask.
        let signals = SigSet::from(Signal::SIGCHLD);
        signals.thread_block()?;
        let mut call = Self {
            pid: Pid::from_child(&child),
            end: None,
            child_exits: SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?,
            has_children: true,
            streams: pipes.map(|pipe| Stream {
                pipe: pipe.map(File::from),
                ..Stream::default()
            }),
        };
        call.reap()?;
        Ok(call)
    }

    /// Reaps the children that have exited. This must happen promptly, because a zombie looks alive
    /// to a driver that waits for its helper to end.
    fn reap(&mut self) -> io::Result<()> {
        while self.child_exits.read_signal()?.is_some() {}
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.pid && self.end.is_none() => {
                    let signalled = End::Signalled(status.terminating_signal().unwrap_or(0));
                    self.end = Some(status.exit_status().map_or(signalled, End::Exited));
                }
                Ok(Some(_)) => {}
                outcome => {
                    self.has_children = outcome.is_ok();
                    return Ok(());
                }
            }
        }
    }

    /// Waits for the call's own process to exit, even if other processes still hold its pipes.
    fn wait(&mut self, deadline: Instant) -> io::Result<End> {
        while self.end.is_none() && Instant::now() < deadline {
            self.read_once(deadline.saturating_duration_since(Instant::now()))?;
        }
        Ok(self.end.clone().unwrap_or(End::TimedOut))
    }

    /// Waits for a mount on the folder. A driver may start its daemon in the background, and reply
    /// before the daemon has mounted.
    fn wait_for_mount(&mut self, folder: &Path, deadline: Instant) -> io::Result<End> {
        let mut succeeded = false;
        while self.has_children && mountinfo::under(folder).is_ok_and(|mounts| mounts.is_empty()) {
            self.read_for(2 * POLL_INTERVAL, |_| true)?;
            // Some drivers exit with 0 whatever they reply.
            succeeded = succeeded
                || self
                    .streams
                    .iter()
                    .any(|stream| stream.holds(br#""Success""#));
            if !succeeded {
                break;
            }
            if Instant::now() > deadline {
                return Ok(End::NeverMounted);
            }
        }
        Ok(End::Exited(0))
    }

    fn read_for(
        &mut self,
        longest: Duration,
        should_continue: impl Fn(&Self) -> bool,
    ) -> io::Result<()> {
        let deadline = Instant::now() + longest;
        while should_continue(self) {
            let left = deadline.saturating_duration_since(Instant::now());
            self.read_once(left)?;
            if left.is_zero() {
                break;
            }
        }
        Ok(())
    }

    /// Reads from each pipe that is ready within the timeout, and reaps each child that has ended.
    fn read_once(&mut self, timeout: Duration) -> io::Result<()> {
        let pipes = self
            .streams
            .iter()
            .filter_map(|stream| stream.pipe.as_ref());
        let mut polled: Vec<PollFd> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        polled.push(PollFd::new(&self.child_exits, PollFlags::IN));
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        let ready: Vec<bool> = polled
            .iter()
            .map(|entry| !entry.revents().is_empty())
            .collect();
        for (stream, ready) in self
            .streams
            .iter_mut()
            .filter(|stream| stream.pipe.is_some())
            .zip(ready)
        {
            if ready {
                stream.read()?;
            }
        }
        self.reap()
    }

    fn outcome(&mut self, end: End) -> io::Result<Outcome> {
        // Read what is still in the pipes. If the driver's output goes through `tee`, this also
        // gives `tee` a moment to pass the reply on.
        self.read_for(5 * POLL_INTERVAL, Self::pipes_held)?;
        let [stdout, stderr] = self.streams.each_mut().map(Stream::take_text);
        Ok(Outcome {
            end,
            stdout,
            stderr,
            pipes_held: self.pipes_held(),
        })
    }

    fn pipes_held(&self) -> bool {
        self.streams.iter().any(|stream| stream.pipe.is_some())
    }

    /// Reads until the last daemon closes the pipes, so that no daemon blocks or dies of SIGPIPE.
    fn discard_output(&mut self) -> io::Result<()> {
        while self.pipes_held() {
            self.read_once(Duration::from_secs(3600))?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Stream {
    pipe: Option<File>,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    is_cut: bool,
    is_taken: bool,
}

impl Stream {
    fn read(&mut self) -> io::Result<()> {
        let mut buffer = [0; 64 * 1024];
        let Some(pipe) = &mut self.pipe else {
            return Ok(());
        };
        match pipe.read(&mut buffer)? {
            0 => self.pipe = None,
            _ if self.is_taken => {}
            count => {
                let (head, tail) =
                    buffer[..count].split_at(count.min(KEPT_BYTES - self.head.len()));
                self.head.extend(head);
                self.tail.extend(tail);
                let excess = self.tail.len().saturating_sub(KEPT_BYTES);
                self.tail.drain(..excess);
                self.is_cut |= excess > 0;
            }
        }
        Ok(())
    }

    fn holds(&self, text: &[u8]) -> bool {
        let (front, back) = self.tail.as_slices();
        [&self.head, front, back]
            .concat()
            .windows(text.len())
            .any(|window| window == text)
    }

    fn take_text(&mut self) -> String {
        self.is_taken = true;
        let mut bytes = std::mem::take(&mut self.head);
        if self.is_cut {
            bytes.extend(b"\n...\n");
        }
        bytes.extend(std::mem::take(&mut self.tail));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
