//! The node itself: namespaces, mounts, processes, cgroups and disks. All `unsafe` is here.

pub mod block_device;
pub mod call_lock;
pub mod cgroup;
pub mod container;
pub mod disk;
pub mod disk_set;
pub mod files;
pub mod health;
pub mod holders;
pub mod kubelet;
pub mod loop_device;
pub mod memory;
pub mod mount;
pub mod mountinfo;
pub mod namespaces;
pub mod ownership;
pub mod process;
pub mod runner;
pub mod superblock;
pub mod supervisor;
#[cfg(test)]
pub mod testing;
pub mod unmount;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

/// A failed system call, with what it was for.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
pub struct HostError {
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}

impl HostError {
    pub fn kind(&self) -> io::ErrorKind {
        self.source.kind()
    }
}

pub trait During<T> {
    /// Names the action and the path in the error.
    fn during(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, HostError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, HostError> {
        self.map_err(|error| HostError { action, path: path.as_ref().to_owned(), source: error.into() })
    }
}

/// Turns "no such file" into `None`, and leaves every other error an error.
pub fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Runs blocking work on a thread of its own, so that a dead mount cannot use up a shared pool.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, HostError> + Send + 'static,
) -> Result<T, HostError> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(work()).is_ok()).during("start", "a thread")?;
    receiver.await.map_err(io::Error::other).during("wait for", "a thread")?
}

/// [`off_thread`] for work on a path that may never answer. The thread is abandoned at the deadline.
pub async fn off_thread_within<T: Send + 'static>(
    deadline: Duration,
    path: &Path,
    work: impl FnOnce(&Path) -> Result<T, HostError> + Send + 'static,
) -> Result<T, HostError> {
    let owned = path.to_owned();
    tokio::time::timeout(deadline, off_thread(move || work(&owned)))
        .await
        .during("get an answer from", path)?
}

/// This machine's architecture, as Kubernetes names it.
pub fn architecture() -> &'static str {
    kubernetes_name(std::env::consts::ARCH)
}

pub fn kubernetes_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}
