//! This file reduces a pod to the fields that its volumes need. That matters because a pod's author
//! decides its size, and the agent keeps every pod of its node in memory.

use std::{collections::BTreeSet, fmt::Write};

use flexor_api::LIVE_CSI_DRIVER;

use super::pod::{Pod, Volume};

fn is_live(volume: &Volume) -> bool {
    volume
        .csi
        .as_ref()
        .is_some_and(|csi| csi.driver == LIVE_CSI_DRIVER)
}

/// Returns a copy with only the pod's identity, its `refusal` and its `fsGroupChangePolicy`.
pub fn identity_only(pod: &Pod) -> Pod {
    let (mut identity_only, id) = (
        Pod {
            refusal: pod.refusal.clone(),
            ..Pod::default()
        },
        pod.id(),
    );
    (
        identity_only.metadata.namespace,
        identity_only.metadata.name,
        identity_only.metadata.uid,
    ) = (Some(id.namespace), Some(id.name), Some(id.uid));
    identity_only.spec.security_context.fs_group_change_policy =
        pod.spec.security_context.fs_group_change_policy.clone();
    identity_only
}

pub fn trimmed(mut pod: Pod) -> Pod {
    let live = || pod.spec.volumes.iter().filter(|volume| is_live(volume));
    let attributes =
        live().filter_map(|volume| volume.csi.as_ref()?.volume_attributes.get("sourceVolume"));
    let sources: BTreeSet<String> = attributes.map(|name| name.trim().to_owned()).collect();
    if live().next().is_none() {
        return identity_only(&pod);
    }
    // Nearly every pod has the ServiceAccount's volume, and its downwardAPI source would keep the pod's annotations.
    let may_be_source = |volume: &Volume| {
        let has_files = volume.projected.is_some()
            || volume.secret.is_some()
            || volume.config_map.is_some()
            || volume.downward_api.is_some();
        has_files && !volume.name.starts_with("kube-api-access-")
    };
    pod.spec.volumes.retain(|volume| {
        is_live(volume) || may_be_source(volume) || sources.contains(&volume.name)
    });
    pod.spec.volumes.shrink_to_fit();
    (
        pod.metadata.resource_version,
        pod.metadata.owner_references,
        pod.metadata.finalizers,
    ) = Default::default();
    let has_downward_source = pod.spec.volumes.iter().any(|volume| {
        let mut projections = volume
            .projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten());
        volume.downward_api.is_some()
            || projections.any(|projection| {
                projection
                    .sources_by_kind
                    .iter()
                    .any(|(kind, _)| kind == "downwardAPI")
            })
    });
    if !has_downward_source {
        (pod.metadata.labels, pod.metadata.annotations) = (None, None);
    }
    pod
}

/// Estimates the memory that the pod uses from the length of its `Debug` text. That text contains
/// every string of the pod, and a few words for every field.
pub fn size(pod: &Pod) -> usize {
    struct Counter(usize);
    impl Write for Counter {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0 += text.len();
            Ok(())
        }
    }
    let mut counter = Counter(0);
    // Counting cannot fail.
    let _ = write!(counter, "{pod:?}");
    2 * counter.0
}
