//! The node itself: namespaces, mounts, processes, cgroups and disks. All `unsafe` is here.

pub mod block_device;
pub mod call_lock;
pub mod cgroup;
pub mod container;
pub mod content;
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
pub mod selinux;
pub mod superblock;
pub mod supervisor;
#[cfg(test)]
pub mod testing;
mod threads;
pub mod unmount;

use std::{
    io,
    path::{Path, PathBuf},
};

pub use self::threads::{blocking, off_thread, off_thread_within};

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
