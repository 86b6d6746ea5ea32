//! Builds the environment variables of a command. A volume's author decides only the values, and the
//! names that follow `OPT_`.

use std::collections::BTreeMap;

use flexor_api::LAST_NODE_OPTION;

use crate::{
    protocol::{
        call::Fault,
        options::{MountContext, option_variable},
    },
    state::volume::{CommandInputs, VolumeSpec},
};

pub type Map = BTreeMap<String, String>;

/// Every command has these, even if they are empty. `FLEXOR_VOLUME`, `FLEXOR_DIR` and `FLEXOR_STATE` are
/// not among them: a command builds paths from those, and `sh -u` must stop it where they do not apply.
const ALWAYS_SET: [&str; 12] = [
    "CLAIM",
    "DEVICE",
    "FS_GROUP",
    "FS_TYPE",
    "LAST_NODE",
    "MOUNT_OPTIONS",
    "NAMESPACE",
    "NODE",
    "POD",
    "REFRESH_SECONDS",
    "SECRET_NAMESPACE",
    "SIZE",
];

pub fn set(variables: &mut Map, name: &str, value: impl ToString) {
    variables.insert(format!("FLEXOR_{name}"), value.to_string());
}

pub fn of_node(node: &str) -> Map {
    let mut variables = Map::new();
    ALWAYS_SET
        .iter()
        .for_each(|name| set(&mut variables, name, ""));
    set(&mut variables, "READ_ONLY", false);
    set(&mut variables, "NODE", node);
    variables
}

pub fn of_volume(
    volume: &VolumeSpec,
    inputs: Option<&CommandInputs>,
    node: &str,
) -> Result<Map, Fault> {
    let mut variables = of_node(node);
    variables.append(&mut of_options(&volume.options)?);
    let mut set = |name, value: &str| set(&mut variables, name, value);
    // A volume that a FlexVolume revision set up has no inputs, and that revision knew it by its name.
    set(
        "VOLUME",
        inputs.map_or(&volume.name, |inputs| &inputs.volume),
    );
    set("VOLUME_NAME", &volume.name);
    set("NAMESPACE", volume.namespace.as_deref().unwrap_or_default());
    set("FS_TYPE", &volume.fs_type);
    set("READ_ONLY", &volume.read_only.to_string());
    set(
        "LAST_NODE",
        volume
            .options
            .get(LAST_NODE_OPTION)
            .map_or("", String::as_str),
    );
    if let Some(inputs) = inputs {
        set("CLAIM", &inputs.claim);
        if let Some(seconds) = inputs.refresh_seconds {
            set("REFRESH_SECONDS", &seconds.to_string());
        }
        set(
            "SECRET_NAMESPACE",
            inputs.secret_namespace.as_deref().unwrap_or_default(),
        );
        let flags = inputs.mount_options.split(',').map(str::trim);
        set(
            "MOUNT_OPTIONS",
            &Vec::from_iter(flags.filter(|flag| !flag.is_empty())).join(","),
        );
        set(
            "SIZE",
            &inputs
                .bytes
                .map(|bytes| bytes.to_string())
                .unwrap_or_default(),
        );
    }
    Ok(variables)
}

pub fn add_pod(variables: &mut Map, context: &MountContext) {
    set(variables, "POD", &context.pod.name);
    context
        .fs_group
        .iter()
        .for_each(|group| set(variables, "FS_GROUP", group));
}

pub fn of_options(options: &Map) -> Result<Map, Fault> {
    let (mut variables, mut keys) = (Map::new(), BTreeMap::new());
    for (key, value) in options.iter().filter(|(key, _)| *key != LAST_NODE_OPTION) {
        let name = option_variable(key);
        if let Some(other) = keys.insert(name.clone(), key) {
            return Err(Fault::BadOptions(format!(
                "the options {other:?} and {key:?} would both be the variable {name}: remove or rename one"
            )));
        }
        if value.contains('\0') {
            return Err(Fault::BadOptions(format!(
                "the option {key:?} has a NUL character, which no variable can hold: remove that"
            )));
        }
        variables.insert(name, value.clone());
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn options_that_would_share_a_variable_or_hold_a_nul_are_refused() {
        let refusal = |options: &[(&str, &str)]| {
            let options = options
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()));
            of_options(&options.collect()).unwrap_err().to_string()
        };
        assert!(
            refusal(&[("a.b", ""), ("a-b", "")])
                .contains(r#""a-b" and "a.b" would both be the variable OPT_a_b"#)
        );
        assert!(refusal(&[("a", "x\0y")]).contains("NUL"));
    }

    proptest! {
        #![proptest_config(crate::support::seeded(256))]

        #[test]
        fn an_option_sets_one_variable_of_its_own_and_keeps_its_value(key in any::<String>(), value in "[^\\x00]*") {
            let plain = of_volume(&VolumeSpec::default(), None, "node").unwrap();
            let volume = VolumeSpec { options: [(key, value.clone())].into(), ..VolumeSpec::default() };
            let mut variables = of_volume(&volume, None, "node").unwrap();
            let (name, found) = variables.pop_last().unwrap();
            prop_assert!(name.starts_with("OPT_") && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'));
            prop_assert_eq!((found, variables), (value, plain));
        }
    }
}
