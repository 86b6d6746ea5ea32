//! Tests drivers that are made of commands, where a real API server or kubelet matters.

use crate::{
    disks::{grow, mebibytes, run_raw},
    harness::{drivers::*, *},
};

#[test]
fn the_api_server_and_flexor_check_refuse_the_same_specs_with_the_same_words() {
    let case = Case::new("rules");
    let (mount, source) = (json!({"mount": "a"}), json!({"script": "#!/bin/sh"}));
    for (more, cause) in [
        (
            json!({"commands": {"mount": "a", "umount": "b"}}),
            "unknown verb: the verbs are probe, mount, unmount",
        ),
        (json!({"commands": {"Mount": "a"}}), "unknown verb"),
        (
            json!({"commands": {"mount": "a", "detach": "b"}}),
            "never run without commands.attach",
        ),
        (
            json!({"commands": mount, "source": source}),
            "cannot stand beside a source",
        ),
        (
            json!({"commands": {"probe": "a"}, "source": source}),
            "cannot stand beside a source",
        ),
        (
            json!({"commands": {"provision": "a"}, "source": source}),
            "provision needs commands.delete",
        ),
        (
            json!({"commands": {"mount": "a", "clone": "b", "delete": "c"}}),
            "without commands.provision",
        ),
        (
            json!({"commands": {"provision": "a", "delete": "b"}}),
            "write commands.mount or commands.attach",
        ),
        (
            json!({"commands": {"unmount": "a"}}),
            "write commands.mount or commands.attach",
        ),
        (json!({}), "write commands.mount or commands.attach"),
        (
            json!({"commands": {"attach": "a"}, "kubeletPlugin": "Supervised"}),
            "cannot be Supervised",
        ),
        (
            json!({"commands": mount, "kubeletPlugin": "Supervised", "deletionPolicy": "Retain"}),
            "use Delete",
        ),
        (
            json!({"source": source, "root": {"image": "a"}, "deletionPolicy": "Retain"}),
            "use Delete",
        ),
        (
            json!({"source": {"preinstalled": {}}, "root": {"image": "a"}}),
            "or have a root",
        ),
    ] {
        let spec = merged(json!({"driver": "a/b"}), more);
        let refusal = case
            .try_create("FlexDriver", &case.name, json!({"spec": spec}))
            .unwrap_err();
        let own: flexor_api::FlexDriverSpec = serde_json::from_value(spec).unwrap();
        assert_has(&refusal, cause);
        assert_has(&refusal, &own.broken_rule().unwrap());
    }
    for (more, cause) in [
        (json!({"commands": {"mount": ""}}), "commands.mount"),
        (
            json!({"commands": {"mount": "a".repeat(32_769)}}),
            "Too long",
        ),
        (
            json!({"commands": mount, "root": {"image": "https://registry.example/a"}}),
            "write the image as for a pod",
        ),
        (
            json!({"commands": mount, "files": [{"name": "f", "source": {}}]}),
            "in a file's source, set exactly one",
        ),
    ] {
        let spec = merged(json!({"driver": "a/b"}), more);
        assert_has(
            &case
                .try_create("FlexDriver", &case.name, json!({"spec": spec}))
                .unwrap_err(),
            cause,
        );
    }
}

#[test]
fn one_command_serves_inline_persistent_and_native_volumes() {
    let case = Case::new("command");
    let mount = r#"mount -t tmpfs -o "$FLEXOR_MOUNT_OPTIONS" tmpfs "$FLEXOR_DIR"
        echo "$FLEXOR_VOLUME $FLEXOR_CLAIM $FLEXOR_SIZE $FLEXOR_NODE $FLEXOR_POD $FLEXOR_FS_GROUP ${OPT_a-} $(cat "$FLEXOR_SECRETS"/* 2>/dev/null)" >"$FLEXOR_DIR/told"
        stat -fc %T "$FLEXOR_SECRETS" >"$FLEXOR_DIR/secrets""#;
    let driver = case
        .declare_commands("tmpfs", json!({"mount": mount}), json!({}))
        .ready();
    assert_eq!(driver.get()["spec"]["source"], json!({}));
    assert!(
        NODES
            .iter()
            .all(|node| node.read(&driver.file_on(*node)).is_none())
    );
    driver.edit(json!({"kubeletPlugin": "Supervised"}));
    let driver = driver.ready();

    case.create(
        "Secret",
        "login",
        json!({"type": driver.name, "stringData": {"key": "value"}}),
    );
    let attributes = json!({"flexor.dev/driver": driver.name});
    let csi = case.claim_with(
        "csi",
        attributes,
        "1Mi",
        json!({"mountOptions": ["size=2m", "noexec"]}),
    );
    let flex = json!({"csi": null, "flexVolume": {"driver": driver.name, "options": {"a": "pv"}}});
    let native = case.claim_with("native", json!({}), "1Ki", flex);
    let volumes = [
        merged(
            driver.inline("inline", json!({"a": "b"})),
            json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
        ),
        merged(
            driver.native("native", json!({"a": "c"})),
            json!({"flexVolume": {"secretRef": {"name": "login"}}}),
        ),
        claimed("csi-pv", &csi),
        claimed("native-pv", &native),
    ];
    let pod = case
        .launch(
            "user",
            NODE2,
            &volumes,
            json!({"spec": {"securityContext": {"fsGroup": 7}}}),
        )
        .running();
    let uid = &pod.uid;
    for (volume, told) in [
        ("inline", format!("pod-{uid}-inline   node2 user 7 b value")),
        ("native", format!("pod-{uid}-native   node2 user 7 c value")),
        ("csi-pv", format!("{csi} {csi} 1048576 node2 user 7")),
        (
            "native-pv",
            format!("{native} {native} 1024 node2 user 7 pv"),
        ),
    ] {
        assert_eq!(
            pod.exec(&format!("cat /{volume}/secrets /{volume}/told")),
            format!("tmpfs\n{told}")
        );
    }
    assert_has(
        &pod.exec("grep ' /csi-pv ' /proc/mounts"),
        "noexec,relatime,size=2048k",
    );

    case.patch(
        "PersistentVolumeClaim",
        &csi,
        json!({"spec": {"resources": {"requests": {"storage": "2Mi"}}}}),
    );
    case.event(&csi, "has no expand command");
    until(
        || case.get("PersistentVolumeClaim", &csi)["status"]["conditions"].to_string(),
        |conditions| conditions.contains("has no expand command"),
    );
    // Other tests' files come and go meanwhile, which is an error to grep.
    let secrets = NODE2.run("grep -rlx value /run/flexor/mounts || :");
    assert_eq!(secrets.lines().count(), 2);
    pod.delete();
    assert!(secrets.lines().all(|file| NODE2.read(file).is_none()));
    case.delete("FlexDriver", &driver.resource);
    assert!(NODE2.read(&driver.file_on(NODE2)).is_none());
}

#[test]
fn a_native_volume_may_have_a_foreground_daemon_whose_death_is_reported() {
    let case = Case::new("native-fuse");
    let mount = r#"echo $$ >@HOME@/pid; echo starting; exec bindfs -f @HOME@ "$FLEXOR_DIR""#;
    let driver = case
        .declare_commands(
            "fuse",
            json!({"mount": mount}),
            json!({"kubeletPlugin": "Supervised"}),
        )
        .ready();
    let pod = case.run("user", NODE1, &[driver.native("data", json!({}))]);
    NODE1.run(&format!("kill -KILL {}", pod.exec("cat /data/pid")));
    let event = pod.event("VolumeBroken");
    assert!(
        event.contains("Its daemon was killed by signal 9") && event.ends_with("starting"),
        "{event}"
    );
    pod.delete();
}

#[test]
fn the_disk_example_gets_a_filesystem_fsck_raw_block_and_growth() {
    let case = Case::new("attach");
    let example =
        std::fs::read_to_string(repository().join("docs/examples/commands/disk.yaml")).unwrap();
    let example = example
        .split("---\n")
        .next()
        .unwrap()
        .replace("$FLEXOR_HOST/var/lib", "@HOME@");
    let mut commands =
        serde_saphyr::from_str::<Value>(&example).unwrap()["spec"]["commands"].take();
    commands["attach"] = format!(
        "echo $FLEXOR_VOLUME >>@HOME@/attached\n{}",
        text(&commands["attach"])
    )
    .into();
    let driver = case.declare_commands("disk", commands, json!({})).ready();
    let [xfs, ext4, raw] = [
        ("xfs", "320Mi", json!({"csi": {"fsType": "xfs"}})),
        ("ext4", "8Mi", json!({})),
        ("raw", "8Mi", json!({"volumeMode": "Block"})),
    ]
    .map(|(name, size, more)| case.claim(name, &driver, size, more));
    let image = driver.home(&format!("{ext4}.img")).display().to_string();
    NODE1.run(&format!(
        "mkfs.ext4 -q {image} 8M; debugfs -w -R 'ssv state 2' {image} 2>/dev/null"
    ));

    let pod = case.run(
        "user",
        NODE1,
        &[claimed("xfs", &xfs), claimed("ext4", &ext4)],
    );
    let raw_pod = run_raw(&case, "raw", &raw, false);
    grow(&case, &pod, &xfs, "640Mi");
    assert!(mebibytes(&pod, "/xfs") > 500);
    grow(&case, &raw_pod, &raw, "16Mi");
    assert_eq!(raw_pod.exec("blockdev --getsize64 /dev/disk"), "16777216");
    api::delete("Pod", &case.name, "");
    becomes(|| NODE1.run("losetup --list").contains(&case.name), false);
    assert_eq!(driver.read("attached").lines().count(), 3);
    assert_eq!(
        NODE1.run(&format!(
            "dumpe2fs -h {image} 2>/dev/null | sed -n 's/^Filesystem state: *//p'"
        )),
        "clean"
    );
}
