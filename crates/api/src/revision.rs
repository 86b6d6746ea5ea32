//! Driver revisions. A revision describes what a node installs, and is identified by its hash.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use crate::{Commands, DriverName, HttpSource, ImageSource, KubeletPlugin, Root, text::sha256_hex};

/// The label that ties a ControllerRevision to its FlexDriver.
pub const REVISION_OWNER_LABEL: &str = "flexor.dev/flexdriver";

/// An immutable snapshot of what is installed on a node. It is the data of a ControllerRevision.
///
/// Its id is the hash of this JSON, so a new field must be left out while it has its default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub driver: DriverName,
    /// `None` for a driver that is made of commands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executable: Option<Origin>,
    /// The extra files, by file name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, Origin>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    pub kubelet_plugin: KubeletPlugin,
    #[serde(default, skip_serializing_if = "Commands::is_empty")]
    pub commands: Commands,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Root>,
}

/// A file's content, or the place where nodes get it. Remote content is pinned by a hash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Http(Vec<HttpSource>),
    Image(ImageSource),
    Preinstalled {},
    #[serde(untagged)]
    Inline(ByteString),
}

impl Revision {
    /// Returns each file with its name. The driver's executable comes last.
    pub fn parts(&self) -> impl Iterator<Item = (&str, &Origin)> {
        self.files
            .iter()
            .map(|(name, origin)| (name.as_str(), origin))
            .chain(
                self.executable
                    .iter()
                    .map(|origin| (self.driver.file(), origin)),
            )
    }

    pub fn is_preinstalled(&self) -> bool {
        self.executable == Some(Origin::Preinstalled {})
    }

    /// Whether only Flexor can run the driver, so that the kubelet has to call it through a shim.
    pub fn needs_flexor(&self) -> bool {
        self.executable.is_none() || self.root.is_some()
    }

    pub fn to_json(&self) -> Vec<u8> {
        // Strings and lists of strings always serialise.
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn id(&self) -> String {
        sha256_hex(self.to_json())[..16].to_owned()
    }
}

/// The name of the ControllerRevision that holds a FlexDriver's revision.
pub fn revision_object_name(flex_driver: &str, revision: &str) -> String {
    format!("{flex_driver}-{revision}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A changed id would reinstall every driver on upgrade, and orphan the revisions that volumes
    /// name.
    #[test]
    fn the_hashed_form_is_stable() {
        let revision = Revision {
            driver: "example/share".parse().unwrap(),
            executable: Some(Origin::Inline(ByteString(b"#!/bin/sh\n".to_vec()))),
            commands: Commands::default(),
            root: None,
            files: BTreeMap::new(),
            requires: vec![],
            kubelet_plugin: KubeletPlugin::Direct,
        };
        let json = r#"{"driver":"example/share","executable":"IyEvYmluL3NoCg==","kubeletPlugin":"Direct"}"#;
        assert_eq!(revision.id(), sha256_hex(json)[..16]);
        assert_eq!(serde_json::from_str::<Revision>(json).unwrap(), revision);
    }
}
