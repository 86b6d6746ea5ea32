//! Builds the arguments of a FlexVolume driver's calls, byte for byte as the kubelet writes them.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    cluster::pod::PodId,
    protocol::{
        call::Call,
        options::{MountContext, Secrets},
    },
    state::{shim::is_kubelet_option, volume::VolumeSpec},
};

pub const READ_WRITE: &str = "kubernetes.io/readwrite";

/// The first argument is the call's name. A call that the protocol does not have gets no arguments.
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
        Call::Provision { .. }
        | Call::Delete { .. }
        | Call::Capacity { .. }
        | Call::Refresh { .. } => vec![],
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

/// The reverse of [`mount_json`], for a call that the kubelet makes to a shim.
pub fn parse_mount_json(json: &str) -> (VolumeSpec, MountContext) {
    let mut options: BTreeMap<String, String> = serde_json::from_str(json).unwrap_or_default();
    let own: BTreeMap<String, String> = options
        .extract_if(.., |key, _| is_kubelet_option(key))
        .collect();
    let get = |key: &str| {
        own.get(&format!("kubernetes.io/{key}"))
            .cloned()
            .unwrap_or_default()
    };
    let secret = |(key, value): (&String, &String)| {
        Some((
            key.strip_prefix("kubernetes.io/secret/")?.to_owned(),
            BASE64_STANDARD.decode(value).ok()?,
        ))
    };
    let volume = VolumeSpec {
        name: get("pvOrVolumeName"),
        namespace: Some(get("pod.namespace")),
        fs_type: get("fsType"),
        read_only: get("readwrite") == "ro",
        options,
    };
    let context = MountContext {
        pod: PodId {
            namespace: get("pod.namespace"),
            name: get("pod.name"),
            uid: get("pod.uid"),
        },
        service_account: get("serviceAccount.name"),
        fs_group: get("mounterArgs.FsGroup").parse().ok(),
        secrets: Secrets(own.iter().filter_map(secret).collect()),
    };
    (volume, context)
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
