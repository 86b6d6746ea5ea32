//! Parses and checks what a volume's author passes to the driver: attributes, options and secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use flexor_api::{DRIVER_ATTRIBUTE, DriverName, IGNORE_FS_GROUP, InvalidDriverName, is_reserved};
use k8s_openapi::api::core::v1::Secret;

use crate::cluster::pod::PodId;

/// This attribute says that a device with no signature is blank, whatever bytes it contains.
pub const ASSUME_BLANK: &str = "flexor.dev/assume-blank";
/// This attribute says how often the driver's `refresh` runs.
pub const REFRESH_SECONDS: &str = "flexor.dev/refresh-seconds";
const MIN_REFRESH_SECONDS: u32 = 10;

/// The name of the variable in which a command gets this option.
pub fn option_variable(key: &str) -> String {
    let is_special = |letter: char| !letter.is_ascii_alphanumeric();
    format!("OPT_{}", key.replace(is_special, "_"))
}

/// The information that only `mount` and `refresh` receive.
#[derive(Clone, Debug, Default)]
pub struct MountContext {
    pub pod: PodId,
    pub service_account: String,
    pub fs_group: Option<u32>,
    pub secrets: Secrets,
}

#[derive(Clone, Default)]
pub struct Secrets(pub BTreeMap<String, Vec<u8>>);

impl From<Secret> for Secrets {
    fn from(secret: Secret) -> Self {
        Self(
            secret
                .data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.0))
                .collect(),
        )
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OptionsError {
    #[error(
        "volumeAttributes has no {DRIVER_ATTRIBUTE}: set it to the driver's name, such as example/share"
    )]
    NoDriver,
    #[error("{DRIVER_ATTRIBUTE}: {0}")]
    Driver(#[from] InvalidDriverName),
    #[error(
        "the option {0:?} is reserved, as is every key under kubernetes.io/, k8s.io/ and flexor.dev/: remove it \
             from volumeAttributes"
    )]
    Reserved(String),
    #[error("{0} is {1:?}: write \"true\" or \"false\"")]
    Flag(&'static str, String),
    #[error(
        "{REFRESH_SECONDS} is {0:?}: write a whole number of seconds, at least {MIN_REFRESH_SECONDS}, such as \"60\""
    )]
    RefreshSeconds(String),
}

/// A volume's parsed attributes.
#[derive(Debug)]
pub struct Attributes {
    pub driver: DriverName,
    pub options: BTreeMap<String, String>,
    pub assume_blank: bool,
    pub refresh_seconds: Option<u32>,
    pub ignores_fs_group: bool,
}

/// Splits a volume's attributes into its driver and its options.
///
/// The API server keeps reserved keys out of a `flexVolume`, but not out of CSI attributes, where a
/// pod's author could otherwise claim another namespace.
pub fn parse_attributes(mut options: BTreeMap<String, String>) -> Result<Attributes, OptionsError> {
    let driver = options
        .remove(DRIVER_ATTRIBUTE)
        .ok_or(OptionsError::NoDriver)?
        .trim()
        .parse()?;
    let assume_blank = take_flag(&mut options, ASSUME_BLANK)?;
    let ignores_fs_group = take_flag(&mut options, IGNORE_FS_GROUP)?;
    let refresh_seconds = take_refresh_seconds(&mut options)?;
    check_keys(&options)?;
    Ok(Attributes {
        driver,
        options,
        assume_blank,
        refresh_seconds,
        ignores_fs_group,
    })
}

pub fn take_flag(
    options: &mut BTreeMap<String, String>,
    key: &'static str,
) -> Result<bool, OptionsError> {
    let Some(text) = options.remove(key) else {
        return Ok(false);
    };
    text.trim()
        .to_lowercase()
        .parse()
        .map_err(|_| OptionsError::Flag(key, text))
}

pub fn take_refresh_seconds(
    options: &mut BTreeMap<String, String>,
) -> Result<Option<u32>, OptionsError> {
    let parse = |text: String| {
        let seconds = text
            .trim()
            .parse()
            .ok()
            .filter(|seconds| *seconds >= MIN_REFRESH_SECONDS);
        seconds.ok_or(OptionsError::RefreshSeconds(text))
    };
    options.remove(REFRESH_SECONDS).map(parse).transpose()
}

pub fn is_reserved_option(key: &str) -> bool {
    is_reserved(key) || key.to_lowercase().starts_with("flexor.dev/")
}

pub fn check_keys(options: &BTreeMap<String, String>) -> Result<(), OptionsError> {
    match options.keys().find(|key| is_reserved_option(key)) {
        Some(key) => Err(OptionsError::Reserved(key.clone())),
        None => Ok(()),
    }
}

/// Adds the outputs of `provision` to a volume's options. Returns the keys that are left out: those that
/// are reserved, that would replace an option, or that no variable can hold.
pub fn add_outputs(
    options: &mut BTreeMap<String, String>,
    outputs: &BTreeMap<String, String>,
) -> Vec<String> {
    let mut taken: BTreeSet<String> = options
        .keys()
        .map(|key| option_variable(key).to_lowercase())
        .collect();
    let mut left_out = vec![];
    for (key, value) in outputs {
        // Case is ignored, as FlexVolume drivers that are written in Go ignore it.
        if is_reserved_option(key)
            || value.contains('\0')
            || !taken.insert(option_variable(key).to_lowercase())
        {
            left_out.push(key.clone());
        } else {
            options.insert(key.clone(), value.clone());
        }
    }
    left_out
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{protocol::flex::arguments::*, state::volume::VolumeSpec};

    fn map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
        entries
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect()
    }

    #[test]
    fn the_json_argument_matches_the_kubelet_format() {
        let spec = VolumeSpec {
            name: "v".into(),
            options: map(&[("z", "a&b"), ("A", "1")]),
            ..Default::default()
        };
        let expected = r#"{"A":"1","kubernetes.io/fsType":"","kubernetes.io/pvOrVolumeName":"v","kubernetes.io/readwrite":"rw","z":"a\u0026b"}"#;
        assert_eq!(json(&spec), expected);
    }

    #[test]
    fn reserved_options_are_refused() {
        for key in [
            "Kubernetes.IO/pod.namespace",
            "csi.storage.k8s.io/x",
            "Flexor.dev/namespace",
        ] {
            let error =
                parse_attributes(map(&[(DRIVER_ATTRIBUTE, "a/b"), (key, "x")])).unwrap_err();
            assert!(matches!(error, OptionsError::Reserved(found) if found == key));
        }
    }

    #[test]
    fn assume_blank_is_true_or_false_and_never_reaches_the_driver() {
        for (text, expected) in [
            ("true", Some(true)),
            (" TRUE", Some(true)),
            ("False", Some(false)),
            ("", None),
            ("1", None),
        ] {
            let parsed =
                parse_attributes(map(&[(DRIVER_ATTRIBUTE, "a/b"), (ASSUME_BLANK, text)])).ok();
            assert!(parsed.iter().all(|parsed| parsed.options.is_empty()));
            assert_eq!(
                parsed.map(|parsed| parsed.assume_blank),
                expected,
                "{text:?}"
            );
        }
    }

    #[test]
    fn an_output_replaces_no_option_and_sets_no_reserved_key() {
        let mut options = map(&[("server", "good"), ("sub.dir", "a")]);
        let outputs = map(&[
            ("id", "7"),
            ("server", "bad"),
            ("SERVER", "bad"),
            ("sub-dir", "b"),
            ("nul", "\0"),
            (ASSUME_BLANK, "true"),
            ("kubernetes.io/fsType", "xfs"),
        ]);
        assert_eq!(add_outputs(&mut options, &outputs).len(), 6);
        assert_eq!(
            options,
            map(&[("id", "7"), ("server", "good"), ("sub.dir", "a")])
        );
    }

    #[test]
    fn secrets_stay_out_of_debug_output() {
        assert_eq!(
            format!(
                "{:?}",
                Secrets([("password".into(), b"hunter2".to_vec())].into())
            ),
            r#"["password"]"#
        );
    }

    proptest! {
        #![proptest_config(crate::support::seeded(500))]
        #[test]
        fn any_option_value_round_trips_through_json(options in prop::collection::btree_map("[a-z\"\\\\<]{1,4}", "(?s).{0,12}|[\\\\<>&\"]{0,6}", 0..5)) {
            let json = json(&VolumeSpec { options: options.clone(), ..Default::default() });
            let mut decoded: BTreeMap<String, String> = serde_json::from_str(&json).unwrap();
            decoded.retain(|key, _| !is_reserved(key));
            prop_assert_eq!(decoded, options);
            prop_assert!(!json.contains(['\0', '\n', '<', '>', '&']));
        }
    }
}
