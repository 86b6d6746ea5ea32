//! Tests the steps of `docs/how-to/run-a-flexvolume-driver.md`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::{drivers::*, *};

#[test]
fn a_copying_daemon_set_is_replaced_with_no_gap() {
    let case = Case::new("takeover");
    let [theirs, ours] = ["# theirs", "# ours"].map(|mark| script(mark, BIND));
    let (folder, on_node1) = (
        format!("{}/{}~share", NODE1.plugin_folder, case.name),
        json!({"kubernetes.io/hostname": "node1"}),
    );
    case.config_map("driver", json!({"share": theirs}));
    let volumes = [
        volume(
            "source",
            "configMap",
            json!({"name": "driver", "defaultMode": 0o755}),
        ),
        volume(
            "flex",
            "hostPath",
            json!({"path": folder, "type": "DirectoryOrCreate"}),
        ),
    ];
    let copy = "cp -L /source/share /flex/.share && mv /flex/.share /flex/share";
    let container = merged(
        case.container(&volumes),
        json!({"command": ["sh", "-c", format!("{copy}; trap exit TERM; sleep 9999 & wait")]}),
    );
    let labels = json!({"app": "installer"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"nodeSelector": on_node1, "containers": [container], "volumes": volumes}});
    case.create(
        "DaemonSet",
        "installer",
        json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}),
    );
    let installed = || NODE1.read(&format!("{folder}/share"));
    becomes(installed, Some(theirs.clone()));
    let native = [volume(
        "data",
        "flexVolume",
        json!({"driver": format!("{}/share", case.name)}),
    )];
    let before = case.run("before", NODE1, &native);

    let done = AtomicBool::new(false);
    let driver = std::thread::scope(|scope| {
        scope.spawn(|| {
            let began = std::time::Instant::now();
            while !done.load(Ordering::Relaxed) && began.elapsed().as_secs() < 240 {
                assert!([&theirs, &ours].contains(&&installed().unwrap()));
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let driver = case.declare(
            "share",
            &script("init) fail broken ;;", ""),
            json!({"existingFile": "Replace", "nodeSelector": {"matchLabels": on_node1}}),
        );
        driver.reports("InitFailed");
        driver.edit(json!({"source": {"script": ours}}));
        driver.reports("Probed");
        done.store(true, Ordering::Relaxed);
        driver
    });
    assert_eq!(
        (
            installed().unwrap(),
            NODE1.run(&format!(
                "cat /var/lib/flexor/backups/{}/*",
                driver.folder()
            ))
        ),
        (ours.clone(), theirs.trim_end().to_owned())
    );

    // The old installer's DaemonSet still exists, so its pod starts again.
    api::delete("Pod", &case.name, "?labelSelector=app=installer");
    assert_has(&driver.message("FileOverwritten"), "stop its old installer");
    assert_eq!(installed().unwrap(), theirs);
    case.delete("DaemonSet", "installer");
    for (policy, reason) in [("Refuse", "FileConflict"), ("Replace", "Probed")] {
        driver.edit(json!({"existingFile": policy}));
        driver.reports(reason);
    }
    assert_eq!(installed().unwrap(), ours);
    before.exec("echo kept >/data/file");
    case.run("after", NODE1, &native)
        .shows("/data/file", "kept");
    before.delete();
}

#[test]
fn a_flex_persistent_volume_becomes_a_csi_one_with_its_data() {
    let case = Case::new("convert");
    // Like many drivers, this one finds the data by the volume's name.
    let by_name = r#"mount) data=$home/$(option "$3" kubernetes.io/pvOrVolumeName); mkdir -p "$data"; try mount --bind "$data" "$2"; ok ;;"#;
    let driver = case.install("share", by_name, BIND);
    let claim = case.claim(
        "pv",
        &driver,
        "1Gi",
        json!({"csi": null, "flexVolume": {"driver": driver.name}}),
    );
    let old = case.run("old", NODE1, &[claimed("data", &claim)]);
    old.exec("echo kept >/data/file");
    case.patch(
        "PersistentVolume",
        &claim,
        json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
    );
    old.delete();
    case.delete("PersistentVolumeClaim", &claim);
    case.delete("PersistentVolume", &claim);
    case.run(
        "new",
        NODE2,
        &[claimed(
            "data",
            &case.claim("pv", &driver, "1Gi", json!({})),
        )],
    )
    .shows("/data/file", "kept");
}
