//! Kills each process of a copy, under a pod that writes all the time.

use super::{fail_points::COUNTDOWN, *};
use crate::{harness::claims::*, ready_made::with_driver};

/// At any one moment, the second file is as long as the first, or one line shorter.
const WRITER: &str = "head -c 20m /dev/urandom >/data/large; (while :; do echo >>/data/a; echo >>/data/b; usleep 500; done) </dev/null >/dev/null 2>&1 &";

pub struct Source<'a> {
    pod: Pod<'a>,
    class: String,
}

impl<'a> Source<'a> {
    pub fn start(case: &'a Case, node: Node, pause_seconds: u32) -> Self {
        let parameters =
            json!({"parameters": {"flexor.dev/max-pause-seconds": pause_seconds.to_string()}});
        let class = case.class("own", "flexor/local", parameters);
        case.request("source", &class, "1Gi", json!({}));
        let pod = case
            .schedule("source", node, &[claimed("data", "source")], json!({}))
            .running();
        pod.exec(WRITER);
        Self { pod, class }
    }

    fn clone_to(&self, name: &str, node: Node) -> Pod<'a> {
        self.pod
            .case
            .request(name, &self.class, "1Gi", clone_of("source"));
        self.pod
            .case
            .schedule(name, node, &[claimed("data", name)], json!({}))
    }

    fn in_folder(&self, script: &str) -> String {
        let volume = self.pod.case.bound("source");
        self.pod
            .node
            .run(&format!("cd /var/lib/flexor-local/{volume}; {script}"))
    }

    fn wait_until_it_writes(&self) {
        let before = self.in_folder("stat -c %s a");
        until(|| self.in_folder("stat -c %s a"), |now| *now != before);
    }

    fn check_and_delete(&self, clone: Pod) {
        let (name, clone) = (clone.name.clone(), clone.running());
        let ahead = clone.exec("cd /data; echo $(($(stat -c %s a) - $(stat -c %s b)))");
        assert!(ahead == "0" || ahead == "1", "{ahead}");
        assert_eq!(
            clone.exec("md5sum </data/large"),
            self.in_folder("md5sum <large")
        );
        self.wait_until_it_writes();
        clone.delete();
        self.pod.case.delete_claim(&name);
    }

    /// Holds the pause open by stopping the copier, and then kills each process in turn.
    pub fn outlasts_kills_in_the_pause(&self, other: Node) {
        let node = self.pod.node;
        let is_frozen = format!(
            "find /sys/fs/cgroup/ -maxdepth 6 -regex '.*pod{}[^/]*/\\(freezer.state\\|cgroup.events\\)' | xargs grep -qx 'FROZEN\\|frozen 1'",
            self.pod.uid.replace('-', ".")
        );
        // The last pass reads this again, which takes long enough for the test to see the pause.
        self.pod.exec("head -c 300m /dev/zero >/data/busy; (while :; do touch /data/busy; usleep 500; done) </dev/null >/dev/null 2>&1 &");
        let mut names = (0..30).map(|number| format!("p{number}"));
        for (signal, victims) in [
            ("STOP", "agent"),
            ("KILL", "agent"),
            ("KILL", "copy"),
            ("KILL", "pause"),
            ("KILL", "(agent|pause)"),
        ] {
            let script = format!(
                r#"for _ in $(seq 9000); do copier=$(pgrep -f '^flexor [c]opy') && break; sleep 0.01; done
                while [ -d "/proc/$copier/fd" ]; do set -- /run/flexor/pauses/*; [ ! -e "$1" ] || break; done
                kill -STOP "$copier" && timeout 9 sh -c "until {is_frozen}; do :; done" && kill -{signal} $(pgrep -f '^/?flexor {victims}')"#
            );
            // The pause may be over before the script stops the copier.
            loop {
                let clone = self.clone_to(&names.next().unwrap(), other);
                let has_hit = node.try_run(&script).is_ok();
                self.wait_until_it_writes();
                let _ = node.try_run("kill -CONT $(pgrep -f '^/?flexor (agent|[c]opy)')");
                self.check_and_delete(clone);
                if has_hit {
                    break;
                }
            }
        }
    }
}

#[test]
fn no_kill_tears_a_copy_or_leaves_a_pod_paused_or_storage_behind() {
    let case = with_driver(Case::exclusive("copy-kills"), "local");
    let folders = || NODES.map(|node| node.list("/var/lib/flexor-local").len());
    let (before, source) = (folders(), Source::start(&case, NODE1, 3));
    let stride = std::env::var("FLEXOR_TEST_STRIDE").map_or(3, |own| own.parse().unwrap());
    for node in NODES {
        for steps in (0..).step_by(stride) {
            let _countdown = Undo::after(
                node,
                &format!("echo {steps} >{COUNTDOWN}"),
                &format!("rm -f {COUNTDOWN}"),
            );
            let clone = source.clone_to(&format!("{}-{steps}", node.name), NODE2);
            case.bound(&clone.name);
            let was_killed = node
                .run(&format!("cat {COUNTDOWN}; rm {COUNTDOWN}"))
                .starts_with("killed");
            source.check_and_delete(clone);
            if !was_killed {
                assert!(steps > 0);
                break;
            }
        }
    }
    source.outlasts_kills_in_the_pause(NODE2);
    becomes(folders, [before[0] + 1, before[1]]);
    becomes(
        || NODES.map(|node| node.mounts("/flexor/copies/").len()),
        [0, 0],
    );
    assert_eq!(
        NODE2.run("ss -Hltn 'sport >= :9850 and sport <= :9869'"),
        ""
    );
}
