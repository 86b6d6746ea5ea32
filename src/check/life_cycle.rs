//! Makes the driver calls of one volume's life cycle, and checks the results between the calls.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use super::report::Report;
use crate::{
    host::{
        HostError,
        disk::disk_set::DiskSet,
        exec::supervisor,
        files,
        mount::{
            self, Unmount, mountinfo,
            unmount::{self, UnmountError},
        },
        off_thread_within, process,
    },
    protocol::{
        StepError,
        call::{Call, Sizes},
        driver::{Driver, Settings},
        open,
        options::{self, MountContext},
        probe,
        steps::{self, Access, DeviceMount, Filesystem},
    },
    state::{layout::Layout, volume::VolumeSpec},
    support::{describe, lock},
};

/// How long to wait for the driver's daemons to exit. A FUSE daemon exits shortly after its
/// unmount.
const DAEMON_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LifeCycle {
    pub driver: Box<dyn Driver>,
    pub requires: Vec<String>,
    pub volume: VolumeSpec,
    pub context: MountContext,
    pub assume_blank: bool,
    pub grow: Option<Sizes>,
    pub provisions: bool,
    pub layout: Layout,
    pub report: Arc<Mutex<Report>>,
}

impl LifeCycle {
    fn folder(&self) -> PathBuf {
        self.layout.pod_folder(
            &self.context.pod.uid,
            &self.driver.settings().name,
            &self.volume.name,
        )
    }

    fn device_folder(&self) -> PathBuf {
        self.layout
            .device_folder(&self.driver.settings().name, &self.volume.name, None)
    }

    fn ok_or_report<T>(&self, outcome: Result<T, impl std::error::Error>) -> Option<T> {
        outcome
            .inspect_err(|error| lock(&self.report).fault(describe(error)))
            .ok()
    }

    fn has_commands(&self) -> bool {
        self.driver.settings().program.commands.are_a_driver()
    }

    pub async fn run(&mut self) {
        let content = std::fs::read(&self.driver.settings().program.executable).unwrap_or_default();
        let Some(reply) =
            self.ok_or_report(probe::probe(&*self.driver, &content, &self.requires).await)
        else {
            return;
        };
        if reply.has_null_capabilities {
            lock(&self.report).kubelet_fault(probe::ProbeError::NullCapabilities);
        }
        let capabilities = reply.capabilities;
        self.driver = open(Settings {
            capabilities,
            ..self.driver.settings().clone()
        });
        lock(&self.report).capabilities = Some(capabilities);
        if !self.provisions {
            return self.use_volume().await;
        }
        let given = self.volume.clone();
        if let Some(outputs) = self.provision().await {
            for key in options::add_outputs(&mut self.volume.options, &outputs) {
                lock(&self.report).note(format!(
                    "the output {key:?} is reserved or would replace an option, and is left out"
                ));
            }
            self.use_volume().await;
        }
        self.delete(&given).await;
    }

    /// Runs `provision` twice, as after a crash, and returns its outputs.
    async fn provision(&self) -> Option<BTreeMap<String, String>> {
        let call = Call::Provision {
            volume: &self.volume,
            source: None,
            secrets: &self.context.secrets,
            mount_has_secret: !self.context.secrets.0.is_empty(),
        };
        let first = self.ok_or_report(self.driver.call(call).await)??.options;
        match self.driver.call(call).await {
            Ok(Some(again)) if again.options == first => {}
            Ok(_) => lock(&self.report).fault("provision gives other outputs when it runs again, as after a crash: the volume would get those"),
            Err(_) => lock(&self.report).fault("provision fails when its storage exists, as after a crash: the claim would have to start again"),
        }
        Some(first)
    }

    /// `given` is the volume without the outputs of `provision`.
    async fn delete(&self, given: &VolumeSpec) {
        if !mountinfo::under(&self.layout.state).is_ok_and(|mounts| mounts.is_empty()) {
            return lock(&self.report)
                .note("the volume is still mounted, so its storage is not deleted");
        }
        let delete = |volume| {
            self.driver.call(Call::Delete {
                volume,
                secrets: &self.context.secrets,
            })
        };
        if self.ok_or_report(delete(&self.volume).await).is_some() && delete(given).await.is_err() {
            lock(&self.report).fault("delete fails when nothing is there and it has no outputs, as after a failed provision: the claim would stay Pending");
        }
    }

    async fn use_volume(&self) {
        if !self.driver.settings().capabilities.attach {
            return self.mount_and_unmount(None).await;
        }
        let node = self.driver.settings().node.clone();
        let Some(device) =
            self.ok_or_report(steps::attach(&*self.driver, &self.volume, &node).await)
        else {
            return;
        };
        if let Some(device) = self.ok_or_report(self.mount_device(&node, device).await) {
            self.mount_and_unmount(Some(&device)).await;
        }
        if self.ok_or_report(self.unmount_device().await).is_some() {
            let marker =
                self.layout
                    .detach_marker(&self.driver.settings().name, &self.volume.name, &node);
            self.ok_or_report(
                steps::detach(&*self.driver, &self.volume, &node, true, &marker).await,
            );
            let again = Call::Detach {
                volume: &self.volume,
                node: &node,
            };
            if self.has_commands() && self.driver.call(again).await.is_err() {
                lock(&self.report).fault(
                    "detach fails when nothing is attached and FLEXOR_DEVICE is empty, as after a reboot: the volume could never leave its node",
                );
            }
            // The check never retries a detach, so nothing will read the marker.
            self.ok_or_report(files::remove_file(&marker));
            files::remove_empty_parents(&marker, &self.layout.state);
        }
    }

    async fn mount_device(&self, node: &str, device: String) -> Result<String, StepError> {
        let (driver, volume, folder) = (&*self.driver, &self.volume, self.device_folder());
        let device = steps::wait_for_attach(
            &*self.driver,
            volume,
            &steps::confirm_attached(&*self.driver, volume, node, device).await?,
        )
        .await?;
        if steps::mount_device(&*self.driver, volume, &folder, &device).await?
            == DeviceMount::Fallback
        {
            let plan =
                steps::plan_filesystem(&*self.driver, volume, &device, self.assume_blank).await?;
            if plan.needs_format {
                lock(&self.report).note(format!(
                    "{device} is blank, and is formatted as {}",
                    plan.fs_type
                ));
                driver.disks().format(&device, &plan.fs_type).await?;
            }
            let access = if volume.read_only {
                Access::ReadOnly
            } else {
                Access::Writable
            };
            let filesystem = Filesystem {
                device: &device,
                folder: &folder,
                fs_type: &plan.fs_type,
                options: &[],
                access,
            };
            if let Some(error) =
                steps::mount_filesystem(&*self.driver, &filesystem, |_| false).await?
            {
                lock(&self.report).note(format!(
                    "the filesystem could not be grown to fill {device}: {error}"
                ));
            }
        }
        Ok(device)
    }

    /// Calls `unmountdevice` directly, because Flexor's own unmount code would hide what the driver
    /// leaves behind.
    async fn unmount_device(&self) -> Result<(), StepError> {
        let folder = self.device_folder();
        let disks = DiskSet::mounted_under(&folder, |point| point.starts_with(&folder))?;
        let is_mounted = || mountinfo::under(&folder).map(|mounts| !mounts.is_empty());
        if is_mounted()?
            && self
                .driver
                .call(Call::UnmountDevice { folder: &folder })
                .await?
                .is_some()
            && is_mounted()?
        {
            lock(&self.report).kubelet_fault(
                "unmountdevice replied Success, but left a mount: the volume would stay attached",
            );
        }
        let unmount = |folder: &Path| mount::unmount_all(folder, Unmount::Gently);
        off_thread_within(self.driver.settings().timeout, &folder, unmount).await?;
        let holder = steps::holder_of(&*self.driver, &disks, &folder).await?;
        holder.map_or(Ok(()), |in_use| Err(UnmountError::from(in_use).into()))
    }

    async fn expand(&self, device: &str, sizes: Sizes) -> Result<(), StepError> {
        let size = || mount::usage(&self.folder()).map(|(bytes, _)| bytes.total);
        let before = size()?;
        steps::expand_volume(&*self.driver, &self.volume, &self.device_folder(), sizes).await?;
        if self.driver.settings().capabilities.requires_fs_resize {
            steps::expand_filesystem(&*self.driver, &self.volume, device, &self.folder(), sizes)
                .await?;
        }
        lock(&self.report).note(format!(
            "the filesystem had {before} bytes, and now has {}",
            size()?
        ));
        Ok(())
    }

    async fn mount_and_unmount(&self, device: Option<&str>) {
        let (folder, device_folder) = (self.folder(), device.map(|_| self.device_folder()));
        let is_mounted = self
            .ok_or_report(
                steps::mount(
                    &*self.driver,
                    &self.volume,
                    &self.context,
                    &folder,
                    device_folder.as_deref(),
                )
                .await,
            )
            .map(|warning| {
                warning.map(|text| {
                    lock(&self.report).note(format!("the volume is mounted, but {text}"))
                })
            })
            .is_some();
        let is_occupied = || files::is_occupied(&folder).unwrap_or(true);
        if !is_mounted && !is_occupied() {
            return;
        }
        if !is_mounted {
            lock(&self.report).note("the failed mount left something behind, which the kubelet takes for a success when it retries");
        } else if self.volume.read_only
            && mountinfo::at(&folder)
                .ok()
                .flatten()
                .is_some_and(|mount| !mount.is_read_only())
        {
            lock(&self.report).note("the mount is writable though \"ro\" was asked for. Flexor enforces it on the pod's mount");
        }
        if is_mounted {
            let (volume, context) = (&self.volume, &self.context);
            self.ok_or_report(
                self.driver
                    .call(Call::Refresh {
                        volume,
                        context,
                        folder: &folder,
                    })
                    .await,
            );
        }
        if let Some(sizes) = self.grow.filter(|_| is_mounted) {
            self.ok_or_report(self.expand(device.unwrap_or_default(), sizes).await);
        }
        // Call the driver directly, because Flexor's own unmount code would hide what the driver
        // leaves behind.
        let call = Call::Unmount { folder: &folder };
        let answer = self.ok_or_report(self.driver.call(call).await);
        if matches!(answer, Some(Some(_))) {
            if self.has_commands() {
                self.ok_or_report(unmount::safely(&folder, self.driver.settings().timeout).await);
                if self.driver.call(call).await.is_err() {
                    lock(&self.report).note("unmount fails when nothing is mounted, as after a reboot. Flexor goes on, but keeps what is in FLEXOR_STATE");
                }
            } else if is_occupied() {
                lock(&self.report).kubelet_fault("unmount replied Success, but left a mount or files: the pod would stay Terminating");
            } else if folder.exists() && self.driver.call(call).await.is_err() {
                lock(&self.report).note("unmount fails when nothing is mounted, as after a reboot. The kubelet retries that for ever; Flexor does not");
            }
        }
        self.ok_or_report(mount::unmount_all(&folder, Unmount::Detach));
        if matches!(answer, Some(None)) && folder.is_dir() && !folder.is_symlink() && is_occupied()
        {
            lock(&self.report).kubelet_fault("unmount is not supported, and files are left in the folder: the pod would stay Terminating");
        }
    }

    /// Kills the processes that the driver left running, and removes the folders. Files that the
    /// driver left are kept.
    pub fn clean_up(&self, root: &Path) {
        let began = std::time::Instant::now();
        let daemons = || {
            process::descendants()
                .into_iter()
                .map(|process| process.name)
                .filter(|name| !["flexor", "exe"].contains(&&**name))
        };
        while daemons().next().is_some() && began.elapsed() < DAEMON_EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        if let Some(name) = daemons().next() {
            lock(&self.report).note(format!(
                "the process {name:?} outlived the volume, and is killed"
            ));
        }
        supervisor::kill_tree(Some(DAEMON_EXIT_TIMEOUT));
        let state = &self.layout.state;
        self.ok_or_report(
            mount::unmount_all(state, Unmount::Detach)
                .and_then(|()| files::remove_file(&self.driver.settings().lock)),
        );
        for folder in [self.folder(), self.device_folder()] {
            let _ = files::remove_entry(&folder);
            files::remove_empty_parents(&folder, state);
        }
        if remove_own_files(&self.layout, root).is_err() {
            lock(&self.report).note(format!(
                "the driver left files, which are kept in {}",
                root.display()
            ));
        }
    }
}

/// Fails if anything is left in `root` that the check did not put there.
pub fn remove_own_files(layout: &Layout, root: &Path) -> Result<(), HostError> {
    files::detach_and_remove(&layout.run)?;
    for folder in [layout.drivers(), layout.mount_states()] {
        files::remove_foreign_tree(&folder)?;
    }
    files::remove_entry(&layout.state).and_then(|()| files::remove_entry(root))
}
