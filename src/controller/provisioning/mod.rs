//! This module is the CSI provisioner. `plan` decides, this file makes its writes, and agents run the commands.
//!
//! ```text
//! claim ──▶ attempt ──provision──▶ PersistentVolume ──released──▶ delete
//!              └──failed──▶ delete ──▶ the scheduler chooses again
//! ```

mod attempt;
mod board;
mod confirm;
mod history;
mod parameters;
mod plan;
mod request;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{
    FlexNode, MAX_OPTION_BYTES, PROVISIONED_FOR_ANNOTATION, Problem, SEEN_ANNOTATION, StorageTask,
    option_bytes, seen_mark,
};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference, PersistentVolume};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::{Value, json};

pub use self::attempt::Attempt;
#[cfg(any(test, fuzzing))]
pub use self::parameters::secret_name;
use self::{
    attempt::FAILURE_KEY,
    history::History,
    plan::{Backlog, PROVISIONING_FAILED, Planner, Step},
    request::VOLUME_FINALIZER,
};
use super::{
    Settings,
    context::{Context, Snapshot},
    objects::{
        Volume,
        claim::{self, CLONING_FINALIZER, Claim, SELECTED_NODE_ANNOTATION},
    },
    reconcile::{Pass, Reconciler},
    retries::Retries,
    store::{finalizers_with, has_finalizer},
};
use crate::{
    cluster::{ApiError, call, events::Events},
    protocol::options::add_outputs,
    telemetry::metrics,
};

pub struct Provisioner<'a> {
    client: Client,
    records: Api<ConfigMap>,
    volumes: Api<PersistentVolume>,
    context: &'a Context,
    events: Events,
    retries: Retries,
    history: History,
}

/// A write that the snapshot does not show yet is planned again, and then finds its work done. Returns the
/// answer if this write did the work.
fn unless_done<T>(outcome: Result<T, ApiError>, code: u16) -> Result<Option<T>, ApiError> {
    match outcome {
        Err(error) if error.code() == Some(code) => Ok(None),
        other => other.map(Some),
    }
}

fn only(object: &impl Resource) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: object.meta().uid.clone(),
        resource_version: None,
    })
}

fn claim_reference(attempt: &Attempt) -> ObjectReference {
    attempt
        .volume
        .spec
        .claim_ref
        .as_deref()
        .cloned()
        .unwrap_or_default()
}

impl<'a> Provisioner<'a> {
    pub fn new(client: Client, settings: &Settings, context: &'a Context, events: Events) -> Self {
        Self {
            records: Api::namespaced(client.clone(), &settings.namespace),
            volumes: Api::all(client.clone()),
            client,
            context,
            events,
            retries: Retries::default(),
            history: History::default(),
        }
    }

    async fn apply(&self, step: Step<'_>) -> Result<(), ApiError> {
        match step {
            Step::Begin {
                claim,
                source,
                record,
                message,
            } => {
                if let Some(source) =
                    source.filter(|source| !has_finalizer(*source, CLONING_FINALIZER))
                {
                    self.protect(source, true).await?;
                }
                let created = unless_done(
                    call(self.records.create(&PostParams::default(), &record)).await,
                    409,
                );
                let report = |error: &ApiError| {
                    let message = format!("The attempt cannot be recorded: {error}");
                    self.events.warning(
                        claim.object_ref(&()),
                        Problem::new(PROVISIONING_FAILED, message),
                    );
                };
                if let Some(record) = created.inspect_err(report)? {
                    self.mark_record(&record, &claim.uid().unwrap_or_default())
                        .await?;
                    self.events
                        .normal(claim.object_ref(&()), Problem::new("Provisioning", message));
                }
            }
            Step::CreateVolume {
                attempt,
                outputs,
                took,
                is_empty,
            } => self.create_volume(attempt, outputs, took, is_empty).await?,
            Step::Fail(attempt, message) => self.fail(attempt, message).await?,
            Step::Abandon { attempt, is_empty } => self.abandon(attempt, is_empty).await?,
            Step::MarkRecord(attempt, claim) => {
                confirm::exists(claim, self.context).await?;
                self.mark_record(&attempt.record, attempt.claim_uid())
                    .await?;
            }
            Step::MarkVolume(volume, claim) => {
                confirm::exists(claim, self.context).await?;
                self.mark_volume(volume).await?;
            }
            Step::Finish(attempt, claim) => {
                if let Some(claim) =
                    claim.filter(|claim| claim::selected_node(claim) == Some(&attempt.node))
                {
                    self.reschedule(claim).await?;
                }
                let record = &*attempt.record;
                unless_done(
                    call(self.records.delete(&record.name_any(), &only(record))).await,
                    404,
                )?;
            }
            Step::Reschedule(claim) => self.reschedule(claim).await?,
            Step::UnprotectSource(claim) => self.protect(claim, false).await?,
            Step::SetFinalizer(volume, is_wanted) => {
                self.context
                    .volumes
                    .set_finalizer(volume, VOLUME_FINALIZER, is_wanted, json!({}))
                    .await?;
            }
            Step::DeleteVolume(volume) => {
                unless_done(
                    call(self.volumes.delete(volume.name(), &only(volume))).await,
                    404,
                )?;
            }
            Step::Warn(about, problem) => self.events.warning(*about, problem),
            Step::Inform(about, problem) => self.events.normal(*about, problem),
        }
        Ok(())
    }

    async fn mark_record(&self, record: &ConfigMap, claim_uid: &str) -> Result<(), ApiError> {
        let annotations = json!({SEEN_ANNOTATION: seen_mark(&record.metadata, claim_uid)});
        let patch = json!({"metadata": {"annotations": annotations}});
        self.context
            .config_maps
            .merge(&record.name_any(), patch)
            .await
    }

    /// This also records the first claim of a volume of 0.2.0, while that is still known.
    async fn mark_volume(&self, volume: &Volume) -> Result<(), ApiError> {
        let mark = seen_mark(&volume.metadata, volume.claim_uid().unwrap_or_default());
        let mut annotations = json!({SEEN_ANNOTATION: mark});
        record_first_claim(volume, &mut annotations);
        let patch = json!({"metadata": {"annotations": annotations}});
        self.context.volumes.merge(volume.name(), patch).await
    }

    /// The write fails if the claim has changed.
    async fn merge_into_claim(&self, claim: &Claim, mut metadata: Value) -> Result<(), ApiError> {
        metadata["resourceVersion"] = claim.resource_version().into();
        let api = Api::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
        let patch = Patch::Merge(json!({"metadata": metadata}));
        let written = call(api.patch(&claim.name_any(), &PatchParams::default(), &patch)).await?;
        self.context.claims.record_write(written);
        Ok(())
    }

    async fn protect(&self, source: &Claim, is_wanted: bool) -> Result<(), ApiError> {
        // The cache does not have the claim's other finalizers.
        let api =
            Api::<Claim>::namespaced(self.client.clone(), &source.namespace().unwrap_or_default());
        let whole = call(api.get_metadata(&source.name_any())).await?;
        let finalizers = finalizers_with(&whole, CLONING_FINALIZER, is_wanted);
        self.merge_into_claim(source, json!({"finalizers": finalizers}))
            .await
    }

    async fn reschedule(&self, claim: &Claim) -> Result<(), ApiError> {
        self.merge_into_claim(
            claim,
            json!({"annotations": {SELECTED_NODE_ANNOTATION: null}}),
        )
        .await
    }

    async fn create(&self, manifest: Value) -> Result<Option<PersistentVolume>, ApiError> {
        let volume = serde_json::from_value(manifest).map_err(kube::Error::SerdeError)?;
        unless_done(
            call(self.volumes.create(&PostParams::default(), &volume)).await,
            409,
        )
    }

    async fn create_volume(
        &self,
        attempt: &Attempt,
        outputs: &BTreeMap<String, String>,
        took: Duration,
        is_empty: bool,
    ) -> Result<(), ApiError> {
        // The agent checks this too, but the volume's tasks may later go to other nodes.
        if option_bytes(outputs) > MAX_OPTION_BYTES {
            return self
                .fail(
                    attempt,
                    format!("{} reported more than 8 KiB of outputs", attempt.node),
                )
                .await;
        }
        let (volume, mut manifest) = (&attempt.volume, attempt.manifest.clone());
        let mut attributes = volume
            .spec
            .csi
            .as_ref()
            .and_then(|csi| csi.volume_attributes.clone())
            .unwrap_or_default();
        let left_out = add_outputs(&mut attributes, outputs);
        manifest["spec"]["csi"]["volumeAttributes"] = json!(attributes);
        match self.create(manifest).await {
            Ok(Some(_)) => {
                let mut message =
                    format!("The volume {} was made on {}", volume.name(), attempt.node);
                if !left_out.is_empty() {
                    message += &format!(
                        ". These outputs are reserved or would replace an option, and are left out: {left_out:?}"
                    );
                }
                self.events.normal(
                    claim_reference(attempt),
                    Problem::new("ProvisioningSucceeded", message),
                );
                metrics::provisioned(volume.driver().unwrap_or_default(), took);
                Ok(())
            }
            Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => {
                let message = format!("The API server refused the PersistentVolume: {error}");
                if is_empty {
                    return self.fail(attempt, message).await;
                }
                self.events.warning(
                    claim_reference(attempt),
                    Problem::new(PROVISIONING_FAILED, message),
                );
                Err(error)
            }
            other => other.map(drop),
        }
    }

    async fn fail(&self, attempt: &Attempt, message: String) -> Result<(), ApiError> {
        // A delete follows, so the cache must not be the only evidence that there is no PersistentVolume.
        if call(self.volumes.get_metadata_opt(attempt.volume.name()))
            .await?
            .is_some()
        {
            return Ok(());
        }
        let (record, problem) = (&attempt.record, Problem::new(PROVISIONING_FAILED, message));
        let patch = json!({"metadata": {"resourceVersion": record.resource_version()}, "data": {FAILURE_KEY: problem.message}});
        self.context
            .config_maps
            .merge(&record.name_any(), patch)
            .await?;
        self.events.warning(claim_reference(attempt), problem);
        Ok(())
    }

    async fn abandon(&self, attempt: &Attempt, is_empty: bool) -> Result<(), ApiError> {
        let mut manifest = attempt.manifest.clone();
        // No claim has this UID, so Kubernetes releases the volume at once.
        manifest["spec"]["claimRef"]["uid"] = format!("abandoned-{}", attempt.claim_uid()).into();
        if attempt.failure.is_some() {
            manifest["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
        }
        record_first_claim(&attempt.volume, &mut manifest["metadata"]["annotations"]);
        if let Some(created) = self.create(manifest).await? {
            if is_empty {
                let volume =
                    serde_json::from_value(json!(created)).map_err(kube::Error::SerdeError)?;
                self.mark_volume(&volume).await?;
            }
            let message = format!(
                "{} is gone, so the claim starts again. The Released volume {} stands for what that node may have made",
                attempt.node,
                attempt.volume.name()
            );
            self.events.warning(
                claim_reference(attempt),
                Problem::new(PROVISIONING_FAILED, message),
            );
        }
        Ok(())
    }

    /// A new `delete` that the API server does not confirm is left out, and does not hold up the other tasks.
    async fn assign(
        &self,
        node: &FlexNode,
        tasks: Vec<StorageTask>,
        snapshot: &Snapshot,
        attempts: &[Attempt],
    ) -> Result<(), ApiError> {
        let checks = tasks
            .iter()
            .map(async |task| match node.spec.tasks.contains(task) {
                true => Ok(()),
                false => confirm::task(task, self.context, snapshot, attempts).await,
            });
        let outcomes = futures::future::join_all(checks).await;
        let confirmed = tasks
            .into_iter()
            .zip(&outcomes)
            .filter(|(_, outcome)| outcome.is_ok());
        let confirmed = Vec::from_iter(confirmed.map(|(task, _)| task));
        if confirmed != node.spec.tasks {
            self.write_tasks(node, confirmed).await?;
        }
        outcomes.into_iter().collect()
    }

    /// The write fails if the spec has changed, so that a late request cannot bring back an old `delete`.
    async fn write_tasks(&self, node: &FlexNode, tasks: Vec<StorageTask>) -> Result<(), ApiError> {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": node.metadata.uid},
            {"op": "test", "path": "/metadata/generation", "value": node.metadata.generation},
            {"op": "add", "path": "/spec/tasks", "value": tasks},
        ]);
        let patch =
            Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
        let (flex_nodes, name) = (&self.context.flex_nodes, node.name_any());
        let outcome = call(flex_nodes.api.patch(&name, &PatchParams::default(), &patch)).await;
        // A failed test has the same code as an invalid object. The newer spec will cause another pass.
        if outcome
            .as_ref()
            .is_err_and(|error| error.code() == Some(422))
            && call(flex_nodes.api.get_metadata(&name))
                .await?
                .metadata
                .generation
                != node.metadata.generation
        {
            return Ok(());
        }
        flex_nodes.record_write(outcome?);
        for task in node.spec.tasks.iter().filter(|task| !tasks.contains(task)) {
            let outcome = match node.result_of_task(&task.id) {
                None => continue,
                Some(result) if result.timed_out => "timeout",
                Some(result) if result.error.is_some() => "failure",
                Some(_) => "success",
            };
            metrics::task(&task.volume.driver, task.action.name(), outcome);
        }
        Ok(())
    }
}

impl Reconciler for Provisioner<'_> {
    const NAME: &'static str = "provisioning";
    // A claim takes three passes, one after the other.
    const MIN_DELAY: Duration = Duration::from_millis(1);

    async fn reconcile(&mut self, snapshot: &Snapshot, pass: &mut Pass) {
        let (attempts, context) = (Attempt::all(snapshot), self.context);
        let Planner {
            mut board,
            steps,
            backlog,
            due,
            ..
        } = plan::plan(
            snapshot,
            &attempts,
            || context.classes(),
            &mut self.retries,
            &mut self.history,
            Instant::now(),
        );
        export(&backlog);
        due.into_iter().for_each(|moment| pass.requeue_at(moment));
        let changed = (snapshot.flex_nodes.iter())
            .map(|(name, node)| (node, board.take_wanted(name)))
            .filter(|(node, tasks)| node.spec.tasks != *tasks);
        pass.write_all(
            "a FlexNode's tasks",
            changed.map(|(node, tasks)| self.assign(node, tasks, snapshot, &attempts)),
        )
        .await;
        pass.write_all(
            "a claim or its volume",
            steps.into_iter().map(|step| self.apply(step)),
        )
        .await;
    }
}

fn record_first_claim(volume: &Volume, annotations: &mut Value) {
    if let Some((namespace, name)) = volume.first_claim() {
        annotations[PROVISIONED_FOR_ANNOTATION] = format!("{namespace}/{name}").into();
    }
}

fn export(backlog: &Backlog) {
    for (kind, count) in [
        ("claims", backlog.claims),
        ("cleanups", backlog.cleanups),
        ("released_volumes", backlog.released_volumes),
    ] {
        let gauge = metrics::PROVISIONING_BACKLOG.get_or_create(&vec![("kind", kind.to_owned())]);
        gauge.set(count.try_into().unwrap_or(i64::MAX));
    }
}

/// Only the leader knows the backlog.
impl Drop for Provisioner<'_> {
    fn drop(&mut self) {
        metrics::PROVISIONING_BACKLOG.clear();
    }
}
