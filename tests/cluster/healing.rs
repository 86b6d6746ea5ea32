//! Tests that a new mount reaches running containers, with nothing more than they had.

use crate::harness::{drivers::claimed, *};

/// Reports each moment at which it sees what it must not. Errors of the dead mount are expected.
const WITNESS: &str = "trap exit TERM; while :; do
    cat /data/marker 2>&1 | grep 'No such'; cat /data/cache/covered 2>/dev/null
    ! touch /ro/written 2>/dev/null || echo wrote; usleep 20000
done";

fn mount(name: &str, path: &str, more: Value) -> Value {
    merged(json!({"name": name, "mountPath": path}), more)
}

fn container(case: &Case, name: &str, mounts: &[Value]) -> Value {
    merged(
        case.container(&[]),
        json!({"name": name, "volumeMounts": mounts}),
    )
}

/// The mount points, and whether each is writable. runc drops `nosuid` from a read-only mount, and healing does not.
fn mounts_in(pod: &Pod, container: &str) -> Result<String, String> {
    pod.try_exec_in(
        container,
        "cut -d ' ' -f 5,6 /proc/self/mountinfo | cut -d , -f 1 | grep -Ev '^/(dev|proc|sys)' | sort",
    )
}

pub fn assert_every_kind_of_mount_is_healed(case: &Case, node: Node) {
    let driver = case.bindfs_driver();
    let store = format!("/srv/node/{}", case.name);
    node.run(&format!(
        "mkdir -p {store}/part {store}/cache {store}/inner; cd {store}; echo part >part/file; echo file >file; echo covered >cache/covered"
    ));
    let claim = case.claim("pv", &driver, "1Mi", json!({}));
    let volumes = [
        claimed("data", &claim),
        driver.inline("inner", json!({})),
        volume("cache", "emptyDir", json!({})),
    ];
    let (data, cache) = (
        mount("data", "/data", json!({})),
        mount("cache", "/data/cache", json!({})),
    );
    let read_only = mount("data", "/ro", json!({"readOnly": true}));
    let main = [
        data.clone(),
        cache.clone(),
        mount("inner", "/data/inner", json!({})),
        mount(
            "data",
            "/part",
            json!({"subPath": "part", "readOnly": true}),
        ),
        mount("data", "/file", json!({"subPath": "file"})),
    ];
    let follower = [mount(
        "data",
        "/data",
        json!({"readOnly": true, "mountPropagation": "HostToContainer"}),
    )];
    let sidecar = merged(
        container(case, "witness", &[data, cache, read_only]),
        json!({"restartPolicy": "Always", "command": ["sh", "-c", WITNESS]}),
    );
    let spec = json!({"containers": [container(case, "main", &main), container(case, "follower", &follower)], "initContainers": [sidecar]});
    let pod = case.launch("user", node, &volumes, json!({"spec": spec}));
    let reader = case.launch(
        "reader",
        node,
        &[drivers::claimed_read_only("data", &claim)],
        json!({}),
    );
    let (pod, reader) = (pod.running(), reader.running());
    pod.exec("echo cached >/data/cache/file");
    let tables = || {
        let inside = ["main", "follower", "witness"].map(|name| mounts_in(&pod, name));
        (
            inside,
            mounts_in(&reader, "main"),
            [&pod, &reader].map(|own| node.mounts(&own.uid).len()),
        )
    };
    let before = tables();

    for (round, (volume, healed)) in [(&*claim, 1), ("inner", 2), ("*", 4)]
        .into_iter()
        .enumerate()
    {
        node.run(&case.kill_script("*", volume));
        becomes(|| pod.count_events("VolumeHealed"), healed);
        pod.shows(
            "/data/marker /data/cache/file /data/inner/marker /part/file /file",
            "here\ncached\nhere\npart\nfile",
        );
        reader.shows("/data/marker", "here");
        pod.exec(&format!(
            "echo {round} >/data/round; [ $(ls /part) = file ]"
        ));
        assert_eq!(
            pod.try_exec_in("follower", "cat /data/round").unwrap(),
            round.to_string()
        );
        becomes(tables, before.clone());
    }
    assert_has(
        &reader.try_exec("touch /data/new").unwrap_err(),
        "Read-only",
    );
    assert_eq!(pod.logs("witness"), "");
    let restarts = || pod.get()["status"]["containerStatuses"][1]["restartCount"].take();
    assert_eq!(restarts(), 0);
    let series = format!(
        r#"flexor_healings_total{{driver="{}",outcome="healed"}}"#,
        driver.name
    );
    becomes(|| metric(&node.metrics(), &series), Some(6.0));

    // The kubelet cannot start a container again whose subPath is dead.
    let _ = pod.try_exec("kill 1");
    becomes(restarts, 1);
    pod.shows("/part/file /file", "part\nfile");
    reader.terminate();
    [pod, reader].into_iter().for_each(Pod::delete);
}

#[test]
fn every_kind_of_mount_is_healed_with_kubeadms_layout() {
    assert_every_kind_of_mount_is_healed(&Case::new("heal"), NODE1);
}

#[test]
fn every_kind_of_mount_is_healed_under_systemd() {
    assert_every_kind_of_mount_is_healed(&Case::new("heal"), NODE2);
}

#[test]
fn a_container_gains_nothing_by_symlinks() {
    let case = Case::new("heal-links");
    let volumes = [
        case.bindfs_driver().inline("data", json!({})),
        volume("links", "emptyDir", json!({})),
    ];
    let links = mount("links", "/links", json!({}));
    let prepare = merged(
        container(&case, "prepare", std::slice::from_ref(&links)),
        json!({"command": ["ln", "-s", "/whole", "/links/link"]}),
    );
    let mounts = [
        links,
        // This one is nested in the volume, though its path does not say so.
        mount("links", "/links/link/covered", json!({"readOnly": true})),
        mount("data", "/a/b/data", json!({})),
        mount("data", "/whole", json!({})),
        mount("data", "/ro/data", json!({"readOnly": true})),
        mount("data", "/part", json!({"subPath": "part"})),
    ];
    let spec = json!({"spec": {"initContainers": [prepare], "containers": [container(&case, "main", &mounts)]}});
    let pod = case.launch("user", NODE1, &volumes, spec).running();
    pod.exec("mv /a/b /a/moved; ln -s /ro /a/b; mv /whole/part /whole/real; ln -s /etc /whole/part; echo own >/whole/real/file");
    // The kernel follows the subPath's folder when it is renamed.
    pod.exec("mv /whole/real /whole/moved; mkdir /whole/real");
    NODE1.run(&format!(
        "cd /srv/node/{}; mv moved aside; ln -s /etc moved",
        case.name
    ));
    NODE1.run(&case.kill_script("user", "data"));
    assert_has(
        &pod.event("VolumeBroken"),
        "works again on the node, but its subPath \"moved\"",
    );
    pod.shows("/ro/data/marker /whole/marker", "here\nhere");
    assert_eq!(pod.exec("ls /whole/covered"), "link");
    assert_has(
        &pod.try_exec("touch /ro/data/new").unwrap_err(),
        "Read-only",
    );
    assert_has(
        &pod.try_exec("cat /part/passwd").unwrap_err(),
        "not connected",
    );

    pod.exec("rm /whole/moved; mv /whole/aside /whole/moved");
    pod.shows("/part/file", "own");
    becomes(|| pod.listed("data")["state"].take(), "Ready");
    pod.delete();
}

#[test]
fn a_container_that_is_due_while_the_mount_is_dead_starts_with_the_new_one() {
    let case = Case::new("heal-start");
    let volumes = [case.bindfs_driver().inline("data", json!({}))];
    let gate = merged(
        container(&case, "gate", &[]),
        json!({"command": ["sh", "-c", "until [ -e /go ]; do sleep 0.1; done"]}),
    );
    let pod = case.launch(
        "user",
        NODE1,
        &volumes,
        json!({"spec": {"initContainers": [gate]}}),
    );
    becomes(|| pod.try_exec_in("gate", "true").is_ok(), true);
    let refuse = format!("/srv/node/{}/refuse", case.name);
    NODE1.run(&format!(
        "touch {refuse}; {}",
        case.kill_script("user", "data")
    ));
    pod.event("cannot be healed yet");
    let _ = pod.try_exec_in("gate", "touch /go");
    becomes(
        || pod.get()["status"]["initContainerStatuses"][0]["ready"].take(),
        true,
    );
    NODE1.run(&format!("rm {refuse}"));
    let pod = pod.running();
    pod.shows("/data/marker", "here");
    pod.delete();
}

#[test]
fn a_volume_is_unhealthy_while_a_process_has_its_dead_working_folder() {
    let case = Case::new("heal-cwd");
    let volumes = [case.bindfs_driver().inline("data", json!({}))];
    let script = "trap exit TERM; (cd /data; touch entered; exec sleep 86400) & echo $! >/dev/shm/pid; while :; do sleep 1; done";
    let container = merged(
        case.container(&volumes),
        json!({"command": ["sh", "-c", script]}),
    );
    let pod = case
        .launch(
            "user",
            NODE1,
            &volumes,
            json!({"spec": {"containers": [container]}}),
        )
        .running();
    pod.shows("/data/entered", "");
    NODE1.run(&case.kill_script("user", "data"));
    pod.event("VolumeHealed");
    let event = pod.event("is still held by process");
    assert!(
        event.starts_with("VolumeBroken") && event.contains(r#"("sleep"). Restart that container"#),
        "{event}"
    );
    pod.shows("/data/marker", "here");
    // A second healing leaves the process on the first mount.
    NODE1.run(&case.kill_script("user", "data"));
    becomes(|| pod.count_events("VolumeHealed"), 2);
    becomes(|| pod.listed("data")["state"].take(), "Broken");
    pod.exec("kill $(cat /dev/shm/pid)");
    becomes(|| pod.listed("data")["state"].take(), "Ready");
    pod.delete();
}
