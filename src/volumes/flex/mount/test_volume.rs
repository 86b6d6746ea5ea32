//! Mounts and unmounts a FlexDriver's `rollout.testVolume` with a revision that does not serve yet.
//!
//! It is an inline volume of a pod that does not exist. It has a record like any other, so one that a crash leaves
//! behind is unmounted as an orphan. Its name follows from the node and the revision, so the next try finds its storage.

use std::collections::BTreeMap;

use flexor_api::{Amount, DRIVER_ATTRIBUTE, SecretName, TestVolume, Verb};

use super::{publish::publish, unpublish::remove};
use crate::{
    cluster::pod::PodId,
    drivers::installer::VolumeTest,
    protocol::{
        call::Call,
        options::{MountContext, add_outputs, parse_attributes},
    },
    state::{
        layout::Target,
        volume::{CommandInputs, DriverUse, Pinned, Publication, VolumeSpec},
    },
    support::sha256_hex,
    volumes::{
        VolumeError,
        backend::Removal,
        context::Context,
        flex::{
            device::self_attached::ATTEMPTS_WHILE_POD_WAITS,
            tasks::{check_unused, open_storage_driver, secrets_of},
        },
        request::Publish,
    },
};

const POD: &str = "flexor-test";

/// Drivers parse their path, so a pod that does not exist needs a UID of the usual form.
pub fn uid_from(text: &str) -> String {
    let hash = sha256_hex(text);
    [0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|part| &hash[part])
        .join("-")
}

pub async fn test_volume(cx: &Context, test: VolumeTest) -> Result<(), VolumeError> {
    let uid = uid_from(&format!("{} {}", cx.node, test.pinned.revision));
    let target = Target {
        path: cx.layout.test_targets().join(&uid),
        pod_uid: uid.clone(),
        name: format!("{POD}-{}", &uid[..8]),
        is_block: false,
    };
    let device = cx
        .layout
        .device_folder(&test.driver, &target.name, Some(&uid));
    let TestVolume {
        mut options,
        size,
        secret,
        mount_options,
    } = test.volume;
    options.insert(DRIVER_ATTRIBUTE.to_owned(), test.driver.to_string());
    let bytes = size.map(|size| Amount::parse_size(&size).ok_or(VolumeError::TestSize(size)));
    let secret = secret.map(|name| SecretName {
        namespace: test.namespace.clone(),
        name,
    });
    let mut request = Publish {
        volume_id: format!("{POD}-{uid}"),
        is_inline: true,
        attributes: options,
        mount_options,
        context: MountContext {
            pod: PodId {
                namespace: test.namespace,
                name: POD.to_owned(),
                uid,
            },
            service_account: "default".to_owned(),
            secrets: secrets_of(cx, secret.as_ref()).await?,
            ..MountContext::default()
        },
        tested_revision: Some(test.pinned.clone()),
        ..Publish::default()
    };
    request.attachment.bytes = bytes.transpose()?;
    let _lock = cx.locks.take(&request.volume_id).await;
    clean_up(cx, &target).await?;
    // With the failures of the last test, the serving revision would detach the device, and this test would pass.
    cx.table
        .with_device(&device, |row| row.release_failures = None);
    if request.attachment.bytes.is_none() {
        return mount_and_unmount(cx, &request, &target).await;
    }
    let mut used = change_storage(cx, Verb::Provision, &test.pinned, &request, &target).await;
    if let Ok(outputs) = &used {
        add_outputs(&mut request.attributes, outputs);
        used = mount_and_unmount(cx, &request, &target)
            .await
            .map(|()| BTreeMap::new());
    }
    let deleted = change_storage(cx, Verb::Delete, &test.pinned, &request, &target).await;
    if deleted.is_err()
        && let Ok(serving) = cx.catalogue.pin(&test.driver).await
        && let Err(error) = change_storage(cx, Verb::Delete, &serving, &request, &target).await
    {
        tracing::warn!(%error, volume = target.name, "the storage of a test volume stays");
    }
    used.and(deleted).map(drop)
}

async fn mount_and_unmount(
    cx: &Context,
    request: &Publish,
    target: &Target,
) -> Result<(), VolumeError> {
    let mounted = Box::pin(publish(cx, request, target, None)).await;
    mounted.and(clean_up(cx, target).await)
}

/// Runs `provision` or `delete` of this revision. Returns the command's outputs.
async fn change_storage(
    cx: &Context,
    verb: Verb,
    pinned: &Pinned,
    request: &Publish,
    target: &Target,
) -> Result<BTreeMap<String, String>, VolumeError> {
    let attributes = parse_attributes(request.attributes.clone())?;
    let (secrets, namespace) = (&request.context.secrets, &request.context.pod.namespace);
    let has_secret = !secrets.0.is_empty();
    let used = DriverUse {
        name: attributes.driver,
        pinned: Some(pinned.clone()),
        saw_secrets: false,
        inputs: Some(CommandInputs {
            secret_namespace: has_secret.then(|| namespace.clone()),
            ..request.command_inputs(target, None)
        }),
    };
    let volume = &VolumeSpec {
        name: target.name.clone(),
        namespace: Some(namespace.clone()),
        options: attributes.options,
        ..VolumeSpec::default()
    };
    let call = match verb {
        Verb::Delete => {
            check_unused(cx, &request.volume_id).await?;
            Call::Delete { volume, secrets }
        }
        _ => Call::Provision {
            volume,
            source: None,
            secrets,
            mount_has_secret: has_secret,
        },
    };
    let driver = open_storage_driver(cx, &used, &request.volume_id, namespace, secrets).await?;
    let answer = driver.call(call).await?;
    Ok(answer.ok_or(VolumeError::NoCommand(verb.name()))?.options)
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
