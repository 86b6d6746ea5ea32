//! This file creates a pod for each node that waits for a driver's root, so that the node's container
//! runtime pulls the image. An agent may not create pods: it could then run one on any node.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{FlexDriver, FlexNode, Root, revision_object_name, root_pod_name};
use k8s_openapi::{
    api::core::v1::Pod,
    jiff::{SignedDuration, Timestamp},
};
use kube::{Api, Resource, ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::pass::Pass;
use crate::{
    cluster::call,
    controller::{
        cache::{Objects, Snapshot},
        objects::{ROOT_POD_NAME, RootPod},
        writes::unless_done,
    },
    host::container::root_copy::{HOLD_ROOT, POD_MOUNT},
};

/// This annotation on a ControllerRevision repeats its `root`, because the controller keeps only the
/// metadata of revisions.
pub const ROOT_ANNOTATION: &str = "flexor.dev/root";
/// A pod that has ended stays for this long after its creation, so that a node which rejects it does not
/// get a new one at once.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_secs(30);

/// Creates and deletes the pods. Returns why a pod cannot be created, by the FlexDriver's name.
pub async fn reconcile(
    api: &Api<Pod>,
    pods: &Objects<RootPod>,
    snapshot: &Snapshot,
    pass: &mut Pass,
) -> BTreeMap<String, String> {
    let nodes = snapshot
        .flex_nodes
        .iter()
        .filter(|(name, _)| snapshot.nodes.contains_key(name));
    let wanted: BTreeMap<String, _> = nodes
        .flat_map(|(_, node)| wanted_on(node, snapshot))
        .collect();
    let mut unwanted = vec![];
    for (name, pod) in pods
        .iter()
        .filter(|(_, pod)| pod.metadata.deletion_timestamp.is_none())
    {
        let left = pod
            .creation_timestamp()
            .map(|created| Timestamp::now().duration_until(created.0 + SHORTEST_LIFE));
        match (
            wanted.contains_key(name),
            left.and_then(|left| Duration::try_from(left).ok()),
        ) {
            (true, _) if !pod.has_ended() => {}
            (true, Some(left)) => pass.requeue_at(Instant::now() + left),
            _ => unwanted.push(name),
        }
    }
    let delete =
        async |name| unless_done(call(api.delete(name, &Default::default())).await, 404).map(drop);
    pass.write_all(
        "old root pod",
        unwanted.into_iter().map(|name| (name, delete(name))),
    )
    .await;

    let create = async |pod: &Value| {
        let pod = serde_json::from_value(pod.clone()).map_err(kube::Error::SerdeError)?;
        unless_done(call(api.create(&PostParams::default(), &pod)).await, 409).map(drop)
    };
    let missing = wanted.iter().filter(|(name, _)| !pods.contains_key(name));
    let errors = pass
        .write_all(
            "root pod",
            missing.map(|(name, (_, pod))| (&**name, create(pod))),
        )
        .await;
    let refusal = |(name, error): (&str, String)| {
        Some((
            wanted.get(name)?.0.clone(),
            format!("The pod that pulls the root image cannot be created: {error}"),
        ))
    };
    errors.into_iter().filter_map(refusal).collect()
}

/// Returns each pod that the node asks for by its name, with the name of its FlexDriver. A node chooses
/// only a folder on itself: the image comes from the revision that it was granted.
fn wanted_on<'a>(
    node: &'a FlexNode,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = (String, (String, Value))> + 'a {
    node.spec.drivers.iter().filter_map(move |grant| {
        let report = node
            .report(&grant.name)
            .filter(|report| report.observed_revision == grant.revision)?;
        let folder = report.root_pod_folder.as_ref()?;
        let revision = snapshot
            .revisions
            .get(&revision_object_name(&grant.name, &grant.revision))?;
        let root = serde_json::from_str(revision.annotations().get(ROOT_ANNOTATION)?).ok()?;
        let name = root_pod_name(&grant.revision, &node.name_any());
        let pod = pod(
            &name,
            &node.name_any(),
            snapshot.drivers.get(&grant.name)?,
            &root,
            folder,
        );
        Some((name, (grant.name.clone(), pod)))
    })
}

fn pod(name: &str, node: &str, driver: &FlexDriver, root: &Root, folder: &str) -> Value {
    let container = json!({
        "name": "root",
        "image": root.image,
        "imagePullPolicy": "IfNotPresent",
        "command": [format!("{POD_MOUNT}/flexor"), HOLD_ROOT],
        "volumeMounts": [{"name": "flexor", "mountPath": POD_MOUNT, "readOnly": true}],
        "resources": {"requests": {"cpu": "1m", "memory": "4Mi"}, "limits": {"memory": "64Mi"}},
        "securityContext": {
            // The image's HOME for root is the one that calls need. No program of the image runs here.
            "runAsUser": 0,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            // SELinux lets no other type run a program from the node's disk.
            "seLinuxOptions": {"type": "spc_t"},
        },
    });
    json!({
        "metadata": {
            "name": name,
            "labels": {"app.kubernetes.io/name": ROOT_POD_NAME},
            // kubectl drain stops at a pod that has no controller.
            "ownerReferences": Vec::from_iter(driver.controller_owner_ref(&()).map(|mut owner| {
                owner.block_owner_deletion = None;
                owner
            })),
        },
        "spec": {
            "nodeName": node,
            "tolerations": [{"operator": "Exists"}],
            // A new node may need the driver before its pod network works.
            "hostNetwork": true,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": Vec::from_iter(root.pull_secret.as_ref().map(|name| json!({"name": name}))),
            "containers": [container],
            "volumes": [{"name": "flexor", "hostPath": {"path": folder, "type": "Directory"}}],
        },
    })
}
