//! Volumes with no attach step: which ones may do without it, and the record that stands in for a VolumeAttachment.

use k8s_openapi::api::core::v1::PersistentVolumeSpec;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NODE_LABEL, NOT_FOR_BACKUP_LABEL, hostname_of, node_label, sha256_hex};

/// The label of a FlexUse that has [`handle_label`] of its volume.
pub const HANDLE_LABEL: &str = "flexor.dev/handle";

/// Why Kubernetes need not keep a volume to one node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unattached {
    /// Its affinity does that.
    NodeLocal,
    /// Any number of nodes may write to it.
    Share,
}

impl Unattached {
    /// Returns `None` for a volume that needs its VolumeAttachment.
    pub fn of(
        volume: &PersistentVolumeSpec,
        claimed_modes: &[String],
        driver_attaches: bool,
    ) -> Option<Self> {
        let is_share = !driver_attaches && claimed_modes.iter().any(|own| own == "ReadWriteMany");
        (hostname_of(volume).map(|_| Self::NodeLocal)).or(is_share.then_some(Self::Share))
    }
}

/// Which node has which volume.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexUse",
    derive = "PartialEq",
    category = "flexor",
    doc = "Says that a node may have a volume of mount.flexor.dev mounted. The node's agent creates and deletes it, and the volume's delete waits for it.",
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#,
    printcolumn = r#"{"name": "Volume", "type": "string", "jsonPath": ".spec.volume"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct FlexUseSpec {
    /// The node.
    #[schemars(length(max = 253))]
    pub node: String,
    /// The PersistentVolume's name.
    #[schemars(length(max = 253))]
    pub volume: String,
    /// Its volumeHandle.
    #[schemars(length(max = 4096))]
    pub handle: String,
}

pub fn handle_label(handle: &str) -> String {
    sha256_hex(handle)[..32].to_owned()
}

impl From<FlexUseSpec> for FlexUse {
    /// The admission policy wants this name, so that no node can take the name of another's record.
    fn from(spec: FlexUseSpec) -> Self {
        let hash = handle_label(&spec.handle);
        let labels = [
            (NODE_LABEL, node_label(&spec.node)),
            (HANDLE_LABEL, hash.clone()),
            (NOT_FOR_BACKUP_LABEL, "true".to_owned()),
        ];
        let mut record = Self::new(&format!("{hash}.{}", spec.node), spec);
        (record.labels_mut()).extend(labels.map(|(key, value)| (key.to_owned(), value)));
        record
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{Unattached::*, *};
    use crate::HOSTNAME_LABEL;

    #[test]
    fn only_one_hostname_or_many_writers_of_a_share_need_no_attachment() {
        let term = |key, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": "In", "values": values}]});
        let host = |values| term(HOSTNAME_LABEL, values);
        for (terms, mode, attaches, expected) in [
            (
                json!([host(&["a"])]),
                "ReadWriteOnce",
                true,
                Some(NodeLocal),
            ),
            (json!([host(&["a", "b"])]), "ReadWriteOnce", false, None),
            (
                json!([host(&["a"]), host(&["b"])]),
                "ReadWriteOnce",
                false,
                None,
            ),
            (
                json!([term("zone", &["a"])]),
                "ReadWriteOncePod",
                false,
                None,
            ),
            (
                json!([term("zone", &["a"])]),
                "ReadWriteMany",
                false,
                Some(Share),
            ),
            (json!([]), "ReadWriteMany", true, None),
            (json!([]), "ReadOnlyMany", false, None),
        ] {
            let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
            let found = Unattached::of(&from_value(spec).unwrap(), &[mode.into()], attaches);
            assert_eq!(found, expected, "{terms} {mode}");
        }
    }
}
