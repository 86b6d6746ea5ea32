//! Validates driver names, and maps them to the kubelet's folder and file names.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A FlexVolume driver's name: `vendor/name` or `name`. It is safe to use as part of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DriverName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a driver name: write vendor/name, such as example/share, with a lower-case vendor"
)]
pub struct InvalidDriverName(String);

impl DriverName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The folder that holds the driver, and its volumes in a pod's folder: `vendor~name`.
    pub fn folder(&self) -> String {
        self.0.replace('/', "~")
    }

    pub fn of_folder(folder: &str) -> Option<Self> {
        folder.replace('~', "/").parse().ok()
    }

    /// The executable's file name.
    pub fn file(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or(&self.0)
    }
}

/// Whether the key's prefix is reserved for Kubernetes. If the key has no prefix, the whole key is
/// checked.
pub fn is_reserved(key: &str) -> bool {
    // Convert to upper case first, because drivers written in Go match "ſ" to "s" in JSON keys.
    let prefix = format!(
        ".{}",
        key.split('/')
            .next()
            .unwrap_or(key)
            .to_uppercase()
            .to_lowercase()
    );
    prefix.ends_with(".kubernetes.io") || prefix.ends_with(".k8s.io")
}

fn is_word(word: &str, edge: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = word.as_bytes();
    bytes.first().is_some_and(edge)
        && bytes.last().is_some_and(edge)
        && bytes.iter().all(|byte| edge(byte) || inner.contains(byte))
}

impl TryFrom<String> for DriverName {
    type Error = InvalidDriverName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let lower = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let (vendor, name) = text
            .split_once('/')
            .map_or((None, &*text), |(vendor, name)| (Some(vendor), name));
        let valid = text.len() <= 253
            && name.len() <= 63
            && is_word(name, u8::is_ascii_alphanumeric, b"-_.")
            && vendor
                .is_none_or(|vendor| vendor.split('.').all(|label| is_word(label, lower, b"-")))
            && !is_reserved(&text);
        if valid {
            Ok(Self(text))
        } else {
            Err(InvalidDriverName(text))
        }
    }
}

impl std::str::FromStr for DriverName {
    type Err = InvalidDriverName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}

impl From<DriverName> for String {
    fn from(name: DriverName) -> Self {
        name.0
    }
}

impl fmt::Display for DriverName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_map_to_the_kubelets_folders() {
        let name: DriverName = "example.com/Share_2".parse().unwrap();
        assert_eq!(
            (name.folder().as_str(), name.file()),
            ("example.com~Share_2", "Share_2")
        );
        let bare: DriverName = "nfs".parse().unwrap();
        assert_eq!((bare.folder().as_str(), bare.file()), ("nfs", "nfs"));
    }

    #[test]
    fn reserved_prefixes_are_found_in_any_case() {
        for key in [
            "kubernetes.io/x",
            "K8S.IO/x",
            "csi.storage.k8s.io/a/b",
            "k8s.io",
            "\u{212a}ubernete\u{17f}.io/x",
        ] {
            assert!(is_reserved(key), "{key}");
        }
        for key in [
            "server",
            "notk8s.io/x",
            "a/kubernetes.io",
            "kubernetes.io.example/x",
        ] {
            assert!(!is_reserved(key), "{key}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn an_accepted_name_is_one_visible_path_component(text in "[aB./~_ -]{0,7}") {
            if let Ok(name) = text.parse::<DriverName>() {
                for part in [name.folder(), name.file().to_owned()] {
                    let components: Vec<_> = Path::new(&part).components().collect();
                    prop_assert!(matches!(components[..], [Component::Normal(_)]) && !part.starts_with('.'));
                }
                prop_assert_eq!(name.folder().replace('~', "/"), text);
            }
        }
    }
}
