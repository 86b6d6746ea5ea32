//! Claims, PersistentVolumes and VolumeAttachments are most of a large cluster's cache. Their compressed JSON takes a
//! tenth of the memory of their Rust types, and a plan decodes only those that it reads.

use std::{cell::RefCell, io};

use serde::{Serialize, de::DeserializeOwned};
use zstd::bulk::{Compressor, Decompressor};

/// Text that most of those objects have. One object is too short for zstd to find it there. Packed objects are only in
/// memory, so this may change freely.
const COMMON_TEXT: &str = concat!(
    r#"{"apiVersion":"v1","kind":"PersistentVolumeClaim","metadata":{"name":"","namespace":"","resourceVersion":"","uid":""},"#,
    r#""spec":{"accessModes":["ReadWriteOnce"],"volumeName":"pvc-"},"status":{"phase":"Bound"}}"#,
    r#"{"metadata":{"annotations":{"flexor.dev/home-node":"","flexor.dev/last-node":"","flexor.dev/provisioned-for":"","#,
    r#""flexor.dev/seen-with-claim":"","pv.kubernetes.io/provisioned-by":"flex.flexor.dev"},"finalizers":["#,
    r#""external-provisioner.volume.kubernetes.io/finalizer","kubernetes.io/pv-protection"],"name":"pvc-"},"spec":{"csi":{"#,
    r#""driver":"flex.flexor.dev","volumeAttributes":{"flexor.dev/driver":""},"volumeHandle":"pvc-"},"claimRef":{},"#,
    r#""capacity":{"storage":"Gi"},"mountOptions":[],"volumeMode":"Filesystem","storageClassName":"","#,
    r#""persistentVolumeReclaimPolicy":"Delete","nodeAffinity":{"required":{"nodeSelectorTerms":[{"matchExpressions":[{"#,
    r#""key":"kubernetes.io/hostname","operator":"In","values":[""]}],"matchFields":[]}]}}}}"#,
    r#"{"apiVersion":"storage.k8s.io/v1","kind":"VolumeAttachment","metadata":{"annotations":{"flexor.dev/access":"Write","#,
    r#""flexor.dev/volume":"{\"name\":\"pvc-\",\"namespace\":\"\",\"claim\":\"\",\"bytes\":,\"handle\":\"pvc-\",\"driver\":\"\","#,
    r#"\"fsType\":\"\",\"readOnly\":false,\"hasSecrets\":false}"},"creationTimestamp":"","finalizers":["flexor.dev/detach"],"#,
    r#""name":"csi-"},"spec":{"attacher":"flex.flexor.dev","nodeName":"","source":{"persistentVolumeName":"pvc-"}},"#,
    r#""status":{"attached":true,"attachmentMetadata":{"access":"Write","bytes":"","claim":"","device":"/dev/","readOnly":"false"}}}"#,
);
/// A larger object is rare, and is kept as it is.
const MAX_BYTES: usize = 32 << 10;

thread_local! {
    static COMPRESSOR: RefCell<io::Result<Compressor<'static>>> = Compressor::with_dictionary(1, COMMON_TEXT.as_bytes()).into();
    static DECOMPRESSOR: RefCell<io::Result<Decompressor<'static>>> = Decompressor::with_dictionary(COMMON_TEXT.as_bytes()).into();
}

pub fn pack(object: &impl Serialize) -> Option<Vec<u8>> {
    let text = serde_json::to_vec(object)
        .ok()
        .filter(|text| text.len() <= MAX_BYTES)?;
    COMPRESSOR.with_borrow_mut(|own| own.as_mut().ok()?.compress(&text).ok())
}

pub fn unpack<K: DeserializeOwned>(packed: &[u8]) -> Option<K> {
    let text = DECOMPRESSOR
        .with_borrow_mut(|own| own.as_mut().ok()?.decompress(packed, MAX_BYTES).ok())?;
    serde_json::from_slice(&text).ok()
}
