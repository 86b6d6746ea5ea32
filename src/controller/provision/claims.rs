//! This file chooses a node for each claim that waits for its volume, and begins an attempt there.

use std::time::Duration;

use flexor_api::{Action, FLEX_CSI_DRIVER, FlexTaskSpec, Problem};
use k8s_openapi::api::{core::v1::ObjectReference, storage::v1::StorageClass};
use kube::{Resource, ResourceExt};

use super::{
    attempts::has_owner,
    request::{Refusal, Request},
    source::{Source, has_atomic_clone},
    step::{PROVISIONING_FAILED, Planner, Step},
};
use crate::controller::{
    cache::{Snapshot, Stored, Term, has_finalizer},
    capacity,
    delete::keeps_its_volume,
    objects::{
        Attempt, Reading, Volume, bytes,
        claim::{self, CLONING_FINALIZER, Claim, DataSource, data_source},
    },
    tasks::{Subject, is_inside, provisioning_task},
};

/// A watch that fails for a moment gets no event.
const CLASSES_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// A claim that waits for the scheduler does not follow each node's figure, and looks again this often.
const ROOM_PERIOD: Duration = Duration::from_secs(10);
/// Up to this many failures, a claim's next try does not wait if it is on another node.
const QUICK_TRIES: usize = 3;
/// A namespace gets no new volume while it has this many attempts whose claims are gone.
const MAX_ORPHANS: usize = 32;
/// The same, while its claims keep this many released volumes.
const MAX_KEPT: usize = 2;
/// The same, while this many volumes of its deleted claims are kept for a time.
const MAX_DELETED: usize = 100;

pub fn is_waiting(claim: &Claim, snapshot: &Snapshot) -> bool {
    claim::waits_for_volume(claim)
        && !matches!(data_source(claim), Some(DataSource::Populator))
        && !snapshot
            .volumes
            .any_has(Term::ClaimUid(&claim.uid().unwrap_or_default()))
}

pub fn plan<'a>(planner: &mut Planner<'a>, claim: &'a Claim) {
    if planner.snapshot.classes.if_current().is_some() {
        begin(planner, claim).unwrap_or_else(|refusal| warn(planner, claim, refusal));
    } else if planner.has_waited("classes", CLASSES_GRACE_PERIOD) {
        warn(
            planner,
            claim,
            "The controller cannot read StorageClasses: see its log",
        );
    }
}

/// The scheduler tells only the pod, and does not say how much room there is.
pub fn report_if_no_room(planner: &mut Planner, claim: &Claim) {
    let snapshot = planner.snapshot;
    let class = claim::class_name(claim).and_then(|name| snapshot.classes.if_current()?.get(name));
    let class = class.filter(|own| own.provisioner == FLEX_CSI_DRIVER && waits_for_pod(own));
    let is_unplaced = claim::is_unbound(claim) && claim::selected_node(claim).is_none();
    let Some((class, size)) =
        (class.filter(|_| is_unplaced)).zip(claim::request(claim).and_then(bytes))
    else {
        return;
    };
    let name = class.name_any();
    let check = || capacity::check_fits(&name, size, snapshot);
    match planner.check_rarely(&format!("room {name} {size}"), check) {
        Ok(()) => drop(planner.has_come(planner.now + ROOM_PERIOD)),
        Err(message) => planner.warn(
            "room",
            claim.object_ref(&()),
            Problem::new("NoRoom", message),
        ),
    }
}

fn waits_for_pod(class: &StorageClass) -> bool {
    class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")
}

/// No ResourceQuota counts an attempt whose claim has been deleted, or a released volume.
fn check_namespace(claim: &Claim, snapshot: &Snapshot) -> Result<(), Refusal> {
    let namespace = Term::Namespace(claim.metadata.namespace.as_deref().unwrap_or_default());
    let attempts = snapshot.attempts.with(namespace);
    if attempts.filter(|own| !has_owner(own, snapshot)).count() >= MAX_ORPHANS {
        return Err(Refusal::TooManyOrphans(MAX_ORPHANS));
    }
    if snapshot.volumes.keys_with(namespace).count() >= MAX_DELETED {
        return Err(Refusal::TooManyDeleted(MAX_DELETED));
    }
    let unbound = snapshot.claims.with(namespace);
    match unbound
        .filter(|own| keeps_its_volume(own, snapshot))
        .count()
        >= MAX_KEPT
    {
        true => Err(Refusal::TooManyKept(MAX_KEPT)),
        false => Ok(()),
    }
}

fn warn(planner: &mut Planner, claim: &Claim, message: impl ToString) {
    let problem = Problem::new(PROVISIONING_FAILED, message);
    planner.warn(
        &claim.uid().unwrap_or_default(),
        claim.object_ref(&()),
        problem,
    );
}

fn begin<'a>(planner: &mut Planner<'a>, claim: &'a Claim) -> Result<(), Refusal> {
    let (snapshot, uid) = (planner.snapshot, claim.uid().unwrap_or_default());
    let class = claim::class_name(claim).unwrap_or_default();
    let class = (snapshot.classes.get(class)).ok_or_else(|| Refusal::NoClass(class.to_owned()))?;
    let waits_for_pod = waits_for_pod(class);
    let selected = claim::selected_node(claim).filter(|_| waits_for_pod);
    if class.provisioner != FLEX_CSI_DRIVER || waits_for_pod && selected.is_none() {
        return Ok(());
    }
    let namespace = format!("namespace {:?}", claim.metadata.namespace);
    let check = || check_namespace(claim, snapshot).map_err(|refusal| refusal.to_string());
    if let Err(message) = planner.check_rarely(&namespace, check) {
        warn(planner, claim, message);
        return Ok(());
    }
    let is_known = !snapshot.claims.was_listed(&claim.key());
    let request = Request::check(
        volume_name(planner, &uid, format!("pvc-{uid}"), is_known),
        claim,
        class,
        snapshot,
    )?;
    let source = Source::of_claim(claim, snapshot)?;
    let node = match selected {
        Some(node) => node,
        None => choose_node(
            planner,
            &request,
            &uid,
            source.as_ref().map(|own| &*own.volume),
        )?,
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
    let Some(manifest) = snapshot.nodes.get(node).map(|node| request.manifest(node)) else {
        return Ok(());
    };
    let mut reading = None;
    if let Some(source) = &source {
        let reader = source.choose_reader(planner, Some(node))?;
        reading = Some((source, source.reading(reader, &[request.pause_seconds()])?));
    }
    let beginning = Beginning {
        record: Attempt::name_for(&uid),
        uid: &uid,
        id: &uid,
        subject: Subject::Claim(claim),
        about: claim.object_ref(&()),
        node,
        manifest,
        source: reading,
    };
    beginning.begin(planner)
}

/// No two tries share a name, so the clean-up of one can never delete what another has made. The plain name is only for an
/// object whose whole past this leader has seen, so a leader that forgets only becomes more careful.
pub fn volume_name(planner: &mut Planner, id: &str, plain: String, is_past_known: bool) -> String {
    match is_past_known
        && !planner.retry(id).was_tried
        && !planner.snapshot.volumes.contains_key(&plain)
    {
        true => plain,
        false => format!("{plain}-{:06x}", fastrand::u32(..1 << 24)),
    }
}

/// An attempt that is about to begin, for a claim or a snapshot.
pub struct Beginning<'a, 'b> {
    pub record: String,
    /// The owner's UID.
    pub uid: &'b str,
    /// What [`volume_name`] was given.
    pub id: &'b str,
    pub subject: Subject<'a>,
    pub about: ObjectReference,
    pub node: &'b str,
    pub manifest: serde_json::Value,
    pub source: Option<(&'b Source<'a>, Reading)>,
}

impl<'a> Beginning<'a, '_> {
    pub fn begin(self, planner: &mut Planner<'a>) -> Result<(), Refusal> {
        let (snapshot, uid, node) = (planner.snapshot, self.uid, self.node);
        let volume: Volume = serde_json::from_value(self.manifest.clone()).unwrap_or_default();
        let driver = volume.driver().unwrap_or_default();
        if let Some((source, reading)) = &self.source {
            let is_atomic = has_atomic_clone(node, driver, snapshot);
            if !(is_atomic && source.suits_clone(&volume, node, snapshot)) {
                (source.check_writers(reading.node.as_deref().unwrap_or(node), snapshot))
                    .map_err(Refusal::Waits)?;
            }
        }
        let retry = planner.retry(uid);
        let is_quick = retry.failures <= QUICK_TRIES
            && !retry.failed_nodes.iter().any(|failed| failed == node);
        if !is_quick && !planner.may_try(uid) {
            return Ok(());
        }
        let Some(task) = provisioning_task(node, Action::making(self.source.is_some()), &volume)
        else {
            return Ok(());
        };
        // Without its Secret, `delete` could not run either, and the attempt could never end.
        if task.secret.is_some() && !is_secret_readable(planner, &self, &task) {
            return Ok(());
        }
        // The attempt takes over the slot of the check.
        if task.secret.is_some() || planner.reserve(&task) {
            planner.retry(self.id).was_tried = true;
            let source = self
                .source
                .as_ref()
                .map(|(source, reading)| (source.volume.name(), reading));
            planner.steps.push(Step::Begin {
                source: self.source.as_ref().and_then(|(source, _)| source.claim),
                record: Attempt::new_record(self.record, &self.manifest, node, source).into(),
                message: format!("{driver} is making the volume {} on {node}", volume.name()),
                about: self.about.into(),
            });
        }
        Ok(())
    }
}

/// Has a node try to read the Secret. All agents have the same rights, so it does not matter which one does.
fn is_secret_readable<'a>(
    planner: &mut Planner<'a>,
    beginning: &Beginning<'a, '_>,
    making: &FlexTaskSpec,
) -> bool {
    let (uid, action, subject) = (beginning.uid, Action::CheckSecret, beginning.subject);
    let Some(task) = planner.board.follow(action, subject) else {
        let check = FlexTaskSpec {
            action,
            ..making.clone()
        };
        if planner.may_try(uid) && planner.reserve(&check) {
            planner.board.start(subject, check);
        }
        return false;
    };
    let node = &task.spec.node;
    let message = match task.result().map(|result| &result.error) {
        Some(None) => return true,
        Some(Some(error)) => format!("The volume is not made, since {error}"),
        None if !planner.snapshot.is_reachable(node) => {
            planner.board.withdraw(task);
            return false;
        }
        None if planner.is_overdue(task) => {
            format!("The agent on {node} does not say whether it can read the Secret: see its log")
        }
        None => return false,
    };
    let problem = Problem::new(PROVISIONING_FAILED, message);
    planner.report_failure(uid, task, beginning.about.clone(), problem);
    false
}

/// Chooses among the nodes that can make the volume. It prefers one that has room, on which the claim has not failed, and
/// that can reach the source.
pub fn choose_node<'a>(
    planner: &mut Planner<'a>,
    request: &Request,
    uid: &str,
    source: Option<&Volume>,
) -> Result<&'a str, Refusal> {
    let snapshot = planner.snapshot;
    let failed = planner.retry(uid).failed_nodes.clone();
    // Most pods could not follow a volume to a node that is cordoned or tainted.
    let is_tainted = |node: &str| {
        let mut taints = snapshot
            .nodes
            .get(node)
            .into_iter()
            .flat_map(|own| &own.spec.taints);
        taints.any(|taint| taint.effect != "PreferNoSchedule")
    };
    let (class, size) = (
        request.class.name_any(),
        claim::request(request.claim).and_then(bytes),
    );
    // With no room anywhere, a node still tries, since its driver can say more than its figure.
    for (near, needed, takes_tainted, avoided) in [
        (source, size, false, &*failed),
        (None, size, false, &failed),
        (None, size, false, &[]),
        (None, None, false, &failed),
        (None, None, false, &[]),
        (None, None, true, &failed),
        (None, None, true, &[]),
    ] {
        let rule = format!(
            "{class} {:?} {needed:?} {takes_tainted} {avoided:?}",
            near.map(Volume::place)
        );
        let is_allowed = |node: &str| {
            (takes_tainted || !is_tainted(node))
                && !avoided.iter().any(|own| own == node)
                && near.is_none_or(|source| is_inside(node, source, snapshot))
                && request.check_node(node, snapshot).is_ok()
                && needed.is_none_or(|size| capacity::has_room(&class, node, size, snapshot))
        };
        if let Some(node) = planner.find_node(&request.driver.spec.driver, &rule, is_allowed) {
            return Ok(node);
        }
    }
    let (example, _) = snapshot.untracked(|| {
        let node = snapshot.nodes.keys().next()?;
        Some((node, request.check_node(node, snapshot).err()))
    });
    match example {
        Some((node, Some(unfit))) => Err(Refusal::NoNode(format!(
            ". For example, {node} cannot, since {unfit}"
        ))),
        // The node has just become ready.
        Some((node, None)) => Ok(node),
        None => Err(Refusal::NoNode(String::new())),
    }
}

/// A source keeps its finalizer while it is copied, and between tries unless it has been deleted.
pub fn unprotect(planner: &mut Planner, key: &str) {
    let snapshot = planner.snapshot;
    let Some(source) =
        (snapshot.claims.get(key)).filter(|own| has_finalizer(*own, CLONING_FINALIZER))
    else {
        return;
    };
    // Other provisioners use the same finalizer on their own claims.
    let Some(volume) =
        claim::volume_name(source).filter(|name| snapshot.volumes.contains_key(name))
    else {
        return;
    };
    let is_awaited = source.metadata.deletion_timestamp.is_none()
        && (snapshot.claims.with(Term::Source(key))).any(|clone| is_waiting(clone, snapshot));
    if !is_awaited && !snapshot.attempts.any_has(Term::Source(volume)) {
        planner.steps.push(Step::UnprotectSource(source));
    }
}
