//! Making the store and the kubelet's plugin folder hold a revision, and noticing when they no longer do.

use std::path::PathBuf;

use super::Installer;
use crate::{
    api::{DriverName, KubeletPlugin, Problem, Revision},
    flex::plugin_folder::PluginError,
    host::files::Fingerprint,
};

pub enum Repair {
    /// `foreign` is of a driver that someone else installs, a change to which is a new version.
    Whole {
        files: Watched,
        foreign: Option<Fingerprint>,
    },
    /// An earlier revision's files stay in the plugin folder while native volumes need them.
    Waiting,
    /// What only a new fetch can bring back is missing.
    Lost,
    Failed(Problem),
}

pub struct Watched(Vec<(PathBuf, Fingerprint)>);

impl Watched {
    pub fn is_unchanged(&self) -> bool {
        self.0.iter().all(|(path, seen)| Fingerprint::of(path) == *seen)
    }
}

impl Installer {
    pub(super) fn repair(&self, driver: &DriverName, id: &str) -> Repair {
        let Some(revision) = self.store.load(id) else { return Repair::Lost };
        let (stored, published) = (self.store.executable(id, driver), self.plugin_folder.folder(driver));
        let paths =
            revision.parts().flat_map(|(name, _)| [stored.with_file_name(name), published.join(name)]);
        // Taken before the files are read, so that a change in between is seen next time.
        let files = Watched(
            paths.chain([published.clone()]).map(|path| (path.clone(), Fingerprint::of(&path))).collect(),
        );
        let whole =
            Repair::Whole { files, foreign: revision.is_preinstalled().then(|| Fingerprint::of(&stored)) };
        self.put_right(&revision, whole)
            .unwrap_or_else(|error| Repair::Failed(Problem::new(error.reason(), error)))
    }

    fn put_right(&self, revision: &Revision, whole: Repair) -> Result<Repair, PluginError> {
        let (Self { store, plugin_folder, .. }, driver) = (self, &revision.driver);
        store.ensure(revision, &plugin_folder.executable(driver))?;
        let is_published = revision.kubelet_plugin == KubeletPlugin::Direct && !revision.is_preinstalled();
        // The driver comes last, so that the kubelet never finds it without its files.
        for (name, _) in revision.parts() {
            let Some(content) = store.content(revision, name) else { return Ok(Repair::Lost) };
            if is_published && plugin_folder.publish(driver, name, &content)? {
                tracing::info!(%driver, name, revision = revision.id(), "wrote a file to the kubelet's plugin folder");
            }
        }
        if revision.is_preinstalled() {
            plugin_folder.disown(driver)?;
        } else if is_published {
            let is_obsolete = |name: &String| revision.parts().all(|(own, _)| own != name);
            plugin_folder
                .own_files(driver)?
                .into_iter()
                .filter(is_obsolete)
                .try_for_each(|name| plugin_folder.remove(driver, &name))?;
        } else if !plugin_folder.withdraw(driver)? {
            return Ok(Repair::Waiting);
        }
        store.link_siblings(&revision.id(), driver, &plugin_folder.folder(driver))?;
        Ok(whole)
    }
}
