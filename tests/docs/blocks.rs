//! Checks that a test runs each command and each manifest of the manual.

use super::{cluster_tests, files, manual, markdown, read};

/// The beginnings of the `sh` blocks that no cluster test can run.
const RUN_ELSEWHERE: [&str; 3] = [
    // `.ci/run` runs both scripts of this block.
    "scripts/demo",
    // `scripts/package` runs these.
    "cargo install",
    // The tests have no Docker and no registry. `docs/reference/testing.md` says so.
    "docker ",
];

#[test]
fn a_test_runs_each_block_of_commands() {
    let tests = cluster_tests();
    for page in manual() {
        let (blocks, _) = markdown::split(&read(&page));
        let mut index = 0..;
        for block in blocks {
            let call = match &*block.language {
                "yaml" | "text" => continue,
                "console" => format!("run_console({page:?}"),
                "sh" => format!("run_block({page:?},{}", index.next().unwrap()),
                other => panic!("{page:?} has a block of the unknown language {other:?}"),
            };
            let is_exempt = RUN_ELSEWHERE.iter().any(|own| block.text.starts_with(own));
            assert!(
                is_exempt || tests.contains(&call),
                "no test has {call}, for:\n{}",
                block.text
            );
        }
    }
}

#[test]
fn each_manifest_is_an_excerpt_of_an_example() {
    let examples = Vec::from_iter(files("docs/examples").into_iter().map(read));
    for page in manual() {
        let (blocks, _) = markdown::split(&read(&page));
        for block in blocks.iter().filter(|block| block.language == "yaml") {
            let indented = |width: usize| -> String {
                let indent = |line| format!("\n{:width$}{line}", "");
                block.text.lines().map(indent).collect()
            };
            let is_in = |example: &String| {
                let example = format!("\n{example}");
                (0..12).any(|width| example.contains(&(indented(width) + "\n")))
            };
            assert!(
                examples.iter().any(is_in),
                "no file in docs/examples has this block of {page:?}:\n{}",
                block.text
            );
        }
    }
}
