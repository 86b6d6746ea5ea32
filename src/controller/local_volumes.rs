//! This job counts, in a FlexNode's status, the PersistentVolumes whose data is on that node alone.

use std::time::Duration;

use flexor_api::{FlexNode, HOSTNAME_LABEL};
use kube::ResourceExt;
use serde_json::json;

use super::{cache::Term, planner::Planner, writes::Context};
use crate::cluster::ApiError;

/// The claims of a burst are counted in one write.
const DELAY: Duration = Duration::from_secs(1);

pub fn plan<'a>(planner: &mut Planner<'a, (&'a FlexNode, usize)>, name: &str) {
    let snapshot = planner.snapshot;
    let Some((flex_node, status)) =
        (snapshot.flex_nodes.get(name)).and_then(|own| Some((own, own.status.as_ref()?)))
    else {
        return;
    };
    let hostname = (snapshot.nodes.get(name)).and_then(|node| node.labels().get(HOSTNAME_LABEL));
    let terms = [
        Some(Term::Node(name)),
        hostname.map(|own| Term::Hostname(own)),
    ];
    let count = (terms.into_iter().flatten())
        .flat_map(|term| snapshot.volumes.keys_with(term))
        .count();
    // During an upgrade this waits, since a running agent of another version may undo each write.
    let is_settled =
        || status.agent_version == env!("CARGO_PKG_VERSION") || !snapshot.is_reachable(name);
    if status.local_volumes as usize != count
        && is_settled()
        && planner.has_waited(&status.local_volumes.to_string(), DELAY)
    {
        planner.steps.push((flex_node, count));
    }
}

pub async fn apply(cx: &Context, (node, count): (&FlexNode, usize)) -> Result<(), ApiError> {
    let patch = json!({"status": {"localVolumes": count}});
    cx.cache
        .flex_nodes
        .merge_status(&node.name_any(), patch)
        .await
}
