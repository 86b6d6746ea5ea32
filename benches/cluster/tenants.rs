//! Measures the edits and pod starts of one namespace while another namespace overloads the same
//! node.

use std::time::{Duration, Instant};

use crate::{
    edits::{self, KEY, WatchedVolumes},
    harness::{
        greedy::{self, MemoryLimit},
        *,
    },
    percentile, row, usage,
};

const EDITS: usize = 300;

pub fn run() {
    let (case, greedy) = (Case::exclusive("modest"), Case::additional("greedy"));
    let _limit = MemoryLimit::set();
    let driver = greedy::driver(&case);
    case.config_map("app", json!({KEY: "0"}));
    let config = live("config", "configMap", json!({"name": "app"}), json!({}));
    let volumes = [&config[..], &[driver.inline("data", json!({}))]].concat();
    let pod = case.run("user", NODE1, &volumes);
    let (watched, process) = (
        WatchedVolumes::watch([pod.target("config")]),
        NODE1.agent_pid(),
    );
    println!("| Measure | Result |\n|---|---|");
    let measure = |when: &str| {
        let timings = edits::time(&case, "app", &watched, EDITS, Duration::from_millis(200));
        for (what, samples) in [
            ("a pod's file", &timings.shown),
            ("a bare watch", &timings.floor),
        ] {
            let [p50, p99, worst] = [50, 99, 100].map(|percent| percentile(samples, percent));
            row(
                format!("An edit, until {what} shows it, {when}"),
                format!("p50 {p50:.1?}, p99 {p99:.1?}, worst {worst:.1?}"),
            );
        }
        let began = Instant::now();
        case.run("passing", NODE1, &volumes).delete();
        row(
            format!("A pod starts and stops, {when}"),
            format!("{:.1?}", began.elapsed()),
        );
    };
    measure("alone");
    greedy::while_greedy(&greedy, &driver, 1000, || {
        measure("beside the greedy namespace")
    });
    assert_eq!(NODE1.agent_pid(), process, "the agent was killed");
    row("The agent's peak RSS", usage::peak_memory());
    pod.delete();
}
