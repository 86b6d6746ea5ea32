//! Names what an evacuation leaves on its node.

use std::collections::BTreeSet;

use flexor_api::{Action, FlexTask, FlexTaskSpec, MovePhase, MoveState};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde::Serialize;

use super::{facts::Facts, plan::why_fixed};
use crate::{
    cluster::Cluster,
    error::Error,
    snapshots,
    storage::{Homes, SELECTED_NODE, claim_key, claim_uid},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Leftover {
    pub object: String,
    pub cause: String,
    /// Whether it is the data of a claim that exists.
    pub has_claim: bool,
}

/// Leaves out the volumes that have been reported already.
pub async fn find(
    cluster: &Cluster,
    facts: &Facts,
    node: &str,
    is_reported: impl Fn(&str) -> bool,
) -> Result<Vec<Leftover>, Error> {
    let (homes, mut all) = (Homes::of(&facts.nodes), vec![]);
    for (name, volume) in facts.volumes.iter().filter(|(name, _)| !is_reported(name)) {
        let (is_here, claim) = (
            homes.node_of(volume).as_deref() == Some(node),
            facts.claim_of(volume),
        );
        let cause = match (MoveState::of(&volume.metadata), claim_key(volume)) {
            (Some(own), _) if own.phase == MovePhase::Kept && own.from == node => own.message,
            (Some(own), _) if own.phase.is_before_end() && own.to == node => {
                "it is moving to this node: cancel that".to_owned()
            }
            _ if !is_here => continue,
            _ if claim.is_some() => why_fixed(facts, volume)
                .unwrap_or("it has come to this node meanwhile: run this again")
                .to_owned(),
            (_, Some((namespace, claim))) => format!(
                "its claim {namespace}/{claim} is deleted: to move it, run kubectl flexor undelete first"
            ),
            _ => "it has no claim".to_owned(),
        };
        let has_claim = claim.is_some()
            && (is_here
                || MoveState::of(&volume.metadata).is_some_and(|own| own.phase.is_before_end()));
        let object = match claim.filter(|_| has_claim) {
            Some(own) => format!(
                "persistentvolumeclaim/{} in {}",
                own.name_any(),
                own.namespace().unwrap_or_default()
            ),
            None => format!("persistentvolume/{name}"),
        };
        all.push(Leftover {
            object,
            cause,
            has_claim,
        });
    }
    all.append(&mut unfinished(cluster, facts, node).await?);
    let snapshots = snapshots::list(cluster).await?.into_iter();
    all.extend(
        snapshots
            .filter(|own| own.node == node)
            .map(|own| Leftover {
                object: own.object,
                cause: "a snapshot does not move: take a new one, or restore it into a claim"
                    .to_owned(),
                has_claim: false,
            }),
    );
    Ok(all)
}

/// The claims whose volume is being made on the node. A clone or a restore can take hours.
async fn unfinished(cluster: &Cluster, facts: &Facts, node: &str) -> Result<Vec<Leftover>, Error> {
    let tasks = cluster
        .list::<FlexTask>(None)
        .await?
        .into_iter()
        .map(|own| own.spec);
    let makes = |own: &FlexTaskSpec| {
        own.node == node
            && matches!(
                own.action,
                Action::Provision | Action::Clone | Action::Copy | Action::Receive
            )
    };
    let busy = BTreeSet::from_iter(
        tasks
            .filter(makes)
            .map(|own| (own.volume.namespace.unwrap_or_default(), own.volume.claim)),
    );
    let made = BTreeSet::from_iter(facts.volumes.values().filter_map(claim_uid));
    let is_coming = |(key, claim): &(&(String, String), &PersistentVolumeClaim)| {
        let is_selected = claim
            .annotations()
            .get(SELECTED_NODE)
            .is_some_and(|own| own == node);
        let is_pending = claim
            .spec
            .as_ref()
            .is_some_and(|own| own.volume_name.is_none());
        is_pending
            && !claim
                .metadata
                .uid
                .as_deref()
                .is_some_and(|own| made.contains(own))
            && (is_selected || busy.contains(*key))
    };
    let leftover = |((namespace, name), _): (&(String, String), _)| Leftover {
        object: format!("persistentvolumeclaim/{name} in {namespace}"),
        cause: "its volume is being made on this node: run this again when it is Bound".to_owned(),
        has_claim: true,
    };
    Ok(facts
        .claims
        .iter()
        .filter(is_coming)
        .map(leftover)
        .collect())
}
