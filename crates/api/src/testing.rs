//! Settings that the property tests share.

/// Property tests use a fixed seed, so that a failure in CI is a failure everywhere.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xf1e0),
        failure_persistence: None,
        ..Default::default()
    }
}
