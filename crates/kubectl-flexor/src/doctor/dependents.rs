//! Finds what would stop working if Flexor were uninstalled. It does no I/O.

use flexor_api::{FLEX_CSI_DRIVER, FlexDriver, LIVE_CSI_DRIVER, owner_of};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Volume};
use kube::ResourceExt;

use super::report::Findings;
use crate::{pods, storage::Storage};

pub fn find(pods: &[Pod], drivers: &[FlexDriver], storage: &Storage, found: &mut Findings) {
    let has_driver = |volume: &&PersistentVolume| {
        let mut sources = volume.spec.iter().flat_map(|spec| &spec.flex_volume);
        sources.any(|flex| owner_of(drivers, &flex.driver).is_some())
    };
    let volumes = || {
        storage
            .volumes
            .iter()
            .chain(storage.native_volumes.iter().filter(has_driver))
    };
    let claims = volumes().filter_map(|own| own.spec.as_ref()?.claim_ref.as_ref());
    let claims = std::collections::BTreeSet::from_iter(
        claims.map(|claim| (claim.namespace.clone(), claim.name.clone())),
    );
    for pod in pods {
        let is_flexors = |volume: &Volume| {
            let claim = pods::claim_of(pod, volume);
            volume
                .csi
                .as_ref()
                .is_some_and(|csi| [FLEX_CSI_DRIVER, LIVE_CSI_DRIVER].contains(&&*csi.driver))
                || volume
                    .flex_volume
                    .as_ref()
                    .is_some_and(|flex| owner_of(drivers, &flex.driver).is_some())
                || claim.is_some() && claims.contains(&(pod.namespace(), claim))
        };
        if !pods::has_ended(pod) && pods::volumes(pod).any(is_flexors) {
            let object = format!(
                "pod/{}/{}",
                pod.namespace().unwrap_or_default(),
                pod.name_any()
            );
            found.error(
                object,
                "It has a volume that only Flexor can update and unmount",
                "Delete it, or take the volume out of its workload",
            );
        }
    }
    for volume in volumes() {
        let object = format!("persistentvolume/{}", volume.name_any());
        match volume
            .spec
            .as_ref()
            .and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref())
        {
            Some("Delete") => found.error(
                object,
                "Only Flexor can delete its storage",
                "Delete its claim, or set its reclaim policy to Retain to keep the data",
            ),
            _ => found.warning(
                object,
                "Its data stays, but no pod can mount it without Flexor",
                "Copy the data that you need first",
            ),
        }
    }
    for attachment in &storage.attachments {
        found.error(
            format!("volumeattachment/{}", attachment.name_any()),
            "Only Flexor can detach it",
            "Delete its pods, and wait until it has gone",
        );
    }
    for class in &storage.classes {
        found.warning(
            format!("storageclass/{}", class.name_any()),
            "Its new claims would stay Pending",
            "Delete it",
        );
    }
    for driver in drivers {
        found.error(
            format!("flexdriver/{}", driver.name_any()),
            "Only Flexor can remove it from the nodes",
            "After the rest, run kubectl delete flexdrivers --all",
        );
    }
}
