//! Records which revision of a driver serves volumes on the node, so that the same revision serves
//! after a restart.

use std::path::PathBuf;

use flexor_api::{Capabilities, DriverName};
use serde::{Deserialize, Serialize};

use super::{
    format::{self, DecodeError},
    layout::Layout,
};
use crate::{
    host::{During, HostError, files},
    support::fail_point,
};

/// This many earlier revisions stay in the store, so that a rollback needs no download.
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
    /// Whether the FlexDriver's `deletionPolicy` is `Retain`.
    pub retain: bool,
}

impl Installation {
    pub fn has_served(&self, revision: &String) -> bool {
        self.revision == *revision || self.earlier_revisions.contains(revision)
    }

    pub fn after(mut self, old: Option<&Self>) -> Self {
        let earlier = old
            .into_iter()
            .flat_map(|old| [&old.revision].into_iter().chain(&old.earlier_revisions));
        self.earlier_revisions = earlier
            .filter(|id| **id != self.revision)
            .take(KEPT_FOR_ROLLBACK)
            .cloned()
            .collect();
        self
    }
}

/// The drivers that have a record.
pub fn drivers(layout: &Layout) -> Vec<DriverName> {
    let entries = files::list(&layout.serving()).unwrap_or_default();
    entries
        .iter()
        .filter_map(|file| DriverName::of_folder(files::name_of(file).strip_suffix(".json")?))
        .collect()
}

fn file_of(layout: &Layout, driver: &DriverName) -> PathBuf {
    layout.serving().join(format!("{}.json", driver.folder()))
}

/// Returns `None` for a corrupt record too. The granted revision is then installed again.
pub fn load(layout: &Layout, driver: &DriverName) -> Option<Installation> {
    format::decode(&std::fs::read(file_of(layout, driver)).ok()?).ok()
}

/// Writes the record, or removes it if `installation` is `None`.
pub fn save(
    layout: &Layout,
    driver: &DriverName,
    installation: Option<&Installation>,
) -> Result<(), HostError> {
    let file = file_of(layout, driver);
    if let Ok(Err(error @ DecodeError::Newer(_))) =
        std::fs::read(&file).map(|bytes| format::decode::<Installation>(&bytes))
    {
        tracing::warn!(?file, %error, "a record is left as it is");
        return Ok(());
    }
    match installation {
        Some(installation) => files::replace(
            &file,
            &format::encode(installation).during("encode", &file)?,
            0o600,
        )?,
        None => files::remove_file(&file)?,
    }
    fail_point("installation recorded");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_round_trips_without_loss() {
        let fixture = include_bytes!("../../tests/fixtures/state-v1/serving/example~disk.json");
        assert_eq!(
            format::encode(&format::decode::<Installation>(fixture).unwrap()).unwrap(),
            fixture
        );
    }
}
