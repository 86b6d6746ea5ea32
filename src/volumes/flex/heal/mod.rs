//! Heals a volume whose FUSE daemon has died: the driver mounts it again, and the new mount replaces the dead one.
//!
//! This file decides when to try, and tells the pod. Each step looks at the mounts as they are, so a try can
//! follow a crash at any point.

mod dead_files;
pub mod diagnosis;
mod error;
pub mod health;
mod remount;
mod secret_edits;
mod spread;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::Problem;
use tokio::sync::Notify;
use tracing::Instrument;

pub use self::remount::{is_disconnected, mount_again, needs_mount};
use self::{diagnosis::Diagnosis, error::HealError, secret_edits::SecretEdits};
use super::mount::folders::{device_folder, pod_folder};
use crate::{
    host::container::container_mounts::Progress,
    state::{
        mount_files::{Marker, MountFiles},
        volume::{FlexVolume, Kind, Phase, Publication},
    },
    support::{Backoff, describe},
    telemetry::metrics,
    volumes::{context::Context, report::listing},
};

/// A daemon that lives this long has recovered.
const STABLE_TIME: Duration = Duration::from_secs(10);
/// After this many deaths in a row, the next mount waits.
const QUICK_HEALINGS: u32 = 3;
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(120)];
/// The first pause lets a short command end, which is no fault.
const DEAD_FILE_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
const STARTING_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Whether the volume's driver wants its mounts healed.
pub fn is_enabled(cx: &Context, target: &Path) -> bool {
    wanted(cx, target).is_some()
}

/// Whether an earlier agent ended while it healed the volume.
pub fn was_interrupted(cx: &Context, target: &Path) -> bool {
    wanted(cx, target)
        .is_some_and(|(publication, volume)| marker(cx, &publication, &volume).is_set())
}

/// The marker is set from a death until the containers have been looked at for the last time.
fn marker(cx: &Context, publication: &Publication, volume: &FlexVolume) -> Marker {
    MountFiles::of(&cx.layout, &pod_folder(cx, publication, volume)).healing_marker()
}

/// Returns the volume if it should still be healed.
fn wanted(cx: &Context, target: &Path) -> Option<(Publication, FlexVolume)> {
    let publication = cx
        .table
        .get(target)
        .filter(|found: &Publication| found.phase == Phase::Ready)?;
    match publication.kind.clone() {
        Kind::Flex(volume) if cx.catalogue.heals(&volume.driver) => Some((publication, *volume)),
        _ => None,
    }
}

/// Runs until the volume has worked for a while, or has gone. `died` is notified when the target is found dead.
pub async fn heal(cx: Arc<Context>, target: PathBuf, died: Arc<Notify>) {
    let Some((publication, volume)) = wanted(&cx, &target) else {
        return;
    };
    let span = listing::recorded(publication.clone()).span();
    let (sender, secret_edits) = SecretEdits::new();
    cx.table
        .with_mount(&target, |row| row.secret_hash = Some(sender));
    let mut healer = Healer {
        cx,
        publication,
        volume,
        deaths: 0,
        cause: None,
        mounted_at: Instant::now(),
        backoff: Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]),
        last_problem: None,
    };
    healer.run(&died, secret_edits).instrument(span).await;
}

struct Healer {
    cx: Arc<Context>,
    publication: Publication,
    volume: FlexVolume,
    /// The deaths that each came within [`STABLE_TIME`] of a mount.
    deaths: u32,
    /// What is known of the death that has not been healed yet, and when it was noticed.
    cause: Option<(Diagnosis, Instant)>,
    mounted_at: Instant,
    backoff: Backoff,
    last_problem: Option<Problem>,
}

impl Healer {
    async fn run(&mut self, died: &Notify, mut secret_edits: SecretEdits) {
        loop {
            self.notice_death().await;
            let Some(outcome) = self.try_once().await else {
                return;
            };
            let (pause, ends_at_death) = match outcome {
                Ok(progress) => {
                    self.report_healed();
                    let rest = STABLE_TIME.checked_sub(self.mounted_at.elapsed());
                    if progress == Progress::Done || rest.is_none() {
                        tokio::select! {
                            () = died.notified() => continue,
                            () = self.report_dead_files() => {}
                        }
                    }
                    match rest {
                        // A marker that stays costs only one more look.
                        None => {
                            return marker(&self.cx, &self.publication, &self.volume)
                                .set(false)
                                .unwrap_or(());
                        }
                        Some(_) if progress == Progress::Starting => (STARTING_POLL_INTERVAL, true),
                        // The last look finds a container whose start was slow.
                        Some(rest) => (rest, true),
                    }
                }
                Err(error) => {
                    self.report_failure(&error);
                    (self.backoff.next_delay(), !error.is_about_mounting())
                }
            };
            tokio::select! {
                () = died.notified(), if ends_at_death => {}
                // A new password may be all that the mount lacks.
                () = secret_edits.next(), if !ends_at_death => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Keeps the volume unhealthy for as long as a process of the pod has a file of a dead mount.
    async fn report_dead_files(&mut self) {
        let mount = MountFiles::of(
            &self.cx.layout,
            &pod_folder(&self.cx, &self.publication, &self.volume),
        );
        let mut pauses = Backoff::new(DEAD_FILE_PAUSES[0], DEAD_FILE_PAUSES[1]);
        for looks in 0.. {
            match dead_files::holders(&self.publication, &mount).await {
                Ok(holders) if holders.is_empty() => break,
                Ok(holders) if looks > 0 => {
                    let state = format!(
                        "is mounted again, but a working folder or an open file of the dead mount is still held by {}. \
                         Restart that container, or delete the pod",
                        holders.names()
                    );
                    self.report_broken(&state, None);
                }
                Ok(_) => {}
                // The mount has stalled, and the health check reports that.
                Err(_) if looks == 0 => return,
                Err(_) => {}
            }
            pauses.wait().await;
        }
        self.cx.table.set_unhealthy(&self.publication.target, false);
    }

    /// Notes a new death, and waits if the daemon keeps dying.
    async fn notice_death(&mut self) {
        let Self {
            cx,
            publication,
            volume,
            ..
        } = &*self;
        if self.cause.is_some() || !is_disconnected(&publication.target).await.unwrap_or(false) {
            return;
        }
        let noticed = Instant::now();
        let folders = [
            pod_folder(cx, publication, volume),
            device_folder(cx, publication, volume),
        ];
        let diagnosis = Diagnosis::of_dead(cx, &publication.target, &folders).await;
        self.cause = Some((diagnosis, noticed));
        if self.mounted_at.elapsed() > STABLE_TIME {
            self.deaths = 0;
            self.backoff.reset();
        }
        self.deaths += 1;
        if self.deaths > QUICK_HEALINGS {
            self.report_broken("is broken, since its daemon keeps dying. It is mounted again after a growing pause", None);
            self.backoff.wait().await;
        }
    }

    /// Returns `None` if the volume is no longer to be healed.
    async fn try_once(&mut self) -> Option<Result<Progress, HealError>> {
        let _lock = self.cx.locks.take(&self.publication.volume_id).await;
        // The kubelet may have published the volume again, with another revision.
        (self.publication, self.volume) = wanted(&self.cx, &self.publication.target)?;
        let Self {
            cx,
            publication,
            volume,
            mounted_at,
            cause,
            ..
        } = self;
        let attempt = async {
            marker(cx, publication, volume).set(true)?;
            if remount::remount(cx, publication, volume, cause.is_some()).await? {
                *mounted_at = Instant::now();
            }
            spread::spread(cx, publication, volume).await
        };
        Some(attempt.await)
    }

    fn count(&self, outcome: &str) {
        metrics::healing(self.volume.driver.name.as_str(), outcome);
    }

    fn report_healed(&mut self) {
        let Self {
            cx, publication, ..
        } = &*self;
        cx.table.set_unhealthy(&publication.target, false);
        self.last_problem = None;
        let Some((diagnosis, noticed)) = self
            .cause
            .take()
            .filter(|(_, noticed)| *noticed < self.mounted_at)
        else {
            return;
        };
        self.count("healed");
        tracing::info!(
            outcome = "success",
            duration_ms = noticed.elapsed().as_millis(),
            "heal"
        );
        let Self {
            cx, publication, ..
        } = &*self;
        let advice = "Files that were open in it have to be opened again";
        let message = diagnosis.message(
            &publication.name,
            "was mounted again, since its daemon had gone",
            Some(advice),
        );
        cx.table.record_error(&publication.target, &message);
        cx.events.normal(
            publication.pod.reference(),
            Problem::new("VolumeHealed", message),
        );
    }

    fn report_failure(&mut self, error: &HealError) {
        let cause = describe(error);
        if error.is_about_a_part() {
            self.report_broken(&format!("works again on the node, but {cause}"), None);
            if self.cause.take().is_some() {
                self.count("partial");
            }
        } else {
            let advice = error.may_pass().then_some(
                "Fix the cause and keep the pod, since Flexor tries again within about two minutes",
            );
            self.report_broken(
                &format!("is broken, and cannot be healed yet: {cause}"),
                advice,
            );
            self.count("failed");
        }
    }

    /// `state` completes a sentence about the volume.
    fn report_broken(&mut self, state: &str, advice: Option<&str>) {
        let Self {
            cx,
            publication,
            cause,
            last_problem,
            ..
        } = self;
        let unknown = Diagnosis::default();
        let diagnosis = cause.as_ref().map_or(&unknown, |(diagnosis, _)| diagnosis);
        let problem = Problem::new(
            "VolumeBroken",
            diagnosis.message(&publication.name, state, advice),
        );
        cx.table.set_unhealthy(&publication.target, true);
        if last_problem.replace(problem.clone()).as_ref() != Some(&problem) {
            cx.table
                .warn(&publication.target, &publication.pod, problem);
        } else {
            cx.table.record_error(&publication.target, &problem.message);
        }
    }
}
