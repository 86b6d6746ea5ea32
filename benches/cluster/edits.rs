//! Timing an edit to a ConfigMap: until a bare watch hears of it, and until volumes show it.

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

/// The key that edits change, and so the file that shows them.
pub const KEY: &str = "value";

pub fn fresh_value() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Volumes' folders, watched with inotify for the swap of `..data`.
pub struct Volumes {
    inotify: OwnedFd,
    folders: Vec<PathBuf>,
}

impl Volumes {
    pub fn watch(targets: impl IntoIterator<Item = String>) -> Self {
        let inotify = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        let folders: Vec<PathBuf> = targets.into_iter().map(|target| NODE1.path(&target)).collect();
        for folder in &folders {
            inotify::add_watch(&inotify, folder, inotify::WatchFlags::MOVED_TO).unwrap();
        }
        Self { inotify, folders }
    }

    /// The moment by which each has been swapped once, after which each must have the value.
    pub fn show(&self, value: &str) -> Instant {
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        for _ in &self.folders {
            if events.is_buffer_empty() {
                let patience = Timespec { tv_sec: 120, tv_nsec: 0 };
                let ready = poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], Some(&patience)).unwrap();
                assert_eq!(ready, 1, "a volume did not show an edit");
            }
            events.next().unwrap();
        }
        let shown = Instant::now();
        assert!(self.have(value));
        shown
    }

    pub fn have(&self, value: &str) -> bool {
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

/// Both times are of the same edits, and count from just before the request is made.
pub fn time(case: &Case, name: &str, volumes: &Volumes, count: usize, pause: Duration) -> Timings {
    let maps = Api::<ConfigMap>::namespaced(api::CLIENT.clone(), &case.name);
    let (sender, heard) = mpsc::channel();
    let changes = watcher(maps.clone(), watcher::Config::default().fields(&format!("metadata.name={name}")));
    let floor = api::RUNTIME.spawn(changes.applied_objects().try_for_each(move |_| {
        sender.send(Instant::now()).unwrap();
        std::future::ready(Ok(()))
    }));
    heard.recv().unwrap();
    let mut timings = Timings::default();
    for _ in 0..=count {
        std::thread::sleep(pause.mul_f64(0.5 + fastrand::f64()));
        let (maps, name, value) = (maps.clone(), name.to_owned(), fresh_value());
        let patch = Patch::Merge(json!({"data": {KEY: value}}));
        let edit = api::RUNTIME.spawn(async move {
            let sent = Instant::now();
            maps.patch(&name, &Default::default(), &patch).await.map(|_| sent).unwrap()
        });
        let shown = volumes.show(&value);
        let sent = api::RUNTIME.block_on(edit).unwrap();
        timings.shown.push(shown - sent);
        timings.floor.push(heard.recv().unwrap() - sent);
    }
    floor.abort();
    // The first had to open a connection.
    Timings { floor: timings.floor.split_off(1), shown: timings.shown.split_off(1) }
}
