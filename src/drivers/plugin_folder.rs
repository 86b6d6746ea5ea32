//! Installs and removes files in the kubelet's plugin folder, which Flexor shares with other
//! installers.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use flexor_api::{DriverName, ExistingFile};
use rustix::{
    fs::{CWD, RenameFlags},
    io::Errno,
};

use crate::{
    host::{
        During, HostError,
        content::Content,
        files,
        mount::{self, mountinfo},
    },
    state::layout::Layout,
    support::{fail_point, sha256_hex},
};

const MODE: u32 = 0o755;

#[derive(Clone, Debug)]
pub struct PluginFolder {
    pub path: PathBuf,
    /// Whether the path is only a guess. The kubelet creates its own plugin folder, so a guessed
    /// folder that does not exist is the wrong one.
    pub is_guessed: bool,
    /// The folder of claim files, one for each file that Flexor installed. A claim is named
    /// `vendor~name` for a driver, and `vendor~name+file` for a file beside the driver. If Flexor
    /// took the file over from another installer, the claim holds the SHA-256 of what Flexor wrote.
    claims: PathBuf,
    /// The folder with the original copies of the files that Flexor took over.
    backups: PathBuf,
    /// The kubelet's `pods` folder.
    pods: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum PluginError {
    #[error("{} exists and Flexor did not install it, so it is left alone: remove its installer and set existingFile: Replace, or set \
             kubeletPlugin: None. CSI volumes use Flexor's own copy", .0.display())]
    Conflict(PathBuf),
    #[error("{} was taken over, and has been written again, so it is left alone: stop its old installer, then set \
             existingFile to Refuse and back to Replace. CSI volumes use Flexor's own copy", .0.display())]
    Overwritten(PathBuf),
    #[error("the kubelet's plugin folder {} is read-only, so native flexVolume pods cannot use the driver. CSI volumes \
             work: set kubeletPlugin: None, or give the kubelet a writable volumePluginDir", .0.display())]
    ReadOnly(PathBuf),
    #[error("the kubelet's plugin folder {} is mounted noexec, so native flexVolume pods cannot use the driver. CSI \
             volumes work: set kubeletPlugin: None, or remount it with exec", .0.display())]
    NoExec(PathBuf),
    #[error("the kubelet's plugin folder was not found, and is not {}, so native flexVolume pods cannot use the driver. \
             CSI volumes work: set kubeletPlugin: None, or pass --kubelet-plugin-dir to the agent", .0.display())]
    NotFound(PathBuf),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl PluginError {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Conflict(_) => "FileConflict",
            Self::Overwritten(_) => "FileOverwritten",
            Self::ReadOnly(_) => "PluginFolderReadOnly",
            Self::NoExec(_) => "NoExec",
            Self::NotFound(_) => "PluginFolderNotFound",
            Self::Host(_) => "InstallFailed",
        }
    }
}

impl PluginFolder {
    /// Each plugin folder has its own claims, because the kubelet may switch to a folder that holds
    /// another installer's files.
    pub fn new(path: PathBuf, layout: &Layout) -> Self {
        let canonical = |known: &Path| {
            Some(
                known
                    .canonicalize()
                    .ok()?
                    .join(path.strip_prefix(known).ok()?),
            )
        };
        let identity: PathBuf = path
            .ancestors()
            .find_map(canonical)
            .unwrap_or_default()
            .components()
            .collect();
        let claims = layout
            .installed()
            .join(&sha256_hex(identity.as_os_str().as_encoded_bytes())[..32]);
        Self {
            path,
            is_guessed: false,
            claims,
            backups: layout.backups(),
            pods: layout.kubelet_root.join("pods"),
        }
    }

    pub fn folder(&self, driver: &DriverName) -> PathBuf {
        self.path.join(driver.folder())
    }

    pub fn executable(&self, driver: &DriverName) -> PathBuf {
        self.folder(driver).join(driver.file())
    }

    pub fn claimed(&self) -> Result<Vec<DriverName>, HostError> {
        Ok(files::list(&self.claims)?
            .iter()
            .filter_map(|claim| DriverName::of_folder(&files::name_of(claim)))
            .collect())
    }

    fn claim(&self, driver: &DriverName, name: &str) -> PathBuf {
        self.claims.join(if name == driver.file() {
            driver.folder()
        } else {
            format!("{}+{name}", driver.folder())
        })
    }

    /// Returns the names of the files that Flexor installed in the driver's folder.
    pub fn own_files(&self, driver: &DriverName) -> Result<Vec<String>, HostError> {
        let name = |claim: String| match claim.strip_prefix(&driver.folder())? {
            "" => Some(driver.file().to_owned()),
            rest => rest.strip_prefix('+').map(str::to_owned),
        };
        Ok(files::list(&self.claims)?
            .iter()
            .filter_map(|claim| name(files::name_of(claim)))
            .collect())
    }

    /// Ensures that the file `name` in the driver's folder has this content. Returns whether the
    /// file had to be written. `policy` is `None` while it is not known.
    pub fn publish(
        &self,
        driver: &DriverName,
        name: &str,
        content: &Content,
        policy: Option<ExistingFile>,
    ) -> Result<bool, PluginError> {
        let (executable, claim) = (self.folder(driver).join(name), self.claim(driver, name));
        if self.is_guessed && !self.path.exists() {
            return Err(PluginError::NotFound(self.path.clone()));
        }
        if mount::is_noexec(&executable) {
            return Err(PluginError::NoExec(self.path.clone()));
        }
        let (is_ours, may_take_over) = (claim.exists(), policy == Some(ExistingFile::Replace));
        // An identical file from another installer works just as well. Flexor claims that file only
        // if the policy is `Replace`.
        if content.is_at(&executable, MODE) && (is_ours || !may_take_over) {
            return Ok(false);
        }
        if is_overwritten(&claim, &executable) {
            if policy != Some(ExistingFile::Refuse) {
                return Err(PluginError::Overwritten(executable));
            }
            files::remove_file(&claim)?;
            return Err(PluginError::Conflict(executable));
        }
        let is_foreign = !is_ours && executable.symlink_metadata().is_ok();
        if is_foreign && !may_take_over {
            return Err(PluginError::Conflict(executable));
        }
        let is_taken_over = is_foreign || !sums_in(&claim).is_empty();
        // The kubelet ignores dot-files. The file is staged outside the driver's folder, so that
        // the kubelet sees that folder empty only for an instant.
        let staged = self.path.join(format!(".{}.new", driver.folder()));
        let install = || {
            files::create_folders(&self.path, MODE)?;
            let old = Content::File(executable.clone());
            let old_sum = if is_taken_over && executable.exists() {
                old.sha256()?
            } else {
                String::new()
            };
            if is_foreign && !old_sum.is_empty() {
                let backup = self
                    .backups
                    .join(driver.folder())
                    .join(format!("{name}.{}", &old_sum[..16]));
                files::replace_from(&backup, old.open()?, 0o700)?;
            }
            let own_sum = if is_taken_over {
                content.sha256()?
            } else {
                String::new()
            };
            if !is_ours || is_taken_over {
                // Both the old and the new content count as Flexor's until the rename is known to
                // have happened.
                files::replace(
                    &claim,
                    format!("{own_sum} {old_sum}").trim().as_bytes(),
                    0o600,
                )?;
            }
            files::write_new(&staged, content.open()?, MODE)?;
            fail_point("driver staged");
            files::create_folders(&self.folder(driver), MODE)?;
            move_into_place(&staged, &executable, content, is_ours || is_foreign)?;
            if is_taken_over {
                files::replace(&claim, own_sum.as_bytes(), 0o600)
            } else {
                Ok(())
            }
        };
        let Err(error) = install() else {
            return Ok(true);
        };
        let _ = files::remove_file(&staged);
        if !is_ours {
            files::remove_file(&claim)?;
        }
        Err(match error.kind() {
            ErrorKind::ReadOnlyFilesystem => PluginError::ReadOnly(self.path.clone()),
            ErrorKind::AlreadyExists => PluginError::Conflict(error.path),
            _ => error.into(),
        })
    }

    /// Returns the UID of each pod that has a native volume of the driver, and one `None` for each
    /// of the driver's mounted devices.
    pub fn native_users(&self, driver: &DriverName) -> Result<Vec<Option<String>>, HostError> {
        let uses_it = |pod: &PathBuf| {
            !files::list(&pod.join("volumes").join(driver.folder()))
                .unwrap_or_default()
                .is_empty()
        };
        let pods = files::list(&self.pods)?
            .into_iter()
            .filter(uses_it)
            .map(|pod| Some(files::name_of(&pod)));
        let devices = self
            .pods
            .with_file_name("plugins/kubernetes.io/flexvolume")
            .join(driver.as_str())
            .join("mounts");
        let devices = devices
            .canonicalize()
            .map_or(Ok(vec![]), |devices| mountinfo::under(&devices))?;
        Ok(pods.chain(devices.iter().map(|_| None)).collect())
    }

    /// Removes the files that Flexor installed, unless the kubelet still needs them to unmount a
    /// native volume. Returns whether all of Flexor's files are gone.
    pub fn withdraw(&self, driver: &DriverName) -> Result<bool, HostError> {
        let own = self.own_files(driver)?;
        if !own.is_empty() && !self.native_users(driver)?.is_empty() {
            return Ok(false);
        }
        own.iter()
            .try_for_each(|name| self.remove(driver, name))
            .map(|()| true)
    }

    /// Removes one of [`Self::own_files`].
    pub fn remove(&self, driver: &DriverName, name: &str) -> Result<(), HostError> {
        let file = self.folder(driver).join(name);
        files::remove_file(&self.path.join(format!(".{}.new", driver.folder())))?;
        if !is_overwritten(&self.claim(driver, name), &file) {
            files::remove_file(&file)?;
        }
        fail_point("driver removed");
        files::remove_empty_parents(&file, &self.path);
        files::remove_file(&self.claim(driver, name))
    }

    /// Removes Flexor's claims but leaves the files in place, as though someone else had installed
    /// them.
    pub fn disown(&self, driver: &DriverName) -> Result<(), HostError> {
        self.own_files(driver)?
            .iter()
            .try_for_each(|name| files::remove_file(&self.claim(driver, name)))
    }
}

fn sums_in(claim: &Path) -> String {
    fs::read_to_string(claim).unwrap_or_default()
}

/// Returns whether another installer has rewritten a file that Flexor took over from it.
fn is_overwritten(claim: &Path, file: &Path) -> bool {
    let own = sums_in(claim);
    !own.is_empty()
        && Content::File(file.to_owned())
            .sha256()
            .is_ok_and(|found| !own.contains(&found))
}

fn move_into_place(
    staged: &Path,
    executable: &Path,
    content: &Content,
    may_replace: bool,
) -> Result<(), HostError> {
    let flags = if may_replace {
        RenameFlags::empty()
    } else {
        RenameFlags::NOREPLACE
    };
    match rustix::fs::renameat_with(CWD, staged, CWD, executable, flags) {
        // The driver's folder is a separate mount, so a rename cannot reach it.
        Err(Errno::XDEV) => files::remove_file(staged)
            .and_then(|()| files::replace_from(executable, content.open()?, MODE)),
        // The filesystem does not support `RENAME_NOREPLACE`.
        Err(Errno::INVAL) => fs::rename(staged, executable).during("install", executable),
        outcome => outcome.during("install", executable),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn folder() -> (tempfile::TempDir, PluginFolder, DriverName) {
        let root = tempfile::tempdir_in(env!("OUT_DIR")).unwrap();
        let folder = PluginFolder::new(
            root.path().join("exec"),
            &Layout {
                kubelet_root: root.path().into(),
                ..Layout::without_kubelet(root.path())
            },
        );
        (root, folder, "example/share".parse().unwrap())
    }

    #[test]
    fn publish_writes_only_changed_content_and_uses_a_new_inode() {
        let (_root, folder, driver) = folder();
        assert!(
            folder
                .publish(&driver, "share", &"one".into(), None)
                .unwrap()
        );
        let running = fs::File::open(folder.executable(&driver)).unwrap();
        assert!(
            !folder
                .publish(&driver, "share", &"one".into(), None)
                .unwrap()
        );
        assert!(
            folder
                .publish(&driver, "share", &"two".into(), None)
                .unwrap()
        );
        assert_eq!(running.metadata().unwrap().nlink(), 0);
        assert_eq!(std::io::read_to_string(running).unwrap(), "one");
        assert_eq!(files::list(&folder.path).unwrap(), [folder.folder(&driver)]);
    }

    #[test]
    fn a_guessed_plugin_folder_is_never_created() {
        let (_root, mut folder, driver) = folder();
        folder.is_guessed = true;
        assert!(matches!(
            folder.publish(&driver, "share", &"ours".into(), None),
            Err(PluginError::NotFound(_))
        ));
        assert!(!folder.path.exists());
    }

    #[test]
    fn a_foreign_file_is_never_claimed() {
        let (_root, folder, driver) = folder();
        files::replace(&folder.executable(&driver), b"theirs", MODE).unwrap();
        assert!(
            !folder
                .publish(&driver, "share", &"theirs".into(), None)
                .unwrap()
        );
        assert!(matches!(
            folder.publish(&driver, "share", &"ours".into(), None),
            Err(PluginError::Conflict(_))
        ));
        assert_eq!(
            (
                folder.claimed().unwrap(),
                fs::read(folder.executable(&driver)).unwrap()
            ),
            (vec![], b"theirs".to_vec())
        );
    }

    #[test]
    fn a_claim_applies_to_the_same_folder_through_a_symlink_but_not_to_another_folder() {
        let (root, folder, driver) = folder();
        folder
            .publish(&driver, "share", &"ours".into(), None)
            .unwrap();
        std::os::unix::fs::symlink(&folder.path, root.path().join("link")).unwrap();
        let [same, other] = ["link", "other"].map(|name| {
            PluginFolder::new(
                root.path().join(name),
                &Layout {
                    kubelet_root: root.path().into(),
                    ..Layout::without_kubelet(root.path())
                },
            )
        });
        assert!(
            same.publish(&driver, "share", &"newer".into(), None)
                .unwrap()
        );
        files::replace(&other.executable(&driver), b"theirs", MODE).unwrap();
        assert!(matches!(
            other.publish(&driver, "share", &"ours".into(), None),
            Err(PluginError::Conflict(_))
        ));
        assert!(other.withdraw(&driver).unwrap());
        assert_eq!(fs::read(other.executable(&driver)).unwrap(), b"theirs");
    }

    #[test]
    fn withdraw_waits_for_native_volumes_and_keeps_foreign_files() {
        let (_root, folder, driver) = folder();
        folder
            .publish(&driver, "share", &"ours".into(), None)
            .unwrap();
        fs::write(folder.folder(&driver).join("config"), "theirs").unwrap();
        let volume = folder.pods.join("uid/volumes/example~share/data");
        fs::create_dir_all(&volume).unwrap();
        assert!(!folder.withdraw(&driver).unwrap());
        fs::remove_dir(volume).unwrap();
        assert!(folder.withdraw(&driver).unwrap());
        assert_eq!(
            files::list(&folder.folder(&driver)).unwrap(),
            [folder.folder(&driver).join("config")]
        );
    }
}
