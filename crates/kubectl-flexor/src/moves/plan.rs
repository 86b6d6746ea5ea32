//! Decides which volumes move together, and to which node. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use flexor_api::{
    DRIVER_ATTRIBUTE, MAX_MOVES_PER_NODE, MovePhase, MoveState, NODE_ANNOTATION, can_move,
    free_bytes, move_target,
};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use kube::ResourceExt;

use super::{
    facts::Facts,
    fit::{Misfit, Needs, is_same, selects},
};
use crate::{
    adopt::plan::Neighbour,
    cluster::not_found,
    error::Error,
    pods,
    storage::{Homes, attributes, bytes_of, claim_key},
};

/// A message names this many unsuitable nodes.
const NAMED_NODES: usize = 5;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the claim {0} has no volume yet")]
    NotBound(String),
    #[error("the claim {0} cannot move, since {1}")]
    Fixed(String, &'static str),
    #[error(
        "a pod has further claims on the same node, and they can only move together: run kubectl flexor move -n {0}"
    )]
    Incomplete(String),
    #[error(
        "nothing would create the pod {0} again: pass --force, and create it yourself afterwards"
    )]
    Unmanaged(String),
    #[error(
        "its pods have more than {MAX_MOVES_PER_NODE} local claims: stop them, and move the claims with the annotation"
    )]
    TooMany,
    #[error("no node is suitable: {0}")]
    NoNode(String),
    #[error("{0}")]
    Failed(String),
    #[error("the move was cancelled, or given another node")]
    Cancelled,
    #[error("the pod {0} comes back to the old node: remove nodeName from its workload")]
    ComesBack(String),
    #[error("the pod {0} cannot be evicted: {1}")]
    NotEvicted(String, String),
}

/// Volumes that pods tie together.
pub struct Group {
    pub namespace: String,
    /// Each with the node that has its data.
    pub volumes: Vec<(PersistentVolume, String)>,
    pub pods: Vec<Pod>,
}

pub struct Plan {
    pub group: Group,
    pub to: Result<String, Refusal>,
}

impl Group {
    pub fn claims(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter_map(|(own, _)| Some(claim_key(own)?.1))
    }

    pub fn is_on_old_node(&self, pod: &Pod) -> bool {
        self.volumes
            .iter()
            .any(|(_, from)| pods::node_of(pod) == Some(from))
    }

    pub fn pods_to_evict(&self) -> impl Iterator<Item = &Pod> {
        self.pods
            .iter()
            .filter(|own| own.metadata.uid.is_some() && self.is_on_old_node(own))
    }
}

/// Says why a volume that is bound to a claim cannot move.
pub fn why_fixed(facts: &Facts, volume: &PersistentVolume) -> Option<&'static str> {
    let (claim, spec) = (facts.claim_of(volume)?, volume.spec.as_ref()?);
    if spec.host_path.is_some() || spec.local.is_some() {
        Some("its volume is not Flexor's: take it over with kubectl flexor adopt")
    } else if spec.node_affinity.is_none() {
        Some("it is not on one node's own disk, so its pods can use it elsewhere as it is")
    } else if !can_move(volume) {
        Some("Flexor has not provisioned it on one node's own disk: clone it, or copy its files")
    } else if claim.metadata.deletion_timestamp.is_some() {
        Some("it is being deleted: end its pods")
    } else if claim.owner_references().iter().any(|own| own.kind == "Pod") {
        Some("it is ephemeral, and ends with its pod: drain the node")
    } else {
        None
    }
}

fn is_movable(facts: &Facts, volume: &PersistentVolume) -> bool {
    facts.claim_of(volume).is_some() && why_fixed(facts, volume).is_none()
}

/// Splits the volumes so that no pod has claims in two groups.
fn groups(facts: &Facts, volumes: Vec<(&PersistentVolume, String)>) -> Vec<Group> {
    let mut users = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in &facts.pods {
        pods::claims(pod).for_each(|claim| {
            users
                .entry((pod.namespace().unwrap_or_default(), claim))
                .or_default()
                .push(pod)
        });
    }
    let mut all: Vec<Group> = vec![];
    for (volume, from) in volumes {
        let (namespace, claim) = claim_key(volume).unwrap_or_default();
        let pods = users
            .remove(&(namespace.to_owned(), claim.to_owned()))
            .unwrap_or_default();
        let mut group = Group {
            namespace: namespace.to_owned(),
            volumes: vec![],
            pods: vec![],
        };
        for mut other in all.extract_if(.., |other| {
            other
                .pods
                .iter()
                .any(|other| pods.iter().any(|own| is_same(own, other)))
        }) {
            group.volumes.append(&mut other.volumes);
            group.pods.append(&mut other.pods);
        }
        for pod in pods {
            if !group.pods.iter().any(|own| is_same(own, pod)) {
                group.pods.push(pod.clone());
            }
        }
        group.volumes.push((volume.clone(), from));
        all.push(group);
    }
    all
}

pub fn for_claims(
    facts: &mut Facts,
    namespace: &str,
    claims: &BTreeSet<&str>,
    to: &str,
    force: bool,
) -> Result<Vec<Plan>, Error> {
    let (homes, mut volumes) = (Homes::of(&facts.nodes), vec![]);
    for &name in claims {
        if !facts
            .claims
            .contains_key(&(namespace.to_owned(), name.to_owned()))
        {
            return Err(not_found("PersistentVolumeClaim", Some(namespace), name));
        }
        let volume = facts
            .volume_of(namespace, name)
            .filter(|own| facts.claim_of(own).is_some());
        let volume = volume.ok_or_else(|| Refusal::NotBound(name.to_owned()))?;
        if let Some(cause) = why_fixed(facts, volume) {
            return Err(Refusal::Fixed(name.to_owned(), cause).into());
        }
        volumes.push((volume, homes.node_of(volume).unwrap_or_default()));
    }
    let groups = groups(facts, volumes);
    let is_left_behind = |name: &String| {
        let volume = facts
            .volume_of(namespace, name)
            .filter(|own| is_movable(facts, own));
        !claims.contains(&**name)
            && volume.is_some_and(|own| homes.node_of(own).as_deref() != Some(to))
    };
    let missing = BTreeSet::from_iter(
        groups
            .iter()
            .flat_map(|own| &own.pods)
            .flat_map(pods::claims)
            .filter(is_left_behind),
    );
    if !missing.is_empty() {
        let all = String::from_iter(
            claims
                .iter()
                .copied()
                .chain(missing.iter().map(String::as_str))
                .map(|own| format!(" pvc/{own}")),
        );
        return Err(Refusal::Incomplete(format!("{namespace}{all} --to {to}")).into());
    }
    Ok(place_all(facts, groups, Some(to), force))
}

/// Leaves out the volumes in `tried`.
pub fn for_node(facts: &mut Facts, node: &str, tried: &BTreeSet<String>, force: bool) -> Vec<Plan> {
    let homes = Homes::of(&facts.nodes);
    let is_here = |volume: &&PersistentVolume| {
        let is_deleting = |own: MoveState| own.phase == MovePhase::Deleting && own.from == node;
        homes.node_of(volume).as_deref() == Some(node)
            || MoveState::of(&volume.metadata).is_some_and(is_deleting)
    };
    let own = facts
        .volumes
        .values()
        .filter(is_here)
        .filter(|own| is_movable(facts, own) && !tried.contains(&own.name_any()));
    let groups = groups(facts, own.map(|own| (own, node.to_owned())).collect());
    place_all(facts, groups, None, force)
}

/// The node that an earlier run has chosen for the group.
fn chosen(group: &Group, facts: &Facts) -> Option<String> {
    let homes = Homes::of(&facts.nodes);
    group.volumes.iter().find_map(|(volume, from)| {
        let to = move_target(&volume.metadata)
            .map(str::to_owned)
            .or_else(|| homes.node_of(volume));
        to.filter(|own| own != from)
    })
}

/// Moves that have begun come first, and then the large ones, which are the hardest to place.
fn place_all(
    facts: &mut Facts,
    mut groups: Vec<Group>,
    asked: Option<&str>,
    force: bool,
) -> Vec<Plan> {
    groups.sort_by_cached_key(|own| {
        (
            chosen(own, facts).is_none(),
            -own.volumes
                .iter()
                .map(|(own, _)| bytes_of(own))
                .sum::<i64>(),
        )
    });
    let mut load = Load::of(facts);
    let plan = |group: Group| {
        let to = place(facts, &load, &group, asked, force);
        if let Ok(to) = &to {
            load.add(&group, to);
            for pod in facts
                .pods
                .iter_mut()
                .filter(|pod| group.pods.iter().any(|own| is_same(own, pod)))
            {
                pod.spec.get_or_insert_default().node_name = Some(to.clone());
            }
        }
        Plan { group, to }
    };
    groups.into_iter().map(plan).collect()
}

/// What the nodes have, or are about to get.
#[derive(Default)]
struct Load {
    volumes: BTreeMap<String, usize>,
    /// By node and driver, since the classes of one driver usually share a disk.
    bytes: BTreeMap<(String, String), i64>,
    /// The volume that has a folder, by node and folder.
    owners: BTreeMap<(String, PathBuf), String>,
}

impl Load {
    fn of(facts: &Facts) -> Self {
        let (homes, mut load) = (Homes::of(&facts.nodes), Self::default());
        for volume in facts.volumes.values() {
            let Some(node) = homes.node_of(volume) else {
                continue;
            };
            *load.volumes.entry(node.clone()).or_default() += 1;
            let entry = |own: Neighbour| ((node, own.folder.into()), own.owner);
            load.owners.extend(Neighbour::of(volume).map(entry));
        }
        load
    }

    /// A volume keeps its `path`. On another node that can be in another tenant's volume, who could then read or delete it.
    fn holder_of(&self, volume: &PersistentVolume, node: &str) -> Option<&String> {
        let folder = Neighbour::of(volume)?.folder;
        let mut parents = Path::new(&folder).ancestors().skip(1);
        parents.find_map(|own| self.owners.get(&(node.to_owned(), own.to_owned())))
    }

    fn add(&mut self, group: &Group, to: &str) {
        for (volume, _) in group.volumes.iter().filter(|(_, from)| from != to) {
            *self.volumes.entry(to.to_owned()).or_default() += 1;
            // The node's figure has the volume already, once it is made there.
            if !MoveState::of(&volume.metadata).is_some_and(|own| {
                own.to == to && !matches!(own.phase, MovePhase::Pending | MovePhase::Failed)
            }) {
                *self
                    .bytes
                    .entry((to.to_owned(), driver_of(volume)))
                    .or_default() += bytes_of(volume);
            }
        }
    }
}

fn driver_of(volume: &PersistentVolume) -> String {
    attributes(volume)
        .get(DRIVER_ATTRIBUTE)
        .map_or("", |own| own.trim())
        .to_owned()
}

fn place(
    facts: &Facts,
    load: &Load,
    group: &Group,
    asked: Option<&str>,
    force: bool,
) -> Result<String, Refusal> {
    if let Some(to) = asked.filter(|to| group.volumes.iter().all(|(_, from)| from == to)) {
        return Ok(to.to_owned());
    } else if let Some(pod) = group
        .pods_to_evict()
        .find(|own| !force && !pods::is_managed(own) && own.metadata.deletion_timestamp.is_none())
    {
        return Err(Refusal::Unmanaged(pod.name_any()));
    } else if group.volumes.len() > MAX_MOVES_PER_NODE {
        return Err(Refusal::TooMany);
    } else if let Some(to) =
        chosen(group, facts).filter(|own| asked.is_none_or(|asked| asked == own))
    {
        return Ok(to);
    }
    let needs = Needs::of(&group.pods, &facts.pods, &facts.nodes);
    let is_candidate = |node: &&Node| {
        asked.map_or(node.name_any() != group.volumes[0].1, |asked| {
            node.name_any() == asked
        })
    };
    let check = |node| {
        check_storage(facts, load, group, node).and_then(|()| match needs.check(node) {
            // The administrator knows best where a volume with no workload belongs.
            Err(Misfit::Taint(_) | Misfit::Cordoned)
                if asked.is_some() && group.pods.is_empty() =>
            {
                Ok(())
            }
            other => other,
        })
    };
    let checked = Vec::from_iter(
        facts
            .nodes
            .iter()
            .filter(is_candidate)
            .map(|node| (node.name_any(), check(node))),
    );
    let best = checked
        .iter()
        .filter(|(_, outcome)| outcome.is_ok())
        .min_by_key(|(name, _)| load.volumes.get(name));
    best.map(|(name, _)| name.clone()).ok_or_else(|| {
        let causes = checked.iter().filter_map(|(name, outcome)| {
            Some(format!("not {name}, since {}", outcome.as_ref().err()?))
        });
        let mut causes = Vec::from_iter(causes.take(NAMED_NODES));
        match checked.len() {
            0 => causes.push("the cluster has no other".to_owned()),
            count if count > NAMED_NODES => {
                causes.push(format!("and {} more", count - NAMED_NODES))
            }
            _ => {}
        }
        Refusal::NoNode(causes.join("; "))
    })
}

fn check_storage(facts: &Facts, load: &Load, group: &Group, node: &Node) -> Result<(), Misfit> {
    let (name, mut sums) = (node.name_any(), BTreeMap::new());
    let mut conditions = node.status.iter().flat_map(|own| &own.conditions).flatten();
    conditions
        .find(|own| own.type_ == "Ready" && own.status == "True")
        .ok_or(Misfit::NotReady)?;
    let agent = facts
        .agents
        .iter()
        .find(|own| own.metadata.name == node.metadata.name);
    for (volume, _) in group.volumes.iter().filter(|(_, from)| *from != name) {
        let (driver, class) = (
            driver_of(volume),
            volume
                .spec
                .as_ref()
                .and_then(|own| own.storage_class_name.clone())
                .unwrap_or_default(),
        );
        let report = agent.and_then(|own| {
            own.reports()
                .iter()
                .find(|own| own.driver == driver && own.revision.is_some())
        });
        report
            .and_then(|own| own.capabilities)
            .filter(|own| own.provision)
            .ok_or_else(|| Misfit::NoDriver(driver.clone()))?;
        if let Some(holder) = load.holder_of(volume, &name) {
            return Err(Misfit::Inside(holder.clone()));
        }
        let allowed = facts
            .classes
            .iter()
            .find(|own| own.name_any() == class)
            .and_then(|own| own.allowed_topologies.as_deref());
        let allows = |term: &k8s_openapi::api::core::v1::TopologySelectorTerm| {
            term.match_label_expressions.iter().flatten().all(|own| {
                node.labels()
                    .get(&own.key)
                    .is_some_and(|value| own.values.contains(value))
            })
        };
        if allowed.is_some_and(|all| !all.is_empty() && !all.iter().any(allows)) {
            return Err(Misfit::Topology(class));
        }
        let sum = sums.entry(driver.clone()).or_insert_with(|| {
            load.bytes
                .get(&(name.clone(), driver))
                .copied()
                .unwrap_or(0)
        });
        // The copy that an earlier move has left there makes way.
        if !MoveState::of(&volume.metadata)
            .is_some_and(|own| own.phase == MovePhase::Kept && own.from == name)
        {
            *sum += bytes_of(volume);
        }
        let figure = facts.capacities.iter().find(|own| {
            own.storage_class_name == class && own.annotations().get(NODE_ANNOTATION) == Some(&name)
        });
        if figure.is_some_and(|own| free_bytes(own) < *sum) {
            return Err(Misfit::NoRoom(class));
        }
    }
    let own = BTreeSet::from_iter(group.claims());
    let is_elsewhere = |claim: &String| {
        let volume = facts
            .volume_of(&group.namespace, claim)
            .filter(|_| !own.contains(&**claim));
        let is_ephemeral = |own| {
            facts
                .claim_of(own)
                .is_some_and(|own| own.owner_references().iter().any(|own| own.kind == "Pod"))
        };
        let affinity = volume
            .filter(|own| !is_ephemeral(own))
            .and_then(|own| own.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref());
        affinity.is_some_and(|own| !selects(own, node))
    };
    group
        .pods
        .iter()
        .flat_map(pods::claims)
        .find(is_elsewhere)
        .map_or(Ok(()), |claim| Err(Misfit::OtherClaim(claim)))
}

#[cfg(test)]
#[path = "plan_tests.rs"]
mod tests;
