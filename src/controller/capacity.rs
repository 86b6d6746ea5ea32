//! This job gives the scheduler its CSIStorageCapacity objects. Its key is a node's name, or is empty for the objects
//! that stand for all nodes.
//!
//! Once the CSIDriver has `storageCapacity`, a class with no object fits no node. So the controller turns that on, when
//! it has the objects, and the manifests do not.

use std::collections::BTreeMap;

use flexor_api::{
    CAPACITY_LABEL, DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, HOSTNAME_LABEL, MEASUREMENT_ANNOTATION,
    Measurement, NODE_ANNOTATION, NODE_LABEL, NOT_FOR_BACKUP_LABEL, UNLIMITED, WARNING_ANNOTATION,
    abbreviate, free_bytes, node_label, sha256_hex, show_bytes,
};
use k8s_openapi::{
    api::storage::v1::{CSIDriver, CSIStorageCapacity, StorageClass},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector},
};
use kube::{
    Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use serde_json::json;

use super::{
    cache::{Snapshot, Stored, Term},
    keys::{Job, Key},
    planner::Planner,
    tasks::capabilities_on,
    writes::{Context, only, unless_done},
};
use crate::cluster::{ApiError, call};

/// The key of the objects that stand for all nodes.
pub const ALL_NODES: &str = "";

pub enum Step<'a> {
    Create(Box<CSIStorageCapacity>),
    Delete(&'a CSIStorageCapacity),
    TurnOn,
}

fn node_of(object: &CSIStorageCapacity) -> &str {
    (object.annotations().get(NODE_ANNOTATION)).map_or(ALL_NODES, String::as_str)
}

impl Stored for CSIStorageCapacity {
    fn trim(&mut self) -> bool {
        (
            self.metadata.labels,
            self.metadata.owner_references,
            self.node_topology,
        ) = Default::default();
        (self.annotations_mut())
            .retain(|key, _| [NODE_ANNOTATION, WARNING_ANNOTATION].contains(&&**key));
        true
    }

    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::Node(node_of(self)));
        add(Term::Class(&self.storage_class_name));
        add(Term::ClassOn(&self.storage_class_name, node_of(self)));
    }

    fn keys(&self) -> Vec<Key> {
        vec![Job::Capacity.key(node_of(self))]
    }

    fn lane(&self) -> &str {
        "capacity"
    }
}

impl Stored for CSIDriver {
    fn keys(&self) -> Vec<Key> {
        vec![Job::Capacity.key(ALL_NODES)]
    }
}

/// Returns `None` if the class's storage depends on the claim, so that no one figure fits it.
fn measurement(class: &StorageClass) -> Option<Measurement> {
    let mut options = class.parameters.clone()?;
    let driver = options.remove(DRIVER_ATTRIBUTE)?.trim().to_owned();
    let fs_type = options
        .remove("csi.storage.k8s.io/fstype")
        .unwrap_or_default();
    options.retain(|key, _| {
        !key.starts_with("flexor.dev/") && !key.starts_with("csi.storage.k8s.io/")
    });
    (!options.values().any(|value| value.contains("${pvc."))).then(|| Measurement {
        driver,
        fs_type: fs_type.trim().to_owned(),
        options,
    })
}

/// An object begins with no limit, which is right for an agent or a revision that cannot measure. Most of it can never
/// change, so its name is a hash.
fn object(
    owner: &CSIDriver,
    class: &StorageClass,
    place: Option<(&str, &str, Measurement)>,
) -> CSIStorageCapacity {
    let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let mut labels = BTreeMap::from([
        pair(CAPACITY_LABEL, "true"),
        pair(NOT_FOR_BACKUP_LABEL, "true"),
    ]);
    let (mut annotations, mut selector) = (BTreeMap::new(), LabelSelector::default());
    if let Some((node, hostname, measurement)) = place {
        labels.insert(NODE_LABEL.to_owned(), node_label(node));
        annotations.extend([
            pair(NODE_ANNOTATION, node),
            pair(MEASUREMENT_ANNOTATION, &json!(measurement).to_string()),
        ]);
        selector.match_labels = Some([pair(HOSTNAME_LABEL, hostname)].into());
    }
    let identity = json!([owner.uid(), class.name_any(), annotations, selector]);
    CSIStorageCapacity {
        metadata: ObjectMeta {
            name: Some(format!(
                "flexor-{}",
                &sha256_hex(identity.to_string())[..24]
            )),
            labels: Some(labels),
            annotations: Some(annotations),
            // So an uninstall removes the objects.
            owner_references: owner.owner_ref(&()).map(|own| vec![own]),
            ..ObjectMeta::default()
        },
        storage_class_name: class.name_any(),
        node_topology: Some(selector),
        capacity: Some(Quantity(UNLIMITED.to_string())),
        maximum_volume_size: None,
    }
}

fn declares_capacity(driver: &str, snapshot: &Snapshot) -> bool {
    (snapshot.driver(driver)).is_some_and(|own| own.spec.commands.has(flexor_api::Verb::Capacity))
}

fn for_all_nodes(
    owner: &CSIDriver,
    class: &StorageClass,
    snapshot: &Snapshot,
) -> Option<CSIStorageCapacity> {
    // A node's word alone must not take the figure from all others.
    let is_measured = measurement(class).is_some_and(|own| {
        declares_capacity(&own.driver, snapshot)
            && snapshot.flex_nodes.any_has(Term::Measures(&own.driver))
    });
    (!is_measured).then(|| object(owner, class, None))
}

fn for_node(
    owner: &CSIDriver,
    class: &StorageClass,
    node: &str,
    snapshot: &Snapshot,
) -> Option<CSIStorageCapacity> {
    let measurement = measurement(class)?;
    let measures = capabilities_on(node, &measurement.driver, snapshot)?.capacity;
    // In a rollout, a node that cannot measure yet needs its own object once that of all nodes has gone. Without the
    // verb, that one is only late, and an object for each node would be thousands of needless writes.
    let is_left_out = || {
        !(snapshot.capacities).any_has(Term::ClassOn(&class.name_any(), ALL_NODES))
            && declares_capacity(&measurement.driver, snapshot)
    };
    let hostname = snapshot.nodes.get(node)?.labels().get(HOSTNAME_LABEL)?;
    (measures || is_left_out()).then(|| object(owner, class, Some((node, hostname, measurement))))
}

pub fn plan<'a>(planner: &mut Planner<'a, Step<'a>>, node: &str) {
    let snapshot = planner.snapshot;
    // This comes first, since a key that has found nothing is not woken when the CSIDriver comes.
    let has_agent = node == ALL_NODES || snapshot.flex_nodes.contains_key(node);
    let Some(owner) = snapshot.csi_drivers.get(FLEX_CSI_DRIVER) else {
        return;
    };
    let classes = has_agent
        .then(|| snapshot.classes.values())
        .into_iter()
        .flatten();
    let wanted = classes
        .filter(|own| own.provisioner == FLEX_CSI_DRIVER)
        .filter_map(|class| match node {
            ALL_NODES => for_all_nodes(owner, class, snapshot),
            _ => for_node(owner, class, node, snapshot),
        });
    let mut missing = BTreeMap::from_iter(wanted.map(|own| (own.name_any(), own)));
    // A new figure must not wake this plan.
    for name in snapshot.capacities.keys_with(Term::Node(node)) {
        if missing.remove(name).is_none() {
            planner
                .steps
                .extend(snapshot.capacities.get(name).map(Step::Delete));
        }
    }
    if node == ALL_NODES && missing.is_empty() && owner.spec.storage_capacity != Some(true) {
        planner.steps.push(Step::TurnOn);
    }
    planner
        .steps
        .extend(missing.into_values().map(|own| Step::Create(own.into())));
}

pub async fn apply(cx: &Context, step: Step<'_>) -> Result<(), ApiError> {
    let store = &cx.cache.capacities;
    match step {
        Step::Create(object) => unless_done(
            store
                .write(store.api.create(&PostParams::default(), &object))
                .await,
            409,
        )
        .map(drop),
        Step::Delete(object) => unless_done(
            call(store.api.delete(&object.name_any(), &only(object))).await,
            404,
        )
        .map(drop),
        Step::TurnOn => {
            let patch = json!({"spec": {"storageCapacity": true}});
            cx.cache.csi_drivers.merge(FLEX_CSI_DRIVER, patch).await
        }
    }
}

/// A node with no figure may have room.
pub fn has_room(class: &str, node: &str, bytes: i64, snapshot: &Snapshot) -> bool {
    let figures = snapshot.capacities.if_current();
    let own = figures.and_then(|all| all.with(Term::ClassOn(class, node)).next());
    own.is_none_or(|own| free_bytes(own) >= bytes)
}

/// Fails with the text of an event, if no node has room for a volume of this size.
pub fn check_fits(class: &str, bytes: i64, snapshot: &Snapshot) -> Result<(), String> {
    let figures = || {
        (snapshot.capacities.if_current().into_iter()).flat_map(|all| all.with(Term::Class(class)))
    };
    if figures().any(|own| free_bytes(own) >= bytes) {
        return Ok(());
    }
    figures().max_by_key(|own| free_bytes(own)).map_or(Ok(()), |best| {
        let warning = (best.annotations().get(WARNING_ANNOTATION)).map(|text| format!(", where {}", abbreviate(text, 300)));
        Err(format!(
            "No node has room for {} in the class {class}: request less, or add storage. The most is {}, on {}{}",
            show_bytes(bytes.cast_unsigned()),
            show_bytes(free_bytes(best).max(0).cast_unsigned()),
            node_of(best),
            warning.unwrap_or_default()
        ))
    })
}
