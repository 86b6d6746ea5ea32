//! Updates plain files in place. The files keep their inodes, so a `subPath` mount of one sees each
//! change.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, FallocateFlags};

use super::{FOLDER_MODE, create_file, set_file_metadata};
use crate::{
    host::{During, HostError, files},
    volumes::live::{
        path::FilePath,
        payload::{File, Payload},
    },
};

const STAGING: &str = "..staged";

enum Change {
    Rewrite(fs::File),
    Add { staged: PathBuf },
}

pub fn write(
    root: &Path,
    written: &mut Payload,
    payload: Payload,
    mount_points: &BTreeSet<FilePath>,
) -> Result<(), HostError> {
    let staging = root.join(STAGING);
    files::remove_tree(&staging)?;
    // As in the atomic layout, a mount point hides any file at or below its path.
    let is_hidden = |path: &FilePath| {
        path.folders()
            .chain([path.as_str()])
            .any(|part| mount_points.contains(part))
    };
    let changed = payload
        .iter()
        .filter(|(path, file)| written.get(*path) != Some(file) && !is_hidden(path));
    // Reserve all the space first, so that a full tmpfs causes an error before any file has
    // changed.
    let reserved = changed.enumerate().map(|(index, (path, file))| {
        Ok((
            path,
            file,
            reserve(
                &root.join(path),
                file,
                written.contains_key(path),
                &staging.join(index.to_string()),
            )?,
        ))
    });
    let outcome = reserved
        .collect::<Result<Vec<_>, HostError>>()
        .and_then(|changes| {
            for gone in written
                .keys()
                .filter(|path| !payload.contains_key(*path) && !is_hidden(path))
            {
                files::remove_entry(&root.join(gone))?;
                files::remove_empty_parents(&root.join(gone), root);
            }
            changes
                .into_iter()
                .try_for_each(|(path, file, change)| commit(&root.join(path), file, change))
        });
    files::remove_tree(&staging)?;
    outcome.map(|()| *written = payload)
}

fn reserve(path: &Path, file: &File, exists: bool, staged: &Path) -> Result<Change, HostError> {
    if exists && path.symlink_metadata().is_ok_and(|found| found.is_file()) {
        let handle = fs::File::options()
            .write(true)
            .open(path)
            .during("open", path)?;
        let length = file.content.len().max(1) as u64;
        rustix::fs::fallocate(&handle, FallocateFlags::KEEP_SIZE, 0, length)
            .during("make room for", path)?;
        return Ok(Change::Rewrite(handle));
    }
    files::create_folders(staged.parent().unwrap_or(staged), 0o700)?;
    create_file(CWD, staged, file)?;
    Ok(Change::Add {
        staged: staged.to_owned(),
    })
}

fn commit(path: &Path, file: &File, change: Change) -> Result<(), HostError> {
    match change {
        // Truncate after writing, so that the file is never empty in between.
        Change::Rewrite(handle) => set_file_metadata(&handle, file, false)
            .and_then(|()| handle.write_all_at(&file.content, 0))
            .and_then(|()| handle.set_len(file.content.len() as u64))
            .during("write", path),
        Change::Add { staged } => {
            files::create_folders(path.parent().unwrap_or(path), FOLDER_MODE)?;
            match fs::rename(staged, path) {
                // The kubelet makes a folder for a subPath that is missing when the container
                // starts.
                Err(error) if error.kind() == io::ErrorKind::IsADirectory => Ok(()),
                outcome => outcome.during("create", path),
            }
        }
    }
}
