//! The sources from which a driver's executable and its extra files can come.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.script), has(self.configMap), has(self.http), has(self.image), has(self.preinstalled)]\
             .filter(set, set).size() <= 1",
    "message": "set exactly one of script, configMap, http, image and preinstalled",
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
    /// Downloads, of which each node takes the one for its architecture.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 8))]
    pub http: Option<Vec<HttpSource>>,
    /// A file of an OCI image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageSource>,
    /// Something else puts the driver in the kubelet's plugin folder. Flexor probes and serves it, follows its
    /// changes, and never touches it. Write {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preinstalled: Option<Preinstalled>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Preinstalled {}

/// A file that is put beside the driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.source.preinstalled)",
    "message": "a file cannot be preinstalled: list a command that the node has under requires",
}, {
    "rule": "has(self.source.script) || has(self.source.configMap) || has(self.source.http) || has(self.source.image) \
             || has(self.source.preinstalled)",
    "message": "in a file's source, set exactly one of script, configMap, http and image",
}]))]
pub struct ExtraFile {
    /// The file's name, such as jq.
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[A-Za-z0-9_][-A-Za-z0-9_.+]*$')",
        "message": "write a plain file name, with no slash and no leading dot or dash",
    }]))]
    pub name: String,
    /// Where it comes from. Set exactly one field.
    pub source: Source,
}

/// One download.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HttpSource {
    /// The nodes' architecture, such as amd64 or arm64. A download without this field is for all architectures that
    /// have no download of their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arch: Option<String>,
    /// An http or https URL.
    #[schemars(length(max = 2048), extend("x-kubernetes-validations" = [{
        "rule": "self.startsWith('https://') || self.startsWith('http://')",
        "message": "write a URL that begins with https:// or http://",
    }]))]
    pub url: String,
    /// The SHA-256 of the download, in hex. Other content is refused.
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = sha256_rule()))]
    pub sha256: String,
    /// The file to take, when the download is a zip or a tar archive. A tar archive, or the file alone, may be
    /// compressed with gzip, xz or zstd.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageSource {
    /// The image. A tag is resolved once, and stays at that digest for as long as the spec has it.
    #[schemars(length(min = 1, max = 1024))]
    pub reference: String,
    /// The file's path in the image.
    #[schemars(length(min = 1, max = 4096))]
    pub path: String,
    /// A kubernetes.io/dockerconfigjson Secret in Flexor's namespace. A Role must let the ServiceAccounts
    /// flexor-agent and flexor-controller get it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub pull_secret: Option<String>,
    /// Registries to try first, in order: a host, or a URL, either with an optional path that comes before the
    /// repository.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub mirrors: Vec<String>,
    /// More certificate authorities to trust, as PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// Whether the registry in reference speaks HTTP without TLS. For a mirror, write http:// instead.
    #[serde(
        rename = "plainHTTP",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub plain_http: bool,
}

fn sha256_rule() -> serde_json::Value {
    serde_json::json!([{
        "rule": "self.matches('^[0-9a-fA-F]{64}$')",
        "message": "write the 64 hex digits that sha256sum prints, with no prefix",
    }])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigMapSource {
    /// The ConfigMap's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The key that holds the executable. By default it is the only key, or else the key with the name of the
    /// driver's file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The SHA-256 of the executable, in hex. Other content is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = sha256_rule()))]
    pub sha256: Option<String>,
}
