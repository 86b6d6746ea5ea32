//! Writes the files of an edit in the kubelet's layout, and does nothing else. No program can update
//! that many volumes from one thread with less work.

use std::{
    fs,
    os::unix::fs::symlink,
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::{
    edits::{KEY, fresh_value},
    harness::NODE1,
};

const FOLDER: &str = "/run/bare-writer";

pub struct BareWriter {
    volumes: Vec<PathBuf>,
    filling: Vec<u8>,
}

impl BareWriter {
    /// Makes `count` folders on a tmpfs. Each will hold a small file, and one of `bytes` bytes.
    pub fn new(count: usize, bytes: usize) -> Self {
        NODE1.run(&format!(
            "mkdir -p {FOLDER}; mount -t tmpfs tmpfs {FOLDER}; cd {FOLDER}; seq {count} | xargs mkdir"
        ));
        let volume = |number| NODE1.path(&format!("{FOLDER}/{number}"));
        Self {
            volumes: (1..=count).map(volume).collect(),
            filling: vec![b'x'; bytes],
        }
    }

    /// Returns the time that it takes to give each folder a new generation.
    pub fn time(&self) -> Duration {
        let (value, began) = (fresh_value(), Instant::now());
        let generation = format!("..{value}");
        for volume in &self.volumes {
            std::env::set_current_dir(volume).unwrap();
            fs::create_dir(&generation).unwrap();
            fs::write(format!("{generation}/{KEY}"), &value).unwrap();
            fs::write(format!("{generation}/filling"), &self.filling).unwrap();
            symlink(&generation, "..data_tmp").unwrap();
            fs::rename("..data_tmp", "..data").unwrap();
        }
        let took = began.elapsed();
        std::env::set_current_dir(crate::harness::repository()).unwrap();
        for volume in &self.volumes {
            fs::remove_dir_all(volume.join(&generation)).unwrap();
        }
        took
    }
}

impl Drop for BareWriter {
    fn drop(&mut self) {
        NODE1.run(&format!("umount {FOLDER}"));
    }
}
