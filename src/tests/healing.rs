//! Healing on the node, with real FUSE daemons. The cluster tests cover containers.

use std::fs;

use serde_json::json;

use super::{
    cluster::{BIND, Cluster},
    commands::assert_nothing_is_left,
    driver::Driver,
    node::Process,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};
use crate::{
    host::mount::mountinfo,
    volumes::{request::Plugin, table::entry::State},
};

/// Serves the driver's home. `first` runs before that.
fn install(cluster: &Cluster, first: &str) -> Driver {
    let mount = format!(
        r#"{first}
        cat "$FLEXOR_SECRETS/password" >@HOME@/password; echo $$ >@HOME@/pid; exec bindfs -f @HOME@ "$FLEXOR_DIR""#
    );
    let commands = json!({"mount": mount, "unmount": "touch @HOME@/unmounted"});
    cluster
        .declare_commands("share", commands, json!({}))
        .ready()
}

fn pid_of(driver: &Driver) -> String {
    fs::read_to_string(driver.home("pid")).unwrap()
}

fn signal(cluster: &Cluster, name: &str, pid: &str) {
    cluster.nodes[0].run(&format!("kill -{name} {pid}"));
}

/// Kills the daemon, and waits until the pod's target has another.
#[track_caller]
fn kill_and_wait(cluster: &Cluster, driver: &Driver, pod: &Pod) {
    let old = pid_of(driver);
    signal(cluster, "KILL", &old);
    until(
        || pod.read("data/pid"),
        |new| !new.is_empty() && *new != old,
    );
}

fn state(cluster: &Cluster) -> State {
    cluster.nodes[0].volumes.list()[0].state
}

fn remove(cluster: &Cluster, pod: &Pod) {
    pod.unpublish(&cluster.nodes[0], Plugin::Flex, "data")
        .unwrap();
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn a_mount_is_healed_with_its_state_and_no_unmount_and_mounts_do_not_pile_up() {
    let cluster = private_cluster();
    // This helper ignores its daemon's death, and would share the state with the next one.
    let driver = install(
        &cluster,
        r#"flock --nonblock "$FLEXOR_STATE" true; flock "$FLEXOR_STATE" sh -c 'while [ ! -e @HOME@/unmounted ]; do sleep 0.1; done' &
           echo mounted >>"$FLEXOR_STATE/log"; cp "$FLEXOR_STATE/log" @HOME@"#,
    );
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    let count = || mountinfo::under(&cluster.nodes[0].root).unwrap().len();
    let mut counts = vec![];
    for round in 1..=3 {
        kill_and_wait(&cluster, &driver, &pod);
        becomes(|| pod.count_events("VolumeHealed"), round);
        counts.push(count());
    }
    assert_eq!(counts, [counts[0]; 3]);
    assert_eq!(pod.read("data/log"), "mounted\n".repeat(4));
    assert_has(
        &pod.event("VolumeHealed"),
        "Its daemon was killed by signal 9",
    );
    assert!(!driver.home("unmounted").exists() && state(&cluster) == State::Ready);
    remove(&cluster, &pod);
}

#[test]
fn a_daemon_that_died_while_the_agent_was_away_gets_the_secret_as_it_is_now() {
    let mut cluster = private_cluster();
    let pid = install(&cluster, "").home("pid");
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    cluster.nodes[0].process = Process::new();
    signal(&cluster, "KILL", &fs::read_to_string(pid).unwrap());
    pod.set_password("second-password");
    cluster.restart_agent(0);
    becomes(|| pod.read("data/password"), "second-password");
    remove(&cluster, &pod);
}

#[test]
fn a_volume_that_cannot_be_mounted_again_is_broken_and_never_shows_another_mount() {
    let cluster = private_cluster();
    let driver = install(
        &cluster,
        r#"if [ -e @HOME@/refuse ]; then mount -t tmpfs tmpfs "$FLEXOR_DIR"; echo "refused $(cat "$FLEXOR_SECRETS/password")"; exit 1; fi"#,
    );
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    fs::write(driver.home("refuse"), "").unwrap();
    signal(&cluster, "KILL", &pid_of(&driver));
    assert_has(
        &pod.event("VolumeBroken"),
        "cannot be healed yet: example/share mount failed: refused [redacted]",
    );
    assert_has(&pod.event("VolumeBroken"), "Fix the cause and keep the pod");
    assert_eq!(state(&cluster), State::Broken);
    let error = fs::write(pod.target("data").join("file"), "").unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENOTCONN));

    fs::remove_file(driver.home("refuse")).unwrap();
    pod.event("VolumeHealed");
    assert_eq!(
        (state(&cluster), &*pod.read("data/password")),
        (State::Ready, "first-password")
    );
    remove(&cluster, &pod);
}

#[test]
fn a_broken_volume_is_tried_again_when_its_secret_is_edited() {
    let cluster = private_cluster();
    let driver = install(
        &cluster,
        r#"cp "$FLEXOR_SECRETS/password" @HOME@/tried; grep -q right @HOME@/tried"#,
    );
    let pod = Pod::with_login(&cluster, "right-password", json!({}));
    pod.set_password("wrong-password");
    signal(&cluster, "KILL", &pid_of(&driver));
    pod.event("VolumeBroken");
    // After these tries, the pause is longer than a test waits.
    for round in 1..=8 {
        let password = format!("wrong-password-{round}");
        pod.set_password(&password);
        becomes(
            || fs::read_to_string(driver.home("tried")).unwrap(),
            password,
        );
    }
    pod.set_password("right-again");
    becomes(|| pod.read("data/password"), "right-again");
    remove(&cluster, &pod);
}

#[test]
fn state_is_kept_if_the_pod_ends_before_a_new_daemon_has_taken_it_over() {
    let cluster = private_cluster();
    let driver = install(
        &cluster,
        r#"[ ! -e "$FLEXOR_STATE/unsent" ]; echo precious >"$FLEXOR_STATE/unsent""#,
    );
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    // That signal counts as a clean end, and the driver's `unmount` succeeds too.
    signal(&cluster, "TERM", &pid_of(&driver));
    pod.event("VolumeBroken");
    remove(&cluster, &pod);
    assert_eq!(
        cluster.nodes[0].run("cat state/leftovers/*/unsent"),
        "precious"
    );
}

#[test]
fn a_layer_beneath_the_daemons_mount_never_reaches_the_pod() {
    let cluster = private_cluster();
    let driver = install(
        &cluster,
        r#"[ ! -e @HOME@/refuse ]; mount -t tmpfs tmpfs "$FLEXOR_DIR""#,
    );
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    fs::write(driver.home("refuse"), "").unwrap();
    // The daemon unmounts its own layer when it gets this signal.
    signal(&cluster, "TERM", &pid_of(&driver));
    pod.event("VolumeBroken");
    let error = fs::write(pod.target("data").join("file"), "").unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENOTCONN));
    fs::remove_file(driver.home("refuse")).unwrap();
    becomes(|| pod.read("data/password"), "first-password");
    remove(&cluster, &pod);
}

#[test]
fn a_daemon_that_keeps_dying_gets_a_pause_and_its_last_output_is_shown() {
    let cluster = private_cluster();
    let driver = install(&cluster, "echo out of luck");
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    while pod.count_events("VolumeBroken") == 0 {
        kill_and_wait(&cluster, &driver, &pod);
    }
    let event = pod.event("VolumeBroken");
    assert_has(&event, "its daemon keeps dying");
    assert_has(&event, "The daemon's last output: out of luck");
    becomes(|| state(&cluster), State::Ready);
    remove(&cluster, &pod);
}

#[test]
fn a_stalled_daemon_is_reported_and_not_replaced() {
    let cluster = private_cluster();
    let driver = install(&cluster, "");
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    let pid = pid_of(&driver);
    signal(&cluster, "STOP", &pid);
    let event = pod.event("VolumeBroken");
    signal(&cluster, "CONT", &pid);
    assert_has(&event, "has stalled");
    assert_eq!(pod.read("data/pid"), pid);
    remove(&cluster, &pod);
}

#[test]
fn a_flex_driver_is_healed_only_when_it_asks_and_gets_the_same_call_after_a_restart() {
    let mut cluster = private_cluster();
    let branch = r#"mount) echo "$3" >>"$home/arguments"; bindfs -f "$home" "$2" >/dev/null 2>&1 & echo $! >"$home/pid"; ok ;;"#;
    let driver = cluster
        .declare("share", &cluster.script(branch, BIND), json!({}))
        .ready();
    let pod = Pod::with_login(&cluster, "first-password", json!({"option": "value"}));
    signal(&cluster, "KILL", &pid_of(&driver));
    assert_has(&pod.event("VolumeBroken"), "Delete its pods");
    driver.edit(json!({"heal": true}));
    cluster.restart_agent(0);
    pod.event("VolumeHealed");
    let arguments = pod.read("data/arguments");
    let calls = Vec::from_iter(arguments.lines());
    assert_eq!(calls, [calls[0]; 2]);
    assert_has(calls[0], "kubernetes.io/secret/password");
    remove(&cluster, &pod);
}

#[test]
fn a_daemon_that_mountdevice_started_is_started_again() {
    let cluster = private_cluster();
    let branches = r#"init) echo '{"status":"Success","capabilities":{"attach":true}}'; exit ;;
        attach | waitforattach) echo '{"status":"Success","device":"share"}'; exit ;;
        mountdevice) bindfs -f "$home" "$2" >/dev/null 2>&1 & echo $! >"$home/pid"; until mountpoint -q "$2"; do sleep 0.02; done; ok ;;
        *) echo '{"status":"Not supported"}'; exit 1 ;;"#;
    let driver = cluster
        .declare(
            "share",
            &cluster.script(branches, ""),
            json!({"heal": true}),
        )
        .ready();
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    kill_and_wait(&cluster, &driver, &pod);
    assert_eq!(driver.calls().matches("node1:attach").count(), 1);
    remove(&cluster, &pod);
}
