//! An exclusive lock on a file that exists only while a call runs. The file holds the call's name,
//! so that any process can see which call is running, and since when.

use std::{
    fs::{File, TryLockError},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::host::{During, HostError, files, if_present};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct CallLock(Option<(File, PathBuf)>);

impl CallLock {
    pub fn is_free_within(path: &Path, timeout: Duration) -> Result<bool, HostError> {
        Ok(Self::acquire(path, "", timeout)
            .during("lock", path)?
            .is_some())
    }

    /// Returns `None` if the lock cannot be acquired within the timeout.
    pub fn acquire(path: &Path, call: &str, timeout: Duration) -> io::Result<Option<Self>> {
        let start = Instant::now();
        loop {
            let mut file = File::options().append(true).create(true).open(path)?;
            let is_current = |file: &File| -> io::Result<bool> {
                Ok(if_present(path.metadata())?.map(|stat| stat.ino())
                    == Some(file.metadata()?.ino()))
            };
            match file.try_lock() {
                // The previous holder removes the file, so check that the open file is still the
                // one at the path.
                Ok(()) if is_current(&file)? => {
                    // Ignore write errors, because a full disk must not stop an unmount.
                    let _ = file
                        .set_len(0)
                        .and_then(|()| file.write_all(call.as_bytes()));
                    return Ok(Some(Self(Some((file, path.to_owned())))));
                }
                Ok(()) => {}
                Err(TryLockError::WouldBlock) if start.elapsed() > timeout => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL_INTERVAL),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// Returns the name of the call that holds the lock, and how long it has held it.
    pub fn holder(path: &Path) -> Option<(String, Duration)> {
        let file = File::open(path).ok()?;
        // A holder that was killed leaves its file behind.
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
        let age = file
            .metadata()
            .and_then(|stat| stat.modified())
            .ok()?
            .elapsed()
            .unwrap_or_default();
        Some((io::read_to_string(file).ok()?, age))
    }
}

impl Drop for CallLock {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.0 {
            // A file that stays behind is harmless: the next call locks and removes it.
            let _ = files::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_running_holder_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        std::fs::write(&path, "a call that was killed").unwrap();
        assert_eq!(CallLock::holder(&path), None);
        let lock = CallLock::acquire(&path, "mount", Duration::from_secs(60)).unwrap();
        assert_eq!(CallLock::holder(&path).unwrap().0, "mount");
        assert!(!CallLock::is_free_within(&path, Duration::ZERO).unwrap());
        drop(lock);
        assert_eq!((CallLock::holder(&path), path.exists()), (None, false));
    }
}
