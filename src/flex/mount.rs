//! A volume's mount for one pod.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use super::{
    FlexError,
    driver::{Answer, Caller},
    options::{MountContext, VolumeSpec},
};
use crate::host::{
    files,
    mount::{self, State},
    mountinfo, off_thread_within,
};

/// For a daemon that is not among the call's own processes, as one that systemd starts for the driver.
const MOUNT_PATIENCE: Duration = Duration::from_secs(3);

impl Caller {
    /// `device_folder` is what Flexor binds if the driver does not support `mount`.
    pub async fn mount(
        &self,
        volume: &VolumeSpec,
        context: &MountContext,
        folder: &Path,
        device_folder: Option<&Path>,
    ) -> Result<(), FlexError> {
        // After a reboot a symlink driver's link may be there still, and dangle.
        if folder.symlink_metadata().is_err() {
            files::create_folders(folder, 0o750)?;
        }
        let arguments = ["mount", &folder.to_string_lossy(), &volume.mount_json(context)];
        match self.call_mount(&arguments, folder).await? {
            Some(_) => Ok(()),
            None => self.bind_device_folder(device_folder, folder).await,
        }
    }

    /// Makes the `mount` call, and checks a Success unless `verifyMount` is off.
    pub async fn call_mount(&self, arguments: &[&str], folder: &Path) -> Result<Option<Answer>, FlexError> {
        if !self.driver.verify_mount {
            return Ok(self.call(arguments).await?);
        }
        let mut patient = self.clone();
        patient.driver.runner = self.driver.runner.awaiting_mount_on(folder).into();
        let Some(answer) = patient.call(arguments).await? else { return Ok(None) };
        verify(folder, answer.output.clone(), self.driver.timeout).await?;
        Ok(Some(answer))
    }

    pub async fn bind_device_folder(
        &self,
        device_folder: Option<&Path>,
        folder: &Path,
    ) -> Result<(), FlexError> {
        let source = device_folder.ok_or(FlexError::NothingToBind)?.to_owned();
        if self.driver.verify_mount && !mount::state(&source)?.is_mount() {
            return Err(FlexError::NothingToBind);
        }
        let bind = move |folder: &Path| {
            mount::bind(&source, folder).and_then(|()| mount::stop_propagation_to_source(folder))
        };
        Ok(off_thread_within(self.driver.timeout, folder, bind).await?)
    }
}

async fn verify(folder: &Path, output: String, timeout: Duration) -> Result<(), FlexError> {
    let began = Instant::now();
    loop {
        match off_thread_within(timeout, folder, mount::probe).await? {
            State::Mounted => return Ok(()),
            State::Broken(cause) => {
                return Err(FlexError::BrokenMount { folder: folder.to_owned(), cause: cause.into() });
            }
            _ if !mountinfo::under(folder)?.is_empty() => return Ok(()),
            _ if began.elapsed() > MOUNT_PATIENCE => {
                return Err(FlexError::NothingMounted { folder: folder.to_owned(), output });
            }
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
