//! Sets up a volume's driver for its calls, with the volume's lock file and the secrets to redact.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use flexor_api::{CallReport, Problem};

use crate::{
    host::{
        exec::{
            call_lock::CallLock,
            supervisor::{End, Outcome},
        },
        off_thread,
    },
    protocol::{
        driver::{Driver, Observer},
        options::Secrets,
    },
    state::{
        mount_files::MountFiles,
        volume::{DriverUse, FlexVolume, Publication, VolumeSpec},
    },
    support::redact::Redactor,
    volumes::{
        context::Context,
        error::VolumeError,
        table::{Table, row::MountRow},
    },
};

const CALL_WAIT_TIMEOUT: Duration = Duration::from_secs(100);
const KEPT_OUTPUT_BYTES: usize = 600;

/// Stores secrets for redaction, both for this target and for the calls that are
/// about the whole volume and not about one pod.
pub fn remember_secrets(cx: &Context, publication: &Publication, secrets: &Secrets) {
    let Publication {
        volume_id,
        target,
        pod,
        ..
    } = publication;
    if !secrets.0.is_empty() {
        let mut redactor = known_redactor(&cx.table, volume_id, None).unwrap_or_default();
        redactor.learn_within(&secrets.0, |bytes| {
            cx.budget.of(&pod.namespace).try_charge(bytes)
        });
        cx.table
            .with_volume(volume_id, |row| row.redactor = Some(redactor.clone()));
        cx.table
            .with_mount(target, |row| row.redactor = Some(redactor));
    }
}

fn known_redactor(table: &Table, volume_id: &str, target: Option<&Path>) -> Option<Redactor> {
    match target {
        Some(target) => table.with_mount(target, |row| row.redactor.clone()),
        None => table.with_volume(volume_id, |row| row.redactor.clone()),
    }
}

/// Charges the namespace for the files in which commands get the secrets.
pub fn charge_secret_files(
    cx: &Context,
    publication: &Publication,
    secrets: &Secrets,
) -> Result<(), VolumeError> {
    if secrets.0.is_empty() {
        return Ok(());
    }
    let empty = || cx.budget.of(&publication.pod.namespace).empty_charge();
    let resize = |row: &mut MountRow| {
        row.secret_files
            .get_or_insert_with(empty)
            .try_resize(MountFiles::cost_of(&secrets.0))
    };
    Ok(cx.table.with_mount(&publication.target, resize)?)
}

/// Returns the driver, set up for one pod's mount or, with no `target`, for the whole volume.
pub async fn open_driver(
    cx: &Context,
    driver: &DriverUse,
    spec: &VolumeSpec,
    volume_id: &str,
    target: Option<&Path>,
) -> Result<Box<dyn Driver>, VolumeError> {
    let redactor = known_redactor(&cx.table, volume_id, target).unwrap_or_else(|| {
        if driver.saw_secrets {
            Redactor::withholding_all()
        } else {
            Redactor::default()
        }
    });
    let namespace = spec.namespace.as_deref().unwrap_or_default();
    let observer = observer(cx.table.clone(), volume_id, target, redactor.clone());
    Ok(cx
        .catalogue
        .open(
            driver,
            cx.layout.call_lock(volume_id),
            redactor,
            namespace,
            Some(observer),
        )
        .await?)
}

/// Waits for the volume's running calls to end. A call keeps running after the agent that started
/// it has exited, and may still mount something.
pub async fn wait_for_calls(cx: &Context, volume_id: &str) -> Result<(), VolumeError> {
    let path = cx.layout.call_lock(volume_id);
    if path.exists()
        && !off_thread(move || CallLock::is_free_within(&path, CALL_WAIT_TIMEOUT)).await?
    {
        return Err(VolumeError::StillRunning);
    }
    Ok(())
}

/// Returns the driver for the calls about one pod's mount.
pub async fn open_pod_driver(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Box<dyn Driver>, VolumeError> {
    let Publication {
        volume_id, target, ..
    } = publication;
    open_driver(cx, &volume.driver, &volume.spec, volume_id, Some(target)).await
}

/// A call with no `target` is about the whole volume, and is logged for each of its pods.
fn observer(
    table: Arc<Table>,
    volume_id: &str,
    target: Option<&Path>,
    redactor: Redactor,
) -> Observer {
    let (volume_id, target): (String, Option<PathBuf>) =
        (volume_id.to_owned(), target.map(Into::into));
    Arc::new(
        move |arguments: &[&str], outcome: &Outcome, took: Duration| {
            // The Secret may have changed during the call.
            let redactor = known_redactor(&table, &volume_id, target.as_deref())
                .unwrap_or_else(|| redactor.clone());
            let streams = [&outcome.stdout, &outcome.stderr]
                .map(|text| redactor.last_lines(text, KEPT_OUTPUT_BYTES));
            let call = CallReport {
                call: arguments.first().copied().unwrap_or_default().to_owned(),
                age_seconds: 0,
                milliseconds: took.as_millis().try_into().unwrap_or(u64::MAX),
                end: describe_end(&outcome.end),
                output: streams.join("\n").trim().to_owned(),
            };
            let is_user = |row: &MountRow| {
                row.publication()
                    .is_some_and(|own| own.volume_id == volume_id)
            };
            match &target {
                Some(target) => table.with_mount(target, |row| row.calls.push(&call)),
                None => drop(table.with_rows(|_, row: &mut MountRow| {
                    is_user(row).then(|| row.calls.push(&call))
                })),
            }
        },
    )
}

fn describe_end(end: &End) -> String {
    match end {
        End::Exited(code) => format!("exit code {code}"),
        End::Signalled(signal) => format!("signal {signal}"),
        End::TimedOut => "timed out".to_owned(),
        End::NeverMounted => "mounted nothing in time".to_owned(),
        End::Overlapped => "not started, since an earlier call still ran".to_owned(),
        End::NotStarted { .. } => "not started".to_owned(),
    }
}

/// Tells the pod of a volume that works, but not in the way that its author may expect.
pub fn warn_pod(cx: &Context, publication: &Publication, warning: Option<String>) {
    if let Some(warning) = warning {
        let message = format!(
            "The volume {:?} is mounted, but {warning}",
            publication.name
        );
        let problem = Problem::new("VolumeWarning", message);
        cx.events.warning(publication.pod.reference(), problem);
    }
}
