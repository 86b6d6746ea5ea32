//! Checks the manual without a cluster. `tests/cluster/docs.rs` runs its commands.
#![allow(clippy::unwrap_used, reason = "a failed step is a failed test")]

mod blocks;
mod fields;
mod links;
mod markdown;

use std::path::{Path, PathBuf};

/// Returns the files at or beneath a path. Cargo runs tests in the repository's root.
fn files(path: impl AsRef<Path>) -> Vec<PathBuf> {
    match std::fs::read_dir(&path) {
        Ok(entries) => entries
            .flat_map(|entry| files(entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.as_ref().to_owned()],
    }
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// The pages that users read.
fn manual() -> Vec<PathBuf> {
    let mut pages = [files("README.md"), files("docs")].concat();
    pages.retain(|page| page.extension().is_some_and(|end| end == "md"));
    pages
}

/// The text of all cluster tests, without white space, so that the formatter's line breaks do not matter.
fn cluster_tests() -> String {
    let sources = files("tests/cluster").into_iter().map(read);
    sources.collect::<String>().split_whitespace().collect()
}
