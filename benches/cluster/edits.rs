//! Measures how long an edit to a ConfigMap takes to reach a plain API watch, and to appear in
//! volumes.

use std::{
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::Patch,
    runtime::{WatchStreamExt, watcher},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify,
};

use crate::harness::*;

/// The ConfigMap key that the edits change. It is also the name of the file in the volume.
pub const KEY: &str = "value";

pub fn fresh_value() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// The folders of some volumes. inotify reports when the `..data` symlink in one of them is
/// swapped.
pub struct WatchedVolumes {
    inotify: OwnedFd,
    folders: Vec<PathBuf>,
}

impl WatchedVolumes {
    pub fn watch(targets: impl IntoIterator<Item = String>) -> Self {
        let inotify = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        let folders: Vec<PathBuf> = targets
            .into_iter()
            .map(|target| NODE1.path(&target))
            .collect();
        for folder in &folders {
            inotify::add_watch(&inotify, folder, inotify::WatchFlags::MOVED_TO).unwrap();
        }
        Self { inotify, folders }
    }

    /// Waits for one swap per volume and returns the time of the last. Then checks that every
    /// volume has `value`.
    pub fn wait_for_swaps(&self, value: &str) -> Instant {
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        for _ in &self.folders {
            if events.is_buffer_empty() {
                let timeout = Timespec {
                    tv_sec: 120,
                    tv_nsec: 0,
                };
                let ready = poll(
                    &mut [PollFd::new(&self.inotify, PollFlags::IN)],
                    Some(&timeout),
                )
                .unwrap();
                assert_eq!(ready, 1, "a volume did not show an edit");
            }
            events.next().unwrap();
        }
        let shown = Instant::now();
        assert!(self.all_contain(value));
        shown
    }

    pub fn all_contain(&self, value: &str) -> bool {
        self.folders
            .iter()
            .all(|folder| std::fs::read_to_string(folder.join(KEY)).is_ok_and(|own| own == value))
    }
}

#[derive(Default)]
pub struct Timings {
    pub floor: Vec<Duration>,
    pub shown: Vec<Duration>,
}

/// Edits a ConfigMap `count` times. For each edit, `floor` is the delay until a plain watch
/// receives it, and `shown` is the delay until the volumes have it. Both are measured from just
/// before the request is sent.
pub fn time(
    case: &Case,
    name: &str,
    volumes: &WatchedVolumes,
    count: usize,
    pause: Duration,
) -> Timings {
    let maps = Api::<ConfigMap>::namespaced(api::CLIENT.clone(), &case.name);
    let (sender, received) = mpsc::channel();
    let changes = watcher(
        maps.clone(),
        watcher::Config::default().fields(&format!("metadata.name={name}")),
    );
    let floor = api::RUNTIME.spawn(changes.applied_objects().try_for_each(move |_| {
        sender.send(Instant::now()).unwrap();
        std::future::ready(Ok(()))
    }));
    received.recv().unwrap();
    let mut timings = Timings::default();
    for _ in 0..=count {
        std::thread::sleep(pause.mul_f64(0.5 + fastrand::f64()));
        let (maps, name, value) = (maps.clone(), name.to_owned(), fresh_value());
        let patch = Patch::Merge(json!({"data": {KEY: value}}));
        let edit = api::RUNTIME.spawn(async move {
            let sent = Instant::now();
            maps.patch(&name, &Default::default(), &patch)
                .await
                .map(|_| sent)
                .unwrap()
        });
        let shown = volumes.wait_for_swaps(&value);
        let sent = api::RUNTIME.block_on(edit).unwrap();
        timings.shown.push(shown - sent);
        timings.floor.push(received.recv().unwrap() - sent);
    }
    floor.abort();
    // Drop the first sample, because that edit also had to open a connection.
    Timings {
        floor: timings.floor.split_off(1),
        shown: timings.shown.split_off(1),
    }
}
