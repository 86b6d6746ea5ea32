//! Starts a call's process, reads its output, reaps its descendants, and decides when the call has
//! ended.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::Path,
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

use super::{
    foreground::Foreground,
    messages::{End, Outcome, Request},
    stream::{Stream, push_within},
};
use crate::{
    host::{
        During, HostError,
        exec::{daemon_log, root::Root},
        files, mount,
        process::{PROGRAM, own_binary},
    },
    support::redact,
};

pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Call {
    pid: Pid,
    end: Option<End>,
    /// Readable when a child has ended: the call's own process, or an orphan that it left.
    child_exits: SignalFd,
    streams: [Stream; 2],
    /// Wakes the wait when the mount table changes. It is open only while that matters.
    mount_changes: Option<File>,
    /// Keeps the root from being removed under the processes that run in it.
    root: Option<File>,
    pub has_children: bool,
    /// How the last child ended that did not exit with 0.
    pub last_failure: Option<End>,
    /// The end of the output of both streams.
    pub recent_output: VecDeque<u8>,
    pub has_new_output: bool,
}

impl Call {
    pub fn start(request: &Request) -> io::Result<Self> {
        (request
            .tool_folder
            .as_deref()
            .map(offer_own_program)
            .transpose())
        .map_err(io::Error::other)?;
        let root = (request.root.as_ref().map(Root::hold).transpose()).map_err(io::Error::other)?;
        let (pid, pipes) = match &request.root {
            // The supervisor itself has to keep the host's view, so only a thread enters the root.
            Some(root) => root
                .run_inside(|| spawn(request))
                .map_err(io::Error::other)??,
            None => spawn(request)?,
        };
        // Block SIGCHLD only after the spawn, because the call would inherit the signal mask.
        let signals = SigSet::from(Signal::SIGCHLD);
        signals.thread_block()?;
        let mut call = Self {
            pid,
            end: None,
            child_exits: SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?,
            streams: pipes.map(|pipe| Stream::of(pipe.map(File::from))),
            mount_changes: None,
            root,
            has_children: true,
            last_failure: None,
            recent_output: VecDeque::new(),
            has_new_output: false,
        };
        call.reap()?;
        Ok(call)
    }

    /// Reaps the children that have exited. This must happen promptly, because a zombie looks alive
    /// to a driver that waits for its helper to end.
    fn reap(&mut self) -> io::Result<()> {
        while self.child_exits.read_signal()?.is_some() {}
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                outcome => {
                    self.has_children = outcome.is_ok();
                    self.root.take_if(|_| !self.has_children);
                    return Ok(());
                }
            };
            let signalled = End::Signalled(status.terminating_signal().unwrap_or(0));
            let end = status.exit_status().map_or(signalled, End::Exited);
            if end != End::Exited(0) {
                self.last_failure = Some(end.clone());
            }
            if pid == self.pid {
                self.end.get_or_insert(end);
            }
        }
    }

    /// Waits until the call has ended or timed out. Other processes may still hold its pipes then.
    pub fn wait(&mut self, request: &Request) -> io::Result<End> {
        let deadline = Instant::now() + request.timeout;
        let mut foreground = (request.mount.as_ref())
            .filter(|_| request.is_command)
            .map(|mounting| Foreground::new(&mounting.folder, self.pid));
        if foreground.is_some() {
            self.mount_changes = Some(File::open("/proc/self/mountinfo")?);
        }
        let end = loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if let Some(end) = self.end.clone().or(left.is_zero().then_some(End::TimedOut)) {
                break end;
            }
            if foreground.as_mut().is_some_and(Foreground::is_serving) {
                break End::Exited(0);
            }
            let next_look = foreground.as_ref().and_then(Foreground::next_look);
            self.read_once(next_look.map_or(left, |soon| soon.min(left)))?;
        };
        let end = match request
            .mount
            .as_ref()
            .filter(|mounting| mounting.is_awaited)
        {
            Some(mounting) if end == End::Exited(0) => {
                self.wait_for_mount(&mounting.folder, deadline, request.is_command)?
            }
            _ => end,
        };
        self.mount_changes = None;
        Ok(end)
    }

    /// Waits for a mount on the folder. A driver may start its daemon in the background, and end
    /// before the daemon has mounted.
    fn wait_for_mount(
        &mut self,
        folder: &Path,
        deadline: Instant,
        mut succeeded: bool,
    ) -> io::Result<End> {
        while self.has_children && mount::exists_under(folder).is_ok_and(|exists| !exists) {
            self.read_for(2 * POLL_INTERVAL, |_| true)?;
            // Some FlexVolume drivers exit with 0 whatever they reply.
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

    pub fn read_for(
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
    pub fn read_once(&mut self, timeout: Duration) -> io::Result<()> {
        let pipes = self
            .streams
            .iter()
            .filter_map(|stream| stream.pipe.as_ref());
        let mut polled: Vec<PollFd> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        polled.push(PollFd::new(&self.child_exits, PollFlags::IN));
        polled.extend(
            self.mount_changes
                .iter()
                .map(|table| PollFd::new(table, PollFlags::PRI)),
        );
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        let ready: Vec<bool> = polled
            .iter()
            .map(|entry| !entry.revents().is_empty())
            .collect();
        let open = self
            .streams
            .iter_mut()
            .filter(|stream| stream.pipe.is_some());
        for (stream, _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            // This is the size of a pipe, so one read empties it.
            let mut buffer = [0; 64 * 1024];
            let bytes = stream.read(&mut buffer)?;
            push_within(
                &mut self.recent_output,
                bytes,
                daemon_log::KEPT_BYTES + redact::MARGIN,
            );
            self.has_new_output |= !bytes.is_empty();
        }
        self.reap()
    }

    pub fn outcome(&mut self, end: End, is_command: bool) -> io::Result<Outcome> {
        // Read what is still in the pipes. If a reply or an error goes through `tee`, this also gives
        // `tee` a moment to pass it on.
        let needs_no_output = is_command && end == End::Exited(0);
        let longest = if needs_no_output {
            Duration::ZERO
        } else {
            5 * POLL_INTERVAL
        };
        self.read_for(longest, Self::pipes_held)?;
        let [stdout, stderr] = self.streams.each_mut().map(Stream::take_text);
        Ok(Outcome {
            end,
            stdout,
            stderr,
            pipes_held: self.pipes_held(),
        })
    }

    pub fn pipes_held(&self) -> bool {
        self.streams.iter().any(|stream| stream.pipe.is_some())
    }

    /// Reads until the last daemon closes the pipes, so that no daemon blocks or dies of SIGPIPE.
    /// In a root, it also waits for the last daemon to exit.
    pub fn discard_output(&mut self) -> io::Result<()> {
        while self.pipes_held() || self.root.is_some() {
            self.read_once(Duration::from_secs(3600))?;
        }
        Ok(())
    }
}

/// The link leads through this process, so it works in a root too, and after the agent's container has gone.
fn offer_own_program(folder: &Path) -> Result<(), HostError> {
    let link = folder.join(PROGRAM);
    files::create_folders(folder, 0o700)?;
    files::remove_file(&link)?;
    std::os::unix::fs::symlink(own_binary(), &link).during("create", link)
}

/// Returns the process, and the reading ends of its stdout and its stderr.
fn spawn(request: &Request) -> io::Result<(Pid, [Option<OwnedFd>; 2])> {
    let (stdout, writer) = io::pipe()?;
    let mut command = Command::new(&request.program);
    command
        .args(&request.arguments)
        .env_clear()
        .envs(&request.environment)
        .process_group(0)
        .stdin(Stdio::null())
        .stderr(match request.is_command {
            true => writer.as_fd().try_clone_to_owned()?.into(),
            false => Stdio::piped(),
        })
        .stdout(writer);
    let start = Instant::now();
    let mut child = loop {
        match command.spawn() {
            // If the agent forked while it was writing this executable, that child holds the file
            // open until its own exec. So retry.
            Err(e)
                if e.kind() == io::ErrorKind::ExecutableFileBusy
                    && start.elapsed().as_secs() < 2 =>
            {
                std::thread::sleep(POLL_INTERVAL);
            }
            outcome => break outcome?,
        }
    };
    let pipes = [Some(stdout.into()), child.stderr.take().map(OwnedFd::from)];
    Ok((Pid::from_child(&child), pipes))
}
