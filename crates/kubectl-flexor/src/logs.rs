//! Implements `kubectl flexor logs`.

use flexor_api::{FlexNode, FlexQuerySpec, VolumeReport, VolumeType, format_age};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodSpec};

use crate::{
    ask::ask,
    cluster::Cluster,
    error::Error,
    output::{Printer, line},
};

#[derive(clap::Args)]
pub struct Flags {
    /// The pod, as NAME or pod/NAME
    pod: String,
    /// The volume's name in the pod, or that of its claim or its PersistentVolume [default: all]
    volume: Option<String>,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let name = match flags.pod.split_once('/') {
        None => &flags.pod,
        Some(("po" | "pod" | "pods", name)) => name,
        Some(_) => {
            return Err(Error::Usage(format!(
                "{} is not a pod: write NAME or pod/NAME",
                flags.pod
            )));
        }
    };
    let pod: Pod = cluster.get(Some(&cluster.namespace), name).await?;
    let spec = pod.spec.unwrap_or_default();
    let unscheduled = || {
        Error::Usage(format!(
            "the pod {name} is on no node yet: see kubectl describe pod {name}"
        ))
    };
    let node: FlexNode = cluster
        .get(None, spec.node_name.as_deref().ok_or_else(unscheduled)?)
        .await?;
    let mut answers = ask(
        cluster,
        &[node],
        FlexQuerySpec {
            pod_uid: pod.metadata.uid,
            ..Default::default()
        },
    )
    .await?;
    answers.check_complete()?;
    let known = Vec::from_iter(answers.items.iter().map(|own| own.report.volume.clone()));
    if let Some(wanted) = flags.volume.as_ref() {
        let wanted = match known.contains(wanted) {
            true => Some(wanted.clone()),
            false => persistent_volume_of(cluster, name, &spec, wanted).await?,
        };
        answers
            .items
            .retain(|own| Some(&own.report.volume) == wanted.as_ref());
    }
    if answers.items.is_empty() {
        return Err(Error::Usage(match known.is_empty() {
            true => format!(
                "Flexor has no volume of the pod {name}. If one waits to be attached, see kubectl describe pod {name}"
            ),
            false => format!(
                "Flexor has no such volume of the pod {name}: name one of {}",
                known.join(", ")
            ),
        }));
    }
    printer.print(&answers, || {
        answers
            .items
            .iter()
            .try_for_each(|own| print_volume(&own.report, &own.node))
    })
}

/// A node knows a claim's volume only by its PersistentVolume's name.
async fn persistent_volume_of(
    cluster: &Cluster,
    pod: &str,
    spec: &PodSpec,
    wanted: &str,
) -> Result<Option<String>, Error> {
    let volume = spec.volumes.iter().flatten().find(|own| own.name == wanted);
    let claim = match volume.and_then(|own| own.persistent_volume_claim.as_ref()) {
        Some(source) => source.claim_name.clone(),
        None if volume.is_some_and(|own| own.ephemeral.is_some()) => format!("{pod}-{wanted}"),
        None => wanted.to_owned(),
    };
    let claim = cluster
        .find::<PersistentVolumeClaim>(Some(&cluster.namespace), &claim)
        .await?;
    Ok(claim.and_then(|claim| claim.spec?.volume_name))
}

fn print_volume(report: &VolumeReport, node: &str) -> Result<(), Error> {
    let indented = |text: &str| text.lines().try_for_each(|own| line(&format!("    {own}")));
    let origin = [&report.driver, &report.revision]
        .map(|part| part.clone().unwrap_or_default())
        .join(" ");
    let origin = Some(origin.trim())
        .filter(|text| !text.is_empty())
        .map_or(format!("{:?}", report.kind), str::to_owned);
    line(&format!(
        "==> {} ({origin}) on {node}: {:?} <==",
        report.volume, report.state
    ))?;
    if report.kind == VolumeType::Supervised {
        line("The kubelet makes this volume's calls, so they are not kept")?;
    }
    for call in &report.recent_calls {
        line(&format!(
            "{} ago: {}: {} after {} ms",
            format_age(call.age_seconds),
            call.call,
            call.end,
            call.milliseconds
        ))?;
        indented(&call.output)?;
    }
    if let Some(call) = &report.call {
        line(&format!(
            "Running for {}: {}",
            format_age(call.age_seconds),
            call.text
        ))?;
    }
    if !report.daemon_output.is_empty() {
        line("The daemon's output:")?;
        indented(&report.daemon_output)?;
    }
    match &report.last_error {
        Some(error) => line(&format!(
            "Last error, {} ago: {}",
            format_age(error.age_seconds),
            error.text
        )),
        None => Ok(()),
    }
}
