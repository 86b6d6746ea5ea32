//! What `flexor/local` and `flexor/loop` refuse to provision or to delete.

use serde_json::{Value, json};

use super::{Claim, Storage};
use crate::tests::{
    cluster::Cluster,
    pod::private_cluster,
    ready_made::{ON_EACH_NODE, install},
};

fn storage<'a>(cluster: &'a Cluster, name: &str) -> Storage<'a> {
    let driver = install(cluster, name, ON_EACH_NODE);
    Storage { cluster, driver }
}

impl<'a> Storage<'a> {
    /// Creates a claim on node1, and a class for it alone. `class` is merged into that.
    fn claim_of_class(&self, name: &str, class: Value, size: &str) -> Claim<'a> {
        self.class(name, class);
        let spec = json!({"storageClassName": name, "resources": {"requests": {"storage": size}}});
        self.claim(name, "node1", json!({"spec": spec}))
    }

    /// Returns a bound claim of `flexor/local`, beneath this folder of node1.
    fn bound_in(&self, folder: &str) -> Claim<'a> {
        let path = self.cluster.nodes[0].root.join(folder);
        let claim = self.claim_of_class("data", json!({"parameters": {"path": path}}), "1Mi");
        claim.bind();
        claim
    }
}

#[test]
fn local_deletes_nothing_behind_a_symlink_or_a_mount() {
    let cluster = private_cluster();
    let (claim, node) = (
        storage(&cluster, "local").bound_in("a b"),
        &cluster.nodes[0],
    );
    let folder = format!("'a b/{}'", claim.volume);
    node.run(&format!(
        "mkdir outside {folder}/inner; touch outside/precious; ln -s $PWD/outside {folder}/link
         mount --bind outside {folder}/inner"
    ));
    claim.release();
    claim.event("something is mounted");
    node.run(&format!("umount {folder}/inner"));
    claim.wait_until_volume_is_gone();
    assert_eq!(
        (node.list("a b"), node.list("outside")),
        (vec![], vec!["precious".to_owned()])
    );
}

#[test]
fn local_deletes_a_folder_on_its_own_disk_only_when_that_is_there_and_free() {
    let cluster = private_cluster();
    let node = &cluster.nodes[0];
    node.run("mkdir store disk backup; mount -t tmpfs tmpfs store; mount --bind store disk");
    let claim = storage(&cluster, "local").bound_in("disk/volumes");
    node.run(&format!(
        "mount --bind disk/volumes/{} backup",
        claim.volume
    ));
    claim.release();
    claim.event(&format!("unmount {}/backup", node.root.display()));
    node.run("umount disk backup");
    claim.event("mount that disk");
    node.run("mount --bind store disk");
    claim.wait_until_volume_is_gone();
    assert!(node.list("store/volumes").is_empty());
}

#[test]
fn a_class_or_a_size_that_cannot_work_is_refused() {
    let cluster = private_cluster();
    let [local, images] = ["local", "loop"].map(|name| storage(&cluster, name));
    let top = cluster.folder().display();
    let at = |path: &str| json!({"parameters": {"path": path}});
    let with_option =
        json!({"parameters": {"path": format!("{top}/a")}, "mountOptions": ["uid=7"]});
    let named = json!({"parameters": {"image": "one"}});
    let faults = [
        (
            &local,
            at("target/relative"),
            "1Mi",
            "write an absolute path",
        ),
        (
            &local,
            at(&format!("{top}/a/../b")),
            "1Mi",
            "write an absolute path",
        ),
        (&local, with_option, "1Mi", "a folder takes only"),
        (&images, json!({}), "2Ti", "write a size from 1Mi to 1Ti"),
        (&images, named, "8Mi", "remove the parameter image"),
    ];
    for (number, (storage, class, size, cause)) in faults.into_iter().enumerate() {
        let claim = storage.claim_of_class(&format!("bad{number}"), class, size);
        claim.event(cause);
        cluster.delete(&claim.path);
    }
    assert_eq!(cluster.api.list("persistentvolumes"), Vec::<Value>::new());
}
