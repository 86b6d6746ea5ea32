//! Measures the cost of a rollout as the number of nodes grows. The controller and the API server
//! are real, and the nodes are simulated.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use flexor_api::{FlexAnswer, FlexAnswerSpec, FlexQuery, QUERY_LABEL, VolumeReport};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{WatchStreamExt, watcher},
};

use crate::{
    harness::{drivers::Driver, *},
    percentile,
    usage::{leader_usage, stop_controller_manager, writes},
};

const DRIVERS: usize = 10;
const LISTED_NODES: usize = 100;
const VOLUMES_PER_NODE: usize = 50;
const IDLE_PERIOD: Duration = Duration::from_secs(20);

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
        let capabilities = json!({"attach": false, "selinuxRelabel": true, "fsGroup": true, "requiresFSResize": true, "supportsMetrics": false});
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
            kind: "Flex".to_owned(),
            driver: Some("example/share".to_owned()),
            revision: Some(format!("{number:016}")),
            state: "Ready".to_owned(),
            ..Default::default()
        };
        let volumes = (0..VOLUMES_PER_NODE).map(volume).collect();
        let mut answer = FlexAnswer::new(
            &format!("{}-{node}", query.name_any()),
            FlexAnswerSpec {
                node,
                volumes,
                omitted: 0,
            },
        );
        answer
            .labels_mut()
            .insert(QUERY_LABEL.to_owned(), query.name_any());
        answers.create(&Default::default(), &answer).await.unwrap();
    };
    let mut queries = std::pin::pin!(queries.default_backoff().applied_objects());
    while let Some(Ok(query)) = queries.next().await {
        let nodes =
            futures::stream::iter((0..LISTED_NODES).map(|number| format!("sim{number:04}")));
        nodes
            .for_each_concurrent(None, |node| answer(&query, node))
            .await;
    }
}

/// Times `kubectl flexor volumes -A`, from its start until it has printed the table.
fn time_listing() -> Vec<Duration> {
    let list = |_| {
        let began = Instant::now();
        let table = plugin::with_plugin("flexor volumes -A --no-headers").expect(0);
        let took = began.elapsed();
        assert_eq!(table.lines().count(), LISTED_NODES * VOLUMES_PER_NODE);
        took
    };
    (0..10).map(list).collect()
}

/// Creates a Ready Node of about the size of a real one, and a Ready agent Pod for it.
fn add_node(number: usize, agent: &Value) {
    let name = format!("sim{number:04}");
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let images: Vec<Value> = (0..50).map(|n| json!({"names": [format!("registry.example/image-{n}@sha256:{n:064}")], "sizeBytes": 1})).collect();
    let node = json!({"kind": "Node", "metadata": {"name": name, "labels": {"simulated": "true"}}, "status": {"images": images}});
    api::create("", merged(node, ready.clone())).unwrap();
    let pod = json!({"kind": "Pod", "metadata": {"name": name, "labels": agent["metadata"]["labels"]}, "spec": merged(agent["spec"].clone(), json!({"nodeName": name}))});
    api::create("flexor-system", pod).unwrap();
    api::patch("Pod", "flexor-system", &format!("{name}/status"), ready).unwrap();
}

fn wait_for_rollouts(drivers: &[Driver], nodes: usize) {
    for driver in drivers {
        let is_done = |driver: &Value| {
            let status = &driver["status"];
            status["observedGeneration"] == driver["metadata"]["generation"]
                && status["updatedNodes"] == nodes
                && status["stableRevision"] == status["revision"]
        };
        while !is_done(&driver.get()) {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Runs the benchmark. The cluster cannot be used for anything else afterwards.
pub fn run() {
    let case = Case::exclusive("bench");
    // It would mark the simulated nodes as dead, because they have no kubelet.
    stop_controller_manager();
    std::thread::spawn(|| api::RUNTIME.block_on(simulate_agents()));
    std::thread::spawn(|| api::RUNTIME.block_on(simulate_answers()));
    let mut listings = vec![];
    let selector = json!({"nodeSelector": {"matchLabels": {"simulated": "true"}}});
    let drivers: Vec<Driver> = (0..DRIVERS)
        .map(|n| case.declare(&format!("d{n}"), "#!/bin/sh\n", selector.clone()))
        .collect();
    let (agent, mut present) = (NODE1.agent(), 0);

    println!(
        "| Nodes | One rollout | API writes per node | Controller CPU | Writes in {} s at rest | Controller's peak RSS |",
        IDLE_PERIOD.as_secs()
    );
    println!("|---|---|---|---|---|---|");
    for nodes in [LISTED_NODES, 1000, 5000] {
        std::thread::scope(|scope| {
            for thread_index in 0..4 {
                let agent = &agent;
                scope.spawn(move || {
                    (present..nodes)
                        .skip(thread_index)
                        .step_by(4)
                        .for_each(|number| add_node(number, agent))
                });
            }
        });
        present = nodes;
        wait_for_rollouts(&drivers, nodes);
        let (before, (_, cpu), began) = (writes(), leader_usage(), Instant::now());
        drivers[0].edit(json!({"source": {"script": format!("#!/bin/sh\n# {nodes}\n")}}));
        wait_for_rollouts(&drivers, nodes);
        let took = began.elapsed();
        // The last status is written a moment later.
        std::thread::sleep(Duration::from_secs(2));
        let (after, (_, cpu_after)) = (writes(), leader_usage());
        std::thread::sleep(IDLE_PERIOD);
        let per_node = (after - before) as f64 / nodes as f64;
        println!(
            "| {nodes} | {:.1} s | {per_node:.2} | {:.2} s | {} | {:.0} MiB |",
            took.as_secs_f64(),
            cpu_after - cpu,
            writes() - after,
            leader_usage().0
        );
        if nodes == LISTED_NODES {
            listings = time_listing();
        }
    }
    println!(
        "\nkubectl flexor volumes -A, for {LISTED_NODES} nodes with {VOLUMES_PER_NODE} volumes each: p50 {:.2?}, worst {:.2?}",
        percentile(&listings, 50),
        percentile(&listings, 100)
    );
}
