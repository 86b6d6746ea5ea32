//! Tests the ready-made driver `flexor/loop`.

use crate::{
    harness::{drivers::claimed, *},
    ready_made::*,
};

/// Gives both nodes the same folder of images, and returns its path.
pub fn share_the_store() -> &'static str {
    static SHARING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (store, _lock) = ("/var/lib/flexor-loop", SHARING.lock());
    for node in NODES {
        node.run(&format!("mkdir -p {store} /srv/shared/loop; mountpoint -q {store} || mount --bind /srv/shared/loop {store}"));
    }
    store
}

#[test]
fn loop_images_grow_move_and_stay_in_their_namespace() {
    let (case, neighbour) = (
        with_driver(Case::new("loop"), "loop"),
        Case::additional("neighbour"),
    );
    let store = share_the_store();
    example(&case, "loop", &[])("touch /data/file");
    assert_passes_check(
        "loop",
        "--static -o size=320Mi --fs-type xfs --grow 320Mi:400Mi",
    );
    assert_passes_check("loop", "--fs-type xfs --grow 320Mi:400Mi");

    let disk = [persistent(
        &case,
        "pv",
        "loop",
        json!({"size": "320Mi"}),
        json!({"csi": {"fsType": "xfs"}}),
    )];
    let first = case.run("first", NODE1, &disk);
    first.exec("echo moved >/data/file");
    crate::disks::grow(&case, &first, &format!("{}-pv", case.name), "640Mi");
    first.delete();
    assert_eq!(
        case.run("second", NODE2, &disk)
            .exec("cat /data/file; [ $(df -m /data | awk 'END { print $2 }') -gt 500 ]"),
        "moved"
    );

    // Two volumes that use the same new image start at the same time.
    let twins = ["a", "b"].map(|name| {
        case.launch(
            name,
            NODE2,
            &[merged(
                inline("loop", json!({"size": "8M", "image": "twins"})),
                json!({"name": name}),
            )],
            json!({}),
        )
    });
    let [a, b] = twins.map(Pod::running);
    a.exec("echo one >/a/file");
    // The first volume's detach waits for the second, but its pod does not.
    case.delete("Pod", &a.name);
    b.shows("/b/file", "one");
    [b, a].into_iter().for_each(Pod::delete);
    NODE2.run(&format!(
        "e2fsck -fn {store}/images/{}/twins.img",
        case.name
    ));

    let scratch = [inline("loop", json!({"size": "8M"}))];
    let [own, other] = [&case, &neighbour].map(|case| case.run("inline", NODE1, &scratch));
    own.exec("echo private >/data/file");
    assert_eq!(other.exec("ls /data"), "lost+found");
    let rival = case.launch("rival", NODE2, &scratch, json!({}));
    rival.event("is attached to node1");
    [own, other].into_iter().for_each(Pod::delete);
    rival.running().shows("/data/file", "private");

    assert_all_refused(
        &neighbour,
        vec![
            (inline("loop", json!({"image": "new"})), "write a size from"),
            (
                merged(
                    inline("loop", json!({"image": "new", "size": "9Mi"})),
                    json!({"csi": {"fsType": "xfs"}}),
                ),
                "from 300Mi",
            ),
            (
                inline(
                    "loop",
                    json!({"image": "new", "size": "9999999999999999999999Ti"}),
                ),
                "write a size from",
            ),
            (
                inline(
                    "loop",
                    json!({"size": "8M", "image": format!("../{}/data", case.name)}),
                ),
                "write lower-case letters",
            ),
            (
                inline(
                    "loop",
                    json!({"size": "8M", "kubernetes.io/pod.namespace": case.name}),
                ),
                "is reserved",
            ),
        ],
    );
    assert_eq!(
        NODE1.list(&format!("{store}/images/{}", neighbour.name)),
        ["data.img"]
    );
    api::delete("Pod", &case.name, "");
    becomes(
        || NODE1.list(&format!("{store}/attached")),
        Vec::<String>::new(),
    );
}

/// Installs `flexor/loop` under another name, with an image folder that the nodes do not share.
fn local_loop(case: &Case) -> drivers::Driver<'_> {
    let read =
        |name| std::fs::read_to_string(repository().join("manifests/drivers").join(name)).unwrap();
    let script = read("loop.sh").replace(
        "on_host=/var/lib/flexor-loop",
        &format!("on_host=/srv/node/{}", case.name),
    );
    let files = [
        ("flexor-loop", script),
        ("flexor-common.sh", read("common.sh")),
    ]
    .map(|(name, script)| json!({"name": name, "source": {"script": script}}));
    let commands = json!({"attach": "flexor-loop attach", "detach": "flexor-loop detach", "expand": "flexor-loop expand"});
    case.declare_commands("loop", commands, json!({"files": files}))
        .ready()
}

#[test]
fn sizes_and_filesystems_may_be_written_in_the_usual_ways() {
    let case = Case::new("loop-sizes");
    let driver = local_loop(&case);
    let sized = |name, size| {
        merged(
            driver.inline(name, json!({"size": size})),
            json!({"csi": {"fsType": "EXT4"}}),
        )
    };
    let attributes = json!({"flexor.dev/driver": driver.name, "size": "0.3Gi"});
    let claim = case.claim_with("pv", attributes, "0.3Gi", json!({"csi": {"fsType": "XFS"}}));
    let pod = case.run(
        "user",
        NODE1,
        &[
            sized("a", "100MB"),
            sized("b", "1e8"),
            claimed("data", &claim),
        ],
    );
    let image_size = |name: &str| {
        NODE1
            .path(&format!("/srv/node/{0}/images/{0}/{name}.img", case.name))
            .metadata()
            .unwrap()
            .len()
    };
    assert!(
        ["a", "b"]
            .map(image_size)
            .iter()
            .all(|size| (100_000_000..101_000_000).contains(size))
    );
    // This is how the API server writes 0.6Gi, which is not a whole number of bytes.
    crate::disks::grow(&case, &pod, &claim, "644245094400m");
    assert!(image_size(&claim) >= 644_245_095 && crate::disks::mebibytes(&pod, "/data") > 500);
    pod.delete();
}

#[test]
fn a_loop_volume_fails_on_a_node_that_does_not_have_its_image() {
    let case = Case::new("loop-away");
    let disk = [claimed(
        "data",
        &case.claim("pv", &local_loop(&case), "8Mi", json!({})),
    )];
    let first = case.run("first", NODE1, &disk);
    first.exec("echo here >/data/file");
    first.delete();
    let moved = case.launch("moved", NODE2, &disk, json!({}));
    moved.event("its data is on node1");
    let images = format!("/srv/node/{0}/images/{0}", case.name);
    assert_eq!(NODE2.list(&images), Vec::<String>::new());

    // Copy the image to node2, as the error message advises. The image that stays on node1 is then
    // out of date.
    let image = format!("{images}/{}-pv.img", case.name);
    std::fs::copy(
        NODE1.path(&image),
        NODE2.path(&format!("/srv/node/{}/copy", case.name)),
    )
    .unwrap();
    NODE2.run(&format!(
        "mkdir -p {images}; mv /srv/node/{}/copy {image}",
        case.name
    ));
    let moved = moved.running();
    moved.shows("/data/file", "here");
    moved.delete();
    case.launch("back", NODE1, &disk, json!({}))
        .event("is an old copy: its data is on node2");
}

#[test]
fn a_reader_and_a_writer_share_a_loop_image_whichever_comes_first() {
    let case = Case::new("loop-reader");
    let driver = local_loop(&case);
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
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
    NODE1.run(&format!(
        "mkdir -p /srv/node/{0}/images/{0}; cd /srv/node/{0}/images/{0}; mkfs.ext4 -q b.img 8M; mkfs.ext4 -q {claim}.img 8M",
        case.name
    ));
    let early = case.run("early", NODE1, &volumes(true));
    let writer = case.run("writer", NODE1, &volumes(false));
    let late = case.run("late", NODE1, &volumes(true));
    writer.exec("echo one >/a/file; echo two >/b/file");
    for reader in [&early, &late] {
        reader.shows("/a/file /b/file", "one\ntwo");
        assert_eq!(
            reader.exec("touch /a/new /b/new 2>&1 | grep -c Read-only"),
            "2"
        );
    }
    api::delete("Pod", &case.name, "");
    [early, writer, late].into_iter().for_each(Pod::delete);
    becomes(|| NODE1.run("losetup --list").contains(&case.name), false);
}
