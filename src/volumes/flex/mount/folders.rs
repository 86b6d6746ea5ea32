//! Manages the folders that a flex volume's driver is given, and finds the pods that share one.

use std::path::{Path, PathBuf};

use flexor_api::Problem;

use crate::{
    host::{files, mount, off_thread},
    protocol::steps::{self, Cleanup},
    state::volume::{FlexVolume, Kind, Publication},
    volumes::{backend::Removal, context::Context, error::VolumeError},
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

/// The folders on which the volume's driver may have started a daemon.
pub fn driver_folders(cx: &Context, publication: &Publication) -> Vec<PathBuf> {
    match &publication.kind {
        Kind::Flex(volume) => vec![
            pod_folder(cx, publication, volume),
            device_folder(cx, publication, volume),
        ],
        Kind::Live(_) => vec![],
    }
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
        report_kept(
            cx,
            "The driver left files in the volume's folder",
            &kept,
            user,
        );
    }
    files::remove_empty_parents(folder, &cx.layout.state);
    Ok(())
}

/// Removes the state, the secrets and the daemon's log of the mount that was on the folder.
pub async fn remove_mount_files(
    cx: &Context,
    folder: &Path,
    user: Option<&Publication>,
    how: Removal,
    has_device: bool,
) -> Result<(), VolumeError> {
    let cleanup = match how {
        Removal::Forced => Cleanup::Forced,
        Removal::Normal if has_device => Cleanup::BeforeDetach,
        Removal::Normal => Cleanup::Normal,
    };
    if let Some(kept) = steps::remove_mount_files(&cx.layout, folder, cleanup).await? {
        let cause = "The driver did not end cleanly, and has files in its FLEXOR_STATE that it may not have stored";
        report_kept(cx, cause, &kept, user);
    }
    Ok(())
}

fn report_kept(cx: &Context, cause: &str, kept: &Path, user: Option<&Publication>) {
    let message = format!(
        "{cause}. They are kept on the node in {}: remove them if they are of no value",
        kept.display()
    );
    match user.filter(|user| !user.pod.name.is_empty()) {
        Some(user) => cx
            .events
            .warning(user.pod.reference(), Problem::new("FilesLeft", message)),
        None => tracing::warn!("{message}"),
    }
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
