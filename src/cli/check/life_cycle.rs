//! The calls of one volume's life, and what is checked between them.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use super::report::Report;
use crate::{
    flex::{
        FlexError,
        device::DeviceMount,
        driver::Caller,
        filesystem::{Access, Filesystem},
        options::{MountContext, VolumeSpec},
        preflight,
    },
    host::{
        disk_set::DiskSet,
        files,
        mount::{self, Unmount},
        mountinfo, off_thread_within, process, supervisor,
        unmount::UnmountError,
    },
    support::{describe, lock},
    volume::layout::Layout,
};

/// A FUSE daemon ends a moment after its unmount.
const DAEMON_PATIENCE: Duration = Duration::from_secs(2);

pub struct Rehearsal {
    pub caller: Caller,
    pub volume: VolumeSpec,
    pub context: MountContext,
    pub assume_blank: bool,
    /// From and to, in bytes.
    pub grow: Option<(i64, i64)>,
    pub layout: Layout,
    pub report: Arc<Mutex<Report>>,
}

impl Rehearsal {
    fn folder(&self) -> PathBuf {
        self.layout.pod_folder(&self.context.pod.uid, &self.caller.driver.name, &self.volume.name)
    }

    fn device_folder(&self) -> PathBuf {
        self.layout.device_folder(&self.caller.driver.name, &self.volume.name, None)
    }

    fn passes<T>(&self, outcome: Result<T, impl std::error::Error>) -> Option<T> {
        outcome.inspect_err(|error| lock(&self.report).fault(describe(error))).ok()
    }

    pub async fn run(&mut self, content: &[u8]) {
        let Some(reply) = self.passes(preflight::probe(&self.caller, content, &[]).await) else {
            return;
        };
        if reply.has_null_capabilities {
            lock(&self.report).trip(preflight::ProbeError::NullCapabilities);
        }
        let capabilities = reply.capabilities;
        self.caller.driver.capabilities = capabilities;
        lock(&self.report).capabilities = Some(capabilities);
        if !capabilities.attach {
            return self.mount_and_unmount(None).await;
        }
        let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let Some(device) = self.passes(self.caller.attach(&self.volume, &node).await) else { return };
        if let Some(device) = self.passes(self.mount_device(&node, device).await) {
            self.mount_and_unmount(Some(&device)).await;
        }
        if self.passes(self.unmount_device().await).is_some() {
            let marker = self.layout.detach_marker(&self.caller.driver.name, &self.volume.name, &node);
            self.passes(self.caller.detach(&self.volume, &node, true, &marker).await);
            // There is no second try to read it.
            self.passes(files::remove_file(&marker));
            files::remove_empty_parents(&marker, &self.layout.state);
        }
    }

    async fn mount_device(&self, node: &str, device: String) -> Result<String, FlexError> {
        let (caller, volume, folder) = (&self.caller, &self.volume, self.device_folder());
        let device =
            caller.wait_for_attach(volume, &caller.confirm_attached(volume, node, device).await?).await?;
        if caller.mount_device(volume, &folder, &device).await? == DeviceMount::Fallback {
            let plan = caller.plan_filesystem(volume, &device, self.assume_blank).await?;
            if plan.needs_format {
                lock(&self.report).note(format!("{device} is blank, and is formatted as {}", plan.fs_type));
                caller.disks().format(&device, &plan.fs_type).await?;
            }
            let access = if volume.read_only { Access::ReadOnly } else { Access::Writable };
            let filesystem =
                Filesystem { device: &device, folder: &folder, fs_type: &plan.fs_type, options: &[], access };
            if let Some(error) = caller.mount_filesystem(&filesystem, |_| false).await? {
                lock(&self.report)
                    .note(format!("the filesystem could not be grown to fill {device}: {error}"));
            }
        }
        Ok(device)
    }

    /// Not with Flexor's own code, which would hide what the driver leaves.
    async fn unmount_device(&self) -> Result<(), FlexError> {
        let folder = self.device_folder();
        let disks = DiskSet::mounted_under(&folder, |point| point.starts_with(&folder))?;
        let is_mounted = || mountinfo::under(&folder).map(|mounts| !mounts.is_empty());
        if is_mounted()?
            && self.caller.call(&["unmountdevice", &folder.to_string_lossy()]).await?.is_some()
            && is_mounted()?
        {
            lock(&self.report)
                .trip("unmountdevice replied Success, but left a mount: the volume would stay attached");
        }
        let unmount = |folder: &Path| mount::unmount_all(folder, Unmount::Gently);
        off_thread_within(self.caller.driver.timeout, &folder, unmount).await?;
        let holder = self.caller.holder_of(&disks, &folder).await?;
        holder.map_or(Ok(()), |in_use| Err(UnmountError::from(in_use).into()))
    }

    async fn expand(&self, device: &str, (old, new): (i64, i64)) -> Result<(), FlexError> {
        let size = || mount::usage(&self.folder()).map(|(bytes, _)| bytes.total);
        let before = size()?;
        self.caller.expand_volume(&self.volume, &self.device_folder(), new, old).await?;
        if self.caller.driver.capabilities.requires_fs_resize {
            self.caller.expand_filesystem(&self.volume, device, &self.folder(), new, old).await?;
        }
        lock(&self.report).note(format!("the filesystem had {before} bytes, and now has {}", size()?));
        Ok(())
    }

    async fn mount_and_unmount(&self, device: Option<&str>) {
        let (folder, device_folder) = (self.folder(), device.map(|_| self.device_folder()));
        let is_mounted = self
            .passes(self.caller.mount(&self.volume, &self.context, &folder, device_folder.as_deref()).await)
            .is_some();
        let is_occupied = || files::is_occupied(&folder).unwrap_or(true);
        if !is_mounted && !is_occupied() {
            return;
        }
        if !is_mounted {
            lock(&self.report).note("the failed mount left something behind, which the kubelet takes for a success when it retries");
        } else if self.volume.read_only
            && mountinfo::at(&folder).ok().flatten().is_some_and(|mount| !mount.is_read_only())
        {
            lock(&self.report).note(
                "the mount is writable though \"ro\" was asked for. Flexor enforces it on the pod's mount",
            );
        }
        if let Some(sizes) = self.grow.filter(|_| is_mounted) {
            self.passes(self.expand(device.unwrap_or_default(), sizes).await);
        }
        // Called directly, since Flexor's own unmount would hide what the driver leaves.
        let arguments = ["unmount", &folder.to_string_lossy()];
        let answer = self.passes(self.caller.call(&arguments).await);
        if matches!(answer, Some(Some(_))) {
            if is_occupied() {
                lock(&self.report).trip(
                    "unmount replied Success, but left a mount or files: the pod would stay Terminating",
                );
            } else if folder.exists() && self.caller.call(&arguments).await.is_err() {
                lock(&self.report).note("unmount fails when nothing is mounted, as after a reboot. The kubelet retries that for ever; Flexor does not");
            }
        }
        self.passes(mount::unmount_all(&folder, Unmount::Detach));
        if matches!(answer, Some(None)) && folder.is_dir() && !folder.is_symlink() && is_occupied() {
            lock(&self.report).trip(
                "unmount is not supported, and files are left in the folder: the pod would stay Terminating",
            );
        }
    }

    /// Ends what the driver left running, and removes the folders. Files that it left are kept.
    pub fn clear_away(&self, root: &Path) {
        let began = std::time::Instant::now();
        let daemons = || {
            process::descendants()
                .into_iter()
                .map(|process| process.name)
                .filter(|name| !["flexor", "exe"].contains(&&**name))
        };
        while daemons().next().is_some() && began.elapsed() < DAEMON_PATIENCE {
            std::thread::sleep(Duration::from_millis(20));
        }
        if let Some(name) = daemons().next() {
            lock(&self.report).note(format!("the process {name:?} outlived the volume, and is killed"));
        }
        supervisor::kill_tree(Some(DAEMON_PATIENCE));
        let state = &self.layout.state;
        self.passes(
            mount::unmount_all(state, Unmount::Detach).and_then(|()| files::remove_file(&self.caller.lock)),
        );
        for folder in [self.folder(), self.device_folder()] {
            let _ = files::remove_entry(&folder);
            files::remove_empty_parents(&folder, state);
        }
        if files::remove_entry(state).and_then(|()| files::remove_entry(root)).is_err() {
            lock(&self.report).note(format!("the driver left files, which are kept in {}", root.display()));
        }
    }
}
