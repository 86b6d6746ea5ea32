//! Snapshots of pods that run, restored on the other node.

use crate::{
    harness::{claims::*, drivers::claimed, postgres::Postgres, snapshots::restore_of, *},
    ready_made::with_driver,
};

/// `FLEXOR_TEST_SNAPSHOTS` sets their number.
fn each_snapshot_of_postgres_recovers_on_another_node(driver: &str) {
    let case = with_driver(Case::new(&format!("pg-{driver}")), driver);
    let snapshots = case.snapshots();
    // The other tests may keep both cores busy for a long time.
    let patient = json!({"parameters": {"flexor.dev/max-pause-seconds": "60"}});
    let (class, plain) = (
        case.class("own", &format!("flexor/{driver}"), patient),
        snapshots.class("plain", json!({})),
    );
    let archives = snapshots.class("archives", json!({"flexor.dev/storage-class": class}));
    case.request("db", &class, "512Mi", json!({}));
    let database = Postgres::start(&case, "db", NODE1);
    database.load(1, "--rate 200");
    let mut last = 0;
    for round in 0..std::env::var("FLEXOR_TEST_SNAPSHOTS").map_or(2, |own| own.parse().unwrap()) {
        let name = format!("s{round}");
        snapshots.take(&name, "db", if round % 4 == 1 { &archives } else { &plain });
        case.request(&name, &class, "512Mi", restore_of(&name));
        let restored = Postgres::start(&case, &name, NODE2);
        let count = restored.check();
        assert!(count > last, "{count} after {last}");
        last = count;
        restored.0.delete();
        case.delete_claim(&name);
        case.delete("VolumeSnapshot", &name);
    }
    case.event("s0", "pods were paused for");
}

#[test]
fn postgres_in_a_folder() {
    each_snapshot_of_postgres_recovers_on_another_node("local");
}

#[test]
fn postgres_in_an_image() {
    each_snapshot_of_postgres_recovers_on_another_node("loop");
}

#[test]
fn a_raw_device_is_cloned_and_archived_under_its_pod() {
    let case = with_driver(Case::new("raw-copies"), "loop");
    let (snapshots, class) = (
        case.snapshots(),
        case.class("own", "flexor/loop", json!({})),
    );
    let run = |name: &str, node, source| {
        case.request(
            name,
            &class,
            "16Mi",
            merged(json!({"volumeMode": "Block"}), source),
        );
        let device = json!({"volumeDevices": [{"name": "disk", "devicePath": "/dev/disk"}]});
        let spec = json!({"spec": {"containers": [merged(case.container(&[]), device)]}});
        case.schedule(name, node, &[claimed("disk", name)], spec)
            .running()
    };
    let expected = run("source", NODE1, json!({}))
        .exec("dd if=/dev/urandom of=/dev/disk bs=1M seek=3 count=2 2>&-; md5sum /dev/disk");
    snapshots.take(
        "snapshot",
        "source",
        &snapshots.class("archives", json!({"flexor.dev/storage-class": class})),
    );
    for (name, source) in [
        ("clone", clone_of("source")),
        ("restored", restore_of("snapshot")),
    ] {
        assert_eq!(run(name, NODE2, source).exec("md5sum /dev/disk"), expected);
    }
}

#[test]
fn the_guide_backs_a_volume_up_and_restores_it() {
    let case = with_driver(Case::new("backups"), "local");
    let (snapshots, local) = (
        case.snapshots(),
        case.class("local", "flexor/local", json!({})),
    );
    let vault = case.class(
        "vault",
        "flexor/local",
        json!({"parameters": {"path": format!("/srv/node/{}", case.name)}}),
    );
    case.request("data", &local, "1Gi", json!({}));
    let pod = case
        .schedule("user", NODE1, &[claimed("data", "data")], json!({}))
        .running();
    pod.exec("echo precious >/data/file; chown 7 /data/file");

    let (folder, off_node) = (
        tempfile::tempdir().unwrap(),
        format!("{}-off-node", case.name),
    );
    let examples = folder.path().join("docs/examples/backups");
    std::fs::create_dir_all(&examples).unwrap();
    let adapt = |name: &str| {
        let text =
            std::fs::read_to_string(repository().join("docs/examples/backups").join(name)).unwrap();
        let text = (text
            .replace("off-node", &off_node)
            .replace(": example-nfs", &format!(": {vault}")))
        .replace(": example-local", &format!(": {local}"));
        std::fs::write(examples.join(name), &text).unwrap();
        serde_saphyr::from_multiple::<Value>(&text).unwrap()
    };
    let [class, _, _, nightly] = [
        "class.yaml",
        "snapshot.yaml",
        "restore.yaml",
        "nightly.yaml",
    ]
    .map(adapt);
    case.create("VolumeSnapshotClass", &off_node, class[0].clone());
    let shell = case.shell().in_folder(folder.path());
    shell.run_block("docs/how-to/back-up-and-restore.md", 0, "");
    shell.run_block("docs/how-to/back-up-and-restore.md", 1, "");
    case.schedule("reader", NODE2, &[claimed("data", "restored")], json!({}))
        .running()
        .shows("/data/file", "precious");
    let archive = NODE1.run(&format!(
        "ls /srv/node/{}/snapshot-*/snapshot.tar.zst",
        case.name
    ));
    shell.run_block(
        "docs/how-to/back-up-and-restore.md",
        3,
        &format!("cp {} .", NODE1.path(&archive).display()),
    );
    assert_eq!(
        shell.run("stat -c %u files/file; cat files/file").unwrap(),
        "7\nprecious\n"
    );

    pod.exec("echo later >/data/file");
    pod.delete();
    let old = case.bound("data");
    shell.run_block(
        "docs/how-to/recover-from-a-lost-node.md",
        2,
        "CLAIM=data SNAPSHOT=before-upgrade",
    );
    case.schedule("heir", NODE2, &[claimed("data", "data")], json!({}))
        .running()
        .shows("/data/file", "precious");
    assert_eq!(
        NODE1.run(&format!("cat /var/lib/flexor-local/{old}/file")),
        "later"
    );
    case.patch(
        "PersistentVolume",
        &old,
        json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}),
    );
    wait_until_deleted(&old);

    // The lab has no image with kubectl, so the job's script runs here, with the job's rights.
    shell.run_block("docs/how-to/back-up-and-restore.md", 2, "");
    let job = &nightly.last().unwrap()["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
        [0];
    let as_job = format!(
        "kubectl() {{ command kubectl --as system:serviceaccount:{}:backups \"$@\"; }}; KEEP=2",
        case.name
    );
    let script = format!("{as_job}; {}", text(&job["command"][2]));
    let outputs = [(); 3].map(|()| shell.run(&script).unwrap());
    let kept = api::list("VolumeSnapshot", &case.name, "labelSelector=backup");
    assert_eq!(kept.len(), 2, "{outputs:?}");
    drop(snapshots);
    assert_eq!(
        NODES.map(|node| node.list(&format!("/srv/node/{}", case.name)).len()),
        [0, 0]
    );
}
