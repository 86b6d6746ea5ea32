//! Mounts a volume for one pod, and verifies the mount.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use crate::{
    host::{
        files,
        mount::{self, State},
        off_thread_within,
    },
    protocol::{
        StepError,
        call::{Answer, Call},
        driver::Driver,
        options::MountContext,
    },
    state::volume::VolumeSpec,
};

/// How long to wait for a mount by a daemon that is not one of the call's own processes, such as a
/// daemon that systemd starts for the driver.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(3);

/// `device_folder` is what Flexor binds if the driver does not support `mount`. Returns the driver's warning.
pub async fn mount(
    driver: &dyn Driver,
    volume: &VolumeSpec,
    context: &MountContext,
    folder: &Path,
    device_folder: Option<&Path>,
) -> Result<Option<String>, StepError> {
    // Some drivers replace the folder with a symlink. After a reboot that link may still exist,
    // with its target missing.
    if mount::state(folder)? == State::Missing {
        files::create_folders(folder, 0o750)?;
    }
    let call = Call::Mount {
        volume,
        context,
        folder,
    };
    match call_mount(driver, call, folder).await? {
        Some(answer) => Ok(answer.warning),
        None => bind_device_folder(driver, device_folder, folder)
            .await
            .map(|()| None),
    }
}

/// Makes the `mount` call, and checks a Success unless `verifyMount` is off.
pub async fn call_mount(
    driver: &dyn Driver,
    call: Call<'_>,
    folder: &Path,
) -> Result<Option<Answer>, StepError> {
    let Some(answer) = driver.call(call).await? else {
        return Ok(None);
    };
    if driver.settings().verify_mount {
        verify(folder, answer.output.clone(), driver.settings().timeout).await?;
    }
    Ok(Some(answer))
}

pub async fn bind_device_folder(
    driver: &dyn Driver,
    device_folder: Option<&Path>,
    folder: &Path,
) -> Result<(), StepError> {
    let source = device_folder.ok_or(StepError::NothingToBind)?.to_owned();
    if driver.settings().verify_mount && !mount::state(&source)?.is_mount() {
        return Err(StepError::NothingToBind);
    }
    let bind = move |folder: &Path| {
        mount::bind(&source, folder).and_then(|()| mount::stop_propagation_to_source(folder))
    };
    Ok(off_thread_within(driver.settings().timeout, folder, bind).await?)
}

async fn verify(folder: &Path, output: String, timeout: Duration) -> Result<(), StepError> {
    let began = Instant::now();
    loop {
        match off_thread_within(timeout, folder, mount::probe).await? {
            State::Mounted => return Ok(()),
            State::Broken(cause) => {
                return Err(StepError::BrokenMount {
                    folder: folder.to_owned(),
                    cause: cause.into(),
                });
            }
            _ if mount::exists_under(folder)? => return Ok(()),
            _ if began.elapsed() > VERIFY_TIMEOUT => {
                return Err(StepError::NothingMounted {
                    folder: folder.to_owned(),
                    output,
                });
            }
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
