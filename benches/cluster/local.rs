//! Measures pods with claims on their node's own disk, beside `hostPath` volumes.
//!
//! `FLEXOR_BENCH_PEER` may be a command that serves the class `local-path` until it is killed. That then takes its turns too.

use std::{
    collections::HashMap,
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use kube::ResourceExt;

use crate::{
    changes::Changes,
    claims::{FLOOR, clear, in_turns, serve_claims},
    harness::{claims::*, drivers::claimed, *},
    in_parallel, percentile, row,
};

const ROUNDS: usize = 15;
const BURST: usize = 30;
const BURST_ROUNDS: usize = 3;
const PEER: &str = "local-path";

pub fn install_drivers() {
    kubectl(&format!(
        "apply -k {}/manifests/drivers",
        repository().display()
    ));
    kubectl("wait --for=condition=Ready flexdriver/flexor-local flexdriver/flexor-loop");
}

pub fn run() {
    with_classes(|case, classes| {
        restarts(case, classes);
        new_claims(case, classes);
        bursts(case, classes);
    });
}

pub fn burst() {
    with_classes(bursts);
}

fn with_classes(measure: fn(&Case, &[String])) {
    let case = Case::exclusive("local");
    install_drivers();
    let claims = Changes::of("", CLAIM);
    std::thread::spawn(move || serve_claims(claims, "", ""));
    let start = |command| Command::new("sh").arg("-c").arg(command).spawn().unwrap();
    let peer = std::env::var_os("FLEXOR_BENCH_PEER").map(start);
    let mut classes = vec![
        case.class("bare", "", json!({"provisioner": FLOOR})),
        case.class("local", "flexor/local", json!({})),
    ];
    if peer.is_some() {
        until(|| api::get("StorageClass", "", PEER), Value::is_object);
        classes.push(PEER.to_owned());
    }
    measure(&case, &classes);
    if let Some(mut peer) = peer {
        peer.kill().and_then(|()| peer.wait()).unwrap();
    }
}

/// Prints each median, and compares it with the first.
fn report(case: &Case, measure: &str, classes: &[String], times: &[Vec<Duration>]) {
    let first = percentile(&times[0], 50);
    for (class, times) in classes.iter().zip(times) {
        let [median, slow] = [50, 90].map(|percent| percentile(times, percent));
        let (name, ratio) = (
            class.trim_start_matches(&case.name).trim_start_matches('-'),
            median.div_duration_f64(first),
        );
        row(
            format!("{measure}: {name}"),
            format!("p50 {median:.2?} ({ratio:.2} times the first), p90 {slow:.2?}"),
        );
    }
}

/// The kubelet looks at its containers once a second, so each round begins at a random moment.
fn rest() {
    std::thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
}

/// Returns the time from `create` until each of this many pods runs.
fn until_running(case: &Case, count: usize, create: impl FnOnce()) -> Vec<Duration> {
    let (mut pods, mut running) = (Changes::of("", "Pod"), HashMap::new());
    rest();
    let began = Instant::now();
    create();
    while running.len() < count {
        let pod = pods.next_where(|pod| {
            pod.namespace().as_ref() == Some(&case.name) && pod.data["status"]["phase"] == "Running"
        });
        running.entry(pod.name_any()).or_insert(began.elapsed());
    }
    running.into_values().collect()
}

fn launch(case: &Case, name: &str, data: Value) {
    let volumes = [
        data,
        volume("marks", "hostPath", json!({"path": "/srv/scratch"})),
    ];
    let command =
        json!({"command": ["sh", "-c", "echo >/marks/started; trap exit TERM; sleep 9999 & wait"]});
    let container = merged(case.container(&volumes), command);
    case.schedule(
        name,
        NODE1,
        &volumes,
        json!({"spec": {"containers": [container]}}),
    );
}

/// Returns the times until the pod's process runs, and until its status says so.
fn start_one(case: &Case, create: impl FnOnce()) -> [Duration; 2] {
    let mut began = SystemTime::now();
    let running = until_running(case, 1, || {
        began = SystemTime::now();
        create();
    });
    delete_pods(case);
    let mark = NODE1.path("/srv/scratch/started").metadata().unwrap();
    [
        mark.modified().unwrap().duration_since(began).unwrap(),
        running[0],
    ]
}

fn column<const N: usize>(times: &[Vec<[Duration; N]>], index: usize) -> Vec<Vec<Duration>> {
    Vec::from_iter((times.iter()).map(|own| Vec::from_iter(own.iter().map(|round| round[index]))))
}

fn report_starts<const N: usize>(
    case: &Case,
    measure: &str,
    classes: &[String],
    times: &[Vec<[Duration; N]>],
) {
    for (index, end) in ["its process runs", "Running"].into_iter().enumerate() {
        report(
            case,
            &format!("{measure}, until {end}"),
            classes,
            &column(times, index),
        );
    }
}

fn launch_with_claim(case: &Case, name: &str, class: &str) {
    case.request(name, class, "8Mi", json!({}));
    launch(case, name, claimed("data", name));
}

fn delete_pods(case: &Case) {
    api::delete("Pod", &case.name, "");
    becomes(|| api::list("Pod", &case.name, "").len(), 0);
}

fn restarts(case: &Case, classes: &[String]) {
    let share = json!({"parameters": {"flexor.dev/topology-key": ""}});
    let mut claims = [classes, &[case.class("loop", "flexor/loop", json!({}))]].concat();
    (claims.iter()).for_each(|class| case.request(class, class, "8Mi", json!({})));
    // With no topology, a folder counts as a share. Its pods all run on its node.
    claims.push(case.class("share", "flexor/local", merged(at_once_on(NODE1), share)));
    let share = &claims[claims.len() - 1];
    case.request(
        share,
        share,
        "8Mi",
        json!({"accessModes": ["ReadWriteMany"]}),
    );
    until_running(case, claims.len(), || {
        (claims.iter()).for_each(|claim| launch(case, claim, claimed("data", claim)))
    });
    delete_pods(case);
    claims.insert(0, "hostPath".to_owned());
    let times = in_turns(ROUNDS, &claims, |name, claim| {
        let volume = match claim {
            "hostPath" => volume("data", claim, json!({"path": "/srv/scratch"})),
            _ => claimed("data", claim),
        };
        start_one(case, || launch(case, name, volume))
    });
    report_starts(case, "A pod restarts on its claim", &claims, &times);
    clear(case);
}

fn new_claims(case: &Case, classes: &[String]) {
    let times = in_turns(ROUNDS, classes, |name, class| {
        let [started, running] = start_one(case, || launch_with_claim(case, name, class));
        let volume = case.bound(name);
        let path = api::get("PersistentVolume", "", &volume)["spec"]["hostPath"]["path"].take();
        let folder = NODE1.path(
            path.as_str()
                .unwrap_or(&format!("/var/lib/flexor-local/{volume}")),
        );
        assert!(folder.exists());
        rest();
        let began = Instant::now();
        api::delete(CLAIM, &case.name, name);
        // The bare provisioner deletes nothing.
        while *class != classes[0] && folder.exists() {
            std::thread::sleep(Duration::from_millis(2));
        }
        let deleted = began.elapsed();
        clear(case);
        [started, running, deleted]
    });
    report_starts(case, "A new claim and its pod", classes, &times);
    report(
        case,
        "The claim is deleted, until its folder is gone",
        &classes[1..],
        &column(&times, 2)[1..],
    );
}

fn bursts(case: &Case, classes: &[String]) {
    let times = in_turns(BURST_ROUNDS, classes, |name, class| {
        let launch = |number| launch_with_claim(case, &format!("{name}-{number}"), class);
        let took = until_running(case, BURST, || in_parallel(8, BURST, launch));
        delete_pods(case);
        clear(case);
        // Now and then the kubelet sees a pod before its claim is Bound, and waits ten seconds, with any provisioner.
        [80, 100].map(|percent| percentile(&took, percent))
    });
    for (index, part) in ["four in five", "all"].into_iter().enumerate() {
        let measure = format!("{BURST} claims with their pods, until {part} are Running");
        report(case, &measure, classes, &column(&times, index));
    }
}
