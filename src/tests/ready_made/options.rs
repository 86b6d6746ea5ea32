//! The volumes that `flexor/glusterfs` and `flexor/block` refuse, with no server and no disk.

use serde_json::json;

use super::{ON_EACH_NODE, install, persistent};
use crate::tests::{cluster::merged, pod::private_cluster};

#[test]
fn glusterfs_takes_only_plain_names() {
    let cluster = private_cluster();
    let driver = install(&cluster, "glusterfs", ON_EACH_NODE);
    let with = |name, more| {
        let options = merged(json!({"servers": "127.0.0.2", "volume": "media"}), more);
        persistent(&cluster, name, &driver, options, json!({}))
    };
    cluster.assert_all_refused(
        "shop",
        &[
            (driver.inline("data", json!({})), "closed to inline volumes"),
            (
                with("typo", json!({"server": "x"})),
                "unknown option 'server'",
            ),
            (
                with("inject", json!({"servers": "127.0.0.2,-ox"})),
                "write host names",
            ),
            (
                with("expand", json!({"volume": "$(id)"})),
                "write the name of a GlusterFS volume",
            ),
        ],
    );
}

#[test]
fn block_takes_one_identity_that_is_no_path_and_no_pattern() {
    let cluster = private_cluster();
    let driver = install(&cluster, "block", ON_EACH_NODE);
    let with = |name, options| persistent(&cluster, name, &driver, options, json!({}));
    cluster.assert_all_refused(
        "shop",
        &[
            (with("none", json!({})), "set exactly one of"),
            (
                with("two", json!({"gcePD": "a", "lun": "1"})),
                "set exactly one of",
            ),
            (
                with("path", json!({"gcePD": "x/../../../absent"})),
                "write letters, digits",
            ),
            (with("pattern", json!({"wwns": "*", "lun": "2"})), "in hex"),
        ],
    );
}
