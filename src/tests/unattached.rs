//! Volumes of `mount.flexor.dev`: what the agent does in place of the controller, and what keeps `delete` from a mount.

use flexor_api::{
    FLEX_CSI_DRIVER, FlexUse, FlexUseSpec, HOSTNAME_LABEL, LAST_NODE_ANNOTATION, MOUNT_CSI_DRIVER,
    OUT_OF_SERVICE, SEEN_ANNOTATION,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    driver::Driver,
    kubelet::{claimed, read_only},
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, line_with, until},
};

fn on_node1(csi_driver: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "In", "values": ["node1"]}]});
    json!({"csi": {"driver": csi_driver}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}})
}

fn share() -> Value {
    json!({"csi": {"driver": MOUNT_CSI_DRIVER}, "accessModes": ["ReadWriteMany"]})
}

/// Each volume is a folder of the driver's home. Each command saves its variables.
fn folder_driver(cluster: &Cluster, more: Value) -> Driver {
    let begin = r#"cd @HOME@; echo "$NODE\t$0" >>calls; env | sort >"env-$0""#;
    let mut commands = merged(
        json!({"provision": "true", "mount": r#"mkdir -p $FLEXOR_VOLUME; mount --bind $FLEXOR_VOLUME "$FLEXOR_DIR""#, "delete": "rm -rf $FLEXOR_VOLUME"}),
        more,
    );
    for text in commands.as_object_mut().unwrap().values_mut() {
        *text = format!("{begin}; {}", text.as_str().unwrap()).into();
    }
    cluster
        .declare_commands("folders", commands, json!({}))
        .ready()
}

/// A bound volume, as the provisioner leaves it.
struct Provisioned<'a>(&'a Cluster, &'a str);

impl<'a> Provisioned<'a> {
    fn new(cluster: &'a Cluster, name: &'a str, driver: &Driver, spec: Value) -> Self {
        let own = Self(cluster, name);
        cluster.claim(
            name,
            driver,
            "8Mi",
            merged(spec, json!({"csi": {"volumeHandle": name}})),
        );
        let claim = cluster
            .api
            .get(&format!("persistentvolumeclaims/shop/{name}"));
        let home = (!own.get()["spec"]["nodeAffinity"].is_null()).then_some("node1");
        own.edit(json!({
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": FLEX_CSI_DRIVER, "flexor.dev/provisioned-for": format!("shop/{name}"), "flexor.dev/home-node": home}},
            "spec": {"claimRef": {"uid": claim["metadata"]["uid"]}, "persistentVolumeReclaimPolicy": "Delete"},
        }));
        until(
            || own.get()["metadata"].take(),
            |own| {
                own["annotations"][SEEN_ANNOTATION].is_string() && own["finalizers"][0].is_string()
            },
        );
        own
    }

    fn get(&self) -> Value {
        self.0.api.get(&format!("persistentvolumes/{}", self.1))
    }

    fn edit(&self, patch: Value) {
        self.0
            .api
            .apply(&format!("persistentvolumes/{}", self.1), patch);
    }

    fn run_on(&self, node: usize) -> Pod {
        let name = format!("{}-{}", self.1, fastrand::u32(..));
        (self
            .0
            .launch_with(node, &name, &[claimed("data", self.1)], json!({})))
        .running()
    }

    /// Kubernetes does this under a mount if the pod was deleted by force.
    fn release(&self) {
        self.0
            .delete(&format!("persistentvolumeclaims/shop/{}", self.1));
        self.edit(json!({"status": {"phase": "Released"}}));
    }

    /// Returns once a later volume has come and gone, so the controller has seen this one's state.
    fn assert_stays(&self, driver: &Driver) {
        let other = Provisioned::new(self.0, "other", driver, on_node1(MOUNT_CSI_DRIVER));
        other.release();
        becomes(|| other.get(), Value::Null);
        assert!(self.get().is_object() && driver.home(self.1).exists());
    }
}

fn users(cluster: &Cluster) -> Vec<Value> {
    let all = cluster.api.list("flexuses").into_iter();
    all.map(|mut own| own["spec"]["node"].take()).collect()
}

fn record_use(cluster: &Cluster, node: &str, volume: &str) {
    let [node, volume, handle] = [node, volume, volume].map(str::to_owned);
    let record = FlexUse::from(FlexUseSpec {
        node,
        volume,
        handle,
    });
    cluster
        .api
        .apply(&format!("flexuses/{}", record.name_any()), json!(record));
}

#[test]
fn the_first_pod_attaches_a_disk_and_the_last_detaches_it_with_no_controller() {
    let mut cluster = private_cluster();
    let driver = cluster.install_disk("disk", "");
    let xfs = merged(
        on_node1(MOUNT_CSI_DRIVER),
        json!({"csi": {"fsType": "xfs"}}),
    );
    let claim = cluster.claim("pv", &driver, "320Mi", xfs);
    cluster.fuse().set(0);
    let writer = cluster.run("writer", &[claimed("data", &claim)]);
    let reader = cluster.run("reader", &[read_only(claimed("data", &claim))]);
    writer.exec("echo shared >data/file");
    cluster.restart_agent(0);
    writer.delete();
    reader.shows("data/file", "shared");
    assert_eq!(
        ["attach", "detach"].map(|call| driver.calls_of(call).len()),
        [1, 0]
    );
    reader.delete();
    assert_eq!(driver.calls_of("detach").len(), 1);
    cluster.wait_until_released(&driver, &claim);
    assert_eq!(cluster.api.list("volumeattachments"), Vec::<Value>::new());

    cluster.restart_controller();
    let pod = cluster.run("again", &[claimed("data", &claim)]);
    cluster.grow(&pod, &claim, "640Mi").unwrap();
    assert!(pod.mebibytes(&claim) > 500);
    // The kubelet's own record is enough to detach.
    cluster.while_agent_is_down(0, |cluster| {
        drop(cluster.nodes[0].run("rm */volumes/*.json */devices/*.json"))
    });
    pod.delete();
    cluster.wait_until_released(&driver, &claim);
    becomes(|| users(&cluster), Vec::<Value>::new());
}

#[test]
fn commands_see_the_same_variables_with_and_without_the_attach_step() {
    let cluster = private_cluster();
    let driver = folder_driver(
        &cluster,
        json!({"attach": "true", "detach": "true", "unmount": r#"umount "$FLEXOR_DIR""#}),
    );
    let [attached, unattached] = [FLEX_CSI_DRIVER, MOUNT_CSI_DRIVER].map(|csi_driver| {
        let spec = merged(on_node1(csi_driver), json!({"mountOptions": ["noatime"]}));
        let claim = cluster.claim("pv", &driver, "8Mi", spec);
        let seen = [(); 2].map(|()| {
            let detaches = driver.calls_of("detach").len();
            let pod = cluster.run("reader", &[read_only(claimed("data", &claim))]);
            becomes(
                || {
                    cluster.api.get("persistentvolumes/pv")["metadata"]["annotations"]
                        [LAST_NODE_ANNOTATION]
                        .take()
                },
                "node1",
            );
            pod.delete();
            becomes(
                || {
                    (
                        driver.calls_of("detach").len(),
                        cluster.api.list("volumeattachments"),
                    )
                },
                (detaches + 1, vec![]),
            );
            ["attach", "mount", "unmount", "detach"].map(|verb| {
                let all = driver.read(&format!("env-{verb}"));
                // Paths have a pod's UID or a hash in them.
                let own = all
                    .lines()
                    .filter(|line| line.starts_with(['F', 'O']) && !line.contains("=/"));
                Vec::from_iter(own).join(" ")
            })
        });
        cluster.delete("persistentvolumes/pv");
        seen
    });
    assert_eq!(attached, unattached);
    for part in [
        "CLAIM=pv",
        "SIZE=8388608",
        "READ_ONLY=false",
        "LAST_NODE=node1",
    ] {
        assert_has(&unattached[1][0], part);
    }
}

#[test]
fn a_volume_that_nothing_would_keep_to_one_node_is_refused() {
    let cluster = private_cluster();
    let (plain, disk) = (
        cluster.install("share", ""),
        cluster.install_disk("disk", ""),
    );
    let one_writer = merged(share(), json!({"accessModes": ["ReadWriteOnce"]}));
    let both = merged(
        share(),
        json!({"accessModes": ["ReadWriteMany", "ReadWriteOnce"]}),
    );
    let claims = [
        ("a", &plain, one_writer),
        ("b", &disk, share()),
        ("c", &plain, both),
    ]
    .map(|(name, driver, spec)| cluster.claim(name, driver, "8Mi", spec));
    cluster.api.apply(
        "persistentvolumeclaims/shop/c",
        json!({"spec": {"accessModes": ["ReadWriteOnce"]}}),
    );
    let mut refusals =
        Vec::from(claims.map(|claim| (claimed("data", &claim), "csi.driver: flex.flexor.dev")));
    let inline = merged(
        plain.inline("data", json!({})),
        json!({"csi": {"driver": MOUNT_CSI_DRIVER}}),
    );
    refusals.push((inline, "serves PersistentVolumes only"));
    cluster.assert_all_refused("shop", &refusals);
    assert!(plain.calls_of("mount").is_empty() && disk.calls_of("attach").is_empty());
}

#[test]
fn the_claims_modes_and_the_stage_secret_reach_the_mount() {
    let cluster = private_cluster();
    let mount =
        r#"mkdir -p data; cp "$FLEXOR_SECRETS/token" data; mount --bind data "$FLEXOR_DIR""#;
    let driver = folder_driver(&cluster, json!({"mount": mount}));
    cluster.api.secret("login", json!({"token": "hunter2"}));
    let more = json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"], "csi": {"nodeStageSecretRef": {"namespace": "shop", "name": "login"}}});
    cluster.claim(
        "pv",
        &driver,
        "8Mi",
        merged(on_node1(MOUNT_CSI_DRIVER), more),
    );
    cluster.api.apply(
        "persistentvolumeclaims/shop/pv",
        json!({"spec": {"accessModes": ["ReadOnlyMany"]}}),
    );
    let pod = cluster.run("user", &[claimed("data", "pv")]);
    pod.shows("data/token", "hunter2");
    assert_has(&pod.try_exec("touch data/new").unwrap_err(), "Read-only");
    pod.delete();
}

#[test]
fn a_node_local_volume_is_deleted_only_after_its_last_mount() {
    let cluster = private_cluster();
    let driver = folder_driver(&cluster, json!({}));
    let volume = Provisioned::new(&cluster, "pv", &driver, on_node1(MOUNT_CSI_DRIVER));
    let pod = volume.run_on(0);
    pod.exec("echo precious >data/file");
    // Another node's word about this disk holds nothing back.
    record_use(&cluster, "ghost", "pv");
    cluster.api.apply(
        "nodes/twin",
        json!({"metadata": {"labels": {HOSTNAME_LABEL: "node1"}}}),
    );
    record_use(&cluster, "twin", "pv");
    volume.release();
    line_with(
        || cluster.api.events(|own| own["name"] == "pv"),
        "still mounted at",
    );
    cluster
        .launch("late", &[claimed("data", "pv")])
        .event("claim has been deleted");
    pod.shows("data/file", "precious");
    assert!(volume.get()["metadata"]["annotations"][LAST_NODE_ANNOTATION].is_null());
    pod.delete();
    becomes(
        || (volume.get(), users(&cluster)),
        (Value::Null, vec![json!("twin")]),
    );
    assert!(!driver.home("pv").exists());
}

#[test]
fn a_share_is_recorded_before_its_mount_and_deleted_after_the_last_record() {
    let mut cluster = private_cluster();
    let driver = folder_driver(&cluster, json!({}));
    let volume = Provisioned::new(&cluster, "pv", &driver, share());
    cluster.api.refuse("flexuses");
    let pod = cluster.launch_with(1, "user", &[claimed("data", "pv")], json!({}));
    pod.event("until this node has recorded that");
    assert!(driver.calls_of("mount").is_empty());
    let before = cluster.api.back_up();
    cluster.api.refuse(None);
    let pod = pod.running();
    volume.run_on(0).delete();
    becomes(|| users(&cluster), ["node2"]);

    cluster.api.restore_only(before, &["flexuses"]);
    cluster.api.restart();
    becomes(|| users(&cluster), ["node2"]);
    volume.release();
    volume.assert_stays(&driver);
    // The unmount finds the API server away, and the agent that made it does not live to say so.
    cluster.api.refuse("flexuses");
    pod.delete();
    cluster.while_agent_is_down(1, |cluster| cluster.api.refuse(None));
    becomes(|| cluster.api.get("persistentvolumes/pv"), Value::Null);
    assert!(!driver.home("pv").exists());
}

#[test]
fn a_record_that_the_controllers_cache_lacks_still_keeps_a_share() {
    let cluster = private_cluster();
    let driver = folder_driver(&cluster, json!({}));
    let volume = Provisioned::new(&cluster, "pv", &driver, share());
    cluster
        .api
        .restore_only(cluster.api.back_up(), &["flexuses"]);
    let pod = volume.run_on(1);
    volume.release();
    volume.assert_stays(&driver);
    cluster.api.restart();
    pod.delete();
    becomes(|| volume.get(), Value::Null);
}

#[test]
fn a_lost_nodes_record_keeps_a_share_until_that_node_is_out_of_service() {
    let cluster = private_cluster();
    let driver = folder_driver(&cluster, json!({}));
    let volume = Provisioned::new(&cluster, "pv", &driver, share());
    volume.run_on(0).delete();
    record_use(&cluster, "lost", "pv");
    volume.release();
    volume.assert_stays(&driver);
    cluster.api.apply("nodes/lost", json!({}));
    volume.assert_stays(&driver);
    cluster.api.apply(
        "nodes/lost",
        json!({"spec": {"taints": [{"key": OUT_OF_SERVICE, "effect": "NoExecute"}]}}),
    );
    becomes(|| (volume.get(), users(&cluster)), (Value::Null, vec![]));
}
