//! `rollout.testVolume`, with real mounts.

use std::fs;

use serde_json::{Value, json};

use super::{
    cluster::Cluster,
    commands::assert_nothing_is_left,
    driver::Driver,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};

fn install(cluster: &Cluster) -> Driver {
    let mount = r#"[ ! -e @HOME@/down ]; echo "$NODE $OPT_size" >>@HOME@/mounts; mount -t tmpfs tmpfs "$FLEXOR_DIR""#;
    let rollout = json!({"maxUnavailable": 1, "testVolume": {"options": {"size": "small"}}});
    // The test volume is an administrator's, so the rules for tenants do not apply to it.
    let more = json!({"rollout": rollout, "inlineVolumes": {"allowedOptions": []}});
    cluster
        .declare_commands("share", json!({"mount": mount}), more)
        .ready()
}

fn serving(cluster: &Cluster) -> [Value; 2] {
    ["node1", "node2"].map(|node| {
        cluster.api.get(&format!("flexnodes/{node}"))["status"]["drivers"][0]["revision"].clone()
    })
}

#[test]
fn a_revision_that_cannot_mount_or_unmount_halts_at_its_first_node_and_leaves_nothing() {
    let cluster = private_cluster();
    let driver = install(&cluster);
    let (stable, good) = (
        driver.reports("Probed")["revision"].take(),
        driver.get()["spec"]["commands"].take(),
    );
    let mut mounts = Vec::from_iter(
        fs::read_to_string(driver.home("mounts"))
            .unwrap()
            .lines()
            .map(str::to_owned),
    );
    mounts.sort();
    assert_eq!(mounts, ["node1 small", "node2 small"]);

    for verb in ["unmount", "mount"] {
        driver.edit(json!({"commands": {verb: "echo no way; exit 1"}}));
        let status = driver.reports("TestVolumeFailed");
        assert_has(
            &driver.message("TestVolumeFailed"),
            &format!("example/share {verb} failed: no way"),
        );
        assert_eq!(
            (
                status["failures"].as_array().unwrap().len(),
                &status["stableRevision"]
            ),
            (1, &stable)
        );
        assert_eq!(serving(&cluster), [stable.clone(), stable.clone()]);
    }

    // A rollback must work while the test's storage is away.
    fs::write(driver.home("down"), "").unwrap();
    driver.edit(json!({"commands": {"mount": good["mount"], "unmount": null}}));
    assert_eq!(driver.reports("Probed")["revision"], stable);
    for node in &cluster.nodes {
        becomes(|| node.volumes.list().len(), 0);
        assert_nothing_is_left(node);
    }
}

#[test]
fn a_test_that_the_agent_does_not_outlive_is_cleaned_up_and_repeated() {
    let mut cluster = private_cluster();
    let mount = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR"; touch @HOME@/$NODE; until [ -e @HOME@/go ]; do sleep 0.05; done"#;
    let driver = cluster.declare_commands(
        "share",
        json!({"mount": mount}),
        json!({"rollout": {"testVolume": {}}}),
    );
    let home = driver.home("");
    becomes(|| home.join("node1").exists(), true);
    cluster.restart_agent(0);
    fs::write(home.join("go"), "").unwrap();
    becomes(
        || serving(&cluster).map(|revision| revision.is_string()),
        [true; 2],
    );
    assert_nothing_is_left(&cluster.nodes[0]);
    Pod::with_login(&cluster, "first-password", json!({}));
}

#[test]
fn a_device_that_the_revision_cannot_detach_fails_each_test_and_is_detached_in_the_end() {
    let cluster = private_cluster();
    let commands = json!({
        "attach": r#"touch @HOME@/attached-$NODE; echo device=none >"$FLEXOR_OUTPUT""#,
        "mount": r#"echo >>@HOME@/mounts; mount -t tmpfs tmpfs "$FLEXOR_DIR""#,
        "detach": "rm -f @HOME@/attached-$NODE",
    });
    let driver = cluster
        .declare_commands("disk", commands, json!({"rollout": {"testVolume": {}}}))
        .ready();
    let (stable, good) = (serving(&cluster), driver.get()["spec"]["commands"].take());
    driver.edit(json!({"commands": {"detach": "false"}}));
    becomes(|| fs::read(driver.home("mounts")).unwrap().len() >= 5, true);
    assert_has(&driver.message("TestVolumeFailed"), "detach failed");
    assert_eq!(serving(&cluster), stable);
    driver.edit(json!({"commands": good}));
    becomes(
        || ["node1", "node2"].map(|node| driver.home(&format!("attached-{node}")).exists()),
        [false; 2],
    );
}

#[test]
fn a_test_volume_with_a_size_is_provisioned_with_its_secret_and_deleted_whatever_fails() {
    let cluster = private_cluster();
    cluster
        .api
        .secret("flexor-system/login", json!({"key": "s3cret"}));
    let checked = |rest: &str| {
        format!(
            r#"[ "$(flexor tool secret key)$FLEXOR_SIZE$FLEXOR_MOUNT_OPTIONS" = s3cret1048576noexec ]; {rest}"#
        )
    };
    let commands = json!({
        "provision": checked(r#"mkdir -p "@HOME@/store/$FLEXOR_VOLUME"; echo "id=$FLEXOR_VOLUME" >"$FLEXOR_OUTPUT""#),
        "mount": checked(r#"mount --bind "@HOME@/store/$OPT_id" "$FLEXOR_DIR""#),
        "delete": checked(r#"flexor tool remove-folder @HOME@/store "$FLEXOR_VOLUME""#),
    });
    let volume = json!({"size": "1Mi", "secret": "login", "mountOptions": ["noexec"]});
    let driver = cluster
        .declare_commands(
            "store",
            commands,
            json!({"rollout": {"testVolume": volume}}),
        )
        .ready();
    let (stable, good) = (serving(&cluster), driver.get()["spec"]["commands"].take());
    let left = || fs::read_dir(driver.home("store")).unwrap().count();
    assert_eq!(left(), 0);
    for verb in ["provision", "mount", "delete"] {
        let mut commands = good.clone();
        commands[verb] = "mount --misspelt".into();
        driver.edit(json!({"commands": commands}));
        assert_has(
            &driver.message("TestVolumeFailed"),
            &format!("{verb} failed"),
        );
        assert_eq!(serving(&cluster), stable);
    }
    driver.edit(json!({"commands": good}));
    driver.reports("Probed");
    becomes(left, 0);
}

#[test]
fn a_real_mount_that_fails_halts_a_rollout_unless_it_failed_with_the_stable_revision_too() {
    let cluster = private_cluster();
    let mount = |text: &str| json!({"mount": format!(r#"[ -z "${{OPT_typo-}}" ]; mount -t {text} tmpfs "$FLEXOR_DIR""#)});
    let rollout = json!({"maxUnavailable": 1, "minReadySeconds": 3600});
    let driver = cluster
        .declare_commands("share", mount("tmpfs"), json!({}))
        .ready();
    let stable = serving(&cluster);
    let failures = || {
        cluster.api.get("flexnodes/node1")["status"]["volumes"]["drivers"][0]["mountFailures"]
            .clone()
    };
    let _wrong = cluster.launch("wrong", &[driver.inline("data", json!({"typo": "x"}))]);
    becomes(|| failures()["revision"].take(), stable[0].clone());

    driver.edit(json!({"commands": mount("tempfs"), "rollout": rollout}));
    until(failures, |now| {
        now["revision"].is_string() && now["revision"] != stable[0]
    });
    let pod = cluster.launch("user", &[driver.inline("data", json!({}))]);
    assert_has(
        &driver.message("MountFailed"),
        "fails to mount shop/user/data",
    );
    driver.edit(json!({"rollout": {"minReadySeconds": 0}}));
    assert_eq!(driver.reports("MountFailed")["stableRevision"], stable[0]);
    assert_eq!(serving(&cluster)[1], stable[1]);

    pod.delete();
    let stable = driver.reports("Probed")["stableRevision"].take();

    // One volume that works shows that the others fail for reasons of their own.
    driver.edit(json!({"commands": mount("ramfs"), "rollout": {"minReadySeconds": 3600}}));
    until(|| serving(&cluster), |now| now[0] != stable);
    let _typo = cluster.launch("typo", &[driver.inline("data", json!({"typo": "x"}))]);
    driver.reports("MountFailed");
    let _good = cluster.run("good", &[driver.inline("data", json!({}))]);
    driver.edit(json!({"rollout": {"minReadySeconds": 0}}));
    assert_ne!(driver.reports("Probed")["stableRevision"], stable);
}
