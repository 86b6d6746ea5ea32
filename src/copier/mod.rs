//! The two processes of a copy, which run outside the agent's cgroup: `flexor copy` and `flexor pause`. Each ends when
//! its stdin closes, so neither outlives the agent.

pub mod messages;
pub mod pause;

use std::{
    io::{self, Read, Write},
    net::{IpAddr, TcpListener},
    ops::RangeInclusive,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, SystemTime},
};

use flexor_api::ArchiveIn;
use flexor_copy::{CopyError, Destination, Progress, Session, Stream, Volume, archive, tls};
use serde::{Serialize, de::DeserializeOwned};

use self::messages::{Job, Meeting, Order, Peer, Report, Source};
use crate::host::{
    During, HostError,
    exec::{call_lock::CallLock, supervisor::leave_agent},
    mount::mount_tree::Tree,
    process,
};

/// The hidden subcommand that becomes the copier.
pub const COPY: &str = "copy";
/// A receiver listens on the first of these that is free.
pub const PORTS: RangeInclusive<u16> = 9850..=9869;
pub const MEETING_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Copy(#[from] CopyError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error("an earlier copier of this volume has not ended yet")]
    Overlapped,
    #[error(
        "a pod writes through a mount of its own, which may have data that this one does not show"
    )]
    OtherMount,
    #[error("its job names no volume")]
    NoVolume,
}

fn say(message: &impl Serialize) {
    // If the agent has gone, stdin closes too.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(message));
}

/// Returns `None` when the agent has gone.
fn hear<T: DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}

pub fn serve() -> io::Result<()> {
    leave_agent(COPY)?;
    process::raise_descriptor_limit();
    let job: Job = hear().ok_or(io::ErrorKind::InvalidInput)?;
    let (progress, (sender, orders)) = (Arc::<Progress>::default(), mpsc::channel());
    std::thread::Builder::new().spawn(move || {
        while hear().is_some_and(|order| sender.send(order).is_ok()) {}
        std::process::exit(1)
    })?;
    let watched = progress.clone();
    std::thread::Builder::new().spawn(move || {
        loop {
            std::thread::sleep(PROGRESS_PERIOD);
            let [bytes, files] = [&watched.bytes, &watched.files].map(|own| own.load(Relaxed));
            say(&Report::Progress { bytes, files });
        }
    })?;
    say(&match run(job, &progress, &orders) {
        Ok(moment) => Report::Done(moment),
        Err(error @ (Failure::Copy(CopyError::Connection(_)) | Failure::Overlapped)) => {
            Report::Interrupted(error.to_string())
        }
        Err(error) => Report::Failed(error.to_string()),
    });
    Ok(())
}

/// The volume lasts as long as the tree.
fn open_source(source: &Source) -> Result<(Volume, Option<Tree>, u64), Failure> {
    let tree = source
        .is_borrowed
        .then(|| Tree::of(&source.path))
        .transpose()
        .during("share", &source.path)?;
    let own = |tree: &Tree| PathBuf::from(format!("/proc/self/fd/{}", tree.as_fd().as_raw_fd()));
    let path = tree.as_ref().map_or(source.path.clone(), own);
    Ok((Volume::open(&path, false)?, tree, filesystem_of(&path)?))
}

/// A raw device has none.
fn filesystem_of(path: &Path) -> Result<u64, HostError> {
    let found = path.metadata().during("read", path)?;
    Ok(if found.is_dir() { found.dev() } else { 0 })
}

fn listen(address: IpAddr) -> io::Result<TcpListener> {
    TcpListener::bind(&*Vec::from_iter(PORTS.map(|port| (address, port).into())))
}

fn meet(peer: Peer) -> io::Result<Box<dyn Stream>> {
    Ok(match peer.meeting {
        Meeting::Listen(address) => {
            let listener = listen(address)?;
            say(&Report::Opened(Some(listener.local_addr()?.port())));
            Box::new(tls::accept(
                listener,
                &peer.own_key,
                peer.public_key,
                MEETING_TIMEOUT,
            )?)
        }
        Meeting::Connect(address) => {
            say(&Report::Opened(None));
            let named = |error| {
                io::Error::other(format!(
                    "{address} does not take it ({error}): let nodes reach each other's TCP ports {PORTS:?}"
                ))
            };
            Box::new(tls::connect(address, &peer.own_key, peer.public_key).map_err(named)?)
        }
    })
}

fn run(
    job: Job,
    progress: &Progress,
    orders: &mpsc::Receiver<Order>,
) -> Result<SystemTime, Failure> {
    let _lock = (CallLock::acquire(&job.lock, COPY, LOCK_TIMEOUT).during("lock", &job.lock)?)
        .ok_or(Failure::Overlapped)?;
    let source = job.source.as_ref().map(open_source).transpose()?;
    let destination = job
        .destination
        .map(|path| Volume::open(&path, true))
        .transpose()?;
    let destination = destination.map(|volume| Destination::new(volume, job.bytes));
    let stream = job
        .peer
        .map(meet)
        .transpose()
        .map_err(CopyError::Connection)?;
    if stream.is_none() {
        say(&Report::Opened(None));
    }
    let (volume, bytes) = (source.as_ref().map(|own| &own.0), job.bytes);
    if let Some(place) = job.archive {
        copy_archive(place, volume, stream, destination.as_ref(), bytes, progress)?;
        return Ok(SystemTime::now());
    }
    let mut session = match (volume, stream, &destination) {
        (None, Some(stream), Some(destination)) => {
            return Ok(flexor_copy::receive(stream, destination, progress)?);
        }
        (Some(source), Some(stream), None) => Session::there(source, stream, bytes, progress)?,
        (Some(source), None, Some(destination)) => {
            Session::here(source, destination, bytes, progress)?
        }
        _ => return Err(Failure::NoVolume),
    };
    let mut report = Report::Ready;
    loop {
        say(&std::mem::replace(&mut report, Report::Ready));
        match orders.recv().map_err(|_| CopyError::Stopped)? {
            Order::Pass => session.pass()?,
            Order::Check => session.check()?,
            Order::LastPass(mounts) => {
                for mount in mounts {
                    if Some(filesystem_of(&mount)?) != source.as_ref().map(|own| own.2) {
                        return Err(Failure::OtherMount);
                    }
                }
                match session.last_pass() {
                    Err(CopyError::NotStill) => report = Report::NotStill,
                    other => other?,
                }
            }
            Order::Finish(moment) => return Ok(session.finish(moment).map(|()| moment)?),
        }
    }
}

/// What travels is the archive itself, through the connection or a pipe.
fn copy_archive(
    place: ArchiveIn,
    source: Option<&Volume>,
    stream: Option<Box<dyn Stream>>,
    destination: Option<&Destination>,
    bytes: u64,
    progress: &Progress,
) -> Result<(), Failure> {
    let produce = |source, output: &mut (dyn Write + Send)| match place {
        ArchiveIn::Source => archive::send(source, output),
        ArchiveIn::Destination => archive::pack(source, output, bytes, progress),
    };
    let consume = |input: &mut (dyn Read + Send), destination| match place {
        ArchiveIn::Source => archive::unpack(input, destination, progress),
        ArchiveIn::Destination => archive::store(input, destination),
    };
    Ok(match (source, stream, destination) {
        (Some(source), Some(stream), None) => {
            archive::write_whole(stream, |output| produce(source, output))
        }
        (None, Some(stream), Some(destination)) => {
            consume(&mut archive::read_whole(stream), destination)
        }
        (Some(source), None, Some(destination)) => {
            let (mut input, mut output) = io::pipe().map_err(CopyError::Connection)?;
            std::thread::scope(|scope| {
                let producer = scope.spawn(move || produce(source, &mut output));
                let consumed = consume(&mut input, destination);
                drop(input);
                // When one side fails, the other sees only a pipe that has closed.
                match producer.join().unwrap_or(Err(CopyError::Stopped)) {
                    Err(CopyError::Connection(_)) => consumed,
                    produced => produced.and(consumed),
                }
            })
        }
        _ => return Err(Failure::NoVolume),
    }?)
}
