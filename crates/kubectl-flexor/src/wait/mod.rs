//! Implements `kubectl flexor wait`.

mod logins;
mod uses;

use std::{
    collections::BTreeSet,
    io::IsTerminal,
    time::{Duration, Instant},
};

use flexor_api::{FlexQuerySpec, VolumeState};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::{ResourceExt, api::ApiResource};
use serde::Serialize;

use self::{
    logins::Logins,
    uses::{Object, uses},
};
use crate::{
    ask::{Answers, ask, nodes_with_agents},
    cluster::{Cluster, duration, not_found},
    error::Error,
    output::{Printer, line, warn},
};

/// The pause between two questions doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(3)];

#[derive(clap::Args)]
pub struct Flags {
    /// secret/NAME or configmap/NAME
    #[arg(required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// How long to wait. 0 checks once
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = duration)]
    timeout: Duration,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    /// How many volumes have the version.
    current: usize,
    /// Some of the volumes get the object through their driver.
    #[serde(skip)]
    has_logins: bool,
    behind: Vec<Behind>,
    /// These will start with the version, so they are not waited for.
    not_mounted: Vec<Behind>,
    not_live: Vec<NotLive>,
}

impl Progress {
    fn noun(&self) -> &'static str {
        if self.has_logins {
            "volume"
        } else {
            "live volume"
        }
    }
}

#[derive(Serialize)]
struct Behind {
    pod: String,
    volume: String,
    node: String,
    cause: String,
    #[serde(skip)]
    pod_uid: String,
    #[serde(skip)]
    is_starting: bool,
}

#[derive(Serialize)]
struct NotLive {
    pod: String,
    #[serde(rename = "use")]
    how: String,
}

struct Waiter<'a> {
    cluster: &'a Cluster,
    object: Object,
    version: u64,
    logins: Logins,
    /// The pod's UID and the name of each volume that has been seen with the version.
    done: BTreeSet<(String, String)>,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let object = Object::parse(&flags.object).ok_or_else(|| {
        Error::Usage("name one object, as secret/NAME or configmap/NAME".to_owned())
    })?;
    let (began, mut pause, shows_progress) =
        (Instant::now(), PAUSES[0], std::io::stderr().is_terminal());
    let mut waiter = Waiter {
        cluster,
        version: version_of(cluster, &object).await?,
        logins: Logins::read(cluster, &object).await?,
        object,
        done: BTreeSet::new(),
    };
    let progress = loop {
        let progress = waiter.look().await?;
        let left = flags.timeout.saturating_sub(began.elapsed());
        if progress.behind.is_empty() || left.is_zero() {
            break progress;
        }
        if shows_progress {
            eprint!(
                "\r{} of {} {}s have {}\x1b[K",
                progress.current,
                progress.current + progress.behind.len(),
                progress.noun(),
                waiter.object
            );
        }
        tokio::time::sleep(pause.min(left)).await;
        pause = (pause * 2).min(PAUSES[1]);
    };
    if shows_progress {
        eprint!("\r\x1b[K");
    }
    let object = waiter.object;
    printer.print(&progress, || print(printer, &progress, &object))?;
    match progress.behind.len() {
        0 => Ok(()),
        behind => Err(Error::Timeout(format!(
            "{object} in {behind} of {} {}s",
            progress.current + behind,
            progress.noun()
        ))),
    }
}

/// Reads only the object's metadata.
async fn version_of(cluster: &Cluster, object: &Object) -> Result<u64, Error> {
    let kind = match object.is_secret {
        true => ApiResource::erase::<Secret>(&()),
        false => ApiResource::erase::<ConfigMap>(&()),
    };
    let namespace = Some(&*cluster.namespace);
    let found = match cluster
        .call(cluster.api(&kind, namespace).get_metadata_opt(&object.name))
        .await
    {
        Err(Error::Forbidden(cause)) => {
            return Err(Error::Usage(format!(
                "{cause}. To wait for it, you need the right to get it"
            )));
        }
        found => found?.ok_or_else(|| not_found(&kind.kind, namespace, &object.name))?,
    };
    (found
        .resource_version()
        .and_then(|version| version.parse().ok()))
    .ok_or_else(|| {
        Error::Usage(
            "this API server's resource versions are not numbers, so they cannot be compared"
                .to_owned(),
        )
    })
}

fn print(printer: &Printer, progress: &Progress, object: &Object) -> Result<(), Error> {
    for NotLive { pod, how } in &progress.not_live {
        warn(&format!("the pod {pod} uses {object} {how}"));
    }
    for Behind {
        pod, volume, cause, ..
    } in &progress.not_mounted
    {
        warn(&format!(
            "the pod {pod} has not mounted the volume {volume:?} yet: {cause}"
        ));
    }
    let row = |own: &Behind| {
        [&own.pod, &own.volume, &own.node, &own.cause]
            .map(String::clone)
            .into()
    };
    let noun = progress.noun();
    match (progress.behind.len(), progress.current) {
        (0, 0) => line(&format!("{object} is in no mounted live volume")),
        (0, 1) => line(&format!("{object} is current in its 1 {noun}")),
        (0, count) => line(&format!("{object} is current in all {count} {noun}s")),
        _ => printer.table(
            &["POD", "VOLUME", "NODE", "CAUSE"],
            progress.behind.iter().map(row),
        ),
    }
}

impl Waiter<'_> {
    /// Lists the pods again each time, since they come and go meanwhile.
    async fn look(&mut self) -> Result<Progress, Error> {
        let mut progress = Progress::default();
        let mut namespaces = self.logins.namespaces();
        namespaces.insert(&self.cluster.namespace);
        // One list of all pods is quicker than many of one namespace.
        let namespace = (namespaces.len() == 1).then(|| self.cluster.namespace.clone());
        for pod in self.cluster.list::<Pod>(namespace.as_deref()).await? {
            self.add_pod(&pod, &mut progress);
        }
        if progress.behind.is_empty() {
            return Ok(progress);
        }
        let wanted = BTreeSet::from_iter(progress.behind.iter().map(|own| own.node.clone()));
        let mut nodes = nodes_with_agents(self.cluster).await?;
        nodes.retain(|node| wanted.contains(&node.name_any()));
        let query = FlexQuerySpec {
            namespace,
            ..Default::default()
        };
        let Answers {
            items, unanswered, ..
        } = ask(self.cluster, &nodes, query).await?;
        let reports = std::collections::BTreeMap::from_iter(items.iter().map(|own| {
            (
                (&own.node, &own.report.pod_uid, &own.report.volume),
                &own.report,
            )
        }));
        for mut own in std::mem::take(&mut progress.behind) {
            let report = reports
                .get(&(&own.node, &own.pod_uid, &own.volume))
                .copied();
            let shown = report
                .and_then(|report| report.versions.get(&self.object.to_string())?.parse().ok());
            if shown >= Some(self.version) {
                self.done.insert((own.pod_uid, own.volume));
                progress.current += 1;
                continue;
            }
            let silence = unanswered.get(&own.node).filter(|_| report.is_none());
            let error =
                report.and_then(|report| report.last_error.as_ref().filter(|_| report.unhealthy));
            // A first mount that is under way may have read the object before its edit.
            let is_unmounted = report.is_none_or(|own| {
                error.is_some() && matches!(own.state, VolumeState::Mounting | VolumeState::Failed)
            });
            let usual = if report.is_some() {
                "the edit has not reached it, or waits for spreadSeconds or for refresh"
            } else {
                "the node does not have the volume"
            };
            own.cause = silence
                .or(error.map(|error| &error.text))
                .map_or(usual, String::as_str)
                .to_owned();
            match own.is_starting && is_unmounted && silence.is_none() {
                true => progress.not_mounted.push(own),
                false => progress.behind.push(own),
            }
        }
        Ok(progress)
    }

    fn add_pod(&self, pod: &Pod, progress: &mut Progress) {
        let phase = pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        let Some((spec, node)) = (pod.spec.as_ref())
            .and_then(|spec| Some((spec, spec.node_name.as_ref()?)))
            .filter(|_| !matches!(phase, Some("Succeeded" | "Failed")))
        else {
            return;
        };
        let (mut found, pod_uid) = (uses(spec, &self.object), pod.uid().unwrap_or_default());
        let mut name = pod.name_any();
        if let Some(other) = pod.namespace().filter(|own| *own != self.cluster.namespace) {
            name = format!("{other}/{name}");
            (found.live_volumes, found.not_live) = Default::default();
        }
        let live = found.live_volumes.len();
        self.logins.add_uses(pod, &mut found);
        progress.has_logins |= found.live_volumes.len() > live;
        progress
            .not_live
            .extend(found.not_live.into_iter().map(|how| NotLive {
                pod: name.clone(),
                how,
            }));
        for volume in found.live_volumes {
            if self.done.contains(&(pod_uid.clone(), volume.clone())) {
                progress.current += 1;
                continue;
            }
            progress.behind.push(Behind {
                pod: name.clone(),
                volume,
                node: node.clone(),
                cause: String::new(),
                pod_uid: pod_uid.clone(),
                is_starting: phase == Some("Pending"),
            });
        }
    }
}
