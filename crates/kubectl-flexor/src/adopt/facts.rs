//! Reads what `kubectl flexor adopt` must know of the cluster and of its nodes' folders.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{
    DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, FlexDriver, FlexNode, FlexQuerySpec, MAX_FOLDERS,
    Replacement,
};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Node, PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use super::plan::{self, Neighbour, Refusal, Survey};
use crate::{
    ask::ask,
    cluster::Cluster,
    error::Error,
    storage::{LOCAL_DRIVER, local_folder},
};

pub struct Facts {
    /// Flexor's own.
    pub namespace: String,
    pub volumes: BTreeMap<String, PersistentVolume>,
    /// The volumes whose replacement is under way.
    pub begun: BTreeSet<String>,
    nodes: Vec<Node>,
    agents: Vec<FlexNode>,
    drivers: Vec<FlexDriver>,
    classes: Vec<StorageClass>,
    surveys: BTreeMap<String, Survey>,
}

impl Facts {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let namespace = cluster.own_namespace().await?;
        // The records come first. A volume that is missing later then has one here.
        let records = cluster.list::<ConfigMap>(Some(&namespace)).await?;
        let begun =
            (records.iter().filter_map(Replacement::read)).filter(|own| own.failure.is_none());
        let (volumes, nodes, agents, drivers, classes) = tokio::try_join!(
            cluster.list::<PersistentVolume>(None),
            cluster.list(None),
            cluster.list(None),
            cluster.list(None),
            cluster.list(None)
        )?;
        Ok(Self {
            namespace,
            volumes: volumes
                .into_iter()
                .map(|own| (own.name_any(), own))
                .collect(),
            begun: begun.map(|own| own.volume.name_any()).collect(),
            nodes,
            agents,
            drivers,
            classes,
            surveys: BTreeMap::new(),
        })
    }

    /// Asks the nodes of these volumes about all their volumes' folders.
    pub async fn survey(&mut self, cluster: &Cluster, names: &[&str]) -> Result<(), Error> {
        let home = |volume| Some(plan::home(volume, &self.nodes).ok()?.name_any());
        let named = names.iter().filter_map(|name| self.volumes.get(*name));
        let wanted = BTreeSet::from_iter(
            named
                .filter(|own| plan::foreign_folder(own).is_some())
                .filter_map(home),
        );
        let placed = (self.volumes.values()).filter(|own| Neighbour::of(own).is_some());
        let placed = Vec::from_iter(placed.map(|own| (home(own), own)));
        for agent in self
            .agents
            .iter()
            .filter(|own| wanted.contains(&own.name_any()))
        {
            // A volume whose node is not known may be on any.
            let here = placed
                .iter()
                .filter(|(home, _)| home.is_none() || *home == agent.metadata.name);
            let neighbours = here.filter_map(|(_, volume)| Neighbour::of(volume));
            let neighbours =
                Vec::from_iter(neighbours.chain(self.classes.iter().filter_map(parent_of_class)));
            let folders = Vec::from_iter(neighbours.iter().map(|own| own.folder.clone()));
            let mut reports = BTreeMap::new();
            for part in folders.chunks(MAX_FOLDERS) {
                let query = FlexQuerySpec {
                    folders: part.to_vec(),
                    ..FlexQuerySpec::default()
                };
                reports.append(
                    &mut ask(cluster, std::slice::from_ref(agent), query)
                        .await?
                        .folders,
                );
            }
            // With a part missing, an overlap could go unseen.
            if folders.iter().all(|own| reports.contains_key(own)) {
                self.surveys.insert(
                    agent.name_any(),
                    Survey {
                        neighbours,
                        reports,
                    },
                );
            }
        }
        Ok(())
    }

    pub fn replacement(
        &self,
        claim: &PersistentVolumeClaim,
        old: &PersistentVolume,
    ) -> Result<Replacement, Refusal> {
        if plan::csi_driver(old) == Some(FLEX_CSI_DRIVER) {
            return plan::drop_attach_step(old, claim, &self.drivers);
        }
        plan::foreign_folder(old).ok_or(Refusal::Foreign)?;
        let node = plan::home(old, &self.nodes)?;
        let name = node.name_any();
        let agent = self.agents.iter().filter(|own| own.name_any() == name);
        if !(agent.flat_map(FlexNode::reports))
            .any(|own| own.driver == LOCAL_DRIVER && own.revision.is_some())
        {
            return Err(Refusal::NoDriver(name));
        }
        let survey = self.surveys.get(&name).ok_or(Refusal::Unanswered(name))?;
        plan::take_folder(old, node, survey)
    }
}

/// The folder in which a class of `flexor/local` makes its volumes.
fn parent_of_class(class: &StorageClass) -> Option<Neighbour> {
    let options = class.parameters.as_ref()?;
    (options.get(DRIVER_ATTRIBUTE)?.trim() == LOCAL_DRIVER).then(|| Neighbour {
        owner: format!("storageclass/{}", class.name_any()),
        folder: local_folder(options, ""),
        is_provisioned: false,
    })
}
