//! A claim whose request is lowered while its volume grows.

use super::*;

impl Claim<'_> {
    fn request(&self, size: &str) {
        let spec = json!({"resources": {"requests": {"storage": size}}});
        self.cluster.api.apply(&self.path, json!({"spec": spec}));
    }

    fn sizes(&self) -> [Value; 2] {
        [&self.volume()["spec"], &self.get()["status"]]
            .map(|own| own["capacity"]["storage"].clone())
    }
}

fn growing(cluster: &Cluster, timeout: u32) -> (Storage<'_>, Claim<'_>) {
    let expand = COMMAND.replace("@WORK@", r#"echo "$FLEXOR_SIZE" >>sizes"#);
    let spec = json!({"timeoutSeconds": timeout});
    let storage = Storage::with(cluster, "store", json!({"expand": expand}), spec, json!({}));
    let claim = storage.bound("data");
    let status = json!({"phase": "Bound", "capacity": {"storage": "1Mi"}});
    cluster.api.apply(&claim.path, json!({"status": status}));
    (storage, claim)
}

#[test]
fn the_volume_gets_the_size_that_a_running_or_timed_out_command_was_given() {
    for timeout in [100, 2] {
        let cluster = Cluster::start();
        let (storage, claim) = growing(&cluster, timeout);
        storage.set("hold-expand", true);
        claim.request("8Mi");
        becomes(
            || claim.get()["status"]["allocatedResources"]["storage"].take(),
            "8Mi",
        );
        if timeout == 2 {
            claim.event("did not finish");
        }
        claim.request("2Mi");
        storage.settle();
        storage.set("hold-expand", false);
        becomes(|| claim.sizes(), ["8Mi"; 2]);
        assert!(
            storage
                .driver
                .read("sizes")
                .lines()
                .all(|size| size == "8388608")
        );
    }
}

#[test]
fn a_request_that_the_driver_has_refused_can_be_lowered() {
    let cluster = Cluster::start();
    let (storage, claim) = growing(&cluster, 100);
    storage
        .driver
        .edit(json!({"commands": {"expand": r#"[ "$FLEXOR_SIZE" -lt 5000000 ]"#}}));
    storage.driver.reports("Probed");
    claim.request("8Mi");
    claim.event("VolumeResizeFailed");
    claim.request("2Mi");
    becomes(|| claim.sizes(), ["2Mi"; 2]);
}
