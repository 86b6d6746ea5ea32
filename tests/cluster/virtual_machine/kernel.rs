//! Tests what depends on the node's own kernel: cgroup v2, the OOM killer and user namespaces.

use super::*;
use crate::live::app_and_db;

/// Starts a pod with a live volume and a FUSE volume. Returns it with the PID of its daemon.
fn pod_with_a_daemon<'a>(case: &'a Case, driver: &Driver) -> (Pod<'a>, String) {
    let volumes = [
        &app_and_db(case, json!({}))[..],
        &[driver.inline("fuse", json!({}))],
    ];
    let pod = case.run("user", VM, &volumes.concat());
    pod.exec("echo precious >/fuse/marker");
    let daemon = VM.run(&format!("pgrep -f '^bindfs.*{}'", pod.uid));
    (pod, daemon)
}

fn assert_volumes_work(case: &Case, pod: &Pod, color: &str) {
    case.edit("ConfigMap", "app", json!({"color": color}));
    pod.shows("/config/color /fuse/marker", &format!("{color}precious"));
}

#[test]
fn a_daemon_outlives_the_agents_pod_and_a_kubelet_restart_on_cgroup_v2() {
    let case = Case::exclusive("cgroup");
    assert_eq!(VM.run("stat -fc %T /sys/fs/cgroup"), "cgroup2fs");
    let (pod, daemon) = pod_with_a_daemon(&case, &fuse_driver(&case));
    let cgroup = VM.run(&format!("cat /proc/{daemon}/cgroup"));
    assert!(
        cgroup.ends_with(".scope") && !cgroup.contains("kubepods"),
        "{cgroup}"
    );
    VM.replace_agent();
    lab(&["restart-kubelet", VM.name]);
    assert_volumes_work(&case, &pod, "green");
    pod.delete();
    assert!(VM.try_run(&format!("test -e /proc/{daemon}")).is_err());
}

#[test]
fn a_node_short_of_memory_kills_the_greedy_pod_and_neither_the_agent_nor_a_daemon() {
    let case = Case::exclusive("memory");
    let driver = fuse_driver(&case);
    let (pod, daemon) = pod_with_a_daemon(&case, &driver);
    let agent = VM.agent_pid();
    for process in [agent.as_ref().unwrap(), &daemon] {
        assert_eq!(
            VM.run(&format!("cat /proc/{process}/oom_score_adj")),
            "-997"
        );
    }

    // `dd` fills its buffer, which is larger than what the node has free.
    let command = json!({"command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=1900M"]});
    let container = merged(case.container(&[]), command);
    let spec = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
    let greedy = case.launch("greedy", VM, &[], spec);
    becomes(
        || {
            greedy.get()["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
                .clone()
        },
        137,
    );
    assert_has(&VM.run("dmesg"), "Killed process");

    assert_volumes_work(&case, &pod, "green");
    assert_eq!(VM.agent_pid(), agent);
    case.run("later", VM, &[driver.inline("fuse", json!({}))])
        .delete();
    pod.delete();
}

/// Debian's containerd is too old for `hostUsers: false`. So this test does by hand what a newer one
/// does for such a pod: it binds each volume with an ID mapping.
#[test]
fn volumes_can_be_mapped_into_a_user_namespace() {
    let case = Case::exclusive("users");
    let branches = format!(
        r#"mount) mkdir -p /srv/{0}; try mount --bind /srv/{0} "$2"; ok ;;"#,
        case.name
    );
    let driver = case.install("folder", &branches, BIND);
    let volumes = [
        &app_and_db(&case, json!({}))[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let spec = json!({"spec": {"hostUsers": false, "hostNetwork": false}});
    let refused = case.launch("refused", VM, &volumes, spec);
    refused.event("user namespaces");
    refused.delete();

    let pod = case.run("user", VM, &volumes);
    let in_namespace = |script: &str| {
        VM.run(&format!(
            "unshare --mount sh -ec 'mount -t tmpfs mapped /mnt; mkdir /mnt/config /mnt/data
               mount --bind --map-users 0:100000:65536 --map-groups 0:100000:65536 {} /mnt/config
               mount --bind --map-users 0:100000:65536 --map-groups 0:100000:65536 {} /mnt/data
               setpriv --reuid 100000 --regid 100000 --clear-groups sh -ec \"{script}\"'",
            pod.target("config"),
            pod.target("data"),
        ))
    };
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    becomes(|| in_namespace("cat /mnt/config/color"), "green");
    assert_eq!(in_namespace("stat -Lc %u /mnt/config/color"), "100000");
    in_namespace("echo mapped >/mnt/data/file");
    assert_eq!(pod.exec("stat -c %u /data/file"), "0");
    pod.delete();
}

#[test]
fn a_daemon_that_is_killed_for_memory_is_reported_on_cgroup_v2() {
    crate::disruptive::daemons::assert_a_kill_for_memory_is_told_from_another(
        &Case::exclusive("oom"),
        VM,
    );
}
