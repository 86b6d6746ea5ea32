//! Tests the daemons of commands when the agent or the daemon itself is killed.

use super::*;

/// The command becomes a process that takes all the memory that it can get, and its FUSE daemon dies
/// with it.
const GREEDY: &str = r#"echo $$ >"$FLEXOR_STATE/pid"
    setpriv --pdeathsig KILL bindfs -f "$FLEXOR_STATE" "$FLEXOR_DIR" &
    until [ -e "$FLEXOR_STATE/grow" ]; do sleep 0.1; done
    echo filling the cache; exec tail /dev/zero"#;

/// Runs two daemons. One outgrows a memory limit, and the other is then killed by hand.
pub fn assert_a_kill_for_memory_is_told_from_another(case: &Case, node: Node) {
    let driver = case
        .declare_commands(node.name, json!({"mount": GREEDY}), json!({"heal": false}))
        .ready();
    let launch = |name| {
        case.launch(
            &format!("{name}-{}", node.name),
            node,
            &[driver.inline("data", json!({}))],
            json!({}),
        )
    };
    let [greedy, other] = ["greedy", "other"].map(launch).map(Pod::running);
    let limit = node.run(&format!(
        "cd /proc/{}; sed -n 's|.*:memory:\\(.*\\)|/sys/fs/cgroup/memory\\1/memory.limit_in_bytes|p' cgroup | grep . ||
         sed -n 's|^0::\\(.*\\)|/sys/fs/cgroup\\1/memory.max|p' cgroup",
        greedy.exec("cat /data/pid")
    ));
    let none = if limit.ends_with("max") { "max" } else { "-1" };
    let _limit = Undo::after(
        node,
        &format!("echo 200M >{limit}"),
        &format!("[ ! -e {limit} ] || echo {none} >{limit}"),
    );
    // The daemon may die before it has answered.
    let _ = greedy.try_exec("touch /data/grow");
    let event = greedy.event("VolumeBroken");
    assert_has(
        &event,
        "Its daemon was killed by the kernel for lack of memory",
    );
    assert_has(&event, "filling the cache");
    node.run(&format!("kill -KILL {}", other.exec("cat /data/pid")));
    assert_has(
        &other.event("VolumeBroken"),
        "Its daemon was killed by signal 9",
    );
    other.terminate();
    [greedy, other].into_iter().for_each(Pod::delete);
}

#[test]
fn a_kill_for_memory_is_reported_in_a_shared_cgroup_and_under_systemd() {
    let case = Case::exclusive("oom");
    for node in NODES {
        assert_a_kill_for_memory_is_told_from_another(&case, node);
    }
}

#[test]
fn a_foreground_daemon_in_a_root_outlives_the_agents_pod_and_a_reboot_attaches_again() {
    let case = Case::exclusive("outlive");
    let root = json!({"root": {"image": case.root_image("fuse", "", "busybox bindfs")}});
    let mount = r#"exec bindfs -f /host@HOME@ "$FLEXOR_DIR""#;
    let fuse = case.declare_commands("fuse", json!({"mount": mount}), root.clone());
    let attach = r#"echo attach after $FLEXOR_LAST_NODE >>/host@HOME@/calls; truncate -s 8M /host@HOME@/disk; echo device=/host@HOME@/disk >"$FLEXOR_OUTPUT""#;
    let disk = case.declare_commands(
        "disk",
        json!({"attach": attach, "detach": "echo detach >>/host@HOME@/calls"}),
        root,
    );
    let (fuse, disk) = (fuse.ready(), disk.ready());
    let volumes = [
        fuse.inline("fuse", json!({})),
        claimed("disk", &case.claim("pv", &disk, "8Mi", json!({}))),
    ];
    let pod = case.run("user", NODE1, &volumes);
    NODE1.replace_agent();
    pod.exec("echo one >/fuse/file; echo two >/disk/file; sync /disk/file /disk");
    lab(&["reboot", NODE1.name]);
    pod.shows("/fuse/file /disk/file", "one\ntwo");
    pod.delete();
    becomes(
        || disk.read("calls"),
        "attach after\nattach after node1\ndetach",
    );
}
