//! The revisions on a node, each in a folder named by its hash:
//!
//! ```text
//! <id>/revision.json           the snapshot, from which the executable is repaired without the API server
//! <id>/<vendor>~<name>/<name>  the executable, at a path of the kubelet's shape
//! ```

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    api::{DriverName, Revision},
    host::{During, HostError, files},
    support::fail_point,
};

#[derive(Clone, Debug)]
pub struct Store(pub PathBuf);

impl Store {
    pub fn executable(&self, id: &str, driver: &DriverName) -> PathBuf {
        self.0.join(id).join(driver.folder()).join(driver.file())
    }

    /// The stored revision, if it is there and whole.
    pub fn load(&self, id: &str) -> Option<Revision> {
        let revision: Revision =
            serde_json::from_slice(&fs::read(self.0.join(id).join("revision.json")).ok()?).ok()?;
        (revision.id() == id).then_some(revision)
    }

    /// Writes whatever of the revision is missing or altered.
    pub fn ensure(&self, revision: &Revision) -> Result<(), HostError> {
        let id = revision.id();
        // First, since it is what says whose a half-written revision is.
        files::create_folders(&self.0.join(&id).join(revision.driver.folder()), 0o755)?;
        for (path, content, mode) in [
            (self.0.join(&id).join("revision.json"), &revision.to_json(), 0o600),
            (self.executable(&id, &revision.driver), &revision.executable.0, 0o755),
        ] {
            if !holds(&path, content, mode) {
                files::replace(&path, content, mode)?;
                fail_point("stored");
            }
        }
        Ok(())
    }

    /// Drivers look for config and helpers beside themselves, and administrators put those in the plugin
    /// folder. This makes them visible beside the stored executable too.
    pub fn link_siblings(&self, id: &str, driver: &DriverName, from: &Path) -> Result<(), HostError> {
        let folder = self.0.join(id).join(driver.folder());
        for link in files::list(&folder)? {
            if fs::read_link(&link).is_ok_and(|target| target.parent() == Some(from) && !target.exists()) {
                files::remove_file(&link)?;
            }
        }
        for sibling in files::list(from).unwrap_or_default() {
            let link = folder.join(sibling.file_name().unwrap_or_default());
            if link.symlink_metadata().is_err() {
                std::os::unix::fs::symlink(&sibling, &link).during("link", &link)?;
            }
        }
        Ok(())
    }

    /// Each stored revision's id and driver.
    pub fn revisions(&self) -> Result<Vec<(String, DriverName)>, HostError> {
        let mut found = vec![];
        for revision in files::list(&self.0)? {
            let folders =
                files::list(&revision).unwrap_or_default().into_iter().filter(|entry| entry.is_dir());
            found.extend(folders.filter_map(|folder| {
                Some((files::name_of(&revision), DriverName::of_folder(&files::name_of(&folder))?))
            }));
        }
        Ok(found)
    }

    pub fn remove(&self, id: &str) -> Result<(), HostError> {
        files::remove_file(&self.0.join(id).join("revision.json"))?;
        files::remove_tree(&self.0.join(id))
    }
}

/// Whether a regular file with exactly this content and mode is at the path.
pub fn holds(path: &Path, content: &[u8], mode: u32) -> bool {
    path.symlink_metadata().is_ok_and(|file| {
        file.is_file() && file.permissions().mode() & 0o7777 == mode && file.len() == content.len() as u64
    }) && fs::read(path).is_ok_and(|found| found == content)
}
