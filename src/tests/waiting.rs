//! Assertions that wait for a condition.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

/// It is long, since only a failing test waits for all of it.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `look` gives what `is_right` accepts, and returns that.
#[track_caller]
pub fn until<T: Debug>(mut look: impl FnMut() -> T, is_right: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look();
        if is_right(&seen) {
            return seen;
        }
        assert!(
            began.elapsed() < TIMEOUT,
            "gave up waiting; last seen: {seen:#?}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn becomes<T: Debug + PartialEq<E>, E>(look: impl FnMut() -> T, expected: E) {
    until(look, |seen| *seen == expected);
}

/// Waits until one of the lines has this part, and returns that line.
#[track_caller]
pub fn line_with(look: impl FnMut() -> Vec<String>, part: &str) -> String {
    let find = |lines: &Vec<String>| lines.iter().find(|line| line.contains(part)).cloned();
    find(&until(look, |lines| find(lines).is_some())).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
