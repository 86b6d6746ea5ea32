//! Implements `kubectl flexor doctor`.

mod checks;
mod data;
mod dependents;
mod facts;
mod report;

use serde_json::json;

use self::{facts::Facts, report::Findings};
use crate::{cluster::Cluster, error::Error, output::Printer, storage::Storage};

#[derive(clap::Args)]
pub struct Flags {
    /// List what still depends on Flexor, in place of the checks
    #[arg(long)]
    uninstall: bool,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let mut results = vec![];
    if flags.uninstall {
        let (pods, drivers, storage) = tokio::try_join!(
            cluster.list(None),
            cluster.list(None),
            Storage::read(cluster)
        )?;
        let mut found = Findings::default();
        dependents::find(&pods, &drivers, &storage, &mut found);
        results.push(("uninstall", found));
    } else {
        let facts = Facts::read(cluster).await?;
        for (name, check) in checks::CHECKS {
            let mut found = Findings::default();
            check(&facts, &mut found);
            results.push((name, found));
        }
    }
    let items = Vec::from_iter(
        results
            .iter()
            .map(|(check, findings)| json!({"check": check, "findings": findings})),
    );
    printer.print(&json!({"items": items}), || {
        results
            .iter()
            .try_for_each(|(check, found)| found.print(check, printer.is_wide()))
    })?;
    let failed = Vec::from_iter(
        results
            .iter()
            .filter(|(_, found)| found.has_errors())
            .map(|(check, _)| *check),
    );
    match (failed.is_empty(), flags.uninstall) {
        (true, _) => Ok(()),
        (false, true) => Err(Error::Findings("Flexor is still in use".to_owned())),
        (false, false) => Err(Error::Findings(format!(
            "these checks failed: {}",
            failed.join(", ")
        ))),
    }
}
