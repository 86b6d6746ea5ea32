//! This file reads the parameters of a StorageClass. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{
    DRIVER_ATTRIBUTE, InvalidKeepSeconds, InvalidPause, KEEP_DELETED, MAX_OPTION_BYTES, MAX_PAUSE,
    SecretName, keep_seconds, option_bytes, pause_seconds,
};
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
const CLAIM_NAMESPACE: &str = "${pvc.metadata.namespace}";
const CLAIM_NAME: &str = "${pvc.metadata.name}";

#[derive(Debug, thiserror::Error)]
pub enum ParameterError {
    #[error(
        "the parameter {0:?} is reserved and unknown: remove it, or use one of {DRIVER_ATTRIBUTE}, {TOPOLOGY_KEY}, \
         {KEEP_DELETED}, {MAX_PAUSE}, flexor.dev/assume-blank, flexor.dev/ignore-fs-group, flexor.dev/refresh-seconds, {PREFIX}fstype, \
         and the -secret-name and -secret-namespace of {PREFIX}provisioner, node-publish and node-stage"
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
    #[error(
        "the parameter {0:?} has a template that Flexor does not expand: use only {CLAIM_NAMESPACE} and {CLAIM_NAME}. A \
         ready-made driver puts a folder with the volume's name beneath its path"
    )]
    Template(String),
    #[error(
        "the parameter {0:?} would get a name that looks like a volume's, and could lead into that volume: give the claim another name"
    )]
    VolumeLikeName(String),
    #[error("the parameters and mountOptions take more than 8 KiB: put large values in a Secret")]
    TooLarge,
    #[error(transparent)]
    Keep(#[from] InvalidKeepSeconds),
    #[error(transparent)]
    Pause(#[from] InvalidPause),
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
    pub keep_seconds: Option<u32>,
    pub pause_seconds: Option<u32>,
    pub provisioner_secret: Option<SecretName>,
    pub publish_secret: Option<SecretName>,
    pub stage_secret: Option<SecretName>,
}

impl Parameters {
    pub fn read(
        mut attributes: BTreeMap<String, String>,
        mount_options: &[String],
        claim: &Claim,
        volume: &str,
    ) -> Result<Self, ParameterError> {
        for (key, value) in attributes.iter_mut().filter(|(key, _)| !key.contains('/')) {
            *value = expand_option(key, value, claim)?;
        }
        if option_bytes(&attributes) + mount_options.join(",").len() > MAX_OPTION_BYTES {
            return Err(ParameterError::TooLarge);
        }
        let mut take = |key: &str| attributes.remove(key).map(|value| value.trim().to_owned());
        let (fs_type, topology_key) = (take(&format!("{PREFIX}fstype")), take(TOPOLOGY_KEY));
        let keep_seconds = take(KEEP_DELETED)
            .map(|text| keep_seconds(&text))
            .transpose()?;
        let pause_seconds = take(MAX_PAUSE)
            .map(|text| pause_seconds(&text))
            .transpose()?;
        let mut secret = |purpose| match ["namespace", "name"]
            .map(|part| take(&format!("{PREFIX}{purpose}-secret-{part}")))
        {
            [None, None] => Ok(None),
            [Some(namespace), Some(name)] => {
                secret_name(&namespace, &name, claim, volume).map(Some)
            }
            _ => Err(ParameterError::HalfASecret(purpose)),
        };
        let (provisioner_secret, publish_secret, stage_secret) = (
            secret("provisioner")?,
            secret("node-publish")?,
            secret("node-stage")?,
        );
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
            keep_seconds,
            pause_seconds,
            provisioner_secret,
            publish_secret,
            stage_secret,
        })
    }
}

/// The PersistentVolume keeps the result, so its data stays in place if it is bound to another claim.
fn expand_option(key: &str, template: &str, claim: &Claim) -> Result<String, ParameterError> {
    let value = (template.replace(CLAIM_NAMESPACE, &claim.namespace().unwrap_or_default()))
        .replace(CLAIM_NAME, &claim.name_any());
    if count_volume_names(&value) > count_volume_names(template) {
        return Err(ParameterError::VolumeLikeName(key.to_owned()));
    }
    // These begin the variables of csi-driver-nfs and of local-path-provisioner. Any other text is the driver's.
    let compact = value.replace([' ', '-'], "").to_lowercase();
    match ["${pv.", "${pvc.", "${.pv", "{{.pv"]
        .iter()
        .any(|start| compact.contains(start))
    {
        true => Err(ParameterError::Template(key.to_owned())),
        false => Ok(value),
    }
}

/// Another class may keep its volumes in the parent folder, and their pods choose what is in those.
fn count_volume_names(path: &str) -> usize {
    let uids =
        (path.match_indices("pvc-")).filter_map(|(at, start)| path[at + start.len()..].get(..36));
    uids.filter(|uid| {
        uid.bytes()
            .all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    })
    .count()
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
        given["path"] = "/${pvc.metadata.namespace}/${pvc.metadata.name}/${HOME}{{.a}}".into();
        let found = read(given, "x").unwrap();
        assert_eq!(
            json!(found.attributes),
            json!({DRIVER_ATTRIBUTE: "a/b", "path": "/shop/data/${HOME}{{.a}}"})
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
            (json!({KEEP_DELETED: "1h"}), "a whole number of seconds"),
            (secret("a", "Login"), "cannot be a Secret's name"),
            (
                json!({"path": "/data/{{ .PVC.Namespace }}"}),
                "does not expand",
            ),
            (json!({"subDir": "${pv.metadata.name}"}), "does not expand"),
            (json!({"subDir": "${.PVC.name}"}), "does not expand"),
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

    #[test]
    fn a_claims_name_cannot_lead_into_another_volume() {
        let expand = |before: &str, name: &str| {
            let claim = from_value(json!({"metadata": {"name": name}})).unwrap();
            expand_option("path", &format!("{before}{CLAIM_NAME}"), &claim)
        };
        let uid = "0b1c2d3e-0000-4000-8000-000000000000";
        assert!(
            expand("/", &format!("archived-pvc-{uid}-x1")).is_err()
                && expand("/pvc-", uid).is_err()
        );
        assert_eq!(expand("/", "pvc-data").unwrap(), "/pvc-data");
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
