//! Reads the cluster's classes, volumes and attachments that are Flexor's.

use std::collections::BTreeMap;

use flexor_api::{
    FLEX_CSI_DRIVER, FLEX_CSI_DRIVERS, FlexUse, HOME_NODE_ANNOTATION, HOSTNAME_LABEL, MoveState,
    PROVISIONED_BY_ANNOTATION, hostname_of, was_seen_with,
};
use k8s_openapi::{
    api::{
        core::v1::{Node, PersistentVolume},
        storage::v1::{StorageClass, VolumeAttachment},
    },
    jiff::Timestamp,
};
use kube::ResourceExt;

use crate::{cluster::Cluster, error::Error};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const LOCAL_DRIVER: &str = "flexor/local";

/// The objects that name `flex.flexor.dev` or `mount.flexor.dev`.
#[derive(Default)]
pub struct Storage {
    pub classes: Vec<StorageClass>,
    pub volumes: Vec<PersistentVolume>,
    /// The native `flexVolume` ones, of any driver.
    pub native_volumes: Vec<PersistentVolume>,
    pub attachments: Vec<VolumeAttachment>,
    pub uses: Vec<FlexUse>,
}

impl Storage {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let (classes, volumes, attachments, uses) = tokio::try_join!(
            cluster.list(None),
            cluster.list(None),
            cluster.list(None),
            cluster.list(None)
        )?;
        let mut storage = Self {
            classes,
            native_volumes: vec![],
            volumes,
            attachments,
            uses,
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
                .any(|csi| FLEX_CSI_DRIVERS.contains(&&*csi.driver))
        });
        storage
            .attachments
            .retain(|own| own.spec.attacher == FLEX_CSI_DRIVER);
        Ok(storage)
    }
}

/// Finds the node that has a node-local volume's data.
pub struct Homes<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Homes<'a> {
    pub fn of(nodes: &'a [Node]) -> Self {
        let entry = |node: &'a Node| {
            Some((
                &**node.labels().get(HOSTNAME_LABEL)?,
                node.metadata.name.as_deref()?,
            ))
        };
        Self(nodes.iter().filter_map(entry).collect())
    }

    pub fn node_of(&self, volume: &PersistentVolume) -> Option<String> {
        // The volume names the new node some time before its data is there.
        if let Some(state) = MoveState::of(&volume.metadata).filter(|own| own.phase.is_before_end())
        {
            return Some(state.from);
        }
        if let Some(home) = volume.annotations().get(HOME_NODE_ANNOTATION) {
            return Some(home.clone());
        }
        let hostname = hostname_of(volume.spec.as_ref()?)?;
        Some(self.0.get(hostname).copied().unwrap_or(hostname).to_owned())
    }
}

pub fn attributes(volume: &PersistentVolume) -> BTreeMap<String, String> {
    let attributes =
        (volume.spec.as_ref()).and_then(|spec| spec.csi.as_ref()?.volume_attributes.clone());
    attributes.unwrap_or_default()
}

/// Where `flexor/local` keeps a volume that has these options.
pub fn local_folder(options: &BTreeMap<String, String>, volume: &str) -> String {
    let option = |key: &str| {
        options
            .get(key)
            .map(String::as_str)
            .filter(|own| !own.is_empty())
    };
    let parent = option("path").unwrap_or("/var/lib/flexor-local");
    let name = option("folder").filter(|_| option("adopted") == Some(volume));
    format!(
        "{}/{}",
        parent.trim_end_matches('/'),
        name.unwrap_or(volume)
    )
}

/// Where `flexor/loop` keeps the images of volumes that have these options.
pub fn image_folder(options: &BTreeMap<String, String>) -> String {
    let path = options.get("path").filter(|own| !own.is_empty());
    format!(
        "{}/images",
        path.map_or("/var/lib/flexor-loop", |own| own.trim_end_matches('/'))
    )
}

/// The namespace and the name of the claim that the volume is or was bound to.
pub fn claim_key(volume: &PersistentVolume) -> Option<(&str, &str)> {
    let claim = volume.spec.as_ref()?.claim_ref.as_ref()?;
    claim.namespace.as_deref().zip(claim.name.as_deref())
}

pub fn size_of(volume: &PersistentVolume) -> &str {
    let size = (volume.spec.as_ref()).and_then(|spec| spec.capacity.as_ref()?.get("storage"));
    size.map_or("", |own| &own.0)
}

pub fn bytes_of(volume: &PersistentVolume) -> i64 {
    size_of(volume).parse().map_or(0, flexor_api::Amount::units)
}

pub fn claim_uid(volume: &PersistentVolume) -> Option<&str> {
    volume.spec.as_ref()?.claim_ref.as_ref()?.uid.as_deref()
}

pub fn is_released(volume: &PersistentVolume) -> bool {
    (volume.status.as_ref()).is_some_and(|status| status.phase.as_deref() == Some("Released"))
}

pub fn has_delete_policy(volume: &PersistentVolume) -> bool {
    let policy =
        (volume.spec.as_ref()).and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
    policy == Some("Delete") && volume.annotations().contains_key(PROVISIONED_BY_ANNOTATION)
}

/// Whether the driver's `delete` follows the volume's release. It does not for a restored object.
pub fn deletes_its_storage(volume: &PersistentVolume) -> bool {
    has_delete_policy(volume)
        && claim_uid(volume).is_some_and(|uid| was_seen_with(&volume.metadata, uid))
}

/// When the `delete` of a Released volume may run, if it has to wait. A number that cannot be read keeps it for ever.
pub fn kept_until(volume: &PersistentVolume) -> Option<Timestamp> {
    let released = volume.status.as_ref()?.last_phase_transition_time.as_ref();
    let end = flexor_api::kept_until(&volume.metadata, released).unwrap_or(Some(Timestamp::MAX));
    end.filter(|_| deletes_its_storage(volume))
}
