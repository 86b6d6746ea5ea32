//! Measures the time from the kill of a FUSE daemon until its container reads again, and from a Secret's edit
//! until `refresh` has run.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::{harness::*, percentile, row};

const PODS: usize = 50;
const ROUNDS: usize = 3;
/// After this long, a healing no longer counts towards the pause for a daemon that keeps dying.
const STABLE_TIME: Duration = Duration::from_secs(11);

/// Returns the volume's marker file, as the pod's container sees it.
fn marker_in(pod: &Pod) -> PathBuf {
    let pid = pod.node.run(&format!(
        "for pid in $(pgrep -x sleep); do ! grep -q {} /proc/$pid/mountinfo || echo $pid; done",
        pod.uid
    ));
    pod.node.path(&format!("/proc/{pid}/root/data/marker"))
}

/// Runs the script, which kills daemons, and returns the time until each file has failed and then been read.
fn time_healing(node: Node, script: &str, markers: &[PathBuf]) -> Duration {
    let old = Vec::from_iter(markers.iter().map(|marker| fs::File::open(marker).unwrap()));
    // The node's clock is this machine's. Its reading leaves out the time to start the script.
    node.run(&format!(
        "(sleep 0.2; date +%s%N >/run/killed-at; {script}) >/dev/null 2>&1 &"
    ));
    for (marker, old) in markers.iter().zip(old) {
        while rustix::fs::fstatvfs(&old).is_ok() || fs::read(marker).is_err() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    now - Duration::from_nanos(node.read("/run/killed-at").unwrap().trim().parse().unwrap())
}

pub fn run() {
    let case = Case::exclusive("healing");
    let volumes = [case.bindfs_driver().inline("data", json!({}))];
    for node in NODES {
        let pods = Vec::from_iter(
            (0..PODS).map(|number| case.launch(&format!("p{number}"), node, &volumes, json!({}))),
        );
        let pods = Vec::from_iter(pods.into_iter().map(Pod::running));
        let markers = Vec::from_iter(pods.iter().map(marker_in));
        let single = |(pod, marker): (&Pod, &PathBuf)| {
            time_healing(
                node,
                &case.kill_script(&pod.name, "data"),
                std::slice::from_ref(marker),
            )
        };
        let times = Vec::from_iter(pods.iter().zip(&markers).map(single));
        row(
            format!("One daemon killed on {}, beside {PODS} pods", node.name),
            format!(
                "p50 {:.0?}, worst {:.0?}",
                percentile(&times, 50),
                percentile(&times, 100)
            ),
        );
        let together = (0..ROUNDS).map(|_| {
            std::thread::sleep(STABLE_TIME);
            time_healing(node, &case.kill_script("*", "data"), &markers)
        });
        row(
            format!("{PODS} daemons killed at once on {}", node.name),
            format!("{:.2?}", Vec::from_iter(together)),
        );
        api::delete("Pod", &case.name, "");
        pods.into_iter().for_each(Pod::delete);
    }
    refreshing(&case);
}

fn refreshing(case: &Case) {
    let commands = json!({"mount": r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#, "refresh": r#"cp "$FLEXOR_SECRETS/password" "$FLEXOR_DIR""#});
    let driver = case
        .declare_commands("rotating", commands, json!({}))
        .ready();
    case.secret("login", json!({"password": "first"}));
    let volume = merged(
        driver.inline("data", json!({})),
        json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
    );
    let pod = case.run("rotating", NODE1, &[volume]);
    let rotate = |round| {
        std::thread::sleep(Duration::from_millis(400));
        let (password, began) = (format!("password-{round}"), Instant::now());
        case.edit("Secret", "login", json!({"password": password}));
        while NODE1
            .read(&format!("{}/password", pod.target("data")))
            .as_ref()
            != Some(&password)
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        began.elapsed()
    };
    let times = Vec::from_iter((0..50).map(rotate));
    row(
        "A Secret's edit, until refresh has used it",
        format!(
            "p50 {:.0?}, worst {:.0?}",
            percentile(&times, 50),
            percentile(&times, 100)
        ),
    );
    pod.delete();
}
