//! What `flexor/loop` reserves, and what a folder reports as its own use. The virtual machine's tests have the quotas.

use super::{
    capacity::{figures, install_csi_driver},
    ready_made::storage,
    *,
};
use crate::{
    host::mount::Usage,
    tests::{
        kubelet::claimed,
        pod::{Pod, private_cluster},
    },
};

/// Mounts a filesystem of 250Mi on node1, and returns a class that keeps its volumes there.
fn on_small_disk(cluster: &Cluster, parameters: Value) -> Value {
    let node = &cluster.nodes[0];
    node.run(
        "[ -d 'my disk' ] || { mkdir 'my disk'; mount -t tmpfs -o size=250M tmpfs 'my disk'; }",
    );
    install_csi_driver(cluster);
    json!({"parameters": merged(json!({"path": node.root.join("my disk/volumes")}), parameters)})
}

fn allocated_mebibytes(claim: &Claim) -> u64 {
    let du = format!(
        "du -m 'my disk/volumes/images/_claims/{}.img' | cut -f 1",
        claim.volume
    );
    claim.cluster.nodes[0].run(&du).parse().unwrap()
}

fn run(claim: &Claim) -> Pod {
    claim.bind();
    claim.cluster.run(
        &format!("user-{}", claim.uid),
        &[claimed("data", &claim.volume)],
    )
}

fn usage(claim: &Claim, pod: &Pod) -> Option<Usage> {
    let (node, target) = (&claim.cluster.nodes[0], pod.target(&claim.volume));
    let measure = node.volumes.usage(&claim.volume, target.to_str().unwrap());
    Some(node.process.runtime().block_on(measure).unwrap()?.0)
}

fn request(claim: &Claim, old: &str, size: &str) {
    let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}, "status": {"phase": "Bound", "capacity": {"storage": old}}});
    claim.cluster.api.apply(&claim.path, patch);
}

#[test]
fn an_image_keeps_its_space_and_can_use_it_on_a_full_disk() {
    let cluster = private_cluster();
    let (node, images) = (&cluster.nodes[0], storage(&cluster, "loop"));
    let class = on_small_disk(&cluster, json!({}));
    let refused = images.claim_of_class("large", class.clone(), "10Gi");
    refused.event("has no room for 10.0Gi more, but only for 245.0Mi");
    becomes(|| refused.selected_node(), Value::Null);

    let claim = images.claim_of_class("data", class, "100Mi");
    let pod = run(&claim);
    assert_eq!(allocated_mebibytes(&claim), 100);
    becomes(
        || {
            figures(&cluster, "data")
                .get("node1")
                .map(|bytes| bytes >> 20)
        },
        Some(145),
    );
    pod.exec("fstrim data/");
    becomes(|| allocated_mebibytes(&claim), 100);
    request(&claim, "100Mi", "1Gi");
    claim.event("has no room for 924.0Mi more");
    request(&claim, "100Mi", "120Mi");
    becomes(|| allocated_mebibytes(&claim), 120);

    node.run("! cat /dev/zero >'my disk/filler'");
    pod.exec("head -c 80M /dev/urandom >data/file; sync data/file");
    pod.delete();
    claim.release();
    claim.wait_until_volume_is_gone();
}

#[test]
fn sparse_images_give_space_back_and_their_pods_are_warned_before_the_disk_fills() {
    let cluster = private_cluster();
    let (node, images) = (&cluster.nodes[0], storage(&cluster, "loop"));
    let class = on_small_disk(&cluster, json!({"sparse": " True"}));
    let claim = images.claim_of_class("data", class.clone(), "1Gi");
    let pod = run(&claim);
    pod.exec("head -c 100M /dev/urandom >data/file; sync data/file");
    let before = allocated_mebibytes(&claim);
    pod.exec("rm data/file; sync -f data/");
    until(|| allocated_mebibytes(&claim), |now| now + 90 < before);
    until(|| usage(&claim, &pod), Option::is_some);

    // Any task of the driver has its classes measured at once.
    let measure = |name| images.claim_of_class(name, class.clone(), "8Mi");
    node.run(
        "fallocate -l $(($(df --output=avail -m 'my disk' | tail -n 1) - 20))M 'my disk/filler'",
    );
    let second = measure("second");
    second.bind();
    assert_has(
        &pod.event("StorageWarning"),
        "my disk/volumes/images is nearly full",
    );
    node.run("! cat /dev/zero >>'my disk/filler'");
    measure("third").event("is nearly full, and has no room for a new volume");
    pod.event("is full, so writes fail");
    assert!(
        pod.try_exec("head -c 20M /dev/urandom >data/file; sync data/file")
            .is_err()
    );
    pod.delete();
    node.run("! cat /dev/zero >>'my disk/filler'");
    let waiting = cluster.launch("waiting", &[claimed("data", &second.volume)]);
    waiting.event("is full: free some space there");
    node.run("rm 'my disk/filler'");
    waiting.running().delete();
    cluster
        .run("again", &[claimed("data", &claim.volume)])
        .delete();
}

#[test]
fn a_folder_reports_its_own_use_and_gets_an_event_over_its_size() {
    let cluster = private_cluster();
    let (node, local) = (&cluster.nodes[0], storage(&cluster, "local"));
    let class = on_small_disk(&cluster, json!({}));
    // With no quota, nothing is reserved.
    let [small, large] = [("small", "4Mi"), ("large", "10Gi")]
        .map(|(name, size)| local.claim_of_class(name, class.clone(), size));
    large.wait_for_volume();
    small.wait_for_volume();
    node.run(&format!(
        "cd 'my disk/volumes'; head -c 9M /dev/zero >{}/file; head -c 30M /dev/zero >{}/file",
        small.volume, large.volume
    ));
    let [first, second] = [&small, &large].map(run);
    let mebibytes = |claim, pod| {
        usage(claim, pod).map(|own| [own.total, own.used, own.available].map(|bytes| bytes >> 20))
    };
    becomes(
        || [mebibytes(&small, &first), mebibytes(&large, &second)],
        [Some([4, 9, 0]), Some([10240, 30, 211])],
    );
    assert!(
        node.volumes
            .list()
            .iter()
            .any(|own| own.used_bytes == Some(9 << 20))
    );
    small.event("VolumeOverSize: The claim holds 9.0Mi, and its size is 4.0Mi");
    request(&small, "4Mi", "20Mi");
    becomes(|| mebibytes(&small, &first), Some([20, 9, 11]));
    assert!(!large.events().concat().contains("OverSize"));

    node.run("fallocate -l 208M 'my disk/filler'");
    local
        .claim_of_class("late", class, "1Mi")
        .event("is nearly full");
    becomes(|| figures(&cluster, "late").get("node1").copied(), Some(0));
    first.event("StorageWarning");
    [first, second].iter().for_each(Pod::delete);
}

#[test]
fn a_shares_subfolder_does_not_report_the_whole_share() {
    let cluster = private_cluster();
    let mount = r#"bindfs "@HOME@/store/$FLEXOR_VOLUME@$NODE" "$FLEXOR_DIR""#;
    let storage = Storage::with(
        &cluster,
        "store",
        json!({"mount": mount}),
        json!({}),
        json!({}),
    );
    let claim = storage.claim("data", "node1", json!({}));
    let pod = run(&claim);
    assert!(usage(&claim, &pod).is_none());
    pod.delete();
}
