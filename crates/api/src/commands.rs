//! The shell commands that make a driver, and the image in which a driver can run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Verb, text::sha256_hex};

/// The kernel allows 128 KiB for one argument, and a character may take several bytes.
const MAX_COMMAND_LENGTH: usize = 32_768;
/// The reason in a node's report while it waits for a driver's root. It is not a failure.
pub const PULLING_ROOT: &str = "PullingRoot";

// This is a map and not a struct, because the API server would drop a misspelled field in silence.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(extend(
    "maxProperties" = 16,
    "additionalProperties" = {"type": "string", "minLength": 1, "maxLength": MAX_COMMAND_LENGTH},
))]
pub struct Commands(pub BTreeMap<String, String>);

impl Commands {
    pub fn get(&self, verb: Verb) -> Option<&str> {
        self.0.get(verb.name()).map(String::as_str)
    }

    pub fn has(&self, verb: Verb) -> bool {
        self.get(verb).is_some()
    }

    pub fn has_only(&self, verbs: &[Verb]) -> bool {
        (self.0.keys()).all(|name| verbs.iter().any(|verb| verb.name() == name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the commands are a whole driver, which needs no executable.
    pub fn are_a_driver(&self) -> bool {
        self.has(Verb::Mount) || self.has(Verb::Attach)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Root {
    /// The image. Each node's container runtime pulls it, unless the node has it already.
    #[schemars(length(min = 1, max = 1024), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[A-Za-z0-9][-A-Za-z0-9_.:/@+]*$') && !self.contains('://')",
        "message": "write the image as for a pod, such as registry.example/tools:1, with no spaces and no https://",
    }]))]
    pub image: String,
    /// An image pull secret in Flexor's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub pull_secret: Option<String>,
}

/// The name of the pod that makes a node's container runtime pull a revision's root.
pub fn root_pod_name(revision: &str, node: &str) -> String {
    format!("flexor-root-{revision}-{}", &sha256_hex(node)[..12])
}
