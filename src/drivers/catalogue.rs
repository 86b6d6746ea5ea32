//! Looks up the drivers that this node can use, and checks who may use them.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use flexor_api::{Capabilities, DriverName, FlexDriver, FlexDriverSpec, Verb};
use k8s_openapi::api::core::v1::{Namespace, ObjectReference};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;

use super::store::Store;
use crate::{
    cluster::{ApiError, call},
    host::exec::runner::Runner,
    protocol::{
        driver::{Driver, Observer, Settings},
        open,
    },
    state::{
        layout::Layout,
        volume::{DriverUse, Pinned},
    },
    support::redact::Redactor,
};

/// How long to wait for an unknown or ungranted driver, which may have been applied together with
/// its pod.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(3);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The drivers that the node offers to volumes. `None` until the FlexDrivers have been received
/// from the API server.
pub type Offers = Option<BTreeMap<DriverName, Offer>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// The FlexDriver's name.
    pub resource: String,
    pub uid: Option<String>,
    /// The FlexDriver's spec, without its source.
    pub spec: FlexDriverSpec,
    pub availability: Availability,
    /// Whether the driver is being removed from the node. It then serves only its existing volumes.
    pub is_being_removed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Availability {
    Serving {
        revision: String,
        capabilities: Capabilities,
    },
    Installing,
    Failed(String),
    NotGranted,
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogueError {
    #[error("the agent has not been able to read FlexDrivers yet: see kubectl describe flexnode")]
    NotSynced,
    #[error(
        "unknown driver {driver}: create a FlexDriver with spec.driver: {driver}, or correct the name. The drivers are: {known}"
    )]
    Unknown { driver: DriverName, known: String },
    #[error(
        "{resource} is the name of a FlexDriver, and a volume has to name its driver: set flexor.dev/driver to {meant}"
    )]
    Misnamed {
        resource: DriverName,
        meant: DriverName,
    },
    #[error(
        "the driver {driver} is not on this node: check nodeSelector and the conditions in kubectl describe flexdriver {resource}"
    )]
    NotGranted {
        driver: DriverName,
        resource: String,
    },
    #[error(
        "the driver {driver} is being removed from this node, and takes no new volumes: see kubectl describe flexdriver {resource}"
    )]
    Leaving {
        driver: DriverName,
        resource: String,
    },
    #[error("the driver {driver} is not ready on this node: {cause}")]
    NotReady { driver: DriverName, cause: String },
    #[error(
        "the driver {driver} is closed to inline volumes: use a PersistentVolume, or have an administrator set \
             inlineVolumes on the FlexDriver {resource}"
    )]
    Closed {
        driver: DriverName,
        resource: String,
    },
    #[error(
        "the driver {driver} is closed to inline volumes in the namespace {namespace}: have an administrator widen \
             inlineVolumes.namespaceSelector on the FlexDriver {resource}"
    )]
    NamespaceClosed {
        driver: DriverName,
        resource: String,
        namespace: String,
    },
    #[error(
        "inline volumes of {driver} may not set the option {option:?}: remove it, or have an administrator add it to \
             inlineVolumes.allowedOptions on the FlexDriver {resource}"
    )]
    OptionClosed {
        driver: DriverName,
        resource: String,
        option: String,
    },
    #[error("cannot read the namespace's labels, which inlineVolumes.namespaceSelector needs: {0}")]
    Namespace(ApiError),
}

pub struct Catalogue {
    pub offers: watch::Receiver<Offers>,
    pub store: Store,
    pub runner: Arc<Runner>,
    pub layout: Layout,
    pub node: String,
    /// A client that uses the agent's own ServiceAccount.
    pub client: Client,
}

impl Catalogue {
    async fn offer(&self, driver: &DriverName) -> Result<(Offer, Pinned), CatalogueError> {
        let (mut offers, began) = (self.offers.clone(), tokio::time::Instant::now());
        loop {
            let found = look_up(&offers.borrow_and_update(), driver);
            let Err((error, timeout)) = found else {
                return found.map_err(|(error, _)| error);
            };
            if !matches!(
                tokio::time::timeout_at(began + timeout, offers.changed()).await,
                Ok(Ok(()))
            ) {
                return Err(error);
            }
        }
    }

    /// Returns a reference to the driver's FlexDriver, for use in an event.
    pub fn reference(&self, driver: &DriverName) -> Option<ObjectReference> {
        let Offer { resource, uid, .. } = self.offers.borrow().as_ref()?.get(driver)?.clone();
        let (api_version, kind) = (
            Some(FlexDriver::api_version(&()).into()),
            Some(FlexDriver::kind(&()).into()),
        );
        Some(ObjectReference {
            api_version,
            kind,
            name: Some(resource),
            uid,
            ..Default::default()
        })
    }

    /// Does not wait for a driver that is being installed.
    pub fn serving_revision(&self, driver: &DriverName) -> Option<String> {
        match &self.offers.borrow().as_ref()?.get(driver)?.availability {
            Availability::Serving { revision, .. } => Some(revision.clone()),
            _ => None,
        }
    }

    /// Returns the driver's serving revision.
    pub async fn pin(&self, driver: &DriverName) -> Result<Pinned, CatalogueError> {
        Ok(self.offer(driver).await?.1)
    }

    /// Like [`Self::pin`], but for a volume that is new to the node. Fails if the driver is being
    /// removed.
    pub async fn pin_for_new(&self, driver: &DriverName) -> Result<Pinned, CatalogueError> {
        match self.offer(driver).await? {
            (
                Offer {
                    is_being_removed: true,
                    resource,
                    ..
                },
                _,
            ) => Err(CatalogueError::Leaving {
                driver: driver.clone(),
                resource,
            }),
            (_, pinned) => Ok(pinned),
        }
    }

    pub fn is_made_of_commands(&self, pinned: &Pinned) -> bool {
        self.store.outline(&pinned.revision).commands.are_a_driver()
    }

    pub fn has_command(&self, pinned: &Pinned, verb: Verb) -> bool {
        self.store.outline(&pinned.revision).commands.has(verb)
    }

    /// The FlexDriver's `heal` applies to mounted volumes too. Its default is that of the revision which would be run.
    pub fn heals(&self, driver: &DriverUse) -> bool {
        // With its record, a volume has lost its options.
        let Some(pinned) = &driver.pinned else {
            return false;
        };
        let offers = self.offers.borrow();
        let offer = offers.as_ref().and_then(|all| all.get(&driver.name));
        offer
            .map_or(pinned.heal, |offer| offer.spec.heal)
            .unwrap_or(driver.inputs.is_some())
    }

    /// Checks that a pod in this namespace may run the driver with these options. The driver runs
    /// as root.
    pub async fn admit_inline(
        &self,
        driver: &DriverName,
        namespace: &str,
        options: &[&str],
    ) -> Result<(), CatalogueError> {
        let Offer { resource, spec, .. } = self.offer(driver).await?.0;
        let driver = driver.clone();
        let Some((selector, policy)) = spec
            .inline_volumes
            .and_then(|policy| Some((policy.namespace_selector.clone()?, policy)))
        else {
            return Err(CatalogueError::Closed { driver, resource });
        };
        if !selector.is_empty() {
            let namespaces = Api::<Namespace>::all(self.client.clone());
            if !selector.matches(
                call(namespaces.get_metadata(namespace))
                    .await
                    .map_err(CatalogueError::Namespace)?
                    .labels(),
            ) {
                return Err(CatalogueError::NamespaceClosed {
                    driver,
                    resource,
                    namespace: namespace.to_owned(),
                });
            }
        }
        match options.iter().find(|key| !policy.allows_option(key)) {
            Some(option) => Err(CatalogueError::OptionClosed {
                driver,
                resource,
                option: (*option).to_owned(),
            }),
            None => Ok(()),
        }
    }

    /// Opens the revision that the volume was created with, or the serving revision if that one has
    /// been lost.
    pub async fn open(
        &self,
        driver: &DriverUse,
        lock: PathBuf,
        redactor: Redactor,
        namespace: &str,
        observer: Option<Observer>,
    ) -> Result<Box<dyn Driver>, CatalogueError> {
        let stored = |pinned: Pinned| {
            Some((
                self.store
                    .program(&pinned.revision, &driver.name, &self.runner, &self.layout)?,
                pinned,
            ))
        };
        let lost = || CatalogueError::NotReady {
            driver: driver.name.clone(),
            cause: "its files are being put back".to_owned(),
        };
        let (program, pinned) = match driver.pinned.clone().and_then(stored) {
            Some(found) => found,
            None => stored(self.pin(&driver.name).await?).ok_or_else(lost)?,
        };
        // Prefer the current timeout to the pinned one. If the timeout was raised to let a stuck
        // unmount finish, it must apply to that unmount.
        let timeout = self
            .offers
            .borrow()
            .as_ref()
            .and_then(|all| Some(all.get(&driver.name)?.spec.timeout_seconds));
        let timeout = Duration::from_secs(timeout.unwrap_or(pinned.timeout_seconds).into());
        Ok(open(Settings {
            inputs: driver.inputs.clone(),
            capabilities: pinned.capabilities,
            verify_mount: pinned.verify_mount,
            redactor,
            observer,
            namespace: namespace.to_owned(),
            ..Settings::new(
                driver.name.clone(),
                program,
                &self.layout,
                &self.node,
                timeout,
                lock,
            )
        }))
    }
}

/// Finds the driver's serving revision. Each error comes with how long the caller should wait for
/// it to clear.
fn look_up(
    offers: &Offers,
    driver: &DriverName,
) -> Result<(Offer, Pinned), (CatalogueError, Duration)> {
    let all = offers
        .as_ref()
        .ok_or((CatalogueError::NotSynced, INSTALL_TIMEOUT))?;
    let driver = driver.clone();
    let Some(offer) = all.get(&driver) else {
        if let Some((meant, _)) = all
            .iter()
            .find(|(_, offer)| offer.resource == driver.as_str())
        {
            return Err((
                CatalogueError::Misnamed {
                    resource: driver,
                    meant: meant.clone(),
                },
                Duration::ZERO,
            ));
        }
        let known: Vec<&str> = all.keys().take(20).map(DriverName::as_str).collect();
        let known = if known.is_empty() {
            "none".to_owned()
        } else {
            known.join(", ")
        };
        return Err((CatalogueError::Unknown { driver, known }, ARRIVAL_TIMEOUT));
    };
    let FlexDriverSpec {
        timeout_seconds,
        verify_mount,
        heal,
        ..
    } = offer.spec;
    Err(match offer.availability.clone() {
        Availability::Serving {
            revision,
            capabilities,
        } => {
            return Ok((
                offer.clone(),
                Pinned {
                    revision,
                    capabilities,
                    timeout_seconds,
                    verify_mount,
                    heal,
                },
            ));
        }
        Availability::Installing => (
            CatalogueError::NotReady {
                driver,
                cause: "it is being installed".to_owned(),
            },
            INSTALL_TIMEOUT,
        ),
        Availability::Failed(cause) => (CatalogueError::NotReady { driver, cause }, Duration::ZERO),
        Availability::NotGranted => (
            CatalogueError::NotGranted {
                driver,
                resource: offer.resource.clone(),
            },
            ARRIVAL_TIMEOUT,
        ),
    })
}
