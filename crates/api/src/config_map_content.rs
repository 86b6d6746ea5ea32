//! Finds the content that a `configMap` source names.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;

use crate::{ConfigMapSource, sha256_hex};

#[derive(Debug, thiserror::Error)]
pub enum ContentError {
    #[error(
        "the ConfigMap {name:?} has no key {key:?}: add it, or set the source's key to one of: {keys}"
    )]
    KeyMissing {
        name: String,
        key: String,
        keys: String,
    },
    #[error(
        "the ConfigMap {name:?} holds content with the sha256 {found}, not the pinned one: restore it, or change sha256"
    )]
    Checksum { name: String, found: String },
}

impl ConfigMapSource {
    /// `file` is the name that the content gets on a node.
    pub fn content_in<'a>(&self, map: &'a ConfigMap, file: &str) -> Result<&'a [u8], ContentError> {
        let name = self.name.clone();
        let text = map
            .data
            .iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.as_bytes()));
        let entries: BTreeMap<&str, &[u8]> = text
            .chain(
                map.binary_data
                    .iter()
                    .flatten()
                    .map(|(key, value)| (key.as_str(), &*value.0)),
            )
            .collect();
        let only = entries
            .keys()
            .next()
            .copied()
            .filter(|_| entries.len() == 1);
        let key = self.key.as_deref().or(only).unwrap_or(file);
        let Some(content) = entries.get(key) else {
            let keys = entries.keys().copied().collect::<Vec<_>>().join(", ");
            return Err(ContentError::KeyMissing {
                name,
                key: key.to_owned(),
                keys: if keys.is_empty() {
                    "(none)".to_owned()
                } else {
                    keys
                },
            });
        };
        match (&self.sha256, sha256_hex(content)) {
            (Some(pinned), found) if !pinned.eq_ignore_ascii_case(&found) => {
                Err(ContentError::Checksum { name, found })
            }
            _ => Ok(content),
        }
    }
}
