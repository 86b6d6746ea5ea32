//! Publishing a flex volume: the driver mounts it in Flexor's folder, and that is bound onto the target.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    Removal, VolumeError, Volumes,
    devices::DeviceRequest,
    layout::Target,
    record::{Device, DriverUse, FlexVolume, Kind, Mounter, Phase, Publication},
    request::{Publish, RequestError},
    siblings, target,
};
use crate::{
    api::Problem,
    cluster::pod::PodId,
    flex::{
        FlexError,
        driver::Caller,
        options::{self, ASSUME_BLANK, Attributes, MountContext, VolumeSpec},
        redact::Redactor,
    },
    host::{
        call_lock::CallLock,
        disk_set::DiskSet,
        files, health, mount, mountinfo, off_thread, off_thread_within,
        ownership::{self, FsGroup},
        unmount,
    },
    support::{fail_point, lock},
};

const POD_PATIENCE: Duration = Duration::from_secs(5);
const WALK_CHECK_PERIOD: Duration = Duration::from_secs(5);
const CALL_PATIENCE: Duration = Duration::from_secs(100);

impl Volumes {
    pub(super) async fn publish_flex(
        &self,
        request: &Publish,
        target: &Target,
        earlier: Option<Publication>,
    ) -> Result<(), VolumeError> {
        let Attributes { driver, options, assume_blank } =
            options::parse_attributes(request.attributes.clone())?;
        let spec = VolumeSpec {
            name: target.name.clone(),
            namespace: Some(request.context.pod.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            fs_type: request.fs_type.clone(),
            read_only: request.forbids_writes(),
            options,
        };
        let in_use = match earlier {
            Some(Publication { phase: Phase::Ready, kind: Kind::Flex(volume), .. }) => Some(volume),
            Some(Publication { phase: Phase::Ready, .. }) => return Err(VolumeError::Incompatible),
            Some(unfinished) => self
                .remove(unfinished, Removal::Normal)
                .await
                .map(|()| None)
                .map_err(|error| VolumeError::Kept(Box::new(error)))?,
            None => None,
        };
        if let Some(volume) = &in_use
            && mount::state(&target.path)?.is_mount()
        {
            // Before any policy: a restarted kubelet publishes everything again, and running pods must not suffer.
            let is_same =
                volume.driver.name == driver && (volume.spec == spec || volume.driver.pinned.is_none());
            return if is_same { Ok(()) } else { Err(VolumeError::Incompatible) };
        }
        if request.is_inline {
            let keys = spec.options.keys().map(String::as_str).chain(assume_blank.then_some(ASSUME_BLANK));
            self.around
                .drivers
                .admit_inline(&driver, &request.context.pod.namespace, &keys.collect::<Vec<_>>())
                .await?;
        }
        if request.is_too_large {
            return Err(RequestError::TooLarge.into());
        }
        request.check_attachment()?;
        // It would keep that volume from being detached for as long as this pod runs.
        if request.is_inline
            && in_use.is_none()
            && self
                .persistent_namesake(&driver, &spec.name)
                .is_some_and(|other| other.namespace != spec.namespace)
        {
            return Err(VolumeError::PersistentNamesake);
        }
        let drivers = &self.around.drivers;
        let pinned = Some(if in_use.is_some() {
            drivers.pin(&driver).await?
        } else {
            drivers.pin_for_new(&driver).await?
        });
        let driver = DriverUse { name: driver, pinned, saw_secrets: !request.context.secrets.0.is_empty() };
        let volume = FlexVolume { driver, spec, is_inline: request.is_inline, is_block: request.is_block };
        let publication = Publication {
            volume_id: request.volume_id.clone(),
            target: target.path.clone(),
            pod: PodId { uid: target.pod_uid.clone(), ..request.context.pod.clone() },
            name: target.name.clone(),
            phase: if in_use.is_some() { Phase::Ready } else { Phase::Making },
            kind: Kind::Flex(Box::new(volume.clone())),
        };
        self.records.save(publication.clone()).await?;
        self.learn_secrets(request, &target.path);
        let outcome = self.make_flex(request, &publication, &volume, assume_blank).await;
        self.settle(publication, outcome).await
    }

    async fn make_flex(
        &self,
        request: &Publish,
        publication: &Publication,
        volume: &FlexVolume,
        assume_blank: bool,
    ) -> Result<(), VolumeError> {
        let caller = self
            .caller(&volume.driver, &volume.spec, &publication.volume_id, Some(&publication.target))
            .await?;
        let device = match caller.driver.capabilities.attach {
            true => {
                let wanted = DeviceRequest { caller: &caller, request, assume_blank };
                Some(self.prepare_device(wanted, publication, volume).await?)
            }
            false if volume.is_block => return Err(FlexError::NoBlockDevice.into()),
            false if !request.filesystem_options().is_empty() => {
                return Err(FlexError::MountOptionsRefused.into());
            }
            false => None,
        };
        if let Some(device) = device.as_ref().filter(|_| volume.is_block) {
            let path = Path::new(device.progress.path.as_deref().unwrap_or_default());
            return Ok(caller
                .publish_block(path, &device.folder, &publication.target, volume.spec.read_only)
                .await?);
        }
        let folder = self.pod_folder(publication, volume);
        let was_in_use = publication.phase == Phase::Ready;
        if was_in_use && health::is_dead(&folder).await {
            caller.unmount(&folder).await?;
        }
        if mountinfo::under(&folder)?.is_empty() {
            siblings::link(&self.around.layout, &publication.pod.uid)?;
            // A folder driver's files outlive a reboot, and it may refuse to make them again.
            // It may be a symlink, into a filesystem that does not answer.
            let exists = async || {
                let found = off_thread_within(caller.driver.timeout, &folder, |folder| Ok(folder.exists()));
                found.await.unwrap_or(false)
            };
            let is_filled =
                was_in_use && !caller.driver.verify_mount && files::is_occupied(&folder)? && exists().await;
            match caller
                .mount(&volume.spec, &request.context, &folder, device.as_ref().map(|device| &*device.folder))
                .await
            {
                Err(error) if is_filled && exists().await => {
                    tracing::warn!(%error, "a volume keeps the files that it had")
                }
                // With nothing in the folder, undoing the publication makes no call.
                Err(error) if error.is_false_success() && !was_in_use && !files::is_occupied(&folder)? => {
                    caller
                        .unmount(&folder)
                        .await
                        .unwrap_or_else(|error| tracing::warn!(%error, "a mount was not undone"));
                    return Err(error.into());
                }
                outcome => outcome?,
            }
        }
        // A second mount of a disk joins the filesystem of the first, even one that has stopped.
        if health::disk_fault(&folder)?.is_some() {
            return Err(FlexError::StillShutDown.into());
        }
        if device.is_some() {
            self.note_mounted_disks(&publication.volume_id, &folder).await?;
        }
        if let Some(gid) =
            request.context.fs_group.filter(|_| caller.driver.capabilities.fs_group && !volume.spec.read_only)
        {
            self.apply_fs_group(publication, folder.clone(), gid).await?;
        }
        let read_only = volume.spec.read_only;
        let bind = move |target: &Path| {
            files::create_folders(target, 0o750)?;
            mount::bind(&folder, target)?;
            fail_point("bound");
            let restrict = if read_only { mount::make_read_only } else { mount::stop_propagation_to_source };
            restrict(target).inspect_err(|_| drop(mount::unmount_all(target, mount::Unmount::Detach)))
        };
        Ok(off_thread_within(caller.driver.timeout, &publication.target, bind).await?)
    }

    async fn apply_fs_group(
        &self,
        publication: &Publication,
        folder: PathBuf,
        gid: u32,
    ) -> Result<(), VolumeError> {
        // The request does not carry the policy. Without the pod, the default is slower but never wrong.
        let pod = self.around.pods.get(&publication.pod, POD_PATIENCE).await;
        let policy =
            pod.ok().and_then(|pod| pod.borrow().spec.security_context.fs_group_change_policy.clone());
        let group = FsGroup { gid, only_on_root_mismatch: policy.as_deref() == Some("OnRootMismatch") };
        // No deadline, since it takes as long as the volume has files; but a dead mount must not hold the lock.
        let walked = folder.clone();
        let dies = async {
            tokio::time::sleep(WALK_CHECK_PERIOD).await;
            while health::fault(&folder).await.is_none() {
                tokio::time::sleep(WALK_CHECK_PERIOD).await;
            }
        };
        let failures = tokio::select! {
            failures = off_thread(move || ownership::apply(&walked, group)) => failures?,
            () = dies => return Err(FlexError::BrokenMount { folder, cause: std::io::ErrorKind::TimedOut.into() }.into()),
        };
        if failures > 0 {
            tracing::warn!(
                pod = publication.pod.name,
                volume = publication.name,
                failures,
                "fsGroup was not applied to every file"
            );
        }
        Ok(())
    }

    /// `was` is the phase that the publication had reached.
    pub(super) async fn remove_flex(
        &self,
        publication: &Publication,
        volume: &FlexVolume,
        was: Phase,
        how: Removal,
    ) -> Result<(), VolumeError> {
        let folder = self.pod_folder(publication, volume);
        let device: Option<Device> = self.records.get(&self.device_folder(publication, volume));
        if how == Removal::Forced {
            unmount::by_force(&publication.target).await?;
        }
        target::clear_flex(&publication.target).await?;
        if how == Removal::Normal {
            self.wait_for_calls(&publication.volume_id).await?;
        }
        let owner = device.as_ref().map_or(&publication.volume_id, |device| &device.volume_id);
        self.note_mounted_disks(owner, &folder).await?;
        if how == Removal::Forced {
            unmount::by_force(&folder).await?;
        // Like the kubelet, a mount that failed and left nothing gets no unmount.
        } else if files::is_occupied(&folder)?
            || (was != Phase::Making && mount::state(&folder)? != mount::State::Missing)
        {
            self.caller(&volume.driver, &volume.spec, &publication.volume_id, Some(&publication.target))
                .await?
                .unmount(&folder)
                .await?;
        }
        self.remove_folder(&folder, Some(publication)).await?;
        siblings::unlink_if_unused(&self.around.layout, &publication.pod.uid)?;
        match device {
            Some(device) if volume.is_inline => self.release_inline_device(device, how).await?,
            Some(device) if was != Phase::Making => self.refuse_if_files_are_open(&device).await?,
            Some(_) => {}
            // The driver has no `detach`. Its pod has to wait instead, since that pod's successor would take the disk.
            None => {
                self.refuse_if_held(&publication.volume_id).await?;
                self.forget_disks_unless_attached(&publication.volume_id).await?;
            }
        }
        let mut redactors = lock(&self.redactors);
        redactors.remove(&*publication.target.to_string_lossy());
        if volume.is_inline || volume.driver.pinned.as_ref().is_some_and(|pinned| !pinned.capabilities.attach)
        {
            redactors.remove(&publication.volume_id);
        }
        Ok(())
    }

    /// A PersistentVolume's device is unmounted only after its last pod has gone. If a file is open on it, that
    /// pod stays instead, since it is where people look for the reason. This is only for Flexor's own mounts: a
    /// driver may have a daemon with open files, which its `unmountdevice` ends.
    async fn refuse_if_files_are_open(&self, device: &Device) -> Result<(), VolumeError> {
        let layout = &self.around.layout;
        if device.progress.mounted_by != Some(Mounter::Flexor) || self.users_of(&device.folder).len() > 1 {
            return Ok(());
        }
        let disks = DiskSet::mounted_under(&device.folder, |point| layout.is_volume_folder(point))?;
        let is_anothers = |point: &Path| layout.is_volume_folder(point) && !point.starts_with(&device.folder);
        if disks.mount_points()?.iter().any(|point| is_anothers(point)) {
            return Ok(());
        }
        disks.open_files().await.map_or(Ok(()), |in_use| Err(in_use.into()))
    }

    /// Removes a folder that a driver was given. Files that it left there may be data, and so they stay.
    pub(super) async fn remove_folder(
        &self,
        folder: &Path,
        user: Option<&Publication>,
    ) -> Result<(), VolumeError> {
        let kept = self.around.layout.leftovers_of(folder);
        let (from, to) = (folder.to_owned(), kept.clone());
        if off_thread(move || files::remove_mount_point(&from, &to)).await? {
            let message = format!(
                "The driver left files in the volume's folder. They are kept on the node in {}: remove them if they are of no value",
                kept.display()
            );
            match user.filter(|user| !user.pod.name.is_empty()) {
                Some(user) => {
                    self.around.events.warning(user.pod.reference(), Problem::new("FilesLeft", message))
                }
                None => tracing::warn!("{message}"),
            }
        }
        files::remove_empty_parents(folder, &self.around.layout.state);
        Ok(())
    }

    pub(super) fn pod_folder(&self, publication: &Publication, volume: &FlexVolume) -> PathBuf {
        self.around.layout.pod_folder(&publication.pod.uid, &volume.driver.name, &publication.name)
    }

    fn learn_secrets(&self, request: &Publish, target: &Path) {
        let MountContext { secrets, pod, .. } = &request.context;
        if !secrets.0.is_empty() {
            let mut redactors = lock(&self.redactors);
            let redactor = redactors.entry(request.volume_id.clone()).or_default();
            redactor.learn_within(secrets, |bytes| self.around.projector.charge(&pod.namespace, bytes));
            let redactor = redactor.clone();
            redactors.insert(target.to_string_lossy().into_owned(), redactor);
        }
    }

    /// A caller for one pod's mount, or with no `target` for the volume as a whole.
    pub(super) async fn caller(
        &self,
        driver: &DriverUse,
        spec: &VolumeSpec,
        volume_id: &str,
        target: Option<&Path>,
    ) -> Result<Caller, VolumeError> {
        let known =
            lock(&self.redactors).get(&*target.map_or(volume_id.into(), Path::to_string_lossy)).cloned();
        let redactor =
            known.unwrap_or_else(|| if driver.saw_secrets { Redactor::blind() } else { Redactor::default() });
        Ok(self
            .around
            .drivers
            .caller(
                driver,
                self.around.layout.call_lock(volume_id),
                redactor,
                spec.namespace.as_deref().unwrap_or_default(),
            )
            .await?)
    }

    /// A call outlives the agent that began it, and may mount something yet.
    pub(super) async fn wait_for_calls(&self, volume_id: &str) -> Result<(), VolumeError> {
        let path = self.around.layout.call_lock(volume_id);
        if path.exists() && !off_thread(move || CallLock::is_free_within(&path, CALL_PATIENCE)).await? {
            return Err(VolumeError::StillRunning);
        }
        Ok(())
    }
}
