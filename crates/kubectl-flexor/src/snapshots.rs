//! Finds the snapshots whose data is on one node's own disk.

use flexor_api::{FLEX_CSI_DRIVERS, HOME_NODE_ANNOTATION, read_snapshot_handle};
use kube::api::{ApiResource, GroupVersionKind};
use serde_json::Value;

use crate::{cluster::Cluster, error::Error};

pub struct LocalSnapshot {
    /// Its kind, name and namespace, as they are printed.
    pub object: String,
    pub node: String,
}

/// A cluster without the snapshot CRDs has none.
pub async fn list(cluster: &Cluster) -> Result<Vec<LocalSnapshot>, Error> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "snapshot.storage.k8s.io",
        "v1",
        "VolumeSnapshotContent",
    ));
    match cluster.list_as::<Value>(&kind, None).await {
        Err(Error::NotInstalled(_)) => Ok(vec![]),
        contents => Ok(contents?.iter().filter_map(local_snapshot).collect()),
    }
}

fn local_snapshot(content: &Value) -> Option<LocalSnapshot> {
    let spec = &content["spec"];
    let handle = content["status"]["snapshotHandle"]
        .as_str()
        .or(spec["source"]["snapshotHandle"].as_str())?;
    let stored: Value = read_snapshot_handle(handle)
        .filter(|_| FLEX_CSI_DRIVERS.iter().any(|own| spec["driver"] == *own))?;
    let [name, namespace] = ["name", "namespace"]
        .map(|key| spec["volumeSnapshotRef"][key].as_str().unwrap_or_default());
    Some(LocalSnapshot {
        object: format!("volumesnapshot/{name} in {namespace}"),
        node: (stored["volume"]["metadata"]["annotations"][HOME_NODE_ANNOTATION].as_str()?)
            .to_owned(),
    })
}
