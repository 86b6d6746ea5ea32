//! Manages the folders that a flex volume's driver is given, and finds the pods that share one.

use std::path::{Path, PathBuf};

use flexor_api::Problem;

use crate::{
    host::{files, mount, off_thread},
    state::volume::{FlexVolume, Kind, Publication},
    volumes::{context::Context, error::VolumeError},
};

pub fn pod_folder(cx: &Context, publication: &Publication, volume: &FlexVolume) -> PathBuf {
    cx.layout
        .pod_folder(&publication.pod.uid, &volume.driver.name, &publication.name)
}

pub fn device_folder(cx: &Context, publication: &Publication, volume: &FlexVolume) -> PathBuf {
    cx.layout.device_folder(
        &volume.driver.name,
        &publication.name,
        volume.is_inline.then_some(&publication.pod.uid),
    )
}

pub fn users_of(cx: &Context, folder: &Path) -> Vec<Publication> {
    cx.table
        .find(|user: &Publication| matches!(&user.kind, Kind::Flex(volume) if device_folder(cx, user, volume) == folder))
}

/// Removes a folder that a driver was given. Files that the driver left there may be data, so they
/// are moved aside and kept.
pub async fn remove_folder(
    cx: &Context,
    folder: &Path,
    user: Option<&Publication>,
) -> Result<(), VolumeError> {
    let kept = cx.layout.leftovers_of(folder);
    let (from, to) = (folder.to_owned(), kept.clone());
    if off_thread(move || files::remove_mount_point(&from, &to)).await? {
        let message = format!(
            "The driver left files in the volume's folder. They are kept on the node in {}: remove them if they are of no value",
            kept.display()
        );
        match user.filter(|user| !user.pod.name.is_empty()) {
            Some(user) => cx
                .events
                .warning(user.pod.reference(), Problem::new("FilesLeft", message)),
            None => tracing::warn!("{message}"),
        }
    }
    files::remove_empty_parents(folder, &cx.layout.state);
    Ok(())
}

/// Removes the folder, which detaches the copies of its mount in other mount namespaces. Then
/// creates the folder again, because it is the only sign of the device if the record is lost.
pub async fn recreate_device_folder(cx: &Context, folder: &Path) -> Result<(), VolumeError> {
    if mount::state(folder)? != mount::State::Missing {
        remove_folder(cx, folder, None).await?;
        files::create_folders(folder, 0o750)?;
    }
    Ok(())
}
