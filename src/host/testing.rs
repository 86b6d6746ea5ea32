//! Makes real mounts for unit tests. They never reach the machine's mount table.

use std::path::Path;

use super::{mount, process::namespaces};

/// A tmpfs in a mount namespace that only the calling thread, and those that it starts, are in.
pub struct PrivateTmpfs(tempfile::TempDir);

impl PrivateTmpfs {
    pub fn new(size: u64) -> Self {
        namespaces::isolate_mounts().expect("this test mounts, so it needs root: run scripts/test");
        let folder = tempfile::tempdir().unwrap();
        mount::tmpfs(folder.path(), size, 0o777, None).unwrap();
        Self(folder)
    }
}

impl std::ops::Deref for PrivateTmpfs {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for PrivateTmpfs {
    fn drop(&mut self) {
        rustix::mount::unmount(self.0.path(), rustix::mount::UnmountFlags::DETACH).unwrap();
    }
}
