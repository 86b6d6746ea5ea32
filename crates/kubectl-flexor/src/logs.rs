//! Implements `kubectl flexor logs`.

use flexor_api::{FlexNode, FlexQuerySpec, VolumeReport, VolumeType, format_age};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use crate::{
    ask::ask,
    cluster::Cluster,
    error::Error,
    names::{self, Named},
    output::{Printer, line},
    pods,
};

#[derive(clap::Args)]
pub struct Flags {
    /// The pod, as NAME or pod/NAME. Or a claim or a workload, such as pvc/NAME or deploy/NAME, for one of its pods
    pod: String,
    /// The volume's name in the pod, or that of its claim or its PersistentVolume [default: all]
    volume: Option<String>,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let pod = find_pod(cluster, &flags.pod).await?;
    let (name, spec) = (&pod.name_any(), pod.spec.clone().unwrap_or_default());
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
            pod_uid: pod.uid(),
            ..Default::default()
        },
    )
    .await?;
    answers.check_complete()?;
    let known = Vec::from_iter(answers.items.iter().map(|own| own.report.volume.clone()));
    if let (Named::Claim, claim) = names::split(&flags.pod) {
        let wanted = persistent_volume_of(cluster, claim).await?;
        answers
            .items
            .retain(|own| Some(&own.report.volume) == wanted.as_ref());
    }
    if let Some(wanted) = flags.volume.as_ref() {
        let volume = pods::volumes(&pod).find(|own| own.name == *wanted);
        let claim = volume.and_then(|volume| pods::claim_of(&pod, volume));
        let wanted = match known.contains(wanted) {
            true => Some(wanted.clone()),
            false => persistent_volume_of(cluster, claim.as_ref().unwrap_or(wanted)).await?,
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

async fn find_pod(cluster: &Cluster, text: &str) -> Result<Pod, Error> {
    let namespace = Some(&*cluster.namespace);
    let is_meant: &dyn Fn(&Pod) -> bool = match names::split(text) {
        (Named::Bare | Named::Pod, name) => return cluster.get(namespace, name).await,
        (Named::Claim, name) => &move |pod| pods::has_claim(pod, name),
        (Named::Workload(kind), name) => &move |pod| pods::belongs_to(pod, kind, name),
        (Named::Volume | Named::Node | Named::Other(_), _) => {
            return Err(Error::Usage(format!(
                "{text} has no pods: write NAME, or pod/, pvc/, deploy/, sts/, ds/, rs/ or job/ before a name"
            )));
        }
    };
    let mut found = cluster.list::<Pod>(namespace).await?;
    found.retain(is_meant);
    let count = found.len();
    let pod = found
        .into_iter()
        .min_by_key(pods::interest)
        .ok_or_else(|| {
            let namespace = &cluster.namespace;
            Error::Usage(format!(
                "no pod in the namespace {namespace} belongs to {text}: see kubectl describe {text}"
            ))
        })?;
    if count > 1 {
        eprintln!("Found {count} pods, using pod/{}", pod.name_any());
    }
    Ok(pod)
}

/// A node knows a claim's volume only by its PersistentVolume's name.
async fn persistent_volume_of(cluster: &Cluster, claim: &str) -> Result<Option<String>, Error> {
    let claim = cluster
        .find::<PersistentVolumeClaim>(Some(&cluster.namespace), claim)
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
