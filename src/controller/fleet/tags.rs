//! This file resolves each image tag to a digest, so that a revision uses the same image
//! everywhere.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    time::{Duration, Instant},
};

use flexor_api::{FlexDriver, ImageSource, Problem, REVISION_OWNER_LABEL};
use kube::{Client, ResourceExt};
use tokio::task::JoinHandle;

use super::pass::Pass;
use crate::{
    controller::cache::Snapshot,
    drivers::fetch::{FetchError, Reference, Registry, RegistryAuth},
    support::Backoff,
};

/// This annotation on a ControllerRevision records the resolved digests. After a restart, another
/// edit or a rollback, the controller finds the same digest without asking the registry.
pub const DIGESTS_ANNOTATION: &str = "flexor.dev/digests";
pub const RESOLVING: &str = "ResolvingTag";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Digests by image reference, for the references that do not include a digest.
pub type Digests = BTreeMap<String, String>;

pub struct Tags {
    client: Client,
    namespace: String,
    /// The lookup of each FlexDriver, by name. A lookup is valid for one generation of the
    /// FlexDriver.
    lookups: BTreeMap<String, Lookup>,
}

/// A registry lookup. It runs in the background, because a registry may be slow and other drivers
/// must not wait.
struct Lookup {
    generation: (Option<String>, Option<i64>),
    running: Option<JoinHandle<Result<Digests, FetchError>>>,
    outcome: Result<Digests, Problem>,
    next: Instant,
    backoff: Backoff,
    /// The number of failures of the kind that needs a slow retry.
    failures: u32,
}

impl Tags {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            lookups: BTreeMap::new(),
        }
    }

    pub fn forget_deleted_drivers(&mut self, snapshot: &Snapshot) {
        self.lookups
            .retain(|name, _| snapshot.drivers.contains_key(name));
    }

    pub async fn digests(
        &mut self,
        driver: &FlexDriver,
        snapshot: &Snapshot,
        pass: &mut Pass,
    ) -> Result<Digests, Problem> {
        let problem = |error: FetchError| Problem::new(error.reason(), error);
        let (stored, mut digests, mut unknown) =
            (stored_digests(driver, snapshot), Digests::new(), vec![]);
        for image in driver
            .spec
            .sources()
            .filter_map(|source| source.image.as_ref())
        {
            match (
                Reference::parse(&image.reference).map_err(problem)?.digest,
                stored.get(&image.reference),
            ) {
                (Some(_), _) => {}
                (None, Some(digest)) => _ = digests.insert(image.reference.clone(), digest.clone()),
                (None, None) => unknown.push(image.clone()),
            }
        }
        let (name, generation) = (
            driver.name_any(),
            (driver.uid(), driver.metadata.generation),
        );
        self.lookups
            .retain(|own, lookup| *own != name || lookup.generation == generation);
        let Some(first) = unknown.first() else {
            return Ok(digests);
        };
        let lookup = self.lookups.entry(name).or_insert_with(|| Lookup {
            generation,
            running: None,
            outcome: Err(Problem::new(
                RESOLVING,
                format!("Asking the registry for {}", first.reference),
            )),
            next: Instant::now(),
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            failures: 0,
        });
        if let Some(finished) = lookup.running.take_if(|running| running.is_finished())
            && let Ok(outcome) = finished.await
        {
            let retry = outcome.as_ref().err().and_then(FetchError::retry);
            lookup.failures += u32::from(retry.is_some());
            let delay = retry.map_or_else(
                || lookup.backoff.next_delay(),
                |retry| retry.delay(lookup.failures),
            );
            (lookup.outcome, lookup.next) = (outcome.map_err(problem), Instant::now() + delay);
        }
        if lookup.outcome.is_err() {
            if lookup.running.is_none() && lookup.next <= Instant::now() {
                lookup.running = Some(tokio::spawn(resolve(
                    self.client.clone(),
                    self.namespace.clone(),
                    unknown,
                )));
            }
            pass.requeue_at(if lookup.running.is_some() {
                Instant::now() + POLL_INTERVAL
            } else {
                lookup.next
            });
        }
        lookup
            .outcome
            .clone()
            .map(|resolved| digests.into_iter().chain(resolved).collect())
    }
}

fn stored_digests(driver: &FlexDriver, snapshot: &Snapshot) -> Digests {
    let is_own = |labels: &BTreeMap<String, String>| {
        labels.get(REVISION_OWNER_LABEL) == driver.metadata.name.as_ref()
    };
    // A revision that is kept only for an undo must not hold a tag at its old digest.
    let is_retired = |object: &str| {
        driver.status.as_ref().is_some_and(|status| {
            let mut retired = (status.history.iter().skip(1))
                .filter(|own| Some(&own.revision) != status.revision.as_ref());
            retired.any(|own| object.ends_with(&own.revision))
        })
    };
    let own = snapshot.revisions.values().filter(|revision| {
        is_own(revision.labels())
            && !is_retired(&revision.name_any())
            && revision
                .owner_references()
                .iter()
                .all(|owner| Some(&owner.uid) == driver.metadata.uid.as_ref())
    });
    own.filter_map(|revision| {
        serde_json::from_str::<Digests>(revision.annotations().get(DIGESTS_ANNOTATION)?).ok()
    })
    .flatten()
    .collect()
}

async fn resolve(
    client: Client,
    namespace: String,
    images: Vec<ImageSource>,
) -> Result<Digests, FetchError> {
    let mut digests = Digests::new();
    for image in images {
        if let Entry::Vacant(unknown) = digests.entry(image.reference.clone()) {
            let registry = Registry::new(
                &image,
                RegistryAuth::read(&client, &namespace, &image).await?,
                &BTreeMap::new(),
            )?;
            unknown.insert(registry.resolve().await?);
        }
    }
    Ok(digests)
}
