//! Runs the commands of the tutorials exactly as they are written.

use std::{fs, process::Command};

use crate::harness::*;

/// Runs each `$` line in the page's `console` blocks. The lines below a command must appear in its
/// output, where `...` matches any text.
fn run_tutorial(page: &str) {
    let _case = Case::new("docs");
    let page = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let blocks = page
        .split("```console")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap());
    let steps: Vec<&str> = blocks
        .flat_map(|block| block.split("\n$ ").skip(1))
        .collect();
    assert!(!steps.is_empty());
    let programs = std::path::Path::new(env!("CARGO_BIN_EXE_flexor"))
        .parent()
        .unwrap();
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let collapse_spaces = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    for step in steps {
        let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
        let run = || {
            let mut shell = Command::new("sh");
            let output = shell
                .args(["-c", command])
                .env("PATH", &path)
                .current_dir(repository())
                .output()
                .unwrap();
            (
                command,
                output.status.success(),
                String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
            )
        };
        let has_all = |output: &str| {
            let output = collapse_spaces(output);
            expected
                .lines()
                .flat_map(|line| line.split("..."))
                .all(|part| output.contains(&collapse_spaces(part)))
        };
        // Retry the command. A person is slow enough for the cluster to catch up between steps, but
        // this test is not.
        until(run, |(_, has_passed, output)| {
            *has_passed && has_all(output)
        });
    }
}

#[test]
fn getting_started() {
    run_tutorial("getting-started.md");
}

#[test]
fn writing_a_driver() {
    run_tutorial("writing-a-driver.md");
}

#[test]
fn the_flex_protocol() {
    run_tutorial("flex-protocol.md");
}
