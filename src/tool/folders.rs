//! Makes, binds and removes a volume's folder, in storage where pods may have put symlinks.

use std::{
    ffi::OsStr,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use k8s_openapi::jiff::Timestamp;
use rustix::fs::Mode;

use crate::host::{
    During, HostError,
    disk::quota::{self, Quotas},
    foreign_tree::Folder,
    if_present,
    mount::mountinfo,
};

#[derive(clap::Args)]
pub struct Place {
    /// A folder that no pod can replace, such as the mount point of a share
    top: PathBuf,
    /// The folder's path inside TOP. No symlink in it is followed
    #[arg(allow_hyphen_values = true)]
    path: PathBuf,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Content {
    #[default]
    Delete,
    /// Rename the folder to archived-NAME
    Archive,
    /// Fail
    Keep,
}

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error("{0:?} names no folder inside the top one")]
    NoName(PathBuf),
    #[error("the storage has no folder '{}': create it, or correct the path", .0.display())]
    Missing(PathBuf),
    #[error("something is mounted on, in or from {}: unmount {}", .0.display(), .1.display())]
    InUse(PathBuf, PathBuf),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl Place {
    fn name(&self) -> Result<&OsStr, FolderError> {
        (self.path.file_name()).ok_or_else(|| FolderError::NoName(self.path.clone()))
    }

    fn parent(&self, may_create: bool) -> Result<Folder, HostError> {
        Folder::open(&self.top)?.beneath(self.path.parent().unwrap_or(&self.path), may_create)
    }

    pub fn make(&self) -> Result<(), FolderError> {
        rustix::process::umask(Mode::empty());
        let (name, parent) = (self.name()?, self.parent(true)?);
        parent.create(name, 0o777).during("create", &self.path)?;
        Ok(())
    }

    pub fn bind(&self, target: &Path) -> Result<(), FolderError> {
        let folder = match Folder::open(&self.top)?.beneath(&self.path, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(FolderError::Missing(self.path.clone()));
            }
            opened => opened?,
        };
        Ok(rustix::mount::mount_bind(folder.path(), target).during("bind", &self.path)?)
    }

    pub fn remove(&self, content: Content) -> Result<(), FolderError> {
        let name = self.name()?;
        let parent = match self.parent(false) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let whole = (parent.path().read_link().during("resolve", &self.path)?).join(name);
        let table = mountinfo::read()?;
        let inside = table.iter().filter(|own| own.point.starts_with(&whole));
        let elsewhere = mountinfo::made_from(&table, &whole).map(|(mount, _)| mount);
        if let Some(user) = inside.chain(elsewhere).next() {
            return Err(FolderError::InUse(whole.clone(), user.point.clone()));
        }
        // Otherwise the filesystem would keep an entry for each volume that it ever had.
        if let Some(id) =
            quota::project_of(&whole).filter(|_| content == Content::Delete && !whole.is_symlink())
            && let Some(quotas) = Quotas::at(&whole)?
        {
            quotas.set_limit(id, 0)?;
        }
        let outcome = match content {
            Content::Delete => parent.remove(name),
            Content::Keep => parent.remove_empty(name),
            Content::Archive => parent.remove_empty(name).or_else(|_| {
                let mut aside = format!("archived-{}", name.display());
                if if_present(parent.path().join(&aside).symlink_metadata())?.is_some() {
                    aside += &format!("-{}", Timestamp::now().as_second());
                }
                parent.rename(name, aside.as_ref())
            }),
        };
        Ok(outcome.during("remove", &self.path)?)
    }
}
