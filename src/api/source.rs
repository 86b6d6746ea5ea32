use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.script), has(self.configMap)].filter(set, set).size() == 1",
    "message": "set exactly one of source.script and source.configMap",
}]))]
pub struct Source {
    /// The executable as text, beginning with its #! line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "size(self) > 0",
        "message": "the script is empty: write the driver here, beginning with a line such as #!/bin/sh",
    }]))]
    pub script: Option<String>,
    /// A key of a ConfigMap in Flexor's namespace, text or binary. An edit to it is a new revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<ConfigMapSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigMapSource {
    /// The ConfigMap's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The key that holds the executable. Absent: the only key, else the one named as the driver's file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The SHA-256 of the executable, in hex. Other content is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[0-9a-fA-F]{64}$')",
        "message": "write the 64 hex digits that sha256sum prints, with no prefix",
    }]))]
    pub sha256: Option<String>,
}
