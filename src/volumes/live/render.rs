//! Renders templates of the form `{{ file "name" | filter }}`. Only substitution is supported,
//! because the agent processes a tenant's text as root.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    path::FilePath,
    payload::{File, Payload},
};
use crate::support::{abbreviate, percent_encode};

/// Templates and filters may read this many times the size cap. Filters can shrink a value, so a
/// limit on the output alone would not limit the work.
const WORK_FACTOR: usize = 4;
/// The input is limited because a filter can make it six times as large before the result is
/// compared with the size cap.
const MAX_FILTER_INPUT: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the template {file}, line {line}: {fault}")]
pub struct TemplateError {
    file: FilePath,
    line: usize,
    fault: Fault,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Fault {
    #[error("write {{{{ file \"name\" }}}} on one line, with any filters before the }}}}")]
    Syntax,
    #[error("a filter is unknown: use json, base64, urlquery or trim")]
    UnknownFilter,
    #[error(
        "it inserts {0}, which is not a file of this volume: add it to the sources, or correct the name"
    )]
    NoSuchFile(String),
    #[error("it inserts a template or a template's output: name a plain file")]
    Nested,
    #[error("json needs text, and the file is not UTF-8: put base64 before it")]
    NotText,
    #[error("the output is past the volume's size cap: insert less")]
    TooLarge,
    #[error("a filter is given more than 2 MiB: filter less")]
    FilterInput,
    #[error("its name without the suffix is empty, or is another file's: rename it")]
    OutputName,
}

pub struct Renderer<'a> {
    pub suffix: &'a str,
    pub size_cap: usize,
    /// The files that the volume holds now. A broken template keeps its previous output from here.
    pub last_good: &'a Payload,
    /// Whether a source's text is secret, including the file names that its templates mention.
    pub is_confidential: &'a dyn Fn(usize) -> bool,
}

impl Renderer<'_> {
    /// Replaces each template by its output.
    pub fn apply(&self, payload: &mut Payload) -> Vec<TemplateError> {
        let is_template = |path: &FilePath, file: &mut File| {
            !file.is_adopted && path.as_str().ends_with(self.suffix)
        };
        let templates: Payload = payload.extract_if(.., is_template).collect();
        let insertable = Insertable {
            files: payload,
            templates: &templates,
            suffix: self.suffix,
        };
        let mut allowance = Allowance {
            output: self.size_cap,
            work: self.size_cap.saturating_mul(WORK_FACTOR),
        };
        let (mut outputs, mut errors) = (Payload::new(), vec![]);
        for (path, template) in &templates {
            let stem = &path.as_str()[..path.as_str().len() - self.suffix.len()];
            let is_free = |name: &FilePath| {
                name.as_str() == stem
                    && insertable
                        .files
                        .get(name)
                        .is_none_or(|file| file.is_adopted)
            };
            let Some(name) = FilePath::new(stem).ok().filter(is_free) else {
                errors.push(TemplateError {
                    file: path.clone(),
                    line: 1,
                    fault: Fault::OutputName,
                });
                continue;
            };
            match render(&template.content, &insertable, &mut allowance) {
                Ok(content) => outputs.extend([(
                    name,
                    File {
                        content: content.into(),
                        ..template.clone()
                    },
                )]),
                Err((at, fault)) => {
                    let fault = match fault {
                        Fault::NoSuchFile(_) if (self.is_confidential)(template.source) => {
                            Fault::NoSuchFile("a name".into())
                        }
                        fault => fault,
                    };
                    let line = 1 + template.content[..at]
                        .iter()
                        .filter(|byte| **byte == b'\n')
                        .count();
                    errors.push(TemplateError {
                        file: path.clone(),
                        line,
                        fault,
                    });
                    outputs.extend(self.last_good.get(&name).map(|file| (name, file.clone())));
                }
            }
        }
        payload.append(&mut outputs);
        errors
    }
}

struct Insertable<'a> {
    files: &'a Payload,
    templates: &'a Payload,
    suffix: &'a str,
}

impl Insertable<'_> {
    fn get(&self, name: &[u8]) -> Result<&[u8], Fault> {
        let name = String::from_utf8_lossy(name);
        let missing = || Fault::NoSuchFile(format!("{:?}", abbreviate(&name, 100)));
        let path = FilePath::new(&name).map_err(|_| missing())?;
        if self.templates.contains_key(&path)
            || self
                .templates
                .contains_key(&*format!("{}{}", path.as_str(), self.suffix))
        {
            return Err(Fault::Nested);
        }
        self.files
            .get(&path)
            .map(|file| &*file.content)
            .ok_or_else(missing)
    }
}

struct Allowance {
    output: usize,
    work: usize,
}

fn spend(allowance: &mut usize, bytes: usize) -> Result<(), Fault> {
    *allowance = allowance.checked_sub(bytes).ok_or(Fault::TooLarge)?;
    Ok(())
}

/// Renders one template. An error includes its byte offset in the template.
fn render(
    template: &[u8],
    insertable: &Insertable,
    allowance: &mut Allowance,
) -> Result<Vec<u8>, (usize, Fault)> {
    spend(&mut allowance.work, template.len()).map_err(|fault| (0, fault))?;
    let (mut output, mut rest) = (Vec::new(), template);
    while !rest.is_empty() {
        let at = template.len() - rest.len();
        match arguments(rest).map_err(|fault| (at, fault))? {
            Some(arguments) => {
                let (value, after) =
                    substitute(arguments, insertable, allowance).map_err(|fault| (at, fault))?;
                output.extend_from_slice(&value);
                rest = after;
            }
            None => {
                let (literal, after) =
                    rest.split_at(1 + rest[1..].iter().take_while(|byte| **byte != b'{').count());
                spend(&mut allowance.output, literal.len()).map_err(|fault| (at, fault))?;
                output.extend_from_slice(literal);
                rest = after;
            }
        }
    }
    output.shrink_to_fit();
    Ok(output)
}

/// Returns the text after `{{ file`, if `text` begins with a substitution. Other tools' syntax,
/// such as `{{ file }}`, `{{ file.name }}` and `{{ filename }}`, is not a substitution. Text that
/// can only be a mistyped Flexor substitution is an error.
fn arguments(text: &[u8]) -> Result<Option<&[u8]>, Fault> {
    let Some(inside) = text.strip_prefix(b"{{") else {
        return Ok(None);
    };
    let trimming = inside.strip_prefix(b"-");
    let Some(after) = trimming
        .unwrap_or(inside)
        .trim_ascii_start()
        .strip_prefix(b"file")
    else {
        return Ok(None);
    };
    let arguments = after.trim_ascii_start();
    let (word, after_word) = word(arguments);
    let is_unquoted = arguments.len() < after.len()
        && !word.is_empty()
        && matches!(after_word, [b'}' | b'|', ..]);
    match arguments {
        [b'"' | b'\'' | b'`', ..] if trimming.is_none() => Ok(Some(arguments)),
        [b'"' | b'\'' | b'`', ..] | [b'\\', b'"', ..] => Err(Fault::Syntax),
        _ if is_unquoted || arguments.starts_with("“".as_bytes()) => Err(Fault::Syntax),
        _ => Ok(None),
    }
}

/// Returns the first word, and the rest of the text without its leading whitespace.
fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let length = text
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"._-/".contains(byte))
        .count();
    (&text[..length], text[length..].trim_ascii_start())
}

/// Returns the value, and the text after the closing braces.
fn substitute<'a, 'b>(
    text: &'a [u8],
    insertable: &'b Insertable,
    allowance: &mut Allowance,
) -> Result<(Cow<'b, [u8]>, &'a [u8]), Fault> {
    let (quote, text) = text.split_first().ok_or(Fault::Syntax)?;
    let end = text
        .iter()
        .position(|byte| byte == quote || *byte == b'\n')
        .filter(|end| text[*end] == *quote);
    let (name, rest) = text.split_at(end.ok_or(Fault::Syntax)?);
    let (mut filters, mut rest) = (vec![], rest[1..].trim_ascii_start());
    while let Some(piped) = rest.strip_prefix(b"|") {
        let (filter, after) = word(piped.trim_ascii_start());
        filters.push(filter);
        rest = after;
    }
    let rest = rest.strip_prefix(b"}}").ok_or(Fault::Syntax)?;
    let mut value = Cow::Borrowed(insertable.get(name)?);
    for filter in filters {
        spend(&mut allowance.work, value.len())?;
        if value.len() > MAX_FILTER_INPUT {
            return Err(Fault::FilterInput);
        }
        value = Cow::Owned(match filter {
            b"trim" => value.trim_ascii().to_vec(),
            b"base64" => BASE64_STANDARD.encode(&value).into_bytes(),
            b"urlquery" => percent_encode(&value).into_bytes(),
            b"json" => serde_json::Value::from(str::from_utf8(&value).map_err(|_| Fault::NotText)?)
                .to_string()
                .into_bytes(),
            _ => return Err(Fault::UnknownFilter),
        });
        if value.len() > allowance.output {
            return Err(Fault::TooLarge);
        }
    }
    spend(&mut allowance.output, value.len())?;
    Ok((value, rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::payload, *};

    fn run(
        template: &str,
        value: &str,
        is_confidential: bool,
    ) -> (Option<String>, Vec<TemplateError>) {
        let mut files = payload::of(&[
            ("out.tmpl", template),
            ("dir/pw", value),
            ("other.tmpl", ""),
        ]);
        let last_good = payload::of(&[("out", "last good")]);
        let renderer = Renderer {
            suffix: ".tmpl",
            size_cap: 1000,
            last_good: &last_good,
            is_confidential: &|_| is_confidential,
        };
        let errors = renderer.apply(&mut files);
        assert!(!files.contains_key("out.tmpl"));
        (
            files
                .get("out")
                .map(|file| String::from_utf8_lossy(&file.content).into_owned()),
            errors,
        )
    }

    #[test]
    fn files_are_inserted_through_filters() {
        for (template, expected) in [
            (r#"a{{ file "dir/pw" }}b"#, "a p\"&w \nb"),
            (r#"{{file"./dir/pw"|trim|json}}"#, r#""p\"&w""#),
            ("{{ file 'dir/pw' | urlquery }}", "%20p%22%26w%20%0A"),
            ("{{{ file `dir/pw` | trim | base64 }}}", "{cCImdw==}"),
        ] {
            assert_eq!(run(template, " p\"&w \n", false).0.unwrap(), expected);
        }
    }

    #[test]
    fn other_tools_braces_are_left_alone() {
        let text = "{{ .Values.x }} {{ file }} {{ file.name }} {{ filename \"x\" }} {{ file | upper }} {{ file if a else b }} {{";
        let (output, errors) = run(text, "", false);
        assert_eq!((output.unwrap().as_str(), errors.len()), (text, 0));
    }

    #[test]
    fn a_broken_template_names_its_line_and_keeps_its_output() {
        for (action, fault) in [
            (r#"{{ file "dir/pw" }"#, Fault::Syntax),
            ("{{ file \"dir/pw }}\n\"", Fault::Syntax),
            ("{{ file dir/pw }}", Fault::Syntax),
            (r#"{{- file "dir/pw" }}"#, Fault::Syntax),
            (r#"{{ file "dir/pw" | upper }}"#, Fault::UnknownFilter),
            (r#"{{ file "../x" }}"#, Fault::NoSuchFile("\"../x\"".into())),
            (r#"{{ file "other" }}"#, Fault::Nested),
            (
                &format!(r#"{{{{ file "dir/pw" {} }}}}"#, "| base64".repeat(99)),
                Fault::TooLarge,
            ),
            (
                &format!(r#"{{{{ file "dir/pw" {} }}}}"#, "|trim".repeat(700)),
                Fault::TooLarge,
            ),
            (&r#"{{ file "dir/pw" }}"#.repeat(200), Fault::TooLarge),
        ] {
            let (output, errors) = run(&format!("one\ntwo {action}"), "hunter2", false);
            assert_eq!(
                (output.unwrap().as_str(), errors[0].line, &errors[0].fault),
                ("last good", 2, &fault)
            );
        }
    }

    #[test]
    fn literal_text_counts_against_the_size_cap() {
        let text = "x".repeat(300);
        let names: Vec<String> = (0..400).map(|n| format!("{n}.tmpl")).collect();
        let mut files = payload::of(
            &names
                .iter()
                .map(|name| (&**name, &*text))
                .collect::<Vec<_>>(),
        );
        let renderer = Renderer {
            suffix: ".tmpl",
            size_cap: 1000,
            last_good: &Payload::new(),
            is_confidential: &|_| false,
        };
        let errors = renderer.apply(&mut files);
        assert_eq!(
            (files.len(), errors.len(), &errors[0].fault),
            (3, 397, &Fault::TooLarge)
        );
    }

    #[test]
    fn nothing_is_quoted_from_a_secret_template() {
        assert!(
            !run(r#"{{ file "hunter2" }}"#, "", true).1[0]
                .to_string()
                .contains("hunter2")
        );
    }

    proptest! {
        #![proptest_config(crate::support::seeded(2000))]
        #[test]
        fn an_inserted_value_is_never_rendered(value in r#"(\{\{|\}\}| |file|"|dir/pw|\||x){0,12}"#) {
            prop_assert_eq!(run(r#"{{ file "dir/pw" }}"#, &value, false).0.unwrap(), value);
        }

        #[test]
        fn any_text_renders_or_keeps_the_last_output(text in r#"(\{\{|\}\}| |\n|-|file|"|"dir/pw"|\||json|é){0,12}"#) {
            let (output, errors) = run(&text, "hunter2", false);
            prop_assert_eq!(output.unwrap() == "last good", !errors.is_empty());
            prop_assert!(errors.iter().all(|error| !error.to_string().contains("hunter2")));
        }
    }
}
