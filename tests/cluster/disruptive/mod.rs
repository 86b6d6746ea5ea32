//! These tests disrupt the nodes or Flexor itself, so they run one at a time.

mod api_faults;
pub mod copies;
pub mod daemons;
mod dead_mounts;
mod docs;
mod doctor;
mod fail_points;
mod healing;
mod helm;
mod installs;
mod isolation;
mod kubelet;
pub mod moves;
mod moving_log;
mod node_faults;
mod prometheus;
mod provisioning;
mod ready_made;
mod records;
mod restarts;
mod restores;
mod secret_search;
mod soak;
mod unattached;
mod upgrade;

use crate::harness::{drivers::*, *};

/// Branches for a driver that starts a real FUSE daemon, and a second daemon that keeps writing to
/// the pipes that it inherited.
const FUSE: &str = r#"
    mount) bindfs -f "$home/data" "$2" &
           (while mountpoint -q "$2" || [ ! -e "$home/seen-$$" ]; do
                head -c 100000 /dev/zero >&2 || exit; mountpoint -q "$2" && touch "$home/seen-$$"; date +%s%N >"$home/beat-$(hostname)"; sleep 0.2
            done) &
           ok ;;
    unmount) try umount "$2"; ok ;;"#;

fn fuse_driver(case: &Case) -> Driver<'_> {
    case.install("fuse", FUSE, BIND)
}

/// Undoes a change to a node when dropped, whether the test passes or fails.
pub struct Undo(Node, String);

impl Undo {
    pub fn after(node: Node, change: &str, undo: &str) -> Self {
        node.run(change);
        Self(node, undo.to_owned())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        assert!(
            self.0.try_run(&self.1).is_ok() || std::thread::panicking(),
            "cannot run {}",
            self.1
        );
    }
}

/// Runs `meanwhile` while the agent is stopped, then kills the agent so that a new one starts.
fn while_agent_is_stopped(node: Node, meanwhile: impl FnOnce()) {
    node.run(&format!("kill -STOP {}", node.agent_pid().unwrap()));
    meanwhile();
    node.crash_agent();
}

/// Returns the node of a controller's pod, and its PID there.
fn controller_process(pod: &str) -> (Node, String) {
    let name = api::get("Pod", "flexor-system", pod)["spec"]["nodeName"].take();
    let node = NODES.into_iter().find(|node| name == node.name).unwrap();
    let pid = node.run(&format!(
        "for pid in $(pgrep -f '^/flexor controller'); do ! grep -qz HOSTNAME={pod} /proc/$pid/environ || echo $pid; done"
    ));
    (node, pid)
}
