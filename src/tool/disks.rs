//! Tells a folder on its disk from one on the root disk. An empty mount point looks like any folder, so only a list
//! of mount points shows that a disk belongs there.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::host::{During, HostError, if_present, mount::mountinfo};

const FSTAB: &str = "/etc/fstab";

#[derive(clap::Args)]
pub struct Node {
    #[arg(
        long = "node",
        env = "FLEXOR_NODE",
        hide = true,
        default_value = "this node"
    )]
    name: String,
    #[arg(long, env = "FLEXOR_HOST", hide = true, default_value = "")]
    host: String,
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error(
        "{0} has nothing mounted on {1:?}: mount that disk. If it is gone for good, remove it from {2}"
    )]
    Listed(String, PathBuf, String),
    #[error("{0} has nothing mounted on {1:?}, where the volume was made: mount that disk")]
    Absent(String, PathBuf),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl Node {
    /// Takes a mount point as fstab writes it, and returns the path at which this process sees it.
    fn seen_at(&self, point: &str) -> PathBuf {
        mountinfo::unescape(format!("{}{point}", self.host).as_bytes())
    }

    fn on_node(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.host).unwrap_or(path))
    }

    /// Returns the mount point as fstab writes it, or nothing for the node's root.
    pub fn require_disk(&self, folder: &Path, known: Option<PathBuf>) -> Result<String, DiskError> {
        let (folder, table) = (
            resolve(folder).during("resolve", folder)?,
            mountinfo::read()?,
        );
        let holder = mountinfo::holder(&table, &folder).map_or(Path::new("/"), |own| &own.point);
        let lists = [(self.seen_at(FSTAB), 1)].into_iter();
        for (file, column) in lists.chain(known.map(|file| (file, 0))) {
            let bytes = if_present(fs::read(&file)).during("read", &file)?;
            let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
            let lines = text.lines().filter(|line| !line.trim().starts_with('#'));
            let points = lines.filter_map(|line| line.split_ascii_whitespace().nth(column));
            let absent = (points.filter(|point| point.starts_with('/')))
                .map(|point| self.seen_at(point))
                .find(|point| folder.starts_with(point) && !holder.starts_with(point));
            if let Some(point) = absent {
                let list = self.on_node(&file).display().to_string();
                return Err(DiskError::Listed(
                    self.name.clone(),
                    self.on_node(&point),
                    list,
                ));
            }
        }
        let point = mountinfo::escape(&self.on_node(holder).to_string_lossy());
        Ok(point.trim_end_matches('/').to_owned())
    }

    pub fn require_mount(&self, point: &str) -> Result<(), DiskError> {
        let point = self.seen_at(point);
        match mountinfo::at(&point)? {
            Some(_) => Ok(()),
            None => Err(DiskError::Absent(self.name.clone(), self.on_node(&point))),
        }
    }
}

/// Like `canonicalize`, but the end of the path may be missing, also behind a symlink.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if let Some(found) = if_present(path.canonicalize())? {
        return Ok(found);
    }
    let (parent, name) = (path.parent().zip(path.file_name())).ok_or(io::ErrorKind::NotFound)?;
    match path.read_link() {
        Ok(target) => resolve(&parent.join(target)),
        Err(_) => Ok(resolve(parent)?.join(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_disk_is_missed_also_through_a_symlink_that_leads_nowhere() {
        let host = tempfile::tempdir().unwrap();
        let host = host.path().canonicalize().unwrap();
        fs::create_dir_all(host.join("etc")).unwrap();
        let fstab = "# a /other\nUUID=1 /mnt/my\\040disk/ ext4\nUUID=2 none swap\n";
        fs::write(host.join("etc/fstab"), fstab).unwrap();
        std::os::unix::fs::symlink("mnt/my disk/volumes", host.join("link")).unwrap();
        let node = Node {
            name: "one".into(),
            host: host.display().to_string(),
        };
        let error = node.require_disk(&host.join("link/new"), None).unwrap_err();
        assert!(
            error.to_string().contains(r#"on "/mnt/my disk""#),
            "{error}"
        );
        for path in ["other/new", "mnt/my disk2"] {
            node.require_disk(&host.join(path), None).unwrap();
        }
    }
}
