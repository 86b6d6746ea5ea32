//! Finds the CSI volumes whose drivers get a Secret. A PersistentVolume can name it for a pod of any namespace.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{DRIVER_ATTRIBUTE, FLEX_CSI_DRIVERS, FlexDriver, SecretName, Verb, owner_of};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Volume};
use kube::ResourceExt;

use super::uses::{Object, Uses};
use crate::{cluster::Cluster, error::Error, pods};

/// A CSI volume whose driver gets the Secret.
#[derive(Clone)]
struct Login {
    /// The name under which the agent lists it.
    volume: String,
    /// `None` if the CSI driver is not Flexor's.
    driver: Option<String>,
}

#[derive(Default)]
pub struct Logins {
    namespace: String,
    secret: Option<String>,
    /// By the claim's namespace and name.
    claims: BTreeMap<(String, String), Login>,
    drivers: Vec<FlexDriver>,
}

fn login(volume: &str, csi_driver: &str, attributes: Option<&BTreeMap<String, String>>) -> Login {
    let driver = attributes
        .and_then(|all| all.get(DRIVER_ATTRIBUTE))
        .filter(|_| FLEX_CSI_DRIVERS.contains(&csi_driver));
    Login {
        volume: volume.to_owned(),
        driver: driver.map(|name| name.trim().to_owned()),
    }
}

impl Logins {
    pub async fn read(cluster: &Cluster, object: &Object) -> Result<Self, Error> {
        if !object.is_secret {
            return Ok(Self::default());
        }
        let (volumes, drivers) =
            tokio::try_join!(cluster.list::<PersistentVolume>(None), cluster.list(None))?;
        let of_claim = |volume: &PersistentVolume| {
            let spec = volume.spec.as_ref()?;
            let (csi, claim) = (spec.csi.as_ref()?, spec.claim_ref.clone()?);
            let secret = SecretName::of_mount(csi)?;
            let is_named = secret.namespace == cluster.namespace && secret.name == object.name;
            let login = login(
                &volume.name_any(),
                &csi.driver,
                csi.volume_attributes.as_ref(),
            );
            is_named.then_some(((claim.namespace?, claim.name?), login))
        };
        Ok(Self {
            namespace: cluster.namespace.clone(),
            secret: Some(object.name.clone()),
            claims: volumes.iter().filter_map(of_claim).collect(),
            drivers,
        })
    }

    /// The namespaces whose claims have the Secret.
    pub fn namespaces(&self) -> BTreeSet<&str> {
        self.claims
            .keys()
            .map(|(namespace, _)| &**namespace)
            .collect()
    }

    fn find(&self, pod: &Pod, volume: &Volume) -> Option<Login> {
        let namespace = pod.namespace()?;
        if let Some(csi) = &volume.csi {
            let is_named = namespace == self.namespace
                && Some(&csi.node_publish_secret_ref.as_ref()?.name) == self.secret.as_ref();
            return is_named
                .then(|| login(&volume.name, &csi.driver, csi.volume_attributes.as_ref()));
        }
        let claim = pods::claim_of(pod, volume)?;
        self.claims.get(&(namespace, claim)).cloned()
    }

    pub fn add_uses(&self, pod: &Pod, uses: &mut Uses) {
        for Login { volume, driver } in pods::volumes(pod)
            .filter(|own| uses.mounted.contains(&own.name))
            .filter_map(|own| self.find(pod, own))
        {
            let driver = driver.and_then(|name| owner_of(&self.drivers, &name));
            let has = |verb| driver.is_some_and(|driver| driver.spec.commands.has(verb));
            if has(Verb::Refresh) || has(Verb::Mount) {
                uses.live_volumes.push(volume.clone());
            }
            if !has(Verb::Refresh) {
                uses.not_live.push(format!("for the volume {volume:?}, whose driver has no refresh command, and may read it only at the mount"));
            }
        }
    }
}
