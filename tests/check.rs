//! The commands that need no cluster: `flexor check`, `flexor crds`, and the command line itself.
#![allow(clippy::unwrap_used, reason = "a failed step is a failed test")]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use serde_json::Value;

const BIND: &str = include_str!("drivers/bind.sh");

fn flexor(arguments: &[&str], temporary: &Path) -> (Option<i32>, String) {
    let Output { status, stdout, stderr } =
        Command::new(env!("CARGO_BIN_EXE_flexor")).args(arguments).env("TMPDIR", temporary).output().unwrap();
    (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

/// Checks a driver, and sees that the check leaves nothing behind. Returns the exit code and the output.
fn check(branches: &str, rest: &str, flags: &[&str]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (driver, temporary) = (folder.path().join("acme~share/share"), folder.path().join("tmp"));
    [driver.parent().unwrap(), &temporary].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let common = include_str!("drivers/common.sh").replace("@SHARED@", folder.path().to_str().unwrap());
    fs::write(&driver, format!("{common}case $1 in\n{branches}\nesac\n{rest}")).unwrap();
    fs::set_permissions(&driver, fs::Permissions::from_mode(0o755)).unwrap();
    let outcome = flexor(&[&["check", driver.to_str().unwrap()], flags].concat(), &temporary);
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "{outcome:?}");
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(folder.path().to_str().unwrap()));
    outcome
}

fn calls(report: &str) -> String {
    let report: Value = serde_json::from_str(report).unwrap();
    report["calls"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| call["call"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_good_driver_passes_and_its_secrets_are_not_shown() {
    let knows = r#"mount) [ "$(option "$3" a)/$(option "$3" kubernetes.io/secret/key | base64 -d)" = b=c/hunter2 ] || fail wrong ;;"#;
    let (code, output) = check(knows, BIND, &["--option", "a=b=c", "--secret", "key=hunter2"]);
    assert_eq!(code, Some(0), "{output}");
    for part in [
        "/volumes/acme~share/flexor-check {",
        "secret/key\":\"[redacted]",
        "Success, exit code 0, ",
        " ms",
        "acme/share passes.",
    ] {
        assert!(output.contains(part), "{part}: {output}");
    }
    assert!(!output.contains("hunter2") && !output.contains("aHVudGVyMg"));
}

#[test]
fn an_attaching_driver_goes_through_every_fallback() {
    let (code, report) = check(
        "",
        include_str!("drivers/disk.sh"),
        &["-o", "size=320M", "--fs-type", "xfs", "--grow", "320Mi:1Gi", "--output", "json"],
    );
    let expected = "init getvolumename attach isattached waitforattach mountdevice mount expandvolume expandfs unmount unmountdevice detach";
    assert_eq!((code, calls(&report).as_str()), (Some(0), expected), "{report}");
    let grown: u64 = report.split("now has ").nth(1).unwrap().split('"').next().unwrap().parse().unwrap();
    assert!(grown > 900 << 20, "{report}");
}

#[test]
fn each_fault_and_each_trip_of_the_kubelet_is_named() {
    for (branches, kind, finding) in [
        ("mount) echo warning >&2 ;;", "kubelet", "invalid character"),
        ("mount) sleep 999 & ;;", "kubelet", "would wait for ever"),
        ("unmount) ok ;;", "kubelet", "left a mount"),
        ("mount) ok ;;", "fault", "nothing is mounted"),
        ("mount) sleep 999 ;;", "fault", "was killed"),
        ("mount) fail 'no route' ;;", "fault", "no route"),
        ("mount) fail \"$(head -c 99999 /dev/zero | tr '\\0' '\\1')\" ;;", "fault", "make the reply short"),
        ("unmount) fail busy ;;", "fault", "busy"),
        ("init) echo '{\"status\":\"success\"}'; exit ;;", "fault", "spelled so"),
    ] {
        let (code, report) = check(branches, BIND, &["--output", "json", "--timeout-seconds", "5"]);
        let report: Value = serde_json::from_str(&report).unwrap();
        let is_expected =
            |found: &Value| found["kind"] == kind && found["message"].as_str().unwrap().contains(finding);
        assert!(report["findings"].as_array().unwrap().iter().any(is_expected), "{branches}: {report:#}");
        assert_eq!((code, &report["passed"]), (Some(1), &Value::Bool(false)));
    }
}

#[test]
fn options_past_the_kernels_limit_are_explained() {
    let large = |key| format!("{key}={}", "x".repeat(100_000));
    let (code, output) = check("", BIND, &["-o", &large("a"), "-o", &large("b")]);
    assert!(code == Some(1) && output.contains("exceed the kernel's limit of 128 KiB"));
}

#[test]
fn bad_arguments_are_explained() {
    for (flags, remedy) in [
        (["-o", "kubernetes.io/x=1"], "is reserved"),
        (["-o", "bare"], "KEY=VALUE"),
        (["--secret", "hunter2"], "KEY=VALUE"),
    ] {
        let (code, output) = check("", BIND, &flags);
        assert!(code == Some(2) && output.contains(remedy) && !output.contains("hunter2"), "{output}");
    }
    assert!(
        flexor(&["check", "/no/such/driver"], Path::new("/"))
            .1
            .contains("cannot read the driver /no/such/driver")
    );
}

#[test]
fn the_shipped_definitions_are_the_generated_ones() {
    let shipped = [include_str!("../crds/flexdrivers.yaml"), include_str!("../crds/flexnodes.yaml")].concat();
    assert!(flexor(&["crds"], Path::new("/")) == (Some(0), shipped), "run `just crds`");
}

#[test]
fn help_and_version_describe_the_program() {
    let run = |arguments: &[&str]| flexor(arguments, Path::new("/"));
    assert_eq!(run(&["--version"]), (Some(0), format!("flexor {}\n", env!("CARGO_PKG_VERSION"))));
    let (code, help) = run(&["--help"]);
    let commands = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands: Vec<&str> = commands
        .filter_map(|line| line.get(2..)?.split(' ').next())
        .filter(|name| !name.is_empty())
        .collect();
    assert_eq!(
        (code, &commands[..]),
        (Some(0), &["agent", "controller", "check", "volumes", "crds", "help"][..])
    );
    let manual = include_str!("../docs/install.md");
    for command in ["agent", "controller"] {
        for flag in run(&[command, "--help"]).1.split_whitespace().filter(|word| word.starts_with("--")) {
            assert!(
                ["--help", "--version"].contains(&flag) || manual.contains(&format!("`{flag}`")),
                "{flag} is not in docs/install.md"
            );
        }
    }
}

#[test]
fn what_needs_a_pod_says_so() {
    for (arguments, remedy) in
        [(&["volumes"][..], "kubectl exec"), (&["agent", "--node=a", "--live-memory=512"], "such as 512Mi")]
    {
        let (code, output) = flexor(arguments, Path::new("/"));
        assert!(code == Some(2) && output.contains(remedy), "{output}");
    }
}
