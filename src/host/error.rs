//! The error type for a failed system call.

use std::{
    io,
    path::{Path, PathBuf},
};

/// A failed system call, with the action that was tried and its path.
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
        self.map_err(|error| HostError {
            action,
            path: path.as_ref().to_owned(),
            source: error.into(),
        })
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
