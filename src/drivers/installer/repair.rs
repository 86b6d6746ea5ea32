//! Writes a revision's files to the store and to the kubelet's plugin folder, and detects when
//! those files change.

use std::path::PathBuf;

use flexor_api::{DriverName, ExistingFile, KubeletPlugin, Problem, Revision};

use super::context::Context;
use crate::{
    drivers::{plugin_folder::PluginError, roots::Roots},
    host::{During, HostError, content::Content, files::Fingerprint},
    state::{
        format,
        installation::Installation,
        shim::{CONFIG_FILE, Config, Rules},
    },
};

const OWN_BINARY: &str = "/proc/self/exe";

/// File names and contents. The executable comes last, so that the kubelet never finds it without
/// the other files.
type Files = Vec<(String, Content)>;

pub enum Repair {
    /// All files are in place. `foreign` is the fingerprint of a preinstalled driver. Someone else
    /// installs that file, so a change to it means a new version.
    Intact {
        foreign: Option<Fingerprint>,
    },
    /// The repair has to wait. Either native volumes still need an earlier revision's files in the
    /// plugin folder, or a shim cannot be written yet.
    Waiting,
    /// A file is missing, and only a new fetch can restore it.
    Lost,
    Failed(Problem),
}

/// The files that a repair checked, with their fingerprints at that time.
#[derive(Default)]
pub struct WatchedFiles(Vec<(PathBuf, Fingerprint)>);

impl WatchedFiles {
    pub fn is_unchanged(&self) -> bool {
        !self.0.is_empty()
            && self
                .0
                .iter()
                .all(|(path, seen)| Fingerprint::of(path) == *seen)
    }
}

/// The FlexDriver's fields that affect the plugin folder. Changes to them apply at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub existing_file: ExistingFile,
    pub rules: Rules,
}

/// Repairs the installed revision's files. If `policy` is `None`, for example while the API server
/// is unreachable, a shim keeps its current rules.
pub fn repair(
    cx: &Context,
    driver: &DriverName,
    installation: &Installation,
    policy: Option<&Policy>,
) -> (Repair, WatchedFiles) {
    let Some(revision) = cx.store.load(&installation.revision) else {
        return (Repair::Lost, WatchedFiles::default());
    };
    let (stored, published) = (
        cx.store.executable(&installation.revision, driver),
        cx.plugin_folder.folder(driver),
    );
    let paths = revision
        .parts()
        .flat_map(|(name, _)| [stored.with_file_name(name), published.join(name)]);
    let roots = Roots(&cx.layout);
    let root = roots
        .image_of(&installation.revision)
        .map(|image| roots.files_of(&image.digest));
    let has_lost_root = revision.root.is_some() && root.is_none();
    // A driver that is made of commands has no other file than the revision's own.
    let own = [
        published.clone(),
        published.join(CONFIG_FILE),
        cx.store.snapshot(&installation.revision),
    ];
    let paths = paths.chain(own).chain(root);
    // The fingerprints are taken before the files are read, so that the next check detects a change
    // made in between.
    let files = WatchedFiles(
        paths
            .map(|path| (path.clone(), Fingerprint::of(&path)))
            .collect(),
    );
    let intact = Repair::Intact {
        foreign: revision.is_preinstalled().then(|| Fingerprint::of(&stored)),
    };
    let try_repair = || {
        cx.store
            .ensure(&revision, &cx.plugin_folder.executable(driver))?;
        let Some(parts) = parts(cx, &revision).filter(|_| !has_lost_root) else {
            return Ok(Repair::Lost);
        };
        let existing_file = policy.map(|policy| policy.existing_file);
        let is_done = match revision.kubelet_plugin {
            _ if revision.is_preinstalled() => cx.plugin_folder.disown(driver).map(|()| true)?,
            KubeletPlugin::Direct if !revision.needs_flexor() => {
                publish(cx, driver, parts, existing_file).map(|()| true)?
            }
            KubeletPlugin::None => cx.plugin_folder.withdraw(driver)?,
            plugin => match shim(cx, driver, installation, policy, plugin)? {
                Some(shim) => publish(cx, driver, shim, existing_file).map(|()| true)?,
                None => false,
            },
        };
        cx.store
            .link_siblings(&installation.revision, driver, &published)?;
        Ok(if is_done { intact } else { Repair::Waiting })
    };
    (
        try_repair().unwrap_or_else(|error: PluginError| {
            Repair::Failed(Problem::new(error.reason(), error))
        }),
        files,
    )
}

pub fn parts(cx: &Context, revision: &Revision) -> Option<Files> {
    revision
        .parts()
        .map(|(name, _)| Some((name.to_owned(), cx.store.content(revision, name)?)))
        .collect()
}

fn shim(
    cx: &Context,
    driver: &DriverName,
    installation: &Installation,
    policy: Option<&Policy>,
    plugin: KubeletPlugin,
) -> Result<Option<Files>, HostError> {
    let earlier = Config::beside(&cx.plugin_folder.executable(driver))
        .and_then(Result::ok)
        .map(|config| config.rules);
    let Some(mut rules) = policy
        .map(|policy| policy.rules.clone())
        .or(earlier.clone())
    else {
        return Ok(None);
    };
    if let Some(earlier) = earlier
        .filter(|earlier| rules.namespaces.is_none() && earlier.selector() == rules.selector())
    {
        rules.namespaces = earlier.namespaces;
    }
    // Under `Direct` the shim is there only to enter the root, and native volumes may have any options.
    if plugin == KubeletPlugin::Direct {
        (rules.inline_volumes, rules.namespaces) = (None, None);
    }
    let Installation {
        revision,
        capabilities,
        ..
    } = installation.clone();
    let config = Config {
        driver: driver.clone(),
        revision,
        capabilities,
        node: cx.node_settings.clone(),
        rules,
    };
    let config = format::encode(&config).during("encode", CONFIG_FILE)?;
    let (config, binary) = (Content::Bytes(config), Content::File(OWN_BINARY.into()));
    Ok(Some(vec![
        (CONFIG_FILE.to_owned(), config),
        (driver.file().to_owned(), binary),
    ]))
}

/// Writes `files` to the driver's plugin folder, and removes any other files that Flexor installed
/// there.
pub fn publish(
    cx: &Context,
    driver: &DriverName,
    files: Files,
    policy: Option<ExistingFile>,
) -> Result<(), PluginError> {
    for (name, content) in &files {
        if cx.plugin_folder.publish(driver, name, content, policy)? {
            tracing::info!(%driver, name, "wrote a file to the kubelet's plugin folder");
        }
    }
    let mut obsolete = cx
        .plugin_folder
        .own_files(driver)?
        .into_iter()
        .filter(|own| files.iter().all(|(name, _)| name != own));
    Ok(obsolete.try_for_each(|name| cx.plugin_folder.remove(driver, &name))?)
}
