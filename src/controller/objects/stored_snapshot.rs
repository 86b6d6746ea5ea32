//! A snapshot's handle has all that is known of it, since a backup tool keeps nothing else.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Volume;

pub const SNAPSHOT_PREFIX: &str = "snapshot-";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredSnapshot {
    version: u32,
    /// The storage, in the form of the PersistentVolume that it never gets.
    pub volume: Volume,
    pub is_archive: bool,
    /// The size and the mode of the source.
    pub bytes: i64,
    pub is_block: bool,
    /// In nanoseconds since 1970.
    pub moment: i64,
}

fn remove_empty(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.values_mut().for_each(remove_empty);
        fields.retain(|_, own| !own.is_null() && own.as_array().is_none_or(|own| !own.is_empty()));
    }
}

impl StoredSnapshot {
    /// A snapshot that has its source's files as they are.
    pub fn new(mut volume: Volume, moment: i64) -> Self {
        (volume.spec.claim_ref, volume.metadata.finalizers) = (None, None);
        Self {
            version: VERSION,
            is_archive: false,
            bytes: volume.bytes().unwrap_or(0),
            is_block: volume.is_block(),
            moment,
            volume,
        }
    }

    pub fn handle(&self) -> String {
        let mut value = serde_json::json!(self);
        remove_empty(&mut value);
        flexor_api::snapshot_handle(self.volume.name(), &value)
    }

    pub fn name_in(handle: &str) -> &str {
        handle.split(':').next().unwrap_or_default().trim()
    }

    /// No handle can lead a `delete` to the volume of a claim.
    pub fn read(handle: &str) -> Option<Self> {
        let own: Self = flexor_api::read_snapshot_handle(handle)?;
        let name = own.volume.name();
        let is_valid =
            own.version == VERSION && name == Self::name_in(handle) && name == own.volume.handle();
        (is_valid && name.starts_with(SNAPSHOT_PREFIX) && !name.contains('/')).then_some(own)
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

    use super::*;

    #[test]
    fn a_handle_of_the_first_format_is_read_and_none_names_a_claims_volume() {
        let handle = |name: &str| {
            let volume = format!(
                r#"{{"metadata":{{"name":"{name}"}},"spec":{{"csi":{{"driver":"mount.flexor.dev","volumeHandle":"{name}"}}}}}}"#
            );
            let json = format!(
                r#"{{"version":1,"volume":{volume},"isArchive":true,"bytes":7,"isBlock":false,"moment":9}}"#
            );
            format!("{name}:{}", BASE64_URL_SAFE_NO_PAD.encode(json))
        };
        let own = StoredSnapshot::read(&format!(" {}\n", handle("snapshot-1"))).unwrap();
        assert_eq!(
            (own.volume.name(), own.is_archive, own.bytes, own.moment),
            ("snapshot-1", true, 7, 9)
        );
        assert_eq!(StoredSnapshot::read(&own.handle()), Some(own));
        for other in [
            handle("pvc-1"),
            handle("snapshot-/../pvc-1"),
            handle("snapshot-1").replace("-1:", "-2:"),
            "snap-1".into(),
        ] {
            assert_eq!(StoredSnapshot::read(&other), None);
        }
    }
}
