//! Parses the `key=value` lines that a command writes to `FLEXOR_OUTPUT`.

use std::collections::BTreeMap;

pub const MAX_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OutputError {
    #[error("has more than 64 KiB: write only key=value lines there")]
    TooLarge,
    // The line itself is not quoted, because it may hold a secret.
    #[error("has no key=value in its line {0}: write a line such as device=/dev/sdb")]
    NotAPair(usize),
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

    proptest! {
        #![proptest_config(crate::support::seeded(256))]

        #[test]
        fn written_pairs_are_read_back(pairs in prop::collection::btree_map("[a-zA-Z._]{1,8}", "[^\r\n]*", 0..8)) {
            let text: String = pairs.iter().map(|(key, value)| format!("{key}={value}\n")).collect();
            prop_assert_eq!(parse(text.as_bytes()), Ok(pairs));
        }
    }
}
