//! Makes and removes the storage of claims, when the controller asks this node to.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use flexor_api::{Action, DriverName, FlexTask, FlexTaskSpec, SecretName};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use super::control::{TaskControl, confirm, inputs_of, spec_of};
use crate::{
    cluster::call,
    host::{
        HostError,
        disk::disk_set::DiskState,
        exec::{call_lock::CallLock, secret_files},
        files, off_thread,
    },
    protocol::{
        call::Call,
        driver::Driver,
        options::{OptionsError, Secrets},
    },
    state::{
        layout::Layout,
        mount_files::{Marker, MountFiles},
        volume::{CommandInputs, DriverUse},
    },
    support::{fail_point, redact::Redactor},
    volumes::{
        VolumeError,
        context::Context,
        flex::{
            device::disks::{forget_disks, refuse_if_held},
            mount::{resize::mounted_publications, unpublish::release_devices_of},
            moving,
        },
    },
};

/// Every running task holds its Secret in memory.
const MAX_SECRET_BYTES: u64 = 256 << 10;

/// No snapshot of etcd that anyone restores is this old.
const MARKER_LIFE: Duration = Duration::from_hours(90 * 24);

/// A claim can go a moment before its last pod's mount. That is worth neither an event nor a backoff.
const UNPUBLISH_WAIT: Duration = Duration::from_secs(10);

pub async fn wait_for_unpublish(cx: &Context, volume_id: &str) {
    let unpublished = async {
        while !mounted_publications(cx, volume_id).is_empty() {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    let _ = tokio::time::timeout(UNPUBLISH_WAIT, unpublished).await;
}

/// A task's driver, ready for `provision`, `clone` or `delete`. The caller holds the volume's lock.
pub struct Storage<'a> {
    task: &'a FlexTaskSpec,
    driver: Box<dyn Driver>,
    secrets: Secrets,
    pub attaches: bool,
}

impl<'a> Storage<'a> {
    pub async fn open(cx: &Context, object: &'a FlexTask) -> Result<Self, VolumeError> {
        let (task, volume) = (&object.spec, &object.spec.volume);
        let secrets = secrets_of(cx, task.secret.as_ref()).await?;
        let name: DriverName = volume.driver.parse().map_err(OptionsError::from)?;
        let pinned = cx.catalogue.pin(&name).await?;
        let attaches = pinned.capabilities.attach;
        let used = DriverUse {
            pinned: Some(pinned),
            name,
            saw_secrets: false,
            inputs: Some(CommandInputs {
                secret_namespace: task.secret.as_ref().map(|secret| secret.namespace.clone()),
                ..inputs_of(volume)
            }),
        };
        let namespace = volume.namespace.as_deref().unwrap_or_default();
        let driver = open_storage_driver(cx, &used, &volume.handle, namespace, &secrets).await?;
        Ok(Self {
            task,
            driver,
            secrets,
            attaches,
        })
    }

    /// Runs `provision`, or `clone` if there is a source. Returns the options that it adds to the volume, or `None` if the
    /// driver has no such command or declines.
    pub async fn make(
        &self,
        control: &TaskControl,
        source: Option<&str>,
    ) -> Result<Option<BTreeMap<String, String>>, VolumeError> {
        let call = Call::Provision {
            volume: &spec_of(&self.task.volume),
            source,
            secrets: &self.secrets,
            mount_has_secret: self.task.volume.has_secrets,
        };
        self.call(control, call).await
    }

    async fn call(
        &self,
        control: &TaskControl,
        call: Call<'_>,
    ) -> Result<Option<BTreeMap<String, String>>, VolumeError> {
        control.check_wanted()?;
        fail_point("task");
        Ok(self.driver.call(call).await?.map(|answer| answer.options))
    }
}

/// Runs `provision` or `delete`, and returns the options that it adds to the volume. The caller holds the volume's lock.
pub async fn run(
    cx: &Context,
    object: &FlexTask,
    control: &TaskControl,
) -> Result<BTreeMap<String, String>, VolumeError> {
    let (storage, volume) = (Storage::open(cx, object).await?, &object.spec.volume);
    let is_made = object.spec.action != Action::Delete;
    let outputs = if is_made {
        storage.make(control, None).await?
    } else {
        check_unused(cx, &volume.handle).await?;
        confirm(cx, object).await?;
        let (volume, secrets) = (&spec_of(volume), &storage.secrets);
        storage
            .call(control, Call::Delete { volume, secrets })
            .await?
    };
    let outputs = outputs.ok_or(VolumeError::NoCommand(object.spec.action.name()))?;
    // A restore of etcd can bring a finished `provision` back. If that run fails, no clean-up may follow.
    let [made, cloning] = [
        cx.layout.made_marker(&volume.handle),
        cx.layout.cloning_marker(&volume.handle),
    ]
    .map(Marker);
    off_thread(move || made.set(is_made).and(cloning.set(false))).await?;
    if !is_made {
        moving::note_deleted(cx, &object.spec).await?;
    }
    Ok(outputs)
}

/// Returns the driver for `provision`, `clone` or `delete`, when no earlier call for the volume runs.
pub async fn open_storage_driver(
    cx: &Context,
    used: &DriverUse,
    volume_id: &str,
    namespace: &str,
    secrets: &Secrets,
) -> Result<Box<dyn Driver>, VolumeError> {
    let (mut redactor, lock) = (Redactor::default(), cx.layout.call_lock(volume_id));
    redactor.learn(&secrets.0);
    let driver = cx
        .catalogue
        .open(used, lock.clone(), redactor, namespace, None)
        .await?;
    // A command from before the agent's restart may still run. The agent waits for it here, because a
    // supervisor that waited could outlive this agent too, and run its command after a later one.
    let timeout = driver.settings().timeout;
    if lock.exists() && !off_thread(move || CallLock::is_free_within(&lock, timeout)).await? {
        return Err(VolumeError::StillRunning);
    }
    Ok(driver)
}

/// Another node may delete a volume that this one has made, so the markers expire.
pub async fn expire_made_markers(folder: PathBuf) {
    loop {
        let folder = folder.clone();
        let expire = move || {
            let age = |file: &PathBuf| file.metadata().ok()?.modified().ok()?.elapsed().ok();
            let mut old = files::list(&folder)?
                .into_iter()
                .filter(|file| age(file) > Some(MARKER_LIFE));
            old.try_for_each(|file| files::remove_file(&file))
        };
        if let Err(error) = off_thread(expire).await {
            tracing::warn!(%error, "an old marker stays");
        }
        tokio::time::sleep(Duration::from_hours(24)).await;
    }
}

/// Removes the Secrets of the tasks that were running when the last agent died. It runs before any new task.
pub fn remove_left_secrets(layout: &Layout) -> Result<(), HostError> {
    for folder in files::list(&layout.call_folders())? {
        if CallLock::holder(&layout.lock_named(&files::name_of(&folder))).is_none() {
            secret_files::write(&folder.join("secrets"), &BTreeMap::new())?;
        }
    }
    Ok(())
}

/// The controller may not know of this node's mounts, so the node asks its own table and its kernel.
pub async fn check_unused(cx: &Context, volume_id: &str) -> Result<(), VolumeError> {
    release_devices_of(cx, volume_id).await?;
    match refuse_if_held(cx, volume_id).await? {
        DiskState::Shared(_, point) => Err(VolumeError::DiskShared(point)),
        _ => forget_disks(cx, volume_id).await,
    }
}

/// Reads a Secret that no pod names, and that the node itself therefore may not read.
pub async fn secrets_of(cx: &Context, secret: Option<&SecretName>) -> Result<Secrets, VolumeError> {
    let Some(SecretName { namespace, name }) = secret else {
        return Ok(Secrets::default());
    };
    let unusable = |cause| VolumeError::GrantedSecret {
        name: format!("{namespace}/{name}"),
        cause,
    };
    let api = Api::<Secret>::namespaced(cx.catalogue.client.clone(), namespace);
    let secret = call(api.get(name)).await.map_err(|error| {
        unusable(match error.code() {
            Some(403) => format!("let the ServiceAccount flexor-agent get it, with a Role in {namespace} that names it"),
            Some(404) => "it was not found: create it, or correct its name".to_owned(),
            _ => error.to_string(),
        })
    })?;
    let secrets = Secrets::from(secret);
    match MountFiles::cost_of(&secrets.0) > MAX_SECRET_BYTES {
        true => Err(unusable(
            "it takes more than 256 KiB, with 5 KiB for each short key: name a smaller Secret"
                .to_owned(),
        )),
        false => Ok(secrets),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_left_secret_is_removed_unless_its_command_still_runs() {
        let top = tempfile::tempdir().unwrap();
        let [state, run, kubelet_root] =
            ["state", "run", "kubelet"].map(|name| top.path().join(name));
        let layout = Layout {
            state,
            run,
            kubelet_root,
            eviction: vec![],
            cgroups: Default::default(),
        };
        files::create_folders(&layout.locks(), 0o700).unwrap();
        let secrets = ["ended", "running"].map(|key| {
            let folder = layout.call_folder(&layout.call_lock(key)).join("secrets");
            files::create_folders(&folder, 0o700).unwrap();
            secret_files::write(&folder, &[("token".to_owned(), vec![1])].into()).unwrap();
            folder.join("token")
        });
        let _lock =
            CallLock::acquire(&layout.call_lock("running"), "delete", Duration::ZERO).unwrap();
        remove_left_secrets(&layout).unwrap();
        assert_eq!(secrets.map(|file| file.exists()), [false, true]);
    }
}
