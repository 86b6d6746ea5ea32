//! Measures what real sizes cost: the figures for the scheduler, the measuring of folders, and a pod's I/O.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use flexor_api::UNLIMITED;

use crate::{
    edits::{self, KEY, WatchedVolumes},
    harness::{claims::*, drivers::claimed, *},
    local::install_drivers,
    percentile, row, usage,
};

const ROUNDS: usize = 9;
const FILES: usize = 1_000_000;
/// This is longer than the period of the figures.
const AT_REST: Duration = Duration::from_secs(90);
const IO_ROUNDS: usize = 9;
const IO_JOBS: [(&str, &str); 4] = [
    (
        "1 MiB writes, then a sync",
        "--rw=write --bs=1M --end_fsync=1",
    ),
    (
        "8 KiB random writes, each synced",
        "--rw=randwrite --bs=8k --fdatasync=1 --runtime=2",
    ),
    ("1 MiB direct reads", "--rw=read --bs=1M --direct=1"),
    (
        "8 KiB random direct reads",
        "--rw=randread --bs=8k --direct=1 --runtime=2",
    ),
];

pub fn run() {
    let case = Case::exclusive("sizes");
    install_drivers();
    let [folders, images] = ["local", "loop"]
        .map(|name| case.class(name, &format!("flexor/{name}"), at_once_on(NODE1)));
    figures(&case, &images);
    case.request("folder", &folders, "8Gi", json!({}));
    case.request("image", &images, "2Gi", json!({}));
    let volumes = ["folder", "image"].map(|name| case.bound(name));
    let pod = case.run(
        "io",
        NODE1,
        &["folder", "image"].map(|name| claimed(name, name)),
    );
    let [folder, image] = volumes.each_ref().map(|own| NODE1.path(&pod.target(own)));
    let device = NODE1.run(&format!("findmnt -no SOURCE {}", pod.target(&volumes[1])));
    throughput(&folder, &image, &device);
    pod.delete();
    large_folder(&case, &volumes[0]);
}

fn figures(case: &Case, class: &str) {
    let free = || {
        let found = serde_json::from_value(capacity_of(class, NODE1.name));
        found.map_or(0, |own| flexor_api::free_bytes(&own))
    };
    let times = Vec::from_iter((0..ROUNDS).map(|round| {
        // A new class has no limit until the agent has measured it.
        let before = until(free, |bytes| (8 << 30..UNLIMITED).contains(bytes));
        let (name, began) = (format!("c{round}"), Instant::now());
        case.request(&name, class, "4Gi", json!({}));
        while free() > before - (3 << 30) {
            std::thread::sleep(Duration::from_millis(5));
        }
        let took = began.elapsed();
        case.delete_claim(&name);
        until(free, |bytes| *bytes > before - (1 << 30));
        took
    }));
    let [median, worst] = [50, 100].map(|percent| percentile(&times, percent));
    row(
        "A new claim, until the scheduler's figure shows it",
        format!("p50 {median:.0?}, worst {worst:.0?}"),
    );
}

/// Returns MiB per second.
fn fio(folder: &Path, job: &str) -> f64 {
    let output = Command::new("fio")
        .args(["--name=fio", "--size=512M", "--output-format=json"])
        .args(job.split(' '))
        .current_dir(folder)
        .output()
        .unwrap();
    let job = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["jobs"][0];
    let rates = ["read", "write"].map(|side| job[side]["bw"].as_f64().unwrap());
    rates.iter().sum::<f64>() / 1024.0
}

fn throughput(folder: &Path, image: &Path, device: &str) {
    let bare = NODE1.path("/var/lib/bare");
    fs::create_dir_all(&bare).unwrap();
    let sides = [
        ("flexor/local", folder, None),
        ("flexor/loop", image, Some("off")),
        ("flexor/loop with direct I/O", image, Some("on")),
        ("the bare disk", &bare, None),
    ];
    for (name, job) in IO_JOBS {
        let mut rates = sides.map(|_| vec![]);
        for turn in 0..IO_ROUNDS * sides.len() {
            let side = (turn + turn / sides.len()) % sides.len();
            let (_, place, direct) = sides[side];
            direct.map(|mode| NODE1.run(&format!("losetup --direct-io={mode} {device}")));
            rates[side].push(fio(place, job));
        }
        let medians = rates.map(|mut own| {
            own.sort_by(f64::total_cmp);
            own[IO_ROUNDS / 2]
        });
        for ((side, ..), rate) in sides.iter().zip(medians) {
            let ratio = rate / medians[sides.len() - 1];
            row(
                format!("{name}: {side}"),
                format!("{rate:.0} MiB/s ({ratio:.2} times)"),
            );
        }
    }
}

fn large_folder(case: &Case, volume: &str) {
    case.config_map("app", json!({KEY: "0"}));
    let config = live("config", "configMap", json!({"name": "app"}), json!({}));
    let volumes = [&config[..], &[claimed("data", "folder")]].concat();
    let measure = |when: &str| {
        let began = Instant::now();
        let pod = case.run("user", NODE1, &volumes);
        row(
            format!("A pod starts, {when}"),
            format!("{:.1?}", began.elapsed()),
        );
        let watched = WatchedVolumes::watch([pod.target("config")]);
        let timings = edits::time(case, "app", &watched, 200, Duration::from_millis(50));
        let [p50, p99] = [50, 99].map(|percent| percentile(&timings.shown, percent));
        row(
            format!("An edit, {when}"),
            format!("p50 {p50:.1?}, p99 {p99:.1?}"),
        );
        pod
    };
    measure("with an empty folder").delete();
    let top = NODE1.path(&format!("/var/lib/flexor-local/{volume}"));
    for group in 0..FILES / 1000 {
        let folder = top.join(group.to_string());
        fs::create_dir(&folder).unwrap();
        (0..1000).for_each(|name| drop(File::create(folder.join(name.to_string())).unwrap()));
    }
    rustix::fs::syncfs(File::open(&top).unwrap()).unwrap();
    let _pod = measure("while a million files are measured");
    let (cpu, writes) = (usage::cpu_seconds(), usage::writes());
    std::thread::sleep(AT_REST);
    let share = (usage::cpu_seconds() - cpu) / AT_REST.as_secs_f64();
    row(
        "The agent's CPU meanwhile",
        format!("{:.2}% of a core", 100.0 * share),
    );
    row("API writes meanwhile", usage::writes() - writes);
}
