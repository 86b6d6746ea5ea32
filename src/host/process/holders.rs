//! Finds the processes that keep a mount or a disk in use, so that an error can name them.

use std::{
    collections::{BTreeSet, HashSet},
    fmt, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};

use super::Process;
use crate::host::{
    container, files,
    mount::{mount_tree, mountinfo},
    process,
};

/// An error names this many processes, and counts the rest.
const MAX_NAMED_PROCESSES: usize = 3;
/// This many components at the end of a volume's path identify the volume, even if another
/// namespace has a different prefix for it.
const DISTINCT_COMPONENTS: usize = 5;

#[derive(Debug, Default)]
pub struct Holders(Vec<Holder>);

#[derive(Debug)]
struct Holder {
    pid: i32,
    name: String,
    pod: Option<String>,
    /// Where the process's mount namespace has mounted the disk. `None` if the process has a file
    /// open instead.
    mount_point: Option<PathBuf>,
}

/// A mount or a disk that cannot be released yet.
#[derive(Debug, thiserror::Error)]
#[error("{} is still in use {holders}", path.display())]
pub struct InUse {
    pub path: PathBuf,
    pub holders: Holders,
}

impl Holders {
    /// Finds the processes that have a file open through this folder, or through another
    /// namespace's copy of it.
    pub fn of_folder(folder: &Path) -> Self {
        let skipped = folder
            .components()
            .count()
            .saturating_sub(DISTINCT_COMPONENTS);
        let end: PathBuf = folder.components().skip(skipped).collect();
        Self::with_open(|link| {
            fs::read_link(link)
                .is_ok_and(|file| file.ancestors().any(|parent| parent.ends_with(&end)))
        })
    }

    /// Finds the processes that have a file open on one of these devices, given as `major:minor`.
    pub fn of_files_on(devices: &BTreeSet<String>) -> Self {
        Self::with_open(|link| device_of(link).is_some_and(|device| devices.contains(&device)))
    }

    /// Finds the processes that have the device itself open for writing.
    pub fn writers_of(device: &str) -> Self {
        // The mode of a descriptor's link shows how it was opened.
        let writes = |link: &Path| {
            link.symlink_metadata()
                .is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
        };
        Self::with_open(|link| devices_of(link).nth(1).as_deref() == Some(device) && writes(link))
    }

    /// Finds the processes that have opened one of these devices, or a file on one. If there are
    /// none, returns one process for each namespace that has such a device mounted, and the
    /// processes that have mapped a file on one into memory.
    pub fn of_devices(devices: &BTreeSet<String>) -> Self {
        let with_files =
            Self::with_open(|link| devices_of(link).any(|device| devices.contains(&device)));
        if !with_files.is_empty() {
            return with_files;
        }
        let mut namespaces = HashSet::new();
        let holder = |pid| {
            let is_new = namespaces.insert(fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()?);
            let mounts = if is_new {
                mountinfo::of_process(pid)
            } else {
                vec![]
            };
            let mount = mounts
                .into_iter()
                .find(|mount| devices.contains(&mount.device));
            let is_mapped = || {
                process::read(pid, "maps")
                    .lines()
                    .filter_map(mapped_device)
                    .any(|device| devices.contains(&device))
            };
            (mount.is_some() || is_mapped())
                .then(|| Holder::new(pid, mount.map(|mount| mount.point)))?
        };
        Self(process::all_ids().filter_map(holder).collect())
    }

    /// Finds the pod's processes that have a file of a dead FUSE filesystem on one of these devices. This hangs if
    /// another filesystem has got such a number since, and has stalled.
    pub fn of_dead_files(pod_uid: &str, devices: &BTreeSet<String>) -> Self {
        let is_dead = |link: &Path| {
            let open = || rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            device_of(link).is_some_and(|device| devices.contains(&device))
                && open().is_ok_and(mount_tree::is_disconnected)
        };
        let processes = container::containers_of(pod_uid)
            .into_iter()
            .flat_map(|own| own.processes);
        Self::among(processes.map(|own| own.pid), &["fd", "map_files"], is_dead)
    }

    fn with_open(is_wanted: impl Fn(&Path) -> bool) -> Self {
        Self::among(process::all_ids(), &["fd"], is_wanted)
    }

    /// `folders` are those of `/proc/PID` whose links count.
    fn among(
        pids: impl Iterator<Item = i32>,
        folders: &[&str],
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Self {
        let holds = |pid: &i32| {
            let own = Path::new("/proc").join(pid.to_string());
            let descriptors = folders
                .iter()
                .flat_map(|folder| fs::read_dir(own.join(folder)))
                .flatten()
                .flatten();
            let others = ["cwd", "root", "exe"].map(|link| own.join(link));
            descriptors
                .map(|entry| entry.path())
                .chain(others)
                .any(|link| is_wanted(&link))
        };
        Self(
            pids.filter(holds)
                .filter_map(|pid| Holder::new(pid, None))
                .collect(),
        )
    }

    pub fn pids(&self) -> BTreeSet<i32> {
        self.0.iter().map(|holder| holder.pid).collect()
    }

    pub fn without(mut self, pids: &BTreeSet<i32>) -> Self {
        self.0.retain(|holder| !pids.contains(&holder.pid));
        self
    }

    /// Names the first processes, with no remedy.
    pub fn names(&self) -> String {
        let name = |holder: &Holder| format!("process {} ({:?})", holder.pid, holder.name);
        let more = (self.0.len() > MAX_NAMED_PROCESSES)
            .then(|| format!("{} more", self.0.len() - MAX_NAMED_PROCESSES));
        Vec::from_iter(
            self.0
                .iter()
                .take(MAX_NAMED_PROCESSES)
                .map(name)
                .chain(more),
        )
        .join(", ")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Returns the number of the device that a file is on, without a call to its filesystem.
pub fn device_of(file: &Path) -> Option<String> {
    devices_of(file).next()
}

/// Returns the number of the device that an open file is on. If the file is itself a block device,
/// its own number follows.
fn devices_of(link: &Path) -> impl Iterator<Item = String> + use<> {
    // The file may be on any filesystem of the node. `STATX_DONT_SYNC` avoids querying a stalled
    // one.
    let file = rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
    file.into_iter().flat_map(|file| {
        let is_device = FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice;
        let own = is_device.then(|| format!("{}:{}", file.stx_rdev_major, file.stx_rdev_minor));
        [format!("{}:{}", file.stx_dev_major, file.stx_dev_minor)]
            .into_iter()
            .chain(own)
    })
}

/// The device in a line of `/proc/PID/maps`, which writes it in hexadecimal.
fn mapped_device(line: &str) -> Option<String> {
    let (major, minor) = line.split(' ').nth(3)?.split_once(':')?;
    Some(format!(
        "{}:{}",
        u32::from_str_radix(major, 16).ok()?,
        u32::from_str_radix(minor, 16).ok()?
    ))
}

impl Holder {
    fn new(pid: i32, mount_point: Option<PathBuf>) -> Option<Self> {
        let name = Process::find(pid)?.name;
        Some(Self {
            pid,
            name,
            pod: container::pod_uid_of(pid).map(pod_name),
            mount_point,
        })
    }
}

/// Returns the pod's `namespace/name`, or else its UID. The kubelet names each pod's log folder
/// `NAMESPACE_NAME_UID`, so no request to the API server is needed.
fn pod_name(uid: String) -> String {
    let folders = files::list(Path::new("/var/log/pods")).unwrap_or_default();
    let name = |folder: &PathBuf| {
        Some(
            files::name_of(folder)
                .strip_suffix(&format!("_{uid}"))?
                .replace('_', "/"),
        )
    };
    folders.iter().find_map(name).unwrap_or(uid)
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str(
                "although no process has it open: look for a loop device, a swap file or an NFS export that \
                 uses it, or for a write that its storage has not finished",
            );
        }
        for (
            index,
            Holder {
                pid,
                name,
                pod,
                mount_point,
            },
        ) in self.0.iter().take(MAX_NAMED_PROCESSES).enumerate()
        {
            write!(
                f,
                "{} process {pid} ({name:?})",
                if index == 0 { "by" } else { ", and by" }
            )?;
            pod.iter()
                .try_for_each(|pod| write!(f, " of the pod {pod}"))?;
            mount_point
                .iter()
                .try_for_each(|point| write!(f, ", whose namespace has it mounted at {point:?}"))?;
        }
        if self.0.len() > MAX_NAMED_PROCESSES {
            write!(f, ", and by {} more", self.0.len() - MAX_NAMED_PROCESSES)?;
        }
        f.write_str(": end that use, or wait for it to end")
    }
}
