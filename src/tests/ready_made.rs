//! The drivers in `manifests/drivers`, where they need no server. The cluster tests run their examples.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    driver::Driver,
    kubelet::claimed,
    node::NAMESPACE,
    pod::{Pod, private_cluster},
    waiting::becomes,
};

/// Each node keeps the driver's data in its own folder.
const ON_EACH_NODE: &str = "$FLEXOR_NODE";
/// Both nodes keep it in the first one's folder.
const SHARED: &str = "node1";

/// Installs `flexor/NAME` as it is shipped, but as `example/NAME`. Its data goes to `NAME` in a node's folder, and not to
/// the machine's `/var/lib`.
fn install(cluster: &Cluster, name: &str, node: &str) -> Driver {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/drivers");
    let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap();
    let store = format!("{}/{node}/", cluster.folder().display());
    for file in ["common.sh".to_owned(), format!("{name}.sh")] {
        let script = read(&file).replace("/var/lib/flexor-", &store);
        assert!(!script.contains("/var/lib"));
        let path = format!("configmaps/{NAMESPACE}/flexor-driver-scripts");
        cluster.api.apply(&path, json!({"data": {file: script}}));
    }
    let all: Vec<Value> = serde_saphyr::from_multiple(&read("drivers.yaml")).unwrap();
    let shipped = all
        .iter()
        .find(|own| own["spec"]["driver"] == format!("flexor/{name}"));
    let spec = merged(
        shipped.unwrap()["spec"].clone(),
        json!({"driver": format!("example/{name}")}),
    );
    cluster
        .api
        .apply(&format!("flexdrivers/{name}"), json!({"spec": spec}));
    Driver::new(cluster, name).ready()
}

#[test]
fn two_volumes_may_start_at_once_with_one_new_loop_image() {
    let cluster = private_cluster();
    let driver = install(&cluster, "loop", SHARED);
    let launch = |name| {
        cluster.launch(
            name,
            &[driver.inline(name, json!({"size": "8M", "image": "twins"}))],
        )
    };
    let [a, b] = ["a", "b"].map(launch).map(Pod::running);
    a.exec("echo one >a/file");
    // The first volume's detach waits for the second, but its pod does not.
    a.end();
    b.shows("b/file", "one");
    [b, a].iter().for_each(Pod::delete);
    cluster.nodes[0].run("e2fsck -fn loop/images/shop/twins.img");
    becomes(
        || cluster.nodes[0].list("loop/attached"),
        Vec::<String>::new(),
    );
}

#[test]
fn a_loop_image_stays_in_its_namespace_and_on_one_node_at_a_time() {
    let cluster = private_cluster();
    let driver = install(&cluster, "loop", SHARED);
    let inline = |options| driver.inline("data", options);
    let scratch = [inline(json!({"size": "8M"}))];
    let [own, other] = ["shop/inline", "neighbour/inline"].map(|name| cluster.run(name, &scratch));
    own.exec("echo private >data/file");
    assert_eq!(other.exec("ls data"), "lost+found");
    let rival = cluster.launch_with(1, "rival", &scratch, json!({}));
    rival.event("is attached to node1");
    [own, other].iter().for_each(Pod::delete);
    let rival = rival.running();
    rival.shows("data/file", "private");

    let xfs = json!({"csi": {"fsType": "xfs"}});
    cluster.assert_all_refused(
        "neighbour",
        &[
            (inline(json!({"image": "new"})), "write a size from"),
            (
                merged(inline(json!({"image": "new", "size": "9Mi"})), xfs),
                "from 300Mi",
            ),
            (
                inline(json!({"image": "new", "size": "9999999999999999999999Ti"})),
                "write a size from",
            ),
            (
                inline(json!({"size": "8M", "image": "../shop/data"})),
                "write lower-case letters",
            ),
            (
                inline(json!({"size": "8M", "kubernetes.io/pod.namespace": "shop"})),
                "is reserved",
            ),
        ],
    );
    assert_eq!(cluster.nodes[0].list("loop/images/neighbour"), ["data.img"]);
    rival.delete();
    becomes(
        || cluster.nodes[0].list("loop/attached"),
        Vec::<String>::new(),
    );
}

#[test]
fn a_loop_volume_fails_on_a_node_that_does_not_have_its_image() {
    let cluster = private_cluster();
    let disk = [claimed(
        "data",
        &cluster.claim(
            "pv",
            &install(&cluster, "loop", ON_EACH_NODE),
            "8Mi",
            json!({}),
        ),
    )];
    let first = cluster.run("first", &disk);
    first.exec("echo here >data/file");
    first.delete();
    let moved = cluster.launch_with(1, "moved", &disk, json!({}));
    moved.event("its data is on node1");
    let node2 = &cluster.nodes[1];
    assert_eq!(node2.list("loop/images/shop"), Vec::<String>::new());

    // Copy the image to node2, as the error message advises. The image that stays on node1 is then
    // out of date.
    node2.run("mkdir -p loop/images/shop; cp ../node1/loop/images/shop/pv.img copy; mv copy loop/images/shop/pv.img");
    let moved = moved.running();
    moved.shows("data/file", "here");
    moved.delete();
    cluster
        .launch("back", &disk)
        .event("is an old copy: its data is on node2");
}

#[test]
fn a_reader_and_a_writer_share_a_loop_image_whichever_comes_first() {
    let cluster = private_cluster();
    let driver = install(&cluster, "loop", ON_EACH_NODE);
    let claim = cluster.claim("pv", &driver, "8Mi", json!({}));
    let volumes = |read_only: bool| {
        [
            merged(
                claimed("a", &claim),
                json!({"persistentVolumeClaim": {"readOnly": read_only}}),
            ),
            merged(
                driver.inline("b", json!({"size": "8M"})),
                json!({"csi": {"readOnly": read_only}}),
            ),
        ]
    };
    cluster.nodes[0].run("mkdir -p loop/images/shop; cd loop/images/shop; mkfs.ext4 -q b.img 8M; mkfs.ext4 -q pv.img 8M");
    let early = cluster.run("early", &volumes(true));
    let writer = cluster.run("writer", &volumes(false));
    let late = cluster.run("late", &volumes(true));
    writer.exec("echo one >a/file; echo two >b/file");
    for reader in [&early, &late] {
        reader.shows("a/file b/file", "one\ntwo");
        assert_eq!(
            reader.exec("touch a/new b/new 2>&1 | grep -c Read-only"),
            "2"
        );
    }
    let pods = [early, writer, late];
    pods.iter().for_each(Pod::terminate);
    pods.iter().for_each(Pod::delete);
    becomes(
        || {
            cluster.nodes[0]
                .run("for image in loop/images/shop/*.img; do losetup --associated $image; done")
        },
        "",
    );
}

#[test]
fn git_refuses_options_that_could_run_a_program_or_leave_the_volume() {
    let cluster = private_cluster();
    let driver = install(&cluster, "git", ON_EACH_NODE);
    let with = |more| {
        driver.inline(
            "data",
            merged(json!({"repository": "git://127.0.0.1:1/site.git"}), more),
        )
    };
    let from = |repository: &str| with(json!({"repository": repository}));
    cluster.assert_all_refused(
        "shop",
        &[
            (with(json!({"repository": null})), "write an https://"),
            (from("ext::sh -c id"), "write an https://"),
            (from("file:///srv/site.git"), "write an https://"),
            (from("git@-oProxyCommand=id:a"), "write an https://"),
            (
                from("https://me:pw@127.0.0.1:1/a"),
                "in the volume's Secret",
            ),
            (with(json!({"revision": "--orphan=x"})), "write a branch"),
            (with(json!({"directory": "a/../../b"})), "no '..'"),
        ],
    );
    assert_eq!(cluster.nodes[0].list("git"), Vec::<String>::new());
}
