//! What `flexor/local` and `flexor/loop` refuse to provision or to delete.

use serde_json::{Value, json};

use super::{Claim, HOSTNAME, Storage};
use crate::tests::{
    cluster::Cluster,
    kubelet::claimed,
    node::try_run,
    pod::private_cluster,
    ready_made::{ON_EACH_NODE, install},
    waiting::becomes,
};

pub fn storage<'a>(cluster: &'a Cluster, name: &str) -> Storage<'a> {
    let driver = install(cluster, name, ON_EACH_NODE);
    Storage { cluster, driver }
}

impl<'a> Storage<'a> {
    /// Creates a claim on node1, and a class for it alone. `class` is merged into that.
    pub fn claim_of_class(&self, name: &str, class: Value, size: &str) -> Claim<'a> {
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
fn no_class_of_local_can_name_a_folder_for_its_claims_to_delete() {
    let cluster = private_cluster();
    let node = &cluster.nodes[0];
    node.run("mkdir -p volumes/shared");
    let parameters =
        json!({"path": node.root.join("volumes"), "folder": "shared", "adopted": "other"});
    let claim =
        storage(&cluster, "local").claim_of_class("data", json!({"parameters": parameters}), "1Mi");
    claim.event("unknown option");
    becomes(|| claim.selected_node(), Value::Null);
    assert_eq!(node.list("volumes"), ["shared"]);
}

#[test]
fn no_volume_is_made_on_the_root_disk_in_place_of_one_that_is_not_mounted() {
    let cluster = private_cluster();
    let node = &cluster.nodes[0];
    node.run(r#"mkdir store 'known disk' listed loop; mount -t tmpfs tmpfs store; mount --bind store 'known disk'
        printf '# %s\nUUID=1 %s/listed/ ext4 nofail 0 2\n' $PWD/other $PWD >fstab; mount --bind fstab /etc/fstab; mount --bind store loop"#);
    let [local, images] = ["local", "loop"].map(|name| storage(&cluster, name));
    local.bound_in("known disk/volumes");
    let image = images.claim_of_class("image", json!({}), "8Mi");
    image.bind();
    assert_eq!(
        node.run("umount 'known disk' loop; stat -c %a store/volumes"),
        "700"
    );

    let at = |path: &str| json!({"parameters": {"path": node.root.join(path)}});
    let refused = [
        (&local, at("known disk/other")),
        (&local, at("listed/volumes")),
        (&images, json!({})),
    ];
    for (number, (storage, class)) in refused.into_iter().enumerate() {
        let claim = storage.claim_of_class(&format!("new{number}"), class, "8Mi");
        claim.event("mount that disk");
        becomes(|| claim.selected_node(), Value::Null);
    }
    image.release();
    image.event("mount that disk");
    // A node that was upgraded has no memory of the disk.
    node.run("rm disks");
    image.event("mount its disk");
    assert_eq!(node.run("find 'known disk' listed loop -mindepth 1"), "");
    node.run("mount --bind store loop");
    image.wait_until_volume_is_gone();
    assert!(node.list("store/images/_claims").is_empty());
}

#[test]
fn local_closes_a_parent_that_has_only_volumes() {
    let cluster = private_cluster();
    let (node, local) = (&cluster.nodes[0], storage(&cluster, "local"));
    node.run("install -d -m 755 own/lost+found own shared/other shared");
    for name in ["own", "shared"] {
        let class = json!({"parameters": {"path": node.root.join(name)}});
        local.claim_of_class(name, class, "1Mi").bind();
    }
    assert_eq!(node.run("stat -c %a own shared"), "700\n755");
}

#[test]
fn only_root_can_enter_the_parent_folder_of_the_readmes_driver() {
    let cluster = private_cluster();
    let example = include_str!("../../../docs/examples/scratch.yaml").replace("/srv/", "@HOME@/");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&example).unwrap();
    let driver = cluster
        .declare_commands(
            "scratch",
            objects[0]["spec"]["commands"].clone(),
            json!({"topologyKey": HOSTNAME}),
        )
        .ready();
    let storage = Storage {
        cluster: &cluster,
        driver,
    };
    storage.class("scratch", json!({}));
    let (claim, parent) = (storage.bound("data"), storage.driver.home("scratch"));
    let modes = format!("cd '{}'; stat -c %a . {}", parent.display(), claim.volume);
    assert_eq!(cluster.nodes[0].run(&modes), "700\n777");
}

#[test]
fn a_loop_volume_is_detached_and_deleted_on_a_full_disk() {
    for kind in ["ext4", "xfs"] {
        let mut cluster = private_cluster();
        // As by default, the images and Flexor's own files are on one disk.
        cluster.while_agent_is_down(0, |cluster| {
            let script = format!(
                "truncate -s 300M disk.img; mkfs.{kind} -q disk.img; mv node1 old; mkdir node1; mount -o loop disk.img node1
                 cp -a old/. node1; mkdir -p node1/run; mount -t tmpfs tmpfs node1/run"
            );
            try_run(cluster.folder(), &script).unwrap();
        });
        cluster.register_drivers(0);
        let (node, images) = (&cluster.nodes[0], storage(&cluster, "loop"));
        let claim = images.claim_of_class("data", json!({}), "32Mi");
        claim.bind();
        let pod = cluster.run("user", &[claimed("data", &claim.volume)]);
        pod.exec("head -c 20M /dev/urandom >data/file; sync data/file");
        node.run(
            "mkdir filler; cd filler; for size in 1M 4k; do dd if=/dev/zero of=$size bs=$size conv=fsync || sync -f .; done
             while mkdir $((count += 1)); do :; done; while true >$((count += 1)); do [ $count -lt 5000 ] || break; done",
        );
        pod.end();
        becomes(
            || (kind, cluster.api.list("volumeattachments")),
            (kind, vec![]),
        );
        claim.release();
        claim.wait_until_volume_is_gone();
        assert!(node.list("loop/images/_claims").is_empty(), "{kind}");
    }
}

#[test]
fn a_path_may_have_the_claims_names_and_its_volume_outlasts_its_class() {
    let cluster = private_cluster();
    let (node, local) = (&cluster.nodes[0], storage(&cluster, "local"));
    let path = node
        .root
        .join("top/${pvc.metadata.namespace}/${pvc.metadata.name}");
    let class = json!({"parameters": {"path": path}, "mountOptions": ["noexec, nosuid"]});
    let claim = local.claim_of_class("data", class, "1Mi");
    claim.bind();
    let pod = cluster.run("user", &[claimed("data", &claim.volume)]);
    pod.exec("echo mine >data/file");
    assert_eq!(
        node.run(&format!("cat top/shop/data/{}/file", claim.volume)),
        "mine"
    );
    pod.delete();
    claim.release();
    claim.wait_until_volume_is_gone();
    assert!(node.list("top/shop/data").is_empty());
}

#[test]
fn a_claim_that_is_too_small_for_its_filesystem_is_rounded_up_and_reports_its_use() {
    let cluster = private_cluster();
    let class = json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}});
    let claim = storage(&cluster, "loop").claim_of_class("data", class, "100Mi");
    claim.bind();
    let pod = cluster.run("user", &[claimed("data", &claim.volume)]);
    assert!(pod.mebibytes(&claim.volume) > 100);
    let (node, target) = (&cluster.nodes[0], pod.target(&claim.volume));
    let measure = node.volumes.usage(&claim.volume, target.to_str().unwrap());
    let (bytes, _) = node.process.runtime().block_on(measure).unwrap().unwrap();
    assert_eq!(node.volumes.list()[0].used_bytes, Some(bytes.used));
    pod.delete();
}

#[test]
fn a_stage_secret_reaches_the_mount_also_after_the_agents_restart_and_is_followed() {
    let mut cluster = private_cluster();
    let mount = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR"; ln -s "$FLEXOR_SECRETS/key" "$FLEXOR_DIR/key"; cp "$FLEXOR_SECRETS/key" "$FLEXOR_DIR/first""#;
    let class = json!({"parameters": {
        "csi.storage.k8s.io/node-stage-secret-name": "${pvc.name}",
        "csi.storage.k8s.io/node-stage-secret-namespace": "storage",
    }});
    cluster.api.secret("storage/data", json!({"key": "one"}));
    let storage = Storage::with(&cluster, "store", json!({"mount": mount}), json!({}), class);
    let volume = [claimed("data", &storage.bound("data").volume)];
    assert!(
        storage
            .driver
            .read("env-provision")
            .contains("FLEXOR_MOUNT_HAS_SECRET=true")
    );
    let first = cluster.run("first", &volume);
    assert_eq!(first.exec("cat data/first"), "one");
    cluster.restart_agent(0);
    cluster.register_drivers(0);
    cluster.api.secret("storage/data", json!({"key": "two"}));
    first.shows("data/key", "two");
    assert_eq!(cluster.run("second", &volume).exec("cat data/first"), "two");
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
        (
            &local,
            at(&format!("{top}/{{{{ .Values.a }}}}")),
            "1Mi",
            "are expanded",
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
