//! Telling a pod that its volume has died: a FUSE daemon that has gone or stalls, a stale share, or a
//! filesystem that the kernel has stopped.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use tokio::task::JoinHandle;

use super::{
    Volumes,
    record::{Kind, Phase, Publication},
};
use crate::{
    api::Problem,
    host::{
        health::{self, Fault},
        mount::{self, State},
        mountinfo::{self, Mount},
        off_thread,
    },
};

const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Watched {
    /// The mounts that have to be asked.
    probed: Vec<Mount>,
    /// The mounts whose faults the mount table shows.
    on_disk: Vec<Mount>,
    /// One at a time, so that a mount that never answers holds one thread.
    probe: Option<(Instant, JoinHandle<Option<Fault>>)>,
    is_reported: bool,
}

impl Volumes {
    pub(super) async fn watch_health(self: Arc<Self>) {
        let mut watched: BTreeMap<PathBuf, Watched> = BTreeMap::new();
        loop {
            tokio::time::sleep(PERIOD).await;
            let is_wanted =
                |found: &Publication| found.phase == Phase::Ready && matches!(found.kind, Kind::Flex(_));
            let targets = self.records.keys(is_wanted);
            watched.retain(|target, _| targets.contains(target));
            let table = LazyLock::new(|| mountinfo::read().unwrap_or_default());
            for target in targets {
                // After a reboot, what to watch is known only when the kubelet has had it mounted again.
                if !watched.contains_key(&target) && !mount::state(&target).is_ok_and(State::is_mount) {
                    continue;
                }
                let volume = watched.entry(target.clone()).or_insert_with(|| {
                    let mounts = || table.iter().filter(|mount| mount.point.starts_with(&target)).cloned();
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
                let is_news = !std::mem::replace(&mut volume.is_reported, fault.is_some());
                self.around.troubles.set_ailing(&target, fault.is_some());
                if let Some((fault, publication)) =
                    fault.filter(|_| is_news).zip(self.records.get::<Publication>(&target))
                {
                    let remedy = match fault.is_dead() {
                        true => "Delete its pods on this node to have it mounted again",
                        false => "It may recover by itself",
                    };
                    let message = format!("The volume {:?} {fault}. {remedy}", publication.name);
                    let pod = self.around.pods.id_of(&publication.pod.uid).unwrap_or(publication.pod);
                    self.around.troubles.report(&target, &pod, Problem::new("VolumeBroken", message));
                }
            }
        }
    }
}

impl Watched {
    /// What the last probe found, or finds at once.
    async fn fault(&mut self) -> Option<Fault> {
        if self.probed.is_empty() {
            return None;
        }
        let mounts = self.probed.clone();
        let (began, probe) = self.probe.get_or_insert_with(|| {
            (
                Instant::now(),
                tokio::spawn(async { off_thread(move || health::probe(&mounts)).await.ok().flatten() }),
            )
        });
        match tokio::time::timeout(Duration::from_millis(100), probe).await {
            Ok(fault) => self.probe.take().and(fault.ok().flatten()),
            Err(_) if began.elapsed() < PERIOD && !self.is_reported => None,
            Err(_) => Some(Fault::Stalled),
        }
    }
}
