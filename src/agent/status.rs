//! This node's FlexNode status, written only when it has changed.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use super::{assignment::Assignment, installer::Progresses, operations::Results};
use crate::{
    api::{AGENT_UNREACHABLE, Condition, DriverReport, FlexNode, FlexNodeStatus, KubeletPaths, Problem},
    cluster::{self, pods::Pods},
    csi::Registered,
    host::runner::Isolation,
    support::{Backoff, sleep_until},
    volume::{Volumes, request::Plugin},
};

/// What a restart takes to settle. The status of before stands meanwhile, so that a restart writes nothing.
const START_UP: Duration = Duration::from_secs(10);
/// Lets changes that come together go out together.
const GATHER: Duration = Duration::from_millis(10);

pub type Registrations = Vec<(Plugin, watch::Receiver<Registered>)>;

pub struct Reporter {
    pub client: Client,
    pub paths: KubeletPaths,
    pub isolation: Isolation,
    pub assignment: watch::Receiver<Assignment>,
    pub reports: watch::Receiver<Progresses>,
    pub results: watch::Receiver<Results>,
    pub registrations: Registrations,
    pub pods: Pods,
    pub volumes: Arc<Volumes>,
}

pub fn registration(registrations: &Registrations) -> Result<(), Problem> {
    registrations.iter().try_for_each(|(plugin, registered)| {
        let problem = |cause| {
            Problem::new(
                "NotRegistered",
                format!("{} is not registered with the kubelet: {cause}", plugin.name()),
            )
        };
        registered.borrow().clone().map_err(problem)
    })
}

impl Reporter {
    pub async fn run(mut self) {
        let api = Api::<FlexNode>::all(self.client.clone());
        let settled = tokio::time::Instant::now() + START_UP;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
        let mut last_written: Option<FlexNode> = None;
        loop {
            let is_starting = tokio::time::Instant::now() < settled;
            let seen = self.assignment.borrow_and_update().node.clone();
            // The watch may not have delivered this agent's own last write yet.
            let is_ahead =
                |written: &FlexNode| seen.as_ref().is_some_and(|seen| cluster::is_newer(written, seen));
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
            tokio::time::sleep(GATHER).await;
        }
    }

    async fn changed(&mut self, moment: Option<tokio::time::Instant>) {
        let registrations =
            self.registrations.iter_mut().map(|(_, registered)| registered.changed().map(drop).boxed());
        tokio::select! {
            Ok(()) = self.assignment.changed() => {}
            Ok(()) = self.reports.changed() => {}
            Ok(()) = self.results.changed() => {}
            () = self.pods.changed() => {}
            _ = futures::future::select_all(registrations.chain([std::future::pending().boxed()])) => {}
            () = sleep_until(moment.map(Into::into)) => {}
        }
    }

    fn status(&self, node: &FlexNode, is_starting: bool) -> FlexNodeStatus {
        let earlier = node.status.clone().unwrap_or_default();
        let drivers = self.drivers(node);
        let results = self.results.borrow();
        let operations = node
            .spec
            .operations
            .iter()
            .filter_map(|operation| results.get(&operation.id).or(node.result_of(&operation.id)));
        let is_ready = |name: &str| drivers.iter().any(|report| report.name == name && report.ready);
        let ready_drivers = node.spec.drivers.iter().filter(|grant| is_ready(&grant.name)).count();
        // With no generation: each grant raises it, and these conditions do not depend on the spec.
        let condition = |kind, verdict: Result<Problem, Problem>| {
            Condition::new(
                kind,
                verdict.is_ok(),
                verdict.unwrap_or_else(|problem| problem),
                None,
                Timestamp::now(),
            )
            .following(&earlier.conditions)
        };
        let readiness = self.readiness();
        let ready = match earlier.conditions.iter().find(|old| old.kind == "Ready") {
            Some(old) if is_starting && readiness.is_err() => old.clone(),
            // The controller sees what this agent cannot, such as a kubelet that has stopped, and takes it back itself.
            Some(old) if old.reason == AGENT_UNREACHABLE && readiness.is_ok() && !is_starting => old.clone(),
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
        FlexNodeStatus {
            agent_version: env!("CARGO_PKG_VERSION").to_owned(),
            kubelet: self.paths.clone(),
            driver_isolation: format!("{:?}", self.isolation),
            ready_drivers: format!("{ready_drivers}/{}", node.spec.drivers.len()),
            operations: operations.cloned().collect(),
            claims: Some(node.spec.claims.iter().filter_map(|claim| self.pods.use_of(claim)).collect()),
            conditions: [ready].into_iter().chain(records).collect(),
            drivers,
        }
    }

    /// A driver with no verdict yet keeps its earlier report, which names the revision that it is about.
    fn drivers(&self, node: &FlexNode) -> Vec<DriverReport> {
        let progresses = self.reports.borrow();
        let earlier = |driver: &str| node.reports().iter().find(|report| report.driver == driver).cloned();
        progresses
            .iter()
            .filter_map(|(driver, progress)| progress.report.clone().or_else(|| earlier(driver.as_str())))
            .collect()
    }

    fn readiness(&self) -> Result<Problem, Problem> {
        registration(&self.registrations)?;
        match self.pods.health() {
            Some(Ok(())) => {
                Ok(Problem::new("Serving", "The CSI drivers are registered, and the node's pods can be read"))
            }
            Some(Err(error)) => Err(Problem::new("PodsUnreadable", error)),
            None => Err(Problem::new("PodsUnreadable", "The API server has not listed the node's pods yet")),
        }
    }
}
