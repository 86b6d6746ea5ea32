//! Creates symlinks to the kubelet's folders for a pod's other volumes. Some drivers read another
//! volume, such as an archive on NFS, and expect it at `../../kubernetes.io~nfs/<name>` relative to
//! their own folder.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{
    host::{During, HostError, files},
    state::layout::Layout,
};

/// No driver may have the vendor `kubernetes.io`, so a link never takes the place of a driver's
/// folder.
fn is_kubelet_plugin_folder(folder: &Path) -> bool {
    files::name_of(folder).starts_with("kubernetes.io~")
}

/// Creates the links. If the kubelet has not yet created the folder for a kind of volume, that link
/// is made when the kubelet retries the mount.
pub fn link(layout: &Layout, pod_uid: &str) -> Result<(), HostError> {
    let own = layout.volumes_of(pod_uid);
    for folder in files::list(&layout.kubelet_volumes_of(pod_uid))?
        .iter()
        .filter(|folder| is_kubelet_plugin_folder(folder))
    {
        files::create_folders(&own, 0o750)?;
        let link = own.join(files::name_of(folder));
        match std::os::unix::fs::symlink(folder, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            outcome => outcome.during("make the link", &link)?,
        }
    }
    Ok(())
}

/// Removes the links once the pod's last flex volume has been removed.
pub fn unlink_if_unused(layout: &Layout, pod_uid: &str) -> Result<(), HostError> {
    let entries = files::list(&layout.volumes_of(pod_uid))?;
    if entries.iter().all(|entry| is_kubelet_plugin_folder(entry)) {
        // A driver may have made a real folder with such a name, and Flexor must not remove its
        // files.
        for link in entries.iter().filter(|entry| entry.is_symlink()) {
            files::remove_file(link)?;
            files::remove_empty_parents(link, &layout.state);
        }
    }
    Ok(())
}

/// Returns the folder of each driver that the pod uses, without the links.
pub fn driver_folders(layout: &Layout, pod_uid: &str) -> Vec<PathBuf> {
    let mut folders = files::list(&layout.volumes_of(pod_uid)).unwrap_or_default();
    folders.retain(|folder| !is_kubelet_plugin_folder(folder));
    folders
}
