//! Times the copier beside `cp -a`, and beside `rsync -aHAXS` over ssh, each with a sync. `scripts/bench-copier` runs it
//! in a network namespace of its own, with an ssh server on its loopback.
//!
//! The arguments are a folder to work in, and the command that rsync is to use for ssh. Each subfolder of `inputs` is copied.

#![allow(clippy::unwrap_used, reason = "a failed step ends the benchmark")]

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use flexor_copy::{Destination, Progress, Session, Volume, receive, tls};

const CLAIM: u64 = 16 << 30;
const PAGE: u64 = 8192;

fn shell(script: &str) -> Duration {
    let began = Instant::now();
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .status()
            .unwrap()
            .success(),
        "{script}"
    );
    began.elapsed()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|own| files_under(&own.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// Writes to one page in a hundred.
fn change(top: &Path) {
    for path in files_under(top) {
        let (length, mut page) = (path.metadata().unwrap().len(), [0; PAGE as usize]);
        for offset in (0..length)
            .step_by(page.len())
            .filter(|_| fastrand::u8(..100) == 0)
        {
            fastrand::fill(&mut page);
            let file = fs::File::options().write(true).open(&path).unwrap();
            file.write_all_at(&page[..PAGE.min(length - offset) as usize], offset)
                .unwrap();
        }
    }
    shell("sync");
}

/// Returns the time until the copy is synced, and until it is verified too.
fn here(source: &Volume, copy: &Path) -> [Duration; 2] {
    let (began, progress) = (Instant::now(), Progress::default());
    let destination = Destination::new(Volume::open(copy, true).unwrap(), CLAIM);
    let mut session = Session::here(source, &destination, CLAIM, &progress).unwrap();
    session
        .last_pass()
        .and_then(|()| destination.sync())
        .unwrap();
    let synced = began.elapsed();
    session.finish(SystemTime::now()).unwrap();
    [synced, began.elapsed()]
}

/// Runs the passes over TLS, and returns the time until the copy is verified.
fn there(source: &Volume, copy: &Path, passes: impl FnOnce(&mut Session)) -> Duration {
    let (began, progress) = (Instant::now(), Progress::default());
    let destination = Destination::new(Volume::open(copy, true).unwrap(), CLAIM);
    let [near, far] = [(); 2].map(|()| tls::Key::generate().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let stream =
                tls::accept(listener, &far, near.public().unwrap(), Duration::MAX).unwrap();
            receive(stream, &destination, &Progress::default()).unwrap();
        });
        let stream = tls::connect(address, &near, far.public().unwrap()).unwrap();
        let mut session = Session::there(source, stream, CLAIM, &progress).unwrap();
        passes(&mut session);
        session.finish(SystemTime::now()).unwrap();
    });
    began.elapsed()
}

fn main() {
    let arguments = Vec::from_iter(std::env::args());
    std::env::set_current_dir(&arguments[1]).unwrap();
    let mut inputs = Vec::from_iter(
        fs::read_dir("inputs")
            .unwrap()
            .map(|own| own.unwrap().path()),
    );
    inputs.sort();
    for input in inputs {
        let (source, name) = (Volume::open(&input, false).unwrap(), input.display());
        let fresh = |copy: &'static str| {
            shell(&format!("rm -rf {copy}; mkdir {copy}; sync"));
            Path::new(copy)
        };
        let compare = |what: &str, own: Duration, peer: &str, other: Duration| {
            println!(
                "| {name}: {what} | {own:.2?} | {peer}: {other:.2?} | {:.2} times as fast |",
                other.div_duration_f64(own)
            );
        };
        if input.ends_with("memory") {
            there(&source, fresh("own"), |session| {
                session.pass().and_then(|()| session.last_pass()).unwrap()
            });
            let status = fs::read_to_string("/proc/self/status").unwrap();
            println!(
                "| {name} | {} |",
                status.lines().find(|own| own.starts_with("VmHWM")).unwrap()
            );
            continue;
        }
        // Each side finds the source in the page cache.
        shell(&format!("tar -c {name} | cat >/dev/null"));
        fresh("own");
        let cp = shell(&format!("cp -a {name}/. own; sync"));
        let [synced, verified] = here(&source, fresh("own"));
        compare("on one node", synced, "cp -a", cp);
        compare("on one node, verified", verified, "cp -a", cp);
        fresh("peer");
        let rsync = format!(
            "rsync -aHAXS --delete -e '{}' {name}/ 127.0.0.1:$PWD/peer; sync",
            arguments[2]
        );
        let first = shell(&rsync);
        compare(
            "between nodes, verified",
            there(&source, fresh("own"), |session| {
                session.last_pass().unwrap()
            }),
            "rsync",
            first,
        );
        there(&source, Path::new("own"), |session| {
            session.pass().unwrap();
            change(&input);
            let began = Instant::now();
            session.last_pass().unwrap();
            shell("sync");
            compare("a second pass", began.elapsed(), "rsync", shell(&rsync));
        });
    }
}
