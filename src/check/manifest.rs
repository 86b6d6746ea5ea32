//! Reads a FlexDriver from YAML, and stores its revision as an agent would.

use std::{collections::BTreeMap, path::Path};

use flexor_api::{DriverName, FlexDriverSpec, Origin, Revision};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use serde_json::Value;

use crate::{
    drivers::{
        fetch::{self, FetchError, Registry, Web},
        resolve::{SourceError, resolve},
        store::Store,
    },
    host::content::Content,
};

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("it is not valid YAML: {0}")]
    Yaml(String),
    #[error("it has no FlexDriver{0}: pass a file with kind: FlexDriver, or a driver's executable")]
    NoDriver(String),
    #[error("it has several FlexDrivers: pass --driver with one of {0}")]
    Several(String),
    #[error("the {0} cannot be decoded: {1}")]
    Undecodable(&'static str, String),
    #[error("the FlexDriver has the unknown field spec.{0}: correct or remove it")]
    UnknownField(String),
    #[error(
        "the driver is preinstalled, so the file does not have it: pass its executable instead"
    )]
    Preinstalled,
    #[error(
        "the ConfigMap {0:?} is neither in the file nor made of files beside it: pass the output of kubectl kustomize"
    )]
    ConfigMapMissing(String),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Source(SourceError),
}

pub struct Manifest {
    pub spec: FlexDriverSpec,
    pub revision: Revision,
}

impl Manifest {
    /// A ConfigMap that the text lacks is looked for in `folder`, as files that are named after its keys.
    /// That is where kustomize's generator takes them from.
    pub fn parse(
        text: &str,
        wanted: Option<&DriverName>,
        folder: &Path,
    ) -> Result<Self, ManifestError> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(text)
            .map_err(|error| ManifestError::Yaml(error.to_string()))?;
        let objects: Vec<&Value> = (documents.iter())
            .flat_map(|document| {
                document["items"]
                    .as_array()
                    .map_or(std::slice::from_ref(document), Vec::as_slice)
            })
            .collect();
        let of_kind = |kind: &'static str| {
            objects
                .iter()
                .copied()
                .filter(move |object| object["kind"] == kind)
        };
        let is_wanted =
            |driver: &&Value| wanted.is_none_or(|name| driver["spec"]["driver"] == name.as_str());
        let spec = match of_kind("FlexDriver").filter(is_wanted).collect::<Vec<_>>()[..] {
            [driver] => decode_spec(&driver["spec"])?,
            [] => {
                return Err(ManifestError::NoDriver(
                    wanted
                        .map(|name| format!(" for {name}"))
                        .unwrap_or_default(),
                ));
            }
            ref several => {
                let names: Vec<&str> = several
                    .iter()
                    .filter_map(|driver| driver["spec"]["driver"].as_str())
                    .collect();
                return Err(ManifestError::Several(names.join(", ")));
            }
        };
        let mut maps = maps_from_files(&spec, folder);
        for map in of_kind("ConfigMap") {
            let map: ConfigMap = decode("ConfigMap", map)?;
            maps.insert(map.metadata.name.clone().unwrap_or_default(), map);
        }
        let revision = resolve(&spec, |name| maps.get(name), &BTreeMap::new()).map_err(
            |error| match error {
                SourceError::ConfigMapMissing(name) => ManifestError::ConfigMapMissing(name),
                other => ManifestError::Source(other),
            },
        )?;
        match revision.is_preinstalled() {
            true => Err(ManifestError::Preinstalled),
            false => Ok(Self { spec, revision }),
        }
    }

    /// Writes the revision's files to the store. A download uses no pull secret.
    pub async fn store(
        &self,
        store: &Store,
        environment: &BTreeMap<String, String>,
    ) -> Result<(), FetchError> {
        store.ensure(&self.revision, Path::new(""))?;
        for (name, origin) in self.revision.parts() {
            let bytes = match origin {
                Origin::Http(sources) => {
                    fetch::over_http(&Web::new(environment, None)?, sources, &store.0).await?
                }
                Origin::Image(source) => {
                    Registry::new(source, Default::default(), environment)?
                        .file(&source.path, &store.0)
                        .await?
                }
                Origin::Inline(_) | Origin::Preinstalled {} => continue,
            };
            store.put_fetched(
                &self.revision.id(),
                &self.revision.driver,
                name,
                &Content::Bytes(bytes),
            )?;
        }
        Ok(())
    }
}

fn decode<T: serde::de::DeserializeOwned>(
    kind: &'static str,
    value: &Value,
) -> Result<T, ManifestError> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| ManifestError::Undecodable(kind, error.to_string()))
}

fn decode_spec(value: &Value) -> Result<FlexDriverSpec, ManifestError> {
    let definitions = flexor_api::definitions().unwrap_or_default();
    let is_driver = |definition: &&Value| definition["spec"]["names"]["kind"] == "FlexDriver";
    let schema = definitions.iter().find(is_driver).map(|driver| {
        &driver["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    });
    if let Some(field) = schema.and_then(|schema| unknown_field(value, schema)) {
        return Err(ManifestError::UnknownField(field));
    }
    let spec: FlexDriverSpec = decode("FlexDriver's spec", value)?;
    spec.broken_rule()
        .map_or(Ok(spec), |message| Err(ManifestError::Invalid(message)))
}

/// Returns the path of a field that the schema lacks. kubectl would refuse it, and decoding would not.
fn unknown_field(value: &Value, schema: &Value) -> Option<String> {
    if let Some(items) = value.as_array() {
        return items
            .iter()
            .find_map(|item| unknown_field(item, &schema["items"]));
    }
    let known = schema["properties"].as_object()?;
    value
        .as_object()?
        .iter()
        .find_map(|(name, field)| match known.get(name) {
            Some(schema) => unknown_field(field, schema).map(|inner| format!("{name}.{inner}")),
            None => Some(name.clone()),
        })
}

fn maps_from_files(spec: &FlexDriverSpec, folder: &Path) -> BTreeMap<String, ConfigMap> {
    let own = (
        spec.driver.rsplit('/').next().unwrap_or_default(),
        &spec.source,
    );
    let sources = spec
        .files
        .iter()
        .map(|file| (file.name.as_str(), &file.source))
        .chain([own]);
    let mut maps: BTreeMap<String, ConfigMap> = BTreeMap::new();
    for (file, source) in
        sources.filter_map(|(file, source)| Some((file, source.config_map.as_ref()?)))
    {
        let key = source.key.as_deref().unwrap_or(file);
        if let Ok(content) = std::fs::read(folder.join(key)) {
            let map = maps.entry(source.name.clone()).or_default();
            map.binary_data
                .get_or_insert_default()
                .insert(key.to_owned(), ByteString(content));
        }
    }
    maps
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRIVER: &str =
        "kind: FlexDriver\nspec:\n  driver: a/b\n  commands:\n    mount: |\n      one\n      two\n";

    fn parse(text: &str) -> Result<Revision, String> {
        let parsed = Manifest::parse(text, None, Path::new("/nonexistent"));
        parsed
            .map(|manifest| manifest.revision)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_usual_forms_of_a_file_give_the_same_revision() {
        let as_json = r#"{"kind": "FlexDriver", "spec": {"driver": "a/b", "commands": {"mount": "one\ntwo\n"}}}"#;
        for text in [
            format!("\u{feff}{DRIVER}"),
            DRIVER.replace('\n', "\r\n"),
            format!("---\n# A comment.\n---\nkind: Pod\n---\n{DRIVER}---\n"),
            as_json.to_owned(),
            format!(r#"{{"kind": "List", "items": [{as_json}]}}"#),
        ] {
            assert_eq!(parse(&text), Ok(parse(DRIVER).unwrap()), "{text:?}");
        }
    }

    #[test]
    fn a_file_that_cannot_work_is_refused_with_its_cause() {
        for (text, cause) in [
            ("kind: [".to_owned(), "not valid YAML"),
            (String::new(), "no FlexDriver"),
            (
                format!("{DRIVER}---\n{DRIVER}"),
                "pass --driver with one of a/b",
            ),
            (
                DRIVER.replace("commands", "command"),
                "unknown field spec.command:",
            ),
            (
                format!("{DRIVER}  root: {{imgae: a}}\n"),
                "unknown field spec.root.imgae",
            ),
            (format!("{DRIVER}    umount: a\n"), "unknown verb"),
            (format!("{DRIVER}    probe: [a]\n"), "commands.probe"),
            (DRIVER.replace("mount", "probe"), "write commands.mount"),
            (
                format!("{DRIVER}  files: [{{name: f, source: {{configMap: {{name: m}}}}}}]\n"),
                "kubectl kustomize",
            ),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
