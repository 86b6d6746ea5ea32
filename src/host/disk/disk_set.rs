//! Tracks the disks of one volume, and checks that the kernel has released them.
//!
//! The mount table cannot show this. A filesystem stays active while another mount namespace has a
//! copy of its mount, or while a file is open after a lazy unmount. So the disks are recorded while
//! they are mounted, and the kernel is asked about each of them afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    block_device::{self, BlockDevice, number_of},
    loop_device,
};
use crate::host::{
    During, HostError, files,
    mount::mountinfo,
    off_thread_within,
    process::holders::{Holders, InUse},
};

/// How long to wait after the last unmount. The kernel needs a moment to shut the filesystem down
/// and remove its loop device.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskSet {
    devices: BTreeSet<BlockDevice>,
    /// Devices that a pod writes to directly. Unlike a filesystem, such a writer does not claim the
    /// device.
    raw_devices: BTreeSet<BlockDevice>,
    /// The processes that wrote to a raw device before any pod had it, such as the daemon behind an
    /// NBD device.
    driver_pids: BTreeSet<i32>,
    /// Devices that the node or the driver mounted first, by mount point. The volume is a bind
    /// mount of them. Such a device has to be free only after that first mount has gone.
    bound: BTreeMap<PathBuf, BlockDevice>,
    /// Files that are used through loop devices.
    images: BTreeSet<PathBuf>,
    /// The `major:minor` that btrfs shows for its mounts and files. It serves only to find
    /// processes.
    btrfs_numbers: BTreeSet<String>,
}

pub enum DiskState {
    Free,
    /// Only other volumes use these devices. One of them is mounted at this path.
    Shared(Vec<BlockDevice>, PathBuf),
    Held(InUse),
}

impl FromIterator<BlockDevice> for DiskSet {
    fn from_iter<I: IntoIterator<Item = BlockDevice>>(devices: I) -> Self {
        Self {
            devices: devices.into_iter().collect(),
            ..Self::default()
        }
    }
}

impl DiskSet {
    /// The disks whose filesystems are mounted at or beneath the folder.
    ///
    /// If a filesystem's oldest mount is not in a volume's folder, it is the node's own or the
    /// driver's own, and it may be meant to stay mounted.
    pub fn mounted_under(
        folder: &Path,
        is_volume_folder: impl Fn(&Path) -> bool,
    ) -> Result<Self, HostError> {
        let mut disks = Self::default();
        for mount in &mountinfo::under(folder)? {
            let Some(device) = BlockDevice::of_mount(mount) else {
                continue;
            };
            match mountinfo::oldest(mount)? {
                oldest if is_volume_folder(&oldest.point) => _ = disks.devices.insert(device),
                oldest => _ = disks.bound.insert(oldest.point, device),
            }
            if mount.fs_type == "btrfs" {
                disks.btrfs_numbers.insert(mount.device.clone());
                disks.btrfs_numbers.extend(
                    mount
                        .point
                        .metadata()
                        .ok()
                        .map(|root| number_of(root.dev())),
                );
            }
        }
        Ok(disks)
    }

    /// Leaves out the disks of which the volume is only a bind mount.
    pub fn without_bound(self) -> Self {
        if self.devices.is_empty() {
            Self::default()
        } else {
            Self {
                bound: BTreeMap::new(),
                ..self
            }
        }
    }

    /// Returns the set for a device or image file that a driver named. Call this before a pod uses
    /// it.
    pub async fn named(path: &Path, is_raw: bool) -> Result<Self, HostError> {
        off_thread_within(CHECK_TIMEOUT, path, move |path| {
            let mut disks = Self::default();
            match BlockDevice::at(path) {
                Some(device) if is_raw => {
                    disks.driver_pids = Holders::writers_of(&device.number()).pids();
                    disks.raw_devices.insert(device)
                }
                Some(device) => disks.devices.insert(device),
                None => disks
                    .images
                    .insert(path.canonicalize().during("resolve", path)?),
            };
            Ok(disks)
        })
        .await
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn contains(&self, device: &BlockDevice) -> bool {
        self.devices.contains(device)
    }

    /// Adds the other set, and forgets the devices that have gone.
    pub fn add(&mut self, other: Self) {
        self.devices.retain(BlockDevice::exists);
        self.raw_devices.retain(BlockDevice::exists);
        // Record the driver's PIDs only for a new device. At a later mount of the same device, a
        // writer may be a process that an earlier pod left behind.
        if !other.raw_devices.is_subset(&self.raw_devices) {
            self.driver_pids = other.driver_pids;
        }
        self.devices.extend(other.devices);
        self.raw_devices.extend(other.raw_devices);
        self.bound.extend(other.bound);
        self.images.extend(other.images);
        self.btrfs_numbers.extend(other.btrfs_numbers);
    }

    /// The devices that are in use now.
    pub async fn busy(&self) -> Result<Vec<BlockDevice>, HostError> {
        self.off_thread(|disks| {
            let loops: Vec<BlockDevice> = disks
                .images
                .iter()
                .flat_map(|image| loop_device::over(image))
                .collect();
            let unbound = disks.unmounted_bound()?;
            let all = disks
                .devices
                .iter()
                .chain(&disks.raw_devices)
                .chain(&loops)
                .chain(unbound.into_values());
            let mut busy = BTreeSet::new();
            for device in all.flat_map(BlockDevice::topmost_devices) {
                if device.is_claimed()? {
                    busy.insert(device);
                }
            }
            for device in disks.raw_devices.iter().filter(|device| device.exists()) {
                match Holders::writers_of(&device.number())
                    .without(&disks.driver_pids)
                    .is_empty()
                {
                    true => device.flush(),
                    false => _ = busy.insert(device.clone()),
                }
            }
            Ok(busy.into_iter().collect())
        })
        .await
    }

    fn unmounted_bound(&self) -> Result<BTreeMap<&PathBuf, &BlockDevice>, HostError> {
        let devices: Vec<BlockDevice> = self
            .bound
            .values()
            .filter(|device| device.exists())
            .cloned()
            .collect();
        let mounts = if devices.is_empty() {
            vec![]
        } else {
            block_device::mounts_of(&devices)?
        };
        let is_unmounted = |device| {
            devices.contains(device) && mounts.iter().all(|(mounted, _)| mounted != device)
        };
        Ok(self
            .bound
            .iter()
            .filter(|(_, device)| is_unmounted(device))
            .collect())
    }

    /// Detaches other namespaces' copies of the mounts that the driver made in folders of its own.
    fn drop_bound_copies(&self) -> Result<(), HostError> {
        for (point, device) in self.unmounted_bound()? {
            if device.is_claimed()? && mountinfo::under(point)?.is_empty() {
                files::renew_folder(point)?;
            }
        }
        Ok(())
    }

    /// Waits briefly for the disks to become free. The volume's own mounts are gone by now, so any
    /// mount that is still in a volume folder belongs to another volume.
    pub async fn settle(
        &self,
        is_volume_folder: impl Fn(&Path) -> bool,
    ) -> Result<DiskState, HostError> {
        if !self.bound.is_empty() {
            self.off_thread(Self::drop_bound_copies).await?;
        }
        let began = Instant::now();
        loop {
            let busy = if self.is_empty() {
                vec![]
            } else {
                self.busy().await?
            };
            if busy.is_empty() {
                return Ok(DiskState::Free);
            }
            let mut mounts = block_device::mounts_of(&busy)?;
            mounts.retain(|(_, mount)| is_volume_folder(&mount.point));
            let is_shared =
                |device: &&BlockDevice| mounts.iter().any(|(mounted, _)| mounted == *device);
            match (
                busy.iter().find(|device| !is_shared(device)),
                mounts.first(),
            ) {
                (None, Some((_, mount))) => {
                    return Ok(DiskState::Shared(busy, mount.point.clone()));
                }
                (Some(held), _) if began.elapsed() > SETTLE_TIME => {
                    let numbers = self.numbers_with([held]);
                    let holders = self
                        .off_thread(move |disks| {
                            Ok(Holders::of_devices(&numbers).without(&disks.driver_pids))
                        })
                        .await?;
                    return Ok(DiskState::Held(InUse {
                        path: held.path(),
                        holders,
                    }));
                }
                _ => tokio::time::sleep((began.elapsed() / 2).max(Duration::from_millis(5))).await,
            }
        }
    }

    /// Where this namespace has the disks mounted.
    pub fn mount_points(&self) -> Result<Vec<PathBuf>, HostError> {
        let mounts = block_device::mounts_of(&Vec::from_iter(self.devices.clone()))?;
        Ok(mounts.into_iter().map(|(_, mount)| mount.point).collect())
    }

    /// Returns the processes that have a file open on disks that are still mounted. `None` does not
    /// prove that there are none, because the search can time out.
    pub async fn open_files(&self) -> Option<InUse> {
        let (path, numbers) = (
            self.devices.first()?.path(),
            self.numbers_with(&self.devices),
        );
        let holders = self
            .off_thread(move |_| Ok(Holders::of_files_on(&numbers)))
            .await
            .ok()?;
        (!holders.is_empty()).then_some(InUse { path, holders })
    }

    fn numbers_with<'a>(
        &self,
        devices: impl IntoIterator<Item = &'a BlockDevice>,
    ) -> BTreeSet<String> {
        devices
            .into_iter()
            .map(BlockDevice::number)
            .chain(self.btrfs_numbers.clone())
            .collect()
    }

    /// Runs the work on its own thread, because opening a device can block if its storage has
    /// stalled.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, HostError> + Send + 'static,
    ) -> Result<T, HostError> {
        let devices = self
            .devices
            .iter()
            .chain(&self.raw_devices)
            .chain(self.bound.values())
            .map(BlockDevice::path);
        let (name, disks) = (
            devices
                .chain(self.images.clone())
                .next()
                .unwrap_or_default(),
            self.clone(),
        );
        off_thread_within(CHECK_TIMEOUT, &name, move |_| work(&disks)).await
    }
}

#[cfg(test)]
#[cfg(feature = "privileged-tests")]
mod tests;
