//! Drivers that are made of commands, with real mounts.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    driver::Driver,
    node::Node,
    pod::{Pod, private_cluster},
    waiting::{assert_has, until},
};
use crate::{
    host::{files, mount::mountinfo},
    protocol::options::Secrets,
    volumes::{recovery::selection::Selection, request::Plugin},
};

const TMPFS: &str = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#;

/// A killed daemon stays dead here, so that a test can see what it has left.
fn install(cluster: &Cluster, commands: Value) -> Driver {
    cluster
        .declare_commands("share", commands, json!({"heal": false}))
        .ready()
}

/// The value is new for each test, so that a search of all processes finds no other test's.
fn password() -> (String, Secrets) {
    let value = format!("secret-{:016x}", fastrand::u64(..));
    let secrets = Secrets([("password".to_owned(), value.clone().into_bytes())].into());
    (value, secrets)
}

fn publish(
    cluster: &Cluster,
    pod: &Pod,
    volume: &str,
    options: Value,
    secrets: Secrets,
) -> Result<(), String> {
    let attributes = merged(json!({"flexor.dev/driver": "example/share"}), options);
    pod.publish(&cluster.nodes[0], Plugin::Flex, volume, attributes, secrets)
}

fn publish_plain(cluster: &Cluster, pod: &Pod) -> Result<(), String> {
    publish(cluster, pod, "data", json!({}), Secrets::default())
}

fn unpublish(cluster: &Cluster, pod: &Pod) -> Result<(), String> {
    pod.unpublish(&cluster.nodes[0], Plugin::Flex, "data")
}

#[track_caller]
pub fn assert_nothing_is_left(node: &Node) {
    assert_eq!(mountinfo::under(&node.root).unwrap(), []);
    for folder in ["state/mounts", "state/pods", "run/mounts", "run/attached"] {
        assert_eq!(
            files::list(&node.root.join(folder)).unwrap(),
            Vec::<std::path::PathBuf>::new()
        );
    }
}

fn variables(text: &str) -> BTreeMap<&str, &str> {
    text.split('\0')
        .filter_map(|entry| entry.split_once('='))
        .collect()
}

#[test]
fn options_stay_text_and_unmount_gets_the_variables_of_mount() {
    let cluster = private_cluster();
    let driver = install(
        &cluster,
        json!({"mount": format!("env -0 >@HOME@/mount; {TMPFS}"), "unmount": "env -0 >@HOME@/unmount"}),
    );
    let pod = Pod::create(&cluster, json!([]));
    let odd = "-x 'a' \"b\"\n$(touch @HOME@/ran) `id` \\ é";
    let options = json!({"odd": odd, "PATH": "/nowhere", "LD_PRELOAD": "evil.so", "a.b": "", "FLEXOR_DIR": "/"});
    publish(&cluster, &pod, "data", options, Secrets::default()).unwrap();
    unpublish(&cluster, &pod).unwrap();

    let [at_mount, at_unmount] =
        ["mount", "unmount"].map(|verb| fs::read_to_string(driver.home(verb)).unwrap());
    let found = variables(&at_mount);
    assert_eq!(found, variables(&at_unmount));
    let unique = format!("pod-{}-data", pod.id.uid);
    for (name, value) in [
        ("OPT_odd", odd),
        ("OPT_PATH", "/nowhere"),
        ("OPT_LD_PRELOAD", "evil.so"),
        ("OPT_a_b", ""),
        ("OPT_FLEXOR_DIR", "/"),
        ("FLEXOR_VOLUME", &unique),
        ("FLEXOR_VOLUME_NAME", "data"),
        ("FLEXOR_NODE", "node1"),
        ("FLEXOR_NAMESPACE", "shop"),
        ("FLEXOR_POD", "user"),
        ("FLEXOR_READ_ONLY", "false"),
        ("FLEXOR_HOST", ""),
        ("FLEXOR_CLAIM", ""),
        ("FLEXOR_FS_GROUP", ""),
    ] {
        assert_eq!(found.get(name), Some(&value), "{name}");
    }
    assert!(found["PATH"].contains("/usr/bin") && !found.contains_key("LD_PRELOAD"));
    assert!(found["FLEXOR_DIR"].ends_with("example~share/data"));
    assert_nothing_is_left(&cluster.nodes[0]);

    let error = publish(
        &cluster,
        &pod,
        "data",
        json!({"a.b": "1", "a-b": "2"}),
        Secrets::default(),
    );
    assert_has(&error.unwrap_err(), "would both be the variable OPT_a_b");
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn a_secret_is_only_in_its_file_and_is_redacted_after_a_restart_too() {
    let mut cluster = private_cluster();
    let mount = format!(
        r#"{TMPFS}; stat -c %a "$FLEXOR_SECRETS" "$FLEXOR_SECRETS/password" >"$FLEXOR_DIR/modes"
           grep -lsaFf "$FLEXOR_SECRETS/password" /proc/[0-9]*/cmdline /proc/[0-9]*/environ >"$FLEXOR_DIR/leaks" || :"#
    );
    install(
        &cluster,
        json!({"mount": mount, "unmount": r#"echo "$(cat "$FLEXOR_SECRETS/password") is busy"; exit 7"#}),
    );
    let (pod, (value, secrets)) = (Pod::create(&cluster, json!([])), password());
    publish(&cluster, &pod, "data", json!({}), secrets).unwrap();
    assert_eq!(
        (&*pod.read("data/modes"), &*pod.read("data/leaks")),
        ("700\n600\n", "")
    );
    assert_eq!(
        cluster.nodes[0].run(&format!("grep -rlF {value} . | sed 's|/[0-9a-f]*/|/|'")),
        "./run/mounts/secrets/password"
    );

    cluster.restart_agent(0);
    assert_has(
        &unpublish(&cluster, &pod).unwrap_err(),
        "unmount failed: [redacted] is busy (exit code 7)",
    );
    assert!(!mountinfo::under(&cluster.nodes[0].root).unwrap().is_empty());
}

#[test]
fn state_is_removed_after_a_clean_unmount_and_kept_after_a_forced_one() {
    let cluster = private_cluster();
    let commands = json!({"mount": r#"mount --bind "$FLEXOR_STATE" "$FLEXOR_DIR""#, "unmount": r#"[ ! -e "$FLEXOR_STATE/unsent" ]"#});
    let (_driver, pod, node) = (
        install(&cluster, commands),
        Pod::create(&cluster, json!([])),
        &cluster.nodes[0],
    );
    for file in ["sent", "unsent"] {
        publish_plain(&cluster, &pod).unwrap();
        fs::write(pod.target("data").join(file), file).unwrap();
        assert_eq!(unpublish(&cluster, &pod).is_ok(), file == "sent");
    }
    let selection = Selection {
        volume: "data".into(),
        pod: None,
    };
    node.process
        .runtime()
        .block_on(node.volumes.release(&selection))
        .unwrap();
    assert_has(&pod.event("FilesLeft"), "FLEXOR_STATE");
    assert_eq!(node.run("cat state/leftovers/*/*"), "unsent");
    assert_nothing_is_left(node);
}

#[test]
fn a_mount_that_fails_hangs_or_mounts_nothing_is_reported_and_undone() {
    let cluster = private_cluster();
    let bindfs = r#"bindfs @HOME@ "$FLEXOR_DIR""#;
    let mount = format!(
        r#"case $OPT_case in
             late) {TMPFS}; sleep 0.3; echo first; echo then >&2; false ;;
             fuse) {bindfs}; sleep 1.5; echo after the daemon; exit 1 ;;
             early) exec bindfs -f @HOME@/absent "$FLEXOR_DIR" ;;
             hang) {TMPFS}; echo waiting; sleep 999 ;;
             unset) echo "$OPT_absent" ;;
           esac"#
    );
    cluster
        .declare_commands(
            "share",
            json!({"mount": mount}),
            json!({"timeoutSeconds": 8}),
        )
        .ready();
    let pod = Pod::create(&cluster, json!([]));
    for (case, cause) in [
        ("late", "mount failed: first then (exit code 1)"),
        ("fuse", "after the daemon"),
        ("early", "/absent"),
        (
            "hang",
            "did not finish in 8 s and was killed: fix the driver, or raise timeoutSeconds. Its output: waiting",
        ),
        ("unset", "OPT_absent"),
        ("nothing", "nothing is mounted"),
    ] {
        assert_has(
            &publish(&cluster, &pod, "data", json!({"case": case}), password().1).unwrap_err(),
            cause,
        );
        assert_nothing_is_left(&cluster.nodes[0]);
    }
}

#[test]
fn a_daemon_may_stay_in_the_foreground_and_may_use_its_state_until_it_exits() {
    let cluster = private_cluster();
    let mount = r#"echo cached >"$FLEXOR_STATE/cache"; bindfs -f @HOME@ "$FLEXOR_DIR"; sleep 0.3; cat "$FLEXOR_STATE/cache" >@HOME@/stored"#;
    let (driver, pod) = (
        install(&cluster, json!({"mount": mount})),
        Pod::create(&cluster, json!([])),
    );
    publish_plain(&cluster, &pod).unwrap();
    fs::write(pod.target("data").join("file"), "through FUSE").unwrap();
    unpublish(&cluster, &pod).unwrap();
    assert_eq!(
        ["file", "stored"].map(|name| fs::read_to_string(driver.home(name)).unwrap()),
        ["through FUSE", "cached\n"]
    );
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn a_daemons_output_is_kept_redacted_and_bounded_and_shown_when_it_dies() {
    let cluster = private_cluster();
    let mount = r#"bindfs -f @HOME@ "$FLEXOR_DIR" & daemon=$!
        until [ -e @HOME@/die ]; do sleep 0.05; done
        seq 300000; echo "cannot log in with $(cat "$FLEXOR_SECRETS/password")" >&2
        kill -KILL $daemon; wait $daemon 2>/dev/null"#;
    let (driver, pod, node) = (
        install(&cluster, json!({"mount": mount})),
        Pod::create(&cluster, json!([])),
        &cluster.nodes[0],
    );
    let (value, secrets) = password();
    publish(&cluster, &pod, "data", json!({}), secrets).unwrap();
    fs::write(driver.home("die"), "").unwrap();
    let event = pod.event("VolumeBroken");
    assert_has(&event, "Its daemon exited with the code 137");
    assert!(
        event.ends_with("300000 cannot log in with [redacted]"),
        "{event}"
    );
    let log = node.run("cat run/mounts/*/daemon.json");
    assert!((4_000..12_000).contains(&log.len()) && !log.contains(&value));
    unpublish(&cluster, &pod).unwrap();
    assert_nothing_is_left(node);
}

#[test]
fn a_driver_that_only_attaches_gets_a_filesystem_and_each_inline_volume_is_detached() {
    let cluster = private_cluster();
    let log = |verb| {
        format!(
            r#"echo "{verb} $FLEXOR_VOLUME $OPT_size [$FLEXOR_DEVICE$(ls "$FLEXOR_SECRETS")]" >>@HOME@/log"#
        )
    };
    let attach = format!(
        r#"{}; truncate -s "$OPT_size" @HOME@/$FLEXOR_VOLUME; [ "$OPT_size" = 0 ] || echo "device=@HOME@/$FLEXOR_VOLUME" >"$FLEXOR_OUTPUT""#,
        log("attach")
    );
    let driver = install(&cluster, json!({"attach": attach, "detach": log("detach")}));
    let pods = ["first", "second"].map(|name| Pod::create_named(&cluster, name, json!([])));
    for pod in &pods {
        publish(&cluster, pod, "data", json!({"size": "8M"}), password().1).unwrap();
        assert!(pod.target("data").join("lost+found").exists());
    }
    let read_log = || fs::read_to_string(driver.home("log")).unwrap();
    let [first, second] = pods
        .each_ref()
        .map(|pod| format!("pod-{}-data", pod.id.uid));
    unpublish(&cluster, &pods[0]).unwrap();
    assert_eq!(
        read_log(),
        format!(
            "attach {first} 8M []\nattach {second} 8M []\ndetach {first} 8M [{}]\n",
            driver.home(&first).display()
        )
    );
    unpublish(&cluster, &pods[1]).unwrap();

    let error = publish(
        &cluster,
        &pods[0],
        "data",
        json!({"size": "0"}),
        Secrets::default(),
    );
    assert_has(&error.unwrap_err(), "it gave no device");
    until(read_log, |log| {
        log.ends_with(&format!("detach {first} 0 []\n"))
    });
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn state_is_kept_if_its_daemon_was_killed_or_the_node_has_rebooted() {
    let cluster = private_cluster();
    let mount = r#"echo $$ >@HOME@/pid; exec bindfs -f "$FLEXOR_STATE" "$FLEXOR_DIR""#;
    let (driver, node) = (
        install(&cluster, json!({"mount": mount})),
        &cluster.nodes[0],
    );
    let (pod, pid) = (Pod::create(&cluster, json!([])), driver.home("pid"));
    for (name, event) in [
        ("clean", ":"),
        ("killed", "kill -KILL $(cat PID)"),
        ("rebooted", "rm -r run/mounts"),
    ] {
        publish_plain(&cluster, &pod).unwrap();
        fs::write(pod.target("data").join(name), "").unwrap();
        node.run(&event.replace("PID", pid.to_str().unwrap()));
        unpublish(&cluster, &pod).unwrap();
    }
    assert_eq!(
        node.run("find state/leftovers -type f -printf '%f\\n' | sort"),
        "killed\nrebooted"
    );
    assert_nothing_is_left(node);
}

#[test]
fn a_dead_mount_on_the_state_is_removed_with_the_volume() {
    let cluster = private_cluster();
    let mount = r#"bindfs -f @HOME@ "$FLEXOR_STATE" & echo $! >@HOME@/pid
        until mountpoint -q "$FLEXOR_STATE"; do sleep 0.05; done; mount --bind "$FLEXOR_STATE" "$FLEXOR_DIR""#;
    let (driver, pod) = (
        install(&cluster, json!({"mount": mount})),
        Pod::create(&cluster, json!([])),
    );
    publish_plain(&cluster, &pod).unwrap();
    cluster.nodes[0].run(&format!("kill -KILL {}", pod.read("data/pid")));
    unpublish(&cluster, &pod).unwrap();
    assert!(driver.home("pid").exists());
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn detach_waits_for_the_daemon_that_has_the_device() {
    let cluster = private_cluster();
    let commands = json!({
        "attach": r#"echo device=@HOME@ >"$FLEXOR_OUTPUT""#,
        "mount": r#"bindfs -f "$FLEXOR_DEVICE" "$FLEXOR_DIR"; sleep 0.5; echo flushed >>@HOME@/log"#,
        "detach": "echo detached >>@HOME@/log",
    });
    let (driver, pod) = (
        install(&cluster, commands),
        Pod::create(&cluster, json!([])),
    );
    publish_plain(&cluster, &pod).unwrap();
    unpublish(&cluster, &pod).unwrap();
    assert_eq!(
        fs::read_to_string(driver.home("log")).unwrap(),
        "flushed\ndetached\n"
    );
}
