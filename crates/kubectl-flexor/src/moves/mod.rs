//! Implements `kubectl flexor move` and `evacuate`. The controller does the moves. These commands choose the nodes and evict
//! the pods, and keep all their state on the PersistentVolumes, so a second run goes on where the first has stopped.

mod facts;
mod fit;
mod follow;
mod leftovers;
mod plan;
mod workloads;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flexor_api::{Action, FlexQuerySpec, FlexTask, Transfer, show_bytes};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Semaphore;

pub use self::plan::Refusal;
use self::{
    facts::Facts,
    follow::Follower,
    leftovers::Leftover,
    plan::{Group, Plan},
};
use crate::{
    ask::ask,
    cluster::{Cluster, DryRun, not_found, timeout},
    error::Error,
    names,
    output::{Printer, printable},
    storage::{claim_key, size_of},
};

/// The volumes of a pod wait for each other, so all that have begun must fit within the controller's limit for a node.
const VOLUMES_AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct MoveFlags {
    /// The claims, each as pvc/NAME. Name all the local claims of a pod
    #[arg(value_name = "CLAIM", required = true)]
    claims: Vec<String>,
    /// The new node
    #[arg(long, value_name = "NODE")]
    to: String,
    #[command(flatten)]
    shared: SharedFlags,
}

#[derive(clap::Args)]
pub struct EvacuateFlags {
    /// The node to empty
    node: String,
    #[command(flatten)]
    shared: SharedFlags,
}

#[derive(clap::Args)]
struct SharedFlags {
    /// Also evict pods that nothing would create again
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait. The moves go on without this command, up to the eviction. 0 is for ever
    #[arg(long, default_value = "0", value_name = "TIME", value_parser = timeout)]
    timeout: Duration,
}

/// One claim's line in the result.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    namespace: String,
    name: String,
    volume: String,
    size: String,
    used_bytes: Option<u64>,
    from: String,
    to: Option<String>,
    pods: Vec<String>,
    error: Option<String>,
}

/// How far each move's copy has come, by the name of its volume.
pub async fn transfers(cluster: &Cluster) -> Result<BTreeMap<String, Transfer>, Error> {
    let tasks = cluster.list::<FlexTask>(None).await?.into_iter();
    let own = tasks.filter(|task| task.spec.action == Action::Send && task.spec.moving.is_some());
    Ok(own
        .filter_map(|task| Some((task.spec.volume.handle, task.status?.transfer?)))
        .collect())
}

pub fn show_transfer(own: Transfer) -> String {
    let [bytes, rate] = [own.bytes, own.bytes_per_second].map(|own| show_bytes(own.unsigned_abs()));
    format!("{bytes} at {rate}/s")
}

fn with_rights(error: Error) -> Error {
    match error {
        Error::Forbidden(cause) => Error::Usage(format!(
            "{cause}. To move, you need flexor-view, and the rights to edit PersistentVolumes, to evict pods, and to list workloads, \
             CSIStorageCapacities, and ConfigMaps in Flexor's namespace"
        )),
        other => other,
    }
}

fn require_node<'a>(facts: &Facts, text: &'a str) -> Result<&'a str, Error> {
    let name = names::node(text)?;
    (facts
        .nodes
        .iter()
        .any(|own| own.name_any() == name)
        .then_some(name))
    .ok_or_else(|| not_found("Node", None, name))
}

pub async fn move_claims(
    cluster: &Cluster,
    printer: &Printer,
    flags: &MoveFlags,
) -> Result<(), Error> {
    let run = async {
        let mut facts = Facts::read(cluster).await?;
        let to = require_node(&facts, &flags.to)?;
        let claims = flags
            .claims
            .iter()
            .map(|own| names::claim(own))
            .collect::<Result<BTreeSet<_>, _>>()?;
        let plans = plan::for_claims(
            &mut facts,
            &cluster.namespace,
            &claims,
            to,
            flags.shared.force,
        )?;
        let items = carry_out(cluster, printer, &flags.shared, &facts, &plans).await?;
        report(printer, &flags.shared, &items, &[])
    };
    run.await.map_err(with_rights)
}

pub async fn evacuate(
    cluster: &Cluster,
    printer: &Printer,
    flags: &EvacuateFlags,
) -> Result<(), Error> {
    let (node, dry_run) = (names::node(&flags.node)?, flags.shared.dry_run.is_set());
    let run = async {
        // The cordon comes first, so that no new volume is made here after the list.
        let (nodes, cordon) = (
            Api::<Node>::all(cluster.client.clone()),
            Patch::Merge(json!({"spec": {"unschedulable": true}})),
        );
        cluster
            .call(nodes.patch(
                node,
                &PatchParams {
                    dry_run,
                    ..PatchParams::default()
                },
                &cordon,
            ))
            .await?;
        printer.progress(&format!(
            "node/{node} cordoned{}",
            if dry_run { " (dry run)" } else { "" }
        ))?;
        let (mut items, mut tried) = (vec![], BTreeSet::new());
        // A claim that was being provisioned at the cordon shows only in a later list.
        let facts = loop {
            let mut facts = Facts::read(cluster).await?;
            let plans = plan::for_node(&mut facts, node, &tried, flags.shared.force);
            items.append(&mut carry_out(cluster, printer, &flags.shared, &facts, &plans).await?);
            tried.extend(items.iter().map(|own| own.volume.clone()));
            if plans.is_empty() || dry_run {
                break facts;
            }
        };
        let has_failed = |volume: &str| {
            items
                .iter()
                .any(|own| own.volume == volume && (dry_run || own.error.is_some()))
        };
        let left = leftovers::find(cluster, &facts, node, has_failed).await?;
        report(printer, &flags.shared, &items, &left)?;
        match dry_run {
            true => Ok(()),
            false => printer.progress(&format!("node/{node} evacuated")),
        }
    };
    run.await.map_err(with_rights)
}

async fn carry_out(
    cluster: &Cluster,
    printer: &Printer,
    flags: &SharedFlags,
    facts: &Facts,
    plans: &[Plan],
) -> Result<Vec<Item>, Error> {
    let mut items = Vec::from_iter(plans.iter().map(items_of));
    if flags.dry_run.is_set() {
        add_usage(cluster, facts, items.iter_mut().flatten().collect()).await?;
        return Ok(items.into_iter().flatten().collect());
    }
    let (evictions, turns) = (
        cluster.client_without_retries()?,
        Semaphore::new(VOLUMES_AT_ONCE),
    );
    let each = plans
        .iter()
        .zip(&mut items)
        .map(async |(Plan { group, to }, items)| {
            let outcome = match to {
                Ok(to) => {
                    let _turn = turns
                        .acquire_many(group.volumes.len().min(VOLUMES_AT_ONCE) as u32)
                        .await;
                    Follower::new(cluster, &evictions, printer, group, to, flags.force)
                        .run()
                        .await
                }
                Err(refusal) => Err(refusal.clone().into()),
            };
            let error = match outcome {
                Err(Error::Move(refusal)) => Some(refusal.to_string()),
                other => other.map(|()| None)?,
            };
            for item in items {
                let claim = format!("persistentvolumeclaim/{} in {}", item.name, item.namespace);
                match (&error, &item.to) {
                    (Some(error), _) => {
                        eprintln!("{}", printable(&format!("{claim} not moved: {error}")))
                    }
                    (None, Some(to)) if *to == item.from => {
                        printer.progress(&format!("{claim} is on {to}"))?
                    }
                    (None, to) => printer.progress(&format!(
                        "{claim} moved to {}",
                        to.as_deref().unwrap_or_default()
                    ))?,
                }
                item.error.clone_from(&error);
            }
            Ok::<_, Error>(())
        });
    let awaited = "the moves, which go on up to the eviction: run this again, or see kubectl flexor claims -A";
    (tokio::time::timeout(flags.timeout, futures::future::try_join_all(each)).await)
        .map_err(|_| Error::Timeout(awaited.to_owned()))??;
    Ok(items.into_iter().flatten().collect())
}

fn items_of(Plan { group, to }: &Plan) -> Vec<Item> {
    let Group {
        namespace, volumes, ..
    } = group;
    let item = |(volume, from): &(_, String)| Item {
        namespace: namespace.clone(),
        name: claim_key(volume).unwrap_or_default().1.to_owned(),
        volume: volume.name_any(),
        size: size_of(volume).to_owned(),
        used_bytes: None,
        from: from.clone(),
        to: to.clone().ok(),
        pods: group.pods_to_evict().map(ResourceExt::name_any).collect(),
        error: to.as_ref().err().map(Refusal::to_string),
    };
    volumes.iter().map(item).collect()
}

/// Only a mounted volume has a figure.
async fn add_usage(cluster: &Cluster, facts: &Facts, items: Vec<&mut Item>) -> Result<(), Error> {
    let agents = facts
        .agents
        .iter()
        .filter(|agent| items.iter().any(|own| own.from == agent.name_any()));
    let answers = ask(
        cluster,
        &Vec::from_iter(agents.cloned()),
        FlexQuerySpec::default(),
    )
    .await?;
    for item in items {
        let mounts = answers.items.iter().filter(|own| {
            (&own.report.namespace, &own.report.volume) == (&item.namespace, &item.volume)
        });
        item.used_bytes = mounts.filter_map(|own| own.report.used_bytes).max();
    }
    Ok(())
}

fn report(
    printer: &Printer,
    flags: &SharedFlags,
    items: &[Item],
    left: &[Leftover],
) -> Result<(), Error> {
    printer.print(&json!({"items": items, "left": left}), || {
        if flags.dry_run.is_set() && !items.is_empty() {
            let row = |own: &Item| {
                let (size, used) = (
                    own.size.clone(),
                    own.used_bytes.map(show_bytes).unwrap_or_default(),
                );
                let note = own.error.clone().unwrap_or_else(|| own.pods.join(","));
                let to = own.to.clone().unwrap_or_default();
                vec![
                    own.namespace.clone(),
                    own.name.clone(),
                    size,
                    used,
                    own.from.clone(),
                    to,
                    note,
                ]
            };
            printer.table(
                &["NAMESPACE", "NAME", "SIZE", "USED", "FROM", "TO", "EVICTS"],
                items.iter().map(row),
            )?;
        }
        left.iter()
            .try_for_each(|own| printer.progress(&format!("{} stays: {}", own.object, own.cause)))
    })?;
    match items.iter().filter(|own| own.error.is_some()).count()
        + left.iter().filter(|own| own.has_claim).count()
    {
        0 => Ok(()),
        1 => Err(Error::Findings(
            "the data of 1 claim stays where it is".to_owned(),
        )),
        count => Err(Error::Findings(format!(
            "the data of {count} claims stays where it is"
        ))),
    }
}
