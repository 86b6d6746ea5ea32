//! Measures a rollout, a new claim and an attach as the numbers of nodes and volumes grow. The controller and the
//! API server are real, and the nodes are simulated.

use std::time::{Duration, Instant};

use crate::{
    changes::Changes,
    harness::{drivers::Driver, *},
    in_parallel,
    load::{ATTACHED_PER_NODE, Load},
    percentile,
    simulation::{self, LISTED_NODES, VOLUMES_PER_NODE},
    usage::{leader_usage, stop, writes},
};

const DRIVERS: usize = 10;
const IDLE_PERIOD: Duration = Duration::from_secs(20);
const LOST_NODES: usize = 500;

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

/// Edits the Lease, and restarts the controllers, which would otherwise sleep until its old end.
fn hold_lease(spec: Value) {
    api::patch(
        "Lease",
        "flexor-system",
        "flexor-controller",
        json!({"spec": spec}),
    )
    .unwrap();
    for node in NODES {
        node.run("pkill -KILL -f '^/flexor controller' || :");
    }
}

/// Waits until the leader has planned everything that it has listed.
fn wait_until_leader_rests() {
    let mut last = 0.0;
    until(
        || {
            std::thread::sleep(Duration::from_secs(1));
            let now = leader_usage().1;
            now - std::mem::replace(&mut last, now)
        },
        |used| *used < 0.05,
    );
}

/// Runs the benchmark. The cluster cannot be used for anything else afterwards.
pub fn run() {
    let case = Case::exclusive("bench");
    // The first would mark the simulated nodes as dead, because they have no kubelet. The second has nothing to do.
    ["kube-controller-manager", "kube-scheduler"]
        .into_iter()
        .for_each(stop);
    simulation::start();
    let spec = json!({"nodeSelector": {"matchLabels": {"simulated": "true"}}, "commands": {"provision": "true", "delete": "true"}});
    let drivers = Vec::from_iter(
        (0..DRIVERS).map(|n| case.declare(&format!("d{n}"), "#!/bin/sh\n", spec.clone())),
    );
    let load = Load {
        case: &case,
        driver: &drivers[1].name,
        class: case.class("disks", &drivers[1].name, json!({})),
    };
    let (agent, mut present, mut filled, mut listings) = (NODE1.agent(), 0, 0, vec![]);

    println!(
        "| Nodes | Attached volumes | New claim | Attach | A bare write | One rollout | API writes per node | Controller CPU per node | Writes in {} s at rest | Controller's peak RSS |",
        IDLE_PERIOD.as_secs()
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    for nodes in [LISTED_NODES, 1000, 5000] {
        in_parallel(4, nodes - present, |number| {
            simulation::add_node(present + number, &agent)
        });
        present = nodes;
        wait_for_rollouts(&drivers, nodes);
        if nodes == LISTED_NODES {
            listings = time_listing();
        } else {
            // A new leader starts afterwards, so its peak memory includes its first list.
            hold_lease(json!({"holderIdentity": "bench", "leaseDurationSeconds": 3600}));
            in_parallel(8, nodes - filled, |number| load.fill(filled + number));
            filled = nodes;
            hold_lease(json!({"leaseDurationSeconds": 1}));
        }
        becomes(|| leader().starts_with("flexor"), true);
        load.time_new_volume(0, &mut Changes::of_volumes());
        wait_until_leader_rests();
        let [claim, attach, write] = load.time_under_churn(nodes);
        wait_until_leader_rests();

        let (before, (_, cpu), began) = (writes(), leader_usage(), Instant::now());
        drivers[0].edit(json!({"source": {"script": format!("#!/bin/sh\n# {nodes}\n")}}));
        wait_for_rollouts(&drivers, nodes);
        let took = began.elapsed();
        // The last status is written a moment later.
        std::thread::sleep(Duration::from_secs(2));
        let (after, (_, cpu_after)) = (writes(), leader_usage());
        std::thread::sleep(IDLE_PERIOD);
        println!(
            "| {nodes} | {} | {claim:.1?} | {attach:.1?} | {write:.1?} | {took:.1?} | {:.2} | {:.2} ms | {} | {:.0} MiB |",
            filled * ATTACHED_PER_NODE,
            (after - before) as f64 / nodes as f64,
            (cpu_after - cpu) * 1000.0 / nodes as f64,
            writes() - after,
            leader_usage().0
        );
    }
    let lease =
        || api::get("Lease", "flexor-system", "flexor-controller")["spec"]["acquireTime"].take();
    let (acquired, (took, attaches)) = (lease(), load.lose(LOST_NODES));
    assert_eq!(lease(), acquired, "the leader has lost its Lease");
    println!(
        "\n{LOST_NODES} nodes are lost: all volumes detached in {took:.0?}, with a peak RSS of {:.0} MiB. {} attaches meanwhile: p50 {:.2?}, worst {:.2?}",
        leader_usage().0,
        attaches.len(),
        percentile(&attaches, 50),
        percentile(&attaches, 100)
    );
    println!(
        "\nkubectl flexor volumes -A, for {LISTED_NODES} nodes with {VOLUMES_PER_NODE} volumes each: p50 {:.2?}, worst {:.2?}",
        percentile(&listings, 50),
        percentile(&listings, 100)
    );
}
