//! Implements `kubectl flexor volumes`.

use flexor_api::{FlexDriver, FlexNode, FlexQuerySpec, VolumeReport, abbreviate, format_age};
use kube::ResourceExt;

use crate::{
    ask::{Volume, ask, nodes_with_agents},
    cluster::Cluster,
    error::Error,
    output::Printer,
};

const NARROW_ERROR_BYTES: usize = 200;
const STATES: [&str; 7] = [
    "Mounting",
    "Failed",
    "Ready",
    "Stale",
    "Broken",
    "Unmounting",
    UNHEALTHY,
];
const UNHEALTHY: &str = "Unhealthy";

#[derive(clap::Args)]
pub struct Flags {
    /// List the volumes of every namespace
    #[arg(long, short = 'A')]
    all_namespaces: bool,
    /// Only those on these nodes
    #[arg(long, value_delimiter = ',')]
    node: Vec<String>,
    /// Only those of this driver, as vendor/name or by its FlexDriver's name
    #[arg(long)]
    driver: Option<String>,
    /// Only those in these states. Unhealthy selects each volume that has a fault
    #[arg(long, value_delimiter = ',', value_parser = STATES, ignore_case = true)]
    state: Vec<String>,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let mut nodes = vec![];
    for name in &flags.node {
        nodes.push(cluster.get::<FlexNode>(None, name).await?);
    }
    if nodes.is_empty() {
        nodes = nodes_with_agents(cluster).await?;
    }
    let driver = match &flags.driver {
        Some(name) => {
            let mut drivers = cluster.list::<FlexDriver>(None).await?.into_iter();
            Some(
                drivers
                    .find(|own| own.name_any() == *name)
                    .map_or(name.clone(), |own| own.spec.driver),
            )
        }
        None => None,
    };
    let namespace = (!flags.all_namespaces).then(|| cluster.namespace.clone());
    let mut answers = ask(
        cluster,
        &nodes,
        FlexQuerySpec {
            namespace,
            ..Default::default()
        },
    )
    .await?;
    answers.items.retain(|Volume { report, .. }| {
        (driver.is_none() || report.driver == driver)
            && (flags.state.is_empty() || flags.state.iter().any(|state| is_in(report, state)))
    });
    printer.print(&answers, || {
        match (answers.items.is_empty(), flags.all_namespaces) {
            (true, true) => eprintln!("No volumes found."),
            (true, false) => eprintln!("No volumes found in the namespace {}.", cluster.namespace),
            (false, _) => print_table(printer, &answers.items, flags.all_namespaces)?,
        }
        Ok(())
    })?;
    answers.check_complete()
}

fn is_in(report: &VolumeReport, state: &str) -> bool {
    state.eq_ignore_ascii_case(&format!("{:?}", report.state))
        || state.eq_ignore_ascii_case(UNHEALTHY) && report.unhealthy
}

fn print_table(printer: &Printer, volumes: &[Volume], with_namespace: bool) -> Result<(), Error> {
    let is_wide = printer.is_wide();
    let columns = [
        ("NAMESPACE", with_namespace),
        ("POD", true),
        ("VOLUME", true),
        ("TYPE", true),
        ("DRIVER", true),
        ("REVISION", is_wide),
        ("NODE", true),
        ("STATE", true),
        ("CALL", is_wide),
        ("LAST ERROR", true),
    ];
    let error_bytes = if is_wide {
        usize::MAX
    } else {
        NARROW_ERROR_BYTES
    };
    let row = |Volume { node, report }: &Volume| {
        let report = report.clone();
        let call = report
            .call
            .map(|call| format!("{} ({})", call.text, format_age(call.age_seconds)));
        let error = (report.last_error).map(|error| {
            format!(
                "{} ago: {}",
                format_age(error.age_seconds),
                abbreviate(&error.text, error_bytes)
            )
        });
        [
            report.namespace,
            report.pod,
            report.volume,
            format!("{:?}", report.kind),
            report.driver.unwrap_or_default(),
            report.revision.unwrap_or_default(),
            node.clone(),
            format!("{:?}", report.state),
            call.unwrap_or_default(),
            error.unwrap_or_default(),
        ]
    };
    printer.table_of(columns, volumes.iter().map(row))?;
    let mut errors = volumes.iter().flat_map(|own| &own.report.last_error);
    if errors.any(|own| own.text.len() > error_bytes) {
        eprintln!("An error is cut short. Add -o wide to see all of it.");
    }
    Ok(())
}
