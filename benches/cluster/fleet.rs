//! Measures the cost of a rollout as the number of nodes grows. The controller and the API server
//! are real, and the nodes are simulated.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{WatchStreamExt, watcher},
};

use crate::{
    harness::{drivers::Driver, *},
    usage::{leader_usage, stop_controller_manager, writes},
};

const DRIVERS: usize = 10;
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
    for nodes in [100, 1000] {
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
        // The previous revision is deleted a moment later.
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
    }
}
