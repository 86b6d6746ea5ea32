//! Describes a volume's fault, with what is known of the daemon that served it.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use flexor_api::Problem;

use crate::{
    host::{
        exec::daemon_log::{DaemonEnd, DaemonLog, KEPT_BYTES},
        mount::health::Fault,
    },
    state::mount_files::MountFiles,
    volumes::{context::Context, flex::mount::folders::driver_folders},
};

/// The mount dies with its daemon, and the supervisor writes the log a moment later.
const LOG_TIMEOUT: Duration = Duration::from_millis(250);
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Diagnosis {
    end: Option<DaemonEnd>,
    output: String,
}

fn read_log(cx: &Context, folders: &[PathBuf]) -> Option<DaemonLog> {
    (folders.iter())
        .find_map(|folder| DaemonLog::read(&MountFiles::of(&cx.layout, folder).in_memory))
}

impl Diagnosis {
    /// `key` is the volume's row, and the daemon mounted on one of the `folders`.
    fn of(cx: &Context, key: &Path, folders: &[PathBuf]) -> Self {
        let DaemonLog { output, end, .. } = read_log(cx, folders).unwrap_or_default();
        // The supervisor has redacted the output, but may have missed a short-lived version of the Secret.
        let redactor = cx.table.with_mount(key, |row| row.redactor.clone());
        Self {
            end,
            output: redactor.unwrap_or_default().tail(&output),
        }
    }

    pub async fn of_dead(cx: &Context, key: &Path, folders: &[PathBuf]) -> Self {
        let began = Instant::now();
        while began.elapsed() < LOG_TIMEOUT
            && read_log(cx, folders).is_some_and(|log| log.end.is_none())
        {
            tokio::time::sleep(LOG_POLL_INTERVAL).await;
        }
        Self::of(cx, key, folders)
    }

    /// `state` completes a sentence about the volume.
    pub fn message(&self, volume: &str, state: &str, advice: Option<&str>) -> String {
        let mut sentences = vec![format!("The volume {volume:?} {state}")];
        sentences.extend(self.end.map(|end| format!("Its daemon {end}")));
        sentences.extend(advice.map(str::to_owned));
        if !self.output.is_empty() {
            sentences.push(format!("The daemon's last output: {}", self.output));
        }
        sentences.join(". ")
    }
}

/// Returns all that is kept of the output of a volume's daemon. A native volume's target is its driver's folder.
pub fn daemon_output(cx: &Context, target: &Path) -> Option<String> {
    let folders =
        (cx.table.get(target)).map_or(vec![target.to_owned()], |found| driver_folders(cx, &found));
    let redactor = cx.table.with_mount(target, |row| row.redactor.clone());
    Some(
        redactor
            .unwrap_or_default()
            .last_lines(&read_log(cx, &folders)?.output, KEPT_BYTES),
    )
}

/// Describes a fault that Flexor does not heal.
pub async fn describe_fault(
    cx: &Context,
    key: &Path,
    volume: &str,
    fault: Fault,
    folders: &[PathBuf],
) -> Problem {
    let (diagnosis, advice) = match fault.is_dead() {
        true => (
            Diagnosis::of_dead(cx, key, folders).await,
            "Delete its pods on this node to have it mounted again",
        ),
        false => (
            Diagnosis {
                end: None,
                ..Diagnosis::of(cx, key, folders)
            },
            "It may recover by itself",
        ),
    };
    Problem::new(
        "VolumeBroken",
        diagnosis.message(volume, &fault.to_string(), Some(advice)),
    )
}
