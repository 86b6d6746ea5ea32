//! This module is the CSI attacher and resizer. Only nodes have the drivers, so each driver call is
//! sent to an agent through its FlexNode.

mod access;
mod attach;
mod attach_step;
mod callers;
mod holders;
mod lost_nodes;
mod resize;
mod routes;
mod volume_ref;

use std::{cell::LazyCell, collections::BTreeMap, time::Instant};

use flexor_api::{
    Access, Action, DETACH_FINALIZER, FlexNode, OUT_OF_SERVICE, Operation, Problem,
    STOPPED_ANNOTATION,
};
use k8s_openapi::api::{core::v1::PersistentVolumeClaim, storage::v1::VolumeAttachment};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use self::{
    attach_step::AttachStep,
    resize::ResizeStep,
    routes::{Requests, Routes},
};
pub use self::{
    lost_nodes::remedy_for,
    resize::expansion_failures,
    routes::{capabilities_on, is_gone, is_inside},
    volume_ref::reference,
};
use super::{
    context::{Context, Snapshot},
    objects::Volume,
    reconcile::{Pass, Reconciler},
    retries::Retries,
};
use crate::cluster::{ApiError, call, events::Events};

pub struct Storage<'a> {
    client: Client,
    context: &'a Context,
    events: Events,
    retries: Retries,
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
        .filter_map(|own| Some((own, holders::recorded_volume(own)?)))
    {
        attached.entry(volume.driver).or_default().push(Attached {
            node: attachment.spec.node_name.clone(),
            volume: volume.name,
        });
    }
    attached
}

/// VolumeAttachments by the names of their node and their PersistentVolume.
type Attachments<'a> = BTreeMap<(&'a str, &'a str), &'a VolumeAttachment>;

fn index(snapshot: &Snapshot) -> Attachments<'_> {
    (snapshot.attachments.values())
        .filter_map(|own| {
            let volume = own.spec.source.persistent_volume_name.as_deref()?;
            Some(((&*own.spec.node_name, volume), &**own))
        })
        .collect()
}

impl<'a> Storage<'a> {
    pub fn new(client: Client, context: &'a Context, events: Events) -> Self {
        Self {
            client,
            context,
            events,
            retries: Retries::default(),
        }
    }

    fn report_held(&mut self, volume: &Volume, node: &str, snapshot: &Snapshot, pass: &mut Pass) {
        let message = format!(
            "No other node gets the volume, since {node} may still write to it. {}",
            remedy_for(node, snapshot)
        );
        let now = Instant::now();
        let (is_due, next) = self
            .retries
            .of(volume.name(), now)
            .is_event_due(&message, now);
        pass.requeue_at(next);
        let claim = volume.spec.claim_ref.as_deref().cloned();
        for about in claim
            .into_iter()
            .chain([volume.object_ref(&())])
            .filter(|_| is_due)
        {
            self.events
                .warning(about, Problem::new("VolumeHeld", &message));
        }
    }

    /// Asks the API server itself whether a `detach` is still right, since the plan was made from a cache.
    async fn confirm(
        &self,
        operation: &Operation,
        caller: &FlexNode,
        attachments: &Attachments<'_>,
    ) -> Result<(), ApiError> {
        if operation.action != Action::Detach
            || caller
                .spec
                .operations
                .iter()
                .any(|own| own.id == operation.id)
        {
            return Ok(());
        }
        let attachment = attachments
            .get(&(&*operation.node, &*operation.volume.name))
            .copied();
        self.context
            .attachments
            .confirm(attachment.ok_or(ApiError::Outdated)?)
            .await?;
        if operation.node == caller.name_any() {
            return Ok(());
        }
        let node = call(self.context.nodes.api.get_opt(&operation.node)).await?;
        let is_gone = node.is_none_or(|node| node.has_taint(OUT_OF_SERVICE));
        is_gone.then_some(()).ok_or(ApiError::Outdated)
    }

    /// A new `detach` that the API server does not confirm is left out, and does not hold up the other operations.
    async fn assign(
        &self,
        node: &FlexNode,
        mut wanted: Requests,
        attachments: &Attachments<'_>,
    ) -> Result<(), ApiError> {
        let checks = wanted
            .operations
            .iter()
            .map(|own| self.confirm(own, node, attachments));
        let outcomes = futures::future::join_all(checks).await;
        let mut are_confirmed = outcomes.iter().map(Result::is_ok);
        wanted
            .operations
            .retain(|_| are_confirmed.next() == Some(true));
        self.context
            .flex_nodes
            .merge(&node.name_any(), json!({"spec": wanted}))
            .await?;
        outcomes.into_iter().collect()
    }

    async fn attach(&self, step: AttachStep<'_>) -> Result<(), ApiError> {
        let attachments = &self.context.attachments;
        match step {
            AttachStep::Begin(attachment, volume, access) => {
                let annotations = json!({
                    holders::VOLUME_ANNOTATION: json!(volume).to_string(),
                    holders::ACCESS_ANNOTATION: access.map(Access::name),
                });
                attachments
                    .set_finalizer(
                        attachment,
                        DETACH_FINALIZER,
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
            AttachStep::MarkStopped(attachment, reason) => {
                let metadata = json!({"resourceVersion": attachment.resource_version(), "annotations": {STOPPED_ANNOTATION: reason}});
                attachments
                    .merge(&attachment.name_any(), json!({"metadata": metadata}))
                    .await
            }
            AttachStep::Held(..) => Ok(()),
            AttachStep::Release(attachment) => {
                attachments
                    .set_finalizer(attachment, DETACH_FINALIZER, false, json!({}))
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
        for step in &attaching {
            if let AttachStep::Held(volume, node) = step {
                self.report_held(volume, node, snapshot, pass);
            }
        }
        self.retries.forget_unused();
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
        let attachments = LazyCell::new(|| index(snapshot));
        pass.write_all(
            "a FlexNode",
            changed.map(|(_, node, wanted)| self.assign(node, wanted, &attachments)),
        )
        .await;
    }
}
