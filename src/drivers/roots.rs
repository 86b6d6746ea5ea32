//! Stores the unpacked images that are drivers' roots. Revisions with the same digest share one.
//!
//! ```text
//! roots/<digest>/fs/         the image's files, renamed into place when they are whole
//! roots/<digest>/image.json  its digest and its environment
//! drivers/<id>/.root         the digest that a revision's tag had on this node
//! ```
//!
//! The container runtime's own copy is not used, because its garbage collection could remove that
//! under a mounted volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    sync::Mutex,
};

use serde::{Deserialize, Serialize};

use crate::{
    host::{During, HostError, files, if_present},
    state::{format, layout::Layout},
    support::lock,
};

/// Keeps one driver's clean-up from removing a root that another driver has just linked.
static CHANGING: Mutex<()> = Mutex::new(());

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub digest: String,
    pub environment: BTreeMap<String, String>,
}

pub struct Roots<'a>(pub &'a Layout);

impl Roots<'_> {
    pub fn link_of(&self, revision: &str) -> PathBuf {
        self.0.drivers().join(revision).join(".root")
    }

    fn folder(&self, digest: &str) -> PathBuf {
        self.0
            .roots()
            .join(digest.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-"))
    }

    pub fn files_of(&self, digest: &str) -> PathBuf {
        self.folder(digest).join("fs")
    }

    pub fn digest_of(&self, revision: &str) -> Option<String> {
        fs::read_to_string(self.link_of(revision)).ok()
    }

    /// Returns the revision's image, if the node has all of it.
    pub fn image_of(&self, revision: &str) -> Option<Image> {
        let digest = self.digest_of(revision)?;
        let image =
            format::decode(&fs::read(self.folder(&digest).join("image.json")).ok()?).ok()?;
        self.files_of(&digest).is_dir().then_some(image)
    }

    /// Makes the revision a user of the image. The caller then unpacks it, unless it is there.
    pub fn link(&self, revision: &str, image: &Image) -> Result<(), HostError> {
        let _changing = lock(&CHANGING);
        files::replace(&self.link_of(revision), image.digest.as_bytes(), 0o600)?;
        let file = self.folder(&image.digest).join("image.json");
        files::replace(
            &file,
            &format::encode(image).during("encode", &file)?,
            0o600,
        )
    }

    pub fn unlink(&self, revision: &str) -> Result<(), HostError> {
        files::remove_file(&self.link_of(revision))
    }

    /// Returns false if a root has to stay because a call or a daemon still runs in it.
    pub fn remove_unused(&self) -> Result<bool, HostError> {
        let _changing = lock(&CHANGING);
        let (mut used, mut is_done) = (BTreeSet::new(), true);
        for revision in files::list(&self.0.drivers())?
            .iter()
            .filter(|entry| entry.is_dir())
        {
            let link = self.link_of(&files::name_of(revision));
            let digest = if_present(fs::read_to_string(&link)).during("read", &link)?;
            used.extend(digest.map(|digest| self.folder(&digest)));
        }
        for folder in files::list(&self.0.roots())?
            .iter()
            .filter(|folder| !used.contains(*folder))
        {
            // A supervisor holds a shared lock on the root of its processes.
            let files = fs::File::open(folder.join("fs"));
            if files.as_ref().is_ok_and(|files| files.try_lock().is_err()) {
                is_done = false;
                continue;
            }
            // A root that is half removed must not look whole.
            let removed = folder.with_extension("removed");
            fs::rename(folder, &removed).during("move", folder)?;
            files::remove_foreign_tree(&removed)?;
        }
        Ok(is_done)
    }
}
