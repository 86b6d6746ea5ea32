//! Rebuilds a flex volume's lost record from Flexor's folders and the mount table.

use std::path::{Path, PathBuf};

use flexor_api::{DriverName, MOUNT_CSI_DRIVER};

use super::mount::{folders::users_of, siblings::driver_folders};
use crate::{
    host::{
        files,
        mount::{self, mountinfo},
        process,
    },
    protocol::steps::block,
    state::{
        layout::{Layout, Target},
        volume::{
            Announcement, CommandInputs, Device, DeviceProgress, DriverUse, FlexVolume, Mounter,
            VolumeSpec,
        },
    },
    volumes::{context::Context, recovery::kubelet_volume_data::kubelet_volume_data},
};

/// Returns the targets of all the folders that drivers were given, including those that the kubelet
/// has forgotten.
pub fn targets_with_folders(layout: &Layout) -> Vec<Target> {
    let mut targets = vec![];
    for pod in entries(layout.pod_folders())
        .iter()
        .map(|folder| files::name_of(folder))
    {
        let folders = driver_folders(layout, &pod)
            .into_iter()
            .flat_map(entries)
            .filter(|folder| !is_driver_state_file(folder));
        targets
            .extend(folders.map(|folder| layout.target_of(&pod, &files::name_of(&folder), false)));
    }
    targets
}

/// Rebuilds the record of each device folder that has none. Call this after the publications have
/// been rebuilt.
pub fn rebuild_devices(cx: &Context) {
    let inline_pods = entries(cx.layout.inline_pods())
        .into_iter()
        .map(|pod| Some(files::name_of(&pod)));
    for pod in inline_pods.chain([None]) {
        for (driver, folder) in device_folders(cx, pod.as_deref()) {
            let users = users_of(cx, &folder);
            let volume_id = users.first().map_or_else(
                || folder.to_string_lossy().into_owned(),
                |user| user.volume_id.clone(),
            );
            rebuild_device(cx, &volume_id, driver, folder, pod.is_some());
        }
    }
}

pub fn rebuild_volume(cx: &Context, volume_id: &str, target: &Target) -> Option<FlexVolume> {
    let layout = &cx.layout;
    let driver = match target.is_block {
        true if is_mount(&target.path) => {
            device_folders(cx, None)
                .into_iter()
                .find(|(_, folder)| folder.ends_with(&target.name))?
                .0
        }
        true => return None,
        false => {
            let drivers = driver_folders(layout, &target.pod_uid);
            let holds_it = |folder: &&PathBuf| {
                entries(folder)
                    .iter()
                    .any(|volume| volume.ends_with(&target.name))
            };
            DriverName::of_folder(&files::name_of(drivers.iter().find(holds_it)?))?
        }
    };
    let note = kubelet_volume_data(cx, target);
    // Whether it is a share is not known, and a FlexUse too many does no harm.
    let unattached = (note.as_ref())
        .filter(|note| note.driver_name == MOUNT_CSI_DRIVER)
        .map(|_| Announcement::BeforeMount);
    let is_inline = note.map_or_else(
        || {
            device_folders(cx, Some(&target.pod_uid))
                .iter()
                .any(|(_, folder)| folder.ends_with(&target.name))
        },
        |note| note.volume_lifecycle_mode == "Ephemeral",
    );
    let device_folder =
        layout.device_folder(&driver, &target.name, is_inline.then_some(&target.pod_uid));
    if entries(device_folder.parent()?).contains(&device_folder) {
        rebuild_device(
            cx,
            volume_id,
            driver.clone(),
            device_folder,
            is_inline || unattached.is_some(),
        );
    }
    let spec = VolumeSpec {
        name: target.name.clone(),
        ..VolumeSpec::default()
    };
    Some(FlexVolume {
        driver: unknown_driver_use(driver),
        spec,
        is_inline,
        is_block: target.is_block,
        details: None,
        unattached,
    })
}

fn rebuild_device(
    cx: &Context,
    volume_id: &str,
    driver: DriverName,
    folder: PathBuf,
    is_self_attached: bool,
) {
    if cx.table.get::<Device>(&folder).is_some() {
        return;
    }
    let mounts = mountinfo::under(&folder).unwrap_or_default();
    let is_block = !mounts.is_empty()
        && mounts
            .iter()
            .all(|mount| block::is_alias(&mount.point, &folder));
    let mount = mounts.first().filter(|_| !is_block);
    // Only commands leave a record of an attachment, and they know an inline volume by another name.
    let inputs = (cx.layout.inline_pod_of(&folder))
        .map(|pod| CommandInputs::of_inline(&pod, &files::name_of(&folder)))
        .filter(|inputs| {
            cx.layout
                .attachment_file(&driver, &inputs.volume, &cx.node)
                .exists()
        });
    cx.table.inherit(Device {
        volume_id: volume_id.to_owned(),
        driver: DriverUse {
            inputs,
            ..unknown_driver_use(driver)
        },
        spec: VolumeSpec {
            name: files::name_of(&folder),
            ..VolumeSpec::default()
        },
        is_block,
        is_self_attached,
        progress: DeviceProgress {
            path: mount.map(|mount| mount.source.to_string_lossy().into_owned()),
            is_formatting: false,
            mounted_by: mount.map(|_| Mounter::Driver),
            boot_id: mount.map(|_| process::boot_id()),
        },
        folder,
    });
}

/// Lists each `<vendor>/<name>/mounts/<volume>` and `<name>/mounts/<volume>`. It never reads inside
/// a volume's folder.
fn device_folders(cx: &Context, inline_pod: Option<&str>) -> Vec<(DriverName, PathBuf)> {
    let root = cx.layout.device_folders(inline_pod);
    let named = |vendor: PathBuf| {
        entries(&vendor)
            .into_iter()
            .filter(|name| !name.ends_with("mounts"))
            .chain([vendor])
    };
    let drivers = entries(&root).into_iter().flat_map(named);
    let volumes = drivers.filter_map(|folder| {
        let driver: DriverName = folder.strip_prefix(&root).ok()?.to_str()?.parse().ok()?;
        Some(
            entries(folder.join("mounts"))
                .into_iter()
                .map(move |volume| (driver.clone(), volume)),
        )
    });
    volumes.flatten().collect()
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    files::list(folder.as_ref()).unwrap_or_default()
}

fn is_mount(path: &Path) -> bool {
    mount::state(path).is_ok_and(mount::State::is_mount)
}

/// Some drivers keep a file beside a volume's folder, for their `unmount` to read.
fn is_driver_state_file(path: &Path) -> bool {
    !is_mount(path) && path.symlink_metadata().is_ok_and(|found| found.is_file())
}

/// Describes a driver whose record is lost. The driver may have received secrets, so this assumes
/// that it did.
fn unknown_driver_use(name: DriverName) -> DriverUse {
    DriverUse {
        name,
        pinned: None,
        saw_secrets: true,
        inputs: None,
    }
}
