//! These tests need a node with a kernel of its own. `scripts/test vm` runs them one at a time, with
//! the release image, on a lab whose second node is a virtual machine.

mod copies;
mod disks;
mod healing;
mod kernel;
mod lvm;
mod moves;
mod power_cuts;
mod share_drivers;
mod shares;
mod sizes;

use crate::{
    disruptive::Undo,
    harness::{drivers::*, node::VM, *},
};

/// A disk that is plugged into the machine, and unplugged when this value is dropped.
struct Disk {
    serial: String,
}

impl Disk {
    fn plug(case: &Case, name: &str, size: &str, bus: &str) -> Self {
        let serial = format!("{}-{name}", case.name);
        lab(&["plug", VM.name, &serial, size, bus]);
        Self { serial }
    }

    /// Creates a claim that `flexor/block` serves from this disk. OpenStack's disks are QEMU's, so
    /// udev gives them the same links.
    fn claim(&self, case: &Case, size: &str, fs_type: &str) -> String {
        let attributes =
            json!({"flexor.dev/driver": "flexor/block", "cinderVolumeID": self.serial});
        let name = self.serial.rsplit('-').next().unwrap();
        case.claim_with(name, attributes, size, json!({"csi": {"fsType": fs_type}}))
    }

    /// Returns the device that udev's link for this disk leads to.
    fn device(&self) -> String {
        let link = format!(
            "readlink -e /dev/disk/by-id/*[-_]{} | head -n 1",
            self.serial
        );
        until(|| VM.run(&link), |device| !device.is_empty())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // The test may have unplugged it already.
        let _ = try_lab(&["unplug", VM.name, &self.serial]);
    }
}

/// Installs a driver that mounts a folder of the machine's own disk with bindfs.
fn fuse_driver(case: &Case) -> Driver<'_> {
    let branches = format!(
        r#"mount) mkdir -p /srv/{0}; try bindfs /srv/{0} "$2"; ok ;;"#,
        case.name
    );
    case.install("fuse", &branches, BIND)
}

/// Waits until nothing of the claim is left on the machine, and it is no longer attached.
#[track_caller]
fn wait_until_detached(claim: &str) {
    let attachments = || {
        let all = api::list("VolumeAttachment", "", "");
        all.into_iter()
            .filter(|attachment| attachment["spec"]["source"]["persistentVolumeName"] == claim)
            .collect::<Vec<_>>()
    };
    becomes(attachments, Vec::<Value>::new());
    becomes(|| VM.traces(claim), Vec::<String>::new());
}
