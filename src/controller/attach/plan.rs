//! This file plans the next step for each VolumeAttachment. It does no I/O.

use flexor_api::{
    Access, Action, AttachmentMetadata, DEVICE_OUTPUT, FlexTaskSpec, LAST_NODE_ANNOTATION,
    LAST_NODE_OPTION, OUT_OF_SERVICE, PersistentVolumeRef, TaskPhase,
};
use k8s_openapi::{
    api::storage::v1::{VolumeAttachment, VolumeAttachmentStatus, VolumeError},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    access::Policy,
    holders::{Holder, ask_use, attachments_of, holders, is_attached, metadata_of, volume_of},
    lost_nodes::{
        awaits_record, is_held, mark_stopped, record_writer, refuse_if_on_lost_node, report_if_held,
    },
    step::{AttachStep, Planner},
};
use crate::{
    controller::{
        cache::{Snapshot, Term},
        moving,
        objects::{
            ACCESS_ANNOTATION, Volume, is_declared_read_only, recorded_volume, reference,
            volume_name,
        },
        tasks::{Subject, can_call, capabilities_on, is_gone, remedy_for},
    },
    support::abbreviate,
};

/// The API server's limit for an error's message.
const MESSAGE_LIMIT: usize = 1024;

fn has_access(attachment: &VolumeAttachment, access: Access) -> bool {
    metadata_of(attachment).is_some_and(|metadata| metadata.access == Some(access))
}

/// Reports the volume as not attached. The kubelet passes on the metadata even if `attached` is
/// false, so the metadata must deny access as well.
fn revoke_access(attachment: &VolumeAttachment, access: Access) -> AttachStep<'_> {
    let metadata = AttachmentMetadata {
        read_only: true,
        access: Some(access),
        ..AttachmentMetadata::default()
    };
    let attachment_metadata = Some(metadata.to_map());
    AttachStep::Report(
        attachment,
        VolumeAttachmentStatus {
            attachment_metadata,
            ..Default::default()
        },
    )
}

/// Whether the volume is attached to the node for readers, but only writers are left there.
fn has_only_writers_left<'a>(planner: &mut Planner<'a>, attachment: &'a VolumeAttachment) -> bool {
    let volume = volume_of(attachment, planner.snapshot)
        .filter(|_| has_access(attachment, Access::ReadersOnly));
    volume
        .and_then(|volume| ask_use(planner, attachment, volume))
        .is_some_and(|used| !used.has_reader)
}

pub fn plan(planner: &mut Planner, handle: &str) {
    let (snapshot, mut steps) = (planner.snapshot, vec![]);
    let attachments = attachments_of(handle, snapshot);
    let mut holders = holders(planner, &attachments);
    for attachment in attachments {
        let status = attachment.status.clone().unwrap_or_default();
        let is_deleted = attachment.metadata.deletion_timestamp.is_some();
        // If the volume was attached for readers and the node now has only writers, the volume is
        // detached and then attached again.
        let is_changing = has_access(attachment, Access::Detaching);
        let attached = volume_of(attachment, snapshot).filter(|_| status.attached);
        steps.extend(attached.and_then(|volume| mark_stopped(attachment, volume, snapshot)));
        let outcome = match recorded_volume(attachment) {
            Some(volume) if is_deleted || is_changing => {
                detach(planner, attachment, volume, &holders)
            }
            _ if is_deleted => continue,
            None if is_changing => Ok(Some(revoke_access(attachment, Access::Detached))),
            _ if has_only_writers_left(planner, attachment) => {
                Ok(Some(revoke_access(attachment, Access::Detaching)))
            }
            Some(_) if status.attached => Ok(record_last_node(attachment, &holders, snapshot)),
            None if status.attached => continue,
            Some(volume) => attach(planner, attachment, volume, &holders),
            None => begin(planner, attachment, &mut holders),
        };
        steps.extend(outcome.unwrap_or_else(|message| {
            failure(
                attachment,
                status,
                is_deleted,
                abbreviate(&message, MESSAGE_LIMIT),
            )
        }));
    }
    for volume in snapshot.volumes.with(Term::Handle(handle)) {
        steps.extend(record_writer(volume, &holders, snapshot));
        report_if_held(planner, volume, &holders);
    }
    planner.steps = steps;
}

/// The next step, or `None` while waiting for an agent. An error is the message that the pod's
/// event will show.
type Outcome<'a> = Result<Option<AttachStep<'a>>, String>;

fn begin<'a>(
    planner: &mut Planner<'a>,
    attachment: &'a VolumeAttachment,
    holders: &mut Vec<Holder<'a>>,
) -> Outcome<'a> {
    let (snapshot, node, name) = (
        planner.snapshot,
        &attachment.spec.node_name,
        volume_name(attachment),
    );
    let found = volume_of(attachment, snapshot)
        .ok_or_else(|| format!("the PersistentVolume {name:?} was not found"))?;
    let volume = reference(found).map_err(|error| error.to_string())?;
    let driver = &volume.driver;
    let declared = snapshot.driver(driver).ok_or_else(|| match snapshot.drivers.get(driver).map(|named| &named.spec.driver) {
        Some(meant) => format!("{driver} is the name of a FlexDriver, and a volume has to name its driver: set flexor.dev/driver to {meant}"),
        None => format!("unknown driver {driver}: create a FlexDriver with spec.driver: {driver}, or correct the name"),
    })?;
    let see = format!("see kubectl describe flexdriver {}", declared.name_any());
    if declared.metadata.deletion_timestamp.is_some() {
        return Err(format!(
            "the driver {driver} is being removed, and takes no new volumes: {see}"
        ));
    }
    let is_granted = snapshot
        .flex_nodes
        .get(node)
        .is_some_and(|own| own.spec.drivers.iter().any(|grant| grant.driver == *driver));
    let capabilities = capabilities_on(node, driver, snapshot).filter(|_| is_granted);
    let attaches = capabilities
        .ok_or_else(|| format!("the driver {driver} does not serve on {node}: {see}"))?
        .attach;
    let policy = Policy::of(found, attaches, snapshot)
        .ok_or("the volume's claim was not found, and its access modes decide who may write")?;
    let access = match policy {
        Policy::OneNode(access) | Policy::ManyNodes(access) => access,
        Policy::ReadersOrWriter => match ask_use(planner, attachment, found) {
            Some(used) if used.has_writer => Access::Write,
            Some(_) => Access::ReadersOnly,
            None => return Ok(None),
        },
    };
    let is_read_only = access != Access::Write;
    let mut copies = snapshot.attempts.with(Term::Source(name));
    if let Some(copy) = copies.find(|own| own.reader() != node && !is_declared_read_only(found)) {
        return Err(format!(
            "the volume is being copied on {}, and can come here when that has ended",
            copy.reader()
        ));
    }
    let own = Holder {
        node,
        is_read_only,
        shares: policy.shares(is_read_only),
        has_finalizer: attaches,
        may_write: false,
        has_stopped: false,
    };
    if !matches!(policy, Policy::ManyNodes(_)) {
        refuse_if_on_lost_node(node, &volume.handle, holders, snapshot)?;
    }
    if let Some(other) = holders
        .iter()
        .find(|other| other.node != node && !(other.shares && own.shares))
    {
        let allowed = if policy == Policy::OneNode(access) {
            "one node"
        } else {
            "many readers or one writer"
        };
        let purpose = if other.is_read_only {
            "reading"
        } else {
            "writing"
        };
        let remedy = (!snapshot.nodes.contains_key(other.node))
            .then(|| format!(". {}", remedy_for(other.node, snapshot)));
        let remedy = remedy.unwrap_or_default();
        return Err(format!(
            "the volume is still attached to {} for {purpose}, and its access modes allow {allowed}{remedy}",
            other.node
        ));
    }
    let must_wait = awaits_record(&own, found);
    holders.push(own);
    if must_wait {
        return Ok(None);
    }
    let volume = PersistentVolumeRef {
        read_only: is_read_only,
        ..volume
    };
    Ok(Some(match attaches {
        true => AttachStep::Begin(attachment, with_last_node(volume, found), Some(access)),
        false => attached(attachment, &volume, Some(access), String::new()),
    }))
}

fn with_last_node(mut volume: PersistentVolumeRef, found: &Volume) -> PersistentVolumeRef {
    volume.options.remove(LAST_NODE_OPTION);
    let last = found
        .annotations()
        .get(LAST_NODE_ANNOTATION)
        .filter(|node| !node.is_empty());
    volume
        .options
        .extend(last.map(|node| (LAST_NODE_OPTION.to_owned(), node.clone())));
    volume
}

/// Returns `None` if the PersistentVolume's annotation already names one of the nodes that hold the
/// volume.
fn record_last_node<'a>(
    attachment: &'a VolumeAttachment,
    holders: &[Holder],
    snapshot: &'a Snapshot,
) -> Option<AttachStep<'a>> {
    let found = volume_of(attachment, snapshot)?;
    let last_node = found
        .annotations()
        .get(LAST_NODE_ANNOTATION)
        .map(String::as_str);
    let is_recorded = holders.iter().any(|holder| Some(holder.node) == last_node);
    // A move names the new node while the old one still has the volume.
    let has_left = moving::active(found.name(), snapshot).is_some()
        && found.home_node() != Some(&attachment.spec.node_name);
    (!is_recorded && !has_left).then_some(AttachStep::Annotate(
        found,
        LAST_NODE_ANNOTATION,
        Some(&attachment.spec.node_name),
    ))
}

fn attach<'a>(
    planner: &mut Planner<'a>,
    attachment: &'a VolumeAttachment,
    volume: PersistentVolumeRef,
    holders: &[Holder],
) -> Outcome<'a> {
    let snapshot = planner.snapshot;
    let access = attachment
        .annotations()
        .get(ACCESS_ANNOTATION)
        .and_then(|name| Access::named(name));
    let task = FlexTaskSpec::new(&attachment.spec.node_name, Action::Attach, volume.clone());
    let Some(result) = planner.board.ensure(Subject::Attachment(attachment), task) else {
        return Ok(None);
    };
    if result.phase == TaskPhase::Succeeded {
        // The node is recorded on the PersistentVolume before any pod can write there.
        let device = result
            .outputs
            .get(DEVICE_OUTPUT)
            .cloned()
            .unwrap_or_default();
        let report = || attached(attachment, &volume, access, device);
        return Ok(Some(
            record_last_node(attachment, holders, snapshot).unwrap_or_else(report),
        ));
    }
    // If the driver refused because of the last node, an administrator may have changed that
    // annotation.
    let changed =
        volume_of(attachment, snapshot).map(|found| with_last_node(volume.clone(), found));
    match changed.filter(|changed| *changed != volume) {
        Some(changed) => Ok(Some(AttachStep::Begin(attachment, changed, access))),
        None => result.error.clone().map_or(Ok(None), Err),
    }
}

fn detach<'a>(
    planner: &mut Planner<'a>,
    attachment: &'a VolumeAttachment,
    volume: PersistentVolumeRef,
    holders: &[Holder],
) -> Outcome<'a> {
    let (snapshot, node, driver) = (
        planner.snapshot,
        &*attachment.spec.node_name,
        &volume.driver,
    );
    if holders.iter().any(|own| {
        own.node == node && is_held(own, driver, volume_of(attachment, snapshot), snapshot)
    }) {
        return Err(format!(
            "{node} may still write to the volume. {}",
            remedy_for(node, snapshot)
        ));
    }
    if !is_gone(node, snapshot)
        && (snapshot.attempts.with(Term::Source(&volume.name))).any(|own| own.reader() == node)
    {
        return Err(format!(
            "the volume is being copied on {node}, and stays until that has ended"
        ));
    }
    let subject = Subject::Attachment(attachment);
    let assigned = (planner.board.find(Action::Detach, subject)).map(|task| &*task.spec.node);
    let caller = match is_gone(node, snapshot) {
        true => (assigned.filter(|own| can_call(own, driver, snapshot)))
            .or_else(|| planner.find_node(driver, "any", |_| true))
            .ok_or_else(|| format!("{node} is gone, and no other node has the driver {driver}"))?,
        false => node,
    };
    let task = FlexTaskSpec {
        other_node: (caller != node).then(|| node.to_owned()),
        never_attached: !is_attached(attachment) && metadata_of(attachment).is_none(),
        ..FlexTaskSpec::new(caller, Action::Detach, volume)
    };
    match planner.board.ensure(subject, task) {
        Some(result) if result.phase == TaskPhase::Succeeded => {
            Ok(Some(AttachStep::Release(attachment)))
        }
        _ if snapshot
            .nodes
            .get(caller)
            .is_some_and(|caller| !caller.is_ready()) =>
        {
            Err(format!(
                "{node} is not Ready: if it is shut down for good, give it the taint {OUT_OF_SERVICE}:NoExecute"
            ))
        }
        result => result
            .and_then(|result| result.error.clone())
            .map_or(Ok(None), Err),
    }
}

fn attached<'a>(
    attachment: &'a VolumeAttachment,
    volume: &PersistentVolumeRef,
    access: Option<Access>,
    device: String,
) -> AttachStep<'a> {
    let metadata = AttachmentMetadata {
        device,
        read_only: volume.read_only,
        access,
        claim: volume.claim.clone(),
        bytes: volume.bytes,
    };
    AttachStep::Report(
        attachment,
        VolumeAttachmentStatus {
            attached: true,
            attachment_metadata: Some(metadata.to_map()),
            ..Default::default()
        },
    )
}

fn failure(
    attachment: &VolumeAttachment,
    mut status: VolumeAttachmentStatus,
    is_detach: bool,
    message: String,
) -> Option<AttachStep<'_>> {
    let error = if is_detach {
        &mut status.detach_error
    } else {
        &mut status.attach_error
    };
    if error.as_ref().and_then(|error| error.message.as_ref()) == Some(&message) {
        return None;
    }
    *error = Some(VolumeError {
        message: Some(message),
        time: Some(Time(Timestamp::now())),
        ..Default::default()
    });
    Some(AttachStep::Report(attachment, status))
}
