//! A seeded mutation fuzzer for parsers. `FLEXOR_FUZZ_SECONDS` makes it run that long from a new
//! seed.

use std::time::{Duration, Instant};

use fastrand::Rng;

const QUICK_ROUNDS: u64 = 3000;

/// Calls `parse` with damaged and spliced copies of the samples, and fails if it panics. `parse`
/// must check its own results.
pub fn survives(name: &str, samples: &[&[u8]], parse: impl Fn(&[u8]) + std::panic::RefUnwindSafe) {
    let length = std::env::var("FLEXOR_FUZZ_SECONDS")
        .ok()
        .map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let (mut rng, began, mut rounds) = (
        length.map_or(Rng::with_seed(1), |_| Rng::new()),
        Instant::now(),
        0,
    );
    while length.map_or(rounds < QUICK_ROUNDS, |length| began.elapsed() < length) {
        let mut input = samples[rng.usize(..samples.len())].to_vec();
        for _ in 0..rng.u8(1..8) {
            let start = rng.usize(..=input.len());
            let end = rng.usize(start..=input.len().min(start + 12));
            let donor = samples[rng.usize(..samples.len())];
            let piece = &donor[rng.usize(..donor.len())..];
            let piece = &piece[..rng.usize(..=piece.len().min(40))];
            let replacement = match rng.u8(..6) {
                0 => vec![],
                1 => vec![rng.u8(..)],
                2 => rng.char(..).to_string().into_bytes(),
                3 => piece.repeat(rng.usize(..200)),
                _ => piece.to_vec(),
            };
            input.splice(start..end, replacement);
        }
        assert!(
            std::panic::catch_unwind(|| parse(&input)).is_ok(),
            "on b\"{}\"",
            input.escape_ascii()
        );
        rounds += 1;
    }
    println!("{name}: {rounds} inputs");
}
