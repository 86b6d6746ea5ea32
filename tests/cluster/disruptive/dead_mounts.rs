//! Tests mounts whose FUSE daemon has been killed or stopped.

use super::*;
use crate::live::app_and_db;

/// Returns a script that stops a process, and waits until each of its threads has stopped.
fn stop(pid: &str) -> String {
    format!("kill -STOP {pid}; while ps -L -o state= -p {pid} | grep -qv T; do sleep 0.01; done")
}

#[test]
fn a_killed_or_stopped_fuse_daemon_hurts_only_its_own_volume() {
    let case = Case::exclusive("dead");
    let driver = case.install("fuse", r#"mount) try bindfs "$home/data" "$2"; ok ;; unmount) ls "$2" >/dev/null 2>&1 || fail "cannot flush" ;;"#, BIND);
    driver.edit(json!({"timeoutSeconds": 3}));
    driver.reports("Probed");
    let fuse = [driver.inline("fuse", json!({}))];
    let [killed, stopped] = ["killed", "stopped"]
        .map(|name| case.launch(name, NODE1, &fuse, json!({})))
        .map(Pod::running);
    killed.exec("echo precious >/fuse/marker");
    let daemon = |pod: &Pod| NODE1.run(&format!("pgrep -f '^bindfs.*{}'", pod.uid));
    let sleeper = daemon(&stopped);
    // The kernel lets no process end while a FUSE daemon has read its request and not answered. The agent is killed
    // below, so it must have no request under way when the daemon stops.
    let agent = NODE1.agent_pid().unwrap();
    let resume_agent = Undo::after(NODE1, &stop(&agent), &format!("kill -CONT {agent}"));
    let resume_daemon = Undo::after(NODE1, &stop(&sleeper), &format!("kill -CONT {sleeper}"));
    NODE1.run(&format!("kill -KILL {}", daemon(&killed)));
    drop(resume_agent);

    assert_has(&killed.event("VolumeBroken"), "not connected");
    assert_eq!(killed.listed("fuse")["state"], "Broken");
    api::delete("Pod", &case.name, "killed");
    // The agent must not access the stalled mount while it starts.
    NODE1.crash_agent();
    let image = format!("{}/image", stopped.target("fuse"));
    let branches = format!(
        r#"init) ok '"capabilities":{{"attach":true}}' ;; attach) ok '"device":"{image}"' ;; *) unsupported ;;"#
    );
    let disk = case.install("disk", &branches, "");
    let behind = case.launch(
        "behind",
        NODE1,
        &[disk.inline("disk", json!({}))],
        json!({}),
    );
    let healthy = case.run(
        "healthy",
        NODE1,
        &[&app_and_db(&case, json!({}))[..], &fuse].concat(),
    );
    assert_has(&stopped.event("VolumeBroken"), "does not answer");
    becomes(
        || {
            metric(
                &NODE1.metrics(),
                r#"flexor_volumes{type="flex",state="broken"}"#,
            )
        },
        Some(1.0),
    );
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    healthy.shows("/config/color /fuse/marker", "greenprecious");
    assert_eq!(
        (
            NODE1
                .run("curl -s --noproxy '*' 127.0.0.1:9847/healthz")
                .as_str(),
            healthy.count_events("VolumeBroken")
        ),
        ("ok", 0)
    );
    behind.event("did not appear on the node");
    api::delete("Pod", &case.name, "");
    [killed, healthy].into_iter().for_each(Pod::delete);
    stopped.event("FailedUnmount");
    drop(resume_daemon);
    [stopped, behind].into_iter().for_each(Pod::delete);
    assert_eq!(driver.read("data/marker"), "precious");
}
