//! Everything that the controller watches.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim},
    storage::v1::VolumeAttachment,
};
use kube::{Api, Client};
use tokio::sync::watch;

use super::{
    mirror::{Mirror, Objects},
    objects::{AgentPod, Node, StoredRevision, Volume},
};
use crate::{
    api::{FlexDriver, FlexNode, REVISION_OWNER_LABEL},
    cluster::follow::all,
};

pub struct World {
    pub drivers: Mirror<FlexDriver>,
    pub flex_nodes: Mirror<FlexNode>,
    pub nodes: Mirror<Node>,
    agents: Mirror<AgentPod>,
    config_maps: Mirror<ConfigMap>,
    pub revisions: Mirror<StoredRevision>,
    pub attachments: Mirror<VolumeAttachment>,
    pub volumes: Mirror<Volume>,
    pub claims: Mirror<PersistentVolumeClaim>,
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
}

impl World {
    pub fn follow(client: &Client, namespace: &str) -> (Self, watch::Receiver<()>) {
        let (changes, receiver) = watch::channel(());
        let client = || client.clone();
        let world = Self {
            drivers: Mirror::follow(Api::all(client()), all(), &changes),
            flex_nodes: Mirror::follow(Api::all(client()), all().page_size(100), &changes),
            nodes: Mirror::follow(Api::all(client()), all().page_size(100), &changes),
            agents: Mirror::follow(
                Api::namespaced(client(), namespace),
                all().page_size(100).labels("app.kubernetes.io/name=flexor-agent"),
                &changes,
            ),
            config_maps: Mirror::follow(Api::namespaced(client(), namespace), all(), &changes),
            revisions: Mirror::follow(
                Api::namespaced(client(), namespace),
                all().labels(REVISION_OWNER_LABEL),
                &changes,
            ),
            attachments: Mirror::follow(Api::all(client()), all(), &changes),
            volumes: Mirror::follow(Api::all(client()), all(), &changes),
            claims: Mirror::follow(Api::all(client()), all(), &changes),
        };
        (world, receiver)
    }

    /// `None` unless every watch is healthy: what is missing from a partial view would look deleted.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let nodes = self.nodes.snapshot()?;
        let with_agent = self.agents.snapshot()?.into_values().map(|agent| agent.spec.node_name.clone());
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
        })
    }
}
