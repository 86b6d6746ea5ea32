//! Helpers that the cluster tests and benchmarks share. They give access to the API server and the
//! nodes, and create a namespace for each test.

pub mod api;
mod case;
pub mod claims;
pub mod detour;
pub mod drivers;
pub mod greedy;
pub mod grpc;
mod holders;
mod manual;
pub mod node;
pub mod plugin;
mod pods;
pub mod postgres;
#[path = "../../servers/s3.rs"]
pub mod s3;
pub mod servers;
pub mod snapshots;
pub mod traveller;

use std::{
    fmt::Debug,
    path::PathBuf,
    process::{Command, Output},
    time::{Duration, Instant},
};

pub use serde_json::{Value, json};

pub use self::{
    case::Case,
    holders::OpenFile,
    node::{NODE1, NODE2, NODE3, NODES, Node},
    pods::{Pod, live, volume},
};

/// Returns how long `until` waits. The timeout is long, because only a failing test reaches it.
fn wait_timeout() -> Duration {
    let scale = std::env::var("LAB_TIMEOUT_SCALE").map_or(1, |scale| scale.parse().unwrap());
    Duration::from_secs(150) * scale
}

pub fn repository() -> PathBuf {
    env!("CARGO_MANIFEST_DIR").into()
}

pub fn lab_folder() -> PathBuf {
    std::env::var_os("LAB_DIR").map_or("/var/tmp/flexor-lab".into(), PathBuf::from)
}

/// Calls `observe` until `is_expected` accepts its result, and returns that result.
#[track_caller]
pub fn until<T: Debug>(observe: impl FnMut() -> T, is_expected: impl Fn(&T) -> bool) -> T {
    until_or_explain(observe, is_expected, String::new)
}

/// Like [`until`], and adds what `explain` returns to the message of a failure. Events belong there and not in
/// `observe`: the API server has no cache for them, so to list them at each look slows every test down.
#[track_caller]
pub fn until_or_explain<T: Debug>(
    mut observe: impl FnMut() -> T,
    is_expected: impl Fn(&T) -> bool,
    explain: impl Fn() -> String,
) -> T {
    let began = Instant::now();
    loop {
        let seen = observe();
        if is_expected(&seen) {
            return seen;
        }
        assert!(
            began.elapsed() < wait_timeout(),
            "gave up waiting; last seen: {seen:#?}\n{}",
            explain()
        );
        std::thread::sleep(
            (began.elapsed() / 5).clamp(Duration::from_millis(20), Duration::from_millis(500)),
        );
    }
}

#[track_caller]
pub fn becomes<T: Debug + PartialEq<E>, E>(observe: impl FnMut() -> T, expected: E) {
    until(observe, |seen| *seen == expected);
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Prints a line without the test runner's output capture, so that it is shown even when the test
/// passes.
pub fn print_uncaptured(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("\n{line}\n").as_bytes()).unwrap();
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Returns the value of one series in a metrics scrape. An example of a series is
/// `flexor_volumes{type="live",state="ready"}`.
pub fn metric(scrape: &str, series: &str) -> Option<f64> {
    scrape
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

pub fn items(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}

/// Returns `base` with `more` merged into it. A null in `more` removes the field.
pub fn merged(mut base: Value, more: Value) -> Value {
    let Value::Object(fields) = more else {
        return more;
    };
    if !base.is_object() {
        base = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => drop(base.as_object_mut().unwrap().remove(&key)),
            value => base[&key] = merged(base[&key].take(), value),
        }
    }
    base
}

/// Runs `lab/lab` and returns its trimmed stdout. On failure, returns the exit status and all
/// output. A command that hangs is killed, so that its test fails and the others still run.
pub fn try_lab(arguments: &[&str]) -> Result<String, String> {
    let Output {
        status,
        stdout,
        stderr,
    } = Command::new("timeout")
        .args(["--verbose", "--signal=KILL"])
        .arg((wait_timeout() * 3).as_secs().to_string())
        .arg(repository().join("lab/lab"))
        .args(arguments)
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8_lossy(&stdout),
        String::from_utf8_lossy(&stderr),
    );
    if status.success() {
        Ok(stdout.trim_end().to_owned())
    } else {
        Err(format!("{status}: {stdout}{stderr}"))
    }
}

#[track_caller]
pub fn lab(arguments: &[&str]) -> String {
    try_lab(arguments).unwrap_or_else(|error| panic!("lab {arguments:?}: {error}"))
}

#[track_caller]
pub fn kubectl(arguments: &str) -> String {
    lab(&[&["kubectl"], &arguments.split(' ').collect::<Vec<_>>()[..]].concat())
}

/// The name of the leading controller's pod.
pub fn leader() -> String {
    text(&api::get("Lease", "flexor-system", "flexor-controller")["spec"]["holderIdentity"])
}
