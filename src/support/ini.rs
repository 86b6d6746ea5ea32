//! Reads INI text, such as an `rclone.conf`. It knows no quotes and no continued lines, so what it returns can be
//! written out again as it is.

use std::collections::BTreeMap;

/// No error quotes a line, since that may hold a secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum IniError {
    #[error("has no section [{0}]: add it, unencrypted, or correct the name")]
    NoSection(String),
    #[error("has no key = value in line {0}: correct that")]
    NotAPair(usize),
}

fn section_name(line: &str) -> Option<&str> {
    Some(line.strip_prefix('[')?.strip_suffix(']')?.trim())
}

fn pair(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once('=')?;
    let (key, value) = (key.trim(), value.trim());
    let is_key = key.starts_with(|first: char| first.is_ascii_alphabetic())
        && (key.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    (is_key && !value.contains(char::is_control)).then_some((key, value))
}

/// Returns the keys of one section that have a value. If a key has several lines, the last one counts.
pub fn section<'a>(text: &'a str, name: &str) -> Result<BTreeMap<&'a str, &'a str>, IniError> {
    let (mut pairs, mut is_inside) = (None, false);
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if let Some(found) = section_name(line) {
            is_inside = found == name;
            pairs = pairs.or(is_inside.then(BTreeMap::new));
        } else if let Some(pairs) = pairs.as_mut().filter(|_| is_inside)
            && !line.is_empty()
            && !line.starts_with(['#', ';'])
        {
            let (key, value) = pair(line).ok_or(IniError::NotAPair(index + 1))?;
            pairs.insert(key, value);
        }
    }
    let mut pairs = pairs.ok_or_else(|| IniError::NoSection(name.to_owned()))?;
    pairs.retain(|_, value| !value.is_empty());
    Ok(pairs)
}

/// The keys of all sections. A line of base64 that ends with padding is not one.
pub fn keys(text: &str) -> impl Iterator<Item = &str> {
    (text.lines().map(str::trim))
        .skip_while(|line| section_name(line).is_none())
        .filter_map(pair)
        .filter_map(|(key, value)| (!value.trim_matches('=').is_empty()).then_some(key))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_named_section_is_read_and_its_faults_are_found() {
        let text = "junk\n[a]\nx: 1\n[ b ]\n# note\nkey=old\n empty =\n[a]\n[b]\nkey = a=b \n";
        assert_eq!(section(text, "b"), Ok([("key", "a=b")].into()));
        assert_eq!(section(text, "a"), Err(IniError::NotAPair(3)));
        assert_eq!(section(text, "c"), Err(IniError::NoSection("c".into())));
        assert_eq!(section("[a]\nx=1\ry=2", "a"), Err(IniError::NotAPair(2)));
        assert_eq!(Vec::from_iter(keys("a=1\n[s]\nb=2\nYWJjZA==")), ["b"]);
    }

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]

        #[test]
        fn what_is_written_out_again_reads_the_same(body in "([ab =#;\r\t\\[\\]]{0,6}\n){0,4}") {
            let text = format!("[a]\n{body}");
            if let Ok(pairs) = section(&text, "a") {
                let lines: String = pairs.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
                let again = format!("[a]\n{lines}");
                prop_assert_eq!(section(&again, "a"), Ok(pairs));
            }
        }
    }
}
