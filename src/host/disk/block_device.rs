//! Reads block devices from sysfs, and asks the kernel whether a device is in use.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::host::{
    During, HostError, files,
    mount::mountinfo::{self, Mount},
};

const SYSFS: &str = "/sys/class/block";
const NUMBERS: &str = "/sys/dev/block";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlockDevice {
    /// The kernel's name, such as `sdb1`, `dm-4` or `loop0`.
    name: String,
    /// The kernel reuses a removed disk's name for the next disk. This number tells the two apart.
    instance: u64,
}

impl BlockDevice {
    fn named(name: String) -> Option<Self> {
        // Sysfs gives each new entry a new inode number. Loop and NBD devices keep their own entry
        // when they are connected again, but get a new `loop` or `pid` entry inside it.
        let folder = Path::new(SYSFS).join(&name);
        let entry = ["loop", "pid", "."]
            .iter()
            .find_map(|entry| fs::metadata(folder.join(entry)).ok())?;
        Some(Self {
            name,
            instance: entry.ino(),
        })
    }

    /// `number` is written as `major:minor`.
    fn numbered(number: &str) -> Option<Self> {
        Self::named(files::name_of(
            &fs::read_link(Path::new(NUMBERS).join(number)).ok()?,
        ))
    }

    /// `None` if the path does not lead to a block device.
    pub fn at(path: &Path) -> Option<Self> {
        let node = fs::metadata(path)
            .ok()
            .filter(|node| node.file_type().is_block_device())?;
        Self::numbered(&number_of(node.rdev()))
    }

    /// The device that holds a mounted filesystem.
    pub fn of_mount(mount: &Mount) -> Option<Self> {
        match &*mount.fs_type {
            // The mount table gives btrfs a number that belongs to no device.
            "btrfs" => Self::at(&mount.source),
            _ if mount.device.starts_with("0:") => None,
            _ => Self::numbered(&mount.device),
        }
    }

    /// Whether the disk of a mounted filesystem has been unplugged.
    pub fn is_unplugged(mount: &Mount) -> bool {
        // A btrfs filesystem may have several disks, and goes read-only when it has lost too many.
        !mount.device.starts_with("0:")
            && Path::new(NUMBERS).is_dir()
            && fs::symlink_metadata(Path::new(NUMBERS).join(&mount.device))
                .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub fn all() -> Vec<Self> {
        Self::listed_in(Path::new(SYSFS)).collect()
    }

    fn listed_in(folder: &Path) -> impl Iterator<Item = Self> + use<> {
        let entries = files::list(folder).unwrap_or_default();
        entries
            .into_iter()
            .filter_map(|entry| Self::named(files::name_of(&entry)))
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(self.name.replace('!', "/"))
    }

    /// Returns the device's `major:minor` number.
    pub fn number(&self) -> String {
        self.attribute("dev").unwrap_or_default()
    }

    /// Reads one of the device's files in sysfs.
    pub fn attribute(&self, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder().join(file)).ok()?;
        Some(text.trim_end_matches('\n').to_owned())
    }

    /// Makes the kernel ask a SCSI disk for its size. Other kinds of disk announce a new size.
    pub fn rescan(&self) {
        // A disk that cannot be rescanned keeps its size, and the caller reports that.
        let _ = fs::write(self.folder().join("device/rescan"), "1");
    }

    /// Does nothing where sysfs is read-only, as on a node that is itself a container.
    pub fn forbid_discards(&self) {
        let _ = fs::write(self.folder().join("queue/discard_max_bytes"), "0");
    }

    pub fn has_discards_forbidden(&self) -> bool {
        let is_zero = |file| self.attribute(file).map(|bytes| bytes == "0");
        is_zero("queue/discard_max_bytes") == Some(true)
            && is_zero("queue/discard_max_hw_bytes") == Some(false)
    }

    fn folder(&self) -> PathBuf {
        Path::new(SYSFS).join(&self.name)
    }

    pub fn exists(&self) -> bool {
        Self::named(self.name.clone()).as_ref() == Some(self)
    }

    /// Returns the topmost devices that are stacked on this one, or this device if there are none.
    ///
    /// A LUKS, LVM or multipath mapping claims the device beneath it for as long as the mapping
    /// exists, even if nothing uses it. So only the top of a stack can show whether the disk is in
    /// use.
    pub fn topmost_devices(&self) -> Vec<Self> {
        if !self.exists() {
            return vec![];
        }
        let holders = |device: &Self| Self::listed_in(&device.folder().join("holders"));
        let mut above: Vec<Self> = holders(self).collect();
        let partitions: Vec<Self> = Self::listed_in(&self.folder()).collect();
        if partitions
            .iter()
            .any(|partition| holders(partition).next().is_some())
        {
            above.extend(partitions);
        }
        if above.is_empty() {
            vec![self.clone()]
        } else {
            above.iter().flat_map(Self::topmost_devices).collect()
        }
    }

    /// Whether a filesystem uses the device. The filesystem may be mounted in any mount namespace,
    /// or in none, as after a lazy unmount. The kernel refuses an exclusive open until that
    /// filesystem has written its last block.
    pub fn is_claimed(&self) -> Result<bool, HostError> {
        if !self.exists() {
            return Ok(false);
        }
        // The kernel removes an autoclear loop device when its last user closes it. So if the
        // device exists, it is in use.
        if self.attribute("loop/autoclear").as_deref() == Some("1") {
            return Ok(true);
        }
        let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(self.path(), flags, Mode::empty()) {
            Ok(_) | Err(Errno::NXIO | Errno::NODEV | Errno::NOMEDIUM) => Ok(false),
            Err(Errno::BUSY) => Ok(self.exists()),
            Err(_) if !self.exists() => Ok(false),
            Err(errno) => Err(errno).during("open", self.path()),
        }
    }

    /// Flushes the data that was written directly to the device. The kernel does that only at the
    /// last close, and even a process that only reads the device can delay that close.
    pub fn flush(&self) {
        if let Err(error) = fs::File::open(self.path()).and_then(|device| device.sync_all()) {
            tracing::warn!(%error, device = self.name, "a device could not be flushed");
        }
    }
}

/// The mounts of the filesystems on these devices, each with its device.
pub fn mounts_of(devices: &[BlockDevice]) -> Result<Vec<(BlockDevice, Mount)>, HostError> {
    let numbers: Vec<String> = devices.iter().map(BlockDevice::number).collect();
    let mounts = mountinfo::select(b"", |mount| {
        mount.fs_type == "btrfs" || numbers.contains(&mount.device)
    })?;
    let with_device = mounts
        .into_iter()
        .filter_map(|mount| Some((BlockDevice::of_mount(&mount)?, mount)));
    Ok(with_device
        .filter(|(device, _)| devices.contains(device))
        .collect())
}

/// A device number as sysfs and the mount table write it.
pub fn number_of(device: u64) -> String {
    format!(
        "{}:{}",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    )
}
