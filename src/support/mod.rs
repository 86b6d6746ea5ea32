//! Small tools that every layer uses.

mod locks;
pub mod metrics;
#[cfg(test)]
pub mod mutation;
pub mod probes;
pub mod versioned;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use sha2::{Digest, Sha256};

pub use self::locks::Locks;

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Locks a mutex. Release builds abort on panic, so poison carries no information.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error and those of its causes that its own text does not already give, on one line.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut cause = error.source();
    while let Some(error) = cause {
        let more = error.to_string();
        if !text.contains(&more) {
            text = format!("{text}: {more}");
        }
        cause = error.source();
    }
    text
}

/// At most `limit` bytes of the text, with a mark where the rest was.
pub fn abbreviate(text: &str, limit: usize) -> String {
    match text.len() <= limit {
        true => text.to_owned(),
        false => format!("{}...", &text[..text.floor_char_boundary(limit.saturating_sub(3))]),
    }
}

/// Safe in any part of a URL.
pub fn percent_encode(bytes: &[u8]) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    percent_encoding::percent_encode(bytes, RESERVED).to_string()
}

/// Marks a step after which tests kill the process. Without the `fail-points` feature it is nothing.
#[cfg(not(feature = "fail-points"))]
pub fn fail_point(_step: &str) {}

/// Counts down the number in a file, and at zero writes the step's name there and dies.
#[cfg(feature = "fail-points")]
pub fn fail_point(step: &str) {
    const COUNTDOWN: &str = "/run/flexor-fail-point";
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    match std::fs::read_to_string(COUNTDOWN).ok().and_then(|text| text.trim().parse::<u32>().ok()) {
        Some(0) => {
            let _ = std::fs::write(COUNTDOWN, format!("killed: {step}"));
            let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
        }
        Some(left) => drop(std::fs::write(COUNTDOWN, (left - 1).to_string())),
        None => {}
    }
}

/// Doubling delays, with jitter so that a fleet does not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(0.75 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// A background task that ends with its owner.
#[derive(Debug)]
pub struct Task(tokio::task::JoinHandle<()>);

impl Task {
    pub fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }

    /// Returns once it has ended, which a drop does not wait for.
    pub async fn stop(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Sleeps until the moment, or forever when there is none.
pub async fn sleep_until(moment: Option<std::time::Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment.into()).await,
        None => std::future::pending().await,
    }
}

/// Property tests use a fixed seed, so that a failure in CI is a failure everywhere.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xf1e0),
        failure_persistence: None,
        ..Default::default()
    }
}
