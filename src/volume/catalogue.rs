//! The drivers that this node can use, and who may use them.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, ObjectReference};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;

use super::record::{DriverUse, Pinned};
use crate::{
    api::{Capabilities, DriverName, FlexDriver, FlexDriverSpec},
    cluster::{ApiError, call},
    flex::{
        driver::{Caller, Driver},
        redact::Redactor,
        store::Store,
    },
    host::runner::Runner,
};

/// For a driver that was applied together with its pod.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(3);
const INSTALL_PATIENCE: Duration = Duration::from_secs(30);

/// `None` until the API server has been heard.
pub type Catalogue = Option<BTreeMap<DriverName, Offer>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// The FlexDriver's name.
    pub resource: String,
    pub uid: Option<String>,
    /// Without its source.
    pub spec: FlexDriverSpec,
    pub availability: Availability,
    /// It is being removed from the node, and serves only the volumes that it has.
    pub is_leaving: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Availability {
    Serving { revision: String, capabilities: Capabilities },
    Installing,
    Failed(String),
    NotGranted,
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogueError {
    #[error("the agent has not been able to read FlexDrivers yet: see kubectl describe flexnode")]
    Unheard,
    #[error(
        "unknown driver {driver}: create a FlexDriver with spec.driver: {driver}, or correct the name. The drivers are: {known}"
    )]
    Unknown { driver: DriverName, known: String },
    #[error(
        "{resource} is the name of a FlexDriver, and a volume has to name its driver: set flexor.dev/driver to {meant}"
    )]
    Misnamed { resource: DriverName, meant: DriverName },
    #[error(
        "the driver {driver} is not on this node: check nodeSelector and the conditions in kubectl describe flexdriver {resource}"
    )]
    NotGranted { driver: DriverName, resource: String },
    #[error(
        "the driver {driver} is being removed from this node, and takes no new volumes: see kubectl describe flexdriver {resource}"
    )]
    Leaving { driver: DriverName, resource: String },
    #[error("the driver {driver} is not ready on this node: {cause}")]
    NotReady { driver: DriverName, cause: String },
    #[error(
        "the driver {driver} is closed to inline volumes: use a PersistentVolume, or have an administrator set \
             inlineVolumes on the FlexDriver {resource}"
    )]
    Closed { driver: DriverName, resource: String },
    #[error(
        "the driver {driver} is closed to inline volumes in the namespace {namespace}: have an administrator widen \
             inlineVolumes.namespaceSelector on the FlexDriver {resource}"
    )]
    NamespaceClosed { driver: DriverName, resource: String, namespace: String },
    #[error(
        "inline volumes of {driver} may not set the option {option:?}: remove it, or have an administrator add it to \
             inlineVolumes.allowedOptions on the FlexDriver {resource}"
    )]
    OptionClosed { driver: DriverName, resource: String, option: String },
    #[error("cannot read the namespace's labels, which inlineVolumes.namespaceSelector needs: {0}")]
    Namespace(ApiError),
}

pub struct Drivers {
    pub catalogue: watch::Receiver<Catalogue>,
    pub store: Store,
    pub runner: Arc<Runner>,
    /// The agent's own ServiceAccount.
    pub client: Client,
}

impl Drivers {
    async fn offer(&self, driver: &DriverName) -> Result<(Offer, Pinned), CatalogueError> {
        let (mut catalogue, began) = (self.catalogue.clone(), tokio::time::Instant::now());
        loop {
            let found = look_up(&catalogue.borrow_and_update(), driver);
            let Err((error, patience)) = found else { return found.map_err(|(error, _)| error) };
            if !matches!(tokio::time::timeout_at(began + patience, catalogue.changed()).await, Ok(Ok(()))) {
                return Err(error);
            }
        }
    }

    /// The driver's FlexDriver, for an event.
    pub fn reference(&self, driver: &DriverName) -> Option<ObjectReference> {
        let Offer { resource, uid, .. } = self.catalogue.borrow().as_ref()?.get(driver)?.clone();
        let (api_version, kind) =
            (Some(FlexDriver::api_version(&()).into()), Some(FlexDriver::kind(&()).into()));
        Some(ObjectReference { api_version, kind, name: Some(resource), uid, ..Default::default() })
    }

    /// The revision that serves.
    pub async fn pin(&self, driver: &DriverName) -> Result<Pinned, CatalogueError> {
        Ok(self.offer(driver).await?.1)
    }

    /// Like [`Self::pin`], for a volume that is new to the node.
    pub async fn pin_for_new(&self, driver: &DriverName) -> Result<Pinned, CatalogueError> {
        match self.offer(driver).await? {
            (Offer { is_leaving: true, resource, .. }, _) => {
                Err(CatalogueError::Leaving { driver: driver.clone(), resource })
            }
            (_, pinned) => Ok(pinned),
        }
    }

    /// Whether a pod in this namespace may have the driver run, as root, with these options.
    pub async fn admit_inline(
        &self,
        driver: &DriverName,
        namespace: &str,
        options: &[&str],
    ) -> Result<(), CatalogueError> {
        let Offer { resource, spec, .. } = self.offer(driver).await?.0;
        let driver = driver.clone();
        let Some((selector, policy)) =
            spec.inline_volumes.and_then(|policy| Some((policy.namespace_selector.clone()?, policy)))
        else {
            return Err(CatalogueError::Closed { driver, resource });
        };
        if !selector.is_empty() {
            let namespaces = Api::<Namespace>::all(self.client.clone());
            if !selector.matches(
                call(namespaces.get_metadata(namespace)).await.map_err(CatalogueError::Namespace)?.labels(),
            ) {
                return Err(CatalogueError::NamespaceClosed {
                    driver,
                    resource,
                    namespace: namespace.to_owned(),
                });
            }
        }
        match options.iter().find(|key| !policy.allows_option(key)) {
            Some(option) => {
                Err(CatalogueError::OptionClosed { driver, resource, option: (*option).to_owned() })
            }
            None => Ok(()),
        }
    }

    /// Calls the revision that the volume was made with, or the serving one if that has been lost.
    pub async fn caller(
        &self,
        driver: &DriverUse,
        lock: PathBuf,
        redactor: Redactor,
        namespace: &str,
    ) -> Result<Caller, CatalogueError> {
        let stored = |pinned: Pinned| {
            Some((self.store.program(&pinned.revision, &driver.name, &self.runner)?, pinned))
        };
        let lost = || CatalogueError::NotReady {
            driver: driver.name.clone(),
            cause: "its file is being put back".to_owned(),
        };
        let ((executable, runner), pinned) = match driver.pinned.clone().and_then(stored) {
            Some(found) => found,
            None => stored(self.pin(&driver.name).await?).ok_or_else(lost)?,
        };
        // A timeout that was raised to let a stuck unmount finish must apply to it.
        let timeout = self
            .catalogue
            .borrow()
            .as_ref()
            .and_then(|all| Some(all.get(&driver.name)?.spec.timeout_seconds));
        let driver = Driver {
            name: driver.name.clone(),
            executable,
            capabilities: pinned.capabilities,
            timeout: Duration::from_secs(timeout.unwrap_or(pinned.timeout_seconds).into()),
            verify_mount: pinned.verify_mount,
            runner,
            observer: None,
        };
        Ok(Caller { driver, lock, redactor, namespace: namespace.to_owned() })
    }
}

/// An error comes with how long it is worth waiting for it to pass.
fn look_up(
    catalogue: &Catalogue,
    driver: &DriverName,
) -> Result<(Offer, Pinned), (CatalogueError, Duration)> {
    let all = catalogue.as_ref().ok_or((CatalogueError::Unheard, INSTALL_PATIENCE))?;
    let driver = driver.clone();
    let Some(offer) = all.get(&driver) else {
        if let Some((meant, _)) = all.iter().find(|(_, offer)| offer.resource == driver.as_str()) {
            return Err((
                CatalogueError::Misnamed { resource: driver, meant: meant.clone() },
                Duration::ZERO,
            ));
        }
        let known: Vec<&str> = all.keys().take(20).map(DriverName::as_str).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err((CatalogueError::Unknown { driver, known }, ARRIVAL_PATIENCE));
    };
    let FlexDriverSpec { timeout_seconds, verify_mount, .. } = offer.spec;
    Err(match offer.availability.clone() {
        Availability::Serving { revision, capabilities } => {
            return Ok((offer.clone(), Pinned { revision, capabilities, timeout_seconds, verify_mount }));
        }
        Availability::Installing => {
            (CatalogueError::NotReady { driver, cause: "it is being installed".to_owned() }, INSTALL_PATIENCE)
        }
        Availability::Failed(cause) => (CatalogueError::NotReady { driver, cause }, Duration::ZERO),
        Availability::NotGranted => {
            (CatalogueError::NotGranted { driver, resource: offer.resource.clone() }, ARRIVAL_PATIENCE)
        }
    })
}
