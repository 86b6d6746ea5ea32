//! Inspects other processes through `/proc`, and sends them signals.

pub mod cgroup;
pub mod daemon_processes;
pub mod holders;
pub mod memory;
pub mod namespaces;
pub mod oom;

use std::{collections::HashSet, fs, io, os::fd::OwnedFd, time::Duration};

use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions, getrlimit, setrlimit,
};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
    pub is_zombie: bool,
    /// The start time, measured from boot.
    pub started: Duration,
}

pub fn all_ids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all() -> impl Iterator<Item = Process> {
    all_ids().filter_map(Process::find)
}

/// Raises the limit of open files. Each driver call takes several descriptors, and the usual limit
/// is 1,024. The limit is not raised to the maximum, because children inherit it and some programs
/// try to close every possible descriptor.
pub fn raise_descriptor_limit() {
    const WANTED: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = |maximum: Option<u64>| Rlimit {
        current: Some(maximum.map_or(WANTED, |most| most.min(WANTED))),
        maximum,
    };
    if current.is_some_and(|current| current < WANTED)
        && let Err(error) = setrlimit(
            Resource::Nofile,
            raised(maximum.map(|most| most.max(WANTED))),
        )
        .or_else(|_| setrlimit(Resource::Nofile, raised(maximum)))
    {
        tracing::warn!(%error, "the limit of open files cannot be raised");
    }
}

/// Returns the time since boot, on the same clock as [`Process::started`].
pub fn since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// One of the process's files in `/proc`; empty when the process has gone.
pub fn read(pid: i32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
        .into_owned()
}

/// The value of a line of `/proc/PID/status`.
pub fn status_field(pid: i32, field: &str) -> Option<String> {
    read(pid, "status").lines().find_map(|line| {
        Some(
            line.strip_prefix(field)?
                .strip_prefix(':')?
                .trim()
                .to_owned(),
        )
    })
}

pub fn has_fuse_device(pid: i32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    let mut opened = descriptors.filter_map(|link| link.path().read_link().ok());
    opened.any(|file| file.ends_with("dev/fuse"))
}

impl Process {
    pub fn find(pid: i32) -> Option<Self> {
        Self::parse(pid, &read(pid, "stat"))
    }

    fn parse(pid: i32, stat: &str) -> Option<Self> {
        // The process chooses its own name, which may hold spaces and brackets.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<&str> = fields.split_whitespace().collect();
        Some(Self {
            pid,
            parent: fields.get(1)?.parse().ok()?,
            name: name.to_owned(),
            is_zombie: *fields.first()? == "Z",
            // The kernel reports in ticks of 1/100 s on every architecture that Kubernetes runs on.
            started: Duration::from_millis(fields.get(19)?.parse::<u64>().ok()?.saturating_mul(10)),
        })
    }

    /// Whether the PID still belongs to this process.
    pub fn is_running(&self) -> bool {
        Self::find(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Returns a pidfd, which can never refer to another process. `None` if the process has exited.
    pub fn pin(&self) -> io::Result<Option<Pinned>> {
        let Some(pid) = Pid::from_raw(self.pid) else {
            return Ok(None);
        };
        let handle = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Ok(None),
            outcome => outcome?,
        };
        Ok(self.is_running().then_some(Pinned(handle)))
    }
}

pub struct Pinned(OwnedFd);

impl Pinned {
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(rustix::process::pidfd_send_signal(&self.0, signal)?)
    }
}

/// Returns this process's running descendants. For a subreaper, that includes those that have
/// daemonised.
pub fn descendants() -> Vec<Process> {
    descendants_of(std::process::id().cast_signed())
}

pub fn descendants_of(pid: i32) -> Vec<Process> {
    let mut others: Vec<Process> = all().collect();
    let mut family = HashSet::from([pid]);
    let mut found = vec![];
    loop {
        let children: Vec<Process> = others
            .extract_if(.., |process| family.contains(&process.parent))
            .collect();
        if children.is_empty() {
            return found;
        }
        family.extend(children.iter().map(|child| child.pid));
        found.extend(children.into_iter().filter(|child| !child.is_zombie));
    }
}

/// Reaps children as they exit, for a subreaper that does not need their exit codes. A zombie would
/// look alive to any process that waits for it to end.
pub async fn reap_orphans() -> io::Result<()> {
    let mut child_exits = signal(SignalKind::child())?;
    while child_exits.recv().await.is_some() {
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
    Ok(())
}

/// Waits for SIGTERM. The first process of a container would ignore that signal otherwise.
pub fn wait_for_sigterm() -> io::Result<()> {
    let signals = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGTERM);
    signals.thread_block()?;
    Ok(signals.wait().map(drop)?)
}

/// Kills every descendant once. Returns whether there was any.
pub fn kill_descendants() -> bool {
    let descendants = descendants();
    for process in &descendants {
        // A process that has gone by now needs no signal.
        let _ = match process.pin() {
            Ok(pinned) => pinned.map_or(Ok(()), |pinned| pinned.signal(Signal::KILL)),
            // Kernels before 5.3 have no pidfd.
            Err(_) => Pid::from_raw(process.pid).map_or(Ok(()), |pid| {
                rustix::process::kill_process(pid, Signal::KILL).map_err(Into::into)
            }),
        };
    }
    !descendants.is_empty()
}

/// This program's name.
pub const PROGRAM: &str = "flexor";

/// A path of this program that other processes can use too, although its file is in a container.
pub fn own_binary() -> String {
    format!("/proc/{}/exe", std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = "7 (x) Z 1 (y) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 1234 0 0";
        let process = Process::parse(7, stat).unwrap();
        assert_eq!(
            (&*process.name, process.parent, process.is_zombie),
            ("x) Z 1 (y", 42, false)
        );
        assert_eq!(process.started, Duration::from_millis(12_340));
    }

    #[test]
    fn a_recycled_id_cannot_be_pinned() {
        let own = Process::find(std::process::id().cast_signed()).unwrap();
        assert!(own.pin().unwrap().is_some());
        let predecessor = Process {
            started: own.started.saturating_sub(Duration::from_secs(1)),
            ..own
        };
        assert!(predecessor.pin().unwrap().is_none());
    }
}
