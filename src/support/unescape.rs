//! Decodes the escapes of JSON, shells, URLs and similar formats, so that a secret is recognised
//! however it was quoted.

use std::ops::Range;

const NAMED: [(&str, u8); 10] = [
    (r"\n", b'\n'),
    (r"\r", b'\r'),
    (r"\t", b'\t'),
    ("&amp;", b'&'),
    ("&lt;", b'<'),
    ("&gt;", b'>'),
    ("&quot;", b'"'),
    ("&#34;", b'"'),
    ("&apos;", b'\''),
    ("&#39;", b'\''),
];
/// The prefix, the number of digits and the radix of each escape for one byte.
const NUMERIC: [(&str, usize, u32); 3] = [(r"\x", 2, 16), ("%", 2, 16), (r"\", 3, 8)];

/// Returns the text with its escapes decoded and its backslashes removed, and for each byte the
/// range of the input that it came from. Without backslashes, text that was quoted twice is the
/// same as text that was quoted once.
pub fn unescape(text: &[u8]) -> (Vec<u8>, Vec<Range<usize>>) {
    let (mut plain, mut origins, mut start, mut at) = (vec![], vec![], 0, 0);
    while at < text.len() {
        let (bytes, length) = escape(&text[at..]).unwrap_or_else(|| (vec![text[at]], 1));
        at += length;
        if bytes != br"\" {
            plain.extend(bytes);
            origins.resize(plain.len(), start..at);
            start = at;
        }
    }
    (plain, origins)
}

/// Returns the bytes that the escape at the start of the text stands for, and the escape's length.
fn escape(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    let number = |at: usize, (prefix, digits, radix): (&str, usize, u32)| {
        let digits = text
            .get(at..)?
            .strip_prefix(prefix.as_bytes())?
            .get(..digits)?;
        digits.iter().try_fold(0, |sum, digit| {
            Some(sum * radix + char::from(*digit).to_digit(radix)?)
        })
    };
    let units = [0, 6]
        .into_iter()
        .map_while(|at| u16::try_from(number(at, (r"\u", 4, 16))?).ok());
    if let Some(Ok(character)) = char::decode_utf16(units).next() {
        return Some((
            character.to_string().into_bytes(),
            6 * character.len_utf16(),
        ));
    }
    let numeric = NUMERIC.into_iter().find_map(|form @ (prefix, digits, _)| {
        Some((
            vec![u8::try_from(number(0, form)?).ok()?],
            prefix.len() + digits,
        ))
    });
    let named = NAMED
        .into_iter()
        .find(|(name, _)| text.starts_with(name.as_bytes()));
    numeric.or(named.map(|(name, byte)| (vec![byte], name.len())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]
        #[test]
        fn each_byte_has_its_origin_in_order(text in r"([\\ux%&;0-9dDé]|\\ud83d|\\ude00|amp){0,30}") {
            let (plain, origins) = unescape(text.as_bytes());
            prop_assert_eq!(plain.len(), origins.len());
            prop_assert!(origins.iter().all(|origin| origin.start < origin.end && origin.end <= text.len()));
            prop_assert!(origins.windows(2).all(|pair| pair[0] == pair[1] || pair[0].end == pair[1].start));
        }
    }
}
