//! Measures how long a pod waits for an attached claim: before the kubelet lists it in the Node's
//! `volumesInUse`, and after that.

use std::time::{Duration, Instant};

use crate::{
    changes::Changes,
    harness::{claims::*, drivers::claimed, *},
    percentile, row,
};

const ROUNDS: usize = 10;

pub fn run() {
    let case = Case::exclusive("attached");
    let image = r#""/var/lib/$FLEXOR_VOLUME.img""#;
    let commands = json!({
        "provision": format!(r#"truncate --size "$FLEXOR_SIZE" {image}"#),
        "attach": format!(r#"echo device={image} >"$FLEXOR_OUTPUT""#),
        "delete": format!("rm -f {image}"),
    });
    let disk = case.declare_commands("disk", commands, json!({"topologyKey": HOSTNAME}));
    for (name, driver) in [
        ("disk", disk.ready()),
        ("folder", case.folder_driver("folder")),
    ] {
        let class = case.class(name, &driver.name, at_once_on(NODE1));
        case.request(name, &class, "64Mi", json!({}));
        let volume = case.bound(name);
        // The first round is left out, because it formats the disk.
        let rounds = Vec::from_iter((0..=ROUNDS).map(|_| start_pod(&case, name, &volume)));
        let (before, after): (Vec<_>, Vec<_>) = rounds[1..].iter().copied().unzip();
        for (what, times) in [
            ("its pod's creation until volumesInUse lists it", before),
            ("volumesInUse until it is mounted", after),
        ] {
            let [median, worst] = [50, 100].map(|percent| percentile(&times, percent));
            row(
                format!("A {name}'s claim, from {what}"),
                format!("p50 {median:.0?}, worst {worst:.0?}"),
            );
        }
        case.delete_claim(name);
    }
}

/// Returns the time until the Node lists the volume, and the time from then until it is mounted.
fn start_pod(case: &Case, claim: &str, volume: &str) -> (Duration, Duration) {
    let lists = |node: &Value| node["status"]["volumesInUse"].to_string().contains(volume);
    until(|| api::get("Node", "", NODE1.name), |node| !lists(node));
    becomes(|| api::list("VolumeAttachment", "", "").len(), 0);
    // A pod comes at any moment of the kubelet's ten seconds between two reports.
    std::thread::sleep(Duration::from_secs(10).mul_f64(fastrand::f64()));
    let (mut nodes, began) = (Changes::of("", "Node"), Instant::now());
    let pod = case.launch("pod", NODE1, &[claimed("data", claim)], json!({}));
    nodes.next_where(|node| lists(&node.data));
    let listed = Instant::now();
    while NODE1.mounts(&pod.target(volume)).is_empty() {
        std::thread::sleep(Duration::from_millis(2));
    }
    let times = (listed - began, listed.elapsed());
    pod.running().delete();
    times
}
