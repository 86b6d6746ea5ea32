//! Reads all that `kubectl flexor doctor` judges.

use flexor_api::{FlexDriver, FlexNode, FlexQuerySpec};
use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::{Namespace, Node},
        storage::v1::{CSIDriver, CSINode},
    },
    jiff::Timestamp,
};
use kube::api::{ApiResource, GroupVersionKind};

use crate::{
    ask::ask,
    cluster::Cluster,
    error::Error,
    snapshots::{self, LocalSnapshot},
    storage::Storage,
};

pub const CONFINEMENT: &str = "flexor-agent-confinement";

#[derive(Default)]
pub struct Facts {
    pub now: Timestamp,
    pub namespace: String,
    pub agents: Option<DaemonSet>,
    pub controller: Option<Deployment>,
    pub lease: Option<Lease>,
    pub csi_drivers: Vec<CSIDriver>,
    pub csi_nodes: Vec<CSINode>,
    pub nodes: Vec<FlexNode>,
    pub machines: Vec<Node>,
    /// The nodes that do not answer a query, each with the cause.
    pub unanswered: Vec<(String, String)>,
    pub is_confined: bool,
    pub has_live_policy: bool,
    pub namespaces: Vec<Namespace>,
    pub drivers: Vec<FlexDriver>,
    pub storage: Storage,
    pub snapshots: Vec<LocalSnapshot>,
}

impl Facts {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let namespace = cluster.own_namespace().await?;
        let (own, nodes) = (Some(&*namespace), cluster.list::<FlexNode>(None).await?);
        let with_agents =
            Vec::from_iter(nodes.iter().filter(|node| node.status.is_some()).cloned());
        // No volume is in this namespace, so the answers only show who is there.
        let query = FlexQuerySpec {
            namespace: Some("-".to_owned()),
            ..Default::default()
        };
        let unanswered = match ask(cluster, &with_agents, query).await {
            Ok(answers) => answers.unanswered.into_iter().collect(),
            Err(error @ Error::NotInstalled(_)) => vec![("all".to_owned(), error.to_string())],
            Err(error) => return Err(error),
        };
        Ok(Self {
            agents: cluster.find(own, "flexor-agent").await?,
            controller: cluster.find(own, "flexor-controller").await?,
            csi_drivers: cluster.list(None).await?,
            csi_nodes: cluster.list(None).await?,
            is_confined: cluster
                .find::<ValidatingAdmissionPolicy>(None, CONFINEMENT)
                .await?
                .is_some()
                && cluster
                    .find::<ValidatingAdmissionPolicyBinding>(None, CONFINEMENT)
                    .await?
                    .is_some(),
            has_live_policy: has_live_policy(cluster).await?,
            namespaces: cluster.list(None).await?,
            drivers: cluster.list(None).await?,
            storage: Storage::read(cluster).await?,
            snapshots: snapshots::list(cluster).await?,
            machines: cluster.list(None).await?,
            // These two come last, since the Lease is compared with the time.
            lease: cluster.find(own, "flexor-controller").await?,
            now: Timestamp::now(),
            namespace,
            nodes,
            unanswered,
        })
    }
}

async fn has_live_policy(cluster: &Cluster) -> Result<bool, Error> {
    for version in ["v1", "v1beta1"] {
        let kind = GroupVersionKind::gvk(
            "admissionregistration.k8s.io",
            version,
            "MutatingAdmissionPolicy",
        );
        match cluster
            .call(
                cluster
                    .api(&ApiResource::from_gvk(&kind), None)
                    .get("flexor-live"),
            )
            .await
        {
            Err(error) if error.is_not_found() => {}
            found => return found.map(|_| true),
        }
    }
    Ok(false)
}
