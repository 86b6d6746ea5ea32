//! The disks of one volume, and the proof that the kernel has let go of them.
//!
//! An empty mount table proves nothing: a filesystem lives on while another mount namespace has a copy of its
//! mount, or while a file is open after a lazy unmount. So the disks are noted while they are mounted, and the
//! kernel is asked about each of them afterwards.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    During, HostError,
    block_device::{BlockDevice, number_of},
    holders::{Holders, InUse},
    loop_device,
    mountinfo::{self, Mount},
    off_thread_within,
};

/// The kernel ends a filesystem, and removes its loop device, a moment after the last unmount.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskSet {
    devices: BTreeSet<BlockDevice>,
    /// Devices that a pod writes to directly. Such a writer does not claim the device, as a filesystem does.
    raw_devices: BTreeSet<BlockDevice>,
    /// Files that are used through loop devices.
    images: BTreeSet<PathBuf>,
    /// The `major:minor` that btrfs shows for its mounts and files. It serves only to find processes.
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
        Self { devices: devices.into_iter().collect(), ..Self::default() }
    }
}

impl DiskSet {
    /// The disks whose filesystems are mounted at or beneath the folder, and belong to the volume.
    ///
    /// The mount table lists mounts from the oldest to the newest. If a filesystem's oldest mount is not in a
    /// volume's folder, it is the node's own or the driver's own, and it is meant to stay mounted.
    pub fn mounted_under(folder: &Path, is_volume_folder: impl Fn(&Path) -> bool) -> Result<Self, HostError> {
        let (table, mut disks) = (mountinfo::read()?, Self::default());
        let is_volumes = |mount: &&Mount| {
            let oldest = table.iter().find(|other| other.device == mount.device);
            oldest.is_some_and(|oldest| is_volume_folder(&oldest.point))
        };
        for mount in table.iter().filter(|mount| mount.point.starts_with(folder)).filter(is_volumes) {
            disks.devices.extend(BlockDevice::of_mount(mount));
            if mount.fs_type == "btrfs" {
                disks.btrfs_numbers.insert(mount.device.clone());
                disks.btrfs_numbers.extend(mount.point.metadata().ok().map(|root| number_of(root.dev())));
            }
        }
        Ok(disks)
    }

    /// The device or the image file that a driver named.
    pub async fn named(path: &Path, is_raw: bool) -> Result<Self, HostError> {
        off_thread_within(CHECK_TIMEOUT, path, move |path| {
            let mut disks = Self::default();
            match BlockDevice::at(path) {
                Some(device) if is_raw => disks.raw_devices.insert(device),
                Some(device) => disks.devices.insert(device),
                None => disks.images.insert(path.canonicalize().during("resolve", path)?),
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
        for (own, more) in [(&mut self.devices, other.devices), (&mut self.raw_devices, other.raw_devices)] {
            own.retain(BlockDevice::exists);
            own.extend(more);
        }
        self.images.extend(other.images);
        self.btrfs_numbers.extend(other.btrfs_numbers);
    }

    /// The devices that are in use now.
    pub async fn busy(&self) -> Result<Vec<BlockDevice>, HostError> {
        self.off_thread(|disks| {
            let loops: Vec<BlockDevice> =
                disks.images.iter().flat_map(|image| loop_device::over(image)).collect();
            let all = disks.devices.iter().chain(&disks.raw_devices).chain(&loops);
            let mut busy = BTreeSet::new();
            for device in all.flat_map(BlockDevice::tops) {
                if device.is_claimed()? {
                    busy.insert(device);
                }
            }
            for device in disks.raw_devices.iter().filter(|device| device.exists()) {
                match Holders::writers_of(&device.number()).is_empty() {
                    true => device.flush(),
                    false => _ = busy.insert(device.clone()),
                }
            }
            Ok(busy.into_iter().collect())
        })
        .await
    }

    /// Waits a moment for the disks to become free. The volume's own mounts are gone by now, so a mount in a
    /// volume's folder is another volume's.
    pub async fn settle(&self, is_volume_folder: impl Fn(&Path) -> bool) -> Result<DiskState, HostError> {
        let began = Instant::now();
        loop {
            let busy = if self.is_empty() { vec![] } else { self.busy().await? };
            if busy.is_empty() {
                return Ok(DiskState::Free);
            }
            let mut mounts = mountinfo::of_devices(&busy)?;
            mounts.retain(|(_, mount)| is_volume_folder(&mount.point));
            let is_shared = |device: &&BlockDevice| mounts.iter().any(|(mounted, _)| mounted == *device);
            match (busy.iter().find(|device| !is_shared(device)), mounts.first()) {
                (None, Some((_, mount))) => return Ok(DiskState::Shared(busy, mount.point.clone())),
                (Some(held), _) if began.elapsed() > SETTLE_TIME => {
                    let numbers = self.numbers_with([held]);
                    let holders = self.off_thread(move |_| Ok(Holders::of_devices(&numbers))).await?;
                    return Ok(DiskState::Held(InUse { path: held.path(), holders }));
                }
                _ => tokio::time::sleep((began.elapsed() / 2).max(Duration::from_millis(5))).await,
            }
        }
    }

    /// Where this namespace has the disks mounted.
    pub fn mount_points(&self) -> Result<Vec<PathBuf>, HostError> {
        let mounts = mountinfo::of_devices(&Vec::from_iter(self.devices.clone()))?;
        Ok(mounts.into_iter().map(|(_, mount)| mount.point).collect())
    }

    /// The processes that have a file open on disks that are still mounted.
    pub async fn open_files(&self) -> Result<Option<InUse>, HostError> {
        let Some(path) = self.devices.first().map(BlockDevice::path) else { return Ok(None) };
        let numbers = self.numbers_with(&self.devices);
        let holders = self.off_thread(move |_| Ok(Holders::of_files_on(&numbers))).await?;
        Ok((!holders.is_empty()).then_some(InUse { path, holders }))
    }

    fn numbers_with<'a>(&self, devices: impl IntoIterator<Item = &'a BlockDevice>) -> BTreeSet<String> {
        devices.into_iter().map(BlockDevice::number).chain(self.btrfs_numbers.clone()).collect()
    }

    /// A device whose storage has stalled can make an open wait.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, HostError> + Send + 'static,
    ) -> Result<T, HostError> {
        let devices = self.devices.iter().chain(&self.raw_devices).map(BlockDevice::path);
        let (name, disks) = (devices.chain(self.images.clone()).next().unwrap_or_default(), self.clone());
        off_thread_within(CHECK_TIMEOUT, &name, move |_| work(&disks)).await
    }
}

#[cfg(test)]
mod tests;
