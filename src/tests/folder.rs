//! The temporary folder of one test's cluster, and its clean-up.

use std::path::Path;

use tempfile::TempDir;

pub struct Folder {
    #[cfg(feature = "privileged-tests")]
    _cleaner: cleaner::Cleaner,
    folder: TempDir,
}

impl Folder {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            #[cfg(feature = "privileged-tests")]
            _cleaner: cleaner::Cleaner::start(folder.path()),
            folder,
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[cfg(feature = "privileged-tests")]
mod cleaner {
    use std::{
        os::unix::process::CommandExt,
        path::{Path, PathBuf},
        process::{Child, Command, Stdio},
    };

    use crate::host::mount::{Unmount, unmount_all};

    /// A FUSE daemon ends when its mount has gone.
    const SCRIPT: &str = r#"cat
        findmnt --list --noheadings --output TARGET | while read -r point; do
          case $point in "$PWD"/*) umount --lazy --no-canonicalize "$point" ;; esac
        done
        find . -name '*.img' -exec losetup --noheadings --output NAME --associated {} ';' | xargs -r losetup --detach"#;

    /// Removes the folder's mounts and loop devices. Loop devices belong to the whole machine, so this is a process
    /// that waits for the end of its input: it also does its work when the tests are killed.
    pub struct Cleaner(Child, PathBuf);

    impl Cleaner {
        pub fn start(folder: &Path) -> Self {
            let mut command = Command::new("sh");
            command.args(["-c", SCRIPT]).current_dir(folder);
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            // Ctrl-C does not reach another process group.
            Self(command.process_group(0).spawn().unwrap(), folder.to_owned())
        }
    }

    impl Drop for Cleaner {
        fn drop(&mut self) {
            // The folder is deleted next, so the unmount is done here, where a failure is seen.
            unmount_all(&self.1, Unmount::Detach).unwrap();
            // This closes the process's input first.
            self.0.wait().unwrap();
        }
    }
}
