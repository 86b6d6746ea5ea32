//! Making the store and the kubelet's plugin folder hold a revision, and noticing when they no longer do.

use std::path::PathBuf;

use super::{Installer, installation::Installation};
use crate::{
    api::{DriverName, ExistingFile, KubeletPlugin, Problem, Revision},
    flex::{
        plugin_folder::PluginError,
        shim::{CONFIG_FILE, Config, Rules},
    },
    host::{During, HostError, content::Content, files::Fingerprint},
    support::versioned,
};

const OWN_BINARY: &str = "/proc/self/exe";

/// Names and contents, the executable last, so that the kubelet never finds it without the others.
type Files = Vec<(String, Content)>;

pub enum Repair {
    /// `foreign` is of a driver that someone else installs, a change to which is a new version.
    Whole {
        foreign: Option<Fingerprint>,
    },
    /// An earlier revision's files stay in the plugin folder while native volumes need them, or a shim
    /// cannot be written yet.
    Waiting,
    /// What only a new fetch can bring back is missing.
    Lost,
    Failed(Problem),
}

/// The files that a repair looked at, as they were then.
#[derive(Default)]
pub struct Watched(Vec<(PathBuf, Fingerprint)>);

impl Watched {
    pub fn is_unchanged(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|(path, seen)| Fingerprint::of(path) == *seen)
    }
}

/// The FlexDriver's fields that bear on the plugin folder, and apply at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub existing_file: ExistingFile,
    pub rules: Rules,
}

impl Installer {
    /// With no `policy`, as when the API server is away, a shim keeps the rules that it has.
    pub(super) fn repair(
        &self,
        driver: &DriverName,
        installation: &Installation,
        policy: Option<&Policy>,
    ) -> (Repair, Watched) {
        let Some(revision) = self.store.load(&installation.revision) else {
            return (Repair::Lost, Watched::default());
        };
        let (stored, published) =
            (self.store.executable(&installation.revision, driver), self.plugin_folder.folder(driver));
        let paths =
            revision.parts().flat_map(|(name, _)| [stored.with_file_name(name), published.join(name)]);
        let paths = paths.chain([published.clone(), published.join(CONFIG_FILE)]);
        // Taken before the files are read, so that a change in between is seen next time.
        let files = Watched(paths.map(|path| (path.clone(), Fingerprint::of(&path))).collect());
        let whole = Repair::Whole { foreign: revision.is_preinstalled().then(|| Fingerprint::of(&stored)) };
        let put_right = || {
            self.store.ensure(&revision, &self.plugin_folder.executable(driver))?;
            let Some(parts) = self.parts(&revision) else { return Ok(Repair::Lost) };
            let existing_file = policy.map(|policy| policy.existing_file);
            let is_done = match revision.kubelet_plugin {
                _ if revision.is_preinstalled() => self.plugin_folder.disown(driver).map(|()| true)?,
                KubeletPlugin::Direct => self.publish(driver, parts, existing_file).map(|()| true)?,
                KubeletPlugin::None => self.plugin_folder.withdraw(driver)?,
                KubeletPlugin::Supervised => match self.shim(driver, installation, policy)? {
                    Some(shim) => self.publish(driver, shim, existing_file).map(|()| true)?,
                    None => false,
                },
            };
            self.store.link_siblings(&installation.revision, driver, &published)?;
            Ok(if is_done { whole } else { Repair::Waiting })
        };
        (
            put_right()
                .unwrap_or_else(|error: PluginError| Repair::Failed(Problem::new(error.reason(), error))),
            files,
        )
    }

    pub(super) fn parts(&self, revision: &Revision) -> Option<Files> {
        revision
            .parts()
            .map(|(name, _)| Some((name.to_owned(), self.store.content(revision, name)?)))
            .collect()
    }

    fn shim(
        &self,
        driver: &DriverName,
        installation: &Installation,
        policy: Option<&Policy>,
    ) -> Result<Option<Files>, HostError> {
        let earlier = Config::beside(&self.plugin_folder.executable(driver))
            .and_then(Result::ok)
            .map(|config| config.rules);
        let Some(mut rules) = policy.map(|policy| policy.rules.clone()).or(earlier.clone()) else {
            return Ok(None);
        };
        if let Some(earlier) =
            earlier.filter(|earlier| rules.namespaces.is_none() && earlier.selector() == rules.selector())
        {
            rules.namespaces = earlier.namespaces;
        }
        let Installation { revision, capabilities, .. } = installation.clone();
        let config =
            Config { driver: driver.clone(), revision, capabilities, node: self.facts.clone(), rules };
        let config = versioned::encode(&config).during("encode", CONFIG_FILE)?;
        let (config, binary) = (Content::Bytes(config), Content::File(OWN_BINARY.into()));
        Ok(Some(vec![(CONFIG_FILE.to_owned(), config), (driver.file().to_owned(), binary)]))
    }

    /// Makes these Flexor's only files in the driver's folder.
    pub(super) fn publish(
        &self,
        driver: &DriverName,
        files: Files,
        policy: Option<ExistingFile>,
    ) -> Result<(), PluginError> {
        for (name, content) in &files {
            if self.plugin_folder.publish(driver, name, content, policy)? {
                tracing::info!(%driver, name, "wrote a file to the kubelet's plugin folder");
            }
        }
        let mut obsolete = self
            .plugin_folder
            .own_files(driver)?
            .into_iter()
            .filter(|own| files.iter().all(|(name, _)| name != own));
        Ok(obsolete.try_for_each(|name| self.plugin_folder.remove(driver, &name))?)
    }
}
