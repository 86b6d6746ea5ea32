//! This file stores each revision of a FlexDriver as a ControllerRevision.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{FlexDriver, Problem, REVISION_OWNER_LABEL, Revision, revision_object_name};
use k8s_openapi::{api::apps::v1::ControllerRevision, apimachinery::pkg::runtime::RawExtension};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};

use serde_json::json;

use super::{
    pass::Pass,
    root_pods::ROOT_ANNOTATION,
    tags::{DIGESTS_ANNOTATION, Digests, Tags},
};
use crate::{
    cluster::{ApiError, call},
    controller::{cache::Snapshot, writes::unless_done},
    drivers::resolve::resolve,
};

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
        let revision = resolve(
            &driver.spec,
            |name| snapshot.config_maps.get(name),
            &digests,
        )?;
        let id = revision.id();
        if !is_stored(&id) {
            pass.write("revision", &name, self.store(driver, &revision, &digests))
                .await
                .map_err(|error| {
                    Problem::new(
                        "RevisionNotStored",
                        format!("the revision cannot be stored: {error}"),
                    )
                })?;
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
        let annotations = [
            (!digests.is_empty())
                .then(|| (DIGESTS_ANNOTATION.to_owned(), json!(digests).to_string())),
            (revision.root.as_ref())
                .map(|root| (ROOT_ANNOTATION.to_owned(), json!(root).to_string())),
        ];
        let object = ControllerRevision {
            metadata: ObjectMeta {
                name: Some(revision_object_name(&driver.name_any(), &revision.id())),
                labels: Some([(REVISION_OWNER_LABEL.to_owned(), driver.name_any())].into()),
                annotations: Some(annotations.into_iter().flatten().collect()),
                owner_references: Some(driver.owner_ref(&()).into_iter().collect()),
                ..ObjectMeta::default()
            },
            data: serde_json::to_value(revision).ok().map(RawExtension),
            revision: driver.metadata.generation.unwrap_or_default(),
        };
        unless_done(
            call(self.api.create(&PostParams::default(), &object)).await,
            409,
        )
        .map(drop)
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
                    .chain(status.history.iter().map(|own| &own.revision))
                    .map(|id| (name, &**id)),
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
        let delete = async |name| {
            unless_done(call(api.delete(name, &Default::default())).await, 404).map(drop)
        };
        pass.write_all("pruning", unused.map(|name| (name, delete(name))))
            .await;
    }
}
