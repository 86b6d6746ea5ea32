//! Finds the pod's processes that a healing has not helped, since they have a working folder or a file of the dead mount.

use std::{collections::BTreeSet, fs, path::Path, time::Duration};

use crate::{
    host::{
        HostError, files, off_thread_within,
        process::holders::{self, Holders},
    },
    state::{mount_files::MountFiles, volume::Publication},
};

const TIMEOUT: Duration = Duration::from_secs(10);

fn read(list: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(list).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// Notes the device number of the dead mount on the target. It is in a file, so that the next agent has it too.
pub async fn note_device(publication: &Publication, mount: &MountFiles) -> Result<(), HostError> {
    let list = mount.dead_devices();
    let note = move |target: &Path| {
        let devices = read(&list).into_iter().chain(holders::device_of(target));
        let lines = Vec::from_iter(BTreeSet::from_iter(devices)).join("\n");
        files::replace(&list, lines.as_bytes(), 0o600)
    };
    off_thread_within(TIMEOUT, &publication.target, note).await
}

pub async fn holders(publication: &Publication, mount: &MountFiles) -> Result<Holders, HostError> {
    let pod_uid = publication.pod.uid.clone();
    let find = move |list: &Path| Ok(Holders::of_dead_files(&pod_uid, &read(list)));
    off_thread_within(TIMEOUT, &mount.dead_devices(), find).await
}
