//! This file reads the parameters of a StorageClass. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{DRIVER_ATTRIBUTE, MAX_OPTION_BYTES, SecretName, option_bytes};
use kube::ResourceExt;

use crate::{
    controller::objects::claim::Claim,
    protocol::{
        commands::option_variables,
        options::{self, OptionsError},
    },
};

pub const TOPOLOGY_KEY: &str = "flexor.dev/topology-key";
const PREFIX: &str = "csi.storage.k8s.io/";

#[derive(Debug, thiserror::Error)]
pub enum ParameterError {
    #[error(
        "the parameter {0:?} is reserved and unknown: remove it, or use one of {DRIVER_ATTRIBUTE}, {TOPOLOGY_KEY}, \
         flexor.dev/assume-blank, flexor.dev/refresh-seconds, {PREFIX}fstype, \
         {PREFIX}provisioner-secret-name and -namespace, and {PREFIX}node-publish-secret-name and -namespace"
    )]
    Unknown(String),
    #[error(
        "{PREFIX}{0}-secret-name and {PREFIX}{0}-secret-namespace go together: set both, or neither"
    )]
    HalfASecret(&'static str),
    #[error(
        "{0:?} has a variable that is unknown or has no value: a Secret's namespace may use ${{pv.name}} and \
         ${{pvc.namespace}}, and its name also ${{pvc.name}} and ${{pvc.annotations['KEY']}}"
    )]
    Variable(String),
    #[error(
        "{0:?} cannot be a Secret's name or namespace: write lower-case letters, digits, '-' and '.'"
    )]
    SecretName(String),
    #[error("the parameters and mountOptions take more than 8 KiB: put large values in a Secret")]
    TooLarge,
    #[error("{0}")]
    Invalid(String),
}

/// What a class's parameters mean for one volume.
#[derive(Debug)]
pub struct Parameters {
    /// The volume's attributes, which include the driver's name.
    pub attributes: BTreeMap<String, String>,
    pub fs_type: Option<String>,
    /// An empty key stands for no topology.
    pub topology_key: Option<String>,
    pub provisioner_secret: Option<SecretName>,
    pub publish_secret: Option<SecretName>,
}

impl Parameters {
    pub fn read(
        mut attributes: BTreeMap<String, String>,
        mount_options: &[String],
        claim: &Claim,
        volume: &str,
    ) -> Result<Self, ParameterError> {
        if option_bytes(&attributes) + mount_options.join(",").len() > MAX_OPTION_BYTES {
            return Err(ParameterError::TooLarge);
        }
        let mut take = |key: &str| attributes.remove(key).map(|value| value.trim().to_owned());
        let (fs_type, topology_key) = (take(&format!("{PREFIX}fstype")), take(TOPOLOGY_KEY));
        let mut secret = |purpose| match ["namespace", "name"]
            .map(|part| take(&format!("{PREFIX}{purpose}-secret-{part}")))
        {
            [None, None] => Ok(None),
            [Some(namespace), Some(name)] => {
                secret_name(&namespace, &name, claim, volume).map(Some)
            }
            _ => Err(ParameterError::HalfASecret(purpose)),
        };
        let (provisioner_secret, publish_secret) =
            (secret("provisioner")?, secret("node-publish")?);
        let parsed =
            options::parse_attributes(attributes.clone()).map_err(|error| match error {
                OptionsError::Reserved(key) => ParameterError::Unknown(key),
                other => ParameterError::Invalid(other.to_string()),
            })?;
        // With options that a command cannot be given, `delete` could never clean up.
        option_variables(&parsed.options)
            .map_err(|fault| ParameterError::Invalid(format!("provision {fault}")))?;
        Ok(Self {
            attributes,
            fs_type: fs_type.filter(|name| !name.is_empty()),
            topology_key,
            provisioner_secret,
            publish_secret,
        })
    }
}

pub fn secret_name(
    namespace: &str,
    name: &str,
    claim: &Claim,
    volume: &str,
) -> Result<SecretName, ParameterError> {
    // The claim's author must not choose the namespace.
    let for_namespace = |variable: &str| match variable {
        "pv.name" => Some(volume.to_owned()),
        "pvc.namespace" => claim.namespace(),
        _ => None,
    };
    let for_name = |variable: &str| match variable.strip_prefix("pvc.annotations['") {
        Some(rest) => claim.annotations().get(rest.strip_suffix("']")?).cloned(),
        None if variable == "pvc.name" => Some(claim.name_any()),
        None => for_namespace(variable),
    };
    Ok(SecretName {
        namespace: expand(namespace, for_namespace)?,
        name: expand(name, for_name)?,
    })
}

/// Replaces each `${variable}`. The result becomes part of a URL, so it has to be an object's name.
fn expand(
    template: &str,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<String, ParameterError> {
    let mut parts = template.split("${");
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let replaced =
            (part.split_once('}')).and_then(|(variable, rest)| Some(value_of(variable)? + rest));
        name += &replaced.ok_or_else(|| ParameterError::Variable(template.to_owned()))?;
    }
    let is_label = |label: &str| {
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(is_allowed)
    };
    match name.len() <= 253 && name.split('.').all(is_label) {
        true => Ok(name),
        false => Err(ParameterError::SecretName(name)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read(mut parameters: Value, annotation: &str) -> Result<Parameters, String> {
        parameters[DRIVER_ATTRIBUTE] = "a/b".into();
        let claim = json!({"metadata": {"namespace": "shop", "name": "data", "annotations": {"a/key": annotation}}});
        Parameters::read(
            from_value(parameters).unwrap(),
            &[],
            &from_value(claim).unwrap(),
            "pvc-1",
        )
        .map_err(|error| error.to_string())
    }

    fn secret(namespace: &str, name: &str) -> Value {
        json!({
            "csi.storage.k8s.io/provisioner-secret-namespace": namespace,
            "csi.storage.k8s.io/provisioner-secret-name": name,
        })
    }

    #[test]
    fn known_parameters_are_taken_out_and_the_rest_are_options() {
        let mut given = secret(
            "${pvc.namespace}",
            " ${pvc.name}-${pv.name}.${pvc.annotations['a/key']}",
        );
        given["csi.storage.k8s.io/fstype"] = "xfs".into();
        given[TOPOLOGY_KEY] = "".into();
        given["path"] = "${pvc.name}".into();
        let found = read(given, "x").unwrap();
        assert_eq!(
            json!(found.attributes),
            json!({DRIVER_ATTRIBUTE: "a/b", "path": "${pvc.name}"})
        );
        assert_eq!(
            json!(found.provisioner_secret),
            json!({"namespace": "shop", "name": "data-pvc-1.x"})
        );
        assert_eq!(
            (found.fs_type.unwrap(), found.topology_key.unwrap()),
            ("xfs".into(), String::new())
        );
    }

    #[test]
    fn each_bad_parameter_is_named() {
        for (parameters, expected) in [
            (
                json!({"csi.storage.k8s.io/fsType": "xfs"}),
                "csi.storage.k8s.io/fstype",
            ),
            (
                json!({"flexor.dev/topologyKey": "a"}),
                "flexor.dev/topology-key",
            ),
            (
                json!({"csi.storage.k8s.io/node-publish-secret-name": "a"}),
                "set both",
            ),
            (secret("${pvc.name}", "a"), "variable that is unknown"),
            (secret("a", "${pvc.annotations['absent']}"), "has no value"),
            (secret("a", "${pv.name"), "variable that is unknown"),
            (secret("a", "Login"), "cannot be a Secret's name"),
            (json!({"a.b": "", "a-b": ""}), "would both be the variable"),
            (
                json!({"flexor.dev/assume-blank": "yes"}),
                "write \"true\" or \"false\"",
            ),
            (json!({"a": "x".repeat(MAX_OPTION_BYTES)}), "8 KiB"),
        ] {
            let error = read(parameters, "").unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::support::seeded(512))]

        #[test]
        fn an_annotation_gives_a_plain_name_or_an_error(annotation in "[a./?%$-]{0,5}|\\$\\{pv\\.name\\}") {
            if let Ok(found) = read(secret("a", "${pvc.annotations['a/key']}"), &annotation) {
                let name = found.provisioner_secret.unwrap().name;
                prop_assert!(name == annotation && name.starts_with('a') && !name.contains(['/', '?', '%', '$']));
            }
        }
    }
}
