//! Finds the ways in which a pod uses a Secret or a ConfigMap. It does no I/O.

use std::fmt;

use flexor_api::LIVE_CSI_DRIVER;
use k8s_openapi::api::core::v1::{PodSpec, Volume};
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub is_secret: bool,
    pub name: String,
}

impl Object {
    /// Reads `TYPE/NAME` or `TYPE NAME`.
    pub fn parse(words: &[String]) -> Option<Self> {
        let text = words.join("/");
        let (kind, name) = text
            .split_once('/')
            .filter(|(_, name)| !name.is_empty() && !name.contains('/'))?;
        let is_secret = match &*kind.to_lowercase() {
            "secret" | "secrets" => true,
            "cm" | "configmap" | "configmaps" => false,
            _ => return None,
        };
        Some(Self {
            is_secret,
            name: name.to_owned(),
        })
    }

    /// The word with which the fields of a pod name this kind.
    fn field(&self) -> &'static str {
        if self.is_secret {
            "secret"
        } else {
            "configMap"
        }
    }

    fn is_in(&self, volume: &Volume) -> bool {
        let volume = json!(volume);
        let is_named = |source: &Value| {
            ["name", "secretName"]
                .iter()
                .any(|key| source[self.field()][key] == *self.name)
        };
        is_named(&volume) || items(&volume["projected"]["sources"]).any(is_named)
    }

    fn is_in_environment_of(&self, container: &Value) -> bool {
        let [whole, key] = ["Ref", "KeyRef"].map(|suffix| format!("{}{suffix}", self.field()));
        items(&container["envFrom"]).any(|source| source[&whole]["name"] == *self.name)
            || items(&container["env"])
                .any(|variable| variable["valueFrom"][&key]["name"] == *self.name)
    }
}

/// The form that agents use too.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.field().to_lowercase(), self.name)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Uses {
    pub live_volumes: Vec<String>,
    /// Each completes the sentence "The pod has the object ...".
    pub not_live: Vec<String>,
    /// The volumes that some container mounts. The kubelet does not set up the others.
    pub mounted: Vec<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn uses(spec: &PodSpec, object: &Object) -> Uses {
    // The three kinds of container have three Rust types, and the same fields.
    let lists = [
        json!(spec.init_containers),
        json!(spec.containers),
        json!(spec.ephemeral_containers),
    ];
    let containers = || lists.iter().flat_map(items);
    let volumes = || spec.volumes.iter().flatten();
    let mut uses = Uses::default();
    for container in containers().filter(|own| object.is_in_environment_of(own)) {
        uses.not_live.push(format!(
            "in the environment of its container {}, until that restarts",
            container["name"]
        ));
    }
    for volume @ Volume {
        name,
        csi,
        flex_volume,
        ..
    } in volumes()
    {
        let mounts = || {
            containers()
                .flat_map(|own| items(&own["volumeMounts"]))
                .filter(|mount| mount["name"] == **name)
        };
        let has_sub_path =
            mounts().any(|mount| mount["subPath"].is_string() || mount["subPathExpr"].is_string());
        let live = csi.as_ref().filter(|csi| csi.driver == LIVE_CSI_DRIVER);
        let attribute = |key| Some(live?.volume_attributes.as_ref()?.get(key)?.trim());
        let is_live = volumes()
            .any(|source| Some(&*source.name) == attribute("sourceVolume") && object.is_in(source));
        let is_kubelets = object.is_in(volume) && mounts().next().is_some();
        let is_in_place =
            attribute("update").is_some_and(|update| !update.eq_ignore_ascii_case("atomic"));
        let for_native_driver = flex_volume
            .as_ref()
            .and_then(|flex| flex.secret_ref.as_ref());
        if mounts().next().is_some() {
            uses.mounted.push(name.clone());
            uses.live_volumes.extend(is_live.then(|| name.clone()));
        }
        if has_sub_path && (is_kubelets || is_live && !is_in_place) {
            uses.not_live.push(format!(
                "through a subPath of the volume {name:?}, which sees no edit"
            ));
        } else if is_kubelets {
            uses.not_live.push(format!(
                "in the volume {name:?}, which the kubelet updates within about two minutes"
            ));
        } else if object.is_secret
            && for_native_driver.is_some_and(|secret| secret.name == object.name)
        {
            uses.not_live.push(format!(
                "for the native volume {name:?}, whose driver gets it only at the mount"
            ));
        }
    }
    uses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_use_an_object_is_found_and_no_other() {
        let live = |name, more: &str| json!({"name": name, "csi": {"driver": LIVE_CSI_DRIVER, "volumeAttributes": {"sourceVolume": "source", "update": more}}});
        let part = |name| json!({"name": name, "mountPath": "/", "subPath": "key"});
        let spec = json!({
            "volumes": [
                {"name": "source", "projected": {"sources": [{"secret": {"name": "db"}}, {"configMap": {"name": "app"}}]}},
                live("frozen", "atomic"), live("followed", "in-place"), live("unused", "atomic"),
                {"name": "plain", "secret": {"secretName": "db"}},
                {"name": "share", "flexVolume": {"driver": "other", "secretRef": {"name": "db"}}},
            ],
            "initContainers": [{"name": "init", "envFrom": [{"secretRef": {"name": "db"}}]}],
            "containers": [{
                "name": "main",
                "env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "db", "key": "a"}}}],
                "volumeMounts": [part("frozen"), part("followed"), {"name": "plain", "mountPath": "/"}],
            }],
        });
        let spec: PodSpec = serde_json::from_value(spec).unwrap();
        let of = |text: &str| uses(&spec, &Object::parse(&[text.to_owned()]).unwrap());
        let secret = of("Secret/db");
        assert_eq!(secret.live_volumes, ["frozen", "followed"]);
        assert_eq!(
            Vec::from_iter(
                secret
                    .not_live
                    .iter()
                    .map(|text| text.split('"').nth(1).unwrap())
            ),
            ["init", "frozen", "plain", "share"]
        );
        assert_eq!(
            (of("cm/db").live_volumes.len(), of("cm/db").not_live.len()),
            (0, 1)
        );
        let other = of("secret/app");
        assert!(other.live_volumes.is_empty() && other.not_live.is_empty());
    }

    #[test]
    fn an_object_is_named_as_for_kubectl() {
        let parse = |text: &str| {
            Object::parse(&Vec::from_iter(text.split(' ').map(str::to_owned)))
                .map(|own| own.to_string())
        };
        assert_eq!(parse("cm app").unwrap(), "configmap/app");
        assert_eq!(
            ["app", "pod/app", "secret/", "secret/a secret/b"].map(parse),
            [const { None }; 4]
        );
    }
}
