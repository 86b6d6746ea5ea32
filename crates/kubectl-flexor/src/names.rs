//! Reads an object's name as kubectl does: `NAME`, or `KIND/NAME` with any of the kind's spellings.

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Named<'a> {
    Bare,
    Pod,
    Claim,
    Volume,
    Node,
    /// Has the kind as an owner reference writes it.
    Workload(&'static str),
    Other(&'a str),
}

const WORKLOADS: [(&str, &str); 5] = [
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("Job", "job"),
];

pub fn split(text: &str) -> (Named<'_>, &str) {
    let Some((given, name)) = text.trim().split_once('/') else {
        return (Named::Bare, text.trim());
    };
    // `kubectl get -o name` prints the group too, as in deployment.apps/web.
    let word = given.split('.').next().unwrap_or(given).to_lowercase();
    let is = |kind: &str, short: &str| {
        word == short
            || word
                .strip_suffix('s')
                .unwrap_or(&word)
                .eq_ignore_ascii_case(kind)
    };
    let workload = WORKLOADS.iter().find(|(kind, short)| is(kind, short));
    let kind = match workload {
        Some((kind, _)) => Named::Workload(kind),
        None if is("Pod", "po") => Named::Pod,
        None if is("PersistentVolumeClaim", "pvc") => Named::Claim,
        None if is("PersistentVolume", "pv") => Named::Volume,
        None if is("Node", "no") => Named::Node,
        None => Named::Other(given),
    };
    (kind, name)
}

pub fn claim(text: &str) -> Result<&str, Error> {
    match split(text) {
        (Named::Bare | Named::Claim, name) => Ok(name),
        _ => Err(Error::Usage(format!(
            "{text} is not a claim: write pvc/NAME"
        ))),
    }
}

pub fn node(text: &str) -> Result<&str, Error> {
    match split(text) {
        (Named::Bare | Named::Node, name) => Ok(name),
        _ => Err(Error::Usage(format!(
            "{text} is not a node: write its name"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_kind_is_read() {
        for (text, kind) in [
            (" a", Named::Bare),
            ("pods/a", Named::Pod),
            ("PVC/a", Named::Claim),
            ("persistentvolumeclaims/a", Named::Claim),
            ("persistentvolume/a", Named::Volume),
            ("deployment.apps/a", Named::Workload("Deployment")),
            ("sts/a", Named::Workload("StatefulSet")),
            ("node/a", Named::Node),
            ("svc/a", Named::Other("svc")),
        ] {
            assert_eq!(split(text), (kind, "a"), "{text}");
        }
    }
}
