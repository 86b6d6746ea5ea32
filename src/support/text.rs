//! Turns errors and bytes into text.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

/// Formats an error and its causes on one line. Skips a cause that the text already includes.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut cause = error.source();
    while let Some(error) = cause {
        let more = error.to_string();
        if !text.contains(&more) {
            text = format!("{text}: {more}");
        }
        cause = error.source();
    }
    text
}

/// Encodes the bytes so that they are safe in any part of a URL.
pub fn percent_encode(bytes: &[u8]) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'_')
        .remove(b'.')
        .remove(b'~');
    percent_encoding::percent_encode(bytes, RESERVED).to_string()
}

/// Reads UTF-8, or the encoding that a byte-order mark names.
pub fn decode_text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
