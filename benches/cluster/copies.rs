//! Measures snapshots of PostgreSQL under pgbench, as a user takes them.

use std::time::{Duration, Instant};

use crate::{
    harness::{postgres::Postgres, snapshots::restore_of, *},
    local::install_drivers,
    percentile, row,
};

const ROUNDS: usize = 5;
/// These give tables of 1 GiB, and a tenth of that.
const SCALES: [u32; 2] = [7, 70];

pub fn run() {
    let case = Case::exclusive("copies");
    install_drivers();
    let snapshots = case.snapshots();
    let (class, plain) = (
        case.class("local", "flexor/local", json!({})),
        snapshots.class("plain", json!({})),
    );
    for scale in SCALES {
        let claim = format!("db{scale}");
        case.request(&claim, &class, "8Gi", json!({}));
        let database = Postgres::start(&case, &claim, NODE1);
        database.load(scale, "");
        let folder = format!("/var/lib/flexor-local/{}", case.bound(&claim));
        let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
            let (name, began) = (format!("{claim}-{round}"), Instant::now());
            snapshots.take(&name, &claim, &plain);
            let (ready, event) = (began.elapsed(), case.event(&name, "SourcePaused"));
            let paused = event.split(' ').find_map(|word| word.parse().ok()).unwrap();
            let began = Instant::now();
            NODE1.run(&format!(
                "find {folder} -type f -newermt '-2 seconds' -exec cat {{}} + >/dev/null || :"
            ));
            [ready, Duration::from_millis(paused), began.elapsed()]
        }));
        for (index, what) in [
            "A snapshot, until it is ready",
            "Its pause",
            "One read of the changed files",
        ]
        .into_iter()
        .enumerate()
        {
            let times = Vec::from_iter(rounds.iter().map(|own| own[index]));
            let [median, worst] = [50, 100].map(|percent| percentile(&times, percent));
            row(
                format!("{what}, at scale {scale}"),
                format!("p50 {median:.2?}, worst {worst:.2?}"),
            );
        }
        row(
            format!("The folder, at scale {scale}"),
            NODE1.run(&format!("du -sh {folder} | cut -f 1")),
        );
        database.0.delete();
        let (name, began) = (format!("{claim}-0"), Instant::now());
        case.request(&name, &class, "8Gi", restore_of(&name));
        let pod = case
            .schedule(&name, NODE2, &[drivers::claimed("data", &name)], json!({}))
            .running();
        row(
            format!("A restore on the other node, until its pod runs, at scale {scale}"),
            format!("{:.2?}", began.elapsed()),
        );
        pod.delete();
    }
}
