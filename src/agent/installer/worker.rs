//! One driver on this node: probed before it is published, kept in repair, and probed again.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use tokio::sync::watch;

use super::{
    Installer, Order, Progress, Wish,
    installation::Installation,
    namespaces::Selected,
    repair::{Policy, Repair, Watched},
    stage::Failure,
};
use crate::{
    api::{Capabilities, DriverName, DriverReport, Problem},
    flex::shim::CONFIG_FILE,
    support::{Backoff, sleep_until},
    volume::catalogue::Availability,
};

const REPAIR_PERIOD: Duration = Duration::from_secs(2);
/// A repair reads all of the driver. One that does not succeed is repeated this rarely in the end, unless a file changes.
const LONGEST_REPAIR_DELAY: Duration = Duration::from_secs(30);
/// A serving revision is not ready after this many failed probes in a row, which come at most so far apart.
const FAILURE_THRESHOLD: u32 = 3;
const RECHECK: Duration = Duration::from_secs(10);
/// How far the watch of FlexDrivers may be behind that of the FlexNode.
const WATCH_SKEW: Duration = Duration::from_secs(10);

pub struct Worker {
    installer: Arc<Installer>,
    driver: DriverName,
    installation: Option<Installation>,
    /// The probes of the granted revision.
    trial: Option<Trial>,
    /// The state of the serving revision's files.
    repair: Option<Repair>,
    watched: Watched,
    /// When a repair that did not succeed is due again.
    next_repair: Instant,
    repair_backoff: Backoff,
    needs_pruning: bool,
    hold_until: Option<Instant>,
    policy: Option<Policy>,
    namespaces: Option<Selected>,
}

struct Trial {
    order: Order,
    running: Option<BoxFuture<'static, Result<Capabilities, Failure>>>,
    next: Option<Instant>,
    backoff: Backoff,
    failures: u32,
    /// The failures that call for a slow retry. An outage before them must not make it slower.
    lasting_failures: u32,
    verdict: Option<Result<(), Problem>>,
}

impl Worker {
    pub fn new(installer: Arc<Installer>, driver: DriverName) -> Self {
        let installation = installer.installation(&driver);
        let worker = Self {
            installer,
            driver,
            installation,
            trial: None,
            repair: None,
            watched: Watched::default(),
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

    pub async fn run(mut self, mut wishes: watch::Receiver<Wish>) {
        loop {
            let wish = wishes.borrow_and_update().clone();
            let is_granted = matches!(wish, Wish::Run(_));
            // The files are on the node's own disk, but large ones take a while.
            let report = tokio::task::block_in_place(|| self.step(wish));
            self.publish(report);
            let due = self
                .trial
                .as_ref()
                .and_then(|trial| trial.next.filter(|_| is_granted))
                .into_iter()
                .chain([Instant::now() + REPAIR_PERIOD])
                .min();
            let running = self.trial.as_mut().and_then(|trial| trial.running.as_mut());
            tokio::select! {
                Ok(()) = wishes.changed() => {}
                Some(outcome) = OptionFuture::from(running) => self.conclude(outcome),
                Some(()) = OptionFuture::from(self.namespaces.as_mut().map(Selected::changed)) => {}
                () = sleep_until(due) => {}
            }
        }
    }

    /// Returns `None` once nothing is left of the driver, and `Some(None)` while there is no verdict.
    fn step(&mut self, wish: Wish) -> Option<Option<DriverReport>> {
        match wish {
            Wish::Unknown => {
                self.mend();
                Some(None)
            }
            Wish::Unreadable { resource, revision, problem } => {
                self.mend();
                Some(Some(self.report(resource, revision, Err(problem))))
            }
            Wish::Run(order) => {
                self.adopt(*order.policy.clone());
                self.mend();
                // A shim may have just been written.
                self.adopt(*order.policy.clone());
                self.pursue(order.clone());
                self.prune(&order.revision);
                let verdict = self.trial.as_ref().and_then(|trial| trial.verdict.clone());
                let files = if let Some(Repair::Failed(problem)) = &self.repair {
                    Err(problem.clone())
                } else {
                    Ok(())
                };
                Some(verdict.map(|verdict| self.report(order.resource, order.revision, verdict.and(files))))
            }
            Wish::Remove { retain } => {
                // A grant's end may be seen before the deletion that caused it, which decides what is retained.
                if self.trial.take().is_some()
                    && self.installation.as_ref().is_some_and(|installed| installed.retain)
                {
                    self.hold_until = Some(Instant::now() + WATCH_SKEW);
                }
                if retain == Some(false) && self.hold_until.is_some_and(|moment| moment > Instant::now()) {
                    return Some(None);
                }
                let retain =
                    retain.unwrap_or(self.installation.as_ref().is_some_and(|installed| installed.retain));
                let Some(problem) = self
                    .installer
                    .remove(&self.driver, retain)
                    .unwrap_or_else(|error| Some(Problem::new("RemovalFailed", error)))
                else {
                    (self.installation, self.repair) = (None, None);
                    return None;
                };
                self.mend();
                let resource = self
                    .installation
                    .as_ref()
                    .map(|installed| installed.resource.clone())
                    .unwrap_or_default();
                Some(Some(self.report(resource, String::new(), Err(problem))))
            }
        }
    }

    fn adopt(&mut self, mut policy: Policy) {
        let is_supervised = || self.installer.plugin_folder.folder(&self.driver).join(CONFIG_FILE).exists();
        let selector = policy.rules.selector().filter(|_| is_supervised());
        if self.namespaces.as_ref().map(|watched| &watched.selector) != selector {
            self.namespaces =
                selector.map(|selector| Selected::follow(self.installer.client.clone(), selector.clone()));
        }
        policy.rules.namespaces = self.namespaces.as_ref().and_then(Selected::names);
        if self.policy.replace(policy.clone()) != Some(policy) {
            self.repair.take_if(|repair| matches!(repair, Repair::Whole { foreign: None }));
            self.next_repair = Instant::now();
        }
    }

    fn pursue(&mut self, order: Order) {
        self.trial.take_if(|trial| trial.order.revision != order.revision);
        let trial = self.trial.get_or_insert_with(|| Trial {
            order: order.clone(),
            running: None,
            next: Some(Instant::now()),
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            failures: 0,
            lasting_failures: 0,
            verdict: None,
        });
        // An edit may be the remedy for a failure, as a longer timeout is.
        if trial.order != order && trial.running.is_none() {
            trial.next = if trial.failures > 0 { Some(Instant::now()) } else { after(order.probe_period) };
        }
        trial.order = order.clone();
        if trial.next.take_if(|moment| *moment <= Instant::now()).is_some() {
            let stage = self.installer.clone().stage(
                self.driver.clone(),
                order.resource.clone(),
                order.revision.clone(),
                order.timeout,
            );
            trial.running = Some(stage.boxed());
        }
        if let Some(installed) = self.installation.clone() {
            let current = Installation { resource: order.resource, retain: order.retain, ..installed };
            self.install(current)
                .unwrap_or_else(|problem| tracing::warn!(driver = %self.driver, "{}", problem.message));
        }
    }

    fn conclude(&mut self, outcome: Result<Capabilities, Failure>) {
        let retry = outcome.as_ref().err().and_then(|failure| failure.retry);
        let Some(Order { resource, revision, retain, probe_period, .. }) =
            self.trial.as_ref().map(|trial| trial.order.clone())
        else {
            return;
        };
        let outcome = outcome.map_err(|failure| failure.problem).and_then(|capabilities| {
            let new = Installation { resource, revision, capabilities, earlier_revisions: vec![], retain };
            tokio::task::block_in_place(|| self.install(new.after(self.installation.as_ref())))
        });
        let Some(trial) = &mut self.trial else { return };
        trial.running = None;
        trial.failures = if outcome.is_ok() { 0 } else { trial.failures + 1 };
        trial.lasting_failures =
            if outcome.is_ok() { 0 } else { trial.lasting_failures + u32::from(retry.is_some()) };
        let is_forgiven = trial.verdict == Some(Ok(())) && trial.failures < FAILURE_THRESHOLD;
        trial.next = match &outcome {
            Err(_) if let Some(retry) = retry => Some(Instant::now() + retry.delay(trial.lasting_failures)),
            Ok(()) => {
                trial.backoff.reset();
                after(probe_period)
            }
            Err(_) if is_forgiven => after(probe_period.clamp(Duration::from_secs(1), RECHECK)),
            Err(_) => Some(
                Instant::now()
                    + trial.backoff.next_delay().min(if probe_period.is_zero() {
                        Duration::MAX
                    } else {
                        probe_period
                    }),
            ),
        };
        if !is_forgiven && trial.verdict.replace(outcome.clone()) != Some(outcome.clone()) {
            let (driver, revision) = (&self.driver, &trial.order.revision);
            match outcome {
                Ok(()) => tracing::info!(%driver, revision, "a driver passed its probe"),
                Err(problem) => {
                    tracing::warn!(%driver, revision, reason = problem.reason, "{}", problem.message)
                }
            }
        }
    }

    fn install(&mut self, installation: Installation) -> Result<(), Problem> {
        if self.installation.as_ref() != Some(&installation) {
            self.installer
                .record(&self.driver, Some(&installation))
                .map_err(|error| Problem::new("InstallFailed", error))?;
            (self.installation, self.repair, self.needs_pruning) = (Some(installation), None, true);
        }
        Ok(())
    }

    /// Puts the serving revision's files right. At rest it costs a `stat` for each.
    fn mend(&mut self) {
        let Some(installation @ Installation { revision: id, .. }) = &self.installation else { return };
        let is_settled = match self.repair {
            Some(Repair::Whole { .. }) => true,
            Some(_) => Instant::now() < self.next_repair,
            None => false,
        };
        if is_settled && self.watched.is_unchanged() {
            return;
        }
        let repair;
        (repair, self.watched) = self.installer.repair(&self.driver, installation, self.policy.as_ref());
        if matches!(repair, Repair::Whole { .. }) {
            self.repair_backoff.reset();
        }
        self.next_repair = Instant::now() + self.repair_backoff.next_delay();
        let has_changed = match (&self.repair, &repair) {
            (Some(Repair::Whole { foreign: before, .. }), Repair::Whole { foreign: now, .. }) => {
                before != now
            }
            _ => false,
        };
        let is_lost = matches!(repair, Repair::Lost) && !matches!(self.repair, Some(Repair::Lost));
        // A new trial fetches what is missing and probes at once, and its first verdict counts.
        self.trial.take_if(|trial| trial.order.revision == *id && (has_changed || is_lost));
        self.repair = Some(repair);
    }

    fn prune(&mut self, granted: &String) {
        if self.needs_pruning {
            let kept = self
                .installation
                .iter()
                .flat_map(|installed| installed.earlier_revisions.iter().chain([&installed.revision]));
            let pruned = self.installer.prune(&self.driver, kept.chain([granted]).collect());
            self.needs_pruning =
                pruned.inspect_err(|error| tracing::warn!(%error, "an old revision stays")).unwrap_or(false);
        }
    }

    fn report(&self, name: String, observed_revision: String, verdict: Result<(), Problem>) -> DriverReport {
        let has_failed = |id: &String| {
            self.trial
                .as_ref()
                .is_some_and(|trial| trial.order.revision == *id && matches!(trial.verdict, Some(Err(_))))
        };
        let serving = self.installation.as_ref().filter(|installed| !has_failed(&installed.revision));
        let (reason, message) =
            verdict.clone().err().map(|problem| (problem.reason, problem.message)).unzip();
        DriverReport {
            name,
            driver: self.driver.to_string(),
            observed_revision,
            revision: serving.map(|installed| installed.revision.clone()),
            ready: verdict.is_ok(),
            reason,
            message,
            capabilities: self.installation.as_ref().map(|installed| installed.capabilities),
        }
    }

    fn publish(&self, report: Option<Option<DriverReport>>) {
        let availability =
            match (&self.installation, self.trial.as_ref().and_then(|trial| trial.verdict.as_ref())) {
                (Some(installed), _) => Availability::Serving {
                    revision: installed.revision.clone(),
                    capabilities: installed.capabilities,
                },
                (None, Some(Err(problem))) => Availability::Failed(problem.message.clone()),
                (None, _) => Availability::Installing,
            };
        let progress = report.map(|report| Progress { report, availability });
        self.installer.reports.send_if_modified(|all| match &progress {
            Some(progress) => all.insert(self.driver.clone(), progress.clone()).as_ref() != Some(progress),
            None => all.remove(&self.driver).is_some(),
        });
    }
}

/// With jitter, so that a fleet does not probe in step. Never, for a period of zero.
fn after(period: Duration) -> Option<Instant> {
    (!period.is_zero()).then(|| Instant::now() + period.mul_f64(0.9 + fastrand::f64() / 5.0))
}
