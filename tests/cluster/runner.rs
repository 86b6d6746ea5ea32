//! Tests where drivers run, and how Flexor handles their extra output, hangs, daemons and secrets.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::harness::{drivers::*, *};

#[test]
fn a_failure_shows_its_cause_hides_secrets_and_is_undone() {
    let case = Case::new("leak");
    let password = format!("pw-{:x}", fastrand::u64(..));
    case.secret("credentials", json!({"password": password}));
    let leaky = r#"mount) mount -t tmpfs half "$2"; encoded=$(option "$3" kubernetes.io/secret/password)
                          echo "Traceback: $encoded is $(echo "$encoded" | base64 -d)" >&2; exit 7 ;;"#;
    let driver = case.install("leaky", leaky, BIND);
    let volume = merged(
        driver.inline("data", json!({})),
        json!({"csi": {"nodePublishSecretRef": {"name": "credentials"}}}),
    );
    let pod = case.launch("user", NODE2, &[volume], json!({}));
    let event = pod.event("ended with exit code 7");
    assert_has(&event, "Traceback: [redacted]");
    until(|| driver.calls_of("unmount").len(), |undone| *undone > 0);
    assert_has(
        &driver.calls_of("mount")[0][3],
        &BASE64_STANDARD.encode(&password),
    );
    let everything = [
        pod.events().join("\n"),
        NODE2.agent_logs(),
        NODE2.run("journalctl --no-pager; cat /var/lib/flexor/volumes/* 2>&1 || :"),
    ]
    .concat();
    for form in [
        &password,
        BASE64_STANDARD.encode(&password).trim_end_matches('='),
    ] {
        assert!(!everything.contains(form));
    }
    pod.delete();
}

#[test]
fn a_hung_call_is_killed_with_all_its_processes_before_the_next() {
    let case = Case::new("hang");
    let hanging = r#"mount) ! pgrep -f "^sleep $(option "$3" tag)" >/dev/null || touch "$home/overlapped"
                            (setsid sleep "$(option "$3" tag)" >/dev/null 2>&1 &); echo contacting the server; sleep "$(option "$3" tag)" ;;"#;
    let driver = case.install("hanging", hanging, BIND);
    driver.edit(json!({"timeoutSeconds": 3}));
    driver.reports("Probed");
    let tag = fastrand::u32(100_000..999_999).to_string();
    let pods = NODES.map(|node| {
        case.launch(
            node.name,
            node,
            &[driver.inline("data", json!({"tag": tag}))],
            json!({}),
        )
    });
    for pod in pods {
        // On a busy machine, an attempt can be killed before it has printed anything.
        assert_has(
            &pod.event("contacting the server"),
            "did not finish in 3 s and was killed",
        );
        until(
            || {
                driver
                    .calls_of("mount")
                    .iter()
                    .filter(|call| call[0] == pod.node.name)
                    .count()
            },
            |tries| *tries > 1,
        );
        let node = pod.node;
        pod.delete();
        becomes(
            || node.try_run(&format!("pgrep -f '^sleep {tag}'")).is_ok(),
            false,
        );
    }
    assert!(!driver.home("overlapped").exists());
}

#[test]
fn a_daemon_has_until_the_timeout_to_mount() {
    let case = Case::new("slow");
    let slow = case.install(
        "slow",
        r#"mount) (sleep 5; exec bindfs "$home/data" "$2") & ok ;;"#,
        BIND,
    );
    let never = r#"mount) setsid sleep "$(option "$3" tag)" & ok ;;"#;
    let never = case
        .declare("never", &script(never, BIND), json!({"timeoutSeconds": 3}))
        .ready();
    let tag = fastrand::u32(100_000..999_999);
    let waiting = case.launch(
        "waiting",
        NODE2,
        &[never.inline("data", json!({"tag": tag.to_string()}))],
        json!({}),
    );
    let pod = case.run("user", NODE2, &[slow.inline("data", json!({}))]);
    assert_has(&pod.exec("grep ' /data ' /proc/mounts"), "fuse");
    assert_eq!(slow.calls_of("mount").len(), 1);
    waiting.event("mounted nothing in 3 s and was killed");
    waiting.delete();
    becomes(
        || NODE2.try_run(&format!("pgrep -f '^sleep {tag}'")).is_ok(),
        false,
    );
}

#[test]
fn a_driver_runs_in_the_hosts_namespaces_and_outside_the_agents_cgroups() {
    let case = Case::new("where");
    let inspecting = r#"mount) for kind in mnt net pid ipc uts; do [ "$(readlink /proc/self/ns/$kind)" = "$(readlink /proc/1/ns/$kind)" ] || fail $kind; done
                            { cat /proc/self/cgroup; env; umask; } >"$home/$(hostname)" ;;"#;
    let driver = case.install("curious", inspecting, BIND);
    for (node, cgroup) in [(NODE1, "/flexor-drivers"), (NODE2, ".scope")] {
        case.run(node.name, node, &[driver.inline("data", json!({}))]);
        let seen = driver.read(node.name);
        [cgroup, "/usr/sbin", "\n0022"]
            .iter()
            .for_each(|part| assert_has(&seen, part));
        assert!(
            [
                "kubepods",
                "KUBERNETES_SERVICE",
                "NODE_NAME",
                "NOTIFY_SOCKET"
            ]
            .iter()
            .all(|part| !seen.contains(part)),
            "{seen}"
        );
    }
}
