//! This file defines the parts of Kubernetes' snapshot objects that the controller reads. A cluster may lack their CRDs.

use std::collections::BTreeMap;

use flexor_api::{FLEX_CSI_DRIVERS, SecretName};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, api::core::v1::ObjectReference};
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use super::StoredSnapshot;
use crate::{
    cluster::informer::Watchable,
    controller::{
        cache::{Stored, Term},
        keys::{Job, Key},
    },
};

pub const SNAPSHOT_KIND: &str = "VolumeSnapshot";
pub const CONTENT_FINALIZER: &str =
    "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
pub const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
pub const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
const SECRET_PREFIX: &str = "snapshot.storage.kubernetes.io/deletion-secret-";

macro_rules! snapshot_kind {
    ($type:ty, $kind:expr, $plural:literal, $scope:ty) => {
        impl k8s_openapi::Resource for $type {
            const API_VERSION: &'static str = "snapshot.storage.k8s.io/v1";
            const GROUP: &'static str = "snapshot.storage.k8s.io";
            const KIND: &'static str = $kind;
            const VERSION: &'static str = "v1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $type {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }

        // It takes only fields that the CRD validates, so decoding it cannot fail.
        impl Watchable for $type {
            const IS_OPTIONAL: bool = true;
        }
    };
}

snapshot_kind!(
    VolumeSnapshot,
    SNAPSHOT_KIND,
    "volumesnapshots",
    NamespaceResourceScope
);
snapshot_kind!(
    Content,
    "VolumeSnapshotContent",
    "volumesnapshotcontents",
    ClusterResourceScope
);
snapshot_kind!(
    SnapshotClass,
    "VolumeSnapshotClass",
    "volumesnapshotclasses",
    ClusterResourceScope
);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshot {
    pub metadata: ObjectMeta,
    pub status: Binding,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    pub bound_volume_snapshot_content_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SnapshotClass {
    pub metadata: ObjectMeta,
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Content {
    pub metadata: ObjectMeta,
    pub spec: ContentSpec,
    pub status: ContentStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    driver: String,
    pub deletion_policy: String,
    pub volume_snapshot_class_name: Option<String>,
    pub volume_snapshot_ref: ObjectReference,
    pub source: ContentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSource {
    pub volume_handle: Option<String>,
    pub snapshot_handle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentStatus {
    pub snapshot_handle: Option<String>,
    pub creation_time: Option<i64>,
    pub ready_to_use: bool,
    pub error: ContentError,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ContentError {
    pub message: String,
}

impl Content {
    pub fn handle(&self) -> Option<&str> {
        (self.status.snapshot_handle.as_deref()).or(self.spec.source.snapshot_handle.as_deref())
    }

    /// The name of the volume that holds the snapshot.
    pub fn storage(&self) -> Option<&str> {
        self.handle().map(StoredSnapshot::name_in)
    }

    /// The UID of the VolumeSnapshot, if the content asks for a new snapshot.
    pub fn requester(&self) -> Option<&str> {
        self.spec.source.volume_handle.as_ref()?;
        self.spec.volume_snapshot_ref.uid.as_deref()
    }

    pub fn has_delete_policy(&self) -> bool {
        self.spec.deletion_policy == "Delete"
    }

    /// The snapshotter's Secret, which the snapshot-controller has taken from the class.
    pub fn secret(&self) -> Option<SecretName> {
        let part = |name| {
            self.annotations()
                .get(&format!("{SECRET_PREFIX}{name}"))
                .cloned()
        };
        Some(SecretName {
            namespace: part("namespace")?,
            name: part("name")?,
        })
    }
}

impl Stored for VolumeSnapshot {
    /// Its author decides its size.
    fn trim(&mut self) -> bool {
        let ObjectMeta {
            name,
            namespace,
            uid,
            resource_version,
            ..
        } = std::mem::take(&mut self.metadata);
        self.metadata = ObjectMeta {
            name,
            namespace,
            uid,
            resource_version,
            ..ObjectMeta::default()
        };
        true
    }

    fn key(&self) -> String {
        format!(
            "{}/{}",
            self.namespace().unwrap_or_default(),
            self.name_any()
        )
    }

    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::ClaimUid(
            self.metadata.uid.as_deref().unwrap_or_default(),
        ));
    }
}

impl Stored for SnapshotClass {}

impl Stored for Content {
    fn trim(&mut self) -> bool {
        self.metadata.labels = None;
        (self.annotations_mut())
            .retain(|key, _| key.starts_with("snapshot.storage.kubernetes.io/"));
        FLEX_CSI_DRIVERS.contains(&&*self.spec.driver)
    }

    /// As for a PersistentVolume, the driver is a term of the snapshots that it will have to delete.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        let stored = self
            .handle()
            .filter(|_| self.has_delete_policy())
            .and_then(StoredSnapshot::read);
        let volume = stored.as_ref().map(|own| &own.volume);
        let driver = volume.and_then(|own| own.driver());
        let terms = [
            self.requester().map(Term::ClaimUid),
            self.storage().map(Term::Volume),
            driver.map(Term::Driver),
            (driver.zip(volume.and_then(|own| own.home_node())))
                .map(|(driver, node)| Term::DriverOn(driver, node)),
        ];
        terms.into_iter().flatten().for_each(add);
    }

    fn keys(&self) -> Vec<Key> {
        let making = self.requester().filter(|_| !self.status.ready_to_use);
        (making.map(|uid| Job::Snapshot.key(uid)).into_iter())
            .chain([Job::Content.key(&self.name_any())])
            .collect()
    }

    fn lane(&self) -> &str {
        self.spec
            .volume_snapshot_ref
            .namespace
            .as_deref()
            .unwrap_or_default()
    }
}
