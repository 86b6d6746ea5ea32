//! This file checks what a claim and its class ask for, and writes the PersistentVolume for it. It does
//! no I/O.

use flexor_api::{
    Capabilities, DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, FlexDriver, HOME_NODE_ANNOTATION,
    HOSTNAME_LABEL, KEEP_DELETED, MOUNT_CSI_DRIVER, PROVISIONED_BY_ANNOTATION,
    PROVISIONED_FOR_ANNOTATION, VOLUME_FINALIZER, Verb, owner_of,
};
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaimSpec, TopologySelectorTerm},
    storage::v1::StorageClass,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::parameters::{ParameterError, Parameters};
use crate::controller::{
    cache::{Snapshot, Stored},
    objects::{
        Node, SECRET_NAME_ANNOTATION, SECRET_NAMESPACE_ANNOTATION, bytes,
        claim::{self, Claim},
    },
    tasks::{capabilities_on, is_gone},
};

const LISTED_DRIVERS: usize = 20;

/// Why a claim cannot get a volume on any node.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("The StorageClass {0:?} was not found: create it, or name another in a new claim")]
    NoClass(String),
    #[error("In the StorageClass {0}, {1}")]
    Parameters(String, ParameterError),
    #[error(
        "The StorageClass {class} {fault}: set its parameter {DRIVER_ATTRIBUTE} to a driver that can provision. Those are: {able}"
    )]
    Driver {
        class: String,
        fault: String,
        able: String,
    },
    #[error(
        "The driver {0} is being removed, and takes no new claims: see kubectl get flexdrivers"
    )]
    DriverLeaving(String),
    #[error(
        "This namespace has {0} unfinished volumes of deleted claims, and gets no new one until some are cleaned up: see \
         the ProvisioningFailed events in Flexor's namespace"
    )]
    TooManyOrphans(usize),
    #[error(
        "This namespace has {0} claims that keep a released volume by naming it, and gets no new volume until one is \
         deleted or bound: see the VolumeKept events of the PersistentVolumes"
    )]
    TooManyKept(usize),
    #[error(
        "This namespace has {0} kept volumes of deleted claims, and gets no new one until the time of one ends: see kubectl \
         flexor claims"
    )]
    TooManyDeleted(usize),
    #[error("The claim has {0}, which Flexor does not support: create it again without that")]
    Unsupported(&'static str),
    #[error(
        "ReadWriteMany is not possible, since {0}: create the claim again with ReadWriteOnce, or use another class"
    )]
    ManyWriters(&'static str),
    #[error(
        "volumeMode: Block needs a driver that attaches a device, and {0} does not: use Filesystem, or another class"
    )]
    NoDevice(String),
    #[error("The claim {0:?} cannot be cloned, since {1}")]
    Source(String, &'static str),
    #[error("The snapshot {0:?} cannot be restored, since {1}")]
    Snapshot(String, &'static str),
    #[error("The snapshot cannot be taken, since {0}")]
    NoSnapshot(String),
    #[error("No node can make the volume now{0}")]
    NoNode(String),
    #[error("The copy waits, since {0}")]
    Waits(String),
    #[error(transparent)]
    Pause(#[from] flexor_api::InvalidPause),
}

/// Why one node cannot make a volume.
#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("it is not Ready, or has no Ready agent")]
    Unreachable,
    #[error("the driver's provision command is not ready there: see kubectl get flexdrivers")]
    NoDriver,
    #[error("the class's allowedTopologies leave it out")]
    NotAllowed,
    #[error("it does not have the label {0}, which is the topology key")]
    NoLabel(String),
}

pub struct Request<'a> {
    pub name: String,
    pub claim: &'a Claim,
    pub class: &'a StorageClass,
    pub driver: &'a FlexDriver,
    spec: &'a PersistentVolumeClaimSpec,
    parameters: Parameters,
}

impl<'a> Request<'a> {
    /// `name` is that of the future PersistentVolume.
    pub fn check(
        name: String,
        claim: &'a Claim,
        class: &'a StorageClass,
        snapshot: &'a Snapshot,
    ) -> Result<Self, Refusal> {
        let spec = (claim.spec.as_ref()).ok_or(Refusal::Unsupported("no spec"))?;
        let driver = driver_of(class, snapshot)?;
        let (given, mount_options) = (
            class.parameters.clone().unwrap_or_default(),
            class.mount_options.as_deref(),
        );
        let parameters = Parameters::read(given, mount_options.unwrap_or_default(), claim, &name)
            .map_err(|error| Refusal::Parameters(class.name_any(), error))?;
        if claim::request(claim).and_then(bytes).is_none() {
            return Err(Refusal::Unsupported("a size of hundreds of digits"));
        }
        if spec.selector.is_some() {
            return Err(Refusal::Unsupported("a selector"));
        }
        if spec
            .volume_attributes_class_name
            .as_ref()
            .is_some_and(|name| !name.is_empty())
        {
            return Err(Refusal::Unsupported("a volumeAttributesClassName"));
        }
        let request = Self {
            name,
            claim,
            class,
            driver,
            spec,
            parameters,
        };
        if request.has_many_writers() && request.topology_key() == Some(HOSTNAME_LABEL) {
            return Err(Refusal::ManyWriters("the volume is on one node's own disk"));
        }
        Ok(request)
    }

    pub fn pause_seconds(&self) -> Option<u32> {
        self.parameters.pause_seconds
    }

    fn is_block(&self) -> bool {
        self.spec.volume_mode.as_deref() == Some("Block")
    }

    fn has_many_writers(&self) -> bool {
        self.spec
            .access_modes
            .iter()
            .flatten()
            .any(|mode| mode == "ReadWriteMany")
    }

    fn topology_key(&self) -> Option<&str> {
        let key =
            (self.parameters.topology_key.as_deref()).or(self.driver.spec.topology_key.as_deref());
        key.filter(|key| !key.is_empty())
    }

    /// Returns the driver's capabilities on the node, if that node can make the volume.
    pub fn check_node(&self, name: &str, snapshot: &Snapshot) -> Result<Capabilities, Unfit> {
        let node = (snapshot.nodes.get(name))
            .filter(|_| snapshot.is_reachable(name) && !is_gone(name, snapshot))
            .ok_or(Unfit::Unreachable)?;
        let allowed = self.class.allowed_topologies.as_deref().unwrap_or_default();
        if !allowed.is_empty() && !allowed.iter().any(|term| is_in_topology(node, term)) {
            return Err(Unfit::NotAllowed);
        }
        if let Some(key) = self
            .topology_key()
            .filter(|key| !node.labels().contains_key(*key))
        {
            return Err(Unfit::NoLabel(key.to_owned()));
        }
        // A node that is no longer selected keeps the driver only for the volumes that it has.
        let is_selected = (self.driver.spec.node_selector.as_ref())
            .is_none_or(|selector| selector.matches(node.labels()));
        capabilities_on(name, &self.driver.spec.driver, snapshot)
            .filter(|found| is_selected && found.provision)
            .ok_or(Unfit::NoDriver)
    }

    /// Whether a FlexVolume driver attaches is known only from its nodes.
    pub fn check_capabilities(&self, on_node: Capabilities) -> Result<(), Refusal> {
        let FlexDriver { spec, status, .. } = self.driver;
        let attaches = match spec.commands.has(Verb::Mount) || spec.commands.has(Verb::Attach) {
            true => spec.commands.has(Verb::Attach),
            false => {
                (status.as_ref()).is_some_and(|own| own.capabilities.is_some_and(|own| own.attach))
            }
        };
        if self.has_many_writers() && (on_node.attach || attaches) {
            return Err(Refusal::ManyWriters(
                "the driver attaches a disk, which only one node may write to",
            ));
        }
        match self.is_block() && !on_node.attach {
            true => Err(Refusal::NoDevice(self.driver.spec.driver.clone())),
            false => Ok(()),
        }
    }

    /// Returns the PersistentVolume for storage that this node makes. It has all that `delete` needs, because
    /// the class may be gone by then.
    pub fn manifest(&self, node: &Node) -> Value {
        let Self {
            name,
            claim,
            class,
            spec,
            parameters,
            ..
        } = self;
        let policy = class.reclaim_policy.as_deref().unwrap_or("Delete");
        let mut annotations = json!({PROVISIONED_BY_ANNOTATION: FLEX_CSI_DRIVER, PROVISIONED_FOR_ANNOTATION: claim.key()});
        if let Some(secret) = &parameters.provisioner_secret {
            annotations[SECRET_NAMESPACE_ANNOTATION] = json!(secret.namespace);
            annotations[SECRET_NAME_ANNOTATION] = json!(secret.name);
        }
        if let Some(seconds) = parameters.keep_seconds {
            annotations[KEEP_DELETED] = json!(seconds.to_string());
        }
        if let Some(seconds) = parameters.pause_seconds {
            annotations[flexor_api::MAX_PAUSE] = json!(seconds.to_string());
        }
        let is_node_local = self.topology_key() == Some(HOSTNAME_LABEL);
        if is_node_local {
            annotations[HOME_NODE_ANNOTATION] = json!(node.metadata.name);
        }
        // Many writers are refused if the driver attaches.
        let csi_driver = match is_node_local || self.has_many_writers() {
            true => MOUNT_CSI_DRIVER,
            false => FLEX_CSI_DRIVER,
        };
        let affinity = self.topology_key().map(|key| {
            let requirement =
                json!({"key": key, "operator": "In", "values": [node.labels().get(key)]});
            json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}})
        });
        let claim_ref = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "namespace": claim.metadata.namespace,
            "name": claim.metadata.name,
            "uid": claim.metadata.uid,
        });
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {
                "name": name,
                "annotations": annotations,
                "finalizers": Vec::from_iter((policy == "Delete").then_some(VOLUME_FINALIZER)),
            },
            "spec": {
                "accessModes": spec.access_modes.clone().unwrap_or_default(),
                "capacity": {"storage": claim::request(claim)},
                "claimRef": claim_ref,
                "csi": {
                    "driver": csi_driver,
                    "volumeHandle": name,
                    "volumeAttributes": parameters.attributes,
                    "fsType": parameters.fs_type.as_ref().filter(|_| !self.is_block()),
                    "nodePublishSecretRef": parameters.publish_secret,
                    "nodeStageSecretRef": parameters.stage_secret,
                },
                "mountOptions": class.mount_options.clone().filter(|_| !self.is_block()).unwrap_or_default(),
                "nodeAffinity": affinity,
                "persistentVolumeReclaimPolicy": policy,
                "storageClassName": class.name_any(),
                "volumeMode": if self.is_block() { "Block" } else { "Filesystem" },
            },
        })
    }
}

fn driver_of<'a>(class: &StorageClass, snapshot: &'a Snapshot) -> Result<&'a FlexDriver, Refusal> {
    let drivers = || snapshot.drivers.values();
    let can_provision = |driver: &FlexDriver| driver.spec.commands.has(Verb::Provision);
    let name = class
        .parameters
        .as_ref()
        .and_then(|all| all.get(DRIVER_ATTRIBUTE));
    let fault = match name.map(|name| (name.trim(), owner_of(drivers(), name.trim()))) {
        Some((name, Some(driver))) if driver.metadata.deletion_timestamp.is_some() => {
            return Err(Refusal::DriverLeaving(name.to_owned()));
        }
        Some((_, Some(driver))) if can_provision(driver) => return Ok(driver),
        Some((name, Some(_))) => format!("names the driver {name}, which has no provision command"),
        Some((name, None)) if snapshot.drivers.contains_key(name) => {
            format!("names the FlexDriver {name}, and not its spec.driver")
        }
        Some((name, None)) => format!("names the unknown driver {name:?}"),
        None => "names no driver".to_owned(),
    };
    let able = drivers()
        .filter(|driver| can_provision(driver) && driver.metadata.deletion_timestamp.is_none());
    let able: Vec<&str> = able
        .map(|driver| &*driver.spec.driver)
        .take(LISTED_DRIVERS)
        .collect();
    Err(Refusal::Driver {
        class: class.name_any(),
        fault,
        able: if able.is_empty() {
            "none".to_owned()
        } else {
            able.join(", ")
        },
    })
}

fn is_in_topology(node: &Node, term: &TopologySelectorTerm) -> bool {
    let requirements = term.match_label_expressions.as_deref().unwrap_or_default();
    !requirements.is_empty()
        && (requirements.iter()).all(|own| {
            node.labels()
                .get(&own.key)
                .is_some_and(|value| own.values.contains(value))
        })
}
