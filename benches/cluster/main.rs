//! Benchmarks the release image on a real cluster. `just bench` runs this program, and
//! `docs/reference/performance.md` has the results.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    reason = "a failed step ends the benchmark"
)]

mod attached;
mod bare_writer;
mod changes;
mod claims;
mod commands;
mod copies;
mod edits;
mod fleet;
#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../../tests/cluster/harness/mod.rs"]
mod harness;
mod healing;
mod idle;
mod load;
mod local;
mod mounts;
mod moves;
mod node;
mod plugin;
mod simulation;
mod sizes;
mod socket;
mod starts;
mod tenants;
mod usage;

use std::{fmt::Display, time::Duration};

const PARTS: [(&str, fn()); 20] = [
    ("idle", idle::run),
    ("edit", node::edit),
    ("drivers", starts::drivers),
    ("commands", commands::run),
    ("mounts", mounts::run),
    ("attached", attached::run),
    ("healing", healing::run),
    ("pods", node::pods),
    ("node", node::run),
    ("starts", starts::pods),
    ("socket", socket::run),
    ("tenants", tenants::run),
    ("claims", claims::run),
    ("local", local::run),
    ("burst", local::burst),
    ("sizes", sizes::run),
    ("copies", copies::run),
    ("moves", moves::run),
    ("plugin", plugin::run),
    ("fleet", fleet::run),
];

fn row(measure: impl Display, result: impl Display) {
    println!("| {measure} | {result} |");
}

/// Returns a percentile of the samples, by the nearest-rank method.
fn percentile(samples: &[Duration], percent: usize) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// Calls `work` for each number below `count`, from several threads.
fn in_parallel(threads: usize, count: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for thread_index in 0..threads {
            let work = &work;
            scope.spawn(move || (thread_index..count).step_by(threads).for_each(work));
        }
    });
}

fn main() {
    let wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(
        wanted.iter().all(|name| names.contains(&name.as_str())),
        "the parts are {names:?}"
    );
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|own| own == name) {
            println!("\n## {name}\n");
            run();
        }
    }
}
