//! What a pod's spec says about one live volume. All of it is fixed for the pod's life.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{
    attributes::Attributes,
    downward::{self, DownwardError},
    objects::{Bundles, Object},
    path::{FilePath, InvalidPath},
    source::{Item, Kind, Source},
    token::TokenSpec,
};
use crate::cluster::pod::{Container, KeyedVolume, Pod, Projection, SecurityContext, UnknownField, Volume};

const DEFAULT_MODE: i32 = 0o644;
const DEFAULT_TOKEN_SECONDS: i64 = 3600;

pub struct Plan {
    pub sources: Vec<Source>,
    pub root_mode: u32,
    pub group: Option<u32>,
    /// Where containers mount other volumes inside this one. A runtime cannot create them in a read-only mount.
    pub mount_points: BTreeSet<FilePath>,
    pub has_sub_path: bool,
    /// The containers to signal after a change.
    pub signalled: Vec<String>,
    /// The SELinux level that all of the pod's containers have, if the pod says so.
    pub selinux_level: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(
        "sourceVolume is {0:?}, but the pod has no volume of that name: add a projected, secret, configMap or \
             downwardAPI volume named so, which no container need mount"
    )]
    NoSuchVolume(String),
    #[error(
        "sourceVolume {name:?} is a volume of the kind {kind}: name a projected, secret, configMap or downwardAPI one"
    )]
    WrongKind { name: String, kind: String },
    #[error("a {0} source cannot be live: move it to a projected volume of its own, and mount that directly")]
    UnsupportedSource(String),
    #[error(
        "the source has the field {0:?}, which this Flexor does not know and will not ignore: remove it, mount that \
         volume directly, or upgrade Flexor"
    )]
    UnknownField(String),
    #[error("{0}")]
    Refused(String),
    #[error("signalContainer is {0:?}, but the pod has no container of that name: correct it")]
    NoSuchContainer(String),
    #[error(
        "a serviceAccountToken source needs a token, and this node's agent reads with its own ServiceAccount, \
             which mints none, since that right would equal cluster-admin: move the source to a projected volume of \
             its own, and mount that directly"
    )]
    NoTokens,
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error(transparent)]
    Downward(#[from] DownwardError),
}

impl Plan {
    /// `name` is that of the CSI volume, which containers mount.
    pub fn new(pod: &Pod, name: &str, attributes: &Attributes) -> Result<Self, PlanError> {
        pod.refusal.clone().map_or(Ok(()), |refusal| Err(PlanError::Refused(refusal)))?;
        let wanted = &attributes.source_volume;
        let volume = pod.spec.volumes.iter().find(|volume| volume.name == *wanted);
        let volume = volume.ok_or_else(|| PlanError::NoSuchVolume(wanted.clone()))?;
        let (projections, default_mode, volume_user) = projections(volume)?;
        let group = pod.spec.security_context.fs_group;
        let items = Items {
            default_mode,
            group,
            volume_user,
            default_user: attributes.default_user,
            pod_user: common_user(pod),
        };
        let mounts = |container: &&Container| container.volume_mounts.iter().any(|mount| mount.name == name);
        let signalled = match &attributes.signal_container {
            Some(only) if pod.containers().any(|container| container.name == *only) => vec![only.clone()],
            Some(unknown) => return Err(PlanError::NoSuchContainer(unknown.clone())),
            None => pod.containers().filter(mounts).map(|container| container.name.clone()).collect(),
        };
        let mut own_mounts =
            pod.containers().flat_map(|c| &c.volume_mounts).filter(|mount| mount.name == name);
        Ok(Self {
            sources: projections
                .into_iter()
                .filter_map(|p| source(p, &items, pod).transpose())
                .collect::<Result<_, _>>()?,
            // The kubelet keeps a configMap volume in a plain folder, and the others at the root of a tmpfs.
            root_mode: if volume.config_map.is_some() { 0o777 } else { 0o1777 },
            group,
            mount_points: pod.containers().flat_map(|container| mount_points(container, name)).collect(),
            has_sub_path: own_mounts
                .any(|mount| !mount.sub_path.is_empty() || !mount.sub_path_expr.is_empty()),
            signalled,
            selinux_level: common_level(pod),
        })
    }
}

fn refuse(unknown: &UnknownField) -> Result<(), PlanError> {
    unknown.0.clone().map_or(Ok(()), |field| Err(PlanError::UnknownField(field)))
}

/// Each kind of volume, as the projected volume that equals it: its sources, its `defaultMode` and its `defaultUser`.
fn projections(volume: &Volume) -> Result<(Vec<Projection>, i32, Option<u32>), PlanError> {
    let only = |projection| vec![projection];
    let (projections, mode, user) = match volume {
        Volume { projected: Some(all), .. } => {
            refuse(&all.other)?;
            (all.sources.clone().unwrap_or_default(), all.default_mode, all.default_user)
        }
        Volume { secret: Some(one), .. } => (
            only(Projection { secret: Some(one.clone()), ..Default::default() }),
            one.default_mode,
            one.default_user,
        ),
        Volume { config_map: Some(one), .. } => (
            only(Projection { config_map: Some(one.clone()), ..Default::default() }),
            one.default_mode,
            one.default_user,
        ),
        Volume { downward_api: Some(one), .. } => (
            only(Projection { downward_api: Some(one.clone()), ..Default::default() }),
            one.default_mode,
            one.default_user,
        ),
        Volume { name, other, persistent_volume_claim, .. } => {
            let known = if persistent_volume_claim.is_some() { "persistentVolumeClaim" } else { "csi" };
            return Err(PlanError::WrongKind {
                name: name.clone(),
                kind: other.0.clone().unwrap_or(known.into()),
            });
        }
    };
    Ok((projections, mode.unwrap_or(DEFAULT_MODE), user))
}

/// `None` for a source with nothing in it, which the API server allows.
fn source(projection: Projection, items: &Items, pod: &Pod) -> Result<Option<Source>, PlanError> {
    let namespace = pod.id().namespace;
    let keys = |volume: &KeyedVolume, object| -> Result<Source, PlanError> {
        refuse(&volume.other)?;
        let listed = volume.items.iter().map(|item| {
            refuse(&item.other)?;
            Ok((item.key.clone(), items.plain(&item.path, item.mode, item.user)?))
        });
        let (listed, (mode, owner)) = (listed.collect::<Result<_, PlanError>>()?, items.access(None, None));
        Ok(Source {
            object: Some(object),
            kind: Kind::Keys { listed, optional: volume.optional, mode, owner },
        })
    };
    if let Some(unknown) = projection.other.0 {
        return Err(PlanError::UnsupportedSource(unknown));
    }
    Ok(Some(if let Some(secret) = projection.secret {
        keys(&secret, Object::Secret { namespace, name: secret.name.clone() })?
    } else if let Some(map) = projection.config_map {
        keys(&map, Object::ConfigMap { namespace, name: map.name.clone() })?
    } else if let Some(downward) = projection.downward_api {
        let mut fields = vec![];
        refuse(&downward.other)?;
        for item in &downward.items {
            refuse(&item.other)?;
            fields.push((downward::Field::new(item, pod)?, items.plain(&item.path, item.mode, item.user)?));
        }
        let needs_node = fields.iter().any(|(field, _)| field.needs_node(pod));
        Source { object: needs_node.then_some(Object::Node), kind: Kind::Downward(fields) }
    } else if let Some(token) = projection.service_account_token {
        refuse(&token.other)?;
        let spec = TokenSpec {
            pod: pod.id(),
            service_account: pod.spec.service_account_name.clone(),
            audience: token.audience.filter(|audience| !audience.is_empty()),
            seconds: token.expiration_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS),
        };
        Source { object: None, kind: Kind::Token(spec, items.credential(&token.path, token.user)?) }
    } else if let Some(bundle) = projection.cluster_trust_bundle {
        refuse(&bundle.other)?;
        let bundles = match bundle.name {
            Some(name) => Bundles::Named(name),
            None => Bundles::Signed(bundle.signer_name.unwrap_or_default(), bundle.label_selector),
        };
        let kind = Kind::TrustBundle {
            item: items.credential(&bundle.path, bundle.user)?,
            optional: bundle.optional,
        };
        Source { object: Some(Object::TrustBundles(bundles)), kind }
    } else {
        return Ok(None);
    }))
}

/// The rules for files' modes and owners.
struct Items {
    default_mode: i32,
    group: Option<u32>,
    /// The source volume's own `defaultUser`.
    volume_user: Option<u32>,
    /// The attribute `defaultUser`.
    default_user: Option<u32>,
    pod_user: Option<u32>,
}

impl Items {
    fn access(&self, mode: Option<i32>, user: Option<u32>) -> (u32, u32) {
        let mode = mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777;
        // The attribute is asked for so that a key can be private, which fsGroup's bits would undo.
        let group_bits = if self.group.is_some() && self.default_user.is_none() { 0o440 } else { 0 };
        (mode | group_bits, user.or(self.volume_user).or(self.default_user).unwrap_or(0))
    }

    fn plain(&self, path: &str, mode: Option<i32>, user: Option<u32>) -> Result<Item, InvalidPath> {
        let (mode, owner) = self.access(mode, user);
        Ok(Item { path: FilePath::new(path)?, mode, owner })
    }

    /// A token or a trust bundle is private whenever the pod can read it all the same.
    fn credential(&self, path: &str, user: Option<u32>) -> Result<Item, InvalidPath> {
        let owner = user.or(self.volume_user).or(self.default_user).or(self.pod_user);
        self.plain(path, owner.or(self.group).map(|_| 0o600), owner)
    }
}

fn common_level(pod: &Pod) -> Option<String> {
    let level_in = |context: &SecurityContext| context.se_linux_options.as_ref()?.level.clone();
    let level = |container: &Container| {
        level_in(&container.security_context).or(level_in(&pod.spec.security_context))
    };
    let mut levels = pod.containers().map(level);
    levels.next()?.filter(|first| levels.all(|level| level.as_ref() == Some(first)))
}

/// The user that every container runs as, if there is one.
fn common_user(pod: &Pod) -> Option<u32> {
    let user = |container: &Container| {
        container.security_context.run_as_user.or(pod.spec.security_context.run_as_user)
    };
    let mut users = pod.spec.containers.iter().chain(&pod.spec.init_containers).map(user);
    users.next()?.filter(|first| users.all(|user| user == Some(*first)))
}

/// The outermost of the container's mounts that lie inside its mounts of the volume.
fn mount_points(container: &Container, volume: &str) -> BTreeSet<FilePath> {
    let absolute = |path: &str| -> PathBuf { Path::new("/").join(path).components().collect() };
    // In this order, the paths inside a path come right after it. A pod may have thousands of mounts.
    let all: BTreeSet<PathBuf> =
        container.volume_mounts.iter().map(|mount| absolute(&mount.mount_path)).collect();
    let mut points = BTreeSet::new();
    for own in container.volume_mounts.iter().filter(|mount| mount.name == volume) {
        let own = absolute(&own.mount_path);
        let inside = all.range(own.clone()..).map_while(|other| other.strip_prefix(&own).ok());
        let inside = inside.filter_map(|path| FilePath::new(path.to_str()?).ok());
        let inside: BTreeSet<FilePath> = inside.collect();
        points.extend(
            inside.iter().filter(|point| !point.folders().any(|outer| inside.contains(outer))).cloned(),
        );
    }
    points
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn plan(mut source: Value) -> Result<Plan, PlanError> {
        source["name"] = "source".into();
        let spec =
            json!({"volumes": [source], "securityContext": {"runAsUser": 7}, "containers": [{"name": "a"}]});
        let attributes = Attributes { source_volume: "source".into(), ..Default::default() };
        Plan::new(&serde_json::from_value(json!({"spec": spec})).unwrap(), "live", &attributes)
    }

    fn owners(source: Value) -> Vec<u32> {
        let owners = |source: Source| match source.kind {
            Kind::Keys { listed, owner, .. } if listed.is_empty() => vec![owner],
            Kind::Keys { listed, .. } => listed.iter().map(|(_, item)| item.owner).collect(),
            Kind::Downward(fields) => fields.iter().map(|(_, item)| item.owner).collect(),
            Kind::Token(_, item) | Kind::TrustBundle { item, .. } => vec![item.owner],
        };
        plan(source).unwrap().sources.into_iter().flat_map(owners).collect()
    }

    #[test]
    fn an_items_user_comes_before_the_volumes_and_that_before_the_pods() {
        let items = json!([{"key": "a", "path": "a", "user": 1}, {"key": "b", "path": "b"}]);
        assert_eq!(owners(json!({"secret": {"secretName": "s", "defaultUser": 2, "items": items}})), [1, 2]);
        let sources = json!([
            {"configMap": {"name": "c"}},
            {"downwardAPI": {"items": [{"path": "n", "fieldRef": {"fieldPath": "metadata.name"}, "user": 3}]}},
            {"serviceAccountToken": {"path": "t"}},
            {"clusterTrustBundle": {"name": "b", "path": "b", "user": 4}},
        ]);
        assert_eq!(owners(json!({"projected": {"sources": sources}})), [0, 3, 7, 4]);
        assert_eq!(owners(json!({"projected": {"sources": sources, "defaultUser": 2}})), [2, 3, 2, 4]);
    }

    #[test]
    fn an_unknown_field_is_refused_by_name_at_every_level() {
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
            assert!(plan(source.clone()).is_err_and(|error| error.to_string().contains("novel")), "{source}");
        }
    }
}
