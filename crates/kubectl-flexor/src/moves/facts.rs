//! Reads what a plan for moves must know of the cluster.

use std::collections::BTreeMap;

use flexor_api::{FlexNode, Replacement};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::{CSIStorageCapacity, StorageClass},
};
use kube::ResourceExt;

use super::workloads::future_pods;
use crate::{
    cluster::Cluster,
    error::Error,
    pods,
    storage::{claim_key, claim_uid},
};

#[derive(Default)]
pub struct Facts {
    pub nodes: Vec<Node>,
    pub agents: Vec<FlexNode>,
    pub classes: Vec<StorageClass>,
    pub capacities: Vec<CSIStorageCapacity>,
    pub volumes: BTreeMap<String, PersistentVolume>,
    /// By namespace and name.
    pub claims: BTreeMap<(String, String), PersistentVolumeClaim>,
    /// Those that have not ended, and those that stopped workloads would create. The latter have no UID.
    pub pods: Vec<Pod>,
}

impl Facts {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let namespace = cluster.own_namespace().await?;
        let (volumes, claims, nodes, agents, classes, capacities, mut pods) = tokio::try_join!(
            volumes(cluster, &namespace),
            cluster.list::<PersistentVolumeClaim>(None),
            cluster.list(None),
            cluster.list(None),
            cluster.list(None),
            cluster.list(Some(&namespace)),
            cluster.list::<Pod>(None)
        )?;
        pods.retain(|own| !pods::has_ended(own));
        pods.append(&mut future_pods(cluster, &claims, &pods).await?);
        let claims = (claims.into_iter())
            .map(|own| ((own.namespace().unwrap_or_default(), own.name_any()), own));
        Ok(Self {
            nodes,
            agents,
            classes,
            capacities,
            volumes,
            claims: claims.collect(),
            pods,
        })
    }

    /// The claim that has the volume now.
    pub fn claim_of(&self, volume: &PersistentVolume) -> Option<&PersistentVolumeClaim> {
        let (namespace, name) = claim_key(volume)?;
        (self.claims.get(&(namespace.to_owned(), name.to_owned())))
            .filter(|own| own.metadata.uid.as_deref() == claim_uid(volume))
    }

    pub fn volume_of(&self, namespace: &str, claim: &str) -> Option<&PersistentVolume> {
        let claim = self.claims.get(&(namespace.to_owned(), claim.to_owned()))?;
        self.volumes.get(claim.spec.as_ref()?.volume_name.as_ref()?)
    }
}

/// A volume is missing from the list while it is replaced, and then only the replacement's record has it.
async fn volumes(
    cluster: &Cluster,
    namespace: &str,
) -> Result<BTreeMap<String, PersistentVolume>, Error> {
    let before = cluster.list::<ConfigMap>(Some(namespace)).await?;
    let listed = cluster.list::<PersistentVolume>(None).await?;
    let after = cluster.list::<ConfigMap>(Some(namespace)).await?;
    let replaced = (before.iter().chain(&after).filter_map(Replacement::read))
        .filter(|own| own.failure.is_none());
    Ok(replaced
        .map(|own| own.volume)
        .chain(listed)
        .map(|own| (own.name_any(), own))
        .collect())
}
