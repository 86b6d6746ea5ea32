//! What an agent makes of the volumes and records that it finds at its start, and a disk that has no room for more.

use std::fs;

use serde_json::{Value, json};

use super::{
    cluster::{BIND, condition},
    devices::MOUNTS_IN_SUBFOLDER,
    kubelet::{claimed, mounts},
    live_volumes::{app_and_db, set_map},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};

#[test]
fn a_mount_beneath_the_device_folder_is_undone_without_its_record() {
    let mut cluster = private_cluster();
    let driver = cluster.install_disk("disk", MOUNTS_IN_SUBFOLDER);
    let pod = cluster.run("user", &[driver.inline("data", json!({}))]);
    cluster.while_agent_is_down(0, |cluster| {
        let node = &cluster.nodes[0];
        node.run(&format!("rm {}", node.records(&pod.id.uid).join(" ")));
    });
    pod.delete();
    assert_has(&driver.sequence(), "unmount unmountdevice detach");
}

#[test]
fn every_kind_of_volume_is_removed_without_its_record() {
    let mut cluster = private_cluster();
    let (share, disk) = (
        cluster.install("share", ""),
        cluster.install_disk("disk", ""),
    );
    let config = app_and_db(&cluster, json!({}));
    let harms = [
        ("missing", "rm $file"),
        ("corrupt", "truncate -s 99 $file"),
        ("unreadable", "rm $file; mkdir $file"),
        ("newer", r#"sed -i 's/"version": 1/"version": 2/' $file"#),
    ];
    let claim_of = |pod: &str| format!("pv-{pod}");
    let pods = harms.map(|(name, _)| {
        let others = [
            share.inline("share", json!({})),
            disk.inline(name, json!({"size": "8M"})),
            claimed(
                "pv",
                &cluster.claim(&claim_of(name), &disk, "8Mi", json!({})),
            ),
        ];
        cluster.launch(name, &[&config[..], &others].concat())
    });
    let pods = pods.map(Pod::running);
    let records = pods.each_ref().map(|pod| {
        let device = format!("mounts/{}", claim_of(&pod.id.name));
        [&pod.id.uid, &device]
            .map(|part| cluster.nodes[0].records(part))
            .concat()
    });
    cluster.while_agent_is_down(0, |cluster| {
        for (files, (_, harm)) in records.iter().zip(harms) {
            assert_eq!(files.len(), 6);
            for file in files {
                cluster.nodes[0].run(&format!("file={file}; {harm}"));
            }
        }
    });
    let newer = &records[3];
    let contents = || Vec::from_iter(newer.iter().map(|file| fs::read(file).unwrap()));
    let (untouched, api) = (contents(), cluster.api.clone());
    let warning = || condition(&api.get("flexnodes/node1"), "RecordsReadable");
    let found = until(warning, |warning| !warning.is_null());
    assert_has(found["message"].as_str().unwrap(), "6 records");

    set_map(&cluster, json!({"color": "green"}));
    pods.iter()
        .for_each(|pod| pod.shows("config/color", "green"));
    pods[0].exec("echo precious >share/marker");
    pods.iter().for_each(Pod::terminate);
    for pod in &pods {
        pod.end();
        becomes(|| mounts(&pod.root).concat().contains(&pod.id.uid), false);
    }
    becomes(|| disk.calls_of("detach").len(), 8);
    assert_eq!(
        (contents(), share.read("data/marker").as_str()),
        (untouched, "precious")
    );
    cluster.nodes[0].run(&format!("rm {}", newer.join(" ")));
    for pod in &pods {
        cluster.wait_until_released(&disk, &pod.id.name);
        cluster.wait_until_released(&disk, &claim_of(&pod.id.name));
        pod.delete();
    }
    cluster.restart_agent(0);
    becomes(warning, Value::Null);
    assert_eq!(cluster.nodes[0].list("state/volumes"), Vec::<String>::new());
}

#[test]
fn an_adopted_volume_catches_up_and_a_missing_source_keeps_its_own_files() {
    let mut cluster = private_cluster();
    let volumes = app_and_db(&cluster, json!({}));
    set_map(&cluster, json!({"password": "shadowed", "revoked": "x"}));
    let pod = cluster.run("user", &volumes);
    cluster.while_agent_is_down(0, |cluster| {
        cluster.delete("secrets/shop/db");
        set_map(cluster, json!({"color": "green", "revoked": null}));
        pod.exec(
            "cd config; mkdir ..2020_01_01_00_00_00.1; ln -s ..2020_01_01_00_00_00.1 ..data_tmp",
        );
    });
    becomes(
        || pod.try_exec("cd config; ls -A | wc -l; cat *"),
        Ok("4\ngreenfirst".to_owned()),
    );
}

#[test]
fn a_full_disk_refuses_what_is_new_and_harms_nothing_that_is_there() {
    let mut cluster = private_cluster();
    let folders = ["state/drivers", "state/volumes"];
    cluster.while_agent_is_down(0, |cluster| {
        for folder in folders {
            cluster.nodes[0].run(&format!(
                "mkdir -p {folder}; mount -t tmpfs -o size=1m small {folder}"
            ));
        }
    });
    let driver = cluster.install("share", "");
    let volumes = [
        &app_and_db(&cluster, json!({}))[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let [stays, leaves] = ["stays", "leaves"].map(|name| cluster.run(name, &volumes));
    let fillers = folders.map(|folder| cluster.nodes[0].root.join(folder).join("filler"));
    fillers
        .iter()
        .for_each(|filler| drop(fs::write(filler, vec![0; 1 << 20]).unwrap_err()));

    driver.edit(json!({"source": {"script": cluster.script("# new", BIND)}}));
    assert_has(&driver.message("InstallFailed"), "No space left");
    let late = cluster.launch("late", &volumes);
    late.event("No space left");
    set_map(&cluster, json!({"color": "green"}));
    stays.shows("config/color", "green");
    leaves.delete();
    assert_eq!(driver.installed()[0], cluster.script("", BIND));

    fillers
        .iter()
        .for_each(|filler| fs::remove_file(filler).unwrap());
    driver.reports("Probed");
    [stays, late.running()].iter().for_each(Pod::delete);
}
