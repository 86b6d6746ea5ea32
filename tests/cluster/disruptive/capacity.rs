//! Has the real scheduler place a burst of claims by Flexor's figures.

use super::*;
use crate::{harness::claims::*, install::agent_of_node1, ready_made::with_driver};

const CLAIMS: usize = 50;

#[test]
fn a_burst_binds_all_that_fits_and_overfills_no_node() {
    let case = with_driver(Case::exclusive("burst"), "loop");
    let top = format!("/srv/node/{}", case.name);
    let _disks = [(NODE1, 50), (NODE2, 100)].map(|(node, size)| {
        let mount = format!("mkdir -p {top}; mount -t tmpfs -o size={size}M tmpfs {top}");
        Undo::after(node, &mount, &format!("umount {top}"))
    });
    let class = case.class(
        "images",
        "flexor/loop",
        json!({"parameters": {"path": top}}),
    );
    let figures = || {
        NODES.map(|node| {
            flexor_api::free_bytes(&serde_json::from_value(capacity_of(&class, node.name)).unwrap())
                >> 20
        })
    };
    becomes(figures, [49, 98]);
    assert_has(
        &case.shell().run_block("docs/reference/sizes.md", 0, ""),
        &class,
    );

    let as_agent = agent_of_node1();
    let patch = |node: Node, patch| {
        let name = text(&capacity_of(&class, node.name)["metadata"]["name"]);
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
        case.request(&name, &class, "5Mi", json!({}));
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
    let images = || NODES.map(|node| node.list(&format!("{top}/images/_claims")).len());
    becomes(
        || (pending().len(), images(), figures()),
        (CLAIMS - 9 - 19, [9, 19], [4, 3]),
    );
    let left = text(&pending()[0]["metadata"]["name"]);
    assert_has(&case.event(&left, "NoRoom"), "No node has room for 5.0Mi");

    api::delete(CLAIM, &case.name, "");
    api::delete("Pod", &case.name, "");
    becomes(
        || (case.volumes(), images(), figures()),
        (vec![], [0, 0], [49, 98]),
    );
}
