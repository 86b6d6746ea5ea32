//! Finds out whether the new node shows the source's own storage, as when two nodes share a folder or a disk. A move would
//! then delete the only copy.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    host::{During, HostError, disk::superblock, files, off_thread_within},
    support::sha256_hex,
};

const TIMEOUT: Duration = Duration::from_secs(60);
const BLOCK: usize = 4096;
/// How much of a raw disk is read, and how many of its blocks are compared.
const SAMPLE: (u64, usize) = (16 << 20, 16);

/// Two disks that have one of these in common count as the same. A raw disk's pod may change some of its blocks meanwhile.
pub async fn fingerprints(device: &Path) -> Result<Vec<String>, HostError> {
    let read = move |device: &Path| {
        let (mut start, short) = (vec![], |bytes: &[u8]| sha256_hex(bytes)[..16].to_owned());
        let file = File::open(device).during("open", device)?;
        (file.take(SAMPLE.0).read_to_end(&mut start)).during("read", device)?;
        let is_written = |block: &&[u8]| block.iter().any(|byte| *byte != 0);
        Ok(match superblock::uuid(&start) {
            None => start
                .chunks(BLOCK)
                .filter(is_written)
                .take(SAMPLE.1)
                .map(short)
                .collect(),
            Some(uuid) => vec![short(uuid)],
        })
    };
    off_thread_within(TIMEOUT, device, read).await
}

fn probe(folder: &Path, id: &str) -> PathBuf {
    folder.join(format!(".flexor-move-{id}"))
}

/// The first pass removes this file from the new volume.
pub async fn leave_probe(folder: &Path, id: &str) -> Result<(), HostError> {
    let write = |path: &Path| {
        files::remove_file(path)?;
        files::write_new(path, std::io::empty(), 0o600)
    };
    off_thread_within(TIMEOUT, &probe(folder, id), write).await
}

/// Whether the source shows the file that the new node has left. It stays there, since this may have to be found again.
pub async fn has_probe(folder: &Path, id: &str) -> Result<bool, HostError> {
    // NFS remembers for a time that a name is missing, but asks the server when a folder is opened.
    let wanted = probe(folder, id);
    let look = move |folder: &Path| Ok(files::list(folder)?.contains(&wanted));
    off_thread_within(TIMEOUT, folder, look).await
}
