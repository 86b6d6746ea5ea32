//! Computes this node's FlexNode status, and writes it only when it has changed.

use std::{sync::Arc, time::Duration};

use flexor_api::{
    AGENT_UNREACHABLE, Condition, DriverReport, FlexNode, FlexNodeStatus, KubeletPaths,
    NodeVolumes, Problem, VOLUMES_HEALTHY,
};
use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::{
    cluster::{self, assignment::Assignment, pod_store::PodStore},
    csi::Registered,
    drivers::installer::ProgressByDriver,
    host::exec::runner::Isolation,
    support::{Backoff, sleep_until},
    volumes::{Volumes, request::Plugin},
};

/// How long the agent may take to become ready after a restart. The previous status is kept during
/// this time, so that a restart causes no write.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// A short delay, so that changes that arrive together are sent in one write.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(10);

pub type Registrations = Vec<(Plugin, watch::Receiver<Registered>)>;

pub struct Reporter {
    pub client: Client,
    pub paths: KubeletPaths,
    pub isolation: Isolation,
    pub assignment: watch::Receiver<Assignment>,
    pub reports: watch::Receiver<ProgressByDriver>,
    pub registrations: Registrations,
    pub pods: PodStore,
    pub volumes: Arc<Volumes>,
    pub summary: watch::Receiver<Option<NodeVolumes>>,
}

pub fn registration(registrations: &Registrations) -> Result<(), Problem> {
    registrations.iter().try_for_each(|(plugin, registered)| {
        let problem = |cause| {
            Problem::new(
                "NotRegistered",
                format!(
                    "{} is not registered with the kubelet: {cause}",
                    plugin.name()
                ),
            )
        };
        registered.borrow().clone().map_err(problem)
    })
}

fn volume_health(volumes: &NodeVolumes) -> Result<Problem, Problem> {
    let names = Vec::from_iter(volumes.first_unhealthy.iter().map(|own| {
        format!(
            "{}/{}/{} is {}",
            own.namespace, own.pod, own.volume, own.state
        )
    }));
    let more = match (volumes.unhealthy as usize).saturating_sub(names.len()) {
        0 => String::new(),
        more => format!(", and {more} more are unhealthy"),
    };
    match volumes.unhealthy {
        0 => Ok(Problem::new("Healthy", "")),
        _ => Err(Problem::new(
            "Unhealthy",
            format!("{}{more}", names.join(", ")),
        )),
    }
}

impl Reporter {
    pub async fn run(mut self) {
        let api = Api::<FlexNode>::all(self.client.clone());
        let settled = tokio::time::Instant::now() + STARTUP_GRACE_PERIOD;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
        let (mut last_written, mut last_lists) = (None::<FlexNode>, 0);
        loop {
            let is_starting = tokio::time::Instant::now() < settled;
            let (seen, lists) = {
                let assignment = self.assignment.borrow_and_update();
                (assignment.node.clone(), assignment.node_lists)
            };
            // After a restore of etcd, a higher version is from the history that was undone.
            last_written.take_if(|_| std::mem::replace(&mut last_lists, lists) != lists);
            // The watch may not have delivered this agent's own last write yet.
            let is_ahead = |written: &FlexNode| {
                seen.as_ref()
                    .is_some_and(|seen| cluster::is_newer(written, seen))
            };
            if let Some(node) = last_written.take().filter(is_ahead).or(seen) {
                let status = self.status(&node, is_starting);
                if node.status.as_ref() == Some(&status) {
                    last_written = Some(node);
                } else {
                    match cluster::replace_status(&api, &node.name_any(), &status).await {
                        Ok(written) => last_written = Some(written),
                        Err(error) => {
                            tracing::warn!(%error, "cannot write this node's status");
                            backoff.wait().await;
                            continue;
                        }
                    }
                    backoff.reset();
                }
            }
            self.changed(is_starting.then_some(settled)).await;
            tokio::time::sleep(DEBOUNCE_DELAY).await;
        }
    }

    async fn changed(&mut self, moment: Option<tokio::time::Instant>) {
        let registrations = self
            .registrations
            .iter_mut()
            .map(|(_, registered)| registered.changed().map(drop).boxed());
        tokio::select! {
            Ok(()) = self.assignment.changed() => {}
            Ok(()) = self.reports.changed() => {}
            Ok(()) = self.summary.changed() => {}
            () = self.pods.changed() => {}
            _ = futures::future::select_all(registrations.chain([std::future::pending().boxed()])) => {}
            () = sleep_until(moment.map(Into::into)) => {}
        }
    }

    fn status(&self, node: &FlexNode, is_starting: bool) -> FlexNodeStatus {
        let earlier = node.status.clone().unwrap_or_default();
        let drivers = self.drivers(node);
        let is_ready = |name: &str| {
            drivers
                .iter()
                .any(|report| report.name == name && report.ready)
        };
        let ready_drivers = node
            .spec
            .drivers
            .iter()
            .filter(|grant| is_ready(&grant.name))
            .count();
        // The conditions have no observed generation. Each grant increases the generation, but
        // these conditions do not depend on the spec.
        let condition = |kind, result: Result<Problem, Problem>| {
            Condition::new(
                kind,
                result.is_ok(),
                result.unwrap_or_else(|problem| problem),
                None,
                Timestamp::now(),
            )
            .keep_transition_time(&earlier.conditions)
        };
        let readiness = self.readiness();
        let ready = match earlier.conditions.iter().find(|old| old.kind == "Ready") {
            Some(old) if is_starting && readiness.is_err() => old.clone(),
            // The controller sets this reason and also clears it, because it sees problems that the
            // agent cannot, such as a stopped kubelet.
            Some(old) if old.reason == AGENT_UNREACHABLE && readiness.is_ok() && !is_starting => {
                old.clone()
            }
            _ => condition("Ready", readiness),
        };
        let newer = self.volumes.newer_records();
        let records = newer.first().map(|first| {
            let message = format!(
                "{} records, such as {}, are from a newer Flexor and are left untouched: upgrade the agent",
                newer.len(),
                first.display()
            );
            condition("RecordsReadable", Err(Problem::new("NewerFormat", message)))
        });
        // After a restart, live volumes count as stale until the API server has answered, and faults have to be found again.
        let volumes = (earlier.volumes.clone().filter(|_| is_starting))
            .or_else(|| self.summary.borrow().clone());
        let health = volumes
            .as_ref()
            .map(|volumes| condition(VOLUMES_HEALTHY, volume_health(volumes)));
        FlexNodeStatus {
            volumes,
            local_volumes: earlier.local_volumes,
            agent_version: env!("CARGO_PKG_VERSION").to_owned(),
            kubelet: self.paths.clone(),
            driver_isolation: format!("{:?}", self.isolation),
            ready_drivers: format!("{ready_drivers}/{}", node.spec.drivers.len()),
            conditions: [ready].into_iter().chain(health).chain(records).collect(),
            drivers,
        }
    }

    /// Returns each driver's report. A driver that has no result yet keeps its previous report,
    /// which names the revision that it describes.
    fn drivers(&self, node: &FlexNode) -> Vec<DriverReport> {
        let progress_by_driver = self.reports.borrow();
        let earlier = |driver: &str| {
            node.reports()
                .iter()
                .find(|report| report.driver == driver)
                .cloned()
        };
        progress_by_driver
            .iter()
            .filter_map(|(driver, progress)| {
                progress.report.clone().or_else(|| earlier(driver.as_str()))
            })
            .collect()
    }

    fn readiness(&self) -> Result<Problem, Problem> {
        registration(&self.registrations)?;
        match self.pods.health() {
            Some(Ok(())) => Ok(Problem::new(
                "Serving",
                "The CSI drivers are registered, and the node's pods can be read",
            )),
            Some(Err(error)) => Err(Problem::new("PodsUnreadable", error)),
            None => Err(Problem::new(
                "PodsUnreadable",
                "The API server has not listed the node's pods yet",
            )),
        }
    }
}
