//! Says how much room a disk has for volumes, and gives an image or a folder its size out of that.

use std::{
    fs::{self, File, Metadata},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use flexor_api::{Amount, UNLIMITED, show_bytes};
use rustix::fs::{FlockOperation, flock};

use crate::host::{
    During, HostError,
    disk::{
        image,
        quota::{self, Quotas},
    },
    files, if_present,
    mount::{self, Usage},
};

/// The kubelet watches the disks of its own root and of the container runtime.
const RUNTIME_FOLDERS: [&str; 4] = [
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/k0s",
    "/var/lib/rancher",
];
/// Percentages of a disk. Logs and images need the first beside what the kubelet keeps, and any filesystem the second.
const FOR_THE_NODE: u64 = 5;
const FOR_THE_FILESYSTEM: u64 = 2;
/// The warning comes this far before the disk is used up.
const WARNING_DISTANCE: u64 = 10;

#[derive(clap::Args)]
pub struct Kubelet {
    #[arg(long, env = "FLEXOR_HOST", hide = true, default_value = "")]
    host: String,
    #[arg(long, env = "FLEXOR_KUBELET_ROOT", hide = true, default_value = "")]
    kubelet_root: String,
    #[arg(long, env = "FLEXOR_EVICTION", hide = true, default_value = "")]
    eviction: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Folders,
    Images,
    SparseImages,
}

#[derive(Debug, thiserror::Error)]
pub enum SizeError {
    #[error("the disk of {} has no room for {} more, but only for {}: request less, or free some space", .0.display(), show_bytes(*.1), show_bytes(*.2))]
    NoRoom(PathBuf, u64, u64),
    #[error("the disk of {} is nearly full, and has no room for a new volume: free some space", .0.display())]
    NearlyFull(PathBuf),
    #[error(transparent)]
    Host(#[from] HostError),
}

struct Disk {
    /// The folder that was asked about, as the node names it.
    shown: PathBuf,
    usage: Usage,
    /// With less than this free, the kubelet evicts pods, or the filesystem is as good as full.
    lowest: u64,
    /// What stays free when every promise is used.
    kept: u64,
    /// What volumes may still grow by, and do not hold yet.
    promised: u64,
    has_quotas: bool,
    has_sparse_images: bool,
}

fn threshold(rule: &str, total: u64) -> Option<u64> {
    match rule.strip_suffix('%') {
        Some(percent) => Some((percent.parse::<f64>().ok()? / 100.0 * total as f64) as u64),
        None => Amount::parse_size(rule)?.try_into().ok(),
    }
}

/// The files that lie two levels beneath the folder.
fn images_in(top: &Path) -> Result<Vec<Metadata>, HostError> {
    let mut all = vec![];
    for folder in files::list(top)?.iter().filter(|own| own.is_dir()) {
        all.extend(
            files::list(folder)?
                .iter()
                .filter_map(|file| file.metadata().ok()),
        );
    }
    Ok(all)
}

impl Kubelet {
    /// The folder need not exist yet.
    fn disk(&self, folder: &Path, kind: Kind) -> Result<Disk, HostError> {
        let existing = folder
            .ancestors()
            .find(|own| own.exists())
            .unwrap_or(folder);
        let (usage, device) = (
            mount::usage(existing)?.0,
            existing.metadata().during("measure", existing)?.dev(),
        );
        let is_on_it = |path: &&str| {
            fs::metadata(format!("{}{path}", self.host)).is_ok_and(|own| own.dev() == device)
        };
        let is_watched = [&*self.kubelet_root]
            .iter()
            .chain(&RUNTIME_FOLDERS)
            .any(is_on_it);
        let rules = self.eviction.split_whitespace().filter(|_| is_watched);
        let eviction = rules.filter_map(|rule| threshold(rule, usage.total)).max();
        let floor = usage.total / 100 * FOR_THE_FILESYSTEM;
        let images = if kind == Kind::Folders {
            vec![]
        } else {
            images_in(folder)?
        };
        // A reserved image has holes for a moment after mkfs, and for good where a file cannot hold space.
        let may_starve =
            |own: &Metadata| !image::is_reserved(own) || image::holes(own) > own.len() / 2;
        let quotas = Quotas::at(existing)?;
        let of_folders = quotas.as_ref().map_or(Ok(0), Quotas::promised)?;
        Ok(Disk {
            shown: Path::new("/").join(folder.strip_prefix(&self.host).unwrap_or(folder)),
            usage,
            lowest: eviction.unwrap_or(0).max(floor),
            kept: eviction.map_or(floor, |own| own + usage.total / 100 * FOR_THE_NODE),
            promised: images
                .iter()
                .map(image::holes)
                .fold(of_folders, u64::saturating_add),
            has_quotas: !quotas.map_or(Ok(true), |own| own.is_in_foreign_project())?,
            has_sparse_images: images.iter().any(may_starve),
        })
    }

    /// Returns the lines for the output of `capacity`.
    pub fn capacity(&self, folder: &Path, kind: Kind, smallest: u64) -> Result<String, SizeError> {
        let disk = self.disk(folder, kind)?;
        let Usage {
            total, available, ..
        } = disk.usage;
        let free = match kind == Kind::Images || kind == Kind::Folders && disk.has_quotas {
            true => Some(disk.room())
                .filter(|room| *room >= smallest)
                .unwrap_or(0),
            false => disk
                .check_not_full()
                .map_or(0, |()| UNLIMITED.cast_unsigned()),
        };
        let mut lines = format!(
            "free={free}\ntotal={total}\nused={}",
            total - available.min(total)
        );
        // A reserved image does not notice a full disk.
        let is_at_risk = kind != Kind::Images || disk.has_sparse_images;
        if is_at_risk && available < disk.lowest + total / 100 * WARNING_DISTANCE {
            let state = if disk.usage.is_full() {
                "full, so writes fail"
            } else {
                "nearly full"
            };
            lines += &format!(
                "\nwarning=the disk of {} is {state}: free some space there",
                disk.shown.display()
            );
        }
        Ok(lines)
    }

    /// `top` is the folder whose subfolders have the images. One that exists stays as it was made, reserved or sparse.
    pub fn size_image(
        &self,
        top: &Path,
        path: &Path,
        bytes: u64,
        is_sparse: bool,
    ) -> Result<(), SizeError> {
        let _lock = lock(top)?;
        let old = if_present(path.metadata())
            .during("measure", path)?
            .filter(|own| own.len() > 0);
        let is_reserved = old.as_ref().map_or(!is_sparse, image::is_reserved);
        let old_bytes = old.as_ref().map_or(0, Metadata::len);
        // A loop device takes whole sectors.
        let bytes = bytes.next_multiple_of(4096).max(old_bytes);
        match is_reserved {
            true => self
                .disk(top, Kind::Images)?
                .check_room(bytes - old_bytes)?,
            false if old.is_none() => self.disk(top, Kind::SparseImages)?.check_not_full()?,
            false => {}
        }
        let mut options = File::options();
        let file = options
            .write(true)
            .create(true)
            .mode(0o600)
            .open(path)
            .during("create", path)?;
        if is_reserved {
            rustix::fs::fchmod(
                &file,
                rustix::fs::Mode::from_raw_mode(0o600) | image::RESERVED,
            )
            .during("mark", path)?;
            // This frees what a failed call has allocated.
            let undo = |_: &_| drop(file.set_len(old_bytes));
            image::allocate(&file, bytes)
                .inspect_err(undo)
                .during("reserve the space of", path)?;
        }
        Ok(file
            .set_len(bytes)
            .and_then(|()| file.sync_all())
            .during("grow", path)?)
    }

    /// A folder gets a limit only while it is new and empty, since a file that is there would not count.
    pub fn size_folder(&self, folder: &Path, bytes: u64, is_new: bool) -> Result<(), SizeError> {
        let parent = folder.parent().unwrap_or(folder);
        if !is_new && quota::project_of(folder).is_none() {
            return Ok(());
        }
        let is_empty = fs::read_dir(folder)
            .during("list", folder)?
            .next()
            .is_none();
        let _lock = lock(parent)?;
        let disk = self.disk(parent, Kind::Folders)?;
        let Some(quotas) = Quotas::at(folder)?.filter(|_| disk.has_quotas) else {
            return if is_new && is_empty {
                disk.check_not_full()
            } else {
                Ok(())
            };
        };
        let project = if is_new && is_empty {
            Some(quotas.assign_project()?)
        } else {
            quota::project_of(folder)
        };
        if let Some(id) = project
            && let old = quotas.limit(id)?
            && old < bytes
        {
            disk.check_room(bytes - old)?;
            quotas.set_limit(id, bytes)?;
        }
        Ok(())
    }
}

impl Disk {
    fn room(&self) -> u64 {
        self.usage
            .available
            .saturating_sub(self.kept.saturating_add(self.promised))
    }

    fn check_room(&self, bytes: u64) -> Result<(), SizeError> {
        (bytes <= self.room())
            .then_some(())
            .ok_or_else(|| SizeError::NoRoom(self.shown.clone(), bytes, self.room()))
    }

    fn check_not_full(&self) -> Result<(), SizeError> {
        (self.usage.available > self.lowest)
            .then_some(())
            .ok_or_else(|| SizeError::NearlyFull(self.shown.clone()))
    }
}

/// Two volumes must not both be given the same room.
fn lock(folder: &Path) -> Result<File, HostError> {
    // The room belongs to the whole filesystem, so its top folder has the lock.
    let (real, device) = (
        folder.canonicalize().during("resolve", folder)?,
        |path: &Path| path.metadata().ok().map(|own| own.dev()),
    );
    let top = real
        .ancestors()
        .take_while(|own| device(own) == device(&real))
        .last();
    let opened = File::open(top.unwrap_or(folder)).during("open", folder)?;
    flock(&opened, FlockOperation::LockExclusive).during("lock", folder)?;
    Ok(opened)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_disk_keeps_its_highest_threshold_free_and_more() {
        let folder = tempfile::tempdir().unwrap();
        let disk = |kubelet_root: &str, eviction: &str| {
            let kubelet = Kubelet {
                host: folder.path().display().to_string(),
                kubelet_root: kubelet_root.into(),
                eviction: eviction.into(),
            };
            kubelet
                .disk(&folder.path().join("not/yet"), Kind::Images)
                .unwrap()
        };
        let (own, other) = (disk("/", "1Mi 7.5% 0%"), disk("/elsewhere", "15%"));
        let percent = |bytes: u64| (bytes as f64 * 1000.0 / own.usage.total as f64).round() / 10.0;
        assert_eq!(
            [own.lowest, own.kept, other.lowest, other.kept].map(percent),
            [7.5, 12.5, 2.0, 2.0]
        );
        assert!(disk("/", "1Ei").check_not_full().is_err() && disk("/", "1Ei").room() == 0);
    }
}
