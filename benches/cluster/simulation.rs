//! Simulates nodes and their agents, for a controller and an API server that are real.

use std::collections::HashMap;

use flexor_api::{FlexAnswer, FlexAnswerSpec, FlexQuery, FlexTask, QUERY_LABEL, VolumeReport};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{WatchStreamExt, watcher},
};

use crate::harness::*;

pub const LISTED_NODES: usize = 100;
pub const VOLUMES_PER_NODE: usize = 50;

pub fn node_name(number: usize) -> String {
    format!("sim{number:04}")
}

pub fn start() {
    std::thread::spawn(|| api::RUNTIME.block_on(simulate_agents()));
    std::thread::spawn(|| api::RUNTIME.block_on(simulate_answers()));
    std::thread::spawn(|| api::RUNTIME.block_on(simulate_tasks()));
}

/// Every task succeeds at once.
async fn simulate_tasks() {
    let tasks = Api::<FlexTask>::all(api::CLIENT.clone());
    let is_new = |task: &FlexTask| task.is_issued() && task.status.is_none();
    let succeed = async |task: FlexTask| {
        let patch = Patch::Merge(json!({"status": {"phase": "Succeeded"}}));
        // The controller may have withdrawn it.
        let _ = tasks
            .patch_status(&task.name_any(), &Default::default(), &patch)
            .await;
    };
    let changes = watcher(tasks.clone(), watcher::Config::default()).default_backoff();
    (changes.applied_objects())
        .filter_map(|task| std::future::ready(task.ok().filter(is_new)))
        .for_each_concurrent(256, succeed)
        .await;
}

/// Acts as the agent of every simulated node. It reports all drivers in a FlexNode's spec as
/// installed, in one write.
async fn simulate_agents() {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("flexor.dev", "v1alpha1", "FlexNode"));
    let nodes = Api::<DynamicObject>::all_with(api::CLIENT.clone(), &kind);
    let mut answered = HashMap::new();
    let changes = watcher(nodes.clone(), watcher::Config::default())
        .default_backoff()
        .applied_objects()
        .into_stream();
    let mut has_changed = |node: &DynamicObject| {
        node.name_any().starts_with("sim")
            && answered.insert(node.uid(), node.metadata.generation)
                != Some(node.metadata.generation)
    };
    let report = async |node: DynamicObject| {
        let capabilities = json!({"attach": true, "provision": true, "delete": true, "selinuxRelabel": true, "fsGroup": true, "requiresFSResize": true, "supportsMetrics": false});
        let ready = |assigned: Value| {
            merged(
                json!({"observedRevision": assigned["revision"], "ready": true, "capabilities": capabilities}),
                assigned,
            )
        };
        let drivers: Vec<Value> = items(&node.data["spec"]["drivers"])
            .into_iter()
            .map(ready)
            .collect();
        let status = json!({"agentVersion": "simulated", "driverIsolation": "None", "readyDrivers": "", "kubelet": {"rootDir": "/", "pluginDir": "/"}, "drivers": drivers});
        nodes
            .patch_status(
                &node.name_any(),
                &Default::default(),
                &Patch::Merge(json!({"status": status})),
            )
            .await
            .unwrap();
    };
    changes
        .filter_map(|node| std::future::ready(node.ok().filter(&mut has_changed)))
        .for_each_concurrent(16, report)
        .await;
}

/// Answers each query for the first simulated nodes, with [`VOLUMES_PER_NODE`] volumes.
async fn simulate_answers() {
    let queries = watcher(
        Api::<FlexQuery>::all(api::CLIENT.clone()),
        watcher::Config::default(),
    );
    let answers = Api::<FlexAnswer>::all(api::CLIENT.clone());
    let answer = async |query: &FlexQuery, node: String| {
        let volume = |number| VolumeReport {
            namespace: "shop".to_owned(),
            pod: format!("web-{node}-{number}"),
            pod_uid: format!("{number:036}"),
            volume: "data".to_owned(),
            driver: Some("example/share".to_owned()),
            revision: Some(format!("{number:016}")),
            state: flexor_api::VolumeState::Ready,
            ..Default::default()
        };
        let volumes = (0..VOLUMES_PER_NODE).map(volume).collect();
        let mut answer = FlexAnswer::new(
            &format!("{}-{node}", query.name_any()),
            FlexAnswerSpec {
                node,
                volumes,
                ..Default::default()
            },
        );
        answer
            .labels_mut()
            .insert(QUERY_LABEL.to_owned(), query.name_any());
        answers.create(&Default::default(), &answer).await.unwrap();
    };
    let mut queries = std::pin::pin!(queries.default_backoff().applied_objects());
    while let Some(Ok(query)) = queries.next().await {
        let nodes = futures::stream::iter((0..LISTED_NODES).map(node_name));
        nodes
            .for_each_concurrent(None, |node| answer(&query, node))
            .await;
    }
}

/// Creates a Ready Node of about the size of a real one, and a Ready agent Pod for it.
pub fn add_node(number: usize, agent: &Value) {
    let name = node_name(number);
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let images: Vec<Value> = (0..50).map(|n| json!({"names": [format!("registry.example/image-{n}@sha256:{n:064}")], "sizeBytes": 1})).collect();
    let node = json!({"kind": "Node", "metadata": {"name": name, "labels": {"simulated": "true"}}, "status": {"images": images}});
    api::create("", merged(node, ready.clone())).unwrap();
    let pod = json!({"kind": "Pod", "metadata": {"name": name, "labels": agent["metadata"]["labels"]}, "spec": merged(agent["spec"].clone(), json!({"nodeName": name}))});
    api::create("flexor-system", pod).unwrap();
    api::patch("Pod", "flexor-system", &format!("{name}/status"), ready).unwrap();
}
