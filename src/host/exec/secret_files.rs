//! Keeps a Secret in a folder, with one file for each key.
//!
//! No key can begin with `..`. Entries with such a name are left alone, so a driver can keep files of its own here.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use crate::host::{During, HostError, files};

/// Each key takes a page of memory, however short its value is.
pub const MAX_KEYS: usize = 256;

fn is_key(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref()) && !name.starts_with("..")
}

fn key_files(folder: &Path) -> Result<impl Iterator<Item = PathBuf>, HostError> {
    Ok(files::list(folder)?
        .into_iter()
        .filter(|file| is_key(&files::name_of(file))))
}

/// A reader gets a file's old value or its new one, and never a part of one.
pub fn write(folder: &Path, secrets: &BTreeMap<String, Vec<u8>>) -> Result<(), HostError> {
    let refuse = |cause: String| Err(io::Error::other(cause)).during("write the Secret to", folder);
    if secrets.len() > MAX_KEYS {
        return refuse(format!(
            "it has more than {MAX_KEYS} keys: name a smaller Secret"
        ));
    }
    if let Some(key) = secrets.keys().find(|key| !is_key(key)) {
        return refuse(format!("its key {key:?} is not a file name: rename it"));
    }
    let staged = folder.join("..new");
    for (key, value) in secrets {
        files::write_new(&staged, &value[..], 0o600)?;
        fs::rename(&staged, folder.join(key)).during("replace", folder.join(key))?;
    }
    let mut outdated = key_files(folder)?.filter(|old| !secrets.contains_key(&files::name_of(old)));
    outdated.try_for_each(|old| files::remove_foreign_tree(&old))
}

/// Returns `None` if the folder has gone, as after a reboot.
pub fn read(folder: &Path) -> Option<BTreeMap<String, Vec<u8>>> {
    // A driver may have left a pipe here, and reading that would hang.
    let found = key_files(folder).ok()?.filter(|file| file.is_file());
    let values = found.filter_map(|file| Some((files::name_of(&file), fs::read(&file).ok()?)));
    folder.exists().then(|| values.collect())
}
