//! Removes secret values from any text that quotes a driver's output.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use aho_corasick::{automaton::Automaton, nfa::noncontiguous::NFA};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};

use super::{decode_text, ini, text::percent_encode, unescape::unescape};

/// Any run of this many bytes of a secret is hidden, so a truncated or wrapped secret is hidden
/// too.
const WINDOW: usize = 12;
/// Room for a window in which every byte is escaped.
pub const MARGIN: usize = 8 * WINDOW;
/// How much of a driver's text is shown.
const SHOWN_BYTES: usize = 600;
/// The memory that a value uses in addition to its bytes.
const PER_VALUE: u64 = 64;
/// A Secret may be edited without end. The first version is always kept, since a daemon started with it.
const MAX_VERSIONS: usize = 16;
const WITHHELD: &str = "[withheld: it may repeat secret values, which the agent does not have since it restarted or ran short of memory]";

/// Its serialised form holds the secret values, and is only for a pipe to a supervisor.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Redactor {
    secrets: Vec<Arc<Values>>,
    /// The driver was given secret values that this process does not have, so all text is withheld.
    withholds_all: bool,
    /// A value shorter than this is hidden only where it stands as a whole word.
    shortest_inside_words: usize,
}

/// One version of a Secret. The forms in which a driver may print the values are many times as
/// large, so they are made only while a text is searched.
#[derive(Serialize, Deserialize)]
struct Values {
    values: Vec<Vec<u8>>,
    #[serde(skip)]
    _charge: Option<Box<dyn Send + Sync>>,
}

impl Redactor {
    pub fn withholding_all() -> Self {
        Self {
            withholds_all: true,
            ..Self::default()
        }
    }

    pub fn withholds_all(&self) -> bool {
        self.withholds_all
    }

    /// Returns a redactor for a driver's author, who tests with short secrets such as `a` and still
    /// has to read the driver's output.
    pub fn for_author() -> Self {
        Self {
            shortest_inside_words: 6,
            ..Self::default()
        }
    }

    pub fn learn(&mut self, secrets: &BTreeMap<String, Vec<u8>>) {
        self.learn_within(secrets, |_| Some(()));
    }

    /// Like [`Self::learn`], but first calls `charge` with the number of bytes to store. If
    /// `charge` returns `None`, all text is withheld from now on.
    pub fn learn_within<C: Send + Sync + 'static>(
        &mut self,
        secrets: &BTreeMap<String, Vec<u8>>,
        charge: impl FnOnce(u64) -> Option<C>,
    ) {
        let values: Vec<Vec<u8>> = BTreeSet::from_iter(secrets.values())
            .into_iter()
            .cloned()
            .collect();
        if values.is_empty() || self.secrets.iter().any(|known| known.values == values) {
            return;
        }
        if self.secrets.len() >= MAX_VERSIONS {
            self.secrets.remove(1);
        }
        match charge(
            values
                .iter()
                .map(|value| value.len() as u64 + PER_VALUE)
                .sum(),
        ) {
            Some(charge) => self.secrets.push(Arc::new(Values {
                values,
                _charge: Some(Box::new(charge)),
            })),
            None => self.withholds_all = true,
        }
    }

    pub fn finds_secret_in(&self, text: &str) -> bool {
        self.hidden(text.as_bytes()).contains(&true)
    }

    /// Returns the start of the text, redacted and on one line.
    pub fn head(&self, text: &str) -> String {
        self.excerpt(text, 0..text.floor_char_boundary(SHOWN_BYTES))
            .replace('\n', " ")
    }

    /// Returns the end of the text, redacted and on one line.
    pub fn tail(&self, text: &str) -> String {
        self.last_lines(text, SHOWN_BYTES).replace('\n', " ")
    }

    /// Returns up to `bytes` from the end of the text, redacted.
    pub fn last_lines(&self, text: &str, bytes: usize) -> String {
        let text = text.trim_end();
        self.excerpt(
            text,
            text.ceil_char_boundary(text.len().saturating_sub(bytes))..text.len(),
        )
    }

    fn excerpt(&self, text: &str, shown: std::ops::Range<usize>) -> String {
        if self.withholds_all && !text.trim().is_empty() {
            return WITHHELD.to_owned();
        }
        // Search a margin around the excerpt too, so that a secret which crosses its edge is still
        // recognised.
        let start = shown.start.saturating_sub(MARGIN);
        let hidden = self.hidden(&text.as_bytes()[start..text.len().min(shown.end + MARGIN)]);
        let mut safe = String::from(if shown.start > 0 { "..." } else { "" });
        let mut hiding = false;
        for (offset, character) in text[shown.clone()].char_indices() {
            let at = shown.start - start + offset;
            let hide = hidden[at..at + character.len_utf8()].contains(&true);
            match (hide, hiding) {
                (true, false) => safe.push_str("[redacted]"),
                (true, true) => {}
                (false, _) => safe.push(if character.is_control() && character != '\n' {
                    ' '
                } else {
                    character
                }),
            }
            hiding = hide;
        }
        safe.push_str(if shown.end < text.len() { "..." } else { "" });
        safe.trim().to_owned()
    }

    fn hidden(&self, text: &[u8]) -> Vec<bool> {
        if self.secrets.is_empty() || text.is_empty() {
            return vec![false; text.len()];
        }
        let (plain, origins) = unescape(text);
        let mut hidden = self
            .found_in(text)
            .unwrap_or_else(|_| vec![true; text.len()]);
        if plain != text {
            let found = self
                .found_in(&plain)
                .unwrap_or_else(|_| vec![true; plain.len()]);
            origins
                .into_iter()
                .zip(found)
                .filter(|(_, is_found)| *is_found)
                .for_each(|(origin, _)| hidden[origin].fill(true));
        }
        self.show_quoted_keys(text, &mut hidden);
        hidden
    }

    /// The name of a setting in an INI file is no secret, and an error has to say which one is wrong.
    fn show_quoted_keys(&self, text: &[u8], hidden: &mut [bool]) {
        let quotes = Vec::from_iter(memchr::memchr_iter(b'\'', text));
        let mut quoted = Vec::from_iter(quotes.windows(2).map(|ends| ends[0] + 1..ends[1]));
        quoted.retain(|word| hidden[word.clone()].contains(&true));
        let values = self.secrets.iter().flat_map(|known| &known.values);
        for value in values.filter(|_| !quoted.is_empty()) {
            let value = decode_text(value);
            let keys = BTreeSet::from_iter(ini::keys(&value).map(str::as_bytes));
            (quoted
                .iter()
                .filter(|word| keys.contains(&text[(*word).clone()])))
            .for_each(|word| hidden[word.clone()].fill(false));
        }
    }

    /// Marks each byte of the text that matches a short form of a secret, or any [`WINDOW`] bytes
    /// of a long form.
    fn found_in(&self, text: &[u8]) -> Result<Vec<bool>, aho_corasick::BuildError> {
        // The text is short and a secret may be large, so the text's windows are the patterns.
        let windows = Vec::from_iter(BTreeSet::from_iter(text.windows(WINDOW)));
        let (in_text, mut secret) = (NFA::new(&windows)?, BTreeSet::new());
        // Only short forms that occur become patterns, so the text bounds the size of both automatons.
        let suffixes: BTreeSet<&[u8]> = (0..text.len()).map(|at| &text[at..]).collect();
        let is_in_text = |form: &[u8]| {
            suffixes
                .range::<[u8], _>((Bound::Included(form), Bound::Unbounded))
                .next()
                .is_some_and(|suffix| suffix.starts_with(form))
        };
        for form in self
            .secrets
            .iter()
            .flat_map(|known| &known.values)
            .flat_map(|value| forms_of(value))
        {
            if form.len() >= WINDOW {
                secret.extend(
                    matches(&in_text, &form).map(|found| windows[found.pattern()].to_vec()),
                );
            } else if !form.is_empty() && is_in_text(&form) {
                secret.insert(form);
            }
        }
        let is_word = |at: Option<usize>| {
            at.and_then(|at| text.get(at))
                .is_some_and(u8::is_ascii_alphanumeric)
        };
        let mut hidden = vec![false; text.len()];
        for found in matches(&NFA::new(secret)?, text) {
            let is_inside_word =
                is_word(found.start().checked_sub(1)) || is_word(Some(found.end()));
            if found.len() >= self.shortest_inside_words || !is_inside_word {
                hidden[found.range()].fill(true);
            }
        }
        Ok(hidden)
    }
}

fn matches(patterns: &NFA, text: &[u8]) -> impl Iterator<Item = aho_corasick::Match> {
    // This fails only for an automaton with settings other than the defaults.
    patterns
        .try_find_overlapping_iter(text.into())
        .into_iter()
        .flatten()
}

/// Every form in which a driver is likely to print a value.
fn forms_of(value: &[u8]) -> BTreeSet<Vec<u8>> {
    let text = decode_text(value);
    // A shell's `$(...)` drops the final newline that so many secrets have.
    let trimmed = text.trim();
    let quoted = serde_json::to_string(trimmed).unwrap_or_default();
    let mut forms = vec![
        trimmed.to_owned(),
        trimmed.split_whitespace().collect::<Vec<_>>().join(" "),
        trimmed.replace('\'', r"'\''"),
        quoted[1..quoted.len() - 1].to_owned(),
        percent_encode(trimmed.as_bytes()),
        BASE64_STANDARD_NO_PAD.encode(value),
        BASE64_STANDARD_NO_PAD.encode(trimmed),
    ];
    // Inside a longer base64 text, as in a Basic header, the value may begin at any of three
    // offsets.
    let inner = (0..3)
        .filter_map(|skip| trimmed.as_bytes().get(skip..))
        .filter(|rest| rest.len() >= 6);
    forms.extend(inner.map(|rest| BASE64_STANDARD_NO_PAD.encode(&rest[..rest.len() / 3 * 3])));
    forms.extend(
        trimmed
            .lines()
            .map(str::trim)
            .filter(|line| line.len() >= 4)
            .take(64)
            .map(str::to_owned),
    );
    // Unescaping a text also removes the value's own backslashes, so add the unescaped value as a
    // form.
    forms
        .into_iter()
        .map(String::into_bytes)
        .chain([unescape(trimmed.as_bytes()).0])
        .collect()
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;

    use super::*;

    fn redactor_with(value: &str) -> Redactor {
        let mut redactor = Redactor::default();
        redactor.learn(&[("key".to_owned(), value.as_bytes().to_vec())].into());
        redactor
    }

    #[test]
    fn every_common_form_is_hidden_and_the_rest_is_kept() {
        let redactor = redactor_with("p\"w d/9\n");
        assert_eq!(
            redactor.head("mount -o pass=p\"w d/9,ro\nfailed"),
            "mount -o pass=[redacted],ro failed"
        );
        assert_eq!(
            redactor.head(r#"{"pass":"p\"w d/9"}"#),
            r#"{"pass":"[redacted]"}"#
        );
        assert_eq!(
            redactor.head("https://me:p%22w%20d%2F9@host"),
            "https://me:[redacted]@host"
        );
        assert_eq!(
            redactor.head(&BASE64_STANDARD.encode("p\"w d/9\n")),
            "[redacted]="
        );
        assert!(
            redactor
                .head(&BASE64_STANDARD.encode("user:p\"w d/9"))
                .contains("[redacted]")
        );
    }

    #[test]
    fn a_value_is_hidden_however_it_was_escaped() {
        for (value, printed) in [
            ("Tr0ub&dor<3x", r"Tr0ub\u0026dor\u003c3x"),
            ("Tr0ub&dor<3x", r"Tr0ub\\u0026dor\\u003c3x"),
            ("Tr0ub&dor<3x", r"Tr0ub\&dor\<3x"),
            ("Tr0ub&dor<3x", "Tr0ub&amp;dor&lt;3x"),
            ("&a/b c", "%26a/b%20c"),
            ("it's/\"so\"", r#"it\'s\/\\\"so\\\""#),
            (r"c:\new&old", r"c:\\new\u0026old"),
            ("grün😀", r"gr\u00fcn\ud83d\ude00"),
            ("grün", r"gr\xc3\xbcn"),
            ("grün", r"gr\303\274n"),
        ] {
            assert_eq!(
                redactor_with(value).head(&format!("pass={printed}, ro")),
                "pass=[redacted], ro"
            );
        }
    }

    #[test]
    fn values_are_charged_once_and_withheld_where_there_is_no_room() {
        let secrets = (0..20_000)
            .map(|n| (format!("k{n}"), format!("v{n}x").into_bytes()))
            .collect();
        let (mut redactor, mut charged) = (Redactor::default(), vec![]);
        (0..2).for_each(|_| {
            redactor.learn_within(&secrets, |bytes| {
                charged.push(bytes);
                Some(())
            })
        });
        assert_eq!(
            (charged.len(), redactor.head("bad v19999x here").as_str()),
            (1, "bad [redacted] here")
        );
        redactor.learn_within(&[("k".to_owned(), b"new".to_vec())].into(), |_| None::<()>);
        assert_eq!(redactor.head("new"), WITHHELD);
    }

    #[test]
    fn the_author_redactor_hides_short_values_only_as_whole_words() {
        let mut redactor = Redactor::for_author();
        redactor.learn(
            &[
                ("user".to_owned(), b"s".to_vec()),
                ("key".to_owned(), b"hunter2".to_vec()),
            ]
            .into(),
        );
        assert_eq!(
            redactor.head("Success: user=s, xhunter2x"),
            "Success: user=[redacted], x[redacted]x"
        );
    }

    #[test]
    fn output_is_withheld_when_the_values_are_unknown() {
        assert_eq!(Redactor::withholding_all().tail("anything"), WITHHELD);
        assert_eq!(Redactor::withholding_all().tail("\n"), "");
    }

    proptest! {
        #![proptest_config(crate::support::seeded(500))]
        #[test]
        fn a_truncated_secret_is_still_hidden(secret in "[0-9]{1,900}", before in "[a-c é]{0,700}", after in "[a-c é]{0,700}") {
            let (redactor, text) = (redactor_with(&secret), format!("{before}{secret}{after}"));
            for shown in [redactor.head(&text), redactor.tail(&text)] {
                prop_assert!(!shown.contains(|c: char| c.is_ascii_digit()), "{}", shown);
            }
        }
    }
}
