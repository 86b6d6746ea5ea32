//! Computes the spec that gives an earlier revision again. It does no I/O.

use flexor_api::{ExtraFile, FlexDriverSpec, Origin, Preinstalled, Revision, Source};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::error::Error;

/// Returns the spec, and the ConfigMaps that it no longer follows. A revision has a file's content and not its
/// source, so content that a ConfigMap no longer has is written into the spec. Other drivers may share that ConfigMap.
pub fn restore(
    spec: &FlexDriverSpec,
    revision: &Revision,
    maps: &[ConfigMap],
) -> Result<(FlexDriverSpec, Vec<String>), Error> {
    let mut dropped = vec![];
    let mut source = |name: &str, origin: &Origin, now: Option<&Source>| {
        let mut source = Source::default();
        match origin.clone() {
            Origin::Http(downloads) => source.http = Some(downloads),
            Origin::Image(image) => source.image = Some(image),
            Origin::Preinstalled {} => source.preinstalled = Some(Preinstalled {}),
            Origin::Inline(content) => {
                let reference = now.and_then(|now| now.config_map.as_ref());
                let map =
                    reference.and_then(|own| maps.iter().find(|map| map.name_any() == own.name));
                if reference.zip(map).is_some_and(|(own, map)| {
                    own.content_in(map, name)
                        .is_ok_and(|found| found == content.0)
                }) {
                    source.config_map = reference.cloned();
                } else {
                    let binary = |_| {
                        Error::CannotUndo(format!(
                            "{name} was a binary from a ConfigMap: put that content back into the ConfigMap"
                        ))
                    };
                    source.script = Some(String::from_utf8(content.0).map_err(binary)?);
                    dropped.extend(reference.map(|own| own.name.clone()));
                }
            }
        }
        Ok::<_, Error>(source)
    };
    let mut files = vec![];
    for (name, origin) in &revision.files {
        let now = spec.files.iter().find(|file| file.name == *name);
        files.push(ExtraFile {
            name: name.clone(),
            source: source(name, origin, now.map(|file| &file.source))?,
        });
    }
    // Keep the order of the spec, so that a diff with the user's file is small.
    files.sort_by_key(|file| spec.files.iter().position(|own| own.name == file.name));
    let executable = (revision.executable.as_ref())
        .map(|origin| source(revision.driver.file(), origin, Some(&spec.source)));
    let mut restored = FlexDriverSpec {
        source: executable.transpose()?.unwrap_or_default(),
        files,
        commands: revision.commands.clone(),
        root: revision.root.clone(),
        requires: revision.requires.clone(),
        ..spec.clone()
    };
    if restored.plugin_in_effect() != revision.kubelet_plugin {
        restored.kubelet_plugin = Some(revision.kubelet_plugin);
    }
    dropped.sort();
    dropped.dedup();
    Ok((restored, dropped))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_config_map_stays_the_source_only_if_it_still_has_the_content() {
        let file =
            |key| json!({"name": key, "source": {"configMap": {"name": "scripts", "key": key}}});
        let spec = from_value(json!({"driver": "a/b", "commands": {"mount": "new"}, "files": [file("same"), file("edited"), file("added")], "timeoutSeconds": 7})).unwrap();
        let maps = [from_value(
            json!({"metadata": {"name": "scripts"}, "data": {"same": "old", "edited": "new"}}),
        )
        .unwrap()];
        let revision = |edited| {
            from_value(json!({"driver": "a/b", "commands": {"mount": "old"}, "kubeletPlugin": "None", "files": {"same": "b2xk", "edited": edited}})).unwrap()
        };
        let (restored, dropped) = restore(&spec, &revision("b2xk"), &maps).unwrap();
        let expected = json!({"driver": "a/b", "commands": {"mount": "old"}, "files": [file("same"), {"name": "edited", "source": {"script": "old"}}], "timeoutSeconds": 7});
        assert_eq!(
            (restored, dropped),
            (from_value(expected).unwrap(), vec!["scripts".to_owned()])
        );
        assert!(
            restore(&spec, &revision("/w=="), &maps)
                .unwrap_err()
                .to_string()
                .contains("edited was a binary")
        );
    }
}
