//! The copier on real folders, against a comparison that shares no code with it.

#![allow(clippy::unwrap_used, reason = "a failed step ends the test")]

mod archives;
mod changes;
mod connections;
mod hostile;
mod trees;

use std::{
    fs,
    os::unix::{fs::FileExt, net::UnixStream},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, SystemTime},
};

use self::trees::{Editor, assert_equal};
use crate::{CopyError, Destination, Progress, Session, Volume, error::Result, receive};

const SIZE: u64 = 1 << 30;

struct Pair {
    source: PathBuf,
    copy: PathBuf,
    top: tempfile::TempDir,
}

fn run(folder: &Path, script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout)
        .trim_end()
        .to_owned()
}

/// Lets the kernel's coarse clock move on, so that no file counts as just written.
fn next_tick() {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    let later = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
    while now() <= later {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Pair {
    fn new() -> Self {
        // `/tmp` may be a tmpfs, on which every pass reads everything.
        let top = tempfile::tempdir_in("/var/tmp").unwrap();
        let [source, copy] = ["source", "copy"].map(|name| top.path().join(name));
        [&source, &copy]
            .into_iter()
            .for_each(|own| fs::create_dir(own).unwrap());
        Self { source, copy, top }
    }

    fn volume(&self) -> Volume {
        Volume::open(&self.source, false).unwrap()
    }

    fn destination(&self, limit: u64) -> Destination {
        Destination::new(Volume::open(&self.copy, true).unwrap(), limit)
    }

    /// `passes` runs before the last pass. It may use a stream.
    fn copy_with(
        &self,
        is_remote: bool,
        limit: u64,
        passes: impl FnOnce(&mut Session, &Progress) -> Result<()>,
    ) -> Result<()> {
        let (source, destination, progress) =
            (self.volume(), self.destination(limit), Progress::default());
        let drive = |mut session: Session| {
            passes(&mut session, &progress)?;
            session.last_pass()?;
            session.finish(SystemTime::UNIX_EPOCH)
        };
        if !is_remote {
            return drive(Session::here(&source, &destination, SIZE, &progress)?);
        }
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let receiver = scope.spawn(|| receive(far, &destination, &Progress::default()));
            let sent = Session::there(&source, near, SIZE, &progress).and_then(drive);
            receiver.join().unwrap().and(sent)
        })
    }

    fn copy(&self) -> Result<()> {
        self.copy_with(false, SIZE, |_, _| Ok(()))
    }

    #[track_caller]
    fn assert_equal(&self) {
        assert_equal(&self.source, &self.copy);
    }
}
