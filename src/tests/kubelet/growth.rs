//! The growth of a claim, up to the call that the kubelet makes for it.

use flexor_api::Amount;
use serde_json::json;

use super::sockets::{connect, message};
use crate::{
    csi::messages::{CapacityRange, NodeExpandVolumeRequest},
    tests::{cluster::Cluster, pod::Pod, waiting::until},
};

impl Cluster {
    /// Asks for a larger size. Once the controller hands the claim over, this tries the node's part one time.
    #[track_caller]
    pub fn grow(&self, pod: &Pod, claim: &str, size: &str) -> Result<(), String> {
        let path = format!("persistentvolumeclaims/shop/{claim}");
        let requests = json!({"requests": {"storage": size}});
        self.api
            .apply(&path, json!({"spec": {"resources": requests}}));
        until(
            || self.api.get(&path)["status"].take(),
            |status| status["allocatedResourceStatuses"]["storage"] == "NodeResizePending",
        );
        let volume = self.api.get(&format!("persistentvolumes/{claim}"))["spec"].take();
        assert_eq!(volume["capacity"]["storage"], size);
        let request = NodeExpandVolumeRequest {
            volume_id: volume["csi"]["volumeHandle"].as_str().unwrap().to_owned(),
            volume_path: pod.target(claim).display().to_string(),
            capacity_range: Some(CapacityRange {
                required_bytes: size.parse::<Amount>().unwrap().units(),
            }),
        };
        self.kubelets.process.runtime().block_on(async {
            let mut client = connect(&pod.root, volume["csi"]["driver"].as_str().unwrap()).await?;
            client.node_expand_volume(request).await.map_err(message)
        })?;
        let done = json!({"capacity": {"storage": size}, "allocatedResourceStatuses": null, "conditions": null});
        self.api.apply(&path, json!({"status": done}));
        Ok(())
    }
}

impl Pod {
    /// The size of a volume's filesystem. A PersistentVolume goes by its own name here.
    pub fn mebibytes(&self, volume: &str) -> u64 {
        let found = rustix::fs::statvfs(self.target(volume)).unwrap();
        (found.f_blocks * found.f_frsize).div_ceil(1 << 20)
    }
}
