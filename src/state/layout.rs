//! Defines the paths that Flexor uses on the node, and checks the paths that a request names.

use std::path::{Component, Path, PathBuf};

use flexor_api::DriverName;

use crate::{
    host::{
        files,
        mount::{self, State},
    },
    support::sha256_hex,
};

const RUN_FOLDER: &str = "/run/flexor";
const CSI_FOLDER: &str = "kubernetes.io~csi";
const BLOCK_FOLDER: &str = "plugins/kubernetes.io/csi/volumeDevices/publish";
const DEVICE_FOLDERS: &str = "plugins/kubernetes.io/flexvolume";

#[derive(Clone, Debug)]
pub struct Layout {
    /// Flexor's own folder, canonical.
    pub state: PathBuf,
    /// The folder for what must never reach a disk, or must end with the boot. It is a tmpfs.
    pub run: PathBuf,
    /// The root as the kubelet names it. The path may lead through a symlink.
    pub kubelet_root: PathBuf,
    /// The kubelet evicts pods when one of its disks has less free than any of these, such as `15%` or `2Gi`.
    pub eviction: Vec<String>,
    /// Where the cgroup hierarchies are mounted.
    pub cgroups: PathBuf,
}

/// A place where the kubelet wants a volume.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// Canonical, as the mount table shows it.
    pub path: PathBuf,
    pub pod_uid: String,
    /// The inline volume's name, or the PersistentVolume's.
    pub name: String,
    pub is_block: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error("{path:?} is not one of the kubelet's volume paths under {}: if its root is elsewhere, pass --kubelet-root \
             to the agent", root.display())]
    Foreign { path: String, root: PathBuf },
    #[error("{0:?} leads through a symlink, which Flexor does not follow: remove the link")]
    Symlink(String),
}

impl Layout {
    /// For a program that uses none of the kubelet's paths.
    pub fn without_kubelet(state: &Path) -> Self {
        Self {
            state: state.to_owned(),
            run: RUN_FOLDER.into(),
            kubelet_root: PathBuf::new(),
            eviction: vec![],
            cgroups: "/sys/fs/cgroup".into(),
        }
    }

    /// The store of driver revisions.
    pub fn drivers(&self) -> PathBuf {
        self.state.join("drivers")
    }

    /// The unpacked images that are drivers' roots.
    pub fn roots(&self) -> PathBuf {
        self.state.join("roots")
    }

    /// The folder that a driver's calls share as `/run` in its root.
    pub fn run_of_root(&self, driver: &DriverName) -> PathBuf {
        self.run.join("roots").join(driver.folder())
    }

    /// The folders, on disk and in memory, for the files that belong to the mount on `folder`.
    pub fn mount_folders(&self, folder: &Path) -> [PathBuf; 2] {
        let name = &sha256_hex(folder.as_os_str().as_encoded_bytes())[..32];
        [
            self.mount_states().join(name),
            self.run.join("mounts").join(name),
        ]
    }

    pub fn mount_states(&self) -> PathBuf {
        self.state.join("mounts")
    }

    /// The folder for the temporary files of the call that has this lock.
    pub fn call_folder(&self, lock: &Path) -> PathBuf {
        self.call_folders().join(files::name_of(lock))
    }

    pub fn call_folders(&self) -> PathBuf {
        self.run.join("calls")
    }

    /// The record of what the `attach` command gave.
    pub fn attachment_file(&self, driver: &DriverName, volume: &str, node: &str) -> PathBuf {
        self.run
            .join("attached")
            .join(attachment_hash(driver, volume, node))
    }

    pub fn oom_ledger(&self) -> PathBuf {
        self.run.join("oom-kills")
    }

    /// The records of which revision of each driver serves.
    pub fn serving(&self) -> PathBuf {
        self.state.join("serving")
    }

    /// The markers of the files that Flexor has put in the kubelet's plugin folder.
    pub fn installed(&self) -> PathBuf {
        self.state.join("installed")
    }

    /// The files of other installers that Flexor has replaced.
    pub fn backups(&self) -> PathBuf {
        self.state.join("backups")
    }

    /// The socket on which shims report their calls.
    pub fn calls_socket(&self) -> PathBuf {
        self.state.join("calls.sock")
    }

    /// The kubelet's paths, as they were last seen.
    pub fn kubelet_paths(&self) -> PathBuf {
        self.state.join("kubelet.json")
    }

    /// This folder has a subfolder for each pod that has attachable inline volumes.
    pub fn inline_pods(&self) -> PathBuf {
        self.state.join("inline")
    }

    /// The folder in which a FlexDriver's `rollout.testVolume` is mounted.
    pub fn test_targets(&self) -> PathBuf {
        self.state.join("tests")
    }

    /// The folder in which the copier's volumes are mounted.
    pub fn copy_targets(&self) -> PathBuf {
        self.state.join("copies")
    }

    /// The records of the cgroups that a copy may have frozen.
    pub fn pauses(&self) -> PathBuf {
        self.run.join("pauses")
    }

    /// Exists once `clone` has had its one chance to fill the volume.
    pub fn cloning_marker(&self, volume_id: &str) -> PathBuf {
        self.made_marker(volume_id).with_extension("cloning")
    }

    pub fn made_markers(&self) -> PathBuf {
        self.state.join("made")
    }

    /// Exists if the volume has been made here, with all the content of its source if it has one.
    pub fn made_marker(&self, volume_id: &str) -> PathBuf {
        self.made_markers().join(&sha256_hex(volume_id)[..32])
    }

    /// Says whether this node's copy of a volume that has moved is the volume.
    pub fn custody(&self, volume_id: &str) -> PathBuf {
        self.state
            .join("moves")
            .join(format!("{}.json", &sha256_hex(volume_id)[..32]))
    }

    /// The locks are in memory, because a full disk must not stop the calls that free it.
    pub fn locks(&self) -> PathBuf {
        self.run.join("locks")
    }

    pub fn call_lock(&self, key: &str) -> PathBuf {
        self.lock_named(&sha256_hex(key)[..32])
    }

    pub fn lock_named(&self, name: &str) -> PathBuf {
        // 0.2.0 had the locks on disk, and one of its calls may outlast the upgrade.
        let on_disk = self.state.join("locks").join(name);
        match on_disk.exists() {
            true => on_disk,
            false => self.locks().join(name),
        }
    }

    pub fn detach_marker(&self, driver: &DriverName, volume: &str, node: &str) -> PathBuf {
        self.state
            .join("detaching")
            .join(attachment_hash(driver, volume, node))
    }

    /// Returns a new path at which to keep the files that a driver left in a folder. They may be
    /// valuable.
    pub fn leftovers_of(&self, folder: &Path) -> PathBuf {
        self.leftovers().join(format!(
            "{}-{:08x}",
            files::name_of(folder),
            fastrand::u32(..)
        ))
    }

    pub fn leftovers(&self) -> PathBuf {
        self.state.join("leftovers")
    }

    pub fn pod_folders(&self) -> PathBuf {
        self.state.join("pods")
    }

    /// The folder that is passed to the driver's `mount`. Its path has the same form as the
    /// kubelet's, because drivers parse it. It is outside the kubelet's folder, because a restarted
    /// kubelet would unmount it there.
    pub fn pod_folder(&self, pod_uid: &str, driver: &DriverName, name: &str) -> PathBuf {
        self.volumes_of(pod_uid).join(driver.folder()).join(name)
    }

    pub fn volumes_of(&self, pod_uid: &str) -> PathBuf {
        self.pod_folders().join(pod_uid).join("volumes")
    }

    /// The folder in which the kubelet binds the subPaths of a pod's volume.
    pub fn sub_paths_of(&self, pod_uid: &str, name: &str) -> PathBuf {
        self.kubelet_folder("pods")
            .join(pod_uid)
            .join("volume-subpaths")
            .join(name)
    }

    pub fn kubelet_volumes_of(&self, pod_uid: &str) -> PathBuf {
        self.kubelet_folder("pods").join(pod_uid).join("volumes")
    }

    /// The folder that is passed to `mountdevice`. An inline volume's path includes its pod,
    /// because its name is unique only within that pod.
    pub fn device_folder(
        &self,
        driver: &DriverName,
        name: &str,
        inline_pod: Option<&str>,
    ) -> PathBuf {
        self.device_folders(inline_pod)
            .join(driver.as_str())
            .join("mounts")
            .join(name)
    }

    pub fn device_folders(&self, inline_pod: Option<&str>) -> PathBuf {
        inline_pod
            .map_or_else(|| self.state.clone(), |uid| self.inline_pods().join(uid))
            .join(DEVICE_FOLDERS)
    }

    /// The UID of the pod that an inline volume's device folder belongs to.
    pub fn inline_pod_of(&self, device_folder: &Path) -> Option<String> {
        let rest = device_folder.strip_prefix(self.inline_pods()).ok()?;
        Some(rest.iter().next()?.to_string_lossy().into_owned())
    }

    /// Whether the path lies in a folder that a driver was given, for any volume.
    pub fn is_volume_folder(&self, path: &Path) -> bool {
        let rest = path.strip_prefix(&self.state).unwrap_or(Path::new(""));
        rest.iter().count() > 2
            && ["pods", "inline", DEVICE_FOLDERS]
                .iter()
                .any(|top| rest.starts_with(top))
    }

    /// Resolves a folder under the kubelet's root. An administrator may have replaced the root, or
    /// a folder directly in it, with a symlink.
    fn kubelet_folder(&self, folder: &str) -> PathBuf {
        let (top, rest) = folder.split_once('/').unwrap_or((folder, ""));
        let top = self.kubelet_root.join(top);
        top.canonicalize()
            .unwrap_or(top)
            .join(rest)
            .components()
            .collect()
    }

    pub fn target_of(&self, pod_uid: &str, name: &str, is_block: bool) -> Target {
        let path = match is_block {
            true => self.kubelet_folder(BLOCK_FOLDER).join(name).join(pod_uid),
            false => self
                .kubelet_volumes_of(pod_uid)
                .join(CSI_FOLDER)
                .join(name)
                .join("mount"),
        };
        Target {
            path,
            pod_uid: pod_uid.to_owned(),
            name: name.to_owned(),
            is_block,
        }
    }

    /// Every CSI target that the kubelet has a folder for, of any driver.
    pub fn kubelet_targets(&self) -> Vec<Target> {
        let names = |folder: PathBuf| {
            files::list(&folder)
                .unwrap_or_default()
                .into_iter()
                .map(|entry| files::name_of(&entry))
        };
        let (pods, mut targets) = (self.kubelet_folder("pods"), vec![]);
        for uid in names(pods.clone()) {
            for (folder, is_block) in [("volumes", false), ("volumeDevices", true)] {
                targets.extend(
                    names(pods.join(&uid).join(folder).join(CSI_FOLDER))
                        .map(|name| self.target_of(&uid, &name, is_block)),
                );
            }
        }
        targets
    }

    /// The path of `vol_data.json`, the kubelet's own record of a volume.
    pub fn kubelet_volume_data(&self, target: &Target) -> PathBuf {
        match target.is_block {
            true => self
                .kubelet_folder(BLOCK_FOLDER)
                .with_file_name(&target.name)
                .join("data/vol_data.json"),
            false => target.path.with_file_name("vol_data.json"),
        }
    }

    pub fn target(&self, given: &str) -> Result<Target, PathError> {
        let foreign = || PathError::Foreign {
            path: given.to_owned(),
            root: self.kubelet_root.clone(),
        };
        let names = self.beneath_root(given).ok_or_else(foreign)?;
        let target = match names[..] {
            ["pods", uid, "volumes", CSI_FOLDER, name, "mount"] => self.target_of(uid, name, false),
            [ref folder @ .., name, uid] if folder.join("/") == BLOCK_FOLDER => {
                self.target_of(uid, name, true)
            }
            _ => return Err(foreign()),
        };
        // Inspect the target itself only if it is not mounted, because a mount may never respond.
        let is_linked = |folder: &Path| folder.is_symlink();
        let is_plain = || mount::state(&target.path).is_ok_and(|state| state == State::NotMounted);
        if target
            .path
            .ancestors()
            .skip(1)
            .take(names.len() - 2)
            .any(is_linked)
            || (is_plain() && is_linked(&target.path))
        {
            return Err(PathError::Symlink(given.to_owned()));
        }
        Ok(target)
    }

    /// Checks only that the path is under the kubelet's root, because nothing is ever created at a
    /// staging path.
    pub fn check_staging_path(&self, given: &str) -> Result<(), PathError> {
        self.beneath_root(given)
            .map(drop)
            .ok_or_else(|| PathError::Foreign {
                path: given.to_owned(),
                root: self.kubelet_root.clone(),
            })
    }

    fn beneath_root<'a>(&self, given: &'a str) -> Option<Vec<&'a str>> {
        let path = Path::new(given);
        let rest = path.strip_prefix(&self.kubelet_root).ok().or_else(|| {
            path.strip_prefix(self.kubelet_root.canonicalize().ok()?)
                .ok()
        })?;
        rest.components()
            .map(|part| {
                if let Component::Normal(name) = part {
                    name.to_str()
                } else {
                    None
                }
            })
            .collect()
    }
}

fn attachment_hash(driver: &DriverName, volume: &str, node: &str) -> String {
    sha256_hex(format!("{driver}\0{volume}\0{node}"))[..32].to_owned()
}

/// Returns the folders that a FlexVolume driver may use when it is given this one. A pod's folder leads
/// to the pod's other volumes and to the driver's devices, whether it is the kubelet's or Flexor's.
pub fn folders_around(folder: &Path, driver: &DriverName) -> Vec<PathBuf> {
    let ancestors: Vec<&Path> = folder.ancestors().collect();
    match ancestors[..] {
        [_, _, volumes, pod, pods, top, ..]
            if volumes.ends_with("volumes") && pods.ends_with("pods") =>
        {
            let layout = Layout::without_kubelet(top);
            let devices = layout.device_folders(None).join(driver.as_str());
            let own = [
                volumes.to_owned(),
                devices,
                layout.inline_pods().join(files::name_of(pod)),
            ];
            own.into_iter()
                .chain(files::link_targets(volumes))
                .collect()
        }
        _ => folder.parent().map(Path::to_owned).into_iter().collect(),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_root_may_be_a_symlink_but_nothing_in_a_pods_folder_may() {
        let node = tempfile::tempdir().unwrap();
        let (real, link) = (
            node.path().canonicalize().unwrap().join("real root"),
            node.path().join("link"),
        );
        let volumes = real.join("pods/u/volumes/kubernetes.io~csi");
        fs::create_dir_all(volumes.join("planted")).unwrap();
        symlink(&real, &link).unwrap();
        symlink("/etc", volumes.join("planted/mount")).unwrap();
        symlink("/etc", volumes.join("parent")).unwrap();
        let layout = Layout {
            kubelet_root: link.clone(),
            ..Layout::without_kubelet("/state".as_ref())
        };
        let target = |root: &Path, name| {
            layout.target(&format!(
                "{}/pods/u/volumes/kubernetes.io~csi/{name}/mount",
                root.display()
            ))
        };
        for root in [&link, &real] {
            assert_eq!(
                target(root, "data").unwrap().path,
                volumes.join("data/mount")
            );
            assert!(matches!(
                target(root, "planted"),
                Err(PathError::Symlink(_))
            ));
            assert!(matches!(target(root, "parent"), Err(PathError::Symlink(_))));
        }
    }

    proptest! {
        #![proptest_config(crate::support::seeded(2000))]
        #[test]
        fn no_target_leaves_the_kubelets_folder(uid in r"[a./]{0,4}", name in r"[a./]{0,4}", root in r"/no/kubelet(/\.\.|2|/)?") {
            let layout = Layout { kubelet_root: "/no/kubelet".into(), ..Layout::without_kubelet("/state".as_ref()) };
            for given in [format!("{root}/pods/{uid}/volumes/{CSI_FOLDER}/{name}/mount"), format!("{root}/{BLOCK_FOLDER}/{name}/{uid}")] {
                if let Ok(target) = layout.target(&given) {
                    prop_assert!(target.path.starts_with("/no/kubelet") && target.path == Path::new(&given));
                    prop_assert!(!target.path.components().any(|part| part == Component::ParentDir));
                }
            }
        }
    }
}
