//! Rebuilds lost records from the node. A rebuilt record is enough to remove its volume, and is
//! kept in memory only.

use super::kubelet_volume_data::{belongs_to_another_driver, kubelet_volume_data};
use crate::{
    cluster::pod::PodId,
    state::{
        layout::Target,
        volume::{Phase, Publication},
    },
    volumes::{backend::Backends, context::Context, flex, request::Plugin},
};

pub fn rebuild_all(cx: &Context, backends: &Backends) {
    let is_unknown = |target: &Target| cx.table.get::<Publication>(&target.path).is_none();
    for target in cx.layout.kubelet_targets().into_iter().filter(is_unknown) {
        let Some(note) = kubelet_volume_data(cx, &target) else {
            continue;
        };
        if let Some(plugin) = Plugin::ALL
            .into_iter()
            .find(|plugin| plugin.name() == note.driver_name)
        {
            find_or_rebuild(cx, backends, &note.volume_handle, &target, plugin);
        }
    }
    // The kubelet has no record of these volumes either. Their volume ID is unknown, so the path
    // serves as the key of the lock.
    let copiers = cx
        .table
        .find(|own: &Publication| flex::is_for_copier(cx, own));
    let is_of_a_pod = |target: &Target| copiers.iter().all(|own| own.pod.uid != target.pod_uid);
    for target in flex::targets_with_folders(&cx.layout)
        .into_iter()
        .filter(is_of_a_pod)
    {
        find_or_rebuild(
            cx,
            backends,
            &target.path.to_string_lossy(),
            &target,
            Plugin::Flex,
        );
    }
    flex::rebuild_devices(cx);
}

/// Returns the publication on a target, and rebuilds its record if that is lost. Returns `None` if
/// there is no record and no part of such a volume is on the node.
pub fn find_or_rebuild(
    cx: &Context,
    backends: &Backends,
    volume_id: &str,
    target: &Target,
    plugin: Plugin,
) -> Option<Publication> {
    if let Some(recorded) = cx.table.get(&target.path) {
        return Some(recorded);
    }
    if belongs_to_another_driver(cx, target, plugin) {
        return None;
    }
    let kind = backends.get(plugin).rebuild(volume_id, target)?;
    tracing::warn!(target = ?target.path, "a volume has no usable record, and is rebuilt from the node");
    let publication = Publication {
        volume_id: volume_id.to_owned(),
        target: target.path.clone(),
        pod: PodId {
            uid: target.pod_uid.clone(),
            ..PodId::default()
        },
        name: target.name.clone(),
        phase: Phase::Ready,
        kind,
    };
    cx.table.inherit(publication.clone());
    Some(publication)
}
