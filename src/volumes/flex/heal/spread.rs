//! Puts the driver's new mount wherever the dead one is: on the kubelet's subPaths, on the target, and in the
//! pod's containers.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::mount::MountPropagationFlags as Propagation;

use super::{error::HealError, remount::has_same_kind};
use crate::{
    host::{
        During, HostError,
        container::{
            self,
            container_mounts::{Progress, Visitor},
        },
        mount::{
            mount_tree::{self, Tree},
            mountinfo::{self, Mount},
        },
        off_thread_within,
    },
    state::volume::{FlexVolume, Publication},
    support::fail_point,
    volumes::{context::Context, flex::mount::folders::pod_folder},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// The caller holds the volume's lock.
pub async fn spread(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Progress, HealError> {
    let places = Places {
        pod_uid: publication.pod.uid.clone(),
        folder: pod_folder(cx, publication, volume),
        target: publication.target.clone(),
        sub_paths: cx
            .layout
            .sub_paths_of(&publication.pod.uid, &publication.name),
        read_only: volume.spec.read_only,
    };
    // One volume may be nested in another, and must not be copied into a container while it is being replaced.
    let _lock = cx
        .locks
        .take(&format!("\0containers of {}", places.pod_uid))
        .await;
    off_thread_within(TIMEOUT, &publication.target, move |_| {
        Ok(places.replace_dead())
    })
    .await?
}

struct Places {
    pod_uid: String,
    folder: PathBuf,
    target: PathBuf,
    /// The kubelet binds each subPath on `<container>/<index>` in this folder.
    sub_paths: PathBuf,
    read_only: bool,
}

fn is_dead(point: &Path) -> bool {
    mount_tree::open_point(point).is_ok_and(mount_tree::is_disconnected)
}

impl Places {
    /// A part that fails does not keep the others from being healed.
    fn replace_dead(&self) -> Result<Progress, HealError> {
        // The subPaths go first, because only the dead target says which part of its filesystem is the volume.
        let table = mountinfo::read()?;
        let whole = table.iter().rfind(|mount| mount.point == self.target);
        let mut failure = None;
        for part in table
            .iter()
            .filter(|mount| self.is_sub_path(&mount.point) && is_dead(&mount.point))
        {
            let path = path_in_volume(part, whole).ok_or(HealError::NotMounted)?;
            match Tree::of_part(self.new_mount()?, &path) {
                Ok(tree) => self.replace(&part.point, &tree)?,
                Err(error) => failure = Some(HealError::SubPath(path, error)),
            }
        }
        if is_dead(&self.target) {
            self.replace(
                &self.target,
                &Tree::of(self.new_mount()?).during("copy", &self.folder)?,
            )?;
            fail_point("healed on the host");
        }
        let visitor = Visitor::new().during("enter", "the pod's containers")?;
        let mut progress = Progress::Done;
        for container in container::containers_of(&self.pod_uid) {
            match visitor.replace_dead(&container, |source| self.is_own(source)) {
                Ok(Progress::Done) => {}
                Ok(Progress::Starting) => progress = Progress::Starting,
                Err(error) => failure = failure.or(Some(HealError::Container(container.id, error))),
            }
        }
        failure.map_or(Ok(progress), Err)
    }

    /// This thread may outlast its deadline and the volume's lock, and must never copy the bare folder.
    fn new_mount(&self) -> Result<&Path, HealError> {
        has_same_kind(&self.folder, &self.target)?
            .then_some(&*self.folder)
            .ok_or(HealError::NotMounted)
    }

    fn is_sub_path(&self, point: &Path) -> bool {
        point.ancestors().nth(2) == Some(&self.sub_paths)
    }

    /// A runtime may know the kubelet's folder by another path, so only what follows the pod's UID is compared.
    fn is_own(&self, source: &Path) -> bool {
        let in_pod = |path: &Path| {
            PathBuf::from_iter(path.iter().skip_while(|name| **name != *self.pod_uid))
        };
        source.ends_with(in_pod(&self.target))
            || (source.ancestors().nth(2))
                .is_some_and(|folder| folder.ends_with(in_pod(&self.sub_paths)))
    }

    /// The restrictions are those of a first publish.
    fn replace(&self, point: &Path, tree: &Tree) -> Result<(), HostError> {
        let restrict = || -> io::Result<()> {
            if !self.read_only {
                return tree.set_propagation(Propagation::DOWNSTREAM);
            }
            tree.make_all_read_only()?;
            tree.set_propagation(Propagation::PRIVATE)
        };
        restrict().during("restrict", point)?;
        tree.replace(point, mount_tree::can_mount_beneath())
    }
}

/// Returns the path, inside the volume, that a subPath's mount shows.
fn path_in_volume(part: &Mount, whole: Option<&Mount>) -> Option<PathBuf> {
    // The kernel marks a path so when a lookup in the dead filesystem has failed.
    let root = |mount: &Mount| {
        let bytes = mount.root.as_os_str().as_bytes();
        PathBuf::from(OsStr::from_bytes(
            bytes.strip_suffix(b"//deleted").unwrap_or(bytes),
        ))
    };
    Some(root(part).strip_prefix(root(whole?)).ok()?.to_owned())
}
