//! Runs `capacity` for each class of this node, and writes the figure into that class's CSIStorageCapacity.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use flexor_api::{
    Amount, DriverName, Measurement, NODE_ANNOTATION, NODE_LABEL, Problem, UNLIMITED,
    WARNING_ANNOTATION, abbreviate, free_bytes, node_label,
};
use k8s_openapi::api::{core::v1::ObjectReference, storage::v1::CSIStorageCapacity};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::sync::broadcast::error::RecvError;

use crate::{
    cluster::{call, informer},
    protocol::{call::Call, options::Secrets},
    state::volume::{DriverUse, VolumeSpec},
    support::{Task, describe, lock},
    telemetry::metrics,
    volumes::{
        VolumeError, context::Context, flex::tasks::open_storage_driver, table::row::MountRow,
    },
};

const PERIOD: Duration = Duration::from_secs(30);
/// The volumes of a burst share their writes.
const PAUSE: Duration = Duration::from_millis(300);
const RETRY_DELAY: Duration = Duration::from_secs(3);
const WARNING_PERIOD: Duration = Duration::from_mins(30);
/// Between tasks, a figure is written when it has moved by this part of itself, since logs change it all the time.
const MATERIAL_PART: i64 = 20;
const SMALLEST_CHANGE: i64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
struct Figures {
    free: i64,
    total: Option<i64>,
    used: Option<i64>,
    warning: Option<String>,
}

impl Figures {
    fn unlimited() -> Self {
        Self {
            free: UNLIMITED,
            ..Self::default()
        }
    }

    fn differ_from(&self, object: &CSIStorageCapacity, follows_task: bool) -> bool {
        let written = free_bytes(object);
        let part = if follows_task {
            0
        } else {
            written.max(self.free) / MATERIAL_PART
        };
        (self.free - written).abs() >= part.max(SMALLEST_CHANGE)
            || (self.free == 0) != (written == 0)
            || self.warning.as_ref() != object.annotations().get(WARNING_ANNOTATION)
    }
}

/// One class on this node.
struct Class {
    object: CSIStorageCapacity,
    figures: Figures,
    _measuring: Task,
}

/// By the object's name.
type Classes = Arc<Mutex<BTreeMap<String, Class>>>;

pub async fn report_capacity(cx: Arc<Context>, namespace: String) {
    let api = Api::<CSIStorageCapacity>::namespaced(cx.catalogue.client.clone(), &namespace);
    let (classes, mut objects) = (Classes::default(), None);
    export_metrics(&classes);
    let own = informer::all().labels(&format!("{NODE_LABEL}={}", node_label(&cx.node)));
    informer::run(api.clone(), own, |change| {
        if let Some(error) = informer::apply(&mut objects, change) {
            tracing::warn!(%error, "cannot read this node's CSIStorageCapacities");
        }
        let (Some(objects), mut known) = (&objects, lock(&classes)) else {
            return;
        };
        known.retain(|name, class| {
            objects
                .get(name)
                .is_some_and(|own| own.uid() == class.object.uid())
        });
        for (name, object) in objects
            .iter()
            .filter(|(_, own)| own.annotations().get(NODE_ANNOTATION) == Some(&cx.node))
        {
            let start = || Class {
                object: object.clone(),
                figures: Figures::default(),
                _measuring: Task::spawn(follow(
                    cx.clone(),
                    api.clone(),
                    classes.clone(),
                    object.clone(),
                )),
            };
            known.entry(name.clone()).or_insert_with(start).object = object.clone();
        }
    })
    .await;
}

async fn follow(
    cx: Arc<Context>,
    api: Api<CSIStorageCapacity>,
    classes: Classes,
    first: CSIStorageCapacity,
) {
    let (Some(wanted), name) = (Measurement::of(&first), first.name_any()) else {
        return;
    };
    let (mut tasks, mut follows_task) = (cx.storage_changed.subscribe(), true);
    let mut warnings = Warnings::default();
    loop {
        tasks = tasks.resubscribe();
        // With no limit, `provision` gets its turn, and tells the claim what is wrong.
        let measured = measure(&cx, &name, &wanted).await.inspect_err(|error| {
            tracing::warn!(
                class = first.storage_class_name,
                error = describe(error),
                "a class has no figure, and so no limit"
            )
        });
        let figures = measured.unwrap_or_else(|_| Figures::unlimited());
        warnings.send(&cx, &first.storage_class_name, &figures);
        let is_outdated = lock(&classes).get_mut(&name).is_some_and(|class| {
            class.figures = figures.clone();
            figures.differ_from(&class.object, follows_task)
        });
        let patch = Patch::Merge(
            json!({"capacity": figures.free.to_string(), "metadata": {"annotations": {WARNING_ANNOTATION: figures.warning}}}),
        );
        if is_outdated
            && let Err(error) = call(api.patch(&name, &PatchParams::default(), &patch)).await
        {
            tracing::warn!(%error, "cannot write a class's capacity");
            tokio::time::sleep(RETRY_DELAY).await;
            continue;
        }
        tokio::time::sleep(PAUSE).await;
        let task_ended = async {
            while tasks.recv().await.map_or_else(
                |error| error == RecvError::Closed,
                |own| own != wanted.driver,
            ) {}
        };
        follows_task = tokio::time::timeout(PERIOD, task_ended).await.is_ok();
    }
}

async fn measure(cx: &Context, object: &str, wanted: &Measurement) -> Result<Figures, VolumeError> {
    let name: DriverName = wanted
        .driver
        .parse()
        .map_err(crate::protocol::options::OptionsError::from)?;
    let used = DriverUse {
        pinned: Some(cx.catalogue.pin(&name).await?),
        name,
        saw_secrets: false,
        inputs: None,
    };
    let volume = VolumeSpec {
        fs_type: wanted.fs_type.clone(),
        options: wanted.options.clone(),
        ..VolumeSpec::default()
    };
    let driver =
        open_storage_driver(cx, &used, &format!("\0{object}"), "", &Secrets::default()).await?;
    let Some(answer) = driver.call(Call::Capacity { volume: &volume }).await? else {
        return Ok(Figures::unlimited());
    };
    let bytes = |key: &str| {
        let amount = answer.options.get(key)?.trim().parse().ok();
        amount.map(|own| Amount::units(own).clamp(0, UNLIMITED))
    };
    Ok(Figures {
        free: bytes("free").ok_or(VolumeError::NoFigure)?,
        total: bytes("total"),
        used: bytes("used"),
        warning: answer.warning.as_ref().map(|text| abbreviate(text, 500)),
    })
}

/// The warning that is in force, since when, and the UIDs of the pods that have had it.
#[derive(Default)]
struct Warnings(Option<(String, Instant, BTreeSet<String>)>);

impl Warnings {
    fn send(&mut self, cx: &Context, class: &str, figures: &Figures) {
        self.0.take_if(|(text, since, _)| {
            Some(&*text) != figures.warning.as_ref() || since.elapsed() > WARNING_PERIOD
        });
        let Some(text) = &figures.warning else { return };
        let problem = Problem::new(
            "StorageWarning",
            format!("In the class {class} on {}, {text}", cx.node),
        );
        // A node that has none of the class's storage has nothing to mend.
        if self.0.is_none() && figures.total.is_some() {
            let [kind, name] = ["Node", &cx.node].map(|own| Some(own.to_owned()));
            // kubectl describe node looks for events whose UID is the node's name.
            let node = ObjectReference {
                kind,
                uid: name.clone(),
                name,
                ..Default::default()
            };
            cx.events.warning(node, problem.clone());
        }
        let (.., told) = self
            .0
            .get_or_insert_with(|| (text.clone(), Instant::now(), BTreeSet::new()));
        let pods = cx.table.with_rows(|_, row: &mut MountRow| {
            row.space
                .as_ref()
                .filter(|own| own.claim.as_ref().is_some_and(|own| own.class == class))?;
            Some(row.publication()?.pod.clone())
        });
        for pod in pods.iter().filter(|own| told.insert(own.uid.clone())) {
            cx.events.warning(pod.reference(), problem.clone());
        }
    }
}

fn export_metrics(classes: &Classes) {
    let export = |name, help, read: fn(&Figures) -> Option<i64>| {
        let classes = Arc::downgrade(classes);
        metrics::gauge(name, help, move || {
            let series = |class: &Class| {
                Some((
                    vec![("class", class.object.storage_class_name.clone())],
                    read(&class.figures)?.cast_unsigned(),
                ))
            };
            (classes.upgrade()).map_or(vec![], |all| {
                lock(&all).values().filter_map(series).collect()
            })
        });
    };
    export(
        "storage_size_bytes",
        "The size of the disk or pool behind a class",
        |own| own.total,
    );
    export("storage_used_bytes", "How much of that is taken", |own| {
        own.used
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_material_change_or_a_tasks_effect_is_written() {
        let object = serde_json::from_value(
            json!({"metadata": {}, "storageClassName": "a", "capacity": "100Gi"}),
        )
        .unwrap();
        let differs = |mebibytes: i64, follows_task| {
            Figures {
                free: mebibytes << 20,
                ..Figures::default()
            }
            .differ_from(&object, follows_task)
        };
        assert_eq!(
            [102_400, 101_000, 90_000, 110_000].map(|free| differs(free, false)),
            [false, false, true, true]
        );
        assert_eq!(
            [102_400, 102_392].map(|free| differs(free, true)),
            [false, true]
        );
    }
}
