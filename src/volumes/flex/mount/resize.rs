//! Finds a published volume, and grows its filesystem when the kubelet asks.

use flexor_api::{Amount, Problem, Verb};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::Resource;

use super::{
    folders::{device_folder, pod_folder},
    origin,
};
use crate::{
    host::{
        mount::{self, State},
        off_thread_within,
    },
    protocol::{call::Sizes, steps},
    state::volume::{Device, FlexVolume, Kind, Phase, Publication},
    support::describe,
    volumes::{
        VolumeError,
        context::Context,
        flex::{calls::open_pod_driver, space::usage},
    },
};

/// Returns the flex volume that is published at `path`. If `path` is a staging path, returns any
/// publication of the volume.
pub fn find_published(
    cx: &Context,
    volume_id: &str,
    path: &str,
) -> Result<(Publication, FlexVolume), VolumeError> {
    let layout = &cx.layout;
    let target = layout.target(path).ok().map(|target| target.path);
    let is_staging =
        path.contains("/plugins/kubernetes.io/csi/") && layout.check_staging_path(path).is_ok();
    let is_selected = |found: &Publication| {
        target
            .as_ref()
            .map_or(is_staging, |target| *target == found.target)
    };
    let mut found = mounted_publications(cx, volume_id).into_iter();
    found
        .find(|(publication, _)| is_selected(publication))
        .ok_or_else(|| VolumeError::NotFound(volume_id.to_owned()))
}

/// Returns the publications of a flex volume that are mounted now. A record alone proves nothing,
/// because it outlives a reboot.
pub fn mounted_publications(cx: &Context, volume_id: &str) -> Vec<(Publication, FlexVolume)> {
    let recorded = cx
        .table
        .find(|found: &Publication| found.volume_id == volume_id && found.phase == Phase::Ready);
    recorded
        .into_iter()
        .filter(|found| mount::state(&found.target).is_ok_and(State::is_mount))
        .filter_map(|found| match found.kind.clone() {
            Kind::Flex(volume) => Some((found, *volume)),
            Kind::Live(_) => None,
        })
        .collect()
}

/// Fails if pods have the volume as a filesystem and it is asked for as a block device, or the other way round.
pub fn check_same_mode(cx: &Context, volume_id: &str, is_block: bool) -> Result<(), VolumeError> {
    let others = mounted_publications(cx, volume_id);
    match others.iter().all(|(_, other)| other.is_block == is_block) {
        true => Ok(()),
        false => Err(VolumeError::Incompatible),
    }
}

/// The caller holds the volume's lock.
pub async fn expand(
    cx: &Context,
    volume_id: &str,
    path: &str,
    new_bytes: i64,
) -> Result<(), VolumeError> {
    let (publication, volume) = find_published(cx, volume_id, path)?;
    let outcome = expand_on_node(cx, &publication, &volume, new_bytes).await;
    if let Err(error) = &outcome {
        report_failed_resize(cx, &publication, &volume, &describe(error)).await;
    }
    outcome.inspect(|()| usage::note_growth(cx, volume_id, new_bytes))
}

async fn expand_on_node(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
    new_bytes: i64,
) -> Result<(), VolumeError> {
    let driver = open_pod_driver(cx, publication, volume).await?;
    let device_folder = device_folder(cx, publication, volume);
    let device = cx
        .table
        .get::<Device>(&device_folder)
        .and_then(|device| device.progress.path)
        .unwrap_or_default();
    // The controller may have had `expand` run on a node that does not have this storage.
    if driver.settings().program.commands.has(Verb::Expand) && device.starts_with('/') {
        let old = driver.disks().refresh_size(&device).await?.cast_signed();
        if old < new_bytes {
            steps::expand_volume(
                &*driver,
                &volume.spec,
                &device_folder,
                Sizes {
                    old,
                    new: new_bytes,
                },
            )
            .await?;
        }
    }
    if volume.is_block {
        steps::grow_block(&*driver, &device, &device_folder).await?;
        let old_bytes = claimed_size(cx, publication).await.unwrap_or(0);
        return Ok(driver
            .disks()
            .check_has_grown(&device, old_bytes, new_bytes)
            .await?);
    }
    if !driver.settings().capabilities.requires_fs_resize {
        return Ok(());
    }
    let folder = pod_folder(cx, publication, volume);
    let old_bytes = match claimed_size(cx, publication).await {
        Some(bytes) => bytes,
        None => off_thread_within(driver.settings().timeout, &folder, mount::usage)
            .await?
            .0
            .total
            .cast_signed(),
    };
    Ok(steps::expand_filesystem(
        &*driver,
        &volume.spec,
        &device,
        &folder,
        Sizes {
            old: old_bytes,
            new: new_bytes,
        },
    )
    .await?)
}

/// Sends events to the claim and the FlexDriver. The kubelet sends an event only to the pod, and
/// marks the claim only for some errors.
async fn report_failed_resize(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
    error: &str,
) {
    cx.table.record_error(&publication.target, error);
    let message = format!(
        "The volume {:?} cannot be grown on {}: {error}",
        publication.name, cx.node
    );
    let claim = read_claim(cx, publication)
        .await
        .map(|claim| claim.object_ref(&()));
    for about in claim
        .into_iter()
        .chain(cx.catalogue.reference(&volume.driver.name))
    {
        cx.events
            .warning(about, Problem::new("VolumeResizeFailed", &message));
    }
}

async fn read_claim(cx: &Context, volume: &Publication) -> Option<PersistentVolumeClaim> {
    let found = origin::persistent_volume(cx, &volume.name, &volume.volume_id).await;
    origin::claim_of(cx, &found.ok()?.spec?).await.ok()
}

/// Returns the current capacity of the volume's claim, which CSI does not pass on.
async fn claimed_size(cx: &Context, volume: &Publication) -> Option<i64> {
    read_claim(cx, volume)
        .await?
        .status?
        .capacity?
        .get("storage")?
        .0
        .parse()
        .ok()
        .map(Amount::units)
}
