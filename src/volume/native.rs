//! Native volumes, which the kubelet mounts through a shim. The agent only hears of them, and speaks for them.

use std::path::Path;

use super::{
    VolumeError, Volumes,
    listing::{Draft, Entry, Type},
    stuck::SelectionError,
};
use crate::{
    api::DriverName,
    cluster::pod::PodId,
    flex::{
        reports::Verdict,
        shim::{self, Pin},
    },
    host::{files, mountinfo},
};

impl Volumes {
    pub fn hear_from_shim(&self, Verdict { driver, call, folder, error }: Verdict) {
        match (call.as_str(), self.native(&driver, &folder), error) {
            ("mount", Some(attempt), error) => {
                // The kubelet calls no `mountdevice` for a device that it failed to unmount.
                let devices = self.stuck.devices().into_iter().map(|device| device.entry);
                let is_wanted = |device: &Entry| {
                    (device.kind, &device.driver, &device.volume)
                        == (Type::Supervised, &attempt.entry.driver, &attempt.entry.volume)
                };
                devices.filter(is_wanted).for_each(|device| self.clear_stuck_device(&device.target));
                self.attempted(attempt, error);
            }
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

    /// The shim does the work at the kubelet's next call. Only that call can hold back the kubelet while the
    /// disk is still in use.
    pub(super) fn release_native(&self, folder: &Path) -> Result<(), VolumeError> {
        if mountinfo::under(folder)?.is_empty() {
            return Err(SelectionError::NotMounted.into());
        }
        Ok(Pin::release(&self.around.layout.state, folder)?)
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
