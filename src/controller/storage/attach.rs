//! The next step for each VolumeAttachment. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::storage::v1::{VolumeAttachment, VolumeAttachmentStatus, VolumeError},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{Routes, any_node_for, capabilities_on, reference};
use crate::{
    api::{Action, AttachmentMetadata, Operation, PersistentVolumeRef, owner_of},
    controller::world::Snapshot,
    support::abbreviate,
};

/// Set before the driver's attach is called, and removed after its detach has succeeded.
pub const FINALIZER: &str = "flexor.dev/detach";
/// What the driver was told, so that it can be detached when the PersistentVolume has gone.
pub const VOLUME_ANNOTATION: &str = "flexor.dev/volume";
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// The API server's limit for an error's message.
const MESSAGE_LIMIT: usize = 1024;

pub enum AttachStep<'a> {
    Begin(&'a VolumeAttachment, PersistentVolumeRef),
    Report(&'a VolumeAttachment, VolumeAttachmentStatus),
    Release(&'a VolumeAttachment),
}

/// The volume, if the driver may have attached it.
pub fn begun(attachment: &VolumeAttachment) -> Option<PersistentVolumeRef> {
    let text = attachment
        .annotations()
        .get(VOLUME_ANNOTATION)
        .filter(|_| attachment.finalizers().iter().any(|own| own == FINALIZER));
    serde_json::from_str(text?).ok()
}

pub fn plan<'a>(now: &'a Snapshot, routes: &mut Routes) -> Vec<AttachStep<'a>> {
    // By handle, every node that has the volume or may.
    let mut holders: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (attachment, volume) in now.attachments.values().filter_map(|own| Some((own, begun(own)?))) {
        holders.entry(volume.handle).or_default().push(&attachment.spec.node_name);
    }
    let mut steps = vec![];
    for attachment in now.attachments.values().map(|attachment| &**attachment) {
        let status = attachment.status.clone().unwrap_or_default();
        let is_deleted = attachment.metadata.deletion_timestamp.is_some();
        let outcome = match begun(attachment) {
            Some(volume) if is_deleted => detach(attachment, volume, now, routes),
            _ if is_deleted || status.attached => continue,
            Some(volume) => attach(attachment, volume, now, routes),
            None => begin(attachment, now, &mut holders),
        };
        steps.extend(outcome.unwrap_or_else(|message| {
            failure(attachment, status, is_deleted, abbreviate(&message, MESSAGE_LIMIT))
        }));
    }
    steps
}

/// A step, none while an agent works, or the message that the pod's event will show.
type Outcome<'a> = Result<Option<AttachStep<'a>>, String>;

fn begin<'a>(
    attachment: &'a VolumeAttachment,
    now: &Snapshot,
    holders: &mut BTreeMap<String, Vec<&'a str>>,
) -> Outcome<'a> {
    let (node, name) = (
        &attachment.spec.node_name,
        attachment.spec.source.persistent_volume_name.as_deref().unwrap_or_default(),
    );
    let found =
        now.volumes.get(name).ok_or_else(|| format!("the PersistentVolume {name:?} was not found"))?;
    let volume = reference(found).map_err(|error| error.to_string())?;
    let driver = &volume.driver;
    let declared = owner_of(now.drivers.values().map(|declared| &**declared), driver).ok_or_else(|| {
        format!(
            "unknown driver {driver}: create a FlexDriver with spec.driver: {driver}, or correct the name"
        )
    })?;
    let see = format!("see kubectl describe flexdriver {}", declared.name_any());
    if declared.metadata.deletion_timestamp.is_some() {
        return Err(format!("the driver {driver} is being removed, and takes no new volumes: {see}"));
    }
    let is_granted = now
        .flex_nodes
        .get(node)
        .is_some_and(|own| own.spec.drivers.iter().any(|grant| grant.driver == *driver));
    let capabilities = capabilities_on(node, driver, now).filter(|_| is_granted);
    if !capabilities.ok_or_else(|| format!("the driver {driver} does not serve on {node}: {see}"))?.attach {
        return Ok(Some(attached(attachment, &volume, String::new())));
    }
    let holders = holders.entry(volume.handle.clone()).or_default();
    let is_shared = found.spec.access_modes.iter().any(|mode| mode.ends_with("Many"));
    if let Some(other) = holders.iter().find(|other| **other != node && !is_shared) {
        return Err(format!("the volume is still attached to {other}, and its access mode allows one node"));
    }
    holders.push(node);
    Ok(Some(AttachStep::Begin(attachment, volume)))
}

fn operation(action: Action, attachment: &VolumeAttachment, volume: PersistentVolumeRef) -> Operation {
    let id = format!("{action:?}-{}", attachment.uid().unwrap_or_default()).to_lowercase();
    Operation {
        id,
        action,
        never_attached: action == Action::Detach
            && !attachment.status.as_ref().is_some_and(|status| status.attached),
        volume,
        node: attachment.spec.node_name.clone(),
        new_bytes: None,
        old_bytes: None,
    }
}

fn attach<'a>(
    attachment: &'a VolumeAttachment,
    volume: PersistentVolumeRef,
    now: &Snapshot,
    routes: &mut Routes,
) -> Outcome<'a> {
    match routes.send(&attachment.spec.node_name, operation(Action::Attach, attachment, volume.clone()), now)
    {
        Some(result) if result.done => Ok(Some(attached(attachment, &volume, result.device.clone()))),
        result => result.and_then(|result| result.error.clone()).map_or(Ok(None), Err),
    }
}

fn detach<'a>(
    attachment: &'a VolumeAttachment,
    volume: PersistentVolumeRef,
    now: &Snapshot,
    routes: &mut Routes,
) -> Outcome<'a> {
    let (node, operation) =
        (attachment.spec.node_name.as_str(), operation(Action::Detach, attachment, volume));
    let driver = &operation.volume.driver;
    // Only the administrator's word shows that a silent node has stopped writing.
    let is_gone = now.nodes.get(node).is_none_or(|node| node.has_taint(OUT_OF_SERVICE));
    let caller = match is_gone {
        true => any_node_for(&operation.id, driver, None, now)
            .ok_or_else(|| format!("{node} is gone, and no other node has the driver {driver}"))?,
        false => node,
    };
    match routes.send(caller, operation, now) {
        Some(result) if result.done => Ok(Some(AttachStep::Release(attachment))),
        _ if now.nodes.get(caller).is_some_and(|caller| !caller.is_ready()) => Err(format!(
            "{node} is not Ready: if it is shut down for good, give it the taint {OUT_OF_SERVICE}:NoExecute"
        )),
        result => result.and_then(|result| result.error.clone()).map_or(Ok(None), Err),
    }
}

fn attached<'a>(
    attachment: &'a VolumeAttachment,
    volume: &PersistentVolumeRef,
    device: String,
) -> AttachStep<'a> {
    let metadata = AttachmentMetadata { device, read_only: volume.read_only };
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
    let error = if is_detach { &mut status.detach_error } else { &mut status.attach_error };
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, from_value, json};

    use super::*;

    /// Two nodes, each with a new attachment of the same disk under another PersistentVolume.
    fn rivals(mode: &str) -> Snapshot {
        fn object<K: serde::de::DeserializeOwned>(name: &str, mut value: Value) -> (String, Arc<K>) {
            value["metadata"] = json!({"name": name});
            (name.to_owned(), Arc::new(from_value(value).unwrap()))
        }
        let mut now = Snapshot {
            drivers: [object("d", json!({"spec": {"driver": "a/b", "source": {}}}))].into(),
            ..Default::default()
        };
        for name in ["one", "two"] {
            let csi = json!({"driver": "", "volumeHandle": "disk", "volumeAttributes": {"flexor.dev/driver": "a/b"}});
            now.volumes.extend([object(name, json!({"spec": {"accessModes": [mode], "csi": csi}}))]);
            now.attachments.extend([object(
                name,
                json!({"spec": {"attacher": "", "nodeName": name, "source": {"persistentVolumeName": name}}}),
            )]);
            let (name, mut node) = object::<crate::api::FlexNode>(
                name,
                json!({"spec": {"drivers": [{"name": "d", "driver": "a/b", "revision": "1"}]}}),
            );
            let report = crate::api::DriverReport {
                driver: "a/b".into(),
                revision: Some("1".into()),
                capabilities: Some(Default::default()),
                ..Default::default()
            };
            Arc::make_mut(&mut node).status.get_or_insert_default().drivers.push(report);
            now.flex_nodes.insert(name, node);
        }
        now
    }

    #[test]
    fn a_single_node_volume_is_begun_on_one_node_only() {
        for (mode, expected) in [("ReadWriteOnce", 1), ("ReadWriteOncePod", 1), ("ReadWriteMany", 2)] {
            let now = rivals(mode);
            let begun = plan(&now, &mut Routes::default())
                .iter()
                .filter(|step| matches!(step, AttachStep::Begin(..)))
                .count();
            assert_eq!(begun, expected, "{mode}");
        }
    }
}
