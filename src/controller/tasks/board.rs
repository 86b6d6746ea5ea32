//! The board has the tasks of one key. A plan follows those that it still wants, and the others are withdrawn.

use std::{collections::BTreeMap, rc::Rc};

use flexor_api::{
    Action, Ending, FlexTask, FlexTaskSpec, FlexTaskStatus, ISSUED_ANNOTATION, NODE_LABEL,
    PersistentVolumeRef, node_label,
};
use kube::{ResourceExt, api::PostParams};
use serde_json::json;

use super::confirm::{Subject, confirm};
use crate::{
    cluster::{ApiError, call},
    controller::{
        cache::{Snapshot, Term},
        objects::{Volume, reference},
        writes::{Context, only, unless_done, write_all},
    },
    telemetry::metrics,
};

pub struct Board<'a> {
    owner: String,
    /// The tasks by name, each with whether it is still wanted.
    listed: BTreeMap<&'a str, (&'a FlexTask, bool)>,
    new: BTreeMap<String, (Subject<'a>, FlexTaskSpec)>,
    pub reservations: Vec<Rc<FlexTaskSpec>>,
}

/// The API server allows one object of a name, so not even two leaders can give out the same work twice.
pub fn task_name(action: Action, subject: Subject) -> String {
    format!("{}-{}", action.name(), subject.uid())
}

/// `None` means that the volume's attributes are invalid, or that its first claim is not known.
pub fn provisioning_task(node: &str, action: Action, volume: &Volume) -> Option<FlexTaskSpec> {
    let (namespace, claim) = volume.first_claim()?;
    let first = PersistentVolumeRef {
        namespace: Some(namespace.to_owned()),
        claim: claim.to_owned(),
        ..reference(volume).ok()?
    };
    Some(FlexTaskSpec {
        secret: volume.provisioner_secret(),
        ..FlexTaskSpec::new(node, action, first)
    })
}

impl<'a> Board<'a> {
    pub fn new(owner: String, snapshot: &'a Snapshot) -> Self {
        let names = snapshot.tasks.keys_with(Term::Owner(&owner));
        Self {
            listed: BTreeMap::from_iter(
                names.filter_map(|name| Some((name, (snapshot.tasks.get(name)?, false)))),
            ),
            owner,
            new: BTreeMap::new(),
            reservations: vec![],
        }
    }

    pub fn find(&self, action: Action, subject: Subject) -> Option<&'a FlexTask> {
        let (task, _) = self.listed.get(&*task_name(action, subject))?;
        task.is_issued().then_some(task)
    }

    /// Returns the task if it has been started, and keeps it.
    pub fn follow(&mut self, action: Action, subject: Subject) -> Option<&'a FlexTask> {
        let task = self.find(action, subject)?;
        self.listed.get_mut(&*task.name_any())?.1 = true;
        Some(task)
    }

    pub fn withdraw(&mut self, task: &FlexTask) {
        if let Some((_, is_wanted)) = self.listed.get_mut(&*task.name_any()) {
            *is_wanted = false;
        }
    }

    pub fn start(&mut self, subject: Subject<'a>, mut spec: FlexTaskSpec) {
        spec.owner.clone_from(&self.owner);
        self.new
            .insert(task_name(spec.action, subject), (subject, spec));
    }

    /// Follows the task, or starts it if there is none with this very spec. Returns what its agent has reported.
    pub fn ensure(
        &mut self,
        subject: Subject<'a>,
        mut spec: FlexTaskSpec,
    ) -> Option<&'a FlexTaskStatus> {
        spec.owner.clone_from(&self.owner);
        if (self.find(spec.action, subject)).is_some_and(|task| task.spec == spec) {
            return self.follow(spec.action, subject)?.status.as_ref();
        }
        self.start(subject, spec);
        None
    }

    pub fn withdrawn(&self) -> impl Iterator<Item = &'a FlexTask> {
        (self.listed.values()).filter_map(|(task, is_wanted)| (!is_wanted).then_some(*task))
    }

    pub fn started(&self) -> impl Iterator<Item = (&str, &FlexTaskSpec)> {
        self.new.iter().map(|(name, (_, spec))| (&**name, spec))
    }

    pub fn has_writes(&self) -> bool {
        self.started().next().is_some() || self.withdrawn().next().is_some()
    }

    /// New tasks come last. An agent must learn that an attach is withdrawn before it gets the detach.
    pub async fn write(
        &self,
        cx: &Context,
        steps: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), ApiError> {
        let (steps, withdrawals) = tokio::join!(
            steps,
            write_all(self.withdrawn().map(|task| delete(cx, task)))
        );
        withdrawals?;
        let new = (self.new.iter()).map(|(name, (subject, spec))| issue(cx, name, *subject, spec));
        write_all(new).await.and(steps)
    }
}

async fn delete(cx: &Context, task: &FlexTask) -> Result<(), ApiError> {
    let deleted = unless_done(
        call(cx.cache.tasks.api.delete(&task.name_any(), &only(task))).await,
        404,
    )?;
    let spec = &task.spec;
    if let Some(result) = deleted
        .and(task.result())
        .filter(|_| spec.action.ending() == Ending::FirstResult)
    {
        let outcome = match result.error {
            _ if result.timed_out => "timeout",
            Some(_) => "failure",
            None => "success",
        };
        metrics::task(&spec.volume.driver, spec.action.name(), outcome);
    }
    Ok(())
}

/// The second write makes the task valid. So a copy from a backup never runs, and nor does a request that arrives late.
async fn issue(
    cx: &Context,
    name: &str,
    subject: Subject<'_>,
    spec: &FlexTaskSpec,
) -> Result<(), ApiError> {
    confirm(cx, subject, spec).await?;
    let (tasks, mut task) = (&cx.cache.tasks, FlexTask::new(name, spec.clone()));
    task.labels_mut()
        .insert(NODE_LABEL.to_owned(), node_label(&spec.node));
    let task = tasks
        .write(tasks.api.create(&PostParams::default(), &task))
        .await?;
    let metadata = json!({"resourceVersion": task.resource_version(), "annotations": {ISSUED_ANNOTATION: task.uid()}});
    tasks.merge(name, json!({"metadata": metadata})).await
}
