//! Taking a driver, or its old revisions, off the node once nothing needs them.

use std::collections::BTreeSet;

use super::Installer;
use crate::{
    api::{DriverName, Problem},
    flex::{
        plugin_folder::PluginError,
        shim::{CONFIG_FILE, Pin},
    },
    host::{HostError, files},
};

const NAMED_USERS: usize = 5;

impl Installer {
    /// Returns what it is waiting for, if anything.
    pub(super) fn remove(&self, driver: &DriverName, retain: bool) -> Result<Option<Problem>, PluginError> {
        let mut users = self.volumes.users_of_driver(driver);
        if !retain && !self.plugin_folder.own_files(driver)?.is_empty() {
            users.extend(self.plugin_folder.native_users(driver)?);
        }
        if !users.is_empty() {
            return Ok(Some(Problem::new("InUse", self.describe_users(users))));
        }
        if retain {
            self.replace_shim(driver)?;
            self.plugin_folder.disown(driver)?;
        } else if !self.plugin_folder.withdraw(driver)? {
            return Ok(Some(Problem::new("InUse", "a native volume has just begun to use it")));
        }
        self.prune(driver, BTreeSet::new())?;
        let written = self.store.written_by(driver);
        if written.exists() {
            let kept = self.volumes.layout().leftovers_of(&written);
            files::move_to(&written, &kept)?;
            tracing::warn!(%driver, ?kept, "the files that a driver wrote beside itself are kept");
        }
        Ok(self.record(driver, None).map(|()| None)?)
    }

    /// A shim would be of no use once the store has gone.
    fn replace_shim(&self, driver: &DriverName) -> Result<(), PluginError> {
        if self.plugin_folder.own_files(driver)?.iter().any(|name| name == CONFIG_FILE) {
            let revision =
                self.installation(driver).and_then(|installed| self.store.load(&installed.revision));
            if let Some(plain) = revision.and_then(|revision| self.parts(&revision)) {
                match self.publish(driver, plain, None) {
                    // The file there is someone else's, and no shim.
                    Err(PluginError::Conflict(_) | PluginError::Overwritten(_)) => {
                        self.plugin_folder.remove(driver, CONFIG_FILE)?
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    fn describe_users(&self, users: Vec<Option<String>>) -> String {
        let name =
            |uid: String| self.pods.id_of(&uid).map_or(uid, |pod| format!("{}/{}", pod.namespace, pod.name));
        let pods: Vec<String> =
            users.into_iter().flatten().map(name).collect::<BTreeSet<_>>().into_iter().collect();
        match pods.len() {
            0 => "a device of one of its volumes is still mounted".to_owned(),
            count if count <= NAMED_USERS => format!("volumes of these pods use it: {}", pods.join(", ")),
            count => format!("volumes of {count} pods use it, among them {}", pods[..NAMED_USERS].join(", ")),
        }
    }

    /// Removes the driver's revisions but these. Returns whether volumes still hold back any other.
    pub(super) fn prune(&self, driver: &DriverName, keep: BTreeSet<&String>) -> Result<bool, HostError> {
        self.store.gather_written(driver)?;
        let in_use = self.volumes.revisions_in_use(driver);
        // With nothing to keep, the driver is leaving, and no shim is left to need a pin.
        let state = &self.volumes.layout().state;
        let pinned = Pin::revisions(state, driver, keep.is_empty())?;
        let mut is_held = false;
        for (id, _) in
            self.store.revisions()?.into_iter().filter(|(id, owner)| owner == driver && !keep.contains(id))
        {
            match pinned.contains(&id) || in_use.as_ref().is_none_or(|in_use| in_use.contains(&id)) {
                true => is_held = true,
                false => self.store.remove(&id)?,
            }
        }
        Ok(is_held)
    }
}
