//! The CSI attacher and resizer. Only nodes have the drivers, so each call is routed to an agent by its FlexNode.

mod access;
mod attach;
mod resize;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::Serialize;
use serde_json::json;

use self::{attach::AttachStep, resize::ResizeStep};
pub use self::{attach::OUT_OF_SERVICE, resize::growth_failures};
use super::{
    Pass, Reconciler,
    objects::{LAST_NODE_ANNOTATION, Volume},
    world::{Snapshot, World},
};
use crate::{
    api::{Access, Capabilities, ClaimUse, Operation, OperationResult, PersistentVolumeRef},
    cluster::{ApiError, call, events::Events},
    flex::options::{self, Attributes, OptionsError},
};

pub struct Storage<'a> {
    client: Client,
    world: &'a World,
    events: Events,
}

/// What each node is asked for, by the node's name.
#[derive(Default)]
struct Routes(BTreeMap<String, Requests>);

#[derive(Default, Serialize)]
struct Requests {
    operations: Vec<Operation>,
    claims: Vec<String>,
}

impl Routes {
    /// Asks a node how its pods use a volume's claim. Returns `None` until the node has a pod that does.
    fn ask(&mut self, node: &str, volume: &Volume, now: &Snapshot) -> Option<ClaimUse> {
        let claim = volume.claim()?;
        self.0.entry(node.to_owned()).or_default().claims.push(claim.clone());
        match &now.flex_nodes.get(node)?.status.as_ref()?.claims {
            Some(uses) => uses.iter().find(|own| own.claim == claim).cloned(),
            // The first release's agent cannot say, so its node gets the volume to itself.
            None => Some(ClaimUse { claim, has_reader: true, has_writer: true }),
        }
    }

    /// Gives a node an operation. Returns what that node has said of it so far.
    fn send<'a>(
        &mut self,
        node: &str,
        operation: Operation,
        now: &'a Snapshot,
    ) -> Option<&'a OperationResult> {
        let result = now.flex_nodes.get(node).and_then(|found| found.result_of(&operation.id));
        self.0.entry(node.to_owned()).or_default().operations.push(operation);
        result
    }
}

/// What the driver reports on a node where it serves.
fn capabilities_on(node: &str, driver: &str, now: &Snapshot) -> Option<Capabilities> {
    now.flex_nodes
        .get(node)?
        .reports()
        .iter()
        .find(|report| report.driver == driver && report.revision.is_some())?
        .capabilities
}

/// A node that can make a call which any node could. An operation stays with the node that has it.
fn any_node_for<'a>(
    operation: &str,
    driver: &str,
    preferred: Option<&'a str>,
    now: &'a Snapshot,
) -> Option<&'a str> {
    let is_able = |node: &&str| {
        now.reachable.contains(*node)
            && now.nodes.get(*node).is_some_and(|node| !node.has_taint(attach::OUT_OF_SERVICE))
            && capabilities_on(node, driver, now).is_some()
    };
    let holders =
        now.flex_nodes.iter().filter(|(_, node)| node.spec.operations.iter().any(|own| own.id == operation));
    holders
        .map(|(name, _)| name.as_str())
        .chain(preferred)
        .chain(now.reachable.iter().map(String::as_str))
        .find(is_able)
}

fn reference(volume: &Volume) -> Result<PersistentVolumeRef, OptionsError> {
    let csi = volume.spec.csi.clone().unwrap_or_default();
    let Attributes { driver, options, .. } =
        options::parse_attributes(csi.volume_attributes.unwrap_or_default())?;
    Ok(PersistentVolumeRef {
        name: volume.name_any(),
        namespace: volume.spec.claim_ref.as_ref().and_then(|claim| claim.namespace.clone()),
        handle: csi.volume_handle,
        driver: driver.into(),
        options,
        fs_type: csi.fs_type.unwrap_or_default(),
        read_only: is_declared_read_only(volume),
        has_secrets: csi.node_publish_secret_ref.is_some(),
    })
}

/// Whether the PersistentVolume itself allows no writes, whatever its claim asks for.
fn is_declared_read_only(volume: &Volume) -> bool {
    let mut mount_options = volume.spec.mount_options.iter().flat_map(|options| options.split(','));
    volume.spec.csi.as_ref().is_some_and(|csi| csi.read_only == Some(true))
        || volume.spec.access_modes == ["ReadOnlyMany"]
        || mount_options.any(|option| option.trim() == "ro")
}

/// A PersistentVolume that is attached to a node, or may be.
pub struct Attached {
    pub node: String,
    pub volume: String,
}

pub fn attached_by_driver(now: &Snapshot) -> BTreeMap<String, Vec<Attached>> {
    let mut attached: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (attachment, volume) in now.attachments.values().filter_map(|own| Some((own, attach::begun(own)?))) {
        attached
            .entry(volume.driver)
            .or_default()
            .push(Attached { node: attachment.spec.node_name.clone(), volume: volume.name });
    }
    attached
}

impl<'a> Storage<'a> {
    pub fn new(client: Client, world: &'a World, events: Events) -> Self {
        Self { client, world, events }
    }

    async fn attach(&self, step: AttachStep<'_>) -> Result<(), ApiError> {
        let attachments = &self.world.attachments;
        match step {
            AttachStep::Begin(attachment, volume, access) => {
                let annotations = json!({
                    attach::VOLUME_ANNOTATION: json!(volume).to_string(),
                    attach::ACCESS_ANNOTATION: access.map(Access::name),
                });
                attachments
                    .set_finalizer(attachment, attach::FINALIZER, true, json!({"annotations": annotations}))
                    .await
            }
            AttachStep::NoteNode(volume, node) => {
                let patch = json!({"metadata": {"annotations": {LAST_NODE_ANNOTATION: node}}});
                self.world.volumes.merge(&volume.name_any(), patch).await
            }
            AttachStep::Report(attachment, status) => {
                attachments.replace_status(&attachment.name_any(), &status).await
            }
            AttachStep::Release(attachment) => {
                attachments.set_finalizer(attachment, attach::FINALIZER, false, json!({})).await
            }
        }
    }

    async fn resize(&self, step: ResizeStep<'_>) -> Result<(), ApiError> {
        match step {
            ResizeStep::Grown(volume, size) => {
                self.world.volumes.merge(volume, json!({"spec": {"capacity": {"storage": size}}})).await
            }
            ResizeStep::Report { claim, status, failure } => {
                let api = Api::<PersistentVolumeClaim>::namespaced(
                    self.client.clone(),
                    &claim.namespace().unwrap_or_default(),
                );
                // The kubelet writes this status too.
                let patch = Patch::Merge(
                    json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status}),
                );
                self.world
                    .claims
                    .wrote(call(api.patch_status(&claim.name_any(), &PatchParams::default(), &patch)).await?);
                failure.into_iter().for_each(|failure| self.events.warning(claim.object_ref(&()), failure));
                Ok(())
            }
        }
    }
}

impl Reconciler for Storage<'_> {
    async fn reconcile(&mut self, now: &Snapshot, pass: &mut Pass) {
        let mut routes = Routes::default();
        let (attaching, resizing) = (attach::plan(now, &mut routes), resize::plan(now, &mut routes));
        pass.write_all("a VolumeAttachment", attaching.into_iter().map(|step| self.attach(step))).await;
        pass.write_all("a growing volume", resizing.into_iter().map(|step| self.resize(step))).await;
        let wanted =
            now.flex_nodes.iter().map(|(name, node)| (name, node, routes.0.remove(name).unwrap_or_default()));
        let changed = wanted.filter(|(_, node, wanted)| {
            node.spec.operations != wanted.operations || node.spec.claims != wanted.claims
        });
        let flex_nodes = &self.world.flex_nodes;
        pass.write_all(
            "a FlexNode",
            changed.map(|(name, _, wanted)| flex_nodes.merge(name, json!({"spec": wanted}))),
        )
        .await;
    }
}
