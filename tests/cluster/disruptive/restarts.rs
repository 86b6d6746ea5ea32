//! Tests restarts of the agent, the kubelet and the controller.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::*;
use crate::{
    live::{app_and_db, claims},
    live_attributes::listener,
};

#[test]
fn pods_and_their_daemons_outlive_the_agents_pod() {
    let case = Case::exclusive("outlive");
    let driver = fuse_driver(&case);
    let volumes = [
        &app_and_db(&case, json!({}))[..],
        &[driver.inline("fuse", json!({}))],
    ]
    .concat();
    let pods = NODES
        .map(|node| case.launch(node.name, node, &volumes, json!({})))
        .map(Pod::running);
    let state = || {
        pods.each_ref().map(|pod| {
            (
                pod.node.mounts(&pod.uid),
                pod.exec("readlink /config/..data"),
            )
        })
    };
    let identity = || NODE1.run(&format!("stat -c '%i %z' {}", driver.file_on(NODE1)));
    let before = (state(), identity());

    std::thread::scope(|scope| {
        NODES
            .iter()
            .for_each(|node| drop(scope.spawn(|| node.replace_agent())))
    });
    driver.reports("Probed");
    assert_eq!((state(), identity()), before);
    case.edit("Secret", "db", json!({"password": "second"}));
    for pod in pods {
        pod.shows("/config/password", "second");
        assert_eq!(
            pod.exec("echo served >/fuse/file; cat /fuse/file"),
            "served"
        );
        let heartbeat = || driver.read(&format!("beat-{}", pod.node.name));
        let last = until(heartbeat, |heartbeat| !heartbeat.is_empty());
        until(heartbeat, |heartbeat| *heartbeat > last);
        let node = pod.node;
        pod.delete();
        becomes(|| node.has_calls_or_daemons(), false);
    }
}

#[test]
fn a_token_is_kept_across_a_restart_and_renewed_when_due_while_the_pod_terminates() {
    let case = Case::exclusive("renew");
    let token = |path| json!({"serviceAccountToken": {"path": path, "expirationSeconds": 600}});
    let volumes = live(
        "identity",
        "projected",
        json!({"sources": [token("aged"), token("fresh")]}),
        json!({}),
    );
    let ignores_sigterm = merged(
        case.container(&volumes),
        json!({"command": ["sh", "-c", "until [ -e /tmp/end ]; do sleep 0.2; done"]}),
    );
    let pod = case
        .launch("user", NODE1, &volumes, json!({"spec": {"terminationGracePeriodSeconds": 600, "containers": [ignores_sigterm]}}))
        .running();
    api::delete("Pod", &case.name, "user");
    let fresh = pod.exec("cat /identity/fresh");
    // A token is valid for at least ten minutes, so the test fakes one that is 479 seconds old.
    let issued = claims(&fresh)["iat"].as_i64().unwrap() - 479;
    let aged = format!(
        "h.{}.s",
        BASE64_URL_SAFE_NO_PAD.encode(json!({"iat": issued, "exp": issued + 600}).to_string())
    );
    while_agent_is_stopped(NODE1, || {
        drop(NODE1.run(&format!("printf {aged} >{}/aged", pod.target("identity"))))
    });
    let renewed = until(|| pod.exec("cat /identity/aged"), |token| *token != aged);
    assert_eq!(
        (
            text(&claims(&renewed)["kubernetes.io"]["pod"]["uid"]),
            pod.exec("cat /identity/fresh")
        ),
        (pod.uid.clone(), fresh)
    );
    pod.try_exec("touch /tmp/end").ok();
    pod.delete();
}

#[test]
fn a_pending_signal_survives_a_crash() {
    let case = Case::exclusive("pending");
    let volumes = app_and_db(&case, json!({"signal": "SIGHUP"}));
    let pod = case
        .launch(
            "user",
            NODE1,
            &volumes,
            json!({"spec": {"containers": [listener(&case, "main", &volumes)]}}),
        )
        .running();
    becomes(|| pod.logs("main"), "up\n");
    for (step, name) in ["staged", "swapped"].into_iter().enumerate() {
        let fail_point = fail_points::FailPoint::set(step);
        case.edit("ConfigMap", "app", json!({"color": name}));
        becomes(|| pod.logs("main").matches("HUP").count(), step + 1);
        assert_eq!(
            (
                fail_point.killed_at().as_deref(),
                pod.exec("cat /config/color").as_str()
            ),
            (Some(name), name)
        );
    }
    NODE1.crash_agent();
    case.edit("ConfigMap", "app", json!({"color": "last"}));
    becomes(
        || {
            (
                pod.logs("main").matches("HUP").count(),
                pod.count_events("Signalled"),
            )
        },
        (3, 3),
    );
}

#[test]
fn output_is_withheld_once_the_secrets_are_no_longer_known() {
    let case = Case::exclusive("forgot");
    case.secret("key", json!({"password": "hunter2-canary"}));
    let remembers = r#"mount) option "$3" kubernetes.io/secret/password | base64 -d >"$home/kept" ;; unmount) [ ! -e "$home/kept" ] || fail "$(cat "$home/kept")" ;;"#;
    let driver = case.install("share", remembers, BIND);
    let pod = case.run(
        "user",
        NODE1,
        &[merged(
            driver.inline("data", json!({})),
            json!({"csi": {"nodePublishSecretRef": {"name": "key"}}}),
        )],
    );
    NODE1.crash_agent();
    api::delete("Pod", &case.name, "user");
    assert_has(&pod.event("FailedUnmount"), "withheld");
    std::fs::remove_file(driver.home("kept")).unwrap();
    pod.delete();
    assert!(!NODE1.agent_logs().contains("hunter2"));
}

#[test]
fn a_call_that_outlives_the_agent_is_not_overlapped() {
    let case = Case::exclusive("overlap");
    let slow = r#"mount) mkdir "$home/running" || touch "$home/overlapped"; until [ -e "$home/go" ]; do sleep 0.1; done; rmdir "$home/running" ;;"#;
    let driver = case.install("slow", slow, BIND);
    let pod = case.launch(
        "user",
        NODE1,
        &[driver.inline("data", json!({}))],
        json!({}),
    );
    becomes(|| driver.home("running").exists(), true);
    NODE1.crash_agent();
    // Wait until the retry has picked up the record and is waiting for the old call.
    becomes(
        || {
            NODE1
                .records(&pod.uid)
                .iter()
                .any(|file| NODE1.read(file).unwrap_or_default().contains("Removing"))
        },
        true,
    );
    std::fs::write(driver.home("go"), "").unwrap();
    let pod = pod.running();
    assert_eq!(
        (
            NODE1.mounts(&pod.target("data")).len(),
            driver.home("overlapped").exists()
        ),
        (1, false)
    );
    pod.delete();
}

#[test]
fn a_kubelet_restart_leaves_every_volume_alone() {
    let case = Case::exclusive("kubelet");
    let (share, disk) = (
        case.install("share", "", BIND),
        case.install("disk", "", DISK),
    );
    let config = app_and_db(&case, json!({}));
    let pods = NODES.map(|node| {
        let others = [
            share.inline("share", json!({})),
            claimed("disk", &case.claim(node.name, &disk, "8Mi", json!({}))),
        ];
        case.launch(node.name, node, &[&config[..], &others].concat(), json!({}))
    });
    let pods = pods.map(Pod::running);
    let state = || {
        (
            pods.each_ref().map(|pod| pod.node.mounts(&pod.uid)),
            share.sequence(),
            disk.sequence(),
        )
    };
    let before = state();
    // The volumes of running pods must not depend on the current policy.
    share.edit(json!({"inlineVolumes": null}));
    for pod in &pods {
        let note = || {
            pod.node
                .path(&pod.target("share"))
                .with_file_name("vol_data.json")
                .metadata()
                .and_then(|file| file.modified())
                .ok()
        };
        let written = note();
        lab(&["restart-kubelet", pod.node.name]);
        until(note, |now| now.is_some() && *now != written);
        case.run(&format!("after-{}", pod.name), pod.node, &config);
    }
    assert_eq!(state(), before);
    assert!(
        pods.iter()
            .flat_map(Pod::events)
            .all(|event| !event.contains("rpc error")),
        "{:?}",
        pods.each_ref().map(Pod::events)
    );
    api::delete("Pod", &case.name, "");
    pods.into_iter().for_each(Pod::delete);
    NODES.iter().for_each(|node| {
        crate::disks::wait_until_released(&disk, &format!("{}-{}", case.name, node.name))
    });
}

#[test]
fn removed_sockets_are_made_again() {
    let case = Case::exclusive("sockets");
    let driver = case.install("share", "", BIND);
    NODE1.run("cd /var/lib/kubelet; rm -r plugins_registry/projected.flexor.dev-reg.sock plugins/flex.flexor.dev");
    becomes(
        || {
            NODE1.list("/var/lib/kubelet/plugins_registry").len()
                + NODE1.list("/var/lib/kubelet/plugins/flex.flexor.dev").len()
        },
        4,
    );
    case.run(
        "user",
        NODE1,
        &[
            &app_and_db(&case, json!({}))[..],
            &[driver.inline("data", json!({}))],
        ]
        .concat(),
    );
}

#[test]
fn the_standby_takes_over_from_a_killed_controller() {
    let case = Case::exclusive("leader");
    let (disk, old) = (case.install("disk", "", DISK), leader());
    let (node, pid) = controller_process(&old);
    // A stopped leader can neither renew the Lease nor release it.
    node.run(&format!("kill -STOP {pid}"));
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    let pod = case.run("user", NODE1, &[claimed("data", &claim)]);
    assert_ne!(leader(), old);
    node.run(&format!("kill -KILL {pid}"));
    api::delete("Pod", "flexor-system", &old);
    pod.delete();
    crate::disks::wait_until_released(&disk, &claim);
    assert_eq!(disk.calls_of("attach").len(), 1);
}

#[test]
fn a_shim_serves_a_kubelet_that_lacks_the_tools_and_needs_no_agent() {
    let case = Case::exclusive("shim");
    let policy = json!({"namespaceSelector": {"matchLabels": {"team": case.name}}, "allowedOptions": ["server"]});
    case.patch(
        "Namespace",
        &case.name,
        json!({"metadata": {"labels": {"team": case.name}}}),
    );
    let needs_jq =
        r#"mount) option "$3" server >"$home/data/server"; bindfs -f "$home/data" "$2" & ok ;;"#;
    let driver = case
        .declare(
            "fuse",
            &script(needs_jq, BIND),
            json!({"kubeletPlugin": "Supervised", "inlineVolumes": policy}),
        )
        .ready();
    until(
        || {
            NODE1.read(&format!(
                "{}/{}/flexor-shim.json",
                NODE1.plugin_folder,
                driver.folder()
            ))
        },
        |config| {
            config
                .as_ref()
                .is_some_and(|config| config.contains("\"namespaces\": ["))
        },
    );

    // Only the kubelet's root mount stops propagating, so that mounts under the kubelet's folder
    // still reach the host.
    let wrapper = r#"cd /usr/local/bin; real=$(readlink -f kubelet); mv kubelet kubelet.real
        printf '%s\n' '#!/bin/sh' "exec unshare --mount --propagation unchanged sh -c 'mount --make-slave /; mount --bind /dev/null $(command -v jq); exec $real \"\$@\"' - \"\$@\"" >kubelet; chmod +x kubelet"#;
    let contained = Undo::after(
        NODE1,
        wrapper,
        "mv /usr/local/bin/kubelet.real /usr/local/bin/kubelet",
    );
    lab(&["restart-kubelet", "node1"]);
    assert!(
        NODE1
            .try_run("nsenter --mount --target $(pgrep -x kubelet) jq --version")
            .is_err()
    );

    let mut pod = None;
    while_agent_is_stopped(NODE1, || {
        let refused = case.launch(
            "refused",
            NODE1,
            &[driver.native("data", json!({"program": "sh"}))],
            json!({}),
        );
        pod = Some(case.run(
            "user",
            NODE1,
            &[driver.native("data", json!({"server": "near"}))],
        ));
        refused.event("may not set the option");
    });
    drop(contained);
    lab(&["restart-kubelet", "node1"]);
    let pod = pod.unwrap();
    pod.shows("/data/server", "near");
    pod.delete();
    // A kubelet that restarted during a failing mount needs the driver to end the pod, so this goes before the driver.
    case.delete("Pod", "refused");
}

#[test]
fn a_call_does_not_mind_that_its_spare_supervisor_was_killed() {
    let case = Case::exclusive("spare");
    let driver = case.install("share", "", BIND);
    becomes(|| NODE2.run("pgrep -cf '^flexor supervis[e]' || :"), "1");
    let pid = NODE2.run("pgrep -f '^flexor supervis[e]'");
    NODE2.run(&format!("kill -KILL {pid}"));
    let pod = case.run("user", NODE2, &[driver.inline("data", json!({}))]);
    assert_eq!(pod.count_events("FailedMount"), 0);
}
