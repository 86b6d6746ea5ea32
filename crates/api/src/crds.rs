//! Generates the CustomResourceDefinitions from the Rust types.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{FlexAnswer, FlexDriver, FlexNode, FlexQuery, FlexTask, FlexUse, rules::rules};

/// The CustomResourceDefinitions, as they are shipped.
pub fn definitions() -> Result<Vec<Value>, serde_json::Error> {
    let mut driver = serde_json::to_value(FlexDriver::crd())?;
    driver["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] = json!([{
        "rule": "size(self.metadata.name) <= 63",
        "message": "metadata.name must be at most 63 characters, since it becomes part of a label: shorten it",
    }]);
    driver["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["x-kubernetes-validations"] =
        rules()
            .into_iter()
            .map(|rule| json!({"rule": rule.cel, "message": rule.message}))
            .collect();
    let [answer, node, query, task, used] = [
        FlexAnswer::crd(),
        FlexNode::crd(),
        FlexQuery::crd(),
        FlexTask::crd(),
        FlexUse::crd(),
    ]
    .map(serde_json::to_value);
    let mut definitions = vec![answer?, driver, node?, query?, task?, used?];
    for definition in &mut definitions {
        unwrap_descriptions(definition);
        // Pruning a definition would delete every driver with it.
        definition["metadata"]["annotations"] = json!({
            "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            "helm.sh/resource-policy": "keep",
            "kustomize.toolkit.fluxcd.io/prune": "disabled",
        });
    }
    Ok(definitions)
}

/// Removes the line breaks that descriptions inherit from doc comments. `kubectl explain` would
/// wrap those lines a second time.
fn unwrap_descriptions(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                match field {
                    Value::String(text) if key == "description" => *text = text.replace('\n', " "),
                    _ => unwrap_descriptions(field),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(unwrap_descriptions),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undocumented(schema: &Value, path: &str, found: &mut Vec<String>) {
        let schema = schema.get("items").unwrap_or(schema);
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["description"].as_str().is_none_or(str::is_empty) {
                found.push(path.clone());
            }
            undocumented(field, &path, found);
        }
    }

    #[test]
    fn every_field_is_documented() {
        let mut found = vec![];
        for crd in definitions().unwrap() {
            undocumented(
                &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
                "",
                &mut found,
            );
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
