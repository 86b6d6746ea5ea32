//! This module is the CSI attacher and resizer. Only nodes have the drivers, so each driver call is
//! sent to an agent through its FlexNode.

mod access;
mod attach;
mod lost_nodes;
mod resize;
mod routes;
mod volume_ref;

use std::collections::BTreeMap;

use flexor_api::Access;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use self::{attach::AttachStep, resize::ResizeStep, routes::Routes};
pub use self::{
    resize::expansion_failures,
    routes::{OUT_OF_SERVICE, capabilities_on, is_gone, is_inside},
    volume_ref::reference,
};
use super::{
    context::{Context, Snapshot},
    reconcile::{Pass, Reconciler},
};
use crate::cluster::{ApiError, call, events::Events};

pub struct Storage<'a> {
    client: Client,
    context: &'a Context,
    events: Events,
}

/// A PersistentVolume that is attached to a node, or may be.
pub struct Attached {
    pub node: String,
    pub volume: String,
}

pub fn attached_by_driver(snapshot: &Snapshot) -> BTreeMap<String, Vec<Attached>> {
    let mut attached: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (attachment, volume) in snapshot
        .attachments
        .values()
        .filter_map(|own| Some((own, attach::recorded_volume(own)?)))
    {
        attached.entry(volume.driver).or_default().push(Attached {
            node: attachment.spec.node_name.clone(),
            volume: volume.name,
        });
    }
    attached
}

impl<'a> Storage<'a> {
    pub fn new(client: Client, context: &'a Context, events: Events) -> Self {
        Self {
            client,
            context,
            events,
        }
    }

    async fn attach(&self, step: AttachStep<'_>) -> Result<(), ApiError> {
        let attachments = &self.context.attachments;
        match step {
            AttachStep::Begin(attachment, volume, access) => {
                let annotations = json!({
                    attach::VOLUME_ANNOTATION: json!(volume).to_string(),
                    attach::ACCESS_ANNOTATION: access.map(Access::name),
                });
                attachments
                    .set_finalizer(
                        attachment,
                        attach::FINALIZER,
                        true,
                        json!({"annotations": annotations}),
                    )
                    .await
            }
            AttachStep::Annotate(volume, key, value) => {
                let patch = json!({"metadata": {"annotations": {key: value}}});
                self.context.volumes.merge(&volume.name_any(), patch).await
            }
            AttachStep::Report(attachment, status) => {
                attachments
                    .replace_status(&attachment.name_any(), &status)
                    .await
            }
            AttachStep::Release(attachment) => {
                attachments
                    .set_finalizer(attachment, attach::FINALIZER, false, json!({}))
                    .await
            }
        }
    }

    async fn resize(&self, step: ResizeStep<'_>) -> Result<(), ApiError> {
        match step {
            ResizeStep::Expanded(volume, size) => {
                self.context
                    .volumes
                    .merge(volume, json!({"spec": {"capacity": {"storage": size}}}))
                    .await
            }
            ResizeStep::Report {
                claim,
                status,
                failure,
            } => {
                let api = Api::<PersistentVolumeClaim>::namespaced(
                    self.client.clone(),
                    &claim.namespace().unwrap_or_default(),
                );
                // The kubelet writes this status too, so the patch is conditional on the resource
                // version.
                let patch = Patch::Merge(
                    json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status}),
                );
                self.context.claims.record_write(
                    call(api.patch_status(&claim.name_any(), &PatchParams::default(), &patch))
                        .await?,
                );
                failure
                    .into_iter()
                    .for_each(|failure| self.events.warning(claim.object_ref(&()), failure));
                Ok(())
            }
        }
    }
}

impl Reconciler for Storage<'_> {
    const NAME: &'static str = "storage";

    async fn reconcile(&mut self, snapshot: &Snapshot, pass: &mut Pass) {
        let mut routes = Routes::default();
        let (attaching, resizing) = (
            attach::plan(snapshot, &mut routes),
            resize::plan(snapshot, &mut routes),
        );
        pass.write_all(
            "a VolumeAttachment",
            attaching.into_iter().map(|step| self.attach(step)),
        )
        .await;
        pass.write_all(
            "a growing volume",
            resizing.into_iter().map(|step| self.resize(step)),
        )
        .await;
        let wanted = snapshot
            .flex_nodes
            .iter()
            .map(|(name, node)| (name, node, routes.0.remove(name).unwrap_or_default()));
        let changed = wanted.filter(|(_, node, wanted)| {
            node.spec.operations != wanted.operations || node.spec.claims != wanted.claims
        });
        let flex_nodes = &self.context.flex_nodes;
        pass.write_all(
            "a FlexNode",
            changed.map(|(name, _, wanted)| flex_nodes.merge(name, json!({"spec": wanted}))),
        )
        .await;
    }
}
