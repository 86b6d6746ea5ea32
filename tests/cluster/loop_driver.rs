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
fn loop_images_grow_and_move() {
    let case = with_driver(Case::new("loop"), "loop");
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
