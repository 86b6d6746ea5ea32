//! Copies the files of a running container, to make a driver's root from its image.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use crate::host::{During, HostError, files, process::Process};

/// The hidden subcommand that makes the copy. It runs under a supervisor, so that the written pages
/// do not count against the agent's memory limit.
pub const COPY_ROOT: &str = "copy-root";
/// The hidden subcommand that the image's pod runs. It only waits to be stopped.
pub const HOLD_ROOT: &str = "hold-root";
/// Where the image's pod has Flexor's program.
pub const POD_MOUNT: &str = "/.flexor";
pub const LIMITS: Limits = Limits {
    bytes: 4 << 30,
    entries: 500_000,
};
/// The runtime has mounted over these paths, or a call will. Only empty ones are made.
const EMPTY_FOLDERS: [&str; 7] = [".flexor", "dev", "host", "proc", "run", "sys", "tmp"];
const EMPTY_FILES: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    pub entries: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the image has more than {} MiB or {} files: use a smaller one", .0 >> 20, .1)]
    TooLarge(u64, u64),
    #[error("the image's pod ended during the copy")]
    PodEnded,
    #[error(transparent)]
    Host(#[from] HostError),
}

impl CopyError {
    pub const TOO_LARGE_EXIT_CODE: u8 = 3;
}

/// Copies the root of a process to `destination`, which appears only when it is whole and on disk.
pub fn copy_root_of(pid: i32, destination: &Path) -> Result<(), CopyError> {
    if destination.exists() {
        return Ok(());
    }
    let started = || {
        Process::find(pid)
            .filter(|process| !process.is_zombie)
            .map(|process| process.started)
    };
    let (before, link) = (started(), format!("/proc/{pid}/root"));
    let root = File::open(&link).during("open", &link)?;
    let staged = destination.with_extension("new");
    files::remove_foreign_tree(&staged)?;
    let source = PathBuf::from(format!("/proc/self/fd/{}/.", root.as_raw_fd()));
    let copy = || {
        copy_tree(&source, &staged, LIMITS)?;
        // The runtime deletes the files of a container that has ended, and the copy would lack them.
        if before.is_none() || started() != before {
            return Err(CopyError::PodEnded);
        }
        let flush = || io::Result::Ok(rustix::fs::syncfs(File::open(&staged)?)?);
        flush().during("flush", &staged)?;
        Ok(fs::rename(&staged, destination).during("move", &staged)?)
    };
    copy().inspect_err(|_| drop(files::remove_foreign_tree(&staged)))
}

/// Copies folders, files and links with their owners and modes, and follows no symlink.
fn copy_tree(source: &Path, destination: &Path, limits: Limits) -> Result<(), CopyError> {
    let (mut bytes, mut entries, mut hard_links) = (0, 0, HashMap::new());
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let (from, to) = (source.join(&path), destination.join(&path));
        let metadata = from.symlink_metadata().during("inspect", &from)?;
        let is_among = |names: &[&str]| names.iter().any(|name| path == Path::new(name));
        let identity = (metadata.dev(), metadata.ino());
        let first_link: Option<&PathBuf> = hard_links.get(&identity);
        entries += 1;
        bytes += if metadata.is_file() && first_link.is_none() {
            metadata.len()
        } else {
            0
        };
        if bytes > limits.bytes || entries + pending.len() as u64 > limits.entries {
            return Err(CopyError::TooLarge(limits.bytes, limits.entries));
        }
        match first_link {
            _ if is_among(&EMPTY_FOLDERS) => fs::create_dir(&to),
            _ if is_among(&EMPTY_FILES) => File::create_new(&to).map(drop),
            Some(first) => fs::hard_link(first, &to),
            None => copy_entry(&from, &to, &metadata),
        }
        .during("write", &to)?;
        if metadata.is_file() && metadata.nlink() > 1 && !is_among(&EMPTY_FILES) {
            hard_links.entry(identity).or_insert(to);
        } else if metadata.is_dir() && !is_among(&EMPTY_FOLDERS) {
            let names = files::list(&from)?.into_iter();
            pending.extend(names.map(|entry| path.join(entry.file_name().unwrap_or_default())));
        }
    }
    Ok(())
}

fn copy_entry(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    } else if metadata.is_dir() {
        fs::create_dir(to)?;
    } else if metadata.is_file() {
        let mut copy = File::create_new(to)?;
        io::copy(&mut File::open(from)?, &mut copy)?;
        // Python uses its compiled files only if the sources have their original times.
        copy.set_modified(metadata.modified()?)?;
    } else {
        // Devices, sockets and pipes are of no use in a read-only root.
        return Ok(());
    }
    // The owner comes first, because a change of owner clears the setuid bit.
    std::os::unix::fs::chown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(to, Permissions::from_mode(metadata.mode()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn shell(folder: &Path, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn links_and_modes_are_kept_the_runtimes_files_are_not_and_limits_hold() {
        let folder = tempfile::tempdir().unwrap();
        shell(
            folder.path(),
            "mkdir -p image/bin image/etc image/run/secrets; cd image; echo 12345 >bin/a; chmod 4751 bin/a
             ln bin/a bin/b; ln -s / bin/top; echo pod >etc/hosts; echo token >run/secrets/token; mkfifo pipe",
        );
        let copy = |name, bytes, entries| {
            copy_tree(
                &folder.path().join("image"),
                &folder.path().join(name),
                Limits { bytes, entries },
            )
        };
        copy("copy", 10, 9).unwrap();
        assert_eq!(
            shell(
                &folder.path().join("copy"),
                "find . -mindepth 1 | sort | xargs; stat -c '%a %h' bin/b; readlink bin/top; cat etc/hosts"
            ),
            "./bin ./bin/a ./bin/b ./bin/top ./etc ./etc/hosts ./run\n4751 2\n/\n"
        );
        for outcome in [copy("large", 9, 9), copy("many", 10, 8)] {
            assert!(matches!(outcome, Err(CopyError::TooLarge(..))));
        }
    }
}
