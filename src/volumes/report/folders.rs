//! Tells `kubectl flexor adopt` whether folders of this node can be volumes, which a `delete` may remove one day.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use flexor_api::{FlexAnswerSpec, FolderReport};

use crate::{
    host::{
        HostError,
        mount::mountinfo::{self, Mount},
        off_thread_within,
    },
    volumes::context::Context,
};

/// A folder may be on a share that does not answer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// No volume is one of these, holds one, or lies in one.
const SYSTEM: &str = "/bin /boot /dev /etc /lib /lib32 /lib64 /opt/cni /proc /root/.ssh /run /sbin /sys /usr /var/cache \
    /var/log /var/spool /var/lib/cni /var/lib/containerd /var/lib/containers /var/lib/docker /var/lib/dpkg /var/lib/etcd \
    /var/lib/flexor-loop /var/lib/k0s/containerd /var/lib/k0s/etcd /var/lib/k0s/pki /var/lib/kubelet \
    /var/lib/rancher/k3s/agent /var/lib/rancher/k3s/data /var/lib/rancher/k3s/server /var/lib/rancher/rke2/agent \
    /var/lib/rancher/rke2/data /var/lib/rancher/rke2/server /var/lib/rpm /var/lib/systemd";
/// A volume may lie in one of these.
const SHARED: &str = "/home /media /mnt /srv /tmp /var/lib/flexor-local /var/local /var/tmp";

pub async fn answer(cx: &Context, paths: &[String]) -> FlexAnswerSpec {
    let own = [cx.layout.state.clone(), cx.layout.kubelet_root.clone()];
    let asked = paths.to_vec();
    let look = move |_: &Path| describe_all(&asked, own);
    let folders = off_thread_within(TIMEOUT, Path::new("the volumes' folders"), look).await;
    let unknown = |error: HostError| {
        let report = FolderReport {
            fault: Some(error.to_string()),
            ..FolderReport::default()
        };
        BTreeMap::from_iter(paths.iter().map(|path| (path.clone(), report.clone())))
    };
    FlexAnswerSpec {
        node: cx.node.clone(),
        folders: folders.unwrap_or_else(unknown),
        ..FlexAnswerSpec::default()
    }
}

fn describe_all(
    paths: &[String],
    own: [PathBuf; 2],
) -> Result<BTreeMap<String, FolderReport>, HostError> {
    let table = mountinfo::read()?;
    // An administrator may have moved any of them to a larger disk, and left a link.
    let system = SYSTEM.split_whitespace().map(PathBuf::from).chain(own);
    let system = system.flat_map(|path| [path.canonicalize().ok(), Some(path)]);
    let system = Vec::from_iter(system.flatten());
    let entry = |path: &String| (path.clone(), describe(path.as_ref(), &system, &table));
    Ok(paths.iter().map(entry).collect())
}

fn describe(path: &Path, system: &[PathBuf], table: &[Mount]) -> FolderReport {
    let resolved = match path.canonicalize() {
        Ok(resolved) => resolved,
        Err(error) => {
            return FolderReport {
                fault: Some(format!(
                    "it cannot be opened ({error}): mount its disk, or put it back"
                )),
                ..FolderReport::default()
            };
        }
    };
    let disk = mountinfo::holder(table, &resolved).map_or(Path::new("/"), |own| &own.point);
    let mut inner = table.iter().map(|own| &own.point);
    let fault = match system_folder_in(path, system).or(system_folder_in(&resolved, system)) {
        Some(folder) => Some(format!(
            "it would hold the system's own files, in {}: move the volume's data to a folder of its own",
            folder.display()
        )),
        None if path.is_symlink() => Some("it is a symlink: put the folder itself there".into()),
        None if !resolved.is_dir() => Some("it is not a folder".into()),
        None => (inner.find(|point| **point != resolved && point.starts_with(&resolved)))
            .map(|point| format!("it holds the mount {}: unmount that", point.display())),
    };
    FolderReport {
        resolved: resolved.to_string_lossy().into_owned(),
        disk: (mountinfo::escape(&disk.to_string_lossy()).trim_end_matches('/')).to_owned(),
        is_mount_point: disk == resolved,
        fault,
    }
}

fn system_folder_in<'a>(path: &'a Path, system: &'a [PathBuf]) -> Option<&'a Path> {
    let mut shared = SHARED.split_whitespace().map(Path::new);
    (system.iter().map(PathBuf::as_path))
        .find(|own| own.starts_with(path) || path.starts_with(own))
        .or_else(|| shared.find(|own| own.starts_with(path)))
        .or((path.parent() == Some("/home".as_ref())).then_some(path))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn the_folders_of_local_path_are_accepted_on_each_distribution() {
        let system = Vec::from_iter(SYSTEM.split_whitespace().map(PathBuf::from));
        let is_refused = |path: &&str| system_folder_in(path.as_ref(), &system).is_some();
        let usual = "/opt/local-path-provisioner/a /var/lib/rancher/k3s/storage/a /var/local-path-provisioner/a \
            /var/mnt/a /home/user/a /data /etcetera";
        assert_eq!(usual.split_whitespace().find(is_refused), None);
        let unsafe_ones = "/ /etc /etc/ssl /home /home/user /mnt /opt /root /var /var/lib /var/lib/rancher /var/lib/kubelet/pods/a";
        assert_eq!(unsafe_ones.split(' ').find(|own| !is_refused(own)), None);
    }

    #[test]
    fn a_symlink_hides_no_folder_of_the_system() {
        let top = tempfile::tempdir_in("/tmp").unwrap();
        let at = |name: &str| top.path().join(name);
        for folder in ["disk/kubelet/pods", "disk/data"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        for (target, link) in [
            ("disk/kubelet", "kubelet"),
            ("disk", "link"),
            ("disk/data", "last"),
        ] {
            symlink(target, at(link)).unwrap();
        }
        fs::write(at("file"), "").unwrap();
        let fault = |name| {
            let path = at(name).display().to_string();
            let all = describe_all(std::slice::from_ref(&path), [at("state"), at("kubelet")]);
            all.unwrap()[&path].fault.clone().unwrap_or_default()
        };
        assert_eq!(fault("link/data"), "");
        for (name, cause) in [
            ("disk", "system's own"),
            ("link/kubelet/pods", "system's own"),
            ("last", "a symlink"),
            ("file", "not a folder"),
            ("absent", "mount its disk"),
        ] {
            assert!(fault(name).contains(cause), "{name}: {}", fault(name));
        }
    }
}
