//! Small tools that every layer uses.

mod backoff;
mod fail_point;
pub mod ini;
mod locks;
pub mod redact;
mod task;
mod text;
mod unescape;

pub use flexor_api::{abbreviate, sha256_hex};

pub use self::{
    backoff::Backoff,
    fail_point::fail_point,
    locks::{Locks, lock},
    task::{Task, sleep_until},
    text::{decode_text, describe, percent_encode},
};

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
