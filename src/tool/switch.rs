//! Gives a volume a new set of files in one step, in the layout of a live volume.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use crate::host::{
    During, HostError, files,
    generations::{self, DATA, NEXT_DATA, is_reserved},
};

#[derive(Debug, thiserror::Error)]
pub enum SwitchError {
    #[error("{0:?} cannot be a generation: give it a name that begins with '..', such as ..v2")]
    Name(PathBuf),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// The pod may write to the volume, so nothing in it is followed or read.
pub fn switch_data(volume: &Path, tree: &Path, links_names: bool) -> Result<(), SwitchError> {
    let name = (tree.file_name())
        .filter(|name| is_reserved(name) && *name != DATA && *name != NEXT_DATA)
        .ok_or_else(|| SwitchError::Name(tree.to_owned()))?;
    let content = files::list(tree)?;
    // A reader may still be in the tree that is replaced now, so that one stays until the next switch.
    let mut kept = generations::bound(volume)?;
    kept.extend(volume.join(DATA).read_link().map(PathBuf::into_os_string));
    kept.insert(DATA.into());
    for entry in files::list(volume)? {
        if (entry.file_name()).is_some_and(|own| is_reserved(own) && !kept.contains(own)) {
            files::remove_foreign_tree(&entry)?;
        }
    }
    match kept.contains(name) && volume.join(name).symlink_metadata().is_ok() {
        true => files::remove_foreign_tree(tree)?,
        false => fs::rename(tree, volume.join(name)).during("move", tree)?,
    }
    let names = content.iter().filter_map(|entry| entry.file_name());
    let names = names
        .filter(|own| links_names && !is_reserved(own))
        .collect();
    // The switch comes last, since a caller that finds it done does not try again.
    generations::add_links(volume, &names)?;
    let root = File::open(volume).during("open", volume)?;
    rustix::fs::syncfs(&root).during("flush", volume)?;
    generations::switch_to(&root, name)?;
    if links_names {
        generations::remove_other_links(volume, &names)?;
    }
    Ok(())
}
