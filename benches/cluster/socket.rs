//! Measures the agent at ten times the usual load, with live volumes published directly through the
//! CSI socket, large objects, and bursts of edits.

use std::time::{Duration, Instant};

use crate::{
    bare_writer::BareWriter,
    edits::{self, KEY, WatchedVolumes, fresh_value},
    harness::{grpc::proto::NodePublishVolumeRequest, *},
    in_parallel, percentile, usage,
};

const DRIVER: &str = "projected.flexor.dev";
/// Flexor has removed the old generations after this long.
const PAUSE: Duration = Duration::from_secs(3);
const BURST_EDITS: u32 = 500;
const BURST_STEP: Duration = Duration::from_millis(10);

pub fn run() {
    let case = Case::exclusive("socket");
    println!(
        "| Volumes | Object | Publish | One edit | Against a bare writer | Burst | Swaps per volume | Last edit shown | Peak RSS | Unpublish |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    // An object may hold 1 MiB, keys included.
    for (size, bytes) in [("1 KiB", 1024), ("1 MiB", (1 << 20) - 64)] {
        let name = format!("of-{bytes}");
        case.config_map(&name, json!({KEY: "0", "filling": "x".repeat(bytes)}));
        let pod = case.run(
            &name,
            NODE1,
            &live("config", "configMap", json!({"name": name}), json!({})),
        );
        for count in [100, 1000] {
            NODE1.replace_agent();
            println!(
                "| {count} | {size} | {} |",
                measure(&case, &pod, count, bytes).join(" | ")
            );
        }
        pod.delete();
    }
}

fn measure(case: &Case, pod: &Pod, count: usize, bytes: usize) -> [String; 8] {
    let request = |number| NodePublishVolumeRequest {
        readonly: true,
        ..grpc::request(
            pod,
            &format!("v{number}"),
            json!({"sourceVolume": "config-source"}),
        )
    };
    let requests: Vec<_> = (0..count).map(request).collect();
    let call_all =
        |call: fn(Node, &str, &NodePublishVolumeRequest) -> Result<(), tonic::Status>| {
            let began = Instant::now();
            in_parallel(16, count, |number| {
                call(NODE1, DRIVER, &requests[number]).unwrap()
            });
            format!("{:.2} s", began.elapsed().as_secs_f64())
        };
    usage::reset_peak_memory();
    let publish = call_all(grpc::publish);
    let volumes = WatchedVolumes::watch(requests.iter().map(|request| request.target_path.clone()));
    // Flexor and the bare writer take turns, each after the same pause.
    let bare_writer = BareWriter::new(count, bytes);
    let round = |_| {
        let timings = edits::time(case, &pod.name, &volumes, 1, PAUSE);
        std::thread::sleep(PAUSE);
        (timings.shown[0], timings.floor[0] + bare_writer.time())
    };
    let (shown, bare): (Vec<_>, Vec<_>) = (0..5).map(round).unzip();
    let [one_edit, bare] = [shown, bare].map(|times| percentile(&times, 50));
    drop(bare_writer);

    let swaps = || {
        metric(
            &NODE1.metrics(),
            "flexor_live_update_duration_seconds_count",
        )
        .unwrap()
    };
    let (swaps_before, began, mut value) = (swaps(), Instant::now(), String::new());
    for edit in 0..BURST_EDITS {
        std::thread::sleep((BURST_STEP * edit).saturating_sub(began.elapsed()));
        value = fresh_value();
        case.edit("ConfigMap", &pod.name, json!({KEY: value}));
    }
    let (rate, ended) = (
        f64::from(BURST_EDITS) / began.elapsed().as_secs_f64(),
        Instant::now(),
    );
    while !volumes.all_contain(&value) {
        assert!(
            ended.elapsed() < Duration::from_secs(120),
            "the last edit did not win"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    let last = format!("{:.0} ms later", ended.elapsed().as_secs_f64() * 1000.0);
    // Add one for the pod's own volume, which is swapped too.
    let swaps = format!("{:.0}", (swaps() - swaps_before) / (count + 1) as f64);
    drop(volumes);
    let burst = format!("{BURST_EDITS} at {rate:.0}/s");
    [
        publish,
        format!("{one_edit:.1?}"),
        format!("{:.2} times {bare:.1?}", one_edit.div_duration_f64(bare)),
        burst,
        swaps,
        last,
        usage::peak_memory(),
        call_all(grpc::unpublish),
    ]
}
