//! Finds the pods of a claim or of a workload. It reads only pods, so it needs no further rights.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Volume};
use kube::ResourceExt;

/// The name of the claim behind one of the pod's volumes.
pub fn claim_of(pod: &Pod, volume: &Volume) -> Option<String> {
    match &volume.persistent_volume_claim {
        Some(source) => Some(source.claim_name.clone()),
        None => (volume.ephemeral.as_ref()).map(|_| format!("{}-{}", pod.name_any(), volume.name)),
    }
}

pub fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|spec| &spec.volumes).flatten()
}

pub fn claims(pod: &Pod) -> impl Iterator<Item = String> {
    volumes(pod).filter_map(|volume| claim_of(pod, volume))
}

pub fn has_claim(pod: &Pod, claim: &str) -> bool {
    claims(pod).any(|own| own == claim)
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Whether something creates the pod again after an eviction.
pub fn is_managed(pod: &Pod) -> bool {
    pod.owner_references()
        .iter()
        .any(|own| own.controller == Some(true))
}

/// Whether the pod has the claim on a node, or is about to.
pub fn holds_claim(pod: &Pod, claim: &PersistentVolumeClaim) -> bool {
    pod.metadata.namespace == claim.metadata.namespace
        && has_claim(pod, &claim.name_any())
        && is_placed(pod)
        && !has_ended(pod)
}

fn is_placed(pod: &Pod) -> bool {
    node_of(pod).is_some()
}

pub fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|own| own.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

pub fn belongs_to(pod: &Pod, kind: &str, name: &str) -> bool {
    // A Deployment names each of its ReplicaSets after itself and the hash of the pods' template.
    let (kind, name) = match (kind, pod.labels().get("pod-template-hash")) {
        ("Deployment", Some(hash)) => ("ReplicaSet", format!("{name}-{hash}")),
        _ => (kind, name.to_owned()),
    };
    (pod.owner_references().iter()).any(|owner| owner.kind == kind && owner.name == name)
}

/// Orders pods by how likely a person is to ask about them: one that is on a node and not Ready comes first.
pub fn interest(pod: &Pod) -> impl Ord + use<> {
    let status = pod.status.clone().unwrap_or_default();
    let mut conditions = status.conditions.iter().flatten();
    let is_ready = conditions.any(|own| own.type_ == "Ready" && own.status == "True");
    (has_ended(pod), !is_placed(pod), is_ready, pod.name_any())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_belongs_to_its_own_deployment_and_not_to_one_with_a_shorter_name() {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-api-5d", "uid": "1"});
        let metadata = json!({"labels": {"pod-template-hash": "5d"}, "ownerReferences": [owner]});
        let pod = from_value(json!({"metadata": metadata})).unwrap();
        assert!(
            belongs_to(&pod, "Deployment", "web-api")
                && belongs_to(&pod, "ReplicaSet", "web-api-5d")
        );
        assert!(
            !belongs_to(&pod, "Deployment", "web")
                && !belongs_to(&pod, "StatefulSet", "web-api-5d")
        );
    }
}
