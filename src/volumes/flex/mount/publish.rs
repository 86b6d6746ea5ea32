//! Publishes a flex volume. The driver mounts the volume in Flexor's folder, and Flexor bind-mounts
//! that folder onto the target.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use flexor_api::{IGNORE_FS_GROUP, SecretName, Verb};

use super::{
    folders::pod_folder,
    origin::{self, OriginError},
    refresh, siblings,
    unattached::Described,
    unpublish::remove,
};
use crate::{
    cluster::pod::PodId,
    host::{
        files,
        mount::{
            self, health,
            ownership::{self, FsGroup},
        },
        off_thread, off_thread_within,
    },
    protocol::{
        StepError,
        options::{self, ASSUME_BLANK, Attributes, REFRESH_SECONDS},
        steps,
    },
    state::{
        layout::Target,
        volume::{
            Announcement, CommandInputs, DriverUse, FlexVolume, Kind, Phase, Publication,
            RequestDetails, VolumeSpec,
        },
    },
    support::fail_point,
    volumes::{
        VolumeError,
        backend::{Removal, finish_publish},
        context::Context,
        flex::{
            calls::{charge_secret_files, open_pod_driver, remember_secrets, warn_pod},
            device::{
                disks::{persistent_volume_named, record_mounted_disks},
                setup::{DeviceRequest, prepare_device},
            },
            moving::custody::{self, User},
            space::reserved,
        },
        request::{Publish, RequestError},
    },
};

const POD_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const WALK_CHECK_PERIOD: Duration = Duration::from_secs(5);

pub async fn publish(
    cx: &Context,
    request: &Publish,
    target: &Target,
    earlier: Option<Publication>,
) -> Result<(), VolumeError> {
    let Attributes {
        driver,
        options,
        assume_blank,
        refresh_seconds,
        ignores_fs_group,
    } = options::parse_attributes(request.attributes.clone())?;
    let mut spec = VolumeSpec {
        name: target.name.clone(),
        namespace: Some(request.context.pod.namespace.clone())
            .filter(|namespace| !namespace.is_empty()),
        fs_type: request.fs_type.clone(),
        read_only: request.forbids_writes(),
        options,
    };
    let in_use = match earlier {
        Some(Publication {
            phase: Phase::Ready,
            kind: Kind::Flex(volume),
            ..
        }) => Some(volume),
        Some(Publication {
            phase: Phase::Ready,
            ..
        }) => return Err(VolumeError::Incompatible),
        Some(unfinished) => remove(cx, unfinished, Removal::Normal)
            .await
            .map(|()| None)
            .map_err(|error| VolumeError::FailedWithoutCleanup(Box::new(error)))?,
        None => None,
    };
    if let Some(volume) = &in_use
        && mount::state(&target.path)?.is_mount()
    {
        // This comes before any policy check. A restarted kubelet publishes every volume again, and
        // that must not affect running pods.
        if request.is_unattached {
            // The request alone does not show whether the volume allows writes.
            spec.read_only = request.read_only || volume.spec.read_only;
        }
        let is_same =
            volume.driver.name == driver && (volume.spec == spec || volume.driver.pinned.is_none());
        return if is_same {
            Ok(())
        } else {
            Err(VolumeError::Incompatible)
        };
    }
    if request.is_inline && request.tested_revision.is_none() {
        let keys = spec
            .options
            .keys()
            .map(String::as_str)
            .chain(assume_blank.then_some(ASSUME_BLANK))
            .chain(ignores_fs_group.then_some(IGNORE_FS_GROUP))
            .chain(refresh_seconds.map(|_| REFRESH_SECONDS));
        cx.catalogue
            .admit_inline(
                &driver,
                &request.context.pod.namespace,
                &keys.collect::<Vec<_>>(),
            )
            .await?;
    }
    let user = match &request.for_copier {
        Some(own) => own.moving.as_deref().map_or(User::Other, User::Move),
        None => User::Pod,
    };
    custody::admit(cx, &request.volume_id, &target.name, user).await?;
    custody::check_options(cx, &request.volume_id, &spec.options)?;
    let mut request = request.clone();
    request.context.fs_group.take_if(|_| ignores_fs_group);
    let described = match request.is_unattached {
        true => Some(Described::read(cx, &target.name, &request.volume_id).await?),
        false => None,
    };
    if let Some(described) = &described {
        described.complete(&mut request);
        spec.read_only = request.forbids_writes();
    }
    add_stage_secret(cx, &mut request, target, described.as_ref()).await?;
    let request = &request;
    if request.is_too_large {
        return Err(RequestError::TooLarge.into());
    }
    request.check_attachment()?;
    let pinned = match (&request.tested_revision, &in_use) {
        (Some(tested), _) => tested.clone(),
        (None, None) if request.for_copier.is_none() => cx.catalogue.pin_for_new(&driver).await?,
        (None, _) => cx.catalogue.pin(&driver).await?,
    };
    let is_made_of_commands = cx.catalogue.is_made_of_commands(&pinned);
    let secret_namespace = match is_made_of_commands && !request.context.secrets.0.is_empty() {
        false => None,
        true if request.is_inline => spec.namespace.clone(),
        true => (secret_name(cx, request, target, described.as_ref()).await?)
            .map(|secret| secret.namespace),
    };
    let command_inputs = || CommandInputs {
        secret_namespace: secret_namespace.clone(),
        ..request.command_inputs(target, refresh_seconds)
    };
    let inputs = is_made_of_commands.then(command_inputs);
    let details = RequestDetails {
        service_account: request.context.service_account.clone(),
        fs_group: request.context.fs_group,
        inputs: (inputs.is_none() && cx.catalogue.has_command(&pinned, Verb::Refresh))
            .then(command_inputs),
    };
    // An inline volume with the name of another namespace's PersistentVolume would block that
    // PersistentVolume's detach for as long as this pod runs. Commands get unique names.
    if request.is_inline
        && inputs.is_none()
        && in_use.is_none()
        && persistent_volume_named(cx, &driver, &spec.name)
            .is_some_and(|other| other.namespace != spec.namespace)
    {
        return Err(VolumeError::PersistentNameConflict);
    }
    let unattached = match &described {
        Some(own) => Some(own.admit(cx, request, pinned.capabilities.attach).await?),
        None => request.for_copier.as_ref().map(|_| Announcement::Never),
    };
    if !spec.read_only && request.for_copier.is_none() {
        (cx.table).with_volume(&request.volume_id, |row| {
            row.writer_came.as_ref().map(|own| own.send(()))
        });
    }
    let driver = DriverUse {
        name: driver,
        pinned: Some(pinned),
        inputs,
        saw_secrets: !request.context.secrets.0.is_empty(),
    };
    let volume = FlexVolume {
        driver,
        spec,
        is_inline: request.is_inline,
        is_block: request.is_block,
        details: Some(details),
        unattached,
    };
    let publication = Publication {
        volume_id: request.volume_id.clone(),
        target: target.path.clone(),
        pod: PodId {
            uid: target.pod_uid.clone(),
            ..request.context.pod.clone()
        },
        name: target.name.clone(),
        phase: if in_use.is_some() {
            Phase::Ready
        } else {
            Phase::Making
        },
        kind: Kind::Flex(Box::new(volume.clone())),
    };
    cx.table.save(publication.clone()).await?;
    refresh::stop(cx, &target.path).await;
    remember_secrets(cx, &publication, &request.context.secrets);
    let outcome = mount_and_bind(cx, request, &publication, &volume, assume_blank).await;
    finish_publish(cx, publication, outcome, |failed| {
        remove(cx, failed, Removal::Normal)
    })
    .await
}

async fn secret_name(
    cx: &Context,
    request: &Publish,
    target: &Target,
    described: Option<&Described>,
) -> Result<Option<SecretName>, OriginError> {
    match (described, &request.for_copier) {
        (Some(described), _) => Ok(described.secret_name()),
        (None, Some(own)) => Ok(own.secret.clone()),
        (None, None) => origin::persistent_secret_name(cx, &target.name, &request.volume_id).await,
    }
}

/// The kubelet gives a `nodeStageSecretRef` only to the stage, which may have reached an earlier agent, and which
/// `mount.flexor.dev` does not have. So this reads the Secret itself.
async fn add_stage_secret(
    cx: &Context,
    request: &mut Publish,
    target: &Target,
    described: Option<&Described>,
) -> Result<(), VolumeError> {
    let has_none = (cx.table).with_volume(&request.volume_id, |row| row.was_staged_without_secret);
    if has_none
        || request.is_inline
        || request.is_too_large
        || !request.context.secrets.0.is_empty()
    {
        return Ok(());
    }
    let name = match secret_name(cx, request, target, described).await {
        Err(OriginError::Unreadable(_, error)) if error.code() == Some(404) => None,
        found => found?,
    };
    request.context.secrets = origin::read_secret(cx, name).await?;
    request.drop_secrets_if_too_large();
    Ok(())
}

async fn mount_and_bind(
    cx: &Context,
    request: &Publish,
    publication: &Publication,
    volume: &FlexVolume,
    assume_blank: bool,
) -> Result<(), VolumeError> {
    let driver = open_pod_driver(cx, publication, volume).await?;
    if volume.command_inputs().is_some() {
        charge_secret_files(cx, publication, &request.context.secrets)?;
    }
    let device = match driver.settings().capabilities.attach {
        true => {
            let wanted = DeviceRequest {
                driver: &*driver,
                request,
                assume_blank,
            };
            Some(prepare_device(cx, wanted, publication, volume).await?)
        }
        false if volume.is_block => return Err(StepError::NoBlockDevice.into()),
        false
            if !request.filesystem_options().is_empty()
                && !driver.settings().takes_mount_options() =>
        {
            return Err(StepError::MountOptionsRefused.into());
        }
        false => None,
    };
    if let Some(device) = device.as_ref().filter(|_| volume.is_block) {
        let path = Path::new(device.progress.path.as_deref().unwrap_or_default());
        steps::publish_block(
            &*driver,
            path,
            &device.folder,
            &publication.target,
            volume.spec.read_only,
        )
        .await?;
    }
    if let Some(device) = &device {
        reserved::protect(device).await;
    }
    if volume.is_block {
        return Ok(());
    }
    let folder = pod_folder(cx, publication, volume);
    let was_in_use = publication.phase == Phase::Ready;
    if was_in_use && health::is_dead(&folder).await {
        steps::unmount(&*driver, &folder).await?;
    }
    if !mount::exists_under(&folder)? {
        siblings::link(&cx.layout, &publication.pod.uid)?;
        // Some drivers fill the folder instead of mounting on it. Their files survive a reboot, and
        // such a driver may refuse to create them again. The folder may be a symlink into a
        // filesystem that does not answer, so the check has a timeout.
        let exists = async || {
            let found = off_thread_within(driver.settings().timeout, &folder, |folder| {
                Ok(folder.exists())
            });
            found.await.unwrap_or(false)
        };
        let is_filled = was_in_use
            && !driver.settings().verify_mount
            && files::is_occupied(&folder)?
            && exists().await;
        match steps::mount(
            &*driver,
            &volume.spec,
            &request.context,
            &folder,
            device.as_ref().map(|device| &*device.folder),
        )
        .await
        {
            Err(error) if is_filled && exists().await => {
                tracing::warn!(%error, "a volume keeps the files that it had")
            }
            // Call `unmount` here, because undoing the publication does not call the driver when
            // the folder is empty.
            Err(error)
                if error.is_false_success() && !was_in_use && !files::is_occupied(&folder)? =>
            {
                steps::unmount(&*driver, &folder)
                    .await
                    .unwrap_or_else(|error| tracing::warn!(%error, "a mount was not undone"));
                return Err(error.into());
            }
            outcome => warn_pod(cx, publication, outcome?),
        }
    }
    // A second mount of a disk shares the filesystem of the first mount, even if the kernel has
    // shut that filesystem down.
    if health::disk_fault(&folder)?.is_some() {
        return Err(StepError::StillShutDown.into());
    }
    if device.is_some() {
        record_mounted_disks(cx, &publication.volume_id, &folder).await?;
    }
    if let Some(gid) = request
        .context
        .fs_group
        .filter(|_| driver.settings().capabilities.fs_group && !volume.spec.read_only)
    {
        apply_fs_group(cx, publication, folder.clone(), gid).await?;
    }
    let read_only = volume.spec.read_only;
    let bind = move |target: &Path| {
        files::create_folders(target, 0o750)?;
        mount::bind(&folder, target)?;
        fail_point("bound");
        let restrict = if read_only {
            mount::make_read_only
        } else {
            mount::stop_propagation_to_source
        };
        restrict(target).inspect_err(|_| drop(mount::unmount_all(target, mount::Unmount::Detach)))
    };
    Ok(off_thread_within(driver.settings().timeout, &publication.target, bind).await?)
}

async fn apply_fs_group(
    cx: &Context,
    publication: &Publication,
    folder: PathBuf,
    gid: u32,
) -> Result<(), VolumeError> {
    // The request does not carry `fsGroupChangePolicy`. If the pod cannot be read, the default
    // policy is slower but never wrong.
    let pod = cx.pods.get(&publication.pod, POD_LOOKUP_TIMEOUT).await;
    let policy = pod.ok().and_then(|pod| {
        pod.borrow()
            .spec
            .security_context
            .fs_group_change_policy
            .clone()
    });
    let group = FsGroup {
        gid,
        only_on_root_mismatch: policy.as_deref() == Some("OnRootMismatch"),
    };
    // The walk has no deadline, because its duration depends on the number of files. The mount's
    // health is checked instead, so that a dead mount does not hold the volume's lock.
    let walked = folder.clone();
    let mount_failed = async {
        tokio::time::sleep(WALK_CHECK_PERIOD).await;
        while health::fault(&folder).await.is_none() {
            tokio::time::sleep(WALK_CHECK_PERIOD).await;
        }
    };
    let failures = tokio::select! {
        failures = off_thread(move || ownership::apply(&walked, group)) => failures?,
        () = mount_failed => return Err(StepError::BrokenMount { folder, cause: std::io::ErrorKind::TimedOut.into() }.into()),
    };
    let warning = format!(
        "its storage does not let Flexor give {failures} of its files to the pod's fsGroup. If the pod cannot write, \
         change their owner or mode on the server"
    );
    warn_pod(cx, publication, (failures > 0).then_some(warning));
    Ok(())
}
