//! Keeps the folders of `src` in the order that `ARCHITECTURE.md` gives.

use std::{fs, path::Path};

/// Each folder may use only those that come after it.
const LAYERS: [&str; 16] = [
    "cli",
    "check",
    "tool",
    "shim",
    "agent",
    "controller",
    "csi",
    "volumes",
    "copier",
    "drivers",
    "protocol",
    "state",
    "cluster",
    "host",
    "telemetry",
    "support",
];

fn sources_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| sources_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first part of each path that begins with `crate::`, also inside a group of imports.
fn used_folders(source: &str) -> Vec<&str> {
    fn first_word(text: &str) -> &str {
        text.trim_start()
            .split(|letter: char| !letter.is_alphanumeric())
            .next()
            .unwrap()
    }
    let mut used = vec![];
    for path in source.split("crate::").skip(1) {
        used.push(first_word(path));
        let mut depth = 0;
        for (at, letter) in path
            .char_indices()
            .take_while(|(_, letter)| path.starts_with('{') && *letter != ';')
        {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            if depth == 1 && matches!(letter, '{' | ',') {
                used.push(first_word(&path[at + 1..]));
            }
        }
    }
    used
}

#[test]
fn each_folder_uses_only_those_below_it() {
    assert_eq!(
        used_folders("use crate::{a::{b, c}, d::e}; crate::f::g"),
        ["", "a", "d", "f"]
    );
    for (index, folder) in LAYERS.iter().enumerate() {
        let source = sources_under(
            &Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("src")
                .join(folder),
        );
        let above = used_folders(&source)
            .into_iter()
            .find(|used| LAYERS[..index].contains(used));
        assert_eq!(above, None, "{folder} uses a folder above it");
    }
}
