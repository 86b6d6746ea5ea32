//! What a pod's spec says about one live volume. All of it is fixed for the pod's life.

use std::collections::BTreeSet;

use super::{
    attributes::Attributes,
    downward::{self, DownwardError},
    objects::{Bundles, Object},
    path::{FilePath, InvalidPath},
    source::{Item, Kind, Source},
    token::TokenSpec,
};
use crate::cluster::pod::{Container, KeyedVolume, Pod, Projection, Volume};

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
        let wanted = &attributes.source_volume;
        let volume = pod.spec.volumes.iter().find(|volume| volume.name == *wanted);
        let volume = volume.ok_or_else(|| PlanError::NoSuchVolume(wanted.clone()))?;
        let (projections, default_mode) = projections(volume)?;
        let group = pod.spec.security_context.fs_group;
        let items =
            Items { default_mode, group, default_user: attributes.default_user, pod_user: common_user(pod) };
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
        })
    }
}

/// Each kind of volume, as the projected volume that equals it.
fn projections(volume: &Volume) -> Result<(Vec<Projection>, i32), PlanError> {
    let keyed = |keyed: &KeyedVolume| Some(Box::new(keyed.clone()));
    let (projections, mode) = match volume {
        Volume { projected: Some(all), .. } => (all.sources.clone().unwrap_or_default(), all.default_mode),
        Volume { secret: Some(one), .. } => {
            (vec![Projection { secret: keyed(one), ..Default::default() }], one.default_mode)
        }
        Volume { config_map: Some(one), .. } => {
            (vec![Projection { config_map: keyed(one), ..Default::default() }], one.default_mode)
        }
        Volume { downward_api: Some(one), .. } => {
            (vec![Projection { downward_api: Some(one.clone()), ..Default::default() }], one.default_mode)
        }
        Volume { name, other, .. } => {
            let kind = other.keys().next().map_or("csi", String::as_str).to_owned();
            return Err(PlanError::WrongKind { name: name.clone(), kind });
        }
    };
    Ok((projections, mode.unwrap_or(DEFAULT_MODE)))
}

/// `None` for a source with nothing in it, which the API server allows.
fn source(projection: Projection, items: &Items, pod: &Pod) -> Result<Option<Source>, PlanError> {
    let namespace = pod.id().namespace;
    let keys = |volume: &KeyedVolume, object| -> Result<Source, PlanError> {
        let listed =
            volume.items.iter().map(|item| Ok((item.key.clone(), items.plain(&item.path, item.mode)?)));
        let (listed, (mode, owner)) = (listed.collect::<Result<_, InvalidPath>>()?, items.access(None));
        Ok(Source {
            object: Some(object),
            kind: Kind::Keys { listed, optional: volume.optional, mode, owner },
        })
    };
    if let Some(unknown) = projection.other.keys().next() {
        return Err(PlanError::UnsupportedSource(unknown.clone()));
    }
    Ok(Some(if let Some(secret) = projection.secret {
        keys(&secret, Object::Secret { namespace, name: secret.name.clone() })?
    } else if let Some(map) = projection.config_map {
        keys(&map, Object::ConfigMap { namespace, name: map.name.clone() })?
    } else if let Some(downward) = projection.downward_api {
        let mut fields = vec![];
        for item in downward.items.unwrap_or_default() {
            fields.push((downward::Field::new(&item, pod)?, items.plain(&item.path, item.mode)?));
        }
        let needs_node = fields.iter().any(|(field, _)| field.needs_node(pod));
        Source { object: needs_node.then_some(Object::Node), kind: Kind::Downward(fields) }
    } else if let Some(token) = projection.service_account_token {
        let spec = TokenSpec {
            pod: pod.id(),
            service_account: pod.spec.service_account_name.clone(),
            audience: token.audience.filter(|audience| !audience.is_empty()),
            seconds: token.expiration_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS),
        };
        Source { object: None, kind: Kind::Token(spec, items.credential(&token.path)?) }
    } else if let Some(bundle) = projection.cluster_trust_bundle {
        let bundles = match bundle.name {
            Some(name) => Bundles::Named(name),
            None => Bundles::Signed(bundle.signer_name.unwrap_or_default(), bundle.label_selector),
        };
        let kind = Kind::TrustBundle { item: items.credential(&bundle.path)?, optional: bundle.optional };
        Source { object: Some(Object::TrustBundles(bundles)), kind }
    } else {
        return Ok(None);
    }))
}

/// The rules for files' modes and owners.
struct Items {
    default_mode: i32,
    group: Option<u32>,
    default_user: Option<u32>,
    pod_user: Option<u32>,
}

impl Items {
    fn access(&self, mode: Option<i32>) -> (u32, u32) {
        let mode = mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777;
        match (self.default_user, self.group) {
            // An owner is asked for so that a key can be private, which fsGroup's bits would undo.
            (Some(user), _) => (mode, user),
            (None, Some(_)) => (mode | 0o440, 0),
            (None, None) => (mode, 0),
        }
    }

    fn plain(&self, path: &str, mode: Option<i32>) -> Result<Item, InvalidPath> {
        let (mode, owner) = self.access(mode);
        Ok(Item { path: FilePath::new(path)?, mode, owner })
    }

    /// A token or a trust bundle is private whenever the pod can read it all the same.
    fn credential(&self, path: &str) -> Result<Item, InvalidPath> {
        let owner = self.default_user.or(self.pod_user);
        let item = self.plain(path, owner.or(self.group).map(|_| 0o600))?;
        Ok(Item { owner: owner.unwrap_or(0), ..item })
    }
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
    let mounts = &container.volume_mounts;
    let absolute = |path: &str| std::path::Path::new("/").join(path);
    let mut points = BTreeSet::new();
    for own in mounts.iter().filter(|mount| mount.name == volume) {
        let inside = mounts.iter().filter_map(|other| {
            FilePath::new(absolute(&other.mount_path).strip_prefix(absolute(&own.mount_path)).ok()?.to_str()?)
                .ok()
        });
        let inside: BTreeSet<FilePath> = inside.collect();
        points.extend(
            inside.iter().filter(|point| !point.folders().any(|outer| inside.contains(outer))).cloned(),
        );
    }
    points
}
