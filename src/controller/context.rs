//! This file defines the reconcilers' `Context`, which has a store for each kind that the
//! controller watches, and the `Snapshot` of those stores that one pass reads.

use std::{collections::BTreeSet, sync::OnceLock};

use flexor_api::{FlexDriver, FlexNode, REVISION_OWNER_LABEL};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim},
    storage::v1::{StorageClass, VolumeAttachment},
};
use kube::{Api, Client};
use tokio::sync::watch;

use super::{
    objects::{AgentPod, Node, ROOT_POD_NAME, RootPod, StoredRevision, Volume},
    store::{Objects, Store},
};
use crate::cluster::informer::all;

pub struct Context {
    pub drivers: Store<FlexDriver>,
    pub flex_nodes: Store<FlexNode>,
    pub nodes: Store<Node>,
    agents: Store<AgentPod>,
    /// These are in no snapshot, so that a failure of their watch stops nothing else.
    pub root_pods: Store<RootPod>,
    pub config_maps: Store<ConfigMap>,
    pub revisions: Store<StoredRevision>,
    pub attachments: Store<VolumeAttachment>,
    pub volumes: Store<Volume>,
    pub claims: Store<PersistentVolumeClaim>,
    classes: OnceLock<Store<StorageClass>>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
pub struct Snapshot {
    pub drivers: Objects<FlexDriver>,
    pub flex_nodes: Objects<FlexNode>,
    pub nodes: Objects<Node>,
    /// The nodes that are Ready, and have a Ready agent.
    pub reachable: BTreeSet<String>,
    pub config_maps: Objects<ConfigMap>,
    pub revisions: Objects<StoredRevision>,
    pub attachments: Objects<VolumeAttachment>,
    pub volumes: Objects<Volume>,
    pub claims: Objects<PersistentVolumeClaim>,
    /// Grows with each list of the claims or the ConfigMaps.
    pub lists: u64,
}

impl Context {
    pub fn start(client: &Client, namespace: &str) -> (Self, watch::Receiver<()>) {
        let (changes, receiver) = watch::channel(());
        let client = || client.clone();
        let context = Self {
            drivers: Store::start(Api::all(client()), all(), &changes),
            flex_nodes: Store::start(Api::all(client()), all().page_size(100), &changes),
            nodes: Store::start(Api::all(client()), all().page_size(100), &changes),
            agents: Store::start(
                Api::namespaced(client(), namespace),
                all()
                    .page_size(100)
                    .labels("app.kubernetes.io/name=flexor-agent"),
                &changes,
            ),
            root_pods: Store::start(
                Api::namespaced(client(), namespace),
                all()
                    .page_size(100)
                    .labels(&format!("app.kubernetes.io/name={ROOT_POD_NAME}")),
                &changes,
            ),
            config_maps: Store::start(Api::namespaced(client(), namespace), all(), &changes),
            revisions: Store::start(
                Api::namespaced(client(), namespace),
                all().labels(REVISION_OWNER_LABEL),
                &changes,
            ),
            attachments: Store::start(Api::all(client()), all(), &changes),
            volumes: Store::start(Api::all(client()), all(), &changes),
            claims: Store::start(Api::all(client()), all(), &changes),
            classes: OnceLock::new(),
            changes,
        };
        (context, receiver)
    }

    /// Returns `None` until the classes can be read. Their watch starts at the first call, because an
    /// install with only live volumes gives no right to it.
    pub fn classes(&self) -> Option<Objects<StorageClass>> {
        let api = || Api::all(self.volumes.api.clone().into_client());
        (self
            .classes
            .get_or_init(|| Store::start(api(), all(), &self.changes)))
        .snapshot()
    }

    /// Returns `None` unless every watch is healthy, because objects that are missing from a
    /// partial view would look deleted.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let nodes = self.nodes.snapshot()?;
        let with_agent = self
            .agents
            .snapshot()?
            .into_values()
            .map(|agent| agent.spec.node_name.clone());
        Some(Snapshot {
            drivers: self.drivers.snapshot()?,
            flex_nodes: self.flex_nodes.snapshot()?,
            reachable: with_agent
                .filter(|name| nodes.get(name).is_some_and(|node| node.is_ready()))
                .collect(),
            nodes,
            config_maps: self.config_maps.snapshot()?,
            revisions: self.revisions.snapshot()?,
            attachments: self.attachments.snapshot()?,
            volumes: self.volumes.snapshot()?,
            claims: self.claims.snapshot()?,
            lists: self.claims.lists() + self.config_maps.lists(),
        })
    }
}
