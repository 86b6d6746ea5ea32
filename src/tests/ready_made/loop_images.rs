//! The static and inline volumes of `flexor/loop`.

use serde_json::json;

use super::{ON_EACH_NODE, SHARED, install};
use crate::tests::{
    cluster::{Cluster, merged},
    kubelet::claimed,
    pod::{Pod, private_cluster},
    waiting::becomes,
};

#[track_caller]
fn wait_until_all_are_detached(cluster: &Cluster) {
    becomes(
        || cluster.nodes[0].list("loop/attached"),
        Vec::<String>::new(),
    );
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
    wait_until_all_are_detached(&cluster);
}

#[test]
fn a_sparse_image_of_an_earlier_release_stays_sparse_when_it_grows() {
    let cluster = private_cluster();
    let (node, driver) = (&cluster.nodes[0], install(&cluster, "loop", ON_EACH_NODE));
    node.run("mkdir -p loop/images/shop; truncate -s 300M loop/images/shop/pv.img");
    let claim = cluster.claim(
        "pv",
        &driver,
        "300Mi",
        json!({"csi": {"fsType": "xfs", "volumeAttributes": {"size": "300Mi"}}}),
    );
    let pod = cluster.run("user", &[claimed("data", &claim)]);
    cluster.grow(&pod, &claim, "600Mi").unwrap();
    let allocated: u64 = node
        .run("du -m loop/images/shop/pv.img | cut -f 1")
        .parse()
        .unwrap();
    assert!(
        pod.mebibytes(&claim) > 500 && allocated < 100,
        "{allocated}"
    );
    pod.delete();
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
    wait_until_all_are_detached(&cluster);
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
fn a_loop_image_grows_and_moves() {
    let cluster = private_cluster();
    let driver = install(&cluster, "loop", SHARED);
    let claim = cluster.claim("pv", &driver, "320Mi", json!({"csi": {"fsType": "xfs"}}));
    let disk = [claimed("data", &claim)];
    let first = cluster.run("first", &disk);
    first.exec("echo moved >data/file");
    cluster.grow(&first, &claim, "640Mi").unwrap();
    first.delete();
    let second = cluster.launch_with(1, "second", &disk, json!({})).running();
    assert_eq!(second.exec("cat data/file"), "moved");
    assert!(second.mebibytes(&claim) > 500);
    second.delete();
    wait_until_all_are_detached(&cluster);
}

#[test]
fn sizes_and_filesystems_may_be_written_in_the_usual_ways() {
    let cluster = private_cluster();
    let driver = install(&cluster, "loop", ON_EACH_NODE);
    let sized = |name, size| {
        merged(
            driver.inline(name, json!({"size": size})),
            json!({"csi": {"fsType": "EXT4"}}),
        )
    };
    // The API server writes 0.3Gi and 0.6Gi so, since they are not whole numbers of bytes.
    let (small, large) = ("322122547200m", "644245094400m");
    let csi = json!({"fsType": "XFS", "volumeAttributes": {"size": "0.3Gi"}});
    let claim = cluster.claim("pv", &driver, small, json!({"csi": csi}));
    let pod = cluster.run(
        "user",
        &[
            sized("a", "100MB"),
            sized("b", "1e8"),
            claimed("data", &claim),
        ],
    );
    let image_size = |name: &str| {
        let image = pod.root.join(format!("loop/images/shop/{name}.img"));
        image.metadata().unwrap().len()
    };
    for name in ["a", "b"] {
        assert!(
            (100_000_000..101_000_000).contains(&image_size(name)),
            "{name}"
        );
    }
    cluster.grow(&pod, &claim, large).unwrap();
    assert!(image_size(&claim) >= 644_245_095 && pod.mebibytes(&claim) > 500);
    pod.delete();
    wait_until_all_are_detached(&cluster);
}
