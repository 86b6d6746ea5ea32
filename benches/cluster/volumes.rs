//! Measures the controller with many provisioned volumes at rest. The cluster cannot be used for anything
//! else afterwards.

use std::time::{Duration, Instant};

use crate::{
    claims::install_example,
    harness::{claims::*, *},
    in_parallel, row,
    usage::{leader_usage, stop, writes_including},
};

const VOLUMES: usize = 10_000;
const IDLE_PERIOD: Duration = Duration::from_secs(60);

pub fn run() {
    let case = Case::exclusive("volumes");
    install_example(&case);
    case.request(
        "model",
        &case.class("now", "example/scratch", at_once_on(NODE1)),
        "1Mi",
        json!({}),
    );
    let volume = case.get("PersistentVolume", &case.bound("model"));
    let claim = case.get(CLAIM, "model");
    // It would take an hour to bind so many. They are copies of a real pair, with the status that it gave that.
    stop("kube-controller-manager");
    let copy = |model: &Value, name: &str, more: Value| {
        let kind = text(&model["kind"]);
        let metadata =
            json!({"name": name, "uid": null, "resourceVersion": null, "managedFields": null});
        let created = api::create(
            &case.name,
            merged(merged(model.clone(), json!({"metadata": metadata})), more),
        )
        .unwrap();
        api::patch(
            &kind,
            &case.name,
            &format!("{name}/status"),
            json!({"status": model["status"]}),
        )
        .unwrap();
        created
    };
    in_parallel(8, VOLUMES - 1, |number| {
        let (claim_name, name) = (
            format!("data-database-{number}"),
            format!("pvc-{number:036}"),
        );
        let uid =
            copy(&claim, &claim_name, json!({"spec": {"volumeName": name}}))["metadata"]["uid"]
                .take();
        copy(
            &volume,
            &name,
            json!({"spec": {"claimRef": {"name": claim_name, "uid": uid}, "csi": {"volumeHandle": name}}}),
        );
    });
    let (began, mut new) = (Instant::now(), claim.clone());
    new["metadata"]["annotations"] =
        json!({"volume.kubernetes.io/storage-provisioner": "flex.flexor.dev"});
    let metadata = json!({"name": "new", "uid": null, "resourceVersion": null});
    let new = merged(
        new,
        json!({"metadata": metadata, "spec": {"volumeName": null}}),
    );
    let uid = text(&api::create(&case.name, new).unwrap()["metadata"]["uid"]);
    while api::get("PersistentVolume", "", &format!("pvc-{uid}")).is_null() {
        std::thread::sleep(Duration::from_millis(10));
    }
    row(
        "A new claim right after those, until its PersistentVolume exists",
        format!("{:.0?}", began.elapsed()),
    );
    let measure = |how: &str| {
        std::thread::sleep(Duration::from_secs(10));
        let writes =
            || writes_including(&["persistentvolumes", "persistentvolumeclaims", "configmaps"]);
        let (before, (_, cpu)) = (writes(), leader_usage());
        std::thread::sleep(IDLE_PERIOD);
        let (memory, cpu_after) = leader_usage();
        row(
            format!("{VOLUMES} volumes at rest for {IDLE_PERIOD:?}, {how}"),
            format!(
                "{} API writes, {:.2} s of CPU, peak RSS {memory:.0} MiB",
                writes() - before,
                cpu_after - cpu
            ),
        );
    };
    measure("in the leader that saw them come");
    let old = leader();
    api::delete("Pod", "flexor-system", &old);
    until(leader, |new| !new.is_empty() && *new != old);
    measure("in a new leader that lists them");
}
