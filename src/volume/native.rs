//! Native volumes, which the kubelet mounts through a shim. The agent only hears of them, and speaks for them.

use std::path::Path;

use super::{
    Volumes,
    listing::{Draft, Entry, Type},
};
use crate::{
    api::DriverName,
    cluster::pod::PodId,
    flex::{reports::Verdict, shim},
    host::files,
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
                self.report_stuck_device(&driver, &files::name_of(&folder), &error)
            }
            _ => {}
        }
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
