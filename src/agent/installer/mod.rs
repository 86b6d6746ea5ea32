//! Installing the granted drivers, one worker for each, so that none can hold up another.

mod installation;
mod namespaces;
mod removal;
mod repair;
mod stage;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kube::{Client, ResourceExt};
use tokio::sync::watch;

use self::{repair::Policy, worker::Worker};
use super::assignment::Assignment;
use crate::{
    api::{DeletionPolicy, DriverName, DriverReport, FlexDriver, Problem, owner_of},
    cluster::pods::Pods,
    flex::{
        plugin_folder::PluginFolder,
        shim::{NodeFacts, Rules},
        store::Store,
    },
    host::runner::Runner,
    support::Task,
    volume::{
        Volumes,
        catalogue::{Availability, Catalogue, Offer},
    },
};

pub struct Installer {
    pub client: Client,
    /// Flexor's own, which holds the revisions.
    pub namespace: String,
    pub store: Store,
    pub plugin_folder: PluginFolder,
    pub runner: Arc<Runner>,
    pub volumes: Arc<Volumes>,
    pub pods: Pods,
    pub facts: NodeFacts,
    pub reports: watch::Sender<Progresses>,
}

/// Each driver that is granted, or of which something is still on the node.
pub type Progresses = BTreeMap<DriverName, Progress>;

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// `None` until there is a verdict.
    pub report: Option<DriverReport>,
    availability: Availability,
}

/// What the cluster wants of one driver on this node.
#[derive(Clone, Debug, Default, PartialEq)]
enum Wish {
    /// The API server has not said. What is installed is kept in repair.
    #[default]
    Unknown,
    Run(Order),
    /// The FlexDriver cannot be decoded, as when it is from a newer release. What is installed stays.
    Unreadable {
        resource: String,
        revision: String,
        problem: Problem,
    },
    /// `retain` is `None` when the FlexDriver has gone, and only the node remembers its policy.
    Remove {
        retain: Option<bool>,
    },
}

#[derive(Clone, Debug, PartialEq)]
struct Order {
    resource: String,
    revision: String,
    timeout: Duration,
    probe_period: Duration,
    retain: bool,
    policy: Box<Policy>,
}

impl Installer {
    /// Lists what is on the node before it returns, so that the first status leaves nothing out.
    pub fn run(
        self,
        mut assignment: watch::Receiver<Assignment>,
        offers: watch::Sender<Catalogue>,
    ) -> impl Future<Output = ()> {
        let installer = Arc::new(self);
        let mut workers: BTreeMap<DriverName, (watch::Sender<Wish>, Task)> = BTreeMap::new();
        let hire = {
            let installer = installer.clone();
            move |driver: &DriverName| {
                let (sender, wishes) = watch::channel(Wish::Unknown);
                (sender, Task::spawn(Worker::new(installer.clone(), driver.clone()).run(wishes)))
            }
        };
        workers.extend(installer.found_on_node().into_iter().map(|driver| (driver.clone(), hire(&driver))));
        let mut progresses = installer.reports.subscribe();
        async move {
            loop {
                {
                    let assignment = assignment.borrow_and_update();
                    let grants = assignment.node.iter().flat_map(|node| &node.spec.drivers);
                    for driver in grants.filter_map(|grant| grant.driver.parse::<DriverName>().ok()) {
                        workers.entry(driver).or_insert_with_key(&hire);
                    }
                    let progresses = progresses.borrow_and_update().clone();
                    workers.retain(|driver, (wishes, _)| {
                        let wish = wish(&assignment, driver);
                        let has_work = progresses.contains_key(driver)
                            || matches!(wish, Wish::Run(_) | Wish::Unreadable { .. });
                        wishes.send_if_modified(|old| std::mem::replace(old, wish.clone()) != wish);
                        has_work
                    });
                    offers.send_replace(catalogue(&assignment, &progresses));
                }
                tokio::select! {
                    Ok(()) = assignment.changed() => {}
                    Ok(()) = progresses.changed() => {}
                    else => return,
                }
            }
        }
    }

    fn found_on_node(&self) -> BTreeSet<DriverName> {
        let stored = self.store.revisions().unwrap_or_default().into_iter().map(|(_, driver)| driver);
        stored.chain(self.plugin_folder.claimed().unwrap_or_default()).chain(self.installations()).collect()
    }
}

fn wish(assignment: &Assignment, driver: &DriverName) -> Wish {
    let (Some(node), Some(drivers)) = (&assignment.node, &assignment.drivers) else { return Wish::Unknown };
    let retains = |declared: &FlexDriver| declared.spec.deletion_policy == DeletionPolicy::Retain;
    match node.spec.drivers.iter().find(|grant| grant.driver == driver.as_str()) {
        Some(grant) => {
            // The two watches are not in step, so the FlexDriver may follow its grant by a moment.
            let Some(declared @ FlexDriver { spec, .. }) = drivers.get(&grant.name) else {
                return Wish::Unknown;
            };
            if let Some(problem) = spec.decode_problem().filter(|_| !spec.is_usable()) {
                return Wish::Unreadable {
                    resource: grant.name.clone(),
                    revision: grant.revision.clone(),
                    problem,
                };
            }
            let rules = Rules {
                resource: grant.name.clone(),
                timeout_seconds: spec.timeout_seconds,
                verify_mount: spec.verify_mount,
                inline_volumes: spec.inline_volumes.clone(),
                namespaces: None,
            };
            Wish::Run(Order {
                resource: grant.name.clone(),
                revision: grant.revision.clone(),
                timeout: spec.timeout(),
                probe_period: Duration::from_secs(spec.probe_period_seconds.into()),
                retain: retains(declared),
                policy: Box::new(Policy { existing_file: spec.existing_file, rules }),
            })
        }
        None => {
            let declared = owner_of(drivers.values(), driver.as_str());
            Wish::Remove {
                retain: declared
                    .filter(|declared| declared.spec.is_usable())
                    .map(|declared| retains(declared) && declared.metadata.deletion_timestamp.is_some()),
            }
        }
    }
}

fn catalogue(assignment: &Assignment, progresses: &Progresses) -> Catalogue {
    let drivers = assignment.drivers.as_ref()?;
    let offer = |name: &str| {
        let (driver, declared): (DriverName, _) = (name.parse().ok()?, owner_of(drivers.values(), name)?);
        let wish = wish(assignment, &driver);
        let availability = progresses
            .get(&driver)
            .map_or(Availability::NotGranted, |progress| progress.availability.clone());
        let is_leaving =
            declared.metadata.deletion_timestamp.is_some() || matches!(wish, Wish::Remove { .. });
        Some((
            driver,
            Offer {
                resource: declared.name_any(),
                uid: declared.uid(),
                spec: declared.spec.clone(),
                availability,
                is_leaving,
            },
        ))
    };
    Some(drivers.values().filter_map(|declared| offer(&declared.spec.driver)).collect())
}
