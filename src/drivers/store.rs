//! Stores the driver revisions on a node. Each revision is in a folder named after its hash:
//!
//! ```text
//! <id>/revision.json           the snapshot, used to repair the executable without the API server
//! <id>/<vendor>~<name>/<name>  the executable and its other files, laid out as for the kubelet
//! <id>/.commands/              links to the other files, for PATH. The executable is left out,
//!                              so that a driver named git does not find itself there
//! <id>/.sums/                  the SHA-256 of each file that was fetched
//! <id>/.root                   the digest of its root: see `roots`
//! .written/<vendor>~<name>/    what the driver wrote beside itself, linked into each revision
//! ```

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use flexor_api::{Commands, DriverName, Origin, Revision};
use serde::{Deserialize, de::IgnoredAny};

use super::roots::Roots;
use crate::{
    host::{
        During, HostError,
        content::{Content, has_mode},
        exec::{root::Root, runner::Runner},
        files,
    },
    protocol::driver::Program,
    state::layout::Layout,
    support::fail_point,
};

const COMMANDS: &str = ".commands";
const SUMS: &str = ".sums";
const WRITTEN: &str = ".written";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    pub commands: Commands,
    root: Option<IgnoredAny>,
}

#[derive(Clone, Debug)]
pub struct Store(pub PathBuf);

impl Store {
    pub fn executable(&self, id: &str, driver: &DriverName) -> PathBuf {
        self.0.join(id).join(driver.folder()).join(driver.file())
    }

    pub fn snapshot(&self, id: &str) -> PathBuf {
        self.0.join(id).join("revision.json")
    }

    /// Returns the stored revision, if it exists and matches its hash.
    pub fn load(&self, id: &str) -> Option<Revision> {
        let revision: Revision = serde_json::from_slice(&fs::read(self.snapshot(id)).ok()?).ok()?;
        (revision.id() == id).then_some(revision)
    }

    /// Writes each file of the revision that is missing or altered, except files that have to be
    /// fetched. `preinstalled` is the path of the driver if someone else installs it.
    pub fn ensure(&self, revision: &Revision, preinstalled: &Path) -> Result<(), HostError> {
        let (id, driver) = (revision.id(), &revision.driver);
        let (root, folder) = (self.0.join(&id), self.0.join(&id).join(driver.folder()));
        // Create the driver's folder first, because its name shows which driver a half-written
        // revision belongs to.
        files::create_folders(&folder, 0o755)?;
        write(
            &self.snapshot(&id),
            &Content::Bytes(revision.to_json()),
            0o600,
        )?;
        for (name, origin) in revision.parts() {
            match origin {
                Origin::Inline(content) => write(
                    &folder.join(name),
                    &Content::Bytes(content.0.clone()),
                    0o755,
                )?,
                Origin::Preinstalled {} => link(preinstalled, &folder.join(name))?,
                Origin::Http(_) | Origin::Image(_) => {}
            }
        }
        revision
            .files
            .keys()
            .try_for_each(|name| link(&folder.join(name), &root.join(COMMANDS).join(name)))
    }

    pub fn put_fetched(
        &self,
        id: &str,
        driver: &DriverName,
        name: &str,
        content: &Content,
    ) -> Result<(), HostError> {
        write(
            &self.0.join(id).join(driver.folder()).join(name),
            content,
            0o755,
        )?;
        write(
            &self.0.join(id).join(SUMS).join(name),
            &content.sha256()?.as_str().into(),
            0o600,
        )
    }

    /// Returns one of the revision's files, or `None` if the file has not been fetched or has been
    /// altered since.
    pub fn content(&self, revision: &Revision, name: &str) -> Option<Content> {
        let root = self.0.join(revision.id());
        let file = root.join(revision.driver.folder()).join(name);
        match revision.parts().find(|(own, _)| *own == name)?.1 {
            Origin::Inline(content) => Some(Content::Bytes(content.0.clone())),
            Origin::Preinstalled {} => file.is_file().then_some(Content::File(file)),
            Origin::Http(_) | Origin::Image(_) => {
                let sum = fs::read_to_string(root.join(SUMS).join(name))
                    .ok()
                    .filter(|_| has_mode(&file, 0o755))?;
                Some(Content::File(file))
                    .filter(|content| content.sha256().is_ok_and(|found| found == sum))
            }
        }
    }

    /// Returns the file from any stored revision that has the same origin, to avoid fetching it
    /// again.
    pub fn fetched_before(&self, origin: &Origin) -> Option<Content> {
        let mut revisions = self
            .revisions()
            .ok()?
            .into_iter()
            .filter_map(|(id, _)| self.load(&id));
        revisions.find_map(|revision| {
            self.content(
                &revision,
                revision.parts().find(|(_, own)| *own == origin)?.0,
            )
        })
    }

    /// Returns what the revision runs, with its files on PATH and in its root. Returns `None` if the
    /// revision or its root is not on the node.
    pub fn program(
        &self,
        id: &str,
        driver: &DriverName,
        runner: &Runner,
        layout: &Layout,
    ) -> Option<Program> {
        let roots = Roots(layout);
        let Some(root) = roots.image_of(id) else {
            let program = self.program_without_root(id, driver, runner)?;
            return (self.outline(id).root.is_none() && !roots.link_of(id).exists())
                .then_some(program);
        };
        self.program_in(
            id,
            driver,
            runner,
            layout,
            roots.files_of(&root.digest),
            root.environment,
        )
    }

    /// Like [`Self::program`], with the given folder as the root.
    pub fn program_in(
        &self,
        id: &str,
        driver: &DriverName,
        runner: &Runner,
        layout: &Layout,
        image: PathBuf,
        environment: BTreeMap<String, String>,
    ) -> Option<Program> {
        let mut program = self.program_without_root(id, driver, runner)?;
        // The links beside a driver lead to what it has written, and to files in the plugin folder.
        let beside = files::link_targets(&self.0.join(id).join(driver.folder()));
        let beside = beside
            .iter()
            .filter_map(|file| file.parent().map(Path::to_owned));
        let root = Root {
            image,
            run: layout.run_of_root(driver),
            folders: beside.chain([self.0.join(id)]).collect(),
        };
        program.runner = Arc::new(Runner::clone(&program.runner).with_root(root, environment));
        Some(program)
    }

    pub fn program_without_root(
        &self,
        id: &str,
        driver: &DriverName,
        runner: &Runner,
    ) -> Option<Program> {
        let (stored, files) = (self.executable(id, driver), self.0.join(id).join(COMMANDS));
        let commands = self.outline(id).commands;
        let executable = match commands.are_a_driver() {
            true => "sh".into(),
            false => stored
                .symlink_metadata()
                .map(|_| fs::read_link(&stored).unwrap_or(stored))
                .ok()?,
        };
        let runner = if files.exists() {
            runner.clone().with_files(files)
        } else {
            runner.clone()
        };
        Some(Program {
            executable,
            commands,
            runner: Arc::new(runner),
        })
    }

    /// Reads the revision without its files, which may be large. A FlexVolume driver can still unmount
    /// its volumes if this file is damaged.
    pub fn outline(&self, id: &str) -> Outline {
        let bytes = fs::read(self.snapshot(id)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// Links the files in `from` into the folder of the stored executable. Drivers look for config
    /// files and helpers beside themselves, and administrators put those in the plugin folder.
    pub fn link_siblings(
        &self,
        id: &str,
        driver: &DriverName,
        from: &Path,
    ) -> Result<(), HostError> {
        let folder = self.0.join(id).join(driver.folder());
        for link in files::list(&folder)? {
            let is_stale = fs::read_link(&link)
                .is_ok_and(|target| target.parent() == Some(from) && !target.exists());
            if is_stale && !link.ends_with(driver.file()) {
                files::remove_file(&link)?;
            }
        }
        for sibling in files::list(from).unwrap_or_default() {
            let link = folder.join(sibling.file_name().unwrap_or_default());
            if link.symlink_metadata().is_err() {
                std::os::unix::fs::symlink(&sibling, &link).during("link", &link)?;
            }
        }
        Ok(())
    }

    /// Returns the folder for the files that a driver has written beside itself. All of the
    /// driver's revisions share this folder.
    pub fn written_by(&self, driver: &DriverName) -> PathBuf {
        self.0.join(WRITTEN).join(driver.folder())
    }

    /// Moves the files that the driver has written beside any of its revisions to
    /// [`Self::written_by`], and leaves links in their place.
    pub fn gather_written(&self, driver: &DriverName) -> Result<(), HostError> {
        let own = self
            .revisions()?
            .into_iter()
            .filter(|(_, owner)| owner == driver)
            .filter_map(|(id, _)| self.load(&id));
        for revision in own {
            for entry in files::list(&self.0.join(revision.id()).join(driver.folder()))? {
                let name = files::name_of(&entry);
                let is_flexors = revision
                    .parts()
                    .any(|(part, _)| name == part || name == format!(".{part}.new"));
                let kept = self.written_by(driver).join(&name);
                if !is_flexors && !entry.is_symlink() && !kept.is_dir() {
                    files::move_to(&entry, &kept)?;
                    link(&kept, &entry)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the id and the driver of each stored revision.
    pub fn revisions(&self) -> Result<Vec<(String, DriverName)>, HostError> {
        let mut found = vec![];
        for revision in files::list(&self.0)?
            .into_iter()
            .filter(|folder| !folder.ends_with(WRITTEN))
        {
            let folders = files::list(&revision)
                .unwrap_or_default()
                .into_iter()
                .filter(|entry| entry.is_dir());
            found.extend(folders.filter_map(|folder| {
                Some((
                    files::name_of(&revision),
                    DriverName::of_folder(&files::name_of(&folder))?,
                ))
            }));
        }
        Ok(found)
    }

    pub fn remove(&self, id: &str) -> Result<(), HostError> {
        files::remove_file(&self.snapshot(id))?;
        files::remove_tree(&self.0.join(id))
    }
}

fn write(path: &Path, content: &Content, mode: u32) -> Result<(), HostError> {
    if !content.is_at(path, mode) {
        files::replace_from(path, content.open()?, mode)?;
        fail_point("stored");
    }
    Ok(())
}

fn link(target: &Path, path: &Path) -> Result<(), HostError> {
    if fs::read_link(path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    files::create_folders(path.parent().unwrap_or(path), 0o755)?;
    files::remove_file(path)?;
    std::os::unix::fs::symlink(target, path).during("link", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change the fixture: existing nodes have files in this format.
    #[test]
    fn version_1_store_loads_with_all_its_files() {
        let store = Store(
            concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/fixtures/state-v1/drivers"
            )
            .into(),
        );
        let id = files::name_of(&files::list(&store.0).unwrap()[0]);
        assert_eq!(store.load(&id).unwrap().parts().count(), 3);
    }
}
