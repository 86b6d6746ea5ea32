//! Parses and validates a live volume's `volumeAttributes`.

use std::{collections::BTreeMap, time::Duration};

use rustix::process::Signal;

const KNOWN: &str =
    "sourceVolume, defaultUser, render, update, signal, signalContainer and spreadSeconds";
const SIGNALS: [(&str, Signal); 7] = [
    ("SIGHUP", Signal::HUP),
    ("SIGINT", Signal::INT),
    ("SIGQUIT", Signal::QUIT),
    ("SIGTERM", Signal::TERM),
    ("SIGUSR1", Signal::USR1),
    ("SIGUSR2", Signal::USR2),
    ("SIGWINCH", Signal::WINCH),
];
const MAX_SPREAD_SECONDS: u32 = 86_400;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes {
    pub source_volume: String,
    pub default_user: Option<u32>,
    /// Files whose names end in this suffix are templates.
    pub render: Option<String>,
    pub update: Update,
    pub signal: Option<NamedSignal>,
    pub signal_container: Option<String>,
    pub spread: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Update {
    #[default]
    Atomic,
    InPlace,
}

pub type NamedSignal = (&'static str, Signal);

#[derive(Debug, thiserror::Error)]
pub enum AttributeError {
    #[error(
        "volumeAttributes has no sourceVolume: set it to the name of a projected, secret, configMap or \
             downwardAPI volume of this pod"
    )]
    NoSourceVolume,
    #[error("unknown volume attribute {0:?}: the attributes are {KNOWN}")]
    Unknown(String),
    #[error("the volume attribute {name} is {value:?}: write {expected}")]
    Invalid {
        name: String,
        value: String,
        expected: &'static str,
    },
    #[error("signalContainer is set without signal: add one, such as signal: SIGHUP")]
    NoSignal,
}

impl Attributes {
    pub fn parse(given: &BTreeMap<String, String>) -> Result<Self, AttributeError> {
        let mut parsed = Self::default();
        for (name, value) in given {
            let invalid = |expected| AttributeError::Invalid {
                name: name.clone(),
                value: value.clone(),
                expected,
            };
            let text = value.trim();
            let number = |limit: u32| text.parse::<u32>().ok().filter(|number| *number <= limit);
            match name.as_str() {
                "sourceVolume" => parsed.source_volume = text.to_owned(),
                "signalContainer" => parsed.signal_container = Some(text.to_owned()),
                "defaultUser" => {
                    let user = number(i32::MAX.cast_unsigned());
                    parsed.default_user =
                        Some(user.ok_or_else(|| invalid("a numeric user ID, such as \"1000\""))?);
                }
                "render" if text.is_empty() || text.contains(['/', '*', ',', ' ']) => {
                    return Err(invalid("one suffix of file names, such as \".tmpl\""));
                }
                // Add the missing dot. Otherwise every output file's name would end in a dot.
                "render" if text.starts_with(char::is_alphanumeric) => {
                    parsed.render = Some(format!(".{text}"))
                }
                "render" => parsed.render = Some(text.to_owned()),
                "update" => {
                    parsed.update = match text.to_lowercase().replace(['-', '_'], "").as_str() {
                        "atomic" => Update::Atomic,
                        "inplace" => Update::InPlace,
                        _ => return Err(invalid("atomic or in-place")),
                    };
                }
                "signal" => {
                    let wanted = text.to_uppercase();
                    let known = SIGNALS
                        .into_iter()
                        .find(|(name, _)| *name == wanted || name[3..] == wanted);
                    let expected = "SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2 or SIGWINCH";
                    parsed.signal = Some(known.ok_or_else(|| invalid(expected))?);
                }
                "spreadSeconds" => {
                    let expected = "a whole number of seconds up to 86400, such as \"30\"";
                    parsed.spread = Duration::from_secs(
                        number(MAX_SPREAD_SECONDS)
                            .ok_or_else(|| invalid(expected))?
                            .into(),
                    );
                }
                _ => return Err(AttributeError::Unknown(name.clone())),
            }
        }
        if parsed.source_volume.is_empty() {
            return Err(AttributeError::NoSourceVolume);
        }
        if parsed.signal_container.is_some() && parsed.signal.is_none() {
            return Err(AttributeError::NoSignal);
        }
        Ok(parsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Attributes, AttributeError> {
        Attributes::parse(
            &[
                ("sourceVolume".into(), "s".into()),
                (name.into(), value.into()),
            ]
            .into(),
        )
    }

    #[test]
    fn common_spellings_are_accepted() {
        assert_eq!(
            with("signal", " hup\n").unwrap().signal,
            Some(("SIGHUP", Signal::HUP))
        );
        assert_eq!(with("update", "InPlace").unwrap().update, Update::InPlace);
        assert_eq!(with("render", "tmpl").unwrap().render.unwrap(), ".tmpl");
        assert_eq!(
            with("render", "-template").unwrap().render.unwrap(),
            "-template"
        );
        assert_eq!(with("defaultUser", "0").unwrap().default_user, Some(0));
    }

    #[test]
    fn invalid_attributes_are_rejected_and_named_in_the_error() {
        for (name, value) in [
            ("defaultuser", "1"),
            ("defaultUser", "nginx"),
            ("defaultUser", "-1"),
            ("defaultUser", "4294967295"),
            ("render", "*.tmpl"),
            ("render", ""),
            ("update", "never"),
            ("signal", "SIGKILL"),
            ("signal", "1"),
            ("signalContainer", "app"),
            ("spreadSeconds", "30s"),
            ("sourceVolume", " "),
        ] {
            assert!(
                with(name, value).unwrap_err().to_string().contains(name),
                "{name}: {value}"
            );
        }
    }
}
