//! Generates the field reference from the CRDs, and checks that the page is current.

use std::fmt::Write;

use serde_json::Value;

const PAGE: &str = "docs/reference/fields.md";
const KINDS: [&str; 2] = ["FlexDriver", "FlexNode"];
const INTRODUCTION: &str = "# Fields

`just crds` generates this page from the CRDs, so do not edit it. All kinds are in `flexor.dev/v1alpha1`, and none has a namespace.
You write only a FlexDriver's `spec`. Flexor writes everything else. For its internal kinds, such as FlexTask, use `kubectl explain`.
";

/// Returns a table row for each field beneath `schema`. An object whose fields are in `seen` gets no rows again.
fn rows(schema: &Value, path: &str, seen: &mut Vec<(Vec<String>, String)>) -> String {
    let mut text = String::new();
    let mut fields = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
    // Lists come last, so that `source` has its rows and `files[].source` refers to them.
    fields.sort_by_key(|(_, field)| field["type"] == "array");
    for (name, field) in fields {
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|names| names.contains(&name.as_str().into()));
        let default = match &field["default"] {
            Value::Null if is_required => "Required".to_owned(),
            Value::Null => String::new(),
            Value::String(text) => format!("`{text}`"),
            other => format!("`{other}`"),
        };
        let own = format!("{path}{name}");
        let (inner, prefix) = match field.get("items") {
            Some(items) => (items, format!("{own}[].")),
            None => (field, format!("{own}.")),
        };
        let names = inner["properties"].as_object().into_iter().flatten();
        let names = Vec::from_iter(names.map(|(name, _)| name.clone()));
        let mut meaning = escape(field["description"].as_str().unwrap());
        let mut inner_rows = String::new();
        match seen.iter().find(|(other, _)| *other == names) {
            _ if names.is_empty() => {}
            _ if names.iter().any(|name| name == "matchLabels") => {
                meaning += " It has `matchLabels` and `matchExpressions`, as in Kubernetes.";
            }
            Some((_, first)) => write!(meaning, " It has the same fields as `{first}`.").unwrap(),
            None => {
                seen.push((names, own.clone()));
                inner_rows = rows(inner, &prefix, seen);
            }
        }
        let kind = kind(field);
        writeln!(text, "| `{own}` | {kind} | {default} | {meaning} |").unwrap();
        text += &inner_rows;
    }
    text
}

fn kind(field: &Value) -> String {
    match field["type"].as_str() {
        None => "integer or string".to_owned(),
        Some("array") => format!("list of {}s", kind(&field["items"])),
        Some("object") if field["additionalProperties"].is_object() => "map".to_owned(),
        Some(other) => other.to_owned(),
    }
}

fn escape(text: &str) -> String {
    text.replace('*', "\\*").replace('|', "\\|")
}

fn generate() -> String {
    let (definitions, mut page) = (flexor_api::definitions().unwrap(), INTRODUCTION.to_owned());
    for kind in KINDS {
        let is_own = |definition: &&Value| definition["spec"]["names"]["kind"] == kind;
        let definition = definitions.iter().find(is_own).unwrap();
        let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        let description = schema["description"].as_str().unwrap();
        writeln!(page, "\n## {kind}\n\n{description}").unwrap();
        for (part, fields) in schema["properties"].as_object().unwrap() {
            let header =
                format!("| Field of `{part}` | Type | Default | Meaning |\n|---|---|---|---|");
            write!(page, "\n{header}\n{}", rows(fields, "", &mut vec![])).unwrap();
        }
    }
    page
}

#[test]
fn the_field_reference_matches_the_crds() {
    let page = generate();
    if std::env::var_os("FLEXOR_WRITE_DOCS").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(super::read(PAGE) == page, "run `just crds`");
}
