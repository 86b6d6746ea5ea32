//! Reconciles one driver on this node. The worker probes a revision before publishing it, repairs
//! its files, and probes it again periodically.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::{Capabilities, DriverName, DriverReport, PULLING_ROOT, Problem};
use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use tokio::sync::watch;
use tracing::Instrument;

use super::{
    context::{Context, Progress},
    desired::{Desired, RunSpec},
    namespaces::SelectedNamespaces,
    removal,
    repair::{self, Policy, Repair, WatchedFiles},
    root,
    stage::{Failure, stage},
};
use crate::{
    drivers::{catalogue::Availability, roots::Roots},
    state::{
        installation::{self, Installation},
        shim::CONFIG_FILE,
    },
    support::{Backoff, sleep_until},
    telemetry::metrics,
};

const REPAIR_PERIOD: Duration = Duration::from_secs(2);
/// The longest backoff between unsuccessful repairs, each of which reads all of the driver's files.
/// A change to a file starts a repair without this delay.
const LONGEST_REPAIR_DELAY: Duration = Duration::from_secs(30);
/// A serving revision becomes not ready after this many failed probes in a row. Those probes are at
/// most `LONGEST_RECHECK_DELAY` apart.
const FAILURE_THRESHOLD: u32 = 3;
const LONGEST_RECHECK_DELAY: Duration = Duration::from_secs(10);
/// How far the FlexDriver watch may lag behind the FlexNode watch.
const WATCH_SKEW: Duration = Duration::from_secs(10);

pub struct Worker {
    cx: Arc<Context>,
    driver: DriverName,
    installation: Option<Installation>,
    /// The probes of the granted revision.
    probe: Option<ProbeState>,
    /// The state of the serving revision's files.
    repair: Option<Repair>,
    watched: WatchedFiles,
    /// When to retry an unsuccessful repair.
    next_repair: Instant,
    repair_backoff: Backoff,
    needs_pruning: bool,
    hold_until: Option<Instant>,
    policy: Option<Policy>,
    namespaces: Option<SelectedNamespaces>,
}

struct ProbeState {
    spec: RunSpec,
    running: Option<BoxFuture<'static, Result<Capabilities, Failure>>>,
    next: Option<Instant>,
    backoff: Backoff,
    failures: u32,
    /// Counts only the failures that need a slow retry, so that an earlier outage does not make
    /// that retry even slower.
    persistent_failures: u32,
    result: Option<Result<(), Problem>>,
    needs_root_pod: bool,
    /// The revision was stable already when this node got it.
    was_stable: bool,
}

impl Worker {
    pub fn new(cx: Arc<Context>, driver: DriverName) -> Self {
        let installation = installation::load(&cx.layout, &driver);
        let worker = Self {
            cx,
            driver,
            installation,
            probe: None,
            repair: None,
            watched: WatchedFiles::default(),
            next_repair: Instant::now(),
            repair_backoff: Backoff::new(REPAIR_PERIOD, LONGEST_REPAIR_DELAY),
            needs_pruning: true,
            hold_until: None,
            policy: None,
            namespaces: None,
        };
        worker.publish(Some(None));
        worker
    }

    pub async fn run(mut self, mut desired_receiver: watch::Receiver<Desired>) {
        loop {
            let desired = desired_receiver.borrow_and_update().clone();
            let is_granted = matches!(desired, Desired::Run(_));
            // The step blocks: its files are on the node's local disk, but large files take time.
            let (began, span) = (
                Instant::now(),
                tracing::info_span!("reconcile", reconciler = "installer", driver = %self.driver),
            );
            let report = span.in_scope(|| tokio::task::block_in_place(|| self.step(desired)));
            metrics::reconcile(
                "installer",
                matches!(self.repair, Some(Repair::Failed(_))),
                began.elapsed(),
            );
            self.publish(report);
            let due = self
                .probe
                .as_ref()
                .and_then(|probe| probe.next.filter(|_| is_granted))
                .into_iter()
                .chain([Instant::now() + REPAIR_PERIOD])
                .min();
            let running = self.probe.as_mut().and_then(|probe| probe.running.as_mut());
            tokio::select! {
                Ok(()) = desired_receiver.changed() => {}
                Some(outcome) = OptionFuture::from(running) => self.finish_probe(outcome),
                Some(()) = OptionFuture::from(self.namespaces.as_mut().map(SelectedNamespaces::changed)) => {}
                () = sleep_until(due) => {}
            }
        }
    }

    /// Returns `None` once the driver is completely removed from the node, and `Some(None)` while
    /// there is no result to report yet.
    fn step(&mut self, desired: Desired) -> Option<Option<DriverReport>> {
        match desired {
            Desired::Unknown => {
                self.repair_files();
                Some(None)
            }
            Desired::Unreadable {
                resource,
                revision,
                problem,
            } => {
                self.repair_files();
                Some(Some(self.report(resource, revision, Err(problem))))
            }
            Desired::Run(spec) => {
                self.apply_policy(*spec.policy.clone());
                self.repair_files();
                // Apply the policy again, because the repair may have just written a shim.
                self.apply_policy(*spec.policy.clone());
                self.reconcile_revision(spec.clone());
                self.prune(&spec.revision);
                let result = self.probe.as_ref().and_then(|probe| probe.result.clone());
                let files = if let Some(Repair::Failed(problem)) = &self.repair {
                    Err(problem.clone())
                } else {
                    Ok(())
                };
                Some(
                    result
                        .map(|result| self.report(spec.resource, spec.revision, result.and(files))),
                )
            }
            Desired::Remove { retain } => {
                // The worker may see the grant removed before it sees the FlexDriver's deletion
                // that caused the removal. That deletion decides whether the files are retained, so
                // wait for it.
                if self.probe.take().is_some()
                    && self
                        .installation
                        .as_ref()
                        .is_some_and(|installed| installed.retain)
                {
                    self.hold_until = Some(Instant::now() + WATCH_SKEW);
                }
                if retain == Some(false)
                    && self
                        .hold_until
                        .is_some_and(|moment| moment > Instant::now())
                {
                    return Some(None);
                }
                let retain = retain.unwrap_or(
                    self.installation
                        .as_ref()
                        .is_some_and(|installed| installed.retain),
                );
                let Some(problem) = removal::remove(&self.cx, &self.driver, retain)
                    .unwrap_or_else(|error| Some(Problem::new("RemovalFailed", error)))
                else {
                    (self.installation, self.repair) = (None, None);
                    return None;
                };
                self.repair_files();
                let resource = self
                    .installation
                    .as_ref()
                    .map(|installed| installed.resource.clone())
                    .unwrap_or_default();
                Some(Some(self.report(resource, String::new(), Err(problem))))
            }
        }
    }

    fn apply_policy(&mut self, mut policy: Policy) {
        let is_supervised = || {
            self.cx
                .plugin_folder
                .folder(&self.driver)
                .join(CONFIG_FILE)
                .exists()
        };
        let selector = policy.rules.selector().filter(|_| is_supervised());
        if self.namespaces.as_ref().map(|watched| &watched.selector) != selector {
            self.namespaces = selector.map(|selector| {
                SelectedNamespaces::start(self.cx.client.clone(), selector.clone())
            });
        }
        policy.rules.namespaces = self.namespaces.as_ref().and_then(SelectedNamespaces::names);
        if self.policy.replace(policy.clone()) != Some(policy) {
            self.repair
                .take_if(|repair| matches!(repair, Repair::Intact { foreign: None }));
            self.next_repair = Instant::now();
        }
    }

    fn reconcile_revision(&mut self, spec: RunSpec) {
        // A revision that never served may have left a root behind.
        self.needs_pruning |= self
            .probe
            .take_if(|probe| probe.spec.revision != spec.revision)
            .is_some();
        let probe = self.probe.get_or_insert_with(|| ProbeState {
            spec: spec.clone(),
            running: None,
            next: Some(Instant::now()),
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            failures: 0,
            persistent_failures: 0,
            result: None,
            needs_root_pod: false,
            was_stable: spec.is_stable,
        });
        // An edit, such as a longer timeout, may fix a failure, so a failed probe is retried at
        // once.
        if probe.spec != spec && probe.running.is_none() {
            probe.next = if probe.failures > 0 {
                Some(Instant::now())
            } else {
                next_probe_time(spec.probe_period)
            };
        }
        probe.spec = spec.clone();
        if probe
            .next
            .take_if(|moment| *moment <= Instant::now())
            .is_some()
        {
            // A test must not hold up a rollback or a new node, since its storage may be away.
            let is_proven = probe.was_stable
                || (self.installation.as_ref()).is_some_and(|own| own.has_served(&spec.revision));
            let stage = stage(
                self.cx.clone(),
                self.driver.clone(),
                spec.clone(),
                is_proven,
            );
            probe.running = Some(stage.in_current_span().boxed());
        }
        if let Some(installed) = self.installation.clone() {
            let current = Installation {
                resource: spec.resource,
                retain: spec.retain,
                ..installed
            };
            self.install(current).unwrap_or_else(
                |problem| tracing::warn!(driver = %self.driver, "{}", problem.message),
            );
        }
    }

    fn finish_probe(&mut self, outcome: Result<Capabilities, Failure>) {
        let retry = outcome.as_ref().err().and_then(|failure| failure.retry);
        let needs_root_pod = outcome
            .as_ref()
            .is_err_and(|failure| failure.needs_root_pod);
        let Some(RunSpec {
            resource,
            revision,
            retain,
            probe_period,
            ..
        }) = self.probe.as_ref().map(|probe| probe.spec.clone())
        else {
            return;
        };
        let outcome = outcome
            .map_err(|failure| failure.problem)
            .and_then(|capabilities| {
                let new = Installation {
                    resource,
                    revision,
                    capabilities,
                    earlier_revisions: vec![],
                    retain,
                };
                tokio::task::block_in_place(|| self.install(new.after(self.installation.as_ref())))
            });
        let Some(probe) = &mut self.probe else { return };
        (probe.running, probe.needs_root_pod) = (None, needs_root_pod);
        (probe.failures, probe.persistent_failures) = match outcome {
            Ok(()) => (0, 0),
            Err(_) => (
                probe.failures + 1,
                probe.persistent_failures + u32::from(retry.is_some()),
            ),
        };
        let is_tolerated =
            probe.result == Some(Ok(())) && probe.failures < FAILURE_THRESHOLD && !needs_root_pod;
        probe.next = match &outcome {
            Err(_) if let Some(retry) = retry => {
                Some(Instant::now() + retry.delay(probe.persistent_failures))
            }
            Ok(()) => {
                probe.backoff.reset();
                next_probe_time(probe_period)
            }
            Err(_) if is_tolerated => {
                next_probe_time(probe_period.clamp(Duration::from_secs(1), LONGEST_RECHECK_DELAY))
            }
            Err(_) => Some(
                Instant::now()
                    + probe.backoff.next_delay().min(if probe_period.is_zero() {
                        Duration::MAX
                    } else {
                        probe_period
                    }),
            ),
        };
        if !is_tolerated && probe.result.replace(outcome.clone()) != Some(outcome.clone()) {
            let (driver, revision) = (&self.driver, &probe.spec.revision);
            match outcome {
                Ok(()) => tracing::info!(%driver, revision, "a driver passed its probe"),
                Err(problem) if problem.reason == PULLING_ROOT => {
                    tracing::info!(%driver, revision, "{}", problem.message)
                }
                Err(problem) => {
                    tracing::warn!(%driver, revision, reason = problem.reason, "{}", problem.message)
                }
            }
        }
    }

    fn install(&mut self, installation: Installation) -> Result<(), Problem> {
        if self.installation.as_ref() != Some(&installation) {
            installation::save(&self.cx.layout, &self.driver, Some(&installation))
                .map_err(|error| Problem::new("InstallFailed", error))?;
            (self.installation, self.repair, self.needs_pruning) = (Some(installation), None, true);
        }
        Ok(())
    }

    /// Repairs the serving revision's files. When nothing has changed, this costs one `stat` for
    /// each file.
    fn repair_files(&mut self) {
        let Some(installation @ Installation { revision: id, .. }) = &self.installation else {
            return;
        };
        let is_settled = match self.repair {
            Some(Repair::Intact { .. }) => true,
            Some(_) => Instant::now() < self.next_repair,
            None => false,
        };
        if is_settled && self.watched.is_unchanged() {
            return;
        }
        let repair;
        (repair, self.watched) =
            repair::repair(&self.cx, &self.driver, installation, self.policy.as_ref());
        if matches!(repair, Repair::Intact { .. }) {
            self.repair_backoff.reset();
        }
        self.next_repair = Instant::now() + self.repair_backoff.next_delay();
        let has_changed = match (&self.repair, &repair) {
            (
                Some(Repair::Intact {
                    foreign: before, ..
                }),
                Repair::Intact { foreign: now, .. },
            ) => before != now,
            _ => false,
        };
        let is_lost = matches!(repair, Repair::Lost) && !matches!(self.repair, Some(Repair::Lost));
        // Reset the probe state. The worker then fetches any missing files and probes at once, and
        // the first result counts even if it is a failure.
        self.probe
            .take_if(|probe| probe.spec.revision == *id && (has_changed || is_lost));
        self.repair = Some(repair);
    }

    fn prune(&mut self, granted: &String) {
        if self.needs_pruning {
            let installed = self.installation.as_ref();
            let kept = installed
                .map(|installed| &installed.revision)
                .into_iter()
                .chain([granted]);
            let earlier = installed.map_or(&[][..], |installed| &installed.earlier_revisions);
            let pruned = removal::prune(&self.cx, &self.driver, kept.collect(), earlier);
            self.needs_pruning = pruned
                .inspect_err(|error| tracing::warn!(%error, "an old revision stays"))
                .unwrap_or(false);
        }
    }

    fn report(
        &self,
        name: String,
        observed_revision: String,
        result: Result<(), Problem>,
    ) -> DriverReport {
        let has_failed = |id: &String| {
            self.probe.as_ref().is_some_and(|probe| {
                probe.spec.revision == *id && matches!(probe.result, Some(Err(_)))
            })
        };
        let serving = self
            .installation
            .as_ref()
            .filter(|installed| !has_failed(&installed.revision));
        let (reason, message) = result
            .clone()
            .err()
            .map(|problem| (problem.reason, problem.message))
            .unzip();
        DriverReport {
            name,
            driver: self.driver.to_string(),
            observed_revision,
            revision: serving.map(|installed| installed.revision.clone()),
            ready: result.is_ok(),
            reason,
            message,
            capabilities: self
                .installation
                .as_ref()
                .map(|installed| installed.capabilities),
            root_digest: (serving
                .and_then(|installed| Roots(&self.cx.layout).digest_of(&installed.revision))),
            root_pod_folder: (self.probe.as_ref())
                .filter(|probe| probe.needs_root_pod)
                .map(|probe| {
                    root::pod_folder(&self.cx, &probe.spec.revision)
                        .display()
                        .to_string()
                }),
        }
    }

    fn publish(&self, report: Option<Option<DriverReport>>) {
        let availability = match (
            &self.installation,
            self.probe.as_ref().and_then(|probe| probe.result.as_ref()),
        ) {
            (Some(installed), _) => Availability::Serving {
                revision: installed.revision.clone(),
                capabilities: installed.capabilities,
            },
            (None, Some(Err(problem))) if problem.reason != PULLING_ROOT => {
                Availability::Failed(problem.message.clone())
            }
            (None, _) => Availability::Installing,
        };
        let progress = report.map(|report| Progress {
            report,
            availability,
        });
        self.cx.reports.send_if_modified(|all| match &progress {
            Some(progress) => {
                all.insert(self.driver.clone(), progress.clone()).as_ref() != Some(progress)
            }
            None => all.remove(&self.driver).is_some(),
        });
    }
}

/// Returns the time of the next probe, or `None` if the period is zero. Jitter keeps the nodes from
/// all probing at the same time.
fn next_probe_time(period: Duration) -> Option<Instant> {
    (!period.is_zero()).then(|| Instant::now() + period.mul_f64(0.9 + fastrand::f64() / 5.0))
}
