//! Reads what a pod's spec says about one live volume. None of it changes during the pod's life.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{
    attributes::Attributes,
    path::FilePath,
    sources::{self, PlanError, Source},
};
use crate::cluster::pod::{Container, Pod, SecurityContext};

pub struct Plan {
    pub sources: Vec<Box<dyn Source>>,
    pub root_mode: u32,
    pub group: Option<u32>,
    /// The paths at which containers mount other volumes inside this one. The container runtime
    /// cannot create these mount points in a read-only mount.
    pub mount_points: BTreeSet<FilePath>,
    pub has_sub_path: bool,
    /// The containers to signal after a change.
    pub signalled: Vec<String>,
    /// The SELinux level, if the pod's spec gives all of its containers the same one.
    pub selinux_level: Option<String>,
}

impl Plan {
    /// `name` is the name of the CSI volume, which is the volume that containers mount.
    pub fn new(pod: &Pod, name: &str, attributes: &Attributes) -> Result<Self, PlanError> {
        pod.refusal
            .clone()
            .map_or(Ok(()), |refusal| Err(PlanError::Refused(refusal)))?;
        let wanted = &attributes.source_volume;
        let volume = pod
            .spec
            .volumes
            .iter()
            .find(|volume| volume.name == *wanted);
        let volume = volume.ok_or_else(|| PlanError::NoSuchVolume(wanted.clone()))?;
        let sources = sources::of_volume(pod, volume, attributes.default_user)?;
        let group = pod.spec.security_context.fs_group;
        let mounts = |container: &&Container| {
            container
                .volume_mounts
                .iter()
                .any(|mount| mount.name == name)
        };
        let signalled = match &attributes.signal_container {
            Some(only) if pod.containers().any(|container| container.name == *only) => {
                vec![only.clone()]
            }
            Some(unknown) => return Err(PlanError::NoSuchContainer(unknown.clone())),
            None => pod
                .containers()
                .filter(mounts)
                .map(|container| container.name.clone())
                .collect(),
        };
        let mut own_mounts = pod
            .containers()
            .flat_map(|c| &c.volume_mounts)
            .filter(|mount| mount.name == name);
        Ok(Self {
            sources,
            // The kubelet keeps a configMap volume in a plain folder, and the others at the root of
            // a tmpfs.
            root_mode: if volume.config_map.is_some() {
                0o777
            } else {
                0o1777
            },
            group,
            mount_points: pod
                .containers()
                .flat_map(|container| mount_points(container, name))
                .collect(),
            has_sub_path: own_mounts
                .any(|mount| !mount.sub_path.is_empty() || !mount.sub_path_expr.is_empty()),
            signalled,
            selinux_level: common_level(pod),
        })
    }
}

fn common_level(pod: &Pod) -> Option<String> {
    let level_in = |context: &SecurityContext| context.se_linux_options.as_ref()?.level.clone();
    let level = |container: &Container| {
        level_in(&container.security_context).or(level_in(&pod.spec.security_context))
    };
    let mut levels = pod.containers().map(level);
    levels
        .next()?
        .filter(|first| levels.all(|level| level.as_ref() == Some(first)))
}

/// Returns the container's mount points that lie inside its mounts of `volume`. If they are nested,
/// only the outermost is returned.
fn mount_points(container: &Container, volume: &str) -> BTreeSet<FilePath> {
    let absolute = |path: &str| -> PathBuf { Path::new("/").join(path).components().collect() };
    // In sorted order, the paths inside a folder come right after it. That keeps the search fast,
    // since a pod may have thousands of mounts.
    let all: BTreeSet<PathBuf> = container
        .volume_mounts
        .iter()
        .map(|mount| absolute(&mount.mount_path))
        .collect();
    let mut points = BTreeSet::new();
    for own in container
        .volume_mounts
        .iter()
        .filter(|mount| mount.name == volume)
    {
        let own = absolute(&own.mount_path);
        let inside = all
            .range(own.clone()..)
            .map_while(|other| other.strip_prefix(&own).ok());
        let inside = inside.filter_map(|path| FilePath::new(path.to_str()?).ok());
        let inside: BTreeSet<FilePath> = inside.collect();
        points.extend(
            inside
                .iter()
                .filter(|point| !point.folders().any(|outer| inside.contains(outer)))
                .cloned(),
        );
    }
    points
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::volumes::{feed::Entries, live::sources::Input};

    fn plan(mut source: Value) -> Result<Plan, PlanError> {
        source["name"] = "source".into();
        let spec = json!({"volumes": [source], "securityContext": {"runAsUser": 7}, "containers": [{"name": "a"}]});
        let attributes = Attributes {
            source_volume: "source".into(),
            ..Default::default()
        };
        Plan::new(
            &serde_json::from_value(json!({"spec": spec})).unwrap(),
            "live",
            &attributes,
        )
    }

    fn owners(source: Value) -> Vec<u32> {
        let entries = Entries::from([("a".into(), "1".into()), ("b".into(), "2".into())]);
        let input = Input {
            entries: &entries,
            pod: &Pod::default(),
            size_cap: 100,
            index: 0,
        };
        let owners = |source: Box<dyn Source>| {
            let mut owners: Vec<u32> = source
                .files(&input)
                .unwrap()
                .values()
                .map(|file| file.owner)
                .collect();
            owners.dedup();
            owners
        };
        plan(source)
            .unwrap()
            .sources
            .into_iter()
            .flat_map(owners)
            .collect()
    }

    #[test]
    fn item_user_overrides_volume_user_which_overrides_pod_user() {
        let items = json!([{"key": "a", "path": "a", "user": 1}, {"key": "b", "path": "b"}]);
        assert_eq!(
            owners(json!({"secret": {"secretName": "s", "defaultUser": 2, "items": items}})),
            [1, 2]
        );
        let sources = json!([
            {"configMap": {"name": "c"}},
            {"downwardAPI": {"items": [{"path": "n", "fieldRef": {"fieldPath": "metadata.name"}, "user": 3}]}},
            {"serviceAccountToken": {"path": "t"}},
            {"clusterTrustBundle": {"name": "b", "path": "b", "user": 4}},
        ]);
        assert_eq!(
            owners(json!({"projected": {"sources": sources}})),
            [0, 3, 7, 4]
        );
        assert_eq!(
            owners(json!({"projected": {"sources": sources, "defaultUser": 2}})),
            [2, 3, 2, 4]
        );
    }

    #[test]
    fn an_unknown_field_at_any_level_is_rejected_and_named_in_the_error() {
        let projected = |source: Value| json!({"projected": {"sources": [source]}});
        for source in [
            json!({"secret": {"secretName": "s", "novel": 1}}),
            json!({"configMap": {"name": "c", "items": [{"key": "a", "path": "a", "novel": 1}]}}),
            json!({"downwardAPI": {"novel": 1}}),
            json!({"downwardAPI": {"items": [{"path": "a", "novel": 1}]}}),
            json!({"projected": {"novel": 1}}),
            projected(json!({"serviceAccountToken": {"path": "t", "novel": 1}})),
            projected(json!({"clusterTrustBundle": {"path": "t", "novel": 1}})),
            projected(json!({"novel": {}})),
        ] {
            assert!(
                plan(source.clone()).is_err_and(|error| error.to_string().contains("novel")),
                "{source}"
            );
        }
    }
}
