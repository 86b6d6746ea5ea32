//! The kubelet's layout for files that change together: `name -> ..data/name`, and `..data -> ..<generation>`. One
//! rename of `..data` switches to another generation.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    io,
    os::{fd::AsFd, unix::fs::symlink},
    path::Path,
};

use rustix::{
    fs::{AtFlags, renameat, symlinkat, unlinkat},
    io::Errno,
};

use super::{During, HostError, files, mount::mountinfo};
use crate::support::fail_point;

pub const DATA: &str = "..data";
pub const NEXT_DATA: &str = "..data_tmp";

/// Whether the name belongs to the layout, and not to the content.
pub fn is_reserved(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"..")
}

pub fn switch_to(root: impl AsFd, generation: &OsStr) -> Result<(), HostError> {
    replace_link(root, DATA.as_ref(), generation.as_ref())
}

fn replace_link(root: impl AsFd, name: &OsStr, target: &Path) -> Result<(), HostError> {
    let stage = || symlinkat(target, &root, NEXT_DATA);
    match stage() {
        Err(Errno::EXIST) => unlinkat(&root, NEXT_DATA, AtFlags::empty()).and_then(|()| stage()),
        outcome => outcome,
    }
    .during("create", NEXT_DATA)?;
    fail_point("staged");
    renameat(&root, NEXT_DATA, &root, name).during("replace", name)
}

fn is_own_link(entry: &Path) -> bool {
    entry.read_link().is_ok_and(|to| to.starts_with(DATA))
}

/// Gives each of these names its link into `..data`. As with the kubelet, a mount point hides a link that has the
/// same name.
pub fn add_links(root: &Path, wanted: &BTreeSet<&OsStr>) -> Result<(), HostError> {
    for name in wanted {
        let (entry, target) = (root.join(name), Path::new(DATA).join(name));
        match symlink(&target, &entry) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if !is_own_link(&entry) && (entry.is_symlink() || !entry.is_dir()) {
                    let root = std::fs::File::open(root).during("open", root)?;
                    replace_link(root, name, &target)?;
                }
            }
            outcome => outcome.during("create", entry)?,
        }
    }
    Ok(())
}

pub fn remove_other_links(root: &Path, wanted: &BTreeSet<&OsStr>) -> Result<(), HostError> {
    for entry in files::list(root)? {
        let name = entry.file_name().unwrap_or_default();
        if !is_reserved(name) && !wanted.contains(name) && is_own_link(&entry) {
            files::remove_file(&entry)?;
        }
    }
    Ok(())
}

/// Returns the generations that have the source of a bind mount. A container cannot start from a deleted file.
pub fn bound(root: &Path) -> Result<BTreeSet<OsString>, HostError> {
    let (root, table) = (
        root.canonicalize().during("resolve", root)?,
        mountinfo::read()?,
    );
    let sources = mountinfo::made_from(&table, &root);
    Ok(BTreeSet::from_iter(sources.filter_map(|(_, inner)| {
        Some(inner.iter().next()?.to_owned())
    })))
}
