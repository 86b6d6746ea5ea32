//! Finds what a volume has left on a node.

use std::{fs, path::Path};

use crate::{host::files, tests::node::Node};

/// The lines of the mount table for the mounts at or beneath this path.
pub fn mounts(path: &Path) -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let path = path
        .canonicalize()
        .unwrap()
        .display()
        .to_string()
        .replace(' ', "\\040");
    let is_wanted = |line: &&str| Path::new(line.split(' ').nth(4).unwrap()).starts_with(&path);
    table.lines().filter(is_wanted).map(str::to_owned).collect()
}

fn entries(root: &Path, folders: [&str; 2]) -> Vec<String> {
    let list = |folder| files::list(&root.join("state").join(folder)).unwrap();
    let paths = folders.into_iter().flat_map(list);
    paths.map(|path| path.display().to_string()).collect()
}

impl Node {
    /// The paths of the records that have this part.
    pub fn records(&self, part: &str) -> Vec<String> {
        records(&self.root, part)
    }
}

fn records(root: &Path, part: &str) -> Vec<String> {
    let mut paths = entries(root, ["volumes", "devices"]);
    paths.retain(|path| fs::read_to_string(path).is_ok_and(|record| record.contains(part)));
    paths
}

/// The mounts, records and folders that mention `name`, which is a pod's UID or a PersistentVolume's name.
pub fn traces(root: &Path, name: &str) -> Vec<String> {
    let mut folders = entries(root, ["pods", "inline"]);
    folders.retain(|path| Path::new(path).ends_with(name));
    let mut mounts = mounts(root);
    mounts.retain(|line| line.contains(name));
    [mounts, records(root, name), folders].concat()
}
