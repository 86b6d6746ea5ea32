//! Enters the host's namespaces, or creates private ones. Both must happen before any thread
//! starts.

use std::{
    fs::File,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::{
        signal::{SigSet, Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork, getegid, geteuid},
};
use rustix::mount::MountPropagationFlags;

use super::memory;
use crate::host::{During, HostError};

/// A folder of the container that stays readable after the process has left its mount namespace.
#[derive(Debug)]
pub struct KeptFolder(File);

impl KeptFolder {
    pub fn open(path: &Path) -> Result<Self, HostError> {
        File::open(path).map(Self).during("open", path)
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

impl AsFd for KeptFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The child of [`enter_host`] exits with this code to ask its parent to fork it again. Restarting
/// the container instead would look like a crash, and would wait for the kubelet's backoff.
pub const RESTART_EXIT_CODE: u8 = 75;

/// Forks, and returns only in the child, which has joined the namespaces of process `host`.
///
/// The parent stays in the container, so that `kubectl exec` does too. It forwards signals and
/// exits as the child does.
pub fn enter_host(host: i32) -> Result<(), HostError> {
    let mut namespaces = vec![];
    for kind in ["cgroup", "ipc", "uts", "net", "mnt"] {
        if !shares_namespace(host, kind)? {
            let path = format!("/proc/{host}/ns/{kind}");
            namespaces.push((File::open(&path).during("open", &path)?, path));
        }
    }
    let signals: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]
        .into_iter()
        .collect();
    signals
        .thread_block()
        .during("block the signals of", "the agent")?;
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    #[allow(unsafe_code)]
    while let ForkResult::Parent { child } = unsafe { fork() }.during("fork", "the agent")? {
        let code = forward_signals(child, &signals).during("wait for", "the agent")?;
        // Tests kill the agent many times, and the kubelet's backoff would add minutes to each
        // restart.
        let is_killed_by_a_test =
            cfg!(feature = "fail-points") && code == 128 + Signal::SIGKILL as i32;
        if code != i32::from(RESTART_EXIT_CODE) && !is_killed_by_a_test {
            std::process::exit(code);
        }
    }
    signals
        .thread_unblock()
        .during("unblock the signals of", "the agent")?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).during("follow the parent of", "the agent")?;
    for (namespace, path) in namespaces {
        setns(namespace, CloneFlags::empty()).during("enter", path)?;
    }
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    resolve_names_without_modules();
    std::env::set_current_dir("/").during("enter", "/")
}

pub fn shares_namespace(pid: i32, kind: &str) -> Result<bool, HostError> {
    let inode = |path: String| {
        std::fs::metadata(&path)
            .map(|stat| stat.ino())
            .during("inspect", path)
    };
    Ok(inode(format!("/proc/{pid}/ns/{kind}"))? == inode(format!("/proc/self/ns/{kind}"))?)
}

fn forward_signals(child: Pid, signals: &SigSet) -> nix::Result<i32> {
    memory::release_code_pages();
    let mut was_told_to_stop = false;
    loop {
        match signals.wait()? {
            Signal::SIGCHLD => match waitpid(child, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, code)
                    if was_told_to_stop && code == i32::from(RESTART_EXIT_CODE) =>
                {
                    return Ok(0);
                }
                WaitStatus::Exited(_, code) => return Ok(code),
                WaitStatus::Signaled(_, signal, _) => return Ok(128 + signal as i32),
                _ => {}
            },
            signal => {
                was_told_to_stop = true;
                kill(child, signal)?;
            }
        }
    }
}

/// Limits name resolution to the `files` and `dns` resolvers, which are built in. Otherwise a
/// static glibc would follow the host's nsswitch.conf and load modules built for another glibc.
#[allow(unsafe_code)]
fn resolve_names_without_modules() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both arguments are static C strings, and no other thread can be resolving a name
        // yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Moves into a mount namespace from which nothing propagates. A user who is not root becomes root
/// in it.
pub fn isolate_mounts() -> Result<(), HostError> {
    let (uid, gid) = (geteuid(), getegid());
    if !uid.is_root() {
        unshare(CloneFlags::CLONE_NEWUSER)
            .during("create", "a user namespace (run as root instead)")?;
        for (file, content) in [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("0 {uid} 1")),
            ("gid_map", format!("0 {gid} 1")),
        ] {
            let path = Path::new("/proc/self").join(file);
            std::fs::write(&path, content).during("write", path)?;
        }
    }
    unshare(CloneFlags::CLONE_NEWNS).during("create", "a mount namespace")?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .during("make private", "/")
}
