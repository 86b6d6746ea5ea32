//! Builds the arguments of a FlexVolume driver's calls, byte for byte as the kubelet writes them.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    protocol::{call::Call, options::MountContext},
    state::volume::VolumeSpec,
};

pub const READ_WRITE: &str = "kubernetes.io/readwrite";

/// The first argument is the call's name.
pub fn of(call: Call) -> Vec<String> {
    let own = |arguments: &[&str]| arguments.iter().map(ToString::to_string).collect();
    match call {
        Call::Probe => own(&["init"]),
        Call::Attach { volume, node } => own(&["attach", &json(volume), node]),
        Call::IsAttached { volume, node } => own(&["isattached", &json(volume), node]),
        Call::Detach { volume, node } => own(&["detach", &volume.name, node]),
        Call::WaitForAttach { volume, device } => own(&["waitforattach", device, &json(volume)]),
        Call::MountDevice {
            volume,
            folder,
            device,
        } => own(&[
            "mountdevice",
            &folder.to_string_lossy(),
            device,
            &json(volume),
        ]),
        Call::UnmountDevice { folder } => own(&["unmountdevice", &folder.to_string_lossy()]),
        Call::Mount {
            volume,
            context,
            folder,
        } => own(&[
            "mount",
            &folder.to_string_lossy(),
            &mount_json(volume, context),
        ]),
        Call::Unmount { folder } => own(&["unmount", &folder.to_string_lossy()]),
        Call::ExpandVolume {
            volume,
            device_folder,
            sizes,
        } => own(&[
            "expandvolume",
            &json(volume),
            &device_folder.to_string_lossy(),
            &sizes.new.to_string(),
            &sizes.old.to_string(),
        ]),
        Call::ExpandFilesystem {
            volume,
            device,
            folder,
            sizes,
        } => own(&[
            "expandfs",
            &json(volume),
            device,
            &folder.to_string_lossy(),
            &sizes.new.to_string(),
            &sizes.old.to_string(),
        ]),
        Call::Verbatim { arguments, .. } => own(arguments),
    }
}

pub fn json(volume: &VolumeSpec) -> String {
    encode(&common_entries(volume))
}

pub fn mount_json(volume: &VolumeSpec, context: &MountContext) -> String {
    let mut entries = common_entries(volume);
    let mut set = |key: &str, value: String| entries.insert(format!("kubernetes.io/{key}"), value);
    set("pod.name", context.pod.name.clone());
    set("pod.namespace", context.pod.namespace.clone());
    set("pod.uid", context.pod.uid.clone());
    set("serviceAccount.name", context.service_account.clone());
    if let Some(group) = context.fs_group {
        set("mounterArgs.FsGroup", group.to_string());
        // This was the key's name before Kubernetes 1.15, and older drivers still read it.
        set("fsGroup", group.to_string());
    }
    for (key, value) in &context.secrets.0 {
        set(&format!("secret/{key}"), BASE64_STANDARD.encode(value));
    }
    encode(&entries)
}

fn common_entries(volume: &VolumeSpec) -> BTreeMap<String, String> {
    let mut entries = volume.options.clone();
    entries.extend(
        volume
            .namespace
            .clone()
            .map(|namespace| ("kubernetes.io/pod.namespace".to_owned(), namespace)),
    );
    entries.insert("kubernetes.io/fsType".to_owned(), volume.fs_type.clone());
    entries.insert(
        READ_WRITE.to_owned(),
        if volume.read_only { "ro" } else { "rw" }.to_owned(),
    );
    entries.insert(
        "kubernetes.io/pvOrVolumeName".to_owned(),
        volume.name.clone(),
    );
    entries
}

/// Returns compact JSON with sorted keys, and escapes the same characters as Go does.
pub fn encode(entries: &BTreeMap<String, String>) -> String {
    let json = serde_json::to_string(entries).unwrap_or_default();
    ['<', '>', '&', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(json, |json, c| {
            json.replace(c, &format!("\\u{:04x}", c as u32))
        })
}
