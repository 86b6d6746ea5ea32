//! Has the real scheduler and the plugin choose among nodes. `scripts/test three` adds the third one.

use crate::{
    disruptive::{Undo, moves::Schedulable},
    harness::{claims::*, drivers::claimed, plugin::with_plugin, *},
    install::agent_of_node1,
    ready_made::with_driver,
};

const NODES: [Node; 3] = [NODE1, NODE2, NODE3];
const CLAIMS: usize = 50;

/// A class of `flexor/loop` that has a disk of its own on each node.
struct Disks {
    class: String,
    top: String,
    _mounts: [Undo; 3],
}

impl Disks {
    fn new(case: &Case, mebibytes: [u32; 3]) -> Self {
        let top = format!("/srv/node/{}", case.name);
        let _mounts = [0, 1, 2].map(|index| {
            let size = mebibytes[index];
            let mount = format!("mkdir -p {top}; mount -t tmpfs -o size={size}M tmpfs {top}");
            Undo::after(NODES[index], &mount, &format!("umount {top}"))
        });
        let more = json!({"parameters": {"path": top}});
        let class = case.class("images", "flexor/loop", more);
        Self {
            class,
            top,
            _mounts,
        }
    }

    fn free_mebibytes(&self) -> [i64; 3] {
        NODES.map(|node| {
            let figure = serde_json::from_value(capacity_of(&self.class, node.name));
            flexor_api::free_bytes(&figure.unwrap()) >> 20
        })
    }

    fn images(&self) -> [usize; 3] {
        NODES.map(|node| node.list(&format!("{}/images/_claims", self.top)).len())
    }
}

#[test]
fn a_burst_binds_all_that_fits_and_overfills_no_node() {
    let case = with_driver(Case::exclusive("burst"), "loop");
    let disks = Disks::new(&case, [50, 100, 70]);
    let class = &disks.class;
    becomes(|| disks.free_mebibytes(), [49, 98, 68]);
    assert_has(
        &case.shell().run_block("docs/reference/sizes.md", 0, ""),
        class,
    );

    let as_agent = agent_of_node1();
    let patch = |node: Node, patch| {
        let name = text(&capacity_of(class, node.name)["metadata"]["name"]);
        as_agent(
            "PATCH",
            &api::path("CSIStorageCapacity", "flexor-system", &name),
            patch,
        )
    };
    patch(
        NODE1,
        json!({"capacity": "1", "metadata": {"annotations": {"flexor.dev/warning": "a"}}}),
    )
    .unwrap();
    assert_has(
        &patch(NODE2, json!({"capacity": "1"})).unwrap_err(),
        "only its own node's",
    );
    for metadata in [
        json!({"annotations": {"flexor.dev/node": "node2"}}),
        json!({"annotations": {"flexor.dev/measurement": null}}),
        json!({"labels": {"flexor.dev/node": "node2"}}),
    ] {
        assert_has(
            &patch(NODE1, json!({"metadata": metadata})).unwrap_err(),
            "only the figure",
        );
    }

    // The pods only have to be placed, so their image does not exist.
    let container = json!({"name": "main", "image": "absent", "imagePullPolicy": "Never"});
    for name in (0..CLAIMS).map(|number| format!("c{number}")) {
        case.request(&name, class, "5Mi", json!({}));
        case.launch(
            &name,
            NODE1,
            &[claimed("data", &name)],
            json!({"spec": {"nodeName": "", "containers": [container]}}),
        );
    }
    let pending = || {
        Vec::from_iter(
            api::list(CLAIM, &case.name, "")
                .into_iter()
                .filter(|own| own["status"]["phase"] != "Bound"),
        )
    };
    becomes(
        || (pending().len(), disks.images(), disks.free_mebibytes()),
        (CLAIMS - 9 - 19 - 13, [9, 19, 13], [4, 3, 3]),
    );
    let left = text(&pending()[0]["metadata"]["name"]);
    assert_has(&case.event(&left, "NoRoom"), "No node has room for 5.0Mi");

    api::delete(CLAIM, &case.name, "");
    api::delete("Pod", &case.name, "");
    becomes(
        || (case.volumes(), disks.images(), disks.free_mebibytes()),
        (vec![], [0; 3], [49, 98, 68]),
    );
}

#[test]
fn an_evacuation_spreads_pods_by_the_room_that_their_claims_need() {
    let case = with_driver(Case::exclusive("spread"), "loop");
    let _cordon = Schedulable::for_evacuation();
    let disks = Disks::new(&case, [200, 50, 70]);
    becomes(|| disks.free_mebibytes(), [196, 49, 68]);
    // Only node3 has room for both claims of `wide`, and then only node2 has room for `narrow`.
    let claim = claim_spec(&disks.class, "30Mi");
    kubectl("cordon node2 node3");
    case.stateful_set("narrow", &[("data", claim.clone())], json!({}));
    case.stateful_set(
        "wide",
        &[("data", claim.clone()), ("log", claim)],
        json!({}),
    );
    case.pod("narrow-0").exec("echo one >/data/file");
    case.pod("wide-0")
        .exec("echo two >/data/file; echo three >/log/file");
    kubectl("uncordon node2 node3");

    with_plugin("flexor evacuate node1").expect(0);
    let (narrow, wide) = (case.pod("narrow-0"), case.pod("wide-0"));
    assert_eq!(
        (narrow.node, &*narrow.exec("cat /data/file")),
        (NODE2, "one")
    );
    assert_eq!(
        (wide.node, &*wide.exec("cat /data/file /log/file")),
        (NODE3, "two\nthree")
    );
    becomes(|| disks.images(), [0, 1, 2]);

    api::delete("StatefulSet", &case.name, "");
    api::delete(CLAIM, &case.name, "");
    becomes(|| (case.volumes(), disks.images()), (vec![], [0; 3]));
}
