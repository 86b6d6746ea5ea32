//! Measures the memory of all of Flexor's processes on both nodes, at rest.

use std::time::Duration;

use crate::{
    harness::{drivers::claimed, *},
    local::install_drivers,
    row,
};

/// Each driver is probed within this time.
const AT_REST: Duration = Duration::from_secs(70);

fn mebibytes(field: &str) -> f64 {
    let script = format!(
        "for pid in $(pgrep -f '^/?flexor '); do cat /proc/$pid/smaps_rollup; done | awk '/^{field}:/ {{ sum += $2 }} END {{ print sum / 1024 }}'"
    );
    NODES
        .iter()
        .map(|node| node.run(&script).parse::<f64>().unwrap())
        .sum()
}

pub fn run() {
    let case = Case::exclusive("idle");
    let measure = |when: &str| {
        std::thread::sleep(AT_REST);
        let [resident, shared, own] = ["Rss", "Pss", "Anonymous"].map(mebibytes);
        row(
            format!("All of Flexor's processes, {when}"),
            format!("RSS {resident:.1} MiB, PSS {shared:.1} MiB, {own:.1} MiB anonymous"),
        );
    };
    measure("after the install");
    install_drivers();
    let class = case.class("local", "flexor/local", json!({}));
    for node in NODES {
        case.request(node.name, &class, "1Gi", json!({}));
        case.schedule(node.name, node, &[claimed("data", node.name)], json!({}))
            .running();
    }
    measure("with the ready-made drivers and two claims");
}
