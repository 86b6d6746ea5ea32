//! Asks the agents about their volumes, with a FlexQuery, and collects their FlexAnswers.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{
    AGENT_UNREACHABLE, FlexAnswer, FlexAnswerSpec, FlexNode, FlexQuery, FlexQuerySpec,
    FolderReport, MAX_NAMED_NODES, QUERY_LABEL, VolumeReport,
};
use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, WatchEvent, WatchParams},
};
use serde::Serialize;

use crate::{cluster::Cluster, error::Error, output::warn};

#[derive(Serialize)]
pub struct Volume {
    pub node: String,
    #[serde(flatten)]
    pub report: VolumeReport,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answers {
    pub items: Vec<Volume>,
    /// The nodes whose volumes are missing, each with the cause.
    pub unanswered: BTreeMap<String, String>,
    /// The folders of the one node that was asked about them.
    #[serde(skip)]
    pub folders: BTreeMap<String, FolderReport>,
}

impl Answers {
    /// Names each node that did not answer, and fails if there is one.
    pub fn check_complete(&self) -> Result<(), Error> {
        for (node, cause) in &self.unanswered {
            warn(&format!("node {node}: {cause}"));
        }
        self.unanswered
            .is_empty()
            .then_some(())
            .ok_or(Error::Incomplete)
    }
}

/// Returns why no answer can be expected from the node.
fn obstacle(node: &FlexNode) -> Option<&'static str> {
    if node.status.is_none() {
        Some("no agent has run there")
    } else if node
        .ready()
        .is_some_and(|ready| ready.reason == AGENT_UNREACHABLE)
    {
        Some("its agent is unreachable")
    } else {
        None
    }
}

/// Returns the nodes on which an agent has run. The others can have no volumes.
pub async fn nodes_with_agents(cluster: &Cluster) -> Result<Vec<FlexNode>, Error> {
    let mut nodes = cluster.list::<FlexNode>(None).await?;
    nodes.retain(|node| node.status.is_some());
    Ok(nodes)
}

/// Asks these nodes. `query.nodes` is set here.
pub async fn ask(
    cluster: &Cluster,
    nodes: &[FlexNode],
    mut query: FlexQuerySpec,
) -> Result<Answers, Error> {
    let (mut answers, mut awaited) = (Answers::default(), BTreeSet::new());
    for node in nodes {
        match obstacle(node) {
            Some(cause) => drop(answers.unanswered.insert(node.name_any(), cause.to_owned())),
            None => drop(awaited.insert(node.name_any())),
        }
    }
    if awaited.is_empty() {
        return Ok(answers);
    }
    if awaited.len() <= MAX_NAMED_NODES {
        query.nodes = awaited.iter().cloned().collect();
    }
    let (queries, mut query) = (
        Api::<FlexQuery>::all(cluster.client.clone()),
        FlexQuery::new("", query),
    );
    (query.metadata.name, query.metadata.generate_name) = (None, Some("query-".to_owned()));
    // The answers are watched from a version that is older than the query.
    let (all_answers, only_one) = (
        Api::<FlexAnswer>::all(cluster.client.clone()),
        ListParams::default().limit(1),
    );
    let since = match cluster.call(all_answers.list_metadata(&only_one)).await {
        Err(error) if error.is_not_found() => {
            return Err(Error::NotInstalled("flexanswers".to_owned()));
        }
        listed => listed?.metadata.resource_version.unwrap_or_default(),
    };
    let query = cluster
        .call(queries.create(&PostParams::default(), &query))
        .await?;
    let collected = collect(cluster, &query, &since, &mut awaited).await;
    // Kubernetes then deletes the answers.
    cluster
        .call(queries.delete_opt(&query.name_any(), &DeleteParams::background()))
        .await?;
    for FlexAnswerSpec {
        node,
        volumes,
        omitted,
        folders,
    } in collected?
    {
        answers.folders = folders;
        if omitted > 0 {
            let cause =
                format!("{omitted} volumes did not fit into its answer: ask for one namespace");
            answers.unanswered.insert(node.clone(), cause);
        }
        answers
            .items
            .extend(volumes.into_iter().map(|report| Volume {
                node: node.clone(),
                report,
            }));
    }
    let silent = awaited
        .into_iter()
        .map(|node| (node, "its agent did not answer".to_owned()));
    answers.unanswered.extend(silent);
    answers.items.sort_by_cached_key(|Volume { node, report }| {
        [&report.namespace, &report.pod, &report.volume, node].map(String::clone)
    });
    Ok(answers)
}

/// Removes each node that answers from `awaited`.
async fn collect(
    cluster: &Cluster,
    query: &FlexQuery,
    since: &str,
    awaited: &mut BTreeSet<String>,
) -> Result<Vec<FlexAnswerSpec>, Error> {
    let api = Api::<FlexAnswer>::all(cluster.client.clone());
    let selector = WatchParams::default().labels(&format!("{QUERY_LABEL}={}", query.name_any()));
    let mut version = since.to_owned();
    let mut events = Box::pin(cluster.call(api.watch(&selector, &version)).await?);
    let mut collected = vec![];
    while !awaited.is_empty() {
        // Only an awaited answer renews the timeout, so no node can keep the command running.
        let next = async {
            loop {
                match events.next().await {
                    Some(Ok(WatchEvent::Added(answer))) => {
                        version = answer.resource_version().unwrap_or_default();
                        if awaited.remove(&answer.spec.node) {
                            return Ok(answer.spec);
                        }
                    }
                    Some(Ok(WatchEvent::Error(status))) => return Err(kube::Error::Api(status)),
                    Some(Ok(_) | Err(kube::Error::SerdeError(_))) => {}
                    Some(Err(error)) => return Err(error),
                    // The API server ends a watch that falls behind, as when many nodes answer at once.
                    None => events = Box::pin(api.watch(&selector, &version).await?),
                }
            }
        };
        match tokio::time::timeout(cluster.answer_timeout, next).await {
            Ok(answer) => collected.push(answer?),
            Err(_) => break,
        }
    }
    Ok(collected)
}
