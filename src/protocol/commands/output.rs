//! Parses the `key=value` lines that a command writes to `FLEXOR_OUTPUT`.

use std::collections::BTreeMap;

use flexor_api::{MAX_OPTION_BYTES, option_bytes};

use crate::{protocol::options::Secrets, support::redact::Redactor};

pub const MAX_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OutputError {
    #[error("has more than 64 KiB: write only key=value lines there")]
    TooLarge,
    // The line itself is not quoted, because it may hold a secret.
    #[error("has no key=value in its line {0}: write a line such as device=/dev/sdb")]
    NotAPair(usize),
    #[error("has more than 8 KiB of options: write less there")]
    TooManyOptions,
    #[error(
        "repeats a value of the Secret, which the PersistentVolume would then show: leave that out"
    )]
    HoldsSecret,
}

/// Parses the output of `provision` or `clone`, which will be stored in the cluster.
pub fn parse_options(
    bytes: &[u8],
    secrets: &Secrets,
) -> Result<BTreeMap<String, String>, OutputError> {
    let options = parse(bytes)?;
    if option_bytes(&options) > MAX_OPTION_BYTES {
        return Err(OutputError::TooManyOptions);
    }
    // A short value such as "1" occurs in any name, so it counts only as a whole word.
    let mut redactor = Redactor::for_author();
    redactor.learn(&secrets.0);
    let text: String = options
        .iter()
        .map(|(key, value)| format!("{key}={value}\n"))
        .collect();
    match redactor.finds_secret_in(&text) {
        true => Err(OutputError::HoldsSecret),
        false => Ok(options),
    }
}

/// Returns one value of an output that Flexor does not need, and so does not refuse.
pub fn value(bytes: &[u8], key: &str) -> Option<String> {
    let value = parse(bytes).ok()?.remove(key)?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// If a key has several lines, the last one counts.
pub fn parse(bytes: &[u8]) -> Result<BTreeMap<String, String>, OutputError> {
    if bytes.len() > MAX_BYTES {
        return Err(OutputError::TooLarge);
    }
    let text = String::from_utf8_lossy(bytes);
    let lines = text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(index, line)| match line.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() => {
                Ok((key.trim().to_owned(), value.to_owned()))
            }
            _ => Err(OutputError::NotAPair(index + 1)),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn blank_lines_and_crlf_pass_and_a_bare_word_does_not() {
        let pairs = parse(b"device=/dev/a\r\n\n device =/dev/b=c\r\n").unwrap();
        assert_eq!(pairs, [("device".into(), "/dev/b=c".into())].into());
        assert_eq!(parse(b"a=1\n/dev/loop0\n"), Err(OutputError::NotAPair(2)));
        assert_eq!(parse(&[b'\n'; MAX_BYTES + 1]), Err(OutputError::TooLarge));
    }

    #[test]
    fn options_that_are_too_large_or_repeat_a_secret_are_refused() {
        let secrets = Secrets(
            [
                ("token".into(), b"hunter2".to_vec()),
                ("zone".into(), b"1".to_vec()),
            ]
            .into(),
        );
        let parsed =
            |text: &str| parse_options(text.as_bytes(), &secrets).map(|options| options.len());
        assert_eq!(parsed("id=vol123\npath=/a"), Ok(2));
        assert_eq!(
            parsed("url=https://me:hunter2@host"),
            Err(OutputError::HoldsSecret)
        );
        assert_eq!(parsed("key=aHVudGVyMg=="), Err(OutputError::HoldsSecret));
        assert_eq!(
            parsed(&format!("a={}", "x".repeat(MAX_OPTION_BYTES))),
            Err(OutputError::TooManyOptions)
        );
    }

    proptest! {
        #![proptest_config(crate::support::seeded(256))]

        #[test]
        fn written_pairs_are_read_back(pairs in prop::collection::btree_map("[a-zA-Z._]{1,8}", "[^\r\n]*", 0..8)) {
            let text: String = pairs.iter().map(|(key, value)| format!("{key}={value}\n")).collect();
            prop_assert_eq!(parse(text.as_bytes()), Ok(pairs));
        }
    }
}
