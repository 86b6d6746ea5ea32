//! Kills the agent with SIGKILL at each step of an operation. The agent in the test image counts
//! down a number in a file at every step, and dies at zero.

use std::fs;

use super::*;
use crate::{csi, harness::grpc::proto::NodePublishVolumeRequest, live::app_and_db};

pub const COUNTDOWN: &str = "/run/flexor-fail-point";
const LIVE: &str = "projected.flexor.dev";

pub struct FailPoint;

impl FailPoint {
    /// Makes the agent on node1 die after this many steps.
    pub fn set(steps: usize) -> Self {
        fs::write(NODE1.path(COUNTDOWN), steps.to_string()).unwrap();
        Self
    }

    /// Returns the name of the step at which the agent died, if it died.
    pub fn killed_at(self) -> Option<String> {
        NODE1
            .read(COUNTDOWN)?
            .strip_prefix("killed: ")
            .map(str::to_owned)
    }
}

impl Drop for FailPoint {
    fn drop(&mut self) {
        fs::remove_file(NODE1.path(COUNTDOWN)).unwrap();
    }
}

/// Runs a whole life cycle with a kill after 0 steps, then after 1, and so on, until a run ends
/// without a kill. Returns the names of the steps.
pub fn at_every_step(mut life_cycle: impl FnMut(usize)) -> String {
    let kill = |steps| {
        let fail_point = FailPoint::set(steps);
        life_cycle(steps);
        fail_point.killed_at()
    };
    let steps: Vec<String> = (0..).map_while(kill).collect();
    NODE1.wait_for_agent();
    steps.join(", ")
}

/// Retries a call until it succeeds, as the kubelet does.
#[track_caller]
fn retry_until_ok(
    call: fn(Node, &str, &NodePublishVolumeRequest) -> Result<(), tonic::Status>,
    driver: &str,
    request: &NodePublishVolumeRequest,
) {
    becomes(
        || call(NODE1, driver, request).map_err(|status| status.to_string()),
        Ok(()),
    );
}

#[test]
fn a_flex_volume_is_finished_or_undone_after_a_kill_at_any_step() {
    let case = Case::exclusive("steps");
    let (driver, pod) = (case.install("disk", "", DISK), case.run("host", NODE1, &[]));
    let request = grpc::request(
        &pod,
        "cut",
        json!({"flexor.dev/driver": driver.name, "size": "8M"}),
    );
    let is_clean = || {
        assert_eq!(
            (
                NODE1.traces(&format!("{}/", pod.uid)),
                NODE1.list("/var/lib/flexor/inline")
            ),
            (vec![], vec![])
        );
        assert_eq!(
            NODE1.run(&format!("losetup -j {}", driver.home("cut.img").display()))
                + &driver.read("cut.img.node"),
            ""
        );
    };
    // Each life cycle finds the data that the previous one wrote, which proves that no kill caused
    // a second format.
    let log = NODE1.path(&format!("{}/log", request.target_path));
    let steps = at_every_step(|step| {
        retry_until_ok(grpc::publish, csi::FLEX, &request);
        assert_eq!(
            (
                fs::read(&log).unwrap_or_default().len(),
                NODE1.mounts(&request.target_path).len()
            ),
            (step, 1)
        );
        fs::write(&log, vec![0; step + 1]).unwrap();
        retry_until_ok(grpc::unpublish, csi::FLEX, &request);
        is_clean();
    });
    [
        "attach",
        "mountdevice",
        "bound",
        "target cleared",
        "unmountdevice",
        "detach",
    ]
    .iter()
    .for_each(|step| assert_has(&steps, step));

    // Now unpublish after the kill instead of retrying, as if the pod were deleted. Each run starts
    // with a blank disk, so that formatting is one of the steps.
    for steps in 0.. {
        fs::remove_file(driver.home("cut.img")).ok();
        let fail_point = FailPoint::set(steps);
        let outcome = until(
            || grpc::publish(NODE1, csi::FLEX, &request),
            |outcome| outcome.is_ok() || NODE1.read(COUNTDOWN).unwrap().starts_with("killed"),
        );
        drop(fail_point);
        retry_until_ok(grpc::unpublish, csi::FLEX, &request);
        is_clean();
        if outcome.is_ok() {
            break;
        }
    }
    NODE1.wait_for_agent();
}

#[test]
fn a_live_volume_is_whole_after_a_kill_at_any_step() {
    let case = Case::exclusive("live-steps");
    let [source, config] = app_and_db(&case, json!({}));
    // The pod's own live volume has no sources, because its updates would count as steps too.
    let anchor = live("anchor", "projected", json!({"sources": []}), json!({}));
    let pod = case.run("host", NODE1, &[&anchor[..], &[source]].concat());
    let request = NodePublishVolumeRequest {
        readonly: true,
        ..grpc::request(&pod, "cut", config["csi"]["volumeAttributes"].clone())
    };
    let read = |file| NODE1.read(&format!("{}/{file}", request.target_path));
    let steps = at_every_step(|step| {
        retry_until_ok(grpc::publish, LIVE, &request);
        case.edit("ConfigMap", "app", json!({"color": step.to_string()}));
        becomes(
            || (read("password").unwrap(), read("color").unwrap()),
            ("first".to_owned(), step.to_string()),
        );
        retry_until_ok(grpc::unpublish, LIVE, &request);
        assert_eq!(
            (
                NODE1.traces(&request.target_path),
                NODE1.path(&request.target_path).exists()
            ),
            (vec![], false)
        );
    });
    [
        "recorded",
        "staged",
        "swapped",
        "projected",
        "target cleared",
    ]
    .iter()
    .for_each(|step| assert_has(&steps, step));
}

#[test]
fn the_kubelet_sees_a_whole_driver_after_a_kill_at_any_step() {
    let case = Case::exclusive("install-steps");
    let versions = ["# one", "# two"].map(|version| script(version, BIND));
    let steps = at_every_step(|step| {
        let on_node1 =
            json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}}});
        let driver = case.declare(&format!("d{step}"), &versions[0], on_node1);
        let installed = || {
            NODE1
                .read(&driver.file_on(NODE1))
                .inspect(|found| assert!(versions.contains(found)))
        };
        for version in &versions {
            driver.edit(json!({"source": {"script": version}}));
            becomes(installed, Some(version.clone()));
            driver.reports("Probed");
        }
        case.delete("FlexDriver", &driver.resource);
        let left = format!(
            "find /var/lib/flexor/drivers /var/lib/flexor/installed /var/lib/flexor/serving {} -name '*{}*' || :",
            NODE1.plugin_folder,
            driver.folder()
        );
        becomes(|| NODE1.run(&left), "");
    });
    [
        "stored",
        "init",
        "installation recorded",
        "driver staged",
        "driver removed",
    ]
    .iter()
    .for_each(|step| assert_has(&steps, step));
}

#[test]
fn an_attachment_is_made_and_undone_after_a_kill_at_any_step() {
    let case = Case::exclusive("attach-steps");
    let driver = case.install("disk", "", DISK);
    let volume = case.claim("pv", &driver, "8Mi", json!({}));
    let steps = at_every_step(|_| {
        let spec = json!({"attacher": csi::FLEX, "nodeName": "node1", "source": {"persistentVolumeName": volume}});
        case.create("VolumeAttachment", &volume, json!({"spec": spec}));
        let status = until(
            || case.get("VolumeAttachment", &volume)["status"].take(),
            |status| status["attached"] == true,
        );
        assert_has(&text(&status["attachmentMetadata"]["device"]), "/dev/loop");
        case.delete("VolumeAttachment", &volume);
        crate::disks::wait_until_released(&driver, &volume);
    });
    ["attach", "detach"]
        .iter()
        .for_each(|step| assert_has(&steps, step));
}
