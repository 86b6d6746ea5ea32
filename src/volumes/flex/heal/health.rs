//! Finds volumes that have broken, and has them healed or sends their pods an event. The cause may be a FUSE daemon
//! that has exited or hangs, a stale network share, or a filesystem that the kernel has shut down.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use tokio::{sync::Notify, task::JoinHandle};

use super::diagnosis::describe_fault;
use crate::{
    host::{
        mount::{
            self, State,
            health::{self, Fault},
            mountinfo::{self, Mount},
        },
        off_thread,
    },
    state::volume::{Kind, Phase, Publication},
    volumes::{
        context::Context,
        flex::{heal, mount::folders::driver_folders},
    },
};

const PERIOD: Duration = Duration::from_secs(10);
/// How long a pass waits for one volume's probe. A later pass collects a slower one.
const PROBE_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Watched {
    /// The mounts whose faults only a probe can find.
    probed: Vec<Mount>,
    /// The mounts whose faults the mount table shows.
    on_disk: Vec<Mount>,
    is_fuse: bool,
    /// The running probe. Only one runs at a time, so that a mount that never answers blocks only
    /// one thread.
    probe: Option<(Instant, JoinHandle<Option<Fault>>)>,
    is_reported: bool,
    /// The task that heals the volume, and the way to tell it of another death. It ends by itself.
    healer: Option<(JoinHandle<()>, Arc<Notify>)>,
}

impl Watched {
    fn new(cx: &Arc<Context>, target: &Path, table: &[Mount]) -> Self {
        let mounts = || {
            table
                .iter()
                .filter(|mount| mount.point.starts_with(target))
                .cloned()
        };
        let mut watched = Self {
            probed: mounts().filter(health::needs_probe).collect(),
            on_disk: mounts().filter(health::is_on_disk).collect(),
            is_fuse: mounts()
                .rfind(|mount| mount.point == target)
                .is_some_and(|mount| mount.is_fuse()),
            ..Self::default()
        };
        if watched.is_fuse && heal::was_interrupted(cx, target) {
            watched.start_healer(cx, target);
        }
        watched
    }

    fn start_healer(&mut self, cx: &Arc<Context>, target: &Path) {
        let died = Arc::new(Notify::new());
        self.healer = Some((
            tokio::spawn(heal::heal(cx.clone(), target.to_owned(), died.clone())),
            died,
        ));
    }

    /// Returns the fault that the running probe found, or that a new probe finds quickly.
    async fn probe(&mut self, cx: &Arc<Context>) -> Option<Fault> {
        let mut is_stalled = self.is_reported;
        if let Some((_, ended)) = self.probe.take_if(|(_, probe)| probe.is_finished()) {
            match ended.await.ok().flatten() {
                Some(fault) => return Some(fault),
                // The daemon may have died since this answer.
                None => is_stalled = false,
            }
        }
        if let Some((began, _)) = &self.probe {
            return (is_stalled || began.elapsed() >= PERIOD).then_some(Fault::Stalled);
        }
        let (began, mounts, cx) = (Instant::now(), self.probed.clone(), cx.clone());
        let mut probe = tokio::spawn(async move {
            let fault = off_thread(move || health::probe(&mounts))
                .await
                .ok()
                .flatten();
            if fault.is_some_and(Fault::is_dead) && began.elapsed() >= PROBE_WAIT {
                cx.daemon_ended.notify_one();
            }
            fault
        });
        if let Ok(fault) = tokio::time::timeout(PROBE_WAIT, &mut probe).await {
            return fault.ok().flatten();
        }
        self.probe = Some((began, probe));
        is_stalled.then_some(Fault::Stalled)
    }

    /// Returns whether a healer is responsible for the volume, and so for its state and events.
    async fn heal(&mut self, cx: &Arc<Context>, target: &Path, fault: Option<Fault>) -> bool {
        let has_died = self.is_fuse
            && fault.is_some_and(Fault::is_dead)
            && heal::is_enabled(cx, target)
            && heal::is_disconnected(target).await.unwrap_or(false);
        self.healer.take_if(|(task, _)| task.is_finished());
        match &self.healer {
            Some((_, died)) if has_died => died.notify_one(),
            None if has_died => self.start_healer(cx, target),
            _ => {}
        }
        self.healer.is_some()
    }
}

async fn report(cx: &Context, target: &Path, fault: Fault) {
    let Some(publication) = cx.table.get::<Publication>(target) else {
        return;
    };
    if let Kind::Flex(volume) = &publication.kind {
        // A disk or a pool that has filled may be the cause, and its class then says so.
        let _ = cx.storage_changed.send(volume.driver.name.to_string());
    }
    let folders = driver_folders(cx, &publication);
    let problem = describe_fault(cx, target, &publication.name, fault, &folders).await;
    let pod = cx
        .pods
        .id_of(&publication.pod.uid)
        .unwrap_or(publication.pod);
    cx.table.warn(target, &pod, problem);
}

/// Starts a pass at once, unless the folder's volume is being made or removed.
pub fn check_if_in_use(cx: &Context, folder: &Path) {
    let uses_folder = |found: &Publication| {
        found.phase == Phase::Ready && driver_folders(cx, found).iter().any(|own| own == folder)
    };
    if !cx.table.keys(uses_folder).is_empty() {
        cx.daemon_ended.notify_one();
    }
}

pub async fn watch_health(cx: Arc<Context>) {
    let mut watched: BTreeMap<PathBuf, Watched> = BTreeMap::new();
    loop {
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
            let volume = watched
                .entry(target.clone())
                .or_insert_with(|| Watched::new(&cx, &target, &table));
            let is_shut_down = |known: &Mount| {
                let now = table.iter().find(|mount| mount.point == known.point);
                now.is_some_and(|mount| health::is_shut_down(mount, &table))
            };
            let fault = if volume.on_disk.iter().any(is_shut_down) {
                Some(Fault::ShutDown)
            } else if volume.probed.is_empty() {
                None
            } else {
                volume.probe(&cx).await
            };
            if volume.heal(&cx, &target, fault).await {
                volume.is_reported = false;
                continue;
            }
            let was_reported = std::mem::replace(&mut volume.is_reported, fault.is_some());
            cx.table.set_unhealthy(&target, fault.is_some());
            if let Some(fault) = fault.filter(|_| !was_reported) {
                report(&cx, &target, fault).await;
            }
        }
        drop(table);
        tokio::select! {
            () = tokio::time::sleep(PERIOD) => {}
            () = cx.daemon_ended.notified() => {}
        }
    }
}
