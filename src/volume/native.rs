//! Native volumes, which the kubelet mounts through a shim. The agent only hears of them, and speaks for them.

use std::path::Path;

use super::{
    VolumeError, Volumes,
    listing::{Draft, Entry, Type},
};
use crate::{
    api::DriverName,
    cluster::pod::PodId,
    flex::{reports::Verdict, shim},
    host::{
        disk_set::{DiskSet, DiskState},
        files, off_thread, unmount,
    },
};

impl Volumes {
    pub fn hear_from_shim(&self, Verdict { driver, call, folder, error }: Verdict) {
        match (call.as_str(), self.native(&driver, &folder), error) {
            ("mount", Some(attempt), error) => self.attempted(attempt, error),
            ("unmount", Some(_), None) => self.forget(&folder),
            ("unmount", Some(Draft { entry, .. }), Some(error)) => {
                let pod = self.around.pods.id_of(&entry.pod.uid).unwrap_or(entry.pod);
                self.report_stuck(&pod, &entry.volume, &folder, &error);
            }
            ("unmountdevice", _, Some(error)) => {
                let entry = Entry::new(PodId::default(), &files::name_of(&folder), Type::Supervised, &folder);
                let lock_key = shim::lock_key(&driver, &folder.to_string_lossy());
                self.list_stuck_device(
                    Draft { entry: Entry { driver: Some(driver.to_string()), ..entry }, lock_key },
                    &error,
                );
            }
            ("mountdevice" | "unmountdevice", _, None) => self.clear_stuck_device(&folder),
            _ => {}
        }
    }

    /// The kubelet's next try finds nothing mounted, and passes.
    pub(super) async fn release_native(&self, folder: &Path) -> Result<(), VolumeError> {
        let disks = DiskSet::mounted_under(folder, |point| point.starts_with(folder))?;
        if let Some(in_use) = disks.open_files().await? {
            return Err(in_use.into());
        }
        unmount::by_force(folder).await?;
        let owned = folder.to_owned();
        off_thread(move || files::renew_mount_point(&owned)).await?;
        if let DiskState::Held(in_use) = disks.settle(|_| true).await? {
            return Err(in_use.into());
        }
        self.clear_stuck_device(folder);
        Ok(())
    }

    /// `None` unless the folder is a pod's: `pods/<UID>/volumes/<vendor>~<name>/<volume>`.
    pub(super) fn native(&self, driver: &DriverName, folder: &Path) -> Option<Draft> {
        let uid = files::name_of(folder.ancestors().nth(3)?);
        let name = files::name_of(folder);
        let own = Path::new(&uid).join("volumes").join(driver.folder()).join(&name);
        let as_given = self.around.layout.kubelet_root.join("pods").join(&own);
        let entry = Entry::new(PodId { uid, ..PodId::default() }, &name, Type::Supervised, folder);
        folder.ends_with(own).then(|| Draft {
            entry: Entry { driver: Some(driver.to_string()), ..entry },
            lock_key: shim::lock_key(driver, &as_given.to_string_lossy()),
        })
    }
}
