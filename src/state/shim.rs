//! The files through which the agent and a shim communicate, so that neither needs the other to be
//! running.
//!
//! Under `kubeletPlugin: Supervised`, the shim is a copy of the Flexor binary in the kubelet's
//! plugin folder, under the driver's name. The binary is static, so it also runs in a kubelet's
//! container.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use flexor_api::{Capabilities, DriverName, InlineVolumes, Selector};
use serde::{Deserialize, Serialize};

use super::{format, layout::Layout, mount_files::MountFiles};
use crate::{
    host::{
        During, HostError,
        exec::runner::Isolation,
        files,
        mount::{self, State},
    },
    support::sha256_hex,
};

/// The config file is next to the shim. It is not a dot-file, so that the kubelet calls `init`
/// again when it changes.
pub const CONFIG_FILE: &str = "flexor-shim.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub driver: DriverName,
    pub revision: String,
    pub capabilities: Capabilities,
    pub node: NodeSettings,
    pub rules: Rules,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSettings {
    /// The first release did not write this.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub state: PathBuf,
    pub host_pid: i32,
    pub isolation: Isolation,
    pub kubeconfig: Option<PathBuf>,
}

/// The FlexDriver's fields that take effect at once, without a new revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rules {
    pub resource: String,
    pub timeout_seconds: u32,
    pub verify_mount: bool,
    pub inline_volumes: Option<InlineVolumes>,
    /// The namespaces that `inline_volumes` selects. `None` if it selects all of them, or if they
    /// have not been listed yet.
    pub namespaces: Option<BTreeSet<String>>,
}

/// Whether the kubelet sets this option. The prefix must match exactly, because the API server lets
/// a pod's author write keys that only look like the kubelet's.
pub fn is_kubelet_option(key: &str) -> bool {
    key.starts_with("kubernetes.io/")
}

/// Returns the key of the lock for a shim's calls on one folder or volume.
pub fn lock_key(driver: &DriverName, subject: &str) -> String {
    format!("{driver} {subject}")
}

impl Config {
    pub fn beside(shim: &Path) -> Option<Result<Self, format::DecodeError>> {
        std::fs::read(shim.with_file_name(CONFIG_FILE))
            .ok()
            .map(|bytes| format::decode(&bytes))
    }
}

impl Rules {
    /// The selector that has to be watched.
    pub fn selector(&self) -> Option<&Selector> {
        self.inline_volumes
            .as_ref()?
            .namespace_selector
            .as_ref()
            .filter(|selector| !selector.is_empty())
    }

    /// Returns why the policy refuses an inline volume with these options, if it does. Only the
    /// `mount` call is told the namespace.
    pub fn policy_violation(&self, options: &BTreeMap<String, String>) -> Option<String> {
        let (policy, resource) = (self.inline_volumes.as_ref()?, &self.resource);
        let is_closed = |namespace: &&String| {
            self.selector().is_some()
                && !self
                    .namespaces
                    .as_ref()
                    .is_some_and(|open| open.contains(*namespace))
        };
        if let Some(namespace) = options.get("kubernetes.io/pod.namespace").filter(is_closed) {
            return Some(format!(
                "the driver is closed to inline volumes in the namespace {namespace}: have an administrator widen \
                 inlineVolumes.namespaceSelector on the FlexDriver {resource}"
            ));
        }
        let option = options
            .keys()
            .find(|key| !is_kubelet_option(key) && !policy.allows_option(key))?;
        Some(format!(
            "inline volumes may not set the option {option:?}: remove it, or have an administrator add it to \
             inlineVolumes.allowedOptions on the FlexDriver {resource}"
        ))
    }
}

/// Records which revision mounted one of the kubelet's folders. The same revision unmounts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    pub folder: PathBuf,
    pub driver: DriverName,
    pub revision: String,
    pub saw_secrets: bool,
}

impl Pin {
    fn file(state: &Path, folder: &Path) -> PathBuf {
        state.join("native").join(format!(
            "{}.json",
            &sha256_hex(folder.as_os_str().as_encoded_bytes())[..32]
        ))
    }

    fn read(file: &Path) -> Option<Self> {
        format::decode(&std::fs::read(file).ok()?).ok()
    }

    pub fn of(state: &Path, folder: &Path) -> Option<Self> {
        Self::read(&Self::file(state, folder))
    }

    pub fn all(state: &Path) -> Result<Vec<Self>, HostError> {
        Ok(files::list(&state.join("native"))?
            .iter()
            .filter_map(|file| Self::read(file))
            .collect())
    }

    pub fn save(&self, state: &Path) -> Result<(), HostError> {
        files::remove_file(&Self::release_marker(state, &self.folder))?;
        let file = Self::file(state, &self.folder);
        files::replace(&file, &format::encode(self).during("encode", &file)?, 0o600)
    }

    pub fn remove(state: &Path, folder: &Path) -> Result<(), HostError> {
        files::remove_file(&Self::release_marker(state, folder))?;
        files::remove_file(&Self::file(state, folder))
    }

    fn release_marker(state: &Path, folder: &Path) -> PathBuf {
        Self::file(state, folder).with_extension("released")
    }

    /// Tells the next `unmount` or `unmountdevice` of the folder to go on without the driver.
    pub fn release(state: &Path, folder: &Path) -> Result<(), HostError> {
        files::replace(&Self::release_marker(state, folder), b"", 0o600)
    }

    pub fn is_released(state: &Path, folder: &Path) -> bool {
        Self::release_marker(state, folder).exists()
    }

    /// Returns the driver's pinned revisions. Removes each pin whose folder disappeared without a
    /// call to the shim. With `release`, removes all of the driver's pins.
    pub fn revisions(
        layout: &Layout,
        driver: &DriverName,
        release: bool,
    ) -> Result<BTreeSet<String>, HostError> {
        let (state, mut revisions) = (&layout.state, BTreeSet::new());
        for pin in Self::all(state)?
            .into_iter()
            .filter(|pin| pin.driver == *driver)
        {
            match release || mount::state(&pin.folder)? == State::Missing {
                true => {
                    // No `unmount` has run, so the mount's state may hold data.
                    let files = MountFiles::of(layout, &pin.folder);
                    if files.exist() {
                        files.keep_marker().set(true)?;
                        files.remove(&layout.leftovers_of(&pin.folder))?;
                    }
                    Self::remove(state, &pin.folder)?
                }
                false => _ = revisions.insert(pin.revision),
            }
        }
        Ok(revisions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-v1");

    fn config() -> Config {
        Config::beside(&Path::new(FIXTURE).join("disk"))
            .unwrap()
            .unwrap()
    }

    #[test]
    fn version_1_round_trips_without_loss() {
        let state = Path::new(FIXTURE);
        assert_eq!(
            format::encode(&config()).unwrap(),
            std::fs::read(state.join(CONFIG_FILE)).unwrap()
        );
        let file = files::list(&state.join("native")).unwrap().remove(0);
        let pin = Pin::of(state, &Pin::read(&file).unwrap().folder).unwrap();
        assert_eq!(format::encode(&pin).unwrap(), std::fs::read(file).unwrap());
    }

    #[test]
    fn no_namespace_is_allowed_until_namespaces_are_listed() {
        let from = |namespace: &str| {
            [(
                "kubernetes.io/pod.namespace".to_owned(),
                namespace.to_owned(),
            )]
            .into()
        };
        let rules = config().rules;
        assert_eq!(
            [&from("media"), &from("other")]
                .map(|options| rules.policy_violation(options).is_some()),
            [false, true]
        );
        assert!(
            rules
                .policy_violation(
                    &[("kubernete\u{17f}.io/pod.name".to_owned(), String::new())].into()
                )
                .is_some()
        );
        assert!(
            Rules {
                namespaces: None,
                ..rules
            }
            .policy_violation(&from("media"))
            .is_some()
        );
    }
}
