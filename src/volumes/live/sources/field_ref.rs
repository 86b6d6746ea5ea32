//! Formats a pod's own metadata and resources for the downward API, in the same way as the kubelet.

use std::{collections::BTreeMap, fmt::Write};

use flexor_api::Amount;
use k8s_openapi::api::core::v1;
use serde::Deserialize;
use unicode_general_category::{GeneralCategory, get_general_category};

use crate::{
    cluster::pod::{Pod, Resources, UnknownField},
    volumes::feed::Entries,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DownwardItem {
    pub path: String,
    pub field_ref: Option<v1::ObjectFieldSelector>,
    pub resource_field_ref: Option<v1::ResourceFieldSelector>,
    pub mode: Option<i32>,
    pub user: Option<u32>,
    #[serde(flatten)]
    pub other: UnknownField,
}

pub enum Field {
    Name,
    Namespace,
    Uid,
    /// All labels, or the value of the label with this key.
    Labels(Option<String>),
    Annotations(Option<String>),
    Resource {
        container: String,
        is_limit: bool,
        name: String,
        divisor: Amount,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum DownwardError {
    #[error(
        "the downwardAPI item {0:?} asks for a field that cannot be live: move it to a downwardAPI volume of its \
             own, and mount that directly"
    )]
    Unsupported(String),
    #[error(
        "the downwardAPI item {path:?} names the container {container:?}, which the pod does not have: correct \
             its containerName"
    )]
    NoSuchContainer { path: String, container: String },
}

impl Field {
    pub fn new(item: &DownwardItem, pod: &Pod) -> Result<Self, DownwardError> {
        let unsupported = || DownwardError::Unsupported(item.path.clone());
        if let Some(selector) = &item.resource_field_ref {
            let container = selector.container_name.clone().unwrap_or_default();
            if !pod.containers().any(|known| known.name == container) {
                return Err(DownwardError::NoSuchContainer {
                    path: item.path.clone(),
                    container,
                });
            }
            let (bound, name) = selector.resource.split_once('.').ok_or_else(unsupported)?;
            let divisor = selector
                .divisor
                .as_ref()
                .map(|divisor| divisor.0.parse().map_err(|_| unsupported()))
                .transpose()?;
            return Ok(Self::Resource {
                container,
                is_limit: bound == "limits",
                name: name.to_owned(),
                divisor: divisor.unwrap_or_default(),
            });
        }
        let path = &item.field_ref.as_ref().ok_or_else(unsupported)?.field_path;
        let subscripted = path
            .strip_suffix("']")
            .and_then(|path| path.split_once("['"));
        Ok(
            match subscripted.map_or((path.as_str(), None), |(path, key)| {
                (path, Some(key.to_owned()))
            }) {
                ("metadata.name", None) => Self::Name,
                ("metadata.namespace", None) => Self::Namespace,
                ("metadata.uid", None) => Self::Uid,
                ("metadata.labels", key) => Self::Labels(key),
                ("metadata.annotations", key) => Self::Annotations(key),
                _ => return Err(unsupported()),
            },
        )
    }

    /// Returns true for a limit that the container does not set. The node's allocatable amount is
    /// used in its place.
    pub fn needs_node(&self, pod: &Pod) -> bool {
        matches!(self, Self::Resource { container, is_limit: true, name, .. }
            if !name.starts_with("hugepages-") && amount(pod, container, true, name).is_zero())
    }

    pub fn value(&self, pod: &Pod, allocatable: &Entries) -> String {
        match self {
            Self::Name => pod.id().name,
            Self::Namespace => pod.id().namespace,
            Self::Uid => pod.id().uid,
            Self::Labels(key) => entries(pod.metadata.labels.as_ref(), key.as_ref()),
            Self::Annotations(key) => entries(pod.metadata.annotations.as_ref(), key.as_ref()),
            Self::Resource {
                container,
                is_limit,
                name,
                divisor,
            } => {
                let of_node = allocatable.get(name).filter(|_| self.needs_node(pod));
                let of_node = of_node.and_then(|text| str::from_utf8(text).ok()?.parse().ok());
                let amount = of_node.unwrap_or_else(|| amount(pod, container, *is_limit, name));
                let (scale, one): (fn(Amount) -> i64, i64) = if name == "cpu" {
                    (Amount::millis, 1000)
                } else {
                    (Amount::units, 1)
                };
                let divisor = if divisor.is_zero() {
                    one
                } else {
                    scale(*divisor)
                };
                // This uses floating point because the kubelet does.
                ((scale(amount) as f64 / divisor as f64).ceil() as i64).to_string()
            }
        }
    }
}

/// Returns the amount that the container actually has. A resize shows when it has taken effect, not
/// when it is requested.
fn amount(pod: &Pod, container: &str, is_limit: bool, name: &str) -> Amount {
    let pick = |all: &Resources| {
        if is_limit { &all.limits } else { &all.requests }
            .get(name)?
            .parse()
            .ok()
    };
    let actual = pod
        .status_of(container)
        .map(|status| &status.resources)
        .filter(|all| **all != Resources::default());
    let declared = || {
        pod.containers()
            .find(|known| known.name == container)
            .map(|known| &known.resources)
    };
    actual.or_else(declared).and_then(pick).unwrap_or_default()
}

fn entries(map: Option<&BTreeMap<String, String>>, key: Option<&String>) -> String {
    match key {
        Some(key) => map
            .and_then(|map| map.get(key))
            .cloned()
            .unwrap_or_default(),
        None => map
            .into_iter()
            .flatten()
            .map(|(key, value)| format!("{key}={}", quote(value)))
            .collect::<Vec<_>>()
            .join("\n"),
    }
}

/// Quotes the text as Go's `%q` does.
fn quote(text: &str) -> String {
    use GeneralCategory::{
        Control, Format, LineSeparator, ParagraphSeparator, PrivateUse, SpaceSeparator, Unassigned,
    };
    let mut quoted = String::from('"');
    for character in text.chars() {
        let code = u32::from(character);
        let short = "\x07\x08\x0c\n\r\t\x0b\\\""
            .find(character)
            .map(|at| &"abfnrtv\\\""[at..=at]);
        let is_printable = !matches!(
            get_general_category(character),
            Control
                | Format
                | PrivateUse
                | Unassigned
                | SpaceSeparator
                | LineSeparator
                | ParagraphSeparator
        );
        // Writing to a String cannot fail.
        let _ = match short {
            Some(letter) => write!(quoted, "\\{letter}"),
            None if is_printable || character == ' ' => write!(quoted, "{character}"),
            None if code < 0x80 => write!(quoted, "\\x{code:02x}"),
            None if code < 0x10000 => write!(quoted, "\\u{code:04x}"),
            None => write!(quoted, "\\U{code:08x}"),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_are_quoted_as_go_quotes_them() {
        let text = "a \"b\"\\\n\x07\x1b\x7f\u{80}é\u{a0}\u{200b}世😀\u{e0001}'";
        assert_eq!(
            quote(text),
            r#""a \"b\"\\\n\a\x1b\x7f\u0080é\u00a0\u200b世😀\U000e0001'""#
        );
    }

    #[test]
    fn resources_are_rounded_up_and_only_limits_fall_back_to_the_node() {
        let pod: Pod = serde_json::from_value(json!({
            "spec": {"containers": [{"name": "c", "resources": {"requests": {"cpu": "250m"}, "limits": {"memory": "65M"}}}]},
        }))
        .unwrap();
        let node = Entries::from([
            ("cpu".into(), "3500m".into()),
            ("hugepages-2Mi".into(), "4Mi".into()),
        ]);
        for (resource, divisor, expected) in [
            ("requests.cpu", "0", "1"),
            ("requests.cpu", "1m", "250"),
            ("limits.cpu", "1", "4"),
            ("limits.memory", "1Mi", "62"),
            ("requests.memory", "1", "0"),
            ("limits.hugepages-2Mi", "1", "0"),
        ] {
            let item = json!({"path": "p", "resourceFieldRef": {"containerName": "c", "resource": resource, "divisor": divisor}});
            let field = Field::new(&serde_json::from_value(item).unwrap(), &pod).unwrap();
            assert_eq!(field.value(&pod, &node), expected, "{resource} / {divisor}");
        }
    }
}
