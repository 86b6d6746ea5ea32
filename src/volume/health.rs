//! Telling a pod that its volume has died: a FUSE daemon that has gone or stalls, or a stale share.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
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
        HostError,
        mount::{self, State},
        mountinfo, off_thread,
    },
};

const PERIOD: Duration = Duration::from_secs(10);
/// These answer a `stat` from memory, so asking would prove nothing.
const LOCAL_FILESYSTEMS: [&str; 8] = ["ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "devtmpfs", "overlay"];

#[derive(Default)]
struct Watched {
    points: Vec<PathBuf>,
    /// One at a time, so that a mount that never answers holds one thread.
    probe: Option<(Instant, JoinHandle<Option<String>>)>,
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
            let mut table = None;
            for target in targets {
                // After a reboot, what to watch is known only when the kubelet has had it mounted again.
                if !watched.contains_key(&target) && !mount::state(&target).is_ok_and(State::is_mount) {
                    continue;
                }
                let volume = watched.entry(target.clone()).or_insert_with(|| {
                    let mounts = table.get_or_insert_with(|| mountinfo::read().unwrap_or_default()).iter();
                    let remote = mounts.filter(|mount| {
                        mount.point.starts_with(&target) && !LOCAL_FILESYSTEMS.contains(&&*mount.fs_type)
                    });
                    Watched {
                        points: remote.map(|mount| mount.point.clone()).collect(),
                        ..Watched::default()
                    }
                });
                let fault = volume.fault().await;
                let is_news = !std::mem::replace(&mut volume.is_reported, fault.is_some());
                self.around.troubles.set_ailing(&target, fault.is_some());
                if let Some((fault, publication)) =
                    fault.filter(|_| is_news).zip(self.records.get::<Publication>(&target))
                {
                    let message = format!(
                        "The volume {:?} {fault}. Delete the pod to have it mounted anew",
                        publication.name
                    );
                    let pod = self.around.pods.id_of(&publication.pod.uid).unwrap_or(publication.pod);
                    self.around.troubles.report(&target, &pod, Problem::new("VolumeBroken", message));
                }
            }
        }
    }
}

impl Watched {
    /// What the last probe found, or finds at once.
    async fn fault(&mut self) -> Option<String> {
        if self.points.is_empty() {
            return None;
        }
        let points = self.points.clone();
        let (began, probe) = self.probe.get_or_insert_with(|| {
            (
                Instant::now(),
                tokio::spawn(async { off_thread(move || first_fault(&points)).await.ok().flatten() }),
            )
        });
        match tokio::time::timeout(Duration::from_millis(100), probe).await {
            Ok(fault) => self.probe.take().and(fault.ok().flatten()),
            Err(_) if began.elapsed() < PERIOD && !self.is_reported => None,
            Err(_) => Some("does not answer: its daemon or its server has stalled".to_owned()),
        }
    }
}

fn first_fault(points: &[PathBuf]) -> Result<Option<String>, HostError> {
    for point in points {
        if let State::Broken(errno) = mount::probe(point)? {
            return Ok(Some(format!(
                "is broken, since its daemon or its server has gone: {}",
                std::io::Error::from(errno)
            )));
        }
    }
    Ok(None)
}
