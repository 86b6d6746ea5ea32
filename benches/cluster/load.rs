//! Gives the simulated nodes their volumes, and times new ones. It plays the part of kube-controller-manager.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use flexor_api::{DETACH_FINALIZER, FLEX_CSI_DRIVER, OUT_OF_SERVICE, PersistentVolumeRef};
use kube::ResourceExt;

use crate::{
    changes::Changes,
    harness::{claims::*, *},
    in_parallel, percentile,
    simulation::node_name,
};

pub const ATTACHED_PER_NODE: usize = 10;
const ATTACHMENT: &str = "VolumeAttachment";
const ROUNDS: usize = 60;
const PAUSE: Duration = Duration::from_millis(100);

pub struct Load<'a> {
    pub case: &'a Case,
    pub driver: &'a str,
    pub class: String,
}

fn volume_name(number: usize) -> String {
    format!("pvc-{number:036}")
}

fn attachment(volume: &str, node: &str) -> Value {
    let spec = json!({"attacher": FLEX_CSI_DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}});
    json!({"kind": ATTACHMENT, "metadata": {"name": attachment_name(volume)}, "spec": spec})
}

fn attachment_name(volume: &str) -> String {
    format!("csi-{}", flexor_api::sha256_hex(volume))
}

fn report_in_use(node: usize, count: usize) {
    let handles = (0..count).map(|index| volume_name(node * ATTACHED_PER_NODE + index));
    let in_use =
        Vec::from_iter(handles.map(|own| format!("kubernetes.io/csi/{FLEX_CSI_DRIVER}^{own}")));
    api::patch(
        "Node",
        "",
        &format!("{}/status", node_name(node)),
        json!({"status": {"volumesInUse": in_use}}),
    )
    .unwrap();
}

impl Load<'_> {
    /// Writes the node's claims, volumes and attachments as Flexor leaves them. The controller has to be stopped.
    pub fn fill(&self, node: usize) {
        for number in node * ATTACHED_PER_NODE..(node + 1) * ATTACHED_PER_NODE {
            let (name, claim) = (volume_name(number), format!("data-database-{number}"));
            let spec = merged(claim_spec(&self.class, "1Gi"), json!({"volumeName": name}));
            let made = api::create(
                "default",
                json!({"kind": CLAIM, "metadata": {"name": claim}, "spec": spec}),
            );
            let claim_uid = text(&made.unwrap()["metadata"]["uid"]);
            let annotations = json!({
                "pv.kubernetes.io/provisioned-by": FLEX_CSI_DRIVER,
                "flexor.dev/provisioned-for": format!("default/{claim}"),
                "flexor.dev/last-node": node_name(node),
            });
            let metadata = json!({"name": name, "annotations": annotations, "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer"]});
            let volume = json!({"kind": "PersistentVolume", "metadata": metadata, "spec": {
                "accessModes": spec["accessModes"],
                "capacity": {"storage": "1Gi"},
                "storageClassName": self.class,
                "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {"apiVersion": "v1", "kind": CLAIM, "namespace": "default", "name": claim, "uid": claim_uid},
                "csi": {"driver": FLEX_CSI_DRIVER, "volumeHandle": name, "volumeAttributes": {"flexor.dev/driver": self.driver}},
            }});
            let mark = format!(
                "{}/{claim_uid}",
                text(&api::create("", volume).unwrap()["metadata"]["uid"])
            );
            api::patch(
                "PersistentVolume",
                "",
                &name,
                json!({"metadata": {"annotations": {"flexor.dev/seen-with-claim": mark}}}),
            )
            .unwrap();

            let recorded = PersistentVolumeRef {
                name: name.clone(),
                namespace: Some("default".to_owned()),
                claim: claim.clone(),
                bytes: Some(1 << 30),
                handle: name.clone(),
                driver: self.driver.to_owned(),
                ..Default::default()
            };
            let annotations = json!({"flexor.dev/volume": json!(recorded).to_string(), "flexor.dev/access": "Write"});
            let metadata =
                json!({"metadata": {"annotations": annotations, "finalizers": [DETACH_FINALIZER]}});
            api::create("", merged(attachment(&name, &node_name(node)), metadata)).unwrap();
            let metadata = json!({"device": "/dev/sdb", "readOnly": "false", "access": "Write", "claim": claim, "bytes": "1073741824"});
            let status = json!({"status": {"attached": true, "attachmentMetadata": metadata}});
            api::patch(
                ATTACHMENT,
                "",
                &format!("{}/status", attachment_name(&name)),
                status,
            )
            .unwrap();
        }
        report_in_use(node, ATTACHED_PER_NODE);
    }

    /// Returns the times until a new claim has its PersistentVolume, and until that is attached, and of the first write alone.
    pub fn time_new_volume(&self, node: usize, volumes: &mut Changes) -> [Duration; 3] {
        let name = format!("new-{}", fastrand::u64(..));
        let annotations = json!({"volume.kubernetes.io/storage-provisioner": FLEX_CSI_DRIVER, "volume.kubernetes.io/selected-node": node_name(node)});
        let began = Instant::now();
        let claim = json!({"metadata": {"annotations": annotations}, "spec": claim_spec(&self.class, "1Gi")});
        self.case.create(CLAIM, &name, claim);
        let writing = began.elapsed();
        let volume = volumes
            .next_where(|volume| volume.data["spec"]["claimRef"]["name"] == name)
            .name_any();
        let provisioning = began.elapsed();

        let name = attachment_name(&volume);
        let mut attachments = Changes::of_attachment(&name);
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        api::create("", attachment(&volume, &node_name(node))).unwrap();
        attachments.next_where(|own| own.data["status"]["attached"] == true);
        let attaching = began.elapsed();
        api::delete(ATTACHMENT, "", &name);
        std::thread::sleep(PAUSE);
        [provisioning, attaching, writing]
    }

    /// Returns the medians. Meanwhile, ten Nodes a second report other volumes in use.
    pub fn time_under_churn(&self, nodes: usize) -> [Duration; 3] {
        let mut volumes = Changes::of_volumes();
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    report_in_use(
                        fastrand::usize(..nodes),
                        fastrand::usize(..=ATTACHED_PER_NODE),
                    );
                    std::thread::sleep(PAUSE);
                }
            });
            let times = Vec::from_iter(
                (0..ROUNDS).map(|round| self.time_new_volume(round % nodes, &mut volumes)),
            );
            is_over.store(true, Ordering::Relaxed);
            [0, 1, 2]
                .map(|index| percentile(&Vec::from_iter(times.iter().map(|own| own[index])), 50))
        })
    }

    /// Takes the first nodes out of service. Returns the time until all their volumes are detached, and the times of
    /// the attaches on the next node meanwhile.
    pub fn lose(&self, lost: usize) -> (Duration, Vec<Duration>) {
        let (mut volumes, began) = (Changes::of_volumes(), Instant::now());
        let names = Vec::from_iter(
            (0..lost * ATTACHED_PER_NODE).map(|number| attachment_name(&volume_name(number))),
        );
        std::thread::scope(|scope| {
            let loss = scope.spawn(|| {
                let taint =
                    json!({"spec": {"taints": [{"key": OUT_OF_SERVICE, "effect": "NoExecute"}]}});
                in_parallel(8, lost, |node| {
                    drop(api::patch("Node", "", &node_name(node), taint.clone()).unwrap())
                });
                in_parallel(8, names.len(), |index| {
                    api::delete(ATTACHMENT, "", &names[index])
                });
                for name in &names {
                    while !api::get(ATTACHMENT, "", name).is_null() {
                        std::thread::sleep(PAUSE);
                    }
                }
                began.elapsed()
            });
            let attach =
                || (!loss.is_finished()).then(|| self.time_new_volume(lost, &mut volumes)[1]);
            let attaches = Vec::from_iter(std::iter::from_fn(attach));
            (loss.join().unwrap(), attaches)
        })
    }
}
