//! Turns a FlexDriver's spec into a revision. It does no I/O.

use std::{collections::BTreeMap, sync::Arc};

use flexor_api::{
    ConfigMapSource, DriverName, FlexDriverSpec, InvalidDriverName, Origin, Problem, Revision,
    Source,
};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};

use crate::support::sha256_hex;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Name(#[from] InvalidDriverName),
    #[error("its source is of a kind that this controller does not know: upgrade Flexor")]
    Unknown,
    #[error("the ConfigMap {0:?} was not found in Flexor's own namespace: create it there")]
    ConfigMapMissing(String),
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
    #[error("{0}")]
    BrokenRule(String),
}

impl From<SourceError> for Problem {
    fn from(error: SourceError) -> Self {
        let reason = match error {
            SourceError::Name(_) | SourceError::Unknown | SourceError::BrokenRule(_) => {
                "InvalidSpec"
            }
            SourceError::ConfigMapMissing(_) => "ConfigMapMissing",
            SourceError::KeyMissing { .. } => "ConfigMapKeyMissing",
            SourceError::Checksum { .. } => "ChecksumMismatch",
        };
        Self::new(reason, error)
    }
}

/// `digests` has the digest of each image reference that has none of its own.
pub fn resolve(
    spec: &FlexDriverSpec,
    maps: &BTreeMap<String, Arc<ConfigMap>>,
    digests: &BTreeMap<String, String>,
) -> Result<Revision, SourceError> {
    let origin = |source: &Source, file: &str| {
        Ok(match source.clone() {
            Source {
                script: Some(script),
                ..
            } => Origin::Inline(ByteString(script.into_bytes())),
            Source {
                config_map: Some(source),
                ..
            } => Origin::Inline(ByteString(from_config_map(&source, file, maps)?)),
            Source {
                http: Some(downloads),
                ..
            } => Origin::Http(downloads),
            Source {
                image: Some(mut image),
                ..
            } => {
                image.reference.extend(
                    digests
                        .get(&image.reference)
                        .map(|digest| format!("@{digest}")),
                );
                Origin::Image(image)
            }
            Source {
                preinstalled: Some(_),
                ..
            } => Origin::Preinstalled {},
            _ => return Err(SourceError::Unknown),
        })
    };
    let name: DriverName = spec.driver.parse()?;
    if spec.commands.is_empty() && !spec.has_source() {
        return Err(SourceError::Unknown);
    }
    spec.broken_rule()
        .map_or(Ok(()), |message| Err(SourceError::BrokenRule(message)))?;
    let files = spec
        .files
        .iter()
        .map(|file| Ok((file.name.clone(), origin(&file.source, &file.name)?)));
    Ok(Revision {
        executable: spec
            .has_source()
            .then(|| origin(&spec.source, name.file()))
            .transpose()?,
        files: files.collect::<Result<_, SourceError>>()?,
        driver: name,
        requires: spec.requires.clone(),
        kubelet_plugin: spec.plugin_in_effect(),
        commands: spec.commands.clone(),
        root: spec.root.clone(),
    })
}

fn from_config_map(
    source: &ConfigMapSource,
    file: &str,
    maps: &BTreeMap<String, Arc<ConfigMap>>,
) -> Result<Vec<u8>, SourceError> {
    let name = source.name.clone();
    let map = maps
        .get(&name)
        .ok_or_else(|| SourceError::ConfigMapMissing(name.clone()))?;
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
    let key = source.key.as_deref().or(only).unwrap_or(file);
    let Some(content) = entries.get(key) else {
        let keys = entries.keys().copied().collect::<Vec<_>>().join(", ");
        return Err(SourceError::KeyMissing {
            name,
            key: key.to_owned(),
            keys: if keys.is_empty() {
                "(none)".to_owned()
            } else {
                keys
            },
        });
    };
    match (&source.sha256, sha256_hex(content)) {
        (Some(pinned), found) if !pinned.eq_ignore_ascii_case(&found) => {
            Err(SourceError::Checksum { name, found })
        }
        _ => Ok(content.to_vec()),
    }
}
