//! Finds a driver's JSON reply in its output, and decodes it.

use flexor_api::Capabilities;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Status {
    #[default]
    Success,
    NotSupported,
    /// Holds the status as the driver spelled it. The kubelet treats any other status, even
    /// "success", as a failure.
    Failure(String),
}

impl Status {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Success => "Success",
            Self::NotSupported => "Not supported",
            Self::Failure(spelled) => spelled,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub status: Status,
    pub message: String,
    pub device: String,
    pub attached: Option<bool>,
    pub capabilities: Capabilities,
    pub has_null_capabilities: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field} must be {expected}")]
pub struct WrongType {
    field: &'static str,
    expected: &'static str,
}

type Object = Map<String, Value>;

/// Returns the reply in the output of a call, if there is one.
///
/// If there are several replies, the last that says Success or Failure is used, and stdout has
/// priority over stderr. After a non-zero exit, a Failure has priority over a Success.
pub fn find(stdout: &str, stderr: &str, exited_cleanly: bool) -> Option<Result<Reply, WrongType>> {
    let mut candidates: Vec<Object> = objects(stderr).chain(objects(stdout)).collect();
    if candidates.is_empty() {
        // Under the kubelet the streams are one pipe, so a reply may have been split between them.
        candidates.extend(
            objects(&format!("{stdout}{stderr}")).chain(objects(&format!("{stderr}{stdout}"))),
        );
    }
    if candidates.is_empty() && exited_cleanly {
        // The kubelet accepts the call's options with an added status as a reply, if the driver
        // printed nothing else.
        let whole = serde_json::from_str(&format!("{stdout}{stderr}")).ok();
        candidates.extend(whole.filter(has_status));
    }
    let rank = |object: &Object| match field(object, "status")
        .and_then(Value::as_str)
        .map(str::to_lowercase)
        .as_deref()
    {
        Some("failure" | "failed") if !exited_cleanly => 3,
        Some("failure" | "failed" | "success") => 2,
        Some("not supported") => 1,
        _ => 0,
    };
    candidates
        .iter()
        .max_by_key(|object| rank(object))
        .map(decode)
}

/// Returns each outermost JSON object that has a status and is not an echo of the call's own
/// options.
fn objects(mut text: &str) -> impl Iterator<Item = Object> {
    std::iter::from_fn(move || {
        loop {
            text = &text[text.find('{')?..];
            let mut values = serde_json::Deserializer::from_str(text).into_iter::<Object>();
            match values.next() {
                Some(Ok(object)) => {
                    text = &text[values.byte_offset()..];
                    if has_status(&object) && !object.contains_key(super::arguments::READ_WRITE) {
                        return Some(object);
                    }
                }
                // A broken reply may quote another service's "status" without escaping it.
                _ if begins_as_reply(text) => {
                    text = text.split_once('\n').map_or("", |(_, rest)| rest)
                }
                _ => text = &text[1..],
            }
        }
    })
}

fn has_status(object: &Object) -> bool {
    field(object, "status").is_some_and(Value::is_string)
}

fn begins_as_reply(text: &str) -> bool {
    text[1..]
        .trim_start()
        .get(..8)
        .is_some_and(|key| key.eq_ignore_ascii_case("\"status\""))
}

/// Looks up a field as Go's decoder does, which matches names in any letter case and ignores null.
pub fn field<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    object.iter().rev().find_map(|(key, value)| {
        (key.eq_ignore_ascii_case(name) && !value.is_null()).then_some(value)
    })
}

fn decode(object: &Object) -> Result<Reply, WrongType> {
    let text = |name| {
        typed(object, name, Value::as_str, "a string")
            .map(|text| text.unwrap_or_default().to_owned())
    };
    let flag = |object, name| {
        typed(
            object,
            name,
            Value::as_bool,
            "true or false, without quotes",
        )
    };
    let none = Object::new();
    let given = typed(object, "capabilities", Value::as_object, "an object")?.unwrap_or(&none);
    let default = Capabilities::default();
    Ok(Reply {
        status: match &*text("status")? {
            "Success" => Status::Success,
            "Not supported" => Status::NotSupported,
            other => Status::Failure(other.to_owned()),
        },
        message: text("message")?,
        device: text("device")?,
        attached: flag(object, "attached")?,
        has_null_capabilities: object
            .iter()
            .any(|(key, value)| key.eq_ignore_ascii_case("capabilities") && value.is_null()),
        capabilities: Capabilities {
            attach: flag(given, "attach")?.unwrap_or(default.attach),
            selinux_relabel: flag(given, "selinuxRelabel")?.unwrap_or(default.selinux_relabel),
            fs_group: flag(given, "fsGroup")?.unwrap_or(default.fs_group),
            requires_fs_resize: flag(given, "requiresFSResize")?
                .unwrap_or(default.requires_fs_resize),
            supports_metrics: flag(given, "supportsMetrics")?.unwrap_or(default.supports_metrics),
            ..default
        },
    })
}

fn typed<'a, T>(
    object: &'a Object,
    name: &'static str,
    read: fn(&'a Value) -> Option<T>,
    expected: &'static str,
) -> Result<Option<T>, WrongType> {
    field(object, name)
        .map(|value| {
            read(value).ok_or(WrongType {
                field: name,
                expected,
            })
        })
        .transpose()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const SUCCESS: &str = r#"{"status":"Success"}"#;
    const FAILURE: &str = r#"{"status":"Failure"}"#;
    const UNSUPPORTED: &str = r#"{"status":"Not supported"}"#;

    fn status(stdout: &str, stderr: &str, exited_cleanly: bool) -> Option<Status> {
        find(stdout, stderr, exited_cleanly).map(|reply| reply.unwrap().status)
    }

    #[test]
    fn keys_match_in_any_case_and_capabilities_keep_their_defaults() {
        let text = r#"{"Status": "Success", "DEVICE": "/dev/a", "Message": null, "Capabilities": {"Attach": false}}"#;
        let reply = find(text, "", true).unwrap().unwrap();
        assert_eq!((reply.status, &*reply.device), (Status::Success, "/dev/a"));
        assert_eq!(
            reply.capabilities,
            Capabilities {
                attach: false,
                ..Capabilities::default()
            }
        );
        let bare = find(r#"{"status":"Success","capabilities":null}"#, "", true)
            .unwrap()
            .unwrap();
        assert!(
            bare.capabilities.attach
                && bare.capabilities.fs_group
                && !bare.capabilities.supports_metrics
        );
    }

    #[test]
    fn status_values_are_case_sensitive() {
        assert_eq!(
            status(r#"{"status":"success"}"#, "", true),
            Some(Status::Failure("success".into()))
        );
    }

    #[test]
    fn the_error_names_a_field_with_the_wrong_type() {
        let error = find(
            r#"{"status":"Success","capabilities":{"attach":"false"}}"#,
            "",
            true,
        )
        .unwrap()
        .unwrap_err();
        assert_eq!(
            error.to_string(),
            "attach must be true or false, without quotes"
        );
    }

    #[test]
    fn several_replies_are_ranked_by_status_order_and_exit_code() {
        let failure = Some(Status::Failure("Failure".into()));
        assert_eq!(status(&format!("{SUCCESS}{FAILURE}"), "", true), failure);
        assert_eq!(
            status(&format!("{FAILURE}\n{SUCCESS}"), "", true),
            Some(Status::Success)
        );
        assert_eq!(status(SUCCESS, FAILURE, false), failure);
        assert_eq!(
            status(&format!("{SUCCESS}{UNSUPPORTED}"), "", true),
            Some(Status::Success)
        );
        assert_eq!(
            status(r#"{"status":"pulling"}"#, SUCCESS, true),
            Some(Status::Success)
        );
        assert_eq!(
            status(r#"{"status":"#, r#""Success"}"#, true),
            Some(Status::Success)
        );
    }

    #[test]
    fn nested_echoed_or_malformed_json_is_not_a_reply() {
        for text in [
            r#"{"status":"Failure","message":"the API said {"status":"Success"}"}"#,
            r#"{"log":{"status":"Success"}}"#,
            r#"got {"kubernetes.io/readwrite":"rw","status":"Success"}"#,
            r#"{"status":200}"#,
        ] {
            assert_eq!(status(text, "", true), None, "{text}");
        }
    }

    #[test]
    fn the_options_with_a_status_are_a_reply_only_alone_and_after_a_clean_exit() {
        let echoed = r#"{"kubernetes.io/readwrite":"rw","status":"Success"}"#;
        assert_eq!(
            (status(echoed, "", true), status(echoed, "", false)),
            (Some(Status::Success), None)
        );
        assert_eq!(
            status(echoed, UNSUPPORTED, true),
            Some(Status::NotSupported)
        );
    }

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]
        #[test]
        fn a_reply_is_found_amid_any_noise(
            before in "[a-z {}\"\\[:,é\n]{0,40}", after in "[a-z {}\"\\[:,é\n]{0,40}", other in "\\PC{0,40}",
            message in "\\PC{0,30}", pretty: bool, on_stderr: bool,
        ) {
            let reply = json!({"status": "Failure", "message": message});
            let text = format!("{before}\n{}{after}", if pretty { format!("{reply:#}") } else { reply.to_string() });
            let (stdout, stderr) = if on_stderr { (&other, &text) } else { (&text, &other) };
            prop_assert_eq!(find(stdout, stderr, false).unwrap().unwrap().message, message);
        }
    }
}
