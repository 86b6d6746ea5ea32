//! Installs the drivers that are granted to this node. Each driver has its own worker, so that a
//! slow driver cannot block another.

mod context;
mod desired;
mod namespaces;
mod removal;
mod repair;
mod root;
mod stage;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use flexor_api::DriverName;
use tokio::sync::watch;

pub use self::context::{Context, DriverUsers, ProgressByDriver, VolumeTest, VolumeTester};
use self::{
    desired::{Desired, desired_state},
    worker::Worker,
};
use super::catalogue::Offers;
use crate::{cluster::assignment::Assignment, state::installation, support::Task};

/// Returns the installer's main loop. The drivers that are already on the node are listed before
/// this function returns, so that the first status includes all of them.
pub fn run(
    cx: Context,
    mut assignment: watch::Receiver<Assignment>,
    offers: watch::Sender<Offers>,
) -> impl Future<Output = ()> {
    let cx = Arc::new(cx);
    let mut workers: BTreeMap<DriverName, (watch::Sender<Desired>, Task)> = BTreeMap::new();
    let start_worker = {
        let cx = cx.clone();
        move |driver: &DriverName| {
            let (sender, receiver) = watch::channel(Desired::Unknown);
            (
                sender,
                Task::spawn(Worker::new(cx.clone(), driver.clone()).run(receiver)),
            )
        }
    };
    workers.extend(
        found_on_node(&cx)
            .into_iter()
            .map(|driver| (driver.clone(), start_worker(&driver))),
    );
    let mut progress_by_driver = cx.reports.subscribe();
    async move {
        loop {
            {
                let assignment = assignment.borrow_and_update();
                let grants = assignment.node.iter().flat_map(|node| &node.spec.drivers);
                for driver in grants.filter_map(|grant| grant.driver.parse::<DriverName>().ok()) {
                    workers.entry(driver).or_insert_with_key(&start_worker);
                }
                let progress_by_driver = progress_by_driver.borrow_and_update().clone();
                workers.retain(|driver, (desired_sender, _)| {
                    let desired = desired_state(&assignment, driver);
                    let has_work = progress_by_driver.contains_key(driver)
                        || matches!(desired, Desired::Run(_) | Desired::Unreadable { .. });
                    desired_sender
                        .send_if_modified(|old| std::mem::replace(old, desired.clone()) != desired);
                    has_work
                });
                offers.send_replace(desired::offers(&assignment, &progress_by_driver));
            }
            tokio::select! {
                Ok(()) = assignment.changed() => {}
                Ok(()) = progress_by_driver.changed() => {}
                else => return,
            }
        }
    }
}

fn found_on_node(cx: &Context) -> BTreeSet<DriverName> {
    let stored = cx
        .store
        .revisions()
        .unwrap_or_default()
        .into_iter()
        .map(|(_, driver)| driver);
    stored
        .chain(cx.plugin_folder.claimed().unwrap_or_default())
        .chain(installation::drivers(&cx.layout))
        .collect()
}
