//! The records of a pax header, as GNU tar writes them.

use std::collections::BTreeMap;

use super::damaged;
use crate::error::Result;

pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

pub const XATTR: &[u8] = b"SCHILY.xattr.";
/// tar ignores a comment.
pub const DIGEST: &str = "comment";
pub const SPARSE_NAME: &str = "GNU.sparse.name";
pub const SPARSE_SIZE: &str = "GNU.sparse.realsize";

/// Each record is `LENGTH key=value\n`, and the length counts its own digits.
pub fn encode(records: &Records) -> Vec<u8> {
    let record = |(key, value): (&Vec<u8>, &Vec<u8>)| {
        let rest = key.len() + value.len() + " =\n".len();
        let length = rest + (rest + rest.to_string().len()).to_string().len();
        [format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat()
    };
    records.iter().flat_map(record).collect()
}

pub fn decode(mut bytes: &[u8]) -> Result<Records> {
    let (mut records, split) = (Records::new(), |text: &[u8], at: u8| {
        text.iter().position(|byte| *byte == at)
    });
    while !bytes.is_empty() {
        let mut next = || {
            let space = split(bytes, b' ')?;
            let (record, rest) = bytes.split_at_checked(number(&bytes[..space])?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = pair.split_at(split(pair, b'=')?);
            bytes = rest;
            Some((key.to_vec(), value[1..].to_vec()))
        };
        records.extend([next().ok_or_else(|| damaged("a pax header cannot be read"))?]);
    }
    Ok(records)
}

pub fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

const ESCAPES: [(u8, &[u8]); 2] = [(b'%', b"%25"), (b'=', b"%3D")];

pub fn escape(name: &[u8]) -> Vec<u8> {
    let escaped = |byte: &u8| {
        ESCAPES
            .iter()
            .find(|own| own.0 == *byte)
            .map_or(vec![*byte], |own| own.1.to_vec())
    };
    name.iter().flat_map(escaped).collect()
}

pub fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut name = vec![];
    while let Some(first) = text.first() {
        let (byte, escape) = ESCAPES
            .into_iter()
            .find(|own| text.starts_with(own.1))
            .unwrap_or((*first, b" "));
        name.push(byte);
        text = &text[escape.len()..];
    }
    name
}

const BILLION: i128 = 1_000_000_000;

pub fn show_time((seconds, nanoseconds): (i64, u32)) -> String {
    let all = i128::from(seconds) * BILLION + i128::from(nanoseconds);
    let sign = if all < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", all.abs() / BILLION, all.abs() % BILLION)
}

/// Reads what [`show_time`] writes.
pub fn read_time(text: &[u8]) -> Option<(i64, u32)> {
    let all: i128 = str::from_utf8(text).ok()?.replace('.', "").parse().ok()?;
    Some((
        all.div_euclid(BILLION).try_into().ok()?,
        all.rem_euclid(BILLION) as u32,
    ))
}
