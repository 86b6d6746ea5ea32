//! Measures one node as it fills up to 100 pods and 200 live volumes: latency, memory, idle cost
//! and restart time.

use std::time::{Duration, Instant};

use crate::{
    bare_writer::BareWriter,
    edits::{self, KEY, WatchedVolumes, fresh_value},
    harness::*,
    in_parallel, percentile, row, starts, usage,
};

const PODS: usize = 100;
const EDITS: usize = 1000;
const EDIT_PAUSE: Duration = Duration::from_millis(40);
const SHARED_EDIT_PAUSE: Duration = Duration::from_millis(300);
/// This many pods also mount a native ConfigMap volume, to measure the kubelet's delay.
const NATIVE_PODS: usize = 10;
/// This is long enough for every watch to be renewed and every driver to be probed.
const IDLE_PERIOD: Duration = Duration::from_secs(300);
const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

/// Measures only one edit to one pod. It takes half a minute, so CI prints it.
pub fn edit() {
    let case = Case::exclusive("edit");
    report_edits(&case, &start_single_pod(&case), "alone", 300);
}

fn start_single_pod(case: &Case) -> Pod<'_> {
    case.config_map("lone", json!({KEY: "0"}));
    let volumes = live("config", "configMap", json!({"name": "lone"}), json!({}));
    case.run("lone", NODE1, &volumes)
}

/// Measures only the edits and the memory, which takes a fifth of the time of [`run`].
pub fn pods() {
    let case = Case::exclusive("pods");
    let _driver = start_idle_agent(&case);
    fill(&case);
}

fn start_idle_agent(case: &Case) -> drivers::Driver<'_> {
    NODE1.replace_agent();
    let driver = case.declare("bind", starts::DRIVER, json!({})).ready();
    row("RSS, idle", usage::memory());
    driver
}

/// Starts the pods in three steps, and measures edits after each.
fn fill(case: &Case) -> Vec<Pod<'_>> {
    for name in ["shared", "native"] {
        case.config_map(name, json!({KEY: "0"}));
    }
    let single_pod = start_single_pod(case);
    report_edits(case, &single_pod, "alone", EDITS);
    let mut pods = vec![];
    for count in [PODS / 4, PODS / 2, PODS] {
        pods.extend((pods.len()..count).map(|number| launch(case, number)));
        starts::wait_for_ready_pods(case, count + 1);
        report_shared_edits(case, &pods, &single_pod);
    }
    report_edits(case, &single_pod, "beside 100 pods", EDITS);
    row("RSS, 100 pods and 200 volumes", usage::memory());
    pods
}

fn report_shared_edits(case: &Case, pods: &[Pod], single_pod: &Pod) {
    let volumes = WatchedVolumes::watch(pods.iter().map(|pod| pod.target("config")));
    let shown = edits::time(case, "shared", &volumes, 60, SHARED_EDIT_PAUSE).shown;
    // The plain watch is timed on separate edits, because the agent's work on the shared edits
    // would slow that watch too.
    let single = WatchedVolumes::watch([single_pod.target("config")]);
    let [floor, after_pause] = [EDIT_PAUSE, SHARED_EDIT_PAUSE]
        .map(|pause| percentile(&edits::time(case, "lone", &single, 60, pause).floor, 50));
    let bare_writer = BareWriter::new(pods.len(), 1024);
    let write = |_| {
        std::thread::sleep(SHARED_EDIT_PAUSE);
        bare_writer.time()
    };
    let writing = percentile(&Vec::from_iter((0..15).map(write)), 50);
    let [median, worst] = [50, 100].map(|percent| percentile(&shown, percent));
    let times = median.div_duration_f64(floor);
    row(
        format!("One edit until {} pods show it", pods.len()),
        format!(
            "p50 {median:.1?} ({times:.2} times the floor's {floor:.1?}), worst {worst:.1?}. After the same \
             pause, a bare watch takes {after_pause:.1?} and a bare writer {writing:.1?}"
        ),
    );
}

pub fn run() {
    let case = Case::exclusive("node");
    let _driver = start_idle_agent(&case);
    let pods = fill(&case);
    measure_idle(&case, &pods[..NATIVE_PODS]);
    measure_idle_without_stats();
    let before = usage::memory();
    in_parallel(4, 10_000, |number| {
        case.secret(
            &format!("unrelated-{number}"),
            json!({KEY: "x".repeat(1024)}),
        )
    });
    row(
        "RSS, before and after 10,000 unrelated Secrets",
        format!("{before}; {}", usage::memory()),
    );
    restart(&case, &pods);
    api::delete("Secret", &case.name, "");
}

/// Creates a pod with two live volumes that read three objects. Only this pod uses two of the
/// objects, and the third is shared.
fn launch(case: &Case, number: usize) -> Pod<'_> {
    let name = format!("p{number}");
    case.config_map(&name, json!({"settings": "x".repeat(1024)}));
    case.secret(&name, json!({KEY: "0"}));
    let sources =
        json!({"sources": [{"configMap": {"name": "shared"}}, {"configMap": {"name": name}}]});
    let mut volumes = [
        live("config", "projected", sources, json!({})),
        live("key", "secret", json!({"secretName": name}), json!({})),
    ]
    .concat();
    volumes.extend(
        (number < NATIVE_PODS).then(|| volume("native", "configMap", json!({"name": "native"}))),
    );
    case.launch(&name, NODE1, &volumes, json!({}))
}

fn report_edits(case: &Case, pod: &Pod, setting: &str, count: usize) {
    let volumes = WatchedVolumes::watch([pod.target("config")]);
    let timings = edits::time(case, "lone", &volumes, count, EDIT_PAUSE);
    for percent in [50, 99] {
        let [shown, floor] =
            [&timings.shown, &timings.floor].map(|samples| percentile(samples, percent));
        let times = shown.div_duration_f64(floor);
        row(
            format!("One edit, one pod {setting}, p{percent}"),
            format!("{shown:.2?} ({times:.2} times the floor's {floor:.2?})"),
        );
    }
}

/// Measures the idle agent. Meanwhile it also measures the kubelet's delay, on a ConfigMap that the
/// agent does not watch.
fn measure_idle(case: &Case, native: &[Pod]) {
    let (writes, cpu, began) = (usage::writes(), usage::cpu_seconds(), Instant::now());
    let file = |pod: &Pod| {
        pod.target("native")
            .replace("~csi", "~configmap")
            .replace("/mount", &format!("/{KEY}"))
    };
    let (mut sent, mut seen, mut delays) = (vec![], vec![0; native.len()], vec![]);
    while began.elapsed() < IDLE_PERIOD {
        // The last edits have two minutes to arrive.
        if began.elapsed().as_secs() >= 2 * sent.len() as u64
            && began.elapsed() + Duration::from_secs(120) < IDLE_PERIOD
        {
            sent.push(Instant::now());
            case.edit("ConfigMap", "native", json!({KEY: sent.len().to_string()}));
        }
        for (pod, seen) in native.iter().zip(&mut seen) {
            let shown = NODE1
                .read(&file(pod))
                .map_or(*seen, |value| value.parse().unwrap());
            delays.extend(sent[*seen..shown].iter().map(Instant::elapsed));
            *seen = shown;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(delays.len(), sent.len() * native.len());
    let millicores = 1000.0 * (usage::cpu_seconds() - cpu) / began.elapsed().as_secs_f64();
    let (writes, connections) = (usage::writes() - writes, usage::connections());
    row(
        "At rest",
        format!("{millicores:.2} millicores, {writes} API writes, {connections} connections"),
    );
    row(
        "One edit, the kubelet's own volume",
        format!(
            "p50 {:.0?}, p99 {:.0?}",
            percentile(&delays, 50),
            percentile(&delays, 99)
        ),
    );
}

/// Measures the idle agent with the kubelet's volume statistics turned off. When they are on, the
/// kubelet connects once for each CSI volume, even to a driver that has no statistics.
fn measure_idle_without_stats() {
    NODE1.run(&format!(
        "echo 'volumeStatsAggPeriod: -1s' >>{KUBELET_CONFIG}"
    ));
    lab(&["restart-kubelet", NODE1.name]);
    // A new kubelet publishes every volume again.
    std::thread::sleep(Duration::from_secs(30));
    let cpu = usage::cpu_seconds();
    std::thread::sleep(IDLE_PERIOD);
    let millicores = 1000.0 * (usage::cpu_seconds() - cpu) / IDLE_PERIOD.as_secs_f64();
    row(
        "At rest, with the kubelet's volume statistics off",
        format!("{millicores:.2} millicores"),
    );
    NODE1.run(&format!(
        "sed -i /^volumeStatsAggPeriod:/d {KUBELET_CONFIG}"
    ));
    lab(&["restart-kubelet", NODE1.name]);
}

/// Measures the time from the start of a new agent process until every volume shows an edit that
/// the old process never saw.
fn restart(case: &Case, pods: &[Pod]) {
    let volumes = WatchedVolumes::watch(
        pods.iter()
            .flat_map(|pod| ["config", "key"].map(|name| pod.target(name))),
    );
    let round = || {
        let (pid, value) = (NODE1.agent_pid().unwrap(), fresh_value());
        NODE1.run(&format!("kill -STOP {pid}"));
        case.edit("ConfigMap", "shared", json!({KEY: value}));
        pods.iter()
            .for_each(|pod| case.edit("Secret", &pod.name, json!({KEY: value})));
        NODE1.run(&format!("kill -KILL {pid}"));
        let shown = volumes.wait_for_swaps(&value);
        let now: Duration = rustix::time::clock_gettime(rustix::time::ClockId::Boottime)
            .try_into()
            .unwrap();
        let shown = now - shown.elapsed();
        let ticks =
            NODE1.run("awk '{ print $22 }' /proc/$(pgrep --oldest --full '^/flexor agent')/stat");
        NODE1.wait_for_agent();
        shown - Duration::from_millis(10 * ticks.parse::<u64>().unwrap())
    };
    row(
        "Agent start until 200 volumes are live",
        format!("{:.0?}", [round(), round(), round()]),
    );
    row("RSS after that", usage::memory());
}
