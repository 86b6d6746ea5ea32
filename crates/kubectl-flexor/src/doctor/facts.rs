//! Reads all that `kubectl flexor doctor` judges.

use flexor_api::{FLEX_CSI_DRIVER, FlexDriver, FlexNode, FlexQuerySpec};
use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::{Namespace, PersistentVolume},
        storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment},
    },
    jiff::Timestamp,
};
use kube::api::{ApiResource, GroupVersionKind};

use crate::{ask::ask, cluster::Cluster, error::Error};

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
    /// The nodes that do not answer a query, each with the cause.
    pub unanswered: Vec<(String, String)>,
    pub is_confined: bool,
    pub has_live_policy: bool,
    pub namespaces: Vec<Namespace>,
    pub drivers: Vec<FlexDriver>,
    pub storage: Storage,
}

/// The objects that name `flex.flexor.dev`.
#[derive(Default)]
pub struct Storage {
    pub classes: Vec<StorageClass>,
    pub volumes: Vec<PersistentVolume>,
    /// The native `flexVolume` ones, of any driver.
    pub native_volumes: Vec<PersistentVolume>,
    pub attachments: Vec<VolumeAttachment>,
}

impl Storage {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let (classes, volumes, attachments) =
            tokio::try_join!(cluster.list(None), cluster.list(None), cluster.list(None))?;
        let mut storage = Self {
            classes,
            native_volumes: vec![],
            volumes,
            attachments,
        };
        let is_native = |own: &mut PersistentVolume| {
            own.spec
                .as_ref()
                .is_some_and(|spec| spec.flex_volume.is_some())
        };
        storage.native_volumes = storage.volumes.extract_if(.., is_native).collect();
        storage
            .classes
            .retain(|own| own.provisioner == FLEX_CSI_DRIVER);
        storage.volumes.retain(|own| {
            own.spec
                .iter()
                .flat_map(|spec| &spec.csi)
                .any(|csi| csi.driver == FLEX_CSI_DRIVER)
        });
        storage
            .attachments
            .retain(|own| own.spec.attacher == FLEX_CSI_DRIVER);
        Ok(storage)
    }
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
