//! This file chooses a node for each claim that waits for its volume, and begins an attempt there.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flexor_api::{FLEX_CSI_DRIVER, Problem, StorageTask, TaskAction};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};

use super::{
    attempts::claim_of,
    kept,
    planner::{PROVISIONING_FAILED, Planner, Step},
};
use crate::controller::{
    context::Snapshot,
    objects::{
        Volume,
        claim::{self, CLONING_FINALIZER, Claim},
    },
    provisioning::{
        attempt::Attempt,
        board::{Progress, new_task},
        request::{DataSource, Refusal, Request, data_source},
    },
    storage::is_inside,
    store::{Objects, has_finalizer},
};

/// The watch of StorageClasses starts with the first claim, and needs a moment.
const CLASSES_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// Up to this many failures, a claim's next try does not wait if it is on another node.
const QUICK_TRIES: usize = 3;
/// A namespace gets no new volume while it has this many attempts whose claims are gone.
const MAX_ORPHANS: usize = 32;
/// The same, while its claims keep this many released volumes, which no ResourceQuota counts either.
const MAX_KEPT: usize = 2;

/// The nodes that can make a volume, or why none can. The key is the class, and the volume to copy.
type Candidates<'a> = BTreeMap<(String, Option<&'a str>), Result<Vec<&'a str>, String>>;

pub fn plan(planner: &mut Planner, classes: impl FnOnce() -> Option<Objects<StorageClass>>) {
    let snapshot = planner.snapshot;
    let waiting = waiting_claims(snapshot);
    unprotect_sources(planner, &waiting);
    planner.backlog.claims = waiting.len();
    if waiting.is_empty() {
        return;
    }
    let (classes, mut candidates) = (classes(), Candidates::new());
    let (orphans, kept) = (orphans_by_namespace(planner), kept::by_namespace(snapshot));
    for claim in waiting {
        let uid = claim.uid().unwrap_or_default();
        // This also keeps the claim's backoff while its attempt runs.
        planner.retry(&uid);
        if snapshot.config_maps.contains_key(&Attempt::name_for(&uid)) {
            continue;
        }
        let name = claim::class_name(claim).unwrap_or_default();
        let outcome = match classes.as_ref().map(|classes| classes.get(name)) {
            Some(Some(class)) if class.provisioner != FLEX_CSI_DRIVER => Ok(()),
            Some(Some(_)) if orphans.get(&claim.namespace()) >= Some(&MAX_ORPHANS) => {
                Err(Refusal::TooManyOrphans(MAX_ORPHANS))
            }
            Some(Some(_)) if kept.get(&claim.metadata.namespace) >= Some(&MAX_KEPT) => {
                Err(Refusal::TooManyKept(MAX_KEPT))
            }
            Some(Some(class)) => begin(planner, claim, class, &mut candidates),
            Some(None) => Err(Refusal::NoClass(name.to_owned())),
            None if planner.has_waited(&uid, CLASSES_GRACE_PERIOD) => {
                Err(Refusal::ClassesUnreadable)
            }
            None => Ok(()),
        };
        outcome.unwrap_or_else(|refusal| warn(planner, claim, refusal));
    }
}

/// Counts the attempts whose claims have been deleted. No ResourceQuota counts those.
fn orphans_by_namespace(planner: &Planner) -> BTreeMap<Option<String>, usize> {
    let mut counts = BTreeMap::new();
    for attempt in planner.attempts {
        if claim_of(attempt, planner.snapshot).is_none() {
            let claim = attempt.volume.spec.claim_ref.as_ref();
            *counts
                .entry(claim.and_then(|claim| claim.namespace.clone()))
                .or_default() += 1;
        }
    }
    counts
}

/// The namespaces take turns, so that one with many claims does not hold up the others.
fn waiting_claims(snapshot: &Snapshot) -> Vec<&Claim> {
    let all = snapshot.claims.values().map(|claim| &**claim);
    let mut waiting: Vec<_> = all
        .filter(|claim| {
            claim::waits_for_volume(claim)
                && !matches!(data_source(claim), Some(DataSource::Populator))
        })
        .collect();
    if !waiting.is_empty() {
        let mut unserved: BTreeSet<&str> = waiting
            .iter()
            .filter_map(|claim| claim.metadata.uid.as_deref())
            .collect();
        for uid in snapshot
            .volumes
            .values()
            .filter_map(|volume| volume.claim_uid())
        {
            unserved.remove(uid);
        }
        waiting.retain(|claim| {
            claim
                .metadata
                .uid
                .as_deref()
                .is_some_and(|uid| unserved.contains(uid))
        });
    }
    waiting.sort_by_key(|claim| &claim.metadata.creation_timestamp);
    let mut counts = BTreeMap::new();
    let mut turns: Vec<_> = (waiting.into_iter())
        .map(|claim| {
            (
                *counts
                    .entry(&claim.metadata.namespace)
                    .and_modify(|count| *count += 1)
                    .or_insert(0),
                claim,
            )
        })
        .collect();
    turns.sort_by_key(|(turn, _)| *turn);
    turns.into_iter().map(|(_, claim)| claim).collect()
}

fn warn(planner: &mut Planner, claim: &Claim, message: impl ToString) {
    let problem = Problem::new(PROVISIONING_FAILED, message);
    planner.warn(
        &claim.uid().unwrap_or_default(),
        claim.object_ref(&()),
        problem,
    );
}

fn begin<'a>(
    planner: &mut Planner<'a, '_>,
    claim: &'a Claim,
    class: &StorageClass,
    candidates: &mut Candidates<'a>,
) -> Result<(), Refusal> {
    let (snapshot, uid) = (planner.snapshot, claim.uid().unwrap_or_default());
    let waits_for_pod = class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
    let selected = claim::selected_node(claim).filter(|_| waits_for_pod);
    if waits_for_pod && selected.is_none() {
        return Ok(());
    }
    // No two tries share a name, so the clean-up of one can never delete what another has made.
    let mut name = format!("pvc-{uid}");
    if planner.history.has_past(&uid) || snapshot.volumes.contains_key(&name) {
        name = format!("{name}-{:06x}", fastrand::u32(..1 << 24));
    }
    let request = Request::check(name, claim, class, snapshot)?;
    let source = request.source.map(|(_, volume)| volume);
    // A clone has to be made where its source is. The scheduler then sees the new volume's affinity, and
    // sends the pod there.
    let selected =
        selected.filter(|node| source.is_none_or(|source| is_inside(node, source, snapshot)));
    let Some(node) = selected.or_else(|| choose_node(planner, &request, candidates)) else {
        return Ok(());
    };
    let capabilities = match request.check_node(node, snapshot) {
        Ok(capabilities) => capabilities,
        Err(unfit) => {
            warn(
                planner,
                claim,
                format!(
                    "The scheduler has to choose again. {node} cannot make the volume, since {unfit}"
                ),
            );
            planner.steps.push(Step::Reschedule(claim));
            return Ok(());
        }
    };
    request.check_capabilities(capabilities)?;
    let retry = planner.retry(&uid);
    let is_quick =
        retry.failures <= QUICK_TRIES && !retry.failed_nodes.iter().any(|failed| failed == node);
    if !is_quick && !planner.may_try(&uid) {
        return Ok(());
    }
    let manifest = request.manifest(&snapshot.nodes[node]);
    let volume: Volume = serde_json::from_value(manifest.clone()).unwrap_or_default();
    let action = match volume.provisioner_secret() {
        Some(_) => TaskAction::CheckSecret,
        None => TaskAction::making(source.is_some()),
    };
    let Some(task) = new_task(action, &uid, &volume) else {
        return Ok(());
    };
    // Without its Secret, `delete` could not run either, and the attempt could never end.
    if task.secret.is_some() && !is_secret_readable(planner, claim, node, &task) {
        return Ok(());
    }
    if task.secret.is_some() || planner.board.reserve(node, &task) {
        planner.history.record_try(&uid);
        planner.steps.push(Step::Begin {
            claim,
            source: request.source.map(|(claim, _)| claim),
            record: Attempt::new_record(&uid, &manifest, node, source.map(Volume::name)).into(),
            message: format!(
                "{} is making the volume {} on {node}",
                request.driver.spec.driver, request.name
            ),
        });
    }
    Ok(())
}

/// Has a node try to read the Secret. All agents have the same rights, so it does not matter which one does.
fn is_secret_readable(
    planner: &mut Planner,
    claim: &Claim,
    node: &str,
    task: &StorageTask,
) -> bool {
    let uid = claim.uid().unwrap_or_default();
    match planner.board.follow(task.action, &uid) {
        Progress::NotStarted if planner.may_try(&uid) => planner.board.start(node, task.clone()),
        Progress::Running { node, .. } if !planner.snapshot.reachable.contains(node) => {
            planner.board.withdraw(task.action, &uid)
        }
        Progress::Running { node, task } if planner.is_overdue(task) => {
            planner.board.withdraw(task.action, &uid);
            let message = format!(
                "The agent on {node} does not say whether it can read the Secret: see its log"
            );
            let problem = Problem::new(PROVISIONING_FAILED, message);
            planner.report_failure(&uid, &task.id, node, claim.object_ref(&()), problem);
        }
        Progress::NotStarted | Progress::Running { .. } => {}
        Progress::Ended { result, .. } => {
            let Some(error) = &result.error else {
                return true;
            };
            planner.board.withdraw(task.action, &uid);
            let problem = Problem::new(
                PROVISIONING_FAILED,
                format!("The volume is not made, since {error}"),
            );
            planner.report_failure(&uid, &result.id, "", claim.object_ref(&()), problem);
        }
    }
    false
}

/// Chooses among the nodes that can make the volume, and prefers one on which the claim has not failed.
fn choose_node<'a>(
    planner: &mut Planner<'a, '_>,
    request: &Request<'a, '_>,
    candidates: &mut Candidates<'a>,
) -> Option<&'a str> {
    let key = (
        request.class.name_any(),
        request.source.map(|(_, volume)| volume.name()),
    );
    let nodes = match candidates
        .entry(key)
        .or_insert_with(|| able_nodes(request, planner.snapshot))
    {
        Ok(nodes) => nodes,
        Err(message) => {
            warn(planner, request.claim, message);
            return None;
        }
    };
    let uid = request.claim.uid().unwrap_or_default();
    let retry = planner.retry(&uid);
    // Each claim starts at a node of its own, which spreads the volumes.
    let start = uid.bytes().fold(retry.failures, |sum, byte| {
        sum.wrapping_mul(31).wrapping_add(byte.into())
    }) % nodes.len();
    let mut in_turn = nodes[start..].iter().chain(&nodes[..start]);
    let untried = in_turn.find(|node| !retry.failed_nodes.iter().any(|failed| failed == *node));
    Some(untried.unwrap_or(&nodes[start]))
}

fn able_nodes<'a>(request: &Request, snapshot: &'a Snapshot) -> Result<Vec<&'a str>, String> {
    let is_near_source = |node: &str| {
        request
            .source
            .is_none_or(|(_, source)| is_inside(node, source, snapshot))
    };
    let (mut able, mut tainted, mut first_unfit) = (vec![], vec![], None);
    for (name, node) in snapshot
        .nodes
        .iter()
        .filter(|(name, _)| is_near_source(name))
    {
        // Most pods could not follow a volume to a node that is cordoned or tainted.
        let is_tainted = node
            .spec
            .taints
            .iter()
            .any(|taint| taint.effect != "PreferNoSchedule");
        match request.check_node(name, snapshot) {
            Ok(_) if is_tainted => tainted.push(&**name),
            Ok(_) => able.push(&**name),
            Err(unfit) => drop(first_unfit.get_or_insert((name, unfit))),
        }
    }
    ([able, tainted].into_iter().find(|nodes| !nodes.is_empty())).ok_or_else(|| match first_unfit {
        Some((node, unfit)) => {
            format!("No node can make the volume now. For example, {node} cannot, since {unfit}")
        }
        None => "No node is left that can use the volume to copy".to_owned(),
    })
}

/// A source keeps its finalizer while it is copied, and between tries unless it has been deleted.
fn unprotect_sources(planner: &mut Planner, waiting: &[&Claim]) {
    let snapshot = planner.snapshot;
    let protected = snapshot
        .claims
        .values()
        .filter(|claim| has_finalizer(&***claim, CLONING_FINALIZER));
    for source in protected {
        // Other provisioners use the same finalizer on their own claims.
        let Some(volume) =
            claim::volume_name(source).filter(|name| snapshot.volumes.contains_key(*name))
        else {
            continue;
        };
        let is_named_by = |clone: &&Claim| {
            clone.metadata.namespace == source.metadata.namespace
                && matches!(data_source(clone), Some(DataSource::Claim(name)) if Some(name) == source.metadata.name.as_deref())
        };
        let is_awaited =
            source.metadata.deletion_timestamp.is_none() && waiting.iter().any(is_named_by);
        if !is_awaited
            && !planner
                .attempts
                .iter()
                .any(|attempt| attempt.copied() == Some(volume))
        {
            planner.steps.push(Step::UnprotectSource(source));
        }
    }
}
