//! Implements `kubectl flexor rollout`.

mod restore;
mod undo;

use std::time::{Duration, Instant};

use flexor_api::{Condition, FlexDriver, FlexDriverStatus};
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    cluster::{Cluster, not_found, timeout},
    error::Error,
    output::{Printer, line, warn},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until the rollout has ended. It fails if a node fails
    Status {
        #[command(flatten)]
        target: Target,
        /// How long to wait. 0 is for ever
        #[arg(long, default_value = "0", value_name = "TIME", value_parser = timeout)]
        timeout: Duration,
        /// With false, print the state and do not wait
        #[arg(long, short, default_value_t = true, num_args = 0..=1, require_equals = true, default_missing_value = "true", action = clap::ArgAction::Set)]
        watch: bool,
    },
    /// List the revisions that undo can return to
    History(Target),
    /// Return to the stable revision, or from that to the one before it
    Undo {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        flags: undo::Flags,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The FlexDriver, as NAME, flexdriver/NAME or its driver's vendor/name
    #[arg(required = true, num_args = 1..=2)]
    flexdriver: Vec<String>,
}

impl Target {
    async fn find(&self, cluster: &Cluster) -> Result<FlexDriver, Error> {
        let (text, drivers) = (
            self.flexdriver.join("/"),
            cluster.list::<FlexDriver>(None).await?,
        );
        let is_kind = |kind: &str| {
            ["flexdriver", "flexdrivers"]
                .contains(&kind.to_lowercase().trim_end_matches(".flexor.dev"))
        };
        let name = text
            .split_once('/')
            .filter(|(kind, _)| is_kind(kind))
            .map_or(&*text, |(_, name)| name);
        let found = (drivers.iter().find(|own| own.name_any() == name))
            .or_else(|| flexor_api::owner_of(&drivers, &text));
        found
            .cloned()
            .ok_or_else(|| not_found("FlexDriver", None, name))
    }
}

pub async fn run(cluster: &Cluster, printer: &Printer, command: &Command) -> Result<(), Error> {
    match command {
        Command::Status {
            target,
            timeout,
            watch,
        } => {
            follow(
                cluster,
                printer,
                target.find(cluster).await?,
                watch.then_some(*timeout),
            )
            .await
        }
        Command::History(target) => history(
            printer,
            &target.find(cluster).await?.status.unwrap_or_default(),
        ),
        Command::Undo { target, flags } => {
            undo::run(cluster, printer, target.find(cluster).await?, flags).await
        }
    }
}

#[derive(Debug, PartialEq)]
enum Stage {
    Working(String),
    Done(String),
    Failed(String),
}

fn stage(driver: &FlexDriver) -> Stage {
    let name = driver.name_any();
    let Some(status) = (driver.status.as_ref())
        .filter(|own| own.observed_generation == driver.metadata.generation)
    else {
        return Stage::Working(format!(
            "Waiting for the controller to see the spec of {name}"
        ));
    };
    let holds = |kind| status.conditions.iter().any(|own| own.holds(kind));
    let ready = status.conditions.iter().find(|own| own.kind == "Ready");
    let cause = ready.map_or(
        String::new(),
        |Condition {
             reason, message, ..
         }| format!("{reason}: {message}"),
    );
    let revision = status.revision.as_deref().unwrap_or_default();
    let is_stable = status.revision == status.stable_revision;
    if holds("Degraded") {
        let has_way_back = !is_stable && status.stable_revision.is_some();
        let remedy =
            has_way_back.then(|| format!(". To go back, run kubectl flexor rollout undo {name}"));
        Stage::Failed(format!("{cause}{}", remedy.unwrap_or_default()))
    } else if holds("Ready") && is_stable {
        Stage::Done(format!(
            "{name} has rolled out: {revision} is ready on {} nodes",
            status.nodes
        ))
    } else if ready.is_some_and(|ready| ["Canary", "RolloutPaused"].contains(&&*ready.reason)) {
        Stage::Done(format!(
            "{name} has rolled out as far as its spec allows. {cause}"
        ))
    } else {
        Stage::Working(format!(
            "{} of {} nodes run {revision}. {cause}",
            status.updated_nodes, status.desired_nodes
        ))
    }
}

/// With no `timeout`, this looks only once.
async fn follow(
    cluster: &Cluster,
    printer: &Printer,
    mut driver: FlexDriver,
    timeout: Option<Duration>,
) -> Result<(), Error> {
    let (began, mut last) = (Instant::now(), String::new());
    let outcome = loop {
        match stage(&driver) {
            Stage::Working(text) if let Some(timeout) = timeout => {
                if text != last {
                    printer.progress(&text)?;
                }
                if began.elapsed() >= timeout {
                    break Err(Error::Timeout(format!(
                        "the rollout of {}",
                        driver.name_any()
                    )));
                }
                last = text;
            }
            Stage::Working(text) | Stage::Done(text) => break printer.progress(&text),
            Stage::Failed(cause) => break Err(Error::RolloutFailed(cause)),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        driver = cluster.get(None, &driver.name_any()).await?;
    };
    driver
        .status
        .iter()
        .flat_map(|status| &status.warnings)
        .for_each(|text| warn(text));
    printer.print(&driver.status, || Ok(()))?;
    outcome
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    revision: &'a str,
    state: &'static str,
    stable_since: Option<String>,
}

fn history(printer: &Printer, status: &FlexDriverStatus) -> Result<(), Error> {
    let has_failed = status.conditions.iter().any(|own| own.holds("Degraded"));
    let newest = (status.revision.as_ref()).filter(|_| status.revision != status.stable_revision);
    let newest = newest.map(|revision| Row {
        revision,
        state: if has_failed { "Failed" } else { "RollingOut" },
        stable_since: None,
    });
    let earlier = status.history.iter().map(|own| Row {
        revision: &own.revision,
        state: if Some(&own.revision) == status.stable_revision.as_ref() {
            "Stable"
        } else {
            "Earlier"
        },
        stable_since: Some(own.since.0.to_string()),
    });
    let rows = Vec::from_iter(newest.into_iter().chain(earlier));
    let cells = |row: &Row| {
        vec![
            row.revision.to_owned(),
            row.state.to_owned(),
            row.stable_since.clone().unwrap_or_default(),
        ]
    };
    printer.print(&serde_json::json!({"items": rows}), || {
        match rows.is_empty() {
            true => line("The FlexDriver has no revision yet"),
            false => printer.table(
                &["REVISION", "STATE", "BECAME STABLE"],
                rows.iter().map(cells),
            ),
        }
    })
}
