//! Mounts and unmounts a FlexDriver's `rollout.testVolume` with a revision that does not serve yet.
//!
//! It is an inline volume of a pod that does not exist. It has a record like any other, so one that a crash leaves
//! behind is removed as an orphan.

use flexor_api::DRIVER_ATTRIBUTE;

use super::{publish::publish, unpublish::remove};
use crate::{
    cluster::pod::PodId,
    drivers::installer::VolumeTest,
    protocol::options::MountContext,
    state::{layout::Target, volume::Publication},
    support::sha256_hex,
    volumes::{
        VolumeError, backend::Removal, context::Context,
        flex::device::inline::ATTEMPTS_WHILE_POD_WAITS, request::Publish,
    },
};

const POD: &str = "flexor-test";

pub async fn test_volume(cx: &Context, test: VolumeTest) -> Result<(), VolumeError> {
    // Drivers parse their path, so this has the form of a pod's UID.
    let hash = sha256_hex(format!("{} {}", cx.node, test.pinned.revision));
    let uid = [0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|part| &hash[part])
        .join("-");
    let target = Target {
        path: cx.layout.test_targets().join(&uid),
        pod_uid: uid.clone(),
        name: format!("{POD}-{}", &hash[..8]),
        is_block: false,
    };
    let device = cx
        .layout
        .device_folder(&test.driver, &target.name, Some(&uid));
    let mut attributes = test.options;
    attributes.insert(DRIVER_ATTRIBUTE.to_owned(), test.driver.to_string());
    let request = Publish {
        volume_id: format!("{POD}-{uid}"),
        is_inline: true,
        attributes,
        context: MountContext {
            pod: PodId {
                namespace: test.namespace,
                name: POD.to_owned(),
                uid,
            },
            service_account: "default".to_owned(),
            ..MountContext::default()
        },
        tested_revision: Some(test.pinned),
        ..Publish::default()
    };
    let _lock = cx.locks.take(&request.volume_id).await;
    clean_up(cx, &target).await?;
    // With the failures of the last test, the serving revision would detach the device, and this test would pass.
    cx.table
        .with_device(&device, |row| row.release_failures = None);
    let mounted = Box::pin(publish(cx, &request, &target, None)).await;
    mounted.and(clean_up(cx, &target).await)
}

/// The volume holds no data, so a revision whose `unmount` fails does not get to keep it.
async fn clean_up(cx: &Context, target: &Target) -> Result<(), VolumeError> {
    let find = || cx.table.get::<Publication>(&target.path);
    let Some(mounted) = find() else {
        return Ok(());
    };
    let outcome = remove(cx, mounted, Removal::Normal).await;
    // After these tries a device that cannot be detached keeps its record, and the serving revision goes on trying.
    for _ in 1..ATTEMPTS_WHILE_POD_WAITS {
        if let Some(stuck) = find() {
            let _ = remove(cx, stuck, Removal::Normal).await;
        }
    }
    if let Some(stuck) = find()
        && remove(cx, stuck.clone(), Removal::Forced).await.is_err()
    {
        cx.table.inherit(stuck);
    }
    outcome
}
