//! The node's record of which revision of a driver serves, so that it still does after a restart.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Installer;
use crate::{
    api::{Capabilities, DriverName},
    host::{During, HostError, files},
    support::{
        fail_point,
        versioned::{self, DecodeError},
    },
};

/// Earlier revisions stay in the store, so that a rollback needs nothing fetched.
const KEPT_FOR_ROLLBACK: usize = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Installation {
    /// The FlexDriver's name.
    pub resource: String,
    pub revision: String,
    pub capabilities: Capabilities,
    /// The newest first.
    pub earlier_revisions: Vec<String>,
    /// Its deletionPolicy is Retain.
    pub retain: bool,
}

impl Installation {
    pub fn after(mut self, old: Option<&Self>) -> Self {
        let earlier =
            old.into_iter().flat_map(|old| [&old.revision].into_iter().chain(&old.earlier_revisions));
        self.earlier_revisions =
            earlier.filter(|id| **id != self.revision).take(KEPT_FOR_ROLLBACK).cloned().collect();
        self
    }
}

impl Installer {
    fn installation_folder(&self) -> PathBuf {
        self.volumes.layout().state.join("serving")
    }

    pub(super) fn installations(&self) -> Vec<DriverName> {
        let entries = files::list(&self.installation_folder()).unwrap_or_default();
        entries
            .iter()
            .filter_map(|file| DriverName::of_folder(files::name_of(file).strip_suffix(".json")?))
            .collect()
    }

    fn installation_file(&self, driver: &DriverName) -> PathBuf {
        self.installation_folder().join(format!("{}.json", driver.folder()))
    }

    /// A corrupt record reads as none: the granted revision is then installed again.
    pub(super) fn installation(&self, driver: &DriverName) -> Option<Installation> {
        versioned::decode(&std::fs::read(self.installation_file(driver)).ok()?).ok()
    }

    pub(super) fn record(
        &self,
        driver: &DriverName,
        installation: Option<&Installation>,
    ) -> Result<(), HostError> {
        let file = self.installation_file(driver);
        if let Ok(Err(error @ DecodeError::Newer(_))) =
            std::fs::read(&file).map(|bytes| versioned::decode::<Installation>(&bytes))
        {
            tracing::warn!(?file, %error, "a record is left as it is");
            return Ok(());
        }
        match installation {
            Some(installation) => {
                files::replace(&file, &versioned::encode(installation).during("encode", &file)?, 0o600)?
            }
            None => files::remove_file(&file)?,
        }
        fail_point("installation recorded");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let fixture = include_bytes!("../../../tests/fixtures/state-v1/serving/example~disk.json");
        assert_eq!(versioned::encode(&versioned::decode::<Installation>(fixture).unwrap()).unwrap(), fixture);
    }
}
