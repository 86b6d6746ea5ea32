//! This file turns a FlexDriver's source into an immutable revision, and stores it as a
//! ControllerRevision.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{
    ConfigMapSource, DriverName, FlexDriver, InvalidDriverName, Origin, Problem,
    REVISION_OWNER_LABEL, Revision, Source, revision_object_name,
};
use k8s_openapi::{
    ByteString,
    api::{apps::v1::ControllerRevision, core::v1::ConfigMap},
    apimachinery::pkg::runtime::RawExtension,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};

use super::tags::{DIGESTS_ANNOTATION, Digests, Tags};
use crate::{
    cluster::{ApiError, call},
    controller::{context::Snapshot, reconcile::Pass, store::Objects},
    support::sha256_hex,
};

#[derive(Debug, thiserror::Error)]
enum SourceError {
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
    #[error("the revision cannot be stored: {0}")]
    Unstored(ApiError),
}

impl From<SourceError> for Problem {
    fn from(error: SourceError) -> Self {
        let reason = match error {
            SourceError::Name(_) | SourceError::Unknown => "InvalidSpec",
            SourceError::ConfigMapMissing(_) => "ConfigMapMissing",
            SourceError::KeyMissing { .. } => "ConfigMapKeyMissing",
            SourceError::Checksum { .. } => "ChecksumMismatch",
            SourceError::Unstored(_) => "RevisionNotStored",
        };
        Self::new(reason, error)
    }
}

pub struct Revisions {
    api: Api<ControllerRevision>,
    tags: Tags,
    /// For each FlexDriver by name, the versions of its inputs and the ID of their revision. This
    /// cache avoids hashing in every pass.
    known: BTreeMap<String, (Vec<String>, String)>,
}

impl Revisions {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self {
            api: Api::namespaced(client.clone(), namespace),
            tags: Tags::new(client, namespace),
            known: BTreeMap::new(),
        }
    }

    /// Returns the ID of the revision that the spec asks for, once it is stored and nodes can fetch
    /// it.
    pub async fn newest(
        &mut self,
        driver: &FlexDriver,
        snapshot: &Snapshot,
        pass: &mut Pass,
    ) -> Result<String, Problem> {
        let name = driver.name_any();
        let maps = driver
            .spec
            .sources()
            .filter_map(|source| source.config_map.as_ref())
            .map(|source| {
                snapshot
                    .config_maps
                    .get(&source.name)
                    .and_then(|map| map.resource_version())
            });
        let versions = [
            driver.uid(),
            driver
                .metadata
                .generation
                .map(|generation| generation.to_string()),
        ];
        let inputs: Vec<String> = versions
            .into_iter()
            .chain(maps)
            .map(Option::unwrap_or_default)
            .collect();
        let is_stored = |id: &str| {
            snapshot
                .revisions
                .contains_key(&revision_object_name(&name, id))
        };
        if let Some((_, id)) = self
            .known
            .get(&name)
            .filter(|(known, id)| *known == inputs && is_stored(id))
        {
            return Ok(id.clone());
        }
        let digests = self.tags.digests(driver, snapshot, pass).await?;
        let revision = resolve(driver, &snapshot.config_maps, &digests)?;
        let id = revision.id();
        if !is_stored(&id) {
            self.store(driver, &revision, &digests)
                .await
                .map_err(SourceError::Unstored)
                .inspect_err(|_| pass.has_failed = true)?;
        }
        self.known.insert(name, (inputs, id.clone()));
        Ok(id)
    }

    async fn store(
        &self,
        driver: &FlexDriver,
        revision: &Revision,
        digests: &Digests,
    ) -> Result<(), ApiError> {
        let object = ControllerRevision {
            metadata: ObjectMeta {
                name: Some(revision_object_name(&driver.name_any(), &revision.id())),
                labels: Some([(REVISION_OWNER_LABEL.to_owned(), driver.name_any())].into()),
                annotations: (!digests.is_empty()).then(|| {
                    [(
                        DIGESTS_ANNOTATION.to_owned(),
                        serde_json::json!(digests).to_string(),
                    )]
                    .into()
                }),
                owner_references: Some(driver.owner_ref(&()).into_iter().collect()),
                ..ObjectMeta::default()
            },
            data: serde_json::to_value(revision).ok().map(RawExtension),
            revision: driver.metadata.generation.unwrap_or_default(),
        };
        match call(self.api.create(&PostParams::default(), &object)).await {
            Err(error) if error.code() != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the revisions that no status and no grant refers to.
    pub async fn prune(&mut self, snapshot: &Snapshot, pass: &mut Pass) {
        self.known
            .retain(|name, _| snapshot.drivers.contains_key(name));
        self.tags.forget_deleted_drivers(snapshot);
        let mut named: BTreeSet<(&str, &str)> = self
            .known
            .iter()
            .map(|(name, (_, id))| (&**name, &**id))
            .collect();
        for (name, status) in snapshot
            .drivers
            .iter()
            .filter_map(|(name, driver)| Some((name, driver.status.as_ref()?)))
        {
            named.extend(
                status
                    .revision
                    .iter()
                    .chain(&status.stable_revision)
                    .map(|id| (&**name, &**id)),
            );
        }
        named.extend(
            snapshot
                .flex_nodes
                .values()
                .flat_map(|node| &node.spec.drivers)
                .map(|grant| (&*grant.name, &*grant.revision)),
        );
        let unused = snapshot.revisions.keys().filter(|object| {
            object
                .rsplit_once('-')
                .is_some_and(|parts| !named.contains(&parts))
        });
        let api = &self.api;
        pass.write_all(
            "a ControllerRevision",
            unused.map(async |name| call(api.delete(name, &Default::default())).await.map(drop)),
        )
        .await;
    }
}

fn resolve(
    driver: &FlexDriver,
    maps: &Objects<ConfigMap>,
    digests: &Digests,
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
    let (spec, name): (_, DriverName) = (&driver.spec, driver.spec.driver.parse()?);
    let files = spec
        .files
        .iter()
        .map(|file| Ok((file.name.clone(), origin(&file.source, &file.name)?)));
    Ok(Revision {
        executable: origin(&spec.source, name.file())?,
        files: files.collect::<Result<_, SourceError>>()?,
        driver: name,
        requires: spec.requires.clone(),
        kubelet_plugin: spec.kubelet_plugin,
    })
}

fn from_config_map(
    source: &ConfigMapSource,
    file: &str,
    maps: &Objects<ConfigMap>,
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
