//! Sends a pod an event when its volume breaks. The cause may be a FUSE daemon that has exited or
//! hangs, a stale network share, or a filesystem that the kernel has shut down.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use flexor_api::Problem;
use tokio::task::JoinHandle;

use super::folders::{device_folder, pod_folder};
use crate::{
    host::{
        daemon_log::DaemonLog,
        health::{
            Fault, {self},
        },
        mount::{
            State, {self},
        },
        mountinfo::{
            Mount, {self},
        },
        off_thread,
    },
    state::{
        mount_files::MountFiles,
        volume::{Kind, Phase, Publication},
    },
    support::redact::Redactor,
    volumes::context::Context,
};

const PERIOD: Duration = Duration::from_secs(10);
/// Daemons that end together need only one pass.
const DAEMON_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Watched {
    /// The mounts whose faults only a probe can find.
    probed: Vec<Mount>,
    /// The mounts whose faults the mount table shows.
    on_disk: Vec<Mount>,
    /// The running probe. Only one runs at a time, so that a mount that never answers blocks only
    /// one thread.
    probe: Option<(Instant, JoinHandle<Option<Fault>>)>,
    is_reported: bool,
}

impl Watched {
    /// Returns the fault that the running probe found, or that a new probe finds quickly.
    async fn fault(&mut self) -> Option<Fault> {
        if self.probed.is_empty() {
            return None;
        }
        let mounts = self.probed.clone();
        let (began, probe) = self.probe.get_or_insert_with(|| {
            (
                Instant::now(),
                tokio::spawn(async {
                    off_thread(move || health::probe(&mounts))
                        .await
                        .ok()
                        .flatten()
                }),
            )
        });
        match tokio::time::timeout(Duration::from_millis(100), probe).await {
            Ok(fault) => self.probe.take().and(fault.ok().flatten()),
            Err(_) if began.elapsed() < PERIOD && !self.is_reported => None,
            Err(_) => Some(Fault::Stalled),
        }
    }
}

/// Describes a volume's fault, with what is known of the daemon that mounted on one of the folders.
pub async fn describe_fault(
    cx: &Context,
    volume: &str,
    fault: Fault,
    folders: &[PathBuf],
) -> Problem {
    let read_log = || {
        folders
            .iter()
            .find_map(|folder| DaemonLog::read(&MountFiles::of(&cx.layout, folder).in_memory))
    };
    // The mount dies with its daemon, and the supervisor writes the log a moment later.
    if fault.is_dead() && read_log().is_some_and(|log| log.end.is_none()) {
        tokio::time::sleep(DAEMON_DELAY).await;
    }
    let DaemonLog { output, end } = read_log().unwrap_or_default();
    let mut message = format!("The volume {volume:?} {fault}. ");
    if let Some(end) = end.filter(|_| fault.is_dead()) {
        message += &format!("Its daemon {end}. ");
    }
    message += match fault.is_dead() {
        true => "Delete its pods on this node to have it mounted again",
        false => "It may recover by itself",
    };
    if !output.is_empty() {
        message += &format!(
            ". The daemon's last output: {}",
            Redactor::default().tail(&output)
        );
    }
    Problem::new("VolumeBroken", message)
}

pub async fn watch_health(cx: Arc<Context>) {
    let mut watched: BTreeMap<PathBuf, Watched> = BTreeMap::new();
    loop {
        tokio::select! {
            () = tokio::time::sleep(PERIOD) => {}
            () = cx.daemon_ended.notified() => tokio::time::sleep(DAEMON_DELAY).await,
        }
        let is_wanted = |found: &Publication| {
            found.phase == Phase::Ready && matches!(found.kind, Kind::Flex(_))
        };
        let targets = cx.table.keys(is_wanted);
        watched.retain(|target, _| targets.contains(target));
        let table = LazyLock::new(|| mountinfo::read().unwrap_or_default());
        for target in targets {
            // After a reboot, the mounts to watch are known only once the kubelet has published the
            // volume again.
            if !watched.contains_key(&target) && !mount::state(&target).is_ok_and(State::is_mount) {
                continue;
            }
            let volume = watched.entry(target.clone()).or_insert_with(|| {
                let mounts = || {
                    table
                        .iter()
                        .filter(|mount| mount.point.starts_with(&target))
                        .cloned()
                };
                Watched {
                    probed: mounts().filter(health::needs_probe).collect(),
                    on_disk: mounts().filter(health::is_on_disk).collect(),
                    ..Watched::default()
                }
            });
            let is_shut_down = |known: &Mount| {
                let now = table.iter().find(|mount| mount.point == known.point);
                now.is_some_and(|mount| health::is_shut_down(mount, &table))
            };
            let fault = if volume.on_disk.iter().any(is_shut_down) {
                Some(Fault::ShutDown)
            } else {
                volume.fault().await
            };
            let is_new_fault = !std::mem::replace(&mut volume.is_reported, fault.is_some());
            cx.table.set_unhealthy(&target, fault.is_some());
            if let Some((fault, publication)) = fault
                .filter(|_| is_new_fault)
                .zip(cx.table.get::<Publication>(&target))
            {
                let folders = match &publication.kind {
                    Kind::Flex(volume) => vec![
                        pod_folder(&cx, &publication, volume),
                        device_folder(&cx, &publication, volume),
                    ],
                    Kind::Live(_) => vec![],
                };
                let problem = describe_fault(&cx, &publication.name, fault, &folders).await;
                let pod = cx
                    .pods
                    .id_of(&publication.pod.uid)
                    .unwrap_or(publication.pod);
                cx.table.warn(&target, &pod, problem);
            }
        }
    }
}
