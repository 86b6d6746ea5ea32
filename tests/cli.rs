//! The command line itself, and `flexor crds`.
#![allow(clippy::unwrap_used, reason = "a failed step is a failed test")]

use std::process::Command;

/// Returns the exit code, and all that it printed.
fn flexor(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_flexor"))
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_shipped_definitions_are_the_generated_ones() {
    let shipped = [
        include_str!("../crds/flexanswers.yaml"),
        include_str!("../crds/flexdrivers.yaml"),
        include_str!("../crds/flexnodes.yaml"),
        include_str!("../crds/flexqueries.yaml"),
        include_str!("../crds/flextasks.yaml"),
        include_str!("../crds/flexuses.yaml"),
    ]
    .concat();
    assert!(flexor(&["crds"]) == (Some(0), shipped), "run `just crds`");
}

#[test]
fn help_and_version_describe_the_program() {
    assert_eq!(
        flexor(&["--version"]),
        (Some(0), format!("flexor {}\n", env!("CARGO_PKG_VERSION")))
    );
    let (code, help) = flexor(&["--help"]);
    let commands = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .lines()
        .take_while(|line| !line.is_empty());
    let commands: Vec<&str> = commands
        .filter_map(|line| line.get(2..)?.split(' ').next())
        .filter(|name| !name.is_empty())
        .collect();
    assert_eq!(
        (code, &commands[..]),
        (
            Some(0),
            &[
                "agent",
                "controller",
                "check",
                "volumes",
                "release",
                "tool",
                "crds",
                "help"
            ][..]
        )
    );
    let manual = include_str!("../docs/reference/configuration.md");
    for command in ["agent", "controller"] {
        for flag in flexor(&[command, "--help"])
            .1
            .split_whitespace()
            .filter(|word| word.starts_with("--"))
        {
            assert!(
                ["--help", "--version"].contains(&flag) || manual.contains(&format!("`{flag}`")),
                "{flag} is not in docs/reference/configuration.md"
            );
        }
    }
}

#[test]
fn what_needs_a_pod_says_so() {
    for (arguments, remedy) in [
        (&["volumes"][..], "kubectl exec"),
        (&["agent", "--node=a", "--live-memory=512"], "such as 512Mi"),
    ] {
        let (code, output) = flexor(arguments);
        assert!(code == Some(2) && output.contains(remedy), "{output}");
    }
}
