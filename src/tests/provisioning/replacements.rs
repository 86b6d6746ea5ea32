//! The replacement of a PersistentVolume under its claim.

use flexor_api::{MOUNT_CSI_DRIVER, Replacement};
use kube::ResourceExt;

use super::*;

/// A bound volume of another provisioner, and the record that asks to replace it.
struct Foreign<'a> {
    cluster: &'a Cluster,
    path: String,
    record: String,
    wanted: Replacement,
}

impl<'a> Foreign<'a> {
    fn new(cluster: &'a Cluster, name: &str) -> Self {
        let path = format!("persistentvolumes/{name}");
        let claim = cluster.api.apply(
            &format!("persistentvolumeclaims/shop/{name}"),
            json!({"spec": {"volumeName": name}}),
        );
        let old = cluster.api.apply(&path, json!({
            "metadata": {"finalizers": ["kubernetes.io/pv-protection"], "labels": {"team": "shop"}},
            "spec": {
                "hostPath": {"path": "/data"},
                "claimRef": {"namespace": "shop", "name": name, "uid": claim["metadata"]["uid"]},
                "persistentVolumeReclaimPolicy": "Delete",
            },
            "status": {"phase": "Bound"},
        }));
        let mut wanted = Replacement::of(&serde_json::from_value(old).unwrap());
        let spec = wanted.volume.spec.as_mut().unwrap();
        (spec.host_path, spec.csi) = (
            None,
            serde_json::from_value(json!({"driver": MOUNT_CSI_DRIVER, "volumeHandle": name}))
                .unwrap(),
        );
        let record = format!("configmaps/flexor-system/{}", wanted.to_record().name_any());
        Self {
            cluster,
            path,
            record,
            wanted,
        }
    }

    fn ask(&self) {
        self.cluster
            .api
            .apply(&self.record, json!(self.wanted.to_record()));
    }

    fn volume(&self) -> Value {
        self.cluster.api.get(&self.path)
    }

    #[track_caller]
    fn fails_with(&self, cause: &str) {
        let failure = || self.cluster.api.get(&self.record)["data"]["failure"].to_string();
        until(failure, |text| text.contains(cause));
    }

    /// Binds the new volume as Kubernetes would, and returns whether the record has gone.
    fn is_finished(&self) -> bool {
        let volume = self.volume();
        if volume["spec"]["csi"].is_object() && volume["status"].is_null() {
            self.cluster
                .api
                .apply(&self.path, json!({"status": {"phase": "Bound"}}));
        }
        self.cluster.api.get(&self.record).is_null()
    }
}

#[test]
fn any_leader_finishes_a_replacement_and_the_old_volume_never_goes_with_the_policy_delete() {
    let cluster = Cluster::start();
    let mut steps = 0;
    loop {
        let name = format!("pv{steps}");
        let (foreign, fuse) = (Foreign::new(&cluster, &name), cluster.fuse());
        fuse.set(steps);
        foreign.ask();
        until(
            || foreign.is_finished() || fuse.has_blown(),
            |has_ended| *has_ended,
        );
        let (now, has_blown) = (foreign.volume(), fuse.has_blown());
        if now["metadata"]["deletionTimestamp"].is_string() {
            assert_eq!(now["spec"]["persistentVolumeReclaimPolicy"], "Retain");
        }
        cluster.restart_controller();
        becomes(|| foreign.is_finished(), true);
        let new = foreign.volume();
        assert_eq!(
            (&new["spec"], &new["metadata"]["labels"]["team"]),
            (&json!(foreign.wanted.volume.spec), &json!("shop"))
        );
        let claim = cluster
            .api
            .get(&format!("persistentvolumeclaims/shop/{name}"));
        assert_eq!(
            claim["metadata"]["annotations"]["flexor.dev/volume-replaced"],
            new["metadata"]["uid"]
        );
        if !has_blown {
            break assert!(steps >= 16, "{steps}");
        }
        steps += 1;
    }
}

#[test]
fn a_volume_that_has_changed_or_gone_since_the_request_is_left_alone() {
    let cluster = Cluster::start();
    let [released, gone, recreated] = ["a", "b", "c"].map(|name| Foreign::new(&cluster, name));
    let before = cluster
        .api
        .apply(&released.path, json!({"status": {"phase": "Released"}}));
    for foreign in [&gone, &recreated] {
        cluster
            .api
            .apply(&foreign.path, json!({"metadata": {"finalizers": null}}));
        cluster.delete(&foreign.path);
    }
    let other = cluster.api.apply(
        &recreated.path,
        json!({"spec": {"hostPath": {"path": "/other"}}}),
    );
    let attached = Foreign::new(&cluster, "d");
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": "node1", "source": {"persistentVolumeName": "d"}});
    cluster
        .api
        .apply("volumeattachments/va", json!({"spec": spec}));
    until(
        || cluster.api.get("volumeattachments/va")["status"].take(),
        Value::is_object,
    );
    let in_use = attached.volume();
    for (foreign, cause, expected) in [
        (attached, "a pod has taken", in_use),
        (released, "has changed", before),
        (gone, "has changed", Value::Null),
        (recreated, "created the PersistentVolume again", other),
    ] {
        foreign.ask();
        foreign.fails_with(cause);
        assert_eq!(foreign.volume(), expected);
    }
}
