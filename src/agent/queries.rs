//! Answers the FlexQueries of `kubectl flexor`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use flexor_api::{FlexAnswer, FlexQuery, QUERY_LABEL};
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use tokio::sync::mpsc;

use crate::{
    cluster::{
        call,
        informer::{self, Event, Watch},
    },
    volumes::Volumes,
};

/// While this many queries exist, further ones get no answer. That limits what the API server has to store.
const MAX_OPEN: usize = 32;
/// One query makes every node write, so this limits what a flood of them can do to the API server.
const PAUSE: Duration = Duration::from_millis(200);

pub async fn run(client: Client, node: String, volumes: Arc<Volumes>) {
    let (sender, mut receiver) = mpsc::channel::<FlexQuery>(MAX_OPEN);
    let watch = Watch {
        api: Api::<FlexQuery>::all(client.clone()),
        config: informer::all(),
        list_permits: None,
    };
    let mut open = BTreeSet::new();
    let receive = watch.run(|event| match event {
        Event::ListBegan => open.clear(),
        Event::Deleted(query) => drop(open.remove(&query.uid())),
        // No one could delete a query that has a finalizer.
        Event::Found(query) | Event::Applied(query) if query.finalizers().is_empty() => {
            let is_asked = query.spec.nodes.is_empty() || query.spec.nodes.contains(&node);
            if is_asked && open.len() < MAX_OPEN && open.insert(query.uid()) {
                let _ = sender.try_send(query);
            }
        }
        _ => {}
    });
    let answers = Api::<FlexAnswer>::all(client);
    let answer_all = async {
        while let Some(query) = receiver.recv().await {
            // The admission policy wants this name, so that each node can give one answer and block no other's.
            let name = format!("{}.{node}", query.uid().unwrap_or_default());
            let mut answer = FlexAnswer::new(&name, volumes.answer(&query.spec).await);
            answer
                .labels_mut()
                .insert(QUERY_LABEL.to_owned(), query.name_any());
            answer.owner_references_mut().extend(query.owner_ref(&()));
            match call(answers.create(&PostParams::default(), &answer)).await {
                Err(error) if error.code() != Some(409) => {
                    tracing::warn!(%error, "kubectl flexor gets no answer")
                }
                _ => {}
            }
            tokio::time::sleep(PAUSE).await;
        }
    };
    tokio::join!(receive, answer_all);
}
