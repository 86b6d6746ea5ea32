//! Turns a FlexDriver's spec into a revision. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{
    ConfigMapSource, ContentError, DriverName, FlexDriverSpec, InvalidDriverName, Origin, Problem,
    Revision, Source,
};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Name(#[from] InvalidDriverName),
    #[error("its source is of a kind that this controller does not know: upgrade Flexor")]
    Unknown,
    #[error("the ConfigMap {0:?} was not found in Flexor's own namespace: create it there")]
    ConfigMapMissing(String),
    #[error(transparent)]
    Content(#[from] ContentError),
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
            SourceError::Content(ContentError::KeyMissing { .. }) => "ConfigMapKeyMissing",
            SourceError::Content(ContentError::Checksum { .. }) => "ChecksumMismatch",
        };
        Self::new(reason, error)
    }
}

/// `digests` has the digest of each image reference that has none of its own.
pub fn resolve<'a>(
    spec: &FlexDriverSpec,
    find_map: impl Fn(&str) -> Option<&'a ConfigMap>,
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
            } => Origin::Inline(ByteString(from_config_map(
                &source,
                file,
                find_map(&source.name),
            )?)),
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
    map: Option<&ConfigMap>,
) -> Result<Vec<u8>, SourceError> {
    let map = map.ok_or_else(|| SourceError::ConfigMapMissing(source.name.clone()))?;
    Ok(source.content_in(map, file)?.to_vec())
}
